"""A Target's connection to one Drafter replica after another."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

from leadout.deployments import wire
from leadout.deployments.wire import Address, Greeting
from leadout.policy.costs import CostCurve

logger = logging.getLogger(__name__)


class DrafterConnection:
    """One connection, and how many of each request's tokens have been sent over it."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.is_broken = False
        self._connection = wire.connect(address)
        greeting: Greeting = self._connection.recv()
        self.costs = greeting.costs
        self._num_sent: dict[str, int] = {}

    def mark_broken(self) -> None:
        self.is_broken = True
        logger.warning("Lost the drafter. Decoding goes on without it until one is back.")

    @contextmanager
    def breaking_on_error(self) -> Iterator[None]:
        """End the block quietly if the drafter turns out to have gone."""
        try:
            yield
        except (OSError, EOFError):
            self.mark_broken()

    def _take_unsent(self, request_id: str, tokens: list[int]) -> list[int]:
        """Return those of a request's `tokens` that the drafter lacks, and count them as sent."""
        unsent = tokens[self._num_sent.get(request_id, 0) :]
        self._num_sent[request_id] = len(tokens)
        return unsent

    def _forget(self, request_id: str) -> bool:
        """Stop counting a request's tokens, and return whether the drafter knew of it."""
        return self._num_sent.pop(request_id, None) is not None


ConnectionT = TypeVar("ConnectionT", bound=DrafterConnection)


class DrafterLink(ABC, Generic[ConnectionT]):
    """Holds the current connection. The engine's thread uses it, while another may `connect` elsewhere."""

    def __init__(self) -> None:
        self._connection: ConnectionT | None = None
        self.costs = CostCurve.free()  # until a drafter is met, so that the demand that starts one can arise

    @property
    def address(self) -> Address | None:
        """The drafter's address, or None if there is no working connection."""
        connection = self._working_connection()
        return connection.address if connection else None

    def connect(self, address: Address | None) -> None:
        """Connect to the drafter at `address`, or to none.

        The old connection closes once the engine's thread has let go of it, and its drafter then frees its
        requests.
        """
        if address is None:
            old_connection = self._working_connection()
            if old_connection:
                old_connection.mark_broken()
            self._connection = None
            return
        connection = self._open(address)
        self.costs = connection.costs
        self._connection = connection

    def disconnect(self) -> None:
        """Leave the present drafter, through no fault of its own."""
        self._connection = None

    @abstractmethod
    def _open(self, address: Address) -> ConnectionT:
        """Make a new connection."""

    def _working_connection(self) -> ConnectionT | None:
        connection = self._connection
        return connection if connection and not connection.is_broken else None
