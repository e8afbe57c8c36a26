"""A loaded model with its KV cache. It runs a batch on every rank, and draws what follows."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import NoReturn

import torch
from torch import Tensor

from leadout.distributed.group import TensorParallelGroup
from leadout.engine.checkpoint import Checkpoint
from leadout.engine.kv_cache.pages import PagePool
from leadout.engine.kv_cache.spec import FULL_ATTENTION, RECURRENT, CacheLayout, CacheSize, LayerStorage
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.worker.cuda_graph import CudaCapture, GraphedPasses
from leadout.engine.worker.input_batch import Drawn, Feed, Run
from leadout.engine.worker.memory_budget import memory_budget_for
from leadout.engine.worker.passes import PassCapacity, Passes
from leadout.engine.worker.profiling import run_largest_passes, time_passes
from leadout.engine.worker.sampler import read_score
from leadout.errors import StartupError
from leadout.kernels.backends import default_device, kernels_for
from leadout.kernels.interface import Kernels
from leadout.models.interface import Model
from leadout.policy.costs import CostCurve

logger = logging.getLogger(__name__)

_FEW_SEATS = (
    "%s has seats for %d long requests at once, although max_num_seqs is %d. A lower max_model_len or a "
    "larger cache gives it more."
)


@dataclass
class ModelRunner:
    """With several ranks, each has one. The engine drives that of rank 0, and the others `follow`."""

    passes: Passes
    group: TensorParallelGroup
    pool: PagePool
    capacity: PassCapacity
    device: torch.device
    max_length: int  # of a sequence, in tokens
    vocabulary: int  # logits beyond it are cut off
    eager: bool = False  # launches each kernel from Python even where graphs could serve
    borrowed: bool = False  # see `lend`

    @property
    def model(self) -> Model:
        return self.passes.model

    @property
    def stores(self) -> Sequence[LayerStorage]:
        return self.passes.stores

    @classmethod
    def load(
        cls,
        resolved: ResolvedConfig,
        checkpoint: Checkpoint,
        kernels: Kernels | None = None,
        group: TensorParallelGroup | None = None,
        build: Callable[[Kernels, TensorParallelGroup], Model] | None = None,
        aux_layers: Sequence[int] = (),
    ) -> "ModelRunner":
        """`build` makes the model, where that takes more than `checkpoint.load`. `taps` are for training."""
        settings, group = resolved.settings, group or TensorParallelGroup()
        if checkpoint.ranks != group.size:
            raise StartupError(
                f"{checkpoint.source.name} is to have {checkpoint.ranks} ranks, and leadout.LLM runs only "
                "one. Use `leadout serve`, or leave tensor_parallel_size and draft_tensor_parallel_size at 1."
            )
        kernels = kernels or kernels_for(default_device(), checkpoint.dtype, settings.batch_invariant)
        vocabulary = min(checkpoint.config.vocab_size, resolved.limits.vocabulary)
        plan, is_target = CacheLayout(settings, checkpoint.max_model_len), checkpoint is resolved.target
        whole_blocks = is_target or (
            resolved.draft_network is not None and resolved.draft_network.draft_style == "block"
        )
        capacity = PassCapacity.of(settings, checkpoint.max_model_len, whole_blocks)

        def allocate(room: CacheSize | None) -> list[LayerStorage]:
            return [plan.allocate(each, checkpoint.cache_dtype, room, kernels) for each in model.cache_shapes]

        def rehearse() -> None:
            group.barrier()  # however much later another rank's weights arrive
            run_largest_passes(Passes(model, kernels, allocate(None), vocabulary, aux_layers), capacity)

        with memory_budget_for(resolved, checkpoint, kernels.device) as budget:
            model = (build or checkpoint.load)(kernels, group)
            aux_layers = aux_layers or (resolved.aux_layers if is_target else model.aux_layers)
            room, eager = (
                CacheSize(*map(group.min_over_ranks, budget.cache_size(rehearse))),
                settings.enforce_eager,
            )
            passes = _passes(model, kernels, allocate(room), vocabulary, aux_layers, capacity, eager)
        group.barrier()
        if (
            group.rank == 0
            and room.state_slots < settings.max_num_seqs
            and {*passes.kinds} - {FULL_ATTENTION}
        ):
            logger.info(_FEW_SEATS, checkpoint.source.name, room.state_slots, settings.max_num_seqs)
        pool = plan.pool(
            model.cache_shapes, room, budget.usual_size, resolved.prefix_lookahead_pages if is_target else 0
        )
        return cls(passes, group, pool, capacity, kernels.device, checkpoint.max_model_len, vocabulary, eager)

    def lend(self, model: Model, layers: Sequence[int] = ()) -> "ModelRunner":
        """A runner for a `model` that keeps nothing, and reads these of this one's stores, if any.

        It takes this runner's contexts as they stand: a run is one token, at the last cached position.
        """
        most, stores = self.capacity.sequences, [self.stores[layer] for layer in layers]
        capacity, aux_layers = self.capacity._replace(tokens=most, draws=most), model.aux_layers
        passes = _passes(
            model, self.passes.kernels, stores, self.vocabulary, aux_layers, capacity, self.eager
        )
        return replace(self, passes=passes, group=TensorParallelGroup(), capacity=capacity, borrowed=True)

    def draw(self, runs: Sequence[Run]) -> list[Drawn]:
        """One pass. The caller has reserved the pages, and commits whatever turns out to be right."""
        self.group.broadcast((Passes.draw, feed := self._feed(runs)))
        if any(run.tapped for run in runs):
            feed = feed._replace(tapped=True)
        tokens, confidences, *scores = map(iter, self.passes.draw(feed))
        return [
            Drawn(
                [*islice(tokens, run.draws)],
                [*islice(confidences, run.draws)],
                [
                    read_score(next(scores[0]), each.alternatives)
                    for each in run.rules
                    if each.alternatives is not None
                ],
                self.passes.features[start : start + len(run.tokens)].clone() if run.tapped else None,
            )
            for run, start in zip(runs, feed.starts, strict=False)
        ]

    def logits(self, runs: Sequence[Run]) -> Tensor:
        """A row for each draw, for the tests that compare a model with its oracle."""
        self.group.broadcast((Passes.logits, feed := self._feed(runs)))
        return self.passes.logits(feed)

    def follow(self) -> NoReturn:
        """Runs each pass that rank 0 does. It raises EOFError when that has gone."""
        while True:
            run, feed = self.group.receive()
            run(self.passes, feed)

    def measure_costs(self) -> CostCurve:
        seats = (
            self.pool.of_kind(RECURRENT).size if RECURRENT in self.passes.kinds else self.capacity.sequences
        )
        return time_passes(self.passes, self.group, self.capacity, seats, self.max_length)

    def _feed(self, runs: Sequence[Run]) -> Feed:
        layouts = {kind: self.pool.of_kind(kind).lay_out for kind in self.passes.kinds}
        return Feed.of(runs, layouts, self.borrowed)


def _passes(
    model: Model,
    kernels: Kernels,
    stores: Sequence[LayerStorage],
    vocabulary: int,
    aux_layers: Sequence[int],
    capacity: PassCapacity,
    eager: bool,
) -> Passes:
    if eager or kernels.device.type != "cuda" or not (kernels.capturable and model.capturable):
        return Passes(model, kernels, stores, vocabulary, aux_layers)
    return GraphedPasses(model, kernels, stores, vocabulary, capacity, CudaCapture(), aux_layers)


def draw_timed(
    runner: ModelRunner, runs: Sequence[Run], costs: CostCurve, clock: Callable[[], float]
) -> list[Drawn]:
    """One pass, which also keeps `costs` current."""
    tokens, attended, began = sum(len(run.tokens) for run in runs), sum(run.attended for run in runs), clock()
    drawn = runner.draw(runs)
    costs.observe(tokens, attended, clock() - began)
    return drawn
