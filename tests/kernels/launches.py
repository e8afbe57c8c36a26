"""Kernel launches for `test_gpu_compiling.py` to compile, on tensors that have only shapes."""

import math
from dataclasses import replace
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from unittest.mock import patch

import torch

from leadout.distributed.group import TensorParallelGroup
from leadout.distributed.shard import Shard
from leadout.engine.selftest.compiling import LAUNCHES, SHARED_BYTES, compile_launches
from leadout.engine.selftest.configs import QWEN3_6_27B_DFLASH
from leadout.kernels.constants import MXFP4_BLOCK, SCALE_BLOCK
from leadout.kernels.gpu import GpuKernels
from leadout.kernels.integer import IntegerLayout, IntegerWeight
from leadout.kernels.interface import (
    AttentionParams,
    Batch,
    DeltaShape,
    DeltaWeights,
    SamplingMetadata,
    StateSlot,
)
from leadout.loader.inventory import WeightInventory
from leadout.loader.quantization.config import QuantConfig
from leadout.loader.quantization.fp8 import Fp8Format
from leadout.loader.quantization.ggml import GgmlFormat
from leadout.loader.quantization.mxfp4 import Mxfp4Format
from leadout.loader.weights import row_shards
from leadout.models.drafters.dflash import DFlash
from leadout.models.drafters.network import TargetEmbeddings
from leadout.models.interface import Inputs, KVShape, LayerCache
from tests.real_sizes import inspect

FLOAT8 = torch.float8_e4m3fn
FP8_CONFIG = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
TOKEN_COUNTS = (1, 32, 64, 128, 256, 512, 1024, 2048)  # which take every tile of dense and MoE matmuls
_DFLASH2 = QWEN3_6_27B_DFLASH | {
    "architectures": ["DFlash2DraftModel"],
    "block_size": 8,
    "layer_types": ["sliding_attention"] * 5,
    "is_causal": False,
    "mask_token_id": 248070,
    "target_layer_ids": [5, 19, 33, 47, 61],
    "conv_kernel_size": 2,
    "conv_group_size": 16,
    "selector_rank": 256,
    "selector_top_k": 16,
}
_DSPARK = {
    "architectures": ["Qwen3DSparkModel"],
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "vocab_size": 151936,
    "num_hidden_layers": 5,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "block_size": 7,
    "mask_token_id": 151669,
    "target_layer_ids": [1, 9, 17, 25, 33],
    "markov_rank": 256,
    "enable_confidence_head": True,
}
# For each: its config, its target's layers, and its draft tokens.
BLOCK_DRAFTERS = {"Qwen3.8-27B-DFlash2": (_DFLASH2, 64, 7), "dspark_qwen3_8b_block7": (_DSPARK, 36, 7)}


class ShapeOnlyWeights(WeightInventory):
    """Weights for the Triton back end that have their real shapes and formats, but no memory."""

    def __init__(self, gpu, dtype, quant_config):
        super().__init__(dtype, quant_config, TensorParallelGroup())
        self.kernels = GpuKernels(gpu, dtype)
        self._gpu = gpu

    def matrix(self, rows, inputs):
        return self.kernels.pack(*self._weight_and_scales(rows, inputs.size, expert_dims=()))

    def experts(self, rows_by_expert, inputs):
        stored = self._weight_and_scales(rows_by_expert[0], inputs.size, expert_dims=(len(rows_by_expert),))
        return self.kernels.pack_experts(*stored)

    def vector(self, rows):
        return super().vector(rows).to("meta")

    def tensor(self, *args):
        return super().tensor(*args).to("meta")

    def _weight_and_scales(self, rows, inputs, expert_dims):
        outputs = sum(shard.size for _, shard in row_shards(rows))

        weight_format = self.format_of(next(iter(rows)))

        def per_output(count, dtype):
            return self._gpu.empty(*expert_dims, outputs, count, dtype=dtype)

        if isinstance(weight_format, Mxfp4Format):
            return per_output(inputs // 2, torch.uint8), per_output(inputs // MXFP4_BLOCK, torch.uint8)
        if isinstance(weight_format, Fp8Format):
            return per_output(inputs, FLOAT8), per_output(math.ceil(inputs / SCALE_BLOCK), torch.float32)
        return per_output(inputs, self.dtype), None


def compile_published_model(name):
    """Compile a model's passes for sm_90. Returns the self-test's finding, and the kernels' names."""
    config_changes = FP8_CONFIG if name.endswith("-FP8") else {}
    with TemporaryDirectory() as folder:
        checkpoint = inspect(name.removesuffix("-FP8"), folder, **config_changes)
    kernel_names = set()

    def launch_passes(gpu):
        weights = ShapeOnlyWeights(gpu, checkpoint.dtype, checkpoint.quant_config)
        model = checkpoint.build(checkpoint.config, weights, 1)
        for num_tokens in TOKEN_COUNTS:
            per_token = gpu.empty(num_tokens, dtype=torch.int64)
            caches = [_layer_cache(weights.kernels, shape, per_token) for shape in model.cache_shapes]
            hidden, _ = model.forward(Inputs(per_token, per_token, caches))
            assert model.logits(hidden).shape == (num_tokens, checkpoint.config.vocab_size)
        kernel_names.update(binary.name for binary in gpu.binaries.values())

    return compile_launches(90, launch_passes), kernel_names


def launch_integer_matmuls(gpu):
    """Launch a Llama 8B's largest matmul, experts and a lookup, in each kind of integer layout."""
    kernels = GpuKernels(gpu, torch.bfloat16)
    layouts = [GgmlFormat.named(name).layout for name in ("Q4_K", "Q5_K", "Q6_K", "Q8_0")]
    layouts += [
        IntegerLayout(4, 128, torch.bfloat16, "code"),
        IntegerLayout(4, 32, torch.float32, "midpoint"),
    ]
    for layout in layouts:
        matrix = kernels.pack_integer([IntegerWeight(layout, (4096, 14336), [])])
        for num_tokens in 1, 512:
            kernels.linear(gpu.empty(num_tokens, 14336), matrix)
    kernels.embed(gpu.empty(1, dtype=torch.int64), matrix)
    experts = kernels.pack_integer([IntegerWeight(layouts[0], (128, 1536, 2048), [])])
    kernels.linear_experts(gpu.empty(1, 2048), experts, kernels.route(gpu.empty(1, 128), 8, renormalize=True))


def launch_block_drafter(name, gpu):
    """Launch the context, the block and the sampling of DFlash 2 or DSpark, at its published size."""
    raw_config, num_target_layers, block_size = BLOCK_DRAFTERS[name]
    sizes = {key: raw_config[key] for key in ("hidden_size", "vocab_size")}
    target = SimpleNamespace(**sizes, num_hidden_layers=num_target_layers, model_type="qwen3")
    config, _, network_class = DFlash.configure(None, raw_config, target, block_size)
    weights = ShapeOnlyWeights(gpu, torch.bfloat16, QuantConfig())
    network = network_class(config, weights, 1)
    table = weights.matrix(
        {"lm_head.weight": Shard.whole(target.vocab_size)}, Shard.whole(target.hidden_size)
    )
    network.target_embeddings = TargetEmbeddings(table, table)

    per_token = gpu.empty(8 * network.num_query_tokens, dtype=torch.int64)
    caches = [_layer_cache(weights.kernels, shape, per_token) for shape in network.cache_shapes]
    aux_hidden_states = gpu.empty(len(per_token), len(config.target_aux_layers) * target.hidden_size)
    network.precompute_context_kv(Inputs(per_token, per_token, caches, network.projection(aux_hidden_states)))
    hidden, _ = network.forward(Inputs(per_token, per_token, caches))
    integers = gpu.empty(8 * block_size, dtype=torch.int64)
    sampling = SamplingMetadata(integers.float(), integers, integers.float(), integers, integers)
    tokens, _ = network.in_order_sampler(hidden, per_token, integers, sampling, target.vocab_size)
    assert tokens.shape == integers.shape


def _layer_cache(kernels, shape, per_token):
    """Return one layer's KV cache or recurrent states, with a batch of 8 sequences."""
    if isinstance(shape, KVShape):
        table_width = 2048
        storage = kernels.allocate_pages(4096, *shape[:2], torch.float16)
    else:
        table_width = len(StateSlot._fields)
        storage = kernels.allocate_states(shape, num_slots=8, num_snapshots=8, max_draft_tokens=15)
    batch = Batch(
        per_token, per_token, per_token, per_token.new_empty(9), per_token.new_empty(8, table_width)
    )
    return LayerCache(batch, storage)


def compile_attention_with_shared_memory(shared_bytes):
    with patch.dict(SHARED_BYTES, {89: shared_bytes}):
        return compile_launches(89, LAUNCHES["attention"])


def launch_odd_shapes(gpu):
    """Launch shapes that are no multiple of any tile, as the self-test does on a real GPU."""
    kernels = GpuKernels(gpu, torch.float32)
    integer = gpu.empty(1, dtype=torch.int64)
    kernels.sample(gpu.empty(1, 33), SamplingMetadata(gpu.empty(1), integer, gpu.empty(1), integer, integer))
    kernels.add_norm(gpu.empty(1, 54), gpu.empty(1, 54), gpu.empty(54), 1e-5)
    kernels.linear(gpu.empty(1, 48), kernels.pack(gpu.empty(97, 48)))

    with_fp8_cores = GpuKernels(gpu, torch.bfloat16)
    without_fp8_cores = GpuKernels(replace(gpu, architecture=80), torch.bfloat16)
    for kernels in with_fp8_cores, without_fp8_cores:
        matrix = kernels.pack(gpu.empty(1031, 2100, dtype=FLOAT8), gpu.empty(1031, 1))
        for num_tokens in 1, 700:
            kernels.linear(gpu.empty(num_tokens, 2100), matrix)

    batch = Batch(integer, integer, integer, integer, integer[None])
    for kv_heads, heads, head_size, cache_dtype in (1, 2, 10, torch.float32), (4, 4, 96, FLOAT8):
        pages = without_fp8_cores.allocate_pages(1, kv_heads, head_size, cache_dtype)
        qkv = gpu.empty(1, heads + 2 * kv_heads, head_size)
        queries = without_fp8_cores.rope_and_cache(qkv, gpu.empty(1, head_size), batch, pages)
        without_fp8_cores.attend(queries, batch, pages, AttentionParams(0.1))


def launch_rare_branches(gpu):
    """Launch the compile-time branches that none of the published models above takes."""
    kernels = GpuKernels(gpu, torch.float32)
    integer = gpu.empty(1, dtype=torch.int64)
    batch = Batch(integer, integer, integer, integer, integer[None])
    pages = kernels.allocate_pages(1, 1, 16, torch.float16)
    kernels.rope_and_cache(gpu.empty(1, 2, 16), gpu.empty(1, 0), batch, pages)
    queries = kernels.rope_and_cache(gpu.empty(1, 1, 16), gpu.empty(1, 6), batch, None)
    for window in 0, 1, 9:
        params = AttentionParams(0.1, window, causal=False, softcap=30.0, sinks=gpu.empty(1))
        kernels.attend(queries, batch, pages, params)

    x = gpu.empty(1, 64)
    kernels.activate(x, "sigmoid")
    kernels.activate(x, "tanh")
    kernels.norm(x[:, None, :10], gpu.empty(1, 10), 1e-6)

    codes = gpu.empty(3, 10, 32, dtype=torch.uint8)
    mxfp4_experts = kernels.pack_experts(codes, gpu.empty(3, 10, 2, dtype=torch.uint8))
    for top_k in 1, 2:
        routes = kernels.route(x[:, :3], top_k, renormalize=False)
        kernels.combine(kernels.linear_experts(x, mxfp4_experts, routes), routes)

    weights = DeltaWeights(gpu.empty(17, 2), gpu.empty(1), gpu.empty(1))
    states = kernels.allocate_states(DeltaShape(1, 1, 6, 5, 2), 1, 0, max_draft_tokens=0)
    kernels.gated_delta(x[:, :19], weights, batch, states)
