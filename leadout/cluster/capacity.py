"""What a running cluster can hold. Serve would wait for ever for a node or a card that is not there."""

from dataclasses import dataclass
from typing import Any

import ray
from ray._private.state import available_resources_per_node
from ray._raylet import node_labels_match_selector  # type: ignore[attr-defined]

from leadout.cluster.placement import HEAD, Claim, asked_device, cards_taken, claims, drafter_cards, place
from leadout.config import Config
from leadout.errors import StartupError


@dataclass(frozen=True)
class Cluster:
    nodes: list[dict[str, Any]]  # as `ray.nodes()` lists them

    @classmethod
    def joined(cls) -> "Cluster":
        return cls([node for node in ray.nodes() if node["Alive"]] if ray.is_initialized() else [])

    @property
    def may_grow(self) -> bool:
        """Only `ray up` and KubeRay put their nodes in groups."""
        return any("ray.io/node-group" in node["Labels"] for node in self.nodes)

    @property
    def gpus(self) -> int:
        return _gpus(self.nodes)

    @property
    def head_ip(self) -> str:
        return next(node["NodeManagerAddress"] for node in self.nodes if HEAD in node["Resources"])

    def fit(self, config: Config) -> Config:
        """The config as placed on this cluster, unless its first replicas could never all start."""
        if self.may_grow and not self.gpus and not asked_device(config):
            raise StartupError(
                "The cluster has no GPU, but it may add nodes. Set `device: gpu` or `device: cpu` in args."
            )
        placed = place(config, self.gpus)
        if not self.may_grow:
            self._require_room(placed)
        return placed

    def idle(self, claim: Claim, key: str) -> int:
        """The whole units of a resource that nothing holds, on the nodes that suit `claim`."""
        free = available_resources_per_node()
        return sum(int(free.get(node["NodeID"], {}).get(key, 0)) for node in self._suiting(claim))

    def _require_room(self, placed: Config) -> None:
        needed = cards_taken(placed)
        for name, claim in claims(placed).items():
            count, nodes = placed.replicas(name).start, self._suiting(claim)
            if placed.deployments[name]["ray_actor_options"].get("fallback_strategy"):
                nodes = self._suiting(claim._replace(labels={}))
            for key, amount in claim.bundles[0].items():
                wanted = amount * len(claim.bundles) * count
                if key != "GPU" and wanted > (
                    held := sum(node["Resources"].get(key, 0) for node in self.nodes)
                ):
                    raise StartupError(
                        f"The {name} needs {wanted:g} of {key}, and the cluster has {held:g}. "
                        "Change its ray_actor_options."
                    )
            if not nodes:
                raise StartupError(
                    f"No node has {claim.bundles[0] | claim.labels}, as {name}.ray_actor_options asks."
                )
            if _gpus(nodes) < min(needed.get(name, 0), self.gpus):
                raise _too_few(placed, {name: needed[name]}, f"{_gpus(nodes)} on the nodes that it chooses")
        require_cards(placed, self.gpus)

    def _suiting(self, claim: Claim) -> list[dict[str, Any]]:
        return [
            node
            for node in self.nodes
            if node_labels_match_selector(node["Labels"], claim.labels)
            and all(
                node["Resources"].get(key, 0) >= amount
                for key, amount in claim.bundles[0].items()
                if key != "GPU"
            )
        ]


def require_cards(placed: Config, gpus: int) -> None:
    if sum((needed := cards_taken(placed)).values()) > gpus:
        raise _too_few(placed, needed, str(gpus))


def _gpus(nodes: list[dict[str, Any]]) -> int:
    return int(sum(node["Resources"].get("GPU", 0) for node in nodes))


def _too_few(placed: Config, needed: dict[str, int], available: str) -> StartupError:
    remedies = ["the replica counts"] * any(placed.replicas(name).start > 1 for name in needed)
    remedies += ["tensor_parallel_size"] * (placed.settings.tensor_parallel_size > 1)
    remedies += ["draft_tensor_parallel_size"] * (drafter_cards(placed) > 1)
    advice = [f"lower {' or '.join(remedies)}"] * bool(remedies)
    advice += ["set placement: shared"] * (drafter_cards(placed) == 1)
    advice += ["add GPUs" if available != "0" else "set device: cpu"]
    parts = " and ".join(f"{cards} for the {name}" for name, cards in needed.items() if cards)
    return StartupError(
        f"The replicas need {sum(needed.values())} GPUs, and there are {available}. They need {parts}: "
        f"{', or '.join(advice)}."
    )
