"""Carries out a `StepPlan`: it queues drafting, verifying and accepting, and later collects the results."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from leadout.engine.grammars import GrammarManager
from leadout.engine.observer import HiddenStateObserver
from leadout.engine.spec.speculator import Speculator
from leadout.engine.step_plan import ScheduledSequence, SequenceOutput, StepOutput, StepPlan
from leadout.engine.worker.input_batch import InputBatch
from leadout.engine.worker.input_builder import InputSource, LatestPass
from leadout.engine.worker.logits_processor import LogitsProcessor, SampleOptions, read_logprobs
from leadout.engine.worker.model_runner import ModelRunner
from leadout.engine.worker.run import Run
from leadout.kernels.step import InputFormat
from leadout.policy.costs import CostCurve


class _InFlight(NamedTuple):
    """A step that has been launched."""

    output: StepOutput  # without its sequences as yet
    wait: Callable[[], list[np.ndarray]]  # for the arrays that `_select_results` names
    observed: list[int]  # the indices in the plan of the sequences whose hidden states are among those


class StepRunner:
    """Launches steps without waiting for them, and collects their results in the same order."""

    def __init__(
        self,
        target: ModelRunner,
        batch: InputBatch,
        costs: CostCurve,
        grammars: GrammarManager,
        speculator: Speculator | None,
        observer: HiddenStateObserver | None = None,
    ) -> None:
        """Start with no step in flight. `costs` are the target's, and each of its passes updates them."""
        self._target = target
        self._batch = batch
        self._stream = batch.stream
        self._costs = costs
        self._grammars = grammars
        self._speculator = speculator
        self._observer = observer
        hidden_states = speculator.hidden_states if speculator else None
        ring_size = hidden_states.ring_size if hidden_states else 1
        self._input_format = InputFormat(target.loaded.vocab_size, ring_size=ring_size)
        self._in_flight: deque[_InFlight] = deque()
        target.attach(InputSource(batch, self._input_format))
        self._submit_accept = target.after_pass(self._accept)
        if speculator:
            speculator.attach(target)

    @property
    def num_steps_in_flight(self) -> int:
        return len(self._in_flight)

    @property
    def in_flight(self) -> StepPlan | None:
        """The plan of the latest step that has been launched and not collected."""
        return self._in_flight[-1].output.plan if self._in_flight else None

    def launch(self, plan: StepPlan) -> None:
        """Queue a step behind any that is in flight: draft, verify, accept, and download the results.

        It sets each `num_draft_tokens` in `plan` to its final value, since a drafter may give fewer tokens
        than were planned.
        """
        output = StepOutput(plan)
        for scheduled in plan.scheduled:
            if not scheduled.sequence.is_uploaded:
                self._batch.upload(scheduled.sequence)
        blocks = {}
        if self._speculator:
            with self._stream.timer(partial(setattr, output, "drafting_s")):
                blocks = self._speculator.propose(plan)
        self._upload_host_drafts(plan, blocks)
        if self._speculator:
            self._speculator.before_target_pass(plan)
        observed = self._choose_observed(plan)
        with self._stream.timer(partial(setattr, output, "verifying_s")):
            self._verify(plan, is_observed=bool(observed))
        if self._speculator:
            self._speculator.after_target_pass(plan, self._target)
        num_rows = {index: _max_rows(plan.scheduled[index]) for index in observed}
        wait = self._stream.download(partial(self._select_results, num_rows))
        self._in_flight.append(_InFlight(output, wait, observed))

    def collect(self) -> StepOutput:
        """Wait for the oldest step in flight, and unpack its results."""
        output, wait, observed = self._in_flight.popleft()
        progress, sampled, draft_tokens, confidences, logprobs, *observed_rows = wait()
        hidden_states = dict(zip(observed, observed_rows, strict=True))
        output.collected_at = self._stream.clock()
        rows = progress.T.tolist()
        samples = sampled.tolist()
        first_sample = 0
        for index, scheduled in enumerate(output.plan.scheduled):
            sequence = scheduled.sequence
            own_logprobs = logprobs[first_sample : first_sample + scheduled.num_samples]
            first_token = first_sample + len(scheduled.tokens_to_score)
            first_sample += scheduled.num_samples
            if sequence.is_removed:
                continue

            length, num_verified, match_start, match_length = rows[sequence.row]
            old_length = len(sequence.tokens)
            tokens = samples[first_token : first_token + length - old_length]
            result = SequenceOutput(scheduled, old_length, tokens, num_verified, match_start, match_length)
            _read_logprobs(result, own_logprobs)
            if scheduled.proposal and scheduled.proposal.is_unread:
                scheduled.proposal.read(draft_tokens, confidences)
            if self._observer and index in hidden_states:
                start = old_length - 1 if scheduled.is_decode else scheduled.start
                count = len(tokens) if scheduled.is_decode else scheduled.num_tokens
                self._observer.observe(sequence, start, torch.from_numpy(hidden_states[index][:count]))
            output.sequences.append(result)
        return output

    def _upload_host_drafts(self, plan: StepPlan, guided_blocks: dict[ScheduledSequence, list[int]]) -> None:
        """Upload the blocks that the host decides: those from predictions, and those that a grammar checks.

        `guided_blocks` has the proposed draft tokens of the sequences that have a grammar.

        A grammar cuts a block to what it allows, and adds what it then forces.
        """
        decodes = plan.decodes
        predicted = {
            scheduled: scheduled.predicted_tokens for scheduled in decodes if scheduled.predicted_tokens
        }
        self._grammars.check_drafts(guided_blocks | predicted)
        drafts = {}
        for scheduled in decodes:
            sequence = scheduled.sequence
            if sequence.guide:
                drafts[sequence] = sequence.guide.tokens[: scheduled.max_draft_tokens]
                scheduled.num_draft_tokens = len(drafts[sequence])
            elif scheduled.predicted_tokens:
                drafts[sequence] = scheduled.predicted_tokens
        self._batch.upload_drafts(drafts)

    def _choose_observed(self, plan: StepPlan) -> list[int]:
        """The indices in a plan of the sequences whose hidden states the observer wants."""
        if self._observer is None:
            return []
        return [index for index, scheduled in enumerate(plan.scheduled) if self._observer.wants(scheduled)]

    def _verify(self, plan: StepPlan, is_observed: bool) -> None:
        """Launch the target's pass over every prompt chunk, token and draft token, and then `accept`."""
        captures = any(scheduled.captures_hidden_states for scheduled in plan.scheduled)
        self._target.launch(
            self._batch,
            [_run_of(scheduled) for scheduled in plan.scheduled],
            self._input_format,
            processor=self._logits_processor(plan),
            returns_hidden_states=captures or is_observed,
            costs=self._costs,
        )
        self._submit_accept()

    def _accept(self, latest: LatestPass) -> None:
        """Append the target's samples to each sequence on the device, up to the first rejection."""
        inputs, samples, _ = latest.output
        self._target.loaded.kernels.step.accept(self._batch.state, latest.runs, inputs, samples.tokens)

    def _logits_processor(self, plan: StepPlan) -> LogitsProcessor | None:
        """Build the logits processor for the target's pass, or return None if no sequence needs one."""
        if not any(_needs_processor(scheduled) for scheduled in plan.scheduled):
            return None
        samples = [options for scheduled in plan.scheduled for options in _sample_options(scheduled)]
        return self._target.logits_processor(samples)

    def _select_results(self, observed_rows: dict[int, int]) -> list[Tensor]:
        """Return the tensors to download after a step, in the order in which `collect` unpacks them.

        `observed_rows` has the most rows of hidden states of each observed sequence, by its index.
        """
        state = self._batch.state
        inputs, samples, hidden_states = self._target.latest.output
        logprobs = samples.tokens[:0] if samples.logprobs is None else samples.logprobs
        results = [
            self._batch.progress,
            samples.tokens,
            state.draft_token_ids,
            state.draft_confidences,
            logprobs,
        ]
        for index, num_rows in observed_rows.items():
            assert hidden_states is not None
            # Only the device knows how many draft tokens the sequences before this one had.
            rows = inputs.starts[index] + torch.arange(num_rows, device=hidden_states.device)
            results.append(hidden_states.index_select(0, rows.clamp(max=len(hidden_states) - 1)).float())
        return results


def _max_rows(scheduled: ScheduledSequence) -> int:
    """The most tokens that the target's pass has for a sequence."""
    return scheduled.num_tokens + scheduled.num_draft_tokens


def _run_of(scheduled: ScheduledSequence) -> Run:
    """Return the span of tokens that the target computes: a chunk, or the newest token and its drafts."""
    sequence = scheduled.sequence
    if scheduled.is_decode:
        offsets = range(-1, scheduled.num_draft_tokens)
        return Run.of_newest(sequence, sequence.cache, offsets, sequence.max_computed, scheduled.num_samples)
    return Run.of_chunk(sequence, sequence.cache, scheduled.start, scheduled.end, scheduled.num_samples)


def _needs_processor(scheduled: ScheduledSequence) -> bool:
    request = scheduled.sequence.request
    has_options = bool(request.logits_options or request.grammar) or request.logprobs is not None
    return bool(scheduled.tokens_to_score) or (scheduled.samples_token and has_options)


def _sample_options(scheduled: ScheduledSequence) -> Iterator[SampleOptions]:
    """The options of each of a sequence's rows of logits: for the prompt's tokens, and then for new ones."""
    sequence = scheduled.sequence
    request = sequence.request
    for token in scheduled.tokens_to_score:
        yield SampleOptions(num_logprobs=request.prompt_logprobs, scored_token=token)
    for depth in range(scheduled.max_new_tokens):
        yield SampleOptions(
            row=sequence.row,
            logits_options=request.logits_options,
            temperature=request.sampling.temperature,
            grammar_mask=sequence.guide.masks[depth] if sequence.guide else None,
            num_logprobs=request.logprobs,
        )


def _read_logprobs(output: SequenceOutput, rows: np.ndarray) -> None:
    """Fill in an output's logprobs from the rows of its samples, leaving out those of rejected tokens."""
    request = output.scheduled.sequence.request
    num_scored = len(output.scheduled.tokens_to_score)
    if request.prompt_logprobs is not None:
        prompt_rows = rows[:num_scored].tolist()
        output.prompt_logprobs = [read_logprobs(row, request.prompt_logprobs) for row in prompt_rows]
    if request.logprobs is not None:
        token_rows = rows[num_scored : num_scored + len(output.tokens)].tolist()
        output.logprobs = [read_logprobs(row, request.logprobs) for row in token_rows]
