"""Passes of made-up tokens at start-up, which show how much memory and time the real ones will take."""

import math
import random
import time
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import cycle

import torch

from leadout.distributed.group import TensorParallelGroup
from leadout.engine.kv_cache.pages import CacheSlots, Context, paged
from leadout.engine.kv_cache.spec import RECURRENT, LayerStorage, layer_kind
from leadout.engine.request import GREEDY
from leadout.engine.worker.input_batch import Feed, LayOut, Run
from leadout.engine.worker.passes import PassCapacity, Passes
from leadout.engine.worker.sampler import Rule
from leadout.kernels.constants import PAGE_SIZE
from leadout.kernels.interface import StateSlot
from leadout.machine import quiet_cpu
from leadout.policy.costs import CostCurve

_LONG_CONTEXT = 2048  # at which attention is timed


def run_largest_passes(passes: Passes, capacity: PassCapacity) -> None:
    """One that is tapped, and one that scores every token under a rule."""
    runs = _made_up_runs(passes, capacity, capacity.tokens)
    passes.draw(feed := Feed.of(runs, _scratch(passes.stores, 1, capacity.pages))._replace(tapped=True))
    rule = Rule(depth=1.0, mask=b"\xff" * math.ceil(passes.vocabulary / 8), alternatives=0)
    wanted = [*range(len(feed.token_ids))]
    passes.draw(feed._replace(wanted=wanted, draws=feed.draws[:1] * len(wanted), rules=[rule] * len(wanted)))


def time_passes(
    passes: Passes, group: TensorParallelGroup, capacity: PassCapacity, seats: int, max_length: int
) -> CostCurve:
    """On a cache that nobody is using yet. This also compiles the kernels."""
    most = capacity._replace(sequences=min(seats, capacity.sequences))

    def time_pass(tokens: int, cached: int) -> float:
        possible = min(tokens, most.tokens)  # no memory was set aside for more
        runs, began = _made_up_runs(passes, most, possible, cached), time.perf_counter()
        group.broadcast((Passes.draw, feed := Feed.of(runs, _scratch(passes.stores, seats))))
        passes.draw(feed)
        return (time.perf_counter() - began) * tokens / possible

    time_pass(1, 0)
    with quiet_cpu() if passes.kernels.device.type == "cpu" else nullcontext():
        return CostCurve.measure(time_pass, min(max_length, _LONG_CONTEXT))


def _made_up_runs(passes: Passes, capacity: PassCapacity, tokens: int, cached: int = 0) -> list[Run]:
    """One long sequence, or as many new ones as there is room for, with all the draws that they may have.

    The tokens vary, or they would all go to the same experts, and a wide pass would seem cheaper than it is.
    """
    count = 1 if cached else min(tokens, capacity.sequences)
    ids, context = random.Random(0).choices(range(passes.vocabulary), k=tokens), Context([], cached=cached)
    shares = [ids[index::count] for index in range(count)]
    runs = [Run(context, each, min(len(each), capacity.draws // count), GREEDY) for each in shares]
    if width := passes.model.input_hidden_size:
        zeros = torch.zeros(len(shares[0]), width, device=passes.kernels.device)
        return [run._replace(features=zeros[: len(run.tokens)]) for run in runs]
    return runs


def _scratch(stores: Sequence[LayerStorage], seats: int, pages: int = 0) -> dict[int, LayOut]:
    """For made-up runs, which reserve nothing. They share the first page, in tables at least `pages` wide."""
    slots = cycle(range(seats))

    def page(context: Context, positions: range) -> CacheSlots:
        return paged([0] * max(math.ceil(positions.stop / PAGE_SIZE), pages), positions)

    def seat(context: Context, positions: range) -> CacheSlots:
        return [0] * len(positions), [*StateSlot(-1, next(slots), 0, len(positions))]

    return {layer_kind(each.shape): seat if layer_kind(each.shape) == RECURRENT else page for each in stores}
