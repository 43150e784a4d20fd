-- Acquires, renews or releases the lease of the `run` or `rerun` command that waits for a job.
--
-- Args:
--   job_id
--   waiter        identifies the waiting command
--   leave         releases the lease: "reported" if the waiter has reported the job's end, or else "gone"
--   history_text  added to the job's history if the lease was free
-- Reply: WaiterLeaseReply
-- Errors: not-found

local db = require('lib.db')
local errors = require('lib.errors')
local history = require('lib.history')
local jobs = require('lib.jobs')
local keys = require('lib.keys')

local LEASE_MILLISECONDS = 8000

return function(args)
  local job = jobs.get(args.job_id)
  if not job then return errors.job_not_found(args.job_id) end
  local holder = db.read('GET', keys.waiter(job.id))
  if holder and holder ~= args.waiter then return { held = false } end

  if args.leave then
    db.write('DEL', keys.waiter(job.id))
    if args.leave == 'reported' and jobs.has_ended(job) then jobs.edit(job.id).reported = true end
  else
    db.write('SET', keys.waiter(job.id), args.waiter, 'PX', LEASE_MILLISECONDS)
    if args.history_text and not holder then history.add(job, 'monitored', args.history_text) end
  end
  return { held = true }
end
