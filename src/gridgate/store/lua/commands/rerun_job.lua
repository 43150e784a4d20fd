-- Starts the next run of an ended job, with the subjobs that store/reruns.py selected.
--
-- Args:
--   job_id
--   revision       of the record from which the subjobs were selected
--   user
--   subjob_count   how many subjobs run again
--   subjob_counts  the job's new counts, by state
--   pending_units
--   staging_id     under which stage_retry_ranges has stored the selected subjobs
--   range_count    how many ranges it has stored
--   tasks_json     the new TaskRecords
--   staged_tasks   in place of tasks_json
-- Reply: ConditionalReply
-- Errors: not-found, conflict

local assignments = require('lib.assignments')
local call = require('lib.call')
local db = require('lib.db')
local errors = require('lib.errors')
local event_log = require('lib.event_log')
local filter_queues = require('lib.filter_queues')
local history = require('lib.history')
local jobs = require('lib.jobs')
local keys = require('lib.keys')
local queueing = require('lib.queueing')
local schema = require('schema')
local tasks = require('lib.tasks')
local util = require('lib.util')

return function(args)
  local job = jobs.get(args.job_id)
  if not job then return errors.job_not_found(args.job_id) end
  if job.quarantined then
    return errors.create('conflict', 'Job ' .. job.id .. ' cannot be rerun. ' .. job.reason.text)
  end
  if job.revision ~= args.revision or not jobs.has_ended(job) or job.uncleared or job.active_assignments then
    return { outdated = true }
  end
  local staged_key = keys.staged_data(args.staging_id)
  if db.read('ZCARD', staged_key) ~= args.range_count then return { outdated = true } end

  jobs.mark_dirty(job)
  assignments.delete_all(job)
  for _, field in ipairs(schema.PER_RUN_FIELDS) do job[field] = nil end
  job.run, job.requeued, job.subjob_counts = (job.run or 1) + 1, call.now, args.subjob_counts
  db.write('HDEL', keys.job(job.id), 'marks')
  local size = util.format_count(args.subjob_count, 'subjob')
  history.add(job, 'rerun', args.user .. ' began run ' .. job.run .. ', of ' .. size .. '.')
  local fields = { job_id = job.id, user = args.user, run = job.run, subjob_count = args.subjob_count }
  event_log.add(schema.EventType.JOB_RERUN, fields)

  if not job.request then
    -- It has never passed the submission filters.
    db.write('UNLINK', staged_key)
    jobs.set_state(job, 'Submitted')
    filter_queues.add_submission(job)
    return
  end
  jobs.set_state(job, 'Queued')
  job.pending_units = args.pending_units
  tasks.store_all(job, args.tasks_json, args.staged_tasks)
  db.write('UNLINK', keys.retry_ranges(job.id))
  if args.range_count > 0 then
    db.write('PERSIST', staged_key)
    db.write('RENAME', staged_key, keys.retry_ranges(job.id))
  end
  queueing.enqueue(job)
end
