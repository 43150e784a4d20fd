-- Returns all nodes, and the allocations on them.
--
-- Args:
-- Reply: NodesReply

local allocations = require('lib.allocations')
local db = require('lib.db')
local keys = require('lib.keys')
local util = require('lib.util')

return function()
  return util.format_json_object({
    nodes = util.join_json(db.read('HVALS', keys.nodes)),
    allocations = util.join_json(allocations.read_all_json()),
  })
end
