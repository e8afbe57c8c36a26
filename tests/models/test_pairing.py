"""A drafter's method and block size are inferred, and one that does not suit its target is refused."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from leadout import LLM
from leadout.config import Config
from leadout.errors import StartupError
from tests.drafters import make_pair
from tests.families import edit_config, edit_tensors, save_family

# The family of the target that each kind of drafter is made for.
TARGETS = {"dflash": "llama", "eagle3": "llama", "medusa": "llama", "mtp": "qwen3_5", "assistant": "gemma4"}
TARGETS |= {"dflash2": "llama", "dspark": "llama"}


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return {kind: make_pair(kind, family, tmp_path_factory.mktemp(kind)) for kind, family in TARGETS.items()}


@pytest.mark.parametrize(
    ("kind", "method", "block_size"),
    [
        ("dflash", "dflash", 7),
        ("dflash2", "dflash", 7),
        ("dspark", "dspark", 4),
        ("eagle3", "eagle3", 8),
        ("medusa", "medusa", 2),
        ("assistant", "mtp", 8),
    ],
)
def test_a_config_need_only_name_the_drafter(pairs, kind, method, block_size):
    target, speculative, _ = pairs[kind]
    named = {"model": target, "speculative_config": {"model": speculative["model"]}}
    from_file = Config.parse(named)
    from_flags = Config.load(None, named)  # which override the default pair
    for config in from_file, from_flags:
        found = config.settings.speculative_config
        assert (found.method, found.num_speculative_tokens) == (method, block_size)
        assert "Drafter" not in config.deployments


@pytest.mark.parametrize("kind", ["dflash", "eagle3", "medusa", "assistant"])
@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ({"hidden_size": 48}, "hidden size is 54, and this one's is 48"),
        ({"vocab_size": 300}, "vocabulary is 257"),
    ],
)
def test_a_drafter_made_for_another_target(pairs, tmp_path, kind, shape, cause):
    with pytest.raises(StartupError, match=f"cannot draft for .*{cause}"):
        LLM(save_family(TARGETS[kind], tmp_path, **shape), speculative_config=pairs[kind].speculative)


def truncate(folder):
    """Cut the end off a checkpoint's one weight file."""
    (path,) = [path for path in Path(folder).iterdir() if path.suffix in (".safetensors", ".pt")]
    path.write_bytes(path.read_bytes()[:-40])


def configured(**changes):
    """A function that sets these keys in a checkpoint's config.json."""
    return lambda folder: edit_config(folder, **changes)


def with_tensors(**changes):
    """A function that sets these tensors in a checkpoint, or removes those that are None."""

    def change(tensors):
        return {name: tensor for name, tensor in (tensors | changes).items() if tensor is not None}

    return lambda folder: edit_tensors(folder, change)


def another_window(folder):
    text = json.loads(Path(folder, "config.json").read_text())["text_config"]
    edit_config(folder, text_config=text | {"sliding_window": 9})


@pytest.mark.parametrize(
    ("kind", "damage", "settings", "cause"),
    [
        ("dflash", configured(num_target_layers=36), {}, "number of layers is 36, and this one's is 2"),
        ("dflash", configured(), {"num_speculative_tokens": 8}, "trained for 7 draft tokens"),
        ("dflash", configured(), {"method": "eagle3"}, "method is eagle3, but .* is for dflash"),
        ("dflash", configured(), {"method": "draft_model"}, "is for dflash"),
        ("dflash", configured(), {"draft_tensor_parallel_size": 2}, "needs a draft_model"),
        ("dflash", configured(block_size="16"), {}, "block_size '16'"),
        ("dflash", configured(dflash_config={"mask_token_id": 257}), {}, "mask_token_id is 257"),
        (
            "dflash",
            configured(dflash_config={"mask_token_id": 1, "target_layer_ids": [2]}),
            {},
            "reads layers",
        ),
        ("dflash", configured(architectures=["DFlash2DraftModel"]), {}, "its conv_kernel_size is None"),
        (
            "dflash",
            configured(architectures=["Qwen3DSparkModel"]),
            {"method": "dflash"},
            "method is dflash, but .* is for dspark",
        ),
        ("dflash", configured(attention_sink_bias=True), {}, "sets attention_sink_bias"),
        ("dflash", configured(sliding_window=None), {}, "has sliding layers, and its sliding_window is None"),
        ("dflash2", with_tensors(**{"candidate_selector.hidden_projection.weight": None}), {}, "lacks 1"),
        ("dspark", configured(markov_head_type="rnn"), {}, "markov_head_type is rnn"),
        ("dspark", configured(speculators_model_type="dspine"), {}, "speculators layout for dspine"),
        ("dflash", with_tensors(**{"fc.weight": None}), {}, "lacks 1 of its tensors, such as fc.weight"),
        ("dflash", with_tensors(**{"embed_tokens.weight": torch.ones(2)}), {}, "holds embed_tokens.weight"),
        ("dflash", truncate, {}, "truncated"),
        ("eagle3", configured(eagle_aux_hidden_state_layer_ids=[2, 18, 33]), {}, "the target has 2"),
        ("eagle3", configured(eagle_aux_hidden_state_layer_ids="all"), {}, "should be a list of integers"),
        ("eagle3", configured(transformer_layer_config=[1]), {}, "config.json is invalid"),
        ("eagle3", configured(speculators_model_type="eagle"), {}, "speculators layout for eagle"),
        ("eagle3", with_tensors(d2t=None), {}, "such as d2t"),
        ("eagle3", with_tensors(d2t=torch.full([100], 200)), {}, "d2t leads outside"),
        ("medusa", configured(), {"num_speculative_tokens": 6}, "it has 5 heads"),
        ("medusa", configured(), {"placement": "shared"}, "medusa runs inline"),
        ("medusa", truncate, {}, "truncated"),
        (
            "assistant",
            another_window,
            {},
            r"sliding_attention .* is \(2, 10, 9\), and this one's is \(2, 10, 20\)",
        ),
    ],
)
def test_the_mismatch_is_named(pairs, tmp_path, kind, damage, settings, cause):
    target, speculative, _ = pairs[kind]
    copy = shutil.copytree(speculative["model"], tmp_path / "drafter")
    damage(copy)
    with pytest.raises(StartupError, match=cause):
        LLM(target, speculative_config=speculative | {"model": copy} | settings)


def test_mtp_needs_a_target_that_has_it(pairs, tmp_path):
    with pytest.raises(StartupError, match="has no MTP head"):
        LLM(pairs["dflash"].target, speculative_config={"method": "mtp"})
    with pytest.raises(StartupError, match="it assists Gemma 4, and the target is llama"):
        LLM(pairs["dflash"].target, speculative_config=pairs["assistant"].speculative)
    copy = shutil.copytree(pairs["mtp"].target, tmp_path / "copy")
    with_tensors(**{"mtp.norm.weight": None})(copy)
    with pytest.raises(StartupError, match=r"such as mtp\.norm\.weight"):
        LLM(copy, speculative_config={"method": "mtp"})
