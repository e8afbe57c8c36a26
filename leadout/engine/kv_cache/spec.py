"""The memory that a model takes: its weights, and a cache with room for each kind of layer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from leadout.engine.config import EngineSettings
from leadout.engine.kv_cache.pages import PagePool, Shelf, StatePool
from leadout.engine.kv_cache.states import MixedPool, StateSlotPool, WindowPool
from leadout.kernels.constants import PAGE_SIZE
from leadout.kernels.interface import DeltaStates, Kernels, KVPages
from leadout.models.interface import CacheShape, KVShape

FULL_ATTENTION, RECURRENT = 0, -1  # kinds of layer. Any other kind is the window of a sliding one.


def layer_kind(shape: CacheShape) -> int:
    return shape.window if isinstance(shape, KVShape) else RECURRENT


class CacheSize(NamedTuple):
    """The size of a cache."""

    pages: int  # in each full layer
    state_slots: int  # how many long requests the sliding and recurrent layers hold at once


class LayerStorage(NamedTuple):
    """What one layer keeps."""

    shape: CacheShape
    tensors: KVPages | DeltaStates


class CacheSpec(NamedTuple):
    weight_bytes: int
    shapes: tuple[CacheShape, ...]
    cache_dtype: torch.dtype

    @property
    def page_bytes(self) -> int:
        """Over the full layers."""
        return sum(
            _page_bytes(each, self.cache_dtype)
            for each in self.shapes
            if isinstance(each, KVShape) and not each.window
        )


@dataclass(frozen=True)
class CacheLayout:
    """What a `Room` comes to in each kind of layer: as bytes, as tensors, and as the pool that lends them."""

    settings: EngineSettings
    max_model_len: int  # the most tokens in a sequence

    @property
    def min_size(self) -> CacheSize:
        return CacheSize(math.ceil(self.max_model_len / PAGE_SIZE), 1)

    @property
    def max_size(self) -> CacheSize:
        return CacheSize(self.min_size.pages * self.settings.max_num_seqs, self.settings.max_num_seqs)

    def bytes(self, models: Sequence[CacheSpec], room: CacheSize) -> int:
        return sum(self._bytes(shape, each.cache_dtype, room) for each in models for shape in each.shapes)

    def divide(self, models: Sequence[CacheSpec], budget: int, most: CacheSize) -> CacheSize:
        """The room that each of `models` gets from `budget` bytes. There is a seat even if it does not fit.

        Seats take up to half, or less if the longest request would lack pages, or more if pages are to spare.
        """
        fixed = self.bytes(models, CacheSize(0, 0))
        page, seat = (self.bytes(models, each) - fixed for each in (CacheSize(1, 0), CacheSize(0, 1)))
        spare, useful = budget - fixed, min(most.pages, most.state_slots * self.min_size.pages)
        share = max(min(spare // 2, spare - self.min_size.pages * page), spare - useful * page)
        seats = min(max(share // seat, 1), most.state_slots) if seat else most.state_slots
        if (spare := spare - seats * seat) < 0:
            return CacheSize(0, seats)
        return CacheSize(min(spare // page, most.pages) if page else useful, seats)

    def allocate(
        self, shape: CacheShape, dtype: torch.dtype, room: CacheSize | None, kernels: Kernels
    ) -> LayerStorage:
        """With no `room`, only the one page or seat that a rehearsal needs."""
        if isinstance(shape, KVShape):
            pages = self._pages(shape.window, room) if room else 1
            return LayerStorage(shape, kernels.allocate_pages(pages, shape.heads, shape.head_size, dtype))
        seats, snapshots = (room.state_slots, self._snapshots(room)) if room else (1, 0)
        return LayerStorage(shape, kernels.allocate_states(shape, seats, snapshots, self._guesses))

    def pool(
        self, shapes: Sequence[CacheShape], room: CacheSize, usual: CacheSize | None, margin: int
    ) -> PagePool:
        """Room beyond the `usual` goes only to running requests."""
        reuse, usual = self.settings.enable_prefix_caching, usual or room
        others: dict[int, StatePool] = {}
        for kind in {*map(layer_kind, shapes)} - {FULL_ATTENTION}:
            if kind == RECURRENT:
                snapshots = Shelf(self._snapshots(room), self._snapshots(usual))
                others[kind] = StateSlotPool(room.state_slots, snapshots, self._guesses, margin)
            else:
                span, pages = self._span(kind), Shelf(self._pages(kind, room), self._pages(kind, usual))
                others[kind] = WindowPool(kind, span, room.state_slots * span, pages, reuse, margin)
        sizes = room.pages, reuse, usual.pages, margin
        return MixedPool(*sizes, others) if others else PagePool(*sizes)

    @property
    def _guesses(self) -> int:
        """The most that are cached at once: a drafter's block, and the one that it drafts ahead."""
        return 2 * self.settings.largest_block + 2

    @property
    def _passing(self) -> int:
        """Pages for the prompt tokens of one pass."""
        return math.ceil((self.settings.token_budget + self.settings.max_num_seqs) / PAGE_SIZE)

    def _span(self, window: int) -> int:
        """Pages for one context's window and guesses. These and its run may each begin within a page."""
        return math.ceil((min(window, self.max_model_len) + self._guesses) / PAGE_SIZE) + 2

    def _pages(self, window: int, room: CacheSize) -> int:
        return room.state_slots * self._span(window) + self._passing if window else room.pages

    def _snapshots(self, room: CacheSize) -> int:
        return 2 * room.state_slots + 2 if self.settings.enable_prefix_caching else 0

    def _bytes(self, shape: CacheShape, dtype: torch.dtype, room: CacheSize) -> int:
        if isinstance(shape, KVShape):
            return self._pages(shape.window, room) * _page_bytes(shape, dtype)
        sizes = shape.state_sizes(room.state_slots, self._snapshots(room), self._guesses)
        return sum(map(math.prod, sizes)) * torch.float32.itemsize


def _page_bytes(shape: KVShape, dtype: torch.dtype) -> int:
    return 2 * PAGE_SIZE * shape.heads * shape.head_size * dtype.itemsize
