"""Serves one drafter to several Targets, batching those that ask at the same time."""

import socket
import threading
from contextlib import suppress
from itertools import islice
from multiprocessing import AuthenticationError, Pipe
from multiprocessing.connection import Connection, wait
from queue import SimpleQueue

from leadout.deployments.watchdog import Watchdog
from leadout.deployments.wire import Propose, Release, open_line, pick_up
from leadout.engine.spec.interface import Ask
from leadout.engine.spec.model_drafter import ModelDrafter


class DraftServer:
    def __init__(self, model: ModelDrafter, host: str, overlap: bool) -> None:
        """With `overlap`, it drafts ahead while the targets verify. That pays only on a device of its own."""
        self._model, self._overlap = model, overlap
        self._listener, self.address = open_line(host)
        self._targets: dict[Connection, dict[str, list[int]]] = {}  # the tokens of each one's requests
        self._newcomers: SimpleQueue[Connection] = SimpleQueue()
        self._watchdog = Watchdog()
        self._bell, self._ring = Pipe(duplex=False)
        self._threads = [threading.Thread(target=work, daemon=True) for work in (self._listen, self._serve)]
        for thread in self._threads:
            thread.start()

    @property
    def alive(self) -> bool:
        return all(thread.is_alive() for thread in self._threads) and not self._watchdog.hung

    @property
    def targets(self) -> int:
        return len(self._targets)

    @property
    def requests(self) -> int:
        return sum(map(len, [*self._targets.values()]))

    def _listen(self) -> None:
        while True:
            with suppress(ConnectionError):
                threading.Thread(target=self._greet, args=[self._listener.accept()[0]], daemon=True).start()

    def _greet(self, caller: socket.socket) -> None:
        with suppress(OSError, EOFError, AuthenticationError):
            connection = pick_up(caller, self.address.key)
            connection.send(self._model.costs)
            self._newcomers.put(connection)
            self._ring.send_bytes(b"")

    def _serve(self) -> None:
        answered: list[str] = []
        while True:
            with self._watchdog.watching(self._longest_task):
                for _ in self._model.draft_ahead(answered):
                    if self._ready(timeout=0):
                        break
            asks = {connection: self._read(connection) for connection in self._ready(timeout=None)}
            flat = [ask for batch in asks.values() for ask in batch]
            with self._watchdog.watching(self._longest_task):
                drafts = iter(self._model.propose(flat))
            for connection, batch in asks.items():
                if batch:
                    with suppress(OSError):  # the next read finds that it has gone
                        connection.send(([*islice(drafts, len(batch))], self._model.costs))
            if flat and self._overlap:
                answered = [ask.request_id for ask in flat]

    def _longest_task(self) -> float:
        """Seconds to read every request from its start."""
        lengths = [len(tokens) for requests in [*self._targets.values()] for tokens in [*requests.values()]]
        return self._model.costs.seconds(sum(lengths), sum(length**2 for length in lengths))

    def _ready(self, timeout: float | None) -> list[Connection]:
        return [each for each in wait([self._bell, *self._targets], timeout) if isinstance(each, Connection)]

    def _read(self, connection: Connection) -> list[Ask]:
        """Acts on one message, and returns any asks that it holds."""
        if connection is self._bell:
            self._bell.recv_bytes()
            self._targets[self._newcomers.get()] = {}
            return []
        requests = self._targets[connection]
        try:
            message = connection.recv()
        except (OSError, EOFError):
            for request_id in self._targets.pop(connection):
                self._model.release(_key(connection, request_id))
            connection.close()
            return []
        match message:
            case Propose():
                for ask in (asks := message.unpacked()):
                    requests.setdefault(ask.request_id, []).extend(ask.tokens)
                return [
                    ask._replace(request_id=_key(connection, ask.request_id), tokens=requests[ask.request_id])
                    for ask in asks
                ]
            case Release(request_id):
                del requests[request_id]
                self._model.release(_key(connection, request_id))
        return []


def _key(connection: Connection, request_id: str) -> str:
    """A request that moves to a new connection starts afresh, whatever becomes of the old one."""
    return f"{connection.fileno()}/{request_id}"
