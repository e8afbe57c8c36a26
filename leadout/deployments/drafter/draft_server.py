"""Serves one drafter to several Targets, batching the requests of those that ask at the same time."""

import socket
import threading
from contextlib import suppress
from itertools import islice
from multiprocessing import AuthenticationError, Pipe
from multiprocessing.connection import Connection, wait
from queue import SimpleQueue

from leadout.deployments.watchdog import Watchdog
from leadout.deployments.wire import Propose, Proposed, Release, authenticate, open_listener
from leadout.engine.spec.remote import DraftRequest
from leadout.engine.spec.standalone import StandaloneDrafter


class DraftServer:
    """Serves a drafter on a socket. One thread accepts connections, and another drafts for all of them."""

    def __init__(self, drafter: StandaloneDrafter, host: str, overlap: bool) -> None:
        """Listen on a free port of `host`, and start both threads.

        With `overlap`, it drafts ahead while the targets verify. That pays only on a device of its own.
        """
        self._drafter = drafter
        self._overlap = overlap
        self._listener, self.address = open_listener(host)
        self._tokens: dict[Connection, dict[str, list[int]]] = {}  # of each Target's requests
        self._new_connections: SimpleQueue[Connection] = SimpleQueue()
        self._wake_up_reader, self._wake_up_writer = Pipe(duplex=False)
        self._watchdog = Watchdog()
        self._threads = [threading.Thread(target=work, daemon=True) for work in (self._accept, self._serve)]
        for thread in self._threads:
            thread.start()

    @property
    def alive(self) -> bool:
        return all(thread.is_alive() for thread in self._threads) and not self._watchdog.hung

    @property
    def targets(self) -> int:
        """The number of Targets that are connected."""
        return len(self._tokens)

    @property
    def requests(self) -> int:
        """The number of their requests that the drafter holds."""
        return sum(len(requests) for requests in list(self._tokens.values()))

    def _accept(self) -> None:
        """Accept connections for ever. Each is greeted on its own thread, so a stall holds up no other."""
        while True:
            with suppress(ConnectionError):
                client, _ = self._listener.accept()
                threading.Thread(target=self._greet, args=[client], daemon=True).start()

    def _greet(self, client: socket.socket) -> None:
        """Authenticate a client, send it the drafter's costs, and hand it to the serving thread."""
        with suppress(OSError, EOFError, AuthenticationError):
            connection = authenticate(client, self.address.key)
            connection.send(Proposed([], self._drafter.costs))
            self._new_connections.put(connection)
            self._wake_up_writer.send_bytes(b"")

    def _serve(self) -> None:
        """Answer requests for ever, batching those of all the Targets that have a message waiting."""
        last_answered: list[str] = []
        while True:
            if self._overlap:
                self._draft_ahead(last_answered)
            by_target = {connection: self._receive(connection) for connection in self._readable(timeout=None)}
            requests = [request for batch in by_target.values() for request in batch]
            if not requests:
                continue
            with self._watchdog.watching(self._longest_task):
                drafts = iter(self._drafter.propose(requests))
            for connection, batch in by_target.items():
                if batch:
                    with suppress(OSError):  # the next read finds that the Target has gone
                        connection.send(Proposed(list(islice(drafts, len(batch))), self._drafter.costs))
            last_answered = [request.request_id for request in requests]

    def _draft_ahead(self, request_ids: list[str]) -> None:
        """Draft for the requests' next step, until that is done or a message comes."""
        with self._watchdog.watching(self._longest_task):
            for _ in self._drafter.draft_ahead(request_ids):
                if self._readable(timeout=0):
                    break

    def _longest_task(self) -> float:
        """Seconds to prefill every request from its start. Another thread calls it, hence the copies."""
        lengths = [
            len(tokens) for requests in list(self._tokens.values()) for tokens in list(requests.values())
        ]
        return self._drafter.costs.seconds(sum(lengths), sum(length**2 for length in lengths))

    def _readable(self, timeout: float | None) -> list[Connection]:
        ready = wait([self._wake_up_reader, *self._tokens], timeout)
        return [connection for connection in ready if isinstance(connection, Connection)]

    def _receive(self, connection: Connection) -> list[DraftRequest]:
        """Act on one message, and return any requests that it holds, with all of their tokens."""
        if connection is self._wake_up_reader:
            connection.recv_bytes()
            self._tokens[self._new_connections.get()] = {}
            return []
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
