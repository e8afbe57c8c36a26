"""Passes a resolved engine config from a command to `build_app`, which Serve gives only the `args`."""

import base64
import json
import pickle
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import ray

from leadout.cluster_store import ClusterStore

if TYPE_CHECKING:
    from leadout.engine.resolved_config import ResolvedConfig

# It needs no application name: a cluster holds one Serve config, and that holds one application of ours.
_STORE = ClusterStore("", "resolved_configs")


def store_resolved_config(args: Mapping[str, Any], resolved: "ResolvedConfig") -> None:
    """Keep `resolved` in the cluster store, under the `args` that it was resolved from."""
    _STORE.post(_key(args), base64.b64encode(pickle.dumps(resolved)).decode())


def load_resolved_config(args: Mapping[str, Any]) -> "ResolvedConfig | None":
    """Return what a command stored for these `args`. Under plain `serve run` nothing was stored."""
    if not ray.is_initialized():
        return None
    encoded = _STORE.read().get(_key(args))
    if not encoded:
        return None
    return pickle.loads(base64.b64decode(encoded))


def _key(args: Mapping[str, Any]) -> str:
    return json.dumps(args, sort_keys=True)
