-- Stores an API token.
--
-- Args:
--   token  a TokenRecord
-- Reply: EmptyReply

local db = require('lib.db')
local keys = require('lib.keys')

return function(args)
  db.write('HSET', keys.tokens, args.token.hash, cjson.encode(args.token))
end
