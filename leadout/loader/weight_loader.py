"""Loads one rank's shards of a checkpoint's weights, packed for the back end that will use them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from leadout.distributed.group import TensorParallelGroup
from leadout.distributed.shard import Shard
from leadout.kernels.interface import Kernels, Matrix, QuantizingKernels
from leadout.loader.dummy_tensors import DummyTensors
from leadout.loader.quantization import fp8, mxfp4
from leadout.loader.quantization.config import QuantLayout
from leadout.loader.quantization.integer import bits_for_weight
from leadout.loader.stored_tensor import Shape
from leadout.loader.tensor_files import TensorFiles
from leadout.loader.weights import Rows, row_shards


class WeightLoader:
    """`Weights` that are read from `files`, which must have been checked against the model.

    It reads one matrix at a time, so that a model passes from the disk to a GPU through little RAM.
    `bits` is what float weights are quantized to as they load, or 0.
    """

    def __init__(
        self,
        files: TensorFiles | DummyTensors,
        dtype: torch.dtype,
        quant_layout: QuantLayout | None,
        kernels: Kernels,
        group: TensorParallelGroup,
        bits: int = 0,
    ) -> None:
        self.dtype = dtype
        self.quant_layout = quant_layout
        self.kernels = kernels
        self.group = group
        self._files = files
        self._bits = bits

    def matrix(self, rows: Rows, inputs: Shard) -> Matrix:
        weight, scales = self._read_stacked(row_shards(rows), inputs)
        # A weight with scales is quantized already, even if the config does not say so.
        if scales is None:
            quantized = self._quantize(rows, weight[None])
            if quantized is not None:
                return quantized
        return self.kernels.pack(weight, scales)

    def experts(self, rows_by_expert: Sequence[Rows], inputs: Shard) -> Matrix:
        shards = [shard for rows in rows_by_expert for shard in row_shards(rows)]
        weight, scales = self._read_stacked(shards, inputs)
        by_expert = (len(rows_by_expert), -1)
        weight = weight.unflatten(0, by_expert)
        if scales is not None:
            return self.kernels.pack_experts(weight, scales.unflatten(0, by_expert))
        quantized = self._quantize(rows_by_expert[0], weight)
        if quantized is not None:
            return quantized
        return self.kernels.pack_experts(weight, None)

    def vector(self, rows: Rows) -> Tensor:
        parts = [self._files.read(name)[shard.indices].to(self.dtype) for name, shard in row_shards(rows)]
        return _concatenate_rows(parts).to(self.kernels.device, torch.float32, copy=True)

    def tensor(self, name: str, shape: Shape, dtype: torch.dtype = torch.float32) -> Tensor:
        return self._files.read(name).to(self.kernels.device, dtype, copy=True)

    def ignore(self, prefix: str) -> None:
        """Do nothing, since unused tensors were dealt with when the files were checked."""

    def tie(self, copy: str, original: str) -> None:
        """Do nothing, since tied weights were compared when the files were checked."""

    def _quantize(self, rows: Rows, weight: Tensor) -> Matrix | None:
        """Quantize a float weight, [experts, outputs, inputs]. Returns None if it is to stay as it is."""
        first_name = next(iter(rows))
        bits = bits_for_weight(first_name, self._bits)
        if bits and isinstance(self.kernels, QuantizingKernels):
            return self.kernels.pack_quantized(weight, bits)
        return None

    def _read_stacked(self, shards: list[tuple[str, Shard]], inputs: Shard) -> tuple[Tensor, Tensor | None]:
        """Read shards of several weights, and stack their rows. Returns the weight, and any scales."""
        parts = [self._read_shard(name, outputs, inputs) for name, outputs in shards]
        self._files.release()
        all_scales = [scales for _, scales in parts if scales is not None]
        if len(all_scales) == len(parts):
            columns = max(scales.shape[1] for scales in all_scales)
            stacked_scales = torch.cat([scales.expand(-1, columns) for scales in all_scales])
            return _concatenate_rows([weight for weight, _ in parts]), stacked_scales

        # The stack has one dtype, so FP8 parts that lie beside float ones are dequantized.
        floats = []
        for weight, scales in parts:
            dequantized = weight if scales is None else fp8.dequantize(weight, scales)
            floats.append(dequantized.to(self.dtype))
        return _concatenate_rows(floats), None

    def _read_shard(self, name: str, outputs: Shard, inputs: Shard) -> tuple[Tensor, Tensor | None]:
        """Read a shard of one weight as it is stored, with its scales if it is quantized."""
        weight = self._files.read(name)
        if name not in self._files.scale_names:
            return weight[outputs.indices, inputs.indices], None
        scales = self._files.read(self._files.scale_names[name])
        if weight.dtype == torch.uint8:
            return mxfp4.shard_weight(weight, scales, outputs, inputs)
        return fp8.shard_weight(weight, scales, outputs, inputs)


def _concatenate_rows(parts: list[Tensor]) -> Tensor:
    """Concatenate tensors by rows. A single contiguous one is returned without a copy."""
    return torch.cat(parts) if len(parts) > 1 else parts[0].contiguous()
