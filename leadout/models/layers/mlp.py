"""The gated MLP."""

from typing import Any

from torch import Tensor

from leadout.distributed.shard import Shard
from leadout.errors import StartupError
from leadout.kernels.constants import MXFP4_BLOCK, SCALE_BLOCK
from leadout.kernels.fused_ops import fused_ops
from leadout.kernels.interface import Gating, MatmulInput, Matrix
from leadout.loader.weights import Weights
from leadout.models.layers.linear import Linear

_GATING_BY_HIDDEN_ACT: dict[str, Gating] = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh"}


def get_gating(config: Any) -> Gating:
    """The kernels' name for the activation function that `config.hidden_act` names."""
    if config.hidden_act not in _GATING_BY_HIDDEN_ACT:
        raise StartupError(f"The activation {config.hidden_act} is not supported.")
    return _GATING_BY_HIDDEN_ACT[config.hidden_act]


def shard_intermediate(weights: Weights, intermediate_size: int) -> Shard:
    """This rank's shard of an MLP's intermediate dimension, cut so that quantization blocks stay whole."""
    # FP8's blocks are large enough to make shards uneven, so they are respected only where they exist.
    # Those of MXFP4 and of the integer formats are small enough to respect always.
    if weights.quant_config.has_fp8_blocks and intermediate_size >= SCALE_BLOCK * weights.group.size:
        return weights.group.shard(intermediate_size, SCALE_BLOCK)
    return weights.group.shard(intermediate_size, MXFP4_BLOCK)


class GatedMLP:
    """down_proj(activation(gate_proj(x)) * up_proj(x)). `intermediate_size` defaults to the config's."""

    def __init__(self, weights: Weights, name: str, config: Any, intermediate_size: int = 0) -> None:
        self.ops = fused_ops(weights.kernels)
        self.gating = get_gating(config)
        hidden = Shard.whole(config.hidden_size)
        intermediate = shard_intermediate(weights, intermediate_size or config.intermediate_size)
        bias = getattr(config, "mlp_bias", False)
        gate_up_rows = {f"{name}.gate_proj": intermediate, f"{name}.up_proj": intermediate}
        self.gate_up_proj = Linear(weights, gate_up_rows, hidden, bias)
        self.down_proj = Linear(weights, {f"{name}.down_proj": hidden}, intermediate, bias)

    @property
    def input_matrices(self) -> list[Matrix]:
        """The weights that multiply its input."""
        return [self.gate_up_proj.matrix]

    def __call__(self, x: MatmulInput) -> Tensor:
        """[tokens, hidden size] -> [tokens, hidden size]"""
        gate_up = self.gate_up_proj(x)
        return self.down_proj(self.ops.gated_quant(gate_up, self.gating, [self.down_proj.matrix]))
