import json
import random
from types import SimpleNamespace

import pytest

from leadout.engine.config import EngineSettings
from leadout.training import design, job, run
from leadout.training.job import TrainingJob
from leadout.training.loop import TrainingLoop
from leadout.training.options import TrainingOptions
from leadout.training.output_folder import OutputFolder
from tests.tiny import random_llama, save


@pytest.fixture(scope="session")
def learnable_target(tmp_path_factory):
    """A target with weak layers that generates only 8 of its tokens, which a drafter learns in seconds."""
    model = random_llama(num_hidden_layers=4, vocab_size=272)
    for name, weight in model.named_parameters():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weight.data *= 0.03
    unused_tokens = [token for token in range(272) if token % 34 != 33]
    model.lm_head.weight.data[unused_tokens] *= 0.01
    return save(model, tmp_path_factory.mktemp("learnable_target"))


def bodies(count, tokens=24):
    """Request bodies that share two pages of prefix. Every third is sampled, and the rest are greedy."""
    rng = random.Random(0)
    requests = []
    for index in range(count):
        suffix = "".join(rng.choices("abcdefgh", k=6 + index % 9))
        requests.append(
            {
                "prompt": f"All of these begin in the same way: {suffix}",
                "max_tokens": tokens,
                "temperature": 0.3 if index % 3 == 1 else 0.0,
                "seed": index,
                "ignore_eos": True,
            }
        )
    return requests


def write_lines(path, records):
    """Write JSON Lines. A record that is a string is written as it is."""
    lines = [record if isinstance(record, str) else json.dumps(record) for record in records]
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


@pytest.fixture(scope="session")
def prompts(tmp_path_factory):
    return write_lines(tmp_path_factory.mktemp("prompts") / "prompts.jsonl", bodies(96))


@pytest.fixture(scope="session")
def few_prompts(tmp_path_factory):
    """The least that a job accepts, with short replies, for tests that do not look at what is learnt."""
    return write_lines(tmp_path_factory.mktemp("few_prompts") / "prompts.jsonl", bodies(32, tokens=3))


class FakeClock:
    """A job's clock, on which a chosen method takes one second a call and nothing else takes any time."""

    def __init__(self):
        self.seconds = 0

    def tick_on(self, monkeypatch, owner, name):
        method = getattr(owner, name)

        def ticking(*args, **kwargs):
            self.seconds += 1
            return method(*args, **kwargs)

        monkeypatch.setattr(owner, name, ticking)


@pytest.fixture
def clock(monkeypatch):
    """Makes each training step take one second, so that a run is the same on any machine."""
    fake = FakeClock()
    fake.tick_on(monkeypatch, TrainingLoop, "_step")
    monkeypatch.setattr(OutputFolder, "elapsed", property(lambda folder: fake.seconds - folder._started_at))
    monkeypatch.setattr(design, "_measure_flops_per_second", lambda device: 1e6)
    return fake


@pytest.fixture
def train(learnable_target, few_prompts, clock, monkeypatch):
    """A function that runs a job in this process, on the fake clock."""
    monkeypatch.setattr(run, "_NUM_CHECKPOINTS", 2)
    # A full garbage collection of the test process takes longer than a tiny job.
    monkeypatch.setattr(job, "free_memory", lambda: None)

    def run_job(
        out, seconds=40, model=learnable_target, prompts=few_prompts, workers=None, present=None, **options
    ):
        clock.seconds = 0
        TrainingJob(
            EngineSettings(model, speculative_config=present),
            TrainingOptions(prompts, out, seconds, **options),
            0,
            workers,
        ).run()

    return run_job


@pytest.fixture
def untimed_report(monkeypatch):
    """Keeps the report from loading the drafter into an engine to time it."""

    def untimed_trial(settings):
        return SimpleNamespace(time_steps=lambda example: [1.0] * (settings.largest_block + 1))

    monkeypatch.setattr(job, "Trial", untimed_trial)
