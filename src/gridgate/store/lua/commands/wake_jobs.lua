-- Has the activation filters evaluate jobs again now, at a filter's request. It does not end a user's hold.
--
-- Args:
--   job_ids
-- Reply: EmptyReply

local activation = require('lib.activation')
local jobs = require('lib.jobs')
local provisional_allocations = require('lib.provisional_allocations')
local queue = require('lib.queue')

local function wake_job(job)
  if provisional_allocations.is_verdict_pending(job) then
    job.provisional.woken = true
  elseif job.state == 'Running' then
    job.grow_after = nil
    queue.request_pass(job)
  elseif job.state == 'Queued' and job.reason_filter and (not job.hold or job.hold.wakeable) then
    if job.hold then jobs.clear_hold(job) end
    activation.reevaluate(job)
  end
end

return function(args)
  for _, job_id in ipairs(args.job_ids) do
    local job = jobs.edit(job_id)
    if job then wake_job(job) end
  end
end
