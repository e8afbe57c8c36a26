"""Grouped-query attention over the paged KV cache."""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from leadout.distributed.group import TensorParallelGroup
from leadout.distributed.shard import Shard
from leadout.errors import StartupError
from leadout.kernels.fused_ops import HeadNorm, fused_ops
from leadout.kernels.interface import AttentionParams, MatmulInput, Matrix
from leadout.loader.weights import Weights
from leadout.models.hf_config import get_head_size
from leadout.models.interface import KVShape, LayerCache
from leadout.models.layers.linear import Linear
from leadout.models.layers.norm import load_norm_weight

# Which of q_proj, k_proj and v_proj a layer has.
Projections = Literal["qkv", "qk", "q"]


class Attention:
    """An attention block, from its input projections to o_proj. Its steps can also be called one by one.

    Args:
        window: the sliding window, or 0 for full attention.
        causal: if false, a token also attends to the later tokens of its sequence in the same pass.
        qk_norm: whether each query and key head has an RMS norm.
        input_size: the width of its input, if that is not the hidden size.
        projections: with only "q", it has no cache of its own, and is given that of another layer.
    """

    def __init__(
        self,
        weights: Weights,
        name: str,
        config: Any,
        window: int = 0,
        *,
        causal: bool = True,
        qk_norm: bool = False,
        input_size: int = 0,
        projections: Projections = "qkv",
    ) -> None:
        self.ops = fused_ops(weights.kernels)
        self.head_size = get_head_size(config)
        total_heads = config.num_attention_heads
        total_kv_heads = config.num_key_value_heads
        if not 0 < total_kv_heads <= total_heads or total_heads % total_kv_heads or self.head_size % 2:
            raise StartupError(
                f"{total_heads} heads of size {self.head_size} with {total_kv_heads} KV heads is not a valid "
                "shape: the KV heads must divide the heads, and the size must be even."
            )
        heads, kv_heads = shard_heads(weights.group, total_heads, total_kv_heads)
        self.num_heads = heads.size
        self.num_kv_heads = kv_heads.size
        self.cache_shape = KVShape(self.num_kv_heads, self.head_size, window) if "k" in projections else None
        self.params = AttentionParams(self.head_size**-0.5, window, causal)

        query_shard = heads.times(self.head_size)
        qkv_rows = {f"{name}.q_proj": self._q_proj_rows(query_shard)}
        for projection in projections.removeprefix("q"):
            qkv_rows[f"{name}.{projection}_proj"] = kv_heads.times(self.head_size)
        bias = getattr(config, "attention_bias", False)
        qkv_bias = getattr(config, "qkv_bias", bias)
        self.qkv_proj = Linear(weights, qkv_rows, Shard.whole(input_size or config.hidden_size), qkv_bias)
        self.o_proj = Linear(weights, {f"{name}.o_proj": Shard.whole(config.hidden_size)}, query_shard, bias)

        self.eps = float(config.rms_norm_eps)
        # [normalized heads, head size]: a row for each query head, and then for each key head.
        self.head_norm_weights = self._load_head_norms(weights, name, config) if qk_norm else None

    @property
    def input_matrices(self) -> list[Matrix]:
        """The weights that multiply its input."""
        return [self.qkv_proj.matrix]

    def __call__(self, x: MatmulInput, cos_sin: Tensor, cache: LayerCache) -> Tensor:
        """[tokens, input size] -> [tokens, hidden size]. `cos_sin` is each token's row of the RoPE table."""
        # A step that is added here belongs in the kernels' fused layer too, or fusion.py must rule it out.
        queries = self.rope_and_cache(self.project_qkv(x), cos_sin, cache)
        return self.o_proj(self.attend(queries, cache))

    def project_qkv(self, x: MatmulInput) -> Tensor:
        """[tokens, input size] -> [tokens, heads, head size]: the query, then key, then value heads."""
        return self.qkv_proj(x).unflatten(1, (-1, self.head_size))

    def rope_and_cache(self, qkv: Tensor, cos_sin: Tensor, cache: LayerCache) -> Tensor:
        """Apply any QK norm and then RoPE, and cache the keys and values.

        Returns the queries, [tokens, num_heads, head size].
        """
        pages = cache.store if self.cache_shape else None
        norm = None if self.head_norm_weights is None else HeadNorm(self.head_norm_weights, self.eps)
        return self.ops.norm_rope_and_cache(qkv, norm, cos_sin, cache.batch, pages)

    def attend(self, queries: Tensor, cache: LayerCache, gate: Tensor | None = None) -> MatmulInput:
        """Attend to the cached keys and values, and multiply by the sigmoid of any `gate`.

        The result is for o_proj alone. It and `gate` are [tokens, num_heads * head size].
        """
        consumers = [self.o_proj.matrix]
        return self.ops.attend_quant(queries, cache.batch, cache.store, self.params, gate, consumers)

    def _q_proj_rows(self, query_shard: Shard) -> Shard | list[Shard]:
        """The rows of q_proj to load. A subclass overrides it if q_proj holds more than queries."""
        return query_shard

    def _load_head_norms(self, weights: Weights, name: str, config: Any) -> Tensor:
        """Load q_norm and any k_norm, each repeated for its heads, so that one kernel call applies both."""
        q_norm = load_norm_weight(weights, f"{name}.q_norm", config, self.head_size)
        rows = [q_norm.expand(self.num_heads, -1)]
        if self.cache_shape:
            k_norm = load_norm_weight(weights, f"{name}.k_norm", config, self.head_size)
            rows.append(k_norm.expand(self.num_kv_heads, -1))
        return torch.cat(rows)


def shard_heads(group: TensorParallelGroup, num_heads: int, num_kv_heads: int) -> tuple[Shard, Shard]:
    """This rank's query heads, and the KV heads that they attend to.

    With more ranks than KV heads, each KV head is replicated on several ranks.
    """
    valid_sizes = [
        size
        for size in range(1, num_heads + 1)
        if num_heads % size == 0 and (num_kv_heads % size == 0 or size % num_kv_heads == 0)
    ]
    if group.size not in valid_sizes:
        raise StartupError(
            f"its {num_heads} heads with {num_kv_heads} KV heads do not divide among {group.size} ranks. "
            f"Choose from {', '.join(map(str, valid_sizes))}."
        )
    heads = group.shard(num_heads)
    queries_per_kv = num_heads // num_kv_heads
    kv_heads = Shard(num_kv_heads, heads.start // queries_per_kv, math.ceil(heads.stop / queries_per_kv))
    return heads, kv_heads
