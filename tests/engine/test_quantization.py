"""`quantization`, and the fused layer: each must leave a row's bits independent of how it was computed."""

import re
from dataclasses import replace
from pydoc_data.topics import topics
from unittest.mock import patch

import pytest
import torch
from torch.nn.functional import pad
from transformers import AutoModelForCausalLM

from leadout import LLM, SamplingParams, StartupError
from leadout.cluster.placement import place
from leadout.config import Config
from leadout.distributed.group import TensorParallelGroup
from leadout.engine.config import EngineSettings, SpeculativeSettings
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.worker.memory_budget import GpuMemoryBudget
from leadout.engine.worker.model_runner import ModelRunner
from leadout.kernels.cpu import CpuKernels
from leadout.kernels.interface import QuantizedMatrix
from tests.engine.test_families import blueprint_of, expected, logits_of
from tests.engine.test_memory import GpuMemory
from tests.engine.test_same_text import GREEDY, PROMPTS, SEEDED, tokens
from tests.families import FAMILIES, edit_config, random_model, save_family
from tests.real_models import SMALL
from tests.tiny import quantize


def load(folder, quantization):
    resolved = blueprint_of(folder, quantization=quantization)
    return ModelRunner.load(resolved, resolved.target)


def in_steps(values, bits):
    blocks = pad(values, (0, -values.shape[-1] % 32)).unflatten(-1, (-1, 32))
    least, most = blocks.aminmax(dim=-1, keepdim=True)
    low, step = (0, torch.maximum(most, -least) / 127) if bits == 8 else (least, (most - least) / 15)
    rounded = ((blocks - low) / step.clamp(min=1e-30)).round() * step + low
    return rounded.flatten(-2)[..., : values.shape[-1]]


@torch.no_grad()
def round_as_llama_cpp(model, bits):
    """Its Q8_0 and Q4_1, by their definitions."""
    for name, weight in model.named_parameters():
        if weight.dim() > 1 and not re.search("conv|bias", name):
            weight.copy_(in_steps(weight, 8 if re.search("embed|lm_head", name) else bits))
    for linear in (each for each in model.modules() if isinstance(each, torch.nn.Linear)):
        linear.register_forward_pre_hook(lambda _, inputs: in_steps(*inputs, 8))
    return model


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "qwen3_5_moe_text", "gemma4_moe", "gpt_oss"])
def test_logits_are_near_transformers_and_the_same_in_any_pass(tmp_path, family, bits):
    logits = logits_of(runner := load(save_family(family, tmp_path), f"int{bits}"))
    assert torch.equal(logits, logits_of(runner, [(60, 0, 0)]))
    exact, rounded = expected(random_model(family)), expected(round_as_llama_cpp(random_model(family), bits))
    assert 0 < (logits - exact).abs().median() < 2 * (rounded - exact).abs().median()


@pytest.mark.parametrize("quantization", ["int8", "int4"])
@pytest.mark.parametrize("params", [GREEDY, SEEDED], ids=["greedy", "seeded"])
def test_a_drafter_changes_no_token(target, drafter, quantization, params):
    plain = LLM(target, quantization=quantization, enable_prefix_caching=False)
    drafting = LLM(target, quantization=quantization, speculative_config={"model": drafter})
    replies = drafting.generate(PROMPTS, replace(params, block_size=4))
    assert tokens(replies) == [plain.generate([prompt], params)[0].token_ids for prompt in PROMPTS]
    assert sum(reply.speculation.accepted for reply in replies)


@pytest.mark.parametrize("bits", [8, 4])
@torch.no_grad()
def test_real_weights_lose_about_what_llama_cpps_formats_do(bits):
    llm = LLM(SMALL, quantization=f"int{bits}", max_model_len=256, max_num_seqs=1)
    (reply,) = llm.generate(topics["objects"][:700], SamplingParams(max_tokens=1, prompt_logprobs=0))
    ids, oracle = reply.prompt_token_ids, AutoModelForCausalLM.from_pretrained(SMALL, dtype=torch.float32)
    ours = torch.tensor([each[i].logprob for i, each in zip(ids[1:], reply.prompt_logprobs[1:], strict=True)])

    def logprobs():
        return oracle(torch.tensor([ids])).logits[0].log_softmax(-1)[range(len(ours)), ids[1:]]

    exact = logprobs()
    round_as_llama_cpp(oracle, bits)
    assert 0 < (ours - exact).abs().mean() < 1.25 * (logprobs() - exact).abs().mean()


@pytest.mark.parametrize(("setting", "bits"), [("auto", None), ("int8", 8), ("int4", 4)])
def test_a_tiny_draft_model_is_rounded_only_if_asked(target, drafter, setting, bits):
    llm = LLM(target, speculative_config={"model": drafter, "quantization": setting})
    matrix = llm._engine.speculator.drafter._runner.model.layers[0].mlp.down_proj.matrix
    assert getattr(matrix, "bits", None) == bits
    assert not isinstance(llm._engine._runner.model.layers[0].mlp.down_proj.matrix, QuantizedMatrix)


@pytest.mark.parametrize(("setting", "bits"), [("auto", 8), ("none", 0)])
def test_a_larger_one_is_rounded_unless_told_otherwise(setting, bits):
    speculative = SpeculativeSettings("draft_model", SMALL, quantization=setting)
    resolved = ResolvedConfig.resolve(EngineSettings(SMALL, speculative_config=speculative))
    assert (resolved.target.bits, resolved.drafter.bits) == (0, bits)


def test_tables_keep_8_bits_and_routers_all_theirs(tmp_path):
    checkpoint = blueprint_of(folder := save_family("qwen3_moe", tmp_path), quantization="int4").target
    model = checkpoint.load(CpuKernels(), TensorParallelGroup())
    mixture = model.layers[0].mlp
    assert (model.head.matrix.bits, mixture.experts.down_proj.bits) == (8, 4)
    assert not isinstance(mixture.router.matrix, QuantizedMatrix)
    assert (
        checkpoint.rank_cache_spec.weight_bytes < blueprint_of(folder).target.rank_cache_spec.weight_bytes / 3
    )


def test_what_cannot_be_rounded_is_refused(tmp_path):
    with pytest.raises(StartupError, match=r"quantization.*int8"):
        EngineSettings("any", quantization="awq")
    resolved = blueprint_of(folder := save_family("qwen3", tmp_path), quantization="int8")
    with pytest.raises(StartupError, match="only on a CPU"):
        GpuMemoryBudget(resolved, resolved.target, GpuMemory())
    with pytest.raises(StartupError, match="only on a CPU"):
        place(Config.parse({"model": str(folder), "quantization": "int4"}), gpus=1)
    with pytest.raises(StartupError, match="quantized already"):
        blueprint_of(quantize(folder, "channel"), quantization="int8")


def test_fp8_tensors_that_the_config_does_not_mention_keep_their_scales(tmp_path):
    declared = logits_of(load(folder := quantize(save_family("qwen3", tmp_path), "channel"), None))
    edit_config(folder, quantization_config=None)
    assert (logits_of(load(folder, "int8")) - declared).abs().median() < 0.1 * declared.std()


@pytest.mark.parametrize(
    "setting",
    [{"quantization": "int8"}, {"dtype": "float32"}, {"kv_cache_dtype": "fp8"}, {"tensor_parallel_size": 2}],
)
def test_a_target_of_another_precision_is_another_model(target, setting):
    assert blueprint_of(target, **setting).target_identity != blueprint_of(target).target_identity
    assert blueprint_of(target, enforce_eager=True).target_identity == blueprint_of(target).target_identity


@pytest.mark.parametrize(
    ("family", "quantization"), [*((each, None) for each in FAMILIES), ("llama", "int4")]
)
def test_a_fused_layer_has_the_bits_of_its_separate_kernels(tmp_path, family, quantization):
    fused = load(save_family(family, tmp_path), quantization)
    assert bool(fused.model._fused) == (family in ("llama", "mistral", "mistral3", "qwen2", "qwen3"))
    together = logits_of(fused)
    with patch.object(fused.model, "_fused", None):
        assert torch.equal(logits_of(fused), together)
