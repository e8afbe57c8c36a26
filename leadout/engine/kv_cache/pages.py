"""The page pool of full-attention layers, whose calls every other kind of layer follows.

A sequence's cache goes through `reuse`, then `reserve`, `prepare_pass`, `commit` and `trim` in each step, and
at last `free`. A page may be freed while a launched pass still uses it. The device runs its work in order, so
whoever gets the page next writes to it only after that pass.
"""

import math
from typing import NamedTuple

from leadout.engine.kv_cache.allocator import PageAllocator
from leadout.engine.kv_cache.sequence_cache import SequenceCache
from leadout.kernels.constants import PAGE_SIZE

UNBOUNDED = 1 << 40  # a length or an index that is beyond any real one


class StateRun(NamedTuple):
    """What the recurrent layers need for one sequence in one pass: a row of the kernels' `state_runs`."""

    source: int
    slot: int
    max_stored: int
    snapshot: int = -1
    snapshot_length: int = 0


class PagePool:
    """Allocates the KV cache pages of a model that has only full attention, with prefix caching."""

    def __init__(
        self, size: int, prefix_caching: bool, usual_size: int | None = None, lookahead_pages: int = 0
    ) -> None:
        """Create a pool of `size` pages, of which the prefix cache may fill `usual_size`.

        A cached prefix is reused only if `lookahead_pages` further pages match too.
        """
        self.size = size
        self.allocator = PageAllocator(size, usual_size)
        self._prefix_caching = prefix_caching
        self._lookahead_pages = lookahead_pages

    @property
    def used(self) -> int:
        """The pages that sequences hold."""
        return len(self.allocator.ref_counts)

    def max_reservable(self, cache: SequenceCache) -> int:
        """The greatest length that `reserve` would grant now."""
        free_pages = self.size - len(self.allocator.ref_counts)
        return (len(cache.full.pages) + free_pages) * PAGE_SIZE

    def num_reusable(self, cache: SequenceCache, limit: int) -> int:
        """How many of the first `limit` tokens the prefix cache could supply."""
        return self._matching_pages(cache, limit) * PAGE_SIZE

    def reuse(self, cache: SequenceCache, limit: int) -> None:
        """Start an empty cache on its longest cached prefix, of at most `limit` tokens."""
        self._adopt(cache, self._matching_pages(cache, limit))

    def reserve(self, cache: SequenceCache, length: int) -> bool:
        """Make room for `length` positions, or change nothing and return False."""
        if length <= cache.num_reserved:
            return True
        if length > self.max_reservable(cache):
            return False
        self._grow(cache, math.ceil(length / PAGE_SIZE))
        return True

    def prepare_pass(self, cache: SequenceCache, end: int, num_in_flight: int) -> StateRun | None:
        """Prepare a sequence's cache for a pass that computes reserved positions up to `end`.

        Full attention needs nothing. In a `HybridPool`, sliding windows take their pages here, and recurrent
        layers return their `StateRun`. By the time that the pass runs, up to `num_in_flight` tokens may have
        followed `cache.tokens`.
        """
        return None

    def commit(self, cache: SequenceCache, num_computed: int) -> None:
        """Mark the first `num_computed` positions as valid, and add full pages to the prefix cache."""
        cache.num_computed = num_computed
        table = cache.full
        while self._prefix_caching and table.num_published < cache.num_certain // PAGE_SIZE:
            self.allocator.publish(table.pages[table.num_published], cache.digest(table.num_published))
            table.num_published += 1

    def trim(self, cache: SequenceCache) -> None:
        """Free the pages that only rejected draft tokens needed. The sequence must have no pass in flight."""
        self._shrink(cache, math.ceil(max(cache.num_computed, len(cache.tokens)) / PAGE_SIZE))

    def free(self, cache: SequenceCache) -> None:
        """Release all of a sequence's pages. Those that are published stay in the prefix cache."""
        self._shrink(cache, 0)
        cache.num_computed = 0
        cache.full.num_published = 0

    def _matching_pages(self, cache: SequenceCache, limit: int) -> int:
        """Return the length, in pages, of the longest cached prefix of at most `limit` tokens."""
        if not self._prefix_caching:
            return 0
        max_pages = min(limit // PAGE_SIZE + self._lookahead_pages, len(cache.tokens) // PAGE_SIZE)
        pages = 0
        while pages < max_pages and cache.digest(pages) in self.allocator.by_digest:
            pages += 1
        return max(pages - self._lookahead_pages, 0)

    def _adopt(self, cache: SequenceCache, num_pages: int) -> None:
        """Share the first `num_pages` pages from the prefix cache, and count their positions as computed."""
        cache.full.pages += [self.allocator.share(cache.digest(page)) for page in range(num_pages)]
        cache.full.num_published = num_pages
        cache.num_computed = num_pages * PAGE_SIZE

    def _grow(self, cache: SequenceCache, num_pages: int) -> None:
        while len(cache.full.pages) < num_pages:
            cache.full.pages.append(self.allocator.allocate())
        cache.num_reserved = num_pages * PAGE_SIZE

    def _shrink(self, cache: SequenceCache, num_pages: int) -> None:
        # From the end, so that a prefix stays cached for longer than what follows it.
        while len(cache.full.pages) > num_pages:
            self.allocator.release(cache.full.pop())
        cache.num_reserved = min(cache.num_reserved, num_pages * PAGE_SIZE)
