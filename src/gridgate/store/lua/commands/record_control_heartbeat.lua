-- Renews a control worker's lease, and the leases of the batches on which it is working.
--
-- Args:
--   worker_id
--   lease_seconds  0 unregisters the worker
--   lease_owners   of the worker's running tasks
--   library        the function library that the worker uses
-- Reply: ControlHeartbeatReply

local batch_leases = require('lib.batch_leases')
local call = require('lib.call')
local db = require('lib.db')
local keys = require('lib.keys')
local meta = require('lib.meta')
local policy = require('lib.policy')
local util = require('lib.util')

return function(args)
  if args.lease_seconds == 0 then
    db.write('ZREM', keys.control_workers, args.worker_id)
  else
    if db.read('ZCOUNT', keys.control_workers, call.now, '+inf') == 0 then
      meta.set_time('control_alive_since', call.now)
    end
    db.write('ZADD', keys.control_workers, call.now + args.lease_seconds, args.worker_id)
    db.write('ZADD', keys.libraries, call.now, args.library)
  end
  batch_leases.renew(util.to_set(args.lease_owners), args.lease_seconds)
  return { policy_generation = policy.read_generation() }
end
