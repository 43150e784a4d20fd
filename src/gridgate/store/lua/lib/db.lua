-- Redis commands on one key, with a write buffer.
--
-- Most commands of a batch are repeated ZADD, HSET and the like on the same keys, and the dispatch of each costs Redis
-- more than its work. `write_buffered` merges them. Any other access to the key sends its buffer first.

local call = require('lib.call')
local damage = require('lib.damage')

local db = {}

local MAX_BUFFERED_ARGUMENTS = 1000
local redis_pcall, type, unpack = redis.pcall, type, unpack

-- Raises the error with the line of the function that called this module.
local function raise_error(command, key, reply)
  error(command .. ' ' .. key .. ': ' .. reply.err, 3)
end

local function send_buffer(key)
  local arguments = call.write_buffers[key]
  call.write_buffers[key] = nil
  local reply = redis_pcall(unpack(arguments))
  if type(reply) == 'table' and reply.err then raise_error(arguments[1], key, reply) end
end

function db.read(command, key, ...)
  if call.write_buffers[key] then send_buffer(key) end
  local reply = redis_pcall(command, key, ...)
  if type(reply) == 'table' and reply.err then raise_error(command, key, reply) end
  return reply
end

function db.write(command, key, ...)
  call.has_written = true
  if call.write_buffers[key] then send_buffer(key) end
  local reply = redis_pcall(command, key, ...)
  if type(reply) == 'table' and reply.err then raise_error(command, key, reply) end
  return reply
end

-- For a variadic command whose arguments come one or two at a time, and whose reply is not needed.
function db.write_buffered(command, key, first, second)
  local arguments = call.write_buffers[key]
  if arguments and arguments[1] == command and #arguments < MAX_BUFFERED_ARGUMENTS then
    local count = #arguments
    arguments[count + 1], arguments[count + 2] = first, second
    return
  end
  if arguments then send_buffer(key) end
  call.has_written = true
  call.write_buffers[key] = { command, key, first, second }
  call.buffered_keys[#call.buffered_keys + 1] = key
end

function db.flush()
  for _, key in ipairs(call.buffered_keys) do
    if call.write_buffers[key] then send_buffer(key) end
  end
end

function db.exists(key)
  return db.read('EXISTS', key) == 1
end

function db.read_hash(key)
  local reply, fields = db.read('HGETALL', key), {}
  for index = 1, #reply, 2 do fields[reply[index]] = reply[index + 1] end
  return fields
end

-- Returns the records in a hash by field, without the damaged ones.
function db.read_intact_records(key)
  local records = db.read_hash(key)
  for field, json in pairs(records) do records[field] = damage.try_decode(json) end
  return records
end

-- Returns up to `limit` members of a sorted set whose scores are at most `max_score`.
function db.read_members_up_to(key, max_score, limit)
  return db.read('ZRANGE', key, '-inf', max_score, 'BYSCORE', 'LIMIT', 0, limit)
end

return db
