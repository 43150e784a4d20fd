-- Records the end of one attempt of a subjob: its result, a retry, or its effect on the task and the job.

local event_log = require('lib.event_log')
local history = require('lib.history')
local jobs = require('lib.jobs')
local lifecycle = require('lib.lifecycle')
local nodes = require('lib.nodes')
local pending_subjobs = require('lib.pending_subjobs')
local results = require('lib.results')
local schema = require('schema')
local task_graph = require('lib.task_graph')
local tasks = require('lib.tasks')
local util = require('lib.util')

local attempts = {}

local MAX_RESTARTS = 3

-- Queues the subjob again if the job's retries or the task's rerunnable flag allow it. Returns whether it did.
local function retry_subjob(job, task, assignment, ordinal, result)
  if job.dispatch_closed or tasks.is_on_demand(task) then return false end
  local counts = { failure_count = assignment.failure_count or 0, restart_count = assignment.restart_count or 0 }
  if result.state == 'ERROR' and counts.failure_count < (job.retries or 0) then
    counts.failure_count = counts.failure_count + 1
  elseif result.state == 'UNKNOWN' and task.rerunnable and counts.restart_count < MAX_RESTARTS then
    counts.restart_count = counts.restart_count + 1
    event_log.add(schema.EventType.SUBJOB_RESTARTED, {
      job_id = job.id, node = assignment.node, ordinal = ordinal, attempt = result.attempt,
    })
  else
    return false
  end
  local text = 'A subjob of task ' .. (task.number + 1) .. ' was ' .. result.state .. ', and starts again.'
  history.add(job, 'retry', text)
  job.may_repeat_events = true
  pending_subjobs.requeue(job, task, ordinal, 1, counts)
  return true
end

local function record_failure(job, task, result)
  task.failed, task.failure_count = true, (task.failure_count or 0) + 1
  local label = 'Task ' .. (task.number + 1)
  if task.type == schema.TaskType.START_STEP then
    job.step_failed, label = true, 'The start step'
    lifecycle.close_dispatch(job)
  elseif task.type == schema.TaskType.END_STEP then
    job.step_failed, label = true, 'The end step'
  elseif job.fail_fast then
    lifecycle.stop(job, 'Failed', 'task-failed', label .. ' failed, and the job stops at its first failure.')
  elseif task.max_failures and task.failure_count >= task.max_failures then
    local limit = util.format_count(task.max_failures, 'failure')
    lifecycle.stop(job, 'Failed', 'max-failures', label .. ' reached its limit of ' .. limit .. '.')
  end
  job.first_failure = job.first_failure or label .. ' ' .. (result.failure or 'has no known result')
end

-- Records the AttemptResult `result` of the subjob `ordinal`. Returns true if the subjob is to start again.
-- Of `assignment`, this reads node, correction_only, failure_count and restart_count.
function attempts.record_result(job, task, assignment, ordinal, result)
  results.store(job, ordinal, nodes.get(assignment.node), result)
  if assignment.correction_only then
    jobs.count_subjobs(job, result.state, 1)
    return false
  end

  local has_failed = result.state ~= 'NORMAL' and result.state ~= 'WARNING'
  if has_failed and retry_subjob(job, task, assignment, ordinal, result) then return true end
  jobs.count_subjobs(job, result.state, 1)
  if has_failed then
    if tasks.is_on_demand(task) then util.increment(job, 'ignored_failures', 1) end
    if not tasks.is_on_demand(task) or task.max_failures then record_failure(job, task, result) end
  end
  task.unfinished_count = task.unfinished_count - 1
  if task.unfinished_count == 0 and not task.unfinished_parents and not job.dispatch_closed then
    task_graph.propagate(job, { task.number })
  end
  return false
end

return attempts
