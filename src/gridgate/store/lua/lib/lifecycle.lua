-- Starts, stops and ends a job.

local allocations = require('lib.allocations')
local call = require('lib.call')
local damage = require('lib.damage')
local db = require('lib.db')
local event_log = require('lib.event_log')
local filter_queues = require('lib.filter_queues')
local history = require('lib.history')
local job_outcome = require('lib.job_outcome')
local jobs = require('lib.jobs')
local keys = require('lib.keys')
local meta = require('lib.meta')
local nodes = require('lib.nodes')
local policy = require('lib.policy')
local provisional_allocations = require('lib.provisional_allocations')
local queue = require('lib.queue')
local schema = require('schema')
local task_graph = require('lib.task_graph')
local tasks = require('lib.tasks')

local lifecycle = {}

local EventType = schema.EventType

-- Moves a Queued job to Running. The caller adds its allocations.
function lifecycle.start(job, history_text)
  queue.remove(job)
  queue.remove_block(job)
  jobs.set_state(job, 'Running')
  jobs.clear_hold(job)
  job.started, job.deadline = call.now, job.runtime and call.now + job.runtime
  job.backfill_after, job.may_repeat_events = nil, nil
  history.add(job, 'started', history_text)
  meta.increment('start_count')
  meta.increment('wait_ms', math.max(0, math.floor((call.now - (job.requeued or job.submitted)) * 1000)))
  task_graph.start(job)
end

-- Lets no further subjob start. The pending ones count as NOEXEC.
function lifecycle.close_dispatch(job)
  if job.dispatch_closed then return end
  job.dispatch_closed = true
  jobs.count_subjobs(job, 'NOEXEC', job.subjob_counts.READY or 0)
  job.subjob_counts.READY = nil
  tasks.clear_runnable(job)
  task_graph.cancel_propagation(job)
  provisional_allocations.withdraw(job)
end

local function log_final_state(job, history_kind)
  if history_kind == 'corrected' then
    event_log.add(EventType.JOB_CORRECTED, { job_id = job.id, state = job.state })
  elseif job.state == 'Failed' then
    local fields = { job_id = job.id, owner = job.owner, code = job.reason.code, reason = job.reason.text }
    event_log.add(EventType.JOB_FAILED, fields)
  elseif job.reason and job.reason.code == 'runtime' then
    event_log.add(EventType.JOB_TIMED_OUT, { job_id = job.id, owner = job.owner })
  end
end

-- `history_kind` is "ended", or "corrected" if a late result may have changed the outcome of an ended job.
local function set_final_state(job, history_kind)
  local state, reason = job_outcome.get_final_state(job)
  job.reason = reason
  if state == job.state then return end
  jobs.set_state(job, state)
  history.add(job, history_kind, state .. (reason and ': ' .. reason.text or '.'), nil, state)
  log_final_state(job, history_kind)
  if state == 'Finished' then call.finished_parent_ids[#call.finished_parent_ids + 1] = job.id end
end

local function record_runtime(job)
  local json = db.read('HGET', keys.recent_runtimes, job.owner)
  local previous_runtime = (damage.try_decode(json) or {})[1]
  db.write('HSET', keys.recent_runtimes, job.owner, cjson.encode({ call.now - job.started, previous_runtime }))
end

local function end_job(job)
  queue.remove(job)
  queue.remove_block(job)
  job.ended, job.deadline, job.grow_after = call.now, nil, nil
  -- An administrator's hold also applies to a rerun.
  if not (job.hold and job.hold.admin_only) then jobs.clear_hold(job) end
  set_final_state(job, 'ended')
  filter_queues.add_release(job)
  job.release_filters = nil
  if job.started and policy.get_config().order == 'small-first' then record_runtime(job) end
end

-- Cancels the job's running subjobs, after which it ends in `state` with the reason `code` and `text`.
function lifecycle.stop(job, state, code, text)
  if job.stop_request then return end
  job.stop_request = { state = state, reason = { code = code, text = text } }
  lifecycle.close_dispatch(job)
  if job.state == 'Submitted' or job.state == 'Queued' then
    -- Other jobs may have been waiting behind it.
    queue.request_pass(job)
    if job.state == 'Submitted' then filter_queues.remove_submission(job) end
    end_job(job)
    return
  end
  if job.state == 'Running' then
    jobs.set_state(job, 'Canceling')
    job.reason = job.stop_request.reason
  end
  allocations.sync_all_nodes(job)
  -- A stop may come in the middle of a report, when the subjob counts are inconsistent, so the job advances later.
  call.jobs_to_advance[#call.jobs_to_advance + 1] = job
end

function lifecycle.stop_at_deadline(job)
  lifecycle.stop(job, 'Canceled', 'runtime', 'It reached its run time of ' .. job.runtime .. ' s.')
end

function lifecycle.needs_epilog(job, allocation)
  return job.epilog_task ~= nil and allocation.has_run_assignment and not allocation.epilog_started
end

local function release_idle_allocations(job)
  for _, allocation in ipairs(allocations.list(job)) do
    if not allocation.busy_units then
      if lifecycle.needs_epilog(job, allocation) then
        nodes.request_sync(allocation.node, job)
      else
        allocations.shrink(job, allocation, 0)
      end
    end
  end
end

-- Closes the dispatch of a started job that has no more work, and ends it once nothing runs.
-- Call after anything that may have changed its counts.
function lifecycle.advance(job)
  -- A job whose subjobs all ended in time is not canceled, even if their results arrive after the deadline.
  local counts = job.subjob_counts
  local is_unfinished = job.active_assignments or job.until_canceled or counts.READY or counts.CANCEL
  if is_unfinished and job.deadline and job.deadline <= call.now and not job.stop_request then
    lifecycle.stop_at_deadline(job)
    return
  end

  local has_work = job.until_canceled or job.active_assignments or job.lost_assignments or job.pending_units
    or job.propagation_pending
  if not has_work then lifecycle.close_dispatch(job) end
  if not job.dispatch_closed then return end

  release_idle_allocations(job)
  if jobs.has_ended(job) then
    set_final_state(job, 'corrected')
  elseif not job.active_assignments and not job.units and (job.stop_request or not job.lost_assignments) then
    end_job(job)
  end
end

return lifecycle
