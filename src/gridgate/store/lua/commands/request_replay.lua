-- For `recover`: tells the nodes whose status files are newer than Redis to replay them, and stops waiting for
-- unresponsive nodes. Returns the nodes that have yet to finish.
--
-- Args:
-- Reply: NodeNamesReply

local db = require('lib.db')
local keys = require('lib.keys')
local node_state = require('lib.node_state')
local nodes = require('lib.nodes')

return function()
  local pending_names = {}
  for _, node in ipairs(nodes.list()) do
    local is_responsive = nodes.has_recent_heartbeat(node)
    if node.needs_replay and not is_responsive then
      nodes.stop_waiting_for(keys.nodes_needing_replay, node.name)
    elseif node.needs_replay then
      pending_names[#pending_names + 1] = node.name
      -- Every node must first return the subjobs that it never started, since another may have run them since.
      if not db.exists(keys.unconfirmed_nodes) and not node.replay_requested then
        node.replay_requested = true
        nodes.mark_dirty(node)
      end
    elseif not is_responsive and db.read('SISMEMBER', keys.unconfirmed_nodes, node.name) == 1 then
      node_state.mark_lost(node)
    end
  end
  return { names = pending_names }
end
