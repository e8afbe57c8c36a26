"""`method: dflash` or `dspark`: caches the context from hidden states, and fills in a block in one pass."""

from dataclasses import replace
from typing import cast

from leadout.engine.spec.draft_pages import DFlashDraftPages
from leadout.engine.spec.hidden_states import HiddenStateBuffer
from leadout.engine.spec.model_proposer import ModelProposer
from leadout.engine.step_plan import ProposalRequest
from leadout.engine.worker.input_batch import InputBatch
from leadout.engine.worker.input_builder import InputSource
from leadout.engine.worker.model_runner import ModelRunner
from leadout.engine.worker.run import Run
from leadout.kernels.step import InputFormat
from leadout.models.drafters.dflash import DFlash, DFlashPrefill


class DFlashProposer(ModelProposer):
    """Drafts a whole block in one pass of a DFlash network.

    The pass takes the sequence's newest token and then mask tokens. The context, which is the tokens
    accepted since the last block, is cached as part of that pass.
    """

    keeps_kv_cache = True
    pages: DFlashDraftPages
    hidden_states: HiddenStateBuffer

    def __init__(
        self, runner: ModelRunner, batch: InputBatch, token_budget: int, hidden_states: HiddenStateBuffer
    ) -> None:
        network = cast(DFlash, runner.loaded.model)
        vocab_size = runner.loaded.vocab_size
        self.hidden_states = hidden_states
        self._prefill_format = InputFormat(vocab_size, ring_size=hidden_states.ring_size)
        self._prefill_runner = runner.with_shared_kv_cache(
            DFlashPrefill(network), runner.loaded.storage, runner.capacity._replace(samples=0)
        )
        self._prefill_runner.attach(InputSource(batch, self._prefill_format, hidden_states.tensor))

        sample_offset = 1 if network.sample_from_anchor else 0
        block_format = InputFormat(vocab_size, mask_token=network.mask_token, sample_offset=sample_offset)
        super().__init__(runner, InputSource(batch, block_format), token_budget, self._prefill_runner)
        self._num_masks = network.num_query_tokens - 1
        self._num_samples = network.num_draft_tokens
        self._sample_offset = sample_offset
        self.pages = DFlashDraftPages(runner.pool, runner.max_model_len, self._num_masks)
        self.costs = replace(
            self.costs, block_rows=network.num_query_tokens, prefill_fraction=network.prefill_cost_fraction
        )

    def _launch_prefill(self, runs: list[Run]) -> None:
        self._prefill_runner.launch(
            self.batch, runs, self._prefill_format, hidden_states=self.hidden_states.tensor
        )

    def _draft(self, requests: list[ProposalRequest]) -> None:
        block_runs = []
        context_runs = []
        catch_up_runs = []
        for request in requests:
            sequence = request.sequence
            cache = sequence.draft.cache
            assert cache is not None
            offset = sequence.draft.position_offset
            limit = self.pages.limit(sequence)
            # The block is always whole, since its length changes every token in it.
            offsets = range(-1, self._num_masks)
            end = limit - self._sample_offset  # so that no row predicts a token beyond the limit
            block = Run.of_newest(sequence, cache, offsets, end, self._num_samples, offset)
            block_runs.append(block)
            request.num_drafted = min(request.block_size, limit - len(sequence.tokens))

            start = self.pages.computed_end(sequence)
            context = Run.of_newest(sequence, cache, range(-1, -1), limit, 0, offset, start)
            # A step accepts no more tokens than a block has, so only a sequence that was paused is longer.
            if context.max_tokens > block.max_tokens:
                catch_up_runs.append(context)
            elif context.max_tokens:
                context_runs.append(context)

        if catch_up_runs:
            self._launch_prefill(catch_up_runs)
        for run in catch_up_runs:
            self.pages.advance_to_newest(run.sequence, -1)
        self._launch_draft(block_runs, context_runs)
        for run in context_runs:
            self.pages.advance_to_newest(run.sequence, -1)
