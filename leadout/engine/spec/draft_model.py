"""A small model that guesses one token a pass, with the same noise as the target."""

from collections.abc import Iterator, Sequence

from leadout.engine.spec.interface import Ask
from leadout.engine.spec.model_drafter import Guesser, ModelDrafter
from leadout.engine.worker.input_batch import Drawn, Run


class _TokenGuesser(Guesser):
    def catch_up(self, ask: Ask) -> None:
        """Keeps the guesses, and the cache, that the new tokens bear out."""
        context, known = self.context, len(self.context.tokens)
        # The target may have padding rows that this model lacks.
        news = [token if token < self.runner.vocabulary else 0 for token in ask.tokens[known:]]
        context.tokens += news
        right = next((i for i, token in enumerate(news) if self.guesses[i : i + 1] != [token]), len(news))
        spent = len(news) if right == len(news) else len(self.guesses)
        del self.guesses[:spent], self.confidences[:spent]
        if right < len(news):
            context.cached = min(context.cached, known + right)
        if not context.cached:
            self.runner.pool.free(context)
            self.runner.pool.reuse(context)

    def run(self, most_tokens: int) -> Run:
        cached, known = self.context.cached, self.context.tokens
        uncached = known[cached:] + self.guesses[max(cached - len(known), 0) :]
        draws = int(len(uncached) <= most_tokens)
        rules = [*self.tally.rules(known, self.guesses, draws)] if self.tally else []
        return Run(self.context, uncached[:most_tokens], draws, self.ask.sampling, self.ask.offset, rules)

    def take(self, run: Run, drawn: Drawn) -> None:
        super().take(run, drawn)
        self.runner.pool.commit(self.context, self.context.cached + len(run.tokens))


class DraftModel(ModelDrafter):
    _kind = _TokenGuesser

    def draft_ahead(self, request_ids: Sequence[str]) -> Iterator[None]:
        """Drafts what follows if the target accepts everything.

        That is a guess at the target's own token and then a new block. `propose` finds them ready, or drops
        them with the rest at the first miss.
        """
        guessers = [self._guessers[each] for each in request_ids if each in self._guessers]
        starts = {each: min(len(each.guesses), each.ask.block_size) + 1 for each in guessers if each.guesses}
        while self._guess_once(starts):
            yield
