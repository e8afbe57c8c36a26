"""The simple layers. Each loads its rank's share of its weights and calls the kernels.

Outside the kernels, layers use only operations that are exact for each element, such as adding, multiplying
and indexing: torch's sums and activations depend on the batch.
"""

from types import SimpleNamespace
from typing import Any

from torch import Tensor

from leadout.distributed.shard import Shard
from leadout.errors import StartupError
from leadout.kernels.constants import MXFP4_BLOCK, SCALE_BLOCK
from leadout.kernels.interface import Gating
from leadout.loader.weights import Rows, Weights

_GATINGS: dict[str, Gating] = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh"}


def amended(config: Any, **changes: Any) -> Any:
    return SimpleNamespace(**vars(config) | changes)


class Linear:
    """One or more projections of the same input, given as {name: outputs}.

    Where each rank has only a share of the inputs, their products are summed.
    """

    def __init__(self, weights: Weights, outputs: Rows, inputs: Shard, bias: bool = False) -> None:
        self.kernels, self.group, self.partial = weights.kernels, weights.group, inputs.size < inputs.total
        self.matrix = weights.matrix({f"{name}.weight": rows for name, rows in outputs.items()}, inputs)
        self.bias = weights.vector({f"{name}.bias": rows for name, rows in outputs.items()}) if bias else None

    @classmethod
    def whole(cls, weights: Weights, name: str, outputs: int, inputs: int, bias: bool = False) -> "Linear":
        """One that every rank holds all of."""
        return cls(weights, {name: Shard.whole(outputs)}, Shard.whole(inputs), bias)

    def __call__(self, x: Tensor) -> Tensor:
        product = self.kernels.linear(x, self.matrix)
        if self.partial:
            product = self.group.all_reduce(product)
        return product if self.bias is None else product.add_(self.bias)


class Embedding:
    """A row for each token: an embedding, a head, or both. Each rank holds a share of the tokens."""

    def __init__(self, weights: Weights, name: str, config: Any, scale: float = 1.0) -> None:
        self.kernels, self.group, self.scale = weights.kernels, weights.group, scale
        self.tokens = self.group.shard(config.vocab_size)
        self.matrix = weights.matrix({f"{name}.weight": self.tokens}, Shard.whole(config.hidden_size))

    def embed(self, token_ids: Tensor) -> Tensor:
        if self.group.size == 1:
            rows = self.kernels.embed(token_ids, self.matrix)
        else:
            held = (token_ids >= self.tokens.start) & (token_ids < self.tokens.stop)
            rows = self.kernels.embed((token_ids - self.tokens.start) * held, self.matrix)
            rows = self.group.all_reduce(rows * held[:, None])
        return rows if self.scale == 1 else rows * self.scale

    def logits(self, hidden: Tensor) -> Tensor:
        return self.group.all_gather(self.kernels.linear(hidden, self.matrix), self.tokens.total)


def norm_weight(weights: Weights, name: str, config: Any, size: int) -> Tensor:
    weight = weights.vector({f"{name}.weight": Shard.whole(size)})
    return weight + 1 if getattr(config, "zero_centred_norms", False) else weight


class AddNorm:
    """Adds a sublayer's output to the residual stream, and returns the stream's RMS norm."""

    def __init__(self, weights: Weights, name: str, config: Any) -> None:
        self.kernels, self.eps = weights.kernels, float(config.rms_norm_eps)
        self.weight = norm_weight(weights, name, config, config.hidden_size)

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        return self.kernels.add_norm(x, residual, self.weight, self.eps)


class Norm:
    """The RMS norm of each row, or of each of its `parts`. `size` is the hidden size unless given."""

    def __init__(self, weights: Weights, name: str, config: Any, size: int = 0, parts: int = 1) -> None:
        self.kernels, self.eps = weights.kernels, float(config.rms_norm_eps)
        self.weight = norm_weight(weights, name, config, size or config.hidden_size).repeat(parts, 1)

    def __call__(self, x: Tensor) -> Tensor:
        return self.kernels.norm(x.float().view(-1, *self.weight.shape), self.weight, self.eps).flatten(1)


def gating_of(config: Any) -> Gating:
    if config.hidden_act not in _GATINGS:
        raise StartupError(f"The activation {config.hidden_act} is not supported.")
    return _GATINGS[config.hidden_act]


def inner_share(weights: Weights, width: int) -> Shard:
    """Of an MLP. Blocks of scales stay whole, but only FP8's are large enough to make shares uneven."""
    in_blocks = weights.layout == "block" and width >= SCALE_BLOCK * weights.group.size
    return weights.group.shard(width, SCALE_BLOCK if in_blocks else MXFP4_BLOCK)


class GatedMlp:
    """`width` is the intermediate size unless given."""

    def __init__(self, weights: Weights, name: str, config: Any, width: int = 0) -> None:
        self.kernels, self.gating = weights.kernels, gating_of(config)
        hidden, bias = Shard.whole(config.hidden_size), getattr(config, "mlp_bias", False)
        inner = inner_share(weights, width or config.intermediate_size)
        self.gate_up = Linear(weights, {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, hidden, bias)
        self.down = Linear(weights, {f"{name}.down_proj": hidden}, inner, bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.kernels.gated(self.gate_up(x), self.gating))
