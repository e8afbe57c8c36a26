"""Who may call: the API key, and the origins that a browser may call from."""

import hashlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from leadout.api.errors import error_response

_OPEN_PATHS = "/health", "/metrics"


@dataclass
class Access:
    keys: Sequence[str] = field(repr=False)  # a live setting. With none, anyone may call
    origins: Sequence[str] = ()  # a live setting

    def allows(self, scope: Scope) -> bool:
        if not self.keys or scope["path"].removeprefix(scope.get("root_path", "")) in _OPEN_PATHS:
            return True
        scheme, _, offered = Headers(scope=scope).get("authorization", "").partition(" ")
        # Digests are equally long, so the time taken does not even give away the key's length.
        digest = hashlib.sha256(offered.strip().encode("latin-1")).digest()
        matches = [secrets.compare_digest(hashlib.sha256(key.encode()).digest(), digest) for key in self.keys]
        return any(matches) and scheme.lower() == "bearer"


class Gate:
    """Middleware. CORS comes first, since a browser's preflight carries no key."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        entrance: ASGIApp = self._check_key
        if origins := self._access.origins:
            entrance = CORSMiddleware(
                entrance, origins, ["GET", "POST"], ["*"], expose_headers=["Retry-After"]
            )
        await entrance(scope, receive, send)

    async def _check_key(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or self._access.allows(scope):
            return await self._app(scope, receive, send)
        message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
        refusal = error_response(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
        return await refusal(scope, receive, send)
