-- Returns the id that the cluster got at its first write.
--
-- Args:
-- Reply: ClusterIdReply

local call = require('lib.call')

return function()
  return { cluster_id = call.meta.cluster_id }
end
