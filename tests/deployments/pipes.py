"""Connections in memory, which a test can freeze, for the two ends of a link."""

import asyncio
from collections import deque

LATENCY_S = 0.001


class Host:
    """The process behind some ends of connections. While it is frozen, they neither send nor receive."""

    def __init__(self):
        self.is_frozen = False
        self.ends = []

    def freeze(self):
        self.is_frozen = True

    def thaw(self):
        self.is_frozen = False
        for end in self.ends:
            end.deliver()
            end.peer.deliver()

    def break_connections(self):
        for end in self.ends:
            end.protocol.close()


class PipeEnd(asyncio.Transport):
    def __init__(self, protocol, host):
        super().__init__()
        self.protocol = protocol
        self.host = host
        self.peer = None
        self.num_writes = 0
        self._on_the_way = (
            deque()
        )  # to the peer: each one's time of arrival and its bytes, or None for the end
        self._is_closing = False
        host.ends.append(self)

    def write(self, data):
        self.num_writes += 1
        self._post(bytes(data))

    def abort(self):
        self._is_closing = True
        self._post(None)

    def is_closing(self):
        return self._is_closing

    def deliver(self):
        """Hand the peer what has reached it."""
        now = asyncio.get_running_loop().time()
        while self._on_the_way and self._on_the_way[0][0] <= now + 1e-9:
            if self.host.is_frozen or self.peer.host.is_frozen:
                return
            _, data = self._on_the_way.popleft()
            if data is None:
                self.peer.protocol.connection_lost(None)
            elif not self.peer.is_closing():
                self.peer.protocol.data_received(data)

    def _post(self, data):
        loop = asyncio.get_running_loop()
        self._on_the_way.append((loop.time() + LATENCY_S, data))
        # A real loop's timers may fire a little early.
        loop.call_later(1.01 * LATENCY_S, self.deliver)


def join(client, client_host, server, server_host):
    """Connect two protocols."""
    client_end = PipeEnd(client, client_host)
    server_end = PipeEnd(server, server_host)
    client_end.peer = server_end
    server_end.peer = client_end
    client.connection_made(client_end)
    server.connection_made(server_end)
