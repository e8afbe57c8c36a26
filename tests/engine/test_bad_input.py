"""A bad config, file, setting or prompt is refused with a message that names the cause."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from leadout import LLM, LeadoutError, SamplingParams
from leadout.engine.config import SpeculativeSettings
from leadout.engine.worker import memory_budget as memory
from tests.tiny import byte_tokenizer, compressed_tensors, random_llama, save


@pytest.fixture
def folder(target, tmp_path):
    """A copy of the target's checkpoint, for a test to damage."""
    return Path(shutil.copytree(target, tmp_path / "model"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architectures": ["MambaForCausalLM"]}, "architecture MambaForCausalLM.*supports LlamaForCausalLM"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantized with hqq.*FP8"),
        ({"quantization_config": {"load_in_4bit": True}}, "does not name"),
        (
            {"quantization_config": {"quant_method": "fp8", "weight_block_size": [1, 32]}},
            r"blocks of \[1, 32",
        ),
        ({"quantization_config": compressed_tensors("group", num_bits=4)}, "float4 by group"),
        ({"quantization_config": compressed_tensors("block", block_structure=[64, 64])}, r"blocks of \[64"),
        ({"num_hidden_layers": 3}, "lacks 9 of its tensors, such as model.layers.2"),
        ({"num_hidden_layers": 1}, "holds model.layers.1.*no place"),
        ({"intermediate_size": 80}, r"is \(75, 54\), but config.json implies \(80, 54\)"),
        ({"num_key_value_heads": 4}, "KV heads must divide"),
        ({"hidden_act": "gelu"}, "activation gelu"),
        ({"hidden_size": "wide"}, "config.json .* is invalid"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "type dynamic"),
        ({"num_hidden_layers": 40, "intermediate_size": 10**9}, "does not fit in memory.*smaller model"),
    ],
)
def test_a_config_that_cannot_be_served(folder, change, message):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(LeadoutError, match=message):
        LLM(folder)


@pytest.mark.parametrize(
    ("name", "kept_bytes", "message"),
    [
        ("model.safetensors", 5000, "truncated"),
        ("config.json", 20, "config.json cannot be read as JSON"),
        ("tokenizer.json", 50, "tokenizer .* cannot be read"),
        ("model.safetensors", None, "has no model.safetensors"),
        ("config.json", None, "has no config.json"),
        ("tokenizer.json", None, "has no tokenizer"),
    ],
)
def test_a_damaged_or_missing_file(folder, name, kept_bytes, message):
    path = folder / name
    if kept_bytes is None:
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:kept_bytes])
    with pytest.raises(LeadoutError, match=message):
        LLM(folder)


def test_integer_weights_are_refused(folder):
    tensors = load_file(folder / "model.safetensors")
    save_file({name: tensor.to(torch.int8) for name, tensor in tensors.items()}, folder / "model.safetensors")
    with pytest.raises(LeadoutError, match="as I8"):
        LLM(folder)


@pytest.mark.parametrize(
    ("stored_as", "scales", "message"),
    [
        (torch.float8_e4m3fn, None, "up_proj.weight as FP8, but it has no scales"),
        (torch.float8_e4m3fn, torch.ones(75, 2), r"weight_scale is \(75, 2\).*weight that is \(75, 54\)"),
        (torch.float8_e4m3fn, torch.ones(75, 1, dtype=torch.uint8), "of U8"),
        (torch.float8_e5m2, torch.ones(1), "as F8_E5M2"),
        (torch.bfloat16, torch.ones(1), "weight_scale, for which its config.json has no place"),
    ],
)
def test_fp8_weights_and_scales_that_do_not_match(folder, stored_as, scales, message):
    name = "model.layers.0.mlp.up_proj.weight"
    tensors = load_file(folder / "model.safetensors")
    tensors[name] = tensors[name].to(stored_as)
    if scales is not None:
        tensors[f"{name}_scale"] = scales
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(LeadoutError, match=message):
        LLM(folder)


def test_a_drafter_that_cannot_be_sharded_over_its_ranks(target, drafter):
    with pytest.raises(LeadoutError, match=r"^draft_tensor_parallel_size 3 does not suit .*drafter"):
        LLM(target, speculative_config={"model": drafter, "draft_tensor_parallel_size": 3})


def test_a_drafter_with_no_speculative_tokens_is_not_even_looked_for(target):
    unused = {"model": "./missing", "num_speculative_tokens": 0}
    (reply,) = LLM(target, speculative_config=unused).generate("a", SamplingParams(ignore_eos=True))
    assert len(reply.token_ids) == 16
    assert not SpeculativeSettings(**unused).in_own_actor


def test_a_drafter_with_another_tokenizer(target, tmp_path):
    drafter = save(random_llama(), tmp_path, byte_tokenizer(reverse=True))
    with pytest.raises(LeadoutError, match=r"another tokenizer.*token 1 is"):
        LLM(target, speculative_config={"model": drafter})


def test_a_context_that_does_not_fit_names_the_one_that_would(target, monkeypatch):
    monkeypatch.setattr(memory, "available_memory", lambda: memory.WORKING_BYTES + 300_000)
    with pytest.raises(LeadoutError, match=r"Set max_model_len to (\d+)") as refusal:
        LLM(target)
    fitting = int(str(refusal.value).split()[-3])
    (reply,) = LLM(target, max_model_len=fitting).generate(
        [[1] * (fitting - 2)], SamplingParams(ignore_eos=True)
    )
    assert len(reply.token_ids) == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_model_len": 5000}, "allows 4096"),
        ({"kv_cache_memory_bytes": 10_000}, "holds 48 tokens"),
        ({"max_num_seqs": 0}, "max_num_seqs must be at least 1"),
        ({"max_model_length": 1}, "max_model_length"),
        ({"dtype": "int8"}, "dtype must be one of"),
        ({"kv_cache_dtype": "int8"}, "kv_cache_dtype must be one of auto, fp8"),
        ({"tensor_parallel_size": 0}, "tensor_parallel_size must be at least 1"),
        (
            {"tensor_parallel_size": 4},
            "^tensor_parallel_size 4 .*6 heads with 2 KV heads.*Choose from 1, 2, 6",
        ),
        ({"tensor_parallel_size": 2}, "2 ranks, and leadout.LLM runs only one. Use `leadout serve`"),
        ({"speculative_config": {"method": "ngram", "draft_tensor_parallel_size": 2}}, "needs a draft_model"),
        ({"policy": "eager"}, "policy must be one of"),
        ({"speculative_config": {"method": "draft_model"}}, "model is needed"),
        (
            {"speculative_config": {"method": "ngram", "prompt_lookup_min": 4, "prompt_lookup_max": 2}},
            "is above",
        ),
    ],
)
def test_a_bad_setting(target, settings, message):
    with pytest.raises(LeadoutError, match=message):
        LLM(target, **settings)


def test_a_bad_prompt_leaves_the_engine_usable(target):
    llm = LLM(target, max_model_len=32)
    for prompt, message in (
        ("", "empty"),
        ([257], "0 to 256"),
        ([-1], "0 to 256"),
        ("x" * 32, "32"),
        ("\ud800", "sur"),
    ):
        with pytest.raises(LeadoutError, match=message):
            llm.generate(["fine", prompt])
    assert len(llm.generate("fine", SamplingParams(max_tokens=3, ignore_eos=True))[0].token_ids) == 3


@pytest.mark.parametrize(
    "params", [{"top_k": 1.5}, {"temperature": "hot"}, {"n": None}, {"stop": [1]}, {"stop": 1}, {"seed": 0.5}]
)
def test_sampling_params_of_the_wrong_type(params):
    with pytest.raises(LeadoutError, match=f"{next(iter(params))} must be"):
        SamplingParams(**params)
