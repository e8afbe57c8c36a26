"""Follows each running request's grammar. One that is slow sits out of passes, and holds up no other."""

import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import repeat
from multiprocessing.connection import Connection, wait

from leadout.engine.scheduler import Block, Job
from leadout.structured_output.matcher_pool import MatcherPool
from leadout.structured_output.protocol import MaskRequest, receive_masks, summarize_error

_ANSWERING_S = 5.0  # of CPU time, after which a grammar has failed
# How long a pass waits for a grammar: this share of its own time, but at least so long, or longer if alone.
_PATIENCE_SHARE, _PATIENCE_S, _PATIENCE_ALONE_S = 0.25, 0.004, 0.05


class _Guide:
    """The engine's end of one matcher. It sends questions, and takes the answers when they have come."""

    def __init__(self, matchers: MatcherPool, job: Job, most: int) -> None:
        self._matchers, self._job, self.most = matchers, job, most
        self.tokens: list[int] = []  # that may come next: those forced, or the guesses that were allowed
        self.masks: list[bytes] = []  # before each of those, and after the last; none until it has caught up
        self.error: str | None = None
        self.line: Connection | None = None
        self.unanswered, self._stale, self.asked_at = 0, 0, 0.0
        self._start()

    def advance(self, emitted: list[int]) -> None:
        """Any answer that is still to come is about a place that the reply has now left."""
        self.tokens, self.masks, self._stale = [], [], self.unanswered
        self.ask((emitted, [], self.most))

    def ask(self, question: MaskRequest) -> None:
        if self.line:
            self.unanswered, self.asked_at = self.unanswered + 1, time.monotonic()
            with suppress(OSError):  # the next read finds that it has gone
                self.line.send(question)

    def receive(self, line: Connection) -> None:
        self.unanswered -= 1
        if isinstance(answer := receive_masks(line), str):
            self._fail(answer)
        elif self._stale:
            self._stale -= 1
        else:
            self.tokens, self.masks = answer

    def close(self) -> None:
        if self.line:
            self.line.close()
        self.line, self.unanswered, self._stale = None, 0, 0

    def _start(self) -> None:
        request = self._job.request
        assert request.grammar is not None
        reply = self._job.context.tokens[len(request.prompt) :]
        try:
            self.line = self._matchers.start_matcher(request.grammar, (reply, [], self.most), _ANSWERING_S)
            self.unanswered, self.asked_at = 1, time.monotonic()
        except OSError as error:
            self._fail(f"its process could not be started: {error.strerror}")

    def _fail(self, cause: str) -> None:
        """A guess may have led it where the reply would never go, so it gets a second try without any."""
        self.close()
        if self.most:
            self.most = 0
            self._start()
        else:
            self.error = f"The grammar failed during the reply: {summarize_error(cause)}"


class Guides:
    def __init__(self, matchers: MatcherPool | None, largest_block: int) -> None:
        self._matchers, self._largest_block = matchers, largest_block
        self._guides: dict[Job, _Guide] = {}
        self._patience_s = _PATIENCE_S

    def ready(self, chunks: dict[Job, int], pass_s: float) -> dict[Job, int]:
        """Holds back the last token of each job whose grammar has yet to say what may follow it."""
        for job in chunks:
            if job.request.grammar and job not in self._guides:
                assert self._matchers is not None
                decision = job.request.decision
                most = self._largest_block if decision.revisable or decision.block_size else 0
                self._guides[job] = _Guide(self._matchers, job, most)
        if not self._guides:
            return chunks
        self._patience_s = max(
            _PATIENCE_SHARE * pass_s, _PATIENCE_S if len(chunks) > 1 else _PATIENCE_ALONE_S
        )
        self._listen()
        behind = {job for job, guide in self._guides.items() if not guide.masks}
        sizes = {job: size - (job in behind and size == job.uncached) for job, size in chunks.items()}
        if not any(sizes.values()) and not self.failures():
            wait([*self._pending()], _PATIENCE_ALONE_S)
        return {job: size for job, size in sizes.items() if size}

    def forced(self) -> dict[Job, list[int]]:
        return {job: guide.tokens for job, guide in self._guides.items() if guide.tokens}

    def check(self, blocks: dict[Job, Block]) -> dict[Job, Block]:
        """Cuts each block where its grammar would refuse it, and adds what is then forced."""
        guided = {job: guide for job, guide in self._guides.items() if job in blocks}
        for job, guide in guided.items():
            if blocks[job].guesses and guide.most and not guide.tokens:
                guide.ask(([], [*blocks[job].guesses], blocks[job].room))
        self._listen()
        return blocks | {
            job: blocks[job]._replace(guesses=guide.tokens[: blocks[job].room])
            for job, guide in guided.items()
        }

    def masks(self, job: Job) -> Iterable[bytes | None]:
        """For each place in its block."""
        return self._guides[job].masks if job in self._guides else repeat(None)

    def advance(self, job: Job, emitted: list[int]) -> None:
        if guide := self._guides.get(job):
            guide.advance(emitted)

    def failures(self) -> Mapping[Job, str]:
        return {job: guide.error for job, guide in self._guides.items() if guide.error}

    def release(self, job: Job) -> None:
        if guide := self._guides.pop(job, None):
            guide.close()

    def _pending(self) -> dict[Connection, _Guide]:
        return {guide.line: guide for guide in self._guides.values() if guide.line and guide.unanswered}

    def _listen(self) -> None:
        """Patience runs from when a question was asked, so a slow answer is waited for only once."""
        while pending := self._pending():
            deadline = max(guide.asked_at for guide in pending.values()) + self._patience_s
            if not (answered := set(wait([*pending], max(deadline - time.monotonic(), 0)))):
                return
            for line, guide in pending.items():
                if line in answered:
                    guide.receive(line)
