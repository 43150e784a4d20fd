-- Commits a control worker's batch of filter work and leases its next one, in one round trip. Either part is optional.
-- The description of each leased request's job follows the reply as a blob, which is empty if the job has expired.
--
-- Args:
--   stage        "submit" or "activate"
--   lease_owner  identifies the worker's task
--   commit       a BatchCommit
--   lease        a LeaseRequest
-- Blobs: the new description of each admitted job
-- Reply: Batch

local batch_commits = require('lib.batch_commits')
local batch_leases = require('lib.batch_leases')

return function(args, blobs)
  if args.commit then batch_commits.commit_batch(args.stage, args.lease_owner, args.commit, blobs) end
  if args.lease then return batch_leases.lease_batch(args.stage, args.lease_owner, args.lease) end
end
