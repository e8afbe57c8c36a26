"""The training phase of a job. Its schedule follows the clock, so it ends on time on any machine."""

import random
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import distributed

from leadout.training.design import DrafterDesign
from leadout.training.evaluation import AcceptanceStats
from leadout.training.feature_cache import Example, FeatureCache
from leadout.training.frozen_target import FrozenTarget
from leadout.training.loop import TrainingLoop
from leadout.training.output_folder import OutputFolder

_NUM_CHECKPOINTS = 8
_MAX_CHECKPOINT_INTERVAL_S = 300
_CHECKPOINT_TIME_FRACTION = 0.05  # the most of the run that checkpoints, with their evaluation, should take
_MAX_HELD_OUT = 256
_EVALUATION_BATCH_SIZE = 16
_LOG_INTERVAL_S = 30

# A run has stalled if a checkpoint gains less than this, although each example has been seen several times.
_MIN_GAIN = 1.02
_MIN_EPOCHS_TO_STALL = 4
_MAX_PROGRESS_TO_STALL = 0.8  # any later, there would be no time to learn from more examples


@dataclass(frozen=True)
class TrainingPlan:
    """All that a run needs. It is pickled for workers in other processes."""

    design: DrafterDesign
    cache: FeatureCache
    folder: OutputFolder
    deadline: float  # on the clock of `folder.elapsed`
    stops_on_stall: bool = False  # so that the job can add examples, and then resume


class TrainingRun:
    """Trains a drafter until the plan's deadline, resuming from the folder's checkpoint if there is one.

    Under torch.distributed each rank has one, and rank 0 keeps the time, evaluates and writes the files.
    """

    def __init__(self, plan: TrainingPlan, device: torch.device, log: Callable[[str], object]) -> None:
        self._plan = plan
        self._folder = plan.folder
        self._device = device
        self._log = log
        self._is_distributed = distributed.is_initialized()
        self._rank = distributed.get_rank() if self._is_distributed else 0

        training_ids = plan.cache.example_ids(held_out=False)
        target = FrozenTarget(plan.design.target, map(plan.cache.__getitem__, training_ids), device)
        target.count_tokens(plan.cache.training_replies())
        self._loop = TrainingLoop(plan.design, target)
        self._optimizer = self._loop.optimizer
        self._num_epochs = 0  # since this attempt began
        self._has_stalled = False
        self._held_out_ids = plan.cache.example_ids(held_out=True)[:_MAX_HELD_OUT]
        self._best: AcceptanceStats | None = None  # of the drafter that is saved in the folder
        self._progress = 0.0  # through the learning-rate schedule, from 0 to 1
        if self._folder.checkpoint_path.exists():
            self._load_checkpoint()

    def run(self) -> None:
        """Train until the deadline or a stall, with a checkpoint at intervals and at the end."""
        plan = self._plan
        folder = self._folder
        started_at = folder.elapsed
        initial_progress = self._progress
        interval = min((plan.deadline - started_at) / _NUM_CHECKPOINTS, _MAX_CHECKPOINT_INTERVAL_S)
        checkpoint_seconds = 0.0
        if plan.design.initial and self._best is None:
            # The initial drafter is a candidate too, so the result is never worse than it.
            checkpoint_seconds = self._checkpoint(interval, "As given")
        checkpointed_at = folder.elapsed
        logged_at = checkpointed_at
        losses: list[float] = []

        for loss in self._loop.train(self._shuffled_examples(), self._schedule()):
            losses.append(loss)

            now = folder.elapsed
            training_seconds = max(plan.deadline - checkpoint_seconds - started_at, 1e-9)
            progress = initial_progress + (1 - initial_progress) * (now - started_at) / training_seconds
            self._progress = self._from_rank_zero(min(progress, 1.0))

            status = f"Step {self._optimizer.num_steps}, loss {sum(losses) / len(losses):.3f}"
            checkpoint_gap = max(interval, checkpoint_seconds / _CHECKPOINT_TIME_FRACTION)
            if self._progress == 1 or now - checkpointed_at > checkpoint_gap:
                checkpoint_seconds = self._checkpoint(interval, status)
                checkpointed_at = folder.elapsed
                logged_at = checkpointed_at
                losses = []
            elif now - logged_at > _LOG_INTERVAL_S:
                self._log_on_rank_zero(status)
                logged_at = now
                losses = []

    def _schedule(self) -> Iterator[float]:
        """Yield the progress before each step, for as long as the run goes on."""
        while self._progress < 1 and not self._from_rank_zero(self._has_stalled):
            yield self._progress

    def _shuffled_examples(self) -> Iterator[Example]:
        """Yield the training examples for ever, in another order on each rank and after each resumption."""
        seed = hash((self._rank, self._optimizer.num_steps))
        torch.manual_seed(seed)
        rng = random.Random(seed)
        example_ids = self._plan.cache.example_ids(held_out=False)
        while True:
            rng.shuffle(example_ids)
            for example_id in example_ids:
                yield self._plan.cache[example_id]
            self._num_epochs += 1

    def _checkpoint(self, interval: float, status: str) -> float:
        """Evaluate, save the drafter if it is the best so far, and save the training state.

        `interval` is the planned time between checkpoints. Returns the seconds that this one took.
        """
        if self._rank != 0:
            return 0.0
        started_at = time.monotonic()
        stats = self._evaluate(time_limit=2 * _CHECKPOINT_TIME_FRACTION * interval)
        message = f"{status}, held-out tokens a step {stats.tokens_per_step():.2f}"
        self._has_stalled = self._plan.stops_on_stall and self._is_stall(stats)
        if self._best is None:
            self._folder.remove_drafter()  # an earlier run's, which stays until there is one to replace it
        if self._best is None or stats.tokens_per_step() >= self._best.tokens_per_step():
            self._best = stats
            self._loop.drafter.save(self._folder)
            message += " (kept)"
        state = {
            "optimiser": self._optimizer.state_dict(),
            "best": asdict(self._best),
            "progress": self._progress,
            "held_out": len(self._held_out_ids),
        }
        self._folder.write_atomically(self._folder.checkpoint_path, lambda path: torch.save(state, path))
        self._folder.save_elapsed()
        self._log(message)
        return time.monotonic() - started_at

    def _is_stall(self, stats: AcceptanceStats) -> bool:
        """Whether more steps on the same examples would only memorise them."""
        if self._best is None or self._progress > _MAX_PROGRESS_TO_STALL:
            return False
        has_gained = stats.tokens_per_step() >= _MIN_GAIN * self._best.tokens_per_step()
        return not has_gained and self._num_epochs >= _MIN_EPOCHS_TO_STALL

    def _load_checkpoint(self) -> None:
        state = torch.load(self._folder.checkpoint_path, self._device, weights_only=True)
        self._optimizer.load_state_dict(state["optimiser"])
        self._best = AcceptanceStats(**state["best"])
        self._progress = state["progress"]
        self._held_out_ids = self._held_out_ids[: state["held_out"]]
        self._log_on_rank_zero(f"Resuming at step {self._optimizer.num_steps}.")

    def _evaluate(self, time_limit: float) -> AcceptanceStats:
        """Measure acceptance on the held-out examples.

        The first evaluation stops after `time_limit` seconds. The later ones cover the same examples as it
        did, so that their figures can be compared.
        """
        started_at = time.monotonic()
        stats = AcceptanceStats([0] * self._plan.design.block_size)
        for start in range(0, len(self._held_out_ids), _EVALUATION_BATCH_SIZE):
            end = start + _EVALUATION_BATCH_SIZE
            examples = [self._plan.cache[example_id] for example_id in self._held_out_ids[start:end]]
            stats = sum(self._loop.evaluator.evaluate(examples), start=stats)
            if self._best is None and time.monotonic() - started_at > time_limit:
                self._held_out_ids = self._held_out_ids[:end]
                break
        return stats

    def _from_rank_zero(self, value: float) -> float:
        """Return rank 0's value, so that all ranks use one learning rate and stop at the same step."""
        if not self._is_distributed:
            return value
        shared = torch.tensor(float(value), device=self._device)
        distributed.broadcast(shared, 0)
        return shared.item()

    def _log_on_rank_zero(self, message: str) -> None:
        if self._rank == 0:
            self._log(message)


def read_best_acceptance(folder: OutputFolder) -> AcceptanceStats:
    """The held-out acceptance of the drafter that a run has saved in `folder`."""
    return AcceptanceStats(**_read_state(folder)["best"])


def is_finished(folder: OutputFolder) -> bool:
    """Whether the run in `folder` has reached its deadline. If not, it has stopped for more examples."""
    return _read_state(folder)["progress"] == 1


def _read_state(folder: OutputFolder) -> dict[str, Any]:
    return torch.load(folder.checkpoint_path, "cpu", weights_only=True, mmap=True)
