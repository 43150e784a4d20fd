-- One bounded step of beat's `monitor` task: detects unresponsive nodes, abandons lost assignments, repeats lost
-- notifications, samples usage, deletes expired jobs, and returns the events that are to be logged.
--
-- Args:
--   max_elapsed_seconds  the most by which one call advances the monitor uptime
-- Reply: MonitorReply

local allocations = require('lib.allocations')
local assignment_reports = require('lib.assignment_reports')
local assignments = require('lib.assignments')
local batch_leases = require('lib.batch_leases')
local call = require('lib.call')
local damage = require('lib.damage')
local db = require('lib.db')
local event_log = require('lib.event_log')
local expiry = require('lib.expiry')
local history = require('lib.history')
local jobs = require('lib.jobs')
local keys = require('lib.keys')
local lifecycle = require('lib.lifecycle')
local meta = require('lib.meta')
local node_state = require('lib.node_state')
local nodes = require('lib.nodes')
local notifications = require('lib.notifications')
local policy = require('lib.policy')
local schema = require('schema')
local stalls = require('lib.stalls')

local MAX_ITEMS_PER_CALL = 200
local LATE_HEARTBEAT_SECONDS = 10
local SAMPLE_INTERVAL_SECONDS, MAX_SAMPLES = 15, 5760

-- Returns the new monitor uptime, which does not advance during an outage of Redis or the control workers.
local function advance_monitor_uptime(max_elapsed_seconds)
  local elapsed_seconds = math.max(0, call.now - tonumber(call.meta.last_monitored or call.now))
  local monitor_uptime = meta.get_number('monitor_uptime') + math.min(elapsed_seconds, max_elapsed_seconds)
  meta.set_time('monitor_uptime', monitor_uptime)
  meta.set_time('last_monitored', call.now)
  return monitor_uptime
end

local function check_heartbeats(monitor_uptime)
  for _, node in ipairs(nodes.list()) do
    local heartbeat_age = node.unreachable and 0 or monitor_uptime - node.last_seen_monitor_uptime
    if heartbeat_age > policy.get_config().node_timeout then
      node_state.mark_lost(node)
    elseif heartbeat_age > LATE_HEARTBEAT_SECONDS and not node.heartbeat_late then
      node_state.mark_late(node)
    end
  end
end

-- Returns true if more may be due.
local function abandon_lost_assignments(monitor_uptime)
  local lost_before = monitor_uptime - policy.get_config().give_up_after
  local assignment_ids = db.read_members_up_to(keys.lost_assignments, lost_before, MAX_ITEMS_PER_CALL)
  for _, assignment_id in ipairs(assignment_ids) do
    local assignment = assignments.get_by_id(assignment_id)
    local job = jobs.edit(assignment.job)
    assignments.set_state(job, assignment, 'abandoned')
    assignment_reports.log_event(schema.EventType.SUBJOBS_ABANDONED, assignment)
    if not job.lost_assignments and not jobs.has_ended(job) then
      history.add(job, 'gave-up', 'Stopped waiting for the results from ' .. assignment.node .. '.')
      -- The job ends unless it has continued on other nodes.
      if not job.units then lifecycle.close_dispatch(job) end
    end
    lifecycle.advance(job)
  end
  return #assignment_ids == MAX_ITEMS_PER_CALL
end

local function notify_stages_with_unleased_work()
  for _, stage in ipairs(schema.FILTER_STAGES) do
    if #batch_leases.list_unleased_queues(stage, batch_leases.expire_leases(stage)) > 0 then
      notifications.force_message(notifications.notify_stage(stage))
    end
  end
end

local function sample_usage()
  if call.now - meta.get_number('last_sampled') < SAMPLE_INTERVAL_SECONDS then return end
  meta.set('last_sampled', math.floor(call.now))
  local allocated_cores, total_cores = 0, 0
  for _, json in ipairs(allocations.read_all_json()) do
    local allocation = damage.try_decode(json)
    if allocation and not allocation.provisional then allocated_cores = allocated_cores + allocation.cores end
  end
  for _, node in ipairs(nodes.list()) do
    if not node.unreachable then total_cores = total_cores + node.cores end
  end
  local sample_count = db.write('RPUSH', keys.usage, cjson.encode({ call.now, allocated_cores, total_cores }))
  if sample_count > MAX_SAMPLES then db.write('LPOP', keys.usage) end
end

return function(args)
  local monitor_uptime = advance_monitor_uptime(args.max_elapsed_seconds)
  check_heartbeats(monitor_uptime)
  local more_to_abandon = abandon_lost_assignments(monitor_uptime)
  notify_stages_with_unleased_work()
  db.write('ZREMRANGEBYSCORE', keys.control_workers, '-inf', call.now)
  stalls.record_idle_scheduler()
  if not db.exists(keys.jobs_by_state('Queued')) then db.write('DEL', keys.reason_counts) end
  sample_usage()
  local more_to_delete = expiry.delete_expired_jobs(MAX_ITEMS_PER_CALL)
  local events = event_log.pop(MAX_ITEMS_PER_CALL)
  return { more = more_to_abandon or more_to_delete or #events == MAX_ITEMS_PER_CALL, events = events }
end
