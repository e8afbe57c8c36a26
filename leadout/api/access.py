"""Who may call, and who is calling: the API keys, and the origins that a browser may call from."""

import asyncio
import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from leadout.api.errors import REFUSAL_DELAY_S, ApiError, error_response, route_path
from leadout.api.keys import ApiKey, digest_of
from leadout.api.request_log import Failure
from leadout.errors import OverloadedError

# The page at the root holds no data: it asks for the key, and sends it with its own requests.
_OPEN_PATHS = ("", "/", "/health", "/metrics")
_WRONG_KEY = ApiError(
    401,
    "The API key is missing or wrong. Send it as `Authorization: Bearer KEY` or `x-api-key: KEY`.",
    code="invalid_api_key",
    headers={"WWW-Authenticate": "Bearer"},
)
_CLIENT_IN_SCOPE = "leadout.client"


@dataclass(frozen=True)
class Client:
    """Who sent a request. The scheduler shares a target fairly between clients of different names."""

    name: str  # the key's name or, on a server with no keys, the address
    priority: int = 0  # the key's. Lower goes first
    cache_namespace: str = field(default="", repr=False)  # clients share cached prefixes only within one
    key: ApiKey | None = None

    @classmethod
    def with_key(cls, key: ApiKey) -> "Client":
        """Return the client that sends a key."""
        # By the digest, so that a name which passes to another team does not take the cache with it.
        namespace = f"key {key.digest}"
        if key.cache_group is not None:
            namespace = f"group {key.cache_group}"
        return cls(key.name, key.priority, namespace, key)

    @property
    def allows_learning(self) -> bool:
        """Whether a drafter may learn from this client's requests."""
        return self.key is None or self.key.learn

    def cache_salt(self, request_salt: str) -> str:
        """Return the salt for the prefix cache: the request's own, within this client's namespace."""
        if not self.cache_namespace:
            return request_salt
        return digest_of(json.dumps([self.cache_namespace, request_salt]))


def client_of(scope: Scope) -> Client:
    """Return the client of a request: its key's if `AccessMiddleware` has found one, or else its address."""
    if _CLIENT_IN_SCOPE in scope:
        return scope[_CLIENT_IN_SCOPE]
    address = scope.get("client")
    return Client(address[0] if address else "unknown")


class Access:
    """The API keys and the allowed origins. Both can change while the server runs."""

    def __init__(self, keys: Iterable[ApiKey] = (), origins: Sequence[str] = ()) -> None:
        self.origins = origins
        self._clients_by_digest: dict[str, Client] = {}
        self.set_keys(keys)

    @property
    def requires_key(self) -> bool:
        return bool(self._clients_by_digest)

    @property
    def keys(self) -> list[ApiKey]:
        return [client.key for client in self._clients_by_digest.values() if client.key]

    def set_keys(self, keys: Iterable[ApiKey]) -> None:
        """Replace the keys. With none, anyone may call."""
        self._clients_by_digest = {key.digest: Client.with_key(key) for key in keys}

    def authenticate(self, scope: Scope) -> Client | None:
        """Return the client whose key a request carries, or None if it carries none that is known."""
        for offered in _offered_keys(Headers(scope=scope)):
            # Only digests are compared, so the time that this takes says nothing about a secret.
            client = self._clients_by_digest.get(digest_of(offered))
            if client is not None:
                return client
        return None


class AccessMiddleware:
    """Applies CORS, and then checks the key and its limit. A browser's preflight carries no key."""

    def __init__(self, app: ASGIApp, access: Access, on_refusal: Callable[[Scope, Failure], None]) -> None:
        self._app = app
        self._access = access
        self._on_refusal = on_refusal
        self._requests_in_flight: Counter[str] = Counter()  # by key name

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app: ASGIApp = self._check_key
        if self._access.origins:
            app = CORSMiddleware(
                app,
                allow_origins=self._access.origins,
                allow_methods=["GET", "POST"],
                allow_headers=["*"],
                expose_headers=["Retry-After", "X-Request-Id"],
            )
        await app(scope, receive, send)

    async def _check_key(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or not self._access.requires_key or route_path(scope) in _OPEN_PATHS:
            await self._app(scope, receive, send)
            return
        client = self._access.authenticate(scope)
        if client is None:
            cause = "wrong_api_key" if _offered_keys(Headers(scope=scope)) else "no_api_key"
            self._on_refusal(scope, Failure("unauthorized", _WRONG_KEY.status, cause=cause))
            await error_response(_WRONG_KEY, scope)(scope, receive, send)
            return
        scope[_CLIENT_IN_SCOPE] = client
        if scope.get("method") == "POST":
            await self._run_within_limit(client, scope, receive, send)
        else:
            await self._app(scope, receive, send)

    async def _run_within_limit(self, client: Client, scope: Scope, receive: Receive, send: Send) -> None:
        """Run a request, or refuse it before its body is read if its key has too many in flight."""
        limit = client.key.max_concurrent_requests if client.key else None
        if limit is not None and self._requests_in_flight[client.name] >= limit:
            message = f"This API key is at its limit of requests in flight, which is {limit}."
            error = ApiError.from_exception(OverloadedError(message))
            self._on_refusal(scope, Failure("rate_limited", error.status, cause="max_concurrent_requests"))
            await asyncio.sleep(REFUSAL_DELAY_S)
            await error_response(error, scope)(scope, receive, send)
            return

        # Counted even with no limit, since the key may be given one meanwhile.
        self._requests_in_flight[client.name] += 1
        try:
            await self._app(scope, receive, send)
        finally:
            self._requests_in_flight[client.name] -= 1
            if not self._requests_in_flight[client.name]:
                del self._requests_in_flight[client.name]


def _offered_keys(headers: Headers) -> list[str]:
    """The keys in OpenAI's header and in Anthropic's. A client may fill both, and only one with the key."""
    keys = []
    scheme, _, token = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        keys.append(token.strip())
    if "x-api-key" in headers:
        keys.append(headers["x-api-key"].strip())
    return keys
