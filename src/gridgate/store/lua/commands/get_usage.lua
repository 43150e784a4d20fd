-- Returns the samples of allocated cores, oldest first.
--
-- Args:
-- Reply: UsageReply

local db = require('lib.db')
local keys = require('lib.keys')
local util = require('lib.util')

return function()
  return '{"samples":' .. util.join_json(db.read('LRANGE', keys.usage, 0, -1)) .. '}'
end
