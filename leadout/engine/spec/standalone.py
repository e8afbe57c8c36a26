"""What a Drafter actor runs if it cannot work ahead. It answers a `RemoteProposer`'s requests."""

from collections.abc import Iterator

from leadout.engine.request import Request
from leadout.engine.sequence import Sequence
from leadout.engine.spec.draft_rows import DraftRows
from leadout.engine.spec.model_proposer import ModelProposer
from leadout.engine.spec.remote import Draft, DraftRequest
from leadout.engine.step_plan import ProposalRequest, grade
from leadout.engine.worker.weight_update import WeightUpdate
from leadout.policy.costs import CostCurve


class StandaloneDrafter:
    """Keeps a `Sequence` for each of the targets' requests, and schedules them for one proposer.

    They may outnumber the input batch's rows, so a sequence gets a row only when it is asked for.
    """

    def __init__(self, proposer: ModelProposer) -> None:
        assert proposer.pages is not None
        proposer.stops_early = True  # the target is waiting for the tokens anyway
        self.proposer = proposer
        self.pages = proposer.pages
        self.runner = proposer.runner
        self._batch = proposer.batch
        self._proposals: dict[str, ProposalRequest] = {}  # the latest of each request
        self._rows = DraftRows(self._batch.num_rows)

    @property
    def costs(self) -> CostCurve:
        return self.proposer.costs

    def propose(self, requests: list[DraftRequest]) -> list[Draft]:
        """Up to `block_size` draft tokens for each request."""
        drafts = []
        for first in range(0, len(requests), self._batch.num_rows):
            drafts += self._propose_batch(requests[first : first + self._batch.num_rows])
        return drafts

    def release(self, request_id: str) -> None:
        proposal = self._proposals.pop(request_id, None)
        if proposal:
            self.proposer.release(proposal.sequence)
            self._rows.free(proposal.sequence)

    def update_weights(self, update: WeightUpdate) -> Iterator[None]:
        """Overwrite the drafter's weights, as in `Proposer`. All requests must have been released."""
        return self.proposer.update_weights(update)

    def _propose_batch(self, requests: list[DraftRequest]) -> list[Draft]:
        """Draft for at most one input batch of requests. One that is too long or lacks pages may get none."""
        # In a rolling restart, a Target with a longer context than this drafter's may be asking.
        proposals = {
            request.request_id: self._update_sequence(request)
            for request in requests
            if len(request.tokens) <= self._batch.max_model_len
        }
        spared = {proposal.sequence for proposal in proposals.values()}
        reserved = [proposal for proposal in proposals.values() if self.pages.reserve(proposal, spared)]
        self.proposer.submit(reserved)
        self.proposer.collect(reserved)

        drafts = []
        for request in requests:
            proposal = proposals.get(request.request_id)
            drafts.append(Draft(proposal.tokens, proposal.confidences) if proposal else Draft([], []))
        return drafts

    def _update_sequence(self, request: DraftRequest) -> ProposalRequest:
        """Update a request's sequence on the host and on the device, and return its new proposal."""
        previous = self._proposals.get(request.request_id) or _first_proposal(request)
        sequence = previous.sequence
        old_length = len(sequence.tokens)
        new_tokens = request.tokens[old_length:]
        sequence.tokens += new_tokens
        # In a rolling restart, a Target may ask for a larger block than this drafter has room for.
        block_size = min(request.block_size, self._batch.largest_block)
        proposal = ProposalRequest(
            sequence,
            request.start,
            request.end,
            block_size,
            request.thresholds,
            skips_prefix=request.skips_prefix,
        )
        self._proposals[request.request_id] = proposal

        num_right = sum(grade(previous.tokens, new_tokens[:-1]))  # the newest is always run again
        self.pages.commit(sequence, old_length + num_right)

        self._rows.assign(sequence)
        self._batch.upload(sequence, old_length if sequence.is_uploaded else 0)
        if self.proposer.hidden_states and request.hidden_states is not None:
            self.proposer.hidden_states.upload(sequence.row, request.start, request.hidden_states)
        return proposal


def _first_proposal(message: DraftRequest) -> ProposalRequest:
    """An empty proposal, for a request that the drafter has not met."""
    request = Request.for_drafter(
        message.request_id, message.sampling, message.cache_salt, message.logits_options
    )
    return ProposalRequest(Sequence(request), 0, 0)
