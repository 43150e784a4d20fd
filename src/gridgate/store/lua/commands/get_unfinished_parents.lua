-- Returns, for each job, the number of its unfinished parents and the first of them with their states.
--
-- Args:
--   job_ids
--   limit    parents for each job
-- Reply: ParentsReply

local db = require('lib.db')
local keys = require('lib.keys')

local function read_failed_state(job_id)
  for _, state in ipairs({ 'Failed', 'Canceled' }) do
    if db.read('ZSCORE', keys.jobs_by_state(state), job_id) then return state end
  end
  return nil
end

return function(args)
  local summaries = {}
  for index, job_id in ipairs(args.job_ids) do
    local summary = { count = db.read('ZCARD', keys.parents(job_id)), first_ids = {} }
    for position, parent_id in ipairs(db.read('ZRANGE', keys.parents(job_id), 0, args.limit - 1)) do
      summary.first_ids[position] = tonumber(parent_id)
      if not summary.failed_state then
        summary.failed_state = read_failed_state(parent_id)
        summary.failed_id = summary.failed_state and tonumber(parent_id)
      end
    end
    summaries[index] = summary
  end
  return { summaries = summaries }
end
