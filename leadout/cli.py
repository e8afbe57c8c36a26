"""The `leadout` command. Each command imports what it needs, so that `--help` and mistakes are quick."""

import json
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from leadout.cluster.environment import prepare_environment
from leadout.cluster.render import File, render
from leadout.errors import LeadoutError
from leadout.machine import API_KEY
from leadout.tools.bench.command import bench
from leadout.tools.simulate.command import simulate
from leadout.tools.status import status
from leadout.tools.train.command import train

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def leadout() -> None:
    """An OpenAI-compatible LLM server whose speculative decoding never changes the text."""


@app.command()
def serve(
    config: Annotated[Path | None, typer.Argument(help="A Ray Serve config, or its `args` alone.")] = None,
    model: Annotated[
        str | None, typer.Option(help="A hub name or a folder. Alone, it means no drafter.")
    ] = None,
    draft_model: Annotated[str | None, typer.Option(help="A drafter, of any method.")] = None,
    speculative_config: Annotated[str | None, typer.Option(metavar="JSON", help="Drafter settings.")] = None,
    max_model_len: Annotated[
        int | None, typer.Option(help="The most tokens in a prompt and its reply.")
    ] = None,
    quantization: Annotated[
        str | None, typer.Option(help="int8 or int4: round the target's weights, on a CPU.")
    ] = None,
    host: Annotated[str | None, typer.Option(help="By default 127.0.0.1.")] = None,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="By default 8000.")] = None,
    address: Annotated[str | None, typer.Option(help="Join this Ray cluster, rather than start one.")] = None,
    num_gpus: Annotated[
        int | None, typer.Option(min=0, help="GPUs for the embedded Ray. By default all.")
    ] = None,
    api_key: Annotated[
        str | None, typer.Option(envvar=API_KEY, help="The key that clients must send.")
    ] = None,
) -> None:
    """Serve in the foreground. Flags override the file. With neither, serve the default pair."""
    if address and num_gpus is not None:
        raise LeadoutError("--num-gpus applies only to an embedded Ray, and --address joins another.")
    api_key = _sendable(api_key)
    speculative = _json_object(speculative_config) | _given(model=draft_model)
    args = _given(model=model, max_model_len=max_model_len, quantization=quantization)
    args |= _given(speculative_config=speculative or None)

    if num_gpus == 0:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    prepare_environment(embedded=address is None)
    from leadout.config import Config

    loaded = Config.load(config, args, _given(host=host, port=port))
    from leadout.cluster.foreground import serve_in_foreground

    serve_in_foreground(loaded, address, num_gpus, api_key)


@app.command()
def check(
    config: File,
    num_gpus: Annotated[int | None, typer.Option(min=0, help="The cards that there will be.")] = None,
    gpu_memory: Annotated[
        float | None, typer.Option(min=1, max=1e6, metavar="GIB", help="The memory of each card.")
    ] = None,
    models: Annotated[bool, typer.Option(help="Read their configs and tokenizers, and weigh them.")] = True,
) -> None:
    """Validate a config and estimate its memory, without starting Ray or loading weights."""
    prepare_environment(embedded=False)
    from leadout.cluster.check import check_config

    check_config(config, num_gpus, gpu_memory, models)


@app.command()
def apply(
    config: File,
    address: Annotated[
        str | None, typer.Option(help="A Ray cluster, rather than `leadout serve`'s own.")
    ] = None,
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="That of the server, if not the file's.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Accept an outage without being asked.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would happen.")] = False,
    wait: Annotated[bool, typer.Option(help="Wait until it serves, and go back if it fails.")] = True,
) -> None:
    """Update a running system, saying first what will restart. On an empty cluster, start it."""
    prepare_environment(embedded=address is None)
    from leadout.cluster.apply import Apply
    from leadout.config import Config

    command = Apply(
        address, _sendable(os.environ.get(API_KEY) or None), lambda: yes or _agrees(), dry_run, wait
    )
    command.run(Config.load(config, {}, _given(port=port)))


@app.command()
def selftest(
    only: Annotated[
        str, typer.Option(metavar="TEXT", help="Run only the checks whose names hold this.")
    ] = "",
) -> None:
    """Check the GPU kernels. With a card, also check graphs and speculation on it, and time it."""
    from leadout.engine.selftest.stages import run

    raise typer.Exit(run(only))


app.command()(status)
app.add_typer(render, name="render")
app.command()(bench)
app.command()(simulate)
app.command()(train)


def main() -> None:
    try:
        app()
    except LeadoutError as error:
        sys.exit(f"error: {error}")


def _agrees() -> bool:
    with suppress(typer.Abort):  # there is no one to ask
        return typer.confirm("Go on?")
    return False


def _sendable(key: str | None) -> str | None:
    if key is not None and not re.fullmatch("[!-~]+", key):
        raise LeadoutError("The API key must be printable ASCII with no spaces, as it goes in a header.")
    return key


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _json_object(text: str | None) -> dict[str, Any]:
    try:
        value = json.loads(text or "{}")
    except ValueError as error:
        raise LeadoutError(f"--speculative-config is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise LeadoutError("--speculative-config must be a JSON object.")
    return value
