-- The resources that a running job has on each node (AllocationRecord). The job's record holds their sums.

local call = require('lib.call')
local damage = require('lib.damage')
local db = require('lib.db')
local keys = require('lib.keys')
local meta = require('lib.meta')
local nodes = require('lib.nodes')
local queue = require('lib.queue')
local record_cache = require('lib.record_cache')
local util = require('lib.util')

local allocations = {}

local RESOURCE_FIELDS = { 'units', 'cores', 'gpus', 'memory' }
local MAX_DESCRIBED_NODES = 4

local function get_cache_id(node_name, job_id)
  return string.format('%s %d', node_name, job_id)
end

function allocations.get(job, node_name)
  local id = get_cache_id(node_name, job.id)
  local allocation = call.allocations.records[id]
  if allocation == nil then
    allocation = record_cache.load(call.allocations, id, db.read('HGET', keys.allocations(node_name), job.id))
    if allocation == nil or allocation and not allocation.units then damage.raise('AllocationRecord', job.id) end
  end
  return allocation or nil
end

function allocations.mark_dirty(allocation)
  record_cache.mark_dirty(call.allocations, get_cache_id(allocation.node, allocation.job), allocation)
end

function allocations.list(job)
  local list = {}
  if not job.units then return list end
  for _, node_name in ipairs(db.read('SMEMBERS', keys.job_nodes(job.id))) do
    list[#list + 1] = allocations.get(job, node_name)
  end
  return list
end

-- Returns the stored records of all nodes' allocations, provisional ones included, each as JSON.
function allocations.read_all_json()
  local records = {}
  for _, node_name in ipairs(db.read('HKEYS', keys.nodes)) do
    for _, json in ipairs(db.read('HVALS', keys.allocations(node_name))) do records[#records + 1] = json end
  end
  return records
end

function allocations.add_busy_units(job, allocation, change)
  util.increment(allocation, 'busy_units', change)
  -- A prolog or epilog occupies whatever the job has, which must not raise the job's requested units.
  if not allocation.runs_node_task then util.increment(job, 'busy_units', change) end
  allocations.mark_dirty(allocation)
end

-- Accumulates the job's core-seconds up to now, and then changes its totals.
local function update_job_totals(job, unit_change, core_change)
  if job.cores then
    local core_seconds = (job.core_seconds or 0) + job.cores * (call.now - job.core_seconds_updated)
    job.core_seconds = math.floor(core_seconds * 1000) / 1000
  end
  util.increment(job, 'units', unit_change)
  util.increment(job, 'cores', core_change)
  job.core_seconds_updated = job.cores and call.now
end

-- Adds `resources` to the job's allocation on their node, and returns that allocation.
function allocations.grow(job, resources)
  local allocation = allocations.get(job, resources.node)
  if not allocation then
    local id = meta.increment('last_allocation_id')
    allocation = { job = job.id, node = resources.node, units = 0, cores = 0, id = id }
    db.write('SADD', keys.job_nodes(job.id), allocation.node)
  end
  for _, field in ipairs(RESOURCE_FIELDS) do
    if (resources[field] or 0) > 0 then allocation[field] = (allocation[field] or 0) + resources[field] end
  end
  if allocation.epilog_started then allocation.epilog_started, allocation.prolog_done = nil, nil end
  allocation.releasing, allocation.target_units = nil, nil
  allocations.mark_dirty(allocation)
  update_job_totals(job, resources.units, resources.cores)
  return allocation
end

-- Returns the Resources that `units` of the allocation stand for. An exclusive job has all the node's cores for as
-- long as it has any unit there.
function allocations.get_fraction(job, allocation, units)
  local floor, total_units = math.floor, allocation.units
  return {
    node = allocation.node,
    units = units,
    cores = job.request.exclusive and units > 0 and allocation.cores or floor(allocation.cores * units / total_units),
    gpus = allocation.gpus and floor(allocation.gpus * units / total_units),
    memory = allocation.memory and floor(allocation.memory * units / total_units),
  }
end

-- Reduces the allocation to `units`, and deletes it at 0.
function allocations.shrink(job, allocation, units)
  local remaining = allocations.get_fraction(job, allocation, units)
  update_job_totals(job, units - allocation.units, remaining.cores - allocation.cores)
  if units == 0 then
    record_cache.remove(call.allocations, get_cache_id(allocation.node, job.id))
    db.write_buffered('HDEL', keys.allocations(allocation.node), job.id)
    db.write('SREM', keys.job_nodes(job.id), allocation.node)
  else
    util.copy_fields(allocation, remaining, RESOURCE_FIELDS)
    if allocation.target_units and allocation.target_units >= units then allocation.target_units = nil end
    allocations.mark_dirty(allocation)
  end
  queue.request_pass(job)
end

function allocations.sync_all_nodes(job)
  for _, allocation in ipairs(allocations.list(job)) do nodes.request_sync(allocation.node, job) end
end

function allocations.sync_nodes_with_idle_units(job)
  for _, allocation in ipairs(allocations.list(job)) do
    if allocation.units > (allocation.busy_units or 0) then nodes.request_sync(allocation.node, job) end
  end
end

-- Returns a text such as "8 cores on node1, node2".
function allocations.describe(list)
  local cores, names = 0, {}
  for index, allocation in ipairs(list) do
    cores = cores + allocation.cores
    if index <= MAX_DESCRIBED_NODES then names[index] = allocation.node end
  end
  local others = #list > #names and ' and ' .. (#list - #names) .. ' more' or ''
  return util.format_count(cores, 'core') .. ' on ' .. table.concat(names, ', ') .. others
end

local function save_allocation(allocation)
  db.write_buffered('HSET', keys.allocations(allocation.node), allocation.job, cjson.encode(allocation))
end

function allocations.flush()
  record_cache.flush(call.allocations, save_allocation)
end

return allocations
