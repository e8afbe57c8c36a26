"""A training job from end to end: build the dataset, train the drafter, and report on it."""

import shutil
import sqlite3
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import torch

from leadout.engine.config import EngineSettings, SpeculativeSettings, with_checkpoint_defaults
from leadout.engine.resolved_config import ResolvedConfig
from leadout.errors import LeadoutError
from leadout.kernels.backends import default_device
from leadout.machine import usable_cores
from leadout.training.dataset import DatasetBuilder
from leadout.training.design import DrafterDesigner
from leadout.training.feature_cache import FeatureCache
from leadout.training.memory import free_memory
from leadout.training.options import TrainingOptions
from leadout.training.output_folder import OutputFolder
from leadout.training.provenance import checkpoint_fingerprint, file_fingerprint
from leadout.training.report import Comparison, format_report
from leadout.training.run import TrainingPlan, TrainingRun, is_finished, read_best_acceptance
from leadout.training.trial import TRIAL_S, Trial

# The time that is kept back for the report, which loads the target again.
_REPORT_FRACTION = 0.02
_MIN_REPORT_S = 60.0
_MAX_REPORT_FRACTION = 0.2
_SLOW_DISK_BYTES_PER_S = 250e6

_GENERATION_FRACTION = 0.5  # the most of the time left that goes on more examples, after a stall
_MAX_REPORT_TOKENS = 512  # that the report generates after a prompt


class Workers(Protocol):
    """Other processes that run the training loop in place of this one."""

    def check_available(self) -> None:
        """Raise a LeadoutError if they could not be started."""

    def train(self, plan: TrainingPlan, log: Callable[[str], object]) -> None:
        """Run the plan to its deadline, or to a stall."""


class TrainingJob:
    """One run of `leadout train`: it builds the dataset, trains a drafter and reports on it."""

    def __init__(
        self,
        settings: EngineSettings,
        options: TrainingOptions,
        started_at: float,
        workers: Workers | None = None,
        with_current_drafter: Callable[[EngineSettings], EngineSettings] = lambda settings: settings,
    ) -> None:
        """Check the options against the target, which `settings` describe with its present drafter.

        The job's time limit counts from the Unix time `started_at`. Without `workers`, it trains in this
        process. `with_current_drafter` names the weights that a drafter which learns has at the time.
        """
        self._options = options
        self._workers = workers
        self._find_present_drafter = lambda: _present_drafter(with_current_drafter(settings), options)
        self._present_drafter = self._find_present_drafter()
        self._device = default_device()
        if self._device.type == "cpu":
            torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))

        one_rank = replace(settings, tensor_parallel_size=1)
        if self._present_drafter:  # a mistake in it must not wait for the report
            ResolvedConfig.resolve(replace(one_rank, speculative_config=self._present_drafter))
        with_initial = replace(one_rank, speculative_config=_initial_drafter(options))
        resolved = ResolvedConfig.resolve(with_initial.for_device(self._device.type))
        if any(checkpoint.source.name == str(options.out) for checkpoint in resolved.checkpoints):
            raise LeadoutError(f"--out cannot be {options.out}, which the run has to read.")
        self._target = resolved.target
        # The drafter is designed for the target's whole context, but this job's engines need room for less.
        max_model_len = min(options.max_length + _MAX_REPORT_TOKENS, resolved.limits.context)
        self._settings = replace(resolved.settings, max_model_len=max_model_len, speculative_config=None)
        self._designer = DrafterDesigner(resolved, options, self._device)

        # The keys of these two are stored, in the feature cache and in job.json.
        data_source = {
            "model": checkpoint_fingerprint(resolved.target),
            "prompts": file_fingerprint(options.prompts),
            "rendering": [settings.chat_template, settings.tool_call_parser, options.max_length],
        }
        identity = data_source | {
            "method": self._designer.method,
            "block size": self._designer.block_size,
            "--from": checkpoint_fingerprint(resolved.drafter) if resolved.drafter else None,
            "--cache": str(options.cache),
        }
        self._folder = OutputFolder(options.out, identity, started_at)
        self._dataset_builder = DatasetBuilder(
            resolved, self._settings, options, self._designer, data_source, self._folder, self._log
        )

    def run(self) -> None:
        """Run the job, or what is left of an interrupted one in the same folder."""
        try:
            with self._folder.lock(self._options.overwrite) as resumed:
                if self._workers:
                    self._workers.check_available()
                cache = self._dataset_builder.build(resumed)
                free_memory()
                self._train(cache)
                free_memory()
                self._report(cache)
                shutil.rmtree(self._folder.work_dir)
        except (OSError, sqlite3.Error) as error:
            raise LeadoutError(f"The run in {self._options.out} could not go on: {error}") from error

    def _train(self, cache: FeatureCache) -> None:
        """Train until the deadline. Whenever the held-out figure stalls, generate more examples first."""
        deadline = self._options.max_seconds - self._seconds_for_report()
        design = self._designer.design(self._folder)
        plan = TrainingPlan(design, cache, self._folder, deadline, stops_on_stall=True)
        while True:
            if self._workers:
                self._workers.train(plan, self._log)
            else:
                TrainingRun(plan, self._device, self._log).run()
            if is_finished(self._folder):
                return

            self._log("The held-out figure has stalled, so the target answers more prompts.")
            free_memory()
            now = self._folder.elapsed
            num_added = self._dataset_builder.add_examples(
                cache, now + _GENERATION_FRACTION * (deadline - now)
            )
            free_memory()
            self._log(f"{num_added} more examples to learn from.")
            plan = replace(plan, stops_on_stall=num_added > 0)

    def _seconds_for_report(self) -> float:
        max_seconds = self._options.max_seconds
        load_seconds = self._target.cache_spec.weight_bytes / _SLOW_DISK_BYTES_PER_S
        wanted = max(_REPORT_FRACTION * max_seconds, _MIN_REPORT_S) + load_seconds
        if self._present_drafter:
            wanted = 2 * (wanted + TRIAL_S)
        return min(wanted, _MAX_REPORT_FRACTION * max_seconds)

    def _report(self, cache: FeatureCache) -> None:
        """Try the saved drafter in the engine, beside any present one, and print which to keep."""
        acceptance = read_best_acceptance(self._folder)
        speculative_config: dict[str, Any] = {
            "method": self._designer.method,
            "model": str(self._options.out),
            "num_speculative_tokens": len(acceptance.accepted),
            "placement": "inline",
        }
        held_out_ids = cache.example_ids(held_out=True)
        example = cache[held_out_ids[0]]
        trial = self._start_trial(SpeculativeSettings(**speculative_config))
        step_seconds = trial.time_steps(example)

        comparison = None
        present_drafter = self._find_present_drafter()  # one that learns may have moved on meanwhile
        if present_drafter:
            requests = trial.affordable_requests(map(cache.__getitem__, held_out_ids))
            new = trial.measure_acceptance(requests).best_speed_up(step_seconds)
            del trial
            free_memory()
            trial = self._start_trial(present_drafter)
            present = trial.measure_acceptance(requests).best_speed_up(trial.time_steps(example))
            name = present_drafter.model or present_drafter.method
            comparison = Comparison(new, present, name, len(requests))
        self._log("Done.")
        print(f"\n{format_report(acceptance, step_seconds, speculative_config, comparison)}", flush=True)

    def _start_trial(self, speculative: SpeculativeSettings) -> Trial:
        return Trial(replace(self._settings, speculative_config=speculative))

    def _log(self, message: str) -> None:
        minutes, seconds = divmod(int(self._folder.elapsed), 60)
        print(f"{minutes:3}:{seconds:02}  {message}", flush=True)


def _present_drafter(settings: EngineSettings, options: TrainingOptions) -> SpeculativeSettings | None:
    """The config's drafter as one process can run it, unless there is none or this job replaces its files."""
    speculative = settings.speculative_config
    if speculative is None or not speculative.num_speculative_tokens:
        return None
    if speculative.model and Path(speculative.model).expanduser().resolve() == options.out:
        return None
    return replace(speculative, placement="inline", draft_tensor_parallel_size=1)


def _initial_drafter(options: TrainingOptions) -> SpeculativeSettings | None:
    """The settings with which the server would load the drafter to fine-tune, if there is one."""
    if not options.initial_drafter:
        return None
    fields: dict[str, Any] = {"model": options.initial_drafter, "placement": "inline"}
    if options.method:
        fields["method"] = options.method
    if options.block_size:
        fields["num_speculative_tokens"] = options.block_size
    return SpeculativeSettings(**with_checkpoint_defaults(fields))
