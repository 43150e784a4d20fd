-- The problems that `gridgate status` reports (ProblemRecord). A code and a subject identify each, and it has a set of
-- affected jobs. docs/monitoring.md lists the codes.

local call = require('lib.call')
local damage = require('lib.damage')
local db = require('lib.db')
local keys = require('lib.keys')

local problems = {}

local MAX_PROBLEMS, MAX_JOBS_PER_PROBLEM, MAX_TEXT_BYTES = 1000, 100000, 1000
local OVERFLOW_CODE, OVERFLOW_TTL_SECONDS = 'too-many-problems', 3600
problems.MAX_LISTED_JOBS = 10

-- A code contains no space.
function problems.get_id(code, subject)
  return code .. ' ' .. subject
end

local function has_expired(record)
  return record.expires ~= nil and record.expires <= call.now
end

local function delete(id)
  db.write('HDEL', keys.problems, id)
  db.write('UNLINK', keys.problem_jobs(id))
end

local function delete_matching(predicate)
  for id, record in pairs(db.read_intact_records(keys.problems)) do
    if predicate(record) then delete(id) end
  end
end

local function has_capacity()
  if db.read('HLEN', keys.problems) >= MAX_PROBLEMS then delete_matching(has_expired) end
  return db.read('HLEN', keys.problems) < MAX_PROBLEMS
end

-- Removes a character that the cut may have split, so that the text remains valid UTF-8.
local function truncate_text(text)
  if #text <= MAX_TEXT_BYTES then return text end
  return text:sub(1, MAX_TEXT_BYTES):gsub('[\192-\255][\128-\191]*$', '') .. '...'
end

-- Returns the ProblemRecord, or nil.
function problems.get(code, subject)
  local json = db.read('HGET', keys.problems, problems.get_id(code, subject))
  local record = json and damage.try_decode(json)
  return record and not has_expired(record) and record or nil
end

-- Creates the problem, or replaces its text and keeps its start time. `job_ids` (optional) are added to its jobs.
-- With `ttl_seconds`, it ends after that time unless it is reported again.
function problems.report(code, subject, text, job_ids, ttl_seconds)
  local id, previous = problems.get_id(code, subject), problems.get(code, subject)
  if not previous then
    delete(id)
    if code ~= OVERFLOW_CODE and not has_capacity() then
      local overflow_text = 'There are more than ' .. MAX_PROBLEMS .. ' problems. The latest unlisted one: ' .. text
      problems.report(OVERFLOW_CODE, '', overflow_text, job_ids, OVERFLOW_TTL_SECONDS)
      return
    end
  end
  db.write('HSET', keys.problems, id, cjson.encode({
    code = code,
    subject = subject,
    text = truncate_text(text),
    since = previous and previous.since or call.now,
    expires = ttl_seconds and call.now + ttl_seconds,
  }))
  local key = keys.problem_jobs(id)
  for index = 1, math.min(#(job_ids or {}), MAX_JOBS_PER_PROBLEM - db.read('ZCARD', key)) do
    db.write_buffered('ZADD', key, job_ids[index], job_ids[index])
  end
end

-- Writes nothing if there is no such problem.
function problems.clear(code, subject)
  local id = problems.get_id(code, subject)
  if db.read('HEXISTS', keys.problems, id) == 1 then delete(id) end
end

function problems.clear_all_subjects(code)
  delete_matching(function(record) return record.code == code end)
end

-- Removes a job from the problem's jobs, and clears the problem if that was the last one.
-- Returns whether the job was among them.
function problems.remove_job(code, subject, job_id)
  local id = problems.get_id(code, subject)
  local key = keys.problem_jobs(id)
  if db.write('ZREM', key, job_id) == 0 then return false end
  if not db.exists(key) then delete(id) end
  return true
end

function problems.detach_job(job)
  if job.problem then problems.remove_job(job.problem.code, job.problem.subject, job.id) end
  job.problem = nil
end

-- Reports a problem that the job has instead of any earlier one. lib/jobs.lua detaches it when it stops waiting.
function problems.attach_job(job, code, subject, text)
  if job.problem and (job.problem.code ~= code or job.problem.subject ~= subject) then problems.detach_job(job) end
  job.problem = { code = code, subject = subject }
  problems.report(code, subject, text, { job.id })
end

local function get_jobs_key(code, subject)
  return keys.problem_jobs(problems.get_id(code, subject))
end

function problems.count_jobs(code, subject)
  return db.read('ZCARD', get_jobs_key(code, subject))
end

-- Returns up to `limit` of the problem's job ids above `after_id`, in ascending order.
function problems.list_job_ids(code, subject, after_id, limit)
  return db.read('ZRANGE', get_jobs_key(code, subject), after_id + 1, '+inf', 'BYSCORE', 'LIMIT', 0, limit)
end

-- Returns up to `limit` of the problem's job ids, in descending order.
function problems.list_last_job_ids(code, subject, limit)
  return db.read('ZRANGE', get_jobs_key(code, subject), 0, limit - 1, 'REV')
end

function problems.remove_job_from_all(job_id)
  for _, record in pairs(db.read_intact_records(keys.problems)) do
    problems.remove_job(record.code, record.subject, job_id)
  end
end

-- Returns an AffectedJobs for the job ids in the sorted set `key`, optionally within a range of scores.
function problems.summarize_jobs(key, min_score, max_score)
  min_score, max_score = min_score or '-inf', max_score or '+inf'
  local first_ids = db.read('ZRANGE', key, min_score, max_score, 'BYSCORE', 'LIMIT', 0, problems.MAX_LISTED_JOBS)
  for index, job_id in ipairs(first_ids) do first_ids[index] = tonumber(job_id) end
  return { count = db.read('ZCOUNT', key, min_score, max_score), first_ids = first_ids }
end

-- Returns the union of a list of disjoint AffectedJobs.
function problems.merge_summaries(summaries)
  local count, first_ids = 0, {}
  for _, summary in ipairs(summaries) do
    count = count + summary.count
    for _, job_id in ipairs(summary.first_ids) do first_ids[#first_ids + 1] = job_id end
  end
  table.sort(first_ids)
  return { count = count, first_ids = { unpack(first_ids, 1, math.min(#first_ids, problems.MAX_LISTED_JOBS)) } }
end

-- Returns a ProblemEntry for each reported problem.
function problems.list()
  local entries = {}
  for id, record in pairs(db.read_intact_records(keys.problems)) do
    if not has_expired(record) then
      entries[#entries + 1] = { record = record, jobs = problems.summarize_jobs(keys.problem_jobs(id)) }
    end
  end
  return entries
end

return problems
