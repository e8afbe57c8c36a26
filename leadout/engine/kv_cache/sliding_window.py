"""The page pool of layers that attend only to a sliding window."""

import math

from leadout.engine.kv_cache.allocator import PageAllocator
from leadout.engine.kv_cache.pages import UNBOUNDED
from leadout.engine.kv_cache.sequence_cache import SequenceCache, WindowPageTable
from leadout.kernels.constants import PAGE_SIZE


class WindowPool:
    """The `LayerPool` of the sliding-window layers that have one length of window.

    To reserve, a sequence only claims a number of pages: those that it may hold between passes, which are at
    most `span`. It allocates them in `prepare_pass`. Beyond the `size` pages that can be claimed, the
    allocator has enough for one pass's prefill chunks.

    Pages that have slid out of the window are the first to be evicted from the prefix cache, or one long text
    would flush all other windows. The exceptions are the windows that a later request is likely to start
    from: at the end of the reused prefix, where the prompt diverged from earlier ones, at the prompt's end,
    and the latest.
    """

    def __init__(
        self,
        window: int,
        span: int,
        size: int,
        allocator: PageAllocator,
        prefix_caching: bool,
        lookahead_pages: int,
    ) -> None:
        self.size = size
        self.used = 0
        self.allocator = allocator
        self._window = window
        self._span = span
        self._prefix_caching = prefix_caching
        self._slack = 1 + lookahead_pages  # how many pages before a kept window a later request may start

    def max_reservable(self, cache: SequenceCache) -> int:
        pages = self.size - self.used + self._table(cache).num_claimed
        return UNBOUNDED if pages >= self._span else pages * PAGE_SIZE

    def reusable_pages(self, cache: SequenceCache, max_pages: int) -> int:
        pages = min(max_pages, self.max_reservable(cache) // PAGE_SIZE)
        # Walk back through the window that a prefix needs. A missing page ends the prefix there.
        page = pages - 1
        while page >= self._first_page(pages * PAGE_SIZE):
            if cache.digest(page) not in self.allocator.by_digest:
                pages = page
            page -= 1
        return pages

    def adopt(self, cache: SequenceCache, num_pages: int, common_pages: int) -> None:
        """Share the cached pages of the window that ends at `num_pages`, and choose which windows to keep."""
        table = self._table(cache)
        table.first_held = self._first_page(num_pages * PAGE_SIZE)
        table.pages = [0] * table.first_held
        table.pages += [
            self.allocator.share(cache.digest(page)) for page in range(table.first_held, num_pages)
        ]
        table.num_published = num_pages
        table.restart_points = [
            range(self._first_page(end * PAGE_SIZE) - self._slack, end)
            for end in (num_pages, common_pages, len(cache.tokens) // PAGE_SIZE)
        ]
        self.reserve(cache, num_pages)

    def reserve(self, cache: SequenceCache, num_pages: int) -> None:
        table = self._table(cache)
        self._claim(table, max(table.num_claimed, num_pages))

    def prepare_pass(self, cache: SequenceCache, end: int, num_in_flight: int) -> None:
        pages = self._table(cache).pages
        while len(pages) * PAGE_SIZE < end:
            pages.append(self.allocator.allocate())

    def commit(self, cache: SequenceCache) -> None:
        """Publish the pages that are full, and release those that have slid out of the window."""
        table = self._table(cache)
        while self._prefix_caching and table.num_published < cache.num_certain // PAGE_SIZE:
            self.allocator.publish(table.pages[table.num_published], cache.digest(table.num_published))
            table.num_published += 1
        while table.first_held < self._first_page(cache.num_certain):
            self.allocator.release(table.pages[table.first_held])
            far_behind = table.first_held - self._slack
            table.first_held += 1
            is_spared = any(far_behind in window for window in table.restart_points)
            if 0 <= far_behind < table.num_published and not is_spared:
                self.allocator.demote(cache.digest(far_behind))

    def trim(self, cache: SequenceCache) -> None:
        table = self._table(cache)
        while len(table.pages) > math.ceil(cache.num_computed / PAGE_SIZE):
            self.allocator.release(table.pop())
        self._claim(table, min(table.num_claimed, len(cache.full.pages)))

    def free(self, cache: SequenceCache) -> None:
        table = cache.windows.pop(self._window, WindowPageTable())
        self._claim(table, 0)
        for page in reversed(table.pages[table.first_held :]):
            self.allocator.release(page)

    def _table(self, cache: SequenceCache) -> WindowPageTable:
        if self._window not in cache.windows:
            cache.windows[self._window] = WindowPageTable()
        return cache.windows[self._window]

    def _first_page(self, position: int) -> int:
        """The first page to keep for a query at `position`.

        A whole window stays, since a drafter may attend from the position before, and see one key further.
        """
        return max(position - self._window, 0) // PAGE_SIZE

    def _claim(self, table: WindowPageTable, num_pages: int) -> None:
        """Set a sequence's claim to `num_pages`, or to `span` if that is less, and update `used`."""
        num_pages = min(num_pages, self._span)
        self.used += num_pages - table.num_claimed
        table.num_claimed = num_pages
