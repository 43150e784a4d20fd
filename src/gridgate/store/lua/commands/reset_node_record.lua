-- Replaces a node's damaged record with a placeholder, which its worker completes when it registers again.
-- The node's allocations and assignments stay, so its commands are unaffected.
--
-- Args:
--   node
--   damaged_digest  the SHA-1 of the record that the caller could not decode
-- Reply: EmptyReply

local call = require('lib.call')
local db = require('lib.db')
local keys = require('lib.keys')
local meta = require('lib.meta')
local nodes = require('lib.nodes')
local problems = require('lib.problems')
local queue = require('lib.queue')

return function(args)
  if redis.sha1hex(db.read('HGET', keys.nodes, args.node) or '') ~= args.damaged_digest then return end
  local last_serial = 0
  for _, serial in ipairs(db.read('HKEYS', keys.assignments(args.node))) do
    last_serial = math.max(last_serial, tonumber(serial))
  end
  nodes.mark_dirty({
    name = args.node, number = db.read('LPOS', keys.node_names, args.node) + 1, last_serial = last_serial,
    worker_id = '', boot_id = '', spool_id = '', redis_run_id = '', cores = 1, sockets = 1, gpus = 0, memory = 0,
    last_seen = call.now, last_seen_monitor_uptime = meta.get_number('monitor_uptime'),
    -- Whether it was drained is unknown, so it stays drained until an administrator resumes it.
    state = 'draining', state_since = call.now, drained_by = 'gridgate, after its record was damaged',
    is_placeholder = true,
  })
  queue.invalidate_snapshots()
  local text = 'The record of node ' .. args.node .. ' was damaged, so it is drained. `gridgate resume` undoes that.'
  problems.report('damaged-node-record', args.node, text)
end
