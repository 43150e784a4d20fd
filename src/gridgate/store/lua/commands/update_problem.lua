-- Reports a problem for `gridgate status`, or clears it. A repeated report keeps the start time.
--
-- Args:
--   code
--   subject
--   text         absent to clear the problem
--   job_ids      added to the affected jobs
--   ttl_seconds  after which the problem ends unless it is reported again, for a reporter that may be killed
-- Reply: EmptyReply

local problems = require('lib.problems')

return function(args)
  if args.text then
    problems.report(args.code, args.subject, args.text, args.job_ids, args.ttl_seconds)
  else
    problems.clear(args.code, args.subject)
  end
end
