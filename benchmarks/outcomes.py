"""How many outcomes a drafter must prepare for, to cover how many of the target's steps.

    python -m benchmarks.outcomes            # from the recording
    python -m benchmarks.outcomes record     # runs the default drafter over the recorded replies again

The recording has the default pair's replies, and the drafter's best tokens at each of their positions.
"""

import json
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from leadout.engine.config import EngineSettings, SpeculativeSettings
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.sampling_params import SamplingParams
from leadout.engine.sequence import Sequence
from leadout.engine.spec.ahead.choices import LogitsKeeper, top_choices
from leadout.engine.spec.ahead.outcomes import NUM_CHOICES, likeliest_outcomes
from leadout.engine.step_plan import grade
from leadout.engine.worker.input_batch import InputBatch
from leadout.engine.worker.logits_processor import SampleOptions
from leadout.engine.worker.model_runner import ModelRunner
from leadout.engine.worker.run import Run
from leadout.kernels.step import InputFormat

_REPLIES_PATH = Path(__file__).parent / "recordings" / "default_pair.json"
_CHOICES_PATH = Path(__file__).parent / "recordings" / "default_pair_choices.json"
_SETTINGS = EngineSettings(
    "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    speculative_config=SpeculativeSettings(model="HuggingFaceTB/SmolLM2-135M-Instruct"),
)
NUM_RECORDED_CHOICES = 1 + NUM_CHOICES  # a draft token, and those that may replace it
_BLOCK_SIZE = 4
_BUDGETS = (1, 2, 4, 8, 16, 32)


class RecordedChoices(NamedTuple):
    """One reply, and the drafter's best tokens at each of its positions if it is right until there."""

    prompt: list[int]
    reply: list[int]
    choices: list[list[int]]  # [reply, NUM_RECORDED_CHOICES]
    confidences: list[float]  # in the best


def load_recording() -> dict[str, list[RecordedChoices]]:
    """The recorded replies, by temperature. A reply's seed is its index."""
    recording = json.loads(_CHOICES_PATH.read_text())
    return {
        temperature: [RecordedChoices(*reply) for reply in replies]
        for temperature, replies in recording.items()
    }


def record() -> None:
    resolved = ResolvedConfig.resolve(_SETTINGS)
    assert resolved.drafter is not None
    drafter = ModelRunner.load(resolved, resolved.drafter)
    recording = {}
    for temperature, replies in json.loads(_REPLIES_PATH.read_text())["replies"].items():
        recording[temperature] = [
            _teacher_forced(resolved, drafter, prompt, reply, float(temperature), seed)
            for seed, (prompt, reply, *_) in enumerate(replies)
        ]
    _CHOICES_PATH.write_text(json.dumps(recording, separators=(",", ":")) + "\n")


def _teacher_forced(
    resolved: ResolvedConfig,
    drafter: ModelRunner,
    prompt: list[int],
    reply: list[int],
    temperature: float,
    seed: int,
) -> RecordedChoices:
    """Run the drafter over a whole reply in one pass, and take its best tokens after each of the reply's."""
    request = resolved.limits.build_request(prompt, SamplingParams(temperature=temperature, seed=seed))
    sequence = Sequence(replace(request, resumed=reply[:-1]))
    sequence.row = 0
    batch = InputBatch(drafter.stream, _SETTINGS, drafter.max_model_len)
    batch.upload(sequence)
    drafter.pool.reserve(sequence.cache, len(sequence.tokens))
    run = Run.of_chunk(sequence, sequence.cache, 0, len(sequence.tokens), num_samples=len(reply))
    keeper = LogitsKeeper(drafter.stream, None, [SampleOptions()] * len(reply), 0)
    drafter.launch(batch, [run], InputFormat(drafter.loaded.vocab_size), processor=keeper)
    sampling = drafter.latest.output.inputs.sampling
    kernels = drafter.loaded.kernels
    choices, confidences = drafter.stream.download(
        lambda: top_choices(kernels, keeper.kept(), sampling, NUM_RECORDED_CHOICES)
    )()
    drafter.pool.free(sequence.cache)
    rounded = [round(confidence, 2) for confidence in confidences[:, 0].tolist()]
    return RecordedChoices(prompt, reply, choices.tolist(), rounded)


def coverage(replies: list[RecordedChoices], budget: int) -> float:
    """The share of steps whose outcome is among the `budget` that the drafter finds likeliest."""
    return float(np.mean([is_covered for reply in replies for is_covered in _steps(reply, budget)]))


def _steps(recorded: RecordedChoices, budget: int) -> Iterator[bool]:
    """Whether each step's outcome was prepared for, if every step verifies a full block.

    Beyond a rejected token, the drafter's choices are those that it had on the true reply.
    """
    start = 1
    while start + _BLOCK_SIZE < len(recorded.reply):
        positions = slice(start, start + _BLOCK_SIZE + 1)
        block = [choices[0] for choices in recorded.choices[positions][:-1]]
        outcomes = likeliest_outcomes([recorded.confidences[positions][:-1]], budget)
        num_accepted = sum(grade(block, recorded.reply[positions]))
        choices = recorded.choices[start + num_accepted]
        if num_accepted < _BLOCK_SIZE:
            choices = choices[1:]  # the first was the draft token
        ranks = outcomes.ranks[outcomes.num_accepted == num_accepted].tolist()
        yield any(choices[rank] == recorded.reply[start + num_accepted] for rank in ranks)
        start += num_accepted + 1


def report() -> None:
    for temperature, replies in load_recording().items():
        is_true = np.concatenate(
            [np.array(reply.choices) == np.array(reply.reply)[:, None] for reply in replies]
        )
        by_rank = is_true.mean(axis=0).cumsum()
        print(f"Temperature {temperature}, {len(is_true)} tokens")
        print("  among the drafter's best:", *(f"{n}: {by_rank[n - 1]:.0%}" for n in (1, 2, 4, NUM_CHOICES)))
        print(
            f"  steps of {_BLOCK_SIZE} draft tokens covered:",
            *(f"{n}: {coverage(replies, n):.0%}" for n in _BUDGETS),
        )


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["record"]:
            record()
        case []:
            report()
        case _:
            sys.exit(__doc__)
