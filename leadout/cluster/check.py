"""`leadout check`: validates a config and describes its layout, without starting Ray or loading weights."""

from collections.abc import Iterator, Sequence

from leadout.cluster.capacity import gpus_left, place_together, require_gpus
from leadout.cluster.flags import ConfigSource
from leadout.cluster.hardware import local_gpu_memory_gib
from leadout.cluster.placement import place
from leadout.cluster.progress import warn
from leadout.cluster.resources import (
    ReplicaResources,
    dedicated_gpus,
    gpus_needed,
    replica_resources,
    total_initial_gpus,
)
from leadout.config import Config, SystemConfig, Tree
from leadout.config.schema import find_application, imports_leadout, normalize_serve_config
from leadout.config.system import application_name
from leadout.config.yaml_file import read_yaml
from leadout.engine.config import DUMMY_WEIGHTS_WARNING

_ONLY_UNDER_PLAIN_SERVE = "That is so under `serve run` and `serve deploy`, but not leadout's commands."
_INLINE_IS_FASTER = (
    "The Drafter shares a Target's GPU, where `placement: inline` should be faster: in every step the "
    "Target must wait for the GPU and then for the actor, whereas an inline drafter's work is queued behind "
    "the last step."
)
_CANNOT_WORK_AHEAD = (
    "A GPU of its own will not pay for this {method} drafter. It reads the target's hidden states, so it "
    "cannot work ahead, and the Target waits for it in every step. Set `placement: inline`."
)


def check_config(
    source: ConfigSource, num_gpus: int | None, gpu_memory_gib: float | None, read_models: bool
) -> None:
    """Print what a config would start, or raise with the reason that it could not.

    `num_gpus` and `gpu_memory_gib` describe the intended hardware, which is by default this machine's.
    """
    tree = read_yaml(source.path) if source.path else {}
    system = SystemConfig.parse(tree, source.args)
    local_gpus_gib = local_gpu_memory_gib()
    models = _place(system.models, num_gpus, len(local_gpus_gib), gpu_memory_gib)

    estimates: list[list[str]] = [[] for _ in models]
    if read_models:
        from leadout.cluster.memory_estimate import estimate_memory  # torch takes seconds to import

        estimates = estimate_memory(models, gpu_memory_gib, min(local_gpus_gib, default=None))

    for placed, estimate in zip(models, estimates, strict=True):
        if len(system.applications) > 1:
            print(f"[{placed.name}] {placed.settings.model_name}, {_describe_route(placed.application)}")
        for name, resources in replica_resources(placed).items():
            print(_describe_deployment(placed, name, resources))
        if placed.device == "gpu":
            _report_gpu_use(placed)
        for line in estimate:
            print(line)
    for other in system.other_applications:
        name = application_name(other)
        print(f"[{name}] {other['import_path']}, {_describe_route(other)}. It was not imported.")
    if len(models) > 1 and total_initial_gpus(models):
        print(f"GPUs of all the models: {total_initial_gpus(models)} at first")

    _warn_of_plain_serve(tree, system.models, models)
    if any(placed.settings.has_dummy_weights for placed in models):
        warn(DUMMY_WEIGHTS_WARNING)

    verdict = f"{source.path or 'The config'} is valid."
    if not read_models:
        verdict += " Its models were not read."
    print(verdict)


def _place(
    models: Sequence[Config], given_gpus: int | None, local_gpus: int, gpu_memory_gib: float | None
) -> list[Config]:
    """Place the models on the GPUs that were given, or else on this machine's, and check that they fit."""
    if given_gpus is not None:
        num_gpus = given_gpus
    elif local_gpus:
        num_gpus = local_gpus
    else:
        num_gpus = 1 if gpu_memory_gib else 0

    def place_one(config: Config, gpus_of_others: int) -> Config:
        placed = place(config, gpus_left(num_gpus, gpus_of_others))
        # A config that selects nodes is meant for a cluster, of which this machine says nothing.
        selects_nodes = any(resources.node_labels for resources in replica_resources(placed).values())
        if given_gpus is not None or (local_gpus and not selects_nodes):
            require_gpus(placed, num_gpus, gpus_of_others)
        return placed

    return place_together(models, num_gpus, place_one)


def _describe_route(application: Tree) -> str:
    route_prefix = application.get("route_prefix", "/")
    return "with no route" if route_prefix is None else f"at {route_prefix}"


def _describe_deployment(placed: Config, name: str, resources: ReplicaResources) -> str:
    """Return a line such as "Target: 1 to 4, on 2 x 1 H100 each"."""
    replicas = str(placed.initial_replicas(name))
    if placed.max_replicas(name) > placed.initial_replicas(name):
        replicas += f" to {placed.max_replicas(name)}"
    if not resources.gpu_fraction:
        return f"{name}: {replicas}, on CPU"
    gpu_type = resources.gpu_type or "GPU"
    return f"{name}: {replicas}, on {resources.num_ranks} x {resources.gpu_fraction:g} {gpu_type} each"


def _report_gpu_use(placed: Config) -> None:
    """Print how many GPUs the replicas take, with advice on sharing them and on the budget."""
    max_replicas = {name: placed.max_replicas(name) for name in placed.deployments}
    initial_gpus = sum(gpus_needed(placed).values())
    peak_gpus: float = sum(gpus_needed(placed, max_replicas).values())
    if placed.max_gpus:
        peak_gpus = max(initial_gpus, min(peak_gpus, placed.max_gpus))
    print(f"GPUs: {initial_gpus} at first, {peak_gpus:g} at most")

    if "Drafter" in placed.deployments and not dedicated_gpus(placed, "Drafter"):
        print(_INLINE_IS_FASTER)
        if max_replicas["Drafter"] > 1:
            warn("Ray may put several shared Drafters on one GPU, where a Target leaves room for one.")
    speculative = placed.settings.speculative_config
    if speculative and speculative.method != "draft_model" and dedicated_gpus(placed, "Drafter"):
        warn(_CANNOT_WORK_AHEAD.format(method=speculative.method))
    if placed.max_gpus and initial_gpus > placed.max_gpus:
        warn(f"max_gpus is {placed.max_gpus:g}, but the first replicas take {initial_gpus}.")


def _warn_of_plain_serve(tree: Tree, models: Sequence[Config], placed_models: Sequence[Config]) -> None:
    if "applications" not in tree:
        return
    applications = filter(imports_leadout, tree["applications"])
    for application, config, placed in zip(applications, models, placed_models, strict=True):
        as_written = find_application(normalize_serve_config({"applications": [application]}))
        where = f"[{placed.name}] " if len(models) > 1 else ""
        for problem in _problems_under_plain_serve(as_written, config, placed):
            warn(f"{where}{problem} {_ONLY_UNDER_PLAIN_SERVE}")


def _problems_under_plain_serve(as_written: Tree, config: Config, placed: Config) -> Iterator[str]:
    """Yield what would go wrong if Ray's own commands ran the file, since they do not fill in defaults."""
    if "autoscaling_policy" not in as_written:
        yield "With no autoscaling_policy, counts do not follow the load, and a Drafter at zero stays there."
    resources = replica_resources(placed)
    for deployment in as_written["deployments"]:
        name = deployment["name"]
        options = deployment.get("ray_actor_options")
        if name not in config.deployments:  # Ray's commands keep a Drafter that placing has put inline
            yield f"{name} is listed, but these args build none, which fails the application."
        elif options is not None and resources[name].gpu_fraction and "num_gpus" not in options:
            yield f"{name}.ray_actor_options has no num_gpus, so it gets no GPU."
