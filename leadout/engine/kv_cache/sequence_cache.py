"""What one sequence holds of one model's cache. The pools change it, and keep no table of their own."""

import hashlib
from array import array
from collections import deque
from dataclasses import dataclass, field

from leadout.kernels.constants import PAGE_SIZE


@dataclass(slots=True)
class PageTable:
    """A sequence's pages in one kind of attention layer, in the order of its tokens."""

    pages: list[int] = field(default_factory=list)
    num_published: int = 0  # of the first pages, which other sequences may reuse
    num_uploaded: int = 0  # of the first pages, which the device's copy of this table has right

    def pop(self) -> int:
        """Remove the last page."""
        page = self.pages.pop()
        self.num_uploaded = min(self.num_uploaded, len(self.pages))
        return page


@dataclass(slots=True)
class WindowPageTable(PageTable):
    """The page table of sliding-window layers."""

    first_held: int = 0  # the pages before this index have left the window, and their entries are stale
    num_claimed: int = 0  # pages that are set aside for it, whether or not it has taken them
    restart_points: list[range] = field(default_factory=list)  # pages that a later request may start from


@dataclass(slots=True)
class RecurrentState:
    """Where a sequence's state is in the recurrent layers, and how far it has advanced."""

    slot: int = -1  # its own
    source: int = -1  # the slot that has its state now: a snapshot's until its first pass
    num_stored: int = 0  # tokens that the state has taken in
    # Set while a pass is launched on tokens that the host has not seen: where that pass ends at the latest.
    pending_end: int | None = None
    wanted_snapshots: list[int] = field(default_factory=list)  # prefixes, in pages, the most useful first
    recent_snapshots: deque[bytes] = field(default_factory=deque)  # digests of those that later ones replace
    held_snapshots: list[int] = field(default_factory=list)  # that a launched pass reads or writes
    new_snapshots: list[tuple[int, int]] = field(default_factory=list)  # each one's id, and length in pages


@dataclass(eq=False, slots=True)
class SequenceCache:
    """One sequence's part of one model's KV cache: its page tables and its recurrent state.

    They hold the first `num_computed` positions. `tokens` has no draft tokens, so any position that is
    computed beyond it may yet be rejected.
    """

    tokens: list[int]
    salt: str = ""  # sequences share a prefix only if this is the same too
    num_computed: int = 0
    num_reserved: int = 0  # positions that every kind of layer has room for
    full: PageTable = field(default_factory=PageTable)
    windows: dict[int, WindowPageTable] = field(default_factory=dict)  # by the window's length
    recurrent: RecurrentState = field(default_factory=RecurrentState)
    _digests: list[bytes] = field(default_factory=list)

    @property
    def num_certain(self) -> int:
        """The computed positions that no rejection can take back."""
        return min(self.num_computed, len(self.tokens))

    def digest(self, page: int) -> bytes:
        """Return a full page's key in the prefix cache: a hash of the salt and every token up to its end.

        A collision would leak one user's text to another, hence SHA-256.
        """
        while len(self._digests) <= page:
            start = len(self._digests) * PAGE_SIZE
            parent = self._digests[-1] if start else hashlib.sha256(ascii(self.salt).encode()).digest()
            content = array("q", self.tokens[start : start + PAGE_SIZE])
            self._digests.append(hashlib.sha256(parent + content.tobytes()).digest())
        return self._digests[page]

    def drop_uncomputed_tokens(self) -> None:
        """Forget the tokens beyond `num_computed`, so that others can take their place."""
        del self.tokens[self.num_computed :]
        del self._digests[self.num_computed // PAGE_SIZE :]

    def disregard_pending_pass(self) -> None:
        """Forget that a pass in flight will advance the recurrent state.

        It is for a reply that has ended, since the device may then skip the sequence in that pass.
        """
        self.recurrent.pending_end = None

    def mark_not_uploaded(self) -> None:
        """Note that the device no longer has this sequence's page tables."""
        for table in (self.full, *self.windows.values()):
            table.num_uploaded = 0
