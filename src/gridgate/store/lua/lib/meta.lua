-- The cluster's counters and clocks (MetaRecord), read once at the start of each call.

local call = require('lib.call')
local db = require('lib.db')
local keys = require('lib.keys')
local record_cache = require('lib.record_cache')

local meta = {}

function meta.load()
  call.meta = db.read_hash(keys.meta)
end

function meta.enforce_schema()
  record_cache.enforce_schema(call.meta, 'MetaRecord')
end

-- Returns 0 for a field that is not set.
function meta.get_number(field)
  return tonumber(call.meta[field] or 0)
end

function meta.set(field, value)
  call.meta[field] = value
  db.write('HSET', keys.meta, field, value)
end

function meta.set_time(field, seconds)
  meta.set(field, string.format('%.3f', seconds))
end

-- Adds `amount` (by default 1) to a counter, and returns the new value.
function meta.increment(counter, amount)
  local value = (call.meta[counter] or 0) + (amount or 1)
  call.meta[counter], call.changed_counters[counter] = value, true
  return value
end

function meta.flush()
  for counter in pairs(call.changed_counters) do db.write_buffered('HSET', keys.meta, counter, call.meta[counter]) end
end

return meta
