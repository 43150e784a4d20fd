-- Ends a job's hold, if it has one.
--
-- Args:
--   job_id
--   user      for the job's history
--   is_admin
-- Reply: EmptyReply
-- Errors: not-found, conflict, forbidden

local allocations = require('lib.allocations')
local errors = require('lib.errors')
local history = require('lib.history')
local jobs = require('lib.jobs')
local queueing = require('lib.queueing')

return function(args)
  local job = jobs.get(args.job_id)
  if not job then return errors.job_not_found(args.job_id) end
  if job.dispatch_closed then return errors.invalid_state(job, 'released') end
  if not job.hold then return end
  if job.hold.admin_only and not args.is_admin then return errors.admin_hold(job) end

  jobs.mark_dirty(job)
  jobs.clear_hold(job)
  history.add(job, 'released', 'Released by ' .. args.user .. '.')
  if job.state == 'Running' then
    job.reason, job.next_evaluation = nil, nil
    allocations.sync_nodes_with_idle_units(job)
  elseif job.state == 'Queued' and not job.provisional then
    queueing.enqueue(job)
  end
end
