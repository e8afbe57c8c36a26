"""A stand-in for Ray's key-value store, so that `ClusterStore` works without Ray."""


class FakeInternalKV:
    """Patch it in as `leadout.cluster_store.internal_kv`."""

    def __init__(self):
        self.values = {}

    def _internal_kv_put(self, key, value, namespace, overwrite=True):
        existed = key.encode() in self.values
        if overwrite or not existed:
            self.values[key.encode()] = value
        return existed

    def _internal_kv_get(self, key, namespace):
        return self.values.get(key)

    def _internal_kv_del(self, key, namespace):
        self.values.pop(key.encode(), None)

    def _internal_kv_list(self, prefix, namespace):
        return [key for key in self.values if key.startswith(prefix.encode())]
