"""Builds a pass's inputs on the device from the input batch, in a CUDA graph where the model has graphs."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from leadout.engine.kv_cache.spec import RECURRENT
from leadout.engine.worker.buckets import capture_each
from leadout.engine.worker.cuda_graph import GraphExecutor
from leadout.engine.worker.executor import Executor, PassOutput
from leadout.engine.worker.input_batch import InputBatch
from leadout.engine.worker.page_tables import DevicePageTables
from leadout.engine.worker.pass_buffers import PassBuffers, PassShape
from leadout.engine.worker.stream import Work
from leadout.kernels.step import NUM_RUN_COLUMNS, NUM_STATE_COLUMNS, InputFormat


class PreparedPass(NamedTuple):
    """A pass as the step kernels take it. `kernels/step.py` names the columns."""

    shape: PassShape
    runs: np.ndarray  # [sequences, NUM_RUN_COLUMNS]
    state_runs: np.ndarray  # [sequences, NUM_STATE_COLUMNS], with no rows if no layer is recurrent
    num_attended: int  # query-key pairs
    num_kv_tokens: int = 0  # the sum of the sequences' lengths
    context_runs: np.ndarray | None = None  # like `runs`, for a builder that has a `context`


class LatestPass(NamedTuple):
    """The tensors of a runner's latest pass. Only work on the stream may read them."""

    runs: Tensor  # padding may follow the real ones
    output: PassOutput


class InputSource(NamedTuple):
    """Where a model's passes read their sequences, and how."""

    batch: InputBatch
    input_format: InputFormat
    hidden_states: Tensor | None = None  # the buffer that a drafter's inputs point into

    def is_same(self, other: "InputSource") -> bool:
        has_same_tensors = self.batch is other.batch and self.hidden_states is other.hidden_states
        return has_same_tensors and self.input_format == other.input_format


class _DeviceRuns(NamedTuple):
    """The arrays of a `PreparedPass`, on the device."""

    runs: Tensor
    state_runs: Tensor
    context_runs: Tensor


class InputBuilder:
    """Fills one model's `PassBuffers`, from the sequences as they stand on the device.

    A `context` belongs to a second model, which only writes to the first one's KV cache, as DFlash does from
    hidden states. Its pass runs as part of building the inputs, and so in the same graph. That pass may have
    no more tokens or sequences than the main one.
    """

    def __init__(
        self,
        executor: Executor,
        page_tables: DevicePageTables,
        source: InputSource,
        context: "InputBuilder | None" = None,
    ) -> None:
        self.source = source
        self.apply_penalties = partial(
            executor.loaded.kernels.step.apply_penalties, source.batch.state, source.batch.penalties
        )
        self._executor = executor
        self._stream = executor.loaded.stream
        self._page_tables = page_tables
        self._context = context
        self._graph_executor: GraphExecutor | None = None

    def capture(self) -> None:
        """Capture a graph for each of the executor's buckets of tokens, if it has graphs."""
        executor = self._executor
        if not isinstance(executor, GraphExecutor):
            return
        widths = NUM_RUN_COLUMNS, NUM_STATE_COLUMNS, NUM_RUN_COLUMNS
        self._fixed = _DeviceRuns(
            *(self._stream.zeros(executor.capacity.sequences, width) for width in widths)
        )
        self._graph_executor = executor
        self._graphs = capture_each(
            self._stream, partial(self._fill_bucket, executor), executor.token_buckets
        )
        self._page_tables.capture()
        executor.capture_processors(self.apply_penalties)

    def capture_after(self, work: Callable[[LatestPass], object]) -> dict[int, Work]:
        """Capture work that reads a replayed pass, for each length that its `runs` can have."""
        executor = self._graph_executor
        if executor is None:
            return {}

        def run(num_runs: int) -> None:
            work(LatestPass(self._fixed.runs[:num_runs], executor.fixed_output))

        self._fixed.runs.zero_()  # capturing runs the work, which must find only padding
        lengths = {min(tokens, executor.capacity.sequences) for tokens in executor.token_buckets}
        return capture_each(self._stream, run, sorted(lengths))

    def is_replayed(self, shape: PassShape) -> bool:
        """Whether a pass of this shape runs in graphs."""
        return self._graph_executor is not None and shape.fits_in(self._graph_executor.capacity)

    def build(self, prepared: PreparedPass) -> Tensor:
        """Upload a pass's runs, and fill the executor's buffers for it. Returns the runs on the device."""
        buffers = self._executor.buffers_for(prepared.shape)
        no_runs = prepared.runs[:0]
        context_runs = no_runs if prepared.context_runs is None else prepared.context_runs
        if not self.is_replayed(prepared.shape):
            runs = _DeviceRuns(*map(self._stream.upload, (prepared.runs, prepared.state_runs, context_runs)))
            self._fill(prepared.shape, runs, buffers)
            return runs.runs

        num_runs = len(buffers.inputs.starts) - 1
        self._upload_padded(self._fixed.runs[:num_runs], prepared.runs)
        if RECURRENT in self._executor.kinds:
            self._upload_padded(self._fixed.state_runs[:num_runs], prepared.state_runs)
        if self._context:
            self._upload_padded(self._fixed.context_runs[:num_runs], context_runs)
        self._graphs[len(buffers.inputs.token_ids)]()
        return self._fixed.runs[:num_runs]

    def _upload_padded(self, destination: Tensor, array: np.ndarray) -> None:
        padded = np.zeros(destination.shape, np.int64)
        padded[: len(array)] = array
        self._stream.upload_to(destination, padded)

    def _fill_bucket(self, executor: GraphExecutor, tokens: int) -> None:
        """Fill the fixed buffers for a bucket of tokens. It fills all samples, whatever their bucket."""
        shape = executor.capacity._replace(tokens=tokens, sequences=min(tokens, executor.capacity.sequences))
        runs = _DeviceRuns(*(tensor[: shape.sequences] for tensor in self._fixed))
        self._fill(shape, runs, executor.buffers_for(shape))

    def _fill(self, shape: PassShape, runs: _DeviceRuns, buffers: PassBuffers) -> None:
        if self._context and len(runs.context_runs):
            self._context._run_layers(shape._replace(samples=0), runs._replace(runs=runs.context_runs))
        kernels = self._executor.loaded.kernels.step
        state = self.source.batch.state
        kernels.prepare_inputs(state, runs.runs, self.source.input_format, buffers.inputs)
        for kind, page_tables in buffers.page_tables.items():
            if kind == RECURRENT:
                kernels.prepare_states(state, runs.runs, runs.state_runs, buffers.inputs, page_tables)
            else:
                all_tables = self._page_tables.by_kind[kind]
                kernels.prepare_pages(runs.runs, buffers.inputs, all_tables, buffers.slots[kind], page_tables)
        if self.source.hidden_states is not None:
            buffers.gather_hidden_states(self.source.hidden_states)

    def _run_layers(self, shape: PassShape, runs: _DeviceRuns) -> None:
        """Run this builder's model as the context of another, launching its kernels one by one."""
        buffers = self._executor.buffers_for(shape)
        self._fill(shape, runs, buffers)
        self._executor.run_model(buffers)
