-- Declares a job's subjobs on unresponsive nodes dead, so that they may be rerun.
--
-- Args:
--   job_id
--   user        for the job's history
--   steps_only  only the start and end steps, and only on nodes that already count as lost
-- Reply: RecoverReply
-- Errors: not-found

local assignment_reports = require('lib.assignment_reports')
local assignments = require('lib.assignments')
local errors = require('lib.errors')
local history = require('lib.history')
local jobs = require('lib.jobs')
local lifecycle = require('lib.lifecycle')
local node_state = require('lib.node_state')
local nodes = require('lib.nodes')
local tasks = require('lib.tasks')
local util = require('lib.util')

return function(args)
  local job = jobs.edit(args.job_id)
  if not job then return errors.job_not_found(args.job_id) end

  local cleared_count = 0
  for _, assignment in ipairs(assignments.list_for_job(job)) do
    local node = nodes.get(assignment.node)
    if not args.steps_only and not node.unreachable and not nodes.has_recent_heartbeat(node) then
      node_state.mark_lost(node)
    end
    local is_selected = not args.steps_only or tasks.is_step(tasks.edit(job, assignment.task))
    if is_selected and assignment.state ~= 'running' and assignment.state ~= 'cleared' then
      cleared_count = cleared_count + assignment_reports.declare_dead(job, assignment)
    end
  end
  if cleared_count > 0 then
    history.add(job, 'recovered', args.user .. ' declared ' .. util.format_count(cleared_count, 'subjob') .. ' dead.')
    lifecycle.advance(job)
  end
  return { cleared_count = cleared_count }
end
