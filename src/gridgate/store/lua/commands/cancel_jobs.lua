-- Cancels the first of the given jobs, as many as the call's budget allows and at least one. A job that has ended can
-- still be canceled while it has subjobs that may be running. Errors are listed in the reply, for each job.
--
-- Args:
--   job_ids
--   user     who cancels, for the jobs' reason
-- Reply: CancelReply
-- Errors: not-found, conflict

local assignments = require('lib.assignments')
local errors = require('lib.errors')
local jobs = require('lib.jobs')
local lifecycle = require('lib.lifecycle')
local quarantine = require('lib.quarantine')

-- Returns an error reply if the job cannot be canceled.
local function cancel_job(job_id, reason_text)
  local job = jobs.get(job_id)
  if not job then return errors.job_not_found(job_id) end
  if job.quarantined then return quarantine.acknowledge(job) end
  if jobs.has_ended(job) and not job.uncleared and not job.active_assignments then
    return job.state ~= 'Canceled' and errors.invalid_state(job, 'canceled') or nil
  end

  jobs.mark_dirty(job)
  lifecycle.stop(job, 'Canceled', 'canceled', reason_text)
  if not job.started then return nil end
  -- The command of such an assignment is dead, so no node will ever report its end.
  for _, assignment in ipairs(assignments.list_for_job(job)) do
    if assignment.state == 'dead_unconfirmed' then assignments.set_state(job, assignment, 'abandoned') end
  end
  return nil
end

return function(args)
  local reply, reason_text = { failures = {} }, 'Canceled by ' .. args.user .. '.'
  for index, job_id in ipairs(args.job_ids) do
    local error_reply = cancel_job(job_id, reason_text)
    if error_reply then
      table.insert(reply.failures, { job_id = job_id, code = error_reply.error.code, text = error_reply.error.text })
    end
    reply.handled_count = index
    if jobs.is_over_budget() then break end
  end
  return reply
end
