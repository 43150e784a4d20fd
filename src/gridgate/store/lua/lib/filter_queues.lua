-- The queues of work for filters, one for each QueueKind and chain.
--
-- A submission or activation queue holds job ids. The other kinds hold cleanup calls (reverts and releases), each a
-- FilterRequest as JSON. A member stays in its queue until its batch is committed.

local call = require('lib.call')
local db = require('lib.db')
local keys = require('lib.keys')
local meta = require('lib.meta')
local notifications = require('lib.notifications')
local schema = require('schema')

local filter_queues = {}

local QueueKind = schema.QueueKind
local REVERT_KINDS = {
  [QueueKind.SUBMISSION] = QueueKind.REVERT_SUBMISSION,
  [QueueKind.ACTIVATION] = QueueKind.REVERT_ACTIVATION,
}
-- Negative scores put cleanup calls before all evaluations, so that those see what the cleanup calls free.
local CLEANUP_SCORE_OFFSET = -2 ^ 52

function filter_queues.get_name(kind, chain)
  return kind .. ':' .. chain
end

-- Returns the kind and the chain.
function filter_queues.parse_name(name)
  return name:match('^([%a_]+):(.*)$')
end

local function get_submission_queue(job)
  return filter_queues.get_name(QueueKind.SUBMISSION, job.template:lower())
end

local function get_stage(name)
  return schema.STAGE_BY_QUEUE_KIND[filter_queues.parse_name(name)]
end

-- Returns the queue's stage.
local function mark_changed(name)
  local stage = call.changed_filter_queues[name] or get_stage(name)
  call.changed_filter_queues[name] = stage
  return stage
end

function filter_queues.add(name, score, member, job)
  db.write_buffered('ZADD', keys.filter_queue(name), score, member)
  notifications.notify_stage(mark_changed(name), job)
end

function filter_queues.remove(name, member)
  db.write_buffered('ZREM', keys.filter_queue(name), member)
  mark_changed(name)
end

-- Queues a new job, or a job's pending change, for the submission filters.
function filter_queues.add_submission(job)
  filter_queues.add(get_submission_queue(job), job.id, job.id, job)
end

function filter_queues.remove_submission(job)
  filter_queues.remove(get_submission_queue(job), job.id)
end

function filter_queues.add_cleanup_call(name, request, job)
  request.sequence = meta.increment('last_evaluation_id')
  filter_queues.add(name, CLEANUP_SCORE_OFFSET + request.sequence, cjson.encode(request), job)
end

-- Queues the revert of `request`, which came from the queue `name`. A cleanup call needs none.
function filter_queues.add_revert(name, request)
  local kind, chain = filter_queues.parse_name(name)
  if not REVERT_KINDS[kind] then return end
  filter_queues.add_cleanup_call(filter_queues.get_name(REVERT_KINDS[kind], chain), request)
end

-- Queues a call of `release` on each of `filter_names`, with the resources that the job has now.
function filter_queues.add_release_call(job, filter_names, evaluation_id)
  local request = {
    job = job.id,
    evaluation_id = evaluation_id,
    state = job.state,
    resource_count = job.units,
    cores = job.cores,
    core_seconds = job.core_seconds,
  }
  local name = filter_queues.get_name(QueueKind.RELEASE, table.concat(filter_names, ','))
  filter_queues.add_cleanup_call(name, request, job)
end

-- Queues the release calls of the filters that passed or hold the job, if any.
function filter_queues.add_release(job)
  if job.release_filters then filter_queues.add_release_call(job, job.release_filters, job.passed_evaluation_id) end
end

-- Records that a batch from the queue was committed.
function filter_queues.record_progress(name)
  db.write('ZADD', keys.filter_queues(get_stage(name)), 'XX', call.now, name)
end

-- Updates each stage's set of non-empty queues.
function filter_queues.flush()
  for name, stage in pairs(call.changed_filter_queues) do
    if db.exists(keys.filter_queue(name)) then
      db.write('ZADD', keys.filter_queues(stage), 'NX', call.now, name)
    else
      db.write('ZREM', keys.filter_queues(stage), name)
    end
    call.changed_filter_queues[name] = nil
  end
end

return filter_queues
