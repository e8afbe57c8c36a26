"""Decides how many pages the KV cache gets, and refuses a model that cannot fit."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from leadout.engine.settings import EngineSettings
from leadout.errors import StartupError
from leadout.kernels.constants import PAGE_SIZE
from leadout.machine import available_memory, gigabytes

_CPU_CACHE_BYTES = 3 << 29
_WORKING_BYTES = 512 << 20  # activations, logits and the copy of a weight that is being packed


class Footprint(NamedTuple):
    weight_bytes: int
    page_bytes: int


def pages_wanted(settings: EngineSettings, target: Footprint, context: int, device: torch.device) -> int:
    """The size of the target's cache where memory is plentiful. Its drafter gets as many pages."""
    one_request = math.ceil(context / PAGE_SIZE)
    if settings.kv_cache_memory_bytes is None:
        usual = max(_CPU_CACHE_BYTES // target.page_bytes, one_request) if device.type == "cpu" else math.inf
        return int(min(usual, settings.max_num_seqs * one_request))
    if (pages := settings.kv_cache_memory_bytes // target.page_bytes) < one_request:
        raise StartupError(
            f"kv_cache_memory_bytes holds {pages * PAGE_SIZE} tokens, but one request may need {context}. "
            f"Raise it to {one_request * target.page_bytes}, or lower max_model_len."
        )
    return pages


def free_bytes(settings: EngineSettings, device: torch.device) -> int:
    if device.type == "cpu":
        return available_memory()
    return int(torch.cuda.get_device_properties(device).total_memory * settings.gpu_memory_utilization)


def pages_that_fit(name: str, models: Sequence[Footprint], context: int, free: int) -> int:
    """How many pages each of `models` can have, side by side in `free` bytes."""
    weights, page_bytes = map(sum, zip(*models, strict=True))
    pages, needed = (free - weights - _WORKING_BYTES) // page_bytes, math.ceil(context / PAGE_SIZE)
    if pages < needed:
        advice = (
            f"Set max_model_len to {pages * PAGE_SIZE} or less." if pages > 0 else "Choose a smaller model."
        )
        raise StartupError(
            f"{name} does not fit in memory: it needs {gigabytes(weights)} for weights, "
            f"{gigabytes(needed * page_bytes)} to cache {context} tokens and {gigabytes(_WORKING_BYTES)} to "
            f"work in, and {gigabytes(max(free, 0))} is free. {advice}"
        )
    return pages
