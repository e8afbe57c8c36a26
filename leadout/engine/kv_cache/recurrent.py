"""The pool of recurrent layers' states: a slot for each running sequence, and snapshots of some prefixes."""

from leadout.engine.kv_cache.allocator import PageAllocator
from leadout.engine.kv_cache.pages import UNBOUNDED, StateRun
from leadout.engine.kv_cache.sequence_cache import RecurrentState, SequenceCache
from leadout.kernels.constants import PAGE_SIZE


class StateSlotPool:
    """The `LayerPool` of recurrent layers: a state slot for each sequence, and snapshots for prefix caching.

    A snapshot is a copy of the state at the end of a page. It is as large as thousands of tokens' pages, so
    few are kept: where a prompt diverges from earlier ones, shortly before its end, and at the latest page,
    from which the next turn of a chat goes on.
    """

    def __init__(self, size: int, allocator: PageAllocator, lookahead_pages: int) -> None:
        """Create `size` free slots. Snapshot i, as `allocator` numbers it, is stored in slot `size + i`."""
        self.size = size
        self.allocator = allocator
        self._lookahead_pages = lookahead_pages
        self._free_slots = list(reversed(range(size)))

    @property
    def used(self) -> int:
        return self.size - len(self._free_slots)

    def max_reservable(self, cache: SequenceCache) -> int:
        return UNBOUNDED if cache.recurrent.slot >= 0 or self._free_slots else 0

    def reusable_pages(self, cache: SequenceCache, max_pages: int) -> int:
        pages = max_pages
        while pages and cache.digest(pages - 1) not in self.allocator.by_digest:
            pages -= 1
        return pages

    def adopt(self, cache: SequenceCache, num_pages: int, common_pages: int) -> None:
        """Start from the snapshot after `num_pages`, if that is not 0, and choose where to take new ones."""
        state = cache.recurrent
        if common_pages > num_pages + 1:
            state.wanted_snapshots.append(common_pages)
        # Not the very end: chat templates end a prompt with tokens that the next turn leaves out.
        state.wanted_snapshots.append(len(cache.tokens) // PAGE_SIZE - 1 - self._lookahead_pages)
        if num_pages:
            snapshot = self.allocator.share(cache.digest(num_pages - 1))
            state.held_snapshots.append(snapshot)
            state.source = self.size + snapshot
            state.num_stored = num_pages * PAGE_SIZE

    def reserve(self, cache: SequenceCache, num_pages: int) -> None:
        if cache.recurrent.slot < 0:
            cache.recurrent.slot = self._free_slots.pop()

    def prepare_pass(self, cache: SequenceCache, end: int, num_in_flight: int) -> StateRun:
        """Return where a pass reads and writes the sequence's state, with a new snapshot if one is wanted."""
        state = cache.recurrent
        if state.pending_end is not None:
            # An earlier draft pass of this step takes the state through all of the sequence's tokens.
            return StateRun(state.slot, state.slot, UNBOUNDED)

        run = StateRun(state.source, state.slot, state.num_stored)
        max_certain = min(end, len(cache.tokens) + num_in_flight)
        num_pages = self._choose_snapshot(cache, max_certain)
        if num_pages:
            snapshot = self.allocator.allocate()
            state.held_snapshots.append(snapshot)
            state.new_snapshots.append((snapshot, num_pages))
            run = run._replace(snapshot=self.size + snapshot, snapshot_length=num_pages * PAGE_SIZE)

        state.source = state.slot
        if max_certain > len(cache.tokens):
            state.pending_end = end
        else:
            state.num_stored = max_certain
        return run

    def commit(self, cache: SequenceCache) -> None:
        """Record how far the state has advanced, publish new snapshots, and evict those that they replace."""
        state = cache.recurrent
        # The host has now seen the tokens that a pending pass was launched on. If they go beyond its end, the
        # model's context is used up, and the pass may have been empty.
        if state.pending_end is not None and len(cache.tokens) <= state.pending_end:
            state.num_stored = len(cache.tokens)
        state.pending_end = None
        for snapshot, num_pages in state.new_snapshots:
            if num_pages * PAGE_SIZE <= state.num_stored:  # or else the pass stopped short of it
                self._publish(cache, snapshot, num_pages)
        state.new_snapshots.clear()
        if state.source == state.slot:
            self._release_snapshots(state)
        while len(state.recent_snapshots) > 1 + self._lookahead_pages:
            self.allocator.evict(state.recent_snapshots.popleft())

    def trim(self, cache: SequenceCache) -> None:
        """Do nothing. Draft tokens go to the slot's replay log, so rejected ones leave nothing to free."""

    def free(self, cache: SequenceCache) -> None:
        self._release_snapshots(cache.recurrent)
        if cache.recurrent.slot >= 0:
            self._free_slots.append(cache.recurrent.slot)
        cache.recurrent = RecurrentState()

    def _choose_snapshot(self, cache: SequenceCache, max_certain: int) -> int:
        """Return after how many pages the next pass should take its one snapshot, or 0 for none.

        `max_certain` is the most tokens, apart from draft tokens, that the state can have taken in after that
        pass.
        """
        state = cache.recurrent
        passed = range(state.num_stored // PAGE_SIZE + 1, max_certain // PAGE_SIZE + 1)
        if not passed or self.allocator.is_exhausted:
            return 0
        if passed[-1] * PAGE_SIZE > len(cache.tokens):
            return passed[0]  # it depends on tokens in flight, and the nearest is the likeliest to be reached
        for num_pages in [*state.wanted_snapshots, passed[-1]]:
            if num_pages in passed and cache.digest(num_pages - 1) not in self.allocator.by_digest:
                return num_pages
        return 0

    def _publish(self, cache: SequenceCache, snapshot: int, num_pages: int) -> None:
        """Add the snapshot after `num_pages` to the prefix cache.

        Later snapshots of the sequence evict it, unless it is one of the `wanted_snapshots` or the last
        before such a one.
        """
        state = cache.recurrent
        digest = cache.digest(num_pages - 1)
        if digest in self.allocator.by_digest:
            return
        self.allocator.publish(snapshot, digest)
        if num_pages in state.wanted_snapshots:
            state.recent_snapshots.clear()  # so the one before stays too, for another question on a long text
        else:
            state.recent_snapshots.append(digest)

    def _release_snapshots(self, state: RecurrentState) -> None:
        for snapshot in state.held_snapshots:
            self.allocator.release(snapshot)
        state.held_snapshots.clear()
