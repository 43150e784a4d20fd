"""The cores and memory that this process may use: the machine's, reduced by its CPU affinity and its cgroups."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def _read_file(path: Path) -> str:
    """Return "" if `path` is missing, as when a controller is disabled or a cgroup is outside this container."""
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""


def _find_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield this process's cgroup and its ancestors, in the v2 hierarchy and in the v1 hierarchy of `controller`."""
    for line in _read_file(_MEMBERSHIP_FILE).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount_point = _CGROUP_ROOT / controller if controllers else _CGROUP_ROOT
            cgroup = PurePosixPath(path.lstrip("/"))
            yield from (mount_point / ancestor for ancestor in (cgroup, *cgroup.parents))


def count_usable_cores() -> int:
    """Return the lowest of the CPU affinity's size and the cgroups' CPU quotas, each rounded up to whole cores."""
    limits = [os.process_cpu_count() or 1]
    for directory in _find_cgroup_directories("cpu"):
        file_names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        match [word for name in file_names for word in _read_file(directory / name).split()]:
            case [quota, period] if quota.isdigit():  # No limit is "max" in v2, and -1 in v1.
                limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)


def get_usable_memory_mb() -> int:
    """Return the lowest of the physical memory and the cgroups' memory limits, in MiB."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for directory in _find_cgroup_directories("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            limits += (int(word) for word in _read_file(directory / name).split() if word.isdigit())
    return min(limits) >> 20
