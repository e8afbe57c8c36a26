"""Gated DeltaNet, which keeps a state of a fixed size in place of keys and values."""

from typing import Any

import torch
from torch import Tensor

from leadout.distributed.shard import Shard
from leadout.errors import StartupError
from leadout.kernels.interface import DeltaShape, DeltaWeights
from leadout.loader.weights import Weights
from leadout.models.interface import LayerCache
from leadout.models.layers.attention import shard_heads
from leadout.models.layers.basic import Linear, Norm, amended, gating_of


class GatedDelta:
    def __init__(self, weights: Weights, name: str, config: Any) -> None:
        self.kernels, hidden = weights.kernels, Shard.whole(config.hidden_size)
        whole = DeltaShape(
            config.linear_num_key_heads,
            config.linear_num_value_heads,
            config.linear_key_head_dim,
            config.linear_value_head_dim,
            config.linear_conv_kernel_dim,
        )
        if min(whole) < 1 or whole.value_heads % whole.key_heads or gating_of(config) != "silu":
            raise StartupError(
                f"Linear attention needs silu, and key heads that divide the value heads, not "
                f"{config.hidden_act} with {whole.key_heads} and {whole.value_heads}."
            )
        heads, key_heads = shard_heads(weights.group, whole.value_heads, whole.key_heads)
        self.cache_shape = whole._replace(key_heads=key_heads.size, value_heads=heads.size)
        keys, values = key_heads.times(whole.key_size), heads.times(whole.value_size)
        channels = [
            Shard(whole.channels, before * keys.total + part.start, before * keys.total + part.stop)
            for before, part in enumerate([keys, keys, values])
        ]
        self.qkvz = Linear(weights, {f"{name}.in_proj_qkv": channels, f"{name}.in_proj_z": values}, hidden)
        # FP8 checkpoints spare these two, and in one stack they would widen the rest.
        self.rates = Linear(weights, {f"{name}.in_proj_b": heads, f"{name}.in_proj_a": heads}, hidden)
        convolution = weights.tensor(f"{name}.conv1d.weight", (whole.channels, 1, whole.conv_kernel_size))
        self.weights = DeltaWeights(
            torch.cat([convolution[part.indices, 0] for part in channels]),
            weights.tensor(f"{name}.A_log", (heads.total,)).exp()[heads.indices].clone(),
            weights.tensor(f"{name}.dt_bias", (heads.total,))[heads.indices].clone(),
        )
        plain = amended(config, zero_centred_norms=False)
        self.norm = Norm(weights, f"{name}.norm", plain, whole.value_size, heads.size)
        self.out = Linear(weights, {f"{name}.out_proj": hidden}, values)

    def __call__(self, x: Tensor, rotation: Tensor, cache: LayerCache) -> Tensor:
        channels, gate = self.qkvz(x).tensor_split([self.cache_shape.channels], dim=1)
        x = self.kernels.gated_delta(torch.cat([channels, self.rates(x)], dim=1), self.weights, *cache)
        return self.out(self.norm(x) * self.kernels.activate(gate, "silu"))
