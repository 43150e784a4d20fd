-- Job records (JobRecord): access, state transitions, and the fields and indexes that are derived at write-back.

local call = require('lib.call')
local damage = require('lib.damage')
local db = require('lib.db')
local keys = require('lib.keys')
local notifications = require('lib.notifications')
local problems = require('lib.problems')
local record_cache = require('lib.record_cache')
local schema = require('schema')
local util = require('lib.util')

local jobs = {}

local ENDED_STATES = schema.ENDED_STATES

function jobs.has_ended(job)
  return ENDED_STATES[job.state] or false
end

function jobs.is_held(job)
  return job.hold ~= nil and (not job.hold_until or job.hold_until > call.now)
end

function jobs.clear_hold(job)
  job.hold, job.hold_until = nil, nil
end

-- The only function that changes the state of a stored job. model/states.py defines the legal transitions.
function jobs.set_state(job, state)
  if not schema.LEGAL_TRANSITIONS[job.state][state] then
    error(string.format('illegal transition of job %d from %s to %s', job.id, job.state, state), 2)
  end
  job.state = state
end

function jobs.count_subjobs(job, subjob_state, change)
  util.increment(job.subjob_counts, subjob_state, change)
end

-- Returns the number of units of which the job's allocation on each node is a multiple, so that every task fits.
function jobs.get_allocation_step(job)
  return job.spans_nodes and 1 or job.request.allocation_step or 1
end

function jobs.get_min_units(job)
  return job.request.min_units or 1
end

-- Returns the job's entry in each index, with nil or false where it has none.
local function get_index_entries(job)
  local state, due = job.state, nil
  if (state == 'Running' or state == 'Queued') and (job.next_evaluation or job.deadline) then
    due = math.min(job.next_evaluation or math.huge, job.deadline or math.huge)
  end
  return {
    state = state,
    reason_code = state == 'Queued' and (job.reason and job.reason.code or 'resources') or nil,
    allocated = job.allocation_state ~= nil,
    underallocated = state == 'Running' and job.requested_units > (job.units or 0),
    requested_units = job.requested_units,
    due = due,
    expires_after = ENDED_STATES[state] and not job.uncleared and not job.active_assignments and job.ended or nil,
  }
end

-- Returns the field of keys.job_ids_by_key for a job's key. Each owner has separate keys.
function jobs.get_key_field(owner, key)
  return owner .. ' ' .. key
end

function jobs.read_json(job_id)
  return db.read('HGET', keys.job(job_id), 'record')
end

-- Returns the stored records of existing jobs as a JSON array.
function jobs.read_json_array(job_ids)
  local records = {}
  for index, job_id in ipairs(job_ids) do
    records[index] = jobs.read_json(job_id) or damage.raise('JobRecord', tonumber(job_id))
  end
  return util.join_json(records)
end

-- Returns whether this call has read so many jobs or tasks that a loop should leave the rest to another call.
function jobs.is_over_budget()
  return record_cache.is_over_budget(call.jobs) or record_cache.is_over_budget(call.tasks)
end

-- Returns the job for reading, or nil. `job_id` may be a number or a string.
function jobs.get(job_id)
  job_id = tonumber(job_id)
  local job = call.jobs.records[job_id]
  if job == nil then
    job = record_cache.load(call.jobs, job_id, jobs.read_json(job_id))
    if job == nil or job and (job.id ~= job_id or not job.revision) then damage.raise('JobRecord', job_id) end
    if schema.STRICT and job then record_cache.enforce_schema(job.provisional, 'ProvisionalAllocation') end
  end
  return job or nil
end

-- Call this before changing the job, because the index entries to be replaced are computed from its current fields.
function jobs.mark_dirty(job)
  if call.previous_index_entries[job.id] then return end
  call.previous_index_entries[job.id] = job.revision and get_index_entries(job) or {}
  record_cache.mark_dirty(call.jobs, job.id, job)
end

-- Returns the job for changing, or nil.
function jobs.edit(job_id)
  local job = jobs.get(job_id)
  if job then jobs.mark_dirty(job) end
  return job
end

-- Sends the job's description after the reply, and returns its one-based index among the reply's blobs.
-- Descriptions can be large, so the cached reply holds only the job ids.
function jobs.attach_spec(job_id)
  call.attached_job_ids[#call.attached_job_ids + 1] = job_id
  return #call.attached_job_ids
end

local function get_requested_units(job)
  if not job.request or job.dispatch_closed or jobs.is_held(job) then return 0 end
  local step = jobs.get_allocation_step(job)
  local usable_units = math.ceil(((job.busy_units or 0) + (job.pending_units or 0)) / step) * step
  if usable_units == 0 and not job.until_canceled then return 0 end
  return math.max(jobs.get_min_units(job), math.min(usable_units, job.max_units or usable_units))
end

local function may_wait_for_filters(job)
  if job.state == 'Queued' then return not job.hold or job.hold.filter ~= nil end
  return job.state == 'Running' and job.requested_units > (job.units or 0)
end

local function update_derived_fields(job)
  local is_running, provisional = job.state == 'Running' or job.state == 'Canceling', job.provisional
  if is_running or job.units then
    job.allocation_state = 'running'
  else
    job.allocation_state = provisional and (provisional.reserved and 'reserved' or 'provisional')
  end
  job.requested_units = get_requested_units(job)
  if job.problem and not may_wait_for_filters(job) then problems.detach_job(job) end
  job.can_shrink = is_running and job.preemptable and job.pending_units and true or nil
  job.growth_pending = provisional and provisional.growth
  job.revision = (job.revision or 0) + 1
end

local function update_set(key, job, was_member, is_member)
  if (was_member or false) ~= is_member then db.write_buffered(is_member and 'SADD' or 'SREM', key, job.id) end
end

local function update_sorted_set(key, job, old_score, new_score)
  if old_score == new_score then return end
  if new_score then
    db.write_buffered('ZADD', key, new_score, job.id)
  else
    db.write_buffered('ZREM', key, job.id)
  end
end

local function update_indexes(job, reason_count_changes)
  local old, new = call.previous_index_entries[job.id], get_index_entries(job)
  if old.state ~= new.state then
    if old.state then db.write_buffered('ZREM', keys.jobs_by_state(old.state), job.id) end
    db.write_buffered('ZADD', keys.jobs_by_state(new.state), job.id, job.id)
    if old.state == 'Submitted' or ENDED_STATES[new.state] then notifications.notify_waiters(job) end
  end
  if old.reason_code ~= new.reason_code then
    if old.reason_code then util.increment(reason_count_changes, old.reason_code, -1) end
    if new.reason_code then util.increment(reason_count_changes, new.reason_code, 1) end
  end
  update_set(keys.allocated_jobs, job, old.allocated, new.allocated)
  update_set(keys.underallocated_jobs, job, old.underallocated, new.underallocated)
  update_sorted_set(keys.due_jobs, job, old.due, new.due)
  update_sorted_set(keys.expiring_jobs, job, old.expires_after, new.expires_after)
  if new.underallocated and (not old.underallocated or new.requested_units > old.requested_units) then
    notifications.notify_stage('schedule', job)
  end
end

function jobs.flush()
  local reason_count_changes = {}
  record_cache.flush(call.jobs, function(job)
    update_derived_fields(job)
    update_indexes(job, reason_count_changes)
    db.write_buffered('HSET', keys.job(job.id), 'record', cjson.encode(job))
  end)
  for code, change in pairs(reason_count_changes) do db.write('HINCRBY', keys.reason_counts, code, change) end
end

return jobs
