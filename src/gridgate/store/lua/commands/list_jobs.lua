-- Returns the newest jobs, newest first.
--
-- Args:
--   limit
--   states  by default, all
--   owner   by default, all
--   before  only jobs with lower ids
-- Reply: JobsReply

local db = require('lib.db')
local jobs = require('lib.jobs')
local keys = require('lib.keys')
local schema = require('schema')
local util = require('lib.util')

local function read_newest_ids(key, max_score, limit)
  return db.read('ZRANGE', key, max_score, '-inf', 'BYSCORE', 'REV', 'LIMIT', 0, limit)
end

-- Scans the smaller of two sorted sets, and keeps the ids that are also in the other.
local function read_newest_common_ids(key, other_key, max_score, limit)
  if db.read('ZCARD', key) > db.read('ZCARD', other_key) then key, other_key = other_key, key end
  local job_ids = {}
  while #job_ids < limit do
    local page = read_newest_ids(key, max_score, limit)
    if #page == 0 then break end
    for _, job_id in ipairs(page) do
      if db.read('ZSCORE', other_key, job_id) then job_ids[#job_ids + 1] = job_id end
    end
    max_score = '(' .. page[#page]
  end
  return job_ids
end

-- Returns a list of ids for each index that the arguments select.
local function read_id_lists(args)
  local max_score = args.before and '(' .. args.before or '+inf'
  local owner_key = args.owner and keys.jobs_by_owner(args.owner)
  if owner_key and not args.states then return { read_newest_ids(owner_key, max_score, args.limit) } end
  local id_lists = {}
  for state in pairs(util.to_set(args.states or schema.JOB_STATES)) do
    local state_key = keys.jobs_by_state(state)
    id_lists[#id_lists + 1] = owner_key and read_newest_common_ids(state_key, owner_key, max_score, args.limit)
      or read_newest_ids(state_key, max_score, args.limit)
  end
  return id_lists
end

return function(args)
  local job_ids = {}
  for _, id_list in ipairs(read_id_lists(args)) do
    for _, job_id in ipairs(id_list) do job_ids[#job_ids + 1] = tonumber(job_id) end
  end
  table.sort(job_ids, function(first, second) return first > second end)
  for index = #job_ids, args.limit + 1, -1 do job_ids[index] = nil end
  return '{"jobs":' .. jobs.read_json_array(job_ids) .. '}'
end
