-- Returns the heads of further request queues, for a pass that the first page in its snapshot did not decide.
--
-- Args:
--   free_cores
--   after_rank  the `last_rank` of the previous page
-- Reply: QueuePage

local queue_heads = require('lib.queue_heads')

return function(args)
  return queue_heads.read_page(args.free_cores, args.after_rank)
end
