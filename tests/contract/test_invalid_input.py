"""Bad arguments raise the same InvalidInput on both transports, and it names the parameter and the value."""

import inspect
import math
from datetime import UTC, datetime
from pathlib import Path

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from gridgate import Client, Job, JobHandle, Task
from gridgate.errors import GridgateError, InvalidInput
from gridgate.model.text import quote_value
from gridgate.model.views import Changes
from gridgate.service.interface import Service
from tests.contract.helpers import build_queued_job, connect_client

ABSENT_JOB_ID = 10**12
VALID_ARGUMENTS = {
    "job_id": ABSENT_JOB_ID,
    "job_ids": [ABSENT_JOB_ID],
    "jobs": [],
    "keys": [],
    "job": build_queued_job(),
    "reference": "last",
    "until": "ended",
    "timeout": 0,
    "changes": Changes(name="renamed"),
    "subjobs": "0",
    "waiter": "waiter",
    "node": "absent",
    "xml": b"<JobTemplate/>",
    "user": "user3",
    "token_id": "absent",
}
ALWAYS_INVALID = [-(2**70), 2**70, math.nan, -math.inf, "a\0b", "\ud800", 1j, {"a": 1}, Path("/")]
INVALID_BY_PARAMETER = {
    "job_id cursor start before task watched_run limit": [-1, 10**13 + 2**63, True, 1.0, "1"],
    "id": [-1, 10**14, True, 1.0],
    "index": [True, 1.0, "1", 2**62 + 1],
    "timeout": [-1, True, "1"],
    "unset everything dry_run admin attend wait": [0, 1, "yes", None],
    "owner name node user token_id reference waiter key": [1, True, b"x", "x" * 1000],
    "node token_id": ["", "..", "a/b", "a%2Fb"],
    "state leave until": ["bogus", 1, True],
    "states job_ids jobs keys": ["text", 1, range(10**30)],
    "states job_ids": [["bogus"], [-1], [None], [True]],
    "xml": ["<JobTemplate/>", None],
    "subjobs": [1, None],
    "on_progress changes job request": [1, "text"],
}


def list_parameters():
    for owner in (Service, JobHandle, Client):
        for name, method in inspect.getmembers(owner, inspect.isfunction):
            if not name.startswith("_"):
                for parameter in list(inspect.signature(method).parameters.values())[1:]:
                    if parameter.kind != parameter.VAR_KEYWORD:
                        yield owner.__name__, name, parameter.name


PARAMETERS = list(list_parameters())


@pytest.fixture(scope="module")
def clients(server):
    return [connect_client(server, transport, "admin1", admin=True) for transport in ("direct", "http")]


def call_method(client, owner, method_name, parameter, value):
    """Call a method with `value` for `parameter`, and valid values for its other required parameters."""
    targets = {"Service": client.service, "JobHandle": JobHandle(client.service, ABSENT_JOB_ID), "Client": client}
    method = getattr(targets[owner], method_name)
    arguments = {
        name: VALID_ARGUMENTS[name]
        for name, declared in inspect.signature(method).parameters.items()
        if name != parameter and declared.default is declared.empty and declared.kind != declared.VAR_KEYWORD
    }
    return method(**arguments | {parameter: value})


def get_common_error(clients, action):
    """Return the message of the InvalidInput that `action` raises, which must be the same for all clients."""
    messages = set()
    for client in clients:
        with pytest.raises(InvalidInput) as error:
            action(client)
        assert type(error.value) is InvalidInput
        messages.add(str(error.value))
    assert len(messages) == 1
    return messages.pop()


@pytest.mark.parametrize(("owner", "method", "parameter"), PARAMETERS)
def test_every_parameter_rejects_bad_values(clients, owner, method, parameter):
    specific = [
        value for names, values in INVALID_BY_PARAMETER.items() if parameter in names.split() for value in values
    ]
    assert specific, f"INVALID_BY_PARAMETER lacks {parameter}"
    for value in [*ALWAYS_INVALID, *specific]:
        message = get_common_error(clients, lambda client: call_method(client, owner, method, parameter, value))  # noqa: B023
        assert message.startswith(f"Invalid {parameter} {quote_value(value)}: ")


@pytest.mark.parametrize("field", Changes.__struct_fields__)
def test_modify_rejects_bad_values(clients, field):
    for value in [*ALWAYS_INVALID, True, -1, [1], {"a": "b"}]:
        if (field, value) != ("licenses", {"a": 1}):
            message = get_common_error(clients, lambda client: call_method(client, "JobHandle", "modify", field, value))  # noqa: B023
            assert field in message and repr(value) in message


@pytest.mark.parametrize(
    ("action", "expected"),
    [
        (lambda job: job.modify(colour="red"), "Invalid colour 'red'"),
        (lambda job: job.modify(), "nothing to change"),
        (lambda job: job.hold(datetime.min), "Invalid until"),
        (lambda job: job.hold(datetime(2000, 1, 1, tzinfo=UTC)), "in the future"),
        (lambda job: job.mark("x"), "Invalid subjobs 'x'"),
        (lambda job: job.subjobs("bogus"), "expected one of READY, RUNNING"),
        (lambda job: list(job.output(task=5)), "no task 5"),
        (lambda job: job.output(index=10**5000), "Invalid index (a very large int)"),
    ],
)
def test_arguments_that_do_not_fit_the_job_are_named(clients, action, expected):
    job_id = clients[0].submit(build_queued_job()).id
    assert expected in get_common_error(clients, lambda client: action(client.get(job_id)))


@pytest.mark.parametrize(
    ("job", "expected"),
    [
        (Job(tasks=[{"command_line": "true"}]), "job.tasks[0] {'command_line': 'true'}"),
        (Job(tasks=[Task(5)]), "job.tasks[0].command_line 5"),
        (Job(tasks=[Task("a\0")]), r"job.tasks[0].command_line 'a\x00'"),
        (Job(tasks=[Task("true")], hold_until="2030-01-01T00:00:00Z"), "job.hold_until '2030"),
        (Job(tasks=[Task("true")], priority=True), "job.priority True"),
    ],
)
def test_a_job_field_of_the_wrong_type_is_named(clients, job, expected):
    assert expected in get_common_error(clients, lambda client: client.submit(job))


@pytest.mark.parametrize("arguments", [{"url": 1}, {"url": "http://a\0"}, {"token": b"x"}, {"settings": "home"}])
def test_the_client_rejects_bad_arguments(arguments):
    with pytest.raises(InvalidInput, match=f"Invalid {next(iter(arguments))} "):
        Client(**arguments)


def test_a_negative_output_cursor_leaves_redis_responsive(client, queued_job):
    with pytest.raises(InvalidInput, match="Invalid cursor -1"):
        client.service.output(queued_job.id, -1)
    assert client.service.output(queued_job.id).chunks == []


scalars = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(st.characters(exclude_categories=()))
    | st.binary(max_size=8)
    | st.datetimes(timezones=st.none() | st.just(UTC))
    | st.sampled_from([*ALWAYS_INVALID, 10**13, 2**62, 2**63 - 1, "", "last", "key:", "1:", range(3)])
)
values = scalars | st.lists(scalars, max_size=3) | st.dictionaries(st.text(max_size=3), scalars, max_size=2)


def get_outcomes(clients, action):
    """Return, for each client, the type of the GridgateError that `action` raises, or None. Other errors propagate."""
    outcomes = []
    for client in clients:
        try:
            action(client)
            outcomes.append(None)
        except GridgateError as error:
            outcomes.append(type(error))
    return outcomes


# Left out are the methods that, given valid values, wait for an arbitrary job or change the shared cluster.
FUZZED_PARAMETERS = [
    (owner, method, parameter)
    for owner, method, parameter in PARAMETERS
    if method != "import_template"
    and (parameter != "job_id" or method in ("show", "description", "history", "output", "subjobs", "why"))
    and (owner, method, parameter) != ("Client", "wait", "jobs")
]


@seed(1)
@settings(max_examples=1000, deadline=None, database=None)
@given(target=st.sampled_from(FUZZED_PARAMETERS), value=values)
def test_any_argument_gives_the_same_outcome_on_both_transports(clients, target, value):
    direct, http = get_outcomes(clients, lambda client: call_method(client, *target, value))
    assert direct == http and (direct is None or issubclass(direct, InvalidInput))


@seed(1)
@settings(max_examples=500, deadline=None, database=None)
@given(
    target=st.sampled_from(
        [("job", field) for field in Job.__struct_fields__] + [("task", field) for field in Task.__struct_fields__]
    ),
    value=values,
)
def test_any_job_field_gives_the_same_outcome_on_both_transports(clients, target, value):
    # The job fails at admission, or waits for a node group that does not exist, so no generated command runs.
    job = replace(build_queued_job(), template="Absent")
    part, field = target
    setattr(job if part == "job" else job.tasks[0], field, value)
    direct, http = get_outcomes(clients, lambda client: client.submit(job))
    assert direct == http and direct in (None, InvalidInput)
