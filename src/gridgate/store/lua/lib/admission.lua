-- Applies the result of the submission filters to a new job, or to a job's pending change.

local allocations = require('lib.allocations')
local call = require('lib.call')
local damage = require('lib.damage')
local db = require('lib.db')
local filter_queues = require('lib.filter_queues')
local history = require('lib.history')
local jobs = require('lib.jobs')
local keys = require('lib.keys')
local lifecycle = require('lib.lifecycle')
local notifications = require('lib.notifications')
local parents = require('lib.parents')
local policy = require('lib.policy')
local provisional_allocations = require('lib.provisional_allocations')
local queue = require('lib.queue')
local queueing = require('lib.queueing')
local schema = require('schema')
local specs = require('lib.specs')
local tasks = require('lib.tasks')
local util = require('lib.util')

local admission = {}

-- Returns the FilterRequest for the submission filters.
function admission.build_request(job, evaluation_id)
  local request = {
    job = job.id, evaluation_id = evaluation_id, state = job.state, from_non_admin = job.from_non_admin,
  }
  local change = job.pending_change
  if change then
    request.change_id, request.changes, request.change_by_admin = change.id, change.changes, change.by_admin
  end
  if policy.get_config().order == 'small-first' then
    local json = db.read('HGET', keys.recent_runtimes, job.owner)
    request.recent_runtimes = json and damage.try_decode(json) or nil
  end
  return request
end

-- A new job and a changed one that is still Queued both get their settings here, so that the two cannot differ.
local function apply_settings_and_enqueue(job, admitted)
  util.copy_fields(job, admitted.settings, schema.FIELDS.JobSettings)
  if admitted.hold_until and admitted.hold_until > call.now and not job.hold then
    job.hold = { code = 'held', text = 'Held until the time that it was submitted with.' }
    job.hold_until = admitted.hold_until
  end
  if admitted.added_parents then parents.add(job, admitted.added_parents) end
  if job.block then db.write('ZADD', keys.blocking_jobs, job.rank, job.id) end
  queueing.enqueue(job)
end

local function admit_new_job(job, admitted)
  tasks.store_all(job, admitted.tasks_json, admitted.staged_tasks)
  job.pending_units = admitted.pending_units
  jobs.set_state(job, 'Queued')
  history.add(job, 'queued', 'Queued.')
  apply_settings_and_enqueue(job, admitted)
end

local function change_queued_job(job, admitted)
  provisional_allocations.withdraw(job)
  queue.remove(job)
  -- A filter that holds the job evaluated the old description.
  filter_queues.add_release(job)
  if job.hold and job.hold.wakeable then jobs.clear_hold(job) end
  parents.remove(job, admitted.removed_parents or {})
  apply_settings_and_enqueue(job, admitted)
end

local function change_running_job(job, admitted)
  util.copy_fields(job, admitted.settings, schema.FIELDS.MutableSettings)
  local deadline = job.runtime and job.started + job.runtime
  if deadline ~= job.deadline then
    job.deadline, job.deadline_changed = deadline, true
    allocations.sync_all_nodes(job)
  end
  queue.request_pass(job)
end

-- Returns why a change that the filters have passed cannot be applied, or nil.
local function check_change(job, admitted)
  if job.dispatch_closed then return 'It is ' .. job.state .. '.' end
  local missing_id = parents.find_missing(job, admitted.added_parents or {})
  return missing_id and parents.describe_missing(missing_id)
end

local function commit_change(job, result)
  if result.admission then
    history.add(job, 'modified', 'Modified: ' .. job.pending_change.field_names .. '.')
    queue.invalidate_snapshots()
    if job.state == 'Queued' then
      change_queued_job(job, result.admission)
    else
      change_running_job(job, result.admission)
    end
  end
  job.last_change = { id = job.pending_change.id, refusal = result.refusal and result.refusal.text }
  job.pending_change = nil
  notifications.notify_waiters(job)
end

-- Commits the FilterResult `result` of the submission `request` from the filter queue `queue_name`.
function admission.commit_result(queue_name, request, result, blobs)
  local job = jobs.edit(request.job)
  if job then history.add_filter_calls(job, result.calls) end
  local is_current = job and job.state == request.state
    and (job.pending_change and job.pending_change.id) == request.change_id
  if not is_current then
    -- If the job has started meanwhile, its change stays queued, and is evaluated again as that of a running job.
    if result.admission then filter_queues.add_revert(queue_name, request) end
    return
  end

  filter_queues.remove(queue_name, job.id)
  local refusal_text = request.change_id and result.admission and check_change(job, result.admission)
  if refusal_text then
    filter_queues.add_revert(queue_name, request)
    result = { refusal = { text = refusal_text } }
  end
  for _, note in ipairs(result.notes or {}) do history.add(job, 'note', note) end
  if result.admission then specs.store(job, blobs[result.admission.spec_index]) end

  if request.change_id then
    commit_change(job, result)
  elseif result.admission then
    admit_new_job(job, result.admission)
  else
    lifecycle.stop(job, 'Failed', result.refusal.code, result.refusal.text)
  end
end

return admission
