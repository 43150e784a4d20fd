-- One bounded step of the migration from format 1. Between the first step and the last, every other command is refused,
-- by this release and by earlier ones. The progress is stored, so any process can continue after a crash.
--
-- Args:
--   max_records  about how many records to convert
-- Reply: MigrationReply

local call = require('lib.call')
local db = require('lib.db')
local keys = require('lib.keys')
local meta = require('lib.meta')
local schema = require('schema')
local format_1 = require('migration.format_1')
local steps = require('migration.steps')

return function(args)
  if call.meta.format == schema.FORMAT then return { done = true } end
  if call.meta.format == format_1.FORMAT then
    if db.read('ZCOUNT', keys.control_workers, call.now, '+inf') > 0 then return { old_worker_alive = true } end
    meta.set('format', format_1.MIGRATING_FORMAT)
  end

  local progress = cjson.decode(db.read('GET', keys.migration) or '{"step":1}')
  local budget = { records = args.max_records }
  while steps[progress.step] and budget.records > 0 do
    if steps[progress.step](progress, budget) then progress = { step = progress.step + 1 } end
  end
  if steps[progress.step] then
    db.write('SET', keys.migration, cjson.encode(progress))
    return { done = false }
  end
  db.write('DEL', keys.migration)
  meta.set('format', schema.FORMAT)
  return { done = true }
end
