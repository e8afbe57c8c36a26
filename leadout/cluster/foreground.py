"""`leadout serve`: checks the models, starts the application, serves until a signal, and then drains."""

import json
import shlex
import signal
import tempfile
import time
from collections.abc import Iterator, Sequence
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
    wait_until_serving,
)
from leadout.cluster.capacity import Cluster
from leadout.cluster.connection import embedded_ray, joined_ray
from leadout.cluster.discovery import discovery_file
from leadout.cluster.endpoint import Endpoint
from leadout.cluster.preflight import fit_caches_to_machine, require_free_port
from leadout.cluster.progress import Progress, warn
from leadout.cluster.resolved_config_store import store_resolved_config
from leadout.config import Config
from leadout.engine.config import DUMMY_WEIGHTS_WARNING
from leadout.engine.resolved_config import ResolvedConfig
from leadout.errors import LeadoutError
from leadout.kernels.compile_cache import count_compiled_kernels


def serve_in_foreground(
    config: Config, address: str | None, num_gpus: int | None, key_source: KeySource
) -> None:
    """Serve until SIGINT or SIGTERM, on the Ray cluster at `address` or else on an embedded one."""
    progress = Progress()
    _interrupt_on_signals()
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        api_keys = key_source.keys
        warn_if_open(config.http_options["host"], api_keys)
        if config.settings.has_dummy_weights:
            warn(DUMMY_WEIGHTS_WARNING)
        if address:
            endpoint = _start_on_cluster(stack, config, address, api_keys, progress)
        else:
            endpoint = _start_embedded(stack, config, num_gpus, api_keys, progress)

        curl = stack.enter_context(example_curl_command(config, endpoint, key_source.first_secret))
        progress.report(f"Ready in {progress.elapsed_s:.0f} s at {endpoint.url}/v1. Try:")
        progress.report(f"  {curl}")
        stack.callback(progress.report, "Draining. Press Ctrl-C again to stop at once.")
        while True:
            time.sleep(POLL_PERIOD_S)
            _follow_key_file(config, key_source, progress)


def _follow_key_file(config: Config, key_source: KeySource, progress: Progress) -> None:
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
        reload_api_keys(config)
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
    stack: ExitStack, config: Config, num_gpus: int | None, api_keys: Sequence[ApiKey], progress: Progress
) -> Endpoint:
    """Start a Ray and the application on this machine. Closing `stack` stops both."""
    resolved = _check_and_download(config, num_gpus, progress)
    reporter = StartupReporter(progress)
    with progress.spinner:
        progress.report("Starting Ray")
        stack.enter_context(embedded_ray(num_gpus))
        _interrupt_on_signals()  # Ray has installed handlers of its own
        placed = _place(config, progress)

        # Placing has settled `placement`, and the check above has settled the size of the cache.
        settings = replace(placed.settings, kv_cache_memory_bytes=resolved.settings.kv_cache_memory_bytes)
        store_resolved_config(placed.application["args"], replace(resolved, settings=settings))
        stack.enter_context(deployed(placed, external_cluster=False, api_keys=api_keys))
        ray_address = ray.get_runtime_context().gcs_address
        stack.enter_context(discovery_file(placed.http_options["port"], ray_address))
        return wait_until_serving(placed, reporter.report)


def _start_on_cluster(
    stack: ExitStack, config: Config, address: str, api_keys: Sequence[ApiKey], progress: Progress
) -> Endpoint:
    """Start the application on a running Ray cluster. Closing `stack` removes it again."""
    with progress.spinner:
        progress.report(f"Joining Ray at {address}")
        stack.enter_context(joined_ray(address))
        _interrupt_on_signals()  # Ray has installed handlers of its own
        placed = _place(config, progress)
        stack.enter_context(deployed(placed, external_cluster=True, api_keys=api_keys))
        return wait_until_serving(placed, progress.report)


def _check_and_download(config: Config, num_gpus: int | None, progress: Progress) -> ResolvedConfig:
    """Check the port, the models and the memory, and only then download the weights."""
    require_free_port(config.http_options["host"], config.http_options["port"])
    progress.report(f"Checking {config.settings.model}")
    resolved = fit_caches_to_machine(ResolvedConfig.resolve(config.settings), config, num_gpus)
    for checkpoint in resolved.checkpoints_to_fetch:
        progress.report(f"Fetching {checkpoint.source.name}")
        checkpoint.fetch_weights()
    advice = resolved.built_in_drafter_hint()
    if advice:
        progress.report(advice)
    expand_home_in_model_paths(config)
    return resolved.with_fingerprint()


def _place(config: Config, progress: Progress) -> Config:
    cluster = Cluster.current()
    placed = cluster.place(config)
    if placed.device == "cpu" and not cluster.num_gpus:
        progress.report("No GPU found: running on the CPU.")
    return placed


def _interrupt_on_signals() -> None:
    """Make both SIGINT and SIGTERM raise `KeyboardInterrupt`."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
