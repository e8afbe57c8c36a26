"""A file for `ray up`: on AWS, on GCP, or on the operator's own hosts."""

import json
import re
import shlex
from dataclasses import dataclass

from leadout.cluster.hardware import USUAL_CARD, smallest_machine
from leadout.cluster.placement import CARD_LABEL
from leadout.cluster.pools import IDLE_NODE_S, MODEL_FOLDER, OBJECT_STORE_BYTES, SHARED_MEMORY_GIB, Fleet
from leadout.config import Tree
from leadout.errors import StartupError

_SECRETS, _HOST_FOLDER = "/etc/leadout-secrets.env", "/etc/leadout"
_HEAD_CORES, _DISK_GB = 8, 500
_USUAL_PLACE = {"aws": "us-east-1", "gcp": "us-central1-a"}


@dataclass(frozen=True)
class Site:
    provider: str
    region: str | None  # on GCP, a zone
    project: str
    machine_image: str
    hosts: list[str]  # the first is the head
    ssh_user: str

    def __post_init__(self) -> None:
        if bool(self.hosts) != (self.provider == "local"):
            raise StartupError("--provider local needs a --host for each machine, and a cloud takes none.")


def launcher_file(fleet: Fleet, site: Site, image: str, secret: str | None, volume: str | None) -> Tree:
    for word in image, site.ssh_user, *site.hosts:  # the launcher puts these in shell commands, unquoted
        if not re.fullmatch(r"\w[\w.:/@-]*", word):
            raise StartupError(f"{word!r} is not the name of an image, a user or a host.")
    environment = fleet.environment | ({"HF_HOME": MODEL_FOLDER} if volume else {})
    options = [f"--shm-size={SHARED_MEMORY_GIB}g", f"--stop-timeout={fleet.grace_s}"]
    options += [
        "--ulimit=nofile=65536:65536",
        *(f"--env={key}={value}" for key, value in environment.items()),
    ]
    options += [shlex.quote(f"--volume={volume}:{MODEL_FOLDER}")] * bool(volume)
    load = f"set -a; . {_SECRETS}; " * bool(secret)
    if site.provider == "local":  # the launcher knows only one kind of host, so each describes itself
        options.append(f"--volume={_HOST_FOLDER}:{_HOST_FOLDER}:ro")
        load += f"set -a; test ! -e {_HOST_FOLDER}/node.env || . {_HOST_FOLDER}/node.env; "
    start = f"{load}ray start --object-store-memory={OBJECT_STORE_BYTES}"
    config = shlex.quote(json.dumps(fleet.config.tree).replace("~", r"\u007e"))  # the launcher expands a ~
    return {
        "cluster_name": fleet.name,
        **(_own_hosts(site) if site.provider == "local" else _cloud(fleet, site)),
        "auth": {"ssh_user": site.ssh_user},
        "docker": {"image": image, "container_name": "leadout", "run_options": options},
        "file_mounts": {_SECRETS: secret} if secret else {},
        # Left out, these would default to installing Ray.
        **{key: [] for key in ("setup_commands", "head_setup_commands", "worker_setup_commands")},
        "head_start_ray_commands": [
            "ray stop",
            f"{start} --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml",
            f"{load}printf %s {config} | leadout apply /dev/stdin --address auto --no-wait",
        ],
        "worker_start_ray_commands": ["ray stop", f"{start} --address=$RAY_HEAD_IP:6379"],
    }


def _own_hosts(site: Site) -> Tree:
    return {"provider": {"type": "local", "head_ip": site.hosts[0], "worker_ips": site.hosts[1:]}}


def _cloud(fleet: Fleet, site: Site) -> Tree:
    head = _node_config(site, smallest_machine(site.provider, "CPU", _HEAD_CORES)[1])
    types: Tree = {
        "head": {"resources": fleet.head_resources, "labels": fleet.head_labels, "node_config": head}
    }
    for pool in fleet.pools:
        kind = "CPU" if pool.unit == "CPU" else pool.labels.get(CARD_LABEL, USUAL_CARD)
        size, machine = smallest_machine(site.provider, kind, pool.per_replica)
        least, most = pool.nodes(size)
        types[pool.name] = {
            "min_workers": least,
            "max_workers": most,
            "resources": pool.resources(size),
            "labels": pool.labels,
            "node_config": _node_config(site, machine),
        }
    place = site.region or _USUAL_PLACE[site.provider]
    provider = {"type": site.provider, "region": place}
    if site.provider == "gcp":
        if not re.fullmatch(r".+\d-[a-z]", place):
            raise StartupError(f"On GCP, --region takes a zone, such as {_USUAL_PLACE['gcp']}.")
        provider |= {"region": place[:-2], "availability_zone": place, "project_id": site.project}
    return {
        "provider": provider,
        "max_workers": sum(each.get("max_workers", 0) for each in types.values()),
        "idle_timeout_minutes": IDLE_NODE_S // 60,
        "head_node_type": "head",
        "available_node_types": types,
    }


def _node_config(site: Site, machine: str) -> Tree:
    image = site.machine_image
    if site.provider == "aws":
        disk = {"DeviceName": "/dev/sda1", "Ebs": {"VolumeSize": _DISK_GB, "VolumeType": "gp3"}}
        return {"InstanceType": machine, "ImageId": image, "BlockDeviceMappings": [disk]}
    contents = {"diskSizeGb": _DISK_GB, "diskType": "pd-balanced", "sourceImage": image}
    return {
        "machineType": machine,
        "disks": [{"boot": True, "autoDelete": True, "type": "PERSISTENT", "initializeParams": contents}],
        "scheduling": {"onHostMaintenance": "MIGRATE" if machine.startswith("n2") else "TERMINATE"},
    }
