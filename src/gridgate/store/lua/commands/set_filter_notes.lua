-- Replaces the notes that `filter list` and the dashboard show for a filter.
--
-- Args:
--   filter
--   notes_json
-- Reply: EmptyReply

local db = require('lib.db')
local keys = require('lib.keys')

return function(args)
  db.write('HSET', keys.filter_notes, args.filter, args.notes_json)
end
