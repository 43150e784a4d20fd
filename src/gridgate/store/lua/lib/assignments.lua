-- Assignment records (AssignmentRecord). An assignment's state determines how its open subjobs count in the job, and
-- whether it occupies its slots. store/schema/nodes.py describes the states.

local allocations = require('lib.allocations')
local call = require('lib.call')
local damage = require('lib.damage')
local db = require('lib.db')
local jobs = require('lib.jobs')
local keys = require('lib.keys')
local meta = require('lib.meta')
local nodes = require('lib.nodes')
local queue = require('lib.queue')
local record_cache = require('lib.record_cache')
local util = require('lib.util')

local assignments = {}

local function get_id(node_name, serial)
  return string.format('%s %d', node_name, serial)
end

-- Returns the running job that lists the assignment, for when the record cannot tell.
local function find_job_id(id)
  for _, job_id in ipairs(db.read('SMEMBERS', keys.allocated_jobs)) do
    if db.read('SISMEMBER', keys.job_assignments(job_id), id) == 1 then return tonumber(job_id) end
  end
  return nil
end

function assignments.get(node_name, serial)
  local id = get_id(node_name, serial)
  local assignment = call.assignments.records[id]
  if assignment == nil then
    assignment = record_cache.load(call.assignments, id, db.read('HGET', keys.assignments(node_name), serial))
    if assignment == nil or assignment and not assignment.job then damage.raise('AssignmentRecord', find_job_id(id)) end
  end
  return assignment or nil
end

-- `id` is "<node> <serial>".
function assignments.get_by_id(id)
  return assignments.get(id:match('^(%S+) (%d+)$'))
end

function assignments.list_for_node(node_name)
  local list = {}
  for _, serial in ipairs(db.read('HKEYS', keys.assignments(node_name))) do
    list[#list + 1] = assignments.get(node_name, serial)
  end
  return list
end

function assignments.list_for_job(job)
  local list = {}
  for _, id in ipairs(db.read('SMEMBERS', keys.job_assignments(job.id))) do
    list[#list + 1] = assignments.get_by_id(id)
  end
  return list
end

-- Stores the record and indexes it under its job, without changing the job's counts.
function assignments.store(job, assignment)
  local id = get_id(assignment.node, assignment.serial)
  db.write('SADD', keys.job_assignments(job.id), id)
  record_cache.mark_dirty(call.assignments, id, assignment)
end

function assignments.delete(job, assignment)
  local id = get_id(assignment.node, assignment.serial)
  record_cache.remove(call.assignments, id)
  db.write_buffered('HDEL', keys.assignments(assignment.node), assignment.serial)
  db.write('SREM', keys.job_assignments(job.id), id)
end

function assignments.delete_all(job)
  for _, assignment in ipairs(assignments.list_for_job(job)) do assignments.delete(job, assignment) end
end

function assignments.counts_as_running(assignment)
  return assignment.state == 'running' or assignment.state == 'dead_unconfirmed'
end

function assignments.count_open_subjobs(assignment)
  return assignment.count - assignment.done_count
end

-- Adds the assignment's open subjobs to the job's counts, or subtracts them if `sign` is -1.
local function update_job_counts(job, assignment, sign)
  local change = sign * assignments.count_open_subjobs(assignment)
  if assignments.counts_as_running(assignment) then
    jobs.count_subjobs(job, 'RUNNING', change)
    util.increment(job, 'active_assignments', sign)
    return
  end
  jobs.count_subjobs(job, 'UNKNOWN', change)
  if assignment.state ~= 'cleared' then util.increment(job, 'uncleared', change) end
  if assignment.state == 'lost' then
    util.increment(job, 'lost_assignments', sign)
    local id = get_id(assignment.node, assignment.serial)
    if sign > 0 then
      assignment.lost_at = assignment.lost_at or meta.get_number('monitor_uptime')
      db.write('ZADD', keys.lost_assignments, assignment.lost_at, id)
    else
      db.write('ZREM', keys.lost_assignments, id)
    end
  end
end

function assignments.release_slots(job, assignment)
  if not assignment.occupies_slots then return end
  assignment.occupies_slots = nil
  for _, slot in ipairs(assignment.slots) do
    local allocation = allocations.get(job, slot.node)
    -- The slot's node may have been lost since, and have returned with a new allocation.
    if allocation and allocation.id == slot.allocation_id then
      allocations.add_busy_units(job, allocation, -slot.units)
      if assignment.is_node_task then allocation.runs_node_task = nil end
      nodes.request_sync(slot.node, job)
    end
  end
end

-- A node has returned with the subjob still running, so its resources are the job's again until it ends.
local function reoccupy_slot(job, assignment)
  local slot = assignment.slots[1]
  local existing = allocations.get(job, slot.node)
  local is_releasing = not existing or existing.releasing
  if existing and job.request.exclusive then slot.cores = 0 end
  local allocation = allocations.grow(job, slot)
  allocation.releasing, allocation.has_run_assignment = is_releasing or nil, true
  allocation.runs_node_task, allocation.prolog_done = assignment.is_node_task, not assignment.is_node_task or nil
  allocations.add_busy_units(job, allocation, slot.units)
  slot.allocation_id = allocation.id
  assignment.slots, assignment.occupies_slots, assignment.lost_at = { slot }, true, nil
  queue.invalidate_snapshots()
end

-- Subtracts the assignment from the job's counts. The caller then changes it, and calls enter_state or delete.
function assignments.leave_state(job, assignment)
  update_job_counts(job, assignment, -1)
end

function assignments.enter_state(job, assignment, state)
  assignment.state = state
  if state ~= 'running' then
    assignments.release_slots(job, assignment)
  elseif not assignment.occupies_slots then
    reoccupy_slot(job, assignment)
  end
  update_job_counts(job, assignment, 1)
  record_cache.mark_dirty(call.assignments, get_id(assignment.node, assignment.serial), assignment)
end

function assignments.set_state(job, assignment, state)
  assignments.leave_state(job, assignment)
  assignments.enter_state(job, assignment, state)
end

-- Completes and stores a new running assignment on `node`, of which the caller has set the serial, subjobs and slots.
function assignments.create(job, task, node, assignment)
  assignment.job, assignment.task, assignment.done_count = job.id, task.number, assignment.done_count or 0
  assignment.node, assignment.boot_id, assignment.spool_id = node.name, node.boot_id, node.spool_id
  assignments.store(job, assignment)
  assignments.enter_state(job, assignment, 'running')
end

local function save_assignment(assignment)
  db.write_buffered('HSET', keys.assignments(assignment.node), assignment.serial, cjson.encode(assignment))
end

function assignments.flush()
  record_cache.flush(call.assignments, save_assignment)
end

return assignments
