"""Slurm, tuned for short jobs. Its daemons bind every address, so it runs in a network namespace with only loopback."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks.workload import ROOT, Marks, measure_start_latency, run_in_background, wait_until

_PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "unshare", "ip")


def is_available() -> bool:
    return os.geteuid() == 0 and all(map(shutil.which, _PROGRAMS))


def measure_slurm(count: int) -> dict[str, float]:
    """Return the rates of a sweep and of separate jobs on 2 slots, and the milliseconds from submit to start."""
    argv = ["unshare", "--net", sys.executable, "-m", __name__, str(count)]
    return json.loads(subprocess.run(argv, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout)


def _build_slurm_conf(directory: Path) -> str:
    lines = {
        "ClusterName": "comparison",
        "SlurmctldHost": "localhost(127.0.0.1)",
        "SlurmUser": "root",
        "AuthInfo": f"socket={directory}/munge.sock",
        "StateSaveLocation": directory / "state",
        "SlurmdSpoolDir": directory / "spool",
        "SlurmctldPidFile": directory / "controller.pid",
        "SlurmdPidFile": directory / "node.pid",
        "MailProg": "/bin/true",
        "ProctrackType": "proctrack/pgid",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
        "SlurmdParameters": "config_overrides",
        "MaxArraySize": 50_001,
        # Without these settings, Slurm starts only a few jobs per second.
        "SchedulerType": "sched/builtin",
        "SchedulerParameters": "batch_sched_delay=0,sched_min_interval=0,sched_interval=1",
        "Epilog": "/bin/true",
        "NodeName": "node NodeHostname=localhost NodeAddr=127.0.0.1 CPUs=2",
        "PartitionName": "all Nodes=node Default=YES",
    }
    return "".join(f"{name}={value}\n" for name, value in lines.items())


def _sbatch(command: str, *options: str) -> None:
    subprocess.run(["sbatch", "--output=/dev/null", *options, "--wrap", command], check=True, capture_output=True)


def _run_sweep(marks: Marks) -> None:
    _sbatch(marks.build_command("$SLURM_ARRAY_TASK_ID"), f"--array=0-{marks.count - 1}")
    marks.wait()


def _run_separate_jobs(marks: Marks) -> None:
    for command in marks.build_commands():
        _sbatch(command)
    marks.wait()


def _measure_in_namespace(count: int) -> dict[str, float]:
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # Slurm's name lookup fails on a host that has no address but 127.0.0.1.
    subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm")))
        (directory / "munge.key").write_bytes(os.urandom(128))
        (directory / "slurm.conf").write_text(_build_slurm_conf(directory))
        os.environ["SLURM_CONF"] = str(directory / "slurm.conf")
        files = {"socket": "munge.sock", "key-file": "munge.key", "pid-file": "munge.pid", "seed-file": "munge.seed"}
        stack.enter_context(
            run_in_background(
                ["munged", "-F", "-f", *(f"--{option}={directory / name}" for option, name in files.items())]
            )
        )
        wait_until((directory / "munge.sock").exists, 10)
        stack.enter_context(run_in_background(["slurmctld", "-D"]))
        stack.enter_context(run_in_background(["slurmd", "-D", "-N", "node"]))
        wait_until(lambda: b"idle\n" in subprocess.run(["sinfo", "-ho", "%t"], capture_output=True).stdout, 60, 0.2)
        return {
            "sweep": Marks(directory, count).measure_rate(_run_sweep),
            "separate": Marks(directory, count).measure_rate(_run_separate_jobs),
            "latency": measure_start_latency(directory, _sbatch, 7),
        }


if __name__ == "__main__":
    print(json.dumps(_measure_in_namespace(int(sys.argv[1]))))
