"""`leadout check`, on folders that have the shapes of real models and no weights."""

import json
import re
import shutil

import pytest
import ray
import yaml
from ray.serve.schema import ServeDeploySchema
from typer.testing import CliRunner

from leadout.cli import app
from leadout.errors import StartupError
from tests.configs import EXAMPLES
from tests.real_sizes import CONFIGS
from tests.serving import write_config
from tests.tiny import byte_tokenizer

FP8 = {
    "quant_method": "compressed-tensors",
    "config_groups": {"group_0": {"weights": {"type": "float", "num_bits": 8, "strategy": "channel"}}},
    "ignore": ["lm_head"],
}
# The hidden size, intermediate size, layers and heads of Llama 3.
SHAPES = {"70B": (8192, 28672, 80, 64), "8B": (4096, 14336, 32, 32), "1B": (2048, 8192, 16, 32)}


def check(file, *flags):
    result = CliRunner().invoke(app, ["check", str(file), *flags], catch_exceptions=False)
    assert result.exit_code == 0
    assert not ray.is_initialized()
    return result.output


@pytest.fixture
def example(tmp_path):
    """Return a function that copies an example, with local stand-ins in place of its models."""

    def write_stand_in(match):
        name = match[1]
        (size,) = re.findall(r"(\d+B)-", name)
        keys = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
        config = dict(zip(keys, SHAPES[size], strict=True)) | {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "dtype": "bfloat16",
            "num_key_value_heads": 8,
            "vocab_size": 128256,
            "max_position_embeddings": 131072,
            "tie_word_embeddings": size == "1B",
        }
        if "FP8" in name:
            config["quantization_config"] = FP8
        byte_tokenizer().save_pretrained(tmp_path / size)
        (tmp_path / size / "config.json").write_text(json.dumps(config))
        return f" model: {tmp_path / size}"

    def example(name):
        text = (EXAMPLES / name).read_text()
        ServeDeploySchema.model_validate(yaml.safe_load(text))
        (tmp_path / name).write_text(re.sub(r" model: (\S+)", write_stand_in, text))
        return tmp_path / name

    return example


def test_the_examples_fit_their_gpus(example):
    output = check(example("one_gpu.yaml"), "--gpu-memory", "24")
    assert "GPUs: 1 at first, 1 at most" in output
    assert "8B: 16.06 GB of weights" in output
    assert "1B: 2.47 GB" in output
    output += check(example("70b_on_two_gpus.yaml")) + check(example("autoscaled_pool.yaml"))
    assert "Target: 1, on 2 x 0.6 H100 each" in output and "GPUs: 2 at first" in output
    assert "GPUs: 3 at first, 8 at most" in output and "on a GPU of 44 GiB" in output
    assert output.count("a cache of about") == 6 and "warning" not in output


@pytest.mark.parametrize(("name", "unit"), [("Qwen3.6-27B", "requests"), ("gpt-oss-20b", "whole windows")])
def test_state_slots_and_windows_are_counted_beside_tokens(tmp_path, name, unit):
    byte_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[name]))
    output = check(tmp_path, "--device", "gpu", "--gpu-memory", "140")
    assert re.search(rf"a cache of about [\d,]+ tokens and 64 {unit} on", output)


def test_too_small_or_too_few_gpus_are_refused(example):
    file = example("70b_on_two_gpus.yaml")
    with pytest.raises(StartupError, match=r"70B with .*8B does not fit in memory"):
        check(file, "--gpu-memory", "40")
    with pytest.raises(StartupError, match="need 2 GPUs, and there are 1"):
        check(file, "--num-gpus", "1")


def test_a_drafter_with_another_tokenizer_is_refused(tmp_path, target, drafter):
    other = shutil.copytree(drafter, tmp_path / "other")
    file, _ = write_config(tmp_path, {"model": target, "speculative_config": {"model": str(other)}})
    assert "in this machine's RAM" in check(file, "--num-gpus", "0")
    byte_tokenizer(reverse=True).save_pretrained(other)
    with pytest.raises(StartupError, match="other has another tokenizer"):
        check(file)
    assert "not read" in check(file, "--no-models")


def test_what_only_plain_serve_would_get_wrong_is_a_warning(tmp_path):
    file, _ = write_config(
        tmp_path, {"model": "m"}, Drafter={}, Target={"ray_actor_options": {"accelerator_type": "L4"}}
    )
    file.write_text(re.sub(r"  autoscaling_policy:\n.*\n", "", file.read_text()))
    output = check(file, "--no-models")
    assert all(words in output for words in ("no autoscaling_policy", "Drafter is listed", "has no num_gpus"))


def test_a_listed_drafter_that_only_leadout_puts_inline_is_no_fault_under_plain_serve(tmp_path):
    file, _ = write_config(tmp_path, {"model": "m", "speculative_config": {"model": "small"}}, Drafter={})
    output = check(file, "--no-models", "--num-gpus", "1")
    assert "Target: 1, on 1 x 1 GPU each" in output
    assert "Drafter" not in output


@pytest.mark.parametrize(
    ("placement", "gpus", "advised"),
    [
        ("shared", 1, True),
        ("auto", 1, False),
        ("auto", 2, False),
        ("inline", 1, False),
        ("shared", 0, False),
    ],
)
def test_inline_is_advised_for_a_drafter_that_shares_the_targets_gpu(placement, gpus, advised):
    drafter = json.dumps({"method": "draft_model", "model": "small", "placement": placement})
    output = check("big", "--speculative-config", drafter, "--num-gpus", str(gpus), "--no-models")
    assert ("`placement: inline` should be faster" in output) == advised


@pytest.mark.parametrize(
    ("method", "placement", "warned"),
    [("eagle3", "dedicated", True), ("eagle3", "auto", False), ("draft_model", "dedicated", False)],
)
def test_a_gpu_of_its_own_does_not_pay_for_a_drafter_that_reads_hidden_states(method, placement, warned):
    drafter = {"method": method, "model": "small", "placement": placement, "num_speculative_tokens": 4}
    output = check("big", "--speculative-config", json.dumps(drafter), "--num-gpus", "2", "--no-models")
    assert ("will not pay" in output) == warned
