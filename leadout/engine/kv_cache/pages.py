"""Who holds which page of the KV cache, and which prefixes the idle pages still remember."""

import hashlib
import math
from array import array
from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from typing import Protocol

from leadout.kernels.constants import PAGE_SIZE

CacheSlots = tuple[list[int], list[int]]  # a run's slots and its page table, in one kind of layer


@dataclass(eq=False)
class Context:
    """Some tokens, and the pages that hold the keys and values of the first `cached` of them.

    The tokens are certain. Whatever is cached beyond them is a guess, which lowering `cached` drops.
    """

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


class StatePool(Protocol):
    """What a kind of layer keeps in place of full pages. A call that `PagePool` has too means the same."""

    size: int
    used: int

    def room(self, context: Context) -> int: ...

    def reusable(self, context: Context, pages: int) -> int:
        """The longest prefix, of at most so many pages, that it could start from."""

    def adopt(self, context: Context, pages: int, shared: int) -> None:
        """Start from a reusable prefix. Earlier requests have begun with the first `shared` pages."""

    def reserve(self, context: Context, length: int) -> None:
        """`length` is within its room."""

    def lay_out(self, context: Context, positions: range) -> CacheSlots:
        """For a pass that is about to run."""

    def commit(self, context: Context) -> None: ...

    def free(self, context: Context) -> None: ...


class Shelf:
    """Numbered places, of pages or of snapshots. One that is published keeps its content while nobody
    holds it, until it is needed for something else.
    """

    def __init__(self, size: int, usual: int | None = None) -> None:
        """Places beyond the `usual` number go only to running requests, never to keeping a prefix."""
        self._usual = min(usual or size, size)
        self.holders: Counter[int] = Counter()
        self.by_digest: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}
        self._blank = list(reversed(range(size)))  # a stack, so that few distinct places are touched
        self._idle: OrderedDict[int, None] = OrderedDict()  # published but unheld, oldest first

    @property
    def full(self) -> bool:
        return not (self._blank or self._idle)

    def take(self) -> int:
        if self._idle and len(self.holders) + len(self._idle) >= self._usual:
            self.forget(self._digest_of[next(iter(self._idle))])
        self.holders[place := self._blank.pop()] = 1
        return place

    def share(self, digest: bytes) -> int:
        self._idle.pop(place := self.by_digest[digest], None)
        self.holders[place] += 1
        return place

    def publish(self, place: int, digest: bytes) -> None:
        if self.by_digest.setdefault(digest, place) == place:
            self._digest_of[place] = digest

    def release(self, place: int) -> None:
        self.holders[place] -= 1
        if self.holders[place]:
            return
        del self.holders[place]
        if place in self._digest_of:
            self._idle[place] = None
        else:
            self._blank.append(place)

    def demote(self, digest: bytes) -> None:
        """Makes it the next to go, unless somebody holds it."""
        if (place := self.by_digest.get(digest, -1)) in self._idle:
            self._idle.move_to_end(place, last=False)

    def forget(self, digest: bytes) -> None:
        """Unless somebody holds it."""
        if (place := self.by_digest.get(digest, -1)) in self._idle:
            del self._idle[place], self._digest_of[place], self.by_digest[digest]
            self._blank.append(place)


class PagePool:
    """The pages of the layers that attend to everything."""

    def __init__(self, size: int, reuse_prefixes: bool, usual: int | None = None, margin: int = 0) -> None:
        """A prefix is reused only if `margin` further pages match too."""
        self.size, self._reuse_prefixes, self._margin = size, reuse_prefixes, margin
        self._shelf = Shelf(size, usual)

    @property
    def used(self) -> int:
        return len(self._shelf.holders)

    def of_kind(self, kind: int) -> "PagePool | StatePool":
        """The part that serves one kind of layer."""
        return self

    def room(self, context: Context) -> int:
        """The most tokens that `context` could reserve now."""
        return (len(context.pages) + self.size - len(self._shelf.holders)) * PAGE_SIZE

    def reuse(self, context: Context, needed: int | None = None) -> None:
        """Start an empty context on the longest known prefix, short of the first token whose logits it needs.

        That is its last, unless `needed` gives another position.
        """
        self._adopt(context, self._reusable(context, needed))

    def reserve(self, context: Context, length: int) -> bool:
        """Make room for `length` tokens, or change nothing and return False."""
        if length > self.room(context):
            return False
        while len(context.pages) * PAGE_SIZE < length:
            context.pages.append(self._shelf.take())
        return True

    def lay_out(self, context: Context, positions: range) -> CacheSlots:
        return paged(context.pages, positions)

    def commit(self, context: Context, cached: int) -> None:
        """Record that the first `cached` positions are right, and give back the room of rejected guesses."""
        context.cached = cached
        self._shrink(context, math.ceil(max(cached, len(context.tokens)) / PAGE_SIZE))
        while self._reuse_prefixes and context.published < min(cached, len(context.tokens)) // PAGE_SIZE:
            self._shelf.publish(context.pages[context.published], context.digest(context.published))
            context.published += 1

    def free(self, context: Context) -> None:
        self._shrink(context, 0)
        context.cached = context.published = 0

    def _reusable(self, context: Context, needed: int | None) -> int:
        needed = len(context.tokens) - 1 if needed is None else needed
        most, known = min(needed // PAGE_SIZE + self._margin, len(context.tokens) // PAGE_SIZE), 0
        while self._reuse_prefixes and known < most and context.digest(known) in self._shelf.by_digest:
            known += 1
        return max(known - self._margin, 0)

    def _adopt(self, context: Context, pages: int) -> None:
        context.pages += [self._shelf.share(context.digest(page)) for page in range(pages)]
        context.published, context.cached = pages, pages * PAGE_SIZE

    def _shrink(self, context: Context, pages: int) -> None:
        # From the end, so that a prefix outlives what follows it.
        while len(context.pages) > pages:
            self._shelf.release(context.pages.pop())


def paged(pages: list[int], positions: range) -> CacheSlots:
    return [pages[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE for at in positions], pages
