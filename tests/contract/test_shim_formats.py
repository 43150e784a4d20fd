"""The shim's wire format, status file and archive. Release 0.1.0 produced every literal here.

`Result.was_spool_full` is newer: the release does not write this last element, and ignores it when it reads.
"""

import gzip
import re

import msgspec
import pytest

from gridgate.shim import protocol, status_file
from gridgate.shim.archive import Archive
from gridgate.shim.spool import Spool

RESULT = protocol.Result(
    ordinal=4, attempt=2, outcome="exited", exit_code=3, started_at=1.5, duration=0.25, has_output=True
)
REPORT = protocol.Report(
    serial=9,
    job_id=7,
    metadata="meta",
    results=[RESULT],
    running_attempt=(5, 1),
    is_remainder_unstarted=False,
    is_known=True,
    is_inherited=True,
    node_error="full",
)
LAUNCH = protocol.Launch(
    ordinal=4, attempt=2, command="true", env={"B": "2"}, workdir="/w", stdin="i", stdout="o", stderr="e"
)
ASSIGNMENT = protocol.Assignment(
    serial=9,
    job_id=7,
    metadata="meta",
    shell="sh",
    env={"A": "1"},
    launches=[LAUNCH],
    account="bob",
    start_within=0.5,
    stop_on_failure=True,
    time_limit=10.0,
    cancel_after=20.0,
)

WORKER_FRAMES = [
    (
        protocol.Handshake(worker_start_ns=123, cancel_grace=5.0, retention=60.0),
        b"\x00\x00\x00F\x91\x84\xa4type\xa5Hello\xaeworker_started{\xaccancel_grace\xcb@\x14\x00\x00\x00\x00\x00\x00"
        b"\xa9retention\xcb@N\x00\x00\x00\x00\x00\x00",
    ),
    (
        ASSIGNMENT,
        b"\x00\x00\x00\xb3\x91\x8c\xa4type\xa5Claim\xa6serial\t\xa3job\x07\xa4note\xa4meta\xa5shell\xa2sh"
        b"\xa3env\x81\xa1A\xa11\xa8launches\x91\x98\x04\x02\xa4true\x81\xa1B\xa12\xa2/w\xa1i\xa1o\xa1e"
        b"\xa7account\xa3bob\xacstart_within\xcb?\xe0\x00\x00\x00\x00\x00\x00\xafstop_on_failure\xc3"
        b"\xaatime_limit\xcb@$\x00\x00\x00\x00\x00\x00\xaccancel_after\xcb@4\x00\x00\x00\x00\x00\x00",
    ),
    (protocol.Cancel(serial=9), b"\x00\x00\x00\x16\x91\x82\xa4type\xa6Cancel\xa6serial\t"),
    (
        protocol.UpdateDeadline(serial=9, cancel_after=30.0),
        b"\x00\x00\x00,\x91\x83\xa4type\xa6Retime\xa6serial\t\xaccancel_after\xcb@>\x00\x00\x00\x00\x00\x00",
    ),
    (protocol.Acknowledge(serials=[8, 9]), b"\x00\x00\x00\x1e\x91\x82\xa4type\xabAcknowledge\xa7serials\x92\x08\t"),
    (protocol.Adopt(serials=[9]), b"\x00\x00\x00\x17\x91\x82\xa4type\xa5Adopt\xa7serials\x91\t"),
    (protocol.ReadArchive(after_serial=8), b"\x00\x00\x00!\x91\x82\xa4type\xabReadArchive\xacafter_serial\x08"),
    (protocol.CheckHealth(), b"\x00\x00\x00\r\x91\x81\xa4type\xa5Probe"),
]
SHIM_FRAMES = [
    (
        protocol.HandshakeReply(spool_id="spool", boot_id="boot", last_serial=9, unacknowledged_serials=[8]),
        b"\x00\x00\x00G\x91\x85\xa4type\xa7Welcome\xa8spool_id\xa5spool\xa7boot_id\xa4boot\xablast_serial\t"
        b"\xacopen_serials\x91\x08",
    ),
    (protocol.Superseded(), b"\x00\x00\x00\x10\x91\x81\xa4type\xa8Replaced"),
    (
        REPORT,
        b"\x00\x00\x00\x84\x91\x8a\xa4type\xa6Report\xa6serial\t\xa3job\x07\xa4note\xa4meta"
        b"\xa7results\x91\x97\x04\x02\xa6exited\x03\xcb?\xf8\x00\x00\x00\x00\x00\x00\xcb?\xd0\x00\x00\x00\x00\x00\x00\xc3"
        b"\xa7running\x92\x05\x01\xaerest_unstarted\xc2\xa5known\xc3\xa9inherited\xc3\xa5fault\xa4full",
    ),
    (
        protocol.Reply(reports=[protocol.Report(serial=3, is_known=False)], node_error="full"),
        b"\x00\x00\x00}\x91\x83\xa4type\xa6Answer\xa7reports\x91\x8a\xa4type\xa6Report\xa6serial\x03\xa3job\x00"
        b"\xa4note\xa0\xa7results\x90\xa7running\xc0\xaerest_unstarted\xc3\xa5known\xc2\xa9inherited\xc2\xa5fault\xa0"
        b"\xa5fault\xa4full",
    ),
]
STATUS_LINES = [
    (
        status_file.Header(format_version=1, spool_id="spool", last_serial=9, last_expired_serial=2),
        b'["header",1,"spool",9,2]',
    ),
    (status_file.WorkerConnected(boot_id="boot", worker_start_ns=123), b'["worker","boot",123]'),
    (
        status_file.Accepted(
            serial=9, job_id=7, metadata="meta", boot_id="boot", time_limit=10.0, cancel_deadline=20.0
        ),
        b'["accepted",9,7,"meta","boot",10.0,20.0]',
    ),
    (
        status_file.Starting(serial=9, ordinal=4, attempt=2, capture_name="c", started_at=1.5, uptime=0.5),
        b'["starting",9,4,2,"c",1.5,0.5]',
    ),
    (status_file.Spawned(serial=9, pid=4242, uptime=0.75), b'["spawned",9,4242,0.75]'),
    (status_file.Ended(serial=9, result=RESULT), b'["ended",9,[4,2,"exited",3,1.5,0.25,true]]'),
    *(
        (status_file.Ended(9, protocol.Result(4, 2, outcome, None, 1.5, 0.0)), line)
        for outcome, line in [
            ("timed_out", b'["ended",9,[4,2,"timed_out",null,1.5,0.0,false]]'),
            ("canceled", b'["ended",9,[4,2,"canceled",null,1.5,0.0,false]]'),
            ("not_launched", b'["ended",9,[4,2,"not_launched",null,1.5,0.0,false]]'),
            ("vanished", b'["ended",9,[4,2,"vanished",null,1.5,0.0,false]]'),
        ]
    ),
    (status_file.Closed(serial=9, launch_count=1), b'["closed",9,1]'),
    (status_file.DeadlineUpdated(serial=9, cancel_deadline=30.0), b'["retimed",9,30.0]'),
    (status_file.Refused(serial=10), b'["refused",10]'),
    (status_file.Acknowledged(serials=[8, 9]), b'["acknowledged",[8,9]]'),
]
ARCHIVE_SEGMENT = (
    b'[{"type":"Report","serial":9,"job":7,"note":"meta","results":[[4,2,"exited",3,1.5,0.25,true]],"running":[5,1],'
    b'"rest_unstarted":false,"known":true,"inherited":true,"fault":"full"}]'
)


def add_new_result_field(content):
    """Return the release's JSON `content` as the current code writes it."""
    return re.sub(rb'(\[4,2,"[^]]*)\]', rb"\1,false]", content)


def get_type_name(value):
    return type(value).__name__


@pytest.mark.parametrize(("message", "frame"), WORKER_FRAMES, ids=get_type_name)
def test_worker_message_encoding_is_unchanged(message, frame):
    assert protocol.encode_frame([message]) == frame
    assert protocol.consume_frames(bytearray(frame), protocol.decode_worker_messages) == [message]


@pytest.mark.parametrize(("message", "frame"), SHIM_FRAMES, ids=get_type_name)
def test_shim_message_encoding_is_unchanged(message, frame):
    (expected,) = msgspec.msgpack.decode(frame[4:])
    for result in expected.get("results", []):
        result.append(False)
    assert protocol.encode_frame([message])[4:] == msgspec.msgpack.encode([expected])
    assert protocol.consume_frames(bytearray(frame), protocol.decode_shim_messages) == [message]


def test_frames_are_reassembled_from_single_bytes():
    buffer, messages = bytearray(), []
    for byte in b"".join(frame for _, frame in SHIM_FRAMES):
        buffer.append(byte)
        messages += protocol.consume_frames(buffer, protocol.decode_shim_messages)
    assert (messages, buffer) == ([message for message, _ in SHIM_FRAMES], b"")


@pytest.mark.parametrize(("record", "line"), STATUS_LINES, ids=get_type_name)
def test_status_record_encoding_is_unchanged(record, line):
    assert msgspec.json.encode(record) == add_new_result_field(line)
    assert list(status_file.parse_records(line)) == [record]


def test_archive_segment_is_written_as_by_the_release(tmp_path):
    archive = Archive(tmp_path)
    archive.add_report(REPORT)
    archive.flush()
    segments = {path.name: gzip.decompress(path.read_bytes()) for path in tmp_path.iterdir()}
    assert segments == {"9-9.json.gz": add_new_result_field(ARCHIVE_SEGMENT)}


def test_archive_segment_of_the_release_is_read(tmp_path):
    (tmp_path / "9-9.json.gz").write_bytes(gzip.compress(ARCHIVE_SEGMENT))
    assert Archive(tmp_path).find_report(9) == REPORT


def test_spool_file_names_are_unchanged(tmp_path):
    spool = Spool(tmp_path)
    paths = [spool.status_file, spool.lock, spool.log, spool.archive_directory, spool.capture_directory]
    assert [path.name for path in paths] == ["status", "keeper.lock", "keeper.log", "archive", "capture"]
    assert spool.get_output_path(1234, 5, 2, "stderr") == tmp_path / "output/1/1234.5.2.stderr"
    with spool.open_socket_address() as address:
        assert address.endswith("/keeper.sock")
