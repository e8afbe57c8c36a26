"""The options of `leadout train`. What it needs is imported only when it runs."""

import math
import time
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import typer

from leadout.cluster.environment import prepare_environment
from leadout.errors import LeadoutError

Method = Literal["dflash", "eagle3", "medusa", "draft_model"]


class Options(NamedTuple):
    prompts: Path
    out: Path
    seconds: float
    method: Method | None = None
    start: str | None = None
    block_size: int | None = None
    longest: int = 2048
    cache: Path | None = None
    cache_bytes: float = 20e9
    workers: int = 1
    address: str | None = None
    overwrite: bool = False

    @property
    def on_ray(self) -> bool:
        return self.workers > 1 or bool(self.address)


def train(
    prompts: Annotated[Path, typer.Option(help="A Router's recording, or any file that `bench` reads.")],
    out: Annotated[Path, typer.Option(help="The drafter's folder. An interrupted run in it is resumed.")],
    model: Annotated[str | None, typer.Option(help="The target: a hub name or a folder.")] = None,
    config: Annotated[Path | None, typer.Option(help="Take the target and its settings from here.")] = None,
    method: Annotated[Method | None, typer.Option(help="By default dflash, or that of --from.")] = None,
    start: Annotated[str | None, typer.Option("--from", help="A drafter to go on training.")] = None,
    max_minutes: Annotated[float, typer.Option(help="For the whole job.")] = 25,
    block_size: Annotated[int | None, typer.Option(min=1, max=64, help="The guesses to learn.")] = None,
    max_length: Annotated[int, typer.Option(min=4, help="The most tokens in a prompt and reply.")] = 2048,
    cache: Annotated[
        Path | None, typer.Option(help="Keep the features in this file, for other runs.")
    ] = None,
    cache_gb: Annotated[float, typer.Option(help="The most disk that the features may take.")] = 20,
    workers: Annotated[int, typer.Option(min=1, help="Devices to train on, through Ray Train.")] = 1,
    address: Annotated[str | None, typer.Option(help="A Ray cluster for the workers.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the drafter in --out.")] = False,
) -> None:
    """Train a drafter on your own traffic."""
    for name, value in ("--max-minutes", max_minutes), ("--cache-gb", cache_gb):
        if not 0 < value < math.inf:
            raise LeadoutError(f"{name} must be a number above 0, not {value}.")
    if not (model or config):
        raise LeadoutError("Name the target, with --model or --config.")
    if not prompts.is_file():
        raise LeadoutError(f"There is no file {prompts}.")
    began = time.time()
    prepare_environment(embedded=address is None)
    from leadout.config import Config
    from leadout.engine.config import EngineSettings
    from leadout.training.job import Job

    settings = Config.load(config, {"model": model} if model else {}).settings if config else None
    kept = cache and cache.resolve(), cache_gb * 1e9, workers, address, overwrite
    options = Options(prompts, out.resolve(), 60 * max_minutes, method, start, block_size, max_length, *kept)
    try:
        Job(settings or EngineSettings(str(model)), options, began).run()
    except KeyboardInterrupt:
        typer.echo("Interrupted. The same command resumes the run.", err=True)
        raise typer.Exit(130) from None
