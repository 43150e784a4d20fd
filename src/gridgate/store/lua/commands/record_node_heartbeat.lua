-- Records that a node's worker is alive, and returns whether it has work, whose notification may have been lost.
--
-- Args:
--   node
--   worker_id
--   library    the function library that the worker uses
--   has_fault  the node cannot launch commands
-- Reply: NodeHeartbeatReply

local call = require('lib.call')
local db = require('lib.db')
local keys = require('lib.keys')
local node_state = require('lib.node_state')
local nodes = require('lib.nodes')
local policy = require('lib.policy')

return function(args)
  local node = nodes.get(args.node)
  if not nodes.is_registered(node, args.worker_id) then return { must_register = true } end
  if node.unreachable or node.heartbeat_late or node.replay_requested then return { must_register = true } end

  nodes.record_contact(node)
  db.write('ZADD', keys.libraries, call.now, args.library)
  if node.fault and not args.has_fault then
    node.fault = nil
    node_state.update(node)
  end
  if node.launch_retry_time and node.launch_retry_time <= call.now then
    node.launch_retry_time = nil
    node_state.update(node)
  end
  local has_work = db.exists(keys.jobs_to_sync(node.name)) and nodes.is_data_confirmed()
  node.work_waiting_since = has_work and (node.work_waiting_since or call.now) or nil
  return {
    policy_generation = policy.read_generation(),
    has_work = has_work,
  }
end
