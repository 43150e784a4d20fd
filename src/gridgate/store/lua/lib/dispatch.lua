-- Assigns a job's pending subjobs to the idle units of one of its allocations.

local allocations = require('lib.allocations')
local assignments = require('lib.assignments')
local jobs = require('lib.jobs')
local nodes = require('lib.nodes')
local pending_subjobs = require('lib.pending_subjobs')
local schema = require('schema')
local tasks = require('lib.tasks')

local dispatch = {}

local TARGET_ASSIGNMENT_SECONDS = 0.1
local MAX_ASSIGNMENT_SIZE = 200
-- How many runnable tasks that do not fit are skipped in search of one that does.
local MAX_SKIPPED_TASKS = 32

-- Returns the number of the allocation's units on which the job may go on running subjobs.
function dispatch.get_allowed_units(job, allocation)
  local must_release = job.dispatch_closed or allocation.releasing or jobs.is_held(job)
    or nodes.get(allocation.node).state ~= 'online'
  return must_release and 0 or allocation.target_units or allocation.units
end

local function count_assignable_units(job, allocation)
  if allocation.runs_node_task or (job.prolog_task and not allocation.prolog_done) then return 0 end
  return math.max(0, dispatch.get_allowed_units(job, allocation) - (allocation.busy_units or 0))
end

local function build_slot(job, allocation, units)
  local slot = allocations.get_fraction(job, allocation, units)
  slot.allocation_id = allocation.id
  return slot
end

-- Returns the slots for one subjob of the task, the first in `allocation`, or nil if too few units are idle.
local function find_slots(job, allocation, task)
  local units = math.min(count_assignable_units(job, allocation), task.max_units)
  if units == 0 then return nil end
  local slots = { build_slot(job, allocation, units) }
  if job.spans_nodes and units < task.max_units then
    for _, other in ipairs(allocations.list(job)) do
      local extra_units = other ~= allocation and math.min(count_assignable_units(job, other), task.max_units - units)
      if extra_units and extra_units > 0 then
        slots[#slots + 1] = build_slot(job, other, extra_units)
        units = units + extra_units
      end
    end
  end
  return units >= task.min_units and slots or nil
end

-- Returns how many subjobs to assign together: enough for TARGET_ASSIGNMENT_SECONDS, but no more than have been
-- measured, and few enough that no other slot is left idle at the end of the sweep.
local function get_assignment_size(job, task)
  if not task.estimated_duration or task.type ~= schema.TaskType.SWEEP then return 1 end
  local size_by_duration = TARGET_ASSIGNMENT_SECONDS / math.max(task.estimated_duration, 1e-6)
  local size_by_balance = task.pending_count * task.min_units / (2 * job.units)
  local size = math.min(size_by_duration, size_by_balance, task.duration_samples, MAX_ASSIGNMENT_SIZE)
  return math.max(1, math.floor(size))
end

local function create_assignment(job, allocation, task, size, slots, is_node_task)
  local node, assignment = nodes.get(allocation.node), pending_subjobs.take(job, task, size)
  node.last_serial = node.last_serial + 1
  nodes.mark_dirty(node)
  assignment.serial, assignment.is_node_task = node.last_serial, is_node_task
  assignment.slots, assignment.occupies_slots = slots, true
  allocation.has_run_assignment, allocation.runs_node_task = true, is_node_task
  for _, slot in ipairs(slots) do allocations.add_busy_units(job, allocations.get(job, slot.node), slot.units) end
  assignments.create(job, task, node, assignment)
  return assignment
end

-- Assigns the prolog or epilog `task_number` to the whole allocation, and appends the assignment to `new_assignments`.
-- Returns false if the task has used up its ordinals.
function dispatch.assign_node_task(job, allocation, task_number, new_assignments)
  local task = tasks.edit(job, task_number)
  if task.pending_count == 0 then return false end
  local slots = { build_slot(job, allocation, allocation.units) }
  new_assignments[#new_assignments + 1] = create_assignment(job, allocation, task, 1, slots, true)
  return true
end

local function assign_prolog(job, allocation, new_assignments)
  local is_due = not allocation.prolog_done and not allocation.busy_units
    and dispatch.get_allowed_units(job, allocation) > 0
  if is_due and not dispatch.assign_node_task(job, allocation, job.prolog_task, new_assignments) then
    allocation.prolog_done = true
    allocations.mark_dirty(allocation)
  end
end

-- Fills the allocation's idle units, after the job's prolog, and appends the assignments to `new_assignments`.
function dispatch.assign_subjobs(job, allocation, new_assignments)
  if job.prolog_task then assign_prolog(job, allocation, new_assignments) end
  for _, number in ipairs(tasks.list_runnable(job, MAX_SKIPPED_TASKS + allocation.units)) do
    local task = tasks.edit(job, number)
    while task.pending_count > 0 do
      local slots = find_slots(job, allocation, task)
      if not slots then break end
      local size = get_assignment_size(job, task)
      new_assignments[#new_assignments + 1] = create_assignment(job, allocation, task, size, slots, nil)
    end
    if count_assignable_units(job, allocation) == 0 then return end
  end
end

return dispatch
