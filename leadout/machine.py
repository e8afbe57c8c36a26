"""This machine as a process sees it: its cores and memory within any container's limits, and its sockets.

psutil is imported where it is used, because the self-test runs on machines that lack it.
"""

import ctypes
import os
import socket
from contextlib import suppress
from pathlib import Path

API_KEY = "LEADOUT_API_KEY"  # the name of the environment variable, and not the key itself

_CGROUP = Path("/sys/fs/cgroup")
_OMP_PAUSE_SOFT = 1


def usable_cores() -> int:
    """How many physical cores this process may use, given its CPU affinity and its cgroup's quota."""
    import psutil

    # Two threads of one core share its arithmetic units, and the kernels already fill those.
    threads = usable_threads()
    return min(threads, psutil.cpu_count(logical=False) or threads)


def usable_threads() -> int:
    """How many logical cores this process may use, given its CPU affinity and its cgroup's quota."""
    cores = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    version_1_quota = _read_cgroup_file("cpu/cpu.cfs_quota_us") + _read_cgroup_file("cpu/cpu.cfs_period_us")
    match _read_cgroup_file("cpu.max") or version_1_quota:
        case [quota, period] if quota not in ("max", "-1"):
            # Rounded down: threads that overrun the quota are all paused until the next period.
            return min(cores, max(1, int(quota) // int(period)))
    return cores


def has_fast_bfloat16_dots() -> bool:
    """Whether this CPU multiplies bfloat16 faster than float32, as AMD's do from Zen 4 on.

    Intel's have the same instruction, but only AMD's run it at the rate of a float32 multiply-add.
    """
    try:
        words = Path("/proc/cpuinfo").read_text().split()
    except OSError:  # not Linux
        return False
    return "AuthenticAMD" in words and "avx512_bf16" in words


def available_memory() -> int:
    """How many more bytes of RAM this process may use, given its cgroup's limit."""
    import psutil

    available = psutil.virtual_memory().available
    match _read_cgroup_file("memory.max"), _read_cgroup_file("memory.stat"):
        # `anon` leaves out the page cache, which gives way when memory is needed.
        case [limit], ["anon", used, *_] if limit != "max":
            return min(available, int(limit) - int(used))
    match _read_cgroup_file("memory/memory.limit_in_bytes"), _read_cgroup_file("memory/memory.stat"):
        case [limit], statistics if "total_rss" in statistics:  # cgroup v1
            used = statistics[statistics.index("total_rss") + 1]
            return min(available, int(limit) - int(used))
    return available


def return_freed_memory() -> None:
    """Hand freed heap memory back to the system. After loading, glibc may hold hundreds of megabytes."""
    with suppress(AttributeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)


def release_openmp_threads() -> None:
    """End the OpenMP threads that the calling thread has started. Call it before another takes over a model.

    GNU OpenMP keeps a team for each thread that has run a kernel. Once they have more threads in all than
    there are cores, even sleeping ones, none spins at a barrier, and so every kernel waits for a wake-up.
    """
    with suppress(AttributeError):  # the process has no OpenMP, or one from before version 5
        ctypes.CDLL(None).omp_pause_resource_all(_OMP_PAUSE_SOFT)


def cache_home() -> Path:
    """The user's cache directory."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")


def is_writable_folder(path: Path) -> bool:
    """Whether this process can write in a folder, or could create it."""
    nearest = path.absolute()
    try:
        while not nearest.exists():
            nearest = nearest.parent
    except OSError:  # a folder above it may not be entered
        return False
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)


def gigabytes(num_bytes: float) -> str:
    """Format a size for a message, such as "16.06 GB"."""
    return f"{num_bytes / 1e9:,.2f} GB"


def listen(host: str, port: int = 0) -> socket.socket:
    """Open a TCP server socket on that one address, IPv4 or IPv6. Port 0 picks any free port."""
    family, *_ = socket.getaddrinfo(host, port)[0]
    return socket.create_server((host, port), family=family)


def _read_cgroup_file(name: str) -> list[str]:
    """The words in one of the control group's files, or none if it cannot be read."""
    try:
        return (_CGROUP / name).read_text().split()
    except OSError:
        return []
