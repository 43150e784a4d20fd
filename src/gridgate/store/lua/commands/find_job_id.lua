-- Returns the id of one of an owner's jobs, if there is such a job.
--
-- Args:
--   owner
--   key    by default, the owner's newest job is returned
-- Reply: JobIdReply

local db = require('lib.db')
local jobs = require('lib.jobs')
local keys = require('lib.keys')

return function(args)
  local job_id
  if args.key then
    job_id = db.read('HGET', keys.job_ids_by_key, jobs.get_key_field(args.owner, args.key))
  else
    job_id = db.read('ZRANGE', keys.jobs_by_owner(args.owner), -1, -1)[1]
  end
  return { job_id = job_id and tonumber(job_id) or nil }
end
