"""Reads what each replica asks of Ray out of a placed config: GPUs, other resources and node labels."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from leadout.config import Config, Tree

HEAD_RESOURCE = "node:__internal_head__"  # only the head node has it
GPU_TYPE_LABEL = "ray.io/accelerator-type"
MARKER_AMOUNT = 0.001  # of a resource that only selects a node, as Ray itself asks for it

_GPU_TYPE_PREFIX = "accelerator_type:"

Bundle = dict[str, float]  # the resources of one actor, by Ray's names for them


class ReplicaResources(NamedTuple):
    """The resources and the kind of node that one replica of a deployment needs."""

    bundles: list[Bundle]  # one for each tensor-parallel rank
    label_selector: dict[str, str]

    @classmethod
    def from_deployment(cls, deployment: Tree) -> "ReplicaResources":
        options = deployment.get("ray_actor_options", {})
        bundles = deployment.get("placement_group_bundles") or [actor_bundle(options)]
        return cls(bundles, options.get("label_selector") or {})

    @property
    def num_ranks(self) -> int:
        return len(self.bundles)

    @property
    def rank_bundle(self) -> Bundle:
        """The resources of one rank."""
        return self.bundles[0]

    @property
    def gpu_fraction(self) -> float:
        """The fraction of a GPU that each rank reserves: 1 for a whole GPU, and 0 on a CPU."""
        return self.rank_bundle.get("GPU", 0)

    @property
    def node_labels(self) -> dict[str, str]:
        """Labels that a node could carry in order to satisfy this replica's GPU type and selector."""
        labels: dict[str, str] = {}
        for resource in self.rank_bundle:
            if resource.startswith(_GPU_TYPE_PREFIX):
                labels.setdefault(GPU_TYPE_LABEL, resource.removeprefix(_GPU_TYPE_PREFIX))
        for key, selector in self.label_selector.items():
            if selector.startswith("!"):  # a node without the label satisfies it
                continue
            allowed_values = selector.removeprefix("in(").rstrip(")").split(",")
            labels[key] = allowed_values[0].strip()
        return labels

    @property
    def gpu_type(self) -> str | None:
        """Ray's name for the GPU model that it asks for, such as H100."""
        return self.node_labels.get(GPU_TYPE_LABEL)

    def gpus_for(self, num_replicas: int) -> int:
        """Count the whole GPUs that this many replicas occupy when Ray packs their fractions."""
        if not self.gpu_fraction:
            return 0
        ranks_per_gpu = math.floor(1 / self.gpu_fraction)
        return math.ceil(num_replicas * self.num_ranks / ranks_per_gpu)


def actor_bundle(ray_actor_options: Tree) -> Bundle:
    """Convert `ray_actor_options` to the placement group bundle that holds such an actor."""
    amounts = {
        "CPU": ray_actor_options.get("num_cpus"),
        "GPU": ray_actor_options.get("num_gpus"),
        "memory": ray_actor_options.get("memory"),
    }
    gpu_type = ray_actor_options.get("accelerator_type")
    if gpu_type:
        amounts[f"{_GPU_TYPE_PREFIX}{gpu_type}"] = MARKER_AMOUNT
    amounts.update(ray_actor_options.get("resources", {}))
    return {resource: amount for resource, amount in amounts.items() if amount}


def replica_resources(placed: Config) -> dict[str, ReplicaResources]:
    """Return what one replica of each deployment needs, by the deployment's name."""
    return {
        name: ReplicaResources.from_deployment(deployment) for name, deployment in placed.deployments.items()
    }


def gpus_needed(placed: Config, num_replicas: Mapping[str, int] = {}) -> dict[str, int]:
    """Count each deployment's GPUs at `num_replicas`, by default its initial count.

    A Drafter or Trainer that shares a Target's GPU needs none of its own, and is left out.
    """
    needed = {}
    for name, resources in replica_resources(placed).items():
        if name == "Target" or resources.gpu_fraction == 1:
            needed[name] = resources.gpus_for(num_replicas.get(name, placed.initial_replicas(name)))
    return needed


def total_initial_gpus(placed_models: Iterable[Config]) -> int:
    """Count the GPUs that the first replicas of all these models take."""
    return sum(sum(gpus_needed(placed).values()) for placed in placed_models)


def dedicated_gpus(placed: Config, name: str) -> int:
    """Count the whole GPUs that one Drafter or Trainer holds. A shared or absent one holds none."""
    resources = replica_resources(placed).get(name)
    if resources is None or resources.gpu_fraction != 1:
        return 0
    return resources.num_ranks
