"""A connection to Ray: to an embedded one that lives as long as the block, or to the operator's own."""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil
import ray

from leadout.cluster.environment import private_home
from leadout.errors import LeadoutError, StartupError

_RAY_DIED = signal.SIGUSR1
_OBJECT_STORE_BYTES = 256 << 20  # only token ids pass through it; the default is a third of the RAM
_WATCH_PERIOD_S, _EXIT_GRACE_S = 2, 5


@contextmanager
def embedded_ray(gpus: int | None) -> Iterator[None]:
    """`gpus` overrides the number that Ray finds. Cards that do not exist are logical: actors use the CPU."""
    with private_home():
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
        os.environ.setdefault("PYTHONWARNINGS", "ignore::DeprecationWarning")
        processes = _Processes()
        try:
            ray.init(
                address="local",
                num_gpus=gpus,
                include_dashboard=False,
                object_store_memory=_OBJECT_STORE_BYTES,
                logging_level=logging.ERROR,
            )
            signal.signal(_RAY_DIED, _report_death)
            threading.Thread(target=processes.watch, daemon=True).start()
            yield
        finally:
            processes.end()


@contextmanager
def joined_ray(address: str) -> Iterator[None]:
    try:
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise StartupError(
            f"Cannot join the Ray cluster at {address}: {' '.join(str(error).split())}"
        ) from error
    try:
        yield
    finally:
        ray.shutdown()


class _Processes:
    """Those that an embedded Ray has started, remembered so that even orphans can be ended."""

    def __init__(self) -> None:
        self._seen: set[psutil.Process] = set()
        self._ending = threading.Event()

    def watch(self) -> None:
        """Once Ray has died every call to it hangs, so interrupt the main thread until it has left."""
        vital = [each for each in psutil.Process().children() if each.name() in ("raylet", "gcs_server")]
        while not self._ending.wait(_WATCH_PERIOD_S):
            self._seen = self._current()
            if not all(map(_alive, vital)):
                signal.pthread_kill(threading.main_thread().ident or 0, _RAY_DIED)

    def end(self) -> None:
        """Ray's workers outlive its shutdown by a while, and one that is loading weights by longer."""
        signal.signal(_RAY_DIED, signal.SIG_IGN)
        self._ending.set()
        processes = self._current()
        try:
            ray.shutdown()
        finally:
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(processes, _EXIT_GRACE_S)

    def _current(self) -> set[psutil.Process]:
        return {*filter(_alive, self._seen), *psutil.Process().children(recursive=True)}


def _report_death(*_: object) -> None:
    raise LeadoutError("Ray has stopped, so running replies were cut off. Its logs are under /tmp/ray.")


def _alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
