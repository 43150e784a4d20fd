-- A job's history, as users see it. Each event is a HistoryRecord, which is a JSON array.

local call = require('lib.call')
local damage = require('lib.damage')
local db = require('lib.db')
local keys = require('lib.keys')
local schema = require('schema')
local util = require('lib.util')

local history = {}

local MAX_EVENTS = 1000
local MIN_REVISION_TO_TRIM = 50
local MERGE_SEARCH_DEPTH = 12
local MERGEABLE_KINDS = util.to_set({ 'filter', 'revert', 'release', 'retry', 'grew' })

local INDEX = {}
for index, field in ipairs(schema.FIELDS.HistoryRecord) do INDEX[field] = index end

-- Counts the event as a repeat of a recent one, if there is an equal one, and returns whether there was.
-- Repeats are seldom adjacent: a chain that is evaluated again gives verdict, verdict, revert, and so on.
local function merge_repeat(job, kind, text, filter, result)
  local key = keys.history(job.id)
  local recent = db.read('LRANGE', key, -MERGE_SEARCH_DEPTH, -1)
  for position = #recent, 1, -1 do
    local event = damage.try_decode(recent[position])
    if not event or not MERGEABLE_KINDS[event[INDEX.kind]] then return false end
    local is_equal = event[INDEX.kind] == kind and event[INDEX.text] == text
      and event[INDEX.filter] == filter and event[INDEX.result] == result
    if is_equal then
      event[INDEX.repeats], event[INDEX.last_time] = (event[INDEX.repeats] or 1) + 1, call.now
      db.write('LSET', key, position - #recent - 1, cjson.encode(event))
      return true
    end
  end
  return false
end

-- `filter` and `result` are optional.
function history.add(job, kind, text, filter, result)
  filter, result = filter or '', result or ''
  if MERGEABLE_KINDS[kind] and job.may_repeat_events and merge_repeat(job, kind, text, filter, result) then return end
  db.write_buffered('RPUSH', keys.history(job.id), cjson.encode({ call.now, kind, text, filter, result }))
  if (job.revision or 0) > MIN_REVISION_TO_TRIM then call.histories_to_trim[job.id] = true end
end

-- Adds an event for each FilterCall.
function history.add_filter_calls(job, filter_calls)
  for _, filter_call in ipairs(filter_calls or {}) do
    local action = filter_call.action
    local text = filter_call.filter .. ' (' .. action .. '): ' .. filter_call.result
    if filter_call.reason then text = text .. ': ' .. filter_call.reason end
    if filter_call.enforced == false then text = text .. ' (not enforced)' end
    local kind = (action == 'revert' or action == 'release') and action or 'filter'
    history.add(job, kind, text, filter_call.filter, filter_call.result)
  end
end

function history.flush()
  for job_id in pairs(call.histories_to_trim) do db.write('LTRIM', keys.history(job_id), -MAX_EVENTS, -1) end
end

return history
