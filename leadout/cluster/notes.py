"""What a command leaves in Ray's store for the application, because Serve logs and shows its config."""

import base64
import json
import os
import pickle
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import ray

from leadout.cluster_store import ClusterStore
from leadout.machine import API_KEY

if TYPE_CHECKING:
    from leadout.engine.resolved_config import ResolvedConfig

# A cluster holds one Serve config, and a config one application of ours.
_ACCESS, _BLUEPRINTS = ClusterStore("", "access"), ClusterStore("", "blueprints")


def leave_key(key: str | None) -> None:
    _ACCESS.post(API_KEY, key)


def adopt_key() -> None:
    """Where none was left, the node's own variable stands."""
    if key := _ACCESS.read().get(API_KEY):
        os.environ[API_KEY] = key


def leave_blueprint(args: Mapping[str, Any], resolved: "ResolvedConfig") -> None:
    _BLUEPRINTS.post(json.dumps(args, sort_keys=True), base64.b64encode(pickle.dumps(resolved)).decode())


def find_blueprint(args: Mapping[str, Any]) -> "ResolvedConfig | None":
    left = _BLUEPRINTS.read().get(json.dumps(args, sort_keys=True)) if ray.is_initialized() else None
    return pickle.loads(base64.b64decode(left)) if left else None
