"""Sizes a model's weights as a GPU holds them."""

import math
from collections.abc import Sequence

import torch

from leadout.distributed.group import TensorParallelGroup
from leadout.distributed.shard import Shard
from leadout.engine.checkpoint import Checkpoint
from leadout.engine.worker.drafter_weights import may_quantize
from leadout.kernels.constants import SCALE_BLOCK
from leadout.kernels.interface import Matrix
from leadout.loader.inventory import WeightInventory
from leadout.loader.quantization.base import FloatFormat
from leadout.loader.quantization.fp8 import Fp8Format
from leadout.loader.weights import Rows, row_shards


class GpuInventory(WeightInventory):
    """A `WeightInventory` for a GPU, which keeps one FP8 scale for each square block.

    With `in_float8`, the dense float matrices count as FP8, as a drafter's do once they are loaded.
    """

    def __init__(self, checkpoint: Checkpoint, group: TensorParallelGroup, in_float8: bool) -> None:
        super().__init__(checkpoint.dtype, checkpoint.quant_config, group, checkpoint.bits_on_gpu)
        self._in_float8 = in_float8

    def matrix(self, rows: Rows, inputs: Shard) -> Matrix:
        return self._count(rows, inputs, self._in_float8 and may_quantize(rows))

    def experts(self, rows_by_expert: Sequence[Rows], inputs: Shard) -> Matrix:
        placeholders = [self._count(rows, inputs, quantizes=False) for rows in rows_by_expert]
        return placeholders[0]

    def _count(self, rows: Rows, inputs: Shard, quantizes: bool) -> Matrix:
        bytes_before = self.bytes
        placeholder = super().matrix(rows, inputs)
        outputs = sum(shard.size for _, shard in row_shards(rows))
        weight_format = self.format_of(next(iter(rows)))
        is_block_scaled = isinstance(weight_format, Fp8Format) and weight_format.scale_layout == "block"
        if is_block_scaled or (quantizes and isinstance(weight_format, FloatFormat)):
            self.bytes = bytes_before + float8_bytes(outputs, inputs.size)
        return placeholder


def float8_bytes(outputs: int, inputs: int) -> int:
    """The memory that a matrix takes in FP8, with a scale for each square block."""
    num_blocks = math.ceil(outputs / SCALE_BLOCK) * math.ceil(inputs / SCALE_BLOCK)
    return outputs * inputs + num_blocks * torch.float32.itemsize
