"""A recording that release 0.1.0 wrote, of the tiny target in tests/train/samples, must stay usable."""

import json
from pathlib import Path

import pytest

from leadout.prompt_file import read_prompts
from leadout.training.prompts import PromptLoader
from tests.api.conftest import resolve

RECORDING = Path(__file__).parent / "released" / "recording.jsonl"
TRAINING_SAMPLES = Path(__file__).parent.parent / "train" / "samples"
NUM_REQUESTS = 5


def test_its_requests_can_be_replayed(scripted):
    bodies = [body for _, body in read_prompts(RECORDING)]
    assert len(bodies) == NUM_REQUESTS
    for body in bodies:
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        status, response = scripted.post(path, body)
        assert status == 200, response


def test_training_takes_its_replies_and_their_seeds(monkeypatch):
    monkeypatch.chdir(TRAINING_SAMPLES)  # the recording names the model by a relative path
    loader = PromptLoader(RECORDING, resolve("target"), max_length=4096)
    prompts = list(loader.load(pytest.fail, has_time_left=lambda: True))
    replies = [json.loads(line)["reply"] for line in RECORDING.read_text().splitlines()]
    assert [prompt.recorded_tokens for prompt in prompts] == [reply["tokens"] for reply in replies]
    assert [prompt.request.sampling.seed for prompt in prompts] == [reply["seed"] for reply in replies]
