-- Queues a `modify` for the submission filters. The result appears in the job's `last_change`.
--
-- Args:
--   job_id
--   change  a PendingChange
-- Reply: EmptyReply
-- Errors: not-found, conflict

local errors = require('lib.errors')
local filter_queues = require('lib.filter_queues')
local jobs = require('lib.jobs')

return function(args)
  local job = jobs.get(args.job_id)
  if not job then return errors.job_not_found(args.job_id) end
  if job.dispatch_closed or job.state == 'Submitted' then return errors.invalid_state(job, 'modified') end
  if job.pending_change then
    return errors.create('conflict', 'The filters are evaluating another change to job ' .. job.id .. '. Try again.')
  end

  jobs.mark_dirty(job)
  job.pending_change = args.change
  filter_queues.add_submission(job)
end
