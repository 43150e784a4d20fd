-- Returns the first Queued jobs of four indexes: blockers, jobs with a provisional allocation, the queue, and jobs by
-- their next evaluation.
--
-- Args:
--   limit  for each index
-- Reply: JobsReply

local db = require('lib.db')
local jobs = require('lib.jobs')
local keys = require('lib.keys')

return function(args)
  local job_ids, is_listed = {}, {}
  for _, key in ipairs({ keys.blocking_jobs, keys.provisional_jobs, keys.queue, keys.due_jobs }) do
    for _, job_id in ipairs(db.read_members_up_to(key, '+inf', args.limit)) do
      if not is_listed[job_id] and jobs.get(job_id).state == 'Queued' then job_ids[#job_ids + 1] = job_id end
      is_listed[job_id] = true
    end
  end
  return '{"jobs":' .. jobs.read_json_array(job_ids) .. '}'
end
