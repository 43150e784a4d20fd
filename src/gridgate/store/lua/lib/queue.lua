-- The queue's sorted sets. A Queued job is either in the queue, where a scheduling pass can select it, or outside it
-- with a reason. lib/queueing.lua decides which.
--
-- The jobs with the same resource request also form a request queue, so that a pass reads only the head of each.

local call = require('lib.call')
local db = require('lib.db')
local keys = require('lib.keys')
local meta = require('lib.meta')
local notifications = require('lib.notifications')

local queue = {}

-- Prevents the commit of any plan whose snapshot was read before this call.
function queue.invalidate_snapshots()
  meta.increment('fencing_token')
end

function queue.has_waiting_jobs()
  return db.exists(keys.queue) or db.exists(keys.underallocated_jobs) or db.exists(keys.blocking_jobs)
end

-- Call after resources were freed or a block, hold or drain has ended.
-- `job` is optional, and labels the notification.
function queue.request_pass(job)
  if notifications.is_stage_notified('schedule') or queue.has_waiting_jobs() then
    notifications.notify_stage('schedule', job)
  end
end

-- Returns the one-based position of the job among those that are in the queue or have a provisional allocation.
function queue.get_position(job)
  local below_rank = '(' .. job.rank
  return 1 + db.read('ZCOUNT', keys.queue, '-inf', below_rank)
    + db.read('ZCOUNT', keys.provisional_jobs, '-inf', below_rank)
end

function queue.add(job)
  job.in_queue = true
  db.write_buffered('ZADD', keys.queue, job.rank, job.id)
  db.write_buffered('ZADD', keys.request_queue(job.request_id), job.rank, job.id)
  if job.estimate_rank then
    db.write_buffered('ZADD', keys.request_queue_by_estimate(job.request_id), job.estimate_rank, job.id)
  end
  call.changed_request_queues[job.request_id] = true
  notifications.notify_stage('schedule', job)
end

-- Removes the job from the queue if it is there, and clears its reason for waiting.
function queue.remove(job)
  job.reason, job.next_evaluation, job.reason_filter = nil, nil, nil
  if not job.in_queue then return end
  job.in_queue = nil
  db.write_buffered('ZREM', keys.queue, job.id)
  db.write_buffered('ZREM', keys.request_queue(job.request_id), job.id)
  if job.estimate_rank then db.write_buffered('ZREM', keys.request_queue_by_estimate(job.request_id), job.id) end
  call.changed_request_queues[job.request_id] = true
end

-- Makes the job wait outside the queue. `next_evaluation` (a time) and `filter` are optional.
function queue.suspend(job, code, text, next_evaluation, filter)
  queue.remove(job)
  job.reason, job.next_evaluation, job.reason_filter = { code = code, text = text }, next_evaluation, filter
end

function queue.remove_block(job)
  if not job.block then return end
  job.block = nil
  db.write('ZREM', keys.blocking_jobs, job.id)
  notifications.notify_stage('schedule', job)
end

function queue.read_first_blocker_id()
  return db.read('ZRANGE', keys.blocking_jobs, 0, 0)[1]
end

function queue.flush()
  for request_id in pairs(call.changed_request_queues) do
    local first_rank = db.read('ZRANGE', keys.request_queue(request_id), 0, 0, 'WITHSCORES')[2]
    if first_rank then
      db.write('ZADD', keys.request_queues, first_rank, request_id)
    else
      db.write('ZREM', keys.request_queues, request_id)
    end
  end
end

return queue
