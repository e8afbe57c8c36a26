"""GGUF files: against the models that llama.cpp converted, and against the `gguf` package's dequantizer."""

import json
import struct
import tracemalloc
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType, dequantize
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from leadout import LLM, StartupError
from leadout.distributed.shard import Shard
from leadout.engine.config import EngineSettings
from leadout.engine.resolved_config import ResolvedConfig
from leadout.kernels.cpu import CpuKernels
from leadout.kernels.reference import ReferenceKernels
from leadout.loader.gguf.header import QUANTIZED_TYPES, HeaderFile, read_header
from leadout.loader.hub import Source
from leadout.loader.quantization.base import Stack
from leadout.loader.quantization.ggml import GgmlFormat
from leadout.loader.tensor_files import TensorFiles
from tests import passes
from tests.engine.test_same_text import GREEDY, PROMPTS, SEEDED, tokens
from tests.loader.gguf_files import (
    SAMPLES,
    SOURCES,
    as_float32,
    quantizing,
    random_blocks,
    rewrite,
    save_source,
    source_model,
)
from tests.models.harness import ONE_PREFILL, load, logits_of, oracle_logits, resolve
from tests.tiny import TEMPLATE

LLAMA = SAMPLES / "llama.gguf"
REFERENCE = ReferenceKernels(torch.device("cpu"))
MIXTURE = ("Q4_0", "Q4_0", "Q5_1", "Q8_0", "BF16", "Q4_1", "Q5_0")


@pytest.fixture(autouse=True)
def cache_of_its_own(tmp_path_factory, monkeypatch):
    monkeypatch.setattr("leadout.loader.derived_folder.cache_home", tmp_path_factory.getbasetemp)


@pytest.mark.parametrize("name", SOURCES)
def test_a_converted_model_gives_the_logits_of_its_source(name):
    logits = logits_of(load(SAMPLES / f"{name}.gguf", dtype="float32"))
    assert_close(logits, oracle_logits(source_model(name)), atol=2e-3, rtol=0)


def test_an_mtp_head_comes_back_as_it_was_saved(tmp_path):
    source = TensorFiles([Path(save_source("qwen35moe", tmp_path), "model.safetensors")])
    converted = TensorFiles([SAMPLES / "qwen35moe.gguf"])
    assert "mtp.layers.0.mlp.experts.2.up_proj.weight" in converted.shapes
    assert converted.shapes == source.shapes
    for name in source.shapes:
        assert_close(converted.read(name).float(), source.read(name).float(), atol=1e-6, rtol=1e-6)


@given(st.sampled_from(QUANTIZED_TYPES), st.integers(0, 23), st.integers(1, 24), st.integers(0, 99))
def test_any_shard_of_any_type_has_the_dequantizers_values(type_name, first_block, num_blocks, seed):
    stored = random_blocks(type_name, 5, 768, seed)
    inputs = Shard(768, 32 * first_block, min(32 * (first_block + num_blocks), 768))
    tensors = SimpleNamespace(read=lambda name, rows: torch.from_numpy(stored)[rows])
    stack = Stack([[("weight", Shard(5, 1, 4))]], inputs, has_experts=False)
    expected = dequantize(stored, GGMLQuantizationType[type_name])[1:4, inputs.indices]
    weight_format = GgmlFormat.named(type_name)
    assert np.array_equal(weight_format.read(tensors, stack).dequantize(), expected)

    kernels = CpuKernels()
    packed = kernels.pack_integer([weight_format.read(tensors, stack)])
    assert_close(kernels.embed(torch.arange(3), packed).numpy(), expected, atol=1e-7, rtol=1e-6)


@pytest.mark.parametrize("type_name", QUANTIZED_TYPES)
def test_a_type_takes_at_most_3_percent_more_memory_than_in_the_file(type_name):
    held = GgmlFormat.named(type_name).size_bytes(Shard.whole(1), Shard.whole(4096))
    assert 1 <= held / random_blocks(type_name, 1, 4096).nbytes < 1.03


@pytest.mark.parametrize("name", ["llama", "qwen3moe", "qwen35moe"])
def test_a_mixture_of_types_gives_the_logits_of_its_dequantized_copy(tmp_path, name):
    quantized = rewrite(SAMPLES / f"{name}.gguf", tmp_path / "quantized.gguf", change=quantizing(*MIXTURE))
    expected = logits_of(load(rewrite(quantized, tmp_path / "wide.gguf", change=as_float32)))
    assert_close(logits_of(load(quantized, REFERENCE, dtype="float32")), expected, atol=2e-3, rtol=0)

    runner = load(quantized)
    logits = logits_of(runner)
    assert torch.equal(logits, logits_of(runner, ONE_PREFILL))
    assert (logits - expected).abs().median() < 0.03 * expected.std()


def test_two_ranks_give_one_ranks_logits(tmp_path):
    def change(name, values):  # the MLP's 32 inputs could not be cut in two
        return as_float32(name, values) if "ffn_down" in name else quantizing("Q5_1")(name, values)

    path = rewrite(SAMPLES / "qwen35.gguf", tmp_path / "model.gguf", change=change)
    settings = EngineSettings(path, tensor_parallel_size=2, max_model_len=64, max_num_seqs=2, dtype="float32")
    with passes.ranks(ResolvedConfig.resolve(settings)) as (runner, _):
        expected = passes.logits_of(passes.load(path, REFERENCE, dtype="float32"))
        assert_close(passes.logits_of(runner), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("name", "method"), [("llama", "draft_model"), ("qwen35", "mtp")])
def test_a_drafter_from_a_gguf_file_changes_no_token(tmp_path, name, method):
    target = rewrite(SAMPLES / f"{name}.gguf", tmp_path / "target.gguf", change=quantizing("Q8_0", "Q5_1"))
    speculative_config = {"method": method}
    if method == "draft_model":
        speculative_config["model"] = rewrite(LLAMA, tmp_path / "drafter.gguf", change=quantizing("Q4_0"))
    speculating = LLM(target, speculative_config=speculative_config, max_model_len=256)
    for params in GREEDY, SEEDED:
        replies = speculating.generate(PROMPTS, replace(params, block_size=3))
        assert tokens(replies) == tokens(speculating.generate(PROMPTS, replace(params, block_size=0)))
        assert sum(reply.speculation.drafted for reply in replies) > 0


def test_a_split_file_is_found_from_any_part_or_by_its_type(tmp_path):
    rewrite(LLAMA, tmp_path / "tiny-BF16.gguf", split_max_tensors=12)
    rewrite(LLAMA, tmp_path / "tiny-F16.gguf")
    rewrite(LLAMA, tmp_path / "mmproj-F16.gguf")
    first, second, third = sorted(tmp_path.glob("tiny-BF16-*"))
    source = Source.resolve(str(second), None)
    assert source == Source.resolve(f"{tmp_path}:bf16", None)
    assert source.weight_files() == [first, second, third]
    assert Source.resolve(f"{tmp_path}:F16", None).name == str(tmp_path / "tiny-F16.gguf")
    assert torch.equal(logits_of(load(second)), logits_of(load(LLAMA)))

    with pytest.raises(StartupError, match=r"several GGUF models.*tiny-BF16-00001-of-00003.gguf, tiny-F16"):
        Source.resolve(str(tmp_path), None)
    with pytest.raises(StartupError, match="no GGUF model for Q4_K_M"):
        Source.resolve(f"{tmp_path}:Q4_K_M", None)
    third.unlink()
    with pytest.raises(StartupError, match=r"00003-of-00003.gguf cannot be read"):
        resolve(first)
    with pytest.raises(StartupError, match="is one of 3 parts"):
        resolve(first.rename(tmp_path / "renamed.gguf"))


def test_the_template_the_end_tokens_and_the_sampling_defaults_are_the_files(tmp_path):
    metadata = {"tokenizer.ggml.eot_token_id": 9, "general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    resolved = resolve(rewrite(LLAMA, tmp_path / "model.gguf", metadata))
    assert resolved.target.tokenizer().template == TEMPLATE
    assert resolved.limits.end_tokens == {0, 9}
    assert resolved.target.generation_config()["temperature"] == 0.6
    assert resolved.target.generation_config()["top_k"] == 20


def test_a_file_that_is_replaced_is_read_again(tmp_path):
    path = rewrite(LLAMA, tmp_path / "model.gguf")
    before = resolve(path).with_fingerprint()
    rewrite(LLAMA, path, {"llama.context_length": 999})
    assert (
        json.loads((Source.resolve(path, None).folder() / "config.json").read_text())[
            "max_position_embeddings"
        ]
        == 999
    )
    assert resolve(path).with_fingerprint().target_identity != before.target_identity


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"general.architecture": "mamba"}, "architecture mamba.*llama, mistral3, qwen2"),
        ({"general.type": "adapter"}, "GGUF adapter file"),
        ({"llama.expert_count": 8}, "sets expert_count to 8"),
        ({"llama.attention.causal": False}, "sets attention.causal"),
        ({"llama.attention.temperature_scale": 0.1}, "sets attention.temperature_scale"),
        ({"llama.rope.scaling.type": "longrope"}, "sets rope.scaling.type"),
        ({"llama.attention.head_count_kv": [2, 1]}, r"sets attention.head_count_kv to \[2, 1\]"),
        ({"llama.block_count": 10**9}, "sets block_count"),
        ({"llama.embedding_length": None}, "lacks embedding_length"),
        ({"llama.feed_forward_length": 64}, r"ffn_gate.weight is \(32, 32\)"),
        ({"prism.hadamard.version": 1}, "sets prism.hadamard.version"),
        ({"tokenizer.ggml.pre": "unheard-of"}, "pre-tokenizer unheard-of"),
        ({"tokenizer.ggml.model": "rwkv"}, "tokenizer of the kind rwkv"),
        ({"tokenizer.ggml.eos_token_id": 9999}, "metadata .* is invalid"),
    ],
)
def test_metadata_that_cannot_be_honoured_is_refused(tmp_path, metadata, message):
    with pytest.raises(StartupError, match=message):
        resolve(rewrite(LLAMA, tmp_path / "model.gguf", metadata)).target.fetch_weights()


def test_a_type_that_we_lack_is_named(tmp_path):
    def to_mxfp4(name, values):
        return quantizing("MXFP4" if "ffn_up" in name else "Q8_0")(name, values)

    with pytest.raises(StartupError, match=r"of type MXFP4\. leadout reads .*Q4_K_M"):
        resolve(rewrite(LLAMA, tmp_path / "model.gguf", change=to_mxfp4))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a GGUF file"),
        (b"<!DOCTYPE html>", "not a GGUF file"),
        (LLAMA.read_bytes()[:900], "ends within its header"),
        (LLAMA.read_bytes()[:-100], "is truncated: it has .* Download it again"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**62, 0) + bytes(99), "claims 4,611,686,018,427,387,904 tensors"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, 2**62) + bytes(99), "claims .* metadata entries"),
        (b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 2**63) + bytes(99), "claims .* bytes"),
        (b"GGUF" + struct.pack("<IQQQsIIQ", 3, 0, 1, 1, b"k", 9, 8, 2**40), "claims .* items in an array"),
        (b"GGUF" + struct.pack("<IQQQsIIQ", 3, 0, 1, 1, b"k", 9, 9, 1) + bytes(99), "damaged"),
    ],
    ids=range(9),
)
def test_a_damaged_file_is_refused_in_bounded_memory(tmp_path, content, message):
    path = tmp_path / "model.gguf"
    path.write_bytes(content)
    tracemalloc.start()
    with pytest.raises(StartupError, match=message):
        read_header([HeaderFile.whole(path)])
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 1 << 20


@given(st.dictionaries(st.integers(0, 8000), st.integers(0, 255), min_size=1, max_size=3))
def test_a_header_with_any_bytes_changed_is_read_or_refused(tmp_path_factory, changes):
    content = bytearray(LLAMA.read_bytes())
    for offset, value in changes.items():
        content[offset] = value
    path = tmp_path_factory.mktemp("mangled") / "model.gguf"
    path.write_bytes(content)
    with suppress(StartupError):
        assert (Source.resolve(str(path), None).folder() / "tokenizer.json").is_file()
