-- Returns the counters and conditions from which `gridgate status` is built.
--
-- Args:
-- Reply: StatusReply

local call = require('lib.call')
local db = require('lib.db')
local keys = require('lib.keys')
local meta = require('lib.meta')
local policy = require('lib.policy')
local schema = require('schema')

local function get_seconds_since(time)
  return time and call.now - tonumber(time)
end

return function()
  local job_counts, reason_counts = {}, {}
  for _, state in ipairs(schema.JOB_STATES) do job_counts[state] = db.read('ZCARD', keys.jobs_by_state(state)) end
  for code, count in pairs(db.read_hash(keys.reason_counts)) do
    if count ~= '0' then reason_counts[code] = tonumber(count) end
  end
  return {
    job_counts = job_counts,
    reason_counts = reason_counts,
    control_worker_count = db.read('ZCOUNT', keys.control_workers, call.now, '+inf'),
    seconds_since_monitored = get_seconds_since(call.meta.last_monitored),
    control_uptime_seconds = get_seconds_since(call.meta.control_alive_since),
    unconfirmed_nodes = db.read('SMEMBERS', keys.unconfirmed_nodes),
    nodes_needing_replay = db.read('SMEMBERS', keys.nodes_needing_replay),
    start_count = meta.get_number('start_count'),
    wait_ms = meta.get_number('wait_ms'),
    policy_digest = policy.read_digest(),
  }
end
