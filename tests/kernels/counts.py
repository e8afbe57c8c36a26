"""Counts what the Triton back end launches for Qwen3.6-27B-FP8 on an H100, and what that compiles to.

    python -m tests.kernels.counts

It needs no GPU. PYTHONPATH can put another version of Triton first.
"""

import json
import math
import re
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import triton

from leadout.distributed.group import TensorParallelGroup
from leadout.engine.checkpoint import Checkpoint
from leadout.engine.config import EngineSettings
from leadout.kernels.constants import PAGE_SIZE
from leadout.kernels.gpu import GpuKernels
from leadout.kernels.interface import Batch, SamplingMetadata, StateSlot
from leadout.loader.hub import Source
from leadout.models.interface import Inputs, KVShape, LayerCache
from tests.kernels.binaries import compile_launch
from tests.kernels.recording import RecordingGpu
from tests.real_sizes import CONFIGS

FP8_CONFIG = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
AUX_LAYERS = (2, 17, 32, 47, 62)  # five, as its DFlash drafter reads
CONTEXT_LENGTH = 32768
BLOCK_SIZE = 15
TOKEN_COUNTS = (1, 32, 64, 128, 256, 512, 2048)  # which take every default tile


class ReferenceTarget:
    """Qwen3.6-27B-FP8 on a `RecordingGpu`, with one sequence of CONTEXT_LENGTH tokens."""

    def __init__(self):
        self.gpu = RecordingGpu()
        self.kernels = GpuKernels(self.gpu, torch.bfloat16)
        with TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(CONFIGS["Qwen3.6-27B"] | FP8_CONFIG))
            settings = EngineSettings(folder, load_format="dummy", max_model_len=PAGE_SIZE)
            checkpoint = Checkpoint.inspect(Source(folder), settings, None)
            self.model = checkpoint.load(self.kernels, TensorParallelGroup())

    def forward(self, num_tokens, cache_dtype=torch.float16, aux_layers=AUX_LAYERS):
        """Return the launches of a pass, from the embedding to the logits."""
        per_token = self.gpu.empty(num_tokens, dtype=torch.int64)
        caches = {shape: self._cache(shape, per_token, cache_dtype) for shape in set(self.model.cache_shapes)}
        inputs = Inputs(per_token, per_token, [caches[shape] for shape in self.model.cache_shapes])
        with self.gpu.recording() as launches:
            hidden, _ = self.model.forward(inputs, aux_layers)
            self.model.logits(hidden)
        return launches

    def sample(self):
        """Return the launches that sample one row of logits."""
        number = self.gpu.empty(1)
        integer = self.gpu.empty(1, dtype=torch.int64)
        logits = self.gpu.empty(1, self.model.head.matrix.outputs)
        with self.gpu.recording() as launches:
            self.kernels.sample(logits, SamplingMetadata(number, integer, number, integer, integer))
        return launches

    def _cache(self, shape, per_token, cache_dtype):
        if isinstance(shape, KVShape):
            table_width = CONTEXT_LENGTH // PAGE_SIZE
            store = self.kernels.allocate_pages(table_width, shape.heads, shape.head_size, cache_dtype)
        else:
            table_width = len(StateSlot._fields)
            store = self.kernels.allocate_states(shape, 1, 1, BLOCK_SIZE)
        starts = per_token.new_empty(2)
        return LayerCache(
            Batch(per_token, per_token, per_token, starts, starts.new_empty(1, table_width)), store
        )


def launch_counts(target):
    """Count what follows from the launches alone, with no compiling."""
    launches = target.forward(BLOCK_SIZE + 1)
    fp8_products = _fp8_products(target.forward(128))
    attention = _first(launches, "_attention_kernel")
    kv_heads = attention.grid[1]
    return {
        "launches in a target pass": len(launches),
        "of them, matmuls": len(_named(launches, "_matmul_kernel")),
        "of them, torch's own": dict(Counter(launch.name for launch in launches if launch.kernel is None)),
        "bytes of block scales": sum(_argument(launch, "weight_scales").nbytes for launch in fp8_products),
        "fewest programs of an FP8 product at 128 tokens": min(math.prod(each.grid) for each in fp8_products),
        # One token's rows are one tile, which has a task for each split.
        "programs with work in decode attention at 32k": kv_heads
        * min(attention.grid[0], attention.kwargs["SPLITS"]),
        "programs of each sampling launch": {
            launch.name: math.prod(launch.grid) for launch in target.sample()
        },
    }


def binary_counts(target=None):
    """Compile what the target's passes and the sampler launch, and count in the machine code."""
    target = target or ReferenceTarget()
    # The other layers launch the same binaries as the first four.
    del target.model.layers[4:]
    launches = target.sample()
    for num_tokens in TOKEN_COUNTS:
        launches += target.forward(num_tokens, aux_layers=())
    launches += target.forward(1, torch.float8_e4m3fn, aux_layers=())
    binaries = {binary.hash: binary for binary in (compile_launch(each) for each in launches if each.kernel)}

    recurrence = compile_launch(_first(launches, "_delta_rule_kernel"))
    token_loop = recurrence.innermost_loop(containing="FFMA")
    attention = compile_launch(_first(launches, "_attention_kernel"))
    products = [compile_launch(launch) for launch in _fp8_products(target.forward(128, aux_layers=()))]
    return {
        "Triton": triton.__version__,
        "binaries": len(binaries),
        "bytes spilled": [
            (each.name, each.spilled_bytes) for each in binaries.values() if each.spilled_bytes
        ],
        "most registers of an FP8 product at 128 tokens": max(binary.registers for binary in products),
        "DeltaNet's instructions a token": len(token_loop),
        # With a second copy of the loop, two tokens could be rounded differently.
        "DeltaNet's multiply-adds outside that loop": _count_fmas(recurrence.instructions().values())
        - _count_fmas(token_loop),
        "loads in flight while attention multiplies": int(
            re.search(r"async_wait.*?num = (\d+)", attention.gpu_ir)[1]
        ),
    }


def _named(launches, name):
    return [launch for launch in launches if launch.name == name]


def _first(launches, name):
    return _named(launches, name)[0]


def _argument(launch, name):
    return launch.args[launch.kernel.arg_names.index(name)]


def _fp8_products(launches):
    return [each for each in _named(launches, "_matmul_kernel") if _argument(each, "x_scales") is not None]


def _count_fmas(instructions):
    return len([text for text in instructions if "FFMA" in text])


if __name__ == "__main__":
    reference_target = ReferenceTarget()
    counts = launch_counts(reference_target) | binary_counts(reference_target)
    for label, count in counts.items():
        print(f"{label}: {count}")
