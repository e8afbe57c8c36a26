"""A connection between two event loops that carries the messages of many requests. It needs no Ray.

A call through Serve costs about a millisecond for each message. Here, all that is sent during one turn of the
loop leaves as one frame, so the busier the sender, the less each message costs.
"""

import asyncio
import hmac
import pickle
import secrets
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from leadout.deployments.timeouts import Timeouts
from leadout.machine import listen

_SECRET_BYTES = 32  # of a key, a challenge or a proof
_FRAME_HEADER = struct.Struct("!I")  # the length of the pickled list that follows


class Address(NamedTuple):
    """What a client needs to reach a listener."""

    host: str
    port: int
    key: bytes


class ListedReplica(NamedTuple):
    """A running replica that takes links."""

    name: str
    node: str
    address: Address


class Link(asyncio.Protocol, ABC):
    """One end of a connection. A subclass handles the messages that arrive, and the connection's end.

    Both ends prove that they hold the key before anything is unpickled. Each sends a heartbeat, and closes
    the connection if the other falls silent, so a frozen or cut-off peer is noticed like a dead one.
    """

    def __init__(self, key: bytes, timeouts: Timeouts, is_client: bool) -> None:
        self._key = key
        self._timeouts = timeouts
        self._is_client = is_client
        self._loop = asyncio.get_running_loop()
        self._transport: asyncio.Transport | None = None
        self._connecting: asyncio.Task[None] | None = None
        self._challenge = secrets.token_bytes(_SECRET_BYTES)
        self._has_sent_proof = False
        self._received = bytearray()
        self._outbox: list[object] = []
        self._heartbeat = self._loop.call_later(timeouts.heartbeat_s, self._beat)
        self.is_authenticated = False
        self.is_closed = False
        # Counted in heartbeats, so that a stall of this process is not taken for the peer's silence.
        self.silent_s = 0.0

    @abstractmethod
    def message_received(self, message: Any) -> None:
        """Handle one message from the peer."""

    @abstractmethod
    def closed(self) -> None:
        """Handle the end of the connection, or the failure to make it. This is called once."""

    def authenticated(self) -> None:
        """Handle the end of the handshake."""

    def connect(self, host: str, port: int) -> None:
        """Start to connect to a listener. Messages may be sent at once, and wait for the handshake."""
        self._connecting = self._loop.create_task(self._connect(host, port))

    def send(self, message: object) -> None:
        """Queue a message for the next frame. It is dropped if the link is closed."""
        if self.is_closed:
            return
        if not self._outbox:
            self._loop.call_soon(self.flush)
        self._outbox.append(message)

    def flush(self) -> None:
        """Send the queued messages now."""
        if self._outbox and self.is_authenticated and not self.is_closed:
            messages = self._outbox
            self._outbox = []
            self._write_frame(messages)

    def close(self) -> None:
        """End the connection at once, and drop whatever has not been sent."""
        if self.is_closed:
            return
        self.is_closed = True
        self._heartbeat.cancel()
        if self._connecting:
            self._connecting.cancel()
        if self._transport:
            self._transport.abort()
        self.closed()

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        transport.write(self._challenge)

    def connection_lost(self, error: Exception | None) -> None:
        self.close()

    def data_received(self, data: bytes) -> None:
        self.silent_s = 0.0
        self._received += data
        if not self.is_authenticated:
            self._continue_handshake()
        while self.is_authenticated and not self.is_closed and len(self._received) >= _FRAME_HEADER.size:
            (length,) = _FRAME_HEADER.unpack_from(self._received)
            if len(self._received) < _FRAME_HEADER.size + length:
                return
            del self._received[: _FRAME_HEADER.size]
            for message in pickle.loads(self._take(length)):
                self.message_received(message)

    async def _connect(self, host: str, port: int) -> None:
        try:
            await self._loop.create_connection(lambda: self, host, port)
        except OSError:
            self.close()

    def _continue_handshake(self) -> None:
        """Answer the peer's challenge once it has come, and then check its answer to ours."""
        assert self._transport is not None
        if not self._has_sent_proof and len(self._received) >= _SECRET_BYTES:
            self._transport.write(self._proof(self._take(_SECRET_BYTES), by_client=self._is_client))
            self._has_sent_proof = True
        if not self._has_sent_proof or len(self._received) < _SECRET_BYTES:
            return
        expected = self._proof(self._challenge, by_client=not self._is_client)
        if not hmac.compare_digest(self._take(_SECRET_BYTES), expected):
            self.close()
            return
        self.is_authenticated = True
        self.authenticated()
        self.flush()

    def _proof(self, challenge: bytearray | bytes, by_client: bool) -> bytes:
        # With the role in it, a listener's own proof cannot be played back to it.
        role = b"client" if by_client else b"server"
        return hmac.digest(self._key, role + challenge, "sha256")

    def _take(self, length: int) -> bytearray:
        data = self._received[:length]
        del self._received[:length]
        return data

    def _write_frame(self, messages: list[object]) -> None:
        assert self._transport is not None
        if not self._transport.is_closing():
            payload = pickle.dumps(messages, pickle.HIGHEST_PROTOCOL)
            self._transport.write(_FRAME_HEADER.pack(len(payload)) + payload)

    def _beat(self) -> None:
        """Send an empty frame, or close the link if the peer has been silent for too long."""
        self.silent_s += self._timeouts.heartbeat_s
        if self.silent_s > self._timeouts.silence_s:
            self.close()
            return
        if self.is_authenticated:
            self._write_frame([])
        self._heartbeat = self._loop.call_later(self._timeouts.heartbeat_s, self._beat)


class LinkServer:
    """Listens on a free port with a new key, and has `accept` make this end of each link from that key."""

    def __init__(self, host: str, accept: Callable[[bytes], Link]) -> None:
        listener = listen(host)
        key = secrets.token_bytes(_SECRET_BYTES)
        self.address = Address(host, listener.getsockname()[1], key)
        loop = asyncio.get_running_loop()
        self.starting = loop.create_task(loop.create_server(lambda: accept(key), sock=listener))

    async def stop_listening(self) -> None:
        """Refuse new links. Those that are open stay so."""
        server = await self.starting
        server.close()
