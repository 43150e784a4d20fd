-- Stores and removes a job's ProvisionalAllocation: the resources that it was granted, while its activation filters
-- decide. Each node's hash of allocations holds a copy under "+<job id>", so that snapshots count them as taken.

local allocations = require('lib.allocations')
local call = require('lib.call')
local db = require('lib.db')
local filter_queues = require('lib.filter_queues')
local keys = require('lib.keys')
local queue = require('lib.queue')
local record_cache = require('lib.record_cache')
local schema = require('schema')

local provisional_allocations = {}

local function get_hash_field(job)
  return string.format('+%d', job.id)
end

-- Returns the job id in a field of a node's hash of allocations, and whether the allocation is provisional.
function provisional_allocations.parse_hash_field(field)
  local prefix, job_id = field:match('^(%+?)(%d+)$')
  return tonumber(job_id), prefix == '+'
end

local function save_allocation(job, allocation)
  allocation.job, allocation.provisional = job.id, true
  db.write_buffered('HSET', keys.allocations(allocation.node), get_hash_field(job), cjson.encode(allocation))
end

local function delete_allocation(job, allocation)
  db.write_buffered('HDEL', keys.allocations(allocation.node), get_hash_field(job))
end

function provisional_allocations.store(job, provisional)
  record_cache.enforce_schema(provisional, 'ProvisionalAllocation')
  job.provisional = provisional
  for _, allocation in ipairs(provisional.allocations) do save_allocation(job, allocation) end
  if not provisional.growth then db.write_buffered('ZADD', keys.provisional_jobs, job.rank, job.id) end
end

function provisional_allocations.is_verdict_pending(job)
  return job.provisional ~= nil and job.provisional.filter_queue ~= nil
end

-- Returns the FilterRequest for the activation filters. A revert gets the same.
function provisional_allocations.build_request(job, evaluation_id)
  local provisional = job.provisional
  return {
    job = job.id,
    evaluation_id = evaluation_id,
    activation_id = provisional.activation_id,
    state = job.state,
    scheduler_pass = provisional.scheduler_pass,
    position = provisional.position,
    backfill = provisional.backfill,
    resource_count = provisional.units + (job.units or 0),
    cores = provisional.cores + (job.cores or 0),
  }
end

-- Records that no verdict is pending any longer, because it has arrived or is no longer needed.
function provisional_allocations.resolve_verdict(job)
  local provisional = job.provisional
  if not provisional.filter_queue then return end
  db.write_buffered('ZREM', keys.undecided_jobs, job.id)
  filter_queues.remove(provisional.filter_queue, job.id)
  provisional.filter_queue = nil
  call.verdict_resolved = true
end

-- Stops counting the job's cores against the limit of lib/failure_reservations.lua.
function provisional_allocations.clear_unresponsive_filter(job)
  local filter = job.provisional.unresponsive_filter
  if not filter then return end
  job.provisional.unresponsive_filter = nil
  db.write_buffered('HDEL', keys.filter_reservations(filter), job.id)
  local budget = call.reservation_budgets[filter]
  if budget then budget.used_cores = budget.used_cores - job.provisional.cores end
end

-- Removes and returns the job's provisional allocation.
function provisional_allocations.remove(job)
  local provisional = job.provisional
  provisional_allocations.resolve_verdict(job)
  provisional_allocations.clear_unresponsive_filter(job)
  job.provisional = nil
  for _, allocation in ipairs(provisional.allocations) do delete_allocation(job, allocation) end
  db.write_buffered('ZREM', keys.provisional_jobs, job.id)
  if provisional.waits_for_earlier_verdicts then db.write_buffered('ZREM', keys.approved_jobs, job.id) end
  return provisional
end

-- Returns the job's provisional resources, if any, to the cluster, and reverts the filters that had passed it.
-- A chain that is still running is reverted when its verdict arrives.
function provisional_allocations.withdraw(job)
  local provisional = job.provisional
  if not provisional then return end
  if provisional.passed_evaluation_id then
    local request = provisional_allocations.build_request(job, provisional.passed_evaluation_id)
    filter_queues.add_revert(filter_queues.get_name(schema.QueueKind.ACTIVATION, provisional.chain), request)
  end
  provisional_allocations.remove(job)
  queue.request_pass(job)
end

-- Reduces the provisional allocation towards `units`, in whole allocation steps, from its last node backwards.
function provisional_allocations.shrink(job, units)
  if job.request.required_nodes then return end
  local provisional = job.provisional
  local step = provisional.spans_nodes and 1 or job.request.allocation_step or 1
  for index = #provisional.allocations, 1, -1 do
    local allocation = provisional.allocations[index]
    local excess = math.min(allocation.units, math.floor((provisional.units - units) / step) * step)
    if excess > 0 then
      local remaining = allocations.get_fraction(job, allocation, allocation.units - excess)
      provisional.units = provisional.units - excess
      provisional.cores = provisional.cores - allocation.cores + remaining.cores
      if remaining.units == 0 then
        table.remove(provisional.allocations, index)
        delete_allocation(job, allocation)
      else
        provisional.allocations[index] = remaining
        save_allocation(job, remaining)
      end
    end
  end
end

return provisional_allocations
