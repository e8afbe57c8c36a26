"""The buffer of the target's latest hidden states, for a drafter that reads them."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from leadout.engine.worker.input_batch import InputBatch
from leadout.engine.worker.model_runner import ModelRunner
from leadout.kernels.step import ROW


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
        project: Callable[[Tensor], Tensor] = lambda hidden_states: hidden_states,
    ) -> None:
        self._stream = batch.stream
        self._project = project
        self.window = window
        # Beyond the window there is room for the step in flight, and for a drafter's own states in the next.
        self.ring_size = window + 2 * largest_block + 3
        # Padding tokens use the one row after the rings.
        self.tensor = self._stream.zeros(batch.num_rows * self.ring_size + 1, width, dtype=torch.float32)

    def store_decodes(self, target: ModelRunner, first_token: int) -> None:
        """Buffer the decodes' hidden states, which start at `first_token` of the target's latest pass."""

        def store() -> None:
            inputs, _, hidden_states = target.latest.output
            assert hidden_states is not None
            indices = inputs.hidden_state_indices[first_token:]
            rows = hidden_states[first_token : first_token + len(indices)]
            self.tensor.index_copy_(0, indices, self._project(rows).float())

        self._stream.submit(store)

    def store_chunk(self, target: ModelRunner, first_token: int, row: int, positions: range) -> None:
        """Buffer at most a window of a prefill chunk, which starts at `first_token` of the target's pass."""

        def store() -> None:
            hidden_states = target.latest.output.aux_hidden_states
            assert hidden_states is not None
            rows = hidden_states[first_token : first_token + len(positions)]
            self.tensor.index_copy_(0, self._indices(row, positions), self._project(rows).float())

        self._stream.submit(store)

    def store_drafter_states(self, drafter: ModelRunner) -> None:
        """Buffer a drafter's own states from its latest pass, which stand in for the target's in its next.

        The pass must have one sample for each run. The target overwrites them when it verifies those tokens.
        """

        def store() -> None:
            runs, (inputs, _, hidden_states) = drafter.latest
            assert hidden_states is not None
            positions = inputs.sampling.positions[: len(runs)] - 1
            indices = runs[:, ROW] * self.ring_size + positions % self.ring_size
            rows = hidden_states.index_select(0, inputs.logits_indices[: len(runs)])
            self.tensor.index_copy_(0, indices, rows.float())

        self._stream.submit(store)

    def upload(self, row: int, start: int, hidden_states: np.ndarray) -> None:
        """Buffer at most a window of projected hidden states that came from another process."""
        positions = range(start, start + len(hidden_states))
        self._stream.submit(
            lambda: self.tensor.index_copy_(
                0, self._indices(row, positions), self._stream.upload(hidden_states)
            )
        )

    def download(self, stretches: list[tuple[int, range]]) -> list[np.ndarray]:
        """Wait for the hidden states of each (row, positions), and return them as [positions, width] each."""
        wait = self._stream.download(
            lambda: [self.tensor.index_select(0, self._indices(*stretch)) for stretch in stretches]
        )
        return wait()

    def _indices(self, row: int, positions: range) -> Tensor:
        """Return the indices in `tensor` of some positions of one row's ring."""
        in_ring = np.arange(positions.start, positions.stop) % self.ring_size
        return self._stream.upload(row * self.ring_size + in_ring)
