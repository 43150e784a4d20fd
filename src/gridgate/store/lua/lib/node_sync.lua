-- The steps of the sync_node command. Each adds to `reply`, which is a SyncReply.

local allocations = require('lib.allocations')
local assignment_reports = require('lib.assignment_reports')
local assignments = require('lib.assignments')
local call = require('lib.call')
local db = require('lib.db')
local dispatch = require('lib.dispatch')
local history = require('lib.history')
local jobs = require('lib.jobs')
local keys = require('lib.keys')
local launch_failures = require('lib.launch_failures')
local lifecycle = require('lib.lifecycle')
local nodes = require('lib.nodes')
local notifications = require('lib.notifications')
local output = require('lib.output')
local quarantine = require('lib.quarantine')
local schema = require('schema')
local shrinking = require('lib.shrinking')

local node_sync = {}

local MAX_REQUESTED_JOBS = 200

-- Returns the job of a report or a chunk header. After a loss of Redis's data, its id may belong to another job.
local function find_job(reference)
  local job = jobs.get(reference.job)
  return job and (job.submitted == reference.submitted or job.quarantined) and job or nil
end

local function store_chunk(header, blob, reply)
  local job = find_job(header)
  if not job then return end
  jobs.mark_dirty(job)
  output.append(job, header, blob)
  if job.output_truncated then table.insert(reply.truncated_job_ids, job.id) end
end

function node_sync.store_output(chunk_headers, blobs, reply)
  for index, header in ipairs(chunk_headers) do quarantine.isolate(nil, store_chunk, header, blobs[index], reply) end
end

local function apply_report(node, report, reply)
  local assignment = not node.cluster_mismatch and assignments.get(node.name, report.serial)
  local is_running = (report.state or 'running') == 'running'
  if assignment and assignment.job == report.job then
    local job = jobs.edit(assignment.job)
    if assignment.state ~= 'running' and is_running then
      history.add(job, 'found', 'Node ' .. node.name .. ' has reconnected, and has reported the state of its subjobs.')
      assignment_reports.log_event(schema.EventType.SUBJOBS_FOUND, assignment)
    end
    assignment_reports.apply(job, assignment, report)
    launch_failures.check_for_success(node, report)
    nodes.add_to_current_sync(job.id)
  elseif report.open_count and is_running and not node.needs_replay and find_job(report) then
    -- The attempt was declared dead and has been replaced by another, so it must not go on.
    table.insert(reply.canceled_serials, report.serial)
  end
end

function node_sync.apply_reports(node, reports, reply)
  for _, report in ipairs(reports) do quarantine.isolate(report.job, apply_report, node, report, reply) end
end

local function get_seconds_left(job)
  return job.deadline and job.deadline - call.now
end

-- Passes a stop request or a changed deadline on to the job's assignments on the node. An epilog is exempt.
local function update_running_assignments(node, job, reply)
  for _, assignment in ipairs(assignments.list_for_job(job)) do
    if assignment.node == node.name and assignment.task ~= job.epilog_task then
      if job.stop_request then
        table.insert(reply.canceled_serials, assignment.serial)
      else
        table.insert(reply.deadline_updates, { serial = assignment.serial, seconds_left = get_seconds_left(job) })
      end
    end
  end
end

-- Adds the job's JobMetadata to the reply, once.
local function add_job_metadata(job, with_spec, reply)
  local has_metadata = call.syncing_node.has_metadata
  if has_metadata[job.id] then return end
  has_metadata[job.id] = true
  table.insert(reply.jobs, {
    id = job.id,
    submitted = job.submitted,
    owner = job.owner,
    seconds_left = get_seconds_left(job),
    spec_index = with_spec and jobs.attach_spec(job.id) or nil,
  })
end

local function sync_job(node, job, may_assign, reply)
  lifecycle.advance(job)
  local allocation = allocations.get(job, node.name)
  if not allocation then return end
  if job.stop_request or job.deadline_changed then update_running_assignments(node, job, reply) end

  local has_spec, old_assignment_count = allocation.has_run_assignment, #reply.assignments
  if may_assign then
    dispatch.assign_subjobs(job, allocation, reply.assignments)
  else
    -- The job is handled again once assignments may be made.
    db.write('SADD', keys.jobs_to_sync(node.name), job.id)
    if dispatch.get_allowed_units(job, allocation) > 0 then return end
  end
  shrinking.release_unneeded_units(job, allocation, may_assign, reply.assignments)
  if #reply.assignments > old_assignment_count then add_job_metadata(job, not has_spec, reply) end
  if job.dispatch_closed and not allocations.get(job, node.name) then lifecycle.advance(job) end
end

local function sync_job_by_id(node, job_id, may_assign, reply)
  local job = jobs.edit(job_id)
  if job and job.started then sync_job(node, job, may_assign, reply) end
  for _, serial in ipairs(job and job.serials_to_cancel and job.serials_to_cancel[node.name] or {}) do
    table.insert(reply.canceled_serials, serial)
  end
end

-- Handles each job that was reported on, or for which a sync was requested, including requests made meanwhile.
function node_sync.sync_jobs(node, reply)
  local key = keys.jobs_to_sync(node.name)
  local requested_ids = db.exists(key) and db.write('SPOP', key, MAX_REQUESTED_JOBS) or {}
  for _, job_id in ipairs(requested_ids) do nodes.add_to_current_sync(tonumber(job_id)) end

  local may_assign = nodes.is_data_confirmed() and not node.needs_replay
  if may_assign and #requested_ids == MAX_REQUESTED_JOBS then notifications.notify_node(node.name) end
  local sync, index = call.syncing_node, 1
  while sync.job_ids[index] do
    local job_id = sync.job_ids[index]
    local old_assignment_count = #reply.assignments
    local succeeded = quarantine.isolate(job_id, sync_job_by_id, node, job_id, may_assign, reply)
    sync.is_pending[job_id], index = nil, index + 1
    if not succeeded then
      -- The quarantine has deleted the job's new assignments, and has left the serials of the others to cancel.
      for position = #reply.assignments, old_assignment_count + 1, -1 do reply.assignments[position] = nil end
      nodes.add_to_current_sync(job_id)
    end
  end
end

return node_sync
