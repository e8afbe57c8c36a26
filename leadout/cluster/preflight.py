"""Checks that take seconds and run before any replica starts: the port, the models and the memory."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from leadout.cluster.placement import requested_device
from leadout.cluster.resolved_config_store import store_resolved_config
from leadout.config import Config
from leadout.engine.kv_cache.spec import CacheLayout
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.worker.cache_sizing import desired_cache_size
from leadout.engine.worker.memory_budget import cache_size_on_one_machine
from leadout.errors import StartupError
from leadout.kernels.backends import default_device
from leadout.machine import available_memory, listen


def require_free_port(host: str, port: int) -> None:
    try:
        listen(host, port).close()
    except (OSError, OverflowError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise StartupError(
            f"Cannot listen on {host} port {port}: {cause}. Change --host or --port."
        ) from error


def fit_caches_to_machine(
    resolved: ResolvedConfig, config: Config, num_gpus: int | None = None, reserved_bytes: int = 0
) -> ResolvedConfig:
    """Set `kv_cache_memory_bytes` so that all initial replicas fit on this machine, or raise if none would.

    Replicas start together and fill their caches later, so each alone would count on the same free RAM.
    `reserved_bytes` of it are kept for other models.
    """
    num_targets = config.initial_replicas("Target")
    device = _device(config, num_gpus)
    cache_size = cache_size_on_one_machine(
        resolved, num_targets, _num_drafters(config), device, reserved_bytes=reserved_bytes
    )
    if not cache_size:
        return resolved
    plan = CacheLayout(resolved.settings, resolved.target.max_model_len)
    cache_bytes = plan.bytes([resolved.target.rank_cache_spec], cache_size)
    return replace(resolved, settings=replace(resolved.settings, kv_cache_memory_bytes=cache_bytes))


def fit_models_to_machine(
    models: Sequence[tuple[ResolvedConfig, Config]], num_gpus: int | None = None
) -> list[ResolvedConfig]:
    """Fit several models' caches to this machine. Those on the CPU share out what their weights leave."""
    weight_bytes = [_weight_bytes_in_ram(resolved, config, num_gpus) for resolved, config in models]
    num_in_ram = sum(1 for size in weight_bytes if size)
    spare_bytes = max(available_memory() - sum(weight_bytes), 0)
    fitted = []
    for (resolved, config), own_bytes in zip(models, weight_bytes, strict=True):
        reserved_bytes = 0
        if own_bytes:
            caches_of_others = spare_bytes * (num_in_ram - 1) // num_in_ram
            reserved_bytes = sum(weight_bytes) - own_bytes + caches_of_others
        fitted.append(fit_caches_to_machine(resolved, config, num_gpus, reserved_bytes))
    return fitted


def resolve_and_store(config: Config, single_machine: bool, download_weights: bool) -> bool:
    """Resolve a config's models on a running cluster, and store the result for `build_app`.

    Returns False if `single_machine` is set and its RAM cannot hold the new replicas beside the running ones.
    """
    resolved = ResolvedConfig.resolve(config.settings)
    # Called for its check that kv_cache_memory_bytes holds one full context.
    desired_cache_size(
        config.settings, resolved.target.rank_cache_spec, resolved.target.max_model_len, torch.device("cpu")
    )

    has_spare_memory = True
    if single_machine:
        try:
            resolved = fit_caches_to_machine(resolved, config)
        except StartupError:
            if config.device == "gpu":  # a GPU is sized as if it were empty, so the models can never fit
                raise
            has_spare_memory = False

    if download_weights:
        for checkpoint in resolved.checkpoints_to_fetch:
            checkpoint.fetch_weights()
    store_resolved_config(config.application["args"], resolved.with_fingerprint())
    return has_spare_memory


def _device(config: Config, num_gpus: int | None) -> torch.device:
    if num_gpus == 0 or requested_device(config) == "cpu":
        return torch.device("cpu")
    return default_device()


def _num_drafters(config: Config) -> int:
    return config.initial_replicas("Drafter" if config.settings.has_drafter_actor else "Target")


def _weight_bytes_in_ram(resolved: ResolvedConfig, config: Config, num_gpus: int | None) -> int:
    """Return the size of the weights of a model's initial replicas, or 0 if they run on GPUs."""
    if _device(config, num_gpus).type != "cpu":
        return 0
    num_replicas = config.initial_replicas("Target"), _num_drafters(config)
    return sum(
        count * checkpoint.ranks * checkpoint.rank_cache_spec.weight_bytes
        for checkpoint, count in zip(resolved.checkpoints, num_replicas, strict=False)
    )
