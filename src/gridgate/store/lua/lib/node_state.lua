-- Changes a node's state, and updates the jobs that have allocations on it.

local allocations = require('lib.allocations')
local assignment_reports = require('lib.assignment_reports')
local assignments = require('lib.assignments')
local call = require('lib.call')
local db = require('lib.db')
local event_log = require('lib.event_log')
local history = require('lib.history')
local jobs = require('lib.jobs')
local keys = require('lib.keys')
local lifecycle = require('lib.lifecycle')
local nodes = require('lib.nodes')
local provisional_allocations = require('lib.provisional_allocations')
local quarantine = require('lib.quarantine')
local queue = require('lib.queue')
local queueing = require('lib.queueing')
local schema = require('schema')

local node_state = {}

local function visit_allocation(node, job_id, is_provisional, visit)
  local job = jobs.edit(job_id)
  if not is_provisional then
    local allocation = allocations.get(job, node.name)
    if allocation then visit(job, allocation) end
  elseif job.state == 'Queued' then
    queueing.requeue(job)
  else
    provisional_allocations.withdraw(job)
  end
end

-- Withdraws the provisional allocations on the node, and calls visit(job, allocation) for each of the others.
local function visit_allocations(node, visit)
  for _, field in ipairs(db.read('HKEYS', keys.allocations(node.name))) do
    local job_id, is_provisional = provisional_allocations.parse_hash_field(field)
    quarantine.isolate(job_id, visit_allocation, node, job_id, is_provisional, visit)
  end
end

-- Returns why the node takes no new work, or nil.
local function describe_drain_cause(node)
  if node.heartbeat_late then return 'heartbeat is late' end
  if node.needs_replay then return 'status files are newer than Redis' end
  if node.launch_retry_time then return 'launches keep failing' end
  return node.fault or (node.drained_by and 'drained by ' .. node.drained_by)
end

-- Derives `node.state`. Call after changing any field from which it follows.
function node_state.update(node)
  local old_state, drain_cause = node.state, describe_drain_cause(node)
  node.state = node.unreachable and 'unreachable' or drain_cause and 'draining' or 'online'
  nodes.mark_dirty(node)
  if node.state == old_state then return end
  node.state_since = call.now

  -- A new node is unreachable until its first sync, which is not worth logging.
  if old_state then
    event_log.add(schema.EventType.NODE_STATE_CHANGED, { node = node.name, state = node.state, cause = drain_cause })
  end
  queue.invalidate_snapshots()
  queue.request_pass()
  if node.state == 'draining' then
    visit_allocations(node, function(job) nodes.request_sync(node.name, job) end)
  end
end

-- Long before a node counts as lost, it gets no new work, and jobs release the allocations that it has never used.
function node_state.mark_late(node)
  node.heartbeat_late = true
  node_state.update(node)
  nodes.stop_waiting_for(keys.unconfirmed_nodes, node.name)
  visit_allocations(node, function(job, allocation)
    if allocation.busy_units or allocation.has_run_assignment then return end
    allocations.shrink(job, allocation, 0)
    lifecycle.advance(job)
  end)
end

local function mark_assignment_lost(node, serial)
  local assignment = assignments.get(node.name, serial)
  if not assignment or assignment.state ~= 'running' then return end
  assignments.set_state(jobs.edit(assignment.job), assignment, 'lost')
  assignment_reports.log_event(schema.EventType.SUBJOBS_LOST, assignment)
end

-- The node's running subjobs become UNKNOWN, and its jobs continue on other nodes.
function node_state.mark_lost(node)
  node.unreachable = true
  node_state.update(node)
  nodes.stop_waiting_for(keys.unconfirmed_nodes, node.name)
  for _, serial in ipairs(db.read('HKEYS', keys.assignments(node.name))) do
    quarantine.isolate(nil, mark_assignment_lost, node, serial)
  end
  visit_allocations(node, function(job, allocation)
    history.add(job, 'lost', 'Node ' .. node.name .. ' became unresponsive.')
    -- Units that are still busy belong to subjobs that run on other nodes and span to this one.
    allocations.add_busy_units(job, allocation, -(allocation.busy_units or 0))
    -- The filters get no release call, because the subjobs may still be running and using their licences.
    allocations.shrink(job, allocation, 0)
    lifecycle.advance(job)
  end)
end

return node_state
