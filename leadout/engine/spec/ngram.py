"""`method: ngram`, and `copy_first`. Draft tokens are copied from after the text's last n-gram match."""

from itertools import cycle, islice

import numpy as np
import torch
from torch import Tensor

from leadout.engine.sequence import Sequence
from leadout.engine.spec.proposer import Proposer
from leadout.engine.step_plan import ProposalRequest
from leadout.engine.worker.buckets import ListWork
from leadout.engine.worker.input_batch import InputBatch
from leadout.engine.worker.input_builder import LatestPass
from leadout.engine.worker.model_runner import ModelRunner
from leadout.policy.acceptance import copy_confidence
from leadout.policy.costs import CostCurve


class NgramProposer(Proposer):
    """Drafts by prompt lookup: it copies the tokens that followed an earlier match of the sequence's end.

    Matching and copying run on the device. The host learns of each match with the step's tokens.
    """

    def __init__(self, batch: InputBatch, lengths: range) -> None:
        """Match n-grams of any of these `lengths`."""
        self.costs = CostCurve.free()
        self._batch = batch
        self._lengths = lengths
        self._copy_blocks = ListWork(batch.stream, self._copy)
        if batch.uses_graphs:
            self._copy_blocks.capture([batch.num_rows])

    def attach(self, target: ModelRunner) -> None:
        """Prepare to `match` after the passes of `target`, in a graph if those are graphs."""
        kernels = target.loaded.kernels.step

        def match(latest: LatestPass) -> None:
            kernels.match_context(self._batch.state, latest.runs, self._lengths[0], self._lengths[-1])

        self._submit_match = target.after_pass(match)

    def match(self) -> None:
        """Find the next match of each sequence in the target's latest pass, once that has been accepted."""
        self._submit_match()

    def submit(self, requests: list[ProposalRequest]) -> None:
        for request in requests:
            sequence = request.sequence
            # With a step in flight the match is still to be found. Without one, the device copies nothing.
            may_match = sequence.num_in_flight > 0 or sequence.draft.match_length > 0
            request.num_drafted = request.block_size if may_match else 0
        rows = [request.sequence.row for request in requests if request.num_drafted]
        if rows:
            self._copy_blocks.submit(np.array(rows, np.int64))

    def collect(self, requests: list[ProposalRequest]) -> None:
        """Fill in the requests' tokens and confidences, by repeating the copy on the host.

        None of the sequences may have a step in flight.
        """
        for request in requests:
            sequence = request.sequence
            request.tokens = copied_tokens(sequence, len(sequence.tokens), request.num_drafted)
            request.confidences = copy_confidences(sequence, request.num_drafted)

    def _copy(self, rows: Tensor) -> None:
        """Copy a whole block from after the match of each row that has one. The target may take less."""
        state = self._batch.state
        size = self._batch.largest_block
        lengths = state.num_tokens[rows, None]
        starts = state.match_starts[rows, None]
        offsets = torch.arange(size, device=rows.device)
        sources = starts + offsets % (lengths - starts).clamp_(min=1)
        state.token_ids[rows[:, None], lengths + offsets] = state.token_ids[rows[:, None], sources]
        state.num_draft_tokens[rows] = (state.match_lengths[rows] > 0) * size


def copied_tokens(sequence: Sequence, length: int, size: int) -> list[int]:
    """The `size` tokens that follow a sequence's match, which was found when it had `length` tokens."""
    start = sequence.draft.match_start
    # A match that runs into the present repeats with that period.
    return list(islice(cycle(sequence.tokens[start : min(start + size, length)]), size))


def copy_confidences(sequence: Sequence, size: int) -> list[float]:
    """Return the confidence in each of `size` copied tokens. It rises as accepted ones lengthen the match."""
    return [copy_confidence(sequence.draft.match_length + offset) for offset in range(size)]
