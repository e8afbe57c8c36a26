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


def pages_granted(
    settings: EngineSettings, wanted: int, models: Sequence[Footprint], context: int, free: int
) -> int:
    """Pages for each of `models`, side by side in `free` bytes. A size that was asked for must fit."""
    weights, page_bytes = map(sum, zip(*models, strict=True))
    fitting = (free - weights - _WORKING_BYTES) // page_bytes
    needed = wanted if settings.kv_cache_memory_bytes else math.ceil(context / PAGE_SIZE)
    if fitting >= needed:
        return min(fitting, wanted)
    if fitting < 1:
        advice = "Choose a smaller model."
    elif settings.kv_cache_memory_bytes:
        advice = "Lower kv_cache_memory_bytes."
    else:
        advice = f"Set max_model_len to {fitting * PAGE_SIZE} or less."
    raise StartupError(
        f"{settings.model} does not fit in memory: it needs {gigabytes(weights)} for weights, "
        f"{gigabytes(needed * page_bytes)} to cache {needed * PAGE_SIZE} tokens and "
        f"{gigabytes(_WORKING_BYTES)} to work in, and {gigabytes(max(free, 0))} is free. {advice}"
    )
