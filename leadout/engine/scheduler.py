"""Continuous batching: which requests run in the next pass, and how many tokens of each."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from leadout.engine.kv_cache.pages import Context, PagePool
from leadout.engine.request import FinishReason, Request, TokenLogprobs
from leadout.engine.worker.sampler import Tally
from leadout.kernels.constants import PAGE_SIZE


@dataclass(eq=False)
class Job:
    """A request in the engine."""

    request: Request
    arrived: float = 0.0
    started: float | None = None  # when its first pass began
    reused: int = 0
    preemptions: int = 0  # that no step has reported yet
    context: Context = field(init=False)
    tally: Tally | None = None
    prompt_scores: list[TokenLogprobs] = field(
        default_factory=list
    )  # so far, until its first step takes them

    def __post_init__(self) -> None:
        self.context = Context([*self.request.prompt, *self.request.resumed], self.request.cache_salt)

    @property
    def generated(self) -> int:
        return len(self.context.tokens) - len(self.request.prompt)

    @property
    def left(self) -> int:
        return self.request.max_tokens - self.generated

    @property
    def uncached(self) -> int:
        return len(self.context.tokens) - self.context.cached

    @property
    def unscored(self) -> int | None:
        """The first position whose logits are still needed to score the prompt."""
        return None if self.request.prompt_logprobs is None or self.generated else len(self.prompt_scores)

    @property
    def decoding(self) -> bool:
        return self.generated > 0 and self.uncached == 1

    def to_score(self, size: int) -> Sequence[int]:
        """The prompt's tokens whose odds a chunk of `size` gives, less any scored before a preemption."""
        if self.unscored is None:
            return ()
        return self.request.prompt[self.unscored + 1 : self.context.cached + size + 1]

    def extend(self, tokens: list[int]) -> tuple[list[int], FinishReason | None]:
        """Appends tokens up to the one that ends the reply, and returns those."""
        if tokens and not self.left:
            return [], "length"
        for count, token in enumerate(tokens, 1):
            self.context.tokens.append(token)
            if token in self.request.end_tokens:
                return tokens[:count], "stop"
            if not self.left:
                return tokens[:count], "length"
        return tokens, None


class Block(NamedTuple):
    """What a pass verifies for a job, after its own tokens."""

    guesses: Sequence[int] = ()
    copied: bool = False  # from the context or the grammar, in place of a model's
    room: int = 0  # for how many guesses pages are reserved


class Scheduler:
    """First come, first served. When pages run out the newest request gives way, and is recomputed later."""

    def __init__(self, pool: PagePool, most_requests: int, most_tokens: int) -> None:
        self._pool, self._most_tokens = pool, most_tokens
        self._most_requests = min(most_requests, most_tokens)
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self.preemptions = 0
        self._short_of_pages = False

    @property
    def depth(self) -> int:
        return len(self.running) + len(self.waiting)

    @property
    def crowd(self) -> int:
        """How many will be decoding together once the prompts in hand are read."""
        return len(self.running) if self._short_of_pages else min(self.depth, self._most_requests)

    @property
    def pressure(self) -> float:
        """The pages that running and waiting requests need, as a share of all. It may exceed 1."""
        wanted = sum(math.ceil(len(job.context.tokens) / PAGE_SIZE) for job in [*self.waiting])
        return (self._pool.used + wanted) / self._pool.size

    def schedule(self) -> dict[Job, int]:
        """The jobs of the next pass, each with its number of uncached tokens to run."""
        self._make_room()
        self._admit()
        chunks, spare = {}, self._most_tokens - len(self.running)
        for job in self.running:
            chunks[job] = 1 + min(job.uncached - 1, spare)
            spare -= chunks[job] - 1
        return chunks

    def remove(self, job: Job) -> None:
        (self.running if job in self.running else self.waiting).remove(job)
        self._pool.free(job.context)

    def _make_room(self) -> None:
        placed = 0
        while placed < len(self.running):
            context = self.running[placed].context
            if self._pool.reserve(context, len(context.tokens)):
                placed += 1
            else:
                newest = self.running.pop()
                self._pool.free(newest.context)
                self.waiting.appendleft(newest)
                self.preemptions += 1
                newest.preemptions += 1

    def _admit(self) -> None:
        """A request enters only with room for its whole prompt, so that no prefill is thrown away."""
        self._short_of_pages = False
        tokens = sum(job.uncached for job in self.running)
        while self.waiting and len(self.running) < self._most_requests and tokens < self._most_tokens:
            job = self.waiting[0]
            self._pool.reuse(job.context, job.unscored)
            if not self._pool.reserve(job.context, len(job.context.tokens)):
                self._pool.free(job.context)
                self._short_of_pages = True
                return
            if not job.generated:
                job.reused = job.context.cached
            self.running.append(self.waiting.popleft())
            tokens += job.uncached
