"""Generates the training data: the target's reply to each prompt, and its hidden states.

The hidden states are captured from the forward passes that generate the replies, so none is computed twice.
"""

from collections.abc import Callable, Iterable, Iterator
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from leadout.engine.engine import Engine
from leadout.engine.observer import HiddenStateObserver
from leadout.engine.request import Request
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.sequence import Sequence
from leadout.engine.worker.input_batch import InputBatch
from leadout.engine.worker.model_runner import ModelRunner
from leadout.kernels.constants import PAGE_SIZE
from leadout.policy.costs import CostCurve
from leadout.structured_output.matcher_pool import MatcherPool
from leadout.training.feature_cache import FeatureCache
from leadout.training.prompts import TrainingPrompt


def generate_examples(
    resolved: ResolvedConfig,
    matchers: MatcherPool,
    prompts: Iterator[TrainingPrompt],
    cache: FeatureCache,
    on_error: Callable[[str], object],
    should_continue: Callable[[int], bool],
) -> None:
    """Run the prompts through the target, and store each with its reply and hidden states in `cache`.

    `should_continue` is called before each step with the number of finished prompts. Once it returns False,
    replies of at least a page are stored as unfinished, and shorter ones are dropped.
    """
    capture = _HiddenStateCapture(cache)
    engine = load_observed_engine(resolved, cache.layer_ids, capture, matchers)
    running: dict[str, tuple[TrainingPrompt, Sequence]] = {}
    num_finished = 0

    while should_continue(num_finished):
        while len(running) < resolved.settings.max_num_seqs:
            next_prompt = next(prompts, None)
            if next_prompt is None:
                break
            request = _engine_request(next_prompt)
            running[request.id] = (next_prompt, engine.add(request))
        if not running:
            return
        for request_id, output in engine.step().items():
            prompt, sequence = running[request_id]
            if output.error:
                on_error(f"{prompt.location}: {output.error}")
                del running[request_id]
                continue
            prompt.reply.add(output)
            if prompt.reply.finish_reason:
                engine.remove(request_id)
                del running[request_id]
                _store_example(cache, prompt, capture.partial_pages[sequence])
                num_finished += 1

    for prompt, sequence in running.values():
        # A preempted sequence has yet to recompute the hidden states of its last page.
        is_current = capture.ends.get(sequence) == len(sequence.tokens) - 1
        if is_current and len(prompt.reply.tokens) >= PAGE_SIZE:
            _store_example(cache, prompt, capture.partial_pages[sequence])


def load_observed_engine(
    resolved: ResolvedConfig,
    layer_ids: Iterable[int],
    observer: HiddenStateObserver,
    matchers: MatcherPool | None = None,
) -> Engine:
    """Load the target with no drafter, to show `observer` the hidden states of these layers."""
    target = _UntimedRunner.load(resolved, resolved.target, aux_layers=tuple(layer_ids))
    batch = InputBatch(target.stream, resolved.settings, target.max_model_len)
    return Engine(resolved.settings, target, batch, matchers=matchers, observer=observer)


def _engine_request(prompt: TrainingPrompt) -> Request:
    """The request to run for a prompt. A recorded reply is not generated again, but only prefilled."""
    request = prompt.request
    if prompt.recorded_tokens:
        return Request(request.prompt + prompt.recorded_tokens[:-1], 1, request.sampling)
    return request


def _store_example(cache: FeatureCache, prompt: TrainingPrompt, partial_page: Tensor) -> None:
    """Store a prompt and its reply. `partial_page` has the hidden states that follow its last full page."""
    request = prompt.request
    reply_tokens = prompt.recorded_tokens or prompt.reply.tokens
    if not reply_tokens:
        return
    tokens = request.prompt + reply_tokens
    num_partial_rows = (len(tokens) - 1) % PAGE_SIZE  # the last token is never an input to the model
    if num_partial_rows:
        cache.add_page(tokens[:-1], partial_page[:num_partial_rows])
    if prompt.is_repeat:
        cache.add_other_reply(tokens, len(request.prompt), request.sampling)
    else:
        cache.add_example(tokens, len(request.prompt), request.sampling, bool(prompt.reply.finish_reason))


class _UntimedRunner(ModelRunner):
    """A model runner that does not time its passes at start-up."""

    def measure_costs(self) -> CostCurve:
        """Skip the profile run. Without a drafter, nothing is planned from its timings."""
        return CostCurve([1], [1.0])


class _HiddenStateCapture(HiddenStateObserver):
    """Writes the hidden states of every pass to the feature cache.

    A page is written as soon as it is full. The engine skips the pages that a request finds in its prefix
    cache, so those must be in the feature cache by then.
    """

    def __init__(self, cache: FeatureCache) -> None:
        self._cache = cache
        # For each sequence, the hidden states after its last full page: [tokens, layers * hidden size].
        self.partial_pages: WeakKeyDictionary[Sequence, Tensor] = WeakKeyDictionary()
        self.ends: WeakKeyDictionary[Sequence, int] = WeakKeyDictionary()  # the position after those

    def observe(self, sequence: Sequence, start: int, hidden_states: Tensor) -> None:
        """Write the pages that the hidden states from `start` on complete, and hold on to the remainder."""
        self.ends[sequence] = start + len(hidden_states)
        num_earlier_rows = start % PAGE_SIZE
        if num_earlier_rows:
            hidden_states = torch.cat([self.partial_pages[sequence], hidden_states])
        page_end = start - num_earlier_rows
        while len(hidden_states) >= PAGE_SIZE:
            page_end += PAGE_SIZE
            self._cache.add_page(sequence.tokens[:page_end], hidden_states[:PAGE_SIZE])
            hidden_states = hidden_states[PAGE_SIZE:]
        self.partial_pages[sequence] = hidden_states
