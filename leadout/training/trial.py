"""Tries a drafter of any method in the engine: how long its steps take, and how many tokens they give."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import median

from leadout.engine.config import EngineSettings
from leadout.engine.engine import Engine
from leadout.engine.request import Request
from leadout.engine.resolved_config import ResolvedConfig
from leadout.policy.admission import Decision
from leadout.training.evaluation import AcceptanceStats
from leadout.training.feature_cache import Example

TRIAL_S = 20.0  # about what the passes of `Trial.measure_acceptance` take

_TIMED_STEPS = 5
_MAX_STREAMS = 8
_MAX_REPLY_TOKENS = 128
_ROWS_PER_REPLY_TOKEN = 3  # in the target's passes, rejected draft tokens included
_MIN_PROMPTS = 2


class Trial:
    """An engine with the drafter that some settings name."""

    def __init__(self, settings: EngineSettings) -> None:
        resolved = ResolvedConfig.resolve(replace(settings, max_num_seqs=_MAX_STREAMS))
        self._engine = Engine.load(resolved)
        self._largest_block = settings.largest_block
        self._token_budget = settings.token_budget
        self._max_model_len = resolved.limits.context

    def time_steps(self, example: Example) -> list[float]:
        """Return one stream's seconds a step, at each block size from 0."""
        step_seconds = []
        for block_size in range(self._largest_block + 1):
            max_tokens = (_TIMED_STEPS + 2) * (block_size + 1)
            prompt_length = min(example.prompt_length, max(self._max_model_len - max_tokens, 1))
            max_tokens = min(max_tokens, self._max_model_len - prompt_length)
            request = Request(example.tokens[:prompt_length], max_tokens, example.sampling)
            step_seconds.append(self._median_step_seconds(_with_block_size(request, block_size)))
        return step_seconds

    def affordable_requests(self, examples: Iterable[Example]) -> list[Request]:
        """The requests of as many of the first examples as this machine can answer in the trial's time."""
        token_s = self._engine.costs.seconds(self._token_budget) / self._token_budget
        requests: list[Request] = []
        seconds = 0.0
        for example in examples:
            max_tokens = min(len(example.tokens) - example.prompt_length, _MAX_REPLY_TOKENS)
            seconds += token_s * (example.prompt_length + _ROWS_PER_REPLY_TOKEN * max_tokens)
            if seconds > TRIAL_S and len(requests) >= _MIN_PROMPTS:
                break
            requests.append(Request(example.tokens[: example.prompt_length], max_tokens, example.sampling))
        return requests

    def measure_acceptance(self, requests: Sequence[Request]) -> AcceptanceStats:
        """Answer the requests at the largest block size, and count the draft tokens that are accepted."""
        stats = AcceptanceStats([0] * self._largest_block)
        for request in requests:
            # With a salt of its own, the target computes every hidden state that a drafter may want.
            self._engine.add(_with_block_size(replace(request, cache_salt=request.id), self._largest_block))
        decoding: set[str] = set()
        while self._engine.scheduler.depth:
            for request_id, output in self._engine.step().items():
                if request_id in decoding:
                    stats.add_step(num_accepted=len(output.tokens) - 1)
                decoding.add(request_id)
        return stats

    def _median_step_seconds(self, request: Request) -> float:
        """Run a request alone for a few steps, and return the median time between its outputs."""
        self._engine.add(request)
        output_times: list[float] = []
        while self._engine.scheduler.depth and len(output_times) <= _TIMED_STEPS:
            if self._engine.step():  # a prefill chunk gives no output
                output_times.append(time.perf_counter())
        self._engine.remove(request.id)
        return median(later - earlier for earlier, later in pairwise(output_times))


def _with_block_size(request: Request, block_size: int) -> Request:
    return request.with_decision(Decision(block_size, "set by the request", "request"))
