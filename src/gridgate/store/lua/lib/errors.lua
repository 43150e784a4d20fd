-- Error replies. A command returns one before its first write, because Redis does not roll writes back.
-- store/connection.py raises the exception that belongs to the code.

local meta = require('lib.meta')

local errors = {}

function errors.create(code, text)
  return { error = { code = code, text = text } }
end

function errors.job_not_found(job_id)
  local was_issued = job_id >= 1 and job_id <= meta.get_number('last_job_id')
  local may_be_lost = job_id <= meta.get_number('last_lost_job_id')
  local cause = may_be_lost and ' It has expired, or was lost when Redis was restored.' or ' It has expired.'
  return errors.create('not-found', 'There is no job ' .. job_id .. '.' .. (was_issued and cause or ''))
end

function errors.node_not_found(name)
  return errors.create('not-found', 'There is no node "' .. name .. '". `gridgate nodes` lists them.')
end

-- `action` is a past participle, such as "canceled".
function errors.invalid_state(job, action)
  return errors.create('conflict', 'Job ' .. job.id .. ' is ' .. job.state .. ', so it cannot be ' .. action .. '.')
end

function errors.admin_hold(job)
  return errors.create('forbidden', job.hold.text .. ' Ask an administrator.')
end

return errors
