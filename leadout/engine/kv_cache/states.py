"""Sliding and recurrent layers keep less than every page. One pool answers for all of a model's kinds."""

import math
import sys
from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from leadout.engine.kv_cache.pages import CacheSlots, Context, PagePool, Shelf, StatePool, paged
from leadout.kernels.constants import PAGE_SIZE
from leadout.kernels.interface import StateSlot

_ANY_LENGTH = sys.maxsize


@dataclass
class _Window:
    pages: list[int] = field(default_factory=list)  # 0 stands in for those before the `first`
    first: int = 0
    published: int = 0
    claim: int = 0
    kept: list[range] = field(default_factory=list)  # the windows that a later request may start from


class WindowPool:
    """The pages of the layers that have one sliding window.

    A context claims the pages that it may hold between passes, which are at most `span`. It takes them only
    as it runs. Beyond `size`, the shelf has enough for all the runs of one pass.

    Pages that have slid out are the first to be overwritten, or one long text would flush all other windows.
    Spared are the windows where a prompt started, parted from earlier ones and ended, and the last one.
    """

    def __init__(self, window: int, span: int, size: int, shelf: Shelf, reuse: bool, margin: int) -> None:
        self._window, self._span, self._reuse_prefixes = window, span, reuse
        self.size, self.used, self._shelf = size, 0, shelf
        self._slack = 1 + margin  # by how many pages a later request may start short of such a place
        self._held: dict[Context, _Window] = defaultdict(_Window)

    def room(self, context: Context) -> int:
        pages = self.size - self.used + self._held.get(context, _Window()).claim
        return _ANY_LENGTH if pages >= self._span else pages * PAGE_SIZE

    def reusable(self, context: Context, pages: int) -> int:
        page = pages = min(pages, self.room(context) // PAGE_SIZE)
        while (page := page - 1) >= self._first_page(pages * PAGE_SIZE):
            if context.digest(page) not in self._shelf.by_digest:
                pages = page
        return pages

    def adopt(self, context: Context, pages: int, shared: int) -> None:
        first = self._first_page(pages * PAGE_SIZE)
        table = [0] * first + [self._shelf.share(context.digest(page)) for page in range(first, pages)]
        marks = pages, shared, len(context.tokens) // PAGE_SIZE
        kept = [range(self._first_page(mark * PAGE_SIZE) - self._slack, mark) for mark in marks]
        self._held[context] = _Window(table, first, published=pages, kept=kept)
        self.reserve(context, pages * PAGE_SIZE)

    def reserve(self, context: Context, length: int) -> None:
        held = self._held[context]
        self._claim(held, max(held.claim, math.ceil(length / PAGE_SIZE)))

    def lay_out(self, context: Context, positions: range) -> CacheSlots:
        pages = self._held[context].pages
        while len(pages) * PAGE_SIZE < positions.stop:
            pages.append(self._shelf.take())
        return paged(pages, positions)

    def commit(self, context: Context) -> None:
        held, certain = self._held[context], min(context.cached, len(context.tokens))
        while self._reuse_prefixes and held.published < certain // PAGE_SIZE:
            self._shelf.publish(held.pages[held.published], context.digest(held.published))
            held.published += 1
        while held.first < self._first_page(certain):
            self._shelf.release(held.pages[held.first])
            held.pages[held.first] = 0
            behind, held.first = held.first - self._slack, held.first + 1
            if 0 <= behind < held.published and not any(behind in window for window in held.kept):
                self._shelf.demote(context.digest(behind))
        while len(held.pages) > math.ceil(context.cached / PAGE_SIZE):
            self._shelf.release(held.pages.pop())
        self._claim(held, min(held.claim, len(context.pages)))

    def free(self, context: Context) -> None:
        held = self._held.pop(context, _Window())
        self._claim(held, 0)
        for page in reversed(held.pages[held.first :]):
            self._shelf.release(page)

    def _first_page(self, position: int) -> int:
        """A whole window stays: a drafter may ask from the position before, and so see one key further."""
        return max(position - self._window, 0) // PAGE_SIZE

    def _claim(self, held: _Window, pages: int) -> None:
        self.used += min(pages, self._span) - held.claim
        held.claim = min(pages, self._span)


@dataclass
class _Sitter:
    slot: int = -1
    source: int = -1  # the slot that has its state
    stored: int = 0  # tokens that the state has taken in
    marks: list[int] = field(default_factory=list)  # prefixes to keep a snapshot of, in pages, best first
    latest: deque[bytes] = field(default_factory=deque)  # its snapshots that later ones will replace
    reading: list[int] = field(default_factory=list)  # snapshots that must outlast the next pass
    writing: list[tuple[int, bytes]] = field(default_factory=list)


class StateSlotPool:
    """The states of the recurrent layers: a seat for each running context, and snapshots of some prefixes.

    A snapshot is as large as thousands of tokens' pages, so few are kept: where a prompt parts from earlier
    ones, shortly before its end, and at the latest page, from which the next turn of a chat goes on.
    """

    def __init__(self, seats: int, snapshots: Shelf, guesses: int, margin: int) -> None:
        self.size, self.used, self._guesses, self._margin = seats, 0, guesses, margin
        self._vacant = list(reversed(range(seats)))
        self._shelf = snapshots  # its places are the slots after the seats
        self._held: dict[Context, _Sitter] = defaultdict(_Sitter)

    def room(self, context: Context) -> int:
        return _ANY_LENGTH if self._vacant or (context in self._held and self._held[context].slot >= 0) else 0

    def reusable(self, context: Context, pages: int) -> int:
        while pages and context.digest(pages - 1) not in self._shelf.by_digest:
            pages -= 1
        return pages

    def adopt(self, context: Context, pages: int, shared: int) -> None:
        # Not the very end: chat templates end a prompt with tokens that the next turn leaves out.
        ending = len(context.tokens) // PAGE_SIZE - 1 - self._margin
        held = self._held[context]
        held.marks = [shared, ending] if shared > pages + 1 else [ending]
        if pages:
            held.reading.append(snapshot := self._shelf.share(context.digest(pages - 1)))
            held.source, held.stored = self.size + snapshot, pages * PAGE_SIZE

    def reserve(self, context: Context, length: int) -> None:
        if length and (held := self._held[context]).slot < 0:
            held.slot, self.used = self._vacant.pop(), self.used + 1

    def lay_out(self, context: Context, positions: range) -> CacheSlots:
        held, certain = self._held[context], min(positions.stop, len(context.tokens))
        assert held.stored <= positions.start, "a recurrent state cannot forget tokens that were certain"
        assert positions.stop - certain <= self._guesses, "there are more guesses than the log has room for"
        seat = StateSlot(held.source, held.slot, positions.start - held.stored, certain - held.stored)
        if pages := self._next_snapshot(context, held, certain):
            held.writing.append((snapshot := self._shelf.take(), context.digest(pages - 1)))
            seat = seat._replace(
                snapshot=self.size + snapshot, snapshot_after=pages * PAGE_SIZE - held.stored
            )
        held.source, held.stored = held.slot, certain
        return [0] * len(positions), [*seat]

    def commit(self, context: Context) -> None:
        held = self._held[context]
        for snapshot, digest in held.writing:
            self._shelf.publish(snapshot, digest)
        if held.source == held.slot:
            self._let_go(held)
        while len(held.latest) > 1 + self._margin:
            self._shelf.forget(held.latest.popleft())

    def free(self, context: Context) -> None:
        self._let_go(held := self._held.pop(context, _Sitter()))
        if held.slot >= 0:
            self._vacant.append(held.slot)
            self.used -= 1

    def _next_snapshot(self, context: Context, held: _Sitter, certain: int) -> int:
        """After how many pages this pass takes one, or 0. It can take only one."""
        passed = range(held.stored // PAGE_SIZE + 1, certain // PAGE_SIZE + 1)
        for pages in [*held.marks, passed[-1]] if passed and not self._shelf.full else ():
            if pages in passed and (digest := context.digest(pages - 1)) not in self._shelf.by_digest:
                if pages in held.marks:
                    held.latest.clear()  # so the one before stays too, for another question on a long text
                else:
                    held.latest.append(digest)
                return pages
        return 0

    def _let_go(self, held: _Sitter) -> None:
        while held.reading:
            self._shelf.release(held.reading.pop())
        while held.writing:
            self._shelf.release(held.writing.pop()[0])


class MixedPool(PagePool):
    """Full pages and the `others`, in step. Where no layer has full pages, they are only counted."""

    def __init__(
        self, size: int, reuse_prefixes: bool, usual: int | None, margin: int, others: Mapping[int, StatePool]
    ) -> None:
        super().__init__(size, reuse_prefixes, usual, margin)
        self._others = others

    @property
    def used(self) -> int:
        """The share of `size` that is taken of the scarcest kind."""
        return max(super().used, *(-(-self.size * each.used // each.size) for each in self._others.values()))

    def of_kind(self, kind: int) -> PagePool | StatePool:
        return self._others.get(kind, self)

    def room(self, context: Context) -> int:
        return min(super().room(context), *(each.room(context) for each in self._others.values()))

    def reuse(self, context: Context, needed: int | None = None) -> None:
        pages = shared = self._reusable(context, needed)
        while (fewer := min(each.reusable(context, pages) for each in self._others.values())) < pages:
            pages = fewer
        self._adopt(context, pages)
        for each in self._others.values():
            each.adopt(context, pages, shared)

    def reserve(self, context: Context, length: int) -> bool:
        if fits := super().reserve(context, length):
            for each in self._others.values():
                each.reserve(context, length)
        return fits

    def commit(self, context: Context, cached: int) -> None:
        super().commit(context, cached)
        for each in self._others.values():
            each.commit(context)

    def free(self, context: Context) -> None:
        super().free(context)
        for each in self._others.values():
            each.free(context)
