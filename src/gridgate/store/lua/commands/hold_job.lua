-- Holds a job. A running one starts no further subjob.
--
-- Args:
--   job_id
--   user        if not the job's owner, only an administrator can release the hold
--   is_admin
--   hold_until  when the hold ends; by default, at a release
-- Reply: EmptyReply
-- Errors: not-found, conflict, forbidden

local allocations = require('lib.allocations')
local errors = require('lib.errors')
local filter_queues = require('lib.filter_queues')
local history = require('lib.history')
local jobs = require('lib.jobs')
local provisional_allocations = require('lib.provisional_allocations')
local queue = require('lib.queue')
local queueing = require('lib.queueing')

return function(args)
  local job = jobs.get(args.job_id)
  if not job then return errors.job_not_found(args.job_id) end
  if job.dispatch_closed then return errors.invalid_state(job, 'held') end
  if jobs.is_held(job) and job.hold.admin_only and not args.is_admin then return errors.admin_hold(job) end

  jobs.mark_dirty(job)
  job.hold = { code = 'held', text = 'Held by ' .. args.user .. '.', admin_only = args.user ~= job.owner or nil }
  job.hold_until = args.hold_until
  history.add(job, 'held', job.hold.text)
  if job.state == 'Running' then
    job.reason = { code = 'held', text = job.hold.text .. ' No further subjob starts.' }
    job.next_evaluation = job.hold_until
    allocations.sync_nodes_with_idle_units(job)
  -- While a verdict is pending, the filter itself may have set the hold, so it takes effect with that verdict.
  elseif job.state == 'Queued' and not provisional_allocations.is_verdict_pending(job) then
    queueing.requeue(job)
    -- A filter that was holding the job may have reserved something for it.
    filter_queues.add_release(job)
    queue.request_pass(job)
  end
end
