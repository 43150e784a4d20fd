-- Fails a job whose data Python cannot decode, unless it has expired or is already quarantined.
--
-- Args:
--   job_id
--   cause
-- Reply: EmptyReply

local damage = require('lib.damage')
local db = require('lib.db')
local jobs = require('lib.jobs')
local keys = require('lib.keys')
local quarantine = require('lib.quarantine')
local schema = require('schema')

local function is_indexed(job_id)
  for _, state in ipairs(schema.JOB_STATES) do
    if db.read('ZSCORE', keys.jobs_by_state(state), job_id) then return true end
  end
  return false
end

return function(args)
  local record = damage.try_decode(jobs.read_json(args.job_id))
  if is_indexed(args.job_id) and not (record and record.quarantined) then
    quarantine.quarantine_job(args.job_id, args.cause)
  end
end
