"""Our application on a running Ray: submit it, wait until it serves, and take it down."""

import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException
from typing import Any, NamedTuple

from ray import serve
from ray.serve.schema import ApplicationStatusOverview, ServeDeploySchema

from leadout.cluster.environment import EVERY_NODE
from leadout.config import Config
from leadout.errors import StartupError

_POLL_S = 0.5


class Endpoint(NamedTuple):
    host: str
    port: int
    prefix: str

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


@contextmanager
def deployed(config: Config, joined: bool) -> Iterator[Endpoint]:
    """On leaving, streams drain and the application is removed. A joined cluster is left as found."""
    schema = ServeDeploySchema.model_validate(config.tree)
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)
    names, http = [each.name for each in schema.applications], schema.http_options
    # serve.run cannot carry an application's autoscaling policy, so the whole config goes to this client.
    found: Any = serve.context._get_global_client(raise_if_no_controller_running=False)
    if found:
        _require_room(found.get_serve_details(), names, http.host, http.port)
    else:
        controller = config.tree.get("controller_options", {}).get("runtime_env", {}).get("env_vars", {})
        serve.start(
            proxy_location=schema.proxy_location,
            http_options=config.tree["http_options"],
            controller_options={"runtime_env": {"env_vars": EVERY_NODE | controller}}
            if joined or controller
            else None,
        )
    client: Any = serve.context._get_global_client()
    try:
        client.deploy_apps(schema)
        prefix = (config.application.get("route_prefix") or "/").rstrip("/")
        yield Endpoint({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(http.host, http.host), http.port, prefix)
    finally:
        client.delete_apps(names, blocking=False)
        while (running := serve.status().applications.keys()) & names:
            time.sleep(_POLL_S)
        if joined and not found and not running:
            serve.shutdown()


def _require_room(details: dict[str, Any], names: list[str], host: str, port: int) -> None:
    for name, running in details["applications"].items():
        if name in names or running["source"] == "declarative":
            raise StartupError(
                f"The cluster already runs the Serve application {name}, which this would replace."
            )
    theirs = details["http_options"]
    if (theirs["host"], theirs["port"]) != (host, port):
        raise StartupError(
            f"Serve already listens on this cluster: use --host {theirs['host']} --port {theirs['port']}."
        )


def wait_until_serving(name: str, endpoint: Endpoint, report: Callable[[str], None]) -> None:
    while True:
        status = serve.status().applications[name]
        if status.status == "DEPLOY_FAILED":
            raise StartupError(_cause(status))
        if status.status == "RUNNING" and endpoint.healthy():
            return
        starting = [each for each, deployment in status.deployments.items() if deployment.status != "HEALTHY"]
        if starting:
            stuck = any("to be scheduled" in each.message for each in status.deployments.values())
            report(f"{'Waiting for resources for' if stuck else 'Starting'} {', '.join(sorted(starting))}")
        time.sleep(_POLL_S)


def _cause(status: ApplicationStatusOverview) -> str:
    """Serve reports a whole traceback. Our own errors need only their message."""
    report = "\n".join([status.message, *(each.message for each in status.deployments.values())]).strip()
    ours = re.findall(r"^leadout\.errors\.StartupError: (.+)$", report, re.MULTILINE)
    return ours[-1] if ours else report
