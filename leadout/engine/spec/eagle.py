"""`method: eagle3` and `mtp`. They draft token by token, starting from the target's hidden states."""

from leadout.engine.spec.autoregressive import AutoregressiveProposer
from leadout.engine.spec.draft_pages import EagleDraftPages
from leadout.engine.spec.hidden_states import HiddenStateBuffer
from leadout.engine.step_plan import ProposalRequest
from leadout.engine.worker.input_batch import InputBatch
from leadout.engine.worker.input_builder import InputSource, LatestPass
from leadout.engine.worker.model_runner import ModelRunner
from leadout.engine.worker.run import Run
from leadout.kernels.step import InputFormat


class _HiddenStateChain(AutoregressiveProposer):
    """A proposer whose model takes each token together with the hidden state of the token before it.

    For a block's first draft token that state is the target's. For the later ones it is the drafter's own.
    """

    hidden_states: HiddenStateBuffer

    def __init__(
        self, runner: ModelRunner, batch: InputBatch, token_budget: int, hidden_states: HiddenStateBuffer
    ) -> None:
        self.hidden_states = hidden_states
        input_format = InputFormat(
            runner.loaded.vocab_size, hidden_state_offset=-1, ring_size=hidden_states.ring_size
        )
        super().__init__(runner, InputSource(batch, input_format, hidden_states.tensor), token_budget)

    def _launch_next_token(self, requests: list[ProposalRequest], runs: list[Run]) -> None:
        self._launch_draft(runs)

    def _append_drafts(self, latest: LatestPass) -> None:
        super()._append_drafts(latest)
        self.hidden_states.store_drafter_states(latest)


class EagleProposer(_HiddenStateChain):
    """Drafts with EAGLE-3 or Qwen's MTP head, which have a KV cache of their own.

    What it cached for draft tokens is dropped, right or not, and computed again from the target's states.
    """

    keeps_kv_cache = True
    pages: EagleDraftPages

    def __init__(
        self, runner: ModelRunner, batch: InputBatch, token_budget: int, hidden_states: HiddenStateBuffer
    ) -> None:
        super().__init__(runner, batch, token_budget, hidden_states)
        self.pages = EagleDraftPages(runner.pool, runner.max_model_len)

    def _next_run(self, request: ProposalRequest) -> Run:
        sequence = request.sequence
        draft = sequence.draft
        assert draft.cache is not None
        depth = request.num_drafted
        max_start = self.pages.computed_end(sequence) if depth == 0 else None
        limit = self.pages.limit(sequence)
        offsets = range(depth - 1, depth)
        return Run.of_newest(sequence, draft.cache, offsets, limit, 1, draft.position_offset, max_start)

    def _launch_next_token(self, requests: list[ProposalRequest], runs: list[Run]) -> None:
        super()._launch_next_token(requests, runs)
        for request in requests:
            if request.num_drafted == 0:
                self.pages.advance_to_newest(request.sequence, 0)


class SharedKVProposer(_HiddenStateChain):
    """Drafts with Gemma 4's assistant, which has no KV cache of its own and attends to the target's."""

    def _next_run(self, request: ProposalRequest) -> Run:
        sequence = request.sequence
        depth = request.num_drafted
        position_offset = depth + 1  # every token of the block stands at the target's last computed position
        limit = sequence.max_computed + position_offset
        return Run.of_newest(sequence, sequence.cache, range(depth - 1, depth), limit, 1, position_offset)
