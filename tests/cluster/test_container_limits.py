"""Running in a container: its CPU and memory limits, read-only folders, and the cache of compiled kernels."""

import errno
import os
import subprocess
import sys
import tempfile
from unittest.mock import Mock

import psutil
import pytest

from leadout import machine
from leadout.cluster.foreground import StartupReporter
from leadout.errors import StartupError
from leadout.kernels.compile_cache import cache_folder
from leadout.loader import download, hub

# Both processes have imported Numba before either compiles, and compiling takes far longer than that gap.
REPLICA = """
import sys
import numba
from leadout.kernels.compile_cache import compile_in_one_process

@numba.njit(cache=True)
def double(x):
    return 2 * x

compile_in_one_process(double)
print("ready", flush=True)
sys.stdin.readline()
assert double(21) == 42
print("compiled" if double.stats.cache_misses else "loaded")
"""


@pytest.fixture
def cgroup(monkeypatch, tmp_path):
    """Return a function that writes control group files, on a machine with 8 cores."""
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 8)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu.max": "200000 100000"}, 2),
        ({"cpu.max": "150000 100000"}, 1),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu.max": "6400000 100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 8),
        ({"cpu/cpu.cfs_quota_us": 100000, "cpu/cpu.cfs_period_us": 100000}, 1),
        ({"cpu/cpu.cfs_quota_us": 350000, "cpu/cpu.cfs_period_us": 100000}, 3),
    ],
)
def test_threads_stay_within_a_cpu_quota(cgroup, files, cores):
    cgroup(files)
    assert machine.usable_cores() == cores


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": 5000, "memory.stat": "anon 1000\nfile 3000"},
        {"memory/memory.limit_in_bytes": 5000, "memory/memory.stat": "cache 3000\nrss 900\ntotal_rss 1000"},
    ],
    ids=["v2", "v1"],
)
def test_memory_stays_within_a_limit_and_the_page_cache_counts_as_free(cgroup, files):
    cgroup(files)
    assert machine.available_memory() == 4000


@pytest.fixture
def read_only_home(monkeypatch, tmp_path):
    """Put the cache under a file, where not even root can make a folder. Return the fallback folder."""
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", "/dev/null/cache")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / f"leadout-kernels-{os.getuid()}"


def test_with_a_read_only_home_kernels_are_kept_in_a_private_temporary_folder(read_only_home):
    assert cache_folder() == read_only_home
    assert read_only_home.stat().st_mode & 0o777 == 0o700


def test_kernels_are_not_loaded_from_a_temporary_folder_that_others_can_write_to(read_only_home):
    read_only_home.mkdir()
    read_only_home.chmod(0o777)
    with pytest.raises(StartupError, match="Set NUMBA_CACHE_DIR"):
        cache_folder()


@pytest.mark.parametrize("code", [errno.EROFS, errno.EACCES])
def test_a_download_to_a_read_only_home_names_the_variable_to_set(monkeypatch, code):
    monkeypatch.setattr(download, "snapshot_download", Mock(side_effect=OSError(code, os.strerror(code))))
    with pytest.raises(StartupError, match="Set HF_HOME to a writable folder"):
        hub.Source.resolve("some/model", None)


def test_replicas_that_start_together_compile_a_kernel_once(tmp_path):
    script = tmp_path / "replica.py"
    script.write_text(REPLICA)
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    replicas = [subprocess.Popen([sys.executable, script], env=environment, **pipes) for _ in range(2)]
    assert [replica.stdout.readline() for replica in replicas] == ["ready\n", "ready\n"]
    for replica in replicas:
        print(file=replica.stdin, flush=True)
    assert sorted(replica.communicate()[0] for replica in replicas) == ["compiled\n", "loaded\n"]


def test_start_up_says_once_that_it_is_compiling_and_only_if_it_is(monkeypatch, tmp_path):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    compiled = cache_folder() / "cpu"
    compiled.mkdir(parents=True)
    (compiled / "from_an_earlier_start.nbc").touch()
    lines = []
    reporter = StartupReporter(Mock(report=lines.append))

    reporter.report("Starting Target")
    assert lines == ["Starting Target"]
    for name in "first.nbc", "second.nbc":
        (compiled / name).touch()
        reporter.report("Starting Target")
    assert lines == ["Starting Target", "Compiling kernels for this CPU. Later starts reuse them."]
