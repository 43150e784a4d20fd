-- Commits the results of a leased batch of filter work.

local admission = require('lib.admission')
local cleanup_retries = require('lib.cleanup_retries')
local damage = require('lib.damage')
local db = require('lib.db')
local filter_failures = require('lib.filter_failures')
local filter_queues = require('lib.filter_queues')
local history = require('lib.history')
local jobs = require('lib.jobs')
local keys = require('lib.keys')
local quarantine = require('lib.quarantine')
local schema = require('schema')
local submission_failures = require('lib.submission_failures')
local verdicts = require('lib.verdicts')

local batch_commits = {}

local function commit_cleanup_result(queue_name, request, result)
  filter_queues.remove(queue_name, request.member)
  local job = jobs.get(request.job)
  if job then history.add_filter_calls(job, result.calls) end
end

local RESULT_HANDLERS = {
  [schema.QueueKind.SUBMISSION] = admission.commit_result,
  [schema.QueueKind.ACTIVATION] = verdicts.commit_result,
}

local function update_metrics(update)
  local key = keys.filter_metrics(update.filter)
  for result, count in pairs(update.result_counts) do db.write('HINCRBY', key, 'result:' .. result, count) end
  db.write('HINCRBY', key, 'microseconds', update.microseconds)
  if update.max_microseconds > tonumber(db.read('HGET', key, 'max_microseconds') or 0) then
    db.write('HSET', key, 'max_microseconds', update.max_microseconds)
  end
  if update.responded_to_activation then filter_failures.record_response(update.filter) end
  if update.responded_to_submission then submission_failures.record_response(update.filter) end
end

-- `commit` is a BatchCommit, and `blobs` are the new descriptions of admitted jobs.
function batch_commits.commit_batch(stage, lease_owner, commit, blobs)
  for _, update in ipairs(commit.metrics) do update_metrics(update) end

  local queue_name = commit.filter_queue
  local json = db.read('HGET', keys.leased_batches(stage), queue_name)
  local batch = json and damage.try_decode(json)
  if not batch or batch.lease_owner ~= lease_owner then
    -- The lease expired and the evaluations were reverted, but these filter calls may have come after that revert.
    for _, request in ipairs(commit.requests) do filter_queues.add_revert(queue_name, request) end
    return
  end

  db.write('HDEL', keys.leased_batches(stage), queue_name)
  filter_queues.record_progress(queue_name)
  local commit_result = RESULT_HANDLERS[filter_queues.parse_name(queue_name)] or commit_cleanup_result
  for index, result in ipairs(commit.results) do
    local request = batch.requests[index]
    quarantine.isolate(request.job, commit_result, queue_name, request, result, blobs)
    if result.refusal then submission_failures.record_calls(queue_name, request, result.calls) end
    cleanup_retries.record_calls(queue_name, request, result.calls)
  end
end

return batch_commits
