"""A connection to Ray: to an embedded one that lives as long as the block, or to the operator's own."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil
import ray

from leadout.cluster.environment import private_home
from leadout.errors import StartupError

_OBJECT_STORE_BYTES = 256 << 20  # only token ids pass through it; the default is a third of the RAM
_EXIT_GRACE_S = 5


@contextmanager
def embedded_ray(gpus: int | None) -> Iterator[None]:
    """`gpus` overrides the number that Ray finds. Cards that do not exist are logical: actors use the CPU."""
    with private_home():
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
        os.environ.setdefault("PYTHONWARNINGS", "ignore::DeprecationWarning")
        try:
            ray.init(
                address="local",
                num_gpus=gpus,
                include_dashboard=False,
                object_store_memory=_OBJECT_STORE_BYTES,
                logging_level=logging.ERROR,
            )
            yield
        finally:
            started = psutil.Process().children(recursive=True)
            ray.shutdown()
            _see_out(started)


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


def _see_out(processes: list[psutil.Process]) -> None:
    """Ray's workers outlive its shutdown by a while, and one that is loading weights by longer."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, _EXIT_GRACE_S)
