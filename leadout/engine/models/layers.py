"""The layers that models are built from. Each loads its own weights and calls the kernels."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from leadout.engine.weights import Weights
from leadout.errors import StartupError
from leadout.kernels.interface import Batch, KVPages

# The other kinds change their frequencies as a sequence grows, which a shared cache cannot follow.
_STATIC_ROPE_SCALINGS = ("linear", "llama3", "yarn")


class Linear:
    """One or more projections of the same input, given as {name: outputs}."""

    def __init__(self, weights: Weights, outputs: Mapping[str, int], inputs: int, bias: bool = False) -> None:
        self.kernels = weights.kernels
        self.matrix = weights.matrix({f"{name}.weight": size for name, size in outputs.items()}, inputs)
        self.bias = weights.vector({f"{name}.bias": size for name, size in outputs.items()}) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        product = self.kernels.linear(x, self.matrix)
        return product if self.bias is None else product.add_(self.bias)

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.kernels.embed(token_ids, self.matrix)


class AddNorm:
    """Adds a sublayer's output to the residual stream, and returns the stream's RMS norm."""

    def __init__(self, weights: Weights, name: str, config: Any) -> None:
        self.kernels, self.eps = weights.kernels, float(config.rms_norm_eps)
        self.weight = weights.vector({f"{name}.weight": config.hidden_size})

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        return self.kernels.add_norm(x, residual, self.weight, self.eps)


class Attention:
    def __init__(self, weights: Weights, name: str, config: Any) -> None:
        self.kernels, self.head_size = weights.kernels, config.head_dim
        self.heads, self.kv_heads = config.num_attention_heads, config.num_key_value_heads
        if self.heads % self.kv_heads or self.head_size % 2:
            raise StartupError(
                f"{self.heads} heads of size {self.head_size} with {self.kv_heads} KV heads is not a valid "
                "shape: the KV heads must divide the heads, and the size must be even."
            )
        width, kv_width, bias = (
            self.heads * self.head_size,
            self.kv_heads * self.head_size,
            config.attention_bias,
        )
        parts = {f"{name}.q_proj": width, f"{name}.k_proj": kv_width, f"{name}.v_proj": kv_width}
        self.qkv = Linear(weights, parts, config.hidden_size, bias)
        self.out = Linear(weights, {f"{name}.o_proj": config.hidden_size}, width, bias)

    def __call__(self, x: Tensor, rotation: Tensor, batch: Batch, pages: KVPages) -> Tensor:
        qkv = self.qkv(x).view(-1, self.heads + 2 * self.kv_heads, self.head_size)
        queries = self.kernels.rotate_and_cache(qkv, rotation, batch, pages)
        return self.out(self.kernels.attend(queries, batch, pages, self.head_size**-0.5))


class GatedMlp:
    def __init__(self, weights: Weights, name: str, config: Any) -> None:
        if config.hidden_act not in ("silu", "swish"):
            raise StartupError(f"The activation {config.hidden_act} is not supported.")
        self.kernels = weights.kernels
        hidden, inner, bias = config.hidden_size, config.intermediate_size, config.mlp_bias
        self.gate_up = Linear(weights, {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, hidden, bias)
        self.down = Linear(weights, {f"{name}.down_proj": hidden}, inner, bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.kernels.gated_silu(self.gate_up(x)))


def rotation_table(config: Any, context: int) -> Tensor:
    """RoPE's cosines, then its sines, for each position."""
    kind, gain = config.rope_parameters["rope_type"], 1.0
    if kind == "default":
        exponents = torch.arange(0, config.head_dim, 2) / config.head_dim
        frequencies = 1 / config.rope_parameters["rope_theta"] ** exponents
    elif kind in _STATIC_ROPE_SCALINGS:
        from transformers import AutoConfig
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        frequencies, gain = ROPE_INIT_FUNCTIONS[kind](AutoConfig.for_model(**vars(config)))
    else:
        raise StartupError(f"RoPE scaling of type {kind} is not supported.")
    # The angles round to float32 as they did in training.
    angles = torch.outer(torch.arange(context, dtype=torch.float32), frequencies).double()
    return (gain * torch.cat([angles.cos(), angles.sin()], dim=-1)).float()
