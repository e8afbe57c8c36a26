"""`leadout render`: prints a file that launches a config on a cluster."""

from enum import StrEnum
from typing import Annotated, Any

import typer
import yaml

from leadout.cluster.environment import prepare_environment
from leadout.cluster.flags import ConfigSource, VllmStyleCommand, takes_config
from leadout.cluster.progress import warn
from leadout.machine import API_KEY

render = typer.Typer(no_args_is_help=True, help="Print a file that launches a config on a cluster.")

_PLACEHOLDER = "CHANGE-ME"

Image = Annotated[str, typer.Option(help="Built from the Dockerfile, in a registry that the nodes can read.")]
GracePeriod = Annotated[
    int | None,
    typer.Option(metavar="SECONDS", help="For a container to stop. By default it follows the drain limit."),
]


class Provider(StrEnum):
    aws = "aws"
    gcp = "gcp"
    local = "local"


@render.command(cls=VllmStyleCommand)
@takes_config(required=True)
def cluster(
    source: ConfigSource,
    provider: Annotated[Provider, typer.Option(help="`local` means your own hosts.")] = Provider.aws,
    image: Image = _PLACEHOLDER,
    secret: Annotated[
        str | None, typer.Option(help=f"A file here, with the lines HF_TOKEN=... and {API_KEY}=...")
    ] = None,
    model_volume: Annotated[str | None, typer.Option(help="A folder on each host, to hold models.")] = None,
    grace_period: GracePeriod = None,
    machine_image: Annotated[
        str, typer.Option(help="With Docker and NVIDIA's driver and toolkit.")
    ] = _PLACEHOLDER,
    region: Annotated[str | None, typer.Option(help="An AWS region, or a GCP zone.")] = None,
    project: Annotated[str, typer.Option(help="The GCP project.")] = _PLACEHOLDER,
    host: Annotated[
        list[str] | None, typer.Option(help="Once for each of your hosts, the head first.")
    ] = None,
    ssh_user: Annotated[str, typer.Option(help="The login on every node.")] = "ubuntu",
) -> None:
    """Print a file for `ray up`."""
    prepare_environment(embedded=False)

    from leadout.cluster.node_pools import ClusterPlan
    from leadout.cluster.ray_up import LauncherOptions, ray_up_file

    plan = ClusterPlan(source.load(), grace_period)
    options = LauncherOptions(
        provider=provider.value,
        image=image,
        machine_image=machine_image,
        project=project,
        region=region,
        hosts=tuple(host or ()),
        ssh_user=ssh_user,
        secret=secret,
        model_volume=model_volume,
    )
    _print_documents([ray_up_file(plan, options)], has_secret=bool(secret))


@render.command(cls=VllmStyleCommand)
@takes_config(required=True)
def kuberay(
    source: ConfigSource,
    image: Image = _PLACEHOLDER,
    secret: Annotated[str | None, typer.Option(help=f"A Secret with HF_TOKEN, {API_KEY} or both.")] = None,
    model_volume: Annotated[str | None, typer.Option(help="A PersistentVolumeClaim, to hold models.")] = None,
    grace_period: GracePeriod = None,
    namespace: Annotated[str | None, typer.Option(help="By default kubectl's.")] = None,
    image_pull_secret: Annotated[
        list[str] | None, typer.Option(help="A Secret for the image's registry; repeat for more.")
    ] = None,
    service_account: Annotated[str | None, typer.Option(help="An existing one, for every pod.")] = None,
    head_cpus: Annotated[int, typer.Option(min=1, help="The head pod's cores.")] = 4,
    head_memory: Annotated[int, typer.Option(min=2, metavar="GIB", help="The head pod's memory.")] = 24,
    worker_cpus: Annotated[int, typer.Option(min=1, help="A worker pod's cores, for each GPU.")] = 4,
    worker_memory: Annotated[
        int, typer.Option(min=2, metavar="GIB", help="A worker pod's memory, for each GPU.")
    ] = 24,
    api_key_secret: Annotated[
        str | None, typer.Option(help="A Secret whose keys.yaml is a file of named API keys.")
    ] = None,
    redis_address: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="A Redis, which turns GCS fault tolerance on.")
    ] = None,
    redis_secret: Annotated[str | None, typer.Option(help="A Secret with that Redis's `password`.")] = None,
    with_pod_monitor: Annotated[
        bool, typer.Option("--pod-monitor", help="Add a PodMonitor for the Prometheus Operator.")
    ] = False,
) -> None:
    """Print a RayService for KubeRay."""
    prepare_environment(embedded=False)

    from leadout.cluster.kuberay import (
        KubeRayOptions,
        PodSize,
        pod_monitor,
        ray_service,
        router_disruption_budget,
    )
    from leadout.cluster.node_pools import ClusterPlan

    plan = ClusterPlan(source.load(), grace_period, routers_on_workers=True)
    options = KubeRayOptions(
        image=image,
        head_size=PodSize(head_cpus, head_memory),
        worker_size=PodSize(worker_cpus, worker_memory),
        secret=secret,
        model_volume=model_volume,
        namespace=namespace,
        image_pull_secrets=tuple(image_pull_secret or ()),
        service_account=service_account,
        api_key_secret=api_key_secret,
        redis_address=redis_address,
        redis_secret=redis_secret,
    )
    documents = [ray_service(plan, options)]
    if plan.has_router_nodes:
        documents.append(router_disruption_budget(plan, options))
    if with_pod_monitor:
        documents.append(pod_monitor(plan, options))
    _print_documents(documents, has_secret=bool(secret or api_key_secret))

    remedies = []
    if sum(pool.holds_routers for pool in plan.pools) < len(plan.system.models):
        remedies.append("give the Router 2 replicas or more")
    if not redis_address:
        remedies.append("pass --redis-address")
    if remedies:
        warn(f"Losing the head pod stops this service. To survive that, {' and '.join(remedies)}.")


class _ReadableDumper(yaml.SafeDumper):
    """A YAML dumper that writes no anchors, and writes text of several lines as a block."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        if "\n" in value:
            style = "|"
        return super().represent_scalar(tag, value, style)


def _print_documents(documents: list[dict[str, Any]], has_secret: bool) -> None:
    """Print YAML documents, and warn of what the operator must still supply."""
    text = yaml.dump_all(documents, Dumper=_ReadableDumper, sort_keys=False, width=110)
    print(text, end="")
    if _PLACEHOLDER in text:
        warn(f"Replace each {_PLACEHOLDER}, or give the options that --help lists.")
    if not has_secret:
        warn(f"This listens on 0.0.0.0 with no API key. Put {API_KEY} in a --secret.")
