"""Renders a file for `ray up`, Ray's cluster launcher: for AWS, for GCP, or for the operator's own hosts."""

import json
import re
import shlex
from dataclasses import dataclass

from leadout.cluster.hardware import DEFAULT_GPU_TYPE, smallest_machine_type
from leadout.cluster.node_pools import (
    IDLE_NODE_TIMEOUT_S,
    MODEL_FOLDER,
    OBJECT_STORE_BYTES,
    SHARED_MEMORY_GIB,
    ClusterPlan,
    NodePool,
)
from leadout.cluster.resources import GPU_TYPE_LABEL
from leadout.config import Tree
from leadout.errors import StartupError

_SECRETS_FILE = "/etc/leadout-secrets.env"
_HOST_SETTINGS_FOLDER = "/etc/leadout"
_HEAD_CORES = 8
_DISK_GB = 500
_DEFAULT_LOCATIONS = {"aws": "us-east-1", "gcp": "us-central1-a"}


@dataclass(frozen=True)
class LauncherOptions:
    """The flags of `leadout render cluster`."""

    provider: str  # aws, gcp or local
    image: str
    machine_image: str
    project: str = ""
    region: str | None = None  # on GCP, a zone
    hosts: tuple[str, ...] = ()  # the first is the head
    ssh_user: str = "ubuntu"
    secret: str | None = None
    model_volume: str | None = None

    def __post_init__(self) -> None:
        if bool(self.hosts) != (self.provider == "local"):
            raise StartupError("--provider local needs a --host for each machine, and a cloud takes none.")
        # The launcher puts these in shell commands, unquoted.
        for word in self.image, self.ssh_user, *self.hosts:
            if not re.fullmatch(r"\w[\w.:/@-]*", word):
                raise StartupError(f"{word!r} is not the name of an image, a user or a host.")
        if self.provider == "gcp" and not re.fullmatch(r".+\d-[a-z]", self.location):
            raise StartupError(f"On GCP, --region takes a zone, such as {_DEFAULT_LOCATIONS['gcp']}.")

    @property
    def location(self) -> str:
        """The AWS region or the GCP zone."""
        return self.region or _DEFAULT_LOCATIONS[self.provider]


def ray_up_file(plan: ClusterPlan, options: LauncherOptions) -> Tree:
    """Build the launcher's file. Its head starts Ray, and then applies the config that the file embeds."""
    if options.provider == "local":
        provider = {"type": "local", "head_ip": options.hosts[0], "worker_ips": list(options.hosts[1:])}
        nodes: Tree = {"provider": provider}
    else:
        nodes = _cloud_nodes(plan, options)

    load_variables = _load_variables_command(options)
    start_ray = f"{load_variables}ray start --object-store-memory={OBJECT_STORE_BYTES}"
    config_json = json.dumps(plan.system.tree).replace("~", r"\u007e")  # the launcher would expand a ~
    print_config = f"printf %s {shlex.quote(config_json)}"
    return {
        "cluster_name": plan.name,
        **nodes,
        "auth": {"ssh_user": options.ssh_user},
        "docker": {
            "image": options.image,
            "container_name": "leadout",
            "run_options": _docker_run_options(plan, options),
        },
        "file_mounts": {_SECRETS_FILE: options.secret} if options.secret else {},
        # Left out, these three would default to installing Ray.
        "setup_commands": [],
        "head_setup_commands": [],
        "worker_setup_commands": [],
        "head_start_ray_commands": [
            "ray stop",
            f"{start_ray} --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml",
            f"{load_variables}{print_config} | leadout apply /dev/stdin --address auto --no-wait",
        ],
        "worker_start_ray_commands": ["ray stop", f"{start_ray} --address=$RAY_HEAD_IP:6379"],
    }


def _docker_run_options(plan: ClusterPlan, options: LauncherOptions) -> list[str]:
    run_options = [
        f"--shm-size={SHARED_MEMORY_GIB}g",
        f"--stop-timeout={plan.grace_period_s}",
        "--ulimit=nofile=65536:65536",
    ]
    for name, value in plan.environment(has_model_volume=bool(options.model_volume)).items():
        run_options.append(f"--env={name}={value}")
    if options.model_volume:
        run_options.append(shlex.quote(f"--volume={options.model_volume}:{MODEL_FOLDER}"))
    if options.provider == "local":
        run_options.append(f"--volume={_HOST_SETTINGS_FOLDER}:{_HOST_SETTINGS_FOLDER}:ro")
    return run_options


def _load_variables_command(options: LauncherOptions) -> str:
    """Return a prefix for shell commands that exports the secrets and the host's own variables."""
    command = ""
    if options.secret:
        command += f"set -a; . {_SECRETS_FILE}; "
    if options.provider == "local":  # the launcher knows only one kind of host, so each describes itself
        node_file = f"{_HOST_SETTINGS_FOLDER}/node.env"
        command += f"set -a; test ! -e {node_file} || . {node_file}; "
    return command


def _cloud_nodes(plan: ClusterPlan, options: LauncherOptions) -> Tree:
    """Return the keys that describe a cloud: the provider, and a node type for the head and for each pool."""
    head_machine = smallest_machine_type(options.provider, "CPU", _HEAD_CORES)
    head = {
        "resources": plan.head_resources,
        "labels": plan.head_labels,
        "node_config": _node_config(options, head_machine.name),
    }
    workers = {pool.name: _worker_node_type(pool, options) for pool in plan.pools}
    return {
        "provider": _cloud_provider(options),
        "max_workers": sum(node_type["max_workers"] for node_type in workers.values()),
        "idle_timeout_minutes": IDLE_NODE_TIMEOUT_S // 60,
        "head_node_type": "head",
        "available_node_types": {"head": head, **workers},
    }


def _cloud_provider(options: LauncherOptions) -> Tree:
    if options.provider == "aws":
        # By default Ray only stops an idle machine, and AWS goes on billing for its disk.
        return {"type": "aws", "region": options.location, "cache_stopped_nodes": False}
    return {
        "type": "gcp",
        "region": options.location.rpartition("-")[0],
        "availability_zone": options.location,
        "project_id": options.project,
    }


def _worker_node_type(pool: NodePool, options: LauncherOptions) -> Tree:
    processor = "CPU" if pool.unit == "CPU" else pool.labels.get(GPU_TYPE_LABEL, DEFAULT_GPU_TYPE)
    machine = smallest_machine_type(options.provider, processor, pool.units_per_replica)
    min_workers, max_workers = pool.node_bounds(machine.size)
    return {
        "min_workers": min_workers,
        "max_workers": max_workers,
        "resources": pool.node_resources(machine.size),
        "labels": pool.labels,
        "node_config": _node_config(options, machine.name),
    }


def _node_config(options: LauncherOptions, machine_type: str) -> Tree:
    """Return the cloud's own description of a machine, which Ray passes on to its API."""
    if options.provider == "aws":
        disk = {"DeviceName": "/dev/sda1", "Ebs": {"VolumeSize": _DISK_GB, "VolumeType": "gp3"}}
        return {"InstanceType": machine_type, "ImageId": options.machine_image, "BlockDeviceMappings": [disk]}

    disk_parameters = {
        "diskSizeGb": _DISK_GB,
        # Compute Engine takes only a URL here. Ray makes one of `machineType`, but not of this.
        "diskType": f"zones/{options.location}/diskTypes/pd-balanced",
        "sourceImage": options.machine_image,
    }
    boot_disk = {"boot": True, "autoDelete": True, "type": "PERSISTENT", "initializeParams": disk_parameters}
    can_migrate = machine_type.startswith("n2")  # a machine with GPUs cannot
    return {
        "machineType": machine_type,
        "disks": [boot_disk],
        "scheduling": {"onHostMaintenance": "MIGRATE" if can_migrate else "TERMINATE"},
    }
