"""`leadout render`: prints a file that launches a config on a cluster."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
import yaml

from leadout.cluster.environment import prepare_environment
from leadout.cluster.progress import warn
from leadout.machine import API_KEY

render = typer.Typer(no_args_is_help=True, help="Print a file that launches a config on a cluster.")

UNSET = "CHANGE-ME"
File = Annotated[Path, typer.Argument(help="A Ray Serve config, or its `args` alone.")]
Image = Annotated[str, typer.Option(help="Built from the Dockerfile, in a registry that the nodes can read.")]


class Provider(StrEnum):
    aws = "aws"
    gcp = "gcp"
    local = "local"


@render.command()
def cluster(
    config: File,
    provider: Annotated[Provider, typer.Option(help="`local` means your own hosts.")] = Provider.aws,
    image: Image = UNSET,
    secret: Annotated[
        str | None, typer.Option(help=f"A file here, with the lines HF_TOKEN=... and {API_KEY}=...")
    ] = None,
    model_volume: Annotated[str | None, typer.Option(help="A folder on each host, to hold models.")] = None,
    machine_image: Annotated[str, typer.Option(help="With Docker and NVIDIA's driver and toolkit.")] = UNSET,
    region: Annotated[str | None, typer.Option(help="An AWS region, or a GCP zone.")] = None,
    project: Annotated[str, typer.Option(help="The GCP project.")] = UNSET,
    host: Annotated[
        list[str] | None, typer.Option(help="Once for each of your hosts, the head first.")
    ] = None,
    ssh_user: Annotated[str, typer.Option(help="On every node.")] = "ubuntu",
) -> None:
    """A file for `ray up`."""
    fleet = _fleet(config)
    from leadout.cluster.launcher import Site, launcher_file

    site = Site(provider.value, region, project, machine_image, host or [], ssh_user)
    _print(launcher_file(fleet, site, image, secret, model_volume), secret)


@render.command()
def kuberay(
    config: File,
    image: Image = UNSET,
    secret: Annotated[str | None, typer.Option(help=f"A Secret with HF_TOKEN, {API_KEY} or both.")] = None,
    model_volume: Annotated[str | None, typer.Option(help="A PersistentVolumeClaim, to hold models.")] = None,
) -> None:
    """A RayService."""
    fleet = _fleet(config)
    from leadout.cluster.kuberay import ray_service

    _print(ray_service(fleet, image, secret, model_volume), secret)


def _fleet(path: Path) -> Any:
    prepare_environment(embedded=False)
    from leadout.cluster.pools import Fleet
    from leadout.config import Config

    return Fleet(Config.load(path))


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def _print(tree: dict[str, Any], secret: str | None) -> None:
    print(text := yaml.dump(tree, Dumper=_Dumper, sort_keys=False, width=110), end="")
    if UNSET in text:
        warn(f"Replace each {UNSET}, or give the options that --help lists.")
    if not secret:
        warn(f"This listens on 0.0.0.0 with no API key. Put {API_KEY} in a --secret.")
