-- Handles stored JSON that cannot be decoded. A damaged record of a job raises an error, which lib/quarantine.lua
-- catches. Any other counts as absent, if the cluster can do without it or will write it again.

local damage = {}

-- `job_id` is the job to which the record belongs, or nil if that is unknown.
function damage.raise(type_name, job_id)
  error({ damaged_type = type_name, job_id = job_id })
end

function damage.is_damage(error_value)
  return type(error_value) == 'table' and error_value.damaged_type ~= nil
end

-- Returns the table that `json` encodes, or nil.
function damage.try_decode(json)
  local succeeded, record = pcall(cjson.decode, json)
  return succeeded and type(record) == 'table' and record or nil
end

return damage
