"""Checks a config against a running cluster, because Serve would wait for ever for a missing node or GPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray._private.state import available_resources_per_node
from ray._raylet import node_labels_match_selector  # type: ignore[attr-defined]

from leadout.cluster.placement import place, requested_device
from leadout.cluster.resources import (
    HEAD_RESOURCE,
    ReplicaResources,
    dedicated_gpus,
    gpus_needed,
    replica_resources,
    total_initial_gpus,
)
from leadout.config import Config, SystemConfig
from leadout.errors import StartupError

Node = dict[str, Any]  # as `ray.nodes()` lists it


@dataclass(frozen=True)
class Cluster:
    """A snapshot of the live nodes of a Ray cluster."""

    nodes: list[Node]
    gpus_of_others: int = 0  # that the config's other models take, when one is being placed

    @classmethod
    def current(cls) -> "Cluster":
        """Return the cluster that this process is connected to. With no connection it has no nodes."""
        if not ray.is_initialized():
            return cls([])
        return cls([node for node in ray.nodes() if node["Alive"]])

    @property
    def can_add_nodes(self) -> bool:
        """Whether a node autoscaler runs. Only `ray up` and KubeRay put their nodes in groups."""
        return any("ray.io/node-group" in node["Labels"] for node in self.nodes)

    @property
    def num_gpus(self) -> int:
        return _count_gpus(self.nodes)

    @property
    def head_ip(self) -> str:
        return next(node["NodeManagerAddress"] for node in self.nodes if HEAD_RESOURCE in node["Resources"])

    def place(self, config: Config, *, may_inline: bool = True) -> Config:
        """Place a config on this cluster, and refuse it if its initial replicas could never all start."""
        if self.can_add_nodes and not self.num_gpus and not requested_device(config):
            raise StartupError(
                "The cluster has no GPU, but it may add nodes. Set `device: gpu` or `device: cpu` in args."
            )
        num_gpus = gpus_left(self.num_gpus, self.gpus_of_others)
        placed = place(config, num_gpus, len(self.nodes), may_inline=may_inline)
        if not self.can_add_nodes:
            for name in placed.deployments:
                self._require_nodes_for(placed, name)
            require_gpus(placed, self.num_gpus, self.gpus_of_others)
        return placed

    def place_system(self, system: SystemConfig) -> SystemConfig:
        """Place all of a config's models on this cluster, and refuse it if they do not fit together."""

        def place_one(config: Config, gpus_of_others: int) -> Config:
            return replace(self, gpus_of_others=gpus_of_others).place(config)

        return system.with_models(place_together(system.models, self.num_gpus, place_one))

    def free_units(self, resources: ReplicaResources, resource: str) -> int:
        """Count the whole unused units of one resource, on the nodes that could run such a replica."""
        free_by_node = available_resources_per_node()
        total = 0
        for node in self._eligible_nodes(resources):
            total += int(free_by_node.get(node["NodeID"], {}).get(resource, 0))
        return total

    def _require_nodes_for(self, placed: Config, name: str) -> None:
        """Raise unless some nodes match a deployment's options and have room for its initial replicas."""
        resources = replica_resources(placed)[name]
        for resource, amount in resources.rank_bundle.items():
            if resource == "GPU":
                continue
            wanted = amount * resources.num_ranks * placed.initial_replicas(name)
            available = sum(node["Resources"].get(resource, 0) for node in self.nodes)
            if wanted > available:
                raise StartupError(
                    f"The {name} needs {wanted:g} of {resource}, and the cluster has {available:g}. "
                    "Change its ray_actor_options."
                )

        if placed.deployments[name]["ray_actor_options"].get("fallback_strategy"):
            nodes = self._eligible_nodes(resources._replace(label_selector={}))
        else:
            nodes = self._eligible_nodes(resources)
        if not nodes:
            wanted_node = resources.rank_bundle | resources.label_selector
            raise StartupError(f"No node has {wanted_node}, as {name}.ray_actor_options asks.")

        per_node = placed.deployments[name].get("max_replicas_per_node")
        if per_node and per_node * len(nodes) < placed.initial_replicas(name):
            raise StartupError(
                f"{name}.max_replicas_per_node is {per_node}, so {len(nodes)} nodes cannot hold "
                f"{placed.initial_replicas(name)} replicas."
            )

        # A shortage in the whole cluster is left to `require_gpus`, which counts all deployments together.
        needed = gpus_needed(placed).get(name, 0)
        eligible = _count_gpus(nodes)
        if eligible < min(needed, self.num_gpus):
            raise _too_few_gpus(placed, {name: needed}, eligible, " on the nodes that it chooses")

    def _eligible_nodes(self, resources: ReplicaResources) -> list[Node]:
        """Return the nodes whose labels and resources, GPUs aside, suit one rank of a replica."""
        wanted = {resource: amount for resource, amount in resources.rank_bundle.items() if resource != "GPU"}
        eligible = []
        for node in self.nodes:
            has_resources = all(node["Resources"].get(key, 0) >= amount for key, amount in wanted.items())
            if has_resources and node_labels_match_selector(node["Labels"], resources.label_selector):
                eligible.append(node)
        return eligible


def place_together(
    models: Sequence[Config], num_gpus: int, place_one: Callable[[Config, int], Config]
) -> list[Config]:
    """Place each model with `place_one`, which is also told how many GPUs the others take.

    Those that are still to be placed count with their fewest, so a spare GPU goes to the first that wants it.
    """
    placed: list[Config] = []
    for index, model in enumerate(models):
        later = [place(other, min(num_gpus, 1)) for other in models[index + 1 :]]
        placed.append(place_one(model, total_initial_gpus(placed + later)))
    return placed


def gpus_left(num_gpus: int, gpus_of_others: int) -> int:
    """Return the GPUs to place a model for. If others take them all, it must not slip onto the CPU."""
    if not num_gpus:
        return 0
    return max(num_gpus - gpus_of_others, 1)


def require_gpus(placed: Config, num_gpus: int, gpus_of_others: int = 0) -> None:
    """Raise if the initial replicas of all deployments need more GPUs than the other models leave."""
    needed = gpus_needed(placed)
    available = max(num_gpus - gpus_of_others, 0)
    if sum(needed.values()) > available:
        where = f" left for {placed.name} beside the other models" if gpus_of_others else ""
        raise _too_few_gpus(placed, needed, available, where)


def _count_gpus(nodes: list[Node]) -> int:
    return int(sum(node["Resources"].get("GPU", 0) for node in nodes))


def _too_few_gpus(placed: Config, needed: dict[str, int], available: int, where: str = "") -> StartupError:
    """Build the error for a shortage of GPUs, with the remedies that apply to this config."""
    drafter_gpus = dedicated_gpus(placed, "Drafter")
    reducible = []
    if any(placed.initial_replicas(name) > 1 for name in needed):
        reducible.append("the replica counts")
    if placed.settings.tensor_parallel_size > 1:
        reducible.append("tensor_parallel_size")
    if drafter_gpus > 1:
        reducible.append("draft_tensor_parallel_size")

    remedies = []
    if reducible:
        remedies.append(f"lower {' or '.join(reducible)}")
    if drafter_gpus == 1:
        remedies.append("set placement: shared")
    if needed.get("Trainer"):
        remedies.append("let the Trainer share a GPU, by leaving num_gpus out")
    remedies.append("add GPUs" if available or where else "set device: cpu")

    breakdown = " and ".join(f"{count} for the {name}" for name, count in needed.items() if count)
    return StartupError(
        f"The replicas need {sum(needed.values())} GPUs, and there are {available}{where}. "
        f"They need {breakdown}: {', or '.join(remedies)}."
    )
