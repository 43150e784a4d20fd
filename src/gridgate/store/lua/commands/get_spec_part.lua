-- Returns one part of a large spec as a blob, or no blob after the last part.
--
-- Args:
--   staging_id
--   part_index
-- Reply: EmptyReply

local db = require('lib.db')
local keys = require('lib.keys')

return function(args)
  return {}, { db.read('LINDEX', keys.staged_data(args.staging_id), args.part_index) or nil }
end
