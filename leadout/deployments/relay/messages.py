"""The messages on the link between a proxy and a Router."""

from typing import NamedTuple

from starlette.types import Message, Scope


class RequestStart(NamedTuple):
    """From a proxy: a new HTTP request. The first part of its body follows unasked."""

    request_id: int
    scope: Scope


class RequestPart(NamedTuple):
    """From a proxy: an ASGI message with the next part of a request's body."""

    request_id: int
    message: Message


class Disconnect(NamedTuple):
    """From a proxy: the client has left."""

    request_id: int


class PartWanted(NamedTuple):
    """From a Router: send the next part of the body. One that is never asked for stays with the client."""

    request_id: int


class ResponsePart(NamedTuple):
    """From a Router: an ASGI message of the response."""

    request_id: int
    message: Message


class ResponseBroken(NamedTuple):
    """From a Router: the response will not be completed."""

    request_id: int


class Draining(NamedTuple):
    """From a Router: send no new request, and close the link once the open ones have ended."""


ProxyMessage = RequestStart | RequestPart | Disconnect
RouterMessage = PartWanted | ResponsePart | ResponseBroken | Draining


def ends_response(message: Message) -> bool:
    """Whether an ASGI message is the last of its response."""
    return message["type"] == "http.response.body" and not message.get("more_body", False)
