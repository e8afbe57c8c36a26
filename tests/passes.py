"""Drives a runner without an engine, and runs the further ranks of a model as plain processes."""

import multiprocessing
from contextlib import contextmanager, suppress

import torch

from leadout.engine.blueprint import Blueprint
from leadout.engine.cache.pages import Context
from leadout.engine.execution.parallel import ConnectedGroup
from leadout.engine.execution.runner import Runner
from leadout.engine.execution.runs import Run
from leadout.engine.requests.request import Sampling
from leadout.engine.settings import EngineSettings
from leadout.kernels.reference import ReferenceKernels

CPU = torch.device("cpu")
TOKENS = torch.randint(257, [24], generator=torch.Generator().manual_seed(0)).tolist()


def load(folder, kernels=None, **settings):
    blueprint = Blueprint.draw_up(EngineSettings(folder, max_model_len=64, **settings))
    return Runner.load(blueprint, blueprint.target, kernels)


def logits_of(runner, sizes=(19, 1, 4)):
    """For every one of TOKENS, read in passes of these sizes."""
    context, rows = Context(TOKENS), []
    for size in sizes:
        runner.pool.reserve(context, end := context.cached + size)
        rows.append(runner.logits([Run(context, TOKENS[context.cached : end], size, Sampling(0, 0, 1, 0))]))
        runner.pool.commit(context, end)
    runner.pool.free(context)
    return torch.cat(rows)


def join(blueprint, rank, lines):
    size, batch_invariant = blueprint.target.ranks, blueprint.settings.batch_invariant
    group = ConnectedGroup(rank, size, lines, "127.0.0.1", CPU, batch_invariant)
    return Runner.load(blueprint, blueprint.target, ReferenceKernels(CPU), group)


def follow(blueprint, rank, line):
    torch.set_num_threads(1)
    with suppress(EOFError):
        join(blueprint, rank, [line]).follow()


@contextmanager
def ranks(blueprint):
    """Rank 0's runner, and the processes of the others."""
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload([__name__])  # so that torch is imported once
    lines, processes = [], []
    try:
        for rank in range(1, blueprint.target.ranks):
            ours, theirs = forks.Pipe()
            lines.append(ours)
            processes.append(forks.Process(target=follow, args=(blueprint, rank, theirs)))
            processes[-1].start()
            theirs.close()
        yield join(blueprint, 0, lines), processes
    finally:
        for process in processes:
            process.kill()
            process.join()
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
