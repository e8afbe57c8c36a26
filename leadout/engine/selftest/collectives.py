"""Checks NCCL as a replica uses it: captured in a graph on one thread, and replayed on another."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import distributed

from leadout.distributed.group import ConnectedTensorParallelGroup
from leadout.engine.selftest.device import Device

_ROWS = 16
_WIDTH = 5120


def check_collectives(device: Device) -> str:
    """Replay captured collectives between eager ones, in a group of one rank. It shows hangs, not speed."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.environ["NCCL_SOCKET_IFNAME"] = "=lo"
    group = ConnectedTensorParallelGroup(0, 1, [], "127.0.0.1", device.gpu.device, batch_invariant=True)
    stream = device.new_stream()
    x = stream.zeros(_ROWS, _WIDTH, dtype=torch.float32)
    result = torch.zeros_like(x)

    def run_pass() -> None:
        group.broadcast_tensor(x)
        result.copy_(group.all_gather(group.all_reduce(2 * x), _WIDTH))

    with torch.inference_mode(), group.capturing():
        replay = stream.capture(run_pass)

    def step(value: int) -> None:
        x.fill_(value)
        replay()
        result.copy_(group.all_reduce(result + 1))  # as in a pass that runs eagerly

    def run_steps() -> None:
        for value in range(device.sizes.stress_repeats):
            stream.submit(partial(step, value))
            (downloaded,) = stream.download(lambda: [result])()
            if (downloaded != 2 * value + 1).any():
                raise AssertionError(f"replay {value} gave a wrong sum")

    with ThreadPoolExecutor(1) as engine_thread:
        engine_thread.submit(run_steps).result()
    return f"{device.sizes.stress_repeats} replays between eager calls, by {distributed.get_backend()}"
