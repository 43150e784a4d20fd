-- Returns each node's name and then its record as blobs, for a search for damaged records.
--
-- Args:
-- Reply: EmptyReply

local db = require('lib.db')
local keys = require('lib.keys')

return function()
  return {}, db.read('HGETALL', keys.nodes)
end
