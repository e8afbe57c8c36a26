"""What the deployments share: where a replica runs and listens, and asking all the replicas of a pool."""

import asyncio
import logging
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import DeploymentUnavailableError, RayServeException
from ray.serve.handle import DeploymentHandle

Location = dict[str, Any]  # pid, node and gpus

_ANSWER_TIMEOUT_S, _DRAIN_POLL_S = 4.0, 0.5


def settle_in() -> None:
    """The first thing that every replica does."""
    if not ray.get_gpu_ids():  # Ray would let it see every card
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # Serve turns a replica's sys.stderr into its log file, and our messages are for the operator.
    logging.getLogger("leadout").addHandler(logging.StreamHandler(sys.__stderr__))
    logging.getLogger("leadout").setLevel(logging.INFO)
    _stay_on_loopback()
    sys.unraisablehook = _report_all_but_exits


def _report_all_but_exits(ignored: "sys.UnraisableHookArgs") -> None:
    """Ray raises SystemExit at each SIGTERM. A second one lands in a destructor, and reads like a crash."""
    if not isinstance(ignored.exc_value, SystemExit):
        sys.__unraisablehook__(ignored)


def _stay_on_loopback() -> None:
    """Serve opens a port for each replica on every interface, even on a loopback node, and has no setting."""
    node = ray.util.get_node_ip_address()
    if node.startswith("127."):
        private: Any = import_module("ray.serve._private.replica")
        bind = private.add_port_to_grpc_server
        private.add_port_to_grpc_server = lambda server, address: bind(server, address.replace("[::]", node))


def actor_location() -> Location:
    gpus = [int(gpu) if str(gpu).isdigit() else gpu for gpu in ray.get_gpu_ids()]
    return {"pid": os.getpid(), "node": ray.get_runtime_context().get_node_id(), "gpus": gpus}


def replica_location() -> Location:
    return {"replica": serve.get_replica_context().replica_id.unique_id} | actor_location()


async def drain_notice() -> float:
    """Returns once this replica is told to stop, with the seconds left until it is killed.

    Serve has no hook for that: a destructor runs only after the last request has ended.
    """
    worker: Any = import_module("ray._private.worker").global_worker
    replica = worker.actors[worker.actor_id]._replica_impl
    while not replica._shutting_down:
        await asyncio.sleep(_DRAIN_POLL_S)
    return replica._deployment_config.graceful_shutdown_timeout_s - _DRAIN_POLL_S


async def ask_all(
    pool: DeploymentHandle | None, method: str, enough: Callable[[Any], bool] | None = None
) -> list[Any]:
    """Leaves out replicas that are dead, draining or stalled. It stops at an answer that is `enough`."""
    if pool is None:
        return []
    try:
        # The public call gives all the answers or none.
        calls = await asyncio.wait_for(
            pool.broadcast(method)._fetch_replica_results_async(), _ANSWER_TIMEOUT_S
        )
    except (DeploymentUnavailableError, TimeoutError):
        return []
    waits = [asyncio.ensure_future(_answer(call)) for call in calls]
    for wait in asyncio.as_completed(waits):
        if (answer := await wait) is not None and enough and enough(answer):
            return [answer]
    return [answer for wait in waits if (answer := wait.result()) is not None]


async def _answer(call: Any) -> Any:
    with suppress(RayError, RayServeException, TimeoutError):
        return await asyncio.wait_for(call.get_async(), _ANSWER_TIMEOUT_S)
