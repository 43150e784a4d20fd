-- Captured output: one list of chunks per job, in order of arrival, and an index by subjob (ChunkIndexRecord).

local damage = require('lib.damage')
local db = require('lib.db')
local keys = require('lib.keys')
local policy = require('lib.policy')
local schema = require('schema')
local util = require('lib.util')

local output = {}

-- Counted against the job's limit for each chunk, as an estimate of what Redis needs for it and its index entry.
local CHUNK_OVERHEAD_BYTES = 128

function output.read_index_entry(job, ordinal)
  local json = db.read('HGET', keys.chunk_index(job.id), ordinal)
  return json and damage.try_decode(json) or nil
end

-- Appends `bytes`, which the ChunkHeader `header` describes. Bytes that are stored already are skipped, so a worker
-- may send a chunk again after a restart.
function output.append(job, header, bytes)
  local entry = output.read_index_entry(job, header.ordinal)
  if entry and entry.attempt > header.attempt then return end
  if not entry or entry.attempt < header.attempt then
    entry = { attempt = header.attempt, sizes = { 0, 0 }, positions = {} }
  end
  local stream_code = schema.STREAM_CODES[header.stream]
  bytes = bytes:sub(math.max(0, entry.sizes[stream_code] - header.offset) + 1)
  if #bytes == 0 then return end

  local remaining_bytes = policy.get_config().job_output - (job.output_bytes or 0)
  if #bytes > remaining_bytes then
    job.output_truncated = true
    if remaining_bytes <= 0 then return end
    bytes = bytes:sub(1, remaining_bytes)
  end
  entry.sizes[stream_code] = math.max(entry.sizes[stream_code], header.offset) + #bytes
  util.increment(job, 'output_bytes', #bytes + CHUNK_OVERHEAD_BYTES)
  local attempt = math.min(header.attempt, schema.MAX_STORED_ATTEMPT)
  local chunk = struct.pack(schema.CHUNK_HEADER.format, header.ordinal, attempt, stream_code) .. bytes
  entry.positions[#entry.positions + 1] = db.write('RPUSH', keys.output(job.id), chunk) - 1
  db.write('HSET', keys.chunk_index(job.id), header.ordinal, cjson.encode(entry))
end

return output
