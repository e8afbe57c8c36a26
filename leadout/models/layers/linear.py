"""Linear layers: replicated, column-parallel or row-parallel."""

from torch import Tensor

from leadout.distributed.shard import Shard
from leadout.kernels.fused_ops import fused_ops
from leadout.kernels.interface import MatmulInput
from leadout.loader.weights import Rows, Weights


class Linear:
    """One or more projections of the same input, merged into one matmul.

    `outputs` maps each projection's name to the rows that this rank holds, so sharded outputs make it
    column-parallel. Sharded `inputs` make it row-parallel, and the ranks' results are then all-reduced.
    """

    def __init__(self, weights: Weights, outputs: Rows, inputs: Shard, bias: bool = False) -> None:
        self.ops = fused_ops(weights.kernels)
        self.group = weights.group
        self.is_row_parallel = inputs.size < inputs.total
        self.matrix = weights.matrix({f"{name}.weight": rows for name, rows in outputs.items()}, inputs)
        self.bias = weights.vector({f"{name}.bias": rows for name, rows in outputs.items()}) if bias else None

    @classmethod
    def replicated(
        cls, weights: Weights, name: str, output_size: int, input_size: int, bias: bool = False
    ) -> "Linear":
        """A single projection that every rank holds in full."""
        return cls(weights, {name: Shard.whole(output_size)}, Shard.whole(input_size), bias)

    def __call__(self, x: MatmulInput) -> Tensor:
        """[tokens, this rank's inputs] -> [tokens, this rank's outputs]"""
        output = self.ops.linear(x, self.matrix)
        if self.is_row_parallel:
            output = self.group.all_reduce(output)
        if self.bias is not None:
            output.add_(self.bias)
        return output
