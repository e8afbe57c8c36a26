"""Tensor parallelism: which share of a model each rank holds, and how the ranks pool their results."""

import math
import os
import pickle
from collections.abc import Sequence
from datetime import timedelta
from functools import reduce
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor, distributed
from torch.nn.functional import pad

from leadout.machine import listen

_TIMEOUT = timedelta(minutes=10)  # for one exchange, which may wait for another rank to compile its kernels


class Shard(NamedTuple):
    """The part of a dimension that one rank holds."""

    total: int
    start: int
    stop: int

    @classmethod
    def whole(cls, total: int) -> "Shard":
        return cls(total, 0, total)

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def cut(self) -> slice:
        return slice(self.start, self.stop)

    def times(self, width: int) -> "Shard":
        return Shard(self.total * width, self.start * width, self.stop * width)


class TensorParallelGroup:
    """A rank's place among those of its model. This kind talks to nobody: it is alone, or only plans."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size

    def shares(self, total: int, unit: int = 1) -> list[Shard]:
        """As even as they can be, and cut between units if there are enough to go round."""
        unit = unit if total >= unit * self.size else 1
        units = math.ceil(total / unit)
        cuts = [min(unit * math.ceil(units * rank / self.size), total) for rank in range(self.size + 1)]
        return [Shard(total, cuts[rank], cuts[rank + 1]) for rank in range(self.size)]

    def share(self, total: int, unit: int = 1) -> Shard:
        return self.shares(total, unit)[self.rank]

    def sum(self, x: Tensor) -> Tensor:
        """Over the ranks. It may overwrite `x`."""
        return x

    def concatenate(self, x: Tensor, total: int) -> Tensor:
        """All `total` columns, of which `x` is this rank's share."""
        return x

    def least(self, number: int) -> int:
        """Of those that the ranks give."""
        return number

    def barrier(self) -> None:
        """Waits for the other ranks, however long they take."""
        self.least(0)

    def broadcast(self, message: object) -> None:
        """From rank 0 to all the others."""

    def receive(self) -> Any:
        raise EOFError("There is no other rank.")


class ConnectedTensorParallelGroup(TensorParallelGroup):
    """Tensors cross by NCCL or gloo, and all else by `lines`: rank 0 has one to each other rank.

    `host` is the address of this rank's node, and nothing listens on any other.
    """

    def __init__(
        self,
        rank: int,
        size: int,
        lines: Sequence[Connection],
        host: str,
        device: torch.device,
        batch_invariant: bool,
    ) -> None:
        super().__init__(rank, size)
        self._lines = lines
        # all_reduce adds in an order that depends on the batch's size, which two terms do not mind.
        self._in_rank_order = batch_invariant and size > 2
        _choose_interface(host)
        card = torch.device("cuda", torch.cuda.current_device()) if device.type == "cuda" else None
        distributed.init_process_group(
            "nccl" if card else "gloo",
            store=self._rendezvous(host),
            rank=rank,
            world_size=size,
            timeout=_TIMEOUT,
            device_id=card,
        )

    def sum(self, x: Tensor) -> Tensor:
        if self._in_rank_order:
            return reduce(Tensor.add, self._gather(x))
        distributed.all_reduce(x := x.contiguous())
        return x

    def concatenate(self, x: Tensor, total: int) -> Tensor:
        sizes = [share.size for share in self.shares(total)]
        parts = self._gather(pad(x, (0, max(sizes) - x.shape[1])))
        return torch.cat([part[:, :size] for part, size in zip(parts, sizes, strict=True)], dim=1)

    def least(self, number: int) -> int:
        if self.rank:
            self._lines[0].send(number)
            return self.receive()
        self.broadcast(number := min(number, *map(_receive, self._lines)))
        return number

    def broadcast(self, message: object) -> None:
        pickled = pickle.dumps(message)
        for line in self._lines:
            line.send_bytes(pickled)

    def receive(self) -> Any:
        return _receive(self._lines[0])

    def _rendezvous(self, host: str) -> distributed.Store:
        if self.rank:
            host, port = self.receive()
            return distributed.TCPStore(host, port, self.size, False, _TIMEOUT)
        # The store is handed a socket, because one of its own would listen on every interface.
        listener = listen(host)
        self.broadcast((host, port := listener.getsockname()[1]))
        return distributed.TCPStore(host, port, self.size, True, _TIMEOUT, master_listen_fd=listener.detach())

    def _gather(self, x: Tensor) -> Sequence[Tensor]:
        gathered = x.new_empty(self.size * len(x), x.shape[1])
        all_gather = getattr(distributed, "all_gather_single", distributed.all_gather_into_tensor)  # renamed
        all_gather(gathered, x.contiguous())
        return gathered.view(self.size, *x.shape).unbind()


def _receive(line: Connection) -> Any:
    line.poll(None)  # a line may have a time limit, which is meant for a message that has begun
    return line.recv()


def _choose_interface(host: str) -> None:
    """Left alone, gloo and NCCL would each guess. An operator's own choice stands."""
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == host for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
