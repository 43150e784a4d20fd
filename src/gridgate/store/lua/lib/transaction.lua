-- Completes a write command: runs the work that it deferred, and writes back what it changed.

local activation = require('lib.activation')
local allocations = require('lib.allocations')
local assignments = require('lib.assignments')
local call = require('lib.call')
local db = require('lib.db')
local filter_queues = require('lib.filter_queues')
local history = require('lib.history')
local jobs = require('lib.jobs')
local lifecycle = require('lib.lifecycle')
local meta = require('lib.meta')
local nodes = require('lib.nodes')
local notifications = require('lib.notifications')
local quarantine = require('lib.quarantine')
local queue = require('lib.queue')
local queueing = require('lib.queueing')
local results = require('lib.results')
local tasks = require('lib.tasks')

local transaction = {}

-- Returns false if there was nothing to do.
local function run_next_deferred_step()
  if call.verdict_resolved then
    activation.start_approved_jobs()
  elseif #call.jobs_to_advance > 0 then
    lifecycle.advance(table.remove(call.jobs_to_advance))
  elseif #call.finished_parent_ids > 0 then
    queueing.notify_children(table.remove(call.finished_parent_ids))
  else
    return false
  end
  return true
end

-- Each kind of deferred work can cause the others, so this loops until none is left.
local function run_deferred_work()
  repeat
    local succeeded, had_work = quarantine.isolate(nil, run_next_deferred_step)
  until succeeded and not had_work
end

function transaction.commit()
  run_deferred_work()

  -- These only write, so their order does not matter.
  results.flush()
  tasks.flush()
  assignments.flush()
  allocations.flush()
  nodes.flush()
  filter_queues.flush()
  queue.flush()
  history.flush()
  meta.flush()

  -- Writing a job back may notify the schedule stage, so the notifications go after the jobs.
  jobs.flush()
  notifications.flush()

  -- All of the above may have buffered writes.
  db.flush()
end

return transaction
