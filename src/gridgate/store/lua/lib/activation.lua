-- Takes a grant from the scheduler through the activation filters to the job's start or growth.
--
--   begin -> request_verdict -> (lib/verdicts.lua) -> approve -> confirm
--
-- Verdicts take effect in queue order: an approved job does not start before an earlier job whose first verdict is
-- pending, but it waits for at most one activation timeout.

local allocations = require('lib.allocations')
local call = require('lib.call')
local db = require('lib.db')
local filter_failures = require('lib.filter_failures')
local filter_queues = require('lib.filter_queues')
local history = require('lib.history')
local jobs = require('lib.jobs')
local keys = require('lib.keys')
local lifecycle = require('lib.lifecycle')
local meta = require('lib.meta')
local nodes = require('lib.nodes')
local policy = require('lib.policy')
local problems = require('lib.problems')
local provisional_allocations = require('lib.provisional_allocations')
local queue = require('lib.queue')
local queueing = require('lib.queueing')
local schema = require('schema')

local activation = {}

-- Starts or grows the job with the resources of `provisional`, which is not stored, or no longer.
local function allocate(job, provisional)
  if provisional.passed_evaluation_id then
    job.passed_evaluation_id, job.release_filters = provisional.passed_evaluation_id, provisional.release_filters
  end
  if job.problem then problems.detach_job(job) end
  if provisional.spans_nodes then job.spans_nodes = true end
  local description = allocations.describe(provisional.allocations)
  if provisional.growth then
    history.add(job, 'grew', 'Grew by ' .. description .. '.')
    job.may_repeat_events = true
  else
    lifecycle.start(job, 'Started with ' .. description .. (provisional.backfill and ', as a backfill.' or '.'))
  end
  for _, resources in ipairs(provisional.allocations) do
    -- Growth within an exclusive node adds no cores, so it is void if the job has since left that node.
    if resources.cores > 0 or allocations.get(job, resources.node) then
      allocations.grow(job, resources)
      nodes.request_sync(resources.node, job)
    end
  end
  if not provisional.growth then lifecycle.advance(job) end
end

-- Turns the job's provisional allocation into real ones.
local function confirm_allocation(job)
  allocate(job, provisional_allocations.remove(job))
end

-- For a job that its filters have passed, or that has none.
function activation.approve(job)
  if job.provisional.growth or db.read('ZCOUNT', keys.undecided_jobs, '-inf', job.rank) == 0 then
    confirm_allocation(job)
    return
  end
  job.provisional.waits_for_earlier_verdicts = true
  local deadline = call.now + policy.get_config().activation_timeout
  queue.suspend(job, 'verdicts-ahead', 'Waits for the verdict on a job ahead of it.', deadline)
  db.write('ZADD', keys.approved_jobs, job.rank, job.id)
end

-- Starts the approved jobs that no longer have an undecided job ahead of them.
function activation.start_approved_jobs()
  while call.verdict_resolved do
    call.verdict_resolved = false
    if not db.exists(keys.approved_jobs) then return end
    local first_undecided_rank = db.read('ZRANGE', keys.undecided_jobs, 0, 0, 'WITHSCORES')[2] or '+inf'
    for _, job_id in ipairs(db.read('ZRANGE', keys.approved_jobs, '-inf', first_undecided_rank, 'BYSCORE')) do
      confirm_allocation(jobs.edit(job_id))
    end
  end
end

local function request_verdict(job)
  local provisional = job.provisional
  provisional.activation_id = meta.increment('last_evaluation_id')
  provisional.filter_queue = filter_queues.get_name(schema.QueueKind.ACTIVATION, provisional.chain)
  filter_queues.add(provisional.filter_queue, job.rank, job.id, job)
  if provisional.reserved then job.next_evaluation = nil end
end

-- Acts on a Grant of the pass `scheduler_pass`. `position` is the job's queue position, or nil if it has no filters.
function activation.apply_grant(job, grant, scheduler_pass, position)
  local provisional = {
    allocations = grant.allocations,
    backfill = grant.backfill,
    spans_nodes = grant.spans_nodes,
    growth = job.state == 'Running' or nil,
    chain = policy.get_activation_chain(job),
    scheduler_pass = scheduler_pass,
    position = position,
    units = 0,
    cores = 0,
  }
  local has_filters = provisional.chain ~= ''
  if not has_filters and (provisional.growth or not db.exists(keys.undecided_jobs)) then
    allocate(job, provisional)
    return
  end

  for _, resources in ipairs(provisional.allocations) do
    provisional.units, provisional.cores = provisional.units + resources.units, provisional.cores + resources.cores
  end
  provisional_allocations.store(job, provisional)
  if not has_filters then
    activation.approve(job)
    return
  end

  local throttling = filter_failures.throttle_job(job)
  if throttling == 'deferred' then return end
  if not provisional.growth then
    if not job.block then queue.suspend(job, 'asking', 'Waits for the verdict of its activation filters.') end
    local is_first_verdict = not job.may_repeat_events
    if is_first_verdict and not throttling then db.write_buffered('ZADD', keys.undecided_jobs, job.rank, job.id) end
  end
  request_verdict(job)
end

-- For a Queued job whose next evaluation time has come.
function activation.reevaluate(job)
  local provisional = job.provisional
  if not provisional then
    queueing.enqueue(job)
    return
  end
  if not provisional.reserved or provisional.passed_evaluation_id then
    -- It was approved, and has waited long enough for earlier verdicts.
    confirm_allocation(job)
    return
  end

  local blocker_id = queue.read_first_blocker_id()
  if provisional.chain ~= policy.get_activation_chain(job) then
    queueing.requeue(job)
  elseif blocker_id and jobs.get(blocker_id).priority >= job.priority then
    job.next_evaluation = policy.get_next_evaluation_time()
  elseif filter_failures.throttle_job(job) ~= 'deferred' then
    provisional.scheduler_pass = meta.increment('pass_count')
    request_verdict(job)
  end
end

return activation
