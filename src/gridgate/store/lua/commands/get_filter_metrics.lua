-- Returns the call counts, times and notes of filters.
--
-- Args:
--   filters  their names
-- Reply: FilterMetricsReply

local db = require('lib.db')
local keys = require('lib.keys')

local function read_metrics(filter)
  local metrics = { result_counts = {}, notes = cjson.decode(db.read('HGET', keys.filter_notes, filter) or '{}') }
  for field, value in pairs(db.read_hash(keys.filter_metrics(filter))) do
    local result = field:match('^result:(.*)')
    if result then
      metrics.result_counts[result] = tonumber(value)
    else
      metrics[field] = tonumber(value)
    end
  end
  return metrics
end

return function(args)
  local metrics = {}
  for _, filter in ipairs(args.filters) do metrics[filter] = read_metrics(filter) end
  return { metrics = metrics }
end
