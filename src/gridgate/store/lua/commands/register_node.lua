-- Registers a node's worker, which replaces any earlier one, and returns the node's open assignments.
--
-- Args:
--   node         a NodeRegistration
--   last_serial  the highest serial in the node's status files
--   cluster_id   of the cluster for which those files were written
--   replayed     the worker has sent everything that replay_assignments needs
-- Reply: RegisterReply
-- Errors: conflict

local assignments = require('lib.assignments')
local call = require('lib.call')
local db = require('lib.db')
local errors = require('lib.errors')
local event_log = require('lib.event_log')
local keys = require('lib.keys')
local meta = require('lib.meta')
local node_names = require('lib.node_names')
local node_state = require('lib.node_state')
local nodes = require('lib.nodes')
local policy = require('lib.policy')
local provisional_allocations = require('lib.provisional_allocations')
local queue = require('lib.queue')
local restore_guard = require('lib.restore_guard')
local schema = require('schema')
local util = require('lib.util')

-- After a restart Redis may hold older data, so no subjob starts until each responsive node has registered again.
local function require_confirmation_after_restart()
  if call.meta.redis_run_id == nodes.REDIS_RUN_ID then return end
  restore_guard.keep_unconfirmed()
  meta.set('redis_run_id', nodes.REDIS_RUN_ID)
  for _, node in ipairs(nodes.list()) do
    if not node.unreachable and not node.heartbeat_late then db.write('SADD', keys.unconfirmed_nodes, node.name) end
  end
end

local function compare_with_status_files(node, args)
  if args.replayed and node.replay_requested then
    node.last_serial = math.max(node.last_serial, args.last_serial)
    node.needs_replay, node.cluster_mismatch, node.replay_requested = nil, nil, nil
    nodes.stop_waiting_for(keys.nodes_needing_replay, node.name)
  elseif args.last_serial > 0 and args.cluster_id and args.cluster_id ~= call.meta.cluster_id then
    -- This Redis was empty, or is another cluster's. That is no reason to stop the other nodes.
    node.needs_replay, node.cluster_mismatch = true, true
  elseif args.last_serial > node.last_serial then
    node.needs_replay = true
    db.write('SADD', keys.nodes_needing_replay, node.name)
  end
end

-- The previous worker may have been notified of jobs, and have died before acting.
local function request_sync_of_all_jobs(node)
  for _, field in ipairs(db.read('HKEYS', keys.allocations(node.name))) do
    local job_id, is_provisional = provisional_allocations.parse_hash_field(field)
    if not is_provisional then db.write_buffered('SADD', keys.jobs_to_sync(node.name), job_id) end
  end
end

return function(args)
  local registration = args.node
  local node = nodes.get(registration.name)
  if node and node.is_placeholder then
    node.is_placeholder, node.last_serial = nil, math.max(node.last_serial, args.last_serial)
  elseif node then
    local obstacle, is_duplicate = node_names.acquire(node, registration)
    if is_duplicate then
      return errors.create('conflict', 'Another host is running as node ' .. node.name .. '. Set another node.name.')
    end
    if obstacle then return { name_in_use = obstacle } end
  end

  -- A node is unreachable until a sync has reconciled its assignments.
  node = node or { number = db.write('RPUSH', keys.node_names, registration.name), last_serial = 0, unreachable = true }
  util.copy_fields(node, registration, schema.FIELDS.NodeRegistration)
  node.redis_run_id, node.heartbeat_late = nodes.REDIS_RUN_ID, nil
  event_log.add(schema.EventType.NODE_REGISTERED, { node = node.name, cores = node.cores })
  require_confirmation_after_restart()
  compare_with_status_files(node, args)
  nodes.record_contact(node)
  node_state.update(node)
  queue.invalidate_snapshots()
  queue.request_pass()
  request_sync_of_all_jobs(node)
  nodes.stop_waiting_for(keys.unconfirmed_nodes, node.name)
  return {
    cluster_id = call.meta.cluster_id,
    config = policy.get_config(),
    policy_generation = policy.read_generation(),
    assignments = assignments.list_for_node(node.name),
    needs_replay = node.needs_replay,
    replay_after_serial = node.replay_requested and (node.cluster_mismatch and 0 or node.last_serial),
  }
end
