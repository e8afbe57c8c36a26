"""`method: draft_model`. A small language model drafts token by token, with the same noise as the target."""

from leadout.engine.sequence import Sequence
from leadout.engine.spec.autoregressive import AutoregressiveProposer
from leadout.engine.spec.draft_pages import TokenDraftPages
from leadout.engine.step_plan import ProposalRequest
from leadout.engine.worker.input_batch import InputBatch
from leadout.engine.worker.input_builder import InputSource
from leadout.engine.worker.model_runner import ModelRunner
from leadout.engine.worker.run import Run
from leadout.kernels.step import InputFormat


class DraftModelProposer(AutoregressiveProposer):
    """Drafts with a small language model that has a KV cache of its own.

    The cache keeps the draft tokens that the target accepts, so after a step in which it drafted, it is at
    most two tokens behind.
    """

    keeps_kv_cache = True
    pages: TokenDraftPages

    def __init__(self, runner: ModelRunner, batch: InputBatch, token_budget: int) -> None:
        super().__init__(runner, InputSource(batch, InputFormat(runner.loaded.vocab_size)), token_budget)
        self.pages = TokenDraftPages(runner.pool, runner.max_model_len)

    def num_cached(self, sequence: Sequence) -> int:
        return self.pages.num_reusable(sequence)

    def _next_run(self, request: ProposalRequest) -> Run:
        sequence = request.sequence
        draft = sequence.draft
        assert draft.cache is not None
        depth = request.num_drafted
        # With a step in flight, only the device knows where an earlier pass of this block ends.
        max_start = self.pages.computed_end(sequence) if draft.pending_offset is None else None
        limit = self.pages.limit(sequence)
        offsets = range(depth - 1, depth)
        return Run.of_newest(sequence, draft.cache, offsets, limit, 1, draft.position_offset, max_start)

    def _launch_next_token(self, requests: list[ProposalRequest], runs: list[Run]) -> None:
        self._launch_draft(runs)
        for request in requests:
            self.pages.advance_to_newest(request.sequence, request.num_drafted)
