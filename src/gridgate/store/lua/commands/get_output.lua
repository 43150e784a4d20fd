-- Returns one page of a job's output, as a blob for each chunk.
--
-- Args:
--   job_id
--   cursor        the position of the first chunk in order of arrival or, with last_ordinal, the first ordinal
--   last_ordinal  selects the latest attempts of the subjobs from cursor up to this ordinal
-- Reply: OutputReply
-- Errors: not-found, invalid

local db = require('lib.db')
local errors = require('lib.errors')
local jobs = require('lib.jobs')
local keys = require('lib.keys')
local output = require('lib.output')

local MAX_CURSOR_STEPS, MAX_PAGE_BYTES, CHUNKS_PER_READ = 1000, 2 ^ 21, 16

-- Each of these two returns the chunks at `cursor`, and the next cursor.
local function read_chunks_by_ordinal(job, cursor)
  local entry, chunks = output.read_index_entry(job, cursor), {}
  for index, position in ipairs(entry and entry.positions or {}) do
    chunks[index] = db.read('LINDEX', keys.output(job.id), position)
  end
  return chunks, cursor + 1
end

local function read_chunks_by_arrival(job, cursor)
  local chunks = db.read('LRANGE', keys.output(job.id), cursor, cursor + CHUNKS_PER_READ - 1)
  return chunks, cursor + math.max(#chunks, 1)
end

return function(args)
  local job = jobs.get(args.job_id)
  if not job then return errors.job_not_found(args.job_id) end
  if args.cursor < 0 then return errors.create('invalid', 'cursor must be at least 0, not ' .. args.cursor .. '.') end

  local read_chunks = args.last_ordinal and read_chunks_by_ordinal or read_chunks_by_arrival
  local last_cursor = args.last_ordinal or db.read('LLEN', keys.output(job.id)) - 1
  local page, page_bytes, cursor = {}, 0, args.cursor
  while cursor <= last_cursor and cursor < args.cursor + MAX_CURSOR_STEPS and page_bytes < MAX_PAGE_BYTES do
    local chunks
    chunks, cursor = read_chunks(job, cursor)
    for _, chunk in ipairs(chunks) do page[#page + 1], page_bytes = chunk, page_bytes + #chunk end
  end
  return { cursor = cursor, more = cursor <= last_cursor, truncated = job.output_truncated }, page
end
