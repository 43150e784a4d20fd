-- Submission filters that fail to respond. Each such call fails its job, so nothing is retried.

local db = require('lib.db')
local keys = require('lib.keys')
local problems = require('lib.problems')
local schema = require('schema')

local submission_failures = {}

local FAILING = 'submission-filter-failing'
local MAX_REORDERED_JOBS = 200

-- In order of submission, a job behind a series of jobs on which the filter hangs would wait for a timeout for each.
-- So after consecutive timeouts, the oldest and the newest jobs take turns. A job's rank does not depend on this.
local function reorder_queue(queue_name, newest_first)
  local key = keys.filter_queue(queue_name)
  local job_ids = newest_first and db.read('ZRANGE', key, -MAX_REORDERED_JOBS, -1)
    or db.read_members_up_to(key, 0, MAX_REORDERED_JOBS)
  for _, job_id in ipairs(job_ids) do db.write_buffered('ZADD', key, (newest_first and '-' or '') .. job_id, job_id) end
end

-- For a `request` from the queue `queue_name` that was refused after `filter_calls`.
function submission_failures.record_calls(queue_name, request, filter_calls)
  for _, filter_call in ipairs(filter_calls or {}) do
    local filter, result = filter_call.filter, filter_call.result
    if filter_call.action == 'submission' and filter_call.enforced ~= false and schema.NO_RESPONSE_RESULTS[result] then
      local text = 'Filter ' .. filter .. ' fails the jobs that are submitted: ' .. (filter_call.reason or result)
      problems.report(FAILING, filter, text, { request.job })
      if result == 'timeout' then reorder_queue(queue_name, problems.count_jobs(FAILING, filter) % 2 == 0) end
    end
  end
end

function submission_failures.record_response(filter)
  problems.clear(FAILING, filter)
end

-- For a reload, which may have repaired the filters.
function submission_failures.reset()
  problems.clear_all_subjects(FAILING)
end

return submission_failures
