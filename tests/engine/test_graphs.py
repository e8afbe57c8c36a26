"""The graph runner's padding and buffers, with a plain call in place of each capture."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

from leadout.engine.config import EngineSettings, SpeculativeSettings
from leadout.engine.engine import Engine
from leadout.engine.kv_cache.pages import Context
from leadout.engine.request import Request, Sampling
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.spec.loading import load_model_drafter
from leadout.engine.worker.cuda_graph import GraphedPasses
from leadout.engine.worker.input_batch import Run
from leadout.engine.worker.model_runner import ModelRunner
from leadout.kernels.cpu import CpuKernels
from leadout.models.interface import Model
from leadout.policy.admission import Decision


class NoWaiting(TorchFunctionMode):
    """On a card these calls would wait for it, which a capture forbids."""

    WAITS = ("item", "tolist", "cpu", "nonzero", "__bool__", "__int__", "__float__", "__index__")

    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function.__name__ not in self.WAITS
        if function.__name__ in ("__getitem__", "__setitem__"):
            assert getattr(args[1], "dtype", None) != torch.bool
        return function(*args, **kwargs or {})


class Recorder(CpuKernels):
    """Holds each replay to what a graph would have frozen: the addresses and shapes of its inputs."""

    fuse = None  # as on a card, each kernel is a call of its own

    def __init__(self):
        super().__init__()
        self.inputs, self.captures, self.replays, self.from_python = None, 0, 0, 0

    def capture(self, work):
        def inputs_of():
            self.inputs = []
            work()
            inputs, self.inputs = self.inputs, None
            return inputs

        def replay():
            self.replays += 1
            assert inputs_of() == frozen

        self.captures += 1
        with NoWaiting():
            assert (frozen := inputs_of())
        return replay

    def attend(self, queries, batch, pages, scale):
        self._note(batch)
        token_ids, positions, slots, starts, page_tables = (each.numpy() for each in batch)
        real, lengths = starts[-1], np.diff(starts)
        assert (lengths >= 0).all() and (slots[:real] >= 0).all() and (slots[real:] == -1).all()
        assert not token_ids[real:].any() and not positions[real:].any()
        assert not page_tables[lengths == 0].any()
        return super().attend(queries, batch, pages, scale)

    def sample(self, logits, draws):
        self._note(draws)
        return super().sample(logits, draws)

    def _note(self, tensors):
        if self.inputs is None:
            self.from_python += 1
        else:
            assert all(each.is_contiguous() and each.data_ptr() % 16 == 0 for each in tensors)
            self.inputs += [(each.data_ptr(), each.shape) for each in tensors]


def graphed(resolved, checkpoint, kernels):
    runner = ModelRunner.load(resolved, checkpoint, kernels)
    parts = runner.model, kernels, runner.stores, runner.vocabulary, runner.capacity
    passes = GraphedPasses(*parts, kernels.capture, resolved.aux_layers)
    assert not any(tensor.view(torch.uint8).any() for store in runner.stores for tensor in store.tensors)
    return replace(runner, passes=passes)


@pytest.fixture(scope="module")
def resolved(target, drafter):
    speculative = SpeculativeSettings(model=drafter, num_speculative_tokens=5)
    limits = {"max_model_len": 200, "max_num_seqs": 4, "max_num_batched_tokens": 30}
    return ResolvedConfig.resolve(EngineSettings(target, speculative_config=speculative, **limits))


@pytest.fixture(scope="module")
def runners(resolved):
    return ModelRunner.load(resolved, resolved.target), graphed(resolved, resolved.target, Recorder())


samplings = st.builds(
    Sampling, st.sampled_from([0.0, 0.7]), st.sampled_from([0, 5]), st.sampled_from([1.0, 0.8]),
    st.integers(-(2**63), 2**63 - 1),
)  # fmt: skip
chunks = st.tuples(st.lists(st.integers(0, 256), min_size=1, max_size=20), st.integers(0, 8), samplings)


@given(st.lists(st.dictionaries(st.integers(0, 5), chunks, min_size=1), min_size=1, max_size=6))
def test_any_passes_draw_the_same_bits_as_eager_ones(runners, passes):
    """Some are too large for any graph."""
    results = []
    for runner in runners:
        contexts, drawn = [Context([]) for _ in range(6)], []
        for each in passes:
            runs = [
                Run(contexts[index], tokens, min(draws, len(tokens)), sampling)
                for index, (tokens, draws, sampling) in each.items()
            ]
            assert all(runner.pool.reserve(run.context, run.context.cached + len(run.tokens)) for run in runs)
            drawn.append(runner.draw(runs))
            for run in runs:
                run.context.cached += len(run.tokens)
        for context in contexts:
            runner.pool.free(context)
        results.append(drawn)
    assert results[0] == results[1]


class Echo(Model):
    """Keeps nothing, and gives back the features that it reads, beside their positions."""

    hidden_size = input_hidden_size = 3
    cache_shapes, aux_layers = (), (0, 1)

    def forward(self, inputs, aux_layers=()):
        return inputs.hidden_states, [inputs.hidden_states, inputs.positions[:, None].float()][
            : len(aux_layers)
        ]

    def logits(self, hidden):
        return hidden


def test_features_come_out_for_the_runs_that_ask_and_outlive_the_next_pass(resolved, monkeypatch):
    monkeypatch.setattr(ResolvedConfig, "aux_layers", (2, 0))
    tokens, greedy, results = [5, 6, 7], Sampling(0, 0, 1, 0), []
    for runner in ModelRunner.load(resolved, resolved.target), graphed(resolved, resolved.target, Recorder()):
        runs = [Run(Context([]), [9, 9], 1, greedy), Run(Context([]), tokens, 1, greedy, tapped=True)]
        assert all(runner.pool.reserve(run.context, 3) for run in runs)
        plain, tapped = runner.draw(runs)
        runner.draw([runs[0]._replace(tokens=[1, 2, 3], tapped=True)])
        final, embedded = tapped.features.chunk(2, 1)
        assert plain.features is None
        assert torch.equal(embedded, runner.model.embedding.embed(torch.tensor(tokens)))
        assert [runner.model.logits(final)[-1].argmax()] == tapped.tokens
        results.append(tapped.features)
    assert torch.equal(*results)


def test_features_go_into_a_model_that_keeps_nothing(runners):
    lent, given = runners[0].lend(Echo()), torch.eye(3)
    parts = lent.model, lent.passes.kernels, [], lent.vocabulary, lent.capacity
    for runner in lent, replace(lent, passes=GraphedPasses(*parts, lambda work: work, Echo.aux_layers)):
        assert runner.measure_costs().seconds(1) > 0
        runs = [
            Run(
                Context([], cached=40 + row), [0], 1, Sampling(0, 0, 1, 0), features=given[[row]], tapped=True
            )
            for row in (2, 0)
        ]
        drawn = [(each.tokens, each.features.tolist()) for each in runner.draw(runs)]
        assert drawn == [([2], [[0, 0, 1, 41]]), ([0], [[1, 0, 0, 39]])]


def generate(engine, block_sizes):
    replies = {}
    for seed, size in enumerate(block_sizes):
        prompt, decision = [*range(1, 4 + 17 * seed)], Decision(size, "")
        engine.add(Request(prompt, 40, Sampling(1.0, 0, 1.0, seed), decision=decision, id=str(seed)))
    while engine.scheduler.depth:
        for request_id, step in engine.step().items():
            replies.setdefault(request_id, []).append(step.tokens)
    return replies


def test_prefill_drafting_and_every_block_size_replay_what_was_captured_at_the_start(resolved):
    kernels, block_sizes = Recorder(), [5, 0, 3, 1, 5, 2, 4]

    def load(*model):
        return graphed(*model, kernels)

    engine = Engine.load(resolved, load_model_drafter(resolved, load), load)
    captures, kernels.replays, kernels.from_python = kernels.captures, 0, 0
    replies = generate(engine, block_sizes)
    assert (kernels.captures, kernels.from_python) == (captures, 0)
    assert kernels.replays > 100
    assert replies == generate(Engine.load(resolved), block_sizes)
    assert max(map(len, replies["0"])) > 2
