"""Fills the cache. Features are taken in the passes that write the replies, so nothing is computed twice."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from leadout.engine.engine import Engine
from leadout.engine.kv_cache.pages import Context
from leadout.engine.request import Request
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.worker.input_batch import Drawn, Run
from leadout.engine.worker.model_runner import ModelRunner
from leadout.kernels.constants import PAGE_SIZE
from leadout.policy.costs import CostCurve
from leadout.structured_output.matcher_pool import MatcherPool
from leadout.training.cache import FeatureCache
from leadout.training.traffic import Question


class _Tapping:
    """Stands in for the engine's runner. A page is stored as it fills, before any request can reuse it."""

    def __init__(self, runner: ModelRunner, cache: FeatureCache) -> None:
        self._runner, self._cache = runner, cache
        self.last_pages = WeakKeyDictionary[Context, Tensor]()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runner, name)

    def measure_costs(self) -> CostCurve:
        return CostCurve([1], [1.0])  # nothing is planned by them

    def draw(self, runs: Sequence[Run]) -> list[Drawn]:
        drawn = self._runner.draw([run._replace(tapped=True) for run in runs])
        for run, each in zip(runs, drawn, strict=True):
            context, rows = run.context, cast(Tensor, each.features)
            if begun := context.cached % PAGE_SIZE:
                rows = torch.cat([self.last_pages[context], rows])
            end = context.cached - begun
            while len(rows) >= PAGE_SIZE:
                self._cache.add_page(context.tokens[: (end := end + PAGE_SIZE)], rows[:PAGE_SIZE])
                rows = rows[PAGE_SIZE:]
            self.last_pages[context] = rows
        return [each._replace(features=None) for each in drawn]


def answer(
    resolved: ResolvedConfig,
    matchers: MatcherPool,
    questions: Iterator[Question],
    cache: FeatureCache,
    report: Callable[[str], object],
    go_on: Callable[[int], bool],
) -> None:
    """`go_on` is told how many have been answered. Once it says no, long replies are kept unfinished."""
    runner = _Tapping(ModelRunner.load(resolved, resolved.target, aux_layers=cache.taps), cache)
    engine = Engine(resolved.settings, cast(ModelRunner, runner), None, matchers=matchers)
    running, answered = dict[str, tuple[Question, Context]](), 0

    def keep(question: Question, context: Context) -> None:
        request = question.reply.request
        tokens = request.prompt + (question.recorded or question.reply.tokens)
        if tokens == request.prompt:
            return
        if rest := (len(tokens) - 1) % PAGE_SIZE:
            cache.add_page(tokens[:-1], runner.last_pages[context][:rest])
        cache.add(tokens, len(request.prompt), request.sampling, whole=bool(question.reply.finish_reason))

    while go_on(answered):
        while len(running) < resolved.settings.max_num_seqs and (question := next(questions, None)):
            request = question.reply.request
            if question.recorded:  # it need only be read
                request = Request(request.prompt + question.recorded[:-1], 1, request.sampling)
            engine.add(request)
            running[request.id] = question, engine.scheduler.waiting[-1].context
        if not running:
            return
        for name, step in engine.step().items():
            question = running[name][0]
            if step.error:
                report(f"{question.place}: {step.error}")
                del running[name]
                continue
            question.reply.add(step)
            if question.reply.finish_reason:
                engine.remove(name)
                keep(*running.pop(name))
                answered += 1
    for question, context in running.values():
        if len(question.reply.tokens) >= PAGE_SIZE and context.cached == len(context.tokens) - 1:
            keep(question, context)
