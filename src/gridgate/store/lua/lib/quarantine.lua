-- Fails a job that has a damaged record, so that it cannot stop the commands that handle other jobs as well.
--
-- Nothing here trusts the job's records. The job is removed from every index, its resources are freed, and it gets a
-- new record in state Failed. The old one stays in the field `damaged_record` of the job's hash until the job expires.

local call = require('lib.call')
local damage = require('lib.damage')
local db = require('lib.db')
local event_log = require('lib.event_log')
local filter_queues = require('lib.filter_queues')
local history = require('lib.history')
local jobs = require('lib.jobs')
local keys = require('lib.keys')
local meta = require('lib.meta')
local nodes = require('lib.nodes')
local policy = require('lib.policy')
local problems = require('lib.problems')
local queue = require('lib.queue')
local record_cache = require('lib.record_cache')
local schema = require('schema')

local quarantine = {}

local PROBLEM_CODE = 'damaged-record'
local PROBLEM_TEXT = 'Jobs have failed because of damaged records in Redis. `gridgate cancel JOB` acknowledges one.'

-- Returns those fields of the old record that have the expected types.
local function salvage_fields(json)
  local old = damage.try_decode(json) or { owner = json:match('"owner":"([%w%p]-)"') }
  local fields = { reason_code = json:match('"reason":{.-"code":"([%w-]+)"') }
  for _, name in ipairs({ 'owner', 'name', 'project', 'key' }) do
    fields[name] = type(old[name]) == 'string' and old[name] or nil
  end
  return fields
end

local function discard_cached_records(job_id)
  call.jobs.records[job_id], call.previous_index_entries[job_id] = false, nil
  for _, cache in ipairs({ call.tasks, call.allocations, call.assignments }) do
    for id, record in pairs(cache.records) do
      if record and record.job == job_id then record_cache.remove(cache, id) end
    end
  end
  for index = #call.jobs_to_advance, 1, -1 do
    if call.jobs_to_advance[index].id == job_id then table.remove(call.jobs_to_advance, index) end
  end
end

local function remove_from_queues(job_id)
  if db.write('ZREM', keys.queue, job_id) == 1 then
    for _, request_id in ipairs(db.read('ZRANGE', keys.request_queues, 0, -1)) do
      if db.write('ZREM', keys.request_queue(request_id), job_id) == 1 then
        db.write('ZREM', keys.request_queue_by_estimate(request_id), job_id)
        call.changed_request_queues[request_id] = true
        break
      end
    end
  end
  filter_queues.flush()
  for _, stage in ipairs(schema.FILTER_STAGES) do
    for _, name in ipairs(db.read('ZRANGE', keys.filter_queues(stage), 0, -1)) do
      filter_queues.remove(name, job_id)
    end
  end
end

-- If the record no longer shows the reason, one count stays too high until monitor_cluster finds no job queued.
local function remove_from_indexes(job_id, reason_code)
  reason_code = reason_code or 'resources'
  local was_queued = db.read('ZSCORE', keys.jobs_by_state('Queued'), job_id)
  if was_queued and tonumber(db.read('HGET', keys.reason_counts, reason_code) or 0) > 0 then
    db.write('HINCRBY', keys.reason_counts, reason_code, -1)
  end
  for _, state in ipairs(schema.JOB_STATES) do db.write('ZREM', keys.jobs_by_state(state), job_id) end
  for _, key in ipairs({
    keys.expiring_jobs, keys.due_jobs, keys.blocking_jobs, keys.provisional_jobs, keys.undecided_jobs,
    keys.approved_jobs,
  }) do
    db.write('ZREM', key, job_id)
  end
  for _, key in ipairs({ keys.allocated_jobs, keys.underallocated_jobs, keys.jobs_to_propagate }) do
    db.write('SREM', key, job_id)
  end
  remove_from_queues(job_id)
  problems.remove_job_from_all(job_id)
end

-- Deletes the job's allocations and assignments, and makes their nodes cancel the commands.
local function release_resources(job)
  for _, node_name in ipairs(db.read('HKEYS', keys.nodes)) do
    db.write('HDEL', keys.allocations(node_name), job.id, '+' .. job.id)
  end
  for _, id in ipairs(db.read('SMEMBERS', keys.job_assignments(job.id))) do
    local node_name, serial = id:match('^(%S+) (%d+)$')
    record_cache.remove(call.assignments, id)
    db.write('HDEL', keys.assignments(node_name), serial)
    db.write('ZREM', keys.lost_assignments, id)
    job.serials_to_cancel = job.serials_to_cancel or {}
    job.serials_to_cancel[node_name] = job.serials_to_cancel[node_name] or {}
    table.insert(job.serials_to_cancel[node_name], tonumber(serial))
    nodes.request_sync(node_name, job)
  end
  db.write(
    'UNLINK', keys.job_nodes(job.id), keys.job_assignments(job.id), keys.runnable_tasks(job.id),
    keys.retry_ranges(job.id), keys.task_worklist(job.id), keys.parents(job.id)
  )
  -- Which filters hold something for the job is unknown, so all are told.
  local filter_names = policy.list_activation_filters()
  for _, filter in ipairs(filter_names) do db.write('HDEL', keys.filter_reservations(filter), job.id) end
  if #filter_names > 0 then
    filter_queues.add_release_call(job, filter_names, meta.increment('last_evaluation_id'))
  end
  call.verdict_resolved = true
  queue.invalidate_snapshots()
  queue.request_pass(job)
end

-- `cause` completes the sentence "Its data in Redis is damaged: ...".
function quarantine.quarantine_job(job_id, cause)
  local old_json = jobs.read_json(job_id) or ''
  local salvaged = salvage_fields(old_json)
  discard_cached_records(job_id)
  remove_from_indexes(job_id, salvaged.reason_code)

  local text = 'Its data in Redis is damaged: ' .. cause .. '. Submit it again if it is still needed.'
  local job = {
    id = job_id, owner = salvaged.owner or '', name = salvaged.name, project = salvaged.project, key = salvaged.key,
    template = '', priority = 0, subjob_counts = {}, submitted = call.now, ended = call.now,
    state = 'Failed', reason = { code = 'quarantined', text = text }, dispatch_closed = true, quarantined = true,
    -- These two make its expiry delete whatever it may have.
    ordinal_count = schema.MAX_ORDINAL_COUNT, has_spec_parts = true,
  }
  jobs.mark_dirty(job)
  db.write('HSETNX', keys.job(job_id), 'damaged_record', old_json)
  release_resources(job)
  history.add(job, 'ended', 'Failed: ' .. text, nil, 'Failed')
  local fields = { job_id = job_id, owner = job.owner, code = job.reason.code, reason = text }
  event_log.add(schema.EventType.JOB_FAILED, fields)
  problems.report(PROBLEM_CODE, '', PROBLEM_TEXT, { job_id })
end

-- Removes a quarantined job from the problem that `status` reports, and frees its key for a new submission.
function quarantine.acknowledge(job)
  local key_field = job.key and jobs.get_key_field(job.owner, job.key)
  if key_field and tonumber(db.read('HGET', keys.job_ids_by_key, key_field) or nil) == job.id then
    db.write('HDEL', keys.job_ids_by_key, key_field)
  end
  problems.remove_job(PROBLEM_CODE, '', job.id)
end

-- Calls `step(...)`, which handles the job `job_id` (optional), and returns true and its result. If it fails on a
-- damaged or missing record, quarantines that record's job, and returns false. Any other error is raised again.
function quarantine.isolate(job_id, step, ...)
  local succeeded, result = pcall(step, ...)
  if succeeded then return true, result end
  job_id = tonumber(job_id)
  if damage.is_damage(result) and (result.job_id or job_id) then
    quarantine.quarantine_job(result.job_id or job_id, 'its ' .. result.damaged_type .. ' cannot be decoded')
  elseif job_id and not jobs.read_json(job_id) then
    quarantine.quarantine_job(job_id, 'its record is missing')
  else
    error(result, 0)
  end
  return false
end

return quarantine
