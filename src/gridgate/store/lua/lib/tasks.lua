-- Task records (TaskRecord), and the index of a job's tasks that have subjobs ready to start.

local call = require('lib.call')
local damage = require('lib.damage')
local db = require('lib.db')
local keys = require('lib.keys')
local record_cache = require('lib.record_cache')
local schema = require('schema')
local util = require('lib.util')

local tasks = {}

local format = string.format

function tasks.get_hash_field(number)
  return format('t%d', number)
end

local function get_key(job)
  return job.has_task_hash and keys.task_records(job.id) or keys.job(job.id)
end

function tasks.read_json(job, number)
  return db.read('HGET', get_key(job), tasks.get_hash_field(number))
end

-- Returns the task with the zero-based `number`, for changing.
function tasks.edit(job, number)
  local id = format('%d %d', job.id, number)
  local task = call.tasks.records[id]
  if not task then
    task = record_cache.load(call.tasks, id, tasks.read_json(job, number))
    if not task or task.number ~= number then damage.raise('TaskRecord', job.id) end
    task.job = job.id
    record_cache.mark_dirty(call.tasks, id, task)
  end
  return task
end

function tasks.write_records(key, first_number, tasks_json)
  for index, json in ipairs(tasks_json) do
    db.write_buffered('HSET', key, tasks.get_hash_field(first_number + index - 1), json)
  end
end

-- Stores the records that store/task_records.py built, replacing those of an earlier run. They are either in
-- `tasks_json`, or in the StagedTasks `staged_tasks`.
function tasks.store_all(job, tasks_json, staged_tasks)
  if not staged_tasks then
    tasks.write_records(get_key(job), 0, tasks_json)
    job.task_count = #tasks_json
    return
  end
  local staged_key = keys.staged_data(staged_tasks.staging_id)
  db.write('UNLINK', keys.task_records(job.id))
  db.write('PERSIST', staged_key)
  db.write('RENAME', staged_key, keys.task_records(job.id))
  job.task_count, job.has_task_hash = staged_tasks.count, true
end

-- The subjobs of such a task are created as they are needed, and their failures do not fail the job.
function tasks.is_on_demand(task)
  return schema.ON_DEMAND_TASK_TYPES[task.type] or false
end

function tasks.is_step(task)
  return task.type == schema.TaskType.START_STEP or task.type == schema.TaskType.END_STEP
end

-- Changes the task's number of pending subjobs and, if it is runnable, the job's pending units and index.
function tasks.add_pending(job, task, change)
  local old_count = task.pending_count
  task.pending_count = old_count + change
  if not task.runnable then return end
  util.increment(job, 'pending_units', change * task.max_units)
  -- A job with one task needs no index.
  if job.task_count == 1 then return end
  if old_count == 0 then db.write_buffered('ZADD', keys.runnable_tasks(job.id), task.number, task.number) end
  if task.pending_count == 0 then db.write('ZREM', keys.runnable_tasks(job.id), task.number) end
end

-- Returns the numbers of the first `limit` tasks that have subjobs ready to start.
function tasks.list_runnable(job, limit)
  if not job.pending_units then return {} end
  if job.task_count == 1 then return { 0 } end
  local numbers = db.read('ZRANGE', keys.runnable_tasks(job.id), 0, limit - 1)
  for index, text in ipairs(numbers) do numbers[index] = tonumber(text) end
  return numbers
end

function tasks.clear_runnable(job)
  job.pending_units = nil
  if job.task_count ~= 1 then db.write('DEL', keys.runnable_tasks(job.id)) end
end

local function save_task(task)
  local key = get_key(call.jobs.records[task.job])
  db.write_buffered('HSET', key, tasks.get_hash_field(task.number), cjson.encode(task))
end

function tasks.flush()
  record_cache.flush(call.tasks, save_task)
end

return tasks
