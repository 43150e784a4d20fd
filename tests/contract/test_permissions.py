from datetime import UTC, datetime, timedelta

import pytest

from gridgate.errors import Forbidden, NotFound, Refused
from gridgate.model.views import Changes
from gridgate.service import operations
from tests.contract.helpers import build_queued_job

# The arguments that follow `job_id`, if the operation has one. These tables restate the permissions on purpose.
OWNER_OPERATIONS = {
    operations.ReadOutput: (),
    operations.CancelJob: (),
    operations.HoldJob: (),
    operations.ReleaseJob: (),
    operations.ModifyJob: (Changes(name="renamed"),),
    operations.MarkSubjobs: ("0",),
    operations.UpdateLease: ("waiter",),
    operations.CheckRerun: (),
}
ADMIN_OPERATIONS = {
    operations.RecoverJob: (1,),
    operations.ReconcileNodes: (),
    operations.DrainNode: ("node1",),
    operations.ResumeNode: ("node1",),
    operations.ImportTemplate: (b'<JobTemplate Name="Forbidden"/>',),
    operations.ReloadPolicy: (),
    operations.CreateToken: ("user1", True),
    operations.ListTokens: (),
    operations.RevokeToken: ("0123456789ab",),
}


@pytest.mark.parametrize(("role", "table"), [("owner", OWNER_OPERATIONS), ("admin", ADMIN_OPERATIONS)])
def test_the_tables_list_every_restricted_operation(role, table):
    assert {operation for operation in operations.list_operations() if operation.permission.role == role} == set(table)


@pytest.mark.parametrize("operation", OWNER_OPERATIONS)
def test_only_the_owner_and_administrators_change_a_job_or_read_its_output(
    create_client, client, admin, queued_job, operation
):
    request = operation(queued_job.id, *OWNER_OPERATIONS[operation])
    with pytest.raises(Forbidden, match="belongs to user1"):
        create_client("user2").service.call(request)
    assert queued_job.show().state == "Queued"
    for allowed in (client, admin):
        assert isinstance(allowed.service.call(request), operation.get_reply_type())


@pytest.mark.parametrize("operation", ADMIN_OPERATIONS)
def test_administration_is_forbidden_to_other_users(client, operation):
    with pytest.raises(Forbidden, match="Only an administrator"):
        client.service.call(operation(*ADMIN_OPERATIONS[operation]))


def test_other_users_see_a_job_but_not_its_environment_or_key(create_client, client):
    other = create_client("user2")
    job = client.submit(build_queued_job(), key="private")
    assert "secret" in str(client.service.description(job.id))
    assert "secret" not in str(other.service.description(job.id))
    assert other.get(job.id).show().owner == "user1"
    with pytest.raises(NotFound):
        other.get(key="private")


def test_only_administrators_exceed_normal_priority(client, admin, queued_job):
    assert client.submit(build_queued_job(priority=2001)).admitted().reason.code == "credentials"
    assert admin.submit(build_queued_job(priority=2001)).admitted().state == "Queued"
    with pytest.raises(Refused, match="administrator"):
        queued_job.modify(priority=3000)
    admin.get(queued_job.id).modify(priority=3000)
    assert queued_job.modify(name="renamed").priority == 3000


def test_an_owner_cannot_end_an_administrators_hold(admin, queued_job):
    admin.get(queued_job.id).hold()
    with pytest.raises(Forbidden, match="admin1"):
        queued_job.release()
    with pytest.raises(Forbidden, match="admin1"):
        queued_job.hold(datetime.now(UTC) + timedelta(minutes=1))
    assert admin.get(queued_job.id).release().hold_until is None
