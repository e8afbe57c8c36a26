"""A Target's client for a Drafter replica. A late or dead one costs a step its draft tokens, and no more."""

import logging
import time

from leadout.deployments import wire
from leadout.deployments.wire import Address, Propose, Proposed, Release
from leadout.engine.spec.remote import Draft, DraftRequest
from leadout.policy.costs import CostCurve

logger = logging.getLogger(__name__)

# An answer is late after the grace period plus this many times what the drafter's passes should take.
_GRACE_S = 1.0
_SLOWDOWN_ALLOWED = 4.0
_COOL_DOWN_S = 10.0  # after a late answer, so that a drafter that is often late costs little under any policy


class _DrafterConnection:
    """One connection, and how many of each request's tokens have been sent over it."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.is_broken = False
        self._connection = wire.connect(address)
        greeting: Proposed = self._connection.recv()
        self.costs = greeting.costs
        self._num_sent: dict[str, int] = {}
        self._answer_is_late = False
        self._cool_down_ends_at = 0.0

    def propose(self, requests: list[DraftRequest]) -> list[Draft] | None:
        """Send the requests and wait for their drafts. None if those are late, or earlier ones still are."""
        if self._answer_is_late and (time.monotonic() < self._cool_down_ends_at or self._receive(0) is None):
            return None
        messages = []
        for request in requests:
            new_tokens = request.tokens[self._num_sent.get(request.request_id, 0) :]
            messages.append(request._replace(tokens=new_tokens))
            self._num_sent[request.request_id] = len(request.tokens)
        self._connection.send(Propose(messages))
        self._cool_down_ends_at = time.monotonic() + _COOL_DOWN_S
        return self._receive(_GRACE_S + _SLOWDOWN_ALLOWED * self._expected_seconds(requests, messages))

    def release(self, request_id: str) -> None:
        if self._num_sent.pop(request_id, None) is not None:
            self._connection.send(Release(request_id))

    def _expected_seconds(self, requests: list[DraftRequest], messages: list[DraftRequest]) -> float:
        """Estimate the drafter's time for a call, if its prefix cache has none of the new tokens."""
        tokens = 0
        attended = 0
        for request, message in zip(requests, messages, strict=True):
            count = max(len(message.tokens), request.end - request.start)
            tokens += count
            attended += count * len(request.tokens)
        largest_block = max(request.block_size for request in requests)
        drafting_s = sum(
            self.costs.draft_seconds(position, len(requests)) for position in range(largest_block)
        )
        return self.costs.seconds(tokens, attended) + drafting_s

    def _receive(self, timeout_s: float) -> list[Draft] | None:
        """Wait up to `timeout_s` for the drafter's answer. If it is late, note that and return None."""
        self._answer_is_late = not self._connection.poll(timeout_s)
        if self._answer_is_late:
            return None
        answer: Proposed = self._connection.recv()
        self.costs = answer.costs
        return answer.drafts


class SocketDraftClient:
    """A `DraftClient` that reaches a Drafter replica over a socket, and returns empty drafts without one.

    The engine's thread drafts through it, while another thread may `connect` it elsewhere.
    """

    def __init__(self) -> None:
        self._connection: _DrafterConnection | None = None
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
                _mark_broken(old_connection)
            self._connection = None
            return
        connection = _DrafterConnection(address)
        self.costs = connection.costs
        self._connection = connection

    def propose(self, requests: list[DraftRequest]) -> list[Draft]:
        drafts = None
        connection = self._working_connection()
        if connection:
            try:
                drafts = connection.propose(requests)
                self.costs = connection.costs
            except (OSError, EOFError):
                _mark_broken(connection)
        return drafts or [Draft([], []) for _ in requests]

    def release(self, request_id: str) -> None:
        connection = self._working_connection()
        if connection:
            try:
                connection.release(request_id)
            except OSError:
                _mark_broken(connection)

    def _working_connection(self) -> _DrafterConnection | None:
        connection = self._connection
        return connection if connection and not connection.is_broken else None


def _mark_broken(connection: _DrafterConnection) -> None:
    connection.is_broken = True
    logger.warning("Lost the drafter. Decoding goes on without it until one is back.")
