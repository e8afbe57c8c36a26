"""The training loop. The clock drives its schedule, so it ends on time on any machine."""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import count

import torch
from torch import Tensor, distributed

from leadout.errors import LeadoutError
from leadout.training import objective
from leadout.training.cache import Example, FeatureCache
from leadout.training.evaluation import Acceptance, Evaluator
from leadout.training.folder import Folder
from leadout.training.learners import LEARNERS, Design
from leadout.training.optimiser import Optimiser
from leadout.training.target import Target

_ANCHORS, _TOKENS_PER_ANCHOR = 16, 8  # in an example: at least so many, and more to repay a long context
_EVALUATIONS, _LONGEST_GAP_S, _EVALUATING_SHARE = 8, 300, 0.05
_MOST_HELD_OUT, _HELD_OUT_AT_ONCE, _NEWS_PERIOD_S = 256, 16, 30
_FULL_STEP = 10_000  # rows, with which its memory grows


@dataclass(frozen=True)
class Plan:
    design: Design
    cache: FeatureCache
    folder: Folder
    deadline: float  # in the folder's seconds


class Fitting:
    """With several workers, each has one. That of rank 0 keeps time, evaluates and writes."""

    def __init__(self, plan: Plan, device: torch.device, say: Callable[[str], object]) -> None:
        self._plan, self._folder, self._say, self._device = plan, plan.folder, say, device
        self._together = distributed.is_initialized()
        self._rank = distributed.get_rank() if self._together else 0
        torch.manual_seed(0)  # so that all workers start alike
        design = plan.design
        self._learner = LEARNERS[design.method](design, Target(design.target, plan.cache, device))
        self._parameters = [*self._learner.weights.stacks.values()]
        self._optimiser = Optimiser(self._parameters, trained=design.start is not None)
        self._held_out = plan.cache.numbers(held_out=True)[:_MOST_HELD_OUT]
        self._evaluator, self._best, self._progress = Evaluator(self._learner), Acceptance([]), 0.0
        if self._folder.state.exists():
            state = torch.load(self._folder.state, device, weights_only=True)
            self._optimiser.restore(state["optimiser"])
            self._best, self._progress = Acceptance(**state["best"]), state["progress"]
            self._held_out = self._held_out[: state["held_out"]]
            self._tell(f"Resuming at step {self._optimiser.steps}.")

    def run(self) -> None:
        folder, examples, losses = self._folder, self._examples(), list[float]()
        began, resumed_at = folder.spent, self._progress
        gap = min((self._plan.deadline - began) / _EVALUATIONS, _LONGEST_GAP_S)
        # A drafter that is given is also a candidate, so the result is never worse.
        checking = self._check(gap, "As given") if self._plan.design.start and not self._best.steps else 0.0
        checked = told = folder.spent
        while self._progress < 1:
            losses.append(self._step(self._fill(examples)))
            now, left = folder.spent, max(self._plan.deadline - checking - began, 1e-9)
            self._progress = self._agreed(min(resumed_at + (1 - resumed_at) * (now - began) / left, 1))
            news = f"Step {self._optimiser.steps}, loss {sum(losses) / len(losses):.3f}"
            if self._progress == 1 or now - checked > max(gap, checking / _EVALUATING_SHARE):
                checking, losses = self._check(gap, news), []
                checked = told = folder.spent
            elif now - told > _NEWS_PERIOD_S:
                self._tell(news)
                told, losses = now, []

    def _examples(self) -> Iterator[Example]:
        torch.manual_seed(seed := hash((self._rank, self._optimiser.steps)))
        numbers, chance = self._plan.cache.numbers(held_out=False), random.Random(seed)
        for _ in count():
            chance.shuffle(numbers)  # type: ignore[arg-type]
            yield from map(self._plan.cache.__getitem__, numbers)

    def _fill(self, examples: Iterator[Example]) -> list[Example]:
        taken, rows = list[Example](), 0
        while len(taken) < self._plan.design.examples_per_step and rows < _FULL_STEP:
            taken.append(example := next(examples))
            rows += len(example.tokens) + _anchor_count(example) * (self._learner.guesses + 1)
        return taken

    def _step(self, examples: Sequence[Example]) -> float:
        loss = objective.loss(self._learner, examples, [*map(_some_anchors, examples)])
        if not loss.isfinite():
            raise LeadoutError(f"The loss is {loss.item()} at step {self._optimiser.steps + 1}.")
        loss.backward()
        for parameter in self._parameters if self._together else ():
            distributed.all_reduce(parameter.grad)  # the optimiser ignores their scale
        self._optimiser.step(self._progress)
        return loss.item()

    def _check(self, gap: float, news: str) -> float:
        """Evaluates, keeps the drafter if it is the best, and saves the state. Returns the seconds taken."""
        if self._rank:
            return 0.0
        began, counts, cache = time.monotonic(), Acceptance([0] * self._learner.guesses), self._plan.cache
        for start in range(0, len(self._held_out), _HELD_OUT_AT_ONCE):
            if start and not self._best.steps and time.monotonic() - began > 2 * _EVALUATING_SHARE * gap:
                self._held_out = self._held_out[:start]  # for good, so that the figures compare
                break
            self._evaluator.add([cache[each] for each in self._held_out[start:][:_HELD_OUT_AT_ONCE]], counts)
        if not self._best.steps:  # not until there is one to take its place
            self._folder.remove_drafter()
        if better := not self._best.steps or counts.tokens_per_step() >= self._best.tokens_per_step():
            self._best = counts
            self._learner.save(self._folder)
        state = {"optimiser": self._optimiser.state(), "best": asdict(self._best), "progress": self._progress}
        state["held_out"] = len(self._held_out)
        self._folder.write(self._folder.state, lambda path: torch.save(state, path))
        self._folder.note_time()
        self._tell(f"{news}, held-out tokens a step {counts.tokens_per_step():.2f}{' (kept)' * better}")
        return time.monotonic() - began

    def _agreed(self, progress: float) -> float:
        if self._together:
            distributed.broadcast(shared := torch.tensor(progress, device=self._device), 0)
            return shared.item()
        return progress

    def _tell(self, news: str) -> None:
        if not self._rank:
            self._say(news)


def _anchor_count(example: Example) -> int:
    return min(max(_ANCHORS, len(example.tokens) // _TOKENS_PER_ANCHOR), len(example.anchors))


def _some_anchors(example: Example) -> Tensor:
    return torch.randperm(len(example.anchors))[: _anchor_count(example)] + example.anchors.start
