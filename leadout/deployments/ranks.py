"""The tensor-parallel ranks of one replica. The replica is rank 0, and starts an actor for each other."""

import asyncio
import logging
import os
import socket
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import ray
import torch
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from leadout.deployments.replicas import Location, actor_location, prepare_process
from leadout.deployments.wire import Address, authenticate, connect, open_listener
from leadout.distributed.group import ConnectedTensorParallelGroup
from leadout.engine.checkpoint import Checkpoint
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.worker.model_runner import ModelRunner
from leadout.errors import StartupError
from leadout.kernels.backends import default_device

logger = logging.getLogger(__name__)


class RankWorker:
    """The actor of one rank after the first. Its work arrives over a socket, and Ray only watches it."""

    def __init__(self) -> None:
        prepare_process()

    def location(self) -> Location:
        return actor_location()

    def run(
        self,
        resolved: ResolvedConfig,
        is_target: bool,
        rank: int,
        locations: Sequence[Location],
        leader: Address,
    ) -> NoReturn:
        """Load this rank's shard of the target or the drafter, and run what rank 0 broadcasts."""
        checkpoint = resolved.checkpoints[0 if is_target else 1]
        # These outlive a failure, so that rank 0 learns its cause before it finds the sockets closed.
        self._connection = connect(leader)
        self._group = _join_group(resolved, rank, locations, [self._connection])
        # Rank 0 has checked only its own node's files.
        with resolved.unchanged_files(["weights" if is_target else "drafter"]):
            runner = ModelRunner.load(resolved, checkpoint, group=self._group)
        runner.follow()


class Ranks:
    """Starts and watches a replica's rank workers.

    A replica that loses a rank is of no use, and may be stuck in a collective for good, so it exits.
    """

    def __init__(self) -> None:
        self._workers: list[Any] = []
        self._worker_locations: list[Location] = []

    def load(self, resolved: ResolvedConfig, checkpoint: Checkpoint) -> ModelRunner:
        """Load a checkpoint on as many ranks as it is sharded for, and return rank 0's model runner."""
        if checkpoint.ranks == 1:
            return ModelRunner.load(resolved, checkpoint)

        self._workers = _start_workers(checkpoint.ranks)
        self._worker_locations = ray.get([worker.location.remote() for worker in self._workers])
        locations = [actor_location(), *self._worker_locations]
        listener, address = open_listener(ray.util.get_node_ip_address())
        is_target = checkpoint is resolved.target
        # A worker's call ends only if the worker fails.
        worker_calls = {
            rank: worker.run.remote(resolved, is_target, rank, locations, address).future()
            for rank, worker in enumerate(self._workers, start=1)
        }

        def load_rank_zero() -> ModelRunner:
            connections = _accept_workers(listener, address.key, len(self._workers))
            group = _join_group(resolved, 0, locations, connections)
            return ModelRunner.load(resolved, checkpoint, group=group)

        # On a thread, which is abandoned if it is left waiting for a rank that has failed.
        loading = ThreadPoolExecutor(1).submit(load_rank_zero)
        wait([loading, *worker_calls.values()], return_when=FIRST_COMPLETED)
        for rank, call in worker_calls.items():
            if call.done():
                raise StartupError(f"Rank {rank} failed to start: {_cause(call)}") from call.exception()
        runner = loading.result()
        for rank, call in worker_calls.items():
            call.add_done_callback(partial(_exit_after_rank_failure, rank))
        return runner

    def locations(self) -> list[Location]:
        """The location of each rank after the first."""
        return self._worker_locations

    async def check_health(self) -> None:
        """Ping every worker, so that a frozen one makes Serve's health check time out."""
        await asyncio.gather(*(worker.location.remote() for worker in self._workers))


def _start_workers(num_ranks: int) -> list[Any]:
    """Start an actor in each bundle of the replica's placement group but the first."""
    placement_group = ray.util.get_current_placement_group()
    bundles = placement_group.bundle_specs if placement_group else []
    if placement_group is None or len(bundles) != num_ranks:
        raise StartupError(
            f"{num_ranks} ranks need as many placement_group_bundles, and this replica has {len(bundles)}. "
            "Leave that key out of the config."
        )
    workers = []
    for rank in range(1, num_ranks):
        resources = dict(bundles[rank])
        options = {
            "num_cpus": resources.pop("CPU", 0),
            "num_gpus": resources.pop("GPU", 0),
            "memory": resources.pop("memory", None),
            "resources": resources,
            "scheduling_strategy": PlacementGroupSchedulingStrategy(placement_group, rank),
            "max_concurrency": 2,  # `run` never returns, and health checks need a thread too
        }
        workers.append(ray.remote(RankWorker).options(**options).remote())
    return workers


def _accept_workers(listener: socket.socket, key: bytes, num_workers: int) -> list[Connection]:
    """Accept a connection from every worker, ignoring callers that lack the key."""
    connections: list[Connection] = []
    with listener:
        while len(connections) < num_workers:
            with suppress(ConnectionError, BlockingIOError, EOFError, AuthenticationError):
                caller, _ = listener.accept()
                connections.append(authenticate(caller, key))
    return connections


def _join_group(
    resolved: ResolvedConfig, rank: int, locations: Sequence[Location], connections: list[Connection]
) -> ConnectedTensorParallelGroup:
    """Join the tensor-parallel group. Call this before anything uses CUDA, which lists its GPUs once."""
    if locations[rank]["gpus"]:
        _select_gpu(locations[rank], locations)
    host = ray.util.get_node_ip_address()
    batch_invariant = resolved.settings.batch_invariant
    return ConnectedTensorParallelGroup(
        rank, len(locations), connections, host, default_device(), batch_invariant
    )


def _select_gpu(own: Location, locations: Sequence[Location]) -> None:
    """Make the GPUs of all ranks on this node visible, and this rank's the current one.

    Ray shows an actor its own GPU alone, but NCCL must see the others to reach them directly. Rank 0's comes
    first, because a new thread starts on the first GPU and only rank 0 has several threads.
    """
    gpus = []
    for location in locations:
        if location["node"] == own["node"]:
            gpus.extend(location["gpus"])
    distinct_gpus = list(dict.fromkeys(gpus))
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(str(gpu) for gpu in distinct_gpus)
    if not torch.cuda.is_available():
        return
    if len(distinct_gpus) < len(gpus):
        raise StartupError("Two ranks were given the same GPU, which NCCL refuses. Use placement: dedicated.")
    torch.cuda.set_device(gpus.index(own["gpus"][0]))


def _cause(call: Future[Any]) -> str:
    """The error that ended a worker's call, on one line and without Ray's traceback."""
    error = call.exception()
    cause = getattr(error, "cause", None) or error
    return " ".join(str(cause).split()) or type(cause).__name__


def _exit_after_rank_failure(rank: int, call: Future[Any]) -> NoReturn:
    logger.error(
        "Rank %d has failed, so this replica exits and Serve will replace it: %s", rank, _cause(call)
    )
    os._exit(1)
