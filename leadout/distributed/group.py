"""Tensor-parallel groups: which shard of a model each rank holds, and the collectives between the ranks."""

import math
import os
import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import reduce
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn.functional import pad

from leadout.distributed.shard import Shard
from leadout.machine import listen

# One collective may have to wait for another rank to compile its kernels.
_COLLECTIVE_TIMEOUT = timedelta(minutes=10)


class TensorParallelGroup:
    """One rank's view of the ranks that a model is sharded over.

    This base class communicates with nobody. It serves a model with a single rank, and it computes the
    shards of a larger group when a model is only being sized.
    """

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank = rank
        self.size = size

    def shards(self, total: int, alignment: int = 1) -> list[Shard]:
        """Split a dimension of length `total` into one shard for each rank, as evenly as possible.

        Shards start at multiples of `alignment`, unless that would leave a rank with nothing.
        """
        if total < alignment * self.size:
            alignment = 1
        num_blocks = math.ceil(total / alignment)
        boundaries = [
            min(alignment * math.ceil(num_blocks * rank / self.size), total) for rank in range(self.size + 1)
        ]
        return [Shard(total, boundaries[rank], boundaries[rank + 1]) for rank in range(self.size)]

    def shard(self, total: int, alignment: int = 1) -> Shard:
        """This rank's shard of a dimension of length `total`."""
        return self.shards(total, alignment)[self.rank]

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum `x`, [tokens, width], over the ranks. It may overwrite `x`."""
        return x

    def all_gather(self, x: Tensor, total: int) -> Tensor:
        """Join every rank's columns, [tokens, shard size], into [tokens, total]."""
        return x

    def min_over_ranks(self, value: int) -> int:
        """The smallest `value` that any rank passes. Every rank must call it."""
        return value

    def barrier(self) -> None:
        """Wait for the other ranks, with no timeout."""
        self.min_over_ranks(0)

    def broadcast(self, message: object) -> None:
        """Send a Python object from rank 0 to every other rank, which must `receive` it."""

    def broadcast_tensor(self, tensor: Tensor) -> None:
        """Overwrite a contiguous tensor with rank 0's, from device to device. Every rank must call it."""

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """Mark the collectives within as those of CUDA graphs. Every rank must enter it at the same point."""
        yield

    def receive(self) -> Any:
        """Wait for rank 0's next broadcast. Raises EOFError once rank 0 has gone."""
        raise EOFError("There is no other rank.")


class ConnectedTensorParallelGroup(TensorParallelGroup):
    """A group whose ranks are separate processes.

    Tensors travel by NCCL or gloo, and Python objects by `connections`: rank 0 has one to each other rank,
    and each other rank has one to rank 0. `host` is the address of this rank's node, and nothing listens
    on any other.
    """

    def __init__(
        self,
        rank: int,
        size: int,
        connections: Sequence[Connection],
        host: str,
        device: torch.device,
        batch_invariant: bool,
    ) -> None:
        super().__init__(rank, size)
        self._connections = connections
        # torch's all_reduce adds in an order that depends on the batch size. With two terms that is harmless.
        self._in_rank_order = batch_invariant and size > 2
        _select_network_interface(host)
        gpu = torch.device("cuda", torch.cuda.current_device()) if device.type == "cuda" else None
        distributed.init_process_group(
            "nccl" if gpu else "gloo",
            store=self._rendezvous(host),
            rank=rank,
            world_size=size,
            timeout=_COLLECTIVE_TIMEOUT,
            device_id=gpu,
        )
        # NCCL can hang when one communicator serves replayed and eager collectives, so graphs get their own.
        self._graph_group = distributed.new_group(timeout=_COLLECTIVE_TIMEOUT)
        self._process_group: Any = None  # for the default one

    @contextmanager
    def capturing(self) -> Iterator[None]:
        self._process_group = self._graph_group
        try:
            yield
        finally:
            self._process_group = None

    def all_reduce(self, x: Tensor) -> Tensor:
        if self._in_rank_order:
            return reduce(Tensor.add, self._gather_by_rank(x))
        x = x.contiguous()
        distributed.all_reduce(x, group=self._process_group)
        return x

    def all_gather(self, x: Tensor, total: int) -> Tensor:
        widths = [shard.size for shard in self.shards(total)]
        # The collective needs the same shape from every rank.
        padded = pad(x, (0, max(widths) - x.shape[1]))
        parts = self._gather_by_rank(padded)
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], dim=1)

    def min_over_ranks(self, value: int) -> int:
        if self.rank != 0:
            self._connections[0].send(value)
            return self.receive()
        for connection in self._connections:
            value = min(value, _wait_for_message(connection))
        self.broadcast(value)
        return value

    def broadcast(self, message: object) -> None:
        pickled = pickle.dumps(message)
        for connection in self._connections:
            connection.send_bytes(pickled)

    def broadcast_tensor(self, tensor: Tensor) -> None:
        distributed.broadcast(tensor, src=0, group=self._process_group)

    def receive(self) -> Any:
        return _wait_for_message(self._connections[0])

    def _rendezvous(self, host: str) -> distributed.Store:
        """Open the TCP store by which torch's ranks find one another. Rank 0 serves it."""
        if self.rank != 0:
            master_host, port = self.receive()
            return distributed.TCPStore(
                master_host, port, self.size, is_master=False, timeout=_COLLECTIVE_TIMEOUT
            )
        # The store is handed a socket, because one of its own would listen on every interface.
        listener = listen(host)
        port = listener.getsockname()[1]
        self.broadcast((host, port))
        return distributed.TCPStore(
            host,
            port,
            self.size,
            is_master=True,
            timeout=_COLLECTIVE_TIMEOUT,
            master_listen_fd=listener.detach(),
        )

    def _gather_by_rank(self, x: Tensor) -> Sequence[Tensor]:
        """Every rank's `x`, [tokens, width], in rank order."""
        gathered = x.new_empty(self.size * len(x), x.shape[1])
        # Newer versions of torch have renamed this function.
        all_gather = getattr(distributed, "all_gather_single", distributed.all_gather_into_tensor)
        all_gather(gathered, x.contiguous(), group=self._process_group)
        return gathered.view(self.size, *x.shape).unbind()


def _wait_for_message(connection: Connection) -> Any:
    """Receive one object, however long it takes to start arriving."""
    # A connection may have a timeout, which is meant only for a message that has begun.
    connection.poll(None)
    return connection.recv()


def _select_network_interface(host: str) -> None:
    """Point gloo and NCCL at the interface that has the address `host`, unless the operator chose one."""
    if "GLOO_SOCKET_IFNAME" in os.environ and "NCCL_SOCKET_IFNAME" in os.environ:
        return
    import psutil  # which the self-test does without

    for interface, addresses in psutil.net_if_addrs().items():
        if any(address.address == host for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
