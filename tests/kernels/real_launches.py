"""Compiles for sm_90 what a published model launches, by running it on tensors that have only shapes.

It is a program of its own, because the tests' process has set Triton to interpret.
"""

import math
import sys
from functools import partial
from tempfile import TemporaryDirectory

import torch

from leadout.distributed.group import TensorParallelGroup
from leadout.engine.selftest.compiling import build
from leadout.kernels.constants import MXFP4_BLOCK, SCALE_BLOCK
from leadout.kernels.gpu import GpuKernels
from leadout.kernels.interface import Batch, StateSlot
from leadout.loader.inventory import WeightInventory
from leadout.loader.quantization import fp8
from leadout.loader.weights import row_shards
from leadout.models.interface import Inputs, KVShape, LayerCache
from tests.real_sizes import inspect

FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}


class ShapesOnly(WeightInventory):
    def __init__(self, gpu, dtype, layout):
        super().__init__(dtype, layout, TensorParallelGroup())
        self.kernels, self._empty = GpuKernels(gpu, dtype), gpu.empty

    def matrix(self, rows, inputs):
        return self.kernels.pack(*self._stored(rows, inputs.size))

    def experts(self, each, inputs):
        return self.kernels.pack_experts(*self._stored(each[0], inputs.size, len(each)))

    def vector(self, rows):
        return super().vector(rows).to("meta")

    def tensor(self, *described):
        return super().tensor(*described).to("meta")

    def _stored(self, rows, inputs, *experts):
        empty = partial(self._empty, *experts, sum(share.size for _, share in row_shards(rows)))
        if self.quant_layout == "mxfp4" and experts:
            return empty(inputs // 2, dtype=torch.uint8), empty(inputs // MXFP4_BLOCK, dtype=torch.uint8)
        if self.quant_layout == "block" and all(map(fp8.is_usually_quantized, rows)):
            return empty(inputs, dtype=torch.float8_e4m3fn), empty(math.ceil(inputs / SCALE_BLOCK))
        return [empty(inputs, dtype=self.dtype)]


def run_passes(name, gpu):
    with TemporaryDirectory() as folder:
        checkpoint = inspect(name.removesuffix("-FP8"), folder, **FP8 if name.endswith("-FP8") else {})
    weights = ShapesOnly(gpu, checkpoint.dtype, checkpoint.quant_layout)
    kernels, model = weights.kernels, checkpoint.build(checkpoint.config, weights, 1)
    for tokens in 1, *(2**power for power in range(5, 12)):  # every tile, of dense products and of experts'
        flat, cache = gpu.empty(tokens, dtype=torch.int64), []
        for shape in model.cache_shapes:
            if isinstance(shape, KVShape):
                width, store = 2048, kernels.allocate_pages(4096, *shape[:2], torch.float16)
            else:
                width, store = len(StateSlot._fields), kernels.allocate_states(shape, 8, 8, 15)
            cache.append(
                LayerCache(Batch(flat, flat, flat, flat.new_empty(9), flat.new_empty(8, width)), store)
            )
        hidden, _ = model.forward(Inputs(flat, flat, cache))
        assert model.logits(hidden).shape == (tokens, checkpoint.config.vocab_size)
    print(*sorted({binary.name for binary in gpu.compiled.values()}), end=" ")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(build(90, partial(run_passes, name)), flush=True)
