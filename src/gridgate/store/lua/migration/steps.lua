-- The steps of the migration from format 1, in order.
--
-- A step is function(progress, budget). It subtracts its work from `budget.records`, stops when that is used up, and
-- returns true once it is complete. Most steps move records from an old key to a new one, so that what remains to be
-- done is what the old key still holds. The others keep a cursor in `progress`.

local call = require('lib.call')
local db = require('lib.db')
local filter_queues = require('lib.filter_queues')
local keys = require('lib.keys')
local parents = require('lib.parents')
local schema = require('schema')
local tasks = require('lib.tasks')
local format_1 = require('migration.format_1')

local PARENTS_PER_RECORD = 10

local get_old_key = format_1.get_key

local function rename_key(old_key, new_key)
  if db.exists(old_key) then db.write('RENAME', old_key, new_key) end
end

local function rename_hash_field(key, old_field, new_field)
  local value = db.read('HGET', key, old_field)
  if not value then return end
  db.write('HSET', key, new_field, value)
  db.write('HDEL', key, old_field)
end

local function convert_json(json, convert)
  return cjson.encode(convert(cjson.decode(json)))
end

-- Each of these two moves records within the budget, and returns true if `old_key` is then empty.
local function move_hash(old_key, new_key, convert, budget, convert_field)
  local entries = db.read('HRANDFIELD', old_key, math.max(budget.records, 1), 'WITHVALUES')
  for index = 1, #entries, 2 do
    local field = entries[index]
    local new_field = convert_field and convert_field(field) or field
    db.write_buffered('HSET', new_key, new_field, convert_json(entries[index + 1], convert))
    db.write_buffered('HDEL', old_key, field)
  end
  budget.records = budget.records - #entries / 2
  return not db.exists(old_key)
end

local function move_sorted_set(old_key, new_key, convert, budget)
  local entries = db.write('ZPOPMIN', old_key, math.max(budget.records, 1))
  for index = 1, #entries, 2 do
    db.write_buffered('ZADD', new_key, entries[index + 1], convert_json(entries[index], convert))
  end
  budget.records = budget.records - #entries / 2
  return not db.exists(old_key)
end

local function migrate_cluster_keys(_, budget)
  for old_field, new_field in pairs(format_1.META_FIELDS) do rename_hash_field(keys.meta, old_field, new_field) end
  rename_hash_field(keys.policy, 'rules', 'config')
  rename_key(get_old_key('holders'), keys.allocated_jobs)
  rename_key(get_old_key('hungry'), keys.underallocated_jobs)
  rename_key(get_old_key('unsettled'), keys.parents_to_notify)
  rename_key(get_old_key('offers'), keys.provisional_jobs)
  rename_key(get_old_key('offers:undecided'), keys.undecided_jobs)
  rename_key(get_old_key('offers:passed'), keys.approved_jobs)
  rename_key(get_old_key('nodes:ahead'), keys.nodes_needing_replay)
  rename_key(get_old_key('claims:lost'), keys.lost_assignments)
  budget.records = budget.records - 1
  return true
end

-- A queue keeps its id, although a new job with an equal request gets another. The scheduler merges all queues by rank.
local function migrate_one_request_queue(_, budget)
  local entry = db.write('ZPOPMIN', get_old_key('shapes'))
  local request_id = entry[1]
  if not request_id then return true end
  db.write('ZADD', keys.request_queues, entry[2], request_id)
  rename_key(get_old_key('shape:' .. request_id), keys.request_queue(request_id))
  rename_key(get_old_key('shape:' .. request_id .. ':shortest'), keys.request_queue_by_estimate(request_id))
  budget.records = budget.records - 1
  return false
end

local function migrate_one_node(_, budget)
  local name = db.read('HRANDFIELD', get_old_key('nodes'))
  if not name then return true end
  local old_prefix = get_old_key('node:' .. name)
  local records_moved = move_hash(old_prefix .. ':shares', keys.allocations(name), format_1.convert_allocation, budget)
    and move_hash(old_prefix .. ':claims', keys.assignments(name), format_1.convert_assignment, budget)
  if records_moved then
    rename_key(old_prefix .. ':todo', keys.jobs_to_sync(name))
    db.write('HSET', keys.nodes, name, convert_json(db.read('HGET', get_old_key('nodes'), name), format_1.convert_node))
    db.write('HDEL', get_old_key('nodes'), name)
    budget.records = budget.records - 1
  end
  return false
end

local function migrate_filter_queue(stage, old_name, budget)
  local name = format_1.convert_queue_name(old_name)
  local kind = filter_queues.parse_name(name)
  local old_key, new_key = get_old_key('lane:' .. old_name), keys.filter_queue(name)
  if kind == schema.QueueKind.SUBMISSION or kind == schema.QueueKind.ACTIVATION then
    rename_key(old_key, new_key)
  elseif not move_sorted_set(old_key, new_key, format_1.convert_filter_request, budget) then
    return
  end
  db.write('ZADD', keys.filter_queues(stage), call.now, name)
  db.write('SREM', get_old_key('lanes:' .. stage), old_name)
  budget.records = budget.records - 1
end

local function migrate_one_filter_queue(_, budget)
  for _, stage in ipairs(schema.FILTER_STAGES) do
    local old_name = db.read('SRANDMEMBER', get_old_key('lanes:' .. stage))
    if old_name then
      migrate_filter_queue(stage, old_name, budget)
      return false
    end
  end
  return true
end

local function migrate_leased_batches(_, budget)
  for _, stage in ipairs(schema.FILTER_STAGES) do
    local old_key, new_key = get_old_key('batches:' .. stage), keys.leased_batches(stage)
    local is_complete = move_hash(old_key, new_key, format_1.convert_batch, budget, format_1.convert_queue_name)
    if not is_complete then return false end
  end
  return true
end

local function migrate_cleanup_retries(_, budget)
  return move_sorted_set(get_old_key('lanes-postponed'), keys.cleanup_retries, format_1.convert_cleanup_retry, budget)
end

local function migrate_filter_failures(_, budget)
  return move_hash(get_old_key('filters:failing'), keys.failing_filters, format_1.convert_filter_failure, budget)
end

-- No index lists the filters that have metrics, since a filter may have been removed from the policy.
local function migrate_filter_metrics(progress, budget)
  local old_prefix, old_suffix = get_old_key('filter:'), ':figures'
  local pattern = old_prefix .. '*' .. old_suffix
  local reply = redis.call('SCAN', progress.cursor or '0', 'MATCH', pattern, 'COUNT', 10 * budget.records)
  for _, old_key in ipairs(reply[2]) do
    local new_key = keys.filter_metrics(old_key:sub(#old_prefix + 1, -#old_suffix - 1))
    rename_key(old_key, new_key)
    rename_hash_field(new_key, 'longest', 'max_microseconds')
  end
  progress.cursor, budget.records = reply[1], 0
  return progress.cursor == '0'
end

-- Format 1 has the parents in the record, and keeps them up to date only while the job is Queued.
local function migrate_parents(job, budget)
  local parent_ids = job.parents or {}
  local add_parents = job.state == 'Queued' and parents.add_unchecked or parents.add
  add_parents(job, parent_ids)
  job.parents, budget.records = nil, budget.records - math.floor(#parent_ids / PARENTS_PER_RECORD)
end

-- Returns true if the job is done. Its record is converted last, so an unfinished job is still read as format 1.
local function migrate_job(job_id, progress, budget)
  local key = keys.job(job_id)
  local job = format_1.convert_job(cjson.decode(db.read('HGET', key, 'record')))
  for number = progress.task_number or 0, (job.task_count or 0) - 1 do
    if budget.records <= 0 then return false end
    local field = tasks.get_hash_field(number)
    db.write('HSET', key, field, convert_json(db.read('HGET', key, field), format_1.convert_task))
    progress.task_number, budget.records = number + 1, budget.records - 1
  end
  if not move_hash(key .. ':output-index', keys.chunk_index(job_id), format_1.convert_chunk_index_entry, budget) then
    return false
  end
  rename_key(key .. ':again', keys.retry_ranges(job_id))
  rename_key(key .. ':odd-pages', keys.non_normal_pages(job_id))
  rename_key(key .. ':claims', keys.job_assignments(job_id))
  migrate_parents(job, budget)
  db.write('HSET', key, 'record', cjson.encode(job))
  progress.task_number, budget.records = nil, budget.records - 1
  return true
end

-- Goes through the jobs of each state in the order of their ids.
local function migrate_one_job(progress, budget)
  local state_index = progress.state_index or 1
  if not schema.JOB_STATES[state_index] then return true end
  local key = keys.jobs_by_state(schema.JOB_STATES[state_index])
  local job_id = db.read('ZRANGE', key, '(' .. (progress.job_id or 0), '+inf', 'BYSCORE', 'LIMIT', 0, 1)[1]
  if not job_id then
    progress.state_index, progress.job_id = state_index + 1, nil
  elseif migrate_job(job_id, progress, budget) then
    progress.job_id = job_id
  end
  return false
end

return {
  migrate_cluster_keys,
  migrate_one_request_queue,
  migrate_one_node,
  migrate_one_filter_queue,
  migrate_leased_batches,
  migrate_cleanup_retries,
  migrate_filter_failures,
  migrate_filter_metrics,
  migrate_one_job,
}
