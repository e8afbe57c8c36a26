"""Decides how much room the cache gets, and refuses a model that cannot fit."""

import sys
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch

from leadout.engine.checkpoint import Checkpoint
from leadout.engine.config import EngineSettings
from leadout.engine.kv_cache.spec import CacheLayout, CacheSize, CacheSpec
from leadout.engine.resolved_config import ResolvedConfig
from leadout.errors import StartupError
from leadout.kernels.constants import PAGE_SIZE
from leadout.machine import available_memory, gigabytes

_CPU_CACHE_BYTES = 3 << 29
_ENOUGH_SEATS = 16  # to batch with, where a long context would otherwise leave only one
_WORKING_BYTES = 512 << 20  # activations, logits and the copy of a weight that is being packed
_PROCESS_BYTES = 2 << 30  # Ray's own, and a copy of Python and torch in each actor
_DRIVER_BYTES = 1 << 30  # on a card but unknown to torch: a process's context, kernels, graphs and NCCL
_UNMEASURED_BYTES = 3 << 29  # by which a card's largest pass, counted twice, may exceed _WORKING_BYTES
_TARGETS_PER_DRAFTER = 16  # at most. It only keeps a tiny drafter from listing millions of pages.


def desired_cache_size(
    settings: EngineSettings, target: CacheSpec, context: int, device: torch.device
) -> CacheSize:
    """The size of the target's cache where memory is plentiful. A drafter needs as much for each target."""
    plan = CacheLayout(settings, context)
    least = plan.bytes([target], plan.min_size)
    if (asked := settings.kv_cache_memory_bytes) is None:
        if device.type != "cpu":
            return plan.max_size
        pages, seats = plan.divide([target], max(_CPU_CACHE_BYTES, least), plan.max_size)
        seats = max(seats, min(_ENOUGH_SEATS, plan.max_size.state_slots))
        return CacheSize(pages if target.page_bytes else seats * plan.min_size.pages, seats)
    if asked < least:
        raise StartupError(
            f"kv_cache_memory_bytes holds {_longest(plan, [target], asked)} tokens, but one request may need "
            f"{context}. Raise it to {least}, or lower max_model_len."
        )
    return plan.divide([target], asked, plan.max_size._replace(pages=sys.maxsize))


def fit_cache_size(
    settings: EngineSettings,
    wanted: CacheSize,
    models: Sequence[CacheSpec],
    context: int,
    free: int,
    working: int = _WORKING_BYTES,
    note: str = "",
) -> CacheSize:
    """Room for each of `models`, side by side in `free` bytes. A size that was asked for must fit."""
    plan, weights = CacheLayout(settings, context), sum(each.weight_bytes for each in models)
    budget, needed = free - weights - working, wanted if settings.kv_cache_memory_bytes else plan.min_size
    if plan.bytes(models, wanted) <= budget:
        return wanted
    if plan.bytes(models, needed) <= budget:
        return plan.divide(models, budget, wanted)
    if not (longest := _longest(plan, models, budget, _seats_to_advise(plan, models, budget))):
        advice = "Choose a smaller model."
    elif settings.kv_cache_memory_bytes:
        advice = "Lower kv_cache_memory_bytes."
    else:
        advice = f"Set max_model_len to {longest} or less."
    raise StartupError(
        f"{settings.model} does not fit in memory: it needs {gigabytes(weights)} for weights, "
        f"{gigabytes(plan.bytes(models, needed))} to cache {needed.pages * PAGE_SIZE} tokens and "
        f"{gigabytes(working)} to work in, and {gigabytes(max(free, 0))} is free. {advice}{note}"
    )


def _seats_to_advise(plan: CacheLayout, models: Sequence[CacheSpec], budget: int) -> int:
    """Those that their half of `budget` holds, once the context is too short to crowd them out."""
    seats = range(1, min(_ENOUGH_SEATS, plan.max_size.state_slots) + 1)
    half = (budget + plan.bytes(models, CacheSize(0, 0))) // 2
    return max(bisect_right(seats, half, key=lambda count: plan.bytes(models, CacheSize(0, count))), 1)


def _longest(plan: CacheLayout, models: Sequence[CacheSpec], budget: int, seats: int = 1) -> int:
    """The longest context at which one request's pages, and the seats, fit in `budget` bytes."""

    def needs(pages: int) -> int:
        return replace(plan, max_model_len=pages * PAGE_SIZE).bytes(models, CacheSize(pages, seats))

    return bisect_right(range(1, plan.min_size.pages + 1), budget, key=needs) * PAGE_SIZE


def cache_size_on_one_machine(
    resolved: ResolvedConfig, targets: int, drafters: int, device: torch.device
) -> CacheSize | None:
    """Checks that so many replicas fit. Returns the room to hold each to, if less than it would take."""
    settings, target = resolved.settings, resolved.target
    if device.type != "cpu":
        if (speculative := settings.speculative_config) and speculative.placement == "auto":
            hopeful = replace(speculative, placement="dedicated")  # the replicas will know better
            resolved = replace(resolved, settings=replace(settings, speculative_config=hopeful))
        for checkpoint in resolved.checkpoints:
            GpuMemoryBudget(resolved, checkpoint, GpuMemory(device)).estimate()
        return None
    copies = zip(resolved.checkpoints, (targets, drafters), strict=False)
    models = [each.rank_cache_spec for each, replicas in copies for _ in range(replicas * each.ranks)]
    if drafter := resolved.drafter:  # its replicas cache for every target, however few they are
        models += [drafter.rank_cache_spec._replace(weight_bytes=0)] * (targets - drafters) * drafter.ranks
    wanted = desired_cache_size(settings, target.rank_cache_spec, target.max_model_len, device)
    room = fit_cache_size(settings, wanted, models, target.max_model_len, available_memory() - _PROCESS_BYTES)
    return None if room == wanted else room


def _housemates(resolved: ResolvedConfig, checkpoint: Checkpoint) -> list[Checkpoint]:
    """The models on the same device as `checkpoint`, itself included."""
    speculative = resolved.settings.speculative_config
    return [checkpoint] if speculative and speculative.placement == "dedicated" else resolved.checkpoints


def _serves_several(resolved: ResolvedConfig, checkpoint: Checkpoint) -> bool:
    """A server has settled `auto` by now, so it is left only to `LLM`, whose drafter has one target."""
    speculative = resolved.settings.speculative_config
    in_actor = speculative is not None and speculative.placement in ("dedicated", "shared")
    return in_actor and checkpoint is resolved.drafter


class GpuMemory:
    """What torch can tell of a GPU's memory."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.total = device, torch.cuda.get_device_properties(device).total_memory

    def held(self) -> int:
        """By this process's tensors."""
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved(self.device)

    def free(self) -> int:
        """Of every process."""
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.device)[0]

    def peak(self, work: Callable[[], None]) -> int:
        """The most that `work` adds to what is held."""
        before = self.held()
        torch.cuda.reset_peak_memory_stats(self.device)
        work()
        return torch.cuda.max_memory_reserved(self.device) - before


class GpuMemoryBudget:
    """One model's part of `gpu_memory_utilization`.

    Models on one card load at the same time, perhaps in different processes, so they split its share by
    arithmetic alone, for equal room. Each then measures itself, and caches in what is left.
    """

    usual_size = None  # a card's memory is taken whether or not it is used

    def __init__(self, resolved: ResolvedConfig, checkpoint: Checkpoint, card: GpuMemory) -> None:
        settings, target, models = resolved.settings, resolved.target, _housemates(resolved, checkpoint)
        settings.require_fit_for_gpu()
        self._card, self._checkpoint, self._plan = (
            card,
            checkpoint,
            CacheLayout(settings, target.max_model_len),
        )
        self._models = [each.rank_cache_spec for each in models]
        self._settings = replace(settings, model=" with ".join(each.source.name for each in models))
        if not any(each is target for each in models):  # the target's size does not bind another card
            self._settings = replace(self._settings, kv_cache_memory_bytes=None)
        self._wanted = desired_cache_size(
            self._settings, target.rank_cache_spec, target.max_model_len, card.device
        )
        if _serves_several(resolved, checkpoint) and not self._settings.kv_cache_memory_bytes:
            self._wanted = CacheSize(*(_TARGETS_PER_DRAFTER * each for each in self._wanted))
        self._share = int(card.total * settings.gpu_memory_utilization)
        self._overhead = len(models) * (_DRIVER_BYTES + _WORKING_BYTES)
        self._held_before = card.held()

    @property
    def note(self) -> str:
        settings = self._settings
        ranks = "tensor_parallel_size" + (" or draft_tensor_parallel_size" if settings.largest_block else "")
        return (
            f" The card has {gigabytes(self._card.total)}, and gpu_memory_utilization is "
            f"{settings.gpu_memory_utilization}. Raising that makes room, as does a larger {ranks}, or a "
            "smaller max_num_seqs or max_num_batched_tokens."
        )

    def estimate(self) -> CacheSize:
        """As far as can be told before loading."""
        try:
            return self._grant(self._models, self._share, self._overhead, self.note)
        except StartupError:  # refused again, with advice that leaves room for what is still unmeasured
            cautious = self._overhead + len(self._models) * _UNMEASURED_BYTES
            return self._grant(self._models, self._share, cautious, self.note)

    def cache_size(self, rehearse: Callable[[], None]) -> CacheSize:
        """Once the weights are loaded. `rehearse` runs the largest pass."""
        mine, plan = self._checkpoint.rank_cache_spec, self._plan
        caches = self._share - sum(each.weight_bytes for each in self._models) - self._overhead
        room = plan.divide(self._models, caches, plan.max_size)
        cache = caches * plan.bytes([mine], room) // max(plan.bytes(self._models, room), 1)
        part = mine.weight_bytes + self._overhead // len(self._models) + cache
        loaded = mine._replace(weight_bytes=self._card.held() - self._held_before)
        # Graphs keep working memory of their own, beside that of the passes that are too large for them.
        working = self._card.peak(rehearse) * (1 if self._settings.enforce_eager else 2) + _DRIVER_BYTES
        if (there := loaded.weight_bytes + self._card.free()) < part:
            return self._grant([loaded], there, working, " Something else is using the rest of the card.")
        return self._grant([loaded], part, working, self.note)

    def _grant(self, models: Sequence[CacheSpec], free: int, working: int, note: str) -> CacheSize:
        return fit_cache_size(
            self._settings, self._wanted, models, self._checkpoint.max_model_len, free, working, note
        )


class CpuMemoryBudget:
    """Decided before loading: a cache takes no RAM until it fills, so what is left afterwards says little."""

    def __init__(self, resolved: ResolvedConfig, checkpoint: Checkpoint, device: torch.device) -> None:
        settings, target = resolved.settings, resolved.target
        # The target has counted its drafter, and is in memory already.
        models = _housemates(resolved, checkpoint) if checkpoint is target else [checkpoint]
        wanted = desired_cache_size(settings, target.rank_cache_spec, target.max_model_len, device)
        footprints, free = [each.rank_cache_spec for each in models], available_memory()
        self._room = fit_cache_size(settings, wanted, footprints, checkpoint.max_model_len, free)
        self.usual_size = self._room
        if _serves_several(resolved, checkpoint):  # the rest is touched only if several do need it
            most = CacheSize(*(_TARGETS_PER_DRAFTER * each for each in wanted))
            unbound = replace(settings, kv_cache_memory_bytes=None)
            self._room = fit_cache_size(unbound, most, footprints, checkpoint.max_model_len, free)

    def cache_size(self, rehearse: Callable[[], None]) -> CacheSize:
        return self._room


@contextmanager
def memory_budget_for(
    resolved: ResolvedConfig, checkpoint: Checkpoint, device: torch.device
) -> Iterator[GpuMemoryBudget | CpuMemoryBudget]:
    """For loading a model within. It refuses at once one that plainly cannot fit."""
    if device.type == "cpu":
        yield CpuMemoryBudget(resolved, checkpoint, device)
        return
    budget = GpuMemoryBudget(resolved, checkpoint, card := GpuMemory(device))
    budget.estimate()
    free = card.free()
    try:
        yield budget
    except torch.OutOfMemoryError as error:
        raise StartupError(
            f"{checkpoint.source.name} ran out of GPU memory as it loaded. Its weights need "
            f"{gigabytes(checkpoint.rank_cache_spec.weight_bytes)}, and {gigabytes(free)} of the card's "
            f"{gigabytes(card.total)} was free. End other programs on the card, or lower max_num_seqs, "
            "max_num_batched_tokens or gpu_memory_utilization."
        ) from error
