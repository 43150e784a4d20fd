-- Releases the units of an allocation that its job no longer needs or may no longer use.

local allocations = require('lib.allocations')
local dispatch = require('lib.dispatch')
local filter_queues = require('lib.filter_queues')
local jobs = require('lib.jobs')
local lifecycle = require('lib.lifecycle')

local shrinking = {}

-- Returns the size to which the allocation shrinks. It stays a multiple of the job's allocation step.
local function get_needed_units(job, allocation)
  local units = dispatch.get_allowed_units(job, allocation)
  if units == allocation.units then
    -- Keep the idle units while subjobs are pending: a subjob that spans nodes starts once enough units are idle.
    if job.pending_units then return allocation.units end
    local min_units = (job.busy_units or job.until_canceled) and jobs.get_min_units(job) or 0
    units = allocation.units - math.max(0, job.units - min_units)
  end
  local step = jobs.get_allocation_step(job)
  return math.min(allocation.units, math.ceil(math.max(units, allocation.busy_units or 0) / step) * step)
end

-- Before the last unit is released, the job's epilog runs, and its assignment is appended to `new_assignments`.
-- Without `may_assign`, an allocation that needs the epilog is kept.
function shrinking.release_unneeded_units(job, allocation, may_assign, new_assignments)
  local units = get_needed_units(job, allocation)
  if allocation.runs_node_task or units == allocation.units then return end
  if units == 0 and lifecycle.needs_epilog(job, allocation) then
    if not may_assign then return end
    allocation.epilog_started, allocation.releasing = true, true
    if dispatch.assign_node_task(job, allocation, job.epilog_task, new_assignments) then return end
  end
  allocations.shrink(job, allocation, units)
  if job.release_filters and not job.dispatch_closed then
    filter_queues.add_release(job)
    job.may_repeat_events = true
  end
end

return shrinking
