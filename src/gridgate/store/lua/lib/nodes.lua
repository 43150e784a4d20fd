-- Node records (NodeRecord), and requests for a node to sync. lib/node_state.lua changes a node's state.

local call = require('lib.call')
local db = require('lib.db')
local keys = require('lib.keys')
local meta = require('lib.meta')
local notifications = require('lib.notifications')
local record_cache = require('lib.record_cache')
local schema = require('schema')

local nodes = {}

-- Changes at each start of the server, when it may have loaded older data. A restart also reloads this module.
nodes.REDIS_RUN_ID = redis.call('INFO', 'server'):match('run_id:(%x+)')

function nodes.get(name)
  local node = call.nodes.records[name]
  if node == nil then node = record_cache.load(call.nodes, name, db.read('HGET', keys.nodes, name)) end
  if node == nil or node and node.name ~= name then error('the record of node ' .. name .. ' is damaged') end
  return node or nil
end

function nodes.mark_dirty(node)
  record_cache.mark_dirty(call.nodes, node.name, node)
end

function nodes.list()
  local list = {}
  for index, name in ipairs(db.read('HKEYS', keys.nodes)) do list[index] = nodes.get(name) end
  return list
end

function nodes.record_contact(node)
  node.last_seen, node.last_seen_monitor_uptime = call.now, meta.get_number('monitor_uptime')
  nodes.mark_dirty(node)
end

function nodes.has_recent_heartbeat(node)
  return call.now - node.last_seen <= schema.HEARTBEAT_TIMEOUT
end

-- Returns whether `worker_id` is the node's current worker, and has registered since Redis last started.
function nodes.is_registered(node, worker_id)
  return node ~= nil and node.worker_id == worker_id and node.redis_run_id == nodes.REDIS_RUN_ID
end

-- Adds the job to those that the running sync_node command has yet to handle.
function nodes.add_to_current_sync(job_id)
  local sync = call.syncing_node
  if sync.is_pending[job_id] then return end
  sync.is_pending[job_id] = true
  sync.job_ids[#sync.job_ids + 1] = job_id
end

-- Makes the node's next sync handle the job: assign its subjobs, cancel them, or release its idle units.
function nodes.request_sync(name, job)
  if call.syncing_node and call.syncing_node.name == name then
    nodes.add_to_current_sync(job.id)
  else
    db.write_buffered('SADD', keys.jobs_to_sync(name), job.id)
    notifications.notify_node(name, job)
  end
end

-- No subjob starts until every node has confirmed that Redis is not older than its status files.
function nodes.is_data_confirmed()
  return not db.exists(keys.unconfirmed_nodes) and not db.exists(keys.nodes_needing_replay)
end

-- Removes the node from `key`, one of the two sets above. If it was the last, all nodes resume their work.
function nodes.stop_waiting_for(key, name)
  if db.write('SREM', key, name) == 0 or not nodes.is_data_confirmed() then return end
  for _, node in ipairs(nodes.list()) do
    if db.exists(keys.jobs_to_sync(node.name)) then notifications.notify_node(node.name) end
  end
end

local function save_node(node)
  db.write('HSET', keys.nodes, node.name, cjson.encode(node))
end

function nodes.flush()
  record_cache.flush(call.nodes, save_node)
end

return nodes
