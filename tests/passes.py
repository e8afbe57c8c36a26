"""Drives a runner without an engine, and runs the further ranks of a model as plain processes."""

import multiprocessing
from contextlib import contextmanager, suppress

import torch

from leadout.distributed.group import ConnectedTensorParallelGroup
from leadout.engine.config import EngineSettings
from leadout.engine.kv_cache.sequence_cache import SequenceCache
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.worker.model_runner import ModelRunner
from leadout.engine.worker.stream import Stream
from leadout.kernels.reference import ReferenceKernels
from tests.direct_passes import logits_after

CPU = torch.device("cpu")
TOKENS = torch.randint(257, [24], generator=torch.Generator().manual_seed(0)).tolist()


def load(folder, kernels=None, **settings):
    resolved = ResolvedConfig.resolve(EngineSettings(folder, max_model_len=64, **settings))
    return ModelRunner.load(resolved, resolved.target, kernels)


def logits_of(runner, sizes=(19, 1, 4)):
    """The logits after every one of TOKENS, computed in passes of these sizes."""
    cache = SequenceCache(TOKENS)
    rows = []
    for size in sizes:
        end = cache.num_computed + size
        runner.pool.reserve(cache, end)
        rows.append(logits_after(runner, cache, TOKENS[cache.num_computed : end]))
        runner.pool.commit(cache, end)
    runner.pool.free(cache)
    return torch.cat(rows)


class PlainCallStream(Stream):
    """Has graphs that are plain calls. Capturing one runs it once, as on a GPU."""

    captures_graphs = True

    def capture(self, work):
        work()
        return work


def join(resolved, rank, lines, graphs):
    size, batch_invariant = resolved.target.ranks, resolved.settings.batch_invariant
    group = ConnectedTensorParallelGroup(rank, size, lines, "127.0.0.1", CPU, batch_invariant)
    kernels = ReferenceKernels(CPU)
    kernels.capturable = graphs
    stream = PlainCallStream(CPU) if graphs else None
    return ModelRunner.load(resolved, resolved.target, kernels, group, stream=stream)


def follow(resolved, rank, line, graphs):
    torch.set_num_threads(1)
    with suppress(EOFError):
        join(resolved, rank, [line], graphs).follow()


@contextmanager
def ranks(resolved, graphs=False):
    """Rank 0's runner, and the processes of the others."""
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload([__name__])  # so that torch is imported once
    lines, processes = [], []
    try:
        for rank in range(1, resolved.target.ranks):
            ours, theirs = forks.Pipe()
            lines.append(ours)
            processes.append(forks.Process(target=follow, args=(resolved, rank, theirs, graphs)))
            processes[-1].start()
            theirs.close()
        yield join(resolved, 0, lines, graphs), processes
    finally:
        for process in processes:
            process.kill()
            process.join()
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
