"""Our application on a running Ray: submit it, wait until it serves, and take it down."""

import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray import serve
from ray.serve.schema import ApplicationStatusOverview, ServeDeploySchema

from leadout.cluster.capacity import Cluster
from leadout.cluster.environment import EVERY_NODE
from leadout.cluster.notes import leave_key
from leadout.cluster.placement import HEAD
from leadout.cluster.progress import warn
from leadout.config import Config, Tree
from leadout.errors import StartupError
from leadout.machine import API_KEY

_POLL_S = 0.5


class Endpoint(NamedTuple):
    host: str
    port: int
    prefix: str
    in_reach: bool  # another node's loopback is not

    @classmethod
    def of(cls, config: Config) -> "Endpoint":
        http, head = config.tree["http_options"], Cluster.joined().head_ip
        here, prefix = head == ray.util.get_node_ip_address(), config.application.get("route_prefix") or "/"
        everywhere = {"0.0.0.0": "127.0.0.1" if here else head, "::": "::1" if here else head}
        host = everywhere.get(http["host"], http["host"])
        return cls(host, http["port"], prefix.rstrip("/"), here or host == head)

    @property
    def url(self) -> str:
        return f"http://{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}{self.prefix}"

    def healthy(self) -> bool:
        with closing(HTTPConnection(self.host, self.port, timeout=10)) as connection:
            try:
                connection.request("GET", f"{self.prefix}/health")
                return connection.getresponse().status == 200
            except (OSError, HTTPException):
                return False


def expand_home(config: Config) -> None:
    """An embedded Ray's processes have another home."""
    args = config.application["args"]
    if args["model"].startswith("~"):
        args["served_model_name"] = config.settings.model_name
    for settings in args, args.get("speculative_config") or {}:
        if settings.get("model", "").startswith("~"):
            settings["model"] = str(Path(settings["model"]).expanduser())


def warn_if_open(config: Config, api_key: str | None) -> None:
    host = config.tree["http_options"]["host"]
    if not api_key and host not in ("localhost", "::1") and not host.startswith("127."):
        warn(f"Listening on {host} with no API key, so anyone who can reach it can use it. Set {API_KEY}.")


def prepare_on_head(config: Config, only_machine: bool = False, fetch: bool = False) -> bool:
    """Checks the models with the cluster's own files and hub token. Returns whether its RAM has room now."""
    environment = config.application.get("runtime_env", {})
    task = ray.remote(num_cpus=0, resources={HEAD: 0.001}, max_calls=1, runtime_env=environment)(_prepare)
    try:
        return ray.get(task.remote(config.tree, only_machine, fetch))
    except ray.exceptions.RayError as error:
        raise StartupError(str(getattr(error, "cause", error))) from error


def _prepare(tree: Tree, only_machine: bool, fetch: bool) -> bool:
    from leadout.cluster.preflight import prepare  # only the head need import torch

    return prepare(Config.parse(tree), only_machine, fetch)


def serve_details() -> Tree | None:
    client: Any = serve.context._get_global_client(raise_if_no_controller_running=False)
    return client.get_serve_details() if client else None


def submit(config: Config, joined: bool) -> None:
    """Starts Serve if need be."""
    schema = ServeDeploySchema.model_validate(config.tree)
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)
    if not serve_details():
        controller = config.tree.get("controller_options", {}).get("runtime_env", {}).get("env_vars", {})
        serve.start(
            proxy_location=schema.proxy_location,
            http_options=config.tree["http_options"],
            controller_options={"runtime_env": {"env_vars": EVERY_NODE | controller}}
            if joined or controller
            else None,
        )
    # serve.run cannot carry an application's autoscaling policy, so the whole config goes to this client.
    client: Any = serve.context._get_global_client()
    client.deploy_apps(schema)


@contextmanager
def deployed(config: Config, joined: bool, api_key: str | None) -> Iterator[None]:
    """On leaving, streams drain and the application is removed. A joined cluster is left as found."""
    names, http = config.application_names, config.tree["http_options"]
    if found := serve_details():
        _require_room(found, names, http["host"], http["port"])
    if joined:
        prepare_on_head(config)
    leave_key(api_key)
    try:
        submit(config, joined)
        yield
    finally:
        if client := serve.context._get_global_client(raise_if_no_controller_running=False):
            client.delete_apps(names, blocking=False)
            while (running := serve.status().applications.keys()) & names:
                time.sleep(_POLL_S)
            if joined and not found and not running:
                serve.shutdown()
        leave_key(None)


def _require_room(details: dict[str, Any], names: list[str], host: str, port: int) -> None:
    for name, running in details["applications"].items():
        if name in names or running["source"] == "declarative":
            raise StartupError(
                f"The cluster already runs the Serve application {name}, which this would replace. "
                "`leadout apply` updates one."
            )
    theirs = details["http_options"]
    if (theirs["host"], theirs["port"]) != (host, port):
        raise StartupError(
            f"Serve already listens on this cluster: use --host {theirs['host']} --port {theirs['port']}."
        )


def wait_until_serving(config: Config, report: Callable[[str], None]) -> Endpoint:
    name, endpoint = config.application["name"], Endpoint.of(config)
    while True:
        status = serve.status().applications[name]
        if status.status == "DEPLOY_FAILED":
            raise StartupError(_cause(status))
        if status.status == "RUNNING" and (not endpoint.in_reach or endpoint.healthy()):
            return endpoint
        starting = [each for each, deployment in status.deployments.items() if deployment.status != "HEALTHY"]
        if starting:
            stuck = any("to be scheduled" in each.message for each in status.deployments.values())
            report(f"{'Waiting for resources for' if stuck else 'Starting'} {', '.join(sorted(starting))}")
        time.sleep(_POLL_S)


def wait_until_told(config: Config) -> None:
    """For a change that restarts nothing. A replica that is waiting for a node must not hold it up."""
    name, wanted = config.application["name"], config.deployments["Router"]["user_config"]
    while (status := serve.status().applications[name]).status != "DEPLOY_FAILED":
        router = (serve_details() or {})["applications"][name]["deployments"].get("Router")
        if router and router["status"] != "UPDATING" and router["deployment_config"]["user_config"] == wanted:
            return
        time.sleep(_POLL_S)
    raise StartupError(_cause(status))


def _cause(status: ApplicationStatusOverview) -> str:
    """Serve reports a whole traceback. Its last error is the cause, and ours need only their message."""
    report = "\n".join([status.message, *(each.message for each in status.deployments.values())]).strip()
    ours = re.findall(r"^leadout\.errors\.StartupError: (.+)$", report, re.MULTILINE)
    others = re.findall(r"^[\w.]+(?:Error|Exception): .+$", report, re.MULTILINE)
    if others and not ours:
        return f"{status.message.splitlines()[0]} {others[-1]} (Serve's logs have the rest.)"
    return ours[-1] if ours else report
