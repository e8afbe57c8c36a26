"""Controls the applications on a running Ray: submits them, asks after them, and removes them."""

import logging
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.schema import ServeDeploySchema

from leadout.api.keys import ApiKey
from leadout.cluster.api_keys import store_api_keys
from leadout.cluster.environment import CONTROLLER_ENVIRONMENT
from leadout.cluster.resolved_config_store import forget_all_but
from leadout.cluster.resources import HEAD_RESOURCE, MARKER_AMOUNT
from leadout.cluster.serve_state import ServeState
from leadout.config import Config, SystemConfig, Tree
from leadout.engine.config import EngineSettings
from leadout.engine.fingerprint import Fingerprint, ModelFiles
from leadout.errors import LeadoutError, StartupError

T = TypeVar("T")

POLL_PERIOD_S = 0.5
_CALL_TIMEOUT_S = 30
_CALL_ERRORS = (TimeoutError, RayError, RayServeException)


def expand_home_in_model_paths(config: Config) -> Config:
    """Return a copy with `~` expanded in its paths, because an embedded Ray's processes have another home."""
    expanded = Config.parse(config.tree)
    args = expanded.application["args"]
    if args["model"].startswith("~") and not args.get("served_model_name"):
        args["served_model_name"] = args["model"]  # clients know it by the name as it was written
    for block in args, args.get("speculative_config") or {}:
        if block.get("model", "").startswith("~"):
            block["model"] = str(Path(block["model"]).expanduser())
    learn = (args.get("speculative_config") or {}).get("learn")
    if learn:
        learn["path"] = str(Path(learn["path"]).expanduser())
    for key in "base_model", "chat_template":
        if (args.get(key) or "").startswith("~/"):
            args[key] = str(Path(args[key]).expanduser())
    return Config.parse(expanded.tree)


def resolve_on_head(config: Config, single_machine: bool = False, download_weights: bool = False) -> bool:
    """Run `preflight.resolve_and_store` on the head node, with the cluster's own files and hub token."""
    return _run_on_head(config, _resolve_task, config.tree, single_machine, download_weights)


def check_live_weights_on_head(config: Config, running_args: Tree, fetch: bool) -> Tree | None:
    """Run `preflight.describe_live_weights` on the head node."""
    return _run_on_head(config, _live_weights_task, config.tree, running_args, fetch)


def fingerprint_on_head(config: Config) -> Fingerprint:
    """Hash the local files that a config names, as the head node sees them now."""

    # Nested, so that it is sent by value and the task need not import this module and Serve.
    def fingerprint(settings: EngineSettings) -> Fingerprint:
        return ModelFiles.from_settings(settings).fingerprint()

    return _run_on_head(config, fingerprint, config.settings)


def warm_up_build_worker() -> None:
    """Have a worker import what `build_app` needs, while Serve's controller starts. This does not wait.

    Ray gives the task that builds an application to that worker, which is idle by then.
    """

    @ray.remote(num_cpus=0)
    def import_builder() -> None:
        import_module("leadout.cluster.app")

    import_builder.remote()


def serve_state() -> ServeState | None:
    """Return what Serve runs now, or None if Serve is not running."""
    client = _serve_client()
    if client is None:
        return None
    return ServeState(client.get_serve_details())


def submit(system: SystemConfig, external_cluster: bool) -> None:
    """Hand the whole config to Serve, which is started first if it is not running. This does not wait."""
    schema = ServeDeploySchema.model_validate(system.tree)
    _hide_serve_info_logs()
    if _serve_client() is None:
        serve.start(
            proxy_location=schema.proxy_location,
            http_options=system.http_options,
            controller_options=_controller_options(system, external_cluster),
        )
    # serve.run cannot carry an application's autoscaling policy, so this uses the private client.
    _serve_client().deploy_apps(schema)


def remove(names: Collection[str], wait: bool = True) -> None:
    """Drain and remove these applications, and leave the others as they are."""
    state = serve_state()
    if state is None:
        return
    configured = state.configured_applications
    kept = [application for name, application in configured.items() if name not in names]
    if len(kept) < len(configured):
        # By a config without them. Were they only deleted, a restarted controller would bring them back.
        tree = {"applications": kept, "target_capacity": state.details.get("target_capacity")}
        _serve_client().deploy_apps(ServeDeploySchema.model_validate(tree))
    while wait and any(name in names for name in serve.status().applications):
        time.sleep(POLL_PERIOD_S)

    kept_models = [application for name, application in state.models.items() if name not in names]
    forget_all_but(application["args"] for application in kept_models)
    if not kept_models:
        store_api_keys([])


@contextmanager
def deployed(system: SystemConfig, external_cluster: bool, api_keys: Sequence[ApiKey]) -> Iterator[None]:
    """Run a config's applications for the length of the block, then drain and remove them.

    An external cluster is left as it was found.
    """
    state = serve_state()
    if state:
        _require_no_conflict(system, state)
    if external_cluster:
        for model in system.models:
            resolve_on_head(model)
    store_api_keys(api_keys)
    try:
        submit(system, external_cluster)
        yield
    finally:
        names = system.application_names
        final_state = serve_state()
        if final_state and not external_cluster:  # `leadout apply` may have added some
            names = [*names, *final_state.configured_applications]
        remove(names)
        if final_state and external_cluster and not state and not serve.status().applications:
            serve.shutdown()


def replica_counts(name: str) -> dict[str, tuple[int, int]]:
    """Return how many replicas of each of an application's deployments run, and how many Serve wants."""
    state = serve_state()
    assert state
    running = state.count_replicas(name, "RUNNING")
    return {
        deployment_name: (running[deployment_name], deployment["target_num_replicas"])
        for deployment_name, deployment in state.deployments(name).items()
    }


def reload_api_keys() -> None:
    """Make every model's running Routers read the stored API keys, and wait until they have."""
    state = serve_state()
    if state is None:
        return
    try:
        _call_running_routers(state, "reload_api_keys")  # one that is starting reads them by itself
    except _CALL_ERRORS as error:
        raise LeadoutError(
            f"The API keys are stored, but not every Router has confirmed that it uses them: {error!r}"
        ) from error


def api_keys_of_routers(state: ServeState) -> list[ApiKey]:
    """Return the API keys that the running Routers take, including those from their nodes' environment."""
    try:
        answers = _call_running_routers(state, "list_api_keys")
    except _CALL_ERRORS as error:
        raise LeadoutError(f"Nothing was changed, as a Router did not list its keys: {error!r}") from error
    keys_by_digest = {key.digest: key for keys in answers for key in keys}
    return list(keys_by_digest.values())


def weight_states(name: str) -> list[Any] | None:
    """Return the `WeightState` of each replica that holds part of the drafter, if all of them answer."""
    state = serve_state()
    assert state
    try:
        answers = _call_running(state, name, "Target", "weight_state")
        answers += _call_running(state, name, "Drafter", "weight_state")
    except _CALL_ERRORS:
        return None
    return [answer for answer in answers if answer]


def _call_running_routers(state: ServeState, method: str) -> list[Any]:
    """Call a method of every model's running Routers, and return their answers."""
    return [answer for name in state.models for answer in _call_running(state, name, "Router", method)]


def _call_running(state: ServeState, name: str, deployment: str, method: str) -> list[Any]:
    """Call a method of the running replicas of one of an application's deployments."""
    if not state.count_replicas(name, "RUNNING").get(deployment):
        return []
    _hide_serve_info_logs()
    replicas = serve.get_deployment_handle(deployment, name)
    return list(replicas.broadcast(method).results(timeout_s=_CALL_TIMEOUT_S))


def _hide_serve_info_logs() -> None:
    """Keep Serve's INFO lines out of the command's output. Calling this again adds no second filter."""
    logging.getLogger("ray.serve").addFilter(_is_warning_or_worse)


def _is_warning_or_worse(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.WARNING


def _run_on_head(config: Config, function: Callable[..., T], *args: Any) -> T:
    as_task = ray.remote(
        num_cpus=0,
        resources={HEAD_RESOURCE: MARKER_AMOUNT},
        max_calls=1,
        runtime_env=config.application.get("runtime_env", {}),
    )
    try:
        return ray.get(as_task(function).remote(*args))
    except RayError as error:
        raise StartupError(str(getattr(error, "cause", error))) from error


def _resolve_task(tree: Tree, single_machine: bool, download_weights: bool) -> bool:
    from leadout.cluster.preflight import resolve_and_store  # only the head need import torch

    return resolve_and_store(Config.parse(tree), single_machine, download_weights)


def _live_weights_task(tree: Tree, running_args: Tree, fetch: bool) -> Tree | None:
    from leadout.cluster.preflight import describe_live_weights

    return describe_live_weights(Config.parse(tree), running_args, fetch)


def _serve_client() -> Any:
    """Return Serve's private client, or None if Serve is not running."""
    return serve.context._get_global_client(raise_if_no_controller_running=False)


def _controller_options(system: SystemConfig, external_cluster: bool) -> Tree | None:
    """Return the options of Serve's controller. On an external cluster it lacks our environment variables."""
    env_vars = system.tree.get("controller_options", {}).get("runtime_env", {}).get("env_vars", {})
    if not external_cluster and not env_vars:
        return None
    return {"runtime_env": {"env_vars": CONTROLLER_ENVIRONMENT | env_vars}}


def _require_no_conflict(system: SystemConfig, state: ServeState) -> None:
    """Refuse to replace an application that Serve already runs, or to ask it for another address."""
    for name in state.details["applications"]:
        # Submitting a config removes every application that an earlier config made.
        if name in system.application_names or name in state.configured_applications:
            raise StartupError(
                f"The cluster already runs the Serve application {name}, which this would replace. "
                "`leadout apply` updates one."
            )
    state.require_others_kept(system)
    host = state.details["http_options"]["host"]
    port = state.details["http_options"]["port"]
    if host != system.http_options["host"] or port != system.http_options["port"]:
        raise StartupError(f"Serve already listens on this cluster: use --host {host} --port {port}.")
