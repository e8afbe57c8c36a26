"""The `leadout` command. Each subcommand imports what it needs, so that `--help` and mistakes are quick."""

import os
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from leadout.cluster.environment import prepare_environment
from leadout.cluster.flags import ConfigSource, VllmStyleCommand, takes_config
from leadout.cluster.imports import importing_without_gc
from leadout.cluster.key_flags import ApiKeyFileFlag, ApiKeyFlags, GivenKeys
from leadout.cluster.progress import Progress
from leadout.cluster.render import render
from leadout.engine.selftest import command as selftest_command
from leadout.errors import LeadoutError
from leadout.tools.bench.command import bench
from leadout.tools.simulate.command import simulate
from leadout.tools.status import status
from leadout.tools.train.command import train

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _print_version(requested: bool) -> None:
    if requested:
        print(version("leadout"))
        raise typer.Exit


@app.callback()
def leadout(
    show_version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """An OpenAI-compatible LLM server whose speculative decoding never changes the text."""


@app.command(cls=VllmStyleCommand)
@takes_config(required=False)
def serve(
    source: ConfigSource,
    host: Annotated[str | None, typer.Option(help="By default 127.0.0.1.")] = None,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="By default 8000.")] = None,
    address: Annotated[str | None, typer.Option(help="Join this Ray cluster, rather than start one.")] = None,
    num_gpus: Annotated[
        int | None, typer.Option(min=0, help="GPUs for the embedded Ray. By default all.")
    ] = None,
    api_key: ApiKeyFlags = None,
    api_key_file: ApiKeyFileFlag = None,
    enable_auto_tool_choice: Annotated[
        bool, typer.Option("--enable-auto-tool-choice", help="As in vLLM. Here it is always on.")
    ] = False,
) -> None:
    """Serve a config or a model in the foreground. With neither, serve the default target and drafter."""
    if address and num_gpus is not None:
        raise LeadoutError("--num-gpus applies only to an embedded Ray, and --address joins another.")
    progress = Progress()  # here, so that the time which it reports includes the imports
    api_keys = GivenKeys.from_command_line(api_key, api_key_file)
    if num_gpus == 0:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    prepare_environment(embedded=not address)
    with importing_without_gc():
        system = source.load(host, port)

        from leadout.cluster.foreground import serve_in_foreground

    serve_in_foreground(system, address, num_gpus, api_keys.source, progress)


@app.command(cls=VllmStyleCommand)
@takes_config(required=True)
def check(
    source: ConfigSource,
    num_gpus: Annotated[int | None, typer.Option(min=0, help="The GPUs that there will be.")] = None,
    gpu_memory: Annotated[
        float | None, typer.Option(min=1, max=1e6, metavar="GIB", help="The memory of each GPU.")
    ] = None,
    models: Annotated[
        bool, typer.Option(help="Read the models' configs and tokenizers, and estimate their memory.")
    ] = True,
) -> None:
    """Validate a config and estimate its memory, without starting Ray or loading weights."""
    prepare_environment(embedded=False)

    from leadout.cluster.check import check_config

    check_config(source, num_gpus, gpu_memory, read_models=models)


@app.command(cls=VllmStyleCommand)
@takes_config(required=True)
def apply(
    source: ConfigSource,
    address: Annotated[
        str | None, typer.Option(help="A Ray cluster, rather than `leadout serve`'s own.")
    ] = None,
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="The server's port, if it is not the file's.")
    ] = None,
    api_key: ApiKeyFlags = None,
    api_key_file: ApiKeyFileFlag = None,
    yes: Annotated[
        bool, typer.Option("--yes", "-y", help="Accept an outage or a revoked key without being asked.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would happen.")] = False,
    wait: Annotated[bool, typer.Option(help="Wait until it serves, and go back if it fails.")] = True,
) -> None:
    """Update a running system, saying first what will restart. On an empty cluster, start it."""
    api_keys = GivenKeys.from_command_line(api_key, api_key_file)
    prepare_environment(embedded=address is None)
    system = source.load(port=port)

    from leadout.cluster.apply import ApplyCommand

    command = ApplyCommand(address, api_keys, lambda: yes or _confirm(), dry_run, wait)
    command.run(system)


@app.command()
def stop(
    names: Annotated[
        list[str] | None, typer.Argument(help="The applications to remove. By default all of leadout's.")
    ] = None,
    address: Annotated[
        str | None, typer.Option(help="A Ray cluster, rather than `leadout serve`'s own.")
    ] = None,
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port of the `leadout serve`.")] = 8000,
    wait: Annotated[bool, typer.Option(help="Wait until the running replies have drained.")] = True,
) -> None:
    """Drain and remove leadout's applications. Any others, and the cluster itself, keep running."""
    prepare_environment(embedded=address is None)

    from leadout.cluster.stop import stop_models

    stop_models(names or [], address, port, wait)


@app.command()
def selftest(
    only: Annotated[
        str, typer.Option(metavar="TEXT", help="Run only the checks whose names hold this.")
    ] = "",
    part: Annotated[
        list[str] | None,
        typer.Option(
            metavar="|".join(selftest_command.PARTS), help="Run only this part. Repeat it for more."
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            metavar="FOLDER", help="Where to add the results. By default ~/.cache/leadout/selftest."
        ),
    ] = None,
) -> None:
    """Check and time the GPU path. Without a GPU, run it at tiny sizes in Triton's interpreter."""
    raise typer.Exit(selftest_command.run(only, part or (), output))


app.command()(status)
app.add_typer(render, name="render")
app.command()(bench)
app.command()(simulate)
app.command()(train)


def main() -> None:
    """Run the command line. An error that is meant for the user is printed with no traceback."""
    try:
        app()
    except LeadoutError as error:
        sys.exit(f"error: {error}")


def _confirm() -> bool:
    try:
        return typer.confirm("Go on?")
    except typer.Abort:  # there is no one to ask
        return False
