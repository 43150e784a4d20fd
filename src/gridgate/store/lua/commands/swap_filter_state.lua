-- Sets one value of a filter's own state, if it still is the expected one.
--
-- Args:
--   filter
--   key
-- Blobs: the expected value and the new one; an empty blob stands for no value
-- Reply: ConditionalReply

local db = require('lib.db')
local keys = require('lib.keys')

return function(args, blobs)
  local state_key, expected_value, new_value = keys.filter_state(args.filter), blobs[1], blobs[2]
  if (db.read('HGET', state_key, args.key) or '') ~= expected_value then return { outdated = true } end
  if new_value == '' then
    db.write('HDEL', state_key, args.key)
  else
    db.write('HSET', state_key, args.key, new_value)
  end
end
