-- Activates a policy, and returns the one that is then active.
--
-- Args:
--   digest
--   config_json        a ClusterConfig
--   summary_json       a PolicySummary
--   activation_chains  by template, the names of its activation filters, separated by commas
--   keep_other_policy  for a control worker's start: change nothing if a policy with another digest is active
-- Reply: ActivePolicy

local cleanup_retries = require('lib.cleanup_retries')
local db = require('lib.db')
local filter_failures = require('lib.filter_failures')
local keys = require('lib.keys')
local policy = require('lib.policy')
local queue = require('lib.queue')
local submission_failures = require('lib.submission_failures')

return function(args)
  local active_digest = policy.read_digest()
  if args.keep_other_policy and active_digest then
    local is_unchanged = policy.read_config_json() == args.config_json
    if active_digest ~= args.digest or is_unchanged then return policy.read_active_policy() end
  end

  local generation = policy.read_generation() + 1
  db.write('DEL', keys.policy)
  db.write('HSET', keys.policy, 'digest', args.digest, 'generation', generation)
  db.write('HSET', keys.policy, 'config', args.config_json, 'summary', args.summary_json)
  for template, chain in pairs(args.activation_chains) do
    db.write_buffered('HSET', keys.policy, 'chain:' .. template:lower(), chain)
  end
  if not args.keep_other_policy then
    filter_failures.reset()
    submission_failures.reset()
    cleanup_retries.reset()
  end
  queue.invalidate_snapshots()
  return policy.read_active_policy()
end
