"""Attention over the paged cache, in steps that a family or a drafter can also take one by one."""

import math
from typing import Any

import torch
from torch import Tensor

from leadout.distributed.group import TensorParallelGroup
from leadout.distributed.shard import Shard
from leadout.errors import StartupError
from leadout.kernels.interface import AttentionParams
from leadout.loader.weights import Rows, Weights
from leadout.models.interface import KVShape, LayerCache
from leadout.models.layers.basic import Linear, norm_weight
from leadout.models.layers.rope import head_size_of


class Attention:
    """With `norms`, each query and key has an RMS norm. `inputs` is the hidden size unless given.

    `parts` are the projections that it has. With only "q" it keeps nothing, and reads another layer's cache.
    """

    def __init__(
        self,
        weights: Weights,
        name: str,
        config: Any,
        window: int = 0,
        *,
        causal: bool = True,
        norms: bool = False,
        inputs: int = 0,
        parts: str = "qkv",
    ) -> None:
        self.kernels, self.head_size = weights.kernels, head_size_of(config)
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        if not 0 < kv_heads <= heads or heads % kv_heads or self.head_size % 2:
            raise StartupError(
                f"{heads} heads of size {self.head_size} with {kv_heads} KV heads is not a valid "
                "shape: the KV heads must divide the heads, and the size must be even."
            )
        mine, read = shard_heads(weights.group, heads, kv_heads)
        self.heads, self.kv_heads = mine.size, read.size
        self.cache_shape = KVShape(self.kv_heads, self.head_size, window) if "k" in parts else None
        self.sight = AttentionParams(self.head_size**-0.5, window, causal)

        width, bias = mine.times(self.head_size), getattr(config, "attention_bias", False)
        rows: Rows = {f"{name}.q_proj": self._query_rows(width)} | {
            f"{name}.{part}_proj": read.times(self.head_size) for part in parts[1:]
        }
        source = Shard.whole(inputs or config.hidden_size)
        self.qkv = Linear(weights, rows, source, getattr(config, "qkv_bias", bias))
        self.out = Linear(weights, {f"{name}.o_proj": Shard.whole(config.hidden_size)}, width, bias)

        self.eps, self.norm_weights = float(config.rms_norm_eps), None
        if norms:
            each = (norm_weight(weights, f"{name}.{part}_norm", config, self.head_size) for part in parts[:2])
            counts = self.heads, self.kv_heads
            self.norm_weights = torch.cat([row.expand(n, -1) for row, n in zip(each, counts, strict=False)])

    def __call__(self, x: Tensor, rotation: Tensor, cache: LayerCache) -> Tensor:
        # A step that is added here belongs in `DenseLayer` too, or must be ruled out in fusing.py.
        return self.out(self.attend(self.rotate(self.normalise(self.project(x)), rotation, cache), cache))

    def project(self, x: Tensor) -> Tensor:
        """[tokens, heads, head size]: the queries, then the keys, then the values."""
        return self.qkv(x).view(x.shape[0], -1, self.head_size)

    def normalise(self, qkv: Tensor) -> Tensor:
        return qkv if self.norm_weights is None else self.kernels.norm(qkv, self.norm_weights, self.eps)

    def rotate(self, qkv: Tensor, rotation: Tensor, cache: LayerCache) -> Tensor:
        """Caches the keys and values, and returns the queries."""
        pages = cache.store if self.cache_shape else None
        return self.kernels.rope_and_cache(qkv, rotation, cache.batch, pages)

    def attend(self, queries: Tensor, cache: LayerCache) -> Tensor:
        return self.kernels.attend(queries, cache.batch, cache.store, self.sight)

    def _query_rows(self, queries: Shard) -> Shard | list[Shard]:
        return queries


def shard_heads(group: TensorParallelGroup, heads: int, kv_heads: int) -> tuple[Shard, Shard]:
    """A rank's heads, and the KV heads that they read. Ranks that outnumber those each keep a copy of one."""
    counts = [n for n in range(1, heads + 1) if heads % n == 0 and (kv_heads % n == 0 or n % kv_heads == 0)]
    if group.size not in counts:
        raise StartupError(
            f"its {heads} heads with {kv_heads} KV heads do not divide among {group.size} ranks. "
            f"Choose from {', '.join(map(str, counts))}."
        )
    mine, readers = group.shard(heads), heads // kv_heads
    return mine, Shard(kv_heads, mine.start // readers, math.ceil(mine.stop / readers))


def window_of(config: Any, index: int) -> int:
    """That of a layer, or 0. A config that does not list its layers' types means its window for them all."""
    types = getattr(config, "layer_types", None)
    slides = not types or types[index] == "sliding_attention"
    return (getattr(config, "sliding_window", None) or 0) if slides else 0
