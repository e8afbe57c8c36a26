"""A proxy's side of the relay: it chooses a Router, and passes a request there and the response back."""

import asyncio
import itertools
import math
from collections.abc import Callable, Sequence

from starlette.types import Message, Receive, Scope, Send

from leadout.api.errors import ApiError, error_response
from leadout.deployments.link import Address, Link, ListedReplica
from leadout.deployments.relay.messages import (
    Disconnect,
    Draining,
    PartWanted,
    RequestPart,
    RequestStart,
    ResponseBroken,
    ResponsePart,
    RouterMessage,
    ends_response,
)
from leadout.deployments.timeouts import DEFAULT_TIMEOUTS, Timeouts

_ROUTER_LOST = ApiError(503, "The Router that had this request has stopped. Try again.")
_MISSED_HEARTBEATS = 3  # after which a Router gets new requests only if there is no other


class _Exchange:
    """One request whose response has not all arrived."""

    def __init__(self) -> None:
        self.response_parts: asyncio.Queue[Message | None] = asyncio.Queue()  # None if it is broken off
        self.part_wanted = asyncio.Event()


class RouterClient(Link):
    """A proxy's end of its link to one Router."""

    def __init__(self, key: bytes, timeouts: Timeouts) -> None:
        super().__init__(key, timeouts, is_client=True)
        self._exchanges: dict[int, _Exchange] = {}
        self._request_ids = itertools.count()
        self._is_draining = False
        # Done once the link is open, or has failed to open.
        self.settled: asyncio.Future[None] = self._loop.create_future()
        self.redial_at = math.inf
        self.last_used_at = -math.inf

    @property
    def num_requests(self) -> int:
        return len(self._exchanges)

    @property
    def takes_requests(self) -> bool:
        return self.is_authenticated and not self.is_closed and not self._is_draining

    async def relay(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serve one HTTP request through the Router."""
        request_id = next(self._request_ids)
        self.last_used_at = self._loop.time()
        exchange = _Exchange()
        self._exchanges[request_id] = exchange
        # This task starts before the frame leaves, so a small body travels with its request.
        forwarding = asyncio.create_task(self._forward_request(request_id, exchange, receive))
        self.send(RequestStart(request_id, scope))
        try:
            has_started = await _forward_response(exchange, send)
        finally:
            forwarding.cancel()
            self._disconnect(request_id)
        # If the response has started, the web server breaks the connection, which tells the client.
        if not has_started:
            await error_response(_ROUTER_LOST, scope)(scope, receive, send)

    def authenticated(self) -> None:
        self.settled.set_result(None)

    def message_received(self, message: RouterMessage) -> None:
        if isinstance(message, Draining):
            self._is_draining = True
            self._close_if_drained()
            return
        exchange = self._exchanges.get(message.request_id)
        if exchange is None:  # its client left while this was on its way
            return
        match message:
            case ResponsePart():
                exchange.response_parts.put_nowait(message.message)
                if ends_response(message.message):
                    self._forget(message.request_id)
            case PartWanted():
                exchange.part_wanted.set()
            case ResponseBroken():
                self._break_off(message.request_id)

    def closed(self) -> None:
        # Serve may list a Router for a while after it has drained.
        pause_s = self._timeouts.cool_down_s if self._is_draining else self._timeouts.retry_pause_s
        self.redial_at = self._loop.time() + pause_s
        if not self.settled.done():
            self.settled.set_result(None)
        for request_id in list(self._exchanges):
            self._break_off(request_id)

    async def _forward_request(self, request_id: int, exchange: _Exchange, receive: Receive) -> None:
        """Send the body as fast as the Router reads it, and then wait for the client to leave."""
        message = await receive()
        while message["type"] != "http.disconnect":
            self.send(RequestPart(request_id, message))
            if message.get("more_body", False):
                await exchange.part_wanted.wait()
                exchange.part_wanted.clear()
            message = await receive()
        self._disconnect(request_id)

    def _disconnect(self, request_id: int) -> None:
        """Have the Router cancel a request, unless its response has all arrived."""
        if request_id in self._exchanges:
            self.send(Disconnect(request_id))
            self._break_off(request_id)

    def _break_off(self, request_id: int) -> None:
        self._exchanges[request_id].response_parts.put_nowait(None)
        self._forget(request_id)

    def _forget(self, request_id: int) -> None:
        del self._exchanges[request_id]
        self._close_if_drained()

    def _close_if_drained(self) -> None:
        if self._is_draining and not self._exchanges:
            self.close()


def _connect_over_tcp(link: Link, address: Address) -> None:
    link.connect(address.host, address.port)


class RouterClients:
    """A proxy's links to the Routers of all applications."""

    def __init__(
        self,
        node: str,
        timeouts: Timeouts = DEFAULT_TIMEOUTS,
        connect: Callable[[Link, Address], None] = _connect_over_tcp,
    ) -> None:
        self._node = node
        self._timeouts = timeouts
        self._connect = connect
        self._clients: dict[str, RouterClient] = {}

    async def choose(self, routers: Sequence[ListedReplica]) -> RouterClient | None:
        """The link to the best of an application's Routers, or None if none of them can be reached."""
        self._dial(routers)
        best = self._best(routers)
        if best is not None:
            return best
        handshakes = [self._clients[router.name].settled for router in routers]
        pending = [handshake for handshake in handshakes if not handshake.done()]
        if pending:
            await asyncio.wait(pending, timeout=self._timeouts.control_call_s, return_when="FIRST_COMPLETED")
        return self._best(routers)

    def _dial(self, routers: Sequence[ListedReplica]) -> None:
        now = asyncio.get_running_loop().time()
        for name, client in list(self._clients.items()):
            if now >= client.redial_at:
                del self._clients[name]
        for router in routers:
            if router.name not in self._clients:
                self._clients[router.name] = RouterClient(router.address.key, self._timeouts)
                self._connect(self._clients[router.name], router.address)

    def _best(self, routers: Sequence[ListedReplica]) -> RouterClient | None:
        """As in Serve, a Router on this node comes first. Then a stream depends on no other node."""

        def rank(router: ListedReplica) -> tuple[bool, bool, int, float]:
            client = self._clients[router.name]
            is_silent = client.silent_s >= _MISSED_HEARTBEATS * self._timeouts.heartbeat_s
            return is_silent, router.node != self._node, client.num_requests, client.last_used_at

        usable = [
            router
            for router in routers
            if router.name in self._clients and self._clients[router.name].takes_requests
        ]
        if not usable:
            return None
        return self._clients[min(usable, key=rank).name]


async def _forward_response(exchange: _Exchange, send: Send) -> bool:
    """Send a response's parts until it ends or is broken off. Returns whether there were any."""
    has_started = False
    while True:
        message = await exchange.response_parts.get()
        if message is None:
            return has_started
        has_started = True
        await send(message)
        if ends_response(message):
            return True
