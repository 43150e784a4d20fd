-- Keeps a Redis that was restored from a backup from issuing a job id again, or accepting a revoked token.
--
-- Workers keep a copy of the last job id and of the revoked tokens outside Redis (store/restore_guard.py). After each
-- start of Redis, submissions and token lookups wait until confirm_data has compared the data with such a copy.

local call = require('lib.call')
local db = require('lib.db')
local keys = require('lib.keys')
local meta = require('lib.meta')
local nodes = require('lib.nodes')

local restore_guard = {}

-- A cluster in which no worker has run has no copy to wait for. Data of format 1 has only `redis_run_id`.
function restore_guard.is_unconfirmed()
  local run_id = call.meta.confirmed_run_id or call.meta.redis_run_id
  return run_id ~= nil and run_id ~= nodes.REDIS_RUN_ID
end

-- Call before changing `redis_run_id`, so that the change does not count as a confirmation.
function restore_guard.keep_unconfirmed()
  if call.meta.redis_run_id and not call.meta.confirmed_run_id then
    meta.set('confirmed_run_id', call.meta.redis_run_id)
  end
end

-- The checksum of a set of tokens is the sum of these terms. store/restore_guard.py computes the same.
function restore_guard.get_checksum_term(token_hash)
  return tonumber(token_hash:sub(1, 7), 16) + 1
end

-- Returns the hashes of the revoked tokens if their checksum is not `expected_checksum`, or else nil.
function restore_guard.read_differing_revocations(expected_checksum)
  if expected_checksum == meta.get_number('revocation_checksum') then return nil end
  local hashes, checksum = db.read('SMEMBERS', keys.revoked_tokens), 0
  for _, hash in ipairs(hashes) do checksum = checksum + restore_guard.get_checksum_term(hash) end
  -- A stored checksum that is wrong would otherwise prevent every confirmation.
  if checksum ~= meta.get_number('revocation_checksum') then meta.set('revocation_checksum', checksum) end
  return checksum ~= expected_checksum and hashes or nil
end

return restore_guard
