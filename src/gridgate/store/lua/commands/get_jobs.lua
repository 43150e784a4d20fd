-- Returns the records of jobs.
--
-- Args:
--   job_ids
--   skip_missing  omit a job that does not exist, instead of returning an error
-- Reply: JobsReply
-- Errors: not-found

local errors = require('lib.errors')
local jobs = require('lib.jobs')
local util = require('lib.util')

return function(args)
  local records = {}
  for _, job_id in ipairs(args.job_ids) do
    local json = jobs.read_json(job_id)
    if not json and not args.skip_missing then return errors.job_not_found(job_id) end
    records[#records + 1] = json or nil
  end
  return '{"jobs":' .. util.join_json(records) .. '}'
end
