-- Returns the next jobs in one state, for a search for damaged records. For each, a blob holds its record, and another
-- its allocations as a JSON array. A record that is missing is empty.
--
-- Args:
--   state
--   after_id
-- Reply: ScanReply

local db = require('lib.db')
local jobs = require('lib.jobs')
local keys = require('lib.keys')
local util = require('lib.util')

local MAX_JOBS_PER_CALL = 500

return function(args)
  local key = keys.jobs_by_state(args.state)
  local job_ids = db.read('ZRANGE', key, '(' .. args.after_id, '+inf', 'BYSCORE', 'LIMIT', 0, MAX_JOBS_PER_CALL)
  local blobs = {}
  for index, job_id in ipairs(job_ids) do
    local allocation_records = {}
    for position, node_name in ipairs(db.read('SMEMBERS', keys.job_nodes(job_id))) do
      allocation_records[position] = db.read('HGET', keys.allocations(node_name), job_id) or 'null'
    end
    job_ids[index] = tonumber(job_id)
    blobs[2 * index - 1], blobs[2 * index] = jobs.read_json(job_id) or '', util.join_json(allocation_records)
  end
  return { job_ids = job_ids }, blobs
end
