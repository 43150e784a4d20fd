-- Finds work that has waited too long: for a stage, for a node, or behind a BLOCK verdict. The read command that serves
-- `status` does this, so the result does not depend on any control worker.

local call = require('lib.call')
local damage = require('lib.damage')
local db = require('lib.db')
local filter_queues = require('lib.filter_queues')
local jobs = require('lib.jobs')
local keys = require('lib.keys')
local meta = require('lib.meta')
local policy = require('lib.policy')
local problems = require('lib.problems')
local queue = require('lib.queue')
local schema = require('schema')

local stalls = {}

local QueueKind = schema.QueueKind
local STALL_SECONDS, LONG_BLOCK_SECONDS = 30, 600
-- A leased batch may take this many filter timeouts longer, for a chain of slow filters and their reverts.
local TIMEOUTS_PER_BATCH = 4

-- Call each tick, so that `last_scheduled` is no earlier than the time at which jobs began to wait.
function stalls.record_idle_scheduler()
  if not call.meta.last_scheduled or not queue.has_waiting_jobs() then meta.set_time('last_scheduled', call.now) end
end

function stalls.is_node_stalled(node)
  return node.work_waiting_since ~= nil and node.last_seen - node.work_waiting_since >= STALL_SECONDS
end

local function build_entry(code, subject, text, since, summaries)
  local record = { code = code, subject = subject, text = text, since = since }
  return { record = record, jobs = problems.merge_summaries(summaries) }
end

local function build_stage_entry(stage, since, summaries)
  local text = 'Work waits for the ' .. stage .. ' stage, which makes no progress. See the control worker\'s log.'
  return build_entry('stage-stalled', stage, text, since, summaries)
end

-- A cleanup call counts as one job.
local function summarize_filter_queue(name)
  local kind, key = filter_queues.parse_name(name), keys.filter_queue(name)
  if kind == QueueKind.SUBMISSION or kind == QueueKind.ACTIVATION then return problems.summarize_jobs(key) end
  local first_ids = {}
  for _, json in ipairs(db.read('ZRANGE', key, 0, problems.MAX_LISTED_JOBS - 1)) do
    first_ids[#first_ids + 1] = (damage.try_decode(json) or {}).job
  end
  return { count = db.read('ZCARD', key), first_ids = first_ids }
end

local function find_filter_stage_stall(stage)
  local config = policy.get_config()
  local batch_seconds = TIMEOUTS_PER_BATCH * config[stage == 'submit' and 'submission_timeout' or 'activation_timeout']
  local since, summaries = nil, {}
  local queues = db.read('ZRANGE', keys.filter_queues(stage), '-inf', call.now - STALL_SECONDS, 'BYSCORE', 'WITHSCORES')
  for index = 1, #queues, 2 do
    local name, last_progress = queues[index], tonumber(queues[index + 1])
    local is_leased = db.read('HEXISTS', keys.leased_batches(stage), name) == 1
    if not is_leased or call.now - last_progress >= STALL_SECONDS + batch_seconds then
      since, summaries[#summaries + 1] = since or last_progress, summarize_filter_queue(name)
    end
  end
  return since and build_stage_entry(stage, since, summaries)
end

local function find_scheduler_stall()
  local since = tonumber(call.meta.last_scheduled)
  if not since or call.now - since < STALL_SECONDS or not queue.has_waiting_jobs() then return nil end
  local growing_ids = db.read('SRANDMEMBER', keys.underallocated_jobs, problems.MAX_LISTED_JOBS)
  for index, job_id in ipairs(growing_ids) do growing_ids[index] = tonumber(job_id) end
  return build_stage_entry('schedule', since, {
    problems.summarize_jobs(keys.queue),
    problems.summarize_jobs(keys.blocking_jobs),
    { count = db.read('SCARD', keys.underallocated_jobs), first_ids = growing_ids },
  })
end

local function find_long_block()
  local blocker_id = queue.read_first_blocker_id()
  local blocker = blocker_id and jobs.get(blocker_id)
  local block = blocker and blocker.block
  if not block or call.now - (block.since or call.now) < LONG_BLOCK_SECONDS then return nil end
  -- The lowest rank of a job with the blocker's priority.
  local min_rank = string.format('%.0f', blocker.rank - blocker.id)
  return build_entry('queue-blocked', block.filter, 'Job ' .. blocker.id .. ': ' .. block.reason.text, block.since, {
    problems.summarize_jobs(keys.blocking_jobs),
    problems.summarize_jobs(keys.queue, min_rank),
  })
end

-- Appends a ProblemEntry for each stall to `entries`, and returns that list.
function stalls.append_problems(entries)
  for _, stage in ipairs(schema.FILTER_STAGES) do entries[#entries + 1] = find_filter_stage_stall(stage) end
  entries[#entries + 1] = find_scheduler_stall()
  entries[#entries + 1] = find_long_block()
  return entries
end

return stalls
