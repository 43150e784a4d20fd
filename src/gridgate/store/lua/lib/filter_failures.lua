-- Activation filters that fail to respond (FilterFailure), and the jobs that wait for them.
--
-- Only a call shows whether a filter fails on all jobs or on some. So a job on which it has failed backs off alone, and
-- every other job is still evaluated. If the failed call was slow, those evaluations are throttled: one job at a time,
-- the probe, is evaluated, and the others are deferred until the filter responds.

local backoff = require('lib.backoff')
local call = require('lib.call')
local damage = require('lib.damage')
local db = require('lib.db')
local failure_reservations = require('lib.failure_reservations')
local filter_queues = require('lib.filter_queues')
local jobs = require('lib.jobs')
local keys = require('lib.keys')
local policy = require('lib.policy')
local problems = require('lib.problems')
local provisional_allocations = require('lib.provisional_allocations')
local queue = require('lib.queue')
local reservations = require('lib.reservations')
local schema = require('schema')

local filter_failures = {}

-- The problem codes of the deferred jobs on which the filter has not failed, and of those on which it has.
local UNRESPONSIVE, FAILS_ON_JOBS = 'filter-unresponsive', 'filter-fails-on-jobs'
local SLOW_CALL_SECONDS = 1
local MAX_PROBE_INTERVAL_SECONDS = 60
-- At least one tick of beat's `reevaluate` task.
local PRECEDENCE_SECONDS = 1
local RETRIES_PER_RECOVERED_JOB, RETRIES_PER_RELOAD = 4, 200
local MAX_DEFERRALS_PER_QUEUE = 200

local function read_failure(filter)
  local json = db.read('HGET', keys.failing_filters, filter)
  return json and damage.try_decode(json) or nil
end

local function save_failure(failure)
  db.write('HSET', keys.failing_filters, failure.filter, cjson.encode(failure))
end

local function is_in_chain(filter, chain)
  return (',' .. chain .. ','):find(',' .. filter .. ',', 1, true) ~= nil
end

local function is_throttled(job, failure)
  return failure.slow and (not failure.responding or job.filter_failure_count ~= nil)
    and is_in_chain(failure.filter, job.provisional.chain)
end

-- Returns the earliest time at which a throttled job may be the probe. The preferred job has precedence, then the
-- others on which the filter has not failed.
local function get_probe_time(job, failure)
  if failure.responding then return call.now end
  if not job.filter_failure_count then
    local has_precedence = not failure.preferred_job or failure.preferred_job == job.id
    return failure.retry_at + (has_precedence and 0 or PRECEDENCE_SECONDS)
  end
  if problems.count_jobs(UNRESPONSIVE, failure.filter) == 0 then return failure.retry_at end
  return failure.retry_at + policy.get_config().reevaluate_interval + 2 * PRECEDENCE_SECONDS
end

-- Makes the job wait as after a RESERVE verdict, within the limits of lib/failure_reservations.lua.
local function defer_job(job, failure, retry_at)
  retry_at = math.max(retry_at, policy.get_next_evaluation_time())
  problems.attach_job(job, job.filter_failure_count and FAILS_ON_JOBS or UNRESPONSIVE, failure.filter, failure.text)
  provisional_allocations.resolve_verdict(job)
  if job.provisional.growth or job.provisional.backfill then
    reservations.withdraw_grant(job, retry_at)
  elseif failure_reservations.try_reserve(job, failure) then
    reservations.reserve(job, failure.code, failure.text, retry_at, failure.filter)
  else
    provisional_allocations.withdraw(job)
    queue.remove_block(job)
    queue.suspend(job, failure.code, failure.text, retry_at, failure.filter)
  end
end

local function is_other_probe_pending(job, failure)
  local probe_job = failure.probe_job and failure.probe_job ~= job.id and jobs.get(failure.probe_job)
  return probe_job and provisional_allocations.is_verdict_pending(probe_job)
end

-- Call before requesting a verdict. Returns nil if the job is not throttled, and otherwise "probe" or "deferred".
function filter_failures.throttle_job(job)
  local failures = {}
  for _, failure in pairs(db.read_intact_records(keys.failing_filters)) do
    if is_throttled(job, failure) then failures[#failures + 1] = failure end
  end
  for _, failure in ipairs(failures) do
    local probe_time = get_probe_time(job, failure)
    if probe_time > call.now or is_other_probe_pending(job, failure) then
      defer_job(job, failure, probe_time)
      return 'deferred'
    end
  end
  for _, failure in ipairs(failures) do
    failure.probe_job = job.id
    save_failure(failure)
    if not job.provisional.growth then failure_reservations.admit_probe(job, failure) end
  end
  return failures[1] and 'probe'
end

-- Returns false if the call's budget ended before the queue did.
local function defer_jobs_in_queue(queue_name, failure, exempt_id)
  local job_ids = db.read('ZRANGE', keys.filter_queue(queue_name), 0, MAX_DEFERRALS_PER_QUEUE - 1)
  for _, job_id in ipairs(job_ids) do
    local job = tonumber(job_id) ~= exempt_id and jobs.get(job_id)
    if job and is_throttled(job, failure) then
      jobs.mark_dirty(job)
      defer_job(job, failure, get_probe_time(job, failure))
    end
    if job and jobs.is_over_budget() then return false end
  end
  return #job_ids < MAX_DEFERRALS_PER_QUEUE
end

-- Defers each throttled job with a pending verdict, except `exempt_id`, so that it does not wait for its own timeout.
local function defer_pending_jobs(failure, exempt_id)
  failure.deferral_incomplete = nil
  for _, queue_name in ipairs(db.read('ZRANGE', keys.filter_queues('activate'), 0, -1)) do
    local kind, chain = filter_queues.parse_name(queue_name)
    local needs_filter = kind == schema.QueueKind.ACTIVATION and is_in_chain(failure.filter, chain)
    if needs_filter and not defer_jobs_in_queue(queue_name, failure, exempt_id) then
      failure.deferral_incomplete = true
      return
    end
  end
end

-- Continues a `defer_pending_jobs` that exceeded its call's budget. Returns whether there was one.
function filter_failures.resume_deferral()
  for _, failure in pairs(db.read_intact_records(keys.failing_filters)) do
    -- Only while all jobs are throttled is each step sure to shorten the queues.
    if failure.deferral_incomplete and failure.slow and not failure.responding then
      defer_pending_jobs(failure, failure.probe_job)
      save_failure(failure)
      return true
    end
  end
  return false
end

-- Has a deferred job evaluated at `time`, if it can get resources then.
local function reschedule_job(job, time)
  job.grow_after, job.backfill_after = nil, nil
  if job.state == 'Queued' and job.next_evaluation and not job.hold then job.next_evaluation = time end
end

-- Makes the newest deferred job the next probe. Probes in queue order alone would reach a job behind a series of
-- failing ones only after a timeout for each of those.
local function prefer_newest_job(failure, failed_job)
  for _, job_id in ipairs(problems.list_last_job_ids(UNRESPONSIVE, failure.filter, 2)) do
    local job = jobs.edit(job_id)
    if job and job ~= failed_job then
      failure.preferred_job = job.id
      reschedule_job(job, failure.retry_at)
      return
    end
  end
end

local function get_total_seconds(filter_calls)
  local seconds = 0
  for _, filter_call in ipairs(filter_calls or {}) do seconds = seconds + filter_call.seconds end
  return seconds
end

-- Records that a filter did not respond for `job`, which is nil if it has expired. `result` is the FilterResult.
-- Returns the FilterFailure.
function filter_failures.record_failure(job, result)
  local verdict = result.verdict
  local failure = read_failure(verdict.filter)
    or { filter = verdict.filter, failure_count = 0, retry_at = call.now, since = call.now }
  failure.code = 'filter-' .. verdict.failure
  failure.text = 'Filter ' .. verdict.filter .. ' did not respond: ' .. (verdict.reason or verdict.failure)
  -- A missing filter fails on every job, so calling it for each would show nothing.
  failure.slow = verdict.failure ~= 'crash' or get_total_seconds(result.calls) > SLOW_CALL_SECONDS
  failure.probe_job = nil

  -- A repeated failure on the same job says nothing about the others.
  local is_new_job = not (job and job.filter_failure_count)
  if is_new_job then
    if failure.responding then failure.since = call.now end
    failure.responding, failure.preferred_job, failure.failure_count = nil, nil, failure.failure_count + 1
    local probe_interval = policy.get_config().reevaluate_interval * failure.failure_count
    failure.retry_at = call.now + math.min(probe_interval, MAX_PROBE_INTERVAL_SECONDS)
  end
  if failure.slow then
    local prefers_newest = is_new_job and failure.failure_count % 2 == 1
    -- Until the preferred job is known, no job has precedence.
    if prefers_newest then failure.preferred_job = 0 end
    defer_pending_jobs(failure, job and job.id)
    if prefers_newest then prefer_newest_job(failure, job) end
  end
  save_failure(failure)
  return failure
end

-- For the job of `record_failure`, if it still waited for that result.
function filter_failures.back_off_job(job, failure, result)
  local other_count = problems.count_jobs(FAILS_ON_JOBS, failure.filter) - (job.filter_failure_count and 1 or 0)
  job.filter_failure_count = (job.filter_failure_count or 0) + 1
  local retry_at = backoff.get_retry_time(job.filter_failure_count, get_total_seconds(result.calls), other_count)
  defer_job(job, failure, retry_at + PRECEDENCE_SECONDS)
end

-- Records that `filter` returned a verdict.
function filter_failures.record_response(filter)
  local failure = read_failure(filter)
  if not failure then return end
  problems.clear(UNRESPONSIVE, filter)
  if problems.count_jobs(FAILS_ON_JOBS, filter) == 0 then
    db.write('HDEL', keys.failing_filters, filter)
  elseif not failure.responding then
    failure.responding, failure.failure_count = true, 0
    save_failure(failure)
  end
end

-- Ends the backoff of up to `limit` jobs on which `filter` has failed, beginning after the id `after_id`.
local function retry_jobs(filter, after_id, limit)
  for _, job_id in ipairs(problems.list_job_ids(FAILS_ON_JOBS, filter, after_id, limit)) do
    local job = jobs.edit(job_id)
    problems.remove_job(FAILS_ON_JOBS, filter, job_id)
    if job then reschedule_job(job, call.now) end
    if jobs.is_over_budget() then return end
  end
end

-- Records that the job got a verdict. If a filter had failed on it, that filter may have been repaired, so some of its
-- other jobs are retried, and each of those that gets a verdict continues this.
function filter_failures.record_verdict(job)
  job.filter_failure_count = nil
  local problem = job.problem
  if problem and problem.code == FAILS_ON_JOBS then retry_jobs(problem.subject, job.id, RETRIES_PER_RECOVERED_JOB) end
end

-- For a reload, which may have repaired the filters.
function filter_failures.reset()
  for _, filter in ipairs(db.read('HKEYS', keys.failing_filters)) do
    problems.clear(UNRESPONSIVE, filter)
    retry_jobs(filter, 0, RETRIES_PER_RELOAD)
  end
  db.write('DEL', keys.failing_filters)
end

-- Returns the ProblemEntry list `entries` with one entry for each filter that has not responded since its last failure,
-- in place of the two under which its jobs are stored.
function filter_failures.merge_problems(entries)
  local merged, entries_by_filter = {}, {}
  for filter, failure in pairs(db.read_intact_records(keys.failing_filters)) do
    if not failure.responding then
      local record = { code = UNRESPONSIVE, subject = filter, text = failure.text, since = failure.since or call.now }
      entries_by_filter[filter] = { record = record, jobs = { count = 0, first_ids = {} } }
      merged[#merged + 1] = entries_by_filter[filter]
    end
  end
  for _, entry in ipairs(entries) do
    local record = entry.record
    local target = (record.code == UNRESPONSIVE or record.code == FAILS_ON_JOBS) and entries_by_filter[record.subject]
    if target then
      target.record.since = math.min(target.record.since, record.since)
      target.jobs = problems.merge_summaries({ target.jobs, entry.jobs })
    else
      merged[#merged + 1] = entry
    end
  end
  return merged
end

return filter_failures
