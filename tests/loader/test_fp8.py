"""FP8 checkpoints, against transformers' model on weights that the formats' own libraries dequantized."""

import pytest
import torch
from torch.testing import assert_close
from transformers import DynamicCache

from leadout import LLM, SamplingParams
from leadout.engine.config import EngineSettings
from leadout.engine.resolved_config import ResolvedConfig
from leadout.errors import StartupError
from leadout.kernels.cpu import CpuKernels
from leadout.kernels.reference import ReferenceKernels
from tests.fp8_oracle import dequantized_weights
from tests.passes import CPU, TOKENS, load, logits_of
from tests.tiny import FP8_LAYOUTS, quantize, random_llama, save

WHOLE_BLOCKS = {
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_attention_heads": 4,
    "head_dim": 64,
    "num_hidden_layers": 1,
}
RAGGED_BLOCKS = {"hidden_size": 150, "intermediate_size": 300, "num_hidden_layers": 1}

both_kernels = pytest.mark.parametrize(
    "kernels", [CpuKernels(), ReferenceKernels(CPU)], ids=["cpu", "reference"]
)


@both_kernels
@pytest.mark.parametrize(
    ("layout", "shape", "spared"),
    [
        ("block", WHOLE_BLOCKS, ()),
        ("block", WHOLE_BLOCKS, ("k_proj", "down_proj")),
        ("compressed block", RAGGED_BLOCKS, ()),
        ("channel", {"attention_bias": True}, ()),
        ("channel", {}, ("layers.0", "up_proj")),
        ("tensor", {}, ()),
    ],
)
def test_logits(tmp_path, kernels, layout, shape, spared):
    oracle = random_llama(**shape)
    folder = quantize(save(oracle, tmp_path), layout, spared)
    unquantized = oracle(torch.tensor([TOKENS])).logits[0]
    oracle.load_state_dict(oracle.state_dict() | dequantized_weights(folder, layout))
    expected = oracle(torch.tensor([TOKENS])).logits[0]
    assert (expected - unquantized).abs().max() > 0.1
    assert_close(logits_of(load(folder, kernels)), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("layout", FP8_LAYOUTS)
def test_the_estimated_weight_bytes_are_those_loaded(tmp_path, layout):
    packed_bytes = []

    class CountingKernels(ReferenceKernels):
        def pack(self, weight, scales=None):
            packed_bytes.append(weight.nbytes + (0 if scales is None else scales.nbytes))
            return super().pack(weight, scales)

    folder = save(random_llama(**WHOLE_BLOCKS).bfloat16(), tmp_path)
    bfloat16 = ResolvedConfig.resolve(EngineSettings(folder)).target.cache_spec
    quantize(folder, layout)
    fp8 = ResolvedConfig.resolve(EngineSettings(folder, kv_cache_dtype="fp8")).target.cache_spec
    load(folder, CountingKernels(CPU))
    norm_bytes = 3 * WHOLE_BLOCKS["hidden_size"] * torch.float32.itemsize
    assert fp8.weight_bytes == sum(packed_bytes) + norm_bytes
    assert fp8.weight_bytes < 0.65 * bfloat16.weight_bytes
    assert fp8.page_bytes == bfloat16.page_bytes / 2


def test_ranks_that_would_cut_a_block_are_refused_before_any_download(tmp_path):
    folder = quantize(save(random_llama(head_dim=64), tmp_path), "block")
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(StartupError, match=r"tensor_parallel_size 2 .*384 inputs would be cut at 192"):
        ResolvedConfig.resolve(EngineSettings(folder, tensor_parallel_size=2))


@both_kernels
def test_an_fp8_cache_quantizes_keys_and_values_and_nothing_else(tmp_path, kernels):
    class Fp8Cache(DynamicCache):
        def update(self, keys, values, *rest, **options):
            quantized = (x.to(torch.float8_e4m3fn).float() for x in (keys, values))
            return super().update(*quantized, *rest, **options)

    oracle = random_llama()
    expected = oracle(torch.tensor([TOKENS]), cache=Fp8Cache()).logits[0]
    assert (expected - oracle(torch.tensor([TOKENS])).logits[0]).abs().max() > 0.1
    runner = load(save(oracle, tmp_path), kernels, kv_cache_dtype="fp8")
    assert_close(logits_of(runner), expected, atol=1e-3, rtol=0)


def test_speculation_does_not_change_the_text(tmp_path, drafter):
    folder = quantize(save(random_llama().bfloat16(), tmp_path), "channel")
    llm = LLM(folder, speculative_config={"model": drafter}, kv_cache_dtype="fp8", max_model_len=64)
    params = [SamplingParams(seed=1, max_tokens=50, ignore_eos=True, block_size=size) for size in (0, 4)]
    plain, speculated = llm.generate(["Once", "Once"], params)
    assert speculated.token_ids == plain.token_ids
    assert speculated.speculation.accepted > 0
