"""Plans the nodes that a config needs. Both the `ray up` file and the RayService are rendered from this."""

import math
import re
from collections import Counter
from dataclasses import dataclass, field

from leadout.cluster.environment import NODE_ENVIRONMENT
from leadout.cluster.placement import place
from leadout.cluster.resources import HEAD_RESOURCE, replica_resources
from leadout.config import Config
from leadout.errors import StartupError
from leadout.machine import API_KEY

MODEL_FOLDER = "/models"
SHARED_MEMORY_GIB = 8  # for Ray's object store and for NCCL
OBJECT_STORE_BYTES = 1 << 30
IDLE_NODE_TIMEOUT_S = 300

# Ray waits this much longer than the replicas may drain, and the container as much longer again.
_SHUTDOWN_MARGIN_S = 15
_MAX_NAME_LENGTH = 40


@dataclass
class NodePool:
    """A group of identical worker nodes. Its sizes are in units, which are GPUs, or on a CPU cores."""

    name: str
    unit: str  # "GPU" or "CPU"
    labels: dict[str, str]
    resources_per_unit: Counter[str] = field(default_factory=Counter)
    units_per_replica: int = 0  # of the largest replica, which must fit on one node
    min_units: int = 0
    max_units: int = 0

    def node_bounds(self, units_per_node: int) -> tuple[int, int]:
        """Return the least and the most nodes of this size that the pool needs."""
        usable_units = units_per_node - units_per_node % self.units_per_replica
        return math.ceil(self.min_units / usable_units), math.ceil(self.max_units / usable_units)

    def node_resources(self, units_per_node: int) -> dict[str, int]:
        """Return the Ray resources that a node of this size must declare."""
        resources = {
            resource: math.ceil(amount * units_per_node)
            for resource, amount in self.resources_per_unit.items()
        }
        resources[self.unit] = units_per_node
        return resources


class ClusterPlan:
    """A config placed for a cluster that does not exist yet, with the head and the workers that it needs."""

    def __init__(self, config: Config, grace_period_s: int | None = None) -> None:
        """Place a config, and plan its nodes.

        `grace_period_s` is how long a container gets to stop. By default it follows the drain limit.
        """
        _refuse_secrets(config)
        self.config = place(config, config.max_gpus or 1)
        self.config.http_options["host"] = "0.0.0.0"
        self.name = _cluster_name(self.config)
        self.grace_period_s = _grace_period_s(self.config, grace_period_s)
        self.head_labels = replica_resources(self.config)["Router"].node_labels
        self.head_resources = _head_resources(self.config)
        self.pools = _worker_pools(self.config)

    def environment(self, has_model_volume: bool) -> dict[str, str]:
        """Return the environment variables of every node's container."""
        environment = dict(NODE_ENVIRONMENT)
        environment["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"] = str(self.grace_period_s - _SHUTDOWN_MARGIN_S)
        if has_model_volume:
            environment["HF_HOME"] = MODEL_FOLDER
        return environment


def _refuse_secrets(config: Config) -> None:
    for name in API_KEY, "HF_TOKEN":
        if f"'{name}':" in str(config.tree):
            raise StartupError(f"runtime_env sets {name}, which would be printed. Use --secret instead.")


def _cluster_name(config: Config) -> str:
    """Turn the application's name into one that Kubernetes and the clouds accept."""
    name = re.sub("[^a-z0-9]+", "-", config.application["name"].lower())
    name = name[:_MAX_NAME_LENGTH].strip("-")
    if not name[:1].isalpha():
        raise StartupError("The application's name must start with a to z, as it names the cluster.")
    return name


def _grace_period_s(config: Config, requested_s: int | None) -> int:
    deployments = config.deployments.values()
    drain_limit_s = max(deployment.get("graceful_shutdown_timeout_s", 0) for deployment in deployments)
    needed_s = math.ceil(drain_limit_s) + 2 * _SHUTDOWN_MARGIN_S
    if requested_s is None:
        return needed_s
    if requested_s < needed_s:
        raise StartupError(
            f"--grace-period is {requested_s}, but a drain limit of {drain_limit_s:g} s needs {needed_s}."
        )
    return requested_s


def _head_resources(placed: Config) -> dict[str, int]:
    """Return Ray resources that hold the Routers and nothing more, which keeps other work off the head."""
    num_routers = 2 * placed.max_replicas("Router")  # old and new ones overlap in a restart
    resources = {"CPU": 0, "GPU": 0}
    for resource, amount in replica_resources(placed)["Router"].rank_bundle.items():
        if resource != HEAD_RESOURCE:
            resources[resource] = math.ceil(amount * num_routers)
    return resources


def _worker_pools(placed: Config) -> list[NodePool]:
    """Return a pool for the Targets, and another for the Drafters if they need a different kind of node."""
    unit = "GPU" if placed.device == "gpu" else "CPU"
    resources = replica_resources(placed)
    target_pool = NodePool("target", unit, resources["Target"].node_labels)
    _add_resources(target_pool, placed, "Target")
    _add_capacity(target_pool, placed, "Target")

    drafter = resources.get("Drafter")
    if drafter is None:
        return [target_pool]
    if 0 < drafter.gpu_fraction < 1:  # it shares the Targets' GPUs, so it needs no more of them
        _add_resources(target_pool, placed, "Drafter")
        return [target_pool]

    pools = [target_pool]
    if drafter.node_labels != target_pool.labels:
        pools.append(NodePool("drafter", unit, drafter.node_labels))
    _add_resources(pools[-1], placed, "Drafter")
    _add_capacity(pools[-1], placed, "Drafter")
    return pools


def _units_per_rank(pool: NodePool, placed: Config, name: str) -> int:
    if not placed.deployments[name]["ray_actor_options"][f"num_{pool.unit.lower()}s"]:
        raise StartupError(f"With device: cpu, {name}.ray_actor_options.num_cpus must size the nodes.")
    return math.ceil(replica_resources(placed)[name].rank_bundle[pool.unit])


def _add_resources(pool: NodePool, placed: Config, name: str) -> None:
    """Make the pool's nodes declare the resources that a deployment's ranks ask for."""
    units_per_rank = _units_per_rank(pool, placed, name)
    bundle = replica_resources(placed)[name].rank_bundle
    pool.resources_per_unit.update({resource: amount / units_per_rank for resource, amount in bundle.items()})


def _add_capacity(pool: NodePool, placed: Config, name: str) -> None:
    """Raise the pool's bounds by a deployment's replicas, within `max_gpus`, and by its surge beyond that."""
    deployment = placed.deployments[name]
    units_per_replica = _units_per_rank(pool, placed, name) * replica_resources(placed)[name].num_ranks
    min_replicas = deployment.get("autoscaling_config", {}).get("min_replicas", placed.initial_replicas(name))
    max_replicas = placed.max_replicas(name)
    surge_replicas = math.ceil(max_replicas * deployment.get("max_surge_percent", 0) / 100)

    pool.units_per_replica = max(pool.units_per_replica, units_per_replica)
    pool.min_units += units_per_replica * min_replicas
    max_units = pool.max_units + units_per_replica * max_replicas
    if placed.max_gpus:
        max_units = min(max_units, int(placed.max_gpus))
    pool.max_units = max(pool.min_units, max_units) + units_per_replica * surge_replicas
