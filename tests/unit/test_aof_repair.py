import pytest

from gridgate.embedded.aof_repair import truncate_incomplete_write
from tests.harness.storage_faults import encode_command

MULTI, EXEC = encode_command(b"MULTI"), encode_command(b"EXEC")
SINGLE_COMMAND = encode_command(b"SET", b"a", b"1")
# A job's output may look like the protocol.
TRANSACTION = MULTI + encode_command(b"RPUSH", b"output", EXEC + b"\0" + MULTI) + SINGLE_COMMAND + EXEC


@pytest.fixture
def repair_content(tmp_path):
    directory = tmp_path / "appendonlydir"
    directory.mkdir()
    manifest = "file base seq 1 type b\nfile old seq 1 type i\nfile last seq 2 type i startoffset 0\n"
    (directory / "appendonly.aof.manifest").write_text(manifest)

    def repair_content(content):
        (directory / "last").write_bytes(content)
        removed_count = truncate_incomplete_write(tmp_path)
        repaired = (directory / "last").read_bytes()
        assert removed_count == len(content) - len(repaired)
        return repaired

    return repair_content


@pytest.mark.parametrize("padding", [b"", bytes(70_000)], ids=["cut", "zero-filled"])
@pytest.mark.parametrize("last_write", [TRANSACTION, SINGLE_COMMAND], ids=["transaction", "command"])
def test_only_the_incomplete_write_is_removed(repair_content, last_write, padding):
    complete = SINGLE_COMMAND + TRANSACTION + SINGLE_COMMAND
    for length in range(len(last_write)):
        assert repair_content(complete + last_write[:length] + padding) == complete
    assert repair_content(complete + last_write + padding) == complete + last_write


@pytest.mark.parametrize("content", [b"", TRANSACTION + b"garbage\r\n" + TRANSACTION, bytes(9) + TRANSACTION])
def test_an_empty_or_corrupt_file_is_unchanged(repair_content, content):
    assert repair_content(content) == content
