"""A loaded model with its cache. It launches passes over the input batch, and never waits for them."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, NoReturn

import numpy as np
from torch import Tensor

from leadout.distributed.group import TensorParallelGroup
from leadout.engine.checkpoint import Checkpoint
from leadout.engine.kv_cache.pages import PagePool, StateRun
from leadout.engine.kv_cache.spec import FULL_ATTENTION, RECURRENT, CacheLayout, CacheSize, LayerStorage
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.worker.cuda_graph import executor_for
from leadout.engine.worker.executor import Executor, ModelOnDevice, PassOutput
from leadout.engine.worker.input_batch import InputBatch
from leadout.engine.worker.logits_processor import LogitsProcessor
from leadout.engine.worker.memory_budget import memory_budget_for
from leadout.engine.worker.page_tables import DevicePageTables
from leadout.engine.worker.pass_buffers import PassBuffers, PassShape
from leadout.engine.worker.profiling import clear_timed_pages, run_largest_passes, time_passes
from leadout.engine.worker.run import Run
from leadout.engine.worker.stream import Stream, stream_for
from leadout.errors import StartupError
from leadout.kernels.backends import default_device, kernels_for
from leadout.kernels.constants import PAGE_SIZE
from leadout.kernels.interface import Kernels
from leadout.kernels.step import NUM_RUN_COLUMNS, NUM_STATE_COLUMNS, InputFormat
from leadout.models.interface import Model
from leadout.policy.costs import CostCurve

logger = logging.getLogger(__name__)

_FEW_STATE_SLOTS = (
    "%s has state slots for %d long requests at once, although max_num_seqs is %d. A lower max_model_len or "
    "a larger cache gives it more."
)


class PreparedPass(NamedTuple):
    """A pass as the step kernels take it. `kernels/step.py` names the columns."""

    shape: PassShape
    runs: np.ndarray  # [sequences, NUM_RUN_COLUMNS]
    state_runs: np.ndarray  # [sequences, NUM_STATE_COLUMNS], with no rows if no layer is recurrent
    num_attended: int  # query-key pairs
    num_kv_tokens: int = 0  # the sum of the sequences' lengths


class LatestPass(NamedTuple):
    """The tensors of a runner's latest pass. Only work on the stream may read them."""

    runs: Tensor
    output: PassOutput


@dataclass(eq=False)
class ModelRunner:
    """Runs one model's forward passes, and owns its KV cache.

    Each tensor-parallel rank has one. The engine drives that of rank 0, and the others `follow`.
    """

    executor: Executor
    pool: PagePool
    page_tables: DevicePageTables
    capacity: PassShape
    max_model_len: int
    state_slots: int
    enforce_eager: bool = False
    latest: LatestPass = field(init=False)

    @classmethod
    def load(
        cls,
        resolved: ResolvedConfig,
        checkpoint: Checkpoint,
        kernels: Kernels | None = None,
        group: TensorParallelGroup | None = None,
        build: Callable[[Kernels, TensorParallelGroup], Model] | None = None,
        aux_layers: Sequence[int] = (),
        stream: Stream | None = None,
    ) -> "ModelRunner":
        """Load a checkpoint, size its cache by a profile run, and capture its graphs.

        `build` makes the model, where that takes more than `checkpoint.load`. `aux_layers` overrides which
        layers' hidden states a pass can return, and only training passes it.
        """
        settings = resolved.settings
        group = group or TensorParallelGroup()
        if checkpoint.ranks != group.size:
            raise StartupError(
                f"{checkpoint.source.name} is to have {checkpoint.ranks} ranks, and leadout.LLM runs only "
                "one. Use `leadout serve`, or leave tensor_parallel_size and draft_tensor_parallel_size at 1."
            )
        kernels = kernels or kernels_for(default_device(), checkpoint.dtype, settings.batch_invariant)
        stream = stream or stream_for(kernels.device)
        is_target = checkpoint is resolved.target
        drafts_blocks = resolved.draft_network is not None and resolved.draft_network.draft_style == "block"
        capacity = PassShape.largest(settings, checkpoint.max_model_len, is_target or drafts_blocks)
        layout = CacheLayout(settings, checkpoint.max_model_len)
        vocab_size = min(checkpoint.config.vocab_size, resolved.limits.vocabulary)

        def with_cache(size: CacheSize | None) -> ModelOnDevice:
            storage = [
                layout.allocate(shape, checkpoint.cache_dtype, size, kernels) for shape in model.cache_shapes
            ]
            return ModelOnDevice(model, kernels, stream, group, storage, vocab_size, aux_layers)

        def profile_run() -> None:
            group.barrier()  # however much later another rank's weights arrive
            run_largest_passes(Executor(with_cache(None)), capacity)

        with memory_budget_for(resolved, checkpoint, kernels.device) as budget:
            model = (build or checkpoint.load)(kernels, group)
            aux_layers = aux_layers or (resolved.aux_layers if is_target else model.aux_layers)
            size = CacheSize(*map(group.min_over_ranks, budget.cache_size(profile_run)))
            executor = executor_for(with_cache(size), capacity, settings.enforce_eager)
        clear_timed_pages(executor, size.pages)
        group.barrier()

        needs_state_slots = any(kind != FULL_ATTENTION for kind in executor.kinds)
        if group.rank == 0 and needs_state_slots and size.state_slots < settings.max_num_seqs:
            logger.info(_FEW_STATE_SLOTS, checkpoint.source.name, size.state_slots, settings.max_num_seqs)
        lookahead_pages = resolved.prefix_lookahead_pages if is_target else 0
        return cls(
            executor,
            layout.pool(model.cache_shapes, size, budget.usual_size, lookahead_pages),
            DevicePageTables(stream, executor.kinds, capacity.sequences, capacity.pages),
            capacity,
            checkpoint.max_model_len,
            size.state_slots,
            settings.enforce_eager,
        )

    @property
    def loaded(self) -> ModelOnDevice:
        return self.executor.loaded

    @property
    def stream(self) -> Stream:
        return self.executor.loaded.stream

    def with_shared_kv_cache(
        self, model: Model, storage: Sequence[LayerStorage], capacity: PassShape
    ) -> "ModelRunner":
        """Return a single-rank runner for a drafter that uses `storage`, some of this runner's KV cache."""
        loaded = self.loaded._replace(
            model=model, group=TensorParallelGroup(), storage=storage, aux_layers=model.aux_layers
        )
        return replace(self, executor=executor_for(loaded, capacity, self.enforce_eager), capacity=capacity)

    def launch(
        self,
        batch: InputBatch,
        runs: Sequence[Run],
        input_format: InputFormat,
        *,
        hidden_states: Tensor | None = None,
        processor: LogitsProcessor | None = None,
        returns_hidden_states: bool = False,
        costs: CostCurve | None = None,
    ) -> None:
        """Queue one forward pass over `runs`, a span of tokens for each sequence, whose pages are reserved.

        `hidden_states` is the buffer that a drafter's inputs point into. The pass's duration updates `costs`,
        and its outputs go to `self.latest`.
        """
        self.launch_prepared(
            batch,
            self.prepare(runs),
            input_format,
            hidden_states=hidden_states,
            processor=processor,
            returns_hidden_states=returns_hidden_states,
            costs=costs,
        )

    def prepare(self, runs: Sequence[Run]) -> PreparedPass:
        """Make the caches and page tables of `runs` ready for a pass, and describe that pass in arrays."""
        columns: list[int] = []
        state_runs: list[StateRun] = []
        num_tokens = 0
        num_samples = 0
        num_attended = 0
        num_kv_tokens = 0
        longest = 0
        for run in runs:
            sequence = run.sequence
            end = run.max_end - run.position_offset
            state_run = self.pool.prepare_pass(run.cache, end, sequence.num_in_flight)
            if state_run:
                state_runs.append(state_run)
            columns += (sequence.row, run.max_start, run.start_offset, run.max_end, run.end_offset)
            columns += (run.position_offset, run.num_samples)
            count = max(run.max_tokens, 1)  # a graph has room for no more sequences than tokens
            num_tokens += count
            num_samples += run.num_samples
            num_attended += count * (end - (count + 1) // 2)  # query-key pairs under a causal mask
            num_kv_tokens += end
            longest = max(longest, end)
        self.page_tables.update({run.sequence.row: run.cache for run in runs})

        shape = PassShape(num_tokens, len(runs), num_samples, math.ceil(longest / PAGE_SIZE))
        run_array = np.array(columns, np.int64).reshape(len(runs), NUM_RUN_COLUMNS)
        state_array = np.array(state_runs, np.int64).reshape(len(state_runs), NUM_STATE_COLUMNS)
        return PreparedPass(shape, run_array, state_array, num_attended, num_kv_tokens)

    def launch_prepared(
        self,
        batch: InputBatch,
        prepared: PreparedPass,
        input_format: InputFormat,
        *,
        hidden_states: Tensor | None = None,
        processor: LogitsProcessor | None = None,
        returns_hidden_states: bool = False,
        costs: CostCurve | None = None,
    ) -> None:
        """Queue a pass that has been prepared. The other arguments are as in `launch`."""
        shape = prepared.shape

        def run_pass() -> None:
            device_runs = self.stream.upload(prepared.runs)
            fill = partial(self._fill, batch, device_runs, prepared.state_runs, input_format)
            output = self.executor.run(shape, fill, hidden_states, processor, returns_hidden_states)
            self.latest = LatestPass(device_runs, output)

        if costs is None:
            self.stream.submit(run_pass)
            return
        observe = partial(costs.observe, shape.tokens, prepared.num_attended, prepared.num_kv_tokens)
        with self.stream.timer(observe):
            self.stream.submit(run_pass)

    def follow(self) -> NoReturn:
        """On a rank other than 0: run every pass that rank 0 does. Raises EOFError once that has gone."""
        self.executor.follow()

    def measure_costs(self) -> CostCurve:
        """Time passes of several sizes. Call it before any sequence uses the cache."""
        state_slots = self.state_slots if RECURRENT in self.executor.kinds else self.capacity.sequences
        return time_passes(self.executor, self.capacity, state_slots, self.max_model_len, self.pool.size)

    def _fill(
        self,
        batch: InputBatch,
        runs: Tensor,
        state_array: np.ndarray,
        input_format: InputFormat,
        buffers: PassBuffers,
    ) -> None:
        """Build a pass's inputs on the device, from the sequences as they stand there."""
        kernels = self.loaded.kernels.step
        kernels.prepare_inputs(batch.state, runs, input_format, buffers.inputs)
        for kind, page_tables in buffers.page_tables.items():
            if kind == RECURRENT:
                state_runs = self.stream.upload(state_array)
                kernels.prepare_states(batch.state, runs, state_runs, buffers.inputs, page_tables)
            else:
                all_tables = self.page_tables.by_kind[kind]
                kernels.prepare_pages(runs, buffers.inputs, all_tables, buffers.slots[kind], page_tables)
