"""A replica's own process: how it is set up, where it runs, and when it must stop."""

import asyncio
import gc
import logging
import os
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

import ray
from ray import serve

from leadout.deployments.link import Link, LinkServer

Location = dict[str, Any]  # "pid", "node" and "gpus", as /status shows them

_DRAIN_POLL_S = 0.5


def prepare_process() -> None:
    """Set up GPU visibility, logging and ports. Every replica and rank calls this first."""
    if not ray.get_gpu_ids():
        # Ray lets an actor that asked for no GPU see them all.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # Serve redirects sys.stderr to the replica's log file, but our messages are for the operator.
    logger = logging.getLogger("leadout")
    logger.addHandler(logging.StreamHandler(sys.__stderr__))
    logger.setLevel(logging.INFO)
    _bind_to_loopback()
    sys.unraisablehook = _report_unless_exit


def freeze_heap() -> None:
    """Exempt all that has been loaded from garbage collection, whose full passes would pause every stream."""
    gc.collect()
    gc.freeze()


def listen_for_links(accept: Callable[[bytes], Link]) -> LinkServer:
    """Listen on this node's address in the cluster, which is loopback on a single machine."""
    return LinkServer(ray.util.get_node_ip_address(), accept)


def actor_location() -> Location:
    """The process id, node and GPUs of the calling actor."""
    gpus = [int(gpu) if str(gpu).isdigit() else gpu for gpu in ray.get_gpu_ids()]
    return {"pid": os.getpid(), "node": ray.get_runtime_context().get_node_id(), "gpus": gpus}


def replica_location() -> Location:
    """The calling replica's location, with its id under "replica"."""
    return {"replica": serve.get_replica_context().replica_id.unique_id} | actor_location()


async def wait_for_drain() -> float:
    """Wait until Serve tells this replica to stop, and return the seconds left until it is killed.

    Serve has no hook for that: a destructor runs only after the last request has ended.
    """
    worker: Any = import_module("ray._private.worker").global_worker
    replica = worker.actors[worker.actor_id]._replica_impl
    while not replica._shutting_down:
        await asyncio.sleep(_DRAIN_POLL_S)
    return replica._deployment_config.graceful_shutdown_timeout_s - _DRAIN_POLL_S


def _report_unless_exit(unraisable: "sys.UnraisableHookArgs") -> None:
    """Print an exception that was raised in a destructor, unless it is SystemExit.

    Ray raises SystemExit at each SIGTERM. A second one lands in a destructor, and would read like a crash.
    """
    if not isinstance(unraisable.exc_value, SystemExit):
        sys.__unraisablehook__(unraisable)


def _bind_to_loopback() -> None:
    """On a loopback node, keep the replica's gRPC port there. Serve would open it on every interface."""
    node_address = ray.util.get_node_ip_address()
    if not node_address.startswith("127."):
        return
    serve_replica: Any = import_module("ray.serve._private.replica")
    add_port = serve_replica.add_port_to_grpc_server

    def add_loopback_port(server: Any, address: str) -> Any:
        return add_port(server, address.replace("[::]", node_address))

    serve_replica.add_port_to_grpc_server = add_loopback_port
