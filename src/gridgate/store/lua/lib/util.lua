-- Helpers for tables and text.

local util = {}

-- Adds `change` to a numeric field. A result of zero removes the field, which keeps stored records small.
function util.increment(record, field, change)
  local total = (record[field] or 0) + change
  record[field] = total ~= 0 and total or nil
end

-- Sets each of `fields` in `target` to its value in `source`, which may be nil.
function util.copy_fields(target, source, fields)
  for index = 1, #fields do
    local field = fields[index]
    local value = source[field]
    -- Assigning nil to an absent field would still allocate a slot for it.
    if value ~= nil or target[field] ~= nil then target[field] = value end
  end
end

function util.to_set(list)
  local set = {}
  for _, member in ipairs(list or {}) do set[member] = true end
  return set
end

function util.format_count(count, noun)
  return count .. ' ' .. noun .. (count == 1 and '' or 's')
end

-- Joins values that are JSON already, so that a query need not decode and encode them.
function util.join_json(json_values)
  return '[' .. table.concat(json_values, ',') .. ']'
end

-- Like join_json, for a table of JSON values by field name.
function util.format_json_object(json_values)
  local parts = {}
  for name, json in pairs(json_values) do
    parts[#parts + 1] = (#parts == 0 and '{"' or ',"') .. name .. '":'
    parts[#parts + 1] = json
  end
  parts[#parts + 1] = '}'
  return table.concat(parts)
end

return util
