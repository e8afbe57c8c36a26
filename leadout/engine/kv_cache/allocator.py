"""Hands out numbered pages, and keeps the idle ones that hold a known prefix."""

from collections import Counter, OrderedDict


class PageAllocator:
    """A reference-counted allocator with a prefix cache. Snapshots of recurrent state use one too.

    A page that is published under a digest keeps its content while nobody holds it, until it is needed for
    something else. The least recently used goes first.
    """

    def __init__(self, size: int, usual_size: int | None = None) -> None:
        """Create `size` blank pages.

        Once `usual_size` pages are held or cached, cached ones are evicted before any blank one is taken.
        """
        self._usual_size = min(usual_size or size, size)
        self.ref_counts: Counter[int] = Counter()  # of the pages that are held
        self.by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}
        self._blank = list(reversed(range(size)))  # a stack, so that few distinct pages are touched
        self._idle: OrderedDict[int, None] = OrderedDict()  # published but not held, oldest first

    @property
    def is_exhausted(self) -> bool:
        return not self._blank and not self._idle

    def allocate(self) -> int:
        """Take a page to write to, evicting a cached one if need be."""
        if self._idle and len(self.ref_counts) + len(self._idle) >= self._usual_size:
            oldest = next(iter(self._idle))
            self.evict(self._digests[oldest])
        page = self._blank.pop()
        self.ref_counts[page] = 1
        return page

    def share(self, digest: bytes) -> int:
        """Take a reference to the page that is published under `digest`."""
        page = self.by_digest[digest]
        self._idle.pop(page, None)
        self.ref_counts[page] += 1
        return page

    def publish(self, page: int, digest: bytes) -> None:
        """Add a page to the prefix cache, unless another is there under the same digest."""
        if digest not in self.by_digest:
            self.by_digest[digest] = page
            self._digests[page] = digest

    def release(self, page: int) -> None:
        """Give back one reference to a page."""
        self.ref_counts[page] -= 1
        if self.ref_counts[page] > 0:
            return
        del self.ref_counts[page]
        if page in self._digests:
            self._idle[page] = None
        else:
            self._blank.append(page)

    def demote(self, digest: bytes) -> None:
        """Make a cached page the next to be evicted, unless a sequence still uses it."""
        page = self.by_digest.get(digest, -1)
        if page in self._idle:
            self._idle.move_to_end(page, last=False)

    def evict(self, digest: bytes) -> None:
        """Drop a page from the prefix cache, unless a sequence still uses it."""
        page = self.by_digest.get(digest, -1)
        if page in self._idle:
            del self._idle[page]
            del self._digests[page]
            del self.by_digest[digest]
            self._blank.append(page)
