"""A drafter with no target beside it: what a Drafter actor runs. It answers a `RemoteProposer`'s requests."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from leadout.engine.kv_cache.pages import UNBOUNDED
from leadout.engine.request import Request
from leadout.engine.sequence import Sequence
from leadout.engine.spec.draft_model import DraftModelProposer
from leadout.engine.spec.model_proposer import ModelProposer
from leadout.engine.spec.remote import Draft, DraftRequest
from leadout.engine.step_plan import ProposalRequest, grade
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
        self._batch = proposer.batch
        # Only a draft model needs nothing from the target to go on, and keeps its draft tokens in its cache.
        self._draft_model = proposer if isinstance(proposer, DraftModelProposer) else None
        self._proposals: dict[str, ProposalRequest] = {}  # the latest of each request
        self._in_batch: OrderedDict[Sequence, None] = OrderedDict()  # least recently used first
        self._free_rows = list(range(self._batch.num_rows))

    @property
    def costs(self) -> CostCurve:
        return self.proposer.costs

    def propose(self, requests: list[DraftRequest]) -> list[Draft]:
        """Up to `block_size` draft tokens for each request."""
        drafts = []
        for first in range(0, len(requests), self._batch.num_rows):
            drafts += self._propose_batch(requests[first : first + self._batch.num_rows])
        return drafts

    def draft_ahead(self, request_ids: Iterable[str]) -> Iterator[None]:
        """Draft what follows if the target accepts everything, yielding after each pass.

        That is the target's own next token, and then a new block. `propose` finds them ready, or drops them
        with the rest at the first miss.
        """
        if not self._draft_model:
            return
        proposals = [
            self._proposals[request_id] for request_id in request_ids if request_id in self._proposals
        ]
        proposals = [proposal for proposal in proposals if self._can_draft_ahead(proposal)]
        spared = {proposal.sequence for proposal in proposals}
        block_starts = {}
        for proposal in proposals:
            block_start = min(proposal.num_drafted, proposal.block_size) + 1
            if self.pages.reserve(replace(proposal, block_size=block_start + proposal.block_size), spared):
                block_starts[proposal] = block_start
        while self._draft_model.draft_next_token(block_starts):
            yield

    def release(self, request_id: str) -> None:
        proposal = self._proposals.pop(request_id, None)
        if proposal:
            self.proposer.release(proposal.sequence)
            self._free_row(proposal.sequence)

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
            size = request.block_size
            drafts.append(
                Draft(proposal.tokens[:size], proposal.confidences[:size]) if proposal else Draft([], [])
            )
        return drafts

    def _update_sequence(self, request: DraftRequest) -> ProposalRequest:
        """Bring a request's sequence up to date on the host and on the device, and return its new proposal.

        If all of the sequence's new tokens had been drafted ahead, the proposal starts with the draft tokens
        that follow them.
        """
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

        num_right = sum(grade(previous.tokens, new_tokens))
        valid_end = old_length + num_right
        if self._draft_model and num_right == len(new_tokens) and not previous.skips_prefix:
            proposal.tokens = previous.tokens[num_right:]
            proposal.confidences = previous.confidences[num_right:]
            proposal.num_drafted = len(proposal.tokens)
            valid_end = UNBOUNDED
        self.pages.commit(sequence, valid_end)

        self._assign_row(sequence)
        self._batch.upload(sequence, old_length if sequence.is_uploaded else 0)
        if proposal.tokens:
            self._batch.upload_drafts({sequence: proposal.tokens})
        if self.proposer.hidden_states and request.hidden_states is not None:
            self.proposer.hidden_states.upload(sequence.row, request.start, request.hidden_states)
        return proposal

    def _can_draft_ahead(self, proposal: ProposalRequest) -> bool:
        """Whether a block has been drafted, and its sequence has lost neither its row nor its cache since."""
        sequence = proposal.sequence
        if not proposal.num_drafted or proposal.skips_prefix:
            return False
        if not sequence.is_uploaded or sequence.draft.cache is None:
            return False
        return self.pages.computed_end(sequence) >= len(sequence.tokens) - 1

    def _assign_row(self, sequence: Sequence) -> None:
        """Give a sequence a row of the input batch, taking the least recently used one's if none is free."""
        if sequence not in self._in_batch:
            if not self._free_rows:
                self._free_row(next(iter(self._in_batch)))
            sequence.row = self._free_rows.pop()
            self._in_batch[sequence] = None
        self._in_batch.move_to_end(sequence)

    def _free_row(self, sequence: Sequence) -> None:
        if sequence not in self._in_batch:
            return
        del self._in_batch[sequence]
        self._free_rows.append(sequence.row)
        sequence.is_uploaded = False
        if sequence.draft.cache:
            sequence.draft.cache.mark_not_uploaded()


def _first_proposal(message: DraftRequest) -> ProposalRequest:
    """An empty proposal, for a request that the drafter has not met."""
    request = Request(
        prompt=[],
        max_tokens=UNBOUNDED,
        sampling=message.sampling,
        cache_salt=message.cache_salt,
        id=message.request_id,
        logits_options=message.logits_options,
    )
    return ProposalRequest(Sequence(request), 0, 0)
