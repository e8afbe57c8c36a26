"""Drafting from the target's features: token by token, or a whole block in one pass.

The target keeps few features, so such a drafter cannot rebuild all that it has missed. Its context then
lacks that stretch, and what follows is read as if it came next.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, cast

import torch
from torch import Tensor

from leadout.engine.kv_cache.pages import Context
from leadout.engine.spec.interface import Ask
from leadout.engine.spec.model_drafter import Guesser, ModelDrafter
from leadout.engine.worker.input_batch import Drawn, Run
from leadout.engine.worker.model_runner import ModelRunner
from leadout.engine.worker.passes import Passes
from leadout.models.drafters.dflash import DFlash, DFlashPrefill
from leadout.policy.costs import CostCurve


@dataclass(eq=False)
class _Reader(Guesser):
    shift: ClassVar[int]  # a row of its cache is the features of one position and the token so much later

    unread: Tensor = field(default_factory=lambda: torch.empty(0))  # for the context's uncached tokens
    position: int = 0  # the target's, up to which it has been sent features
    up_to_date: bool = False  # it has been sent the features just before the anchor

    def catch_up(self, ask: Ask) -> None:
        """The rows that came of guesses are dropped, right or not, for those of the target's features."""
        context, pool = self.context, self.runner.pool
        context.cached = min(context.cached, len(context.tokens))
        self.position -= len(context.tokens) - context.cached  # those that found no room
        del context.tokens[context.cached :]
        self.guesses, self.confidences, self.unread, self.up_to_date = [], [], torch.empty(0), False
        if ask.features is None:
            return
        # After a late answer, the target sends again what it cannot know to have arrived.
        start, rows = max(ask.features.start, self.position), ask.features.rows
        self.unread, self.position = rows[start - ask.features.start :], ask.features.start + len(rows)
        if not context.tokens:
            pool.free(context)
            self.context = context = self._longest_prefix(ask, start)
        context.tokens += ask.tokens[start + self.shift : start + self.shift + len(self.unread)]
        self.up_to_date = len(self.unread) > 0

    def stake(self, start: int) -> float:
        return 1.0 if len(self.unread) else super().stake(start) * self.up_to_date

    def take(self, run: Run, drawn: Drawn) -> None:
        super().take(run, drawn)
        self.unread = self.unread[len(run.tokens) :]
        self.runner.pool.commit(self.context, self.context.cached + len(run.tokens))

    def _reading(self, most_tokens: int) -> tuple[list[int], Tensor]:
        rows = self.unread[:most_tokens]
        return self.context.tokens[self.context.cached : self.context.cached + len(rows)], rows

    def _run(self, tokens: list[int], draws: int, features: Tensor | None) -> Run:
        """With the noise of the target's positions, which are not those of the context."""
        last = self.ask.offset + len(self.ask.tokens) + len(self.guesses) + draws - 1
        offset, rules = last - self.context.cached - len(tokens), self.rules(min(draws, 1)) * draws
        return Run(self.context, tokens, draws, self.ask.sampling, offset, rules, features, tapped=True)

    def _longest_prefix(self, ask: Ask, length: int) -> Context:
        """A context that holds as many of the first `length` rows as are cached, and no other tokens."""
        pool, salt = self.runner.pool, f"{ask.tokens[: self.shift]} {ask.salt}"
        pool.reuse(wanted := Context(ask.tokens[self.shift : self.shift + length], salt), length)
        found = Context(wanted.tokens[: wanted.cached], salt)
        pool.free(wanted)  # first, as there may be room for only one more window
        pool.reuse(found, len(found.tokens))
        return found


class _ChainGuesser(_Reader):
    shift = 1
    _state: Tensor  # what stands in for the target's features in its next guess

    def run(self, most_tokens: int) -> Run:
        if not len(self.unread):
            return self._run(self.guesses[-1:], 1, self._state)
        tokens, rows = self._reading(most_tokens)
        return self._run(tokens, int(len(rows) == len(self.unread) and self.ask.block_size > 0), rows)

    def take(self, run: Run, drawn: Drawn) -> None:
        super().take(run, drawn)
        self._state = cast(Tensor, drawn.features)[-1:]


class ChainDrafter(ModelDrafter):
    """EAGLE-3 and MTP: each guess is fed back, with the network's own state in place of features."""

    _kind = _ChainGuesser


class _BlockGuesser(_Reader):
    shift = 0

    @property
    def length(self) -> int:
        return min(len(self.context.tokens) + self._network.num_query_tokens, self.runner.max_length)

    def stake(self, start: int) -> float:
        """A Target with a longer context than this drafter's may be asking, in a rolling restart."""
        wanted = len(self.unread) or (self.up_to_date and self.ask.block_size and not self.guesses)
        return float(bool(wanted) and self.length > len(self.context.tokens) + 1)

    def run(self, most_tokens: int) -> Run:
        """The block is always as long, since that changes each guess in it."""
        if len(self.unread):
            tokens, rows = self._reading(most_tokens)
            return self._run(tokens, 0, rows)
        masks = [self._network.mask_token] * (self.length - len(self.context.tokens) - 1)
        return self._run([self.ask.tokens[-1], *masks], len(masks), None)

    @property
    def _network(self) -> DFlash:
        return cast(DFlash, self.runner.model)


class BlockDrafter(ModelDrafter):
    """DFlash: one cheap pass turns features into keys and values, and another fills in a masked block."""

    _kind = _BlockGuesser

    @cached_property
    def _context_runner(self) -> ModelRunner:
        runner = self._runner
        reader = DFlashPrefill(cast(DFlash, runner.model))
        return replace(runner, passes=Passes(reader, runner.passes.kernels, runner.stores, runner.vocabulary))

    def _measure_costs(self) -> CostCurve:
        network, costs = cast(DFlash, self._runner.model), super()._measure_costs()
        return replace(
            costs, block_rows=network.num_query_tokens, reading_share=network.prefill_cost_fraction
        )

    def _draw(self, guessers: Sequence[Guesser]) -> None:
        if not (readers := [each for each in guessers if each.context.cached < len(each.context.tokens)]):
            super()._draw(guessers)
            return
        runs = self._runs(readers)
        for reader, run, drawn in zip(readers, runs, self._context_runner.draw(runs), strict=True):
            reader.take(run, drawn)


class _BorrowingGuesser(Guesser):
    _state: Tensor

    @property
    def length(self) -> int:
        return 0

    def catch_up(self, ask: Ask) -> None:
        self.guesses, self.confidences = [], []

    def stake(self, start: int) -> float:
        return super().stake(start) if self.ask.features else 0.0

    def run(self, most_tokens: int) -> Run:
        ask = self.ask
        assert ask.features and ask.features.context
        tokens, state = (self.guesses, self._state) if self.guesses else (ask.tokens, ask.features.rows[-1:])
        offset = 1 + len(self.guesses)
        return Run(ask.features.context, tokens[-1:], 1, ask.sampling, offset, self.rules(1), state, True)

    def take(self, run: Run, drawn: Drawn) -> None:
        super().take(run, drawn)
        self._state = cast(Tensor, drawn.features)


class BorrowingDrafter(ModelDrafter):
    """Gemma 4's assistant: a chain that has no cache, and attends to the target's."""

    _kind = _BorrowingGuesser
