"""`leadout serve`: checks the models, starts the application, serves until a signal, and then drains."""

import json
import shlex
import signal
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

import ray

from leadout.api.key_source import POLL_PERIOD_S, KeySource
from leadout.api.keys import ApiKey
from leadout.cluster.api_keys import KeyChange, store_api_keys, warn_if_open
from leadout.cluster.application import (
    deployed,
    expand_home_in_model_paths,
    reload_api_keys,
    warm_up_build_worker,
)
from leadout.cluster.capacity import Cluster
from leadout.cluster.connection import embedded_ray, joined_ray, leave_out_log_prefixes
from leadout.cluster.discovery import discovery_file
from leadout.cluster.endpoint import Endpoint
from leadout.cluster.imports import importing_without_gc
from leadout.cluster.preflight import fit_models_to_machine, require_free_port, require_writable_learning_path
from leadout.cluster.progress import Progress, warn
from leadout.cluster.resolved_config_store import store_resolved_config
from leadout.cluster.stop import forget_earlier_stop, has_stopped_everything
from leadout.cluster.waiting import wait_until_running, wait_until_serving
from leadout.config import Config, SystemConfig, router_settings
from leadout.config.system import application_name
from leadout.engine.config import DUMMY_WEIGHTS_WARNING
from leadout.engine.resolved_config import ResolvedConfig
from leadout.errors import LeadoutError
from leadout.kernels.compile_cache import count_compiled_kernels


def serve_in_foreground(
    system: SystemConfig, address: str | None, num_gpus: int | None, key_source: KeySource, progress: Progress
) -> None:
    """Serve until SIGINT, SIGTERM or `leadout stop`, on the Ray at `address` or else on an embedded one."""
    _interrupt_on_signals()
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        warn_if_open(system.http_options["host"], key_source.keys)
        if any(model.settings.has_dummy_weights for model in system.models):
            warn(DUMMY_WEIGHTS_WARNING)
        if address:
            _start_on_cluster(stack, system, address, key_source.keys, progress)
        else:
            _start_embedded(stack, system, num_gpus, key_source.keys, progress)
        _report_ready(stack, system, key_source, progress)

        try:
            while not has_stopped_everything():
                time.sleep(POLL_PERIOD_S)
                _follow_key_file(key_source, progress)
        except KeyboardInterrupt:
            progress.report("Draining. Press Ctrl-C again to stop at once.")
        else:
            progress.report("`leadout stop` has removed the last application.")


def _report_ready(stack: ExitStack, system: SystemConfig, key_source: KeySource, progress: Progress) -> None:
    """Print where each model is served, and a request to try on the first."""
    if len(system.models) > 1:
        for model in system.models:
            progress.report(f"{model.settings.model_name} is at {Endpoint.from_config(model).url}/v1")
    first = system.models[0]
    endpoint = Endpoint.from_config(first)
    curl = stack.enter_context(example_curl_command(first, endpoint, key_source.first_secret))
    progress.report(f"Ready in {progress.elapsed_s:.0f} s at {endpoint.url}/v1. Try:")
    progress.report(f"  {curl}")


def _follow_key_file(key_source: KeySource, progress: Progress) -> None:
    """Give the Routers the key file's keys if it has changed. A broken file changes nothing."""
    old_keys = key_source.keys
    try:
        if not key_source.poll():
            return
    except LeadoutError as error:
        warn(f"{error} The API keys stay as they were.")
        return
    store_api_keys(key_source.keys)
    try:
        reload_api_keys()
    except LeadoutError as error:
        warn(str(error))
    progress.report(str(KeyChange.between(old_keys, key_source.keys)), may_repeat=True)


@contextmanager
def example_curl_command(config: Config, endpoint: Endpoint, secret: str | None) -> Iterator[str]:
    """Yield a chat request that works in any shell of this user, for the length of the block.

    It reads the API key from a private file, as the key must not be shown and that shell may not have it.
    """
    body = {
        "model": config.settings.model_name,
        "messages": [{"role": "user", "content": "Write a Python function that reverses a string."}],
        "max_tokens": 64,
    }
    command = ["curl", f"{endpoint.url}/v1/chat/completions", "-H", "Content-Type: application/json"]
    command += ["-d", json.dumps(body)]
    if secret is None:
        yield shlex.join(command)
        return
    with tempfile.NamedTemporaryFile("w", prefix="leadout-authorization-") as header_file:
        print(f"Authorization: Bearer {secret}", file=header_file, flush=True)
        yield shlex.join([*command, "-H", f"@{header_file.name}"])


class StartupReporter:
    """Reports the stages of an embedded start, and says so once if the replicas are compiling kernels."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._num_compiled_before = count_compiled_kernels()
        self._has_reported_compiling = False
        self._last_stage = ""

    def report(self, stage: str) -> None:
        if stage != self._last_stage:
            self._progress.report(stage)
            self._last_stage = stage
        if not self._has_reported_compiling and count_compiled_kernels() > self._num_compiled_before:
            self._progress.report("Compiling kernels for this CPU. Later starts reuse them.")
            self._has_reported_compiling = True


def _start_embedded(
    stack: ExitStack,
    system: SystemConfig,
    num_gpus: int | None,
    api_keys: Sequence[ApiKey],
    progress: Progress,
) -> None:
    """Start a Ray and the applications on this machine. Closing `stack` stops both."""
    system = system.with_models([expand_home_in_model_paths(model) for model in system.models])
    all_resolved = _check_and_download(system, num_gpus, progress)
    reporter = StartupReporter(progress)
    if any(_logs_json(model) for model in system.models):
        leave_out_log_prefixes()
    with progress.spinner:
        progress.report("Starting Ray")
        stack.enter_context(embedded_ray(num_gpus))
        _interrupt_on_signals()  # Ray has installed handlers of its own
        warm_up_build_worker()
        placed = _place(system, progress)

        for model, resolved in zip(placed.models, all_resolved, strict=True):
            # Placing has settled `placement`, and the check above has settled the size of the cache.
            settings = replace(model.settings, kv_cache_memory_bytes=resolved.settings.kv_cache_memory_bytes)
            store_resolved_config(model.application["args"], replace(resolved, settings=settings))
        stack.enter_context(deployed(placed, external_cluster=False, api_keys=api_keys))
        ray_address = ray.get_runtime_context().gcs_address
        stack.enter_context(discovery_file(placed.http_options["port"], ray_address))
        _wait_for_all(placed, reporter.report)


def _start_on_cluster(
    stack: ExitStack, system: SystemConfig, address: str, api_keys: Sequence[ApiKey], progress: Progress
) -> None:
    """Start the applications on a running Ray cluster. Closing `stack` removes them again."""
    with progress.spinner:
        progress.report(f"Joining Ray at {address}")
        stack.enter_context(joined_ray(address))
        _interrupt_on_signals()  # Ray has installed handlers of its own
        placed = _place(system, progress)
        stack.enter_context(deployed(placed, external_cluster=True, api_keys=api_keys))
        forget_earlier_stop()
        _wait_for_all(placed, progress.report)


def _check_and_download(
    system: SystemConfig, num_gpus: int | None, progress: Progress
) -> list[ResolvedConfig]:
    """Check the port, the models and the memory, and only then download the weights."""
    require_free_port(system.http_options["host"], system.http_options["port"])
    checked = []
    for model in system.models:
        progress.report(f"Checking {model.settings.model}")
        require_writable_learning_path(model.settings)
        with importing_without_gc():  # of transformers
            checked.append((ResolvedConfig.resolve(model.settings), model))

    all_resolved = []
    for resolved in fit_models_to_machine(checked, num_gpus):
        for checkpoint in resolved.checkpoints_to_fetch:
            progress.report(f"Fetching {checkpoint.source.name}")
            checkpoint.fetch_weights()
        advice = resolved.built_in_drafter_hint()
        if advice:
            progress.report(advice)
        all_resolved.append(resolved.with_fingerprint())
    return all_resolved


def _logs_json(model: Config) -> bool:
    return router_settings(model.deployments["Router"]["user_config"]).log_format == "json"


def _place(system: SystemConfig, progress: Progress) -> SystemConfig:
    cluster = Cluster.current()
    placed = cluster.place_system(system)
    if not cluster.num_gpus and any(model.device == "cpu" for model in placed.models):
        progress.report("No GPU found: running on the CPU.")
    return placed


def _wait_for_all(system: SystemConfig, report: Callable[[str], None]) -> None:
    # The others go first, so that a mistake in one shows before a large model has loaded.
    for other in system.other_applications:
        wait_until_running(application_name(other), report)
    for model in system.models:
        wait_until_serving(model, report)


def _interrupt_on_signals() -> None:
    """Make both SIGINT and SIGTERM raise `KeyboardInterrupt`."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
