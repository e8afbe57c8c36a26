"""What all drafters with a model share: a guesser for each request, and passes for as long as they pay."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import ClassVar

from leadout.engine.kv_cache.pages import Context
from leadout.engine.spec.interface import Ask, Draft
from leadout.engine.worker.input_batch import Drawn, Run
from leadout.engine.worker.model_runner import ModelRunner, draw_timed
from leadout.engine.worker.sampler import Rule, Tally
from leadout.policy.costs import CostCurve


@dataclass(eq=False)
class Guesser(ABC):
    """One request. Its cache covers the tokens of its context, and then the guesses that follow them."""

    runner: ModelRunner
    ask: Ask
    context: Context
    tally: Tally | None
    guesses: list[int] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)

    @abstractmethod
    def catch_up(self, ask: Ask) -> None:
        """Takes in what has happened since `self.ask`."""

    @abstractmethod
    def run(self, most_tokens: int) -> Run:
        """Its next guess, or a chunk of its catching up."""

    def take(self, run: Run, drawn: Drawn) -> None:
        self.guesses += drawn.tokens
        self.confidences += drawn.confidences

    @property
    def length(self) -> int:
        """The positions that its next run needs."""
        return len(self.context.tokens) + len(self.guesses)

    def stake(self, start: int) -> float:
        """The share of a pass that its next guess is worth, in a block that begins at guess `start`."""
        if len(self.guesses) >= start + self.ask.block_size:
            return 0.0
        return self.ask.patience.stake(self.confidences[start:]) if self.ask.patience else 1.0

    def rules(self, draws: int) -> list[Rule]:
        return [*self.tally.rules(self.ask.tokens, self.guesses, draws)] if self.tally else []


class ModelDrafter:
    _kind: ClassVar[type[Guesser]]

    def __init__(
        self,
        runner: ModelRunner,
        most_tokens: int,
        clock: Callable[[], float] = time.monotonic,
        most_requests: int | None = None,
    ) -> None:
        self._runner, self._clock = runner, clock
        self._most_tokens, self._most_requests = most_tokens, most_requests  # in one pass
        self.pool, self.costs = runner.pool, self._measure_costs()
        self._guessers: dict[str, Guesser] = {}  # least recently asked first

    def propose(self, asks: Sequence[Ask]) -> list[Draft]:
        guessers = [self._catch_up(ask) for ask in asks]
        while self._guess_once(dict.fromkeys(guessers, 0)):
            pass
        return [
            Draft(each.guesses[: each.ask.block_size], each.confidences[: each.ask.block_size])
            for each in guessers
        ]

    def draft_ahead(self, request_ids: Sequence[str]) -> Iterator[None]:
        """Works while the target verifies, if it needs no features for that. Yields after each pass."""
        yield from ()

    def release(self, request_id: str) -> None:
        if guesser := self._guessers.pop(request_id, None):
            self.pool.free(guesser.context)

    def _measure_costs(self) -> CostCurve:
        return self._runner.measure_costs()

    def _catch_up(self, ask: Ask) -> Guesser:
        guesser = self._guessers.pop(ask.request_id, None) or self._meet(ask)
        self._guessers[ask.request_id] = guesser
        guesser.catch_up(ask)
        guesser.ask = ask
        return guesser

    def _meet(self, ask: Ask) -> Guesser:
        logits_options, vocabulary = ask.logits_options, self._runner.vocabulary
        tally = (
            Tally(logits_options, ask.sampling.temperature, vocabulary, ask.offset)
            if logits_options
            else None
        )
        return self._kind(self._runner, ask, Context([], ask.salt), tally)

    def _guess_once(self, starts: Mapping[Guesser, int]) -> bool:
        """One pass: a guess for each, or a chunk of its catching up. False if it was not worth running."""
        stakes = {
            each: stake
            for each, start in starts.items()
            if (stake := each.stake(start))
            and each.length <= self._runner.max_length
            and self._reserve(each, starts)
        }
        if sum(stakes.values()) < 1:
            return False
        wanting = iter(stakes)
        while batch := [*islice(wanting, self._most_requests)]:  # several targets may ask for more than fit
            self._draw(batch)
        return True

    def _draw(self, guessers: Sequence[Guesser]) -> None:
        runs = self._runs(guessers)
        results = draw_timed(self._runner, runs, self.costs, self._clock)
        for guesser, run, drawn in zip(guessers, runs, results, strict=True):
            guesser.take(run, drawn)

    def _runs(self, guessers: Sequence[Guesser]) -> list[Run]:
        runs, spare = [], self._most_tokens
        for guesser in guessers:
            runs.append(guesser.run(max(spare, 1)))
            spare -= len(runs[-1].tokens)
        return runs

    def _reserve(self, guesser: Guesser, spared: Container[Guesser]) -> bool:
        """If pages are short, forget the requests that were asked about longest ago."""
        while not self.pool.reserve(guesser.context, guesser.length):
            oldest = next(iter(self._guessers))
            if self._guessers[oldest] in spared:
                return False
            self.release(oldest)
        return True
