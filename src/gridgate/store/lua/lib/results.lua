-- The result of each subjob's latest ended attempt: fixed-size binary records (schema.RESULT), in pages.

local call = require('lib.call')
local db = require('lib.db')
local keys = require('lib.keys')
local record_cache = require('lib.record_cache')
local schema = require('schema')

local results = {}

local RESULT_FORMAT, RESULT_SIZE = schema.RESULT.format, schema.RESULT.size
local RESULTS_PER_PAGE = schema.RESULTS_PER_PAGE
local PAGE_COST = 32

-- Returns the page number and the byte offset in that page.
local function locate_result(ordinal)
  return math.floor(ordinal / RESULTS_PER_PAGE), ordinal % RESULTS_PER_PAGE * RESULT_SIZE
end

function results.flush()
  local buffer = call.result_buffer
  if buffer then db.write('SETRANGE', buffer.key, buffer.offset, table.concat(buffer)) end
  call.result_buffer = nil
end

-- Stores an AttemptResult. The results of consecutive subjobs are buffered, and written with one command.
function results.store(job, ordinal, node, result)
  local page, offset = locate_result(ordinal)
  local key, buffer = keys.result_page(job.id, page), call.result_buffer
  if not buffer or buffer.key ~= key or buffer.offset + #buffer * RESULT_SIZE ~= offset then
    results.flush()
    buffer = { key = key, offset = offset }
    call.result_buffer = buffer
  end
  if result.state ~= 'NORMAL' then db.write_buffered('ZADD', keys.non_normal_pages(job.id), page, page) end
  buffer[#buffer + 1] = struct.pack(
    RESULT_FORMAT,
    schema.SUBJOB_STATE_CODES[result.state],
    math.min(result.attempt, schema.MAX_STORED_ATTEMPT),
    result.exit_code or -1,
    node.number,
    result.started or 0,
    result.duration or 0
  )
end

-- Returns the number of the subjob's latest ended attempt, or 0 if there is none.
function results.read_last_attempt(job, ordinal)
  results.flush()
  local page, offset = locate_result(ordinal)
  local bytes = db.read('GETRANGE', keys.result_page(job.id, page), offset, offset + RESULT_SIZE - 1)
  if #bytes < RESULT_SIZE then return 0 end
  local _, attempt = struct.unpack(RESULT_FORMAT, bytes)
  return attempt
end

function results.delete_all(job)
  local result_keys = { keys.non_normal_pages(job.id) }
  local last_page = locate_result((job.ordinal_count or 1) - 1)
  for page = 0, last_page do result_keys[#result_keys + 1] = keys.result_page(job.id, page) end
  db.write('UNLINK', unpack(result_keys))
  record_cache.add_cost(call.jobs, PAGE_COST * last_page)
end

return results
