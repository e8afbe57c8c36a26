"""The training loop that `leadout train` and the Trainer share."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, distributed

from leadout.errors import LeadoutError
from leadout.training.design import DrafterDesign
from leadout.training.evaluation import Evaluator
from leadout.training.feature_cache import Example
from leadout.training.frozen_target import FrozenTarget
from leadout.training.loss import distillation_loss
from leadout.training.methods import METHODS
from leadout.training.optimizer import Optimizer

# A step trains on at least so many anchors of an example, and on more to repay a long context.
_MIN_ANCHORS = 16
_TOKENS_PER_ANCHOR = 8
_MAX_BATCH_ROWS = 10_000  # a step's memory grows with its rows


class TrainingLoop:
    """A drafter in training, with its optimizer and its evaluator.

    Its caller supplies the examples and the schedule, and decides what becomes of the weights.
    """

    def __init__(self, design: DrafterDesign, target: FrozenTarget, is_continual: bool = False) -> None:
        """Build the drafter. A loop that `is_continual` runs one short schedule after another, for ever."""
        torch.manual_seed(0)  # so that all ranks start from the same weights
        self.drafter = METHODS[design.method](design, target)
        self.parameters = self.drafter.weights.parameters()
        self.optimizer = Optimizer(self.parameters, design.initial is not None, is_continual)
        self.evaluator = Evaluator(self.drafter)
        self._design = design

    def train(self, examples: Iterator[Example], schedule: Iterable[float]) -> Iterator[float]:
        """Take an optimizer step for each value of `schedule`, and yield its loss.

        Each value is the progress through the learning-rate schedule, from 0 to 1.
        """
        for progress in schedule:
            batch = take_batch(examples, self._design.batch_size, self._design.block_size)
            yield self._step(batch, progress)

    def _step(self, batch: Sequence[Example], progress: float) -> float:
        anchors = [_sample_anchors(example) for example in batch]
        loss = distillation_loss(self.drafter, batch, anchors)
        if not loss.isfinite():
            raise LeadoutError(f"Training has diverged: the loss is {loss.item()}.")
        loss.backward()
        if distributed.is_initialized():
            for parameter in self.parameters:
                distributed.all_reduce(parameter.grad)  # a sum will do, as the optimizer ignores the scale
        self.optimizer.step(progress)
        return loss.item()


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
