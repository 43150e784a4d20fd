-- Returns the function libraries that workers have recently reported in their heartbeats, and forgets the others.
--
-- Args:
--   max_idle_seconds
-- Reply: LibrariesReply

local call = require('lib.call')
local db = require('lib.db')
local keys = require('lib.keys')

return function(args)
  db.write('ZREMRANGEBYSCORE', keys.libraries, '-inf', call.now - args.max_idle_seconds)
  return { names = db.read('ZRANGE', keys.libraries, 0, -1) }
end
