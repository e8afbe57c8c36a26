"""Finds what would stop an embedded system, in seconds and before any process is started."""

import socket

from leadout.config import Config
from leadout.engine.blueprint import Blueprint
from leadout.engine.memory import free_bytes, pages_granted, pages_wanted
from leadout.errors import StartupError
from leadout.kernels.backends import default_device

_PROCESS_BYTES = 2 << 30  # Ray's own, and a copy of Python and torch in each actor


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
    settings, target, device = blueprint.settings, blueprint.target, default_device()
    wanted = pages_wanted(settings, target.footprint, target.context, device)
    models, free = [target.footprint], free_bytes(settings, device)
    if device.type == "cpu":
        models, free = models * config.replicas("Target").start, free - _PROCESS_BYTES
        if blueprint.drafter:
            holder = "Drafter" if settings.has_drafter_actor else "Target"
            models += [blueprint.drafter.footprint] * config.replicas(holder).start
    pages = pages_granted(settings, wanted, models, target.context, free)
    if device.type == "cpu" and pages < wanted:
        config.application["args"]["kv_cache_memory_bytes"] = pages * target.footprint.page_bytes
