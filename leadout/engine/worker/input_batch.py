"""What goes into a pass and what comes out: runs of tokens, flattened to one feed, and what is drawn."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from leadout.engine.kv_cache.pages import CacheSlots, Context
from leadout.engine.request import Sampling, TokenLogprobs
from leadout.engine.worker.sampler import Rule

LayOut = Callable[[Context, range], CacheSlots]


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
    scores: Sequence[TokenLogprobs] = ()  # of the draws whose rules want one
    features: Tensor | None = None  # if the run was tapped: [tokens, taps * width], the caller's to keep


class Feed(NamedTuple):
    """A `Batch` and its `Draws` as plain lists, which is also how they reach the other ranks."""

    token_ids: list[int]
    positions: list[int]
    slots: dict[int, list[int]]  # for each kind of layer
    starts: list[int]
    page_tables: dict[int, list[list[int]]]  # likewise
    wanted: list[int]  # the tokens after which one is drawn
    draws: list[tuple[float, int, float, int, int]]  # for each of those, the fields of `Draws`
    rules: Sequence[Rule] = ()  # for each of those too, or none if all are plain
    features: Tensor | None = None  # a row for each token, if the model reads them
    tapped: bool = False  # whether the tokens' own features are wanted

    @classmethod
    def empty(cls, kinds: Iterable[int]) -> "Feed":
        return cls([], [], {kind: [] for kind in kinds}, [0], {kind: [] for kind in kinds}, [], [])

    @classmethod
    def of(cls, runs: Sequence[Run], layouts: Mapping[int, LayOut], borrowed: bool = False) -> "Feed":
        """`layouts` has one for each kind of layer. A `borrowed` run ends at its last cached position."""
        feed = cls.empty(layouts)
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
