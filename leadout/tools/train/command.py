"""The `leadout train` command. Its heavy imports wait until it runs, so that `leadout --help` is quick."""

import math
import time
from pathlib import Path
from typing import Annotated

import typer

from leadout.cluster.environment import prepare_environment
from leadout.errors import LeadoutError
from leadout.training.options import Method, TrainingOptions

EXIT_INTERRUPTED = 130


def train(
    prompts: Annotated[Path, typer.Option(help="A Router's recording, or any file that `bench` reads.")],
    out: Annotated[Path, typer.Option(help="The drafter's folder. An interrupted run in it is resumed.")],
    model: Annotated[str | None, typer.Option(help="The target: a hub name or a folder.")] = None,
    config: Annotated[
        Path | None, typer.Option(help="Take the target, and a drafter to beat, from here.")
    ] = None,
    method: Annotated[Method | None, typer.Option(help="By default dflash, or that of --from.")] = None,
    initial_drafter: Annotated[str | None, typer.Option("--from", help="A drafter to fine-tune.")] = None,
    max_minutes: Annotated[float, typer.Option(help="For the whole job.")] = 25,
    block_size: Annotated[int | None, typer.Option(min=1, max=64, help="Draft tokens to train for.")] = None,
    max_length: Annotated[int, typer.Option(min=4, help="The most tokens in a prompt and reply.")] = 2048,
    cache: Annotated[
        Path | None, typer.Option(help="Keep the feature cache in this file, for other runs.")
    ] = None,
    cache_gb: Annotated[float, typer.Option(help="The most disk that the feature cache may take.")] = 20,
    workers: Annotated[int, typer.Option(min=1, help="Devices to train on, through Ray Train.")] = 1,
    address: Annotated[str | None, typer.Option(help="A Ray cluster for the workers.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the drafter in --out.")] = False,
) -> None:
    """Train a drafter on your own traffic."""
    for flag, value in {"--max-minutes": max_minutes, "--cache-gb": cache_gb}.items():
        if not 0 < value < math.inf:
            raise LeadoutError(f"{flag} must be a number above 0, not {value}.")
    if not (model or config):
        raise LeadoutError("Name the target, with --model or --config.")
    if not prompts.is_file():
        raise LeadoutError(f"There is no file {prompts}.")

    started_at = time.time()
    prepare_environment(embedded=address is None)
    from leadout.config import Config
    from leadout.engine.config import EngineSettings
    from leadout.learning.following import with_current_version
    from leadout.training.job import TrainingJob

    if config:
        overrides = {"model": model} if model else {}
        settings = Config.load(config, overrides).settings
    else:
        settings = EngineSettings(str(model))
    options = TrainingOptions(
        prompts=prompts,
        out=out.resolve(),
        max_seconds=60 * max_minutes,
        method=method,
        initial_drafter=initial_drafter,
        block_size=block_size,
        max_length=max_length,
        cache=cache.resolve() if cache else None,
        cache_bytes=cache_gb * 1e9,
        num_workers=workers,
        overwrite=overwrite,
    )
    ray_workers = None
    try:
        if workers > 1 or address:
            from leadout.tools.train.workers import RayTrainWorkers

            ray_workers = RayTrainWorkers(workers, address)
        TrainingJob(settings, options, started_at, ray_workers, with_current_version).run()
    except KeyboardInterrupt:
        typer.echo("Interrupted. The same command resumes the run.", err=True)
        raise typer.Exit(EXIT_INTERRUPTED) from None
    finally:
        if ray_workers:
            ray_workers.close()
