-- Deletes ended jobs after the retention period.

local assignments = require('lib.assignments')
local call = require('lib.call')
local db = require('lib.db')
local filter_queues = require('lib.filter_queues')
local jobs = require('lib.jobs')
local keys = require('lib.keys')
local policy = require('lib.policy')
local quarantine = require('lib.quarantine')
local results = require('lib.results')
local specs = require('lib.specs')

local expiry = {}

local function delete_job(job, has_children)
  local id = job.id
  assignments.delete_all(job)
  results.delete_all(job)
  specs.release_parts(job)
  if job.quarantined then quarantine.acknowledge(job) end
  db.write('ZREM', keys.jobs_by_state(job.state), id)
  db.write('ZREM', keys.jobs_by_owner(job.owner), id)
  db.write('ZREM', keys.expiring_jobs, id)
  if job.key and not job.quarantined then
    db.write('HDEL', keys.job_ids_by_key, jobs.get_key_field(job.owner, job.key))
  end
  if job.pending_change then filter_queues.remove_submission(job) end
  db.write('UNLINK', keys.job(id), keys.history(id), keys.retry_ranges(id), keys.waiter(id))
  db.write('UNLINK', keys.output(id), keys.chunk_index(id), keys.parents(id), keys.task_records(id))
  if has_children then db.write('SADD', keys.parents_to_notify, id) end
end

local function delete_job_if_unneeded(job_id)
  local job, has_children = jobs.get(job_id), db.exists(keys.children(job_id))
  -- Children that have yet to be told that it finished would fail for a missing parent.
  if job.state == 'Finished' and has_children then return false end
  delete_job(job, has_children)
  return true
end

-- Deletes up to `limit` jobs, and returns true if it deleted any and more may be due.
function expiry.delete_expired_jobs(limit)
  local job_ids = db.read_members_up_to(keys.expiring_jobs, call.now - policy.get_config().retention, limit)
  local deleted_any = false
  for _, job_id in ipairs(job_ids) do
    local _, was_deleted = quarantine.isolate(job_id, delete_job_if_unneeded, job_id)
    if was_deleted then
      deleted_any = true
      if jobs.is_over_budget() then return true end
    end
  end
  return deleted_any and #job_ids == limit
end

return expiry
