"""Storage faults: a torn append-only file (AOF), a Redis at `maxmemory`, and a full disk."""

import errno
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import redis

_mount_points = set()


def encode_command(*arguments):
    """Return a Redis command as the AOF stores it. `arguments` are bytes."""
    return b"*%d\r\n" % len(arguments) + b"".join(b"$%d\r\n%b\r\n" % (len(each), each) for each in arguments)


def find_last_aof(data_directory):
    """Return the path of the file to which the Redis of `data_directory`, such as `home/redis`, appends."""
    directory = Path(data_directory, "appendonlydir")
    lines = (directory / "appendonly.aof.manifest").read_text().splitlines()
    return directory / [line.split()[1] for line in lines if " type i" in line][-1]


def tear_aof(data_directory, rng=None, prefix="gridgate"):
    """Append part of a transaction to the AOF of a stopped Redis, as a crash during a write would.

    No acknowledged write is removed. If Redis ever applies the transaction, it deletes the nodes and the queue of the
    cluster with the key `prefix`, and sets `PREFIX:torn`. `rng` selects the offset of the cut, which by default is
    inside the last command.
    """
    key_prefix = f"{prefix}:".encode()
    transaction = b"".join(
        [
            encode_command(b"MULTI"),
            encode_command(b"SET", key_prefix + b"torn", b"1"),
            encode_command(b"DEL", key_prefix + b"node-records", key_prefix + b"queue"),
            encode_command(b"DEL", key_prefix + b"torn"),
            encode_command(b"EXEC"),
        ]
    )
    length = rng.randrange(1, len(transaction)) if rng else transaction.rindex(b"torn")
    with find_last_aof(data_directory).open("ab") as file:
        file.write(transaction[:length])


def exhaust_memory(url):
    """Set `maxmemory` of the Redis at `url` below its usage. Return a callback that resets it, as a restart does."""

    def set_maxmemory(byte_count):
        with redis.Redis.from_url(url) as server:
            server.config_set("maxmemory", byte_count)

    set_maxmemory(1)
    return lambda: set_maxmemory(0)


def _mount_tmpfs(directory, size_mb):
    options = f"size={size_mb}m,mode={directory.stat().st_mode & 0o777:o}"
    return subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", directory], capture_output=True, text=True)


def can_mount():
    """Return whether this process may mount a file system."""
    with tempfile.TemporaryDirectory() as directory:
        if _mount_tmpfs(Path(directory), 1).returncode:
            return False
        subprocess.run(["umount", directory], check=True)
    return True


@contextmanager
def mount_small_file_system(directory, size_mb):
    """Mount a tmpfs of `size_mb` on `directory`, with a copy of its content. Do so before any process uses it.

    Leave the `with` block before deleting `directory`.
    """
    directory = Path(directory).resolve()
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as copy:
        shutil.copytree(directory, Path(copy, "content"))
        result = _mount_tmpfs(directory, size_mb)
        assert result.returncode == 0, result.stderr
        _mount_points.add(directory)
        try:
            shutil.copytree(Path(copy, "content"), directory, dirs_exist_ok=True)
            yield directory
        finally:
            _mount_points.remove(directory)
            subprocess.run(["umount", "--lazy", directory], check=True)


def fill_disk(mount_point):
    """Use all free space of a file system from `mount_small_file_system`. Return a callback that frees it."""
    assert Path(mount_point).resolve() in _mount_points, f"mount_small_file_system did not mount {mount_point}"
    descriptor, path = tempfile.mkstemp(prefix="filler-", dir=mount_point)
    try:
        while True:
            os.write(descriptor, bytes(1 << 20))
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
    finally:
        os.close(descriptor)
    return Path(path).unlink
