"""The ranks of one replica's model. The replica is rank 0, and starts an actor for each of the others."""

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

from leadout.deployments.replicas import Location, actor_location, settle_in
from leadout.deployments.wire import Address, dial, open_line, pick_up
from leadout.distributed.group import ConnectedTensorParallelGroup
from leadout.engine.checkpoint import Checkpoint
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.worker.model_runner import ModelRunner
from leadout.errors import StartupError
from leadout.kernels.backends import default_device

logger = logging.getLogger(__name__)


class Rank:
    """Once it has joined, its orders come over a socket, and Ray only watches it."""

    def __init__(self) -> None:
        settle_in()

    def location(self) -> Location:
        return actor_location()

    def follow(
        self,
        resolved: ResolvedConfig,
        of_target: bool,
        rank: int,
        locations: Sequence[Location],
        leader: Address,
    ) -> NoReturn:
        checkpoint = resolved.checkpoints[0 if of_target else 1]
        # Kept even after a failure, so that rank 0 hears of its cause before it finds the sockets closed.
        self._line = dial(leader)
        self._group = _join(resolved, rank, locations, [self._line])
        ModelRunner.load(resolved, checkpoint, group=self._group).follow()


class Ranks:
    """A replica without one of its ranks is of no use, and may be stuck on a GPU for good, so it exits."""

    def __init__(self) -> None:
        self._actors: list[Any] = []
        self._locations: list[Location] = []

    def load(self, resolved: ResolvedConfig, checkpoint: Checkpoint) -> ModelRunner:
        if checkpoint.ranks == 1:
            return ModelRunner.load(resolved, checkpoint)
        self._actors = _start_actors(checkpoint.ranks)
        self._locations = ray.get([actor.location.remote() for actor in self._actors])
        locations, host = [actor_location(), *self._locations], ray.util.get_node_ip_address()
        listener, address = open_line(host)
        following = {
            rank: actor.follow.remote(
                resolved, checkpoint is resolved.target, rank, locations, address
            ).future()
            for rank, actor in enumerate(self._actors, 1)
        }

        def lead() -> ModelRunner:
            lines = _answer(listener, address.key, len(self._actors))
            return ModelRunner.load(resolved, checkpoint, group=_join(resolved, 0, locations, lines))

        # On a thread, which is abandoned if it is left waiting for a rank that has failed.
        leading = ThreadPoolExecutor(1).submit(lead)
        wait([leading, *following.values()], return_when=FIRST_COMPLETED)
        for rank, ending in following.items():
            if ending.done():
                raise StartupError(f"Rank {rank} failed to start: {_cause(ending)}") from ending.exception()
        runner = leading.result()
        for rank, ending in following.items():
            ending.add_done_callback(partial(_exit_without, rank))
        return runner

    def locations(self) -> list[Location]:
        """Of each rank after the first."""
        return self._locations

    async def check_health(self) -> None:
        """A rank's death is noticed at once, without this. A frozen one makes Serve's check time out."""
        await asyncio.gather(*(actor.location.remote() for actor in self._actors))


def _start_actors(ranks: int) -> list[Any]:
    group = ray.util.get_current_placement_group()
    bundles = group.bundle_specs if group else []
    if group is None or len(bundles) != ranks:
        raise StartupError(
            f"{ranks} ranks need as many placement_group_bundles, and this replica has {len(bundles)}. "
            "Leave that key out of the config."
        )
    actors = []
    for index, bundle in enumerate(map(dict, bundles[1:]), 1):
        options = {
            "num_cpus": bundle.pop("CPU", 0),
            "num_gpus": bundle.pop("GPU", 0),
            "memory": bundle.pop("memory", None),
            "resources": bundle,
            "scheduling_strategy": PlacementGroupSchedulingStrategy(group, index),
            "max_concurrency": 2,  # one call follows rank 0 for ever
        }
        actors.append(ray.remote(Rank).options(**options).remote())
    return actors


def _answer(listener: socket.socket, key: bytes, callers: int) -> list[Connection]:
    lines: list[Connection] = []
    with listener:
        while len(lines) < callers:
            with suppress(ConnectionError, BlockingIOError, EOFError, AuthenticationError):
                lines.append(pick_up(listener.accept()[0], key))
    return lines


def _join(
    resolved: ResolvedConfig, rank: int, locations: Sequence[Location], lines: list[Connection]
) -> ConnectedTensorParallelGroup:
    """This must come before anything uses CUDA, which reads its list of cards once."""
    mine = locations[rank]
    if mine["gpus"]:
        # Ray shows an actor its own card alone, and NCCL needs to see the others to reach them directly.
        # Rank 0's comes first, because a new thread starts on the first and only a replica has several.
        cards = [gpu for each in locations if each["node"] == mine["node"] for gpu in each["gpus"]]
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, dict.fromkeys(cards)))
        if torch.cuda.is_available():
            if len({*cards}) < len(cards):
                raise StartupError(
                    "Two ranks were given the same GPU, which NCCL refuses. Use placement: dedicated."
                )
            torch.cuda.set_device(cards.index(mine["gpus"][0]))
    host, batch_invariant = ray.util.get_node_ip_address(), resolved.settings.batch_invariant
    return ConnectedTensorParallelGroup(rank, len(locations), lines, host, default_device(), batch_invariant)


def _cause(ending: Future[Any]) -> str:
    error = ending.exception()
    return " ".join(str(getattr(error, "cause", None) or error).split())


def _exit_without(rank: int, ending: Future[Any]) -> NoReturn:
    logger.error(
        "Rank %d has failed, so this replica exits and Serve will replace it: %s", rank, _cause(ending)
    )
    os._exit(1)
