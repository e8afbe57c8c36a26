"""Each family against transformers' own model, on a text that is longer than any window."""

import json
import shutil
from unittest.mock import patch

import pytest
import torch
from torch.testing import assert_close

from leadout.distributed.group import TensorParallelGroup
from leadout.distributed.shard import Shard
from leadout.engine.config import EngineSettings
from leadout.engine.kv_cache.sequence_cache import SequenceCache
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.worker.model_runner import ModelRunner
from leadout.kernels.cpu import CpuKernels
from leadout.kernels.reference import ReferenceKernels
from leadout.loader.inventory import WeightInventory
from leadout.text import formats
from tests.direct_passes import Chunk, run_pass
from tests.families import EXPERTS, FAMILIES, YARN, edit_config, edit_tensors, random_model, save_family
from tests.fp8_oracle import dequantized_weights
from tests.models.harness import ONE_PREFILL, TOKENS, load, logits_of, oracle_logits, resolve
from tests.passes import CPU, ranks
from tests.real_models import chat_templates
from tests.tiny import END, quantize, save

# Wide enough that rows, columns and the parts of a fused tensor straddle FP8's blocks.
WIDE = {
    "hidden_size": 160,
    "intermediate_size": 160,
    "moe_intermediate_size": 136,
    "head_dim": 24,
    "linear_key_head_dim": 40,
    "linear_value_head_dim": 24,
}
FUSABLE_FAMILIES = ("llama", "mistral", "mistral3", "qwen2", "qwen3")


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_by_prefill_decode_and_verification(tmp_path, family):
    folder = save_family(family, tmp_path)
    expected = oracle_logits(random_model(family))
    for kernels in CpuKernels(), ReferenceKernels(CPU):
        runner = load(folder, kernels)
        logits = logits_of(runner)
        assert_close(logits, expected, atol=1e-3, rtol=0)
        assert torch.equal(logits, logits_of(runner, ONE_PREFILL))


@pytest.mark.parametrize(
    ("family", "quantization"), [*((family, None) for family in FAMILIES), ("llama", "int4")]
)
def test_a_fused_layer_has_the_bits_of_its_separate_kernels(tmp_path, family, quantization):
    runner = load(save_family(family, tmp_path), quantization=quantization)
    assert bool(runner.loaded.model._fused) == (family in FUSABLE_FAMILIES)
    if family in FUSABLE_FAMILIES:
        fused_logits = logits_of(runner)
        with patch.object(runner.loaded.model, "_fused", None):
            assert torch.equal(logits_of(runner), fused_logits)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "qwen3_5", "gemma4_small"])
def test_aux_hidden_states_are_transformers_hidden_states(tmp_path, family):
    states = random_model(family)(torch.tensor([TOKENS]), output_hidden_states=True).hidden_states
    resolved = resolve(save_family(family, tmp_path))
    runner = ModelRunner.load(resolved, resolved.target, aux_layers=range(len(states)))
    runner.pool.reserve(cache := SequenceCache(TOKENS), len(TOKENS))
    *_, hidden_states = run_pass(runner, [Chunk(cache, TOKENS, 1)], returns_hidden_states=True)
    assert_close(hidden_states, torch.cat(states, dim=-1)[0], atol=2e-3, rtol=1e-4)


@pytest.mark.parametrize(
    "family", [family for family in FAMILIES if family not in ("llama", "gpt_oss_mxfp4")]
)
def test_fp8(tmp_path, family):
    model = random_model(family, **WIDE)
    # transformers saves a tensor for each expert, as Qwen's FP8 files have.
    fp8_folder = save(model, tmp_path / "fp8")
    float_folder = shutil.copytree(fp8_folder, tmp_path / "dequantized")
    quantize(fp8_folder, "compressed block", spared=["vis"])
    edit_tensors(float_folder, lambda tensors: tensors | dequantized_weights(fp8_folder, "compressed block"))
    expected = oracle_logits(type(model).from_pretrained(float_folder, experts_implementation="eager"))
    assert (expected - oracle_logits(model)).abs().max() > 0.5
    assert_close(logits_of(load(fp8_folder)), expected, atol=0.02, rtol=0)


def fuse_experts(tensors):
    """Stack the weights of each layer's experts, and their scales, into gate_up_proj and down_proj."""
    for name in [name for name in tensors if ".0.down_proj." in name]:
        prefix, suffix = name.split(".0.down_proj.weight")
        for projections in ["gate", "up"], ["down"]:
            experts = []
            for expert in range(EXPERTS["num_experts"]):
                parts = [tensors.pop(f"{prefix}.{expert}.{part}_proj.weight{suffix}") for part in projections]
                experts.append(torch.cat(parts))
            tensors[f"{prefix}.{'_'.join(projections)}_proj{suffix}"] = torch.stack(experts)
    return tensors


@pytest.mark.parametrize("layout", ["block", "channel"])
def test_fp8_experts_may_be_fused_too(tmp_path, layout):
    folder = quantize(save_family("qwen3_5_moe_text", tmp_path, moe_intermediate_size=256), layout)
    unfused_logits = logits_of(load(folder))
    edit_tensors(folder, fuse_experts)
    assert torch.equal(logits_of(load(folder)), unfused_logits)


@pytest.mark.parametrize(
    ("family", "dtype"), [("gpt_oss_mxfp4", torch.uint8), ("qwen3_5_moe_text", torch.float8_e4m3fn)]
)
def test_quantized_experts_stay_quantized_and_are_counted_exactly(tmp_path, family, dtype):
    folder = save_family(family, tmp_path, dtype=torch.bfloat16)
    if dtype == torch.float8_e4m3fn:
        quantize(folder, "channel")
    checkpoint = resolve(folder).target
    layers = checkpoint.load(ReferenceKernels(CPU), TensorParallelGroup()).layers
    matrices = []
    for layer in layers:
        matrices += [layer.mlp.experts.gate_up_proj, layer.mlp.experts.down_proj]
    assert {matrix.data.dtype for matrix in matrices} == {dtype}
    if dtype == torch.float8_e4m3fn:
        assert layers[0].self_attn.in_proj_qkvz.matrix.data.dtype == dtype

    whole_model = WeightInventory(checkpoint.dtype, checkpoint.quant_config, TensorParallelGroup())
    checkpoint.build(checkpoint.config, whole_model, 1)
    experts_only = WeightInventory(checkpoint.dtype, checkpoint.quant_config, TensorParallelGroup())
    for name, shape in whole_model.shapes.items():
        if ".experts." in name and len(shape) == 2:
            experts_only.matrix({name: Shard.whole(shape[0])}, Shard.whole(shape[1]))
    assert experts_only.bytes == sum(matrix.data.nbytes + matrix.scales.nbytes for matrix in matrices)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "shape", "layout"),
    [
        *((family, {}, None) for family in FAMILIES),
        ("qwen3_5_moe_text", {"moe_intermediate_size": 384}, "block"),
        ("qwen3_5_text", {"linear_num_key_heads": 1}, "channel"),
    ],
)
def test_two_ranks(tmp_path, family, shape, layout):
    folder = save_family(family, tmp_path, **shape)
    if layout:
        quantize(folder, layout)
    one_rank_logits = logits_of(load(folder, ReferenceKernels(CPU)))
    with ranks(resolve(folder, tensor_parallel_size=2)) as (runner, _):
        logits = logits_of(runner)
        assert_close(logits, one_rank_logits, atol=1e-3, rtol=0)
        assert torch.equal(logits, logits_of(runner, ONE_PREFILL))


def test_gemma_rounds_its_embedding_scale_as_transformers_does(tmp_path):
    checkpoint = resolve(save_family("gemma4", tmp_path, dtype=torch.bfloat16)).target
    model = checkpoint.load(ReferenceKernels(CPU), TensorParallelGroup())
    oracle = random_model("gemma4").bfloat16().get_input_embeddings()
    token_ids = torch.tensor(TOKENS)
    assert torch.equal(model.embedding.embed(token_ids).bfloat16(), oracle(token_ids))


def test_unused_tensors_that_published_files_carry_are_no_error(tmp_path):
    folder = save_family("gemma4_small", tmp_path)
    expected = logits_of(load(folder))
    unused = ["model.layers.4.self_attn.k_proj.weight", "mtp.fc.weight", "model.audio_tower.weight"]
    edit_tensors(folder, lambda tensors: tensors | {name: torch.ones(2) for name in unused})
    assert torch.equal(logits_of(load(folder)), expected)


def test_yarn_in_the_older_spelling_lengthens_the_context(tmp_path):
    save_family("qwen3", tmp_path, max_position_embeddings=1024)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["rope_parameters"]
    scaling = {"type": "yarn", "factor": YARN["factor"], "original_max_position_embeddings": 1024}
    (tmp_path / "config.json").write_text(json.dumps(config | {"rope_theta": 1e4, "rope_scaling": scaling}))
    assert ResolvedConfig.resolve(EngineSettings(str(tmp_path))).target.max_model_len == 4096
    assert_close(logits_of(load(tmp_path)), oracle_logits(random_model("qwen3")), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("family", "template", "thinking", "calling"),
    [
        ("qwen3", "qwen3", formats.THINK_TAGS, formats.HERMES),
        ("qwen3_5_moe", "qwen3_6", formats.THINK_TAGS, formats.QWEN_XML),
        ("gemma4", "gemma4", formats.GEMMA_THOUGHT, formats.GEMMA),
        ("gpt_oss_mxfp4", "gptoss", formats.HARMONY_ANALYSIS, formats.HARMONY),
    ],
)
def test_parsers_and_end_tokens(tmp_path, family, template, thinking, calling):
    save_family(family, tmp_path)
    shutil.copy(chat_templates() / f"{template}.jinja", tmp_path / "chat_template.jinja")
    edit_config(tmp_path, eos_token_id=[1, 106])
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 50}')
    resolved = resolve(tmp_path)
    tokenizer = resolved.target.tokenizer()
    assert (tokenizer.reasoning_format, tokenizer.tool_call_format) == (thinking, calling)
    assert resolved.limits.end_tokens == {END, 1, 50, 106}
