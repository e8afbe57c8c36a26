"""Gated DeltaNet: linear attention, with a recurrent state of fixed size in place of a KV cache."""

from typing import Any

import torch
from torch import Tensor

from leadout.distributed.shard import Shard
from leadout.errors import StartupError
from leadout.kernels.fused_ops import HeadNorm, fused_ops
from leadout.kernels.interface import DeltaShape, DeltaWeights, MatmulInput, Matrix
from leadout.loader.weights import Weights
from leadout.models.hf_config import with_overrides
from leadout.models.interface import LayerCache
from leadout.models.layers.attention import shard_heads
from leadout.models.layers.linear import Linear
from leadout.models.layers.mlp import get_gating
from leadout.models.layers.norm import load_norm_weight


class GatedDeltaNet:
    """A Gated DeltaNet block, sharded by head. It takes the place of attention in a decoder layer."""

    def __init__(self, weights: Weights, name: str, config: Any) -> None:
        self.ops = fused_ops(weights.kernels)
        full = _read_shape(config)
        value_heads, key_heads = shard_heads(weights.group, full.value_heads, full.key_heads)
        self.cache_shape = full._replace(key_heads=key_heads.size, value_heads=value_heads.size)

        hidden = Shard.whole(config.hidden_size)
        keys = key_heads.times(full.key_size)
        values = value_heads.times(full.value_size)
        # This rank's channels of the convolution, which are all the queries, then the keys, then the values.
        channels = [
            Shard(full.channels, offset + shard.start, offset + shard.stop)
            for offset, shard in [(0, keys), (keys.total, keys), (2 * keys.total, values)]
        ]
        self.in_proj_qkvz = Linear(
            weights, {f"{name}.in_proj_qkv": channels, f"{name}.in_proj_z": values}, hidden
        )
        # FP8 checkpoints leave these two unquantized. Merged with the others, they would dequantize them all.
        self.in_proj_ba = Linear(
            weights, {f"{name}.in_proj_b": value_heads, f"{name}.in_proj_a": value_heads}, hidden
        )

        conv1d = weights.tensor(f"{name}.conv1d.weight", (full.channels, 1, config.linear_conv_kernel_dim))
        a_log = weights.tensor(f"{name}.A_log", (value_heads.total,))
        dt_bias = weights.tensor(f"{name}.dt_bias", (value_heads.total,))
        self.recurrence_weights = DeltaWeights(
            torch.cat([conv1d[shard.indices, 0] for shard in channels]),
            a_log.exp()[value_heads.indices].clone(),
            dt_bias[value_heads.indices].clone(),
        )

        # Unlike Qwen3.5's other norms, this one stores its weight as it is.
        norm_config = with_overrides(config, zero_centred_norms=False)
        norm_weight = load_norm_weight(weights, f"{name}.norm", norm_config, full.value_size)
        self.norm = HeadNorm(norm_weight.repeat(value_heads.size, 1), float(config.rms_norm_eps))
        self.out_proj = Linear(weights, {f"{name}.out_proj": hidden}, values)

    @property
    def input_matrices(self) -> list[Matrix]:
        """The weights that multiply its input."""
        return [self.in_proj_qkvz.matrix, self.in_proj_ba.matrix]

    def __call__(self, x: MatmulInput, cos_sin: Tensor, cache: LayerCache) -> Tensor:
        """[tokens, hidden size] -> [tokens, hidden size]. It takes `cos_sin` only to match `Attention`."""
        qkv, z = self.in_proj_qkvz(x).tensor_split([self.cache_shape.channels], dim=1)
        ba = self.in_proj_ba(x)
        output = self.ops.gated_delta_quant(
            qkv, ba, z, self.recurrence_weights, self.norm, cache.batch, cache.store, [self.out_proj.matrix]
        )
        return self.out_proj(output)


def _read_shape(config: Any) -> DeltaShape:
    """The shape of the whole layer, before it is sharded."""
    shape = DeltaShape(
        config.linear_num_key_heads,
        config.linear_num_value_heads,
        config.linear_key_head_dim,
        config.linear_value_head_dim,
        config.linear_conv_kernel_dim,
    )
    if min(shape) < 1 or shape.value_heads % shape.key_heads or get_gating(config) != "silu":
        raise StartupError(
            "Linear attention needs silu, and key heads that divide the value heads, not "
            f"{config.hidden_act} with {shape.key_heads} and {shape.value_heads}."
        )
    return shape
