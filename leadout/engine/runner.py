"""A loaded model with its KV cache. It flattens runs of tokens into a batch, and draws what follows."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from leadout.engine.blueprint import Blueprint
from leadout.engine.checkpoint import Checkpoint
from leadout.engine.graphs import CudaCapture, GraphedPasses
from leadout.engine.memory import budget_for
from leadout.engine.models.interface import Model
from leadout.engine.pages import Context, PagePool
from leadout.engine.parallel import Group
from leadout.engine.passes import Capacity, Feed, Passes, Store
from leadout.engine.request import Sampling, Score
from leadout.engine.steering import Rule, read_score
from leadout.errors import StartupError
from leadout.kernels.backends import default_device, kernels_for
from leadout.kernels.constants import PAGE_SIZE
from leadout.kernels.interface import Kernels
from leadout.machine import quiet_cpu
from leadout.policy.costs import CostCurve

_LONG_CONTEXT = 2048  # at which attention is timed
_GREEDY = Sampling(0.0, 0, 1.0, 0)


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
        capacity = Capacity.of(settings, checkpoint.context, verifies=checkpoint is blueprint.target)

        def allocate(pages: int) -> list[Store]:
            return [
                Store(shape, kernels.allocate_pages(pages, *shape[:2], checkpoint.cache_dtype))
                for shape in model.cache_shapes
            ]

        def rehearse() -> None:
            group.meet()  # however much later another rank's weights arrive
            passes = Passes(model, kernels, allocate(1), vocabulary, taps)
            feed = _flatten(_made_up_runs(passes, capacity, capacity.tokens))._replace(tapped=True)
            passes.draw(feed := feed._replace(page_tables=[[0] * capacity.pages] * capacity.sequences))
            scored = [Rule(depth=1.0, mask=b"\xff" * math.ceil(vocabulary / 8), alternatives=0)] * len(
                feed.token_ids
            )
            wanted, draws = [*range(len(scored))], feed.draws[:1] * len(scored)
            passes.draw(feed._replace(wanted=wanted, draws=draws, rules=scored))

        with budget_for(blueprint, checkpoint, kernels.device) as budget:
            model = (build or checkpoint.load)(kernels, group)
            taps = taps or (blueprint.taps if checkpoint is blueprint.target else getattr(model, "taps", ()))
            pages, eager = group.least(budget.pages(rehearse)), settings.enforce_eager
            passes = _passes(model, kernels, allocate(pages), vocabulary, taps, capacity, eager)
        group.meet()
        pool = PagePool(pages, settings.enable_prefix_caching, budget.usual)
        return cls(passes, group, pool, capacity, kernels.device, checkpoint.context, vocabulary, eager)

    def lend(self, model: Model, layers: Sequence[int] = ()) -> "Runner":
        """A runner for a `model` that keeps nothing, and reads these of this one's stores, if any.

        It takes this runner's contexts as they stand: a run is one token, at the last cached position.
        """
        most, stores = self.capacity.sequences, [self.stores[layer] for layer in layers]
        capacity, taps = self.capacity._replace(tokens=most, draws=most), getattr(model, "taps", ())
        passes = _passes(model, self.passes.kernels, stores, self.vocabulary, taps, capacity, self.eager)
        return replace(self, passes=passes, group=Group(), capacity=capacity, borrowed=True)

    def draw(self, runs: Sequence[Run]) -> list[Drawn]:
        """One pass. The caller has reserved the pages, and commits whatever turns out to be right."""
        self.group.tell((Passes.draw, feed := _flatten(runs, bool(self.stores), self.borrowed)))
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
        self.group.tell((Passes.logits, feed := _flatten(runs, bool(self.stores), self.borrowed)))
        return self.passes.logits(feed)

    def follow(self) -> NoReturn:
        """Runs each pass that rank 0 does. It raises EOFError when that has gone."""
        while True:
            run, feed = self.group.hear()
            run(self.passes, feed)

    def measure_costs(self) -> CostCurve:
        """Times passes on a cache that nobody is using yet. This also compiles the kernels."""

        def time_pass(tokens: int, cached: int) -> float:
            possible = min(tokens, self.capacity.tokens)  # no memory was set aside for more
            runs, began = _made_up_runs(self.passes, self.capacity, possible, cached), time.perf_counter()
            self.draw(runs)
            return (time.perf_counter() - began) * tokens / possible

        time_pass(1, 0)
        with quiet_cpu() if self.device.type == "cpu" else nullcontext():
            return CostCurve.measure(time_pass, min(self.context, _LONG_CONTEXT))


def _flatten(runs: Sequence[Run], paged: bool = True, borrowed: bool = False) -> Feed:
    feed = Feed([], [], [], [0], [], [], [])
    for context, tokens, draws, sampling, offset, *_ in runs:
        start = max(context.cached - len(tokens), 0) if borrowed else context.cached
        positions = range(start, end := start + len(tokens))
        feed.token_ids.extend(tokens)
        feed.positions.extend(positions)
        feed.slots.extend(
            context.pages[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE if paged else 0 for at in positions
        )
        feed.starts.append(len(feed.token_ids))
        feed.page_tables.append(context.pages if paged else [0])
        feed.wanted.extend(range(len(feed.token_ids) - draws, len(feed.token_ids)))
        feed.draws.extend((*sampling, offset + end - back) for back in reversed(range(draws)))
    if given := [run.features for run in runs if run.features is not None]:
        feed = feed._replace(features=torch.cat(given))
    if any(run.rules for run in runs):
        return feed._replace(rules=[rule for run in runs for rule in run.rules or [Rule()] * run.draws])
    return feed


def _made_up_runs(passes: Passes, capacity: Capacity, tokens: int, cached: int = 0) -> list[Run]:
    """One long sequence, or as many new ones as there is room for, with all the draws that they may have."""
    count = 1 if cached else min(tokens, capacity.sequences)
    lengths = [len(range(index, tokens, count)) for index in range(count)]
    context = Context([], cached=cached, pages=[0] * math.ceil((cached + lengths[0]) / PAGE_SIZE))
    runs = [Run(context, [0] * length, min(length, capacity.draws // count), _GREEDY) for length in lengths]
    if width := getattr(passes.model, "feature_size", 0):
        zeros = torch.zeros(lengths[0], width, device=passes.kernels.device)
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
    if (
        eager
        or kernels.device.type != "cuda"
        or not (kernels.capturable and getattr(model, "capturable", True))
    ):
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
