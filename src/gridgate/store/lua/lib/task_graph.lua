-- Follows the dependencies between a job's tasks: a task becomes runnable when all its parents have ended.
--
-- A job may have more tasks than one call can update. Then `job.propagation_pending` is set, the rest of the worklist
-- is stored, and reevaluate_jobs continues.

local allocations = require('lib.allocations')
local call = require('lib.call')
local db = require('lib.db')
local job_outcome = require('lib.job_outcome')
local jobs = require('lib.jobs')
local keys = require('lib.keys')
local record_cache = require('lib.record_cache')
local schema = require('schema')
local tasks = require('lib.tasks')
local util = require('lib.util')

local task_graph = {}

-- So many steps are always taken, so that a small job never waits for the next call.
local MIN_STEPS = 8
local EDGE_COST = 16

local function must_skip(job, task)
  if task.type == schema.TaskType.END_STEP then return job_outcome.has_failed(job) end
  return task.parent_failed and job.fail_dependents
end

local function skip_task(job, task)
  jobs.count_subjobs(job, 'READY', -task.pending_count)
  jobs.count_subjobs(job, 'NOEXEC', task.pending_count)
  task.unfinished_count = task.unfinished_count - task.pending_count
  task.skipped, task.failed = true, true
end

local function make_runnable(job, task)
  local pending_count = task.pending_count
  task.runnable, task.pending_count = true, 0
  if pending_count > 0 then tasks.add_pending(job, task, pending_count) end
end

-- Tells the next child that `task` has ended, and appends it to `worklist` if `task` was its last unfinished parent.
local function update_next_child(job, task, worklist)
  task.updated_child_count = (task.updated_child_count or 0) + 1
  local child = tasks.edit(job, task.children[task.updated_child_count])
  record_cache.add_cost(call.tasks, EDGE_COST)
  -- A barrier has no subjobs, and passes its parents' failure on.
  if task.failed or (task.count == 0 and task.parent_failed) then child.parent_failed = true end
  util.increment(child, 'unfinished_parents', -1)
  if not child.unfinished_parents then worklist[#worklist + 1] = child.number end
end

-- Takes one step for a task without unfinished parents: makes it runnable, skips it, or updates one of its children.
-- Returns true if it became runnable.
local function visit_task(job, task, worklist)
  if not task.runnable and not task.skipped and task.unfinished_count > 0 then
    if not must_skip(job, task) then
      make_runnable(job, task)
      return true
    end
    skip_task(job, task)
  end
  if task.unfinished_count > 0 or task.complete then return false end
  if (task.updated_child_count or 0) < #(task.children or {}) then update_next_child(job, task, worklist) end
  if (task.updated_child_count or 0) < #(task.children or {}) then
    worklist[#worklist + 1] = task.number
  else
    task.complete, task.updated_child_count = true, nil
  end
  return false
end

-- Examines the next task at the start of a run, and appends it to `worklist` if it has no parents.
local function scan_next_task(job, worklist)
  local number = job.next_unscanned_task
  job.next_unscanned_task = number + 1 < job.task_count and number + 1 or nil
  local is_node_task = number == job.prolog_task or number == job.epilog_task
  if not is_node_task and not tasks.edit(job, number).unfinished_parents then worklist[#worklist + 1] = number end
end

local function suspend_propagation(job, worklist)
  for _, number in ipairs(worklist) do db.write_buffered('RPUSH', keys.task_worklist(job.id), number) end
  db.write('SADD', keys.jobs_to_propagate, job.id)
  job.propagation_pending = true
end

-- `worklist` holds the numbers of tasks without unfinished parents. Each is made runnable, skipped or completed, and
-- so on downwards, for as long as the call's budget lasts.
function task_graph.propagate(job, worklist)
  local has_new_runnable_task, step_count = false, 0
  while #worklist > 0 or job.next_unscanned_task do
    if step_count >= MIN_STEPS and record_cache.is_over_budget(call.tasks) then
      suspend_propagation(job, worklist)
      break
    end
    step_count = step_count + 1
    if #worklist == 0 then scan_next_task(job, worklist) end
    local number = table.remove(worklist)
    if number and visit_task(job, tasks.edit(job, number), worklist) then has_new_runnable_task = true end
  end
  if has_new_runnable_task then allocations.sync_nodes_with_idle_units(job) end
end

-- Forgets the job's suspended propagation, if it has one.
function task_graph.cancel_propagation(job)
  if not job.propagation_pending then return end
  job.propagation_pending, job.next_unscanned_task = nil, nil
  db.write('DEL', keys.task_worklist(job.id))
  db.write('SREM', keys.jobs_to_propagate, job.id)
end

function task_graph.resume_propagation(job)
  local worklist = db.read('LRANGE', keys.task_worklist(job.id), 0, -1)
  for index, text in ipairs(worklist) do worklist[index] = tonumber(text) end
  local next_unscanned_task = job.next_unscanned_task
  task_graph.cancel_propagation(job)
  job.next_unscanned_task = next_unscanned_task
  task_graph.propagate(job, worklist)
end

-- Makes the tasks without parents runnable, at the start of a run.
function task_graph.start(job)
  -- This replaces the estimate that was made at admission.
  job.pending_units, job.next_unscanned_task = nil, 0
  task_graph.propagate(job, {})
end

return task_graph
