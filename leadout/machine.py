"""What this process may use of the machine, within any container's limits."""

import math
import os
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Two threads of one core share its arithmetic units, and the kernels already fill those.
    cores = min(cores, psutil.cpu_count(logical=False) or cores)
    match _cgroup_words("cpu.max"):
        case [quota, period] if quota != "max":
            return min(cores, math.ceil(int(quota) / int(period)))
    return cores


def available_memory() -> int:
    available = psutil.virtual_memory().available
    match _cgroup_words("memory.max"), _cgroup_words("memory.stat"):
        # `anon` leaves out the page cache, which gives way when memory is needed.
        case [limit], ["anon", used, *_] if limit != "max":
            return min(available, int(limit) - int(used))
    return available


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.2f} GB"


def _cgroup_words(name: str) -> list[str]:
    try:
        return (_CGROUP / name).read_text().split()
    except OSError:
        return []
