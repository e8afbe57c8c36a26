"""What the API needs of whatever generates tokens, and the events that it gets back."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from leadout.api.metrics import Counts
from leadout.engine.request import EngineOutput, Request
from leadout.policy.admission import Decision


@dataclass(frozen=True)
class Admitted:
    """A target has taken the request. This comes exactly once, before any outputs."""

    decision: Decision
    replica: str


@dataclass(frozen=True)
class Outputs:
    """One or more engine outputs, oldest first. The stream ends after one that has a finish reason."""

    outputs: Sequence[EngineOutput]


@dataclass(frozen=True)
class FailedOver:
    """The request lost its target, and another has taken it. No token is repeated or skipped."""

    decision: Decision
    replica: str


BackendEvent = Admitted | Outputs | FailedOver


class Backend(Protocol):
    """Runs tokenized requests. In a server this is the Router's `Dispatcher`."""

    def require_room(self, client: str) -> None:
        """Raise OverloadedError if a new request from `client` would certainly be refused."""

    def reserve(self, client: str) -> AbstractContextManager[None]:
        """Hold a place while a request is prepared, so that a burst is refused before work is done for it.

        Entering the block raises as `require_room` does.
        """

    def generate(
        self, request: Request, block_size: int | None, refusable: bool
    ) -> AsyncGenerator[BackendEvent, None]:
        """Run one request to its end. Closing the generator aborts the request and frees its pages.

        `request.id` must be unique among the requests in flight. `block_size` is the client's own choice,
        if it made one. Only a `refusable` request can raise OverloadedError, and only before `Admitted`.
        UnavailableError can be raised at any point.
        """


class Monitor(Protocol):
    """Reports on the whole system, for /health, /status and /metrics. In a server this is the Router."""

    async def healthy(self) -> bool:
        """Whether any target can serve."""

    async def status(self) -> dict[str, Any]:
        """The body of /status."""

    async def gather_counts(self, counts: Counts) -> list[Counts]:
        """The metric counts of every Router, given this one's."""
