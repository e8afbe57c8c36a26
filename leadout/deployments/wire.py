"""The per-step hop between a Target and a Drafter: an authenticated socket for token ids and features.

A round trip costs a tenth of an actor call, and a Target's death closes it, which frees its requests.
The address and the key travel through Ray.
"""

import secrets
import socket
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from struct import pack
from typing import NamedTuple

import numpy as np
import torch

from leadout.engine.spec.interface import Ask, Features
from leadout.machine import listen

_STALL_LIMIT_S = 10


class Address(NamedTuple):
    host: str
    port: int
    key: bytes


class Propose(NamedTuple):
    """Each ask holds only the tokens that are new since the last. The answer is (drafts, costs)."""

    asks: list[Ask]
    features: list[tuple[int, np.ndarray] | None]  # as arrays: a pickled tensor would point to shared memory

    @classmethod
    def of(cls, asks: list[Ask]) -> "Propose":
        arrays = [ask.features and (ask.features.start, ask.features.rows.cpu().numpy()) for ask in asks]
        return cls([ask._replace(features=None) for ask in asks], arrays)

    def unpacked(self) -> list[Ask]:
        return [
            ask._replace(features=sent and Features(sent[0], torch.from_numpy(sent[1])))
            for ask, sent in zip(self.asks, self.features, strict=True)
        ]


class Release(NamedTuple):
    request_id: str


def open_line(host: str) -> tuple[socket.socket, Address]:
    """A listener, and what a caller needs to reach it."""
    listener = listen(host)
    return listener, Address(host, listener.getsockname()[1], secrets.token_bytes(32))


def dial(address: Address) -> Connection:
    connection = _wrap(socket.create_connection((address.host, address.port), _STALL_LIMIT_S))
    answer_challenge(connection, address.key)
    deliver_challenge(connection, address.key)
    return connection


def pick_up(caller: socket.socket, key: bytes) -> Connection:
    """Each end proves that it holds the key before anything is unpickled."""
    connection = _wrap(caller)
    deliver_challenge(connection, key)
    answer_challenge(connection, key)
    return connection


def _wrap(plain: socket.socket) -> Connection:
    plain.setblocking(True)
    plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    plain.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in socket.SO_RCVTIMEO, socket.SO_SNDTIMEO:  # a peer that stops mid-message counts as gone
        plain.setsockopt(socket.SOL_SOCKET, option, pack("ll", _STALL_LIMIT_S, 0))
    return Connection(plain.detach())
