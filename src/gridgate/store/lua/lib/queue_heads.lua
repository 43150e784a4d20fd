-- Reads the first jobs of the request queues for a scheduling pass, one page of queues at a time.
-- Of each queue it reads only as many jobs as could start, so the cost does not grow with the length of the queue.

local db = require('lib.db')
local jobs = require('lib.jobs')
local keys = require('lib.keys')
local policy = require('lib.policy')
local util = require('lib.util')

local queue_heads = {}

local MAX_QUEUES_PER_PAGE, MAX_BYTES_PER_PAGE = 500, 4 * 1024 * 1024
local MAX_JOBS_PER_QUEUE, MAX_QUEUED_JOBS, LOOKAHEAD_JOBS = 500, 2000, 8

local function count_startable_jobs(request_id, free_cores)
  local first_json = jobs.read_json(db.read('ZRANGE', keys.request_queue(request_id), 0, 0)[1]) or ''
  -- Matching one field is several times cheaper than decoding the record.
  local min_units = tonumber(first_json:match('"min_units":(%d+)')) or 1
  local max_count = math.min(MAX_JOBS_PER_QUEUE, MAX_BYTES_PER_PAGE / (2 * #first_json + 1))
  local count = math.floor(math.min(free_cores / min_units, max_count))
  -- Balanced mode also starts jobs on cores that it takes from others by preemption.
  return policy.get_config().mode == 'balanced' and count + LOOKAHEAD_JOBS or count
end

-- Returns a QueuePage as JSON, with the queues whose first job ranks after `after_rank`, or from the start for nil.
-- Each head includes one job more than could start on `free_cores`.
function queue_heads.read_page(free_cores, after_rank)
  local min_score = after_rank and '(' .. after_rank or '-inf'
  local entries = db.read(
    'ZRANGE', keys.request_queues, min_score, '+inf', 'BYSCORE', 'LIMIT', 0, MAX_QUEUES_PER_PAGE + 1, 'WITHSCORES'
  )
  local heads, job_count, byte_count = {}, 0, 0
  while #heads < math.min(#entries / 2, MAX_QUEUES_PER_PAGE) and byte_count < MAX_BYTES_PER_PAGE do
    local request_id = entries[2 * #heads + 1]
    local startable_count = job_count <= MAX_QUEUED_JOBS and count_startable_jobs(request_id, free_cores) or 0
    local backfill_count = startable_count > 0 and startable_count + LOOKAHEAD_JOBS or 0
    local by_rank = db.read('ZRANGE', keys.request_queue(request_id), 0, startable_count)
    local by_estimate = db.read('ZRANGE', keys.request_queue_by_estimate(request_id), 0, backfill_count)
    local head = util.format_json_object({
      by_rank = jobs.read_json_array(by_rank),
      by_estimate = jobs.read_json_array(by_estimate),
    })
    heads[#heads + 1], job_count, byte_count = head, job_count + #by_rank + #by_estimate, byte_count + #head
  end
  local is_last_page = 2 * #heads == #entries
  return util.format_json_object({
    heads = util.join_json(heads),
    last_rank = is_last_page and 'null' or '"' .. entries[2 * #heads] .. '"',
  })
end

return queue_heads
