"""Who holds which page of the KV cache, and which prefixes the idle pages still remember."""

import hashlib
import math
from array import array
from collections import Counter, OrderedDict
from dataclasses import dataclass, field

from leadout.kernels.constants import PAGE_SIZE


@dataclass(eq=False)
class Context:
    """Some tokens, and the pages that hold the keys and values of the first `cached` of them."""

    tokens: list[int]
    salt: str = ""
    cached: int = 0
    pages: list[int] = field(default_factory=list)
    published: int = 0  # how many of its pages others may reuse
    _digests: list[bytes] = field(default_factory=list)

    def digest(self, page: int) -> bytes:
        """Names a full page by everything up to its end. A collision would leak text, hence SHA-256."""
        while (start := len(self._digests) * PAGE_SIZE) <= page * PAGE_SIZE:
            parent = (
                self._digests[-1] if self._digests else hashlib.sha256(ascii(self.salt).encode()).digest()
            )
            content = array("q", self.tokens[start : start + PAGE_SIZE])
            self._digests.append(hashlib.sha256(parent + content.tobytes()).digest())
        return self._digests[page]


class PagePool:
    def __init__(self, size: int, reuse_prefixes: bool, usual: int | None = None) -> None:
        """Pages beyond the `usual` number go only to running requests, never to keeping a prefix."""
        self.size, self._reuse_prefixes, self._usual = size, reuse_prefixes, min(usual or size, size)
        self._holders: Counter[int] = Counter()
        self._blank = list(reversed(range(size)))  # a stack, so that few distinct pages are touched
        self._idle: OrderedDict[int, None] = OrderedDict()  # published but unheld, oldest first
        self._by_digest: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        return len(self._holders)

    def room(self, context: Context) -> int:
        """The most tokens that `context` could reserve now."""
        return (len(context.pages) + self.size - self.used) * PAGE_SIZE

    def reuse(self, context: Context, needed: int | None = None) -> None:
        """Start an empty context on the longest known prefix, short of the first token whose logits it needs.

        That is its last, unless `needed` gives another position.
        """
        needed = len(context.tokens) - 1 if needed is None else needed
        for index in range(needed // PAGE_SIZE if self._reuse_prefixes else 0):
            if (page := self._by_digest.get(context.digest(index))) is None:
                break
            self._idle.pop(page, None)
            self._hold(context, page)
        context.published = len(context.pages)
        context.cached = context.published * PAGE_SIZE

    def reserve(self, context: Context, length: int) -> bool:
        """Make room for `length` tokens, or change nothing and return False."""
        if length > self.room(context):
            return False
        while len(context.pages) * PAGE_SIZE < length:
            crowded = self._idle and self.used + len(self._idle) >= self._usual
            self._hold(context, self._evict() if crowded else self._blank.pop())
        return True

    def commit(self, context: Context, cached: int) -> None:
        """Record that the first `cached` positions are right, and give back the room of rejected guesses."""
        context.cached = cached
        self._shrink(context, math.ceil(max(cached, len(context.tokens)) / PAGE_SIZE))
        while self._reuse_prefixes and context.published < min(cached, len(context.tokens)) // PAGE_SIZE:
            page, digest = context.pages[context.published], context.digest(context.published)
            if self._by_digest.setdefault(digest, page) == page:
                self._digest_of[page] = digest
            context.published += 1

    def free(self, context: Context) -> None:
        self._shrink(context, 0)
        context.cached = context.published = 0

    def _hold(self, context: Context, page: int) -> None:
        self._holders[page] += 1
        context.pages.append(page)

    def _shrink(self, context: Context, pages: int) -> None:
        # From the end, so that a prefix outlives what follows it.
        while len(context.pages) > pages:
            page = context.pages.pop()
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            del self._holders[page]
            if page in self._digest_of:
                self._idle[page] = None
            else:
                self._blank.append(page)

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._by_digest[self._digest_of.pop(page)]
        return page
