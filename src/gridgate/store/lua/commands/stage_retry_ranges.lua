-- Stores some of the subjobs of a rerun, for rerun_job to take over. A rerun may have too many ranges for one call.
--
-- Args:
--   staging_id
--   ranges      the first ordinal and the count of each range of selected subjobs
-- Reply: EmptyReply

local db = require('lib.db')
local keys = require('lib.keys')
local pending_subjobs = require('lib.pending_subjobs')
local schema = require('schema')

return function(args)
  local key = keys.staged_data(args.staging_id)
  for _, range in ipairs(args.ranges) do
    db.write_buffered('ZADD', key, range[1], pending_subjobs.format_range(range[1], range[2], {}))
  end
  db.write('EXPIRE', key, schema.STAGING_TTL_SECONDS)
end
