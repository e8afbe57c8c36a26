"""The sequences that wait for a place in the batch, by client and by priority."""

import heapq
import math
from collections import deque
from collections.abc import Iterable, Iterator

from leadout.engine.sequence import Owner, Sequence
from leadout.kernels.constants import PAGE_SIZE
from leadout.policy.fairness import AGEING_S

FLEX_AGEING_S = 60.0  # after this wait, a client's flex sequences stop yielding, one at a time


class WaitingQueue:
    """Keeps each owner's waiting sequences in the order in which they should start.

    Another thread may read its length and `num_pages`.
    """

    def __init__(self) -> None:
        self._lanes: dict[Owner, dict[int, deque[Sequence]]] = {}  # by owner, then by priority
        self._pages_by_sequence: dict[Sequence, int] = {}
        self._promoted: dict[str, Sequence] = {}  # by client: its flex sequence that no longer yields
        self.num_pages = 0  # that the waiting sequences need to start

    def __len__(self) -> int:
        return len(self._pages_by_sequence)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._pages_by_sequence

    @property
    def owners(self) -> list[Owner]:
        """The owners that have a sequence waiting."""
        return list(self._lanes)

    def append(self, sequence: Sequence) -> None:
        """Queue a sequence behind the others of its owner and priority."""
        self._enter(sequence).append(sequence)

    def appendleft(self, sequence: Sequence) -> None:
        """Queue a sequence ahead of the others of its owner and priority."""
        self._enter(sequence).appendleft(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Take out a sequence that is waiting."""
        lanes = self._lanes[sequence.owner]
        priority = sequence.request.scheduling.priority
        lanes[priority].remove(sequence)
        if not lanes[priority]:
            del lanes[priority]
        if not lanes:
            del self._lanes[sequence.owner]
        self.num_pages -= self._pages_by_sequence.pop(sequence)

    def oldest(self, owner: Owner) -> Sequence:
        """The sequence that has waited longest, of those at the front of each of an owner's priorities."""
        fronts = [lane[0] for lane in self._lanes[owner].values()]
        return min(fronts, key=lambda sequence: sequence.arrival_time)

    def in_order(self, owner: Owner) -> Iterator[Sequence]:
        """Iterate over an owner's sequences by priority, with ageing. The queue must not change meanwhile.

        Only the order of the priorities counts, and not their values, so no value can starve a sequence.
        """
        lanes = self._lanes[owner]
        level_of = {priority: level for level, priority in enumerate(sorted(lanes))}

        def due_time(sequence: Sequence) -> float:
            return sequence.arrival_time + AGEING_S * level_of[sequence.request.scheduling.priority]

        return heapq.merge(*lanes.values(), key=due_time)

    def promote_overdue(self, now: float, running: Iterable[Sequence]) -> None:
        """Make one of each client's flex sequences an ordinary one, if it has waited too long.

        A `running` one that is still in prefill waits too, since it gets only the tokens that others leave.
        """
        candidates = [sequence for sequence in running if sequence.owner.flex and not sequence.is_decoding]
        candidates += [self.oldest(owner) for owner in self._lanes if owner.flex]
        for sequence in candidates:
            if sequence.owner.client not in self._promoted and now - sequence.arrival_time >= FLEX_AGEING_S:
                self._promote(sequence)

    def note_finished(self, sequence: Sequence) -> None:
        """Let its client's next flex sequence be promoted, if this one was."""
        if self._promoted.get(sequence.owner.client) is sequence:
            del self._promoted[sequence.owner.client]

    def _promote(self, sequence: Sequence) -> None:
        is_waiting = sequence in self
        if is_waiting:
            self.remove(sequence)
        sequence.owner = sequence.owner._replace(flex=False)
        if is_waiting:
            self.appendleft(sequence)
        self._promoted[sequence.owner.client] = sequence

    def _enter(self, sequence: Sequence) -> deque[Sequence]:
        """Count a sequence as waiting, and return the lane that it belongs in."""
        self._pages_by_sequence[sequence] = math.ceil(len(sequence.tokens) / PAGE_SIZE)
        self.num_pages += self._pages_by_sequence[sequence]
        lanes = self._lanes.setdefault(sequence.owner, {})
        return lanes.setdefault(sequence.request.scheduling.priority, deque())
