-- Records the assignments that a node's status files hold and Redis, having been restored from older data, does not.
--
-- Args:
--   node
--   worker_id
--   assignments  ReplayedAssignments
-- Reply: ReplayReply

local assignments = require('lib.assignments')
local attempts = require('lib.attempts')
local jobs = require('lib.jobs')
local lifecycle = require('lib.lifecycle')
local meta = require('lib.meta')
local nodes = require('lib.nodes')
local pending_subjobs = require('lib.pending_subjobs')
local provisional_allocations = require('lib.provisional_allocations')
local results = require('lib.results')
local tasks = require('lib.tasks')

local function replay_results(node, job, task, replayed)
  for index, result in ipairs(replayed.results) do
    local ordinal = replayed.first_ordinal + index - 1
    local is_new = results.read_last_attempt(job, ordinal) < result.attempt
    if is_new and result.not_launched and not tasks.is_on_demand(task) then
      -- The subjob stays pending, because a later attempt may have run on this node or another.
      results.store(job, ordinal, node, result)
      is_new = false
    end
    local taken = is_new and pending_subjobs.take_ordinal(job, task, ordinal)
    if taken then
      taken.node = node.name
      attempts.record_result(job, task, taken, ordinal, result)
    end
  end
end

local function replay_running_subjob(node, job, task, replayed)
  local done_count = #replayed.results
  local assignment = pending_subjobs.take_ordinal(job, task, replayed.first_ordinal + done_count)
  if not assignment then return end
  assignment.serial, assignment.attempts, assignment.slots = replayed.serial, replayed.attempts, { replayed.slot }
  assignment.first_ordinal, assignment.count, assignment.done_count = replayed.first_ordinal, done_count + 1, done_count
  assignments.create(job, task, node, assignment)
end

local function replay_assignment(node, job, replayed)
  jobs.mark_dirty(job)
  if job.state == 'Queued' then
    provisional_allocations.withdraw(job)
    lifecycle.start(job, 'Started, according to the status files of ' .. node.name .. '.')
  end
  local task = tasks.edit(job, replayed.task)
  replay_results(node, job, task, replayed)
  if replayed.running then replay_running_subjob(node, job, task, replayed) end
  lifecycle.advance(job)
end

return function(args)
  local node = nodes.get(args.node)
  if not node or node.worker_id ~= args.worker_id or not node.replay_requested then return { retry = true } end

  for _, replayed in ipairs(args.assignments) do
    if replayed.job > meta.get_number('last_job_id') then meta.set('last_job_id', replayed.job) end
    local job = jobs.get(replayed.job)
    if job and job.submitted == replayed.submitted and not jobs.has_ended(job) then
      -- It has no task records until it has passed the submission filters again.
      if job.state == 'Submitted' then return { retry = true } end
      replay_assignment(node, job, replayed)
    end
  end
end
