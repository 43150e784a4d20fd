"""The result of each operation. `covers` records which operations a test exercises, and checks that it does."""

import os
from datetime import UTC, datetime, timedelta

import pytest

from gridgate import Job, Task
from gridgate.client.http import HttpService
from gridgate.errors import Conflict, KeyConflict, NotFound
from gridgate.service import operations
from gridgate.service.direct import DirectService
from tests.contract.helpers import build_queued_job
from tests.harness import wait_until

covered_operations = set()


def covers(*operation_types):
    covered_operations.update(operation_types)
    return pytest.mark.parametrize("expected_operations", [set(operation_types)], ids=["covers"])


@pytest.fixture
def executed_operations(transport, monkeypatch):
    service_type = HttpService if transport == "http" else DirectService
    execute, executed = service_type._execute, set()

    def record_request(service, request):
        executed.add(type(request))
        return execute(service, request)

    monkeypatch.setattr(service_type, "_execute", record_request)
    return executed


@pytest.fixture
def coverage(expected_operations, executed_operations):
    yield
    assert expected_operations <= executed_operations


def test_every_declared_operation_is_covered():
    assert covered_operations == set(operations.list_operations())


@covers(operations.SubmitJobs, operations.FindJob, operations.GetJob)
def test_a_key_identifies_one_job(coverage, client):
    key = f"a/b %20?é {os.urandom(4).hex()}"
    first, second = (client.submit(build_queued_job(), key) for _ in range(2))
    assert (first.created, second.created) == (True, False)
    assert {second.id, client.get(key=key).id, client.get("last").id, client.get(first.id).id} == {first.id}
    assert (first.show().key, first.show().owner) == (key, "user1")
    with pytest.raises(KeyConflict):
        client.submit(build_queued_job(name="other"), key)
    with pytest.raises(NotFound):
        client.get(10**12)


@covers(operations.ListJobs)
def test_list_jobs_filters_and_reads_several_pages(coverage, create_client, transport):
    owner = f"lister-{transport}"
    client = create_client(owner)
    # A job with an unknown template fails at admission, so it leaves nothing in the queue.
    handles = client.submit_many([Job(tasks=[Task("true")], template="Absent")] * 1100)
    ids = [job.id for job in reversed(client.wait(handles, 60))]
    assert [job.id for job in client.service.list_jobs(owner=owner, limit=5000)] == ids
    assert [job.id for job in client.service.list_jobs(["Failed"], owner, ids[9], 1001)] == ids[10:1011]
    assert client.service.list_jobs(["Queued", "Running"], owner) == []
    assert [job.id for job in client.service.watch(ids, "ended", 10)] == ids


@covers(operations.ListSubjobs)
def test_subjobs_filters_and_reads_several_pages(coverage, client):
    job = client.submit(Job(tasks=[Task("true", sweep=range(2500))], node_groups=["absent"]))
    job.admitted()
    assert [subjob.index for subjob in client.service.subjobs(job.id, None, 5, 2001)] == list(range(5, 2006))
    assert (len(job.subjobs("ready")), job.subjobs("ERROR")) == (2500, [])


@covers(operations.WatchJobs, operations.ReadOutput, operations.GetHistory)
def test_a_finished_job_has_output_and_history(coverage, create_client, server):
    client = create_client(server.local_user)
    job = client.submit(Job(tasks=[Task(r"printf '\377%s' {}", each=["é", "b"], workdir="/")]))
    assert job.wait(60).state == "Finished"
    assert sorted(chunk.data for chunk in job.output()) == [b"\xffb", b"\xff\xc3\xa9"]
    assert [chunk.data for chunk in job.output(index=2, task=1)] == [b"\xffb"]
    assert client.service.output(job.id, 10**13).chunks == []
    kinds = [event.kind for event in job.history()]
    assert kinds[0] == "submitted" and "ended" in kinds


@covers(operations.WatchJobs)
def test_watch_returns_the_current_state_after_the_timeout(coverage, client, queued_job):
    assert [job.state for job in client.service.watch([queued_job.id], "ended", 0.1)] == ["Queued"]


@covers(operations.GetDescription, operations.ExplainWait, operations.ListQueueFront)
def test_a_queued_job_is_described_and_explained(coverage, client, queued_job):
    description = client.service.description(queued_job.id)
    assert (description.id, description.tasks[0].sweep) == (queued_job.id, range(3))
    assert "absent" in queued_job.why()[0].text
    assert queued_job.id in [job.id for job in client.service.front_of_queue(1000)]


@covers(operations.HoldJob, operations.ReleaseJob, operations.CancelJob)
def test_hold_release_and_cancel_change_the_job(coverage, queued_job):
    local_time = datetime.now().replace(microsecond=0) + timedelta(hours=1)
    assert queued_job.hold(local_time).hold_until == local_time.astimezone(UTC)
    assert queued_job.release().hold_until is None
    assert queued_job.cancel().state == "Canceled"
    with pytest.raises(Conflict):
        queued_job.hold()


@covers(operations.CancelJobs)
def test_cancel_many_reports_the_outcome_for_each_job(coverage, create_client, client, queued_job):
    foreign_job = create_client("user2").submit(build_queued_job())
    finished_job = client.submit(Job(tasks=[Task("true", workdir="/")]))
    finished_job.wait(30)
    outcomes = client.service.cancel_many([foreign_job.id, 10**12, finished_job.id, queued_job.id])
    assert [outcome.error for outcome in outcomes] == ["Forbidden", "NotFound", "Conflict", None]
    assert (outcomes[-1].job.state, foreign_job.admitted().state) == ("Canceled", "Queued")


@covers(operations.ModifyJob)
def test_modify_changes_only_the_given_fields(coverage, client, queued_job):
    assert queued_job.modify(name="renamed", runtime=60).name == "renamed"
    view = queued_job.modify(priority=10, runtime=None)
    assert (view.name, view.priority, client.service.description(view.id).runtime) == ("renamed", 10, None)


@covers(operations.MarkSubjobs, operations.CheckRerun)
def test_rerun_runs_the_marked_subjobs(coverage, create_client, server):
    client = create_client(server.local_user)
    job = client.submit(Job(tasks=[Task("true", sweep=range(4), workdir="/")]))
    job.wait(60, attend=True)
    assert (job.mark("0-2"), job.mark("1", unset=True)) == (3, 1)
    assert job.rerun(dry_run=True).subjobs == 2
    assert job.rerun().rerun.run == 2
    assert [subjob.attempt for subjob in job.subjobs()] == [2, 1, 2, 1]


@covers(operations.UpdateLease)
def test_only_one_waiter_holds_the_lease(coverage, client, queued_job):
    attend = client.service.attend
    assert (attend(queued_job.id, "first"), attend(queued_job.id, "second")) == (True, False)
    assert (attend(queued_job.id, "first", "gone"), attend(queued_job.id, "second")) == (True, True)


@covers(operations.RecoverJob, operations.ReconcileNodes)
def test_recover_changes_nothing_on_a_healthy_cluster(coverage, admin, queued_job):
    assert (admin.service.recover(), admin.service.recover(queued_job.id)) == (0, 0)
    with pytest.raises(NotFound):
        admin.service.recover(10**12)


@covers(operations.ListNodes, operations.DrainNode, operations.ResumeNode, operations.GetStatus)
def test_a_drained_node_is_not_a_problem(coverage, admin):
    service = admin.service
    drained = service.drain("node1")
    try:
        wait_until(lambda: service.nodes()[0].reason_code == "node-drained")
        # Other tests leave jobs in the queue, which no node can now take.
        wait_until(lambda: service.status().problem_codes in ([], ["no-online-node"]))
    finally:
        resumed = service.resume("node1")
    assert (drained.state, resumed.state) == ("draining", "online")
    with pytest.raises(NotFound, match="absent"):
        service.drain("absent")


@covers(operations.GetUsage, operations.ListFilters)
def test_usage_and_filters_describe_the_cluster(coverage, client):
    assert wait_until(client.service.usage)[-1].time <= datetime.now(UTC)
    assert [(view.name, view.used_by) for view in client.service.filters()] == [("licenses", ["cluster activation"])]


@covers(operations.ImportTemplate, operations.ListTemplates, operations.ReloadPolicy)
def test_an_imported_template_joins_the_active_policy(coverage, admin, transport):
    service = admin.service
    previous_digest = service.status().policy
    imported = service.import_template("<JobTemplate/>".encode("utf-16"), transport)
    assert imported.name == transport and imported in service.templates()
    assert service.reload() == service.status().policy != previous_digest


@covers(operations.GetCaller, operations.CreateToken, operations.ListTokens, operations.RevokeToken)
def test_a_token_is_revoked_by_its_id_or_by_itself(coverage, admin, server):
    service = admin.service
    assert (service.whoami().name, service.whoami().admin) == ("admin1", True)
    first, second = service.create_token("temporary"), service.create_token("temporary", admin=True)
    views = [view for view in service.tokens() if view.user == "temporary"]
    assert [view.admin for view in views] == [False, True]
    service.revoke_token(views[0].id)
    service.revoke_token(second)
    assert [server.cluster.service.authenticate(token) for token in (first, second)] == [None, None]
    with pytest.raises(NotFound) as error:
        service.revoke_token(second)
    assert second not in str(error.value)
