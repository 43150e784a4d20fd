-- Compares the data with a host's copy of the last job id and of the revoked tokens. See lib/restore_guard.lua.
--
-- Args:
--   revocation_checksum  of the revoked tokens in the copy
--   last_job_id          in the copy
--   may_confirm          false if another host may have a better copy
--   cluster_id           of the copy
-- Reply: ConfirmReply

local call = require('lib.call')
local meta = require('lib.meta')
local nodes = require('lib.nodes')
local restore_guard = require('lib.restore_guard')

-- More ids may have been issued since the copy was last updated.
local SKIPPED_JOB_IDS = 1000000

return function(args)
  local reply = { cluster_id = call.meta.cluster_id }
  if args.last_job_id > meta.get_number('last_job_id') then
    -- An empty Redis has a new cluster id, and continues without a gap.
    local is_restored = args.cluster_id == call.meta.cluster_id
    reply.outdated_job_id = meta.get_number('last_job_id')
    meta.set('last_job_id', args.last_job_id + (is_restored and SKIPPED_JOB_IDS or 0))
    meta.set('last_lost_job_id', call.meta.last_job_id)
  end
  reply.last_job_id = meta.get_number('last_job_id')

  reply.revoked_hashes = restore_guard.read_differing_revocations(args.revocation_checksum)
  if reply.revoked_hashes then
    reply.revocations_differ = true
  elseif call.meta.confirmed_run_id ~= nodes.REDIS_RUN_ID and (args.may_confirm or not call.meta.confirmed_run_id) then
    meta.set('confirmed_run_id', nodes.REDIS_RUN_ID)
  end
  reply.unconfirmed = restore_guard.is_unconfirmed()
  return reply
end
