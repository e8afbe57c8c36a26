"""Plans the nodes that a config needs. Both the `ray up` file and the RayService are rendered from this."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from leadout.api.key_source import API_KEYS
from leadout.cluster.environment import NODE_ENVIRONMENT
from leadout.cluster.placement import place, routers_may_spread
from leadout.cluster.resources import HEAD_RESOURCE, replica_resources
from leadout.config import Config, SystemConfig
from leadout.errors import StartupError
from leadout.machine import API_KEY

MODEL_FOLDER = "/models"
SHARED_MEMORY_GIB = 8  # for Ray's object store and for NCCL
OBJECT_STORE_BYTES = 1 << 30
IDLE_NODE_TIMEOUT_S = 300

# Ray waits this much longer than the replicas may drain, and the container as much longer again.
_SHUTDOWN_MARGIN_S = 15
_MAX_NAME_LENGTH = 40
_ROUTER_RESOURCE = "leadout-router"
_OTHER_NODE_CORES = 4
_MAX_OTHER_NODES = 8


@dataclass
class NodePool:
    """A group of identical worker nodes. Its sizes are in units, which are GPUs, cores or Routers."""

    name: str
    unit: str  # Ray's name for the resource
    labels: dict[str, str]
    resources_per_unit: Counter[str] = field(default_factory=Counter)
    units_per_replica: int = 0  # of the largest replica, which must fit on one node
    min_units: int = 0
    max_units: int = 0
    surge_units: int = 0  # of `max_units`, which a rolling restart may take beyond `max_gpus`

    @property
    def holds_routers(self) -> bool:
        return self.unit == _ROUTER_RESOURCE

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

    def __init__(
        self, system: SystemConfig, grace_period_s: int | None = None, routers_on_workers: bool = False
    ) -> None:
        """Place a config, and plan its nodes.

        `grace_period_s` is how long a container gets to stop. By default it follows the drain limit. With
        `routers_on_workers`, each Router of a model that has several gets a worker node to itself.
        """
        _refuse_secrets(system)
        self.head_labels: dict[str, str] = {}
        self.head_resources = {"CPU": 0, "GPU": 0}
        self.pools: list[NodePool] = []
        models = []
        for model in system.models:
            # A lone model's pools have no prefix, since a new name would make KubeRay build a new cluster.
            prefix = f"{_cluster_name(model)}-" if len(system.models) > 1 else ""
            models.append(self._add_model(model, prefix, routers_on_workers and routers_may_spread(model)))
        if system.other_applications:
            self.pools.append(_pool_for_other_applications())
        for name, count in Counter(pool.name for pool in self.pools).items():
            if count > 1:
                raise StartupError(f"Two applications would both name their nodes {name}. Rename one.")

        self.system = system.with_models(models)
        self.system.set_option("http_options", system.http_options | {"host": "0.0.0.0"})
        self.name = _cluster_name(models[0])
        self.grace_period_s = _grace_period_s(models, grace_period_s)

    @property
    def has_router_nodes(self) -> bool:
        return any(pool.holds_routers for pool in self.pools)

    def environment(self, has_model_volume: bool) -> dict[str, str]:
        """Return the environment variables of every node's container."""
        environment = dict(NODE_ENVIRONMENT)
        environment["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"] = str(self.grace_period_s - _SHUTDOWN_MARGIN_S)
        if has_model_volume:
            environment["HF_HOME"] = MODEL_FOLDER
        return environment

    def _add_model(self, config: Config, prefix: str, routers_on_workers: bool) -> Config:
        """Place one model, add the nodes that it needs, and return the placed config."""
        if routers_on_workers:
            config = _with_routers_on_workers(config)
        placed = place(config, config.max_gpus or 1)
        pools = _worker_pools(placed)
        if routers_on_workers:
            pools.append(_router_pool(placed))
        else:
            self._add_routers_to_head(placed)
        self.pools += [replace(pool, name=prefix + pool.name) for pool in pools]
        return placed

    def _add_routers_to_head(self, placed: Config) -> None:
        """Give the head Ray resources for the Routers and no more, which keeps other work off it."""
        router = replica_resources(placed)["Router"]
        num_routers = 2 * placed.max_replicas("Router")  # old and new ones overlap in a restart
        self.head_labels |= router.node_labels
        for resource, amount in router.rank_bundle.items():
            if resource != HEAD_RESOURCE:
                already = self.head_resources.get(resource, 0)
                self.head_resources[resource] = already + math.ceil(amount * num_routers)


def _refuse_secrets(system: SystemConfig) -> None:
    for name in API_KEY, API_KEYS, "HF_TOKEN":
        if f"'{name}':" in str(system.tree):
            raise StartupError(f"runtime_env sets {name}, which would be printed. Use --secret instead.")


def _cluster_name(config: Config) -> str:
    """Turn the application's name into one that Kubernetes and the clouds accept."""
    name = re.sub("[^a-z0-9]+", "-", config.name.lower())
    name = name[:_MAX_NAME_LENGTH].strip("-")
    if not name[:1].isalpha():
        raise StartupError("The application's name must start with a to z, as it names the cluster.")
    return name


def _grace_period_s(models: Sequence[Config], requested_s: int | None) -> int:
    deployments = [deployment for model in models for deployment in model.deployments.values()]
    drain_limit_s = max(deployment.get("graceful_shutdown_timeout_s", 0) for deployment in deployments)
    needed_s = math.ceil(drain_limit_s) + 2 * _SHUTDOWN_MARGIN_S
    if requested_s is None:
        return needed_s
    if requested_s < needed_s:
        raise StartupError(
            f"--grace-period is {requested_s}, but a drain limit of {drain_limit_s:g} s needs {needed_s}."
        )
    return requested_s


def _with_routers_on_workers(config: Config) -> Config:
    """Return a copy in which each Router asks for a resource of which a Router's node has just one."""
    copied = Config.parse(config.tree)
    options = copied.deployments["Router"].setdefault("ray_actor_options", {})
    options["resources"] = options.get("resources", {}) | {_ROUTER_RESOURCE: 1}
    copied.tree["proxy_location"] = "EveryNode"
    return copied


def _router_pool(placed: Config) -> NodePool:
    """Return a pool whose nodes hold one Router each, and offer Ray no core beyond that Router's own."""
    router = replica_resources(placed)["Router"]
    return NodePool(
        "router",
        _ROUTER_RESOURCE,
        router.node_labels,
        resources_per_unit=Counter({"CPU": 0} | router.rank_bundle),
        units_per_replica=1,
        min_units=placed.initial_replicas("Router"),
        max_units=2 * placed.max_replicas("Router"),  # old and new ones overlap in a restart
    )


def _pool_for_other_applications() -> NodePool:
    """Return a pool of CPU nodes, which starts empty. What other applications need is known only to them."""
    return NodePool(
        "other",
        "CPU",
        labels={},
        units_per_replica=_OTHER_NODE_CORES,
        max_units=_OTHER_NODE_CORES * _MAX_OTHER_NODES,
    )


def _worker_pools(placed: Config) -> list[NodePool]:
    """Return a pool for the Targets, and one for the Drafters or the Trainer if they need other nodes."""
    unit = "GPU" if placed.device == "gpu" else "CPU"
    resources = replica_resources(placed)
    target_pool = NodePool("target", unit, resources["Target"].node_labels)
    _add_resources(target_pool, placed, "Target")
    _add_capacity(target_pool, placed, "Target")

    pools = [target_pool]
    for name in "Drafter", "Trainer":
        if name not in resources:
            continue
        if 0 < resources[name].gpu_fraction < 1:  # it shares the Targets' GPUs, so it needs no more of them
            _add_resources(target_pool, placed, name)
            continue
        pool = target_pool
        if resources[name].node_labels != target_pool.labels:
            pool = NodePool(name.lower(), unit, resources[name].node_labels)
            pools.append(pool)
        _add_resources(pool, placed, name)
        _add_capacity(pool, placed, name)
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
    max_units = pool.max_units - pool.surge_units + units_per_replica * max_replicas
    if placed.max_gpus:
        max_units = min(max_units, int(placed.max_gpus))
    pool.surge_units += units_per_replica * surge_replicas
    pool.max_units = max(pool.min_units, max_units) + pool.surge_units
