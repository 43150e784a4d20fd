-- Decodes each record once per call. Commands change records in place, and the changed ones are written back once.
--
-- Decoding and encoding are most of a call's time, so each cache also has a budget of bytes. A loop over an unbounded
-- number of records stops when it is exceeded, and leaves the rest to another call.

local damage = require('lib.damage')
local schema = require('schema')

local record_cache = {}

local STRICT = schema.STRICT
local BUDGET_BYTES = 128 * 1024

-- In strict mode, makes `record` raise an error on any access to a field that its Python schema does not define.
function record_cache.enforce_schema(record, type_name)
  if not STRICT or not record or getmetatable(record) then return end
  local is_defined = {}
  for _, field in ipairs(schema.FIELDS[type_name]) do is_defined[field] = true end
  local function check_field(field)
    if not is_defined[field] then error(type_name .. ' has no field ' .. tostring(field), 3) end
  end
  for field in pairs(record) do check_field(field) end
  setmetatable(record, {
    __index = function(_, field) check_field(field) end,
    __newindex = function(_, field, value)
      check_field(field)
      rawset(record, field, value)
    end,
  })
end

-- `records[id]` is nil until the record has been read, and false if it does not exist.
function record_cache.create(type_name)
  return { type_name = type_name, records = {}, is_dirty = {}, dirty_ids = {}, cost = 0 }
end

-- Counts other work against the budget. `bytes` is the size of a record that would take as long.
function record_cache.add_cost(cache, bytes)
  cache.cost = cache.cost + bytes
end

function record_cache.is_over_budget(cache)
  return cache.cost > BUDGET_BYTES
end

-- Caches and returns the record that `json` encodes, or false if `json` is false. Returns nil if it is damaged.
function record_cache.load(cache, id, json)
  local record = json and damage.try_decode(json)
  if record == nil then return nil end
  if STRICT then record_cache.enforce_schema(record, cache.type_name) end
  cache.records[id], cache.cost = record, cache.cost + (json and #json or 0)
  return record
end

function record_cache.mark_dirty(cache, id, record)
  if STRICT then record_cache.enforce_schema(record, cache.type_name) end
  cache.records[id] = record
  if not cache.is_dirty[id] then
    cache.is_dirty[id] = true
    cache.dirty_ids[#cache.dirty_ids + 1] = id
  end
end

-- The caller deletes the stored record.
function record_cache.remove(cache, id)
  cache.records[id] = false
end

function record_cache.flush(cache, save_record)
  for _, id in ipairs(cache.dirty_ids) do
    if cache.records[id] then save_record(cache.records[id]) end
  end
end

return record_cache
