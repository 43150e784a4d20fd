-- Replaces the ordinal ranges that are marked for the job's next rerun, if they are still those that the caller read.
--
-- Args:
--   job_id
--   expected_json
--   marks_json
--   history_text
-- Reply: ConditionalReply
-- Errors: not-found

local db = require('lib.db')
local errors = require('lib.errors')
local history = require('lib.history')
local jobs = require('lib.jobs')
local keys = require('lib.keys')

return function(args)
  local job = jobs.get(args.job_id)
  if not job then return errors.job_not_found(args.job_id) end
  if (db.read('HGET', keys.job(job.id), 'marks') or '[]') ~= args.expected_json then return { outdated = true } end

  -- The new revision makes a rerun that was selected from the old marks outdated.
  jobs.mark_dirty(job)
  db.write('HSET', keys.job(job.id), 'marks', args.marks_json)
  history.add(job, 'marked', args.history_text)
end
