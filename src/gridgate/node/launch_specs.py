"""Converts an assignment from Redis into one for the shim: commands, environment, paths and time limits."""

import os
import pwd
from functools import cache
from string import Template

import msgspec
from msgspec import Struct

from gridgate.model.job import Dialect, Job, TaskType, Unit
from gridgate.model.states import SubjobState
from gridgate.model.substitution import get_item_variables, get_shell, get_subjob_index
from gridgate.node.cached_job import CachedJob
from gridgate.shim.protocol import Assignment, Launch
from gridgate.store.commands.nodes import JobMetadata
from gridgate.store.schema.nodes import AssignmentRecord, Slot

_DEFAULT_PATH = "/usr/local/bin:/usr/bin:/bin"
_ENV_FAILURE_CODES = (125, 126, 127)
_EPILOG_TIMEOUT = 15
_UNLIMITED_RUNTIME = 2**31 - 1
_PATH_VARIABLES = ("CCP_WORKDIR", "CCP_STDIN", "CCP_STDOUT", "CCP_STDERR")


class AssignmentMetadata(Struct, array_like=True):
    """Stored in the status file, so that a later worker can report the assignment even if Redis has lost it."""

    submitted: float
    task: int
    first_ordinal: int
    attempts: list[int]
    slot: Slot
    gpu_ids: list[int]


decode_metadata = msgspec.json.Decoder(AssignmentMetadata).decode


@cache
def _get_own_account() -> str:
    return pwd.getpwuid(os.geteuid()).pw_name


def _build_environment(job: Job, record: AssignmentRecord, gpu_ids: list[int] | None) -> dict[str, str]:
    """Return the variables that all subjobs of the assignment share."""
    task = job.tasks[record.task]
    cores_by_node = {slot.node: slot.units if job.unit == Unit.CORE else slot.cores for slot in record.slots}
    node_list = " ".join([str(len(cores_by_node)), *(f"{node} {cores}" for node, cores in cores_by_node.items())])
    env = {"PATH": _DEFAULT_PATH, **job.env, **task.env}
    env.update(
        CCP_JOBID=str(record.job),
        CCP_JOBNAME=job.name,
        CCP_JOBTYPE="Batch",
        CCP_JOBTEMPLATE=job.template,
        CCP_TASKID=str(record.task + 1),
        CCP_TASKCONTEXT=f"{record.job}.{record.task + 1}",
        CCP_NUMCPUS=str(sum(cores_by_node.values())),
        CCP_NODES=node_list,
        CCP_NODES_CORES=node_list,
        CCP_RUNTIME=str(int(task.runtime or job.runtime or _UNLIMITED_RUNTIME)),
        CCP_EXCLUSIVE=str(bool(job.exclusive or task.exclusive)),
        CCP_RERUNNABLE=str(task.rerunnable is not False),
    )
    if gpu_ids is not None:
        env["CUDA_VISIBLE_DEVICES"] = env["CCP_GPUIDS"] = ",".join(map(str, gpu_ids))
    return env


def _substitute_variables(paths: list[str], account: str | None, env: dict[str, str]) -> list[str]:
    variables = {"USER": account or _get_own_account(), **env}
    # The lookup may block on a directory service, so it is made only if a path needs it.
    if "HOME" not in variables and any("HOME" in Template(path).get_identifiers() for path in paths):
        variables["HOME"] = os.path.expanduser(f"~{account or ''}")
    return [Template(path).safe_substitute(variables) for path in paths]


def _build_launches(
    job: CachedJob, record: AssignmentRecord, account: str | None, shared_env: dict[str, str]
) -> list[Launch]:
    task, expand_command = job.spec.tasks[record.task], job.get_expander(record.task)
    first_position = job.get_position(record.task, record.first_ordinal)
    launches = []
    for index in range(record.count):
        position, attempt = first_position + index, record.get_attempt(index)
        expanded = expand_command(position)
        env = {
            "CCP_TASKINSTANCEID": "0" if task.type == TaskType.BASIC else str(position + 1),
            "CCP_RETRY_COUNT": str(attempt - 1),
            "GRIDGATE_INDEX": str(get_subjob_index(task, position)),
        }
        if task.each is not None:
            env |= get_item_variables(expanded.command, task.each[position])
        paths = [expanded.workdir, expanded.stdin, expanded.stdout, expanded.stderr]
        if job.spec.dialect == Dialect.HPC_PACK and any(paths):
            paths = _substitute_variables(paths, account, shared_env | env)
            env.update(zip(_PATH_VARIABLES, paths, strict=True))
        launches.append(Launch(record.first_ordinal + index, attempt, expanded.command, env, *paths))
    return launches


def build_shim_assignment(
    job: CachedJob, job_metadata: JobMetadata, record: AssignmentRecord, gpu_ids: list[int] | None
) -> tuple[Assignment, AssignmentMetadata]:
    """`gpu_ids` is None if the commands may use all of the node's GPUs."""
    task = job.spec.tasks[record.task]
    must_switch_account = os.geteuid() == 0 and job_metadata.owner != _get_own_account()
    account = job_metadata.owner if must_switch_account else None
    env = _build_environment(job.spec, record, gpu_ids)
    launches = _build_launches(job, record, account, env)
    attempts = [launch.attempt for launch in launches]
    metadata = AssignmentMetadata(
        job_metadata.submitted, record.task, record.first_ordinal, attempts, record.slots[0], gpu_ids or []
    )
    # An epilog runs even after the job's deadline.
    is_epilog, seconds_left = task.type == TaskType.NODE_RELEASE, job_metadata.seconds_left
    assignment = Assignment(
        serial=record.serial,
        job_id=record.job,
        metadata=msgspec.json.encode(metadata).decode(),
        shell=get_shell(job.spec),
        env=env,
        launches=launches,
        account=account,
        stop_on_failure=bool(job.spec.fail_on_task_failure or task.max_failures),
        time_limit=task.runtime or (_EPILOG_TIMEOUT if is_epilog else None),
        cancel_after=None if is_epilog or seconds_left is None else max(seconds_left, 0),
    )
    if task.valid_exit_codes or job.spec.valid_exit_codes or task.warning_threshold is not None or task.error_threshold:
        classify_exit_code = job.get_exit_code_classifier(record.task)
        if any(classify_exit_code(code) != SubjobState.ERROR for code in _ENV_FAILURE_CODES):
            assignment.forbids_env = True
    return assignment, metadata
