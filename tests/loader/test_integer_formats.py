"""AWQ, GPTQ and compressed-tensors checkpoints, against the values that their own packages read back."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from leadout import LLM, StartupError
from leadout.distributed.group import TensorParallelGroup
from leadout.distributed.shard import Shard
from leadout.engine.config import EngineSettings
from leadout.engine.resolved_config import ResolvedConfig
from leadout.kernels.reference import ReferenceKernels
from leadout.training.kernels import TrainingKernels
from leadout.training.weights import TrainableWeights
from tests import passes
from tests.engine.test_same_text import GREEDY, PROMPTS, SEEDED, tokens
from tests.families import edit_config, edit_tensors, save_family
from tests.loader.integer_checkpoints import awq, compressed, gptq, quantize_checkpoint
from tests.models.harness import ONE_PREFILL, load, logits_of, oracle_logits, resolve
from tests.tiny import quantize

REFERENCE = ReferenceKernels(torch.device("cpu"))
SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_attention_heads": 4,
    "head_dim": 16,
    "num_hidden_layers": 1,
}
EXPERTS = SHAPE | {"moe_intermediate_size": 64, "num_experts": 3, "mlp_only_layers": []}
WRITERS = {
    "awq": awq(64),
    "gptq": gptq(4, 32),
    "gptq 8 bits by channel": gptq(8, -1),
    "gptq in activation order": gptq(4, 32, desc_act=True),
    "w4a16": compressed(num_bits=4, strategy="group", group_size=64),
    "w4a16 asymmetric": compressed(num_bits=4, strategy="group", group_size=32, symmetric=False),
    "w8a16": compressed(num_bits=8, strategy="channel"),
    "w8a8": compressed("int-quantized", num_bits=8, strategy="channel"),
    "w8a8 asymmetric by tensor": compressed("int-quantized", num_bits=8, strategy="tensor", symmetric=False),
}


def save_quantized(tmp_path, writer, family="qwen2", spared=()):
    """Returns a quantized checkpoint's folder, and that of its copy in floats."""
    shape = EXPERTS if "moe" in family else SHAPE
    folder = save_family(family, tmp_path / "quantized", **shape)
    wide_folder = shutil.copytree(folder, tmp_path / "wide")
    quantize_checkpoint(folder, wide_folder, WRITERS[writer], spared)
    return folder, wide_folder


@pytest.mark.parametrize(
    ("writer", "family", "spared"),
    [
        *((writer, "qwen2", ()) for writer in WRITERS),
        ("awq", "qwen2", ("k_proj",)),
        ("awq", "qwen3_moe", ()),
        ("gptq in activation order", "qwen3_moe", ()),
        ("w4a16", "qwen3_moe", ("experts.0.up_proj", "experts.1.up_proj", "experts.2.up_proj")),
    ],
)
def test_logits_are_those_of_the_packages_weights(tmp_path, writer, family, spared):
    folder, wide_folder = save_quantized(tmp_path, writer, family, spared)
    expected = oracle_logits(
        AutoModelForCausalLM.from_pretrained(wide_folder, experts_implementation="eager")
    )
    assert_close(logits_of(load(folder, REFERENCE)), expected, atol=2e-3, rtol=0)

    runner = load(folder)
    logits = logits_of(runner)
    assert torch.equal(logits, logits_of(runner, ONE_PREFILL))
    assert (logits - expected).abs().median() < 0.05 * expected.std()  # the CPU's activations are int8


def test_gptq_v2_stores_its_zero_points_as_they_are(tmp_path):
    folder, _ = save_quantized(tmp_path, "gptq")
    version_1 = logits_of(load(folder))
    edit_tensors(folder, lambda old: {k: x + 0x11111111 if "qzeros" in k else x for k, x in old.items()})
    edit_config(folder, quantization_config=WRITERS["gptq"][1] | {"checkpoint_format": "gptq_v2"})
    assert torch.equal(logits_of(load(folder)), version_1)


@pytest.mark.parametrize("writer", ["awq", pytest.param("w4a16 asymmetric", marks=pytest.mark.slow)])
def test_two_ranks_give_one_ranks_logits_even_where_they_cut_a_group(tmp_path, writer):
    folder, _ = save_quantized(tmp_path, writer)
    settings = EngineSettings(folder, tensor_parallel_size=2, max_model_len=64, max_num_seqs=2)
    with passes.ranks(ResolvedConfig.resolve(settings)) as (runner, _):
        assert_close(
            passes.logits_of(runner), passes.logits_of(passes.load(folder, REFERENCE)), atol=1e-3, rtol=0
        )


@pytest.mark.parametrize("writer", ["awq", "gptq in activation order", "w4a16"])
def test_a_drafter_changes_no_token(tmp_path, writer):
    folder, wide_folder = save_quantized(tmp_path, writer)
    llm = LLM(folder, speculative_config={"model": wide_folder}, max_model_len=256)
    for params in GREEDY, SEEDED:
        replies = llm.generate(PROMPTS, replace(params, block_size=4))
        assert tokens(replies) == tokens(llm.generate(PROMPTS, replace(params, block_size=0)))
        assert sum(reply.speculation.accepted for reply in replies) > 0


def test_the_plan_counts_what_is_held_and_dummy_weights_take_the_same(tmp_path):
    def held_bytes(runner):
        layer = runner.loaded.model.layers[0]
        linears = (
            layer.self_attn.qkv_proj,
            layer.self_attn.o_proj,
            layer.mlp.gate_up_proj,
            layer.mlp.down_proj,
        )
        return sum(linear.matrix.data.nbytes for linear in linears)

    folder, wide_folder = save_quantized(tmp_path, "awq")
    saved = held_bytes(load(wide_folder)) - held_bytes(load(folder))
    planned = (
        resolve(wide_folder).target.cache_spec.weight_bytes - resolve(folder).target.cache_spec.weight_bytes
    )
    assert planned == pytest.approx(saved, rel=0.01)
    dummy = load(folder, load_format="dummy")
    assert held_bytes(dummy) == held_bytes(load(folder))
    assert logits_of(dummy).isfinite().all()


@pytest.mark.parametrize(
    ("writer", "change", "message"),
    [
        ("awq", {"version": "gemv"}, "awq in the layout gemv"),
        ("awq", {"group_size": 16}, "groups of 16"),
        ("gptq", {"bits": 3}, "gptq of 3 bits"),
        ("gptq", {"checkpoint_format": "marlin"}, "layout marlin"),
        ("w4a16", {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("gptq", {"quant_method": "bitsandbytes"}, "bitsandbytes"),
    ],
)
def test_a_variant_that_we_lack_is_refused_before_any_weights_are_read(tmp_path, writer, change, message):
    edit_config(save_family("qwen2", tmp_path, **SHAPE), quantization_config=WRITERS[writer][1] | change)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(StartupError, match=message):
        resolve(tmp_path)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("o_proj.qzeros", None, "lacks the tensor .*o_proj.qzeros"),
        ("o_proj.scales", None, "no matrix of scales"),
        ("o_proj.qweight", lambda tensor: tensor[:5], r"o_proj.qweight is \(5, 64\)"),
        ("o_proj.bias", torch.ones_like, "holds .*o_proj.bias"),
        ("o_proj.g_idx", torch.zeros_like, "groups of .*o_proj.weight are not all of 32"),
    ],
)
def test_tensors_that_do_not_fit_together(tmp_path, name, change, message):
    def edit(tensors):
        tensor = tensors.pop(f"model.layers.0.self_attn.{name}")
        return tensors | ({f"model.layers.0.self_attn.{name}": change(tensor)} if change else {})

    folder, _ = save_quantized(tmp_path, "gptq")
    edit_tensors(folder, edit)
    with pytest.raises(StartupError, match=message):
        load(folder)


def test_activation_order_needs_one_rank(tmp_path):
    edit_config(
        save_family("qwen2", tmp_path, **SHAPE), quantization_config=WRITERS["gptq in activation order"][1]
    )
    with pytest.raises(StartupError, match=r"tensor_parallel_size 2 .*desc_act"):
        resolve(tmp_path, tensor_parallel_size=2)


def test_fp8_that_only_hf_quant_config_names_is_weighed_as_fp8(tmp_path):
    folder = quantize(save_family("llama", tmp_path), "tensor")
    declared = resolve(folder).target.cache_spec.weight_bytes
    edit_config(folder, quantization_config=None)
    named_apart = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8"}}
    Path(folder, "hf_quant_config.json").write_text(json.dumps(named_apart))
    assert resolve(folder).target.cache_spec.weight_bytes == declared
    Path(folder, "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    with pytest.raises(StartupError, match="modelopt's NVFP4"):
        resolve(folder)


@pytest.mark.parametrize(("writer", "spared"), [("gptq in activation order", ()), ("awq", ("k_proj",))])
def test_training_sees_the_shapes_and_the_values_of_the_weights(tmp_path, writer, spared):
    folder, wide_folder = save_quantized(tmp_path, writer, spared=spared)
    wide = AutoModelForCausalLM.from_pretrained(wide_folder)
    expected = {
        name: weight.data for name, weight in wide.named_parameters() if name.endswith("_proj.weight")
    }
    checkpoint = resolve(folder).target
    assert checkpoint.count_parameters() == wide.num_parameters()
    shapes = checkpoint.fetch_weights().shapes
    assert all(shapes[name] == weight.shape for name, weight in expected.items())

    kernels = TrainingKernels(torch.device("cpu"))
    weights = TrainableWeights(kernels, {}, checkpoint.weights(kernels, TensorParallelGroup()), None)
    names = [f"model.layers.0.self_attn.{letter}_proj.weight" for letter in "qkv"]
    fused = weights.matrix({name: Shard.whole(len(expected[name])) for name in names}, Shard.whole(64))
    assert_close(fused.data.detach(), torch.cat([expected[name] for name in names]), atol=2e-3, rtol=2e-3)
