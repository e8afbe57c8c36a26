"""RMS norms."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from leadout.distributed.shard import Shard
from leadout.kernels.fused_ops import fused_ops
from leadout.kernels.interface import MatmulInput, Matrix
from leadout.loader.weights import Weights


def load_norm_weight(weights: Weights, name: str, config: Any, size: int) -> Tensor:
    """What a norm multiplies by, [size]. With `config.zero_centred_norms`, the files hold that less 1."""
    weight = weights.vector({f"{name}.weight": Shard.whole(size)})
    if getattr(config, "zero_centred_norms", False):
        return weight + 1
    return weight


class RMSNorm:
    """Normalizes each token's `num_groups` groups of `size` values separately, with one shared weight.

    By default a token has a single group, of the hidden size.
    """

    def __init__(self, weights: Weights, name: str, config: Any, size: int = 0, num_groups: int = 1) -> None:
        self.kernels = weights.kernels
        self.eps = float(config.rms_norm_eps)
        weight = load_norm_weight(weights, name, config, size or config.hidden_size)
        self.weight = weight.repeat(num_groups, 1)

    def __call__(self, x: Tensor) -> Tensor:
        """[tokens, num_groups * size] or [tokens, num_groups, size] -> [tokens, num_groups * size]"""
        groups = x.float().view(-1, *self.weight.shape)
        return self.kernels.norm(groups, self.weight, self.eps).flatten(1)


class FusedAddRMSNorm:
    """A residual addition and the RMS norm after it, in one kernel."""

    def __init__(self, weights: Weights, name: str, config: Any) -> None:
        self.kernels = weights.kernels
        self.eps = float(config.rms_norm_eps)
        self.ops = fused_ops(weights.kernels)
        self.weight = load_norm_weight(weights, name, config, config.hidden_size)

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        """Add `x` to `residual` in place, and return the norm of the sum. All are [tokens, hidden size]."""
        return self.kernels.add_norm(x, residual, self.weight, self.eps)

    def for_matmuls(self, x: Tensor, residual: Tensor, consumers: Sequence[Matrix]) -> MatmulInput:
        """Add `x` to `residual` in place, and return the norm of the sum for only `consumers` to multiply."""
        return self.ops.add_norm_quant(x, residual, self.weight, self.eps, consumers)
