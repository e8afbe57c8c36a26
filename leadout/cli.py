"""The `leadout` command. Each command imports what it needs, so that `--help` and mistakes are quick."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from leadout.bench.command import bench
from leadout.cluster.environment import prepare_environment
from leadout.errors import LeadoutError
from leadout.simulate.command import simulate
from leadout.status import status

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
    draft_model: Annotated[str | None, typer.Option(help="A smaller model with the same tokenizer.")] = None,
    speculative_config: Annotated[str | None, typer.Option(metavar="JSON", help="Drafter settings.")] = None,
    max_model_len: Annotated[
        int | None, typer.Option(help="The most tokens in a prompt and its reply.")
    ] = None,
    host: Annotated[str | None, typer.Option(help="By default 127.0.0.1.")] = None,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="By default 8000.")] = None,
    address: Annotated[str | None, typer.Option(help="Join this Ray cluster, rather than start one.")] = None,
    num_gpus: Annotated[
        int | None, typer.Option(min=0, help="GPUs for the embedded Ray. By default all.")
    ] = None,
) -> None:
    """Serve in the foreground. Flags override the file. With neither, serve the default pair."""
    if address and num_gpus is not None:
        raise LeadoutError("--num-gpus applies only to an embedded Ray, and --address joins another.")
    speculative = _json_object(speculative_config) | _given(model=draft_model)
    if draft_model:
        speculative.setdefault("method", "draft_model")
    args = _given(model=model, max_model_len=max_model_len, speculative_config=speculative or None)

    if num_gpus == 0:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    prepare_environment(embedded=address is None)
    from leadout.config import Config

    loaded = Config.load(config, args, _given(host=host, port=port))
    from leadout.cluster.foreground import serve_in_foreground

    serve_in_foreground(loaded, address, num_gpus)


app.command()(status)
app.command()(bench)
app.command()(simulate)


def main() -> None:
    try:
        app()
    except LeadoutError as error:
        sys.exit(f"error: {error}")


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
