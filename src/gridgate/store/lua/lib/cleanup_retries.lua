-- Retries the cleanup calls (reverts and releases) that failed, because until one succeeds, whatever the filter has
-- booked for the job stays booked.

local backoff = require('lib.backoff')
local call = require('lib.call')
local damage = require('lib.damage')
local db = require('lib.db')
local filter_queues = require('lib.filter_queues')
local jobs = require('lib.jobs')
local keys = require('lib.keys')
local problems = require('lib.problems')
local schema = require('schema')

local cleanup_retries = {}

local QueueKind = schema.QueueKind
local FAILING, ABANDONED = 'filter-cleanup-failing', 'filter-cleanup-abandoned'
local MAX_RETRIES = 30
local RETRIES_PER_SUCCESS, RETRIES_PER_RELOAD = 4, 200

local function get_retry_queue(queue_name, filter_call)
  local kind, chain = filter_queues.parse_name(queue_name)
  if schema.STAGE_BY_QUEUE_KIND[kind] == 'submit' then
    return filter_queues.get_name(QueueKind.REVERT_SUBMISSION, chain)
  end
  local retry_kind = filter_call.action == 'revert' and QueueKind.REVERT_ACTIVATION or QueueKind.RELEASE
  return filter_queues.get_name(retry_kind, filter_call.filter)
end

local function record_failure(queue_name, request, filter_call)
  local filter, retry_count = filter_call.filter, (request.retry_count or 0) + 1
  local text = 'Filter ' .. filter .. ' failed in a ' .. filter_call.action .. ' call: '
    .. (filter_call.reason or filter_call.result):gsub('%.$', '') .. '. '
  if retry_count > MAX_RETRIES then
    problems.remove_job(FAILING, filter, request.job)
    text = text .. 'It was abandoned after ' .. MAX_RETRIES .. ' retries. Free what the filter has booked for the jobs,'
    problems.report(ABANDONED, filter, text .. ' then run `gridgate reload`.', { request.job })
    return
  end

  problems.report(FAILING, filter, text .. 'It will be retried.', { request.job })
  local retry = cjson.decode(cjson.encode(request))
  retry.member, retry.retry_count = nil, retry_count
  local retry_at = backoff.get_retry_time(retry_count, filter_call.seconds, problems.count_jobs(FAILING, filter) - 1)
  local member = cjson.encode({ filter_queue = get_retry_queue(queue_name, filter_call), request = retry })
  db.write('ZADD', keys.cleanup_retries, retry_at, member)
end

-- Ends the backoff of the next `limit` retries that are not yet due.
local function advance_retries(limit)
  local after_now = string.format('(%.3f', call.now)
  for _, json in ipairs(db.read('ZRANGE', keys.cleanup_retries, after_now, '+inf', 'BYSCORE', 'LIMIT', 0, limit)) do
    db.write('ZADD', keys.cleanup_retries, call.now, json)
  end
end

-- Acts on the reverts and releases among `filter_calls`, which were made for `request` from the queue `queue_name`.
function cleanup_retries.record_calls(queue_name, request, filter_calls)
  for _, filter_call in ipairs(filter_calls or {}) do
    if filter_call.action == 'revert' or filter_call.action == 'release' then
      if schema.NO_RESPONSE_RESULTS[filter_call.result] then
        record_failure(queue_name, request, filter_call)
      elseif request.retry_count and problems.remove_job(FAILING, filter_call.filter, request.job) then
        -- The filter may have been repaired.
        advance_retries(RETRIES_PER_SUCCESS)
      end
    end
  end
end

function cleanup_retries.enqueue_due(limit)
  for _, json in ipairs(db.read_members_up_to(keys.cleanup_retries, call.now, limit)) do
    local retry = damage.try_decode(json)
    local job = retry and jobs.edit(retry.request.job)
    if job then job.may_repeat_events = true end
    db.write('ZREM', keys.cleanup_retries, json)
    if retry then filter_queues.add_cleanup_call(retry.filter_queue, retry.request) end
  end
end

-- For a reload, which may have repaired or removed the filters. A call that fails again is reported again.
function cleanup_retries.reset()
  problems.clear_all_subjects(FAILING)
  problems.clear_all_subjects(ABANDONED)
  advance_retries(RETRIES_PER_RELOAD)
end

return cleanup_retries
