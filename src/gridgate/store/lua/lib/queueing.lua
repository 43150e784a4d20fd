-- Decides where a Queued job waits: in the queue, or outside it for a hold, a parent job or its own BLOCK verdict.

local call = require('lib.call')
local db = require('lib.db')
local jobs = require('lib.jobs')
local keys = require('lib.keys')
local lifecycle = require('lib.lifecycle')
local notifications = require('lib.notifications')
local parents = require('lib.parents')
local provisional_allocations = require('lib.provisional_allocations')
local quarantine = require('lib.quarantine')
local queue = require('lib.queue')
local record_cache = require('lib.record_cache')

local queueing = {}

local CHILDREN_PER_STEP = 50
local EDGE_COST = 64

-- For a Queued job without a provisional allocation.
function queueing.enqueue(job)
  queue.remove(job)
  if job.missing_parent then
    lifecycle.stop(job, 'Failed', 'parent-missing', parents.describe_missing(job.missing_parent))
    return
  end
  if jobs.is_held(job) then
    queue.remove_block(job)
    queue.suspend(job, job.hold.code, job.hold.text, job.hold_until, job.hold.filter)
    return
  end
  job.hold = nil
  if job.has_unfinished_parents then
    queue.remove_block(job)
    queue.suspend(job, 'parent', 'Waits for its parent jobs to finish.')
  elseif job.block then
    -- Without a next evaluation time, the next snapshot reports the blocker as due.
    job.reason, job.reason_filter = job.block.reason, job.block.filter
    notifications.notify_stage('schedule', job)
  else
    queue.add(job)
  end
end

-- Call after a change that may affect a Queued job's rank, resource request or eligibility.
function queueing.requeue(job)
  provisional_allocations.withdraw(job)
  queueing.enqueue(job)
end

local function notify_child(child_id, parent_id, parent_expired)
  local existed, was_last = parents.remove_edge(child_id, parent_id)
  local child = (was_last or existed and parent_expired) and jobs.edit(child_id)
  if not child then return end
  if was_last then child.has_unfinished_parents = nil end
  if parent_expired then child.missing_parent = tonumber(parent_id) end
  if child.state == 'Queued' then queueing.enqueue(child) end
end

-- Updates the children of a job that has finished, or has expired without finishing, for as long as the call's budget
-- lasts. reevaluate_jobs continues with the rest.
function queueing.notify_children(parent_id, parent_expired)
  local key = keys.children(parent_id)
  while db.exists(key) do
    if jobs.is_over_budget() then
      db.write('SADD', keys.parents_to_notify, parent_id)
      return
    end
    for _, child_id in ipairs(db.write('SPOP', key, CHILDREN_PER_STEP)) do
      quarantine.isolate(child_id, notify_child, child_id, parent_id, parent_expired)
      record_cache.add_cost(call.jobs, EDGE_COST)
    end
  end
end

return queueing
