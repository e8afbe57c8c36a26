"""Checks that take seconds and run before any replica starts: the port, the models and the memory."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from leadout.cluster.placement import requested_device
from leadout.cluster.resolved_config_store import load_resolved_config, store_resolved_config
from leadout.config import Config, Tree
from leadout.config.settings import AppliedWeights
from leadout.engine.checkpoint import Checkpoint
from leadout.engine.config import EngineSettings
from leadout.engine.kv_cache.spec import CacheLayout
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.worker.cache_sizing import desired_cache_size
from leadout.engine.worker.memory_budget import cache_size_on_one_machine
from leadout.errors import StartupError
from leadout.kernels.backends import default_device
from leadout.learning.following import DrafterWeights
from leadout.machine import available_memory, is_writable_folder, listen

_INCIDENTAL_KEYS = ("_name_or_path", "transformers_version")  # of a config.json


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
        require_writable_learning_path(config.settings)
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


def describe_live_weights(config: Config, running_args: Tree, fetch: bool) -> Tree | None:
    """Return the `applied_weights` that move a running application to a config's drafter, if any can.

    They can if the target is the same, and the two drafters differ only in the values of their tensors. With
    `fetch`, the new files are downloaded and checked.
    """
    pickled = load_resolved_config(running_args)
    if pickled is None:
        return None
    old = pickled.unpickle()
    if not old.has_live_weights:
        return None
    new = ResolvedConfig.resolve(config.settings).with_fingerprint()
    if not new.has_live_weights or new.target_identity != old.target_identity:
        return None
    assert old.drafter is not None and new.drafter is not None
    if _design_of(new.drafter) != _design_of(old.drafter) or new.drafter.source.base:
        return None
    if fetch and new.drafter.has_untied_head():
        return None
    weights = DrafterWeights.deployed(new)
    source = new.drafter.source
    applied = AppliedWeights(
        model=source.name,
        commit=source.commit,
        digests=weights.digests,
        id=weights.id,
        replaces=DrafterWeights.deployed(old).id,
    )
    return applied.model_dump(exclude_none=True)


def require_writable_learning_path(settings: EngineSettings) -> None:
    if settings.learn and not is_writable_folder(Path(settings.learn.path).expanduser()):
        raise StartupError(f"speculative_config.learn.path: {settings.learn.path} is not a writable folder.")


def _design_of(drafter: Checkpoint) -> tuple[object, ...]:
    """All that decides how a drafter is built and run, apart from the values of its tensors."""
    config = {key: value for key, value in vars(drafter.config).items() if key not in _INCIDENTAL_KEYS}
    return drafter.build, config, drafter.dtype, drafter.weights_mapper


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
