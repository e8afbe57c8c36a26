"""The buffer of the target's latest hidden states, for a drafter that reads them."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from leadout.engine.worker.buckets import ListWork, buckets_up_to
from leadout.engine.worker.executor import PassOutput
from leadout.engine.worker.input_batch import InputBatch, ring_size_for
from leadout.engine.worker.input_builder import LatestPass
from leadout.engine.worker.model_runner import ModelRunner
from leadout.kernels.step import ROW
from leadout.models.drafters.network import HiddenStateProjection


class HiddenStateBuffer:
    """A ring on the device for each row of the input batch, with hidden states at the drafter's width.

    A drafter that has been paused, or is new, can catch up on the last `window` positions and no more.
    """

    def __init__(
        self,
        batch: InputBatch,
        window: int,
        largest_block: int,
        width: int,
        projection: HiddenStateProjection | None = None,
        aux_width: int | None = None,
    ) -> None:
        """Start empty. Any `projection` takes the first `aux_width` columns of the target's hidden states."""
        self._stream = batch.stream
        self._aux_width = aux_width
        self.projection = projection
        self.window = window
        self.ring_size = ring_size_for(window, largest_block)
        # Padding tokens use the one row after the rings.
        self.tensor = self._stream.zeros(batch.num_rows * self.ring_size + 1, width, dtype=torch.float32)
        self._replayed_store: ListWork | None = None

    def attach(self, target: ModelRunner) -> None:
        """Capture the projection and buffering of the target's hidden states, if its passes are graphs."""
        output = target.fixed_output
        if output is None:
            return
        self._replayed_store = ListWork(self._stream, partial(self._store, output))
        most_tokens = min(max(target.capacity.samples, self.window), target.capacity.tokens)
        self._replayed_store.capture(buckets_up_to(most_tokens))

    def store(self, target: ModelRunner, tokens: range) -> None:
        """Buffer the hidden states of some tokens of the target's latest pass.

        No sequence may have more than a window among them. Any beyond the pass's end are ignored.
        """

        def store() -> None:
            end = min(tokens.stop, len(target.latest.output.inputs.token_ids))
            indices = np.arange(tokens.start, end)
            if self._replayed_store and target.latest_is_replayed:
                self._replayed_store.run(indices)
            else:
                self._store(target.latest.output, self._stream.upload(indices))

        self._stream.submit(store)

    def store_drafter_states(self, latest: LatestPass) -> None:
        """Buffer a drafter's own states from its latest pass, which stand in for the target's in its next.

        It is work for the stream. The pass must have one sample for each run. The target overwrites these
        states when it verifies their tokens.
        """
        inputs, _, hidden_states = latest.output
        assert hidden_states is not None
        num_runs = len(latest.runs)
        positions = inputs.sampling.positions[:num_runs] - 1
        in_rings = latest.runs[:, ROW] * self.ring_size + positions % self.ring_size
        indices = in_rings.masked_fill_(positions < 0, len(self.tensor) - 1)
        rows = hidden_states.index_select(0, inputs.logits_indices[:num_runs])
        self.tensor.index_copy_(0, indices, rows.float())

    def upload(self, row: int, start: int, hidden_states: np.ndarray) -> None:
        """Buffer at most a window of projected hidden states that came from another process."""
        before_wrap, after_wrap = self._ring_parts(row, range(start, start + len(hidden_states)))

        def write() -> None:
            self._stream.upload_to(before_wrap, hidden_states[: len(before_wrap)])
            self._stream.upload_to(after_wrap, hidden_states[len(before_wrap) :])

        self._stream.submit(write)

    def download(self, stretches: list[tuple[int, range]]) -> list[np.ndarray]:
        """Wait for the hidden states of each (row, positions), and return them as [positions, width] each."""
        parts = [self._ring_parts(row, positions) for row, positions in stretches]
        arrays = self._stream.download(lambda: [part for pair in parts for part in pair])()
        return [np.concatenate(pair) for pair in zip(arrays[::2], arrays[1::2], strict=True)]

    def _store(self, output: PassOutput, tokens: Tensor) -> None:
        assert output.aux_hidden_states is not None
        rows = output.aux_hidden_states[:, : self._aux_width].index_select(0, tokens)
        if self.projection:
            rows = self.projection(rows)
        self.tensor.index_copy_(0, output.inputs.hidden_state_indices.index_select(0, tokens), rows.float())

    def _ring_parts(self, row: int, positions: range) -> tuple[Tensor, Tensor]:
        """Return views of some positions of one row's ring: those before it wraps around, and those after."""
        ring = self.tensor[row * self.ring_size : (row + 1) * self.ring_size]
        first = positions.start % self.ring_size
        before_wrap = ring[first : first + len(positions)]
        return before_wrap, ring[: len(positions) - len(before_wrap)]
