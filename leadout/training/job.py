"""A training job from end to end: build the dataset, train the drafter, and report on it."""

import gc
import shutil
import sqlite3
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

import torch

from leadout.engine.config import EngineSettings, SpeculativeSettings, with_checkpoint_defaults
from leadout.engine.resolved_config import ResolvedConfig
from leadout.errors import LeadoutError
from leadout.kernels.backends import default_device
from leadout.machine import return_freed_memory, usable_cores
from leadout.training import report
from leadout.training.dataset import DatasetBuilder
from leadout.training.design import DrafterDesigner
from leadout.training.feature_cache import FeatureCache
from leadout.training.loop import TrainingLoop, TrainingPlan, read_best_acceptance
from leadout.training.options import TrainingOptions
from leadout.training.output_folder import OutputFolder
from leadout.training.provenance import checkpoint_fingerprint, file_fingerprint

# The time that is kept back for the report, which loads the target again.
_REPORT_FRACTION = 0.02
_MIN_REPORT_S = 60.0
_MAX_REPORT_FRACTION = 0.2
_SLOW_DISK_BYTES_PER_S = 250e6

_MAX_REPORT_TOKENS = 512  # that the report generates after a prompt


class Workers(Protocol):
    """Other processes that run the training loop in place of this one."""

    def check_available(self) -> None:
        """Raise a LeadoutError if they could not be started."""

    def train(self, plan: TrainingPlan, log: Callable[[str], object]) -> None:
        """Run the plan to its end."""


class TrainingJob:
    """One run of `leadout train`: it builds the dataset, trains a drafter and reports on it."""

    def __init__(
        self,
        settings: EngineSettings,
        options: TrainingOptions,
        started_at: float,
        workers: Workers | None = None,
    ) -> None:
        """Check the options against the target, which `settings` describe.

        The job's time limit counts from the Unix time `started_at`. Without `workers`, it trains in this
        process.
        """
        self._options = options
        self._workers = workers
        self._device = default_device()
        if self._device.type == "cpu":
            torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))

        settings = replace(settings, tensor_parallel_size=1, speculative_config=_initial_drafter(options))
        resolved = ResolvedConfig.resolve(settings.for_device(self._device.type))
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
                _free_memory()
                self._train(cache)
                _free_memory()
                self._report(cache)
                shutil.rmtree(self._folder.work_dir)
        except (OSError, sqlite3.Error) as error:
            raise LeadoutError(f"The run in {self._options.out} could not go on: {error}") from error

    def _train(self, cache: FeatureCache) -> None:
        deadline = self._options.max_seconds - self._seconds_for_report()
        plan = TrainingPlan(self._designer.design(self._folder), cache, self._folder, deadline)
        if self._workers:
            self._workers.train(plan, self._log)
        else:
            TrainingLoop(plan, self._device, self._log).run()

    def _seconds_for_report(self) -> float:
        max_seconds = self._options.max_seconds
        load_seconds = self._target.cache_spec.weight_bytes / _SLOW_DISK_BYTES_PER_S
        wanted = max(_REPORT_FRACTION * max_seconds, _MIN_REPORT_S) + load_seconds
        return min(wanted, _MAX_REPORT_FRACTION * max_seconds)

    def _report(self, cache: FeatureCache) -> None:
        """Time the saved drafter in the engine, and print what to expect of it."""
        acceptance = read_best_acceptance(self._folder)
        speculative_config: dict[str, Any] = {
            "method": self._designer.method,
            "model": str(self._options.out),
            "num_speculative_tokens": len(acceptance.accepted),
            "placement": "inline",
        }
        settings = replace(self._settings, speculative_config=SpeculativeSettings(**speculative_config))
        example = cache[cache.example_ids(held_out=True)[0]]
        step_seconds = report.time_steps(settings, example)
        self._log("Done.")
        print(f"\n{report.format_report(acceptance, step_seconds, speculative_config)}", flush=True)

    def _log(self, message: str) -> None:
        minutes, seconds = divmod(int(self._folder.elapsed), 60)
        print(f"{minutes:3}:{seconds:02}  {message}", flush=True)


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


def _free_memory() -> None:
    """Release the model of one phase before the next loads its own."""
    gc.collect()
    torch.cuda.empty_cache()
    return_freed_memory()
