-- Every Redis key, with its type and content. store/schema/ defines the records; store/names.py names the channels.

local schema = require('schema')

local keys = {}

local format, type = string.format, type

local function build_key(name)
  return schema.PREFIX .. ':' .. name
end

-- Returns a function from an id or a name to the key that has it between `before` and `after`.
local function build_key_function(before, after)
  before, after = build_key(before), after or ''
  -- Concatenation would format a number as a float, which is several times slower.
  local integer_pattern = before .. '%d' .. after
  return function(id)
    return type(id) == 'number' and format(integer_pattern, id) or before .. id .. after
  end
end

-- The cluster.
keys.meta = build_key('meta') -- hash: MetaRecord
keys.policy = build_key('policy') -- hash: digest, generation, config, summary, and chain:<template>
keys.last_reply = build_key_function('reply:') -- hash, by caller id: number, reply, attachments
keys.tokens = build_key('tokens') -- hash: SHA-256 of a token -> TokenRecord
keys.revoked_tokens = build_key('revoked-tokens') -- set: SHA-256 of each revoked token
keys.control_workers = build_key('workers') -- sorted set: worker ids by the expiry of their lease
keys.libraries = build_key('libraries') -- sorted set: function libraries by their last heartbeat
keys.migration = build_key('migration') -- string: the progress of an unfinished migration
keys.staged_data = build_key_function('staged:') -- with a TTL: input that is too large for one call
keys.usage = build_key('usage') -- list: [time, allocated cores, total cores]
keys.events = build_key('events') -- list: EventRecords that no control worker has logged yet
keys.problems = build_key('problems') -- hash: "<code> <subject>" -> ProblemRecord
keys.problem_jobs = build_key_function('problem-jobs:') -- sorted set, by "<code> <subject>": affected jobs, by id

-- One job, by id.
keys.job = build_key_function('job:') -- hash: record (JobRecord), spec, marks, and t<number> (TaskRecord)
keys.task_records = build_key_function('job:', ':tasks') -- hash: t<number>, for a job with many tasks
keys.history = build_key_function('job:', ':history') -- list: HistoryRecord
keys.runnable_tasks = build_key_function('job:', ':runnable') -- sorted set: tasks with subjobs that may start
keys.retry_ranges = build_key_function('job:', ':retry-ranges') -- sorted set: see lib/pending_subjobs.lua
keys.non_normal_pages = build_key_function('job:', ':non-normal-pages') -- sorted set: result page numbers
keys.job_nodes = build_key_function('job:', ':nodes') -- set: nodes on which the job has an allocation
keys.job_assignments = build_key_function('job:', ':assignments') -- set: "<node> <serial>"
keys.children = build_key_function('job:', ':children') -- set: ids of the jobs that wait for this one
keys.parents = build_key_function('job:', ':parents') -- sorted set, by id: the unfinished jobs that this one waits for
keys.task_worklist = build_key_function('job:', ':worklist') -- list: task numbers; see lib/task_graph.lua
keys.waiter = build_key_function('job:', ':waiter') -- string with a TTL: the holder of the run's lease
keys.output = build_key_function('job:', ':output') -- list: output chunks
keys.chunk_index = build_key_function('job:', ':chunk-index') -- hash: ordinal -> ChunkIndexRecord
function keys.result_page(job_id, page) -- string: packed results
  return format('%s:job:%d:results:%d', schema.PREFIX, job_id, page)
end

-- Indexes of jobs. The members are job ids unless noted.
keys.jobs_by_state = build_key_function('jobs:') -- sorted set, by id
keys.jobs_by_owner = build_key_function('owner:') -- sorted set, by id
keys.job_ids_by_key = build_key('job-keys') -- hash: "<owner> <key>" -> id
keys.expiring_jobs = build_key('expiring') -- sorted set, by end time
keys.due_jobs = build_key('due') -- sorted set, by next evaluation or deadline
keys.allocated_jobs = build_key('allocated-jobs') -- set: running, or with a provisional allocation
keys.underallocated_jobs = build_key('underallocated-jobs') -- set: running, and able to use more units
keys.parents_to_notify = build_key('parents-to-notify') -- set: ended, with children that have yet to be updated
keys.jobs_to_propagate = build_key('jobs-to-propagate') -- set: running, with tasks that have yet to be updated
keys.reason_counts = build_key('reasons') -- hash: reason code -> number of queued jobs
keys.recent_runtimes = build_key('runtimes') -- hash: owner -> the last two run times

-- The queue. Scores are ranks.
keys.queue = build_key('queue') -- sorted set: jobs that may start
keys.request_queues = build_key('request-queues') -- sorted set: request ids, by the rank of their first job
keys.request_queue = build_key_function('request-queue:') -- sorted set: the queue's jobs with one resource request
keys.request_queue_by_estimate = build_key_function('request-queue:', ':by-estimate') -- sorted set: the same jobs
keys.blocking_jobs = build_key('blocks') -- sorted set: jobs with a BLOCK verdict
keys.provisional_jobs = build_key('provisional') -- sorted set: queued jobs with a provisional allocation
keys.undecided_jobs = build_key('provisional:undecided') -- sorted set: those whose first verdict is pending
keys.approved_jobs = build_key('provisional:approved') -- sorted set: those that wait for earlier jobs' verdicts

-- Filters.
keys.filter_queues = build_key_function('filter-queues:') -- sorted set, by stage: non-empty queues, by last progress
keys.filter_queue = build_key_function('filter-queue:') -- sorted set: job ids, or FilterRequests for cleanup calls
keys.leased_batches = build_key_function('leased-batches:') -- hash, by stage: filter queue -> BatchRecord
keys.cleanup_retries = build_key('cleanup-retries') -- sorted set: CleanupRetry, by retry time
keys.failing_filters = build_key('failing-filters') -- hash: filter -> FilterFailure
keys.filter_notes = build_key('filters:notes') -- hash: filter -> the notes that it publishes, as JSON
keys.filter_metrics = build_key_function('filter:', ':metrics') -- hash: result:<name> counts, and microseconds
keys.filter_reservations = build_key_function('filter:', ':reservations') -- hash: job id -> cores, while it fails
keys.filter_state = build_key_function('filter:', ':state') -- hash: the filter's own keys and values

-- Nodes.
keys.nodes = build_key('node-records') -- hash: name -> NodeRecord
keys.node_names = build_key('node-names') -- list: names, by NodeRecord.number
keys.unconfirmed_nodes = build_key('nodes:unconfirmed') -- set: nodes that have not registered since Redis restarted
keys.nodes_needing_replay = build_key('nodes:needing-replay') -- set: nodes with assignments that Redis has lost
keys.allocations = build_key_function('node:', ':allocations') -- hash: job id, or +id if provisional -> record
keys.assignments = build_key_function('node:', ':assignments') -- hash: serial -> AssignmentRecord
keys.jobs_to_sync = build_key_function('node:', ':jobs-to-sync') -- set: jobs that the node's next sync handles
keys.lost_assignments = build_key('lost-assignments') -- sorted set: "<node> <serial>", by AssignmentRecord.lost_at

return keys
