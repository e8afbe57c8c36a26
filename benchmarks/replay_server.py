"""A server on a simulated clock, whose models take stated times and replay recorded acceptance.

Under `auto` the speculator, the block sizer, the planner and the cost curves are real. They are told nothing:
they time the models as they would real ones. The scheduler is a small one with no prefix cache, so that a
fixed block size takes microseconds a step.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from benchmarks.stand_ins import CPU
from leadout.engine.config import EngineSettings, SpeculativeSettings
from leadout.engine.request import GREEDY, Request
from leadout.engine.sequence import Sequence
from leadout.engine.spec.proposer import Proposer
from leadout.engine.spec.speculator import Speculator
from leadout.engine.step_plan import ProposalRequest, ScheduledSequence, SequenceOutput, StepOutput, StepPlan
from leadout.engine.worker.input_batch import InputBatch
from leadout.engine.worker.stream import Stream
from leadout.policy.admission import Arrival
from leadout.policy.costs import CostCurve

# The seconds of a pass, from the time of day and its (tokens, attended, kv_tokens), as `CostCurve` has them.
PassTime = Callable[[float, int, int, int], float]

MAX_STREAMS = 64
_RIGHT = 1  # every true token
_WRONG = 0
_FORECAST_PERIOD_S = 5.0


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
class _Stream:
    """A request's progress."""

    script: Script
    length: int  # its tokens so far
    end: int  # its length once the reply has ended
    computed: int = 0
    sequence: Sequence | None = None  # as the speculator knows it


_Chunk = tuple[_Stream, int]  # and the number of its tokens to prefill


class FixedServer:
    """Serves with one block size, which is 0 for bypass."""

    def __init__(self, hardware: Hardware, block_size: int, cache_tokens: float = math.inf) -> None:
        self.now = 0.0
        self._hardware = hardware
        self._block_size = block_size
        self._cache_tokens = cache_tokens
        self._waiting: deque[_Stream] = deque()
        self._running: list[_Stream] = []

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
        self._waiting.append(_Stream(script, script.prompt_tokens, end))

    def _evict(self, stream: _Stream) -> None:
        self._running.remove(stream)
        stream.computed = 0

    def _schedule(self) -> tuple[list[_Chunk], list[_Stream]]:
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

    def _step(self, chunks: list[_Chunk], decodes: list[_Stream]) -> None:
        hardware = self._hardware
        block_size = self._block_size
        tokens, attended, kv_tokens = _pass_of([(stream.computed, size) for stream, size in chunks])
        if block_size and chunks:
            self.now += hardware.drafter(self.now, tokens, attended, kv_tokens)
        _commit_chunks(chunks)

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


class AutoServer(FixedServer):
    """Serves under `policy: auto`, with `copy_first` off, since no fixed block size copies."""

    def __init__(
        self, hardware: Hardware, cache_tokens: float = math.inf, block_size: int | None = None
    ) -> None:
        """Start up. With a `block_size`, every request asks for that one."""
        super().__init__(hardware, 0, cache_tokens)
        speculative = SpeculativeSettings(model="drafter", copy_first=False)
        settings = EngineSettings("target", speculative_config=speculative)
        self._policy = settings.policy()
        self._override = block_size
        self._costs = self.profile(hardware.target)
        self._drafter = _Drafter(self, hardware)
        batch = InputBatch(Stream(CPU, lambda: self.now), settings, max_model_len=1)  # which nothing uses
        self.speculator = Speculator(speculative, hardware.token_budget, self._drafter, batch, self._costs)
        self._forecast = self.speculator.sizer.forecast(MAX_STREAMS)
        self._forecast_at = self.now

    def profile(self, pass_time: PassTime) -> CostCurve:
        """Time a model as a profile run does."""
        sequences = 1 if self._hardware.is_cpu else 16

        def time_pass(tokens: int, cached: int) -> float:
            seconds = pass_time(self.now, tokens, tokens * cached, sequences * cached)
            self.now += seconds
            return seconds

        return CostCurve.measure(time_pass, 2048, sequences)

    def _add(self, script: Script) -> None:
        super()._add(script)
        if self.now > self._forecast_at + _FORECAST_PERIOD_S:
            self._forecast = self.speculator.sizer.forecast(MAX_STREAMS)
            self._forecast_at = self.now
        depth = len(self._running) + len(self._waiting)
        arrival = Arrival(depth, script.prompt_tokens, script.max_tokens, self._override, self._forecast)
        prompt = [_RIGHT] * script.prompt_tokens
        request = Request(prompt, script.max_tokens, GREEDY, decision=self._policy.decide(arrival), id="")
        sequence = Sequence(request, self.now)
        self._waiting[-1].sequence = sequence
        self._drafter.scripts[sequence] = script

    def _evict(self, stream: _Stream) -> None:
        super()._evict(stream)
        sequence = stream.sequence
        assert sequence is not None
        sequence.is_removed = stream.length >= stream.end
        self.speculator.release(sequence)

    def _step(self, chunks: list[_Chunk], decodes: list[_Stream]) -> None:
        plan = self._plan(chunks, decodes)
        step = StepOutput(plan)
        started_at = self.now
        self.speculator.propose(plan)
        step.drafting_s = self.now - started_at

        shape = _pass_of([(each.start, each.num_tokens + each.num_draft_tokens) for each in plan.scheduled])
        step.verifying_s = self._hardware.target(self.now, *shape)
        self._costs.observe(*shape, step.verifying_s)
        self.now += step.verifying_s + self._hardware.host_s

        _commit_chunks(chunks)
        for stream, scheduled in zip([stream for stream, _ in chunks] + decodes, plan.scheduled, strict=True):
            sequence = scheduled.sequence
            old_length = len(sequence.tokens)
            if scheduled.is_decode:
                right = stream.script.right_in_a_row[old_length - stream.script.prompt_tokens]
                stream.length = min(old_length + min(right, scheduled.num_draft_tokens) + 1, stream.end)
                stream.computed = stream.length - 1
                self._drafter.roll_back(sequence, stream.computed)
            tokens = [_RIGHT] * (stream.length - old_length)
            sequence.tokens += tokens
            sequence.start_time = started_at
            step.sequences.append(
                SequenceOutput(scheduled, old_length, tokens, scheduled.num_draft_tokens, 0, 0)
            )
        self.speculator.learn(step)

    def _num_about_to_start(self) -> int:
        """How many of the waiting requests the cache has room for, as the real scheduler estimates it."""
        if not self._waiting or self._cache_tokens == math.inf:
            return len(self._waiting)
        free = self._cache_tokens - sum([stream.length for stream in self._running])
        wanted = sum([stream.length for stream in self._waiting])
        return int(len(self._waiting) * min(free / wanted, 1))

    def _plan(self, chunks: list[_Chunk], decodes: list[_Stream]) -> StepPlan:
        """Have the block sizer plan a step. It may shorten `chunks`."""
        sizer = self.speculator.sizer
        plan = StepPlan()
        for stream, size in chunks:
            assert stream.sequence is not None
            stream.sequence.cache.num_computed = stream.computed
            is_last = stream.computed + size == stream.length
            plan.scheduled.append(ScheduledSequence(stream.sequence, False, stream.computed, size, is_last))
        for stream in decodes:
            sequence = stream.sequence
            assert sequence is not None
            scheduled = ScheduledSequence(sequence, True, stream.computed, 1, True)
            scheduled.max_draft_tokens = min(sizer.max_block_size(sequence), sequence.max_left - 1)
            plan.scheduled.append(scheduled)
        sizer.plan(plan, len(self._running) + self._num_about_to_start())
        if self._hardware.planning_s and not self.speculator.stats.account.is_backed_off:
            with self.speculator.stats.host_timer():
                self.now += self._hardware.planning_s
        for index, (stream, _) in enumerate(chunks):
            chunks[index] = (stream, plan.scheduled[index].num_tokens)
        return plan


class _Drafter(Proposer):
    """A draft model that reads its tokens and confidences from each request's script."""

    keeps_kv_cache = True

    def __init__(self, server: AutoServer, hardware: Hardware) -> None:
        self._server = server
        self._hardware = hardware
        self.costs = server.profile(hardware.drafter)
        self.stops_early = hardware.is_cpu
        self.scripts: dict[Sequence, Script] = {}

    def submit(self, requests: list[ProposalRequest]) -> None:
        self._server.now += self._hardware.hop_s
        prefilling = [request for request in requests if not request.block_size]
        if prefilling:
            self._run_pass([(request.start, request.end - request.start) for request in prefilling])
        for request in prefilling:
            request.sequence.draft.num_prefilled = request.end

        drafting = [request for request in requests if request.block_size]
        while drafting:
            gains = [_marginal_gain(request) for request in drafting]
            if sum(gains) < 1:
                return
            drafting = [request for request, gain in zip(drafting, gains, strict=True) if gain > 0]
            self._run_pass([self._draft_one_token(request) for request in drafting])

    def collect(self, requests: list[ProposalRequest]) -> None:
        """Do nothing, since `submit` has filled in the requests already."""

    def release(self, sequence: Sequence) -> None:
        if sequence.is_removed:
            del self.scripts[sequence]

    def roll_back(self, sequence: Sequence, valid_end: int) -> None:
        """Drop the rejected draft tokens from a sequence's cache."""
        if sequence.draft.num_prefilled:
            sequence.draft.num_prefilled = min(sequence.draft.num_prefilled, valid_end)

    def _draft_one_token(self, request: ProposalRequest) -> tuple[int, int]:
        """Add a token to a request's block, and return the (cached, new) tokens of the pass that makes it."""
        script = self.scripts[request.sequence]
        position = min(request.end + request.num_drafted - script.prompt_tokens, len(script.confidences) - 1)
        request.tokens.append(_RIGHT if script.right_in_a_row[position] else _WRONG)
        request.confidences.append(script.confidences[position])
        end = request.end + request.num_drafted
        request.num_drafted += 1
        if request.skips_prefix:
            return 0, end - request.start
        draft = request.sequence.draft
        start = min(draft.num_prefilled or 0, end - 1)
        draft.num_prefilled = end
        return start, end - start

    def _run_pass(self, runs: list[tuple[int, int]]) -> None:
        shape = _pass_of(runs)
        seconds = self._hardware.drafter(self._server.now, *shape)
        self.costs.observe(*shape, seconds)
        self._server.now += seconds


def _marginal_gain(request: ProposalRequest) -> float:
    if request.num_drafted >= request.block_size:
        return 0.0
    return request.thresholds.marginal_gain(request.confidences) if request.thresholds else 1.0


def _pass_of(runs: list[tuple[int, int]]) -> tuple[int, int, int]:
    """The (tokens, attended, kv_tokens) of a pass, from each sequence's (cached, new) tokens."""
    tokens = 0
    attended = 0
    kv_tokens = 0
    for cached, new in runs:
        tokens += new
        attended += new * (cached + (new + 1) // 2)
        kv_tokens += cached + new
    return tokens, attended, kv_tokens


def _commit_chunks(chunks: list[_Chunk]) -> None:
    for stream, size in chunks:
        stream.computed += size
        if stream.computed == stream.length:
            stream.length += 1
