"""The scheduler's choices between clients: who starts next, who is preempted, and who prefills."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import islice

from leadout.engine.sequence import Owner, Sequence
from leadout.engine.waiting_queue import WaitingQueue
from leadout.policy.fairness import AGEING_S, client_weight, share_among_prompts, share_tokens

_OVERTAKING_RATIO = 4  # a prompt does not wait for one with this many times as much left to prefill
_MAX_OVERTAKEN = 512  # waiting sequences that a short prompt may pass, which bounds the search


class Places:
    """The running sequences at one moment, by owner. Each holds one place."""

    def __init__(self, running: list[Sequence]) -> None:
        self._running = running
        self._by_owner = _group_by_owner(running)

    def held_by(self, owner: Owner) -> list[Sequence]:
        """An owner's running sequences, oldest first."""
        return self._by_owner.get(owner, [])

    def usage(self, owner: Owner, change: int = 0) -> float:
        """An owner's places for its weight, if it had `change` more of them."""
        return (len(self.held_by(owner)) + change) / client_weight(owner.client_priority)

    def first_to_preempt(self) -> Sequence:
        """The newest sequence of the owner that would have most left without it. Flex sequences go first."""
        claims = {owner: (owner.flex, self.usage(owner, -1)) for owner in self._by_owner}
        return max(reversed(self._running), key=lambda sequence: claims[sequence.owner])

    def preemptible_for(self, waiting: Sequence) -> Sequence | None:
        """The running sequence that should give way to a waiting one, if any.

        Its owner must keep at least as large a share as the other then has, or the two would swap for ever.
        """
        if not self._running:
            return None
        candidate = self.first_to_preempt()
        if candidate.owner.flex != waiting.owner.flex:
            return candidate if candidate.owner.flex else None
        if self.usage(candidate.owner, -1) >= self.usage(waiting.owner, +1):
            return candidate
        return None


def next_to_start(
    waiting: WaitingQueue, owners: Iterable[Owner], places: Places, token_budget: int
) -> Sequence | None:
    """Choose the waiting sequence to start next, from the one of `owners` that uses least of its share."""

    def turn(owner: Owner) -> tuple[float, float]:
        due_time = waiting.oldest(owner).arrival_time + AGEING_S * owner.client_priority
        return places.usage(owner), due_time

    everyone_yields = all(owner.flex for owner in waiting.owners)
    for owner in sorted(owners, key=turn):
        if owner.flex and not everyone_yields:
            continue
        sequence = _next_of_owner(waiting.in_order(owner), places.held_by(owner), token_budget)
        if sequence is not None:
            return sequence
    return None


def divide_prefill(wanted: Mapping[Sequence, int], num_tokens: int, token_budget: int) -> dict[Sequence, int]:
    """Divide a step's spare tokens among prompts, which are given in the order of their admission.

    Owners share them by weight, however many prompts each has. Flex prompts get only what is left.
    """
    prompts_by_owner = _group_by_owner(wanted)
    granted: dict[Sequence, int] = {}
    for flex in (False, True):
        owners = [owner for owner in prompts_by_owner if owner.flex == flex]
        totals = [sum(wanted[prompt] for prompt in prompts_by_owner[owner]) for owner in owners]
        weights = [client_weight(owner.client_priority) for owner in owners]
        shares = share_tokens(totals, weights, num_tokens)
        num_tokens -= sum(shares)
        for owner, share in zip(owners, shares, strict=True):
            prompts = prompts_by_owner[owner]
            sizes = share_among_prompts([wanted[prompt] for prompt in prompts], share, token_budget)
            granted.update(zip(prompts, sizes, strict=True))
    return granted


def _next_of_owner(
    in_order: Iterable[Sequence], running: list[Sequence], token_budget: int
) -> Sequence | None:
    """Return the first of an owner's waiting sequences that need not wait for its running ones' prefill.

    A sequence waits while they have a step's worth of tokens left, so that it holds no pages idle and can
    reuse their prefix. Prompts that are much longer than its own do not count.
    """
    tokens_left = [sequence.num_uncomputed for sequence in running]
    if sum(tokens_left) < token_budget:
        return next(iter(in_order))
    long_prompts = [count for count in tokens_left if count > token_budget]
    short_total = sum(tokens_left) - sum(long_prompts)
    if short_total >= token_budget:
        return None
    for sequence in islice(in_order, _MAX_OVERTAKEN):
        if sequence.num_to_prefill * _OVERTAKING_RATIO < min(long_prompts):
            return sequence
    return None


def _group_by_owner(sequences: Iterable[Sequence]) -> dict[Owner, list[Sequence]]:
    groups: dict[Owner, list[Sequence]] = defaultdict(list)
    for sequence in sequences:
        groups[sequence.owner].append(sequence)
    return groups
