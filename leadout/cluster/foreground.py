"""`leadout serve`: check, start, show progress, serve until signalled, then drain."""

import json
import shlex
import signal
import time
from contextlib import ExitStack, suppress
from dataclasses import replace

import ray

from leadout.cluster.application import Endpoint, deployed, expand_home, wait_until_serving, warn_if_open
from leadout.cluster.capacity import Cluster
from leadout.cluster.connection import embedded_ray, joined_ray
from leadout.cluster.environment import signpost
from leadout.cluster.notes import leave_blueprint
from leadout.cluster.preflight import require_free_port, share_memory
from leadout.cluster.progress import Progress
from leadout.config import Config
from leadout.engine.resolved_config import ResolvedConfig
from leadout.machine import API_KEY


def serve_in_foreground(config: Config, address: str | None, gpus: int | None, api_key: str | None) -> None:
    progress = Progress()
    _stop_on_signals()
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        warn_if_open(config, api_key)
        resolved = None if address else _check_and_download(config, gpus, progress)
        with progress.spinner:
            progress.say(f"Joining Ray at {address}" if address else "Starting Ray")
            stack.enter_context(joined_ray(address) if address else embedded_ray(gpus))
            _stop_on_signals()  # Ray has installed its own
            cluster = Cluster.joined()
            config = cluster.fit(config)
            if config.device == "cpu" and not cluster.gpus:
                progress.say("No GPU found: running on the CPU.")
            if resolved:
                settings = replace(
                    config.settings, kv_cache_memory_bytes=resolved.settings.kv_cache_memory_bytes
                )
                leave_blueprint(config.application["args"], replace(resolved, settings=settings))
            stack.enter_context(deployed(config, address is not None, api_key))
            if resolved:
                port = config.tree["http_options"]["port"]
                stack.enter_context(signpost(port, ray.get_runtime_context().gcs_address))
            endpoint = wait_until_serving(config, progress.say)
        progress.say(f"Ready in {time.monotonic() - progress.began:.0f} s at {endpoint.url}/v1. Try:")
        authorization = f' -H "Authorization: Bearer ${API_KEY}"' if api_key else ""
        progress.say(f"  {_curl_line(config, endpoint)}{authorization}")
        stack.callback(progress.say, "Draining. Press Ctrl-C again to stop at once.")
        while True:
            time.sleep(3600)


def _check_and_download(config: Config, gpus: int | None, progress: Progress) -> ResolvedConfig:
    http_options = config.tree["http_options"]
    require_free_port(http_options["host"], http_options["port"])
    progress.say(f"Checking {config.settings.model}")
    resolved = share_memory(ResolvedConfig.resolve(config.settings), config, gpus)
    for checkpoint in resolved.checkpoints:
        progress.say(f"Fetching {checkpoint.source.name}")
        checkpoint.fetch_weights()
    if advice := resolved.built_in_drafter_hint():
        progress.say(advice)
    expand_home(config)
    return resolved


def _stop_on_signals() -> None:
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.default_int_handler)


def _curl_line(config: Config, endpoint: Endpoint) -> str:
    body = {
        "model": config.settings.model_name,
        "messages": [{"role": "user", "content": "Write a Python function that reverses a string."}],
        "max_tokens": 64,
    }
    url = f"{endpoint.url}/v1/chat/completions"
    return shlex.join(["curl", url, "-H", "Content-Type: application/json", "-d", json.dumps(body)])
