"""`leadout serve`: check, start, show progress, serve until signalled, then drain."""

import json
import shlex
import signal
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from rich.console import Console
from rich.status import Status

from leadout.cluster.application import Endpoint, deployed, wait_until_serving
from leadout.cluster.capacity import Capacity
from leadout.cluster.connection import embedded_ray, joined_ray
from leadout.cluster.preflight import require_free_port, share_memory
from leadout.config import Config
from leadout.engine.blueprint import Blueprint


class _Progress:
    """One line for each stage, and a spinner where there is a terminal to show it."""

    def __init__(self) -> None:
        self._console = Console(file=sys.stdout, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self.spinner, self._last, self.began = Status("", console=self._console), "", time.monotonic()

    def say(self, line: str) -> None:
        if line != self._last:
            self._console.print(line)
        self._last = line


def serve_in_foreground(config: Config, address: str | None, gpus: int | None) -> None:
    progress = _Progress()
    _stop_on_signals()
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        if address is None:
            _check_and_download(config, progress)
        with progress.spinner:
            progress.say(f"Joining Ray at {address}" if address else "Starting Ray")
            stack.enter_context(joined_ray(address) if address else embedded_ray(gpus))
            _stop_on_signals()  # Ray has installed its own
            capacity = Capacity.of_cluster()
            config = capacity.fit(config)
            if config.device == "cpu" and not capacity.gpus:
                progress.say("No GPU found: running on the CPU.")
            endpoint = stack.enter_context(deployed(config, joined=address is not None))
            wait_until_serving(config.application["name"], endpoint, progress.say)
        progress.say(f"Ready in {time.monotonic() - progress.began:.0f} s at {endpoint.url}/v1. Try:")
        progress.say(f"  {_curl_line(config, endpoint)}")
        stack.callback(progress.say, "Draining. Press Ctrl-C again to stop at once.")
        while True:
            time.sleep(3600)


def _check_and_download(config: Config, progress: _Progress) -> None:
    http_options, args = config.tree["http_options"], config.application["args"]
    require_free_port(http_options["host"], int(http_options["port"]))
    progress.say(f"Checking {config.settings.model}")
    blueprint = Blueprint.draw_up(config.settings)
    share_memory(blueprint, config)
    for checkpoint in blueprint.checkpoints:
        progress.say(f"Fetching {checkpoint.source.name}")
        checkpoint.fetch_weights()
    args["served_model_name"] = config.settings.model_name
    for settings in args, args.get("speculative_config") or {}:  # Ray's processes will have another home
        if (settings.get("model") or "").startswith("~"):
            settings["model"] = str(Path(settings["model"]).expanduser())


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
