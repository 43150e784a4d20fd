-- Returns the input of a scheduling pass. It includes the first page of the request queues.
--
-- Args:
-- Reply: SnapshotReply

local call = require('lib.call')
local db = require('lib.db')
local jobs = require('lib.jobs')
local keys = require('lib.keys')
local policy = require('lib.policy')
local queue = require('lib.queue')
local queue_heads = require('lib.queue_heads')
local util = require('lib.util')

-- Returns the allocations on all nodes as JSON, and the number of free cores on online nodes.
-- Matching single fields in the JSON is several times cheaper than decoding it.
local function read_allocations(node_records)
  local allocation_records, free_cores = {}, 0
  for _, node_json in ipairs(node_records) do
    local cores = tonumber(node_json:match('"cores":(%d+)'))
    for _, json in ipairs(db.read('HVALS', keys.allocations(node_json:match('"name":"([^"]+)"')))) do
      allocation_records[#allocation_records + 1] = json
      cores = cores - tonumber(json:match('"cores":(%d+)'))
    end
    if node_json:find('"state":"online"', 1, true) then free_cores = free_cores + math.max(0, cores) end
  end
  return allocation_records, free_cores
end

return function()
  local node_records = db.read('HVALS', keys.nodes)
  local allocation_records, free_cores = read_allocations(node_records)
  local blocker_id = queue.read_first_blocker_id()
  local blocker = blocker_id and jobs.get(blocker_id)
  return util.format_json_object({
    now = string.format('%.3f', call.now),
    fencing_token = call.meta.fencing_token or '0',
    config = policy.read_config_json(),
    nodes = util.join_json(node_records),
    allocations = util.join_json(allocation_records),
    allocated_jobs = jobs.read_json_array(db.read('SMEMBERS', keys.allocated_jobs)),
    free_cores = tostring(free_cores),
    queue_page = queue_heads.read_page(free_cores),
    blocker = blocker and jobs.read_json(blocker.id) or 'null',
    blocker_due = tostring(blocker ~= nil and not blocker.next_evaluation and not blocker.provisional),
  })
end
