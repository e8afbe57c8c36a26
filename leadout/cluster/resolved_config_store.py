"""Passes a resolved engine config from a command to `build_app`, and from there to the replicas."""

import base64
import json
import pickle
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

import ray

from leadout.cluster_store import ClusterStore
from leadout.engine.fingerprint import Fingerprint, Part

if TYPE_CHECKING:
    from leadout.engine.resolved_config import ResolvedConfig

# Both are keyed by `args`, since Serve tells `build_app` nothing else of its application.
_RESOLVED_CONFIGS = ClusterStore("", "resolved_configs")
_DEPLOYED_FINGERPRINTS = ClusterStore("", "deployed fingerprints")


@dataclass(frozen=True)
class PickledConfig:
    """A resolved config, with the little that `build_app` must know of it. Unpickling it imports torch."""

    encoded: str
    fingerprint: Fingerprint | None
    has_draft_network: bool

    @classmethod
    def of(cls, resolved: "ResolvedConfig") -> "PickledConfig":
        encoded = base64.b64encode(pickle.dumps(resolved)).decode()
        return cls(encoded, resolved.fingerprint, resolved.draft_network is not None)

    def unpickle(self) -> "ResolvedConfig":
        return pickle.loads(base64.b64decode(self.encoded))


@dataclass(frozen=True)
class ReplicaModels:
    """The first argument of every replica: its models, and which parts of their files it reads."""

    pickled: PickledConfig
    device: str
    parts: tuple[Part, ...]

    def resolved_config(self) -> "ResolvedConfig":
        """Unpickle the config, and fill in the defaults of the device."""
        resolved = self.pickled.unpickle()
        return replace(resolved, settings=resolved.settings.for_device(self.device))


def store_resolved_config(args: Mapping[str, Any], resolved: "ResolvedConfig") -> None:
    """Keep `resolved` in the cluster store, under the `args` that it was resolved from."""
    _RESOLVED_CONFIGS.post(_key(args), asdict(PickledConfig.of(resolved)))


def load_resolved_config(args: Mapping[str, Any]) -> PickledConfig | None:
    """Return what a command stored for these `args`. Under plain `serve run` nothing was stored."""
    if not ray.is_initialized():
        return None
    fields = _RESOLVED_CONFIGS.get(_key(args))
    if not fields:
        return None
    return PickledConfig(**fields)


def store_deployed_fingerprint(args: Mapping[str, Any], fingerprint: Fingerprint | None) -> None:
    """Note which files an application was built on, so that `leadout apply` can see that they changed."""
    if ray.is_initialized():
        _DEPLOYED_FINGERPRINTS.post(_key(args), fingerprint)


def load_deployed_fingerprint(args: Mapping[str, Any]) -> Fingerprint | None:
    """Return the fingerprint of the application with these `args`, or None if none has been built."""
    return _DEPLOYED_FINGERPRINTS.get(_key(args))


def forget_all_but(args_in_use: Iterable[Mapping[str, Any]]) -> None:
    """Delete what is stored for any other `args`."""
    keys_in_use = {_key(args) for args in args_in_use}
    for store in _RESOLVED_CONFIGS, _DEPLOYED_FINGERPRINTS:
        for key in store.read().keys() - keys_in_use:
            store.delete(key)


def _key(args: Mapping[str, Any]) -> str:
    return json.dumps(args, sort_keys=True)
