-- The active policy: the control workers' configuration (ClusterConfig) and each template's activation chain.

local call = require('lib.call')
local db = require('lib.db')
local keys = require('lib.keys')
local schema = require('schema')

local policy = {}

function policy.read_config_json()
  return db.read('HGET', keys.policy, 'config') or schema.DEFAULT_CONFIG_JSON
end

function policy.get_config()
  call.config = call.config or cjson.decode(policy.read_config_json())
  return call.config
end

function policy.read_digest()
  return db.read('HGET', keys.policy, 'digest') or nil
end

function policy.read_generation()
  return tonumber(db.read('HGET', keys.policy, 'generation') or 0)
end

-- Returns an ActivePolicy.
function policy.read_active_policy()
  return { digest = policy.read_digest(), generation = policy.read_generation(), config = policy.get_config() }
end

-- Returns the names of the job's activation filters, separated by commas. A removed template falls back on Default.
function policy.get_activation_chain(job)
  local chain = call.activation_chains[job.template]
  if not chain then
    chain = db.read('HGET', keys.policy, 'chain:' .. job.template:lower())
      or db.read('HGET', keys.policy, 'chain:default')
      or ''
    call.activation_chains[job.template] = chain
  end
  return chain
end

-- Returns the names of the filters in any template's activation chain.
function policy.list_activation_filters()
  local names, is_listed = {}, {}
  for field, chain in pairs(db.read_hash(keys.policy)) do
    for name in (field:find('^chain:') and chain or ''):gmatch('[^,]+') do
      if not is_listed[name] then names[#names + 1], is_listed[name] = name, true end
    end
  end
  return names
end

function policy.get_next_evaluation_time()
  return call.now + policy.get_config().reevaluate_interval
end

return policy
