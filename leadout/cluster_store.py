"""Small notes in Ray's own store, which any process can read and which outlive their authors."""

import json
from dataclasses import dataclass
from typing import Any

from ray.experimental import internal_kv

_NAMESPACE = "leadout"


@dataclass(frozen=True)
class ClusterStore:
    """Each call blocks for a round trip to the cluster's head."""

    application: str
    topic: str

    def post(self, author: str, note: Any) -> None:
        """Replaces that author's last note."""
        internal_kv._internal_kv_put(self._prefix + author, json.dumps(note), namespace=_NAMESPACE)

    def read(self) -> dict[str, Any]:
        """The latest note of every author, living or dead."""
        keys = internal_kv._internal_kv_list(self._prefix, namespace=_NAMESPACE)
        notes = {key.decode(): internal_kv._internal_kv_get(key, namespace=_NAMESPACE) for key in keys}
        return {key.removeprefix(self._prefix): json.loads(note) for key, note in notes.items() if note}

    @property
    def _prefix(self) -> str:
        return json.dumps([self.application, self.topic])
