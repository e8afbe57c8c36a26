"""`leadout check`: all that can be told of a config without Ray or weights."""

from collections.abc import Iterator
from pathlib import Path

from leadout.cluster.capacity import require_cards
from leadout.cluster.hardware import local_cards
from leadout.cluster.placement import cards_taken, claims, drafter_cards, place
from leadout.cluster.progress import warn
from leadout.config import Config, Tree
from leadout.config.reading import read
from leadout.config.tree import as_written, our_application


def check_config(path: Path, gpus: int | None, card_gib: float | None, models: bool) -> None:
    tree = read(path)
    config, local = Config.parse(tree), local_cards()
    placed = place(config, (len(local) or bool(card_gib)) if gpus is None else gpus)
    if gpus is not None or (local and not any(claim.node_labels for claim in claims(placed).values())):
        require_cards(placed, len(local) if gpus is None else gpus)
    print(*_layout(placed), sep="\n")
    if models:
        from leadout.cluster.estimate import estimate  # torch takes seconds to import

        for line in estimate(placed, card_gib, min(local, default=None)):
            print(line)
    if "applications" in tree:
        for difference in _under_plain_serve(our_application(as_written(tree)), placed):
            warn(f"{difference} That is so under `serve run` and `serve deploy`, but not leadout's commands.")
    print(f"{path} is valid." + ("" if models else " Its models were not read."))


def _layout(placed: Config) -> Iterator[str]:
    for name, claim in claims(placed).items():
        counts = placed.replicas(name)
        where = f"{len(claim.bundles)} x {claim.share:g} {claim.card or 'GPU'} each" if claim.share else "CPU"
        yield f"{name}: {counts.start}{f' to {counts[-1]}' * (len(counts) > 1)}, on {where}"
    if placed.device == "gpu":
        most_replicas = {name: placed.replicas(name)[-1] for name in placed.deployments}
        least, most = (sum(cards_taken(placed, replicas).values()) for replicas in ({}, most_replicas))
        yield f"GPUs: {least} at first, {max(least, min(most, placed.max_gpus or most)):g} at most"
        if most_replicas.get("Drafter", 0) > 1 and not drafter_cards(placed):
            warn("Ray may put several shared Drafters on one card, where a Target leaves room for one.")
        if placed.max_gpus and least > placed.max_gpus:
            warn(f"max_gpus is {placed.max_gpus:g}, but the first replicas take {least}.")


def _under_plain_serve(application: Tree, placed: Config) -> Iterator[str]:
    if "autoscaling_policy" not in application:
        yield "With no autoscaling_policy, counts do not follow the load, and a Drafter at zero stays there."
    for deployment in application["deployments"]:
        name, options = deployment["name"], deployment.get("ray_actor_options")
        if name not in placed.deployments:
            yield f"{name} is listed, but these args build none, which fails the application."
        elif options is not None and claims(placed)[name].share and "num_gpus" not in options:
            yield f"{name}.ray_actor_options has no num_gpus, so it gets no GPU."
