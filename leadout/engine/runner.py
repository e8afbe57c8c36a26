"""A loaded model with its KV cache. It flattens runs of tokens into a batch, and draws what follows."""

import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import torch

from leadout.engine.blueprint import Blueprint
from leadout.engine.checkpoint import Checkpoint
from leadout.engine.memory import free_bytes, pages_granted, pages_wanted
from leadout.engine.models import Model
from leadout.engine.pages import Context, PagePool
from leadout.engine.request import Sampling
from leadout.kernels.backends import default_device, kernels_for
from leadout.kernels.constants import PAGE_SIZE
from leadout.kernels.interface import Batch, Draws, Kernels, KVPages
from leadout.machine import quiet_cpu
from leadout.policy.costs import CostCurve

_LONG_CONTEXT = 2048  # at which attention is timed


class Run(NamedTuple):
    """Tokens that follow those that `context` has cached. A token is drawn after each of the last `draws`."""

    context: Context
    tokens: Sequence[int]
    draws: int
    sampling: Sampling
    offset: int = 0  # added to positions for the noise, where `context` is the tail of a longer one

    @property
    def attended(self) -> int:
        return len(self.tokens) * (self.context.cached + len(self.tokens) // 2)


class Drawn(NamedTuple):
    tokens: list[int]
    confidences: list[float]


@dataclass
class Runner:
    model: Model
    kernels: Kernels
    cache: list[KVPages]
    pool: PagePool
    context: int  # the most tokens in a sequence
    vocabulary: int  # logits beyond it are cut off

    @classmethod
    def load(cls, blueprint: Blueprint, checkpoint: Checkpoint, kernels: Kernels | None = None) -> "Runner":
        settings, target, kernels = (
            blueprint.settings,
            blueprint.target,
            kernels or kernels_for(default_device()),
        )
        # A drafter beside the target is counted with it: a cache takes no RAM until it fills.
        speculative = settings.speculative_config
        apart = speculative is None or speculative.placement == "dedicated"
        loaded_later = kernels.device.type == "cpu" and checkpoint is not target
        models = [
            each.footprint for each in ([checkpoint] if apart or loaded_later else blueprint.checkpoints)
        ]
        wanted = pages_wanted(settings, target.footprint, target.context, kernels.device)
        pages = pages_granted(
            settings, wanted, models, checkpoint.context, free_bytes(settings, kernels.device)
        )
        return cls(
            checkpoint.load(kernels),
            kernels,
            [
                kernels.allocate_pages(pages, *shape, checkpoint.cache_dtype)
                for shape in checkpoint.cache_shapes
            ],
            PagePool(pages, settings.enable_prefix_caching),
            checkpoint.context,
            min(checkpoint.config.vocab_size, blueprint.limits.vocabulary),
        )

    def draw(self, runs: Sequence[Run]) -> list[Drawn]:
        """One pass. The caller has reserved the pages, and commits whatever turns out to be right."""
        logits = self.logits(runs)
        rows = [
            (*run.sampling, run.offset + run.context.cached + len(run.tokens) - back)
            for run in runs
            for back in reversed(range(run.draws))
        ]
        if not rows:
            return [Drawn([], []) for _ in runs]
        dtypes = torch.float32, torch.int64, torch.float32, torch.int64, torch.int64
        draws = Draws(*map(self._tensor, zip(*rows, strict=True), dtypes))
        tokens, confidences = (iter(column.tolist()) for column in self.kernels.sample(logits, draws))
        return [Drawn([*islice(tokens, run.draws)], [*islice(confidences, run.draws)]) for run in runs]

    @torch.inference_mode()
    def logits(self, runs: Sequence[Run]) -> torch.Tensor:
        """A row for each draw."""
        token_ids: list[int] = []
        wanted: list[int] = []
        positions, slots, starts = [], [], [0]
        for context, tokens, draws, *_ in runs:
            token_ids += tokens
            for position in range(context.cached, context.cached + len(tokens)):
                positions.append(position)
                slots.append(context.pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE)
            starts.append(len(token_ids))
            wanted.extend(range(len(token_ids) - draws, len(token_ids)))
        widest = max(len(run.context.pages) for run in runs)
        tables = [run.context.pages + [0] * (widest - len(run.context.pages)) for run in runs]
        batch = Batch(*map(self._tensor, (token_ids, positions, slots, starts, tables)))
        hidden = self.model.forward(batch, self.cache)
        if not wanted:
            return hidden.new_empty(0, self.vocabulary)
        return self.model.logits(hidden[self._tensor(wanted)])[:, : self.vocabulary]

    def measure_costs(self) -> CostCurve:
        """Times passes on a cache that nobody is using yet. This also compiles the kernels."""

        def time_pass(tokens: int, cached: int) -> float:
            lone = Context([], cached=cached, pages=[0] * ((cached + tokens) // PAGE_SIZE + 1))
            greedy = Sampling(0.0, 0, 1.0, 0)
            runs = (
                [Run(lone, [0] * tokens, tokens, greedy)] if cached else [Run(lone, [0], 1, greedy)] * tokens
            )
            began = time.perf_counter()
            self.draw(runs)
            return time.perf_counter() - began

        time_pass(1, 0)
        with quiet_cpu() if self.kernels.device.type == "cpu" else nullcontext():
            return CostCurve.measure(time_pass, min(self.context, _LONG_CONTEXT))

    def _tensor(self, values: object, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        return torch.tensor(values, dtype=dtype, device=self.kernels.device)


def draw_timed(
    runner: Runner, runs: Sequence[Run], costs: CostCurve, clock: Callable[[], float]
) -> list[Drawn]:
    """One pass, which also keeps `costs` current."""
    tokens, attended, began = sum(len(run.tokens) for run in runs), sum(run.attended for run in runs), clock()
    drawn = runner.draw(runs)
    costs.observe(tokens, attended, clock() - began)
    return drawn
