"""Finds what would stop an embedded system, in seconds and before any process is started."""

import socket

from leadout.config import Config
from leadout.engine.blueprint import Blueprint
from leadout.engine.memory import pages_on_one_machine
from leadout.errors import StartupError
from leadout.kernels.backends import default_device


def require_free_port(host: str, port: int) -> None:
    try:
        socket.create_server((host, port), family=socket.getaddrinfo(host, port)[0][0]).close()
    except (OSError, OverflowError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise StartupError(
            f"Cannot listen on {host} port {port}: {cause}. Change --host or --port."
        ) from error


def share_memory(blueprint: Blueprint, config: Config) -> None:
    """Replicas start together and fill their caches later, so each alone would count on the same free RAM."""
    holder = "Drafter" if blueprint.settings.has_drafter_actor else "Target"
    targets, drafters = config.replicas("Target").start, config.replicas(holder).start
    if pages := pages_on_one_machine(blueprint, targets, drafters, default_device()):
        config.application["args"]["kv_cache_memory_bytes"] = (
            pages * blueprint.target.rank_footprint.page_bytes
        )
