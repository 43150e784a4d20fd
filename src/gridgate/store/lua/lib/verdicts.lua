-- Applies the verdict of the activation filters to the job and the queue. docs/filters.md gives the rules.

local activation = require('lib.activation')
local allocations = require('lib.allocations')
local call = require('lib.call')
local db = require('lib.db')
local filter_failures = require('lib.filter_failures')
local filter_queues = require('lib.filter_queues')
local history = require('lib.history')
local jobs = require('lib.jobs')
local keys = require('lib.keys')
local lifecycle = require('lib.lifecycle')
local policy = require('lib.policy')
local problems = require('lib.problems')
local provisional_allocations = require('lib.provisional_allocations')
local queue = require('lib.queue')
local queueing = require('lib.queueing')
local reservations = require('lib.reservations')
local schema = require('schema')

local verdicts = {}

local VerdictCode = schema.VerdictCode

local function format_reason(verdict, effect)
  return 'Filter ' .. verdict.filter .. ' ' .. effect .. (verdict.reason and ': ' .. verdict.reason or '.')
end

local function apply_block(job, verdict)
  provisional_allocations.withdraw(job)
  local reason = { code = 'filter-block', text = format_reason(verdict, 'blocks the queue') }
  job.block = { filter = verdict.filter, reason = reason, since = job.block and job.block.since or call.now }
  db.write('ZADD', keys.blocking_jobs, job.rank, job.id)
  queue.suspend(job, reason.code, reason.text, policy.get_next_evaluation_time(), verdict.filter)
  queue.invalidate_snapshots()
  -- Later jobs that were about to start lose their grants. Reservations stay.
  for _, job_id in ipairs(db.read('ZRANGE', keys.provisional_jobs, job.rank, '+inf', 'BYSCORE')) do
    local later_job = jobs.edit(job_id)
    local provisional = later_job.provisional
    if not provisional.reserved or provisional.filter_queue or provisional.passed_evaluation_id then
      queueing.requeue(later_job)
    end
  end
end

local function apply_hold(job, verdict, evaluation_id, was_woken)
  job.release_filters, job.passed_evaluation_id = verdict.release_filters or job.release_filters, evaluation_id
  local hold = { code = 'filter-hold', text = format_reason(verdict, 'holds it'), filter = verdict.filter }
  if jobs.is_held(job) then
    -- A user or the filter itself ran `gridgate hold`. That hold keeps its end time, and cannot be woken.
    if job.hold_until then
      hold.admin_only = job.hold.admin_only
      job.hold = hold
    end
  elseif not was_woken then
    hold.wakeable = true
    job.hold = hold
    local has_end_time = verdict.hold_until and verdict.hold_until > call.now
    job.hold_until = has_end_time and verdict.hold_until or call.now + policy.get_config().default_hold_duration
  end
  queue.remove_block(job)
  queueing.requeue(job)
end

local function apply_reserve(job, verdict)
  local text = format_reason(verdict, 'defers it, reserving ' .. allocations.describe(job.provisional.allocations))
  reservations.reserve(job, 'filter-reserve', text, policy.get_next_evaluation_time(), verdict.filter)
end

-- Shrinks the provisional allocation so that the job has at most `max_units` in all. Returns false if the job cannot
-- use so few.
local function limit_units(job, max_units)
  local additional_units = max_units - (job.units or 0)
  if additional_units < job.provisional.units then queue.request_pass(job) end
  provisional_allocations.shrink(job, math.max(additional_units, 1))
  local granted_units = job.provisional.units
  return granted_units <= additional_units and granted_units + (job.units or 0) >= jobs.get_min_units(job)
end

-- A problem that a filter reports with its verdicts ends when one of the affected jobs gets a verdict without it.
local function update_problem(job, verdict)
  local previous = job.problem
  filter_failures.record_verdict(job)
  if previous and previous.reported_by_filter and previous.code ~= verdict.problem then
    problems.clear(previous.code, previous.subject)
  end
  if verdict.problem then
    problems.attach_job(job, verdict.problem, verdict.filter, format_reason(verdict, 'holds jobs'))
    job.problem.reported_by_filter = true
  else
    problems.detach_job(job)
  end
end

-- `result` is a FilterResult, and `failure` is the FilterFailure if a filter did not respond.
local function apply_verdict(job, result, evaluation_id, failure)
  local provisional, verdict = job.provisional, result.verdict
  local code, was_woken = verdict.code, provisional.woken
  provisional.woken = nil
  provisional_allocations.clear_unresponsive_filter(job)
  if failure and not jobs.is_held(job) then
    filter_failures.back_off_job(job, failure, result)
    return
  end
  if job.problem or job.filter_failure_count or verdict.problem then update_problem(job, verdict) end

  provisional_allocations.resolve_verdict(job)
  if code == VerdictCode.START then
    provisional.passed_evaluation_id, provisional.release_filters = evaluation_id, verdict.release_filters
    if verdict.max_units and not limit_units(job, verdict.max_units) then
      code = VerdictCode.HOLD
      verdict.reason = 'It allows fewer units than the job can use.'
      verdict.hold_until = policy.get_next_evaluation_time()
    end
  end

  if code == VerdictCode.START and not jobs.is_held(job) then
    activation.approve(job)
  elseif provisional.growth then
    reservations.withdraw_grant(job, policy.get_next_evaluation_time())
  elseif code == VerdictCode.FAIL then
    lifecycle.stop(job, 'Failed', 'filter-failed', format_reason(verdict, 'failed it'))
  elseif code == VerdictCode.HOLD then
    apply_hold(job, verdict, evaluation_id, was_woken)
  elseif jobs.is_held(job) then
    queueing.requeue(job)
  elseif provisional.backfill then
    reservations.withdraw_grant(job, policy.get_next_evaluation_time())
  elseif code == VerdictCode.BLOCK then
    apply_block(job, verdict)
  else
    apply_reserve(job, verdict)
  end
end

-- Commits the FilterResult `result` of the activation `request` from the filter queue `queue_name`.
function verdicts.commit_result(queue_name, request, result)
  local job, verdict = jobs.edit(request.job), result.verdict
  local failure = verdict.failure and filter_failures.record_failure(job, result)
  if job then history.add_filter_calls(job, result.calls) end

  local is_current = job and provisional_allocations.is_verdict_pending(job)
    and job.provisional.activation_id == request.activation_id
  if is_current then
    job.may_repeat_events = true
    apply_verdict(job, result, request.evaluation_id, failure)
    -- This cannot wait for the end of the call, because a later verdict of the same batch may block the queue.
    activation.start_approved_jobs()
  elseif verdict.code == VerdictCode.START then
    -- The grant was withdrawn while the filters ran.
    filter_queues.add_revert(queue_name, request)
  elseif verdict.release_filters and job and jobs.has_ended(job) then
    -- The job's usage is left out, because the release call at its end has reported it.
    filter_queues.add_release_call({ id = job.id, state = job.state }, verdict.release_filters, request.evaluation_id)
  end
end

return verdicts
