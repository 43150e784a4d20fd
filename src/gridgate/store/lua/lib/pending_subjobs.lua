-- Takes subjobs from a task's pending ones, and returns them.
--
-- A task's pending subjobs are those from `next_ordinal` on, which have never been assigned, and those in the job's
-- retry ranges. A range is a table of first_ordinal, count, failure_count and restart_count (see AssignmentRecord),
-- and is stored as those four numbers separated by spaces, with first_ordinal as its score.

local allocations = require('lib.allocations')
local db = require('lib.db')
local jobs = require('lib.jobs')
local keys = require('lib.keys')
local results = require('lib.results')
local tasks = require('lib.tasks')

local pending_subjobs = {}

function pending_subjobs.parse_range(member)
  local first_ordinal, count, failure_count, restart_count = member:match('(%d+) (%d+) (%d+) (%d+)')
  return {
    first_ordinal = tonumber(first_ordinal),
    count = tonumber(count),
    failure_count = tonumber(failure_count),
    restart_count = tonumber(restart_count),
  }
end

-- The range gets the failure and restart counts of `source`.
function pending_subjobs.format_range(first_ordinal, count, source)
  return string.format('%d %d %d %d', first_ordinal, count, source.failure_count or 0, source.restart_count or 0)
end

-- Stores a retry range unless `count` is 0.
function pending_subjobs.store_range(job, first_ordinal, count, source)
  if count <= 0 then return end
  local member = pending_subjobs.format_range(first_ordinal, count, source)
  db.write_buffered('ZADD', keys.retry_ranges(job.id), first_ordinal, member)
end

local function decrement_pending_count(job, task, count)
  tasks.add_pending(job, task, -count)
  if not tasks.is_on_demand(task) then jobs.count_subjobs(job, 'READY', -count) end
end

local function take_from_retry_range(job, task, limit)
  local key = keys.retry_ranges(job.id)
  local member = db.read('ZRANGE', key, task.first_ordinal, '+inf', 'BYSCORE', 'LIMIT', 0, 1)[1]
  db.write('ZREM', key, member)
  local range = pending_subjobs.parse_range(member)
  local count = math.min(limit, range.count)
  pending_subjobs.store_range(job, range.first_ordinal + count, range.count - count, range)
  range.count, range.attempts = count, {}
  for index = 1, count do
    range.attempts[index] = results.read_last_attempt(job, range.first_ordinal + index - 1) + 1
  end
  return range
end

-- Takes up to `limit` consecutive pending subjobs, retries first, and returns their range. The range of a retry also
-- has `attempts`.
function pending_subjobs.take(job, task, limit)
  local unassigned_count = task.first_ordinal + task.count - task.next_ordinal
  local range
  if task.pending_count > unassigned_count then
    range = take_from_retry_range(job, task, limit)
  else
    range = { first_ordinal = task.next_ordinal, count = math.min(limit, unassigned_count) }
    task.next_ordinal = task.next_ordinal + range.count
  end
  decrement_pending_count(job, task, range.count)
  return range
end

-- Takes the subjob `ordinal`, and returns a table with its failure and restart counts, or nil if it is not pending.
function pending_subjobs.take_ordinal(job, task, ordinal)
  if job.dispatch_closed or task.skipped or tasks.is_on_demand(task) then return nil end
  local range = {}
  if ordinal >= task.next_ordinal then
    pending_subjobs.store_range(job, task.next_ordinal, ordinal - task.next_ordinal, range)
    task.next_ordinal = ordinal + 1
  else
    local key = keys.retry_ranges(job.id)
    local member = db.read('ZRANGE', key, ordinal, task.first_ordinal, 'BYSCORE', 'REV', 'LIMIT', 0, 1)[1]
    if not member then return nil end
    range = pending_subjobs.parse_range(member)
    local range_end = range.first_ordinal + range.count
    if ordinal >= range_end then return nil end
    db.write('ZREM', key, member)
    pending_subjobs.store_range(job, range.first_ordinal, ordinal - range.first_ordinal, range)
    pending_subjobs.store_range(job, ordinal + 1, range_end - ordinal - 1, range)
  end
  decrement_pending_count(job, task, 1)
  return range
end

-- Makes subjobs pending again, with the failure and restart counts of `source`.
-- If the job's dispatch is closed, they count as NOEXEC.
function pending_subjobs.requeue(job, task, first_ordinal, count, source)
  if tasks.is_on_demand(task) then return end
  pending_subjobs.store_range(job, first_ordinal, count, source)
  if job.dispatch_closed then
    task.pending_count = task.pending_count + count
    jobs.count_subjobs(job, 'NOEXEC', count)
    return
  end
  tasks.add_pending(job, task, count)
  jobs.count_subjobs(job, 'READY', count)
  allocations.sync_nodes_with_idle_units(job)
end

return pending_subjobs
