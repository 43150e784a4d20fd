-- Events for the operator's log (EventRecord). Whichever process causes one, a control worker logs it.

local call = require('lib.call')
local damage = require('lib.damage')
local db = require('lib.db')
local keys = require('lib.keys')

local event_log = {}

local MAX_EVENTS = 10000

-- `event_type` is a value of schema.EventType. `fields` maps names to strings and integers.
function event_log.add(event_type, fields)
  local event = cjson.encode({ time = call.now, type = event_type, fields = fields })
  if db.write('RPUSH', keys.events, event) > MAX_EVENTS then db.write('LPOP', keys.events) end
end

-- Removes and returns up to `limit` of the oldest events.
function event_log.pop(limit)
  local events = {}
  if not db.exists(keys.events) then return events end
  for _, json in ipairs(db.write('LPOP', keys.events, limit)) do events[#events + 1] = damage.try_decode(json) end
  return events
end

return event_log
