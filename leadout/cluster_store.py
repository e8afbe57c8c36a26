"""Small JSON values in Ray's key-value store. Any process can read them, and they outlive their writers."""

import json
from dataclasses import dataclass
from typing import Any

from ray.experimental import internal_kv

_NAMESPACE = "leadout"


@dataclass(frozen=True)
class ClusterStore:
    """One topic of one application's values. Each call blocks for a round trip to the cluster's head."""

    application: str
    topic: str

    def post(self, key: str, value: Any) -> None:
        """Set a key's value."""
        internal_kv._internal_kv_put(self._prefix + key, json.dumps(value), namespace=_NAMESPACE)

    def post_if_absent(self, key: str, value: Any) -> bool:
        """Set a key's value unless it has one, atomically. Returns whether it was set."""
        existed = internal_kv._internal_kv_put(
            self._prefix + key, json.dumps(value), overwrite=False, namespace=_NAMESPACE
        )
        return not existed

    def get(self, key: str) -> Any:
        """Return a key's value, or None if it has none."""
        encoded = internal_kv._internal_kv_get((self._prefix + key).encode(), namespace=_NAMESPACE)
        return json.loads(encoded) if encoded else None

    def delete(self, key: str) -> None:
        internal_kv._internal_kv_del(self._prefix + key, namespace=_NAMESPACE)

    def read(self) -> dict[str, Any]:
        """Return every key of the topic with its value."""
        values = {}
        for full_key in internal_kv._internal_kv_list(self._prefix, namespace=_NAMESPACE):
            encoded = internal_kv._internal_kv_get(full_key, namespace=_NAMESPACE)
            if encoded:
                values[full_key.decode().removeprefix(self._prefix)] = json.loads(encoded)
        return values

    @property
    def _prefix(self) -> str:
        return json.dumps([self.application, self.topic])
