-- Stores a node's output and results, and returns its next assignments, in one round trip.
-- The descriptions of jobs that are new to the node follow the reply as blobs.
--
-- Args:
--   node
--   worker_id
--   reports     AssignmentReports
--   chunks      a ChunkHeader for each blob
--   fault       why the node cannot launch commands, if it cannot
--   reconciled  the reports cover all of the node's assignments, so it is no longer unreachable
-- Blobs: chunks of output
-- Reply: SyncReply

local call = require('lib.call')
local node_state = require('lib.node_state')
local node_sync = require('lib.node_sync')
local nodes = require('lib.nodes')

return function(args, blobs)
  local node = nodes.get(args.node)
  if not nodes.is_registered(node, args.worker_id) or (node.unreachable and not args.reconciled) then
    return { must_register = true }
  end

  local reply = { assignments = {}, jobs = {}, canceled_serials = {}, deadline_updates = {}, truncated_job_ids = {} }
  call.syncing_node = { name = node.name, job_ids = {}, is_pending = {}, has_metadata = {} }
  node_sync.store_output(args.chunks or {}, blobs, reply)
  local launch_retry_time = node.launch_retry_time
  node_sync.apply_reports(node, args.reports or {}, reply)
  if args.reconciled or (args.fault and not node.fault) then
    node.unreachable, node.fault = nil, args.fault
    nodes.record_contact(node)
    node_state.update(node)
  elseif node.launch_retry_time ~= launch_retry_time then
    node_state.update(node)
  end
  node_sync.sync_jobs(node, reply)
  if node.work_waiting_since then
    node.work_waiting_since = nil
    nodes.mark_dirty(node)
  end
  call.syncing_node = nil
  return reply
end
