"""What every Drafter does with its socket: accepting Targets, and serving them all on one thread."""

import socket
import threading
from abc import ABC, abstractmethod
from contextlib import suppress
from functools import partial
from multiprocessing import AuthenticationError, Pipe
from multiprocessing.connection import Connection
from queue import SimpleQueue

from leadout.deployments.thread_calls import Command, call_through
from leadout.deployments.watchdog import Watchdog
from leadout.deployments.wire import Greeting, authenticate, open_listener
from leadout.engine.kv_cache.pages import PagePool
from leadout.engine.worker.weight_update import WeightUpdate
from leadout.machine import release_openmp_threads
from leadout.policy.costs import CostCurve


class SocketServer(ABC):
    """Serves a drafter on a socket. One thread accepts connections, and another drafts for all of them."""

    def __init__(self, host: str, costs: CostCurve, pool: PagePool) -> None:
        """Listen on a free port of `host`, and start both threads. The other arguments are the drafter's."""
        self.pool = pool
        self._costs = costs
        self._listener, self.address = open_listener(host)
        self._commands: SimpleQueue[Command] = SimpleQueue()  # for the serving thread
        # It is readable for as long as a command is waiting.
        self._wake_up_reader, self._wake_up_writer = Pipe(duplex=False)
        self._watchdog = Watchdog()
        release_openmp_threads()  # those that loaded the model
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

    async def update_weights(self, update: WeightUpdate | None) -> None:
        """Give the drafter other weights. Its Targets go on without it, until they connect again."""
        await call_through(self._enqueue, partial(self._update_weights, update))

    @abstractmethod
    def _serve(self) -> None:
        """Draft for the Targets, for ever."""

    @abstractmethod
    def _add_target(self, connection: Connection) -> None:
        """Start to serve a Target."""

    @abstractmethod
    def _update_weights(self, update: WeightUpdate | None) -> None:
        """Disconnect every Target, and overwrite the drafter's weights with any others."""

    def _enqueue(self, command: Command) -> None:
        self._commands.put(command)
        self._wake_up_writer.send_bytes(b"")

    def _run_next_command(self) -> None:
        self._wake_up_reader.recv_bytes()
        self._commands.get()()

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
            self._enqueue(partial(self._add_target, connection))
