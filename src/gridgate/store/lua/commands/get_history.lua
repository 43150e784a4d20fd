-- Returns a job's history, oldest event first.
--
-- Args:
--   job_id
-- Reply: HistoryReply
-- Errors: not-found

local db = require('lib.db')
local errors = require('lib.errors')
local keys = require('lib.keys')
local util = require('lib.util')

return function(args)
  if not db.exists(keys.job(args.job_id)) then return errors.job_not_found(args.job_id) end
  return '{"events":' .. util.join_json(db.read('LRANGE', keys.history(args.job_id), 0, -1)) .. '}'
end
