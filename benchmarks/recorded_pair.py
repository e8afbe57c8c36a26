"""The default pair on two stand-in GPUs: its recorded tokens, with passes that take a stated time.

The engine, the drafter and the step kernels are real, and so is the time that the host spends in them.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from benchmarks.outcomes import NUM_RECORDED_CHOICES, load_recording
from benchmarks.stand_ins import CPU, StandIn
from leadout.engine.config import EngineSettings, SpeculativeSettings
from leadout.engine.engine import Engine
from leadout.engine.spec.ahead.drafter import AheadDrafter, settings_with_branches
from leadout.engine.spec.ahead.messages import AheadClient
from leadout.engine.spec.ahead.proposer import AheadProposer
from leadout.engine.spec.draft_model import DraftModelProposer
from leadout.engine.worker.input_batch import InputBatch
from leadout.engine.worker.model_runner import ModelRunner
from leadout.engine.worker.stream import Stream, Work
from leadout.kernels.interface import KVPages, SamplingMetadata
from leadout.models.interface import KVShape
from leadout.policy.costs import CostCurve

VERIFY_S = 10e-3
VERIFY_ROW_S = 50e-6
DRAFT_S = 1.5e-3
DRAFT_ROW_S = 5e-6
SAMPLE_S = 20e-6  # for each run of the sampler, of which a drafter's best few tokens take one each
SETTINGS = EngineSettings(
    "target", max_num_seqs=16, speculative_config=SpeculativeSettings(model="drafter")
).for_device("cuda")

_MAX_MODEL_LEN = 1024
_DRAFTER_LAYERS = 30  # as the default drafter has. A fork copies pages in each of them.
_TIMED_SIZES = [1, 2, 4, 8, 16, 32, 64, 128, 256, 512]


class Clock:
    """The real clock."""

    def now(self) -> float:
        return time.monotonic()

    def sleep_until(self, moment: float) -> None:
        time.sleep(max(moment - self.now(), 0.0))


class TimedGpu(Stream):
    """A stream whose work ends a stated time after the work before it. A wait takes `clock` time."""

    is_synchronous = False
    captures_graphs = True

    def __init__(self, clock: Clock) -> None:
        super().__init__(CPU, clock.now)
        self._sleep_until = clock.sleep_until
        self._queue_ends_at = 0.0

    def queue(self, seconds: float) -> None:
        self._queue_ends_at = self._record_event() + seconds

    def capture(self, work: Work) -> Work:
        work()
        self._queue_ends_at = 0.0
        return work

    def _record_event(self) -> float:
        return max(self._queue_ends_at, self.clock())

    def _wait_for(self, event: float) -> None:
        self._sleep_until(event)


@dataclass(frozen=True)
class Recording:
    """The recorded replies at every temperature, as arrays. Tokens are renumbered, to keep logits small."""

    prompts: list[list[int]]
    replies: list[list[int]]
    true_tokens: np.ndarray  # [replies, positions, 1]
    choices: np.ndarray  # [replies, positions, NUM_RECORDED_CHOICES]
    confidences: np.ndarray  # [replies, positions] in the best choice
    vocab_size: int

    @classmethod
    def load(cls) -> Self:
        recorded = [reply for replies in load_recording().values() for reply in replies]
        numbers: dict[int, int] = {}

        def renumber(tokens: Sequence[int]) -> list[int]:
            return [numbers.setdefault(token, len(numbers)) for token in tokens]

        prompts = [renumber(reply.prompt) for reply in recorded]
        replies = [renumber(reply.reply) for reply in recorded]
        shape = (len(recorded), _MAX_MODEL_LEN)
        true_tokens = np.zeros((*shape, 1), np.int64)
        choices = np.tile(np.arange(NUM_RECORDED_CHOICES), (*shape, 1))
        confidences = np.zeros(shape, np.float32)
        for seed, reply in enumerate(recorded):
            positions = slice(len(reply.prompt), len(reply.prompt) + len(reply.reply))
            true_tokens[seed, positions, 0] = replies[seed]
            choices[seed, positions] = [renumber(row) for row in reply.choices]
            confidences[seed, positions] = reply.confidences
        return cls(prompts, replies, true_tokens, choices, confidences, len(numbers))


@dataclass
class _Player(StandIn):
    """A stand-in that samples the best recorded token whose logit has not been lowered."""

    tokens: np.ndarray = field(default_factory=lambda: np.zeros(0))  # [replies, positions, choices]
    confidences: np.ndarray = field(default_factory=lambda: np.zeros(0))
    blank_logits: Tensor = field(default_factory=lambda: torch.zeros(0))  # [1, vocabulary]

    def measure_costs(self) -> CostCurve:
        return CostCurve(list(_TIMED_SIZES), [self.seconds(size) + SAMPLE_S for size in _TIMED_SIZES])

    def logits(self, hidden: Tensor) -> Tensor:
        return self.blank_logits.expand(len(hidden), -1)

    def sample(self, logits: Tensor, metadata: SamplingMetadata) -> tuple[Tensor, Tensor]:
        self.spend(SAMPLE_S)
        seeds = metadata.seeds.numpy()
        positions = metadata.positions.numpy()
        candidates = self.tokens[seeds, positions]
        ranks = logits.numpy()[np.arange(len(seeds))[:, None], candidates].argmax(axis=1)
        tokens = self.tokens[seeds, positions, ranks]
        return torch.from_numpy(tokens), torch.from_numpy(self.confidences[seeds, positions])


def target_engine(recording: Recording, clock: Clock, drafter: AheadClient | None) -> Engine:
    """The target's engine, with a `drafter` that works ahead, or else an inline one."""
    gpu = TimedGpu(clock)
    player = _player(recording, gpu, VERIFY_S, VERIFY_ROW_S, recording.true_tokens, num_layers=1)
    runner = player.runner(SETTINGS, gpu)
    batch = InputBatch(gpu, SETTINGS, _MAX_MODEL_LEN)
    if drafter:
        return Engine(SETTINGS, runner, batch, AheadProposer(drafter, batch))
    inline = DraftModelProposer(_draft_runner(recording, SETTINGS, gpu), batch, SETTINGS.token_budget)
    return Engine(SETTINGS, runner, batch, inline)


def ahead_drafter(recording: Recording, clock: Clock) -> AheadDrafter:
    """The drafter, on a GPU of its own."""
    gpu = TimedGpu(clock)
    settings = settings_with_branches(SETTINGS)
    return AheadDrafter(_draft_runner(recording, settings, gpu), InputBatch(gpu, settings, _MAX_MODEL_LEN))


def _draft_runner(recording: Recording, settings: EngineSettings, gpu: TimedGpu) -> ModelRunner:
    player = _player(recording, gpu, DRAFT_S, DRAFT_ROW_S, recording.choices, _DRAFTER_LAYERS)
    runner = player.runner(settings, gpu, whole_blocks=False)
    storage: Any = runner.loaded.storage
    for index, layer in enumerate(storage):
        storage[index] = layer._replace(tensors=KVPages(*torch.zeros(2, player.pages)))
    return runner


def _player(
    recording: Recording, gpu: TimedGpu, pass_s: float, row_s: float, tokens: np.ndarray, num_layers: int
) -> _Player:
    player = _Player(
        lambda rows: pass_s + row_s * rows,
        gpu.queue,
        gpu.clock,
        max_model_len=_MAX_MODEL_LEN,
        cache_shapes=[KVShape(1, 1)] * num_layers,
        tokens=tokens,
        confidences=recording.confidences,
        blank_logits=torch.zeros(1, recording.vocab_size),
    )
    player.vocab_size = recording.vocab_size
    return player
