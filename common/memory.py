"""The memory limit of this process."""

import math
import os
from contextlib import suppress
from pathlib import Path

from openset_oracle.common.errors import InputError

_PROCESS_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# Smaller allocations skip reading the limit.
_MAX_UNCHECKED_BYTES = 1 << 27


def get_memory_limit() -> float:
    """Return the physical memory in bytes, or the lower cgroup limit of a container or a Slurm job."""
    limits = [
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf
    ]
    lines = _PROCESS_CGROUPS.read_text("utf-8", "replace").splitlines() if _PROCESS_CGROUPS.exists() else []
    for line in lines:
        _, controllers, cgroup = line.split(":", 2)
        cgroup_path = Path(cgroup.lstrip("/"))
        file_name = "memory.limit_in_bytes" if controllers else "memory.max"
        for directory in (cgroup_path, *cgroup_path.parents):
            with suppress(OSError, ValueError):  # The file is absent, or holds "max".
                limits.append(int((_CGROUP_ROOT / controllers / directory / file_name).read_bytes()))
    return min(limits)


def describe_memory_shortage(byte_count: float) -> str | None:
    """Return the predicate of an error message if `byte_count` exceeds the limit, and otherwise None."""
    if byte_count <= _MAX_UNCHECKED_BYTES or byte_count <= (limit := get_memory_limit()):
        return None
    return f"needs {byte_count / 1e9:,.1f} GB of memory, and there are {limit / 1e9:,.1f} GB"


def check_memory(name: str, byte_count: float) -> None:
    """Raise an `InputError` that names `name` if `byte_count` exceeds the memory limit."""
    if shortage := describe_memory_shortage(byte_count):
        raise InputError(f"{name} {shortage}. Use fewer rows, or a larger machine.")
