"""The layers that models are built from. Each loads its rank's share of its weights and calls the kernels."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from leadout.engine.parallel import Group, Share
from leadout.engine.weights import Weights
from leadout.errors import StartupError
from leadout.kernels.constants import SCALE_BLOCK
from leadout.kernels.interface import Batch, KVPages, Sight

# The other kinds change their frequencies as a sequence grows, which a shared cache cannot follow.
_STATIC_ROPE_SCALINGS = ("linear", "llama3", "yarn")


class Linear:
    """One or more projections of the same input, given as {name: outputs}.

    Where each rank has only a share of the inputs, their products are summed.
    """

    def __init__(self, weights: Weights, outputs: Mapping[str, Share], inputs: Share, bias: bool) -> None:
        self.kernels, self.group, self.partial = weights.kernels, weights.group, inputs.size < inputs.total
        self.matrix = weights.matrix({f"{name}.weight": rows for name, rows in outputs.items()}, inputs)
        self.bias = weights.vector({f"{name}.bias": rows for name, rows in outputs.items()}) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        product = self.kernels.linear(x, self.matrix)
        if self.partial:
            product = self.group.sum(product)
        return product if self.bias is None else product.add_(self.bias)


class TokenTable:
    """A row for each token: an embedding, a head, or both. Each rank holds a share of the tokens."""

    def __init__(self, weights: Weights, name: str, config: Any) -> None:
        self.kernels, self.group = weights.kernels, weights.group
        self.tokens = self.group.share(config.vocab_size)
        self.matrix = weights.matrix({f"{name}.weight": self.tokens}, Share.whole(config.hidden_size))

    def embed(self, token_ids: Tensor) -> Tensor:
        if self.group.size == 1:
            return self.kernels.embed(token_ids, self.matrix)
        held = (token_ids >= self.tokens.start) & (token_ids < self.tokens.stop)
        rows = self.kernels.embed((token_ids - self.tokens.start) * held, self.matrix)
        return self.group.sum(rows * held[:, None])

    def logits(self, hidden: Tensor) -> Tensor:
        return self.group.concatenate(self.kernels.linear(hidden, self.matrix), self.tokens.total)


class AddNorm:
    """Adds a sublayer's output to the residual stream, and returns the stream's RMS norm."""

    def __init__(self, weights: Weights, name: str, config: Any) -> None:
        self.kernels, self.eps = weights.kernels, float(config.rms_norm_eps)
        self.weight = weights.vector({f"{name}.weight": Share.whole(config.hidden_size)})

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        return self.kernels.add_norm(x, residual, self.weight, self.eps)


class Attention:
    def __init__(self, weights: Weights, name: str, config: Any) -> None:
        self.kernels, self.head_size = weights.kernels, config.head_dim
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        if heads % kv_heads or self.head_size % 2:
            raise StartupError(
                f"{heads} heads of size {self.head_size} with {kv_heads} KV heads is not a valid "
                "shape: the KV heads must divide the heads, and the size must be even."
            )
        shares = _share_heads(weights.group, heads, kv_heads)
        self.heads, self.kv_heads = (share.size for share in shares)
        width, kv_width = (share.times(self.head_size) for share in shares)
        hidden, bias = Share.whole(config.hidden_size), config.attention_bias
        parts = {f"{name}.q_proj": width, f"{name}.k_proj": kv_width, f"{name}.v_proj": kv_width}
        self.qkv = Linear(weights, parts, hidden, bias)
        self.out = Linear(weights, {f"{name}.o_proj": hidden}, width, bias)

    def __call__(self, x: Tensor, rotation: Tensor, batch: Batch, pages: KVPages) -> Tensor:
        qkv = self.qkv(x).view(-1, self.heads + 2 * self.kv_heads, self.head_size)
        queries = self.kernels.rotate_and_cache(qkv, rotation, batch, pages)
        return self.out(self.kernels.attend(queries, batch, pages, Sight(self.head_size**-0.5)))


def _share_heads(group: Group, heads: int, kv_heads: int) -> tuple[Share, Share]:
    """A rank's heads, and the KV heads that they read. Ranks that outnumber those each keep a copy of one."""
    counts = [n for n in range(1, heads + 1) if heads % n == 0 and (kv_heads % n == 0 or n % kv_heads == 0)]
    if group.size not in counts:
        raise StartupError(
            f"its {heads} heads with {kv_heads} KV heads do not divide among {group.size} ranks. "
            f"Choose from {', '.join(map(str, counts))}."
        )
    mine, readers = group.share(heads), heads // kv_heads
    return mine, Share(kv_heads, mine.start // readers, math.ceil(mine.stop / readers))


class GatedMlp:
    def __init__(self, weights: Weights, name: str, config: Any) -> None:
        if config.hidden_act not in ("silu", "swish"):
            raise StartupError(f"The activation {config.hidden_act} is not supported.")
        self.kernels = weights.kernels
        hidden, bias = Share.whole(config.hidden_size), config.mlp_bias
        inner = weights.group.share(config.intermediate_size, SCALE_BLOCK)  # so that FP8 blocks stay whole
        self.gate_up = Linear(weights, {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, hidden, bias)
        self.down = Linear(weights, {f"{name}.down_proj": hidden}, inner, bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.kernels.gated(self.gate_up(x), "silu"))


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
