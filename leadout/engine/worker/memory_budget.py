"""Divides a GPU's memory, or a machine's RAM, among the models on it, and refuses those that cannot fit."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch

from leadout.engine.checkpoint import Checkpoint
from leadout.engine.kv_cache.spec import CacheLayout, CacheSize, CacheSpec
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.worker.cache_sizing import WORKING_BYTES, desired_cache_size, fit_cache_size
from leadout.engine.worker.memory_plan import MemoryPlan, plan_memory
from leadout.errors import StartupError
from leadout.machine import available_memory, gigabytes

# RAM for Ray itself, and for a copy of Python and torch in each actor.
_PROCESS_BYTES = 2 << 30
# GPU memory that torch does not track: a process's CUDA context, kernels and graphs.
_NON_TORCH_BYTES = 1 << 30
# The same for the two NCCL communicators of a model with several ranks.
_NCCL_BYTES = 1 << 30
# How far the profile run's peak on a GPU, counted twice, may exceed the plan's estimate.
_UNPROFILED_BYTES = 3 << 29
# A Drafter actor caches for at most this many targets. It keeps a tiny one from listing millions of pages.
_MAX_TARGETS_PER_DRAFTER = 16


class GpuMemory:
    """One GPU's memory in bytes, as torch reports it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.total = torch.cuda.get_device_properties(device).total_memory
        self.has_float8 = torch.cuda.get_device_capability(device) >= (8, 9)

    def held(self) -> int:
        """Return the bytes that this process's tensors take."""
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved(self.device)

    def free(self) -> int:
        """Return the bytes that no process has taken."""
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info(self.device)
        return free

    def peak(self, work: Callable[[], None]) -> int:
        """Run `work`, and return the most that it added to this process's memory at any moment."""
        held_before = self.held()
        torch.cuda.reset_peak_memory_stats(self.device)
        work()
        return torch.cuda.max_memory_reserved(self.device) - held_before


class GpuMemoryBudget:
    """Sizes one model's cache within its part of `gpu_memory_utilization`. Create it before loading.

    Models on one GPU load at the same time, perhaps in different processes. So they divide the memory by
    arithmetic alone, aiming at caches of equal size. Each then profiles itself, and gives its cache what
    is left of its part.
    """

    usual_size = None  # GPU memory is taken whether or not it is used, so the prefix cache may fill it all

    def __init__(self, resolved: ResolvedConfig, checkpoint: Checkpoint, gpu: GpuMemory) -> None:
        settings = resolved.settings
        target = resolved.target
        colocated = _colocated_checkpoints(resolved, checkpoint)

        self._gpu = gpu
        self._checkpoint = checkpoint
        self._layout = CacheLayout(settings, target.max_model_len)
        plans = [plan_memory(resolved, model, gpu.has_float8) for model in colocated]
        self._models = [
            model.rank_cache_spec._replace(weight_bytes=plan.weight_bytes)
            for model, plan in zip(colocated, plans, strict=True)
        ]
        fixed_bytes = [_fixed_bytes(model, plan) for model, plan in zip(colocated, plans, strict=True)]
        own_index = next(index for index, model in enumerate(colocated) if model is checkpoint)
        self.own_spec = self._models[own_index]
        self._own_fixed_bytes = fixed_bytes[own_index]
        # CUDA graphs keep a pool of activations of their own, beside those of passes that run eagerly.
        self._activation_copies = 1 if settings.enforce_eager else 2
        working_bytes = [
            max(self._activation_copies * plan.activation_bytes, WORKING_BYTES) for plan in plans
        ]
        self._own_working_bytes = working_bytes[own_index]
        # `model` serves only to name the models in a refusal.
        self._settings = replace(settings, model=" with ".join(model.source.name for model in colocated))
        if not any(model is target for model in colocated):
            # The size that was asked for the target's cache does not bind another GPU.
            self._settings = replace(self._settings, kv_cache_memory_bytes=None)
        self._desired = desired_cache_size(
            self._settings, target.rank_cache_spec, target.max_model_len, gpu.device
        )
        if _serves_several_targets(resolved, checkpoint) and not self._settings.kv_cache_memory_bytes:
            self._desired = _for_several_targets(self._desired)
        self._usable_bytes = int(gpu.total * settings.gpu_memory_utilization)
        self._overhead_bytes = sum(fixed_bytes) + sum(working_bytes)
        self._held_before_loading = gpu.held()

    def estimate(self) -> CacheSize:
        """The cache size, as far as it can be told before loading. Raises a StartupError if none fits."""
        try:
            return self._fit(self._models, self._usable_bytes, self._overhead_bytes, self._hint)
        except StartupError:
            # Refuse again, with advice that leaves room for what the profile run has yet to measure.
            overhead_bytes = self._overhead_bytes + len(self._models) * _UNPROFILED_BYTES
            return self._fit(self._models, self._usable_bytes, overhead_bytes, self._hint)

    def cache_size(self, profile_run: Callable[[], None]) -> CacheSize:
        """The final cache size, once the weights are loaded. `profile_run` runs the largest pass."""
        own_bytes = self._own_part()
        weight_bytes = self._gpu.held() - self._held_before_loading
        loaded = self.own_spec._replace(weight_bytes=weight_bytes)

        activation_bytes = self._activation_copies * self._gpu.peak(profile_run)
        working_bytes = activation_bytes + self._own_fixed_bytes

        obtainable_bytes = weight_bytes + self._gpu.free()
        if obtainable_bytes < own_bytes:
            hint = " Something else is using the rest of the GPU."
            return self._fit([loaded], obtainable_bytes, working_bytes, hint)
        return self._fit([loaded], own_bytes, working_bytes, self._hint)

    def _own_part(self) -> int:
        """The bytes of the usable memory that belong to this model: weights, overhead and cache."""
        own = self.own_spec
        layout = self._layout
        all_weight_bytes = sum(model.weight_bytes for model in self._models)
        all_cache_bytes = self._usable_bytes - all_weight_bytes - self._overhead_bytes
        size = layout.divide(self._models, all_cache_bytes, layout.max_size)
        cache_bytes = all_cache_bytes * layout.bytes([own], size) // max(layout.bytes(self._models, size), 1)
        return own.weight_bytes + self._own_fixed_bytes + self._own_working_bytes + cache_bytes

    @property
    def _hint(self) -> str:
        """The end of a refusal, which names the settings that would make room."""
        parallel_sizes = "tensor_parallel_size"
        if self._settings.largest_block:
            parallel_sizes += " or draft_tensor_parallel_size"
        return (
            f" The GPU has {gigabytes(self._gpu.total)}, and gpu_memory_utilization is "
            f"{self._settings.gpu_memory_utilization}. Raising that makes room, as does a larger "
            f"{parallel_sizes}, or a smaller max_num_seqs or max_num_batched_tokens."
        )

    def _fit(self, models: Sequence[CacheSpec], free_bytes: int, working_bytes: int, hint: str) -> CacheSize:
        max_model_len = self._checkpoint.max_model_len
        return fit_cache_size(
            self._settings, self._desired, models, max_model_len, free_bytes, working_bytes, hint
        )


class CpuMemoryBudget:
    """Sizes one model's cache within the machine's free RAM.

    It decides before loading: a cache takes no RAM until it fills, so what is free afterwards says little.
    `usual_size` is as much as the prefix cache may fill.
    """

    def __init__(self, resolved: ResolvedConfig, checkpoint: Checkpoint, device: torch.device) -> None:
        settings = resolved.settings
        target = resolved.target
        if checkpoint is target:
            models = [model.rank_cache_spec for model in _colocated_checkpoints(resolved, checkpoint)]
        else:
            # The target is in memory already, and left room for its drafter.
            models = [checkpoint.rank_cache_spec]
        desired = desired_cache_size(settings, target.rank_cache_spec, target.max_model_len, device)
        free_bytes = available_memory()
        self.usual_size = fit_cache_size(settings, desired, models, checkpoint.max_model_len, free_bytes)
        self._size = self.usual_size
        if _serves_several_targets(resolved, checkpoint):
            # The additional pages are touched only if several targets do need them.
            unbounded = replace(settings, kv_cache_memory_bytes=None)
            self._size = fit_cache_size(
                unbounded, _for_several_targets(desired), models, checkpoint.max_model_len, free_bytes
            )

    def cache_size(self, profile_run: Callable[[], None]) -> CacheSize:
        """The size that was decided before loading. A CPU needs no profile run."""
        return self._size


@contextmanager
def memory_budget_for(
    resolved: ResolvedConfig, checkpoint: Checkpoint, device: torch.device
) -> Iterator[GpuMemoryBudget | CpuMemoryBudget]:
    """Yield the budget of a model that is loaded inside the `with` block.

    A model that plainly cannot fit is refused on entry, and running out of GPU memory inside the block
    becomes a StartupError.
    """
    if device.type == "cpu":
        yield CpuMemoryBudget(resolved, checkpoint, device)
        return
    gpu = GpuMemory(device)
    budget = GpuMemoryBudget(resolved, checkpoint, gpu)
    budget.estimate()
    free_bytes = gpu.free()
    try:
        yield budget
    except torch.OutOfMemoryError as error:
        raise StartupError(
            f"{checkpoint.source.name} ran out of GPU memory as it loaded. Its weights need "
            f"{gigabytes(budget.own_spec.weight_bytes)}, and {gigabytes(free_bytes)} of the GPU's "
            f"{gigabytes(gpu.total)} was free. End other programs on the GPU, or lower max_num_seqs, "
            "max_num_batched_tokens or gpu_memory_utilization."
        ) from error


@contextmanager
def explaining_out_of_memory() -> Iterator[None]:
    """Turn running out of GPU memory anywhere in a replica's start-up into a StartupError.

    Buffers and graphs are still being made after a model's cache has been sized.
    """
    try:
        yield
    except (torch.OutOfMemoryError, torch.AcceleratorError) as error:
        # The driver allocates a graph's own memory, so that failure is not an OutOfMemoryError.
        if isinstance(error, torch.AcceleratorError) and "out of memory" not in str(error):
            raise
        gpu = GpuMemory(torch.device("cuda"))
        raise StartupError(
            f"The GPU ran out of memory at start-up, with {gigabytes(gpu.free())} of its "
            f"{gigabytes(gpu.total)} free. End other programs on the GPU, lower gpu_memory_utilization, "
            "max_num_seqs or max_num_batched_tokens, or set enforce_eager."
        ) from error


def cache_size_on_one_machine(
    resolved: ResolvedConfig,
    num_targets: int,
    num_drafters: int,
    device: torch.device,
    reserved_bytes: int = 0,
) -> CacheSize | None:
    """Check that so many Target and Drafter replicas fit on this machine, beside `reserved_bytes` of RAM.

    Replicas on a CPU share its RAM. If their caches must shrink for that, this returns the size to limit
    each one to, and otherwise None.
    """
    if device.type != "cpu":
        _check_models_fit_gpu(resolved, device)
        return None
    target = resolved.target
    drafter = resolved.drafter
    models = [target.rank_cache_spec] * (num_targets * target.ranks)
    if drafter:
        models += [drafter.rank_cache_spec] * (num_drafters * drafter.ranks)
        # However few the drafters are, together they cache for every target.
        cache_only = drafter.rank_cache_spec._replace(weight_bytes=0)
        models += [cache_only] * (max(num_targets - num_drafters, 0) * drafter.ranks)
    desired = desired_cache_size(resolved.settings, target.rank_cache_spec, target.max_model_len, device)
    free_bytes = available_memory() - reserved_bytes - _PROCESS_BYTES
    size = fit_cache_size(resolved.settings, desired, models, target.max_model_len, free_bytes)
    return None if size == desired else size


def _check_models_fit_gpu(resolved: ResolvedConfig, device: torch.device) -> None:
    """Raise a StartupError for a model that would not fit a GPU like this one, even in the best placement."""
    speculative = resolved.settings.speculative_config
    if speculative and speculative.placement == "auto":
        # The replicas check again once the placement is known.
        dedicated = replace(speculative, placement="dedicated")
        resolved = replace(resolved, settings=replace(resolved.settings, speculative_config=dedicated))
    for checkpoint in resolved.checkpoints:
        GpuMemoryBudget(resolved, checkpoint, GpuMemory(device)).estimate()


def _fixed_bytes(checkpoint: Checkpoint, plan: MemoryPlan) -> int:
    """The GPU memory that a model takes beside its weights, its cache and its activations."""
    nccl_bytes = _NCCL_BYTES if checkpoint.ranks > 1 else 0
    return plan.buffer_bytes + _NON_TORCH_BYTES + nccl_bytes


def _colocated_checkpoints(resolved: ResolvedConfig, checkpoint: Checkpoint) -> list[Checkpoint]:
    """The models on the same device as `checkpoint`, itself included."""
    speculative = resolved.settings.speculative_config
    if speculative and speculative.placement == "dedicated":
        return [checkpoint]
    return resolved.checkpoints


def _serves_several_targets(resolved: ResolvedConfig, checkpoint: Checkpoint) -> bool:
    """Whether `checkpoint` is the drafter, and runs in a Drafter actor."""
    speculative = resolved.settings.speculative_config
    # A server has resolved `auto` by now. It remains only in `LLM`, whose drafter has one target.
    in_actor = speculative is not None and speculative.placement in ("dedicated", "shared")
    return in_actor and checkpoint is resolved.drafter


def _for_several_targets(size: CacheSize) -> CacheSize:
    """The cache size of a Drafter actor whose targets each need `size`."""
    return CacheSize(size.pages * _MAX_TARGETS_PER_DRAFTER, size.state_slots * _MAX_TARGETS_PER_DRAFTER)
