"""Controls leadout's application on a running Ray: submits it, waits until it serves, and removes it."""

import logging
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray
from ray import serve
from ray.serve.schema import ApplicationStatusOverview, ServeDeploySchema

from leadout.api.keys import ApiKey
from leadout.cluster.api_keys import store_api_keys
from leadout.cluster.endpoint import Endpoint
from leadout.cluster.environment import CONTROLLER_ENVIRONMENT
from leadout.cluster.resources import HEAD_RESOURCE, MARKER_AMOUNT
from leadout.config import Config, Tree
from leadout.errors import LeadoutError, StartupError

_POLL_PERIOD_S = 0.5
_API_KEY_RELOAD_TIMEOUT_S = 30


def expand_home_in_model_paths(config: Config) -> None:
    """Expand `~` in the config's model paths, because an embedded Ray's processes have another home."""
    args = config.application["args"]
    if args["model"].startswith("~") and not args.get("served_model_name"):
        args["served_model_name"] = args["model"]  # clients know it by the name as it was written
    for block in args, args.get("speculative_config") or {}:
        if block.get("model", "").startswith("~"):
            block["model"] = str(Path(block["model"]).expanduser())


def resolve_on_head(config: Config, single_machine: bool = False, download_weights: bool = False) -> bool:
    """Run `preflight.resolve_and_store` on the head node, with the cluster's own files and hub token."""
    as_task = ray.remote(
        num_cpus=0,
        resources={HEAD_RESOURCE: MARKER_AMOUNT},
        max_calls=1,
        runtime_env=config.application.get("runtime_env", {}),
    )
    try:
        return ray.get(as_task(_resolve_task).remote(config.tree, single_machine, download_weights))
    except ray.exceptions.RayError as error:
        raise StartupError(str(getattr(error, "cause", error))) from error


def _resolve_task(tree: Tree, single_machine: bool, download_weights: bool) -> bool:
    from leadout.cluster.preflight import resolve_and_store  # only the head need import torch

    return resolve_and_store(Config.parse(tree), single_machine, download_weights)


def serve_details() -> Tree | None:
    """Return Serve's description of all its applications, or None if Serve is not running."""
    client = _serve_client()
    if client is None:
        return None
    return client.get_serve_details()


def submit(config: Config, external_cluster: bool) -> None:
    """Hand the whole config to Serve, which is started first if it is not running. This does not wait."""
    schema = ServeDeploySchema.model_validate(config.tree)
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)
    if not serve_details():
        serve.start(
            proxy_location=schema.proxy_location,
            http_options=config.http_options,
            controller_options=_controller_options(config, external_cluster),
        )
    # serve.run cannot carry an application's autoscaling policy, so this uses the private client.
    _serve_client().deploy_apps(schema)


@contextmanager
def deployed(config: Config, external_cluster: bool, api_keys: Sequence[ApiKey]) -> Iterator[None]:
    """Run the application for the length of the block, then drain and remove it.

    An external cluster is left as it was found.
    """
    details = serve_details()
    if details:
        _require_no_conflict(config, details)
    if external_cluster:
        resolve_on_head(config)
    store_api_keys(api_keys)
    try:
        submit(config, external_cluster)
        yield
    finally:
        if _serve_client() is not None:
            _delete_applications(config.application_names)
            if external_cluster and not details and not serve.status().applications:
                serve.shutdown()
        store_api_keys([])


def wait_until_serving(config: Config, report: Callable[[str], None]) -> Endpoint:
    """Wait until every deployment is healthy and `/health` passes. `report` is told what is awaited."""
    endpoint = Endpoint.from_config(config)
    while True:
        status = _status_unless_failed(config)
        if status.status == "RUNNING" and (not endpoint.reachable or endpoint.is_healthy()):
            return endpoint
        deployments = status.deployments
        starting = sorted(name for name, deployment in deployments.items() if deployment.status != "HEALTHY")
        if any("to be scheduled" in deployments[name].message for name in starting):
            report(f"Waiting for resources for {', '.join(starting)}")
        elif starting:
            report(f"Starting {', '.join(starting)}")
        time.sleep(_POLL_PERIOD_S)


def wait_until_reconfigured(config: Config) -> None:
    """Wait until the Routers have the config's `user_config`, though other replicas may still be starting."""
    user_config = config.deployments["Router"]["user_config"]
    while True:
        _status_unless_failed(config)
        router = _deployment_details(config).get("Router")
        if (
            router is not None
            and router["status"] != "UPDATING"
            and router["deployment_config"]["user_config"] == user_config
        ):
            return
        time.sleep(_POLL_PERIOD_S)


def replica_counts(config: Config) -> dict[str, tuple[int, int]]:
    """Return how many replicas of each deployment are running, and how many Serve wants."""
    counts = {}
    for name, deployment in _deployment_details(config).items():
        running = sum(replica["state"] == "RUNNING" for replica in deployment["replicas"])
        counts[name] = (running, deployment["target_num_replicas"])
    return counts


def reload_api_keys(config: Config) -> None:
    """Make every running Router read the stored API keys, and wait until it has."""
    running, _ = replica_counts(config).get("Router", (0, 0))
    if not running:  # a Router reads them as it starts
        return
    routers = serve.get_deployment_handle("Router", config.application["name"])
    try:
        routers.broadcast("reload_api_keys").results(timeout_s=_API_KEY_RELOAD_TIMEOUT_S)
    except (TimeoutError, ray.exceptions.RayError, serve.exceptions.RayServeException) as error:
        raise LeadoutError(
            f"The API keys are stored, but not every Router has confirmed that it uses them: {error!r}"
        ) from error


def _serve_client() -> Any:
    """Return Serve's private client, or None if Serve is not running."""
    return serve.context._get_global_client(raise_if_no_controller_running=False)


def _deployment_details(config: Config) -> dict[str, Tree]:
    applications = _serve_client().get_serve_details()["applications"]
    return applications[config.application["name"]]["deployments"]


def _controller_options(config: Config, external_cluster: bool) -> Tree | None:
    """Return the options of Serve's controller. On an external cluster it lacks our environment variables."""
    env_vars = config.tree.get("controller_options", {}).get("runtime_env", {}).get("env_vars", {})
    if not external_cluster and not env_vars:
        return None
    return {"runtime_env": {"env_vars": CONTROLLER_ENVIRONMENT | env_vars}}


def _delete_applications(names: list[str]) -> None:
    """Delete applications, and wait for as long as they take to drain."""
    _serve_client().delete_apps(names, blocking=False)
    while any(name in names for name in serve.status().applications):
        time.sleep(_POLL_PERIOD_S)


def _require_no_conflict(config: Config, details: Tree) -> None:
    """Refuse to replace an application that Serve already runs, or to ask it for another address."""
    for name, application in details["applications"].items():
        # Submitting a config removes every application that an earlier config made.
        if name in config.application_names or application["source"] == "declarative":
            raise StartupError(
                f"The cluster already runs the Serve application {name}, which this would replace. "
                "`leadout apply` updates one."
            )
    host = details["http_options"]["host"]
    port = details["http_options"]["port"]
    if host != config.http_options["host"] or port != config.http_options["port"]:
        raise StartupError(f"Serve already listens on this cluster: use --host {host} --port {port}.")


def _status_unless_failed(config: Config) -> ApplicationStatusOverview:
    """Return the application's status, or raise with the cause if it has failed to deploy."""
    status = serve.status().applications[config.application["name"]]
    if status.status == "DEPLOY_FAILED":
        raise StartupError(_failure_cause(status))
    return status


def _failure_cause(status: ApplicationStatusOverview) -> str:
    """Pick the cause out of the tracebacks that Serve reports: our last `StartupError`, or any last error."""
    messages = [status.message] + [deployment.message for deployment in status.deployments.values()]
    tracebacks = "\n".join(messages).strip()
    startup_errors = re.findall(r"^leadout\.errors\.StartupError: (.+)$", tracebacks, re.MULTILINE)
    if startup_errors:
        return startup_errors[-1]
    other_errors = re.findall(r"^[\w.]+(?:Error|Exception): .+$", tracebacks, re.MULTILINE)
    if other_errors:
        return f"{status.message.splitlines()[0]} {other_errors[-1]} (Serve's logs have the rest.)"
    return tracebacks
