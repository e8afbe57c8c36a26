"""The environment that keeps an embedded Ray quiet, on loopback and away from the network.

Ray reads some of it on import, so this module must not import Ray.
"""

import fcntl
import json
import os
import secrets
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from leadout.errors import LeadoutError
from leadout.machine import cache_home

EVERY_NODE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    # A frozen replica would otherwise keep its card, and its streams, for the whole drain limit.
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",
}
_ANY_CLUSTER = EVERY_NODE | {
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_SERVE_LOG_TO_STDERR": "0",
    "RAY_DEDUP_LOGS": "0",  # it would take the requests' lines for repeats of one another
    "RAY_COLOR_PREFIX": "0",
}
_SIGNPOST = "server-1.json"  # the number is the format's version
_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # or Ray finds its address by dialling a public one
# Ray's background loops take their time from the kernels, and by default even outrank them.
_CALM = {
    "RAY_worker_niceness": "0",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "5000",
    "RAY_enable_metrics_collection": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "30000",
    "RAY_task_events_report_interval_ms": "0",  # only the dashboard reads them
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_raylet_check_gc_period_milliseconds": "1000",
    "RAY_memory_monitor_refresh_ms": "1000",
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",  # or it lists the folder of logs ten times a second
    "LOG_NAME_UPDATE_INTERVAL_S": "2",
}


def prepare_environment(embedded: bool) -> None:
    """Call this before Ray is imported."""
    os.environ.update(_ANY_CLUSTER)
    if embedded:
        os.environ.update(_LOOPBACK)
        for name, value in _CALM.items():
            os.environ.setdefault(name, value)


@contextmanager
def private_home() -> Iterator[None]:
    """A Ray head probes the cloud metadata addresses unless it finds a launcher's file in its home.

    No flag stops that, so Ray gets a home of its own, while caches and packages stay where they were.
    """
    before = dict(os.environ)
    with tempfile.TemporaryDirectory(prefix="leadout-") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        token = Path(home, ".ray", "auth_token")  # Ray would make one too, and announce it
        token.parent.mkdir(0o700)
        token.touch(0o600)
        token.write_text(secrets.token_hex(32))
        for name in before.keys() & {"HF_HOME", "HF_HUB_CACHE", "HF_TOKEN_PATH"}:
            os.environ[name] = str(Path(before[name]).expanduser())
        _use_token(Path(home))
        os.environ.update(XDG_CACHE_HOME=str(cache_home()), PYTHONUSERBASE=site.getuserbase(), HOME=home)
        try:
            yield
        finally:
            os.environ.clear()
            os.environ.update(before)


@contextmanager
def signpost(port: int, address: str) -> Iterator[None]:
    """Within `private_home`, shows `leadout apply` the way in. The lock marks the server as alive."""
    with Path.home().joinpath(_SIGNPOST).open("w") as file:
        print(json.dumps({"port": port, "address": address}), file=file, flush=True)
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def follow_signpost(port: int) -> str:
    """The address of the Ray inside this user's `leadout serve` on that port. Its token becomes ours."""
    others = []
    for path in Path(tempfile.gettempdir()).glob(f"leadout-*/{_SIGNPOST}"):
        with suppress(OSError), path.open() as file:
            with suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                continue
            if os.fstat(file.fileno()).st_uid != os.getuid():
                continue
            if (server := json.load(file))["port"] == port:
                _use_token(path.parent)
                return server["address"]
            others.append(f"--port {server['port']}")
    raise LeadoutError(
        f"No `leadout serve` of this user runs its own Ray for port {port}. "
        f"Give {' or '.join([*others, '--address for a cluster'])}."
    )


def _use_token(home: Path) -> None:
    os.environ.pop("RAY_AUTH_TOKEN", None)
    os.environ["RAY_AUTH_TOKEN_PATH"] = str(home / ".ray" / "auth_token")
