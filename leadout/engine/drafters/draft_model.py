"""A small model that guesses one token a pass, with the same noise as the target."""

import time
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

from leadout.engine.blueprint import Blueprint
from leadout.engine.checkpoint import Checkpoint
from leadout.engine.drafters.interface import Ask, Draft
from leadout.engine.pages import Context
from leadout.engine.runner import Run, Runner, draw_timed
from leadout.engine.steering import Tally


@dataclass(eq=False)
class _Guesser:
    """One request. Its cache covers the known tokens, and then the guesses that follow them."""

    ask: Ask
    context: Context
    tally: Tally | None
    guesses: list[int] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)

    @property
    def length(self) -> int:
        return len(self.context.tokens) + len(self.guesses)

    def uncached(self) -> list[int]:
        cached, known = self.context.cached, self.context.tokens
        return known[cached:] + self.guesses[max(cached - len(known), 0) :]

    def run(self, most_tokens: int) -> Run:
        """A guess, or a chunk of its catching up."""
        chunk = (uncached := self.uncached())[:most_tokens]
        draws = int(chunk == uncached)
        rules = [*self.tally.rules(self.context.tokens, self.guesses, draws)] if self.tally else []
        return Run(self.context, chunk, draws, self.ask.sampling, self.ask.offset, rules)

    def stake(self, start: int) -> float:
        """The share of a pass that its next guess is worth, in a block that begins at guess `start`."""
        if len(self.guesses) >= start + self.ask.block_size:
            return 0.0
        return self.ask.patience.stake(self.confidences[start:]) if self.ask.patience else 1.0


class DraftModel:
    def __init__(
        self,
        runner: Runner,
        most_tokens: int,
        clock: Callable[[], float] = time.monotonic,
        most_requests: int | None = None,
    ) -> None:
        self._runner, self._clock = runner, clock
        self._most_tokens, self._most_requests = most_tokens, most_requests  # in one pass
        self.pool, self.costs = runner.pool, runner.measure_costs()
        self._guessers: dict[str, _Guesser] = {}  # least recently asked first

    @classmethod
    def load(
        cls, blueprint: Blueprint, load: Callable[[Blueprint, Checkpoint], Runner] = Runner.load
    ) -> "DraftModel":
        assert blueprint.drafter is not None
        runner = load(blueprint, blueprint.drafter)
        return cls(runner, blueprint.settings.token_budget, most_requests=runner.capacity.sequences)

    def propose(self, asks: Sequence[Ask]) -> list[Draft]:
        guessers = [self._catch_up(ask) for ask in asks]
        while self._guess_once(dict.fromkeys(guessers, 0)):
            pass
        return [
            Draft(each.guesses[: each.ask.block_size], each.confidences[: each.ask.block_size])
            for each in guessers
        ]

    def draft_ahead(self, request_ids: Sequence[str]) -> Iterator[None]:
        """While the target verifies, draft what follows if it accepts everything. Yields after each pass.

        That is a guess at the target's own token and then a new block. `propose` finds them ready, or drops
        them with the rest at the first miss.
        """
        guessers = [self._guessers[each] for each in request_ids if each in self._guessers]
        starts = {each: min(len(each.guesses), each.ask.block_size) + 1 for each in guessers if each.guesses}
        while self._guess_once(starts):
            yield

    def release(self, request_id: str) -> None:
        if guesser := self._guessers.pop(request_id, None):
            self.pool.free(guesser.context)

    def _catch_up(self, ask: Ask) -> _Guesser:
        """Take in the tokens since the last ask, and keep the guesses and the cache that they bear out."""
        guesser = self._guessers.pop(ask.request_id, None) or self._meet(ask)
        self._guessers[ask.request_id], guesser.ask, context = guesser, ask, guesser.context
        known = len(context.tokens)
        # The target may have padding rows that this model lacks.
        news = [token if token < self._runner.vocabulary else 0 for token in ask.tokens[known:]]
        context.tokens += news
        right = next((i for i, token in enumerate(news) if guesser.guesses[i : i + 1] != [token]), len(news))
        spent = len(news) if right == len(news) else len(guesser.guesses)
        del guesser.guesses[:spent], guesser.confidences[:spent]
        if right < len(news):
            context.cached = min(context.cached, known + right)
        if not context.pages:
            self.pool.reuse(context)
        return guesser

    def _meet(self, ask: Ask) -> _Guesser:
        steering, vocabulary = ask.steering, self._runner.vocabulary
        tally = Tally(steering, ask.sampling.temperature, vocabulary, ask.offset) if steering else None
        return _Guesser(ask, Context([], ask.salt), tally)

    def _guess_once(self, starts: Mapping[_Guesser, int]) -> bool:
        """One pass: a guess for each, or a chunk of its catching up. False if it was not worth running."""
        stakes = {
            each: stake
            for each, start in starts.items()
            if (stake := each.stake(start))
            and each.length <= self._runner.context
            and self._reserve(each, starts)
        }
        if sum(stakes.values()) < 1:
            return False
        wanting = iter(stakes)
        while batch := [*islice(wanting, self._most_requests)]:  # several targets may ask for more than fit
            self._draw(batch)
        return True

    def _draw(self, guessers: Sequence[_Guesser]) -> None:
        runs, spare = [], self._most_tokens
        for guesser in guessers:
            runs.append(guesser.run(max(spare, 1)))
            spare -= len(runs[-1].tokens)
        results = draw_timed(self._runner, runs, self.costs, self._clock)
        for guesser, run, drawn in zip(guessers, runs, results, strict=True):
            guesser.guesses += drawn.tokens
            guesser.confidences += drawn.confidences
            self.pool.commit(guesser.context, guesser.context.cached + len(run.tokens))

    def _reserve(self, guesser: _Guesser, spared: Container[_Guesser]) -> bool:
        """If pages are short, forget the requests that were asked about longest ago."""
        while not self.pool.reserve(guesser.context, guesser.length):
            oldest = next(iter(self._guessers))
            if self._guessers[oldest] in spared:
                return False
            self.release(oldest)
        return True
