"""The first phase of a job: from a prompt file to a feature cache."""

import shutil
from contextlib import nullcontext, suppress
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from leadout import LLM, SamplingParams
from leadout.engine.config import EngineSettings
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.worker.model_runner import ModelRunner
from leadout.errors import LeadoutError
from leadout.training.feature_cache import FeatureCache
from leadout.training.job import TrainingJob
from leadout.training.prompts import PromptLoader
from tests.train.conftest import bodies, write_lines

SHARED_PREFIX_TOKENS = 32


@pytest.fixture
def dataset(monkeypatch):
    """Stops a job before it trains. Holds its `examples`, and the `num_computed_tokens` of the target."""
    result = SimpleNamespace(examples=None, num_computed_tokens=0)
    launch = ModelRunner.launch

    def counting_launch(model_runner, batch, runs, *args, **kwargs):
        result.num_computed_tokens += sum(run.max_tokens for run in runs)
        launch(model_runner, batch, runs, *args, **kwargs)

    def keep_examples(job, cache):
        example_ids = sorted(cache.example_ids(held_out=False) + cache.example_ids(held_out=True))
        result.examples = [cache[example_id] for example_id in example_ids]

    monkeypatch.setattr(ModelRunner, "launch", counting_launch)
    monkeypatch.setattr(TrainingJob, "_train", keep_examples)
    monkeypatch.setattr(TrainingJob, "_report", lambda job, cache: None)
    return result


def reply_of(example):
    return example.tokens[example.prompt_length :]


def test_broken_lines_and_duplicates_are_reported_and_left_out(train, dataset, tmp_path, capsys):
    good = bodies(40, 4)
    broken = ['{"prompt": ', {"prompt": "a", "temperature": "hot"}, {"prompt": "long" * 99}, {"reply": 1}]
    later_format = {"prompt": "b", "reply": {"version": 2}}
    records = [good[0], *broken, *good, later_format, good[-1] | {"seed": 5}]
    train(tmp_path / "out", prompts=write_lines(tmp_path / "p.jsonl", records), max_length=100)
    output = capsys.readouterr().out
    assert "Skipped line 2: not valid JSON" in output
    assert "Skipped line 3: temperature" in output
    assert "Skipped line 4: The prompt has 396" in output
    assert "Skipped line 5: expected" in output
    assert "Skipped line 46: recorded" in output
    assert "Dropped 2 duplicates" in output
    assert len(dataset.examples) == 40


def test_each_token_is_computed_once_and_a_recorded_reply_is_not_generated_again(
    train, dataset, learnable_target, tmp_path
):
    requests = bodies(40, 20)
    train(tmp_path / "first", prompts=write_lines(tmp_path / "p.jsonl", requests))
    generated = dataset.examples
    # Only the few requests that start together cannot reuse the shared prefix.
    num_unshared_tokens = sum(len(example.tokens) - 1 - SHARED_PREFIX_TOKENS for example in generated)
    assert 0 <= dataset.num_computed_tokens - num_unshared_tokens <= 4 * SHARED_PREFIX_TOKENS

    recording = []
    for body, example in zip(requests, generated, strict=True):
        reply = {"model": learnable_target, "seed": body["seed"], "tokens": reply_of(example)}
        recording.append(body | {"seed": 99, "reply": reply})
    recording[0]["reply"] |= {"model": "another", "tokens": [7] * 20}
    recording[3]["reply"]["tokens"] = [7] * 9
    train(tmp_path / "second", prompts=write_lines(tmp_path / "recorded.jsonl", recording))
    replayed = dataset.examples
    assert reply_of(replayed[3]) == [7] * 9
    for index in set(range(40)) - {3}:
        assert replayed[index][:3] == generated[index][:3]
        assert torch.equal(replayed[index].hidden_states, generated[index].hidden_states)


def test_chats_are_rendered_as_the_server_renders_them(learnable_target, tmp_path):
    tools = [{"type": "function", "function": {"name": "look_up"}}]
    messages = [{"role": "user", "content": "Hi"}]
    path = write_lines(tmp_path / "p.jsonl", [{"messages": messages, "tools": tools}])
    loader = PromptLoader(path, ResolvedConfig.resolve(EngineSettings(learnable_target)), max_length=2048)
    (prompt,) = loader.load(on_error=pytest.fail, has_time_left=lambda: True)
    (served,) = LLM(learnable_target).chat(messages, SamplingParams(max_tokens=1), tools=tools)
    assert prompt.request.prompt == served.prompt_token_ids


@pytest.mark.slow
def test_the_cache_keeps_to_its_budget_and_is_computed_once(train, dataset, tmp_path, capsys):
    prompts = write_lines(tmp_path / "p.jsonl", bodies(400, 6))
    cache = tmp_path / "cache"
    train(tmp_path / "first", prompts=prompts, cache=cache, cache_bytes=2e6)
    assert "for lack of disk" in capsys.readouterr().out
    assert 32 < len(dataset.examples) < 400
    assert cache.stat().st_size <= 2e6
    assert cache.stat().st_mode & 0o777 == 0o600

    train(tmp_path / "second", prompts=prompts, cache=cache)
    dataset.num_computed_tokens = 0
    train(tmp_path / "third", prompts=prompts, cache=cache, method="medusa")
    assert len(dataset.examples) == 400
    assert dataset.num_computed_tokens == 0
    with pytest.raises(LeadoutError, match="hidden states of other prompts"):
        train(tmp_path / "fourth", cache=cache)


@pytest.mark.parametrize(("records", "count"), [([], 0), (bodies(31), 31), (bodies(1) * 50, 1)])
def test_too_few_prompts_are_refused_with_the_number_needed(train, tmp_path, records, count):
    with pytest.raises(LeadoutError, match=f"holds {count} usable.* at least 32"):
        train(tmp_path / "out", prompts=write_lines(tmp_path / "p.jsonl", records))
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize("useless", [bodies(1)[0], {"prompt": "long" * 99}], ids=["duplicate", "too long"])
def test_reading_useless_prompts_stops_by_the_clock(train, clock, tmp_path, monkeypatch, useless):
    clock.tick_on(monkeypatch, PromptLoader, "_process")
    prompts = write_lines(tmp_path / "p.jsonl", [useless] * 900)
    with pytest.raises(LeadoutError, match="--max-minutes allows to be read"):
        train(tmp_path / "out", 400, prompts=prompts, max_length=99)
    assert clock.seconds == 321


def test_replies_that_were_cut_short_are_finished_by_the_next_run(
    train, clock, dataset, tmp_path, monkeypatch
):
    prompts = write_lines(tmp_path / "p.jsonl", bodies(32, 40))
    with monkeypatch.context() as patch, suppress(LeadoutError):  # it may be left with too few examples
        clock.tick_on(patch, ModelRunner, "launch")
        train(tmp_path / "first", 40, prompts=prompts, cache=tmp_path / "cache")
    train(tmp_path / "second", prompts=prompts, cache=tmp_path / "cache")
    assert [len(reply_of(example)) for example in dataset.examples] == [40] * 32


def test_each_kind_of_prompt_is_held_out_from_a_file_that_alternates_between_them(tmp_path):
    cache = FeatureCache(tmp_path / "cache", source={}, layer_ids=[1], hidden_size=1)
    for index in range(160):
        cache.claim_prompt([index], "")
        cache.add_example([index, 0, 0], 1, (), finished=True)
    held_out = cache.example_ids(held_out=True)
    assert len(held_out) == 10
    assert {example_id % 4 for example_id in held_out} == {0, 1, 2, 3}
    assert len(list(cache.training_replies())) == len(cache.example_ids(held_out=False)) == 150


def test_too_few_free_devices_are_found_before_any_work(train, dataset, tmp_path, monkeypatch):
    from leadout.tools.train import workers

    with pytest.raises(LeadoutError, match="--workers is 9999"):
        train(tmp_path / "out", workers=workers.RayTrainWorkers(9999, address=None))
    busy_ray = Mock(cluster_resources=lambda: {"CPU": 8, "GPU": 2}, available_resources=lambda: {"CPU": 8})
    monkeypatch.setattr(workers, "ray", busy_ray)
    monkeypatch.setattr(workers, "joined_ray", nullcontext)
    with pytest.raises(LeadoutError, match="free GPUs is 0"):
        train(tmp_path / "out", workers=workers.RayTrainWorkers(1, address="mocked"))
    assert dataset.num_computed_tokens == 0


def test_too_little_disk_is_found_before_any_work(train, dataset, prompts, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1e6))
    with pytest.raises(LeadoutError, match=r"free\. The feature cache may take"):
        train(tmp_path / "out", prompts=prompts)
    assert dataset.num_computed_tokens == 0
