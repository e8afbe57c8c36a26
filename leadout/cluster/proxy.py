"""Puts the relay into Serve's proxy, which calls `middlewares` because its environment names it.

A proxy without it, or a request that it cannot relay, takes Serve's own slower path to the same Router.
"""

from typing import Any

import ray
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Receive, Scope, Send

from leadout.deployments.listing import list_replicas
from leadout.deployments.relay.client import RouterClients
from leadout.deployments.relay.heap_trimmer import HeapTrimmer

_PROXY_OWN_PATHS = ("/-/healthz", "/-/routes")


def middlewares() -> list[Middleware]:
    """The callback that RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH names."""
    return [Middleware(_insert_relay)]


def _insert_relay(app: Any) -> ASGIApp:
    """Put the relay between Serve's middleware for request ids, which `app` is, and the proxy itself."""
    app._app = _RelayingProxy(app._app)
    return app


class _RelayingProxy:
    """Relays the requests for leadout's applications, and leaves all others to Serve's `HTTPProxy`."""

    def __init__(self, proxy: Any) -> None:
        self._proxy = proxy
        self._routers = RouterClients(ray.get_runtime_context().get_node_id())
        self._trimmer = HeapTrimmer()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not await self._try_to_relay(scope, receive, send):
            await self._proxy(scope, receive, send)

    async def _try_to_relay(self, scope: Scope, receive: Receive, send: Send) -> bool:
        """Serve a request over the relay, or return False having read none of it."""
        path = scope["path"].removeprefix(scope["root_path"])
        # Only Serve's own path applies `http_options.request_timeout_s`.
        if scope["type"] != "http" or path in _PROXY_OWN_PATHS or self._proxy.request_timeout_s:
            return False
        route = self._proxy.proxy_router.match_route(path)
        if route is None:
            return False
        route_prefix, ingress, _ = route
        router = await self._routers.choose(list_replicas(ingress))
        if router is None:
            return False

        scope["root_path"] += route_prefix.removesuffix("/")
        self._proxy._ongoing_requests_start()  # so that a draining proxy waits for this request
        self._trimmer.note_opened()
        try:
            await router.relay(scope, receive, send)
        finally:
            self._proxy._ongoing_requests_end()
            self._trimmer.note_closed()
        return True
