"""Each family against transformers' own model, on a text that is longer than any window."""

import json
import shutil

import pytest
import torch
from torch.testing import assert_close

from leadout.distributed.group import TensorParallelGroup
from leadout.distributed.shard import Shard
from leadout.engine.config import EngineSettings, SpeculativeSettings
from leadout.engine.kv_cache.pages import Context
from leadout.engine.request import Sampling
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.worker.input_batch import Run
from leadout.engine.worker.model_runner import ModelRunner
from leadout.kernels.cpu import CpuKernels
from leadout.kernels.reference import ReferenceKernels
from leadout.loader.inventory import WeightInventory
from leadout.text import formats
from tests.engine.test_fp8 import widened
from tests.families import FAMILIES, YARN, edit_config, edit_tensors, random_model, save_family
from tests.passes import CPU, ranks
from tests.real_models import chat_templates
from tests.tiny import END, quantize, save

TOKENS = torch.randint(1, 257, [60], generator=torch.Generator().manual_seed(0)).tolist()
# For each pass: tokens that are certain, guesses that prove right, and guesses that do not.
PASSES = (27, 0, 0), (1, 0, 0), (1, 3, 2), (1, 0, 5), (1, 5, 0), (1, 0, 0), (1, 2, 1), (17, 0, 0)
# Wide enough that rows, columns and the parts of a fused tensor straddle FP8's blocks.
WIDE = {"hidden_size": 160, "intermediate_size": 160, "moe_intermediate_size": 136, "head_dim": 24}
WIDE |= {"linear_key_head_dim": 40, "linear_value_head_dim": 24}


def blueprint_of(folder, **settings):
    guesses = SpeculativeSettings(method="ngram", num_speculative_tokens=5)
    small = {"max_model_len": 64, "max_num_seqs": 1, "max_num_batched_tokens": 64}
    return ResolvedConfig.resolve(
        EngineSettings(str(folder), speculative_config=guesses, **small, **settings)
    )


def load(folder, kernels=None):
    resolved = blueprint_of(folder)
    return ModelRunner.load(resolved, resolved.target, kernels)


def logits_of(runner, passes=PASSES):
    context, rows = Context([]), []
    for certain, right, wrong in passes:
        context.tokens.extend(TOKENS[context.cached : context.cached + certain])
        run = TOKENS[context.cached : (end := context.cached + certain + right)] + [7] * wrong
        assert runner.pool.reserve(context, end + wrong)
        rows.append(runner.logits([Run(context, run, len(run), Sampling(0, 0, 1, 0))])[: certain + right])
        context.tokens.extend(TOKENS[end - right : end])
        runner.pool.commit(context, end)
    runner.pool.free(context)
    return torch.cat(rows)


def expected(oracle):
    return oracle(torch.tensor([TOKENS])).logits[0].detach()


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_by_prefill_decode_and_verification(tmp_path, family):
    folder, wanted = save_family(family, tmp_path), expected(random_model(family))
    for kernels in CpuKernels(), ReferenceKernels(CPU):
        logits = logits_of(runner := load(folder, kernels))
        assert_close(logits, wanted, atol=1e-3, rtol=0)
        assert torch.equal(logits, logits_of(runner, [(60, 0, 0)]))


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "qwen3_5", "gemma4_small"])
def test_taps_are_transformers_hidden_states(tmp_path, family):
    states = random_model(family)(torch.tensor([TOKENS]), output_hidden_states=True).hidden_states
    resolved = blueprint_of(save_family(family, tmp_path))
    runner = ModelRunner.load(resolved, resolved.target, aux_layers=range(len(states)))
    runner.pool.reserve(context := Context(TOKENS), len(TOKENS))
    (drawn,) = runner.draw([Run(context, TOKENS, 1, Sampling(0, 0, 1, 0), tapped=True)])
    assert_close(drawn.features, torch.cat(states, dim=-1)[0], atol=2e-3, rtol=1e-4)


@pytest.mark.parametrize(
    "family", [family for family in FAMILIES if family not in ("llama", "gpt_oss_mxfp4")]
)
def test_fp8(tmp_path, family):
    model, narrow, wide = random_model(family, **WIDE), tmp_path / "fp8", tmp_path / "widened"
    shutil.copytree(save(model, narrow), wide)  # with a tensor for each expert, as Qwen's FP8 files have
    quantize(narrow, "compressed block", spared=["vis"])
    edit_tensors(wide, lambda tensors: tensors | dict(widened(narrow, "compressed block")))
    wanted = expected(type(model).from_pretrained(wide, experts_implementation="eager"))
    assert (wanted - expected(model)).abs().max() > 0.5
    assert_close(logits_of(load(narrow)), wanted, atol=0.02, rtol=0)


@pytest.mark.parametrize("layout", ["block", "channel"])
def test_fp8_experts_may_be_fused_too(tmp_path, layout):
    folder = quantize(save_family("qwen3_5_moe_text", tmp_path, moe_intermediate_size=256), layout)
    apart = logits_of(load(folder))

    def fuse(tensors):
        for name in [name for name in tensors if ".0.down_proj." in name]:
            stem, ending = name.split(".0.down_proj.weight")
            for parts in ["gate", "up"], ["down"]:
                each = [[tensors.pop(f"{stem}.{e}.{p}_proj.weight{ending}") for p in parts] for e in range(5)]
                tensors[f"{stem}.{'_'.join(parts)}_proj{ending}"] = torch.stack([*map(torch.cat, each)])
        return tensors

    edit_tensors(folder, fuse)
    assert torch.equal(logits_of(load(folder)), apart)


@pytest.mark.parametrize(("family", "held_as"), [("gpt_oss_mxfp4", torch.uint8), ("qwen3_5_moe_text", None)])
def test_quantised_weights_stay_narrow_and_the_footprint_knows(tmp_path, family, held_as):
    folder = save_family(family, tmp_path, dtype=torch.bfloat16)
    checkpoint = blueprint_of(folder if held_as else quantize(folder, "channel")).target
    layers = checkpoint.load(ReferenceKernels(CPU), TensorParallelGroup()).layers
    matrices = [
        each for layer in layers for each in (layer.mlp.experts.gate_up_proj, layer.mlp.experts.down_proj)
    ]
    assert {each.data.dtype for each in matrices} == {held_as or torch.float8_e4m3fn}
    assert held_as or layers[0].self_attn.in_proj_qkvz.matrix.data.dtype == torch.float8_e4m3fn
    held = sum(each.data.nbytes + each.scales.nbytes for each in matrices)
    checkpoint.build(
        checkpoint.config,
        whole := WeightInventory(checkpoint.dtype, checkpoint.quant_layout, TensorParallelGroup()),
        1,
    )
    counted = WeightInventory(checkpoint.dtype, checkpoint.quant_layout, TensorParallelGroup())
    for name, shape in whole.shapes.items():
        if ".experts." in name and len(shape) == 2:
            counted.matrix({name: Shard.whole(shape[0])}, Shard.whole(shape[1]))
    assert counted.bytes == held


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
    folder = quantize(folder, layout) if layout else folder
    alone = logits_of(load(folder, ReferenceKernels(CPU)))
    with ranks(blueprint_of(folder, tensor_parallel_size=2)) as (runner, _):
        assert_close(logits := logits_of(runner), alone, atol=1e-3, rtol=0)
        assert torch.equal(logits, logits_of(runner, [(60, 0, 0)]))


def test_gemma_rounds_its_embedding_scale_as_transformers_does(tmp_path):
    checkpoint = blueprint_of(save_family("gemma4", tmp_path, dtype=torch.bfloat16)).target
    embedding = random_model("gemma4").bfloat16().get_input_embeddings()
    ours = checkpoint.load(ReferenceKernels(CPU), TensorParallelGroup()).embedding.embed(
        ids := torch.tensor(TOKENS)
    )
    assert torch.equal(ours.bfloat16(), embedding(ids))


def test_tensors_that_published_files_carry_unread_are_no_error(tmp_path):
    wanted = logits_of(load(folder := save_family("gemma4_small", tmp_path)))
    spare = ["model.layers.4.self_attn.k_proj.weight", "mtp.fc.weight", "model.audio_tower.weight"]
    edit_tensors(folder, lambda tensors: tensors | {name: torch.ones(2) for name in spare})
    assert torch.equal(logits_of(load(folder)), wanted)


def test_yarn_in_the_older_spelling_lengthens_the_context(tmp_path):
    save_family("qwen3", tmp_path, max_position_embeddings=1024)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["rope_parameters"]
    scaling = {"type": "yarn", "factor": YARN["factor"], "original_max_position_embeddings": 1024}
    (tmp_path / "config.json").write_text(json.dumps(config | {"rope_theta": 1e4, "rope_scaling": scaling}))
    assert ResolvedConfig.resolve(EngineSettings(str(tmp_path))).target.max_model_len == 4096
    assert_close(logits_of(load(tmp_path)), expected(random_model("qwen3")), atol=1e-3, rtol=0)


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
    resolved = blueprint_of(tmp_path)
    tokenizer = resolved.target.tokenizer()
    assert (tokenizer.thinking, tokenizer.calling) == (thinking, calling)
    assert resolved.limits.end_tokens == {END, 1, 50, 106}
