"""Whole engines on an H100 that computes nothing, to count their launches, their waits and their memory.

The tensors are on the meta device, so reading one on the host raises, as does mixing one with the CPU's.
"""

import json
import weakref
from collections import Counter
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from leadout.distributed.group import TensorParallelGroup
from leadout.engine.checkpoint import Checkpoint
from leadout.engine.config import EngineSettings, SpeculativeSettings
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.worker import memory_budget, model_runner
from leadout.engine.worker.memory_plan import plan_memory
from leadout.engine.worker.stream import Stream
from leadout.kernels.gpu import GpuKernels
from leadout.policy.costs import CostCurve
from tests.kernels.recording import Launch, RecordingGpu

META = torch.device("meta")
H100_BYTES = 85_000_000_000


def resolve(pair, folder, placement="inline", speculative=None, **settings):
    """Resolve one of the self-test's pairs for a GPU, on dummy weights."""
    paths = {}
    for name, config in ("target", pair.target), ("drafter", pair.drafter):
        if config:
            (folder / name).mkdir(exist_ok=True)
            (folder / name / "config.json").write_text(json.dumps(config))
            paths[name] = str(folder / name)
    keys = {"num_speculative_tokens": pair.block_size, "placement": placement} | (speculative or {})
    speculative_config = SpeculativeSettings(pair.method, paths.get("drafter"), **keys)
    checked = EngineSettings(
        paths["target"], speculative_config=speculative_config, load_format="dummy", **settings
    )
    no_tokenizer = SimpleNamespace(end_token=None, vocabulary={})
    with patch.object(Checkpoint, "tokenizer", lambda checkpoint: no_tokenizer):
        return ResolvedConfig.resolve(checked.for_device("cuda"))


class MetaStream(Stream):
    """One process's stream. It sorts launches into those of graphs and those from Python."""

    is_synchronous = False
    captures_graphs = True

    def __init__(self, gpu):
        super().__init__(META)
        self.gpu = gpu
        self.graphs = []  # the work of each
        self.in_graphs = []
        self.num_waits = 0

    def upload(self, array):
        return torch.from_numpy(array).to(META)

    def zeros(self, *shape, dtype=torch.int64):
        return torch.zeros(shape, dtype=dtype, device=META)

    def capture(self, work):
        """Leave the work until it is replayed, since most graphs never are."""
        self.graphs.append(work)

        def replay():
            first = len(self.gpu.launches)
            work()
            names = [launch.name for launch in self.gpu.launches[first:]]
            assert "upload" not in names, "A graph would replay the bytes that it was captured with."
            assert "graph" not in names
            self.in_graphs += names
            self.gpu.launches[first:] = [Launch("graph")]

        return replay

    def _copy_to_host(self, tensor):
        assert tensor.is_meta
        return torch.zeros(tensor.shape, dtype=tensor.dtype)

    def _wait_for(self, event):
        self.num_waits += 1

    def _seconds_between(self, start, end):
        return 0.01


class MetaGroup(TensorParallelGroup):
    """Rank 0 of two, whose collectives are only recorded."""

    def __init__(self, gpu):
        super().__init__(0, 2)
        self._gpu = gpu

    def all_reduce(self, x):
        self.broadcast_tensor(x)
        return x

    def all_gather(self, x, total):
        self.broadcast_tensor(x)
        return x.new_empty(len(x), total)

    def broadcast_tensor(self, tensor):
        assert tensor.is_meta
        self._gpu.launches.append(Launch("collective"))


class MetaMemory(TorchDispatchMode):
    """Stands in for `GpuMemory`, by adding up the meta tensors that are made while it is active."""

    total = H100_BYTES
    has_float8 = True
    device = META

    def __init__(self):
        super().__init__()
        self.peaks = []
        self._bytes_by_storage = {}
        self._held = 0
        self._most_held = 0

    def held(self):
        return self._held

    def free(self):
        return self.total - self._held

    def peak(self, work):
        held_before = self._most_held = self._held
        work()
        self.peaks.append(self._most_held - held_before)
        return self.peaks[-1]

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                self._count(tensor.untyped_storage())
        return result

    def _count(self, storage):
        if id(storage) not in self._bytes_by_storage:
            self._bytes_by_storage[id(storage)] = storage.nbytes()
            self._held += storage.nbytes()
            self._most_held = max(self._most_held, self._held)
            weakref.finalize(storage, self._forget, id(storage))

    def _forget(self, key):
        self._held -= self._bytes_by_storage.pop(key)


@contextmanager
def meta_process(memory=None, gpu=None):
    """Models that are loaded within run on one `MetaStream`, which this yields. They are not timed.

    They make their profile runs only if there is a `memory` to measure them with.
    """
    gpu = gpu or RecordingGpu()
    stream = MetaStream(gpu)
    if memory is None:
        memory = MetaMemory()
        memory.peak = lambda work: 0
    memory.has_float8 = gpu.has_float8
    with (
        patch.object(model_runner, "default_device", lambda: META),
        patch.object(model_runner, "kernels_for", lambda device, dtype, *_: GpuKernels(gpu, dtype)),
        patch.object(model_runner, "stream_for", lambda device: stream),
        patch.object(memory_budget, "GpuMemory", lambda device: memory),
        patch.object(memory_budget, "plan_memory", _disable_current_modes()(plan_memory)),  # it uses meta too
        patch.object(CostCurve, "measure", lambda *_: CostCurve([1, 256], [0.01, 0.01])),
    ):
        yield stream


def accept_one_draft_token(engine):
    """Make up the progress that each step downloads: a sequence gains one draft token, if it had any."""
    runner = engine._runner
    collect = runner.collect

    def with_progress(plan, wait):
        progress, *others = wait()
        for scheduled in plan.scheduled:
            sequence = scheduled.sequence
            if not sequence.is_removed:
                length = len(sequence.tokens) + min(scheduled.max_new_tokens, 2)
                progress[:, sequence.row] = length, scheduled.num_draft_tokens, 1, 2
        return [progress, *others]

    def collect_with_progress():
        oldest = runner._in_flight[0]
        runner._in_flight[0] = oldest._replace(wait=partial(with_progress, oldest.output.plan, oldest.wait))
        return collect()

    runner.collect = collect_with_progress


class Counts(SimpleNamespace):
    """What a stream did: `waits`, `replays`, `uploads`, and the launches `in_graphs` and `from_python`."""


@contextmanager
def counting(stream):
    """Yield `Counts`, which are filled in on leaving."""
    counts = Counts()
    stream.in_graphs = []
    stream.num_waits = 0
    with stream.gpu.recording() as launches:
        yield counts
    names = Counter(launch.name for launch in launches)
    counts.replays = names.pop("graph", 0)
    counts.uploads = names.pop("upload", 0)
    counts.from_python = dict(names)
    counts.in_graphs = Counter(stream.in_graphs)
    counts.waits = stream.num_waits
