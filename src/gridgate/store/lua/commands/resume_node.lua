-- Ends a node's drain, and clears its fault and its failed launches.
--
-- Args:
--   node
-- Reply: EmptyReply
-- Errors: not-found

local errors = require('lib.errors')
local launch_failures = require('lib.launch_failures')
local node_state = require('lib.node_state')
local nodes = require('lib.nodes')
local problems = require('lib.problems')

return function(args)
  local node = nodes.get(args.node)
  if not node then return errors.node_not_found(args.node) end
  node.drained_by, node.fault = nil, nil
  launch_failures.reset_node(node)
  node_state.update(node)
  problems.clear('damaged-node-record', node.name)
end
