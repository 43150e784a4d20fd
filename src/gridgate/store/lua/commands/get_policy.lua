-- Returns the active policy's digest and generation, and the cluster's configuration.
--
-- Args:
-- Reply: ActivePolicy

local policy = require('lib.policy')

return function()
  return policy.read_active_policy()
end
