-- Returns the active policy's templates and filters.
--
-- Args:
-- Reply: PolicySummary

local db = require('lib.db')
local keys = require('lib.keys')

return function()
  return db.read('HGET', keys.policy, 'summary') or '{}'
end
