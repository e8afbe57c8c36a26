"""Messages over an authenticated connection, with no call that can block on the other end."""

import math
import os
import pickle
import select
import struct
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

_HEADER = struct.Struct("!I")  # the length of the pickle that follows
_READ_BYTES = 1 << 16


class Channel:
    """Sends and receives pickled messages. What the socket will not take yet is queued.

    A `Connection` blocks when the peer has stopped reading, or stops in the middle of a message. Once the
    peer has gone, calls raise OSError or EOFError.
    """

    def __init__(self, connection: Connection) -> None:
        """Take over a connection, which must not be used directly any more."""
        self._connection = connection
        self._outgoing = bytearray()
        self._incoming = bytearray()
        os.set_blocking(self.fileno(), False)
        self._poller = select.poll()
        self._poller.register(self, select.POLLIN)

    def fileno(self) -> int:
        return self._connection.fileno()

    @property
    def is_backed_up(self) -> bool:
        """Whether anything is queued. Each `send` and `receive` passes on as much of that as it can."""
        return bool(self._outgoing)

    def send(self, message: object) -> None:
        pickled = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self._outgoing += _HEADER.pack(len(pickled))
        self._outgoing += pickled
        self._flush()

    def receive(self, timeout_s: float = 0.0) -> list[Any]:
        """Return the messages that have come whole. If there is nothing to read, wait up to `timeout_s`."""
        self._flush()
        # poll counts in milliseconds, and would round up.
        whole_ms = math.floor(1000 * timeout_s)
        if not whole_ms and timeout_s and not self._poller.poll(0):
            time.sleep(timeout_s)
        if self._poller.poll(whole_ms):
            self._read()
        return self._take_whole_messages()

    def close(self) -> None:
        self._connection.close()

    def _flush(self) -> None:
        with suppress(BlockingIOError):
            while self._outgoing:
                num_written = os.write(self.fileno(), self._outgoing)
                del self._outgoing[:num_written]

    def _read(self) -> None:
        with suppress(BlockingIOError):
            while True:
                received = os.read(self.fileno(), _READ_BYTES)
                if not received:
                    raise EOFError("The other end has closed the connection.")
                self._incoming += received
                if len(received) < _READ_BYTES:
                    return

    def _take_whole_messages(self) -> list[Any]:
        messages = []
        while len(self._incoming) >= _HEADER.size:
            (length,) = _HEADER.unpack_from(self._incoming)
            end = _HEADER.size + length
            if len(self._incoming) < end:
                break
            messages.append(pickle.loads(self._incoming[_HEADER.size : end]))
            del self._incoming[:end]
        return messages
