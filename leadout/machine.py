"""What this process may use of the machine, within any container's limits."""

import ctypes
import fcntl
import math
import os
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

API_KEY = "LEADOUT_API_KEY"  # the variable that holds it

_CGROUP = Path("/sys/fs/cgroup")
_QUIET_WAIT_S = 20.0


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


@contextmanager
def quiet_cpu() -> Iterator[None]:
    """Waits, but not for long, until no other process is busy or timing itself. Replicas start together."""
    deadline, busy_percent = time.monotonic() + _QUIET_WAIT_S, max(10, 50 / (os.cpu_count() or 1))
    shared = os.open(tempfile.gettempdir(), os.O_RDONLY)
    try:
        while time.monotonic() < deadline:
            if psutil.cpu_percent(0.1) < busy_percent:
                with suppress(OSError):
                    fcntl.flock(shared, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
        yield
    finally:
        os.close(shared)


def return_freed_memory() -> None:
    """glibc holds on to what loading freed, which for a large model is hundreds of megabytes."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.2f} GB"


def _cgroup_words(name: str) -> list[str]:
    try:
        return (_CGROUP / name).read_text().split()
    except OSError:
        return []


def listen(host: str, port: int = 0) -> socket.socket:
    """On that address alone, be it IPv4 or IPv6. By default on any free port."""
    return socket.create_server((host, port), family=socket.getaddrinfo(host, port)[0][0])
