"""A server on a simulated clock, whose models take stated times and replay recorded acceptance.

Its scheduler is a small one with no prefix cache, so that a fixed block size takes microseconds a step.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from leadout.engine.sequence import Sequence

# The seconds of a pass, from the time of day and its (tokens, attended, kv_tokens), as `CostCurve` has them.
PassTime = Callable[[float, int, int, int], float]


class Hardware(NamedTuple):
    """What a target and its draft model really take."""

    target: PassTime
    drafter: PassTime
    token_budget: int
    is_cpu: bool  # so that the drafter shows its confidences, and may stop early
    host_s: float = 0.0  # of any step, where the device does not hide it
    planning_s: float = 0.0  # more of that in each step under `auto`
    hop_s: float = 0.0  # of each call to the drafter


class Script(NamedTuple):
    """One request, and how the drafter will fare on it."""

    prompt_tokens: int
    max_tokens: int  # the reply may end sooner
    right_in_a_row: list[int]  # for each token of the reply: the draft tokens that are right from there on
    confidences: list[float]  # likewise


@dataclass(eq=False, slots=True)
class Progress:
    """A request's progress."""

    script: Script
    length: int  # its tokens so far
    end: int  # its length once the reply has ended
    computed: int = 0
    sequence: Sequence | None = None  # as the speculator knows it


Chunk = tuple[Progress, int]  # and the number of its tokens to prefill


class FixedServer:
    """Serves with one block size, which is 0 for bypass."""

    def __init__(self, hardware: Hardware, block_size: int, cache_tokens: float = math.inf) -> None:
        self.now = 0.0
        self._hardware = hardware
        self._block_size = block_size
        self._cache_tokens = cache_tokens
        self._waiting: deque[Progress] = deque()
        self._running: list[Progress] = []

    def serve(self, scripts: Iterable[Script], streams: int, in_rounds: bool = False) -> float:
        """Serve the requests, and return the seconds that it took.

        Each stream sends its next request when its last one ends, or `in_rounds`, when all of them have.
        """
        started_at = self.now
        unsent = deque(scripts)
        while unsent or self._running or self._waiting:
            if not in_rounds or not (self._running or self._waiting):
                while unsent and len(self._running) + len(self._waiting) < streams:
                    self._add(unsent.popleft())
            self._step(*self._schedule())
            for stream in [stream for stream in self._running if stream.length >= stream.end]:
                self._evict(stream)
        return self.now - started_at

    def _add(self, script: Script) -> None:
        end = script.prompt_tokens + len(script.right_in_a_row)
        self._waiting.append(Progress(script, script.prompt_tokens, end))

    def _evict(self, stream: Progress) -> None:
        self._running.remove(stream)
        stream.computed = 0

    def _schedule(self) -> tuple[list[Chunk], list[Progress]]:
        """Preempt the newest if the cache is full, admit in order, and divide the token budget."""
        running = self._running
        if self._waiting or self._cache_tokens < math.inf:
            used = sum([stream.length for stream in running])
            while used > self._cache_tokens:
                used -= running[-1].length
                self._waiting.appendleft(running[-1])
                self._evict(running[-1])
            self._admit(used)

        chunks = []
        decodes = []
        spare = self._hardware.token_budget - len(running)
        for stream in running:
            uncomputed = stream.length - stream.computed
            if uncomputed == 1 and stream.length > stream.script.prompt_tokens:
                decodes.append(stream)
            else:
                size = min(uncomputed, 1 + spare)
                chunks.append((stream, size))
                spare -= size - 1
        return chunks, decodes

    def _admit(self, used: int) -> None:
        uncomputed = sum([stream.length - stream.computed for stream in self._running])
        while self._waiting and uncomputed < self._hardware.token_budget:
            length = self._waiting[0].length
            if used + length > self._cache_tokens:
                return
            self._running.append(self._waiting.popleft())
            used += length
            uncomputed += length

    def _step(self, chunks: list[Chunk], decodes: list[Progress]) -> None:
        hardware = self._hardware
        block_size = self._block_size
        tokens, attended, kv_tokens = pass_shape([(stream.computed, size) for stream, size in chunks])
        if block_size and chunks:
            self.now += hardware.drafter(self.now, tokens, attended, kv_tokens)
        commit_chunks(chunks)

        num_drafting = 0
        num_passes = 0
        num_behind = 0  # whose last draft token is accepted, which the drafter has not been run on
        draft_kv_tokens = 0
        for stream in decodes:
            script = stream.script
            length = stream.length
            generated = length - script.prompt_tokens
            size = min(block_size, script.max_tokens - generated - 1)
            accepted = min(script.right_in_a_row[generated], size)
            tokens += 1 + size
            attended += (1 + size) * length
            kv_tokens += length
            if size:
                num_drafting += 1
                num_passes = max(num_passes, size)
                draft_kv_tokens += length
                if accepted == size:
                    num_behind += 1
            stream.computed = length + accepted
            stream.length = length + accepted + 1
        if num_drafting:
            first_s = hardware.drafter(self.now, num_drafting + num_behind, draft_kv_tokens, draft_kv_tokens)
            later_s = hardware.drafter(self.now, num_drafting, draft_kv_tokens, draft_kv_tokens)
            self.now += hardware.hop_s + first_s + (num_passes - 1) * later_s
        self.now += hardware.host_s + hardware.target(self.now, tokens, attended, kv_tokens)


def pass_shape(runs: list[tuple[int, int]]) -> tuple[int, int, int]:
    """The (tokens, attended, kv_tokens) of a pass, from each sequence's (cached, new) tokens."""
    tokens = 0
    attended = 0
    kv_tokens = 0
    for cached, new in runs:
        tokens += new
        attended += new * (cached + (new + 1) // 2)
        kv_tokens += cached + new
    return tokens, attended, kv_tokens


def commit_chunks(chunks: list[Chunk]) -> None:
    for stream, size in chunks:
        stream.computed += size
        if stream.computed == stream.length:
            stream.length += 1
