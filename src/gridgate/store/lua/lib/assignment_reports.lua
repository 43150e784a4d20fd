-- Applies what a node reports about an assignment (AssignmentReport).
--
-- A report lists all of the assignment's results so far, so applying it twice changes nothing.

local allocations = require('lib.allocations')
local assignments = require('lib.assignments')
local attempts = require('lib.attempts')
local db = require('lib.db')
local event_log = require('lib.event_log')
local history = require('lib.history')
local keys = require('lib.keys')
local launch_failures = require('lib.launch_failures')
local lifecycle = require('lib.lifecycle')
local pending_subjobs = require('lib.pending_subjobs')
local schema = require('schema')
local tasks = require('lib.tasks')

local assignment_reports = {}

local MAX_PROLOG_FAILURES = 10

local function get_attempt(assignment, index)
  return assignment.attempts and assignment.attempts[index] or 1
end

-- Logs an event about the assignment's open subjobs, with the ordinal and attempt of the first.
function assignment_reports.log_event(event_type, assignment)
  event_log.add(event_type, {
    job_id = assignment.job,
    node = assignment.node,
    ordinal = assignment.first_ordinal + assignment.done_count,
    attempt = get_attempt(assignment, assignment.done_count + 1),
    subjob_count = assignments.count_open_subjobs(assignment),
  })
end

-- Raises estimated_duration immediately, and lowers it by a moving average with weight 0.5.
local function update_duration_estimate(task, results, first_index, last_index)
  local seconds, count = 0, last_index - first_index + 1
  for index = first_index, last_index do seconds = seconds + (results[index].duration or 0) end
  local mean = seconds / count
  task.estimated_duration = math.max(mean, ((task.estimated_duration or mean) + mean) / 2)
  task.duration_samples = (task.duration_samples or 0) + count
end

local function record_prolog_result(job, node_name, result)
  local allocation = allocations.get(job, node_name)
  if not allocation or result.state == 'CANCEL' or result.state == 'UNKNOWN' then return end
  allocations.mark_dirty(allocation)
  if result.state ~= 'ERROR' then
    allocation.prolog_done = true
    return
  end
  allocation.prolog_done, allocation.releasing = nil, true
  job.excluded_nodes = job.excluded_nodes or {}
  table.insert(job.excluded_nodes, node_name)
  history.add(job, 'excluded', 'The NodePrep task failed on ' .. node_name .. ', which the job will not use.')
  if #job.excluded_nodes >= math.min(MAX_PROLOG_FAILURES, db.read('HLEN', keys.nodes)) then
    lifecycle.stop(job, 'Failed', 'node-prep', 'NodePrep failed on ' .. table.concat(job.excluded_nodes, ', ') .. '.')
  end
end

-- Records the first `result_count` results that are not yet stored. Returns true if any subjob is to start again.
local function record_new_results(job, task, assignment, results, result_count)
  if result_count <= assignment.done_count then return false end
  local any_retried = false
  for index = assignment.done_count + 1, result_count do
    local ordinal, result = assignment.first_ordinal + index - 1, results[index]
    local is_requeued = result.not_launched and launch_failures.requeue_subjob(job, task, assignment, ordinal, result)
    if is_requeued or attempts.record_result(job, task, assignment, ordinal, result) then any_retried = true end
  end
  if task.type == schema.TaskType.SWEEP then
    update_duration_estimate(task, results, assignment.done_count + 1, result_count)
  end
  if assignment.task == job.prolog_task then record_prolog_result(job, assignment.node, results[1]) end
  assignment.done_count = result_count
  return any_retried
end

-- Removes the subjobs after the first `kept_count` from the assignment. They are known never to have started.
local function return_unstarted_subjobs(job, task, assignment, kept_count)
  local first_ordinal, count = assignment.first_ordinal + kept_count, assignment.count - kept_count
  if count <= 0 then return end
  assignment.count = kept_count
  if not assignment.correction_only then
    pending_subjobs.requeue(job, task, first_ordinal, count, assignment)
    return
  end
  for ordinal = first_ordinal, first_ordinal + count - 1 do
    attempts.record_result(job, task, assignment, ordinal, { state = 'NOEXEC', attempt = 0 })
  end
end

-- Returns true if any subjob is to start again.
function assignment_reports.apply(job, assignment, report)
  local task, results = tasks.edit(job, assignment.task), report.results or {}
  local result_count = math.min(#results, assignment.count)
  assignments.leave_state(job, assignment)
  local any_retried = record_new_results(job, task, assignment, results, result_count)
  return_unstarted_subjobs(job, task, assignment, result_count + (report.open_count or 0))

  if assignments.count_open_subjobs(assignment) <= 0 then
    assignments.release_slots(job, assignment)
    assignments.delete(job, assignment)
  elseif report.state == 'lost' and not assignments.counts_as_running(assignment) then
    -- The node knows no more than Redis, so an abandoned or cleared assignment stays so.
    assignments.enter_state(job, assignment, assignment.state)
  else
    assignments.enter_state(job, assignment, report.state or 'running')
  end
  return any_retried
end

-- Declares the assignment's open subjobs dead, for `recover`, and returns their number.
function assignment_reports.declare_dead(job, assignment)
  assignment_reports.log_event(schema.EventType.SUBJOBS_CLEARED, assignment)
  local done_count, results = assignment.done_count, {}
  for index = 1, assignment.count do
    results[index] = { state = 'UNKNOWN', attempt = get_attempt(assignment, index) }
  end
  local any_retried = assignment_reports.apply(job, assignment, { results = results })
  if not any_retried and not tasks.is_on_demand(tasks.edit(job, assignment.task)) then
    -- Keep the record, in case the node returns with the real results.
    assignment.state, assignment.correction_only, assignment.done_count = 'cleared', true, done_count
    assignments.store(job, assignment)
  end
  return assignment.count - done_count
end

return assignment_reports
