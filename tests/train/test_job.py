"""`leadout train` as a job: its output folder, bad options and interruptions."""

import json
import subprocess
from collections import defaultdict
from functools import partial
from itertools import repeat
from pathlib import Path
from unittest.mock import Mock

import pytest
from typer.testing import CliRunner

from leadout import LLM, SamplingParams
from leadout.cli import app
from leadout.engine.config import SpeculativeSettings
from leadout.engine.worker import model_runner
from leadout.errors import LeadoutError
from leadout.training.feature_cache import Example
from leadout.training.loop import TrainingLoop, take_batch
from leadout.training.output_folder import OutputFolder
from leadout.training.run import TrainingRun
from leadout.training.trial import Trial
from tests.serving import BIN, eventually
from tests.tiny import random_llama, save
from tests.train.conftest import bodies, write_lines


def file_names(folder):
    return sorted(file.name for file in folder.iterdir())


@pytest.mark.parametrize(("length", "batch_size"), [(150, 32), (2048, 3)])
def test_long_examples_fill_a_batch_sooner(length, batch_size):
    examples = repeat(Example([0] * length, 9, None, None))
    assert len(take_batch(examples, batch_size=32, block_size=7)) == batch_size


def test_the_engines_are_sized_for_max_length_and_the_drafter_for_the_target(train, tmp_path, monkeypatch):
    cache_layout = Mock(wraps=model_runner.CacheLayout)
    monkeypatch.setattr(model_runner, "CacheLayout", cache_layout)
    model = save(random_llama(max_position_embeddings=262144), tmp_path / "long")
    train(tmp_path / "out", 3, model, max_length=100)
    max_model_lens = {call.args[1] for call in cache_layout.call_args_list}
    assert max_model_lens == {612}
    assert json.loads((tmp_path / "out" / "config.json").read_text())["max_position_embeddings"] == 262144


def test_nothing_is_overwritten_unasked(train, learnable_target, tmp_path):
    for name in "config.json", "notes.txt":
        (tmp_path / name).write_text("mine")
    with pytest.raises(LeadoutError, match="not empty"):
        train(tmp_path)
    with pytest.raises(LeadoutError, match="at least 32"):
        train(tmp_path, overwrite=True, prompts=tmp_path / "notes.txt")
    with pytest.raises(LeadoutError, match="has to read"):
        train(Path(learnable_target), overwrite=True)
    with OutputFolder(tmp_path, {}, 0).lock(overwrite=True), pytest.raises(LeadoutError, match="Another"):
        train(tmp_path, overwrite=True)
    assert (tmp_path / "config.json").read_text() == "mine"


def test_the_old_drafter_stays_until_there_is_a_new_one(train, untimed_report, tmp_path, monkeypatch):
    out = tmp_path / "out"
    out.mkdir()
    for name in "medusa_lm_head.pt", "notes.txt":
        (out / name).write_text("mine")
    with pytest.raises(LeadoutError, match="cannot be used as the feature cache"):
        train(out, overwrite=True, cache=out / "notes.txt")
    assert not (out / "unfinished").exists()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TrainingLoop, "_step", Mock(side_effect=KeyboardInterrupt))
        train(out, overwrite=True)
    assert (out / "medusa_lm_head.pt").exists()
    train(out, 3, overwrite=True)
    assert file_names(out) == ["config.json", "model.safetensors", "notes.txt"]


def test_an_interrupted_run_resumes_with_the_time_that_is_left(train, clock, tmp_path, monkeypatch, capsys):
    checkpoint = TrainingRun._checkpoint

    def checkpoint_and_interrupt(*args):
        checkpoint(*args)
        raise KeyboardInterrupt

    out = tmp_path / "out"
    cache = tmp_path / "cache"
    requests = bodies(35, tokens=4)
    prompts = write_lines(tmp_path / "p.jsonl", requests[:32])
    run = partial(train, out, 25, block_size=2, prompts=prompts, cache=cache)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TrainingRun, "_checkpoint", checkpoint_and_interrupt)
        run(overwrite=True)

    with pytest.raises(LeadoutError, match="differs in its method"):
        run(method="medusa")
    write_lines(prompts, requests[1:33])
    with pytest.raises(LeadoutError, match="differs in its prompts"):
        run()
    write_lines(prompts, requests)  # as a Router that went on recording would leave it
    cache.rename(tmp_path / "moved")
    with pytest.raises(LeadoutError, match="lost this run's hidden states"):
        run()
    (tmp_path / "moved").replace(cache)
    cache.chmod(0o644)

    run(overwrite=True)
    assert cache.stat().st_mode & 0o777 == 0o600
    output = capsys.readouterr().out
    assert "Resuming at step 11." in output
    assert "Step 20, loss" in output
    assert clock.seconds == 9
    assert "On held-out prompts" in output
    assert file_names(out) == ["config.json", "model.safetensors"]


def test_a_stalled_run_gets_other_replies_to_its_training_prompts(
    train, untimed_report, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("leadout.training.run._NUM_CHECKPOINTS", 8)
    monkeypatch.setattr("leadout.training.run._MIN_GAIN", 9)
    runs = []
    run = TrainingRun.run
    monkeypatch.setattr(TrainingRun, "run", lambda self: (runs.append(self), run(self)))
    prompts = write_lines(tmp_path / "p.jsonl", bodies(32, tokens=6))
    train(tmp_path / "out", 75, prompts=prompts, cache=tmp_path / "cache", block_size=2)
    output = capsys.readouterr().out
    assert "The held-out figure has stalled" in output
    assert "30 more examples to learn from." in output
    assert "Step 60, loss" in output

    first, second = runs
    assert first._held_out_ids == second._held_out_ids
    cache = second._plan.cache
    replies = defaultdict(set)
    for example_id in cache.example_ids(held_out=False):
        example = cache[example_id]
        assert len(example.hidden_states) == len(example.tokens) - 1
        replies[tuple(example.tokens[: example.prompt_length])].add(tuple(example.tokens))
    assert len(replies) == 30
    assert sum(len(different) == 2 for different in replies.values()) > 15


@pytest.mark.parametrize(
    ("present", "verification_cost", "verdict"),
    [
        (None, 0.0, "Use the new drafter."),
        (None, 1.0, "It does not pay here, so leave the config as it is."),
        ("useless", 0.0, "Use the new drafter."),
        ("perfect", 0.0, "Keep the present drafter."),
    ],
)
def test_the_report_says_which_drafter_to_keep(
    train,
    learnable_target,
    drafter,
    prompts,
    tmp_path,
    monkeypatch,
    capsys,
    present,
    verification_cost,
    verdict,
):
    def time_steps(trial, example):
        return [1 + verification_cost * size for size in range(trial._largest_block + 1)]

    monkeypatch.setattr(Trial, "time_steps", time_steps)
    model = {"useless": drafter, "perfect": learnable_target}.get(present)
    out = tmp_path / "out"
    speculative = SpeculativeSettings(model=model, placement="dedicated") if model else None
    train(out, 25, prompts=prompts, block_size=2, present=speculative)
    output = capsys.readouterr().out
    assert verdict in output
    assert (f"and {model} gives" in output) == bool(present)
    config_lines = f"method: dflash\n  model: {out}\n  num_speculative_tokens: 2\n"
    assert (config_lines in output) == verdict.startswith("Use")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model", "m", "--max-minutes", "nan"], "--max-minutes must be"),
        (["--model", "m", "--cache-gb", "0"], "--cache-gb must be"),
        ([], "Name the target"),
        (["--model", "m", "--prompts", "absent"], "There is no file"),
    ],
)
def test_bad_options_are_named(prompts, tmp_path, flags, message):
    result = CliRunner().invoke(app, ["train", "--prompts", str(prompts), "--out", str(tmp_path), *flags])
    assert message in str(result.exception)


def train_command(model, prompts, out, *flags):
    return [BIN / "leadout", "train", "--model", model, "--prompts", prompts, "--out", out, *flags]


@pytest.mark.slow
def test_a_killed_run_leaves_a_drafter_that_loads_and_then_resumes(learnable_target, few_prompts, tmp_path):
    out = tmp_path / "out"
    command = train_command(learnable_target, few_prompts, out, "--max-minutes", "0.8")
    with subprocess.Popen(command) as process:
        try:
            eventually(lambda: (out / "unfinished" / "state.pt").exists() or process.poll() is not None)
        finally:
            process.kill()
    llm = LLM(learnable_target, speculative_config={"model": out})
    (completion,) = llm.generate("a", SamplingParams(max_tokens=9, ignore_eos=True, block_size=7))
    assert completion.speculation.drafted

    # The time limit is not part of a run's identity, and a lower one ends the resumed run at once.
    command = train_command(learnable_target, few_prompts, out, "--max-minutes", "0.1")
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "Resuming at step" in output
    assert "On held-out prompts" in output
    assert "has answered" not in output
    assert "examples to learn from" not in output


@pytest.mark.slow
def test_two_ray_train_workers_finish_a_job(learnable_target, few_prompts, tmp_path):
    flags = ["--max-minutes", "1.3", "--workers", "2"]
    command = train_command(learnable_target, few_prompts, tmp_path / "out", *flags)
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "(kept)" in result.stdout
    assert "On held-out prompts" in result.stdout
    assert json.loads((tmp_path / "out" / "config.json").read_text())["block_size"] == 8
