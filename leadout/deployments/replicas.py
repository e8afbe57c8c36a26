"""What the deployments share: where a replica runs and listens, and asking all the replicas of a pool."""

import logging
import os
import sys
from importlib import import_module
from typing import Any

import ray
from ray import serve
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

_ANSWER_TIMEOUT_S = 5.0


def settle_in() -> None:
    """The first thing that every replica does."""
    if not ray.get_gpu_ids():  # Ray would let it see every card
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # Serve turns a replica's sys.stderr into its log file, and our warnings are for the operator.
    logging.getLogger("leadout").addHandler(logging.StreamHandler(sys.__stderr__))
    _stay_on_loopback()


def _stay_on_loopback() -> None:
    """Serve opens a port for each replica on every interface, even on a loopback node, and has no setting."""
    node = ray.util.get_node_ip_address()
    if node.startswith("127."):
        private: Any = import_module("ray.serve._private.replica")
        bind = private.add_port_to_grpc_server
        private.add_port_to_grpc_server = lambda server, address: bind(server, address.replace("[::]", node))


def whereabouts() -> dict[str, Any]:
    context = ray.get_runtime_context()
    return {
        "replica": serve.get_replica_context().replica_id.unique_id,
        "pid": os.getpid(),
        "node": context.get_node_id(),
        "gpus": [int(gpu) if str(gpu).isdigit() else gpu for gpu in ray.get_gpu_ids()],
    }


async def ask_all(pool: DeploymentHandle | None, method: str) -> list[Any]:
    """Leaves out dead and draining replicas. One that has stalled makes it raise TimeoutError."""
    if pool is None:
        return []
    try:
        answers = await pool.broadcast(method).results_async(
            timeout_s=_ANSWER_TIMEOUT_S, return_exceptions=True
        )
    except DeploymentUnavailableError:
        return []
    return [answer for answer in answers if not isinstance(answer, BaseException)]
