"""The graph executor's padding and buffers, with a plain call in place of each capture."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from leadout.engine.config import EngineSettings, SpeculativeSettings
from leadout.engine.engine import Engine
from leadout.engine.kv_cache.sequence_cache import SequenceCache
from leadout.engine.request import Request, Sampling
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.worker.model_runner import ModelRunner
from leadout.kernels.cpu import CpuKernels
from leadout.machine import has_fast_bfloat16_dots
from leadout.policy.admission import Decision
from tests.direct_passes import Chunk, run_pass
from tests.late_stream import LateStream, NoWaiting


class Recorder(CpuKernels):
    """Holds each replay to what a graph would have frozen: the addresses and shapes of its inputs."""

    fuse = None  # as on a GPU, each kernel is a call of its own
    capturable = True

    def __init__(self):
        super().__init__(has_fast_bfloat16_dots())  # as the engines that it is compared with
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
        with NoWaiting(allowed=["numpy"]):  # as the CPU's kernels take their arguments
            frozen = inputs_of()
        return replay

    def attend(self, queries, batch, pages, scale):
        self._note(batch)
        token_ids, positions, slots, starts, page_tables = (each.numpy() for each in batch)
        real, lengths = starts[-1], np.diff(starts)
        assert (lengths >= 0).all() and (slots[:real] >= 0).all() and (slots[real:] == -1).all()
        assert not token_ids[real:].any() and not positions[real:].any()
        assert not page_tables[lengths == 0].any()
        return super().attend(queries, batch, pages, scale)

    def sample(self, logits, metadata):
        self._note(metadata)
        return super().sample(logits, metadata)

    def _note(self, tensors):
        if self.inputs is None:
            self.from_python += 1
        else:
            assert all(each.is_contiguous() and each.data_ptr() % 16 == 0 for each in tensors)
            self.inputs += [(each.data_ptr(), each.shape) for each in tensors]


def graphed(resolved, checkpoint, kernels, **options):
    """A runner on a late device, whose graphs are captured by a `Recorder`."""
    stream = LateStream(graphs=True)
    stream.capture = kernels.capture
    runner = ModelRunner.load(resolved, checkpoint, kernels, stream=stream, **options)
    assert not any(
        tensor.view(torch.uint8).any() for layer in runner.loaded.storage for tensor in layer.tensors
    )
    return runner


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


@given(st.lists(st.dictionaries(st.integers(0, 3), chunks, min_size=1), min_size=1, max_size=6))
def test_any_passes_sample_the_same_bits_as_eager_ones(runners, passes):
    """Some are too large for any graph."""
    results = []
    for runner in runners:
        caches = [SequenceCache([]) for _ in range(4)]
        sampled = []
        for one_pass in passes:
            batch = [
                Chunk(caches[index], tokens, min(num_samples, len(tokens)), sampling)
                for index, (tokens, num_samples, sampling) in one_pass.items()
            ]
            for cache, tokens, _, _ in batch:
                cache.tokens += tokens
                assert runner.pool.reserve(cache, len(cache.tokens))
            sampled.append(run_pass(runner, batch)[:2])
            for cache, *_ in batch:
                cache.num_computed = len(cache.tokens)
        for cache in caches:
            runner.pool.free(cache)
        results.append(sampled)
    assert results[0] == results[1]


def test_aux_hidden_states_come_out_of_a_graph_as_they_do_of_an_eager_pass(resolved):
    eager = ModelRunner.load(resolved, resolved.target, aux_layers=(2, 0))
    results = []
    for runner in eager, graphed(resolved, resolved.target, Recorder(), aux_layers=(2, 0)):
        batch = [Chunk(SequenceCache(tokens), tokens, 1) for tokens in ([9, 9], [5, 6, 7])]
        assert all(runner.pool.reserve(chunk.cache, 3) for chunk in batch)
        tokens, _, hidden_states = run_pass(runner, batch, returns_hidden_states=True)
        final, embedded = hidden_states[2:].chunk(2, 1)
        model = runner.loaded.model
        assert torch.equal(embedded, model.embedding.embed(torch.tensor([5, 6, 7])))
        assert model.logits(final.contiguous())[-1].argmax() == tokens[1]
        results.append(hidden_states)
    assert torch.equal(*results)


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
    engine = Engine.load(resolved, load=lambda *model: graphed(*model, kernels))
    captures, kernels.replays, kernels.from_python = kernels.captures, 0, 0
    replies = generate(engine, block_sizes)
    assert (kernels.captures, kernels.from_python) == (captures, 0)
    assert kernels.replays > 100
    assert replies == generate(Engine.load(resolved), block_sizes)
    assert max(map(len, replies["0"])) > 2
