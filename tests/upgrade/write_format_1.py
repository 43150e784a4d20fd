"""Writes format_1/ by driving an embedded cluster of release 0.1.0 (commit d90e640).

    python -m tests.upgrade.write_format_1 PATH_OF_THE_RELEASED_CLI

Never pass a later version: the fixture is the record of what that release wrote.
"""

import argparse
import gzip
import json
import re
import shutil
import socket
import time
from pathlib import Path

import psutil
import redis

from tests.upgrade.fixture import (
    FIXTURE_DIRECTORY,
    KEYED_SUBMISSION,
    RESULT_RECORD,
    SYSTEM_PATH,
    decode_bytes,
    encode_text,
    get_account_name,
    get_month_start,
)
from tests.upgrade.installation import (
    Installation,
    build_mark_command,
    build_wait_command,
    create_root_directory,
    kill_processes,
    wait_until,
)

RELEASE_VERSION = "0.1.0"
KEY_PREFIX = "fixtureprefix"
BOOT_ID = "00000000-0000-4000-8000-000000000001"
SAVED_FILES = (
    "home/gridgate.toml",
    "home/filters/*",
    "home/templates/*",
    "home/run/policy.json",
    "home/run/node.name",
    "home/spool/*/cluster",
    "home/spool/*/status",
    "home/spool/*/archive/*",
    "home/spool/*/capture/*",
    "home/spool/*/output/*/*",
    "work/marks",
    "work/calls",
    "work/verdicts/*",
)
WORKFLOW_XML = f"""\
<Job Name="workflow" MaxCores="1" MinCores="1">
  <Tasks>
    <Task Type="NodePrep" CommandLine="echo workflow prep >> marks" />
    <Task Type="GridStart" CommandLine="echo workflow start >> marks" />
    <Task Name="first" CommandLine="echo workflow first >> marks" />
    <Task Name="second" DependsOn="first"
          CommandLine="echo workflow second >> marks; {build_wait_command("offline")}" />
    <Task Name="third" DependsOn="second"
          CommandLine="{build_wait_command("workflow")}; echo workflow third >> marks" />
    <Task Type="GridEnd" CommandLine="echo workflow end >> marks" />
    <Task Type="NodeRelease" CommandLine="echo workflow release >> marks" />
  </Tasks>
</Job>
"""


class Scenario:
    """Brings the release's cluster into the state of the snapshot. The methods run in the order of `run`."""

    def __init__(self, release):
        self.release = release
        self.job_ids = {}
        self.tokens = {}

    def run(self):
        shutil.copytree(Path(__file__).with_name("site"), self.release.home, dirs_exist_ok=True)
        for name in ("faults", "verdicts"):
            (self.release.work_directory / name).mkdir()
        self.release.run_cli("up")
        self.submit_sized_jobs()
        self.run_jobs_to_completion()
        self.force_archive_segment()
        self.create_tokens_and_holds()
        self.lose_and_drain_nodes()
        self.start_running_jobs()
        self.apply_filter_verdicts()
        self.block_filter_calls()
        self.kill_roles()

    def submit(self, name, options="", command="true", exit_code=0):
        """Submit a job that marks `NAME run`, or `NAME INDEX` in a sweep, and then runs `command`."""
        label = "{}" if "--sweep" in options or "--each" in options else "run"
        command = f"{build_mark_command(f'{name} {label}')}; {command}"
        output = self.release.run_cli("submit", "--name", name, *options.split(), "--", command, exit_code=exit_code)
        self.job_ids[name] = int(output)
        return self.job_ids[name]

    def show_job(self, name):
        return self.release.run_json("show", self.job_ids[name])

    def wait_for_field(self, name, field, expected):
        wait_until(lambda: self.show_job(name)[field] == expected, f"{field} of {name} to be {expected}")

    def wait_for_reason(self, name, code):
        wait_until(lambda: (self.show_job(name)["reason"] or {}).get("code") == code, f"reason {code} of {name}")

    def wait_for_mark(self, name, mark="run"):
        wait_until(lambda: mark in self.release.read_marks(name), f"the mark {mark} of {name}")

    def wait_for_call(self, name, action):
        wait_until(lambda: action in dict(self.release.read_filter_calls(name)), f"the call {action} for {name}")

    def inject_fault(self, name):
        (self.release.work_directory / "faults" / name).touch()

    def submit_sized_jobs(self):
        """These come first, because once a job has ended, small-first estimates from its run time."""
        for name, options in (
            ("queued-large", "--cores 4"),
            ("queued-medium", "--cores 3"),
            ("queued-small", "--cores 3 --runtime 20m"),
            ("queued-smallest", "--cores 4 --runtime 10m"),
        ):
            self.submit(name, f"--node-group batch --hold-until 1h {options}", build_mark_command(f"order {name}"))

    def run_jobs_to_completion(self):
        release = self.release
        (release.work_directory / "items").write_text("one two\ncafé\n")
        self.submit("finished", "--sweep 1-3 --key nightly/1", "echo out {}; echo error {} >&2")
        self.job_ids["keyed"] = int(release.run_cli(*KEYED_SUBMISSION))
        self.submit("items", "--each items", "echo {}")
        self.submit("binary-output", command=r"printf 'a\000\377\376\r\nb'")
        self.submit("long-output", command="seq 1 600")
        self.submit("tolerated", "--sweep 1-2 --tolerate 1", "[ {} = 1 ]")
        self.submit("failed", "--sweep 1-4", "[ {} != 2 ] || [ -e gate-repaired ] || exit 3")
        self.submit("rerun-once", "--sweep 1-2", "[ {} = 1 ] || [ $CCP_RETRY_COUNT = 1 ]")
        self.submit("counted", command="echo $SEQUENCE_NUMBER")
        self.submit("budget-consumer", "--project exhausted")
        self.submit("rejected", exit_code=60)
        release.run_cli("cancel", self.submit("canceled-queued", "--hold-until 1h"))
        self.submit("canceled-running", command=build_wait_command("never"))
        self.wait_for_mark("canceled-running")
        release.run_cli("cancel", self.job_ids["canceled-running"])
        release.run_cli("wait", f"{self.job_ids['finished']}-{self.job_ids['canceled-running']}", exit_code=60)
        release.run_cli("rerun", self.job_ids["rerun-once"])
        release.run_cli("mark", self.job_ids["failed"], "4")

    def force_archive_segment(self):
        """The shim archives after 1 MiB of status file. It skips blank lines, so they replace thousands of subjobs."""
        self.release.run_cli("down")
        spool = self.release.home / "spool" / "node1"
        with (spool / "status").open("a") as status_file:
            status_file.write("\n" * 2**20)
        self.release.run_cli("up")
        self.release.run_cli("wait", self.submit("after-restart"))
        wait_until(lambda: any(spool.glob("archive/*.json.gz")), "an archive segment")

    def create_tokens_and_holds(self):
        release = self.release
        for user, options in (("admin1", ["--admin"]), ("user1", []), ("user2", [])):
            self.tokens[user] = release.run_cli("token", "create", user, *options).decode().strip()
        revoked = next(token for token in release.run_json("token", "list") if token["user"] == "user2")
        release.run_cli("token", "revoke", revoked["id"])

        release.start_web_server()
        remote = {"GRIDGATE_URL": release.web_url, "GRIDGATE_TOKEN": self.tokens["user1"]}
        arguments = ("submit", "--name", "token-owned", "--key", "nightly/1", "--hold-until", "1h", "--", "true")
        self.job_ids["token-owned"] = int(release.run_cli(*arguments, environment=remote))
        release.run_cli("hold", self.job_ids["token-owned"], "--until", "30d")

        release.run_cli("hold", self.submit("user-held", "--hold-until 1h"))
        self.submit("child", f"--after {self.job_ids['user-held']}")
        self.submit("time-held", "--hold-until 30d")

    def lose_and_drain_nodes(self):
        release, job_ids = self.release, self.job_ids
        workers = [release.start_node("node2", 2, "remote"), release.start_node("node3", 4, "batch")]
        until_repaired = build_wait_command("repaired")
        self.submit("unknown-uncleared", "--node-group remote --license solver:3 --project limited", until_repaired)
        self.submit("unknown-cleared", "--node-group remote", until_repaired)
        self.submit(
            "retry-pending",
            "--node-group batch --cores 4 --priority 3000 --sweep 1-3 --retries 1",
            f"[ {{}}.$CCP_RETRY_COUNT != 2.0 ] || {{ {build_wait_command('drained')}; exit 1; }}",
        )
        self.wait_for_mark("unknown-uncleared")
        self.wait_for_mark("unknown-cleared")
        self.wait_for_mark("retry-pending", "2")
        release.run_cli("drain", "node3")
        release.open_gate("drained")
        self.wait_for_field("retry-pending", "subjobs", {"NORMAL": 1, "READY": 2})
        release.run_cli("release", f"{job_ids['queued-large']}-{job_ids['queued-smallest']}")

        kill_processes([psutil.Process(worker.pid) for worker in workers])
        self.kill_shim("node2")
        self.kill_shim("node3")

        def recover_job():
            release.run_cli("recover", job_ids["unknown-cleared"], exit_code=None)
            return self.show_job("unknown-cleared")["state"] == "Failed"

        wait_until(recover_job, "recover to declare node2 dead")
        self.wait_for_field("unknown-uncleared", "uncleared", 1)

    def start_running_jobs(self):
        """Commands at the gate `offline` end after the roles are killed, so only the spool has their results."""
        release = self.release
        offline, resume = build_wait_command("offline"), build_wait_command("sweep")
        self.submit(
            "running-sweep",
            "--sweep 1-6 -j 2 --runtime 2h --license viewer:1",
            f"case {{}} in 3|4) {offline};; 5|6) {resume};; esac; echo out {{}}",
        )
        self.submit("ended-offline", command=f"echo before; {offline}; echo after; exit 7")
        self.submit("interrupted", command=f"echo partial; {build_wait_command('repaired')}")
        (release.work_directory / "workflow.xml").write_text(WORKFLOW_XML)
        self.job_ids["workflow"] = int(release.run_cli("submit", "workflow.xml", "--workdir", "."))
        self.submit("release-pending", "--template Cleanup", build_wait_command("release"))
        self.wait_for_field("running-sweep", "subjobs", {"NORMAL": 2, "RUNNING": 2, "READY": 2})
        self.wait_for_mark("workflow", "second")
        for name in ("ended-offline", "interrupted", "release-pending"):
            self.wait_for_mark(name)

    def apply_filter_verdicts(self):
        for name, options in (
            ("license-waiter", "--license solver:2"),
            ("usage-waiter", "--project limited"),
            ("over-budget", "--project exhausted"),
        ):
            self.submit(name, options)
            self.wait_for_reason(name, "filter-hold")
        # The blocker's low priority keeps it from blocking any job but `behind-blocker`.
        for name, verdict, options, reason_code in (
            ("filter-held", 3, "", "filter-hold"),
            ("reserved", 2, "--cores 2", "filter-reserve"),
            ("blocker", 1, "--priority 100", "filter-block"),
        ):
            (self.release.work_directory / "verdicts" / name).write_text(f"{verdict}\n")
            self.submit(name, f"--template Verdict {options}")
            self.wait_for_reason(name, reason_code)
        self.submit("behind-blocker", "--priority 50")
        self.submit("modify-pending", "--template Slow --hold-until 30d")

    def block_filter_calls(self):
        """Leave batches leased, and more work queued behind them."""
        release, job_ids = self.release, self.job_ids
        self.inject_fault("raise-filter-failing")
        self.submit("filter-failing", "--template Unstable")
        self.wait_for_reason("filter-failing", "filter-crash")
        self.wait_for_call("filter-failing", "revert_activation")

        self.inject_fault("block-activation-leased-activation")
        self.submit("activation-leased", "--template Slow --license mesher:1 --priority 1500")
        self.wait_for_call("activation-leased", "activation")

        # Both pass their filters, and then wait for the verdict on `activation-leased`.
        for name, options in (("verdict-passed", ""), ("revert-leased", "--template Cleanup")):
            self.submit(name, f"--priority 1000 {options}")
            self.wait_for_reason(name, "verdicts-ahead")
        self.inject_fault("block-revert-leased-revert_activation")
        release.run_cli("cancel", job_ids["revert-leased"])
        self.wait_for_call("revert-leased", "revert_activation")
        release.open_gate("release")
        self.wait_for_field("release-pending", "state", "Finished")

        self.inject_fault("block-submission-leased-submission")
        for name in ("submission-leased", "submitted"):
            command = build_mark_command(f"{name} run")
            release.spawn_cli("submit", "--name", name, "--template", "Slow", "--", command)
            job_ids[name] = max(job_ids.values()) + 1
            wait_until(lambda: release.run_json("list")[0]["id"] == max(job_ids.values()), f"the job {name}")
        self.wait_for_call("submission-leased", "submission")

        release.spawn_cli("modify", job_ids["modify-pending"], "--priority", "2500")
        # No public interface shows a change that awaits its verdict.
        with connect_to_redis(release) as client:
            key = f"{KEY_PREFIX}:job:{job_ids['modify-pending']}"
            wait_until(lambda: "change" in json.loads(client.hget(key, "record")), "the pending modify")

    def kill_roles(self):
        """Kill everything but Redis, which still has to be read."""
        release = self.release
        roles = [process for process in release.get_supervised_processes() if "-server" not in process.name()]
        kill_processes(roles)
        release.kill_children()

        def count_results():
            return (release.home / "spool" / "node1" / "status").read_text().count('["ended",')

        # Two subjobs of `running-sweep`, and one each of `ended-offline` and `workflow`.
        expected_count = count_results() + 4
        release.open_gate("offline")
        wait_until(lambda: count_results() == expected_count, f"{expected_count} results in the status file")
        self.kill_shim("node1")

    def kill_shim(self, node_name):
        shim = psutil.Process(int((self.release.home / "spool" / node_name / "keeper.lock").read_text()))
        kill_processes([shim, *shim.children(recursive=True)])


def connect_to_redis(release):
    return redis.Redis(unix_socket_path=str(release.redis_socket))


def read_reports(scenario):
    """Return what the release's CLI reports."""
    release = scenario.release
    jobs = {}
    for name, job_id in scenario.job_ids.items():
        jobs[name] = {command: release.run_json(command, job_id) for command in ("show", "subjobs", "history")}
        jobs[name]["logs"] = decode_bytes(release.run_cli("logs", job_id))
    return {
        "jobs": jobs,
        "list": [[job["id"], job["state"]] for job in release.run_json("list")],
        "nodes": release.run_json("nodes"),
        "filters": release.run_json("filter", "list"),
        "templates": release.run_json("template", "list"),
        "status": release.run_json("status", exit_code=None),
        "tokens": release.run_json("token", "list"),
        "token_secrets": scenario.tokens,
    }


def dump_key(client, key):
    entry = {"key": key.decode(), "type": client.type(key).decode()}
    match entry["type"]:
        case "string" if b":results:" in key:
            entry["records"] = list(RESULT_RECORD.iter_unpack(client.get(key)))
        case "string":
            entry["value"] = decode_bytes(client.get(key))
        case "hash":
            entry["value"] = {name.decode(): decode_bytes(value) for name, value in sorted(client.hgetall(key).items())}
        case "list":
            entry["value"] = [decode_bytes(item) for item in client.lrange(key, 0, -1)]
        case "set":
            entry["value"] = sorted(map(decode_bytes, client.smembers(key)))
        case "zset":
            entry["value"] = {member.decode(): score for member, score in client.zrange(key, 0, -1, withscores=True)}
        case other:
            raise ValueError(f"The key {key} has the unsupported type {other}.")
    ttl_ms = client.pttl(key)
    return entry | {"ttl_ms": ttl_ms if ttl_ms > 0 else None}


def format_json(value, depth):
    """Return JSON with one line for each element down to `depth`, which keeps the files small and readable."""
    if not depth or not value or not isinstance(value, dict | list):
        return json.dumps(value, separators=(",", ":"))
    if isinstance(value, list):
        return "[\n" + ",\n".join(format_json(item, depth - 1) for item in value) + "\n]"
    members = (f"{json.dumps(key)}:{format_json(item, depth - 1)}" for key, item in value.items())
    return "{\n" + ",\n".join(members) + "\n}"


def insert_placeholders(text, root):
    text = text.replace(str(root), "@ROOT@").replace(KEY_PREFIX, "@PREFIX@")
    text = text.replace(Path("/proc/sys/kernel/random/boot_id").read_text().strip(), BOOT_ID)
    text = re.sub(rf"(?<=period\\\":){get_month_start(time.time())}\b", "@MONTH_START@", text)
    for word, replacement in ((get_account_name(), "@USER@"), (socket.gethostname(), "host1")):
        # The lookarounds exclude matches inside base64.
        text = re.sub(rf"(?<![\w+/]){re.escape(word)}(?![\w+/=])", replacement, text)
    return text


def write_fixture(scenario):
    release = scenario.release
    with connect_to_redis(release) as client:
        snapshot_time = int(time.time())
        entries = [dump_key(client, key) for key in sorted(client.keys())]
    contents = {
        "manifest.json": format_json({"version": RELEASE_VERSION, "snapshot_time": snapshot_time}, 1) + "\n",
        "redis.json": format_json(entries, 1) + "\n",
        "expected.json": format_json(read_reports(scenario), 3) + "\n",
    }
    for path in (path for pattern in SAVED_FILES for path in release.root.glob(pattern) if path.is_file()):
        name, data = str(path.relative_to(release.root)), path.read_bytes()
        if path.suffix == ".gz":
            name, data = name.removesuffix(".gz"), gzip.decompress(data)
        contents[name] = decode_bytes(data)

    shutil.rmtree(FIXTURE_DIRECTORY, ignore_errors=True)
    for name, text in contents.items():
        target = FIXTURE_DIRECTORY / name
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(encode_text(insert_placeholders(text, release.root)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("released_cli", type=Path, help="the release's gridgate executable")
    cli = [parser.parse_args().released_cli.absolute()]
    environment = {"PATH": SYSTEM_PATH, "GRIDGATE_REDIS_PREFIX": KEY_PREFIX}
    with create_root_directory() as root:
        release = Installation(cli, root, environment)
        version = release.run_cli("--version").decode().split()[-1]
        if version != RELEASE_VERSION:
            parser.error(f"{cli[0]} is version {version}, expected {RELEASE_VERSION}.")
        scenario = Scenario(release)
        scenario.run()
        write_fixture(scenario)


if __name__ == "__main__":
    main()
