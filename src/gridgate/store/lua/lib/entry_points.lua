-- Runs one command for a Redis function of loader.lua.
--
-- Request: command name, caller id, request number, time (empty for Redis's clock), args as JSON, then any blobs.
-- Reply: the command's reply as JSON, then any blobs.
--
-- A command is a module that returns function(args, blobs). It returns its reply, as a table or as JSON, and a read
-- command may also return a list of blobs.

local call = require('lib.call')
local damage = require('lib.damage')
local db = require('lib.db')
local errors = require('lib.errors')
local format_1 = require('migration.format_1')
local keys = require('lib.keys')
local meta = require('lib.meta')
local quarantine = require('lib.quarantine')
local schema = require('schema')
local transaction = require('lib.transaction')

local entry_points = {}

local HEADER_LENGTH = 5
local CLUSTER_ID_LENGTH = 16

-- cjson cannot tell an empty list from an empty map, so both are removed, and the reply's Python defaults apply.
local function remove_empty_tables(value)
  for field, child in pairs(value) do
    if type(child) == 'table' then
      remove_empty_tables(child)
      if type(field) == 'string' and next(child) == nil then value[field] = nil end
    end
  end
  return value
end

local function encode_reply(reply)
  return type(reply) == 'string' and reply or cjson.encode(remove_empty_tables(reply or {}))
end

-- Returns the time in whole milliseconds, because cjson writes only 14 digits.
local function read_clock()
  local time = redis.call('TIME')
  return time[1] + math.floor(time[2] / 1000) / 1000
end

-- Returns an error reply if the command cannot run on the stored format, or else nil.
local function check_format(command_name)
  local stored_format = call.meta.format
  if not stored_format or stored_format == schema.FORMAT then
    meta.enforce_schema()
    return nil
  end
  local text = 'Redis holds gridgate data of format ' .. stored_format .. ', and this release reads format '
    .. schema.FORMAT .. '.'
  if not format_1.can_migrate(stored_format) then
    return errors.create('unavailable', text .. ' Upgrade gridgate on this host.')
  end
  return command_name ~= 'migrate_data' and errors.create('migration-required', text) or nil
end

-- Returns an error reply, or nil if the command may run.
local function begin_call(argv)
  call.begin(argv[2] .. argv[3], tonumber(argv[4]) or read_clock())
  meta.load()
  return check_format(argv[1])
end

local function run_command(argv)
  local blobs = {}
  for index = HEADER_LENGTH + 1, #argv do blobs[index - HEADER_LENGTH] = argv[index] end
  return require('commands.' .. argv[1])(cjson.decode(argv[HEADER_LENGTH]), blobs)
end

local function create_damage_error()
  return errors.create('damaged-record', 'A record in Redis is damaged.')
end

function entry_points.run_read(argv)
  local error_reply = begin_call(argv)
  if error_reply then return { encode_reply(error_reply) } end
  local succeeded, reply, blobs = pcall(run_command, argv)
  if not succeeded then reply = damage.is_damage(reply) and create_damage_error() or error(reply, 0) end
  blobs = blobs or {}
  table.insert(blobs, 1, encode_reply(reply))
  return blobs
end

local function append_specs(reply_json, job_ids)
  local reply = { reply_json }
  for index, job_id in ipairs(job_ids) do reply[index + 1] = db.read('HGET', keys.job(job_id), 'spec') or '' end
  return reply
end

-- A caller that lost its connection sends the same request number again, and gets the first reply.
function entry_points.run_write(argv)
  local error_reply = begin_call(argv)
  if error_reply then return { encode_reply(error_reply) } end

  local reply_key, request_number = keys.last_reply(argv[2]), argv[3]
  local last_number = db.read('HGET', reply_key, 'number')
  -- A lower number is a copy that was delayed on a broken connection. Nobody reads its reply.
  if last_number and tonumber(last_number) >= tonumber(request_number) then
    local cached = db.read('HMGET', reply_key, 'reply', 'attachments')
    return append_specs(cached[1], cjson.decode(cached[2]))
  end

  if not call.meta.format then
    meta.set('format', schema.FORMAT)
    meta.set('cluster_id', redis.sha1hex(call.request_id .. call.now):sub(1, CLUSTER_ID_LENGTH))
  end
  -- What a command did for other jobs before it met a damaged one is committed too.
  local succeeded, reply = quarantine.isolate(nil, run_command, argv)
  local reply_json = encode_reply(not succeeded and create_damage_error() or reply)
  transaction.commit()
  if call.has_written then
    local attachments = cjson.encode(call.attached_job_ids)
    db.write('HSET', reply_key, 'number', request_number, 'reply', reply_json, 'attachments', attachments)
    db.write('EXPIRE', reply_key, schema.REPLY_TTL_SECONDS)
  end
  return append_specs(reply_json, call.attached_job_ids)
end

return entry_points
