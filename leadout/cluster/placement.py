"""Decides what each replica asks of Ray: its fraction of a GPU, its kind of node, and a bundle per rank.

The result is a "placed" config, in which no `auto` is left and every resource is written out. That is needed
because `ray_actor_options` in a Serve config replaces the whole block that the code gives.
"""

import math

from leadout.cluster.resources import (
    HEAD_RESOURCE,
    MARKER_AMOUNT,
    ReplicaResources,
    actor_bundle,
    replica_resources,
)
from leadout.config import Config, Tree
from leadout.config.defaults import default_drafter_deployment
from leadout.errors import StartupError

# A Target takes over a half, so that two of its ranks never land on one GPU. A Drafter takes little,
# so that drafters never crowd a Target out.
_SHARED_GPU_FRACTIONS = {"Target": 0.6, "Drafter": 0.1, "Trainer": 0.1}
_PLACEHOLDER_CPUS = 0.01  # a bundle cannot be empty
_NODE_SELECTORS = ("accelerator_type", "label_selector")
_TENSOR_PARALLEL_KEYS = {"Target": "tensor_parallel_size", "Drafter": "draft_tensor_parallel_size"}


def place(config: Config, num_gpus: float, num_nodes: int = 1, *, may_inline: bool = True) -> Config:
    """Return a copy of `config` that is placed for a cluster with so many GPUs and nodes.

    Without `may_inline`, `placement: auto` always leaves a draft model its Drafter deployment.
    """
    placed = Config.parse(config.tree)
    args = placed.application["args"]

    device = requested_device(config)
    if device is None:
        device = "gpu" if num_gpus else "cpu"
    args["device"] = device

    gpu_fractions = {"Target": 1.0, "Drafter": 1.0, "Trainer": 1.0}
    if config.settings.has_drafter_actor:
        placement = _choose_drafter_placement(placed, num_gpus)
        is_on_one_gpu = device == "gpu" and num_gpus == 1
        if placement == "shared" and is_on_one_gpu and may_inline and _drafter_can_go_inline(config):
            placement = "inline"  # which hides the host's time behind the GPU's, as an actor cannot
        args["speculative_config"]["placement"] = placement
        if placement == "shared":
            gpu_fractions |= {name: _SHARED_GPU_FRACTIONS[name] for name in ("Target", "Drafter")}
            _put_drafter_on_target_nodes(placed)
    if config.settings.learn:
        num_drafter_gpus = 0 if gpu_fractions["Drafter"] < 1 else _first_drafters_gpus(placed)
        placement = _choose_trainer_placement(placed, num_gpus, num_drafter_gpus)
        args["speculative_config"]["learn"]["placement"] = placement
        if placement == "shared":
            gpu_fractions |= {name: _SHARED_GPU_FRACTIONS[name] for name in ("Target", "Trainer")}
        trainer_options = _actor_options(placed.deployments["Trainer"])
        if not _node_selectors(placed.deployments["Trainer"]):
            trainer_options.update(_node_selectors(placed.deployments["Target"]))

    for name, num_ranks in _tensor_parallel_sizes(config).items():
        gpu_fraction = gpu_fractions[name] if device == "gpu" else 0
        _fill_in_resources(placed.deployments[name], num_ranks, gpu_fraction)
    _place_router(placed, num_nodes)

    placed = Config.parse(placed.tree)
    for name, num_ranks in _tensor_parallel_sizes(placed).items():
        _check_resources(placed, name, num_ranks)
    speculative = placed.settings.speculative_config
    if speculative:
        _check_gpu_fractions(placed, "Drafter", speculative.placement)
    if placed.settings.learn:
        _check_gpu_fractions(placed, "Trainer", placed.settings.learn.placement)
    return placed


def requested_device(config: Config) -> str | None:
    """Return "gpu" or "cpu" if `device` or a deployment's `ray_actor_options` decides it, and else None."""
    if config.device != "auto":
        return config.device
    for name in _tensor_parallel_sizes(config):
        options = config.deployments[name].get("ray_actor_options", {})
        actor = ReplicaResources.from_deployment({"ray_actor_options": options})
        if options.get("num_gpus") or actor.gpu_type:
            return "gpu"
    if config.deployments["Target"].get("ray_actor_options", {}).get("num_gpus") == 0:
        return "cpu"
    return None


def _tensor_parallel_sizes(config: Config) -> dict[str, int]:
    """Return the number of ranks of each deployment that runs a model."""
    sizes = {"Target": config.settings.tensor_parallel_size}
    speculative = config.settings.speculative_config
    if speculative and speculative.in_own_actor:
        sizes["Drafter"] = speculative.draft_tensor_parallel_size
    if config.settings.learn:
        sizes["Trainer"] = 1
    return sizes


def _choose_drafter_placement(config: Config, num_gpus: float) -> str:
    """Resolve `placement: auto`: `dedicated` if the Drafter cannot share or GPUs are spare, else `shared`."""
    speculative = config.settings.speculative_config
    assert speculative
    if speculative.placement != "auto":
        return speculative.placement

    drafter_gpus = _actor_options(config.deployments["Drafter"]).get("num_gpus")
    if drafter_gpus:
        return "dedicated" if drafter_gpus == 1 else "shared"
    if not _drafter_can_share(config):
        return "dedicated"

    return "dedicated" if _first_drafters_gpus(config) <= _gpus_beside_targets(config, num_gpus) else "shared"


def _choose_trainer_placement(config: Config, num_gpus: float, num_drafter_gpus: int) -> str:
    """Resolve `learn.placement`: `dedicated` if the Trainer cannot share or a GPU is spare, else `shared`."""
    learn = config.settings.learn
    assert learn
    trainer_gpus = _actor_options(config.deployments["Trainer"]).get("num_gpus")
    if learn.placement != "auto":
        return learn.placement
    if trainer_gpus is not None:
        return "dedicated" if trainer_gpus == 1 else "shared"
    if _actor_options(config.deployments["Target"]).get("num_gpus") == 1:
        return "dedicated"
    return "dedicated" if _gpus_beside_targets(config, num_gpus) > num_drafter_gpus else "shared"


def _gpus_beside_targets(config: Config, num_gpus: float) -> float:
    """Count the GPUs that the Targets leave for drafters and the Trainer."""
    num_targets = config.max_replicas("Target")
    if config.max_gpus:
        # Within a budget, those give their GPUs up as the targets scale out.
        num_targets = config.initial_replicas("Target")
        num_gpus = min(num_gpus, config.max_gpus)
    return num_gpus - num_targets * config.settings.tensor_parallel_size


def _first_drafters_gpus(config: Config) -> int:
    """Count the GPUs that the first Drafter replicas would take, if they were dedicated."""
    num_ranks = _tensor_parallel_sizes(config).get("Drafter", 0)
    return num_ranks * max(config.initial_replicas("Drafter"), 1) if num_ranks else 0


def _drafter_can_go_inline(config: Config) -> bool:
    """Return whether a config has a Target of one rank, and asks for nothing that needs a Drafter actor."""
    speculative = config.settings.speculative_config
    assert speculative
    if speculative.placement != "auto" or config.settings.tensor_parallel_size > 1:
        return False
    target = config.deployments["Target"]
    sets_gpu_fraction = (
        "num_gpus" in target.get("ray_actor_options", {}) or "placement_group_bundles" in target
    )
    return not sets_gpu_fraction and config.deployments["Drafter"] == default_drafter_deployment()


def _drafter_can_share(config: Config) -> bool:
    """Return whether anything in the config still lets a Drafter run on a Target's GPU."""
    target_options = _actor_options(config.deployments["Target"])
    drafter_options = _actor_options(config.deployments["Drafter"])
    if _tensor_parallel_sizes(config)["Drafter"] > 1 or target_options.get("num_gpus") == 1:
        return False
    if not _drafter_accepts_target_nodes(config):
        return False
    return drafter_options.get("resources", {}).keys() <= target_options.get("resources", {}).keys()


def _drafter_accepts_target_nodes(config: Config) -> bool:
    """Return whether every node selector of the Drafter is also the Target's."""
    target_selectors = _node_selectors(config.deployments["Target"])
    drafter_selectors = _node_selectors(config.deployments["Drafter"])
    return all(target_selectors.get(key) == value for key, value in drafter_selectors.items())


def _put_drafter_on_target_nodes(config: Config) -> None:
    """Copy the Target's node selectors to a Drafter that shares its GPU."""
    if not _drafter_accepts_target_nodes(config):
        raise StartupError(
            "placement: shared puts the Drafter on a Target's GPU, but their ray_actor_options choose "
            "different nodes. Set placement: dedicated, or drop the Drafter's choice."
        )
    target_selectors = _node_selectors(config.deployments["Target"])
    _actor_options(config.deployments["Drafter"]).update(target_selectors)


def _fill_in_resources(deployment: Tree, num_ranks: int, gpu_fraction: float) -> None:
    """Complete a deployment's `ray_actor_options`, and with several ranks its placement group."""
    # No CPUs are reserved: the actors use the same cores by turns, and a small machine has fewer than actors.
    options: Tree = {"num_cpus": 0, "num_gpus": gpu_fraction} | _actor_options(deployment)
    deployment["ray_actor_options"] = options
    if num_ranks == 1:
        return

    if "max_replicas_per_node" in deployment:
        name = deployment["name"]
        raise StartupError(
            f"{name}.max_replicas_per_node cannot be used with {_TENSOR_PARALLEL_KEYS[name]} above 1."
        )
    bundle = actor_bundle(options)
    if "GPU" not in bundle:
        bundle.setdefault("CPU", _PLACEHOLDER_CPUS)
    bundles = deployment.setdefault("placement_group_bundles", [dict(bundle) for _ in range(num_ranks)])
    deployment.setdefault("placement_group_strategy", "PACK")
    label_selector = options.get("label_selector")
    if label_selector:
        selectors = [dict(label_selector) for _ in bundles]
        deployment.setdefault("placement_group_bundle_label_selector", selectors)


def routers_may_spread(config: Config) -> bool:
    """Return whether a config has several Routers, and lets them and their proxies leave the head."""
    resources = config.deployments["Router"].get("ray_actor_options", {}).get("resources", {})
    is_pinned = HEAD_RESOURCE in resources or config.tree.get("proxy_location") == "HeadOnly"
    return config.max_replicas("Router") > 1 and not is_pinned


def _place_router(config: Config, num_nodes: int) -> None:
    """Spread several Routers over the nodes, or pin a lone one to the head, unless the config chooses."""
    router = config.deployments["Router"]
    options = _actor_options(router)
    chooses_nodes = _node_selectors(router) or options.get("resources") or "max_replicas_per_node" in router
    if not chooses_nodes and num_nodes > 1 and routers_may_spread(config):
        router["max_replicas_per_node"] = math.ceil(config.max_replicas("Router") / num_nodes)
        # That limit counts old and new Routers together, so there may be no room for a surge.
        router.setdefault("max_surge_percent", 0)
        config.tree.setdefault("proxy_location", "EveryNode")
    elif not chooses_nodes:
        # A stream ends with its Router or its proxy, and the head is the one node that is never scaled away.
        options["resources"] = {HEAD_RESOURCE: MARKER_AMOUNT}
        config.tree.setdefault("proxy_location", "HeadOnly")
    router["ray_actor_options"] = {"num_cpus": 0} | options


def _check_resources(placed: Config, name: str, num_ranks: int) -> None:
    """Refuse resources that contradict `device` or a deployment's tensor-parallel size."""
    resources = replica_resources(placed)[name]
    actor = actor_bundle(_actor_options(placed.deployments[name]))
    path = f"{name}.ray_actor_options"
    if name == "Trainer" and (actor.get("GPU", 0) > 1 or resources.num_ranks > 1):
        raise StartupError(f"{path}: the Trainer is one process, on at most one GPU.")
    size_key = _TENSOR_PARALLEL_KEYS.get(name, "its one rank")

    if actor.get("GPU", 0) > 1:
        raise StartupError(f"{path}.num_gpus is for one rank, so at most 1. For more GPUs, set {size_key}.")
    if resources.num_ranks != num_ranks or not all(_holds(bundle, actor) for bundle in resources.bundles):
        raise StartupError(
            f"{name}.placement_group_bundles must hold {num_ranks} ({size_key}), each with {actor}. "
            "Leave them out, and they are filled in."
        )
    if placed.device == "cpu" and resources.gpu_fraction:
        raise StartupError(f"{path} asks for a GPU, but device is cpu.")
    if placed.device == "gpu" and not resources.gpu_fraction:
        raise StartupError(f"{path}.num_gpus is 0, but the rest of the config asks for GPUs.")
    if num_ranks > 1 and 0 < resources.gpu_fraction <= 0.5:
        advice = "Set placement: dedicated" if name == "Drafter" else "Raise num_gpus above 0.5"
        raise StartupError(
            f"With {resources.gpu_fraction:g} of a GPU each, Ray could put two ranks of the {name} on one. "
            f"{advice}, or lower {size_key} to 1."
        )


def _check_gpu_fractions(placed: Config, name: str, placement: str) -> None:
    """Refuse GPU fractions that contradict the `placement` of the Drafter or the Trainer."""
    resources = replica_resources(placed)
    if name not in resources or placed.device != "gpu":
        return
    target_fraction = resources["Target"].gpu_fraction
    fraction = resources[name].gpu_fraction
    if placement == "shared" and target_fraction + fraction > 1:
        raise StartupError(
            f"placement: shared needs room for both on one GPU, but num_gpus is {target_fraction:g} for the "
            f"Target and {fraction:g} for the {name}. Leave num_gpus out."
        )
    if placement == "dedicated" and fraction != 1:
        raise StartupError(
            f"placement: dedicated takes whole GPUs, but the {name}'s num_gpus is {fraction:g}."
        )


def _holds(bundle: dict[str, float], actor: dict[str, float]) -> bool:
    """Return whether a placement group bundle has all of an actor's resources."""
    return all(bundle.get(resource, 0) >= amount for resource, amount in actor.items())


def _actor_options(deployment: Tree) -> Tree:
    """Return a deployment's `ray_actor_options` for editing, adding the block if it is missing."""
    return deployment.setdefault("ray_actor_options", {})


def _node_selectors(deployment: Tree) -> Tree:
    """Return the deployment's `accelerator_type` and `label_selector`, where it has them."""
    options = _actor_options(deployment)
    return {key: value for key, value in options.items() if key in _NODE_SELECTORS and value}
