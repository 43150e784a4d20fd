-- Returns the names of all nodes, in the order of their numbers.
--
-- Args:
-- Reply: NodeNamesReply

local db = require('lib.db')
local keys = require('lib.keys')

return function()
  return { names = db.read('LRANGE', keys.node_names, 0, -1) }
end
