-- Deletes an API token, and records that it is revoked.
--
-- Args:
--   hash
-- Reply: EmptyReply

local db = require('lib.db')
local keys = require('lib.keys')
local meta = require('lib.meta')
local restore_guard = require('lib.restore_guard')

return function(args)
  db.write('HDEL', keys.tokens, args.hash)
  if db.write('SADD', keys.revoked_tokens, args.hash) == 1 then
    meta.increment('revocation_checksum', restore_guard.get_checksum_term(args.hash))
  end
end
