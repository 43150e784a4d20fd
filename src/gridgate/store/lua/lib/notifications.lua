-- Tells a stage or a node that it has work, in the same atomic call that creates the work.
--
-- A task that is already running subscribes to a channel. Only if nobody subscribes is a Celery message enqueued.
-- Notifications carry no state, so a lost or repeated one does no harm.

local call = require('lib.call')
local db = require('lib.db')
local schema = require('schema')

local notifications = {}

local MAX_LABELED_JOBS = 5
local DUPLICATE_SEARCH_DEPTH = 8

-- Returns the pending notification on `channel`, or a new one that still lacks its task and queue.
local function add_notification(channel, job)
  local pending = call.notifications
  local notification = pending[channel]
  if not notification then
    notification = { channel = channel, jobs = {} }
    pending[channel], pending[#pending + 1] = notification, notification
  end
  local jobs = notification.jobs
  if job and #jobs < MAX_LABELED_JOBS and jobs[#jobs] ~= job then jobs[#jobs + 1] = job end
  return notification
end

-- `job` is optional, and only labels the Celery message for Flower.
function notifications.notify_stage(stage, job)
  local notification = add_notification(schema.STAGE_CHANNEL_PREFIX .. stage, job)
  if not notification.task then notification.task, notification.queue = 'gridgate.' .. stage, schema.CONTROL_QUEUE end
  return notification
end

function notifications.notify_node(name, job)
  local notification = add_notification(schema.NODE_CHANNEL_PREFIX .. name, job)
  if not notification.task then
    notification.task, notification.queue = 'gridgate.execute', schema.NODE_QUEUE_PREFIX .. name
  end
  return notification
end

-- Enqueues the Celery message even if a task subscribes. For work that has waited so long that the task may be stuck.
function notifications.force_message(notification)
  notification.forced = true
end

function notifications.is_stage_notified(stage)
  return call.notifications[schema.STAGE_CHANNEL_PREFIX .. stage] ~= nil
end

function notifications.cancel_for_stage(stage)
  local notification = call.notifications[schema.STAGE_CHANNEL_PREFIX .. stage]
  if notification then notification.canceled = true end
end

-- Wakes the clients that wait for the job's admission, modification or end.
function notifications.notify_waiters(job)
  redis.call('PUBLISH', string.format('%s%d', schema.JOB_CHANNEL_PREFIX, job.id), '')
end

local function is_message_enqueued(notification)
  local header = '"task":"' .. notification.task .. '"'
  for _, message in ipairs(db.read('LRANGE', notification.queue, 0, DUPLICATE_SEARCH_DEPTH - 1)) do
    if message:find(header, 1, true) then return true end
  end
  return false
end

-- Returns a Celery task message (protocol 2) in the envelope of kombu's Redis transport.
local function encode_celery_message(notification)
  local hex = redis.sha1hex(call.request_id .. call.now .. notification.channel)
  local id = table.concat({ hex:sub(1, 8), hex:sub(9, 12), hex:sub(13, 16), hex:sub(17, 20), hex:sub(21, 32) }, '-')
  local labels = {}
  for index, job in ipairs(notification.jobs) do labels[index] = 'job ' .. job.id .. ' ' .. (job.name or '') end
  return cjson.encode({
    body = '[[], {}, {}]',
    ['content-type'] = 'application/json',
    ['content-encoding'] = 'utf-8',
    headers = {
      lang = 'py', task = notification.task, id = id, argsrepr = table.concat(labels, ', '), kwargsrepr = '{}',
    },
    properties = { delivery_tag = id, delivery_info = { exchange = '', routing_key = notification.queue } },
  })
end

function notifications.flush()
  for _, notification in ipairs(call.notifications) do
    if not notification.canceled then
      local subscriber_count = redis.call('PUBLISH', notification.channel, '')
      -- PUBLISH also counts subscribers to patterns, which are other clients of the server.
      if subscriber_count > 0 then subscriber_count = redis.call('PUBSUB', 'NUMSUB', notification.channel)[2] end
      if (subscriber_count == 0 or notification.forced) and not is_message_enqueued(notification) then
        db.write('LPUSH', notification.queue, encode_celery_message(notification))
      end
    end
  end
end

return notifications
