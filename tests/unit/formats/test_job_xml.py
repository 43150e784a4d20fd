import os
import re
import subprocess
import sys
from datetime import UTC
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from lxml import etree

from gridgate import Job, Task
from gridgate.errors import InvalidInput
from gridgate.formats.job_xml import NAMESPACE, read_job, read_job_with_notes, write_job
from gridgate.model.checks import check_consistency, check_job
from gridgate.model.job import Dialect, TaskType, Unit

SAMPLE_XML = """<Job Name="café" Priority="AboveNormal" MinCores="2" MaxCores="4" RuntimeSeconds="5400">
  <Tasks><Task Type="ParametricSweep" StartValue="1" EndValue="9" IncrementValue="2"
    CommandLine="x *" StdOutFilePath="o"/></Tasks>
  <EnvironmentVariables><Variable><Name> A </Name><Value>b</Value></Variable></EnvironmentVariables>
</Job>"""
EXPECTED_JOB = Job(
    name="café",
    priority=3000,
    min_units=2,
    max_units=4,
    runtime=5400,
    env={"A": "b"},
    dialect=Dialect.HPC_PACK,
    tasks=[Task("x *", sweep=range(1, 10, 2), stdout="o")],
)


def create_xml(job="", task="", extra_elements=""):
    return f'<Job {job}>\n<Tasks>\n<Task CommandLine="x" {task}/></Tasks>{extra_elements}</Job>'.encode()


@pytest.mark.parametrize(
    "content",
    [
        SAMPLE_XML.encode(),
        SAMPLE_XML.replace("\n", "\r\n").encode("utf-8-sig"),
        SAMPLE_XML.encode("utf-16"),
        f'<?xml version="1.0" encoding="utf-8"?>{SAMPLE_XML}'.encode("utf-16"),
        f'<?xml version="1.0" encoding="utf-16"?>{SAMPLE_XML}'.encode("utf-16"),
        f'<?xml version="1.0" encoding="utf-16"?>{SAMPLE_XML}'.encode("utf-8-sig"),
        f'<?xml version="1.0" encoding="utf-16"?>{SAMPLE_XML}'.encode(),
        f'\n<?xml version="1.0" encoding="windows-1252"?><!-- note -->{SAMPLE_XML}'.encode("cp1252"),
        SAMPLE_XML.replace("<Job ", '<Job xmlns="http://www.microsoft.com/ComputeCluster/" ').encode(),
        re.sub(
            r"(</?|\s)(\w+)(?=[=> ])", lambda match: match[0].lower() if match[2] != "A" else match[0], SAMPLE_XML
        ).encode(),
        SAMPLE_XML.replace("MinCores", "MinimumNumberOfProcessors")
        .replace('RuntimeSeconds="5400"', 'Runtime="1:30"')
        .encode(),
        SAMPLE_XML.replace('Type="ParametricSweep"', 'IsParametric="1"').replace("StdOutFilePath", "Stdout").encode(),
    ],
)
def test_encodings_and_spellings_parse_to_the_same_job(content):
    assert read_job_with_notes(content) == (EXPECTED_JOB, [])


def test_from_xml_accepts_a_path_or_bytes(tmp_path):
    path = tmp_path / "job.xml"
    path.write_bytes(SAMPLE_XML.encode())
    assert Job.from_xml(path) == Job.from_xml(str(path)) == Job.from_xml(path.read_bytes()) == EXPECTED_JOB


@pytest.mark.parametrize(
    ("statement", "module"),
    [("from gridgate import Job", "lxml"), ("import gridgate.model.xml_reader", "gridgate.model.job")],
)
def test_import_does_not_load_module(statement, module):
    script = f"import sys; {statement}; print(*sys.modules)"
    assert module not in subprocess.check_output([sys.executable, "-c", script], text=True).split()


def test_export_status_attributes_and_stale_sizes_are_ignored():
    status_attributes = (
        'Id="7" State="Finished" ExpandedPriority="200" SubmitTime="1/2/2010" NotifyOnStart="false" OrderBy=""'
    )
    job, notes = read_job_with_notes(
        create_xml(
            f'{status_attributes} MinCores="9" MaxCores="1" AutoCalculateMax="true"', 'StartValue="0" EndValue="0"'
        )
    )
    assert (job.id, job.priority, job.min_units, job.max_units, job.tasks[0].type, notes) == (
        0,
        None,
        9,
        None,
        TaskType.BASIC,
        [],
    )


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (
            create_xml('MaxCore="2"'),
            "line 1: Job has no attribute 'MaxCore' that gridgate supports. Did you mean MaxCores?",
        ),
        (create_xml('Id="1" State="Queued" MaxCore="2"'), "Did you mean MaxCores?"),
        (
            create_xml(task='ValidExitCodes="1"'),
            "line 3: Task has no attribute 'ValidExitCodes' that gridgate supports. Did you mean TaskValid",
        ),
        (create_xml(extra_elements="<EnvironmentVariable/>"), "Did you mean EnvironmentVariables?"),
        (create_xml(task='StartValue="1" EndValue="5"'), 'Add Type="ParametricSweep"'),
        (create_xml(task='IsParametric="true" StartValue="5" EndValue="1"'), "is empty"),
        (create_xml('IsExclusive="yes"'), "IsExclusive: 'yes' is neither true nor false"),
        (create_xml('HoldUntil="3/4/2027 10:00:00"'), "ambiguous"),
        (create_xml(task='Name="a && b"'), "line 3: not well-formed XML"),
        (b'<!DOCTYPE Job [<!ENTITY e "x">]>' + create_xml('Name="&e;"'), "DOCTYPE"),
        (create_xml(task='Name="a < b"'), "Write & as &amp; and < as &lt;"),
        ('<Job Name="café au lait"/>'.encode("cp1252"), "Save the file as UTF-8"),
        (b"<JobTemplate/>", "where Job was expected"),
        (b"", "not well-formed"),
        (b"<Job>" * 5000, "not well-formed"),
        (b"<Job><Tasks>" + b"<Task/>" * 10_001 + b"</Tasks></Job>", "limit is 10,000"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_invalid_xml_error_names_the_line_and_the_cause(document, message):
    with pytest.raises(InvalidInput, match=re.escape(message)):
        read_job(document)


@pytest.mark.parametrize(
    ("document", "note"),
    [
        (create_xml('NotifyOnCompletion="true"'), "NotifyOnCompletion='true' is not supported"),
        (create_xml('Id="1" State="Queued" ParentJobIds="4"'), "ParentJobIds"),
        (create_xml('Id="1" State="Queued" Zebra="4"'), "Zebra"),
        (create_xml('UnitType="Core" MinNodes="4"'), "MinNodes has no effect"),
        (create_xml(task='StdOutFilePath="%CCP_JOBID%.log"'), "%CCP_JOBID% is cmd.exe's syntax"),
        (create_xml(task=r'WorkDirectory="\\server\share"'), "UNC path"),
    ],
)
def test_ineffective_or_windows_specific_input_produces_a_note(document, note):
    (actual_note,) = read_job_with_notes(document)[1]
    assert note in actual_note


def test_written_xml_has_filter_attributes_and_accepts_terms_without_namespace():
    root = etree.fromstring(write_job(Job(id=7, owner="ann", state="Running", tasks=[Task("x")])))
    assert root.tag == f"{{{NAMESPACE}}}Job"
    assert [root.get(name) for name in ("Id", "State", "UserName", "JobTemplate", "UnitType")] == [
        "7",
        "Running",
        "ann",
        "Default",
        "Core",
    ]
    root.append(etree.fromstring("<ExtendedTerms><Term><Name>k</Name><Value>v</Value></Term></ExtendedTerms>"))
    assert read_job(etree.tostring(root)) == Job(tasks=[Task("x")], properties={"k": "v"})


texts = st.text(st.characters(exclude_categories=["Cs"], min_codepoint=1), max_size=8) | st.sampled_from(
    ["_x0041_", "_x0041\x01", " a\r\n"]
)
names = st.text("abc-", min_size=1, max_size=4)
numbers = st.none() | st.integers(1, 2**31 - 2)
flags = st.none() | st.booleans()
pairs = st.dictionaries(texts.filter(bool), texts, max_size=2)
common_fields = {"name": texts, "env": pairs, "properties": pairs, "max_units": numbers, "runtime": numbers}
sweeps = st.builds(
    lambda start, step, count: range(start, start + step * count, step),
    st.integers(-9, 9),
    st.sampled_from([-2, 1, 3]),
    st.integers(1, 4),
)
tasks = st.one_of(
    st.builds(
        Task,
        texts.filter(str.strip),
        stdout=texts,
        rerunnable=flags,
        depends_on=st.lists(names),
        max_failures=numbers,
        **common_fields,
        **type_fields,
    )
    for type_fields in (
        {},
        {"sweep": sweeps},
        {"each": st.lists(texts, min_size=1, max_size=3)},
        {"type": st.just(TaskType.END_STEP)},
    )
)
jobs = st.builds(
    Job,
    tasks=st.lists(tasks, max_size=2),
    priority=st.none() | st.integers(0, 4000),
    unit=st.none() | st.sampled_from(Unit),
    min_units=numbers,
    exclusive=flags,
    dialect=st.sampled_from(Dialect),
    licenses=st.dictionaries(names, st.none() | st.integers(1, 99)),
    task_groups=st.dictionaries(names, st.lists(names, max_size=2), max_size=2),
    after=st.lists(st.integers(1, 99)),
    hold_until=st.none() | st.datetimes(timezones=st.just(UTC)).filter(lambda time: time.year > 1970),
    **common_fields,
)


@settings(derandomize=True, max_examples=200, deadline=None, suppress_health_check=list(HealthCheck))
@given(jobs)
def test_xml_round_trip_preserves_all_fields(job):
    assert read_job(write_job(job)) == job


@pytest.mark.skipif(
    "GRIDGATE_TEST_SAMPLES" not in os.environ, reason="GRIDGATE_TEST_SAMPLES names no directory of real files"
)
def test_sample_files_are_valid_and_round_trip():
    paths = list(Path(os.environ["GRIDGATE_TEST_SAMPLES"]).glob("*.xml"))
    assert paths
    for job in map(Job.from_xml, paths):
        check_job(job)
        check_consistency(job)
        assert read_job(write_job(job)) == job
