"""The training loop. Its schedule follows the clock and not a step count, so it ends on time anywhere."""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass

import torch
from torch import Tensor, distributed

from leadout.errors import LeadoutError
from leadout.training.design import DrafterDesign
from leadout.training.evaluation import AcceptanceStats, Evaluator
from leadout.training.feature_cache import Example, FeatureCache
from leadout.training.frozen_target import FrozenTarget
from leadout.training.loss import distillation_loss
from leadout.training.methods import METHODS
from leadout.training.optimizer import Optimizer
from leadout.training.output_folder import OutputFolder

# A step trains on at least so many anchors of an example, and on more to repay a long context.
_MIN_ANCHORS = 16
_TOKENS_PER_ANCHOR = 8
_MAX_BATCH_ROWS = 10_000  # a step's memory grows with its rows

_NUM_CHECKPOINTS = 8
_MAX_CHECKPOINT_INTERVAL_S = 300
_CHECKPOINT_TIME_FRACTION = 0.05  # the most of the run that checkpoints, with their evaluation, should take
_MAX_HELD_OUT = 256
_EVALUATION_BATCH_SIZE = 16
_LOG_INTERVAL_S = 30


@dataclass(frozen=True)
class TrainingPlan:
    """All that a training loop needs. It is pickled for workers in other processes."""

    design: DrafterDesign
    cache: FeatureCache
    folder: OutputFolder
    deadline: float  # on the clock of `folder.elapsed`


class TrainingLoop:
    """Trains a drafter until the plan's deadline, resuming from the folder's checkpoint if there is one.

    Under torch.distributed each rank runs a loop, and rank 0 keeps the time, evaluates and writes the files.
    """

    def __init__(self, plan: TrainingPlan, device: torch.device, log: Callable[[str], object]) -> None:
        self._plan = plan
        self._folder = plan.folder
        self._device = device
        self._log = log
        self._is_distributed = distributed.is_initialized()
        self._rank = distributed.get_rank() if self._is_distributed else 0

        torch.manual_seed(0)  # so that all ranks start from the same weights
        design = plan.design
        self._drafter = METHODS[design.method](design, FrozenTarget(design.target, plan.cache, device))
        self._parameters = self._drafter.weights.parameters()
        self._optimizer = Optimizer(self._parameters, fine_tuning=design.initial is not None)
        self._evaluator = Evaluator(self._drafter)
        self._held_out_ids = plan.cache.example_ids(held_out=True)[:_MAX_HELD_OUT]
        self._best: AcceptanceStats | None = None  # of the drafter that is saved in the folder
        self._progress = 0.0  # through the learning-rate schedule, from 0 to 1
        if self._folder.checkpoint_path.exists():
            self._load_checkpoint()

    def run(self) -> None:
        """Take optimizer steps until the deadline, with a checkpoint at intervals and at the end."""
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
        examples = self._shuffled_examples()
        losses: list[float] = []

        while self._progress < 1:
            batch = take_batch(examples, plan.design.batch_size, plan.design.block_size)
            losses.append(self._step(batch))

            now = folder.elapsed
            training_seconds = max(plan.deadline - checkpoint_seconds - started_at, 1e-9)
            progress = initial_progress + (1 - initial_progress) * (now - started_at) / training_seconds
            self._progress = self._broadcast_progress(min(progress, 1.0))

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

    def _step(self, batch: Sequence[Example]) -> float:
        """Take one optimizer step, and return its loss."""
        anchors = [_sample_anchors(example) for example in batch]
        loss = distillation_loss(self._drafter, batch, anchors)
        if not loss.isfinite():
            raise LeadoutError(f"The loss is {loss.item()} at step {self._optimizer.num_steps + 1}.")
        loss.backward()
        if self._is_distributed:
            for parameter in self._parameters:
                distributed.all_reduce(parameter.grad)  # a sum will do, as the optimizer ignores the scale
        self._optimizer.step(self._progress)
        return loss.item()

    def _checkpoint(self, interval: float, status: str) -> float:
        """Evaluate, save the drafter if it is the best so far, and save the training state.

        `interval` is the planned time between checkpoints. Returns the seconds that this one took.
        """
        if self._rank != 0:
            return 0.0
        started_at = time.monotonic()
        stats = self._evaluate(time_limit=2 * _CHECKPOINT_TIME_FRACTION * interval)
        message = f"{status}, held-out tokens a step {stats.tokens_per_step():.2f}"
        if self._best is None:
            self._folder.remove_drafter()  # an earlier run's, which stays until there is one to replace it
        if self._best is None or stats.tokens_per_step() >= self._best.tokens_per_step():
            self._best = stats
            self._drafter.save(self._folder)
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
        stats = AcceptanceStats([0] * self._drafter.block_size)
        for start in range(0, len(self._held_out_ids), _EVALUATION_BATCH_SIZE):
            end = start + _EVALUATION_BATCH_SIZE
            examples = [self._plan.cache[example_id] for example_id in self._held_out_ids[start:end]]
            self._evaluator.evaluate(examples, stats)
            if self._best is None and time.monotonic() - started_at > time_limit:
                self._held_out_ids = self._held_out_ids[:end]
                break
        return stats

    def _broadcast_progress(self, progress: float) -> float:
        """Return rank 0's progress, so that all ranks use one learning rate and stop at the same step."""
        if not self._is_distributed:
            return progress
        shared = torch.tensor(progress, device=self._device)
        distributed.broadcast(shared, 0)
        return shared.item()

    def _log_on_rank_zero(self, message: str) -> None:
        if self._rank == 0:
            self._log(message)


def read_best_acceptance(folder: OutputFolder) -> AcceptanceStats:
    """The held-out acceptance of the drafter that a training loop has saved in `folder`."""
    state = torch.load(folder.checkpoint_path, "cpu", weights_only=True, mmap=True)
    return AcceptanceStats(**state["best"])


def take_batch(examples: Iterator[Example], batch_size: int, block_size: int) -> list[Example]:
    """Take the next `batch_size` examples, or fewer if they are long enough to fill a step."""
    batch: list[Example] = []
    num_rows = 0
    while len(batch) < batch_size and num_rows < _MAX_BATCH_ROWS:
        example = next(examples)
        batch.append(example)
        num_rows += len(example.tokens) + _num_anchors(example) * (block_size + 1)
    return batch


def _num_anchors(example: Example) -> int:
    """How many of an example's anchors one step trains on."""
    wanted = max(_MIN_ANCHORS, len(example.tokens) // _TOKENS_PER_ANCHOR)
    return min(wanted, len(example.anchors))


def _sample_anchors(example: Example) -> Tensor:
    """The positions, [anchors], of a random choice of an example's anchors."""
    return torch.randperm(len(example.anchors))[: _num_anchors(example)] + example.anchors.start
