"""Who may call: the API key, and the origins that a browser may call from."""

import hashlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from leadout.api.errors import ApiError, error_response, route_path

# The page at the root holds no data: it asks for the key, and sends it with its own requests.
_OPEN_PATHS = ("", "/", "/health", "/metrics")
_WRONG_KEY = ApiError(
    401,
    "The API key is missing or wrong. Send it as `Authorization: Bearer KEY` or `x-api-key: KEY`.",
    code="invalid_api_key",
    headers={"WWW-Authenticate": "Bearer"},
)


@dataclass
class Access:
    """The API keys and the allowed origins. Both can change while the server runs."""

    keys: Sequence[str] = field(repr=False)  # with none, anyone may call
    origins: Sequence[str] = ()

    def allows(self, scope: Scope) -> bool:
        if not self.keys or route_path(scope) in _OPEN_PATHS:
            return True
        # Digests are equally long, so the time taken does not even give away the key's length.
        expected = [hashlib.sha256(key.encode()).digest() for key in self.keys]
        for offered in _offered_keys(Headers(scope=scope)):
            digest = hashlib.sha256(offered.encode("latin-1")).digest()
            if any(secrets.compare_digest(digest, candidate) for candidate in expected):
                return True
        return False


class AccessMiddleware:
    """Applies CORS and then checks the key. CORS comes first, since a browser's preflight carries no key."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app: ASGIApp = self._check_key
        if self._access.origins:
            app = CORSMiddleware(
                app,
                allow_origins=self._access.origins,
                allow_methods=["GET", "POST"],
                allow_headers=["*"],
                expose_headers=["Retry-After"],
            )
        await app(scope, receive, send)

    async def _check_key(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or self._access.allows(scope):
            await self._app(scope, receive, send)
        else:
            await error_response(_WRONG_KEY, scope)(scope, receive, send)


def _offered_keys(headers: Headers) -> list[str]:
    """The keys in OpenAI's header and in Anthropic's. A client may fill both, and only one with the key."""
    keys = []
    scheme, _, token = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        keys.append(token.strip())
    if "x-api-key" in headers:
        keys.append(headers["x-api-key"].strip())
    return keys
