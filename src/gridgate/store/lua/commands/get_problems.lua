-- Returns the reported problems, and the times and jobs for those that service/problem_views.py derives from the state
-- of the roles. Its cost does not depend on the number of waiting jobs.
--
-- Args:
-- Reply: ProblemsReply

local call = require('lib.call')
local db = require('lib.db')
local filter_failures = require('lib.filter_failures')
local jobs = require('lib.jobs')
local keys = require('lib.keys')
local nodes = require('lib.nodes')
local problems = require('lib.problems')
local provisional_allocations = require('lib.provisional_allocations')
local stalls = require('lib.stalls')

local function summarize_states(states)
  local summaries = {}
  for index, state in ipairs(states) do summaries[index] = problems.summarize_jobs(keys.jobs_by_state(state)) end
  return problems.merge_summaries(summaries)
end

local function summarize_node_jobs(name)
  local job_ids, is_listed = {}, {}
  local function add_job(job_id)
    if not is_listed[job_id] then job_ids[#job_ids + 1], is_listed[job_id] = job_id, true end
  end
  for _, field in ipairs(db.read('HKEYS', keys.allocations(name))) do
    add_job((provisional_allocations.parse_hash_field(field)))
  end
  for _, json in ipairs(db.read('HVALS', keys.assignments(name))) do
    -- Matching fields in the JSON is several times cheaper than decoding it.
    local job_id = tonumber(json:match('"job":(%d+)'))
    if job_id and not json:find('"state":"cleared"', 1, true) then add_job(job_id) end
  end
  return problems.merge_summaries({ { count = #job_ids, first_ids = job_ids } })
end

-- Does not decode the record, because `status` must also work if it is corrupt.
local function read_submission_time(job_id)
  return tonumber((jobs.read_json(job_id) or ''):match('"submitted":([%d.]+)'))
end

return function()
  local jobs_by_node, stalled_nodes = {}, {}
  for _, node in ipairs(nodes.list()) do
    local is_stalled = stalls.is_node_stalled(node)
    if is_stalled then stalled_nodes[node.name] = node.work_waiting_since end
    if is_stalled or node.state ~= 'online' then jobs_by_node[node.name] = summarize_node_jobs(node.name) end
  end
  local waiting_jobs = summarize_states({ 'Submitted', 'Queued' })
  local startable_jobs = problems.summarize_jobs(keys.queue)
  return {
    now = call.now,
    redis_started = call.now - tonumber(redis.call('INFO', 'server'):match('uptime_in_seconds:(%-?%d+)')),
    waiting_jobs = waiting_jobs,
    startable_jobs = startable_jobs,
    overdue_jobs = problems.summarize_jobs(keys.due_jobs, '-inf', call.now),
    unfinished_jobs = summarize_states({ 'Submitted', 'Queued', 'Running', 'Canceling' }),
    problems = stalls.append_problems(filter_failures.merge_problems(problems.list())),
    jobs_by_node = jobs_by_node,
    stalled_nodes = stalled_nodes,
    waiting_since = waiting_jobs.count > 0 and read_submission_time(waiting_jobs.first_ids[1]) or nil,
    startable_since = startable_jobs.count > 0 and read_submission_time(startable_jobs.first_ids[1]) or nil,
    last_monitored = tonumber(call.meta.last_monitored),
    control_alive_since = tonumber(call.meta.control_alive_since),
    last_lease_expiry = tonumber(db.read('ZRANGE', keys.control_workers, -1, -1, 'WITHSCORES')[2]),
  }
end
