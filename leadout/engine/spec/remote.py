"""A proposer whose drafter is in another process, and the messages that pass between them."""

from collections import OrderedDict
from typing import NamedTuple, Protocol

import numpy as np

from leadout.engine.request import LogitsOptions, Sampling
from leadout.engine.sequence import Sequence
from leadout.engine.spec.hidden_states import HiddenStateBuffer
from leadout.engine.spec.proposer import Proposer
from leadout.engine.step_plan import ProposalRequest, StepPlan
from leadout.engine.worker.input_batch import InputBatch
from leadout.kernels.constants import PAGE_SIZE
from leadout.policy.allocation import StopThresholds
from leadout.policy.costs import CostCurve

COOL_DOWN_S = 10.0  # after a timeout, so that a drafter that is often late costs little under any policy
_GRACE_S = 1.0
_SLOWDOWN_ALLOWED = 4.0


def timeout_for(expected_s: float) -> float:
    """How long to wait for an answer whose passes should take the drafter `expected_s`."""
    return _GRACE_S + _SLOWDOWN_ALLOWED * expected_s


class DraftRequest(NamedTuple):
    """A `ProposalRequest` that carries all that the drafter needs to know of its sequence."""

    request_id: str
    tokens: list[int]  # all of them so far; from one request to the next they only grow
    sampling: Sampling
    cache_salt: str
    block_size: int
    thresholds: StopThresholds | None = None
    logits_options: LogitsOptions | None = None
    start: int = 0
    end: int = 0
    skips_prefix: bool = False
    hidden_states: np.ndarray | None = None  # [end - start, width] for a drafter that reads them


class Draft(NamedTuple):
    """The answer to a `DraftRequest`."""

    tokens: list[int]
    confidences: list[float]


class DraftClient(Protocol):
    """A connection to a drafter, which answers in its own time or not at all."""

    @property
    def costs(self) -> CostCurve: ...

    def propose(self, requests: list[DraftRequest]) -> list[Draft]:
        """Up to `block_size` draft tokens for each request. Fewer, or none, is always allowed."""

    def release(self, request_id: str) -> None: ...


class RemoteProposer(Proposer):
    """Sends the host's tokens to the drafter, waits for its blocks, and uploads them."""

    keeps_kv_cache = True
    stops_early = True
    needs_host_tokens = True

    def __init__(
        self,
        client: DraftClient,
        batch: InputBatch,
        cache_pages: int,
        hidden_states: HiddenStateBuffer | None = None,
    ) -> None:
        """Draft through `client`.

        `cache_pages` is the assumed size of the drafter's prefix cache, from which `num_cached` estimates
        what it still holds.
        """
        self.client = client
        self.hidden_states = hidden_states
        self._batch = batch
        self._cache_pages = cache_pages
        self._sent_pages: OrderedDict[bytes, None] = OrderedDict()  # by digest, the oldest first

    @property
    def costs(self) -> CostCurve:  # type: ignore[override]  # the client gets a new curve with each answer
        return self.client.costs

    def adapt_plan(self, plan: StepPlan, in_flight: StepPlan | None) -> None:
        """Keep the host up to date, since the drafter can draft only from tokens that the host has seen.

        If a sequence drafts in this step or is about to, the next step may not overlap this one. A sequence
        that already has a step in flight loses its proposal.
        """
        for scheduled in plan.scheduled:
            sequence = scheduled.sequence
            drafts_now = scheduled.proposal is not None and scheduled.proposal.block_size > 0
            ends_prefill = scheduled.samples_token and not scheduled.is_decode
            drafts_next = ends_prefill and sequence.request.decision.block_size > 0
            if drafts_now or drafts_next:
                plan.overlaps_next = False
            if drafts_now and sequence.num_in_flight:
                scheduled.proposal = None

    def submit(self, requests: list[ProposalRequest]) -> None:
        drafts = self.client.propose(self._messages(requests))
        for request, draft in zip(requests, drafts, strict=True):
            request.tokens = draft.tokens
            request.confidences = draft.confidences
            request.num_drafted = len(draft.tokens)
            # With no draft tokens in answer, the request may not have arrived, and is sent again.
            if (draft.tokens or not request.block_size) and not request.skips_prefix:
                request.sequence.draft.num_prefilled = request.end
        self._batch.upload_drafts(
            {request.sequence: request.tokens for request in requests if request.tokens}
        )

    def collect(self, requests: list[ProposalRequest]) -> None:
        """Do nothing, since `submit` has filled in the requests already."""

    def num_cached(self, sequence: Sequence) -> int:
        """Estimate how many of a new sequence's tokens the drafter has cached, from the pages sent to it."""
        if self.hidden_states:
            return 0
        pages = 0
        while pages < sequence.num_reused // PAGE_SIZE and sequence.cache.digest(pages) in self._sent_pages:
            pages += 1
        return pages * PAGE_SIZE

    def release(self, sequence: Sequence) -> None:
        """Tell the drafter that a sequence has left, and remember which of its pages the drafter has seen."""
        self.client.release(sequence.request.id)
        # From the end, so that a prefix outlives what follows it, as in the drafter's own cache.
        for page in reversed(range((sequence.draft.num_prefilled or 0) // PAGE_SIZE)):
            digest = sequence.cache.digest(page)
            self._sent_pages[digest] = None
            self._sent_pages.move_to_end(digest)
        while len(self._sent_pages) > self._cache_pages:
            self._sent_pages.popitem(last=False)

    def reset(self) -> None:
        self._sent_pages.clear()

    def _messages(self, requests: list[ProposalRequest]) -> list[DraftRequest]:
        """Build each request's message, with its hidden states if the drafter reads them."""
        messages = [_message(request) for request in requests]
        if not self.hidden_states:
            return messages
        stretches = [(request.sequence.row, range(request.start, request.end)) for request in requests]
        rows = self.hidden_states.download(stretches)
        return [
            message._replace(hidden_states=states) for message, states in zip(messages, rows, strict=True)
        ]


def _message(proposal: ProposalRequest) -> DraftRequest:
    request = proposal.sequence.request
    return DraftRequest(
        request_id=request.id,
        tokens=proposal.sequence.tokens,
        sampling=request.sampling,
        cache_salt=request.cache_salt,
        block_size=proposal.block_size,
        thresholds=proposal.thresholds,
        logits_options=request.logits_options,
        start=proposal.start,
        end=proposal.end,
        skips_prefix=proposal.skips_prefix,
    )
