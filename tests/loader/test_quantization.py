"""The `quantization` setting: as accurate as llama.cpp's formats, and still batch-invariant."""

import re
from dataclasses import replace
from pydoc_data.topics import topics

import pytest
import torch
from torch.nn.functional import pad
from transformers import AutoModelForCausalLM

from leadout import LLM, SamplingParams, StartupError
from leadout.distributed.group import TensorParallelGroup
from leadout.engine.config import EngineSettings, SpeculativeSettings
from leadout.engine.resolved_config import ResolvedConfig
from leadout.kernels.cpu import CpuKernels
from leadout.kernels.interface import QuantizedMatrix
from tests.engine.test_same_text import GREEDY, PROMPTS, SEEDED, tokens
from tests.families import edit_config, random_model, save_family
from tests.models.harness import ONE_PREFILL, load, logits_of, oracle_logits, resolve
from tests.real_models import SMALL
from tests.tiny import quantize


def bits_of(matrix):
    return matrix.parts["bits"].item() if isinstance(matrix, QuantizedMatrix) else None


def fake_quantize(values, bits):
    """Quantize groups of 32 along the last dimension, and dequantize them: llama.cpp's Q8_0 or Q4_1."""
    width = values.shape[-1]
    groups = pad(values, (0, -width % 32)).unflatten(-1, (-1, 32))
    minimum, maximum = groups.aminmax(dim=-1, keepdim=True)
    if bits == 8:
        zero_point = 0
        scale = torch.maximum(maximum, -minimum) / 127
    else:
        zero_point = minimum
        scale = (maximum - minimum) / 15
    integers = ((groups - zero_point) / scale.clamp(min=1e-30)).round()
    return (integers * scale + zero_point).flatten(-2)[..., :width]


@torch.no_grad()
def quantize_as_llama_cpp(model, bits):
    """Make a transformers model compute with quantized weights and 8-bit activations, in place."""
    for name, weight in model.named_parameters():
        if weight.dim() > 1 and not re.search("conv|bias", name):
            weight.copy_(fake_quantize(weight, 8 if re.search("embed|lm_head", name) else bits))
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, inputs: fake_quantize(*inputs, 8))
    return model


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "qwen3_5_moe_text", "gemma4_moe", "gpt_oss"])
def test_logits_are_near_transformers_and_the_same_in_any_pass(tmp_path, family, bits):
    runner = load(save_family(family, tmp_path), quantization=f"int{bits}")
    logits = logits_of(runner)
    assert torch.equal(logits, logits_of(runner, ONE_PREFILL))
    oracle = random_model(family)
    exact = oracle_logits(oracle)
    llama_cpp = oracle_logits(quantize_as_llama_cpp(oracle, bits))
    assert 0 < (logits - exact).abs().median() < 2 * (llama_cpp - exact).abs().median()


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_a_drafter_changes_no_token(target, drafter, quantization):
    plain = LLM(target, quantization=quantization, enable_prefix_caching=False)
    speculating = LLM(target, quantization=quantization, speculative_config={"model": drafter})
    for params in GREEDY, SEEDED:
        replies = speculating.generate(PROMPTS, replace(params, block_size=4))
        assert tokens(replies) == [plain.generate([prompt], params)[0].token_ids for prompt in PROMPTS]
        assert sum(reply.speculation.accepted for reply in replies) > 0


@torch.no_grad()
def prompt_logprobs(model, token_ids):
    """A transformers model's log-probability of each token after the first."""
    logprobs = model(torch.tensor([token_ids])).logits[0].log_softmax(-1)
    return logprobs[range(len(token_ids) - 1), token_ids[1:]]


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.slow
def test_real_weights_lose_about_what_llama_cpps_formats_do(bits):
    llm = LLM(SMALL, quantization=f"int{bits}", max_model_len=256, max_num_seqs=1)
    (reply,) = llm.generate(topics["objects"][:700], SamplingParams(max_tokens=1, prompt_logprobs=0))
    token_ids = reply.prompt_token_ids
    positions = range(1, len(token_ids))
    ours = torch.tensor([reply.prompt_logprobs[at][token_ids[at]].logprob for at in positions])

    oracle = AutoModelForCausalLM.from_pretrained(SMALL, dtype=torch.float32)
    exact = prompt_logprobs(oracle, token_ids)
    llama_cpp = prompt_logprobs(quantize_as_llama_cpp(oracle, bits), token_ids)
    assert 0 < (ours - exact).abs().mean() < 1.25 * (llama_cpp - exact).abs().mean()


@pytest.mark.parametrize(("setting", "bits"), [("auto", None), ("int8", 8), ("int4", 4)])
def test_a_tiny_draft_model_is_quantized_only_if_asked(target, drafter, setting, bits):
    llm = LLM(target, speculative_config={"model": drafter, "quantization": setting})
    matrix = llm._engine.speculator.drafter.runner.loaded.model.layers[0].mlp.gate_up_proj.matrix
    assert bits_of(matrix) == bits
    assert not isinstance(llm._engine.target.loaded.model.layers[0].mlp.down_proj.matrix, QuantizedMatrix)


@pytest.mark.parametrize(("setting", "bits"), [("auto", 8), ("none", 0)])
def test_a_larger_draft_model_is_quantized_unless_told_otherwise(setting, bits):
    speculative = SpeculativeSettings("draft_model", SMALL, quantization=setting)
    resolved = ResolvedConfig.resolve(EngineSettings(SMALL, speculative_config=speculative))
    assert (resolved.target.bits, resolved.drafter.bits) == (0, bits)


def test_the_lm_head_keeps_8_bits_and_routers_are_not_quantized(tmp_path):
    folder = save_family("qwen3_moe", tmp_path)
    checkpoint = resolve(folder, quantization="int4").target
    model = checkpoint.load(CpuKernels(), TensorParallelGroup())
    moe = model.layers[0].mlp
    assert bits_of(model.head.matrix) == 8
    assert bits_of(moe.experts.gate_up_proj) == 4
    assert bits_of(moe.experts.down_proj) == 5
    assert not isinstance(moe.router.matrix, QuantizedMatrix)
    assert checkpoint.rank_cache_spec.weight_bytes < resolve(folder).target.rank_cache_spec.weight_bytes / 3


def test_what_cannot_be_quantized_is_refused(tmp_path):
    with pytest.raises(StartupError, match=r"quantization.*int8"):
        EngineSettings("any", quantization="awq")
    folder = save_family("qwen3", tmp_path)
    with pytest.raises(StartupError, match="quantized already"):
        resolve(quantize(folder, "channel"), quantization="int8")


def test_fp8_tensors_that_the_config_does_not_mention_keep_their_scales(tmp_path):
    folder = quantize(save_family("qwen3", tmp_path), "channel")
    declared = logits_of(load(folder))
    edit_config(folder, quantization_config=None)
    undeclared = logits_of(load(folder, quantization="int8"))
    assert (undeclared - declared).abs().median() < 0.1 * declared.std()


@pytest.mark.parametrize(
    "setting",
    [{"quantization": "int8"}, {"dtype": "float32"}, {"kv_cache_dtype": "fp8"}, {"tensor_parallel_size": 2}],
)
def test_a_target_of_another_precision_is_another_model(target, setting):
    assert resolve(target, **setting).target_identity != resolve(target).target_identity
    assert resolve(target, enforce_eager=True).target_identity == resolve(target).target_identity


@pytest.mark.parametrize("is_fast", [True, False])
def test_how_activations_round_is_decided_once_and_is_part_of_the_model(target, monkeypatch, is_fast):
    monkeypatch.setattr("leadout.engine.resolved_config.has_fast_bfloat16_dots", lambda: is_fast)
    auto = resolve(target)
    rounding = resolve(target, cpu_activation_dtype="bfloat16")
    exact = resolve(target, cpu_activation_dtype="float32")
    assert (auto.rounds_activations, rounding.rounds_activations, exact.rounds_activations) == (
        is_fast,
        True,
        False,
    )
    assert rounding.target_identity != exact.target_identity
    assert auto.target_identity == (rounding if is_fast else exact).target_identity
