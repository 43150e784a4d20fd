-- Returns one page of a job's results as a blob, with the task records, retry ranges and assignments that override it.
--
-- Args:
--   job_id
--   page
--   task_numbers  the tasks that have subjobs in the page
-- Reply: ResultPageReply
-- Errors: not-found

local assignments = require('lib.assignments')
local db = require('lib.db')
local errors = require('lib.errors')
local jobs = require('lib.jobs')
local keys = require('lib.keys')
local pending_subjobs = require('lib.pending_subjobs')
local schema = require('schema')
local tasks = require('lib.tasks')
local util = require('lib.util')

-- Returns the retry ranges that start in the page, and the last one before it, each as JSON.
local function read_retry_ranges(job, first_ordinal, last_ordinal)
  local key = keys.retry_ranges(job.id)
  local members = db.read('ZRANGE', key, first_ordinal, last_ordinal, 'BYSCORE')
  members[#members + 1] = db.read('ZRANGE', key, first_ordinal - 1, '-inf', 'BYSCORE', 'REV', 'LIMIT', 0, 1)[1]
  local ranges = {}
  for index, member in ipairs(members) do
    local range = pending_subjobs.parse_range(member)
    ranges[index] = string.format('[%d,%d]', range.first_ordinal, range.count)
  end
  return ranges
end

-- Returns the lowest score above `score`, as JSON.
local function read_next_score(key, score)
  return db.read('ZRANGE', key, score + 1, '+inf', 'BYSCORE', 'LIMIT', 0, 1, 'WITHSCORES')[2] or 'null'
end

return function(args)
  local job = jobs.get(args.job_id)
  if not job then return errors.job_not_found(args.job_id) end

  local task_records, assignment_records = {}, {}
  for index, number in ipairs(job.task_count and args.task_numbers or {}) do
    task_records[index] = tasks.read_json(job, number)
  end
  for index, assignment in ipairs(assignments.list_for_job(job)) do
    assignment_records[index] = cjson.encode(assignment)
  end
  local first_ordinal = args.page * schema.RESULTS_PER_PAGE
  local last_ordinal = first_ordinal + schema.RESULTS_PER_PAGE - 1
  local reply = util.format_json_object({
    dispatch_closed = tostring(job.dispatch_closed or false),
    quarantined = tostring(job.quarantined or false),
    tasks = util.join_json(task_records),
    assignments = util.join_json(assignment_records),
    retry_ranges = util.join_json(read_retry_ranges(job, first_ordinal, last_ordinal)),
    next_retry_ordinal = read_next_score(keys.retry_ranges(job.id), last_ordinal),
    next_non_normal_page = read_next_score(keys.non_normal_pages(job.id), args.page),
  })
  return reply, { db.read('GET', keys.result_page(job.id, args.page)) or '' }
end
