"""The arithmetic by which clients share a queue's places and a step's prefill."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

# A waiting request gives way to those one priority level ahead that arrive within this time of it.
AGEING_S = 30.0
MAX_CLIENT_PRIORITY = 8  # in either direction. Beyond it, a client's priority makes no further difference


class SchedulingParams(NamedTuple):
    """Whose a request is, and how urgent. They decide when it runs, and never what it generates."""

    client: str = ""
    client_priority: int = 0  # the operator's, between clients. Lower goes first
    priority: int = 0  # the client's, among its own requests. Lower goes first
    flex: bool = False  # it yields to every request that is not


class PlacesByClient(Counter[str]):
    """How many places in a queue each client holds. A client that holds none is not listed."""

    def take(self, client: str) -> None:
        self[client] += 1

    def release(self, client: str) -> None:
        self[client] -= 1
        if not self[client]:
            del self[client]

    @contextmanager
    def holding(self, client: str) -> Iterator[None]:
        """Hold one place for as long as the block lasts."""
        self.take(client)
        try:
            yield
        finally:
            self.release(client)


def clamp_client_priority(client_priority: int) -> int:
    return max(-MAX_CLIENT_PRIORITY, min(client_priority, MAX_CLIENT_PRIORITY))


def client_weight(client_priority: int) -> float:
    """A client's share of a busy target, relative to priority 0. Each level lower doubles it."""
    return 2.0 ** -clamp_client_priority(client_priority)


def has_room(places_by_client: Mapping[str, int], client: str, capacity: int) -> bool:
    """Whether a queue takes one more request from `client`. Every count in the mapping must be positive.

    A full queue still takes a client up to an equal share of `capacity`, so only those who hold more than
    their share are refused.
    """
    if sum(places_by_client.values()) < capacity:
        return True
    num_clients = len(places_by_client)
    if client not in places_by_client:
        num_clients += 1
    return places_by_client.get(client, 0) + 1 <= capacity / num_clients


def share_tokens(wanted: Sequence[int], weights: Sequence[float], num_tokens: int) -> list[int]:
    """Divide tokens in proportion to `weights`. What one party does not want goes to the others."""
    shares = [0] * len(wanted)
    weight_left = sum(weights)
    # Those who want least for their weight go first, so that all that they leave is passed on.
    for index in sorted(range(len(wanted)), key=lambda index: wanted[index] / weights[index]):
        fair_share = round(num_tokens * weights[index] / weight_left)
        shares[index] = min(wanted[index], fair_share)
        num_tokens -= shares[index]
        weight_left -= weights[index]
    return shares


def share_among_prompts(wanted: Sequence[int], num_tokens: int, short_prompt: int) -> list[int]:
    """Divide one client's tokens among its prompts, which are given in the order of their admission.

    Those that want up to `short_prompt` tokens go first, in that order, and then the others, shortest first.
    The oldest keeps a quarter of the tokens, so that no stream of shorter ones can starve it.
    """
    shares = [0] * len(wanted)
    shares[0] = min(wanted[0], num_tokens // 4)
    num_tokens -= shares[0]
    for index in sorted(range(len(wanted)), key=lambda index: max(wanted[index], short_prompt)):
        extra = min(wanted[index] - shares[index], num_tokens)
        shares[index] += extra
        num_tokens -= extra
    return shares
