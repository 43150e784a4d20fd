-- Stores some of the task records of a job that has too many for one call, for its admission or rerun to take over.
--
-- Args:
--   staging_id
--   first_number
-- Blobs: TaskRecords
-- Reply: EmptyReply

local db = require('lib.db')
local keys = require('lib.keys')
local schema = require('schema')
local tasks = require('lib.tasks')

return function(args, blobs)
  local key = keys.staged_data(args.staging_id)
  tasks.write_records(key, args.first_number, blobs)
  db.write('EXPIRE', key, schema.STAGING_TTL_SECONDS)
end
