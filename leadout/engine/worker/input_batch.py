"""The running sequences' tokens and sampling settings, which stay on the device from step to step."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from leadout.engine.config import EngineSettings
from leadout.engine.sequence import Sequence
from leadout.engine.worker.buckets import ListWork
from leadout.engine.worker.penalty_state import allocate_penalty_state, upload_penalty_state
from leadout.engine.worker.stream import Stream
from leadout.kernels.step import SequenceState

_ALIGNMENT = 16  # elements. Triton compiles another kernel for a pointer that is less aligned than usual.


class InputBatch:
    """The `SequenceState` and the `PenaltyState` on the device, with a row for each running sequence.

    The target and an inline drafter share it. A sequence is uploaded once. After that the step kernels append
    to its row, and the host learns of the new tokens from each step's download.
    """

    def __init__(self, stream: Stream, settings: EngineSettings, max_model_len: int) -> None:
        self.stream = stream
        self.uses_graphs = stream.captures_graphs and not settings.enforce_eager  # for the work around a pass
        self.max_model_len = max_model_len
        self.largest_block = settings.largest_block
        self.num_rows = min(settings.max_num_seqs, settings.token_budget)
        max_draft_tokens = 2 * settings.largest_block + 2  # a block, and one that is drafted ahead

        # The fields with one number a row lie together, so that one copy moves them all.
        padded_rows = math.ceil(self.num_rows / _ALIGNMENT) * _ALIGNMENT
        self.counters = stream.zeros(7, padded_rows)
        self._fractions = stream.zeros(2, padded_rows, dtype=torch.float32)
        num_tokens, num_verified, match_starts, match_lengths, num_draft_tokens, top_ks, seeds = self.counters
        temperatures, top_ps = self._fractions
        self.state = SequenceState(
            token_ids=stream.zeros(self.num_rows, max_model_len + max_draft_tokens, dtype=torch.int32),
            num_tokens=num_tokens[: self.num_rows],
            num_draft_tokens=num_draft_tokens,
            num_verified=num_verified,
            match_starts=match_starts,
            match_lengths=match_lengths,
            draft_token_ids=stream.zeros(self.num_rows, max_draft_tokens),
            draft_confidences=stream.zeros(self.num_rows, max_draft_tokens, dtype=torch.float32),
            temperatures=temperatures,
            top_ks=top_ks,
            top_ps=top_ps,
            seeds=seeds,
        )
        self.penalties = allocate_penalty_state(stream, self.num_rows)
        self._draft_writer = ListWork(stream, self._write_drafts)
        if self.uses_graphs:
            self._draft_writer.capture([self.num_rows * max_draft_tokens], entry_shape=[4])

    @property
    def progress(self) -> Tensor:
        """[4, rows]: `num_tokens`, `num_verified`, `match_starts` and `match_lengths`, for one download."""
        return self.counters[:4]

    def upload(self, sequence: Sequence, start: int = 0) -> None:
        """Write a sequence's tokens and sampling settings to its row, and clear its draft tokens.

        The tokens before `start` are skipped, since the row has them already, and the request's options.
        """
        row = sequence.row
        sampling = sequence.request.sampling
        tokens = np.array(sequence.tokens[start:], np.int32)
        counters = np.array([len(sequence.tokens), 0, 0, 0, 0, sampling.top_k, sampling.seed], np.int64)
        fractions = np.array([sampling.temperature, sampling.top_p], np.float32)

        def write() -> None:
            self.stream.upload_to(self.state.token_ids[row, start : start + len(tokens)], tokens)
            self.counters[:, row] = self.stream.upload(counters)
            self._fractions[:, row] = self.stream.upload(fractions)

        self.stream.submit(write)
        if sequence.request.logits_options and not start:
            upload_penalty_state(self.stream, self.penalties, row, sequence.request.logits_options)
        sequence.is_uploaded = True

    def upload_drafts(self, drafts: Mapping[Sequence, list[int]]) -> None:
        """Write draft tokens that were made on the host. None of the sequences may have a step in flight."""
        if not drafts:
            return
        width = self.state.token_ids.shape[1]
        entries = []
        for sequence, draft_tokens in drafts.items():
            first = sequence.row * width + len(sequence.tokens)
            # An empty block needs an entry too, to clear the count. Its token is never read.
            for place, token in enumerate(draft_tokens or [0], first):
                entries.append((place, token, sequence.row, len(draft_tokens)))
        self._draft_writer.submit(np.array(entries, np.int64))

    def _write_drafts(self, entries: Tensor) -> None:
        """Write draft tokens. An entry is an index in `token_ids`, a token, its row and that row's count."""
        places, tokens, rows, counts = entries.T
        self.state.token_ids.view(-1).index_copy_(0, places, tokens.int())
        self.state.num_draft_tokens.index_copy_(0, rows, counts)


def ring_size_for(window: int, largest_block: int) -> int:
    """The hidden states that a row's ring holds, for a drafter that can catch up on `window` positions.

    Beyond the window there is room for the step in flight, and for a drafter's own states in the next.
    """
    return window + 2 * largest_block + 3
