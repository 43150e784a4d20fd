-- Returns API tokens.
--
-- Args:
--   hash  selects the token with this hash, if there is one; by default, all
-- Reply: TokensReply

local db = require('lib.db')
local keys = require('lib.keys')
local restore_guard = require('lib.restore_guard')
local util = require('lib.util')

return function(args)
  if restore_guard.is_unconfirmed() then return { unconfirmed = true } end
  local records = args.hash and { db.read('HGET', keys.tokens, args.hash) or nil } or db.read('HVALS', keys.tokens)
  return '{"tokens":' .. util.join_json(records) .. '}'
end
