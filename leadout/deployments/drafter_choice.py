"""Which Drafter a Target should be connected to."""

import random
from collections.abc import Sequence
from typing import NamedTuple

from leadout.deployments.wire import Address
from leadout.engine.resolved_config import ResolvedConfig


class DrafterInfo(NamedTuple):
    """What a Drafter tells the Targets about itself."""

    pair_identity: object  # the models that it was built for. In a rolling restart, a Target's may differ
    address: Address
    num_targets: int
    works_ahead: bool = False  # which decides the messages that it takes, and may differ likewise
    weights_id: str | None = None  # of those that it has now, or None while it has none
    version: int | None = None


def works_ahead(resolved: ResolvedConfig, has_own_device: bool) -> bool:
    """Whether a Drafter drafts while its Targets verify. One that reads their hidden states cannot."""
    return has_own_device and resolved.draft_network is None


def choose_drafter(
    drafters: Sequence[DrafterInfo],
    current: Address | None,
    listing_complete: bool,
    target_rank: int,
    rng: random.Random,
) -> Address | None:
    """Choose among the Drafters that answered, or None if there is none to connect to.

    A move makes the new Drafter prefill every running request, so a Target stays with its `current` one
    unless that has gone, or has at least two Targets more than another.
    """
    loads = {drafter.address: drafter.num_targets for drafter in drafters}
    if current is not None and current not in loads and not listing_complete:
        return current
    if not loads:
        return None

    fewest = min(loads.values())
    least_loaded = sorted(address for address, load in loads.items() if load == fewest)
    # Targets that start together see the same loads, so their ranks spread them.
    best = least_loaded[target_rank % len(least_loaded)]
    if current is None or current not in loads:
        return best

    # Each Target decides alone. With this probability, the expected number of movers evens out the two.
    surplus = (loads[current] - fewest) // 2
    if surplus > 0 and rng.random() < surplus / loads[current]:
        return best
    return current
