-- Applies the plan of a scheduling pass, unless the fencing token has changed since its snapshot. If it has not,
-- resources can only have been freed meanwhile, so whatever fitted in the snapshot still fits.
--
-- Args:
--   fencing_token
--   plan           a Plan
-- Reply: CommitPlanReply

local activation = require('lib.activation')
local allocations = require('lib.allocations')
local jobs = require('lib.jobs')
local meta = require('lib.meta')
local nodes = require('lib.nodes')
local policy = require('lib.policy')
local queue = require('lib.queue')
local queueing = require('lib.queueing')

local function has_any_started(job_ids)
  for _, job_id in ipairs(job_ids) do
    local job = jobs.get(job_id)
    if job and job.state == 'Running' then return true end
  end
  return false
end

local function apply_evictions(job_ids)
  for _, job_id in ipairs(job_ids) do
    local job = jobs.edit(job_id)
    if job and job.provisional then queueing.requeue(job) end
  end
end

local function apply_preemptions(preemptions)
  for _, preemption in ipairs(preemptions) do
    local job = jobs.get(preemption.job)
    local allocation = job and allocations.get(job, preemption.node)
    if allocation then
      local target_units = preemption.target_units
      allocation.target_units = target_units ~= cjson.null and target_units < allocation.units and target_units or nil
      allocations.mark_dirty(allocation)
      nodes.request_sync(allocation.node, job)
    end
  end
end

local function can_take_grant(job)
  if not job or job.provisional or job.dispatch_closed or jobs.is_held(job) then return false end
  return job.in_queue or job.state == 'Running' or (job.block ~= nil and not job.next_evaluation)
end

-- Returns the number of grants that took effect. The next pass makes those beyond the call's budget again.
local function apply_grants(grants, scheduler_pass)
  -- The filters get each job's position as it was before any of these jobs left the queue.
  local positions, job_count = {}, 0
  for index, grant in ipairs(grants) do
    if index > 1 and jobs.is_over_budget() then break end
    local job = jobs.get(grant.job)
    job_count = index
    if job and policy.get_activation_chain(job) ~= '' then positions[index] = queue.get_position(job) end
  end

  local grant_count = 0
  for index = 1, job_count do
    local grant = grants[index]
    local job = jobs.get(grant.job)
    if can_take_grant(job) then
      jobs.mark_dirty(job)
      activation.apply_grant(job, grant, scheduler_pass, positions[index])
      grant_count = grant_count + 1
    end
  end
  return grant_count
end

return function(args)
  local plan = args.plan
  if meta.get_number('fencing_token') ~= args.fencing_token or has_any_started(plan.evictions) then
    return { outdated = true }
  end
  queue.invalidate_snapshots()
  apply_evictions(plan.evictions)
  apply_preemptions(plan.preemptions)
  local grant_count = apply_grants(plan.grants, meta.increment('pass_count'))
  return { grant_count = grant_count, more = grant_count > 0 and queue.has_waiting_jobs() }
end
