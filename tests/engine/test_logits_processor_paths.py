"""Options give the same reply when passes are replayed as graphs, or shared among ranks."""

from dataclasses import replace

import pytest
import torch

from leadout import SamplingParams, StructuredOutputsParams
from leadout.engine.config import EngineSettings, SpeculativeSettings
from leadout.engine.engine import Engine
from leadout.engine.input_processor import InputProcessor
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.worker import executor
from leadout.engine.worker.profiling import run_made_up_pass
from leadout.policy.admission import Decision
from tests.engine.test_graphs import Recorder, graphed
from tests.passes import TOKENS, ranks

PLAIN = SamplingParams(seed=1, max_tokens=20, ignore_eos=True)
PROCESSED = replace(
    PLAIN,
    min_p=0.05,
    frequency_penalty=1.0,
    logprobs=2,
    prompt_logprobs=1,
    structured_outputs=StructuredOutputsParams(regex="([a-f]{3}, ){9}"),
)


def resolve(target, drafter, **settings):
    speculative = SpeculativeSettings(model=drafter, num_speculative_tokens=3)
    limits = {"max_model_len": 64, "max_num_seqs": 2, "max_num_batched_tokens": 16}
    return ResolvedConfig.resolve(
        EngineSettings(target, speculative_config=speculative, **limits, **settings)
    )


def replies(resolved, engine, block_size):
    """The tokens and the logprobs of a plain request and one with options, side by side."""
    input_processor = InputProcessor(resolved.limits, resolved.matchers(), resolved.target.tokenizer())
    results = {}
    for params in PLAIN, PROCESSED:
        (request,) = input_processor.requests(TOKENS, params)
        engine.add(request.with_decision(Decision(block_size, "")))
        results[request.id] = [], []
    while engine.scheduler.depth:
        for name, step in engine.step().items():
            results[name][0].extend(step.tokens)
            results[name][1].extend([*step.prompt_logprobs, *step.logprobs])
    assert [(len(tokens), len(logprobs)) for tokens, logprobs in results.values()] == [(20, 0), (20, 43)]
    return [*results.values()]


@pytest.mark.parametrize("chunk_size", [4, 16])
def test_in_graphs(target, drafter, chunk_size, monkeypatch):
    resolved = resolve(target, drafter)
    expected = replies(resolved, Engine.load(resolved), 0)
    monkeypatch.setattr(executor, "_MAX_LOGITS", 257 * chunk_size)
    monkeypatch.setattr(executor, "_ROW_ALIGNMENT", 1)
    kernels = Recorder()
    engine = Engine.load(resolved, load=lambda *model: graphed(*model, kernels))
    kernels.replays = 0
    assert replies(resolved, engine, 3) == expected
    assert kernels.replays > 5


@pytest.mark.slow
@pytest.mark.parametrize("graphs", [False, True])
def test_over_two_ranks(target, drafter, graphs):
    with ranks(resolved := resolve(target, drafter, tensor_parallel_size=2), graphs) as (runner, _):
        engine = Engine.load(resolved, load=lambda *_: runner)
        assert replies(resolved, engine, 3) == replies(resolved, engine, 0)


@pytest.mark.slow
def test_graphs_and_eager_passes_never_share_a_communicator(target, drafter, monkeypatch):
    """A capture's collectives are the ones that a GPU replays."""
    communicators = []
    broadcast = torch.distributed.broadcast

    def noting_broadcast(tensor, src, group):
        communicators.append(group)
        broadcast(tensor, src, group)

    monkeypatch.setattr(torch.distributed, "broadcast", noting_broadcast)
    with ranks(resolve(target, drafter, tensor_parallel_size=2), graphs=True) as (runner, _):
        (captured,) = set(communicators)
        communicators.clear()
        too_large = runner.capacity._replace(samples=runner.capacity.tokens)
        run_made_up_pass(runner.executor, too_large)
        assert communicators and captured not in communicators
