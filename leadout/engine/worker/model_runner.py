"""A loaded model with its cache. It launches passes over the input batch, and never waits for them."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NoReturn

import numpy as np
from torch import Tensor

from leadout.distributed.group import TensorParallelGroup
from leadout.engine.checkpoint import Checkpoint
from leadout.engine.kv_cache.pages import PagePool, StateRun
from leadout.engine.kv_cache.spec import FULL_ATTENTION, RECURRENT, CacheLayout, CacheSize, LayerStorage
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.worker.cost_cache import CostCache
from leadout.engine.worker.cpu_turns import loading_turn
from leadout.engine.worker.cuda_graph import GraphExecutor, executor_for
from leadout.engine.worker.drafter_weights import load_drafter
from leadout.engine.worker.executor import Executor, ModelOnDevice, PassOutput
from leadout.engine.worker.input_batch import InputBatch
from leadout.engine.worker.input_builder import InputBuilder, InputSource, LatestPass, PreparedPass
from leadout.engine.worker.logits_processor import ApplyPenalties, LogitsProcessor, SampleOptions
from leadout.engine.worker.memory_budget import memory_budget_for
from leadout.engine.worker.memory_plan import pass_capacity
from leadout.engine.worker.page_tables import DevicePageTables
from leadout.engine.worker.pass_buffers import PassShape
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

# For one pass at start-up, which may have to wait for another rank to compile its kernels.
_START_UP_PASS_LIMIT_S = 600
_FEW_STATE_SLOTS = (
    "%s has state slots for %d long requests at once, although max_num_seqs is %d. A lower max_model_len or "
    "a larger cache gives it more."
)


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
    cost_cache: CostCache | None = None
    latest: LatestPass = field(init=False)
    latest_is_replayed: bool = field(init=False, default=False)  # so that its tensors are the fixed buffers
    _builder: InputBuilder | None = field(init=False, default=None)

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

        `build` makes the model, where that takes more than its checkpoint. `aux_layers` overrides which
        layers' hidden states a pass can return, and only training passes it.
        """
        settings = resolved.settings
        group = group or TensorParallelGroup()
        if checkpoint.ranks != group.size:
            raise StartupError(
                f"{checkpoint.source.name} is to have {checkpoint.ranks} ranks, and leadout.LLM runs only "
                "one. Use `leadout serve`, or leave tensor_parallel_size and draft_tensor_parallel_size at 1."
            )
        # The tiles were measured on the target's GPU, and a Drafter actor may be on another kind.
        tile_config = resolved.tile_config if checkpoint is resolved.target else None
        kernels = kernels or kernels_for(
            default_device(),
            checkpoint.dtype,
            settings.batch_invariant,
            tile_config,
            resolved.rounds_activations,
        )
        stream = stream or stream_for(kernels.device)
        is_target = checkpoint is resolved.target
        capacity = pass_capacity(resolved, checkpoint)
        build = build or (checkpoint.load if is_target else partial(load_drafter, checkpoint))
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

        cost_cache = CostCache.for_model(checkpoint, settings, kernels.device)
        turn = loading_turn() if cost_cache else nullcontext()
        with turn, memory_budget_for(resolved, checkpoint, kernels.device) as budget:
            model = build(kernels, group)
            aux_layers = aux_layers or (resolved.returned_layers if is_target else model.aux_layers)
            size = CacheSize(*map(group.min_over_ranks, budget.cache_size(profile_run)))
            executor = executor_for(with_cache(size), capacity, settings.enforce_eager)
        if cost_cache is None or group.rank != 0:  # otherwise it is left until attention has to be timed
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
            cost_cache,
        )

    @property
    def loaded(self) -> ModelOnDevice:
        return self.executor.loaded

    @property
    def stream(self) -> Stream:
        return self.executor.loaded.stream

    @property
    def fixed_output(self) -> PassOutput | None:
        """The buffers in which a replayed pass leaves its output, or None if this runner has no graphs."""
        return self.executor.fixed_output if isinstance(self.executor, GraphExecutor) else None

    @property
    def apply_penalties(self) -> ApplyPenalties:
        """`StepKernels.apply_penalties`, on the input batch that is attached."""
        assert self._builder is not None
        return self._builder.apply_penalties

    def attach(self, source: InputSource, context_runner: "ModelRunner | None" = None) -> None:
        """Say where this runner's passes will read their sequences, before any is running.

        If the model has graphs, this captures those that read the input batch. A `context_runner` shares this
        runner's KV cache and has been attached. It computes a pass's `context_runs`, as in `InputBuilder`.
        """
        context = context_runner._builder if context_runner else None
        self._builder = InputBuilder(self.executor, self.page_tables, source, context)
        self._builder.capture()

    def after_pass(self, work: Callable[[LatestPass], object]) -> Callable[[], None]:
        """Return a function that queues `work` on the latest pass, as a graph if that pass was replayed.

        The runner must be attached. The work must do nothing for runs that are padding.
        """
        assert self._builder is not None
        graphs = self._builder.capture_after(work)

        def run() -> None:
            if self.latest_is_replayed:
                graphs[len(self.latest.runs)]()
            else:
                work(self.latest)

        return partial(self.stream.submit, run)

    def logits_processor(self, samples: Sequence[SampleOptions]) -> LogitsProcessor:
        """Return a logits processor for a pass over the input batch that is attached."""
        return LogitsProcessor(self.stream, self.apply_penalties, samples)

    def with_shared_kv_cache(
        self, model: Model, storage: Sequence[LayerStorage], capacity: PassShape
    ) -> "ModelRunner":
        """Return a single-rank runner for a drafter that uses `storage`, some of this runner's KV cache."""
        loaded = self.loaded._replace(
            model=model, group=TensorParallelGroup(), storage=storage, aux_layers=model.aux_layers
        )
        executor = executor_for(loaded, capacity, self.enforce_eager)
        return replace(self, executor=executor, capacity=capacity, cost_cache=None)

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
        context_runs: Sequence[Run] = (),
    ) -> None:
        """Queue one forward pass over `runs`, a span of tokens for each sequence, whose pages are reserved.

        `hidden_states` is the buffer that a drafter's inputs point into. The pass's duration updates `costs`,
        and its outputs go to `self.latest`. Each of `context_runs` ends where its sequence's run begins.
        """
        prepared = self.prepare(runs)
        if context_runs:
            prepared = prepared._replace(context_runs=_run_array(context_runs))
        self.launch_prepared(
            batch,
            prepared,
            input_format,
            hidden_states=hidden_states,
            processor=processor,
            returns_hidden_states=returns_hidden_states,
            costs=costs,
        )

    def prepare(self, runs: Sequence[Run]) -> PreparedPass:
        """Make the caches and page tables of `runs` ready for a pass, and describe that pass in arrays."""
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
            count = max(run.max_tokens, 1)  # a graph has room for no more sequences than tokens
            num_tokens += count
            num_samples += run.num_samples
            num_attended += count * (end - (count + 1) // 2)  # query-key pairs under a causal mask
            num_kv_tokens += end
            longest = max(longest, end)
        self.page_tables.update({run.sequence.row: run.cache for run in runs})

        shape = PassShape(num_tokens, len(runs), num_samples, math.ceil(longest / PAGE_SIZE))
        state_array = np.array(state_runs, np.int64).reshape(len(state_runs), NUM_STATE_COLUMNS)
        return PreparedPass(shape, _run_array(runs), state_array, num_attended, num_kv_tokens)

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
        source = InputSource(batch, input_format, hidden_states)
        if self._builder and self._builder.source.is_same(source):
            builder = self._builder
        else:
            builder = InputBuilder(self.executor, self.page_tables, source)

        def run_pass() -> None:
            runs = builder.build(prepared)
            output = self.executor.run_filled(shape, processor, returns_hidden_states)
            self.latest = LatestPass(runs, output)
            self.latest_is_replayed = builder.is_replayed(shape)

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
        with self.stream.time_limit(_START_UP_PASS_LIMIT_S):
            return time_passes(
                self.executor, self.capacity, state_slots, self.max_model_len, self.pool.size, self.cost_cache
            )


def _run_array(runs: Sequence[Run]) -> np.ndarray:
    """Describe runs as the step kernels take them, [runs, NUM_RUN_COLUMNS]."""
    columns: list[int] = []
    for run in runs:
        columns += (run.sequence.row, run.max_start, run.start_offset, run.max_end, run.end_offset)
        columns += (run.position_offset, run.num_samples)
    return np.array(columns, np.int64).reshape(len(runs), NUM_RUN_COLUMNS)
