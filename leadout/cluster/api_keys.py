"""Passes API keys from a command to the Routers through the cluster store, since Serve logs its config.

The store gets each key's digest and never its secret. All of a cluster's models have the same keys.
"""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import asdict
from typing import NamedTuple

from leadout.api.access import Access
from leadout.api.key_source import POLL_PERIOD_S, KeySource
from leadout.api.keys import ApiKey
from leadout.cluster.progress import warn
from leadout.cluster_store import ClusterStore
from leadout.errors import StartupError
from leadout.machine import API_KEY

logger = logging.getLogger(__name__)

_STORE = ClusterStore("", "access")
_ENTRY = "api_keys"
_STORE_POLL_PERIOD_S = 10


def store_api_keys(keys: Sequence[ApiKey]) -> None:
    """Replace the stored keys. With none stored, a Router uses those that its node's environment names."""
    _STORE.post(_ENTRY, [asdict(key) for key in keys])


def load_api_keys() -> list[ApiKey]:
    return [ApiKey(**fields) for fields in _STORE.get(_ENTRY) or []]


def warn_if_open(host: str, keys: Sequence[ApiKey]) -> None:
    """Warn if the server listens beyond loopback and has no API key."""
    is_loopback = host in ("localhost", "::1") or host.startswith("127.")
    if not keys and not is_loopback:
        warn(f"Listening on {host} with no API key, so anyone who can reach it can use it. Set {API_KEY}.")


class KeyChange(NamedTuple):
    """How many keys start to work, stop working, and keep working under another name or other settings."""

    added: int
    revoked: int
    changed: int

    @classmethod
    def between(cls, old_keys: Sequence[ApiKey], new_keys: Sequence[ApiKey]) -> "KeyChange":
        old = {key.digest: key for key in old_keys}
        new = {key.digest: key for key in new_keys}
        changed = [digest for digest in old.keys() & new.keys() if old[digest] != new[digest]]
        return cls(len(new.keys() - old.keys()), len(old.keys() - new.keys()), len(changed))

    def __str__(self) -> str:
        text = f"API keys: {self.added} added, {self.revoked} revoked"
        if self.changed:
            text += f", {self.changed} changed"
        return f"{text}."


class KeyFollower:
    """Keeps a Router's keys up to date: the stored ones or, while there are none, those of its node."""

    def __init__(self, access: Access) -> None:
        """Give `access` its first keys. This raises if they are broken, so a server never starts open."""
        self._access = access
        self._node_source: KeySource | None = None
        self._reloading = asyncio.Lock()  # or a slow read could undo a later one
        keys = load_api_keys()
        if not keys:
            self._node_source = KeySource.from_environment()
            keys = self._node_source.keys
        access.set_keys(keys)

    async def reload_stored_keys(self) -> None:
        async with self._reloading:
            keys = await asyncio.to_thread(load_api_keys)
            if keys:
                self._node_source = None
                self._access.set_keys(keys)

    async def run(self) -> None:
        """Follow both sources for ever. They are polled apart, so that a lost head holds up no key file."""
        await asyncio.gather(self._follow_store(), self._follow_node())

    async def _follow_store(self) -> None:
        # A Router that was still starting, or stalled, has missed the call from `leadout apply`.
        while True:
            await asyncio.sleep(_STORE_POLL_PERIOD_S)
            try:
                await self.reload_stored_keys()
            except Exception as error:  # serving goes on without the head, with the keys that it has
                logger.warning("Could not read the API keys from the cluster's head: %r", error)

    async def _follow_node(self) -> None:
        while self._node_source is not None and self._node_source.is_watched:
            source = self._node_source
            old_keys = source.keys
            try:
                has_changed = await asyncio.to_thread(source.poll)
            except StartupError as error:
                logger.error("%s The API keys stay as they were.", error)
                has_changed = False
            if has_changed and self._node_source is not None:
                self._access.set_keys(source.keys)
                logger.info("%s", KeyChange.between(old_keys, source.keys))
            await asyncio.sleep(POLL_PERIOD_S)
