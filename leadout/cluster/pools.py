"""The kinds of worker node that a config needs, and what else both kinds of rendered file share."""

import math
import re
from collections import Counter
from dataclasses import dataclass, field

from leadout.cluster.environment import EVERY_NODE
from leadout.cluster.placement import HEAD, claims, place
from leadout.config import Config
from leadout.errors import StartupError
from leadout.machine import API_KEY

MODEL_FOLDER = "/models"
SHARED_MEMORY_GIB, OBJECT_STORE_BYTES = 8, 1 << 30  # the rest is for NCCL
IDLE_NODE_S = 300
_PAST_THE_DRAIN_S = 15


@dataclass
class NodePool:
    """Like nodes. They are counted in `unit`: cards, or without any, cores."""

    name: str
    unit: str
    labels: dict[str, str]
    per_unit: Counter[str] = field(default_factory=Counter)  # of every other resource
    per_replica: int = 0  # a node holds whole replicas
    least: int = 0
    most: int = 0

    def nodes(self, size: int) -> tuple[int, int]:
        usable = size - size % self.per_replica
        return math.ceil(self.least / usable), math.ceil(self.most / usable)

    def resources(self, size: int) -> dict[str, int]:
        return {key: math.ceil(amount * size) for key, amount in self.per_unit.items()} | {self.unit: size}


class Fleet:
    """A config placed for nodes that do not exist yet."""

    def __init__(self, config: Config) -> None:
        _refuse_secrets(config)
        self.config = placed = place(config, config.max_gpus or 1)
        placed.tree["http_options"]["host"] = "0.0.0.0"
        self.name = re.sub("[^a-z0-9]+", "-", placed.application["name"].lower())[:40].strip("-")
        if not self.name[:1].isalpha():
            raise StartupError("The application's name must start with a to z, as it names the cluster.")
        drain = max(each.get("graceful_shutdown_timeout_s", 0) for each in placed.deployments.values())
        self.grace_s = math.ceil(drain) + 2 * _PAST_THE_DRAIN_S
        self.environment = EVERY_NODE | {
            "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": str(self.grace_s - _PAST_THE_DRAIN_S)
        }
        router, routers = claims(placed)["Router"], 2 * placed.replicas("Router")[-1]  # while they restart
        self.head_labels = router.node_labels
        asked = {key: math.ceil(amount * routers) for key, amount in router.bundles[0].items() if key != HEAD}
        self.head_resources = {"CPU": 0, "GPU": 0} | asked  # which keeps other work off the head
        self.pools = _pools(placed)


def _pools(placed: Config) -> list[NodePool]:
    pools: list[NodePool] = []
    unit = "GPU" if placed.device == "gpu" else "CPU"
    for name, claim in claims(placed).items():
        if name == "Router":
            continue
        deployment = placed.deployments[name]
        if not deployment["ray_actor_options"][f"num_{unit.lower()}s"]:
            raise StartupError(f"With device: cpu, {name}.ray_actor_options.num_cpus must size the nodes.")
        per_rank = math.ceil(claim.bundles[0][unit])
        pool, sharing = NodePool(name.lower(), unit, claim.node_labels), bool(pools) and 0 < claim.share < 1
        if sharing or (pools and pool.labels == pools[0].labels):
            pool = pools[0]
        else:
            pools.append(pool)
        pool.per_unit.update({key: amount / per_rank for key, amount in claim.bundles[0].items()})
        if sharing:  # a Drafter, on the Targets' cards
            continue
        size, counts = per_rank * len(claim.bundles), placed.replicas(name)
        surge = math.ceil(counts[-1] * deployment.get("max_surge_percent", 0) / 100)
        pool.per_replica = max(pool.per_replica, size)
        pool.least += size * deployment.get("autoscaling_config", {}).get("min_replicas", counts.start)
        pool.most = max(pool.least, min(pool.most + size * counts[-1], int(placed.max_gpus or 1e9)))
        pool.most += size * surge
    return pools


def _refuse_secrets(config: Config) -> None:
    for name in API_KEY, "HF_TOKEN":
        if f"'{name}':" in str(config.tree):
            raise StartupError(f"runtime_env sets {name}, which would be printed. Use --secret instead.")
