"""The replay's server under `policy: auto`.

The speculator, the block sizer, the planner and the cost curves are real. They are told nothing: they time
the models as they would real ones.
"""

import math

from benchmarks.replay_server import (
    Chunk,
    FixedServer,
    Hardware,
    PassTime,
    Progress,
    Script,
    commit_chunks,
    pass_shape,
)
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

MAX_STREAMS = 64
_RIGHT = 1  # every true token
_WRONG = 0
_FORECAST_PERIOD_S = 5.0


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

    def _evict(self, stream: Progress) -> None:
        super()._evict(stream)
        sequence = stream.sequence
        assert sequence is not None
        sequence.is_removed = stream.length >= stream.end
        self.speculator.release(sequence)

    def _step(self, chunks: list[Chunk], decodes: list[Progress]) -> None:
        plan = self._plan(chunks, decodes)
        step = StepOutput(plan)
        started_at = self.now
        self.speculator.propose(plan)
        step.drafting_s = self.now - started_at

        shape = pass_shape([(each.start, each.num_tokens + each.num_draft_tokens) for each in plan.scheduled])
        step.verifying_s = self._hardware.target(self.now, *shape)
        self._costs.observe(*shape, step.verifying_s)
        self.now += step.verifying_s + self._hardware.host_s

        commit_chunks(chunks)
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

    def _plan(self, chunks: list[Chunk], decodes: list[Progress]) -> StepPlan:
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
        shape = pass_shape(runs)
        seconds = self._hardware.drafter(self._server.now, *shape)
        self.costs.observe(*shape, seconds)
        self._server.now += seconds


def _marginal_gain(request: ProposalRequest) -> float:
    if request.num_drafted >= request.block_size:
        return 0.0
    return request.thresholds.marginal_gain(request.confidences) if request.thresholds else 1.0
