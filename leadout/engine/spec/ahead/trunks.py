"""The targets' sequences as a drafter that works ahead keeps them: their tokens, rows and pages."""

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from leadout.engine.kv_cache.pages import UNBOUNDED
from leadout.engine.request import Request
from leadout.engine.sequence import Sequence
from leadout.engine.spec.ahead.messages import AheadRequest
from leadout.engine.spec.draft_pages import TokenDraftPages
from leadout.engine.spec.draft_rows import DraftRows
from leadout.engine.step_plan import ProposalRequest
from leadout.engine.worker.input_batch import InputBatch
from leadout.engine.worker.model_runner import ModelRunner
from leadout.engine.worker.run import Run

# A sequence that was used this recently keeps its pages. In a full cache, running sequences would otherwise
# evict one another in every step, and all of the drafter's time would go on prefill.
_IN_USE_S = 1.0


class Trunk(Sequence):
    """A target's sequence, from which branches are forked.

    `tokens` stops short of the `newest`, which is run as a draft token. A recurrent state therefore does not
    take it in, and the same position can be sampled again.
    """

    def __init__(self, target: Hashable, message: AheadRequest) -> None:
        request = Request.for_drafter(
            message.request_id, message.sampling, message.cache_salt, message.logits_options
        )
        super().__init__(request)
        self.target = target
        self.newest: list[int] = []  # one token, once there are any
        self.num_uploaded = 0  # of `tokens`, while it `is_uploaded`
        self.used_at = -math.inf  # when its target last named it, or its pages were reserved


@dataclass(frozen=True)
class _InUse:
    """Contains the trunks that have been used since a time."""

    since: float

    def __contains__(self, trunk: object) -> bool:
        return isinstance(trunk, Trunk) and trunk.used_at >= self.since


class Trunks:
    """Keeps a `Trunk` for each request of each target, and builds the runs that bring it up to date."""

    def __init__(self, runner: ModelRunner, batch: InputBatch, num_rows: int) -> None:
        """Use the first `num_rows` rows of the input batch."""
        self.rows = DraftRows(num_rows)
        self._batch = batch
        self._clock: Callable[[], float] = batch.stream.clock
        self.pages = TokenDraftPages(runner.pool, runner.max_model_len)
        self._max_model_len = min(runner.max_model_len, batch.max_model_len)
        self.by_id: dict[tuple[Hashable, str], Trunk] = {}

    def update(self, target: Hashable, message: AheadRequest) -> Trunk:
        """Append a message's new tokens to its trunk, which is created if need be, and return that."""
        key = (target, message.request_id)
        if key not in self.by_id:
            self.by_id[key] = Trunk(target, message)
        trunk = self.by_id[key]
        trunk.used_at = self._clock()
        if message.tokens:
            trunk.tokens += trunk.newest + message.tokens[:-1]
            trunk.newest = message.tokens[-1:]
            self.pages.commit(trunk, UNBOUNDED)
        return trunk

    def release(self, target: Hashable, request_id: str) -> None:
        trunk = self.by_id.pop((target, request_id), None)
        if trunk:
            trunk.is_removed = True
            self.pages.free(trunk)
            self.rows.free(trunk)

    def fit_block(self, trunk: Trunk, block: list[int]) -> list[int]:
        """Cut a block to what this drafter has room for, which may be less than its target has."""
        room = self._max_model_len - len(trunk.tokens) - 2  # the newest token, and the one after the block
        return block[: max(min(room, self._batch.largest_block), 0)]

    def reserve(self, trunk: Trunk, block: list[int]) -> bool:
        """Reserve pages for all of a trunk's tokens and a block after them. Returns whether it can be run."""
        if trunk.is_removed or not 0 < len(trunk.tokens) <= self._max_model_len - 2:
            return False
        request = ProposalRequest(trunk, 0, len(trunk.tokens), block_size=len(block) + 2)
        now = self._clock()
        if not self.pages.reserve(request, _InUse(now - _IN_USE_S)):
            return False
        trunk.used_at = now  # or, after a long wait, another trunk of the same pass could take these pages
        return True

    def lag(self, trunk: Trunk) -> int:
        """How many of a reserved trunk's `tokens` the drafter has yet to be launched on."""
        return len(trunk.tokens) - self.pages.computed_end(trunk)

    def prefill_run(self, trunk: Trunk, num_tokens: int) -> Run:
        """The run of the next `num_tokens` that a reserved trunk lags by."""
        assert trunk.draft.cache is not None
        start = self.pages.computed_end(trunk)
        return Run.of_chunk(trunk, trunk.draft.cache, start, start + num_tokens)

    def block_run(self, trunk: Trunk, block: list[int]) -> Run:
        """The run that catches up, and samples after the newest token and after each token of a block."""
        assert trunk.draft.cache is not None
        offsets = range(1 + len(block))
        start = self.pages.computed_end(trunk)
        return Run.of_newest(trunk, trunk.draft.cache, offsets, self._max_model_len, len(offsets), 0, start)

    def advance(self, run: Run) -> None:
        """Record that a run has been launched. What it computes beyond the trunk's `tokens` is not kept."""
        self.pages.advance(run.sequence, min(run.max_end, len(run.sequence.tokens)))

    def upload(self, blocks: Mapping[Trunk, list[int]]) -> None:
        """Give each trunk a row, and write its new tokens there, followed by its newest and its block."""
        width = self._batch.state.token_ids.shape[1]
        places: list[int] = []
        tokens: list[int] = []
        counts = []
        for trunk, block in blocks.items():
            self.rows.assign(trunk)
            if not trunk.is_uploaded:
                self._batch.upload(trunk)
                trunk.num_uploaded = len(trunk.tokens)
            new_tokens = trunk.tokens[trunk.num_uploaded :] + trunk.newest + block
            first = trunk.row * width + trunk.num_uploaded
            places += range(first, first + len(new_tokens))
            tokens += new_tokens
            counts.append((trunk.row, len(trunk.tokens), 1 + len(block)))
            trunk.num_uploaded = len(trunk.tokens)
        self._batch.stream.submit(partial(self._write, np.array([places, tokens]), np.array(counts).T.copy()))

    def _write(self, token_array: np.ndarray, count_array: np.ndarray) -> None:
        state = self._batch.state
        places, tokens = self._batch.stream.upload(token_array)
        state.token_ids.view(-1).index_copy_(0, places, tokens.int())
        rows, num_tokens, num_draft_tokens = self._batch.stream.upload(count_array)
        state.num_tokens.index_copy_(0, rows, num_tokens)
        state.num_draft_tokens.index_copy_(0, rows, num_draft_tokens)
