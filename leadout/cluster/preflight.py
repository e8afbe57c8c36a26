"""Finds what would stop a system, in seconds and before any replica is started."""

from dataclasses import replace

import torch

from leadout.cluster.notes import leave_blueprint
from leadout.cluster.placement import asked_device
from leadout.config import Config
from leadout.engine.kv_cache.spec import CacheLayout
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.worker.cache_sizing import desired_cache_size
from leadout.engine.worker.memory_budget import cache_size_on_one_machine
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


def share_memory(resolved: ResolvedConfig, config: Config, gpus: int | None = None) -> ResolvedConfig:
    """Replicas start together and fill their caches later, so each alone would count on the same free RAM."""
    holder = "Drafter" if resolved.settings.has_drafter_actor else "Target"
    targets, drafters = config.replicas("Target").start, config.replicas(holder).start
    device = torch.device("cpu") if gpus == 0 or asked_device(config) == "cpu" else default_device()
    if not (room := cache_size_on_one_machine(resolved, targets, drafters, device)):
        return resolved
    cache = CacheLayout(resolved.settings, resolved.target.max_model_len).bytes(
        [resolved.target.rank_cache_spec], room
    )
    return replace(resolved, settings=replace(resolved.settings, kv_cache_memory_bytes=cache))


def prepare(config: Config, only_machine: bool, fetch: bool) -> bool:
    """On a running cluster. Returns whether this machine's RAM has room beside what it already holds."""
    resolved, room = ResolvedConfig.resolve(config.settings), True
    desired_cache_size(
        config.settings, resolved.target.rank_cache_spec, resolved.target.max_model_len, torch.device("cpu")
    )
    try:
        resolved = share_memory(resolved, config) if only_machine else resolved
    except StartupError:
        if config.device == "gpu":  # a card is weighed as if it were empty
            raise
        room = False
    for checkpoint in resolved.checkpoints if fetch else []:
        checkpoint.fetch_weights()
    leave_blueprint(config.application["args"], resolved)
    return room
