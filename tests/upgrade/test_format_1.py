"""The current version opens the state that release 0.1.0 left, and continues its work.

All tests but the last share one upgraded cluster. Each changes only its own jobs, so they pass alone and in any
order. Tests of the initial state read `initial`, which is captured before any job is changed. write_format_1.py
defines the jobs.
"""

import base64
import re
import time
from datetime import datetime
from urllib.error import HTTPError

import pytest

from gridgate import Client, Job, Task
from tests.upgrade.fixture import (
    KEYED_SUBMISSION,
    SYSTEM_PATH,
    Substitutions,
    encode_text,
    get_month_start,
    load_expected,
    read_stored_records,
    restore_home,
    wait_for_redis,
)
from tests.upgrade.installation import CURRENT_CLI, TIMEOUT_SECONDS, Installation, create_root_directory, wait_until

JOB_NAMES = list(load_expected(Substitutions())["jobs"])
RESUMING_JOBS = {
    *("running-sweep", "ended-offline", "interrupted", "workflow"),
    *("submission-leased", "submitted", "modify-pending"),
    *("activation-leased", "verdict-passed", "filter-failing"),
}
"""The jobs whose state changes as soon as the cluster is up."""
JOBS_WITH_OUTPUT = ("finished", "items", "binary-output", "long-output", "counted")
IDENTITY_FIELDS = ("id", "name", "owner", "key", "run", "submitted")
FINAL_SUBJOB_STATES = ("NORMAL", "WARNING", "ERROR", "CANCEL", "NOEXEC", "UNKNOWN")
TIME_FIELDS = ("time", "submitted", "started", "ended", "hold_until", "created")


def select_fields(record, names):
    """Return the named fields, with times as seconds since the epoch. A later version may add other fields."""
    selected = {name: record.get(name) for name in names}
    for name in TIME_FIELDS:
        if selected.get(name):
            selected[name] = datetime.fromisoformat(selected[name]).timestamp()
    return selected


def assert_fields_equal(actual, expected, names=None):
    """Times may differ by the rounding of the fixture's time shift."""
    names = names or list(expected)
    approximate = {
        name: pytest.approx(value, abs=0.002) if isinstance(value, float) else value
        for name, value in select_fields(expected, names).items()
    }
    assert select_fields(actual, names) == approximate


def get_reason_code(job):
    return job["reason"] and job["reason"]["code"]


class UpgradedCluster(Installation):
    def start(self):
        self.substitutions = restore_home(self)
        self.expected = load_expected(self.substitutions)
        self.job_ids = {name: job["show"]["id"] for name, job in self.expected["jobs"].items()}
        self.run_cli("up")
        self.start_web_server()

    def request_as(self, user, path, body=None):
        return self.request_api(self.expected["token_secrets"][user], path, body)

    def get_job(self, name, resource=""):
        return self.request_as("admin1", f"jobs/{self.job_ids[name]}{resource}")

    def get_job_between_evaluations(self, name):
        """Each second the filter of a blocked or reserved job is called again, which briefly changes these fields."""
        expected = self.expected["jobs"][name]["show"]

        def get_matching_job():
            job = self.get_job(name)
            matches = get_reason_code(job) == get_reason_code(expected)
            return matches and job["reserved_cores"] == expected["reserved_cores"] and job

        return wait_until(get_matching_job, f"the stored reason and reserved cores of {name}")

    def get_subjob_fields(self, name, *fields):
        return [tuple(subjob[field] for field in fields) for subjob in self.get_job(name, "/subjobs")]

    def read_output(self, name, stream="stdout"):
        chunks, page = [], {"cursor": 0, "more": True}
        while page["more"]:
            page = self.get_job(name, f"/output?cursor={page['cursor']}")
            chunks += page["chunks"]
        return b"".join(base64.b64decode(chunk["data"]) for chunk in chunks if chunk["stream"] == stream)

    def get_booked_count(self, license_name):
        """The `licenses` filter publishes a note that begins with the number of booked tokens."""
        notes = next(each["notes"] for each in self.request_as("admin1", "filters") if each["name"] == "licenses")
        return int(re.search(r"\d+", notes[license_name])[0])

    def submit_job(self, name, command="true", **options):
        task = Task(f"echo {name} run >> marks; {command}", workdir=self.work_directory)
        client = Client(f"unix://{self.redis_socket}")
        self.job_ids[name] = client.submit(Job(name=name, tasks=[task], **options)).id

    def wait_for_state(self, name, state):
        wait_until(lambda: self.get_job(name)["state"] == state, f"{name} to be {state}")

    def wait_for_reason(self, name, code):
        wait_until(lambda: get_reason_code(self.get_job(name)) == code, f"the reason {code} of {name}")

    def assert_runs_once(self, *names):
        for name in names:
            self.wait_for_state(name, "Finished")
            assert self.read_marks(name) == ["run"], name

    def rerun_job(self, name):
        self.run_cli("rerun", self.job_ids[name])


@pytest.fixture(scope="module")
def started_cluster():
    with create_root_directory() as root:
        cluster = UpgradedCluster(CURRENT_CLI, root)
        try:
            cluster.start()
            yield cluster
        finally:
            cluster.kill_children()


@pytest.fixture(scope="module")
def initial(started_cluster):
    """What the upgraded cluster reports before any test changes it."""
    cluster = started_cluster
    shown = cluster.run_json("show", ",".join(map(str, cluster.job_ids.values())))
    shown = dict(zip(cluster.job_ids, shown, strict=True))
    for name in ("blocker", "behind-blocker", "reserved"):
        shown[name] = cluster.get_job_between_evaluations(name)
    return {
        "jobs": {
            name: {
                "show": job,
                "subjobs": cluster.get_job(name, "/subjobs"),
                "history": cluster.get_job(name, "/history"),
                "marks": cluster.read_marks(name),
            }
            for name, job in shown.items()
        },
        "list": cluster.run_json("list"),
        "nodes": cluster.run_json("nodes"),
        "filters": cluster.run_json("filter", "list"),
        "templates": cluster.run_json("template", "list"),
        "logs": {name: cluster.run_cli("logs", cluster.job_ids[name]) for name in JOBS_WITH_OUTPUT},
    }


@pytest.fixture
def cluster(started_cluster, initial):
    yield started_cluster
    # pytest shows this only for a failed test.
    for path in sorted(started_cluster.home.glob("logs/*.log")):
        print(f"--- {path}", *path.read_text(errors="replace").splitlines()[-20:], sep="\n")


@pytest.mark.parametrize("name", JOB_NAMES)
def test_job_is_preserved(cluster, initial, name):
    actual, expected = initial["jobs"][name], cluster.expected["jobs"][name]
    if name in RESUMING_JOBS:
        assert_fields_equal(actual["show"], expected["show"], IDENTITY_FIELDS)
    else:
        # `next_look` advances, and the text of a reason may be generated by the current version.
        fields = set(expected["show"]) - {"next_look", "reason"}
        assert_fields_equal(actual["show"], expected["show"], fields)
        assert get_reason_code(actual["show"]) == get_reason_code(expected["show"])
        assert len(actual["subjobs"]) == len(expected["subjobs"])

    subjobs = {subjob["ordinal"]: subjob for subjob in actual["subjobs"]}
    for subjob in expected["subjobs"]:
        if name not in RESUMING_JOBS or subjob["state"] in FINAL_SUBJOB_STATES:
            assert_fields_equal(subjobs[subjob["ordinal"]], subjob)

    # New events may follow, or be folded into the repeat count of a stored event.
    assert len(actual["history"]) >= len(expected["history"])
    for event, stored in zip(actual["history"], expected["history"], strict=False):
        assert_fields_equal(event, stored, ("time", "kind", "text", "filter", "result"))
        assert event.get("repeats", 1) >= stored.get("repeats", 1)


def test_list_has_every_job(cluster, initial):
    assert [job["id"] for job in initial["list"]] == [job_id for job_id, _ in cluster.expected["list"]]
    states = dict(cluster.expected["list"])
    for job in initial["list"]:
        assert job["name"] in RESUMING_JOBS or job["state"] == states[job["id"]], job["name"]


def test_list_filters_by_state_and_owner(cluster):
    canceled = {job_id for job_id, state in cluster.expected["list"] if state == "Canceled"}
    assert {job["id"] for job in cluster.run_json("list", "--state", "Canceled")} == canceled
    assert [job["id"] for job in cluster.run_json("list", "--owner", "user1")] == [cluster.job_ids["token-owned"]]


@pytest.mark.parametrize("name", JOBS_WITH_OUTPUT)
def test_output_is_preserved(cluster, initial, name):
    expected = encode_text(cluster.expected["jobs"][name]["logs"])
    assert expected
    assert initial["logs"][name] == expected


def test_stderr_is_preserved(cluster):
    assert sorted(cluster.read_output("finished", "stderr").splitlines()) == [b"error 1", b"error 2", b"error 3"]


def test_long_output_stays_at_the_path_that_the_logs_name(cluster, initial):
    path = re.search(re.escape(str(cluster.home)) + r"\S+\.stdout", initial["logs"]["long-output"].decode())[0]
    with open(path) as output_file:
        assert output_file.read() == "".join(f"{number}\n" for number in range(1, 601))


def test_nodes_are_preserved(cluster, initial):
    for node, expected in zip(initial["nodes"], cluster.expected["nodes"], strict=True):
        assert_fields_equal(node, expected, ("name", "state", "cores", "sockets", "gpus", "memory"))
        assert node["groups"] == expected["groups"]


def test_policy_and_filter_statistics_are_preserved(cluster, initial):
    for template, expected in zip(initial["templates"], cluster.expected["templates"], strict=True):
        for field in ("name", "submission_filters", "activation_filters"):
            assert template[field] == expected[field]
    for entry, expected in zip(initial["filters"], cluster.expected["filters"], strict=True):
        assert_fields_equal(entry, expected, ("name", "kind", "enforce"))
        for result, count in expected["results"].items():
            assert entry["results"][result] >= count, (entry["name"], result)


def test_tokens_are_preserved(cluster):
    for token, expected in zip(cluster.run_json("token", "list"), cluster.expected["tokens"], strict=True):
        assert_fields_equal(token, expected)
    assert_fields_equal(cluster.request_as("admin1", "whoami"), {"name": "admin1", "admin": True})
    assert_fields_equal(cluster.request_as("user1", "whoami"), {"name": "user1", "admin": False})
    with pytest.raises(HTTPError) as revoked:
        cluster.request_as("user2", "whoami")
    with revoked.value as response:
        assert response.status == 401


def test_keys_name_the_same_jobs_for_each_owner(cluster):
    assert cluster.run_json("show", "key:nightly/1")["id"] == cluster.job_ids["finished"]
    assert cluster.request_as("user1", "jobs/last")["id"] == cluster.job_ids["token-owned"]
    remote = {"GRIDGATE_URL": cluster.web_url, "GRIDGATE_TOKEN": cluster.expected["token_secrets"]["user1"]}
    assert cluster.run_json("show", "key:nightly/1", environment=remote)["id"] == cluster.job_ids["token-owned"]


def test_resubmission_with_a_key_returns_the_stored_job(cluster):
    """The description must still count as the same, or a cron job's retry would fail after the upgrade."""
    assert int(cluster.run_cli(*KEYED_SUBMISSION, environment={"PATH": SYSTEM_PATH})) == cluster.job_ids["keyed"]
    assert cluster.get_subjob_fields("keyed", "state", "attempt") == [("NORMAL", 1)] * 2
    cluster.run_cli(*KEYED_SUBMISSION[:-1], "false", environment={"PATH": SYSTEM_PATH}, exit_code=2)


def test_owner_cannot_release_an_administrators_hold(cluster):
    with pytest.raises(HTTPError) as refused:
        cluster.request_as("user1", f"jobs/{cluster.job_ids['token-owned']}/release", {})
    with refused.value as response:
        assert response.status == 403
    assert get_reason_code(cluster.get_job("token-owned")) == "held"


def test_job_ids_and_filter_state_continue(cluster):
    cluster.submit_job("counted-again", "echo $SEQUENCE_NUMBER")
    cluster.assert_runs_once("counted-again")
    assert cluster.job_ids["counted-again"] > max(job_id for job_id, _ in cluster.expected["list"])
    assert cluster.read_output("counted-again") == b"2\n"


def test_released_jobs_and_their_children_run(cluster):
    names = ("user-held", "time-held", "child")
    assert not any(map(cluster.read_marks, names))
    cluster.run_cli("release", f"{cluster.job_ids['user-held']},{cluster.job_ids['time-held']}")
    cluster.assert_runs_once(*names)
    parent, child = (select_fields(cluster.get_job(name), ("started", "ended")) for name in ("user-held", "child"))
    assert child["started"] >= parent["ended"]


def test_jobs_start_when_their_filter_allows_it(cluster):
    names = ("filter-held", "reserved", "blocker", "behind-blocker")
    assert not any(map(cluster.read_marks, names))
    for name in ("filter-held", "reserved"):
        (cluster.work_directory / "verdicts" / name).write_text("0\n")
    cluster.run_cli("release", cluster.job_ids["filter-held"])
    cluster.assert_runs_once("filter-held", "reserved")
    assert cluster.get_job("behind-blocker")["state"] == "Queued"
    (cluster.work_directory / "verdicts" / "blocker").write_text("0\n")
    cluster.assert_runs_once("blocker", "behind-blocker")


def test_drained_node_resumes_with_retries_and_in_small_first_order(cluster):
    def get_node():
        return next(node for node in cluster.request_as("admin1", "nodes") if node["name"] == "node3")

    last_seen = get_node()["last_seen"]
    cluster.start_node("node3", 4, "batch")
    wait_until(lambda: get_node()["last_seen"] != last_seen, "node3 to join")
    assert get_node()["state"] == "draining"
    cluster.run_cli("resume", "node3")

    order = ["queued-smallest", "queued-small", "queued-medium", "queued-large"]
    cluster.assert_runs_once(*order)
    assert cluster.read_marks("order") == order
    cluster.wait_for_state("retry-pending", "Finished")
    assert sorted(cluster.read_marks("retry-pending")) == ["1", "2", "2", "3"]
    assert cluster.get_subjob_fields("retry-pending", "attempt") == [(1,), (2,), (1,)]


def test_running_sweep_continues_and_returns_its_license(cluster):
    wait_until(lambda: len(cluster.read_marks("running-sweep")) >= 6, "the last subjobs of running-sweep")
    assert cluster.get_booked_count("viewer") == 1
    cluster.open_gate("sweep")
    cluster.wait_for_state("running-sweep", "Finished")
    assert sorted(cluster.read_marks("running-sweep")) == list("123456")
    assert cluster.get_subjob_fields("running-sweep", "state", "attempt") == [("NORMAL", 1)] * 6
    assert sorted(cluster.read_output("running-sweep").splitlines()) == [b"out %d" % index for index in range(1, 7)]
    wait_until(lambda: cluster.get_booked_count("viewer") == 0, "the release of the licence viewer")


def test_workflow_continues_in_dependency_order(cluster):
    cluster.open_gate("workflow")
    cluster.wait_for_state("workflow", "Finished")
    assert cluster.read_marks("workflow") == ["prep", "start", "first", "second", "third", "end", "release"]


def test_result_in_the_status_file_is_reported(cluster):
    cluster.wait_for_state("ended-offline", "Failed")
    assert cluster.get_subjob_fields("ended-offline", "state", "exit_code", "attempt") == [("ERROR", 7, 1)]
    assert cluster.read_output("ended-offline") == b"before\nafter\n"
    assert cluster.read_marks("ended-offline") == ["run"]


def test_command_lost_in_the_reboot_runs_again_only_on_rerun(cluster):
    cluster.wait_for_state("interrupted", "Failed")
    assert cluster.get_subjob_fields("interrupted", "state", "cleared") == [("UNKNOWN", True)]
    assert cluster.read_output("interrupted") == b"partial\n"
    assert cluster.read_marks("interrupted") == ["run"]
    cluster.open_gate("repaired")
    cluster.rerun_job("interrupted")
    assert cluster.read_marks("interrupted") == ["run", "run"]


def test_rerun_runs_only_failed_and_marked_subjobs(cluster):
    cluster.open_gate("repaired")
    cluster.rerun_job("failed")
    assert sorted(cluster.read_marks("failed")) == ["1", "2", "2", "3", "4", "4"]
    assert cluster.get_subjob_fields("failed", "attempt") == [(1,), (2,), (1,), (2,)]
    assert cluster.get_job("failed")["run"] == 2


def test_bookings_of_a_lost_job_count_until_recover(cluster):
    """`unknown-uncleared` holds 3 of the 4 solver tokens, and the one job slot of the project `limited`."""
    cluster.submit_job("new-license-waiter", licenses={"solver": 2})
    cluster.submit_job("new-usage-waiter", project="limited")
    waiters = ("license-waiter", "usage-waiter", "new-license-waiter", "new-usage-waiter")
    for name in waiters:
        cluster.wait_for_reason(name, "filter-hold")
    # One token is free, but it is saved for the first job in the waiting line.
    cluster.submit_job("small-license-waiter", licenses={"solver": 1})
    cluster.wait_for_reason("small-license-waiter", "filter-hold")
    assert cluster.get_booked_count("solver") == 3

    cluster.run_cli("recover", cluster.job_ids["unknown-uncleared"])
    cluster.wait_for_state("unknown-uncleared", "Failed")
    assert cluster.get_subjob_fields("unknown-uncleared", "state", "cleared") == [("UNKNOWN", True)]
    cluster.assert_runs_once(*waiters, "small-license-waiter")
    wait_until(lambda: cluster.get_booked_count("solver") == 0, "the release of the licence solver")
    assert cluster.read_marks("unknown-uncleared") == ["run"]


def test_cleared_subjob_reruns_on_another_node(cluster):
    assert cluster.read_marks("unknown-cleared") == ["run"]
    cluster.open_gate("repaired")
    cluster.start_node("node4", 1, "remote")
    cluster.rerun_job("unknown-cleared")
    assert cluster.get_subjob_fields("unknown-cleared", "state", "attempt", "node") == [("NORMAL", 2, "node4")]
    assert cluster.read_marks("unknown-cleared") == ["run", "run"]


def test_used_budget_still_counts(cluster):
    if get_month_start(cluster.substitutions.snapshot_time) != get_month_start(time.time() + TIMEOUT_SECONDS):
        pytest.skip("The monthly budget resets during this test.")
    cluster.submit_job("new-over-budget", project="exhausted")
    cluster.wait_for_reason("new-over-budget", "filter-hold")
    assert not cluster.read_marks("new-over-budget")


def wait_for_call(cluster, name, call):
    wait_until(lambda: call in cluster.read_filter_calls(name), f"the filter call {call} for {name}")


@pytest.mark.parametrize("name, action", [("submission-leased", "submission"), ("activation-leased", "activation")])
def test_leased_batch_is_reverted_and_evaluated_again(cluster, name, action):
    cluster.assert_runs_once(name)
    leased_id, new_id = (number for called, number in cluster.read_filter_calls(name) if called == action)
    assert new_id > leased_id
    wait_for_call(cluster, name, (f"revert_{action}", leased_id))
    assert (f"revert_{action}", new_id) not in cluster.read_filter_calls(name)


def test_license_booked_by_a_leased_batch_is_returned(cluster):
    cluster.wait_for_state("activation-leased", "Finished")
    cluster.submit_job("mesher-user", licenses={"mesher": 1})
    cluster.assert_runs_once("mesher-user")
    wait_until(lambda: cluster.get_booked_count("mesher") == 0, "the release of the licence mesher")


def test_jobs_behind_leased_batches_run(cluster):
    cluster.assert_runs_once("submitted", "verdict-passed")


def test_pending_modify_is_applied(cluster):
    wait_until(lambda: cluster.get_job("modify-pending")["priority"] == 2500, "the priority of modify-pending")
    assert_fields_equal(
        cluster.get_job("modify-pending"), cluster.expected["jobs"]["modify-pending"]["show"], ("state", "hold_until")
    )


def test_pending_release_is_delivered(cluster):
    evaluation_id = dict(cluster.read_filter_calls("release-pending"))["activation"]
    wait_for_call(cluster, "release-pending", ("release", evaluation_id))
    assert cluster.read_marks("release-pending") == ["run"]


@pytest.mark.parametrize("name", ["revert-leased", "filter-failing"])
def test_unanswered_revert_is_delivered_again(cluster, name):
    stored_calls = read_stored_records("calls", name)
    unanswered = {line for line in stored_calls if line.startswith("revert_activation ")}
    assert unanswered
    wait_until(
        lambda: unanswered <= set(cluster.read_records("calls", name)[len(stored_calls) :]), f"the reverts of {name}"
    )


def test_job_of_a_failing_filter_runs_once_the_filter_answers(cluster):
    cluster.assert_runs_once("filter-failing")


def test_no_stored_job_ran_unasked(initial):
    for name in set(JOB_NAMES) - RESUMING_JOBS:
        assert initial["jobs"][name]["marks"] == read_stored_records("marks", name), name


def test_control_worker_starts_with_the_saved_policy():
    """Roles that `serve` starts reload nothing, so run/policy.json must still match the digest in Redis."""
    with create_root_directory() as root:
        current = Installation(CURRENT_CLI, root, {"GRIDGATE_REDIS_PREFIX": "site1"})
        job_id = load_expected(restore_home(current, "site1"))["jobs"]["submitted"]["show"]["id"]
        (current.home / "filters" / "site_filters.py").write_text("raise ImportError('this edit was not reloaded')\n")
        try:
            current.spawn_cli("serve", "redis")
            wait_for_redis(current)
            current.spawn_cli("serve", "control")
            current.spawn_cli("serve", "beat")
            wait_until(lambda: current.read_filter_calls("submitted"), "the saved submission filter to be called")
            wait_until(lambda: current.run_json("show", job_id)["state"] in ("Queued", "Running"), "the admission")
        finally:
            current.kill_children()
