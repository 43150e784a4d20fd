-- Format 1, which release 0.1.0 wrote: its names, and the conversion of each record to the current format.

local schema = require('schema')
local format_1 = {}

format_1.FORMAT = '1'
format_1.MIGRATING_FORMAT = '1-to-2'

function format_1.can_migrate(stored_format)
  return stored_format == format_1.FORMAT or stored_format == format_1.MIGRATING_FORMAT
end

function format_1.get_key(name)
  return schema.PREFIX .. ':' .. name
end

-- Each table below maps a name in format 1 to its current name. Other names are unchanged.

format_1.META_FIELDS = {
  cluster = 'cluster_id', server_run = 'redis_run_id', job = 'last_job_id', run = 'last_evaluation_id',
  share = 'last_allocation_id', pass = 'fencing_token', passes = 'pass_count', starts = 'start_count',
  management_clock = 'monitor_uptime', monitored = 'last_monitored', managed_from = 'control_alive_since',
  sampled = 'last_sampled',
}

local JOB_FIELDS = {
  counts = 'subjob_counts', digest = 'spec_digest', large = 'batch_cost', filter = 'reason_filter',
  next_look = 'next_evaluation', retimed = 'deadline_changed', offer = 'provisional',
  change = 'pending_change', changed = 'last_change', shape = 'request', shape_id = 'request_id', maximum = 'max_units',
  wanted = 'requested_units', busy = 'busy_units', charged = 'core_seconds_updated', claims = 'active_assignments',
  awaited = 'lost_assignments', excused = 'ignored_failures', ordinals = 'ordinal_count', vertices = 'task_count',
  demand = 'pending_units', tolerated = 'tolerated_failures', fail_dependants = 'fail_dependents',
  prep_task = 'prolog_task', release_task = 'epilog_task', blocking = 'block', repeats = 'may_repeat_events',
  stop = 'stop_request', spans = 'spans_nodes', passed_run = 'passed_evaluation_id', to_release = 'release_filters',
  unanswered = 'filter_failure_count', output_cut = 'output_truncated', can_yield = 'can_shrink',
  growth_offered = 'growth_pending', status = 'allocation_state', halted = 'dispatch_closed',
  from_token = 'from_non_admin',
}
local REQUEST_FIELDS = { minimum = 'min_units', granule = 'allocation_step' }
local HOLD_FIELDS = { binding = 'admin_only' }
local CHANGE_FIELDS = { fields = 'field_names', admin = 'by_admin' }
local PROVISIONAL_FIELDS = {
  id = 'activation_id', shares = 'allocations', spans = 'spans_nodes', pass = 'scheduler_pass', lane = 'filter_queue',
  passed_run = 'passed_evaluation_id', to_release = 'release_filters', waits_for_others = 'waits_for_earlier_verdicts',
  silent = 'unresponsive_filter',
}
local TASK_FIELDS = {
  first = 'first_ordinal', next = 'next_ordinal', pending = 'pending_count', open = 'unfinished_count',
  least = 'min_units', most = 'max_units', kind = 'type', needs = 'unfinished_parents', dropped = 'skipped',
  failures = 'failure_count', pace = 'estimated_duration', measured = 'duration_samples',
}
local NODE_FIELDS = {
  serial = 'last_serial', token = 'worker_id', boot = 'boot_id', spool = 'spool_id', drained = 'drained_by',
  ahead = 'needs_replay', foreign = 'cluster_mismatch', replay = 'replay_requested', late = 'heartbeat_late',
  seen = 'last_seen', seen_clock = 'last_seen_monitor_uptime', server_run = 'redis_run_id',
}
local ALLOCATION_FIELDS = {
  busy = 'busy_units', keep = 'target_units', offered = 'provisional', prepared = 'prolog_done',
  released = 'epilog_started', leaving = 'releasing', chore = 'runs_node_task', used = 'has_run_assignment',
}
local ASSIGNMENT_FIELDS = {
  first = 'first_ordinal', done = 'done_count', status = 'state', seats = 'slots', seated = 'occupies_slots',
  boot = 'boot_id', spool = 'spool_id', failures = 'failure_count', restarts = 'restart_count', chore = 'is_node_task',
  late = 'correction_only',
}
local SLOT_FIELDS = { share = 'allocation_id' }
local FILTER_REQUEST_FIELDS = {
  run = 'evaluation_id', change = 'change_id', runtimes = 'recent_runtimes', offer = 'activation_id',
  number = 'sequence', tries = 'retry_count', from_token = 'from_non_admin',
}
local BATCH_FIELDS = { worker = 'worker_id', attendant = 'lease_owner', items = 'requests' }
local QUEUE_KINDS = {
  admit = schema.QueueKind.SUBMISSION, unsubmit = schema.QueueKind.REVERT_SUBMISSION, ask = schema.QueueKind.ACTIVATION,
  revert = schema.QueueKind.REVERT_ACTIVATION, release = schema.QueueKind.RELEASE,
}

-- Returns a copy of `record` with its fields renamed and its nulls removed, or nil if `record` is nil.
local function rename_fields(record, new_names)
  if not record then return nil end
  local renamed = {}
  for field, value in pairs(record) do
    if value ~= cjson.null then renamed[new_names[field] or field] = value end
  end
  return renamed
end

local function convert_each(list, convert)
  for index, record in ipairs(list) do list[index] = convert(record) end
end

-- Format 1 stored no rank in the record, but its scores were these, and they remain valid.
local function format_rank(priority, tiebreaker)
  return string.format('%.0f', (4000 - priority) * 2 ^ 40 + tiebreaker)
end

function format_1.convert_queue_name(name)
  local kind, chain = name:match('^(%a+):(.*)$')
  return QUEUE_KINDS[kind] .. ':' .. chain
end

function format_1.convert_allocation(old)
  return rename_fields(old, ALLOCATION_FIELDS)
end

function format_1.convert_job(old)
  local job = rename_fields(old, JOB_FIELDS)
  job.due, job.parent, job.has_children = nil, nil, nil
  if job.allocation_state == 'offered' then job.allocation_state = 'provisional' end
  job.hold = rename_fields(job.hold, HOLD_FIELDS)
  job.pending_change = rename_fields(job.pending_change, CHANGE_FIELDS)
  job.request = rename_fields(job.request, REQUEST_FIELDS)
  if job.request then
    job.rank = format_rank(job.priority, job.id)
    job.estimate_rank = job.estimate and format_rank(job.priority, math.min(math.ceil(job.estimate), 2 ^ 39))
  end
  local provisional = rename_fields(job.provisional, PROVISIONAL_FIELDS)
  if provisional then
    convert_each(provisional.allocations, format_1.convert_allocation)
    provisional.filter_queue = provisional.filter_queue and format_1.convert_queue_name(provisional.filter_queue)
    job.provisional = provisional
  end
  return job
end

function format_1.convert_task(old)
  return rename_fields(old, TASK_FIELDS)
end

function format_1.convert_chunk_index_entry(old)
  return rename_fields(old, { at = 'positions' })
end

function format_1.convert_node(old)
  return rename_fields(old, NODE_FIELDS)
end

function format_1.convert_assignment(old)
  local assignment = rename_fields(old, ASSIGNMENT_FIELDS)
  if assignment.state == 'stranded' then assignment.state = 'dead_unconfirmed' end
  convert_each(assignment.slots, function(slot) return rename_fields(slot, SLOT_FIELDS) end)
  return assignment
end

function format_1.convert_filter_request(old)
  local request = rename_fields(old, FILTER_REQUEST_FIELDS)
  -- Only the worker that leased a batch could commit it, and that worker has stopped.
  request.member = nil
  return request
end

function format_1.convert_batch(old)
  local batch = rename_fields(old, BATCH_FIELDS)
  convert_each(batch.requests, format_1.convert_filter_request)
  return batch
end

function format_1.convert_cleanup_retry(old)
  return { filter_queue = format_1.convert_queue_name(old.lane), request = format_1.convert_filter_request(old.chore) }
end

function format_1.convert_filter_failure(old)
  return rename_fields(old, { times = 'failure_count' })
end

return format_1
