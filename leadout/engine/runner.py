"""A loaded model with its KV cache. It flattens runs of tokens into a batch, and draws what follows."""

import logging
import math
import random
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from leadout.engine.blueprint import Blueprint
from leadout.engine.checkpoint import Checkpoint
from leadout.engine.footprint import FULL, RECURRENT, CachePlan, Room, Store, kind_of
from leadout.engine.graphs import CudaCapture, GraphedPasses
from leadout.engine.memory import budget_for
from leadout.engine.models.interface import Model
from leadout.engine.pages import Context, PagePool, Placement, paged
from leadout.engine.parallel import Group
from leadout.engine.passes import Capacity, Feed, Passes
from leadout.engine.request import Sampling, Score
from leadout.engine.steering import Rule, read_score
from leadout.errors import StartupError
from leadout.kernels.backends import default_device, kernels_for
from leadout.kernels.constants import PAGE_SIZE
from leadout.kernels.interface import Kernels, Seat
from leadout.machine import quiet_cpu
from leadout.policy.costs import CostCurve

logger = logging.getLogger(__name__)

LayOut = Callable[[Context, range], Placement]

_LONG_CONTEXT = 2048  # at which attention is timed
_GREEDY = Sampling(0.0, 0, 1.0, 0)
_FEW_SEATS = (
    "%s has seats for %d long requests at once, although max_num_seqs is %d. A lower max_model_len or a "
    "larger cache gives it more."
)


class Run(NamedTuple):
    """Tokens that follow those that `context` has cached. A token is drawn after each of the last `draws`."""

    context: Context
    tokens: Sequence[int]
    draws: int
    sampling: Sampling
    offset: int = 0  # added to positions for the noise, where `context` is the tail of a longer one
    rules: Sequence[Rule] = ()  # for each draw, or none if all are plain
    features: Tensor | None = None  # a row for each token, for a model that reads them
    tapped: bool = False  # whether the features of its tokens are wanted

    @property
    def attended(self) -> int:
        return len(self.tokens) * (self.context.cached + len(self.tokens) // 2)


class Drawn(NamedTuple):
    tokens: list[int]
    confidences: list[float]
    scores: Sequence[Score] = ()  # of the draws whose rules want one
    features: Tensor | None = None  # if the run was tapped: [tokens, taps * width], the caller's to keep


@dataclass
class Runner:
    """With several ranks, each has one. The engine drives that of rank 0, and the others `follow`."""

    passes: Passes
    group: Group
    pool: PagePool
    capacity: Capacity
    device: torch.device
    context: int  # the most tokens in a sequence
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
        capacity = Capacity.of(settings, checkpoint.context, whole_blocks)

        def allocate(room: Room | None) -> list[Store]:
            return [plan.allocate(each, checkpoint.cache_dtype, room, kernels) for each in model.cache_shapes]

        def rehearse() -> None:
            group.meet()  # however much later another rank's weights arrive
            _rehearse(Passes(model, kernels, allocate(None), vocabulary, taps), capacity, vocabulary)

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
        """A row for each draw."""
        self.group.tell((Passes.logits, feed := self._feed(runs)))
        return self.passes.logits(feed)

    def follow(self) -> NoReturn:
        """Runs each pass that rank 0 does. It raises EOFError when that has gone."""
        while True:
            run, feed = self.group.hear()
            run(self.passes, feed)

    def measure_costs(self) -> CostCurve:
        """Times passes on a cache that nobody is using yet. This also compiles the kernels."""

        seats = (
            self.pool.of_kind(RECURRENT).size if RECURRENT in self.passes.kinds else self.capacity.sequences
        )
        most = self.capacity._replace(sequences=min(seats, self.capacity.sequences))

        def time_pass(tokens: int, cached: int) -> float:
            possible = min(tokens, most.tokens)  # no memory was set aside for more
            runs, began = (
                _made_up_runs(self.passes, most, self.vocabulary, possible, cached),
                time.perf_counter(),
            )
            self.group.tell((Passes.draw, feed := _flatten(runs, _scratch(self.stores, seats))))
            self.passes.draw(feed)
            return (time.perf_counter() - began) * tokens / possible

        time_pass(1, 0)
        with quiet_cpu() if self.device.type == "cpu" else nullcontext():
            return CostCurve.measure(time_pass, min(self.context, _LONG_CONTEXT))

    def _feed(self, runs: Sequence[Run]) -> Feed:
        return _flatten(
            runs, {kind: self.pool.of_kind(kind).lay_out for kind in self.passes.kinds}, self.borrowed
        )


def _flatten(runs: Sequence[Run], layouts: Mapping[int, LayOut], borrowed: bool = False) -> Feed:
    feed = Feed.empty(layouts)
    kinds = [(lay_out, feed.slots[kind], feed.page_tables[kind]) for kind, lay_out in layouts.items()]
    for run in runs:
        context, tokens, draws = run.context, run.tokens, run.draws
        start = max(context.cached - len(tokens), 0) if borrowed else context.cached
        positions = range(start, end := start + len(tokens))
        feed.token_ids.extend(tokens)
        feed.positions.extend(positions)
        feed.starts.append(len(feed.token_ids))
        for lay_out, all_slots, tables in kinds:
            slots, table = lay_out(context, positions)
            all_slots += slots
            tables.append(table)
        feed.wanted.extend(range(len(feed.token_ids) - draws, len(feed.token_ids)))
        feed.draws.extend((*run.sampling, run.offset + end - back) for back in reversed(range(draws)))
    if given := [run.features for run in runs if run.features is not None]:
        feed = feed._replace(features=torch.cat(given))
    if any(run.rules for run in runs):
        return feed._replace(rules=[rule for run in runs for rule in run.rules or [Rule()] * run.draws])
    return feed


def _scratch(stores: Sequence[Store], seats: int, pages: int = 0) -> dict[int, LayOut]:
    """For made-up runs, which reserve nothing. They share the first page, in tables at least `pages` wide."""
    slots = cycle(range(seats))

    def page(context: Context, positions: range) -> Placement:
        return paged([0] * max(math.ceil(positions.stop / PAGE_SIZE), pages), positions)

    def seat(context: Context, positions: range) -> Placement:
        return [0] * len(positions), [*Seat(-1, next(slots), 0, len(positions))]

    return {kind_of(each.shape): seat if kind_of(each.shape) == RECURRENT else page for each in stores}


def _rehearse(passes: Passes, capacity: Capacity, vocabulary: int) -> None:
    """The largest passes: one that is tapped, and one that scores every token under a rule."""
    runs = _made_up_runs(passes, capacity, vocabulary, capacity.tokens)
    passes.draw(feed := _flatten(runs, _scratch(passes.stores, 1, capacity.pages))._replace(tapped=True))
    rule = Rule(depth=1.0, mask=b"\xff" * math.ceil(vocabulary / 8), alternatives=0)
    wanted = [*range(len(feed.token_ids))]
    passes.draw(feed._replace(wanted=wanted, draws=feed.draws[:1] * len(wanted), rules=[rule] * len(wanted)))


def _made_up_runs(
    passes: Passes, capacity: Capacity, vocabulary: int, tokens: int, cached: int = 0
) -> list[Run]:
    """One long sequence, or as many new ones as there is room for, with all the draws that they may have.

    The tokens vary, or they would all go to the same experts, and a wide pass would seem cheaper than it is.
    """
    count = 1 if cached else min(tokens, capacity.sequences)
    ids, context = random.Random(0).choices(range(vocabulary), k=tokens), Context([], cached=cached)
    shares = [ids[index::count] for index in range(count)]
    runs = [Run(context, each, min(len(each), capacity.draws // count), _GREEDY) for each in shares]
    if width := passes.model.feature_size:
        zeros = torch.zeros(len(shares[0]), width, device=passes.kernels.device)
        return [run._replace(features=zeros[: len(run.tokens)]) for run in runs]
    return runs


def _passes(
    model: Model,
    kernels: Kernels,
    stores: Sequence[Store],
    vocabulary: int,
    taps: Sequence[int],
    capacity: Capacity,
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
