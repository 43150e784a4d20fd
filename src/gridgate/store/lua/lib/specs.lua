-- A job's spec, which Lua never decodes. store/specs.py stages a large one in parts, and passes only a reference.

local db = require('lib.db')
local keys = require('lib.keys')
local schema = require('schema')

local specs = {}

local function get_staging_id(spec)
  return spec:match('^' .. schema.SPEC_REFERENCE_PREFIX .. '(%x+)$')
end

-- Lets the parts of the job's spec expire. They are not deleted at once, because a worker may be reading them.
function specs.release_parts(job)
  local staging_id = job.has_spec_parts and get_staging_id(db.read('HGET', keys.job(job.id), 'spec') or '')
  if staging_id then db.write('EXPIRE', keys.staged_data(staging_id), schema.STAGING_TTL_SECONDS) end
end

function specs.store(job, spec)
  specs.release_parts(job)
  local staging_id = get_staging_id(spec)
  if staging_id then db.write('PERSIST', keys.staged_data(staging_id)) end
  if staging_id or job.has_spec_parts then job.has_spec_parts = staging_id and true end
  db.write_buffered('HSET', keys.job(job.id), 'spec', spec)
end

return specs
