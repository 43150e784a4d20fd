-- One bounded step of beat's `reevaluate` task: ends holds, calls activation filters again, enforces run-time limits,
-- retries cleanup calls, and continues the updates of dependent tasks and jobs that other calls left unfinished.
--
-- Args:
-- Reply: ReevaluateReply

local activation = require('lib.activation')
local call = require('lib.call')
local cleanup_retries = require('lib.cleanup_retries')
local db = require('lib.db')
local failure_reservations = require('lib.failure_reservations')
local filter_failures = require('lib.filter_failures')
local jobs = require('lib.jobs')
local keys = require('lib.keys')
local lifecycle = require('lib.lifecycle')
local quarantine = require('lib.quarantine')
local queue = require('lib.queue')
local queueing = require('lib.queueing')
local task_graph = require('lib.task_graph')

local MAX_ITEMS_PER_CALL = 200

local function reevaluate_job(job_id)
  local job = jobs.edit(job_id)
  local is_due = job.next_evaluation and job.next_evaluation <= call.now
  if job.state == 'Queued' then
    if is_due then activation.reevaluate(job) end
  elseif job.state == 'Running' then
    if is_due then
      jobs.clear_hold(job)
      job.next_evaluation, job.reason = nil, nil
    end
    if job.deadline and job.deadline <= call.now then lifecycle.stop_at_deadline(job) end
  end
end

local function reevaluate_due_jobs()
  local due_ids = db.read_members_up_to(keys.due_jobs, call.now, MAX_ITEMS_PER_CALL)
  for _, job_id in ipairs(due_ids) do
    if jobs.is_over_budget() then return true end
    quarantine.isolate(job_id, reevaluate_job, job_id)
  end
  return #due_ids == MAX_ITEMS_PER_CALL
end

local function notify_children(parent_id)
  local parent = jobs.get(parent_id)
  if not parent or parent.state == 'Finished' then queueing.notify_children(parent_id, not parent) end
end

local function resume_propagation(job_id)
  local job = jobs.edit(job_id)
  task_graph.resume_propagation(job)
  lifecycle.advance(job)
end

-- Calls `resume` with members of the set `key` while the budget lasts. Returns whether any are left.
local function resume_deferred_work(key, resume)
  for _ = 1, MAX_ITEMS_PER_CALL do
    if jobs.is_over_budget() or not db.exists(key) then break end
    resume(db.write('SPOP', key))
  end
  return db.exists(key)
end

return function()
  local had_waiting_jobs = queue.has_waiting_jobs()
  local more_deferrals = filter_failures.resume_deferral()
  local more_due = reevaluate_due_jobs()
  cleanup_retries.enqueue_due(MAX_ITEMS_PER_CALL)
  local more_tasks = resume_deferred_work(keys.jobs_to_propagate, resume_propagation)
  local more_children = resume_deferred_work(keys.parents_to_notify, notify_children)
  local more = more_deferrals or more_due or more_tasks or more_children
  if had_waiting_jobs and not more then failure_reservations.release_for_waiting_jobs() end
  return { more = more, has_waiting_jobs = queue.has_waiting_jobs() }
end
