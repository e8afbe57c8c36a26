"""A Target's client for a Drafter replica that it waits for. A late one costs a timeout, and then a pause."""

import time

from leadout.deployments.target.drafter_link import DrafterConnection, DrafterLink
from leadout.deployments.wire import Address, Propose, Proposed, Release
from leadout.engine.spec.remote import COOL_DOWN_S, Draft, DraftRequest, timeout_for


class _WaitingConnection(DrafterConnection):
    """A connection on which each `Propose` is answered before the next is sent."""

    def __init__(self, address: Address) -> None:
        super().__init__(address)
        self._answer_is_late = False
        self._cool_down_ends_at = 0.0

    def propose(self, requests: list[DraftRequest]) -> list[Draft] | None:
        """Send the requests and wait for their drafts. None if those are late, or earlier ones still are."""
        if self._answer_is_late and (time.monotonic() < self._cool_down_ends_at or self._receive(0) is None):
            return None
        messages = [
            request._replace(tokens=self._take_unsent(request.request_id, request.tokens))
            for request in requests
        ]
        self._connection.send(Propose(messages))
        self._cool_down_ends_at = time.monotonic() + COOL_DOWN_S
        return self._receive(timeout_for(self._expected_seconds(requests, messages)))

    def release(self, request_id: str) -> None:
        if self._forget(request_id):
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


class SocketDraftClient(DrafterLink[_WaitingConnection]):
    """A `DraftClient` that reaches a Drafter replica over a socket, and returns empty drafts without one."""

    def _open(self, address: Address) -> _WaitingConnection:
        return _WaitingConnection(address)

    def propose(self, requests: list[DraftRequest]) -> list[Draft]:
        drafts = None
        connection = self._working_connection()
        if connection:
            with connection.breaking_on_error():
                drafts = connection.propose(requests)
                self.costs = connection.costs
        return drafts or [Draft([], []) for _ in requests]

    def release(self, request_id: str) -> None:
        connection = self._working_connection()
        if connection:
            with connection.breaking_on_error():
                connection.release(request_id)
