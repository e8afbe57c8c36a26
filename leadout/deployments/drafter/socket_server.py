"""What every Drafter does with its socket: accepting Targets, and serving them all on one thread."""

import socket
import threading
from abc import ABC, abstractmethod
from contextlib import suppress
from multiprocessing import AuthenticationError, Pipe
from multiprocessing.connection import Connection
from queue import SimpleQueue

from leadout.deployments.watchdog import Watchdog
from leadout.deployments.wire import Greeting, authenticate, open_listener
from leadout.engine.kv_cache.pages import PagePool
from leadout.policy.costs import CostCurve


class SocketServer(ABC):
    """Serves a drafter on a socket. One thread accepts connections, and another drafts for all of them."""

    def __init__(self, host: str, costs: CostCurve, pool: PagePool) -> None:
        """Listen on a free port of `host`, and start both threads. The other arguments are the drafter's."""
        self.pool = pool
        self._costs = costs
        self._listener, self.address = open_listener(host)
        self._new_connections: SimpleQueue[Connection] = SimpleQueue()
        # It is readable for as long as a new connection is waiting to be taken.
        self._wake_up_reader, self._wake_up_writer = Pipe(duplex=False)
        self._watchdog = Watchdog()
        self._threads = [threading.Thread(target=work, daemon=True) for work in (self._accept, self._serve)]
        for thread in self._threads:
            thread.start()

    @property
    def alive(self) -> bool:
        return all(thread.is_alive() for thread in self._threads) and not self._watchdog.hung

    @property
    @abstractmethod
    def targets(self) -> int:
        """The number of Targets that are connected."""

    @property
    @abstractmethod
    def requests(self) -> int:
        """The number of their requests that the drafter holds."""

    @property
    @abstractmethod
    def pages_used(self) -> int:
        """The pages that those requests hold."""

    @abstractmethod
    def _serve(self) -> None:
        """Draft for the Targets, for ever."""

    def _take_new_connection(self) -> Connection:
        self._wake_up_reader.recv_bytes()
        return self._new_connections.get()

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
            connection.send(Greeting(self._costs))
            self._new_connections.put(connection)
            self._wake_up_writer.send_bytes(b"")
