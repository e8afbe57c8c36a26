"""Waits for a submitted config to take effect, says what it is waiting for, and raises if it fails."""

import re
import time
from collections.abc import Callable

from ray import serve
from ray.serve.schema import ApplicationStatusOverview

from leadout.cluster.application import POLL_PERIOD_S, serve_state, weight_states
from leadout.cluster.endpoint import Endpoint
from leadout.config import Config
from leadout.deployments.start_faults import StartFaults
from leadout.errors import StartupError

Report = Callable[[str], None]

# A replica waits out a fault for ever. A command has an operator to tell, and a config to go back to.
_START_FAULT_LIMIT_S = 120
_LIVE_WEIGHTS_LIMIT_S = 600  # in which a node may have to download them


def wait_until_serving(config: Config, report: Report) -> None:
    """Wait until every deployment of a model is healthy, and its `/health` passes."""
    endpoint = Endpoint.from_config(config)
    wait_until_running(config.name, report, lambda: not endpoint.reachable or endpoint.is_healthy())


def wait_until_running(name: str, report: Report, is_ready: Callable[[], bool] = lambda: True) -> None:
    """Wait until Serve calls an application running, and `is_ready` agrees."""
    faulty_since = None
    while True:
        status = _status_unless_failed(name)
        if status.status == "RUNNING" and is_ready():
            return
        fault = _start_fault(name)
        if fault is None:
            faulty_since = None
        elif faulty_since is None:
            faulty_since = time.monotonic()
        elif time.monotonic() - faulty_since > _START_FAULT_LIMIT_S:
            raise StartupError(fault)

        stage = fault or _describe_stage(status)
        if stage:
            report(stage)
        time.sleep(POLL_PERIOD_S)


def wait_until_reconfigured(config: Config) -> None:
    """Wait until the Routers have the config's `user_config`, though other replicas may still be starting."""
    user_config = config.deployments["Router"]["user_config"]
    while True:
        _status_unless_failed(config.name)
        state = serve_state()
        router = state.deployments(config.name).get("Router") if state else None
        if (
            router is not None
            and router["status"] != "UPDATING"
            and router["deployment_config"]["user_config"] == user_config
        ):
            return
        time.sleep(POLL_PERIOD_S)


def wait_until_weights_are_live(name: str, weights_id: str) -> None:
    """Wait until every running replica has the drafter's new weights, or raise with why one has not."""
    deadline = time.monotonic() + _LIVE_WEIGHTS_LIMIT_S
    while time.monotonic() < deadline:
        states = weight_states(name)
        if states is not None and all(state.id == weights_id for state in states):
            return
        for state in states or []:
            if state.id != weights_id and weights_id in state.faults:
                raise StartupError(f"A replica cannot take the drafter's weights: {state.faults[weights_id]}")
        time.sleep(POLL_PERIOD_S)
    raise StartupError(f"Not every replica took the drafter's weights within {_LIVE_WEIGHTS_LIMIT_S} s.")


def _describe_stage(status: ApplicationStatusOverview) -> str | None:
    deployments = status.deployments
    starting = sorted(name for name, deployment in deployments.items() if deployment.status != "HEALTHY")
    if not starting:
        return None
    # Serve says this of any replica that is slow to come up, also on a machine that is merely busy.
    if any("to be scheduled" in deployments[name].message for name in starting):
        return f"Starting {', '.join(starting)}, which may be waiting for resources"
    return f"Starting {', '.join(starting)}"


def _start_fault(name: str) -> str | None:
    """Return why one of an application's starting replicas cannot start, if any has said so."""
    faults = StartFaults(name).read()
    state = serve_state() if faults else None
    if state is None:
        return None
    for deployment_name, deployment in state.deployments(name).items():
        fault = faults.get(deployment_name)
        starting = [
            replica["replica_id"] for replica in deployment["replicas"] if replica["state"] == "STARTING"
        ]
        if fault is not None and fault["replica"] in starting:
            return f"A {deployment_name} cannot start: {fault['cause']}"
    return None


def _status_unless_failed(name: str) -> ApplicationStatusOverview:
    """Return an application's status, or raise with the cause if it has failed to deploy."""
    applications = serve.status().applications
    status = applications.get(name)
    if status is None or status.status == "DELETING":
        raise StartupError(f"The application {name} was stopped.")
    if status.status == "DEPLOY_FAILED":
        where = f"In the application {name}: " if len(applications) > 1 else ""
        raise StartupError(where + _failure_cause(status))
    return status


def _failure_cause(status: ApplicationStatusOverview) -> str:
    """Pick the cause out of the tracebacks that Serve reports: our last `StartupError`, or any last error."""
    messages = [status.message] + [deployment.message for deployment in status.deployments.values()]
    tracebacks = "\n".join(messages).strip()
    own_errors = re.findall(r"^leadout\.errors\.\w+: (.+)$", tracebacks, re.MULTILINE)
    if own_errors:
        return own_errors[-1]
    other_errors = re.findall(r"^[\w.]+(?:Error|Exception): .+$", tracebacks, re.MULTILINE)
    if other_errors:
        return f"{status.message.splitlines()[0]} {other_errors[-1]} (Serve's logs have the rest.)"
    return tracebacks
