"""Acceptance as the server would meet it: from anchor to anchor, with the same draws over the whole head."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from leadout.engine.worker.passes import DRAW_DTYPES
from leadout.kernels.backends import kernels_for
from leadout.kernels.interface import SamplingMetadata
from leadout.training.cache import Example
from leadout.training.learners import Learner

_ANCHORS_AT_ONCE = 128


@dataclass
class Acceptance:
    accepted: list[int]  # the steps that got as far as each guess
    steps: int = 0

    def tokens_per_step(self, block_size: int | None = None) -> float:
        return 1 + sum(self.accepted[:block_size]) / max(self.steps, 1)


class Evaluator:
    def __init__(self, learner: Learner) -> None:
        self._learner, self._kernels = learner, kernels_for(learner.device, learner.target.checkpoint.dtype)
        packed = {head: self._kernels.pack(head.cpu()) for head in set(learner.heads)}
        self._heads = [packed[head] for head in learner.heads]

    @torch.no_grad()
    def add(self, examples: Sequence[Example], counts: Acceptance) -> None:
        """The replies advance together, a token at a time, so that they share each reading of the head."""
        walks = [self._walk(example, counts) for example in examples]
        asking = [(walk, question) for walk in walks if (question := next(walk))]
        while asking:
            guesses = self._guess(*zip(*(question for _, question in asking), strict=True))
            answered = ((walk, walk.send(guess)) for (walk, _), guess in zip(asking, guesses, strict=True))
            asking = [(walk, question) for walk, question in answered if question]

    def _walk(self, example: Example, counts: Acceptance) -> Generator[tuple, int, None]:
        """Yields what each guess is drawn from, and is sent the guess. At the end it yields ()."""
        anchor, end, known = example.anchors.start, example.anchors.stop, range(0)
        while anchor < end:
            if anchor not in known:
                known = range(anchor, min(anchor + _ANCHORS_AT_ONCE, end))
                hidden = self._learner.hidden([example], [torch.tensor(known)])
            counts.steps, block = counts.steps + 1, hidden[anchor - known.start]
            for slot, state in enumerate(block[: end - anchor - 1]):  # the last token is the target's own
                if (yield state, slot, (*example.sampling, anchor + 1)) != example.tokens[anchor + 1]:
                    break
                counts.accepted[slot] += 1
                anchor += 1
            anchor += 1
        yield ()

    def _guess(self, states: Sequence[Tensor], slots: Sequence[int], draws: Sequence[tuple]) -> list[int]:
        learner, device = self._learner, self._learner.device
        logits = torch.full((len(states), len(learner.known)), -torch.inf, device=device)
        for head in {id(self._heads[slot]): self._heads[slot] for slot in slots}.values():
            rows = [row for row, slot in enumerate(slots) if self._heads[slot] is head]
            scores = learner.finish(self._kernels.linear(torch.stack([states[row] for row in rows]), head))
            logits[torch.tensor(rows)[:, None], learner.vocabulary] = scores[:, : len(learner.vocabulary)]
        columns = zip(zip(*draws, strict=True), DRAW_DTYPES, strict=True)
        fields = (torch.tensor(column, dtype=dtype, device=device) for column, dtype in columns)
        return self._kernels.sample(logits, SamplingMetadata(*fields))[0].tolist()
