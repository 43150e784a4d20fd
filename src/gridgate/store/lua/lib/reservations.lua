-- The two ways for a job to wait when its activation filters have not passed it: with its provisional allocation
-- reserved, or without it.

local provisional_allocations = require('lib.provisional_allocations')
local queue = require('lib.queue')
local queueing = require('lib.queueing')

local reservations = {}

-- Keeps the job's provisional allocation until its filters are called again at `next_evaluation`.
function reservations.reserve(job, code, text, next_evaluation, filter)
  queue.remove_block(job)
  job.provisional.reserved = true
  queue.suspend(job, code, text, next_evaluation, filter)
  queue.request_pass(job)
end

-- Withdraws a grant for growth or backfill, which never reserves. The scheduler makes no other before `retry_at`.
function reservations.withdraw_grant(job, retry_at)
  local is_growth = job.provisional.growth
  provisional_allocations.withdraw(job)
  if is_growth then
    job.grow_after = retry_at
  else
    job.backfill_after = retry_at
    queueing.enqueue(job)
  end
end

return reservations
