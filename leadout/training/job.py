"""One run from end to end: check, answer the prompts, fit, and report."""

import gc
import shutil
import sqlite3
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, Protocol

import torch

from leadout.engine.checkpoint import Checkpoint
from leadout.engine.config import EngineSettings, SpeculativeSettings, with_checkpoint_defaults
from leadout.engine.resolved_config import ResolvedConfig
from leadout.errors import LeadoutError
from leadout.kernels.backends import default_device
from leadout.machine import gigabytes, return_freed_memory, usable_cores
from leadout.prompt_file import stream_prompts
from leadout.training import report
from leadout.training.answering import answer
from leadout.training.cache import DTYPE, FeatureCache, digest
from leadout.training.design import Designer
from leadout.training.evaluation import Acceptance
from leadout.training.fitting import Fitting, Plan
from leadout.training.folder import Folder
from leadout.training.options import TrainingOptions
from leadout.training.provenance import fingerprint
from leadout.training.traffic import Question, Traffic

LEAST_PROMPTS, _LEAST_EXAMPLES = 32, 16  # a reply may be too short to learn from
_ANSWERING_SHARE, _WHILE_TOO_FEW = 0.4, 0.8  # of the time, at most
_REPORTING_SHARE, _LEAST_REPORTING_S = 0.02, 60.0
_LOADING_SPEED = 250e6  # bytes a second, from a slow disk. The report loads the target again.
_TIMED_TOKENS = 512  # the most that the report writes after a prompt
_NEWS_PERIOD_S = 30


class Workers(Protocol):
    def check_available(self) -> None: ...

    def train(self, plan: Plan, log: Callable[[str], object]) -> None: ...


class Job:
    def __init__(
        self, settings: EngineSettings, options: TrainingOptions, began: float, workers: Workers | None = None
    ) -> None:
        self._workers = workers
        self._options, self._device, self._duplicates = options, default_device(), 0
        self._answering_share, self._lacking = _WHILE_TOO_FEW, ""
        if self._device.type == "cpu":
            torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))
        given: dict[str, Any] = {
            "model": options.initial_drafter,
            "method": options.method,
            "num_speculative_tokens": options.block_size,
        }
        given = {key: value for key, value in given.items() if value} | {"placement": "inline"}
        start = SpeculativeSettings(**with_checkpoint_defaults(given)) if options.initial_drafter else None
        settings = replace(settings, tensor_parallel_size=1, speculative_config=start)
        self._resolved = resolved = ResolvedConfig.resolve(settings.for_device(self._device.type))
        # The drafter is designed for the target's whole context, but this job's engines need room for less.
        context = min(options.max_length + _TIMED_TOKENS, resolved.limits.context)
        self._settings = replace(resolved.settings, max_model_len=context, speculative_config=None)
        if str(options.out) in [each.source.name for each in resolved.checkpoints]:
            raise LeadoutError(f"--out cannot be {options.out}, which the run has to read.")
        self._designer = Designer(resolved, options, self._device)
        self._source = {"model": _identity(resolved.target), "prompts": fingerprint(options.prompts)}
        self._source["rendering"] = [settings.chat_template, settings.tool_call_parser, options.max_length]
        job = {"method": self._designer.method, "block size": self._designer.guesses}
        job |= {"--from": resolved.drafter and _identity(resolved.drafter), "--cache": str(options.cache)}
        self._folder = Folder(options.out, self._source | job, began)

    def run(self) -> None:
        options, folder = self._options, self._folder
        try:
            with folder.claimed(options.overwrite) as resumed:
                if self._workers:
                    self._workers.check_available()
                cache = self._gather(resumed)
                self._fit(cache)
                self._report(cache)
                shutil.rmtree(folder.work)
        except (OSError, sqlite3.Error) as error:
            raise LeadoutError(f"The run in {options.out} could not go on: {error}") from error

    def _say(self, news: str) -> None:
        minutes, seconds = divmod(int(self._folder.spent), 60)
        print(f"{minutes:3}:{seconds:02}  {news}", flush=True)

    def _skip(self, fault: str) -> None:
        self._say(f"Skipped {ascii(fault)[1:-1]:.300}")

    def _in_time(self) -> bool:
        if late := self._folder.spent > self._answering_share * self._options.max_seconds:
            self._lacking = "time"
        return not late

    def _gather(self, resumed: bool) -> FeatureCache:
        options, folder, target = self._options, self._folder, self._resolved.target
        path, taps, width = (
            options.cache or folder.work / "features",
            self._designer.taps,
            target.config.hidden_size,
        )
        if resumed and folder.state.exists():
            if not (cache := FeatureCache(path, self._source, taps, width)).numbers(held_out=True):
                raise LeadoutError(
                    f"{path} has lost this run's features. Restore it, or remove {folder.work} to start over."
                )
            return cache
        traffic = Traffic(options.prompts, self._resolved, options.max_length)
        questions, first = traffic.questions(self._skip, self._in_time), dict[bytes, Question]()
        while len(first) < LEAST_PROMPTS and (question := next(questions, None)):
            repeated = first.setdefault(digest(question.reply.request.prompt), question) is not question
            self._duplicates += repeated
        if len(first) < LEAST_PROMPTS:
            raise LeadoutError(
                f"{options.prompts} holds {len(first)} usable, different prompts"
                f"{' in what --max-minutes allows to be read' * bool(self._lacking)}. "
                f"Training needs at least {LEAST_PROMPTS}, and does well from a few hundred."
            )
        budget = self._check_disk(path, [*first.values()], len(set(taps)) * width * DTYPE.itemsize)
        given = FeatureCache(path, self._source, taps, width) if options.cache else None  # it may be refused
        folder.begin(resumed)
        cache = given or FeatureCache(path, self._source, taps, width)
        self._answer(traffic, chain(first.values(), questions), cache, budget)
        sizes = [len(cache.numbers(held_out)) for held_out in (False, True)]
        if sum(sizes) < _LEAST_EXAMPLES or not all(sizes):
            raise LeadoutError(
                f"Only {sum(sizes)} prompts have a reply of two tokens or more, and training needs "
                f"{_LEAST_EXAMPLES}, with one held out. Raise --max-minutes or --cache-gb, "
                "or add prompts with longer replies."
            )
        self._say(
            f"{sizes[0]} examples to learn from and {sizes[1]} held out, in {gigabytes(path.stat().st_size)}."
        )
        return cache

    def _check_disk(self, path: Path, sample: list[Question], token_bytes: int) -> float:
        """Returns what the cache may take."""
        options = self._options
        lengths = [
            len(q.reply.request.prompt) + (len(q.recorded) or q.reply.request.max_tokens) for q in sample
        ]
        each, prompts = (
            sum(lengths) / len(lengths) * token_bytes,
            stream_prompts(options.prompts, lambda _: None),
        )
        counted = islice(prompts, int(options.cache_bytes / each) + 1)  # any more would not fit
        features = min(options.cache_bytes, sum(each for _ in counted))
        features, checkpoints = max(features - _size(path), 0), self._designer.disk_bytes
        elsewhere = options.cache and path.parent.stat().st_dev != options.out.stat().st_dev
        needs = (
            {path.parent: features, options.out: checkpoints}
            if elsewhere
            else {options.out: features + checkpoints}
        )
        for place, needed in needs.items():
            if needed > (free := shutil.disk_usage(place).free):
                raise LeadoutError(
                    f"{place} has {gigabytes(free)} free. The features may take {gigabytes(features)} and "
                    f"the checkpoints {gigabytes(checkpoints)}. Lower --cache-gb, or move --cache."
                )
        spare = shutil.disk_usage(next(iter(needs))).free - (0 if elsewhere else checkpoints)
        return min(options.cache_bytes, _size(path) + spare)

    def _answer(
        self, traffic: Traffic, questions: Iterator[Question], cache: FeatureCache, budget: float
    ) -> None:
        folder, told, earlier = self._folder, 0.0, len(cache.numbers(held_out=False))
        # Requests in flight have yet to write their last pages.
        budget -= self._settings.max_num_seqs * 32 * cache.token_bytes

        def unanswered() -> Iterator[Question]:
            for question in questions:
                status = cache.claim(question.reply.request.prompt, question.place)
                self._duplicates += status == "duplicate"
                if status == "new":
                    yield question

        def go_on(answered: int) -> bool:
            nonlocal told
            if folder.spent - told > _NEWS_PERIOD_S:
                told = folder.spent
                folder.note_time()
                self._say(f"The target has answered {answered} prompts.")
            if answered + earlier >= LEAST_PROMPTS:
                self._answering_share = _ANSWERING_SHARE
            if full := _size(cache.path) > budget:
                self._lacking = "disk"
            return not full and self._in_time()

        pending = unanswered()
        if go_on(0) and (question := next(pending, None)):
            resolved = ResolvedConfig.resolve(
                replace(self._settings, revision=self._resolved.target.source.commit)
            )
            answer(resolved, traffic.matchers, chain([question], pending), cache, self._skip, go_on)
            _free_memory()
        cache.commit()
        if self._lacking:
            self._say(f"Any further prompts are left out, for lack of {self._lacking}.")
        if self._duplicates:
            self._say(f"Dropped {self._duplicates} duplicates.")

    def _fit(self, cache: FeatureCache) -> None:
        options = self._options
        loading = self._resolved.target.cache_spec.weight_bytes / _LOADING_SPEED
        reporting = max(_REPORTING_SHARE * options.max_seconds, _LEAST_REPORTING_S) + loading
        reporting = min(reporting, 0.2 * options.max_seconds)
        plan = Plan(self._designer.design(self._folder), cache, self._folder, options.max_seconds - reporting)
        if self._workers:
            self._workers.train(plan, self._say)
        else:
            Fitting(plan, self._device, self._say).run()
        _free_memory()

    def _report(self, cache: FeatureCache) -> None:
        best = Acceptance(**torch.load(self._folder.state, "cpu", weights_only=True, mmap=True)["best"])
        speculative: dict[str, Any] = {"method": self._designer.method, "model": str(self._options.out)}
        speculative |= {"num_speculative_tokens": len(best.accepted), "placement": "inline"}
        settings = replace(self._settings, speculative_config=SpeculativeSettings(**speculative))
        seconds = report.time_steps(settings, cache[cache.numbers(held_out=True)[0]])
        self._say("Done.")
        print(f"\n{report.describe(best, seconds, speculative)}", flush=True)


def _identity(checkpoint: Checkpoint) -> list[Any]:
    """A folder's files may have been replaced under the same name."""
    source = checkpoint.source
    version = source.commit or [each.stat().st_mtime_ns for each in source.weight_files()]
    return [source.name, version, *checkpoint.precision]


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    return_freed_memory()
