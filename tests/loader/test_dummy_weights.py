"""`load_format: dummy`, on folders that have a config and a tokenizer but no weights."""

from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from typer.testing import CliRunner

from leadout import LLM, SamplingParams
from leadout.cli import app
from leadout.distributed.group import TensorParallelGroup
from leadout.distributed.shard import Shard
from leadout.engine.config import DUMMY_WEIGHTS_WARNING, EngineSettings
from leadout.errors import StartupError
from leadout.kernels.reference import ReferenceKernels
from tests.drafters import make_pair
from tests.families import FAMILIES, edit_config, save_family
from tests.models.harness import ONE_PREFILL, load, logits_of, resolve
from tests.tiny import FP8_LAYOUTS

SMALL = {"max_model_len": 64, "max_num_seqs": 1, "max_num_batched_tokens": 16, "load_format": "dummy"}
KERNELS = ReferenceKernels(torch.device("cpu"))
QUICK_FAMILIES = ("qwen3_5_moe", "gpt_oss_mxfp4")


def remove_weights(folder):
    for path in [*Path(folder).rglob("*.safetensors"), *Path(folder).rglob("*.pt")]:
        path.unlink()
    return str(folder)


@pytest.fixture
def llama(tmp_path):
    return remove_weights(save_family("llama", tmp_path))


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=[] if name in QUICK_FAMILIES else pytest.mark.slow) for name in FAMILIES],
)
def test_every_family_gives_logits_of_an_ordinary_size(tmp_path, family):
    folder = remove_weights(save_family(family, tmp_path))
    logits = logits_of(load(folder, KERNELS, load_format="dummy"), ONE_PREFILL)
    assert 0.3 < logits.std() < 4


@pytest.mark.parametrize("layout", ["block", "channel", "tensor"])
def test_a_deep_fp8_model_stays_finite_and_fp8(llama, layout):
    edit_config(llama, quantization_config=FP8_LAYOUTS[layout][0], num_hidden_layers=40, hidden_size=144)
    runner = load(llama, KERNELS, load_format="dummy")
    assert runner.loaded.model.layers[0].mlp.down_proj.matrix.data.dtype == torch.float8_e4m3fn
    assert 0.3 < logits_of(runner, ONE_PREFILL).std() < 4


def test_the_ranks_hold_shards_of_one_model(llama):
    edit_config(llama, quantization_config=FP8_LAYOUTS["block"][0], intermediate_size=256)
    checkpoint = resolve(llama, load_format="dummy").target
    rows = {"model.layers.0.mlp.down_proj.weight": Shard.whole(54)}
    x = torch.randn(3, 256, generator=torch.Generator().manual_seed(0))

    def product(group):
        inputs = group.shard(256)
        return KERNELS.linear(x[:, inputs.indices], checkpoint.weights(KERNELS, group).matrix(rows, inputs))

    halves = [product(TensorParallelGroup(rank, 2)) for rank in range(2)]
    assert_close(sum(halves), product(TensorParallelGroup()))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "family"),
    [
        ("dflash", "llama"),
        ("eagle3", "llama"),
        ("medusa", "llama"),
        ("mtp", "qwen3_5"),
        ("assistant", "gemma4"),
    ],
)
def test_every_drafter_runs_and_leaves_the_text_alone(tmp_path, kind, family):
    pair = make_pair(kind, family, tmp_path)
    remove_weights(tmp_path)
    params = SamplingParams(seed=1, max_tokens=12, ignore_eos=True)
    plain = LLM(pair.target, **SMALL).generate("Hello", params, progress=False)
    drafted = LLM(pair.target, speculative_config=pair.speculative, policy="fixed", **SMALL)
    assert drafted.generate("Hello", params, progress=False)[0].outputs[0].text == plain[0].outputs[0].text


def test_tokens_that_only_pad_the_vocabulary_do_no_harm(llama, caplog):
    edit_config(llama, vocab_size=2000)
    params = SamplingParams(seed=1, max_tokens=12, ignore_eos=True, logprobs=2)
    (completion,) = LLM(llama, **SMALL).generate("Hello", params, progress=False)
    assert max(completion.outputs[0].token_ids) > 257
    assert DUMMY_WEIGHTS_WARNING in caplog.text


def test_check_says_that_replies_are_noise(llama):
    result = CliRunner().invoke(app, ["check", llama, "--load-format", "dummy"], catch_exceptions=False)
    assert result.exit_code == 0
    assert DUMMY_WEIGHTS_WARNING in result.output


def test_a_reply_never_passes_between_dummy_and_real_weights(target):
    assert resolve(target, load_format="dummy").target_identity != resolve(target).target_identity
    assert resolve(target, load_format="dummy").pair_identity != resolve(target).pair_identity


def test_another_load_format_is_refused():
    with pytest.raises(StartupError, match="load_format must be one of auto, dummy"):
        EngineSettings("model", load_format="gguf")
