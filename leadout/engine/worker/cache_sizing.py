"""The arithmetic of sizing a cache: how large it should be, and how much of that fits in given memory."""

import sys
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace

import torch

from leadout.engine.config import EngineSettings
from leadout.engine.kv_cache.spec import CacheLayout, CacheSize, CacheSpec
from leadout.errors import StartupError
from leadout.kernels.constants import PAGE_SIZE
from leadout.machine import gigabytes

# Activations, logits, and the copy of a weight that is being packed.
WORKING_BYTES = 512 << 20

_DEFAULT_CPU_CACHE_BYTES = 3 << 29
# Enough state slots to batch with, where a long context would otherwise leave only one.
_BATCHING_STATE_SLOTS = 16


def desired_cache_size(
    settings: EngineSettings, target: CacheSpec, max_model_len: int, device: torch.device
) -> CacheSize:
    """The size of the target's cache if memory were plentiful. A drafter needs as much for each target."""
    layout = CacheLayout(settings, max_model_len)
    min_bytes = layout.bytes([target], layout.min_size)
    requested_bytes = settings.kv_cache_memory_bytes
    if requested_bytes is not None:
        if requested_bytes < min_bytes:
            tokens = _longest_context_that_fits(layout, [target], requested_bytes)
            raise StartupError(
                f"kv_cache_memory_bytes holds {tokens} tokens, but one request may need {max_model_len}. "
                f"Raise it to {min_bytes}, or lower max_model_len."
            )
        return layout.divide([target], requested_bytes, layout.max_size._replace(pages=sys.maxsize))
    if device.type != "cpu":
        return layout.max_size

    size = layout.divide([target], max(_DEFAULT_CPU_CACHE_BYTES, min_bytes), layout.max_size)
    state_slots = max(size.state_slots, min(_BATCHING_STATE_SLOTS, layout.max_size.state_slots))
    # Pages cost nothing if no layer has full attention, so every slot can hold a whole context.
    pages = size.pages if target.page_bytes else state_slots * layout.min_size.pages
    return CacheSize(pages, state_slots)


def fit_cache_size(
    settings: EngineSettings,
    desired: CacheSize,
    models: Sequence[CacheSpec],
    max_model_len: int,
    free_bytes: int,
    working_bytes: int = WORKING_BYTES,
    hint: str = "",
) -> CacheSize:
    """The cache size, at most `desired`, with which all of `models` and their weights fit in `free_bytes`.

    Raises a StartupError, which ends with `hint`, if not even one sequence of `max_model_len` fits.
    A size that `kv_cache_memory_bytes` asks for is never reduced.
    """
    layout = CacheLayout(settings, max_model_len)
    weight_bytes = sum(model.weight_bytes for model in models)
    budget = free_bytes - weight_bytes - working_bytes
    if layout.bytes(models, desired) <= budget:
        return desired
    required = desired if settings.kv_cache_memory_bytes else layout.min_size
    required_bytes = layout.bytes(models, required)
    if required_bytes <= budget:
        return layout.divide(models, budget, desired)

    state_slots = _state_slots_to_advise(layout, models, budget)
    longest = _longest_context_that_fits(layout, models, budget, state_slots)
    if not longest:
        advice = "Choose a smaller model."
    elif settings.kv_cache_memory_bytes:
        advice = "Lower kv_cache_memory_bytes."
    else:
        advice = f"Set max_model_len to {longest} or less."
    raise StartupError(
        f"{settings.model} does not fit in memory: it needs {gigabytes(weight_bytes)} for weights, "
        f"{gigabytes(required_bytes)} to cache {required.pages * PAGE_SIZE} tokens and "
        f"{gigabytes(working_bytes)} to work in, and {gigabytes(max(free_bytes, 0))} is free. {advice}{hint}"
    )


def _state_slots_to_advise(layout: CacheLayout, models: Sequence[CacheSpec], budget: int) -> int:
    """How many state slots fit in their half of `budget`. An advised max_model_len leaves room for them."""

    def bytes_for(state_slots: int) -> int:
        return layout.bytes(models, CacheSize(0, state_slots))

    candidates = range(1, min(_BATCHING_STATE_SLOTS, layout.max_size.state_slots) + 1)
    half_budget = (budget + bytes_for(0)) // 2
    return max(bisect_right(candidates, half_budget, key=bytes_for), 1)


def _longest_context_that_fits(
    layout: CacheLayout, models: Sequence[CacheSpec], budget: int, state_slots: int = 1
) -> int:
    """The largest max_model_len at which one sequence's pages and the state slots fit in `budget` bytes."""

    def bytes_for(pages: int) -> int:
        shorter = replace(layout, max_model_len=pages * PAGE_SIZE)
        return shorter.bytes(models, CacheSize(pages, state_slots))

    candidates = range(1, layout.min_size.pages + 1)
    return bisect_right(candidates, budget, key=bytes_for) * PAGE_SIZE
