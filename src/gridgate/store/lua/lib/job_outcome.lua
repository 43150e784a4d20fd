-- Decides from a job's subjob counts whether it has failed.

local schema = require('schema')
local tasks = require('lib.tasks')

local job_outcome = {}

local function count_failures(job)
  local count = -(job.ignored_failures or 0)
  for _, state in ipairs(schema.FAILED_SUBJOB_STATES) do count = count + (job.subjob_counts[state] or 0) end
  return count
end

local function describe_failures(job)
  local parts = {}
  for _, state in ipairs(schema.FAILED_SUBJOB_STATES) do
    if job.subjob_counts[state] then parts[#parts + 1] = job.subjob_counts[state] .. ' ' .. state end
  end
  local first_failure = job.first_failure and ' ' .. job.first_failure .. '.' or ''
  return 'Failed subjobs: ' .. table.concat(parts, ', ') .. '.' .. first_failure
end

-- An UNKNOWN subjob that may still be running is never tolerated.
function job_outcome.has_failed(job)
  return job.uncleared or job.step_failed or count_failures(job) > (job.tolerated_failures or 0)
end

-- Returns the state in which the job would end now, and the reason unless that is Finished.
function job_outcome.get_final_state(job)
  if job.stop_request then return job.stop_request.state, job.stop_request.reason end
  local end_step_is_pending = job.end_task and tasks.edit(job, job.end_task).pending_count > 0
  if not job_outcome.has_failed(job) and not end_step_is_pending then return 'Finished', nil end
  return 'Failed', { code = 'subjobs-failed', text = describe_failures(job) }
end

return job_outcome
