"""`leadout train` as a job: its data, its folder, bad input and interruptions."""

import json
import shutil
import subprocess
from collections import namedtuple
from contextlib import nullcontext, suppress
from functools import partial
from itertools import repeat
from unittest.mock import Mock

import pytest
import torch
from typer.testing import CliRunner

from leadout import LLM, SamplingParams
from leadout.cli import app
from leadout.engine.config import EngineSettings
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.worker import model_runner as runner
from leadout.engine.worker.model_runner import ModelRunner
from leadout.errors import LeadoutError
from leadout.training import job
from leadout.training.cache import Example, FeatureCache
from leadout.training.fitting import Fitting
from leadout.training.folder import Folder
from leadout.training.traffic import Traffic
from tests.serving import BIN, eventually
from tests.tiny import random_llama, save
from tests.train.conftest import bodies, write_lines


@pytest.fixture
def gathered(monkeypatch):
    """Stops a run before it fits, and gives its examples and the tokens that the target ran."""
    found, draw = {"ran": 0}, ModelRunner.draw

    def counted(runner, runs):
        found["ran"] += sum(len(run.tokens) for run in runs)
        return draw(runner, runs)

    def keep(_, cache):
        found["examples"] = [cache[n] for n in sorted([*cache.numbers(False), *cache.numbers(True)])]

    monkeypatch.setattr(ModelRunner, "draw", counted)
    monkeypatch.setattr(job.Job, "_fit", keep)
    monkeypatch.setattr(job.Job, "_report", lambda *_: None)
    return found


def test_broken_lines_and_duplicates_are_reported_and_left_out(train, gathered, tmp_path, capsys):
    good = bodies(40, 4)
    broken = ['{"prompt": ', {"prompt": "a", "temperature": "hot"}, {"prompt": "long" * 99}, {"reply": 1}]
    later = {"prompt": "b", "reply": {"version": 2}}
    file = write_lines(tmp_path / "p.jsonl", [good[0], *broken, *good, later, good[-1] | {"seed": 5}])
    train(tmp_path / "out", prompts=file, max_length=100)
    said = capsys.readouterr().out
    for fault in (
        "2: not valid JSON",
        "3: temperature",
        "4: The prompt has 396",
        "5: expected",
        "46: recorded",
    ):
        assert f"Skipped line {fault}" in said
    assert "Dropped 2 duplicates" in said and len(gathered["examples"]) == 40


def test_each_token_is_run_once_and_a_recording_spares_the_generation(
    train, gathered, learnable_target, tmp_path
):
    train(tmp_path / "first", prompts=write_lines(tmp_path / "p.jsonl", asked := bodies(40, 20)))
    written, ran = gathered["examples"], gathered["ran"]
    # Only the few that start together cannot reuse the two shared pages.
    assert 0 <= ran - sum(len(each.tokens) - 1 - 32 for each in written) <= 4 * 32
    lines = [
        body
        | {"seed": 99, "reply": {"model": learnable_target, "seed": body["seed"], "tokens": tokens[start:]}}
        for body, (tokens, start, *_) in zip(asked, written, strict=True)
    ]
    lines[0]["reply"] |= {"model": "another", "tokens": [7] * 20}
    lines[3]["reply"]["tokens"] = [7] * 9
    train(tmp_path / "second", prompts=write_lines(tmp_path / "recorded.jsonl", lines))
    read = gathered["examples"]
    assert read[3].tokens[read[3].prompt_length :] == [7] * 9
    for index in {*range(40)} - {3}:
        assert read[index][:3] == written[index][:3]
        assert torch.equal(read[index].features, written[index].features)


def test_chats_are_rendered_as_the_server_renders_them(learnable_target, tmp_path):
    tools = [{"type": "function", "function": {"name": "look_up"}}]
    chat = {"messages": [{"role": "user", "content": "Hi"}], "tools": tools}
    file = write_lines(tmp_path / "p.jsonl", [chat])
    (question,) = Traffic(file, ResolvedConfig.resolve(EngineSettings(learnable_target)), 2048).questions(
        pytest.fail, bool
    )
    (served,) = LLM(learnable_target).chat(chat["messages"], SamplingParams(max_tokens=1), tools=tools)
    assert question.reply.request.prompt == served.prompt_token_ids


@pytest.mark.slow
def test_the_cache_keeps_to_its_budget_and_is_computed_once(train, gathered, tmp_path, capsys):
    file, cache = write_lines(tmp_path / "p.jsonl", bodies(400, 6)), tmp_path / "cache"
    train(tmp_path / "first", prompts=file, cache=cache, cache_bytes=2e6)
    assert "for lack of disk" in capsys.readouterr().out and 32 < len(gathered["examples"]) < 400
    assert cache.stat().st_size <= 2e6 and cache.stat().st_mode & 0o777 == 0o600
    train(tmp_path / "second", prompts=file, cache=cache)
    gathered["ran"] = 0
    train(tmp_path / "third", prompts=file, cache=cache, method="medusa")
    assert (len(gathered["examples"]), gathered["ran"]) == (400, 0)
    with pytest.raises(LeadoutError, match="features of other prompts"):
        train(tmp_path / "fourth", cache=cache)


@pytest.mark.parametrize(("records", "count"), [([], 0), (bodies(31), 31), (bodies(1) * 50, 1)])
def test_too_few_prompts_are_refused_with_the_number_needed(train, tmp_path, records, count):
    with pytest.raises(LeadoutError, match=f"holds {count} usable.* at least 32"):
        train(tmp_path / "out", prompts=write_lines(tmp_path / "p.jsonl", records))
    assert not [*(tmp_path / "out").iterdir()]


@pytest.mark.parametrize("useless", [bodies(1)[0], {"prompt": "long" * 99}])
def test_reading_useless_prompts_stops_by_the_clock(train, gathered, tmp_path, monkeypatch, useless):
    question = Traffic._question
    monkeypatch.setattr(Traffic, "_question", lambda *given: train.steps.append(1) or question(*given))
    with pytest.raises(LeadoutError, match="--max-minutes allows to be read"):
        train(
            tmp_path / "out", 400, prompts=write_lines(tmp_path / "p.jsonl", [useless] * 900), max_length=99
        )
    assert len(train.steps) == 321


def test_replies_that_were_cut_short_are_finished_by_the_next_run(train, gathered, tmp_path, monkeypatch):
    file, draw = write_lines(tmp_path / "p.jsonl", bodies(32, 40)), ModelRunner.draw
    with monkeypatch.context() as patch, suppress(LeadoutError):  # it may have too few
        patch.setattr(ModelRunner, "draw", lambda *given: train.steps.append(1) or draw(*given))
        train(tmp_path / "first", 40, prompts=file, cache=tmp_path / "cache")
    train(tmp_path / "second", prompts=file, cache=tmp_path / "cache")
    assert [len(each.tokens) - each.prompt_length for each in gathered["examples"]] == [40] * 32


def test_kinds_that_take_turns_are_all_held_out(tmp_path):
    cache = FeatureCache(tmp_path / "cache", {}, [1], 1)
    for index in range(160):
        cache.claim([index], "")
        cache.add([index, 0, 0], 1, (), whole=True)
    held_out = cache.numbers(held_out=True)
    assert len(held_out) == 10 and {number % 4 for number in held_out} == {0, 1, 2, 3}
    assert len([*cache.replies()]) == len(cache.numbers(held_out=False)) == 150


def test_too_few_free_devices_are_found_before_any_work(train, gathered, tmp_path, monkeypatch):
    from leadout.tools.train import workers

    with pytest.raises(LeadoutError, match="--workers is 9999"):
        train(tmp_path / "out", workers=workers.RayTrainWorkers(9999, None))
    busy = Mock(cluster_resources=lambda: {"CPU": 8, "GPU": 2}, available_resources=lambda: {"CPU": 8})
    monkeypatch.setattr(workers, "ray", busy)
    monkeypatch.setattr(workers, "joined_ray", nullcontext)
    with pytest.raises(LeadoutError, match="free GPUs is 0"):
        train(tmp_path / "out", workers=workers.RayTrainWorkers(1, "mocked"))
    assert not gathered["ran"]


@pytest.mark.parametrize(("tokens", "taken"), [(150, 32), (2048, 3)])
def test_long_examples_fill_a_step_sooner(tokens, taken):
    fitting = Mock(**{"_plan.design.examples_per_step": 32, "_learner.guesses": 7})
    assert len(Fitting._fill(fitting, repeat(Example([0] * tokens, 9, None, None)))) == taken


def test_the_engines_are_planned_for_max_length_and_the_drafter_for_the_target(train, tmp_path, monkeypatch):
    contexts, plan = [], runner.CacheLayout
    monkeypatch.setattr(runner, "CacheLayout", lambda *given: contexts.append(given[1]) or plan(*given))
    model = save(random_llama(max_position_embeddings=262144), tmp_path / "long")
    train(tmp_path / "out", 3, model, max_length=100)
    assert set(contexts) == {612}
    assert json.loads((tmp_path / "out" / "config.json").read_text())["max_position_embeddings"] == 262144


def test_too_little_disk_is_found_before_any_work(train, gathered, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1e6))
    with pytest.raises(LeadoutError, match=r"free\. The features may take"):
        train(tmp_path / "out")
    assert not gathered["ran"]


def test_nothing_is_overwritten_unasked(train, gathered, learnable_target, tmp_path):
    for name in "config.json", "notes.txt":
        (tmp_path / name).write_text("mine")
    with pytest.raises(LeadoutError, match="not empty"):
        train(tmp_path)
    with pytest.raises(LeadoutError, match="at least 32"):
        train(tmp_path, overwrite=True, prompts=tmp_path / "notes.txt")
    with pytest.raises(LeadoutError, match="has to read"):
        train(type(tmp_path)(learnable_target), overwrite=True)
    with Folder(tmp_path, {}, 0).claimed(True), pytest.raises(LeadoutError, match="Another"):
        train(tmp_path, overwrite=True)
    assert (tmp_path / "config.json").read_text() == "mine"


def test_the_old_drafter_stays_until_there_is_a_new_one(train, tmp_path, monkeypatch):
    (out := tmp_path / "out").mkdir()
    for name in "medusa_lm_head.pt", "notes.txt":
        (out / name).write_text("mine")
    with pytest.raises(LeadoutError, match="cannot be used as the feature cache"):
        train(out, overwrite=True, cache=out / "notes.txt")
    assert not (out / "unfinished").exists()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Fitting, "_step", Mock(side_effect=KeyboardInterrupt))
        train(out, overwrite=True)
    assert (out / "medusa_lm_head.pt").exists()
    train(out, 3, overwrite=True)
    assert sorted(each.name for each in out.iterdir()) == ["config.json", "model.safetensors", "notes.txt"]


def test_an_interrupted_run_resumes_with_the_time_that_is_left(train, tmp_path, monkeypatch, capsys):
    def interrupt(fitting, *given):
        check(fitting, *given)
        raise KeyboardInterrupt

    check, out = Fitting._check, tmp_path / "out"
    file, cache = write_lines(tmp_path / "p.jsonl", bodies(96)), tmp_path / "cache"
    run = partial(train, out, 25, block_size=2, prompts=file, cache=cache)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Fitting, "_check", interrupt)
        run(overwrite=True)
    with pytest.raises(LeadoutError, match="differs in its method"):
        run(method="medusa")
    write_lines(file, bodies(97)[1:])
    with pytest.raises(LeadoutError, match="differs in its prompts"):
        run()
    write_lines(file, bodies(99))  # as a Router would have
    cache.rename(tmp_path / "moved")
    with pytest.raises(LeadoutError, match="lost this run's features"):
        run()
    (tmp_path / "moved").replace(cache).chmod(0o644)
    run(overwrite=True)
    assert cache.stat().st_mode & 0o777 == 0o600
    said = capsys.readouterr().out
    assert "Resuming at step 11." in said and "Step 20, loss" in said and len(train.steps) == 9
    assert f"method: dflash\n  model: {out}\n  num_speculative_tokens: 2\n" in said
    assert sorted(each.name for each in out.iterdir()) == ["config.json", "model.safetensors"]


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


def command(model, prompts, out, *flags):
    return [BIN / "leadout", "train", "--model", model, "--prompts", prompts, "--out", out, *flags]


@pytest.mark.slow
def test_a_killed_run_leaves_a_drafter_that_loads_and_then_resumes(learnable_target, prompts, tmp_path):
    words = command(learnable_target, prompts, out := tmp_path / "out", "--max-minutes", "0.8")
    with subprocess.Popen(words) as process:
        try:
            eventually(lambda: (out / "unfinished" / "state.pt").exists() or process.poll() is not None)
        finally:
            process.kill()
    llm = LLM(learnable_target, speculative_config={"model": out})
    assert llm.generate("a", SamplingParams(max_tokens=9, ignore_eos=True, block_size=7))[
        0
    ].speculation.drafted
    said = subprocess.run(words, capture_output=True, text=True, check=True).stdout
    assert "Resuming at step" in said and "speculative_config:" in said and "has answered" not in said


@pytest.mark.slow
def test_two_ray_train_workers_finish_a_job(learnable_target, prompts, tmp_path):
    words = command(learnable_target, prompts, tmp_path / "out", "--max-minutes", "1.3", "--workers", "2")
    result = subprocess.run(words, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "(kept)" in result.stdout and "speculative_config:" in result.stdout
    assert json.loads((tmp_path / "out" / "config.json").read_text())["block_size"] == 8
