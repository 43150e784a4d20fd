-- Returns one value of a filter's own state as a blob, which is empty if there is none.
--
-- Args:
--   filter
--   key
-- Reply: EmptyReply

local db = require('lib.db')
local keys = require('lib.keys')

return function(args)
  return {}, { db.read('HGET', keys.filter_state(args.filter), args.key) or '' }
end
