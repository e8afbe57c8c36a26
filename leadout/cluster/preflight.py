"""Checks that take seconds and run before any replica starts: the port, the models and the memory."""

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
from leadout.machine import listen


def require_free_port(host: str, port: int) -> None:
    try:
        listen(host, port).close()
    except (OSError, OverflowError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise StartupError(
            f"Cannot listen on {host} port {port}: {cause}. Change --host or --port."
        ) from error


def fit_caches_to_machine(
    resolved: ResolvedConfig, config: Config, num_gpus: int | None = None
) -> ResolvedConfig:
    """Set `kv_cache_memory_bytes` so that all initial replicas fit on this machine, or raise if none would.

    Replicas start together and fill their caches later, so each alone would count on the same free RAM.
    """
    num_targets = config.initial_replicas("Target")
    num_drafters = config.initial_replicas("Drafter") if resolved.settings.has_drafter_actor else num_targets
    on_cpu = num_gpus == 0 or requested_device(config) == "cpu"
    device = torch.device("cpu") if on_cpu else default_device()

    cache_size = cache_size_on_one_machine(resolved, num_targets, num_drafters, device)
    if not cache_size:
        return resolved
    plan = CacheLayout(resolved.settings, resolved.target.max_model_len)
    cache_bytes = plan.bytes([resolved.target.rank_cache_spec], cache_size)
    return replace(resolved, settings=replace(resolved.settings, kv_cache_memory_bytes=cache_bytes))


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
