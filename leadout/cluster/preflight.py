"""Finds what would stop a system, in seconds and before any replica is started."""

from dataclasses import replace

import torch

from leadout.cluster.notes import leave_blueprint
from leadout.cluster.placement import asked_device
from leadout.config import Config
from leadout.engine.blueprint import Blueprint
from leadout.engine.cache.footprint import CachePlan
from leadout.engine.cache.memory import room_on_one_machine, room_wanted
from leadout.errors import StartupError
from leadout.kernels.backends import default_device
from leadout.machine import listen


def require_free_port(host: str, port: int) -> None:
    try:
        listen(host, port).close()
    except (OSError, OverflowError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise StartupError(
            f"Cannot listen on {host} port {port}: {cause}. Change --host or --port."
        ) from error


def share_memory(blueprint: Blueprint, config: Config, gpus: int | None = None) -> Blueprint:
    """Replicas start together and fill their caches later, so each alone would count on the same free RAM."""
    holder = "Drafter" if blueprint.settings.has_drafter_actor else "Target"
    targets, drafters = config.replicas("Target").start, config.replicas(holder).start
    device = torch.device("cpu") if gpus == 0 or asked_device(config) == "cpu" else default_device()
    if not (room := room_on_one_machine(blueprint, targets, drafters, device)):
        return blueprint
    cache = CachePlan(blueprint.settings, blueprint.target.context).bytes(
        [blueprint.target.rank_footprint], room
    )
    return replace(blueprint, settings=replace(blueprint.settings, kv_cache_memory_bytes=cache))


def prepare(config: Config, only_machine: bool, fetch: bool) -> bool:
    """On a running cluster. Returns whether this machine's RAM has room beside what it already holds."""
    blueprint, room = Blueprint.draw_up(config.settings), True
    room_wanted(
        config.settings, blueprint.target.rank_footprint, blueprint.target.context, torch.device("cpu")
    )
    try:
        blueprint = share_memory(blueprint, config) if only_machine else blueprint
    except StartupError:
        if config.device == "gpu":  # a card is weighed as if it were empty
            raise
        room = False
    for checkpoint in blueprint.checkpoints if fetch else []:
        checkpoint.fetch_weights()
    leave_blueprint(config.application["args"], blueprint)
    return room
