"""A Target's client for a Drafter replica that works ahead. A late, frozen or dead one holds nothing up."""

from leadout.deployments.channel import Channel
from leadout.deployments.target.drafter_link import DrafterConnection, DrafterLink
from leadout.deployments.wire import Address, Release
from leadout.engine.spec.ahead.messages import AheadClient, Blocks, DraftRound


class _AheadConnection(DrafterConnection):
    """A connection on which neither end waits for the other."""

    def __init__(self, address: Address) -> None:
        super().__init__(address)
        self.channel = Channel(self._connection)

    def send(self, draft_round: DraftRound) -> None:
        requests = [
            request._replace(tokens=self._take_unsent(request.request_id, request.tokens))
            for request in draft_round.requests
        ]
        self.channel.send(draft_round._replace(requests=requests))

    def release(self, request_id: str) -> None:
        if self._forget(request_id):
            self.channel.send(Release(request_id))


class SocketAheadClient(DrafterLink[_AheadConnection], AheadClient):
    """An `AheadClient` that reaches a Drafter replica over a socket, and does nothing without one."""

    def _open(self, address: Address) -> _AheadConnection:
        return _AheadConnection(address)

    @property
    def is_connected(self) -> bool:
        return self._working_connection() is not None

    @property
    def is_backed_up(self) -> bool:
        connection = self._working_connection()
        return connection is not None and connection.channel.is_backed_up

    def send(self, draft_round: DraftRound) -> None:
        connection = self._working_connection()
        if connection:
            with connection.breaking_on_error():
                connection.send(draft_round)

    def receive(self, timeout_s: float) -> list[Blocks]:
        connection = self._working_connection()
        if connection:
            with connection.breaking_on_error():
                return connection.channel.receive(timeout_s)
        return []

    def release(self, request_id: str) -> None:
        connection = self._working_connection()
        if connection:
            with connection.breaking_on_error():
                connection.release(request_id)
