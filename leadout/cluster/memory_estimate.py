"""Estimates the weights and the KV cache of each model in a config, with the replicas' own arithmetic."""

from collections.abc import Iterator, Sequence

import torch

from leadout.cluster.hardware import FLOAT8_GPU_TYPES, GPU_MEMORY_GIB
from leadout.cluster.preflight import fit_models_to_machine
from leadout.cluster.resources import replica_resources
from leadout.config import Config
from leadout.engine.checkpoint import Checkpoint
from leadout.engine.kv_cache.spec import FULL_ATTENTION, RECURRENT, CacheSize, layer_kind
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.worker.cache_sizing import desired_cache_size
from leadout.engine.worker.memory_budget import GpuMemory, GpuMemoryBudget
from leadout.kernels.constants import PAGE_SIZE
from leadout.machine import gigabytes


class _EmptyGpu(GpuMemory):
    """A stand-in for a GPU of a given size on which nothing is loaded."""

    def __init__(self, memory_gib: float, has_float8: bool = False) -> None:
        self.has_float8 = has_float8
        self.device = torch.device("cuda")
        self.total = int(memory_gib * 2**30)

    def held(self) -> int:
        return 0


def estimate_memory(
    models: Sequence[Config], given_gib: float | None, local_gib: float | None
) -> list[list[str]]:
    """Return, for each placed config, a line for its target and its drafter. Raises if one does not fit.

    A GPU's memory is `given_gib`, or else that of the deployment's GPU type, or else `local_gib`.
    """
    resolved_by_name = {placed.name: ResolvedConfig.resolve(placed.settings) for placed in models}
    on_cpu = [placed for placed in models if placed.device == "cpu"]
    fitted = fit_models_to_machine([(resolved_by_name[placed.name], placed) for placed in on_cpu])
    for placed, resolved in zip(on_cpu, fitted, strict=True):
        resolved_by_name[placed.name] = resolved
    return [list(_describe(placed, resolved_by_name[placed.name], given_gib, local_gib)) for placed in models]


def _describe(
    placed: Config, resolved: ResolvedConfig, given_gib: float | None, local_gib: float | None
) -> Iterator[str]:
    settings = resolved.settings
    # This also refuses a kv_cache_memory_bytes that is too small, on any device.
    target = resolved.target
    cpu_cache_size = desired_cache_size(
        settings, target.rank_cache_spec, target.max_model_len, torch.device("cpu")
    )

    resources = replica_resources(placed)
    for name, checkpoint in zip(("Target", "Drafter"), resolved.checkpoints, strict=False):
        weights = f"{checkpoint.source.name}: {gigabytes(checkpoint.rank_cache_spec.weight_bytes)} of weights"
        if checkpoint.ranks > 1:
            weights += " for each rank"
        if placed.device == "cpu":
            capacity = _describe_capacity(checkpoint, cpu_cache_size)
            yield f"{weights}, and a cache of {capacity} in this machine's RAM"
            continue

        gpu_type = resources.get(name, resources["Target"]).gpu_type  # an inline drafter has no deployment
        default_gib = GPU_MEMORY_GIB.get(gpu_type) if gpu_type else local_gib
        memory_gib = given_gib or default_gib
        if memory_gib:
            gpu = _EmptyGpu(memory_gib, has_float8=gpu_type in FLOAT8_GPU_TYPES)
            cache_size = GpuMemoryBudget(resolved, checkpoint, gpu).estimate()
            capacity = _describe_capacity(checkpoint, cache_size)
            yield f"{weights}, and a cache of about {capacity} on a GPU of {memory_gib:.0f} GiB"
        else:
            yield f"{weights}. To see whether that fits, give --gpu-memory."


def _describe_capacity(checkpoint: Checkpoint, cache_size: CacheSize) -> str:
    """Say what a cache holds: tokens of full attention, and recurrent states or sliding windows."""
    layer_kinds = {layer_kind(shape) for shape in checkpoint.cache_spec.shapes}
    tokens = f"{cache_size.pages * PAGE_SIZE:,} tokens"
    if layer_kinds <= {FULL_ATTENTION}:
        return tokens

    unit = "request" if RECURRENT in layer_kinds else "whole window"
    if cache_size.state_slots > 1:
        unit += "s"
    slots = f"{cache_size.state_slots:,} {unit}"
    if FULL_ATTENTION in layer_kinds:
        return f"{tokens} and {slots}"
    return slots
