"""The files of a checkpoint: what may be in them, and what is refused."""

import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from leadout.engine.config import EngineSettings
from leadout.engine.resolved_config import ResolvedConfig
from leadout.errors import StartupError
from leadout.loader.quantization.base import concatenate_rows
from leadout.loader.tensor_files import TensorFiles
from leadout.loader.weights_mapper import WeightsMapper
from tests.families import FULL, SLIDING, edit_config, edit_tensors, save_family
from tests.models.harness import resolve
from tests.passes import TOKENS, load, logits_of

EXPERTS = "model.layers.0.mlp.experts"


def check(folder, **settings):
    """Check a checkpoint's config and tensors as start-up does, without loading it."""
    ResolvedConfig.resolve(EngineSettings(str(folder), **settings)).target.fetch_weights()


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("qwen3_moe", {"num_experts_per_tok": 6}, "cannot go to 6 of 5 experts"),
        ("qwen3_moe", {"decoder_sparse_step": 0}, "config.json .* is invalid"),
        ("qwen3", {"num_key_value_heads": 0}, "not a valid shape"),
        ("qwen3", {"vocab_size": -1}, "vocab_size"),
        ("qwen2", {"sliding_window": -3}, "sliding_window"),
        ("qwen2", {"architectures": ["Qwen3ForCausalLM"]}, "holds .*k_proj.bias.*no place"),
        ("qwen2", {"architectures": ["Gemma4ForCausalLM"]}, "config.json .* is invalid"),
        ("qwen3_5_text", {"linear_num_key_heads": 4}, "key heads that divide the value heads"),
        ("qwen3_5_text", {"linear_conv_kernel_dim": 3}, r"conv1d.weight is \(68, 1, 4\)"),
        ("qwen3_5_text", {"layer_types": [FULL, SLIDING, FULL]}, "layer_types"),
        ("gemma4_moe", {"moe_intermediate_size": 20}, r"expert's part of .*gate_up_proj is \(22, 54\)"),
        ("gemma4_moe", {"use_bidirectional_attention": "all"}, "does not generate text"),
        ("gemma4_small", {"num_kv_shared_layers": 4}, "no keys and values to share"),
        ("gemma4_small", {"num_kv_shared_layers": 5, "use_double_wide_mlp": False}, "keeps no keys"),
        ("gemma4_small", {"vocab_size_per_layer_input": 9}, "less than vocab_size"),
        ("gpt_oss", {"swiglu_limit": 6.0}, "swiglu_limit is 6.0"),
    ],
)
def test_a_config_that_does_not_suit(tmp_path, family, change, message):
    edit_config(save_family(family, tmp_path), **change)
    with pytest.raises(StartupError, match=message):
        check(tmp_path)


@pytest.mark.parametrize(
    ("family", "name", "change", "message"),
    [
        ("gemma4_moe", "model.layers.1.layer_scalar", None, "lacks 1 .*layers.1.layer_scalar"),
        ("gemma4_moe", "model.layers.0.experts.down_proj", lambda t: t[:4], "lacks 1 .*experts.4.down_proj"),
        ("gemma4_moe", "model.layers.0.experts.down_proj", lambda t: t.repeat(2, 1, 1), "holds .*no place"),
        ("gemma4_moe", "model.layers.0.experts.down_proj", lambda t: t[0], "holds .*no place"),
        ("qwen3_moe", f"{EXPERTS}.3.up_proj.weight", None, "lacks 1 .*experts.3.up_proj"),
        ("gpt_oss", "model.layers.0.self_attn.sinks", torch.Tensor.long, "stores .*sinks as I64"),
        ("gpt_oss_mxfp4", f"{EXPERTS}.down_proj_scales", None, "as MXFP4, but it has no scales"),
        ("gpt_oss_mxfp4", f"{EXPERTS}.down_proj_scales", torch.Tensor.float, "not a byte for each block"),
        ("gpt_oss_mxfp4", f"{EXPERTS}.down_proj_blocks", lambda t: t[:, :, :2], r"_blocks is \(64, 64\)"),
    ],
)
def test_a_tensor_that_is_missing_or_misshapen(tmp_path, family, name, change, message):
    def edit(tensors):
        old = tensors.pop(name)
        if change is not None:
            tensors[name] = change(old)
        return tensors

    edit_tensors(save_family(family, tmp_path), edit)
    with pytest.raises(StartupError, match=message):
        check(tmp_path)


@pytest.mark.parametrize("index", ["{}", '{"weight_map": []}', '{"weight_map": {"a": 3}}'])
def test_an_index_that_names_no_files(tmp_path, index):
    save_family("llama", tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text(index)
    with pytest.raises(StartupError, match="has no weight_map"):
        check(tmp_path)


def save_fused_fp8(folder, projection, outputs, scale_rows, bias=False):
    """Save one fused FP8 projection of two experts, and return the file's path."""
    name = f"experts.{projection}_proj"
    tensors = {
        name: torch.zeros(2, outputs, 8).to(torch.float8_e4m3fn),
        f"{name}_scale_inv": torch.ones(2, scale_rows, 1),
    }
    if bias:
        tensors[f"{name}_bias"] = torch.zeros(2, outputs)
    path = folder / "model.safetensors"
    save_file(tensors, path)
    return path


@pytest.mark.parametrize(("outputs", "scale_rows"), [(400, 4), (1408, 11), (128, 1)])
def test_scales_that_straddle_gate_and_up_are_refused(tmp_path, outputs, scale_rows):
    with pytest.raises(StartupError, match="do not divide between gate and up"):
        TensorFiles([save_fused_fp8(tmp_path, "gate_up", outputs, scale_rows)])


@pytest.mark.parametrize(
    ("projection", "outputs", "scale_rows"),
    [("gate_up", 1536, 12), ("gate_up", 1408, 1408), ("down", 1408, 11)],
)
def test_scales_that_each_cover_one_projection_are_accepted(tmp_path, projection, outputs, scale_rows):
    TensorFiles([save_fused_fp8(tmp_path, projection, outputs, scale_rows)])


@pytest.mark.parametrize("projection", ["gate_up", "down"])
def test_fp8_experts_of_gpt_oss_are_refused(tmp_path, projection):
    with pytest.raises(StartupError, match="not supported for gpt-oss's experts"):
        TensorFiles([save_fused_fp8(tmp_path, projection, 256, 2, bias=True)])


def test_ranks_that_would_cut_an_mxfp4_block_are_refused(tmp_path):
    with pytest.raises(StartupError, match=r"tensor_parallel_size 6 .*MXFP4 scales cover 32"):
        check(save_family("gpt_oss_mxfp4", tmp_path), tensor_parallel_size=6)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_serves_where_there_is_no_safetensors_file(tmp_path, zipped):
    expected = logits_of(load(save_family("qwen2", tmp_path)))
    path = tmp_path / "pytorch_model.bin"
    torch.save(load_file(tmp_path / "model.safetensors"), path, _use_new_zipfile_serialization=zipped)
    (tmp_path / "model.safetensors").unlink()
    assert torch.equal(logits_of(load(str(tmp_path))), expected)

    whole = path.read_bytes()
    for kept in 0, 50, len(whole) // 2, len(whole) - 30:
        path.write_bytes(whole[:kept])
        with pytest.raises(StartupError, match=r"pytorch_model\.bin is truncated"):
            check(tmp_path)


def test_a_pickle_never_runs_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    path = tmp_path / "medusa_lm_head.pt"
    cases = [({"a": MakesAFolder()}, "could run its code"), ([torch.ones(1)], "named tensors")]
    for content, message in cases:
        torch.save(content, path)
        with pytest.raises(StartupError, match=message):
            TensorFiles([path])
    assert not (tmp_path / "made").exists()


def test_a_weights_mapper_renames_and_skips_tensors(tmp_path):
    tensors = {
        "midlayer.weight": torch.ones(2, 3),
        "d2t": torch.arange(4),
        "model.language_model.a": torch.ones(1),
    }
    path = tmp_path / "model.safetensors"
    save_file(tensors, path)
    files = TensorFiles([path], WeightsMapper({"midlayer.": "layers.0."}, skip_prefixes=("model.",)))
    assert files.shapes == {"layers.0.weight": (2, 3), "d2t": (4,), "model.a": (1,)}
    files.check({"layers.0.weight": (2, 3), "d2t": (4,)}, integers={"d2t"})
    assert files.read("d2t").tolist() == [0, 1, 2, 3]
    with pytest.raises(StartupError, match="holds d2t"):
        files.check({"layers.0.weight": (2, 3)})
    with pytest.raises(StartupError, match="are the same tensor"):
        TensorFiles([path], WeightsMapper({"midlayer.weight": "d2t"}))


def test_a_head_that_is_said_to_be_tied_is_used_if_it_differs_in_any_row(tmp_path, caplog):
    def store_head(change):
        edit_tensors(tmp_path, lambda old: old | {"lm_head.weight": change(old["model.embed_tokens.weight"])})

    edit_config(save_family("qwen3", tmp_path), tie_word_embeddings=True)
    for same in torch.clone, torch.Tensor.bfloat16:
        store_head(same)
        model = load(str(tmp_path)).loaded.model
        assert model.head is model.embedding

    store_head(lambda rows: rows.index_fill(0, torch.tensor([1, 2, 255]), 0.5))
    expected = AutoModelForCausalLM.from_pretrained(tmp_path)(torch.tensor([TOKENS])).logits[0]
    assert_close(logits_of(load(str(tmp_path))), expected.detach(), atol=1e-3, rtol=0)
    assert "the stored head differs" in caplog.text

    store_head(lambda rows: rows[:5].clone())
    with pytest.raises(StartupError, match=r"lm_head.weight is \(5, 54\)"):
        check(tmp_path)


def test_the_embedding_and_lm_head_need_only_their_own_files(tmp_path):
    all_weights = Path(save_family("qwen3", tmp_path), "model.safetensors")
    tensors = load_file(all_weights)
    embeddings = {name: tensors[name].clone() for name in ("model.embed_tokens.weight", "lm_head.weight")}
    save_file(embeddings | {"lm_head.activation_scale": torch.ones(())}, tmp_path / "present.safetensors")
    weight_map = dict.fromkeys(tensors, "absent.safetensors")
    weight_map |= dict.fromkeys(embeddings, "present.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    all_weights.unlink()

    target = ResolvedConfig.resolve(EngineSettings(str(tmp_path))).target
    assert target.embeddings_only().fetch_weights().shapes.keys() >= embeddings.keys()
    with pytest.raises(StartupError, match=r"has no absent\.safetensors"):
        target.fetch_weights()


def test_a_model_that_attends_both_ways_is_refused(tmp_path):
    folder = save_family("llama", tmp_path)
    edit_config(folder, is_causal=False)
    with pytest.raises(StartupError, match="sets is_causal to false"):
        resolve(folder)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.int32])
def test_large_shards_are_joined_as_small_ones_are(dtype):
    whole = torch.randint(0, 16, (3000, 2048), generator=torch.Generator().manual_seed(0)).to(dtype)
    columns = whole[:, 100:1900]  # as a rank has them
    joined = concatenate_rows(list(columns.split(1100)))
    assert joined.dtype == dtype
    assert joined.is_contiguous()
    assert torch.equal(joined.float(), columns.float())
