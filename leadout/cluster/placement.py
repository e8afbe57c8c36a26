"""What each replica asks of Ray: its share of a card, its kind of node, and a bundle for each rank.

A YAML block replaces the code's whole block, so everything is written out in the config that is submitted.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from leadout.config import Config, Tree
from leadout.errors import StartupError

HEAD, CARD_LABEL = "node:__internal_head__", "ray.io/accelerator-type"
# Over a half, so that two target ranks never share a card; and small, so that drafters never crowd one out.
_SHARING_TARGET, _SHARING_DRAFTER = 0.6, 0.1
_TOKEN_CPU = 0.01  # a bundle cannot be empty
_NODE_CHOICES = ("accelerator_type", "label_selector", "resources")
_RANK_SETTINGS = {"Target": "tensor_parallel_size", "Drafter": "draft_tensor_parallel_size"}


class Claim(NamedTuple):
    """What one replica of a placed deployment takes."""

    bundles: list[dict[str, float]]
    labels: dict[str, str]  # its selector

    @classmethod
    def of(cls, deployment: Tree) -> "Claim":
        options = deployment["ray_actor_options"]
        bundles = deployment.get("placement_group_bundles") or [_bundle(options)]
        return cls(bundles, options.get("label_selector") or {})

    @property
    def share(self) -> float:
        """Of a card, for each rank."""
        return self.bundles[0].get("GPU", 0)

    @property
    def node_labels(self) -> dict[str, str]:
        """Those of a node that suits it."""
        cards = [key.partition(":")[2] for key in self.bundles[0] if key.startswith("accelerator_type:")]
        return ({CARD_LABEL: cards[0]} if cards else {}) | {
            key: value.removeprefix("in(").rstrip(")").partition(",")[0].strip()
            for key, value in self.labels.items()
            if not value.startswith("!")
        }

    @property
    def card(self) -> str | None:
        return self.node_labels.get(CARD_LABEL)

    def cards(self, replicas: int) -> int:
        return math.ceil(replicas * len(self.bundles) / math.floor(1 / self.share)) if self.share else 0


def place(config: Config, gpus: float) -> Config:
    """Settles `device` and `placement` for a cluster with this many cards, and spells out the resources."""
    placed = Config.parse(config.tree)
    args, deployments = placed.application["args"], placed.deployments
    args["device"] = asked_device(config) or ("gpu" if gpus else "cpu")
    if args["device"] == "gpu":
        config.settings.require_fit_for_gpu()
    shares = {"Target": 1.0, "Drafter": 1.0}
    if config.settings.has_drafter_actor:
        placement = args["speculative_config"]["placement"] = _placement(placed, gpus)
        if placement == "shared":
            shares = {"Target": _SHARING_TARGET, "Drafter": _SHARING_DRAFTER}
            _follow_target(placed)
    for name, ranks in _ranks(config).items():
        _spell_out(deployments[name], ranks, shares[name] if args["device"] == "gpu" else 0)
    router = deployments["Router"]
    if not _node_choice(router) and "max_replicas_per_node" not in router:
        # A stream ends with its Router or its proxy, and the head is the one node that is never scaled away.
        _options(router)["resources"] = {HEAD: 0.001}
        placed.tree.setdefault("proxy_location", "HeadOnly")
    router["ray_actor_options"] = {"num_cpus": 0} | _options(router)
    placed = Config.parse(placed.tree)
    _refuse_contradictions(placed)
    return placed


def asked_device(config: Config) -> str | None:
    """From `device`, or else from what the Target or the Drafter asks of Ray."""
    if config.device != "auto":
        return config.device
    asked = [config.deployments[name].get("ray_actor_options", {}) for name in _ranks(config)]
    if any(options.get("num_gpus") or Claim.of({"ray_actor_options": options}).card for options in asked):
        return "gpu"
    return "cpu" if asked[0].get("num_gpus") == 0 else None


def claims(placed: Config) -> dict[str, Claim]:
    return {name: Claim.of(deployment) for name, deployment in placed.deployments.items()}


def cards_taken(placed: Config, replicas: Mapping[str, int] = {}) -> dict[str, int]:
    """By deployment, for so many replicas or else its first. A Drafter that shares takes none."""
    return {
        name: claim.cards(replicas.get(name, placed.replicas(name).start))
        for name, claim in claims(placed).items()
        if name == "Target" or claim.share == 1
    }


def drafter_cards(placed: Config) -> int:
    """The whole cards that one Drafter takes."""
    drafter = claims(placed).get("Drafter")
    return len(drafter.bundles) if drafter and drafter.share == 1 else 0


def _ranks(config: Config) -> dict[str, int]:
    ranks, speculative = {"Target": config.settings.tensor_parallel_size}, config.settings.speculative_config
    if speculative and speculative.in_own_actor:
        ranks["Drafter"] = speculative.draft_tensor_parallel_size
    return ranks


def _placement(config: Config, gpus: float) -> str:
    """Under `auto`, a drafter shares unless it cannot, or every replica can have cards of its own."""
    assert config.settings.speculative_config
    if (placement := config.settings.speculative_config.placement) != "auto":
        return placement
    ranks, target, drafter = _ranks(config), config.deployments["Target"], config.deployments["Drafter"]
    if share := _options(drafter).get("num_gpus"):
        return "dedicated" if share == 1 else "shared"
    budget = config.max_gpus
    # Within a budget, drafters give their cards up as the targets grow.
    targets = config.replicas("Target")[0 if budget else -1]
    wanted = targets * ranks["Target"] + max(config.replicas("Drafter").start, 1) * ranks["Drafter"]
    cannot_share = (
        ranks["Drafter"] > 1
        or _options(target).get("num_gpus") == 1
        or not _chooses_alike(target, drafter)
        or _options(drafter).get("resources", {}).keys() - _options(target).get("resources", {}).keys()
    )
    return "dedicated" if cannot_share or wanted <= min(gpus, budget or gpus) else "shared"


def _follow_target(config: Config) -> None:
    target, drafter = config.deployments["Target"], config.deployments["Drafter"]
    if not _chooses_alike(target, drafter):
        raise StartupError(
            "placement: shared puts the Drafter on a Target's card, but their ray_actor_options choose "
            "different nodes. Set placement: dedicated, or drop the Drafter's choice."
        )
    _options(drafter).update(
        (key, value) for key, value in _node_choice(target).items() if key != "resources"
    )


def _chooses_alike(target: Tree, drafter: Tree) -> bool:
    theirs = _node_choice(target)
    return all(theirs.get(key) == value for key, value in _node_choice(drafter).items() if key != "resources")


def _spell_out(deployment: Tree, ranks: int, share: float) -> None:
    # No CPUs are reserved: the actors use the same cores by turns, and a small machine has fewer than actors.
    options: Tree = {"num_cpus": 0, "num_gpus": share} | _options(deployment)
    deployment["ray_actor_options"] = options
    if ranks > 1:
        if "max_replicas_per_node" in deployment:
            name = deployment["name"]
            raise StartupError(
                f"{name}.max_replicas_per_node cannot be used with {_RANK_SETTINGS[name]} above 1."
            )
        bundle = _bundle(options)
        if "GPU" not in bundle:
            bundle.setdefault("CPU", _TOKEN_CPU)
        bundles = deployment.setdefault("placement_group_bundles", [dict(bundle) for _ in range(ranks)])
        deployment.setdefault("placement_group_strategy", "PACK")
        if labels := options.get("label_selector"):
            deployment.setdefault("placement_group_bundle_label_selector", [dict(labels) for _ in bundles])


def _refuse_contradictions(placed: Config) -> None:
    taken, speculative = claims(placed), placed.settings.speculative_config
    for name, ranks in _ranks(placed).items():
        claim, setting = taken[name], _RANK_SETTINGS[name]
        actor, where = _bundle(_options(placed.deployments[name])), f"{name}.ray_actor_options"
        if actor.get("GPU", 0) > 1:
            raise StartupError(
                f"{where}.num_gpus is for one rank, so at most 1. For more cards, set {setting}."
            )
        if len(claim.bundles) != ranks or any(
            bundle.get(key, 0) < amount for bundle in claim.bundles for key, amount in actor.items()
        ):
            raise StartupError(
                f"{name}.placement_group_bundles must hold {ranks} ({setting}), each with {actor}. "
                "Leave them out, and they are filled in."
            )
        if placed.device == "cpu" and claim.share:
            raise StartupError(f"{where} asks for a GPU, but device is cpu.")
        if placed.device == "gpu" and not claim.share:
            raise StartupError(f"{where}.num_gpus is 0, but the rest of the config asks for GPUs.")
        if ranks > 1 and 0 < claim.share <= 0.5:
            advice = "Set placement: dedicated" if name == "Drafter" else "Raise num_gpus above 0.5"
            raise StartupError(
                f"With {claim.share:g} of a card each, Ray could put two ranks of the {name} on one. "
                f"{advice}, or lower {setting} to 1."
            )
    if speculative and "Drafter" in taken and placed.device == "gpu":
        target, drafter = taken["Target"].share, taken["Drafter"].share
        if speculative.placement == "shared" and target + drafter > 1:
            raise StartupError(
                f"placement: shared needs room for both on one card, but num_gpus is {target:g} for the "
                f"Target and {drafter:g} for the Drafter. Leave num_gpus out."
            )
        if speculative.placement == "dedicated" and drafter != 1:
            raise StartupError(
                f"placement: dedicated takes whole cards, but the Drafter's num_gpus is {drafter:g}."
            )


def _options(deployment: Tree) -> Tree:
    return deployment.setdefault("ray_actor_options", {})


def _node_choice(deployment: Tree) -> Tree:
    return {key: value for key, value in _options(deployment).items() if key in _NODE_CHOICES and value}


def _bundle(options: Tree) -> dict[str, float]:
    amounts = {
        "CPU": options.get("num_cpus"),
        "GPU": options.get("num_gpus"),
        "memory": options.get("memory"),
    }
    if accelerator := options.get("accelerator_type"):
        amounts[f"accelerator_type:{accelerator}"] = 0.001  # as Ray itself spells it
    return {key: amount for key, amount in (amounts | options.get("resources", {})).items() if amount}
