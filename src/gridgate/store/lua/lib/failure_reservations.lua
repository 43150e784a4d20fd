-- The cores that jobs keep while they wait for an activation filter that has failed (FilterFailure).
--
-- The jobs of one filter together keep at most half the cluster, or one job's minimum if that is more. Unless the
-- failure may be a brief outage, they keep none for which other jobs wait.

local call = require('lib.call')
local db = require('lib.db')
local jobs = require('lib.jobs')
local keys = require('lib.keys')
local nodes = require('lib.nodes')
local provisional_allocations = require('lib.provisional_allocations')
local queue = require('lib.queue')

local failure_reservations = {}

local BRIEF_OUTAGE_SECONDS = 20

-- Returns the ids of the jobs that keep cores because of `filter`, newest first.
local function list_reserving_ids(filter)
  local job_ids = db.read('HKEYS', keys.filter_reservations(filter))
  for index, job_id in ipairs(job_ids) do job_ids[index] = tonumber(job_id) end
  table.sort(job_ids, function(first, second) return first > second end)
  return job_ids
end

-- Read once per call, because a call may defer hundreds of jobs.
local function get_budget(filter)
  if call.reservation_budgets[filter] then return call.reservation_budgets[filter] end
  local budget = { max_cores = 0, used_cores = 0 }
  for _, node in ipairs(nodes.list()) do
    if node.state == 'online' then budget.max_cores = budget.max_cores + node.cores / 2 end
  end
  for _, cores in ipairs(db.read('HVALS', keys.filter_reservations(filter))) do
    budget.used_cores = budget.used_cores + cores
  end
  call.reservation_budgets[filter] = budget
  return budget
end

-- Counts the job's provisional allocation, which this may shrink, against the limit. Returns false if it does not fit.
local function add_to_budget(job, filter)
  provisional_allocations.clear_unresponsive_filter(job)
  local provisional, budget = job.provisional, get_budget(filter)
  if budget.used_cores + provisional.cores > budget.max_cores then
    if budget.used_cores > 0 then return false end
    local max_units = math.floor(budget.max_cores * provisional.units / provisional.cores)
    provisional_allocations.shrink(job, math.max(jobs.get_min_units(job), max_units))
  end
  provisional.unresponsive_filter, budget.used_cores = filter, budget.used_cores + provisional.cores
  db.write_buffered('HSET', keys.filter_reservations(filter), job.id, provisional.cores)
  return true
end

-- The job keeps its reason and its next evaluation time. A job whose verdict is pending keeps its cores.
local function release_reservation(job_id, filter)
  local job = jobs.edit(job_id)
  if not (job and job.provisional) then
    db.write('HDEL', keys.filter_reservations(filter), job_id)
  elseif not provisional_allocations.is_verdict_pending(job) then
    provisional_allocations.withdraw(job)
  end
end

local function must_release(failure)
  local is_brief_outage = not failure.responding and call.now - (failure.since or 0) < BRIEF_OUTAGE_SECONDS
  return not is_brief_outage and queue.has_waiting_jobs()
end

-- Returns whether the Queued job may keep its provisional allocation until its next evaluation.
function failure_reservations.try_reserve(job, failure)
  return not must_release(failure) and add_to_budget(job, failure.filter)
end

-- Releases other jobs' reservations, so that the Queued job is evaluated within the limit.
function failure_reservations.admit_probe(job, failure)
  if add_to_budget(job, failure.filter) then return end
  for _, job_id in ipairs(list_reserving_ids(failure.filter)) do
    release_reservation(job_id, failure.filter)
    if add_to_budget(job, failure.filter) or jobs.is_over_budget() then return end
  end
end

-- The next tick continues with the reservations beyond the call's budget.
function failure_reservations.release_for_waiting_jobs()
  for filter, failure in pairs(db.read_intact_records(keys.failing_filters)) do
    for _, job_id in ipairs(must_release(failure) and list_reserving_ids(filter) or {}) do
      release_reservation(job_id, filter)
      if jobs.is_over_budget() then return end
    end
  end
end

return failure_reservations
