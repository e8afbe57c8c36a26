import json
import random

import pytest

from leadout.engine.config import EngineSettings
from leadout.training.folder import Folder
from leadout.training.job import Job
from leadout.training.options import TrainingOptions
from tests.tiny import random_llama, save


@pytest.fixture(scope="session")
def learnable_target(tmp_path_factory):
    """It has weak layers and writes only 8 of its tokens, so that a drafter learns in seconds."""
    model = random_llama(num_hidden_layers=4, vocab_size=272)
    for name, weight in model.named_parameters():
        weight.data *= 0.03 if name.endswith(("o_proj.weight", "down_proj.weight")) else 1
    model.lm_head.weight.data[[token % 34 < 33 for token in range(272)]] *= 0.01
    return save(model, tmp_path_factory.mktemp("pupil_target"))


def bodies(count, tokens=24):
    """They share two pages of prefix. Every third is sampled."""
    chance = random.Random(0)
    return [
        {
            "prompt": "All of these begin in the same way: "
            + "".join(chance.choices("abcdefgh", k=6 + index % 9)),
            "max_tokens": tokens,
            "temperature": 0.3 * (index % 3 == 1),
            "seed": index,
            "ignore_eos": True,
        }
        for index in range(count)
    ]


def write_lines(path, records):
    path.write_text("".join((each if isinstance(each, str) else json.dumps(each)) + "\n" for each in records))
    return path


@pytest.fixture(scope="session")
def prompts(tmp_path_factory):
    return write_lines(tmp_path_factory.mktemp("prompts") / "prompts.jsonl", bodies(96))


@pytest.fixture
def train(learnable_target, prompts, monkeypatch):
    """Each step takes one second on its clock, and nothing else takes any, so a run is the same anywhere."""
    from leadout.training import design, fitting

    steps, step = [], fitting.Fitting._step
    monkeypatch.setattr(fitting.Fitting, "_step", lambda *given: steps.append(1) or step(*given))
    monkeypatch.setattr(Folder, "spent", property(lambda folder: len(steps) - folder._began))
    monkeypatch.setattr(design, "_arithmetic_speed", lambda _: 1e6)
    monkeypatch.setattr(fitting, "_EVALUATIONS", 2)

    def run(out, seconds=40, model=learnable_target, workers=None, **options):
        steps.clear()
        Job(
            EngineSettings(model),
            TrainingOptions(options.pop("prompts", prompts), out, seconds, **options),
            0,
            workers,
        ).run()

    run.steps = steps
    return run
