"""The size of a model's cache: what each kind of layer needs, in bytes, as tensors and as page pools."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from leadout.engine import prediction
from leadout.engine.config import EngineSettings
from leadout.engine.kv_cache.allocator import PageAllocator
from leadout.engine.kv_cache.hybrid import HybridPool, LayerPool
from leadout.engine.kv_cache.pages import PagePool
from leadout.engine.kv_cache.recurrent import StateSlotPool
from leadout.engine.kv_cache.sliding_window import WindowPool
from leadout.kernels.constants import PAGE_SIZE
from leadout.kernels.interface import DeltaStates, Kernels, KVPages
from leadout.models.interface import CacheShape, KVShape

# Kinds of layer. The kind of a sliding-window layer is the length of its window.
FULL_ATTENTION = 0
RECURRENT = -1


def layer_kind(shape: CacheShape) -> int:
    """`FULL_ATTENTION`, `RECURRENT` or a window's length. Layers of one kind share their page tables."""
    return shape.window if isinstance(shape, KVShape) else RECURRENT


class CacheSize(NamedTuple):
    """The capacity of one model's cache."""

    pages: int  # in each full-attention layer
    state_slots: int  # how many long sequences the sliding-window and recurrent layers hold at once


class LayerStorage(NamedTuple):
    """The allocated cache of one layer."""

    shape: CacheShape
    tensors: KVPages | DeltaStates


class CacheSpec(NamedTuple):
    """What decides a model's memory: the size of its weights, and what each layer caches."""

    weight_bytes: int
    shapes: tuple[CacheShape, ...]
    cache_dtype: torch.dtype

    @property
    def page_bytes(self) -> int:
        """The bytes of one page, summed over the full-attention layers."""
        return sum(
            _page_bytes(shape, self.cache_dtype)
            for shape in self.shapes
            if isinstance(shape, KVShape) and not shape.window
        )


@dataclass(frozen=True)
class CacheLayout:
    """Turns a `CacheSize` into bytes, into each layer's tensors, and into the pool that hands them out."""

    settings: EngineSettings
    max_model_len: int

    @property
    def min_size(self) -> CacheSize:
        """Enough for one sequence of `max_model_len` tokens."""
        return CacheSize(pages=math.ceil(self.max_model_len / PAGE_SIZE), state_slots=1)

    @property
    def max_size(self) -> CacheSize:
        """Enough for `max_num_seqs` sequences of `max_model_len` tokens."""
        max_num_seqs = self.settings.max_num_seqs
        return CacheSize(pages=self.min_size.pages * max_num_seqs, state_slots=max_num_seqs)

    def bytes(self, models: Sequence[CacheSpec], size: CacheSize) -> int:
        """The memory that the caches of `models` take together, if each has this size."""
        return sum(
            self._layer_bytes(shape, model.cache_dtype, size) for model in models for shape in model.shapes
        )

    def divide(self, models: Sequence[CacheSpec], budget: int, limit: CacheSize) -> CacheSize:
        """Split `budget` bytes between pages and state slots, giving each of `models` the same size.

        State slots take up to half of the budget. They take less if the longest sequence would then lack
        pages, and more if there would be more pages than sequences can use. The result never exceeds
        `limit`, and has one state slot even if that does not fit.
        """
        fixed_bytes = self.bytes(models, CacheSize(0, 0))
        page_bytes = self.bytes(models, CacheSize(1, 0)) - fixed_bytes
        slot_bytes = self.bytes(models, CacheSize(0, 1)) - fixed_bytes
        available = budget - fixed_bytes
        useful_pages = min(limit.pages, limit.state_slots * self.min_size.pages)

        state_slots = limit.state_slots
        if slot_bytes:
            slot_budget = min(available // 2, available - self.min_size.pages * page_bytes)
            slot_budget = max(slot_budget, available - useful_pages * page_bytes)
            state_slots = min(max(slot_budget // slot_bytes, 1), limit.state_slots)

        page_budget = available - state_slots * slot_bytes
        if page_budget < 0:
            return CacheSize(0, state_slots)
        if not page_bytes:  # no layer has full attention, so pages are only bookkeeping
            return CacheSize(useful_pages, state_slots)
        return CacheSize(min(page_budget // page_bytes, limit.pages), state_slots)

    def allocate(
        self, shape: CacheShape, dtype: torch.dtype, size: CacheSize | None, kernels: Kernels
    ) -> LayerStorage:
        """Allocate one layer's cache. With no `size`, it has the one page or slot of a profile run."""
        if isinstance(shape, KVShape):
            pages = self._num_pages(shape.window, size) if size else 1
            return LayerStorage(shape, kernels.allocate_pages(pages, shape.heads, shape.head_size, dtype))
        slots = size.state_slots if size else 1
        snapshots = self._num_snapshots(size) if size else 0
        return LayerStorage(shape, kernels.allocate_states(shape, slots, snapshots, self._max_draft_tokens))

    def pool(
        self,
        shapes: Sequence[CacheShape],
        size: CacheSize,
        usual_size: CacheSize | None,
        lookahead_pages: int,
    ) -> PagePool:
        """Build the pool that hands out a cache of this size.

        The prefix cache fills only `usual_size`. Anything beyond that goes only to running sequences.
        A cached prefix is reused only if `lookahead_pages` more pages match too.
        """
        prefix_caching = self.settings.enable_prefix_caching
        usual_size = usual_size or size
        layer_pools: dict[int, LayerPool] = {}
        for kind in {layer_kind(shape) for shape in shapes} - {FULL_ATTENTION}:
            if kind == RECURRENT:
                snapshots = PageAllocator(self._num_snapshots(size), self._num_snapshots(usual_size))
                layer_pools[kind] = StateSlotPool(size.state_slots, snapshots, lookahead_pages)
            else:
                span = self._window_pages(kind)
                pages = PageAllocator(self._num_pages(kind, size), self._num_pages(kind, usual_size))
                layer_pools[kind] = WindowPool(
                    kind, span, size.state_slots * span, pages, prefix_caching, lookahead_pages
                )
        if layer_pools:
            return HybridPool(size.pages, prefix_caching, usual_size.pages, lookahead_pages, layer_pools)
        return PagePool(size.pages, prefix_caching, usual_size.pages, lookahead_pages)

    @property
    def _max_draft_tokens(self) -> int:
        """The most unverified tokens that a sequence has cached: two blocks, or one of a prediction."""
        return max(2 * self.settings.largest_block + 2, prediction.MIN_BLOCK_SIZE)

    @property
    def _prefill_pages(self) -> int:
        """The pages that the prefill chunks of one pass need beyond their sequences' windows."""
        return math.ceil((self.settings.token_budget + self.settings.max_num_seqs) / PAGE_SIZE)

    def _window_pages(self, window: int) -> int:
        """The pages that one sequence's sliding window and draft tokens can span."""
        tokens = min(window, self.max_model_len) + self._max_draft_tokens
        # The window and the scheduled tokens may each begin in the middle of a page.
        return math.ceil(tokens / PAGE_SIZE) + 2

    def _num_pages(self, window: int, size: CacheSize) -> int:
        """The pages of an attention layer. `window` is 0 for full attention."""
        if not window:
            return size.pages
        return size.state_slots * self._window_pages(window) + self._prefill_pages

    def _num_snapshots(self, size: CacheSize) -> int:
        """How many recurrent states the prefix cache holds."""
        return 2 * size.state_slots + 2 if self.settings.enable_prefix_caching else 0

    def _layer_bytes(self, shape: CacheShape, dtype: torch.dtype, size: CacheSize) -> int:
        if isinstance(shape, KVShape):
            return self._num_pages(shape.window, size) * _page_bytes(shape, dtype)
        tensor_shapes = shape.state_sizes(size.state_slots, self._num_snapshots(size), self._max_draft_tokens)
        return sum(math.prod(tensor_shape) for tensor_shape in tensor_shapes) * torch.float32.itemsize


def _page_bytes(shape: KVShape, dtype: torch.dtype) -> int:
    """The bytes of one page of one layer, keys and values together."""
    return 2 * PAGE_SIZE * shape.heads * shape.head_size * dtype.itemsize
