"""Finds what would stop an embedded system, in seconds and before any process is started."""

import socket

from leadout.config import Config
from leadout.engine.blueprint import Blueprint
from leadout.engine.memory import free_bytes, pages_that_fit, pages_wanted
from leadout.errors import StartupError
from leadout.kernels.backends import default_device

_PROCESS_BYTES = 1 << 30  # Ray's own, and a copy of Python and torch in each actor


def require_free_port(host: str, port: int) -> None:
    try:
        socket.create_server((host, port), family=socket.getaddrinfo(host, port)[0][0]).close()
    except (OSError, OverflowError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise StartupError(
            f"Cannot listen on {host} port {port}: {cause}. Change --host or --port."
        ) from error


def require_memory(blueprint: Blueprint, config: Config) -> None:
    settings, target, device = blueprint.settings, blueprint.target, default_device()
    pages_wanted(settings, target.footprint, target.context, device)
    models = [target.footprint]
    if device.type == "cpu":  # where every replica shares the one memory
        models *= max(config.replicas("Target").start, 1)
        if blueprint.drafter:
            holder = "Drafter" if settings.has_drafter_actor else "Target"
            models += [blueprint.drafter.footprint] * config.replicas(holder).start
    free = free_bytes(settings, device) - (_PROCESS_BYTES if device.type == "cpu" else 0)
    pages_that_fit(settings.model, models, target.context, free)
