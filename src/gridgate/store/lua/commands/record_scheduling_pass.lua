-- Records that a scheduling pass has completed. A pass that grants nothing leaves no other trace.
--
-- Args:
-- Reply: EmptyReply

local call = require('lib.call')
local meta = require('lib.meta')

return function()
  meta.set_time('last_scheduled', call.now)
end
