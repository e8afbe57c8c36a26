"""The socket between a Target and a Drafter, which carries each step's token ids and hidden states.

A round trip costs a tenth of an actor call, and a Target's death closes it, which frees its requests. Both
ends prove that they hold a key, which travels through Ray with the address. Ranks use such sockets too.
"""

import secrets
import socket
import struct
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import NamedTuple

from leadout.engine.spec.remote import Draft, DraftRequest
from leadout.machine import listen
from leadout.policy.costs import CostCurve

_STALL_LIMIT_S = 10


class Address(NamedTuple):
    """What a client needs to reach a listener."""

    host: str
    port: int
    key: bytes


class Propose(NamedTuple):
    """From a Target: draft for these. Each request holds only the tokens that are new since the last."""

    requests: list[DraftRequest]


class Greeting(NamedTuple):
    """From a Drafter, on a new connection."""

    costs: CostCurve


class Release(NamedTuple):
    """From a Target: forget this request. It has no answer."""

    request_id: str


class Proposed(NamedTuple):
    """From a Drafter: the answer to a `Propose`."""

    drafts: list[Draft]
    costs: CostCurve


def open_listener(host: str) -> tuple[socket.socket, Address]:
    """Listen on a free port, with a new key."""
    listener = listen(host)
    return listener, Address(host, listener.getsockname()[1], secrets.token_bytes(32))


def connect(address: Address) -> Connection:
    """Connect to a listener, and authenticate both ends."""
    connection = _as_connection(socket.create_connection((address.host, address.port), _STALL_LIMIT_S))
    answer_challenge(connection, address.key)
    deliver_challenge(connection, address.key)
    return connection


def authenticate(client: socket.socket, key: bytes) -> Connection:
    """Authenticate both ends of an accepted socket, before anything from it is unpickled."""
    connection = _as_connection(client)
    deliver_challenge(connection, key)
    answer_challenge(connection, key)
    return connection


def _as_connection(plain: socket.socket) -> Connection:
    plain.setblocking(True)
    plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    plain.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in socket.SO_RCVTIMEO, socket.SO_SNDTIMEO:  # a peer that stops mid-message counts as gone
        plain.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", _STALL_LIMIT_S, 0))
    return Connection(plain.detach())
