-- Stores jobs as Submitted and queues them for the submission filters: all of them or, after an error, none.
--
-- Args:
--   owner
--   jobs                 a NewJob for each
--   from_non_admin           the owner is not an administrator
--   more_batches_follow  the caller is about to submit more, so the submit stage is not notified yet
-- Blobs: each job's description
-- Reply: SubmitReply
-- Errors: key-conflict

local call = require('lib.call')
local db = require('lib.db')
local errors = require('lib.errors')
local filter_queues = require('lib.filter_queues')
local jobs = require('lib.jobs')
local keys = require('lib.keys')
local meta = require('lib.meta')
local notifications = require('lib.notifications')
local restore_guard = require('lib.restore_guard')
local specs = require('lib.specs')

local function read_id_by_key(owner, key)
  local job_id = key and tonumber(db.read('HGET', keys.job_ids_by_key, jobs.get_key_field(owner, key)) or nil)
  -- The key of a job with a damaged record may outlive it.
  return job_id and jobs.get(job_id) and job_id
end

local function check_keys(args)
  local digests_by_key = {}
  for _, job in ipairs(args.jobs) do
    if job.key then
      local existing_id = read_id_by_key(args.owner, job.key)
      local digest = digests_by_key[job.key] or existing_id and jobs.get(existing_id).spec_digest
      if digest and digest ~= job.spec_digest then
        local other_job = existing_id and 'job ' .. existing_id or 'another job in this batch'
        local text = 'The key "' .. job.key .. '" names ' .. other_job .. ', whose description differs. If this is the '
          .. 'same job, submit it from the same directory, with the same options and variables. If not, use a new key.'
        return errors.create('key-conflict', text)
      end
      digests_by_key[job.key] = job.spec_digest
    end
  end
  return nil
end

local function create_job(job, spec, args)
  job.id, job.state, job.submitted = meta.increment('last_job_id'), 'Submitted', call.now
  job.owner, job.from_non_admin = args.owner, args.from_non_admin
  jobs.mark_dirty(job)
  specs.store(job, spec)
  db.write_buffered('ZADD', keys.jobs_by_owner(job.owner), job.id, job.id)
  if job.key then db.write_buffered('HSET', keys.job_ids_by_key, jobs.get_key_field(job.owner, job.key), job.id) end
  filter_queues.add_submission(job)
end

return function(args, blobs)
  if restore_guard.is_unconfirmed() then return { unconfirmed = true } end
  local error_reply = check_keys(args)
  if error_reply then return error_reply end

  local reply = { cluster_id = call.meta.cluster_id, ids = {}, existing_indexes = {} }
  for index, job in ipairs(args.jobs) do
    local existing_id = read_id_by_key(args.owner, job.key)
    if existing_id then
      table.insert(reply.existing_indexes, index - 1)
    else
      create_job(job, blobs[index], args)
    end
    reply.ids[index] = existing_id or job.id
  end
  -- Admitting these jobs now would slow the caller's other batches. If those never come, the monitor notifies.
  if args.more_batches_follow then notifications.cancel_for_stage('submit') end
  return reply
end
