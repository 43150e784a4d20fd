-- Leases batches of filter work (BatchRecord) to control workers. A filter queue has at most one leased batch.

local admission = require('lib.admission')
local call = require('lib.call')
local damage = require('lib.damage')
local db = require('lib.db')
local event_log = require('lib.event_log')
local filter_queues = require('lib.filter_queues')
local jobs = require('lib.jobs')
local keys = require('lib.keys')
local meta = require('lib.meta')
local policy = require('lib.policy')
local provisional_allocations = require('lib.provisional_allocations')
local quarantine = require('lib.quarantine')
local schema = require('schema')

local batch_leases = {}

local QueueKind = schema.QueueKind

local function revert_expired_batch(queue_name, batch)
  for _, request in ipairs(batch.requests) do filter_queues.add_revert(queue_name, request) end
  event_log.add(schema.EventType.LEASE_EXPIRED, {
    worker = batch.worker_id, filter_queue = queue_name, job_id = batch.requests[1].job, job_count = #batch.requests,
  })
end

-- Deletes the stage's batches whose lease has expired, and queues the revert of their evaluations.
-- Returns the other batches, by filter queue.
function batch_leases.expire_leases(stage)
  local live_batches = {}
  for queue_name, batch in pairs(db.read_intact_records(keys.leased_batches(stage))) do
    if batch.expires > call.now then
      live_batches[queue_name] = batch
    else
      db.write('HDEL', keys.leased_batches(stage), queue_name)
      revert_expired_batch(queue_name, batch)
    end
  end
  return live_batches
end

-- Extends the leases whose owner is in the set `lease_owners`.
function batch_leases.renew(lease_owners, lease_seconds)
  for _, stage in ipairs(schema.FILTER_STAGES) do
    for queue_name, batch in pairs(db.read_intact_records(keys.leased_batches(stage))) do
      if lease_owners[batch.lease_owner] then
        batch.expires = call.now + lease_seconds
        db.write('HSET', keys.leased_batches(stage), queue_name, cjson.encode(batch))
      end
    end
  end
end

-- Returns the names of the stage's non-empty filter queues that have no batch in `live_batches`.
function batch_leases.list_unleased_queues(stage, live_batches)
  filter_queues.flush()
  local names = {}
  for _, name in ipairs(db.read('ZRANGE', keys.filter_queues(stage), 0, -1)) do
    if not live_batches[name] then names[#names + 1] = name end
  end
  return names
end

local function build_request(kind, member, evaluation_id)
  if kind == QueueKind.SUBMISSION then return admission.build_request(jobs.get(member), evaluation_id) end
  if kind == QueueKind.ACTIVATION then return provisional_allocations.build_request(jobs.get(member), evaluation_id) end
  local request = cjson.decode(member)
  request.member = member
  return request
end

local function check_job(job_id)
  assert(jobs.get(job_id), 'a filter queue holds a job that does not exist')
end

-- Returns false if the member is damaged, in which case this has taken it out of the queue.
local function check_member(queue_name, member)
  if tonumber(member) then return (quarantine.isolate(member, check_job, member)) end
  if damage.try_decode(member) then return true end
  filter_queues.remove(queue_name, member)
  return false
end

-- Returns the first members of the queue that are not damaged.
local function read_members(queue_name, limit)
  local members = {}
  for _, member in ipairs(db.read('ZRANGE', keys.filter_queue(queue_name), 0, limit - 1)) do
    if check_member(queue_name, member) then members[#members + 1] = member end
  end
  return members
end

-- Returns up to `limit` requests from the head of the queue, and attaches their jobs' descriptions to the reply.
local function build_requests(queue_name, limit)
  local kind = filter_queues.parse_name(queue_name)
  local members = read_members(queue_name, limit)
  local previous_evaluation_id = meta.increment('last_evaluation_id', #members) - #members
  local requests, cost = {}, 0
  for index, member in ipairs(members) do
    local request = build_request(kind, member, previous_evaluation_id + index)
    -- The job of a cleanup call may have expired.
    local job = select(2, quarantine.isolate(nil, jobs.get, request.job)) or {}
    cost = cost + (job.batch_cost or 0)
    if index > 1 and cost > schema.MAX_BATCH_BYTES then break end
    request.owner, request.hold_until = job.owner, job.hold_until
    requests[index] = request
    jobs.attach_spec(request.job)
  end
  return requests
end

local function find_first_queue(queue_names)
  local first_name, first_score = nil, math.huge
  for _, name in ipairs(queue_names) do
    local score = tonumber(db.read('ZRANGE', keys.filter_queue(name), 0, 0, 'WITHSCORES')[2])
    if score < first_score then first_name, first_score = name, score end
  end
  return first_name
end

-- Leases a batch from the unleased queue whose head has the lowest score, as the LeaseRequest `lease` allows.
-- Returns a Batch, which is empty if there is nothing to lease.
function batch_leases.lease_batch(stage, lease_owner, lease)
  if policy.read_digest() ~= lease.policy_digest then return { policy_changed = true } end

  local live_batches, live_count = batch_leases.expire_leases(stage), 0
  for _, batch in pairs(live_batches) do
    -- One worker at a time serves a stage, which makes the calls to each filter serial.
    if batch.worker_id ~= lease.worker_id then return {} end
    live_count = live_count + 1
  end
  if live_count >= lease.max_batches then return {} end

  local queue_names = batch_leases.list_unleased_queues(stage, live_batches)
  local queue_name = find_first_queue(queue_names)
  if not queue_name then return {} end

  local requests = build_requests(queue_name, lease.batch_sizes[queue_name] or 1)
  if #requests == 0 then return batch_leases.lease_batch(stage, lease_owner, lease) end
  local expires = call.now + lease.lease_seconds
  local batch = { worker_id = lease.worker_id, lease_owner = lease_owner, expires = expires, requests = requests }
  db.write('HSET', keys.leased_batches(stage), queue_name, cjson.encode(batch))
  return { filter_queue = queue_name, requests = requests, has_other_queues = #queue_names > 1 }
end

return batch_leases
