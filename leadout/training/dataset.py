"""Fills a job's feature cache from the prompt file, within a time and a disk budget."""

import random
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from statistics import fmean
from typing import Any

from leadout.engine.config import EngineSettings
from leadout.engine.resolved_config import ResolvedConfig
from leadout.errors import LeadoutError
from leadout.machine import gigabytes
from leadout.prompt_file import stream_prompts
from leadout.training.design import DrafterDesigner
from leadout.training.feature_cache import DTYPE, FeatureCache, hash_tokens
from leadout.training.generation import generate_examples
from leadout.training.options import TrainingOptions
from leadout.training.output_folder import OutputFolder
from leadout.training.prompts import PromptLoader, TrainingPrompt

MIN_PROMPTS = 32
_MIN_EXAMPLES = 16  # fewer than the prompts, since a reply may be too short to train on

# Generation stops at this fraction of the job's time, but goes on for longer until it has MIN_PROMPTS.
_TIME_FRACTION = 0.4
_TIME_FRACTION_WHILE_TOO_FEW = 0.8

_UNWRITTEN_TOKENS_PER_SEQUENCE = 32  # whose hidden states may reach the disk after generation stops
_LOG_INTERVAL_S = 30


class DatasetBuilder:
    """Fills the feature cache with the target's replies to the prompts, and their hidden states."""

    def __init__(
        self,
        resolved: ResolvedConfig,
        engine_settings: EngineSettings,
        options: TrainingOptions,
        designer: DrafterDesigner,
        source: dict[str, Any],
        folder: OutputFolder,
        log: Callable[[str], object],
    ) -> None:
        """Prepare to build the dataset.

        `engine_settings` are those to generate with. `source` identifies the target and the prompts.
        """
        self._resolved = resolved
        self._engine_settings = engine_settings
        self._options = options
        self._designer = designer
        self._source = source
        self._folder = folder
        self._log = log
        self._cache_path = options.cache or folder.work_dir / "features"
        self._time_fraction = _TIME_FRACTION_WHILE_TOO_FEW
        self._exhausted_budget: str | None = None  # "time" or "disk"
        self._num_duplicates = 0
        self._logged_at = 0.0

    def build(self, resumed: bool) -> FeatureCache:
        """Return a feature cache with enough examples to train on, or raise an error that says why not."""
        if resumed and self._folder.checkpoint_path.exists():
            return self._reopen_cache()

        loader = PromptLoader(self._options.prompts, self._resolved, self._options.max_length)
        prompts = loader.load(self._log_skipped, self._has_time_left)
        first_prompts = self._take_first_prompts(prompts)
        max_cache_bytes = self._check_disk_space(first_prompts)
        if self._options.cache:
            cache = self._open_cache()  # it may be refused, and that must not cost an earlier run
            self._folder.start_run(resumed)
        else:
            self._folder.start_run(resumed)
            cache = self._open_cache()
        self._fill_cache(cache, loader, chain(first_prompts, prompts), max_cache_bytes)

        num_training = len(cache.example_ids(held_out=False))
        num_held_out = len(cache.example_ids(held_out=True))
        if num_training + num_held_out < _MIN_EXAMPLES or not num_training or not num_held_out:
            raise LeadoutError(
                f"Only {num_training + num_held_out} prompts have a reply of two tokens or more, and "
                f"training needs {_MIN_EXAMPLES}, with one held out. Raise --max-minutes or --cache-gb, "
                "or add prompts with longer replies."
            )
        size = gigabytes(self._cache_bytes())
        self._log(f"{num_training} examples to learn from and {num_held_out} held out, in {size}.")
        return cache

    def add_examples(self, cache: FeatureCache, deadline: float) -> int:
        """Generate more training examples until `deadline`, on the folder's clock, and return how many.

        The prompts that have no reply yet come first, and then each of the others under another seed. The
        held-out examples stay as they are, so that their figures can still be compared.
        """
        num_before = len(cache.example_ids(held_out=False))
        loader = PromptLoader(self._options.prompts, self._resolved, self._options.max_length)
        free_bytes = shutil.disk_usage(self._cache_path).free - self._designer.checkpoint_bytes
        max_bytes = min(self._options.cache_bytes, self._cache_bytes() + free_bytes)
        max_bytes -= self._unwritten_bytes(cache)
        seeds = random.Random(num_before)

        def should_continue(num_finished: int = 0) -> bool:
            self._log_progress(num_finished)
            return self._folder.elapsed < deadline and self._cache_bytes() <= max_bytes

        def training_prompts(status: str) -> Iterator[TrainingPrompt]:
            for prompt in loader.load(lambda problem: None, should_continue):
                tokens = prompt.request.prompt
                if cache.claim_prompt(tokens, prompt.location) == status and not cache.is_held_out(tokens):
                    yield prompt

        repeats = (loader.repeat(prompt, seeds.getrandbits(63)) for prompt in training_prompts("finished"))
        self._generate(cache, loader, chain(training_prompts("new"), repeats), should_continue)
        return len(cache.example_ids(held_out=False)) - num_before

    def _open_cache(self) -> FeatureCache:
        hidden_size = self._resolved.target.config.hidden_size
        return FeatureCache(self._cache_path, self._source, self._designer.layer_ids, hidden_size)

    def _reopen_cache(self) -> FeatureCache:
        """Open the cache of a run that was interrupted after it had begun to train."""
        cache = self._open_cache()
        if not cache.example_ids(held_out=True):
            raise LeadoutError(
                f"{self._cache_path} has lost this run's hidden states. "
                f"Restore it, or remove {self._folder.work_dir} to start over."
            )
        return cache

    def _take_first_prompts(self, prompts: Iterator[TrainingPrompt]) -> list[TrainingPrompt]:
        """Take the first MIN_PROMPTS different prompts, so that too small a file is refused early."""
        unique: dict[bytes, TrainingPrompt] = {}
        for prompt in prompts:
            key = hash_tokens(prompt.request.prompt)
            if key in unique:
                self._num_duplicates += 1
                continue
            unique[key] = prompt
            if len(unique) == MIN_PROMPTS:
                return list(unique.values())
        scope = " in what --max-minutes allows to be read" if self._exhausted_budget else ""
        raise LeadoutError(
            f"{self._options.prompts} holds {len(unique)} usable, different prompts{scope}. "
            f"Training needs at least {MIN_PROMPTS}, and does well from a few hundred."
        )

    def _check_disk_space(self, sample: Sequence[TrainingPrompt]) -> float:
        """Raise unless the cache and the checkpoints will fit. Return the bytes that the cache may take."""
        options = self._options
        cache_growth = max(self._estimate_cache_bytes(sample) - self._cache_bytes(), 0)
        checkpoint_bytes = self._designer.checkpoint_bytes

        def require(folder: Path, needed: float) -> int:
            """Return the free bytes on the folder's disk, which must be at least `needed`."""
            free = shutil.disk_usage(folder).free
            if needed > free:
                raise LeadoutError(
                    f"{folder} has {gigabytes(free)} free. The feature cache may take "
                    f"{gigabytes(cache_growth)} and the checkpoints {gigabytes(checkpoint_bytes)}. "
                    "Lower --cache-gb, or move --cache."
                )
            return free

        if options.cache and options.cache.parent.stat().st_dev != options.out.stat().st_dev:
            free_for_cache: float = require(options.cache.parent, cache_growth)
            require(options.out, checkpoint_bytes)
        else:
            free_for_cache = require(options.out, cache_growth + checkpoint_bytes) - checkpoint_bytes
        return min(options.cache_bytes, self._cache_bytes() + free_for_cache)

    def _estimate_cache_bytes(self, sample: Sequence[TrainingPrompt]) -> float:
        """The size of the cache, up to its limit, if all the file's prompts are as long as `sample`."""
        limit = self._options.cache_bytes
        num_layers = len(set(self._designer.layer_ids))
        bytes_per_token = num_layers * self._resolved.target.config.hidden_size * DTYPE.itemsize
        bytes_per_example = fmean(_max_example_length(prompt) for prompt in sample) * bytes_per_token
        prompts = stream_prompts(self._options.prompts, on_error=lambda problem: None)
        enough_to_fill_it = int(limit / bytes_per_example) + 1
        num_prompts = sum(1 for _ in islice(prompts, enough_to_fill_it))
        return min(limit, num_prompts * bytes_per_example)

    def _fill_cache(
        self, cache: FeatureCache, loader: PromptLoader, prompts: Iterable[TrainingPrompt], max_bytes: float
    ) -> None:
        """Generate the replies that the cache lacks, until the prompts, the time or `max_bytes` run out."""
        num_cached = len(cache.example_ids(held_out=False))
        max_bytes -= self._unwritten_bytes(cache)

        def should_continue(num_finished: int) -> bool:
            self._log_progress(num_finished)
            if num_cached + num_finished >= MIN_PROMPTS:
                self._time_fraction = _TIME_FRACTION
            if self._cache_bytes() > max_bytes:
                self._exhausted_budget = "disk"
                return False
            return self._has_time_left()

        self._generate(cache, loader, self._claim_new_prompts(cache, prompts), should_continue)
        if self._exhausted_budget:
            self._log(f"Any further prompts are left out, for lack of {self._exhausted_budget}.")
        if self._num_duplicates:
            self._log(f"Dropped {self._num_duplicates} duplicates.")

    def _generate(
        self,
        cache: FeatureCache,
        loader: PromptLoader,
        pending: Iterator[TrainingPrompt],
        should_continue: Callable[[int], bool],
    ) -> None:
        """Answer prompts, and store them. `should_continue` is as in `generate_examples`."""
        # The target is loaded only if there is something for it to do.
        first = next(pending, None) if should_continue(0) else None
        if first is not None:
            settings = replace(self._engine_settings, revision=self._resolved.target.source.commit)
            generate_examples(
                ResolvedConfig.resolve(settings),
                loader.matchers,
                chain([first], pending),
                cache,
                self._log_skipped,
                should_continue,
            )
        cache.commit()

    def _unwritten_bytes(self, cache: FeatureCache) -> int:
        """The most that may yet reach the cache after generation has stopped."""
        return self._engine_settings.max_num_seqs * _UNWRITTEN_TOKENS_PER_SEQUENCE * cache.bytes_per_token

    def _claim_new_prompts(
        self, cache: FeatureCache, prompts: Iterable[TrainingPrompt]
    ) -> Iterator[TrainingPrompt]:
        """Yield the prompts that have no finished reply in the cache, and count the duplicates."""
        for prompt in prompts:
            status = cache.claim_prompt(prompt.request.prompt, prompt.location)
            if status == "duplicate":
                self._num_duplicates += 1
            elif status == "new":
                yield prompt

    def _has_time_left(self) -> bool:
        if self._folder.elapsed > self._time_fraction * self._options.max_seconds:
            self._exhausted_budget = "time"
            return False
        return True

    def _cache_bytes(self) -> int:
        return self._cache_path.stat().st_size if self._cache_path.exists() else 0

    def _log_progress(self, num_finished: int) -> None:
        """At intervals, log how far generation has got, and save the time that it has taken."""
        if self._folder.elapsed - self._logged_at > _LOG_INTERVAL_S:
            self._logged_at = self._folder.elapsed
            self._folder.save_elapsed()
            self._log(f"The target has answered {num_finished} prompts.")

    def _log_skipped(self, problem: str) -> None:
        # It may quote a user's text, so escape whatever a terminal would act on.
        escaped = ascii(problem)[1:-1]
        self._log(f"Skipped {escaped:.300}")


def _max_example_length(prompt: TrainingPrompt) -> int:
    """The most tokens that a prompt and its reply can have."""
    reply_length = len(prompt.recorded_tokens) or prompt.request.max_tokens
    return len(prompt.request.prompt) + reply_length
