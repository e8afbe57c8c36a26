"""A Router's side of the relay: it runs each relayed request through an ASGI application."""

import asyncio
import logging

from starlette.types import ASGIApp, Message, Scope

from leadout.deployments.link import Link
from leadout.deployments.relay.heap_trimmer import HeapTrimmer
from leadout.deployments.relay.messages import (
    Disconnect,
    Draining,
    PartWanted,
    ProxyMessage,
    RequestPart,
    RequestStart,
    ResponseBroken,
    ResponsePart,
    ends_response,
)
from leadout.deployments.timeouts import DEFAULT_TIMEOUTS, Timeouts

logger = logging.getLogger(__name__)


class RelayServer:
    """Serves the requests of every proxy that connects."""

    def __init__(self, app: ASGIApp, timeouts: Timeouts = DEFAULT_TIMEOUTS) -> None:
        self.app = app
        self.proxies: set[ProxyLink] = set()
        self.is_draining = False
        self.trimmer = HeapTrimmer()
        self._timeouts = timeouts

    @property
    def num_requests(self) -> int:
        return sum(len(proxy.requests) for proxy in self.proxies)

    def accept(self, key: bytes) -> "ProxyLink":
        """Make this end of a new link from a proxy."""
        return ProxyLink(self, key, self._timeouts)

    async def drain(self) -> None:
        """Ask the proxies for no more requests, and wait until they have received every response."""
        self.is_draining = True
        for proxy in self.proxies:
            proxy.send(Draining())
        while self.proxies:
            await asyncio.sleep(self._timeouts.retry_pause_s)


class ProxyLink(Link):
    """A Router's end of its link to one proxy. As in Serve, a request whose client leaves is cancelled."""

    def __init__(self, server: RelayServer, key: bytes, timeouts: Timeouts) -> None:
        super().__init__(key, timeouts, is_client=False)
        self._server = server
        self.requests: dict[int, _RelayedRequest] = {}

    def authenticated(self) -> None:
        self._server.proxies.add(self)
        if self._server.is_draining:
            self.send(Draining())

    def message_received(self, message: ProxyMessage) -> None:
        if isinstance(message, RequestStart):
            request_id = message.request_id
            self.requests[request_id] = _RelayedRequest(self, request_id, self._server, message.scope)
            return
        request = self.requests.get(message.request_id)
        if request is None:  # its response ended while this was on its way
            return
        match message:
            case RequestPart():
                request.parts.put_nowait(message.message)
            case Disconnect():
                request.task.cancel()

    def closed(self) -> None:
        self._server.proxies.discard(self)
        for request in self.requests.values():
            request.task.cancel()


class _RelayedRequest:
    """One request, and the task that runs the application for it."""

    def __init__(self, proxy: ProxyLink, request_id: int, server: RelayServer, scope: Scope) -> None:
        self._proxy = proxy
        self._trimmer = server.trimmer
        self._trimmer.note_opened()
        self._id = request_id
        self._must_ask_for_part = False
        self._is_complete = False
        self.parts: asyncio.Queue[Message] = asyncio.Queue()
        self.task = asyncio.create_task(self._run(server.app, scope))
        # Not a `finally`, which a task that is cancelled before its first step never reaches.
        self.task.add_done_callback(self._finish)

    async def _run(self, app: ASGIApp, scope: Scope) -> None:
        try:
            await app(scope, self._receive, self._send)
        except Exception:
            logger.exception("A request failed.")

    async def _receive(self) -> Message:
        if self._must_ask_for_part:
            self._must_ask_for_part = False
            self._proxy.send(PartWanted(self._id))
        message = await self.parts.get()
        self._must_ask_for_part = message.get("more_body", False)
        return message

    async def _send(self, message: Message) -> None:
        self._is_complete = ends_response(message)
        self._proxy.send(ResponsePart(self._id, message))

    def _finish(self, _: "asyncio.Task[None]") -> None:
        del self._proxy.requests[self._id]
        self._trimmer.note_closed()
        if not self._is_complete:
            self._proxy.send(ResponseBroken(self._id))
