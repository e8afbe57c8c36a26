"""Sets the environment variables that keep Ray quiet, on loopback and away from the network.

Ray reads some of them on import, so this module must not import Ray.
"""

import os
import secrets
import site
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from leadout.errors import StartupError
from leadout.machine import cache_home, is_writable_folder

# For Serve's controller and all that it starts, even on a cluster that is not ours.
CONTROLLER_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    # A frozen replica would otherwise keep its GPU, and its streams, for the whole drain limit.
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",
}
# For every node of our own clusters, all of which have leadout installed. Rendered files set these too.
NODE_ENVIRONMENT = CONTROLLER_ENVIRONMENT | {
    "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "leadout.cluster.proxy:middlewares",
}
_DRIVER_ENVIRONMENT = NODE_ENVIRONMENT | {
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_SERVE_LOG_TO_STDERR": "0",
    "RAY_DEDUP_LOGS": "0",  # it would take the requests' log lines for repeats of one another
    "RAY_COLOR_PREFIX": "0",
}
# Without this, Ray finds its own address by connecting to a public one.
_LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# Ray's background loops take CPU time from the kernels, and by default even have priority over them.
_LOW_OVERHEAD_DEFAULTS = {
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
    "RAY_event_stats": "0",  # it times every handler, for the debug logs
    "RAY_debug_dump_period_milliseconds": "60000",
    "RAY_kill_idle_workers_interval_ms": "2000",
    # An embedded Ray has no nodes to add, no dashboard to report to, and no objects to fetch or to spill.
    "AUTOSCALER_UPDATE_INTERVAL_S": "60",
    "RAY_gcs_pull_resource_loads_period_milliseconds": "30000",
    "SCAN_EVENT_DIR_INTERVAL_SECONDS": "60",
    "RAY_object_manager_timer_freq_ms": "1000",
    "RAY_local_fs_monitor_interval_ms": "5000",
}

PRIVATE_HOME_PREFIX = "leadout-"
_AUTH_TOKEN_FILE = Path(".ray", "auth_token")
_FALLBACK_RAY_TMPDIR = "/tmp"
_MAX_SOCKET_PATH_BYTES = 103 if sys.platform == "darwin" else 107


def prepare_environment(embedded: bool) -> None:
    """Set Ray's variables for this process and its children. Call this before Ray is imported."""
    os.environ.update(_DRIVER_ENVIRONMENT)
    if embedded:
        os.environ.update(_LOOPBACK_ONLY)
        for name, value in _LOW_OVERHEAD_DEFAULTS.items():
            os.environ.setdefault(name, value)
        _choose_ray_temp_folder()


def ray_temp_folder() -> Path:
    """Return the folder in which a Ray that starts here keeps its logs and sockets."""
    parent = os.environ.get("RAY_TMPDIR")
    if parent is None and sys.platform == "linux":
        parent = os.environ.get("TMPDIR")
    return Path(parent or _FALLBACK_RAY_TMPDIR, "ray")


@contextmanager
def private_home() -> Iterator[None]:
    """Point HOME at a temporary folder for the length of the block. Caches and packages stay where they are.

    A Ray head probes the cloud metadata addresses unless it finds the cluster launcher's file in its home,
    and no flag stops that. The folder also holds a new token for Ray's authentication.
    """
    original_environment = dict(os.environ)
    with tempfile.TemporaryDirectory(prefix=PRIVATE_HOME_PREFIX) as folder:
        home = Path(folder)
        (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        _create_auth_token(home)
        try:
            use_auth_token(home)
            _pin_paths_under_home()
            os.environ["HOME"] = folder
            yield
        finally:
            os.environ.clear()
            os.environ.update(original_environment)


def use_auth_token(home: Path) -> None:
    """Make this process authenticate to Ray with the token in a private home."""
    os.environ.pop("RAY_AUTH_TOKEN", None)
    os.environ["RAY_AUTH_TOKEN_PATH"] = str(home / _AUTH_TOKEN_FILE)


def _create_auth_token(home: Path) -> None:
    # Ray would create one too, but it would announce that on the terminal.
    path = home / _AUTH_TOKEN_FILE
    path.parent.mkdir(0o700)
    path.touch(0o600)
    path.write_text(secrets.token_hex(32))


def _pin_paths_under_home() -> None:
    """Write out the paths that depend on HOME, so that they do not move with it."""
    for name in "HF_HOME", "HF_HUB_CACHE", "HF_TOKEN_PATH":
        if name in os.environ:
            os.environ[name] = str(Path(os.environ[name]).expanduser())
    os.environ["XDG_CACHE_HOME"] = str(cache_home())
    os.environ["PYTHONUSERBASE"] = site.getuserbase()
    # Triton keeps compiled GPU kernels there. If the real home is read-only, the private one serves.
    if os.access(Path.home(), os.W_OK):
        os.environ.setdefault("TRITON_HOME", str(Path.home()))


def _choose_ray_temp_folder() -> None:
    """Move Ray's files to /tmp if TMPDIR cannot hold them, or raise with the variable to set."""
    try:
        tempfile.gettempdir()
    except FileNotFoundError as error:
        raise StartupError("There is no writable folder for temporary files. Set TMPDIR to one.") from error

    folder = ray_temp_folder()
    problem = _problem_with_ray_folder(folder)
    if problem is None:
        return
    if "RAY_TMPDIR" not in os.environ and not _problem_with_ray_folder(Path(_FALLBACK_RAY_TMPDIR, "ray")):
        os.environ["RAY_TMPDIR"] = _FALLBACK_RAY_TMPDIR
        return
    raise StartupError(f"Ray cannot use {folder}: {problem}. Set RAY_TMPDIR to a short, writable folder.")


def _problem_with_ray_folder(folder: Path) -> str | None:
    longest_socket = folder / f"session_YYYY-MM-DD_hh-mm-ss_ffffff_{os.getpid()}" / "sockets" / "plasma_store"
    excess_bytes = len(os.fsencode(longest_socket)) - _MAX_SOCKET_PATH_BYTES
    if excess_bytes > 0:
        return f"the paths of its sockets would be {excess_bytes} bytes too long"
    if not is_writable_folder(folder):
        return "it is not writable"
    return None
