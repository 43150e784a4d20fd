-- Appends one part to a spec that is too large for one call.
--
-- Args:
--   staging_id
-- Blobs: the part
-- Reply: EmptyReply

local db = require('lib.db')
local keys = require('lib.keys')
local schema = require('schema')

return function(args, blobs)
  local key = keys.staged_data(args.staging_id)
  db.write('RPUSH', key, blobs[1])
  db.write('EXPIRE', key, schema.STAGING_TTL_SECONDS)
end
