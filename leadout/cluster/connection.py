"""Connects to Ray: to an embedded instance that lives as long as a block, or to the operator's cluster."""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil
import ray
from ray._private import ray_constants, services

from leadout.cluster.environment import private_home, ray_temp_folder
from leadout.errors import LeadoutError, StartupError

_RAY_DIED_SIGNAL = signal.SIGUSR1
_OBJECT_STORE_BYTES = 256 << 20  # only token ids pass through it; the default is a third of the RAM
_WATCH_PERIOD_S = 2
_EXIT_TIMEOUT_S = 5


@contextmanager
def embedded_ray(gpus: int | None) -> Iterator[None]:
    """Run a one-node Ray for the length of the block. If Ray dies, the block gets a `LeadoutError`.

    `gpus` overrides the number that Ray finds. GPUs that do not exist are logical: their actors use the CPU.
    """
    with private_home():
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
        os.environ.setdefault("PYTHONWARNINGS", "ignore::DeprecationWarning")
        supervisor = _RaySupervisor()
        try:
            with _without_dashboard_process():
                ray.init(
                    address="local",
                    num_gpus=gpus,
                    include_dashboard=False,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    logging_level=logging.ERROR,
                )
            signal.signal(_RAY_DIED_SIGNAL, _raise_ray_died)
            threading.Thread(target=supervisor.watch, daemon=True).start()
            yield
        except KeyboardInterrupt:
            if supervisor.has_ray_died:
                raise _ray_died_error() from None
            raise
        finally:
            supervisor.shut_down()


@contextmanager
def joined_ray(address: str) -> Iterator[None]:
    """Stay connected to a running Ray cluster for the length of the block."""
    try:
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        cause = " ".join(str(error).split())
        raise StartupError(f"Cannot join the Ray cluster at {address}: {cause}") from error
    try:
        yield
    finally:
        ray.shutdown()


def leave_out_log_prefixes() -> None:
    """Show the replicas' output as it is, without the name and process id that Ray puts before each line."""
    # Ray has a variable for this, but reads it on import, which comes before the config can be read.
    ray_constants.RAY_DISABLE_WORKER_LOG_PREFIX = True


@contextmanager
def _without_dashboard_process() -> Iterator[None]:
    """Keep `ray.init` from starting the dashboard's process, and from waiting for it.

    With `include_dashboard=False` Ray still starts it, only to report usage, which is switched off.
    """
    start_api_server = services.start_api_server
    services.start_api_server = lambda *args, **options: ("", None)  # its URL and its process
    try:
        yield
    finally:
        services.start_api_server = start_api_server


class _RaySupervisor:
    """Watches an embedded Ray's processes, and remembers them so that even orphans can be killed."""

    def __init__(self) -> None:
        self.has_ray_died = False
        self._known_processes: set[psutil.Process] = set()
        self._shutting_down = threading.Event()

    def watch(self) -> None:
        """Keep interrupting the main thread once the raylet or the GCS has died, as calls to Ray now hang."""
        children = psutil.Process().children()
        vital_processes = [child for child in children if child.name() in ("raylet", "gcs_server")]
        while not self._shutting_down.wait(_WATCH_PERIOD_S):
            self._known_processes = self._live_processes()
            if not all(_is_alive(process) for process in vital_processes):
                self.has_ray_died = True
                signal.pthread_kill(threading.main_thread().ident or 0, _RAY_DIED_SIGNAL)

    def shut_down(self) -> None:
        """Shut Ray down and kill its workers, which would outlive it, above all while they load weights."""
        signal.signal(_RAY_DIED_SIGNAL, signal.SIG_IGN)
        self._shutting_down.set()
        processes = self._live_processes()
        try:
            ray.shutdown()
        finally:
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(processes, _EXIT_TIMEOUT_S)

    def _live_processes(self) -> set[psutil.Process]:
        """Return this process's descendants, with those seen earlier that have since lost their parent."""
        survivors = {process for process in self._known_processes if _is_alive(process)}
        return survivors | set(psutil.Process().children(recursive=True))


def _raise_ray_died(*_: object) -> None:
    # The clean-up may hang in `ray.get`, which ignores a signal unless its handler raises KeyboardInterrupt.
    signal.signal(_RAY_DIED_SIGNAL, signal.default_int_handler)
    raise _ray_died_error()


def _ray_died_error() -> LeadoutError:
    return LeadoutError(
        f"Ray has stopped, so running replies were cut off. Its logs are under {ray_temp_folder()}."
    )


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
