"""A loaded model with its KV cache. It runs a batch on every rank, and draws what follows."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import NoReturn

import torch
from torch import Tensor

from leadout.engine.blueprint import Blueprint
from leadout.engine.cache.footprint import FULL, RECURRENT, CachePlan, Room, Store
from leadout.engine.cache.memory import budget_for
from leadout.engine.cache.pages import PagePool
from leadout.engine.checkpoints.checkpoint import Checkpoint
from leadout.engine.execution.graphs import CudaCapture, GraphedPasses
from leadout.engine.execution.parallel import Group
from leadout.engine.execution.passes import PassCapacity, Passes
from leadout.engine.execution.rehearsal import run_largest_passes, time_passes
from leadout.engine.execution.runs import Drawn, Feed, Run
from leadout.engine.execution.steering import read_score
from leadout.engine.models.interface import Model
from leadout.errors import StartupError
from leadout.kernels.backends import default_device, kernels_for
from leadout.kernels.interface import Kernels
from leadout.policy.costs import CostCurve

logger = logging.getLogger(__name__)

_FEW_SEATS = (
    "%s has seats for %d long requests at once, although max_num_seqs is %d. A lower max_model_len or a "
    "larger cache gives it more."
)


@dataclass
class Runner:
    """With several ranks, each has one. The engine drives that of rank 0, and the others `follow`."""

    passes: Passes
    group: Group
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
    def stores(self) -> Sequence[Store]:
        return self.passes.stores

    @classmethod
    def load(
        cls,
        blueprint: Blueprint,
        checkpoint: Checkpoint,
        kernels: Kernels | None = None,
        group: Group | None = None,
        build: Callable[[Kernels, Group], Model] | None = None,
        taps: Sequence[int] = (),
    ) -> "Runner":
        """`build` makes the model, where that takes more than `checkpoint.load`. `taps` are for training."""
        settings, group = blueprint.settings, group or Group()
        if checkpoint.ranks != group.size:
            raise StartupError(
                f"{checkpoint.source.name} is to have {checkpoint.ranks} ranks, and leadout.LLM runs only "
                "one. Use `leadout serve`, or leave tensor_parallel_size and draft_tensor_parallel_size at 1."
            )
        kernels = kernels or kernels_for(default_device(), checkpoint.dtype, settings.batch_invariant)
        vocabulary = min(checkpoint.config.vocab_size, blueprint.limits.vocabulary)
        plan, is_target = CachePlan(settings, checkpoint.context), checkpoint is blueprint.target
        whole_blocks = is_target or (blueprint.network is not None and blueprint.network.way == "block")
        capacity = PassCapacity.of(settings, checkpoint.context, whole_blocks)

        def allocate(room: Room | None) -> list[Store]:
            return [plan.allocate(each, checkpoint.cache_dtype, room, kernels) for each in model.cache_shapes]

        def rehearse() -> None:
            group.meet()  # however much later another rank's weights arrive
            run_largest_passes(Passes(model, kernels, allocate(None), vocabulary, taps), capacity)

        with budget_for(blueprint, checkpoint, kernels.device) as budget:
            model = (build or checkpoint.load)(kernels, group)
            taps = taps or (blueprint.taps if is_target else model.taps)
            room, eager = Room(*map(group.least, budget.room(rehearse))), settings.enforce_eager
            passes = _passes(model, kernels, allocate(room), vocabulary, taps, capacity, eager)
        group.meet()
        if group.rank == 0 and room.seats < settings.max_num_seqs and {*passes.kinds} - {FULL}:
            logger.info(_FEW_SEATS, checkpoint.source.name, room.seats, settings.max_num_seqs)
        pool = plan.pool(model.cache_shapes, room, budget.usual, blueprint.reuse_margin if is_target else 0)
        return cls(passes, group, pool, capacity, kernels.device, checkpoint.context, vocabulary, eager)

    def lend(self, model: Model, layers: Sequence[int] = ()) -> "Runner":
        """A runner for a `model` that keeps nothing, and reads these of this one's stores, if any.

        It takes this runner's contexts as they stand: a run is one token, at the last cached position.
        """
        most, stores = self.capacity.sequences, [self.stores[layer] for layer in layers]
        capacity, taps = self.capacity._replace(tokens=most, draws=most), model.taps
        passes = _passes(model, self.passes.kernels, stores, self.vocabulary, taps, capacity, self.eager)
        return replace(self, passes=passes, group=Group(), capacity=capacity, borrowed=True)

    def draw(self, runs: Sequence[Run]) -> list[Drawn]:
        """One pass. The caller has reserved the pages, and commits whatever turns out to be right."""
        self.group.tell((Passes.draw, feed := self._feed(runs)))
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
        self.group.tell((Passes.logits, feed := self._feed(runs)))
        return self.passes.logits(feed)

    def follow(self) -> NoReturn:
        """Runs each pass that rank 0 does. It raises EOFError when that has gone."""
        while True:
            run, feed = self.group.hear()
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
    stores: Sequence[Store],
    vocabulary: int,
    taps: Sequence[int],
    capacity: PassCapacity,
    eager: bool,
) -> Passes:
    if eager or kernels.device.type != "cuda" or not (kernels.capturable and model.capturable):
        return Passes(model, kernels, stores, vocabulary, taps)
    return GraphedPasses(model, kernels, stores, vocabulary, capacity, CudaCapture(), taps)


def draw_timed(
    runner: Runner, runs: Sequence[Run], costs: CostCurve, clock: Callable[[], float]
) -> list[Drawn]:
    """One pass, which also keeps `costs` current."""
    tokens, attended, began = sum(len(run.tokens) for run in runs), sum(run.attended for run in runs), clock()
    drawn = runner.draw(runs)
    costs.observe(tokens, attended, clock() - began)
    return drawn
