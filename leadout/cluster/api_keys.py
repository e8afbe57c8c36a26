"""Passes API keys from a command to the Routers through the cluster store, since Serve logs its config."""

from collections.abc import Sequence

from leadout.cluster.progress import warn
from leadout.cluster_store import ClusterStore
from leadout.config import Config
from leadout.machine import API_KEY

_STORE = ClusterStore("", "access")
_ENTRY = "api_keys"


def store_api_keys(keys: Sequence[str]) -> None:
    """Replace the stored keys. With none stored, a Router uses the environment variable of its node."""
    _STORE.post(_ENTRY, list(keys))


def load_api_keys() -> list[str]:
    return _STORE.read().get(_ENTRY) or []


def warn_if_open(config: Config, keys: Sequence[str]) -> None:
    """Warn if the server listens beyond loopback and has no API key."""
    host = config.http_options["host"]
    is_loopback = host in ("localhost", "::1") or host.startswith("127.")
    if not keys and not is_loopback:
        warn(f"Listening on {host} with no API key, so anyone who can reach it can use it. Set {API_KEY}.")
