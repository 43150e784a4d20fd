-- Decides whether a host may take a node's name from the host that holds it.
--
-- A host is one spool in one boot, so that the copies of a disk image differ too. A replacement and a duplicate look
-- alike at first. A refused host is a known duplicate once the holder has sent a heartbeat after the refusal.

local assignments = require('lib.assignments')
local call = require('lib.call')
local nodes = require('lib.nodes')

local node_names = {}

local MAX_REFUSED_HOSTS = 16

-- `record` is a node, a registration or an assignment.
local function get_host_id(record)
  return record.spool_id .. ' ' .. record.boot_id
end

-- Returns whether the host may still be running subjobs of the node.
local function may_run_subjobs(node, host_id)
  for _, assignment in ipairs(assignments.list_for_node(node.name)) do
    if assignment.state ~= 'cleared' and get_host_id(assignment) == host_id then return true end
  end
  return false
end

local function find_refusal_time(node, host_id)
  for _, refusal in ipairs(node.refused_hosts or {}) do
    if refusal.host_id == host_id then return refusal.time end
  end
  return nil
end

local function record_refusal(node, host_id, time)
  node.refused_hosts = node.refused_hosts or {}
  if #node.refused_hosts == MAX_REFUSED_HOSTS then table.remove(node.refused_hosts, 1) end
  table.insert(node.refused_hosts, { host_id = host_id, time = time })
  nodes.mark_dirty(node)
end

local function describe_obstacle(node, registration, is_duplicate)
  if nodes.has_recent_heartbeat(node) then return 'another host has just sent a heartbeat with this name' end
  -- The same spool in another boot: the host has restarted.
  if node.spool_id == registration.spool_id and not is_duplicate then return nil end
  local is_busy = may_run_subjobs(node, get_host_id(node))
  if is_busy and is_duplicate then return 'another host may be running its subjobs, until `gridgate recover`' end
  if (is_busy or is_duplicate) and not node.unreachable then
    return 'another host keeps this name until monitoring.node_timeout has passed'
  end
  return nil
end

-- Returns nil if the host of `registration` may register as `node`. Otherwise returns why not, and whether the host is
-- a duplicate of a holder that is alive.
function node_names.acquire(node, registration)
  local host_id, holder_id = get_host_id(registration), get_host_id(node)
  if host_id == holder_id then return nil end
  if host_id == node.displaced_host_id and may_run_subjobs(node, host_id) then
    -- The earlier holder was only unreachable, and takes its name back.
    node.displaced_host_id, node.cluster_mismatch = nil, nil
    record_refusal(node, holder_id, 0)
    return nil
  end

  local refusal_time = find_refusal_time(node, host_id)
  local is_duplicate = refusal_time ~= nil and node.last_seen > refusal_time
  local obstacle = describe_obstacle(node, registration, is_duplicate)
  if obstacle then
    if not refusal_time then record_refusal(node, host_id, call.now) end
    return obstacle, is_duplicate and nodes.has_recent_heartbeat(node)
  end
  if may_run_subjobs(node, holder_id) then node.displaced_host_id = holder_id end
  node.refused_hosts = nil
  return nil
end

return node_names
