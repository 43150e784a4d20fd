-- Gives a node no further subjobs.
--
-- Args:
--   node
--   user
-- Reply: EmptyReply
-- Errors: not-found

local errors = require('lib.errors')
local node_state = require('lib.node_state')
local nodes = require('lib.nodes')

return function(args)
  local node = nodes.get(args.node)
  if not node then return errors.node_not_found(args.node) end
  node.drained_by = args.user
  node_state.update(node)
end
