"""Stand-ins for models, whose passes take a known time and whose guesses are right at a known rate."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import cast

from leadout.engine.kv_cache.pages import PagePool
from leadout.engine.worker.input_batch import Drawn, Run
from leadout.engine.worker.model_runner import ModelRunner
from leadout.policy.costs import CostCurve

_SIZES = [*range(1, 17), 32]


@dataclass
class StandIn:
    """The true token depends on the seed and the position alone, so it never repeats an earlier passage."""

    seconds: Callable[[int], float]  # for a pass of that many tokens
    wait: Callable[[float], None]
    clock: Callable[[], float]
    accuracy: Callable[[int], float] = lambda seed: 1.0
    pool: PagePool = field(default_factory=lambda: PagePool(4096, reuse_prefixes=True))
    max_length: int = 1 << 20
    vocabulary: int = 1 << 20
    passes: list[tuple[float, float, int]] = field(default_factory=list)  # start, end, tokens

    def as_runner(self) -> ModelRunner:
        return cast(ModelRunner, self)

    def measure_costs(self) -> CostCurve:
        return CostCurve(_SIZES, [self.seconds(size) for size in _SIZES])

    def draw(self, runs: Sequence[Run]) -> list[Drawn]:
        began, tokens = self.clock(), sum(len(run.tokens) for run in runs)
        self.wait(self.seconds(tokens))
        self.passes.append((began, self.clock(), tokens))
        return [self._draw(run) for run in runs]

    def _draw(self, run: Run) -> Drawn:
        seed, end = run.sampling.seed, run.offset + run.context.cached + len(run.tokens) + 1
        positions = range(end - run.draws, end)
        return Drawn(
            [self._token(seed, at) for at in positions], [self._confidence(seed, at) for at in positions]
        )

    def _confidence(self, seed: int, position: int) -> float:
        return 0.75

    def _token(self, seed: int, position: int) -> int:
        chance = random.Random(f"{seed} {position}")
        return chance.randrange(self.vocabulary - 1) + (chance.random() >= self.accuracy(seed))
