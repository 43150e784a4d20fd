"""The accounts under which commands run."""

import os
import pwd
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import Struct


class Account(Struct):
    uid: int
    gid: int
    groups: list[int] | None
    """None for the shim's own account, to which no switch is needed."""
    name: bytes
    home_directory: bytes

    @contextmanager
    def set_effective_ids(self) -> Iterator[None]:
        """Switch only the effective ids, so that the job's owner cannot signal the shim meanwhile."""
        assert self.groups is not None
        own_groups = os.getgroups()
        try:
            os.setgroups(self.groups)
            os.setegid(self.gid)
            os.seteuid(self.uid)
            yield
        finally:
            os.seteuid(os.getuid())
            os.setegid(os.getgid())
            os.setgroups(own_groups)

    def set_real_ids(self) -> None:
        if self.groups is not None:
            os.setgroups(self.groups)
            os.setgid(self.gid)
            os.setuid(self.uid)


def look_up_account(name: str | None) -> Account:
    """Return the account `name`, or this process's own for None, or raise KeyError. A directory service may block."""
    entry = pwd.getpwuid(os.geteuid()) if name is None else pwd.getpwnam(name)
    groups = None if name is None else os.getgrouplist(name, entry.pw_gid)
    return Account(entry.pw_uid, entry.pw_gid, groups, os.fsencode(entry.pw_name), os.fsencode(entry.pw_dir))
