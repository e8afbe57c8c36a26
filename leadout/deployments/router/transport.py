"""What dispatch needs of the link from a Router to the Targets."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from leadout.deployments.messages import GenerateRequest, TargetMessage


class NotDeliveredError(Exception):
    """The transport failed, so the request cannot be what caused the failure."""


class TargetLostError(Exception):
    """The Target died, or ended the stream before the reply was complete."""


class TargetInfo(NamedTuple):
    """A running Target, with its load as it last reported it."""

    name: str
    requests_by_router: Mapping[str, int]


# Returns the names of the given Targets, best first.
RankTargets = Callable[[Sequence[TargetInfo]], list[str]]


class TargetStream(Protocol):
    """The messages that one Target sends for one request."""

    async def receive(self) -> TargetMessage:
        """Wait for the next message, with no time limit. Raises NotDeliveredError or TargetLostError."""

    def close(self) -> None:
        """Abort the request, if it is still running or waiting for a Target."""


class Transport(Protocol):
    """Carries requests to Targets."""

    def send(self, message: GenerateRequest, rank: RankTargets) -> TargetStream:
        """Send a request to the best Target that can be reached. With none running, it waits for one.

        `rank` may be called from any thread, and more than once. This may raise as `receive` does.
        """
