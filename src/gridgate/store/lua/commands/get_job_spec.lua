-- Returns a job's description and its marks, as two blobs of JSON.
--
-- Args:
--   job_id
-- Reply: EmptyReply
-- Errors: not-found

local db = require('lib.db')
local errors = require('lib.errors')
local keys = require('lib.keys')

return function(args)
  local values = db.read('HMGET', keys.job(args.job_id), 'spec', 'marks')
  if not values[1] then return errors.job_not_found(args.job_id) end
  return {}, { values[1], values[2] or '[]' }
end
