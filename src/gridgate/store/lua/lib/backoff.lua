-- When to repeat a filter call that failed.

local call = require('lib.call')
local policy = require('lib.policy')

local backoff = {}

local MAX_BACKOFF_SECONDS, MAX_DELAY_SECONDS = 300, 3600
local MAX_DUTY_CYCLE = 0.25
-- Accounts for the scheduler's work on a call that itself takes almost no time.
local MIN_CALL_SECONDS = 0.01

-- Returns the retry time of a call that has failed `failure_count` times in a row, most recently after `call_seconds`.
-- `other_count` more calls wait for a retry on the same filter. The delay grows with their number, so that retries take
-- at most MAX_DUTY_CYCLE of the filter's time, and leave the rest to the jobs on which it works.
function backoff.get_retry_time(failure_count, call_seconds, other_count)
  local backoff_seconds = policy.get_config().reevaluate_interval * 2 ^ (failure_count - 1)
  local cycle_seconds = other_count * math.max(call_seconds, MIN_CALL_SECONDS) / MAX_DUTY_CYCLE
  local delay = math.max(math.min(backoff_seconds, MAX_BACKOFF_SECONDS), math.min(cycle_seconds, MAX_DELAY_SECONDS))
  return call.now + delay
end

return backoff
