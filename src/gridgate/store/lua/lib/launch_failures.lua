-- Decides whether a launch failed because of its job or because of its node, as with a missing directory or account.
--
-- Such a command never started, so it is safe to queue it again. That happens in two cases:
-- * Another node has yet to be tried. The job then avoids this node, unless the subjob fails everywhere.
-- * The node fails the launches of several owners. It is then drained, and tried again at intervals.

local allocations = require('lib.allocations')
local call = require('lib.call')
local history = require('lib.history')
local nodes = require('lib.nodes')
local pending_subjobs = require('lib.pending_subjobs')
local queue = require('lib.queue')
local results = require('lib.results')
local tasks = require('lib.tasks')

local launch_failures = {}

local MAX_NODES_PER_SUBJOB = 5
-- One owner's jobs cannot reach DRAIN_JOB_COUNT.
local DRAIN_JOB_COUNT, MAX_JOBS_PER_OWNER = 4, 2
local DRAIN_SECONDS = 10
-- The failures are forgotten after this time, since they may all be mistakes in the jobs.
local STREAK_SECONDS = 600

local function add_job_to_streak(streak, job)
  local owner_job_count = 0
  for _, failed_job in ipairs(streak.jobs) do
    if failed_job.id == job.id then return end
    if failed_job.owner == job.owner then owner_job_count = owner_job_count + 1 end
  end
  if owner_job_count == MAX_JOBS_PER_OWNER then return end
  table.insert(streak.jobs, { id = job.id, owner = job.owner })
  if #streak.jobs == DRAIN_JOB_COUNT then streak.expires = call.now + STREAK_SECONDS end
end

-- A launch that blocks, as on a mount, is reported as running until it fails. An attempt that is reported as running
-- therefore counts as launched only once it has lasted as long as the launch that has now failed.
local function has_launched_attempt(streak, failed_assignment, result)
  if streak.running_serial == failed_assignment.serial then streak.running_serial, streak.running_since = nil, nil end
  return streak.running_since and call.now - streak.running_since >= (result.duration or 0)
end

-- Returns true if the node is to be drained.
local function record_node_failure(node, job, assignment, result)
  local streak = node.launch_failures
  if not streak or streak.expires <= call.now or has_launched_attempt(streak, assignment, result) then
    streak = { jobs = {}, first_serial = assignment.serial, expires = call.now + STREAK_SECONDS }
  end
  if #streak.jobs < DRAIN_JOB_COUNT then add_job_to_streak(streak, job) end
  node.launch_failures = streak
  nodes.mark_dirty(node)
  if #streak.jobs < DRAIN_JOB_COUNT then return false end
  node.launch_retry_time = call.now + DRAIN_SECONDS
  return true
end

local function has_untried_node(job, node)
  for _, other in ipairs(nodes.list()) do
    if other ~= node and other.state == 'online' and not (job.unlaunched_ordinals or {})[other.name] then
      return true
    end
  end
  return false
end

local function count_tried_nodes(job, ordinal)
  local count = 0
  for _, unlaunched_ordinal in pairs(job.unlaunched_ordinals or {}) do
    if unlaunched_ordinal == ordinal then count = count + 1 end
  end
  return count
end

-- Returns true if the job leaves the node.
local function leave_node(job, node, ordinal)
  local allocation = allocations.get(job, node.name)
  -- The job is already leaving, or else the scheduler has found no other node for it.
  if (job.unlaunched_ordinals or {})[node.name] then return not allocation or allocation.releasing end
  if count_tried_nodes(job, ordinal) + 1 >= MAX_NODES_PER_SUBJOB or not has_untried_node(job, node) then
    return false
  end
  job.unlaunched_ordinals, job.avoided_nodes = job.unlaunched_ordinals or {}, job.avoided_nodes or {}
  job.unlaunched_ordinals[node.name] = ordinal
  table.insert(job.avoided_nodes, node.name)
  if allocation then
    allocation.releasing = true
    allocations.mark_dirty(allocation)
  end
  history.add(job, 'excluded', 'A subjob could not be launched on ' .. node.name .. ', which the job will avoid.')
  queue.invalidate_snapshots()
  return true
end

-- The subjob is at fault, so the job no longer avoids the nodes that it left because of it.
local function stop_avoiding_nodes(job, ordinal)
  local avoided_nodes = {}
  for _, name in ipairs(job.avoided_nodes or {}) do
    if job.unlaunched_ordinals[name] ~= ordinal then table.insert(avoided_nodes, name) end
  end
  if #avoided_nodes < #(job.avoided_nodes or {}) then queue.request_pass(job) end
  job.avoided_nodes = avoided_nodes[1] and avoided_nodes
end

-- Handles the AttemptResult of a failed launch. Returns true if the subjob was queued again, at no cost to its retries.
-- Otherwise the caller records the result. The caller must also update the node's state.
function launch_failures.requeue_subjob(job, task, assignment, ordinal, result)
  if assignment.correction_only then return false end
  local node = nodes.get(assignment.node)
  local is_node_drained = record_node_failure(node, job, assignment, result)
  if job.dispatch_closed or tasks.is_on_demand(task) then return false end
  if not leave_node(job, node, ordinal) then
    if not is_node_drained then
      stop_avoiding_nodes(job, ordinal)
      return false
    end
    history.add(job, 'retry', 'Launches keep failing on ' .. node.name .. ', so a subjob is queued again.')
  end
  job.may_repeat_events = true
  results.store(job, ordinal, node, result)
  pending_subjobs.requeue(job, task, ordinal, 1, assignment)
  return true
end

-- Forgets the node's failures. The caller must update its state.
function launch_failures.reset_node(node)
  node.launch_failures, node.launch_retry_time = nil, nil
  nodes.mark_dirty(node)
end

-- Resets the node if the AssignmentReport shows that a launch has succeeded since its failures began.
function launch_failures.check_for_success(node, report)
  local streak = node.launch_failures
  if not streak or report.serial < streak.first_serial then return end
  for _, result in ipairs(report.results or {}) do
    if result.exit_code and not result.not_launched then return launch_failures.reset_node(node) end
  end
  if report.open_count and not report.state and not streak.running_serial then
    streak.running_serial, streak.running_since = report.serial, call.now
    nodes.mark_dirty(node)
  end
end

return launch_failures
