"""What leadout 0.1.0 stored must still open. Add a sample for a new format version, and keep the old ones.

That release made `samples/` from the tiny random target and the prompts there, in runs of 10 steps' time at
block size 2. One run was interrupted after its first checkpoint. In the files, SAMPLES replaces the folder.
"""

import json
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from leadout import LLM, SamplingParams
from leadout.training.feature_cache import FeatureCache
from leadout.training.run import TrainingRun


@pytest.fixture
def samples(tmp_path):
    """A copy of the samples, with the paths and the modification time that their fingerprints expect."""
    folder = shutil.copytree(Path(__file__).with_name("samples"), tmp_path / "samples")
    for file in folder.rglob("*.json"):
        file.write_text(file.read_text().replace("SAMPLES", str(folder)))
    with closing(sqlite3.connect(folder / "interrupted/unfinished/features")) as database:
        database.execute("UPDATE about SET facts = replace(facts, 'SAMPLES', ?)", [str(folder)])
        database.commit()
    os.utime(folder / "target/model.safetensors", ns=(0, 0))
    return folder


@pytest.fixture
def train_as_the_samples(train, untimed_report, samples, monkeypatch):
    """A function that runs a job as the samples were made, on a machine of the same supposed speed."""
    monkeypatch.setattr("leadout.training.design._measure_flops_per_second", lambda device: 1e3)

    def run(out, **options):
        train(out, 10, str(samples / "target"), samples / "prompts.jsonl", block_size=2, **options)

    return run


def open_sample_cache(samples):
    path = samples / "interrupted/unfinished/features"
    with closing(sqlite3.connect(path)) as database:
        header = json.loads(database.execute("SELECT facts FROM about").fetchone()[0])
    return FeatureCache(path, header["source"], layer_ids=[1, 2, 3], hidden_size=8)


def tensor_layout(folder):
    if (folder / "medusa_lm_head.pt").exists():
        tensors = torch.load(folder / "medusa_lm_head.pt", weights_only=True)
    else:
        tensors = load_file(folder / "model.safetensors")
    return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}


def test_a_feature_cache_gives_all_its_examples_and_hidden_states(samples):
    cache = open_sample_cache(samples)
    assert list(cache.example_ids(held_out=True)) == [14, 19]
    assert len(cache.example_ids(held_out=False)) == 30
    target = AutoModelForCausalLM.from_pretrained(samples / "target", dtype=torch.float32)
    for index, line in enumerate((samples / "prompts.jsonl").read_text().splitlines()):
        body = json.loads(line)
        example = cache[index + 1]
        assert example.prompt_length == len(body["prompt"])
        assert len(example.tokens) == example.prompt_length + body["max_tokens"]
        assert example.sampling == (body["temperature"], 0, 1.0, index)
        assert cache.claim_prompt(example.tokens[: example.prompt_length], f"line {index + 1}") == "finished"
        with torch.no_grad():
            layers = target(torch.tensor([example.tokens[:-1]]), output_hidden_states=True).hidden_states
        expected = torch.stack(layers[1:], dim=2)[0]
        # They are of order 1, were computed with a float16 KV cache, and are stored in bfloat16.
        torch.testing.assert_close(example.hidden_states.float(), expected, rtol=2**-8, atol=2e-2)


def test_an_unfinished_run_resumes_from_its_weights_and_its_clock(
    train_as_the_samples, samples, clock, monkeypatch, capsys
):
    saved_weights = load_file(samples / "interrupted/model.safetensors")
    run = TrainingRun.run

    def check_weights_and_run(loop):
        restored = loop._loop.drafter.weights.state_dict()
        restored["fc.weight"] = restored["fc.weight"] / loop._loop.drafter._input_scale
        torch.testing.assert_close(
            {name: weight.bfloat16() for name, weight in restored.items()}, saved_weights
        )
        run(loop)

    monkeypatch.setattr(TrainingRun, "run", check_weights_and_run)
    train_as_the_samples(samples / "interrupted")
    output = capsys.readouterr().out
    assert "Resuming at step 5." in output
    assert "Step 8, loss" in output
    assert clock.seconds == 3


@pytest.mark.parametrize("method", ["dflash", "eagle3", "medusa", "draft_model"])
def test_a_trained_drafter_serves_and_a_new_one_has_the_same_layout(train_as_the_samples, samples, method):
    stored = samples / "drafters" / method
    llm = LLM(str(samples / "target"), speculative_config={"model": stored, "num_speculative_tokens": 2})
    params = SamplingParams(max_tokens=6, ignore_eos=True, block_size=2)
    (completion,) = llm.generate("The same start", params, progress=False)
    assert completion.speculation.drafted

    new = samples / "new"
    train_as_the_samples(new, method=method, cache=samples / "interrupted/unfinished/features")
    assert {file.name for file in new.iterdir()} == {file.name for file in stored.iterdir()}
    assert (new / "config.json").read_bytes() == (stored / "config.json").read_bytes()
    assert tensor_layout(new) == tensor_layout(stored)
