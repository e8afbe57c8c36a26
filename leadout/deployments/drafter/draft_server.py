"""Serves a drafter that its Targets wait for, batching the requests of those that ask at the same time."""

from contextlib import suppress
from itertools import islice
from multiprocessing.connection import Connection, wait

from leadout.deployments.drafter.socket_server import SocketServer
from leadout.deployments.wire import Propose, Proposed, Release
from leadout.engine.spec.remote import DraftRequest
from leadout.engine.spec.standalone import StandaloneDrafter
from leadout.engine.worker.weight_update import WeightUpdate


class DraftServer(SocketServer):
    """Answers each `Propose` with one `Proposed`."""

    def __init__(self, drafter: StandaloneDrafter, host: str) -> None:
        """Listen on a free port of `host`, and start serving."""
        self._drafter = drafter
        self._tokens: dict[Connection, dict[str, list[int]]] = {}  # of each Target's requests
        super().__init__(host, drafter.costs, drafter.pages.pool)

    @property
    def targets(self) -> int:
        return len(self._tokens)

    @property
    def requests(self) -> int:
        return sum(len(requests) for requests in list(self._tokens.values()))

    @property
    def pages_used(self) -> int:
        return self.pool.used

    def _serve(self) -> None:
        """Answer requests for ever, batching those of all the Targets that have a message waiting."""
        while True:
            readable = self._readable()
            if self._wake_up_reader in readable:
                self._run_next_command()
                continue
            by_target = {connection: self._receive(connection) for connection in readable}
            requests = [request for batch in by_target.values() for request in batch]
            if not requests:
                continue
            with self._watchdog.watching(self._longest_task):
                drafts = iter(self._drafter.propose(requests))
            for connection, batch in by_target.items():
                if batch:
                    with suppress(OSError):  # the next read finds that the Target has gone
                        connection.send(Proposed(list(islice(drafts, len(batch))), self._drafter.costs))

    def _add_target(self, connection: Connection) -> None:
        self._tokens[connection] = {}

    def _update_weights(self, update: WeightUpdate | None) -> None:
        for connection in list(self._tokens):
            self._disconnect(connection)
        if update:
            for _ in self._drafter.update_weights(update):
                pass

    def _longest_task(self) -> float:
        """Seconds to prefill every request from its start. Another thread calls it, hence the copies."""
        lengths = [
            len(tokens) for requests in list(self._tokens.values()) for tokens in list(requests.values())
        ]
        return self._drafter.costs.seconds(sum(lengths), sum(length**2 for length in lengths))

    def _readable(self) -> list[Connection]:
        ready = wait([self._wake_up_reader, *self._tokens])
        return [connection for connection in ready if isinstance(connection, Connection)]

    def _receive(self, connection: Connection) -> list[DraftRequest]:
        """Act on one message, and return any requests that it holds, with all of their tokens."""
        try:
            message: Propose | Release = connection.recv()
        except (OSError, EOFError):
            self._disconnect(connection)
            return []

        tokens_by_request = self._tokens[connection]
        if isinstance(message, Release):
            del tokens_by_request[message.request_id]
            self._drafter.release(_unique_id(connection, message.request_id))
            return []
        requests = []
        for request in message.requests:
            tokens = tokens_by_request.setdefault(request.request_id, [])
            tokens += request.tokens
            requests.append(
                request._replace(request_id=_unique_id(connection, request.request_id), tokens=tokens)
            )
        return requests

    def _disconnect(self, connection: Connection) -> None:
        for request_id in self._tokens.pop(connection):
            self._drafter.release(_unique_id(connection, request_id))
        connection.close()


def _unique_id(connection: Connection, request_id: str) -> str:
    """Return the drafter's id for a request, which is unique to its connection.

    So a request that moves to a new connection starts afresh, whatever becomes of the old one.
    """
    return f"{connection.fileno()}/{request_id}"
