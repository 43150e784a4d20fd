-- Notifies a stage, so that another task takes over work that the caller has left.
--
-- Args:
--   stage
-- Reply: EmptyReply

local notifications = require('lib.notifications')

return function(args)
  notifications.notify_stage(args.stage)
end
