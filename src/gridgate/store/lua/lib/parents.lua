-- The dependencies between jobs. Each is stored twice: in the child's unfinished parents, and in the parent's children.
-- lib/queueing.lua queues a child once it has no unfinished parent.

local db = require('lib.db')
local keys = require('lib.keys')

local parents = {}

local MAX_IDS_PER_COMMAND = 1000

-- Returns those of `job_ids` that are not Finished.
local function select_unfinished(job_ids)
  local unfinished_ids = {}
  for index, score in ipairs(db.read('ZMSCORE', keys.jobs_by_state('Finished'), unpack(job_ids))) do
    if not score then unfinished_ids[#unfinished_ids + 1] = job_ids[index] end
  end
  return unfinished_ids
end

-- Iterates over `job_ids` in lists that each fit one command.
local function iterate_batches(job_ids)
  local first = 1 - MAX_IDS_PER_COMMAND
  return function()
    first = first + MAX_IDS_PER_COMMAND
    if first > #job_ids then return nil end
    return { unpack(job_ids, first, math.min(first + MAX_IDS_PER_COMMAND - 1, #job_ids)) }
  end
end

-- Returns the first of `parent_ids` that is not a stored job older than `job`, if any.
function parents.find_missing(job, parent_ids)
  for batch in iterate_batches(parent_ids) do
    local job_keys = {}
    for index, parent_id in ipairs(batch) do job_keys[index] = keys.job(parent_id) end
    local all_exist = db.read('EXISTS', unpack(job_keys)) == #job_keys
    for index, parent_id in ipairs(batch) do
      if parent_id >= job.id or not (all_exist or db.exists(job_keys[index])) then return parent_id end
    end
  end
  return nil
end

function parents.describe_missing(parent_id)
  return 'There is no earlier job ' .. parent_id .. ' to wait for.'
end

-- Makes the job wait for each of `parent_ids`, whatever its state.
function parents.add_unchecked(job, parent_ids)
  local parents_key, child_id = keys.parents(job.id), string.format('%d', job.id)
  for _, parent_id in ipairs(parent_ids) do
    db.write('SADD', keys.children(parent_id), child_id)
    db.write_buffered('ZADD', parents_key, parent_id, parent_id)
    job.has_unfinished_parents = true
  end
end

-- Makes the job wait for those of `parent_ids` that are not Finished, or sets `job.missing_parent`.
function parents.add(job, parent_ids)
  job.missing_parent = job.missing_parent or parents.find_missing(job, parent_ids)
  if job.missing_parent then return end
  for batch in iterate_batches(parent_ids) do parents.add_unchecked(job, select_unfinished(batch)) end
end

-- The job stays among the children of these parents, which is harmless.
function parents.remove(job, parent_ids)
  for _, parent_id in ipairs(parent_ids) do db.write_buffered('ZREM', keys.parents(job.id), parent_id) end
  job.has_unfinished_parents = db.exists(keys.parents(job.id)) or nil
end

-- Removes one dependency without reading the child's record. Returns whether it existed, and whether it was the last.
function parents.remove_edge(child_id, parent_id)
  local key = keys.parents(child_id)
  local existed = db.write('ZREM', key, parent_id) == 1
  return existed, existed and not db.exists(key)
end

return parents
