-- All state that lasts for one call of a command. No other module keeps mutable state.

local record_cache = require('lib.record_cache')

local call = {}

function call.begin(request_id, now)
  call.request_id = request_id
  call.now = now

  -- lib/db.lua
  call.has_written = false
  call.write_buffers = {} -- key -> the buffered Redis command for that key
  call.buffered_keys = {}

  -- Read at most once per call.
  call.meta = nil
  call.config = nil
  call.activation_chains = {} -- template name -> chain
  call.reservation_budgets = {} -- by filter: see lib/failure_reservations.lua

  -- Records that were read or changed. lib/transaction.lua writes the changed ones back.
  call.jobs = record_cache.create('JobRecord')
  call.tasks = record_cache.create('TaskRecord')
  call.nodes = record_cache.create('NodeRecord')
  call.allocations = record_cache.create('AllocationRecord')
  call.assignments = record_cache.create('AssignmentRecord')

  -- Work that lib/transaction.lua completes after the command has returned.
  call.verdict_resolved = false -- a job that waited for an earlier verdict may be able to start
  call.jobs_to_advance = {}
  call.finished_parent_ids = {}
  call.result_buffer = nil
  call.previous_index_entries = {} -- job id -> its index entries before the first change
  call.changed_counters = {}
  call.changed_request_queues = {}
  call.changed_filter_queues = {} -- name -> stage
  call.histories_to_trim = {}
  call.notifications = {} -- in order, and also by channel
  call.attached_job_ids = {}

  -- Set by sync_node, which handles its own node's jobs in the same call, and so needs no notification.
  call.syncing_node = nil
end

return call
