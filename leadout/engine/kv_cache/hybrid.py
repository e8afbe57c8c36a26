"""One pool for a model that mixes full attention with sliding-window or recurrent layers."""

import math
from collections.abc import Mapping
from typing import Protocol

from leadout.engine.kv_cache.allocator import PageAllocator
from leadout.engine.kv_cache.pages import PagePool, StateRun
from leadout.engine.kv_cache.sequence_cache import SequenceCache
from leadout.kernels.constants import PAGE_SIZE


class LayerPool(Protocol):
    """The pool of one kind of layer other than full attention. Most calls are as in `PagePool`."""

    size: int
    allocator: PageAllocator

    @property
    def used(self) -> int: ...

    def max_reservable(self, cache: SequenceCache) -> int: ...

    def reusable_pages(self, cache: SequenceCache, max_pages: int) -> int:
        """The longest prefix, of at most `max_pages`, that these layers could start from."""

    def adopt(self, cache: SequenceCache, num_pages: int, common_pages: int) -> None:
        """Start from a reusable prefix. Earlier requests have begun with the first `common_pages`."""

    def reserve(self, cache: SequenceCache, num_pages: int) -> None:
        """Make room for a length that `max_reservable` allows."""

    def prepare_pass(self, cache: SequenceCache, end: int, num_in_flight: int) -> StateRun | None: ...

    def commit(self, cache: SequenceCache) -> None: ...

    def trim(self, cache: SequenceCache) -> None: ...

    def free(self, cache: SequenceCache) -> None: ...


class HybridPool(PagePool):
    """A page pool that passes each call on to the `layer_pools` of sliding-window and recurrent layers.

    If no layer has full attention, its own pages have no memory behind them, and are only bookkeeping.
    """

    def __init__(
        self,
        size: int,
        prefix_caching: bool,
        usual_size: int | None,
        lookahead_pages: int,
        layer_pools: Mapping[int, LayerPool],
    ) -> None:
        super().__init__(size, prefix_caching, usual_size, lookahead_pages)
        self.layer_pools = layer_pools  # by kind of layer

    @property
    def used(self) -> int:
        """How full the fullest kind of layer's pool is, expressed as a number of pages out of `size`."""
        shares = [math.ceil(self.size * pool.used / pool.size) for pool in self.layer_pools.values()]
        return max(super().used, *shares)

    def max_reservable(self, cache: SequenceCache) -> int:
        lengths = [pool.max_reservable(cache) for pool in self.layer_pools.values()]
        return min(super().max_reservable(cache), *lengths)

    def num_reusable(self, cache: SequenceCache, limit: int) -> int:
        return self._reusable_by_all(cache, self._matching_pages(cache, limit)) * PAGE_SIZE

    def reuse(self, cache: SequenceCache, limit: int) -> None:
        common_pages = self._matching_pages(cache, limit)
        num_pages = self._reusable_by_all(cache, common_pages)
        self._adopt(cache, num_pages)
        for pool in self.layer_pools.values():
            pool.adopt(cache, num_pages, common_pages)

    def prepare_pass(self, cache: SequenceCache, end: int, num_in_flight: int) -> StateRun | None:
        state_run = None
        for pool in self.layer_pools.values():
            state_run = pool.prepare_pass(cache, end, num_in_flight) or state_run
        return state_run

    def commit(self, cache: SequenceCache, num_computed: int) -> None:
        super().commit(cache, num_computed)
        for pool in self.layer_pools.values():
            pool.commit(cache)

    def trim(self, cache: SequenceCache) -> None:
        super().trim(cache)
        for pool in self.layer_pools.values():
            pool.trim(cache)

    def free(self, cache: SequenceCache) -> None:
        super().free(cache)
        for pool in self.layer_pools.values():
            pool.free(cache)

    def _grow(self, cache: SequenceCache, num_pages: int) -> None:
        super()._grow(cache, num_pages)
        for pool in self.layer_pools.values():
            pool.reserve(cache, num_pages)

    def _reusable_by_all(self, cache: SequenceCache, max_pages: int) -> int:
        """The longest prefix that every kind of layer can start from."""
        while True:
            pages = min(pool.reusable_pages(cache, max_pages) for pool in self.layer_pools.values())
            if pages == max_pages:
                return pages
            max_pages = pages
