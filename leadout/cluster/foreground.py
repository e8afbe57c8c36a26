"""`leadout serve`: check, start, show progress, serve until signalled, then drain."""

import json
import shlex
import signal
import time
from contextlib import ExitStack, suppress
from dataclasses import replace

import ray

from leadout.cluster.application import Endpoint, deployed, expand_home, wait_until_serving, warn_if_open
from leadout.cluster.capacity import Capacity
from leadout.cluster.connection import embedded_ray, joined_ray
from leadout.cluster.environment import signpost
from leadout.cluster.notes import leave_blueprint
from leadout.cluster.preflight import require_free_port, share_memory
from leadout.cluster.progress import Progress
from leadout.config import Config
from leadout.engine.blueprint import Blueprint
from leadout.machine import API_KEY


def serve_in_foreground(config: Config, address: str | None, gpus: int | None, api_key: str | None) -> None:
    progress = Progress()
    _stop_on_signals()
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        warn_if_open(config, api_key)
        blueprint = None if address else _check_and_download(config, gpus, progress)
        with progress.spinner:
            progress.say(f"Joining Ray at {address}" if address else "Starting Ray")
            stack.enter_context(joined_ray(address) if address else embedded_ray(gpus))
            _stop_on_signals()  # Ray has installed its own
            capacity = Capacity.of_cluster()
            config = capacity.fit(config)
            if config.device == "cpu" and not capacity.gpus:
                progress.say("No GPU found: running on the CPU.")
            if blueprint:
                settings = replace(
                    config.settings, kv_cache_memory_bytes=blueprint.settings.kv_cache_memory_bytes
                )
                leave_blueprint(config.application["args"], replace(blueprint, settings=settings))
            stack.enter_context(deployed(config, address is not None, api_key))
            if blueprint:
                port = config.tree["http_options"]["port"]
                stack.enter_context(signpost(port, ray.get_runtime_context().gcs_address))
            endpoint = wait_until_serving(config, progress.say)
        progress.say(f"Ready in {time.monotonic() - progress.began:.0f} s at {endpoint.url}/v1. Try:")
        authorization = f' -H "Authorization: Bearer ${API_KEY}"' if api_key else ""
        progress.say(f"  {_curl_line(config, endpoint)}{authorization}")
        stack.callback(progress.say, "Draining. Press Ctrl-C again to stop at once.")
        while True:
            time.sleep(3600)


def _check_and_download(config: Config, gpus: int | None, progress: Progress) -> Blueprint:
    http_options = config.tree["http_options"]
    require_free_port(http_options["host"], http_options["port"])
    progress.say(f"Checking {config.settings.model}")
    blueprint = share_memory(Blueprint.draw_up(config.settings), config, gpus)
    for checkpoint in blueprint.checkpoints:
        progress.say(f"Fetching {checkpoint.source.name}")
        checkpoint.fetch_weights()
    if advice := blueprint.advice():
        progress.say(advice)
    expand_home(config)
    return blueprint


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
