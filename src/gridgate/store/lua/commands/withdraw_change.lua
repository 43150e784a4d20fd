-- Withdraws a `modify` if it is still pending.
--
-- Args:
--   job_id
--   change_id
-- Reply: EmptyReply
-- Errors: not-found

local errors = require('lib.errors')
local filter_queues = require('lib.filter_queues')
local jobs = require('lib.jobs')

return function(args)
  local job = jobs.get(args.job_id)
  if not job then return errors.job_not_found(args.job_id) end
  if not job.pending_change or job.pending_change.id ~= args.change_id then return end

  jobs.mark_dirty(job)
  job.pending_change = nil
  filter_queues.remove_submission(job)
end
