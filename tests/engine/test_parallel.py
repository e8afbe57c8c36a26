"""Tensor parallelism over gloo, with a plain process for each further rank."""

import time

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from leadout.distributed.group import TensorParallelGroup
from leadout.engine.config import EngineSettings, SpeculativeSettings
from leadout.engine.engine import Engine
from leadout.engine.request import Request, Sampling
from leadout.engine.resolved_config import ResolvedConfig
from leadout.kernels.reference import ReferenceKernels
from leadout.policy.admission import Decision
from tests.passes import CPU, TOKENS, load, logits_of, ranks
from tests.tiny import quantize, random_llama, save

SMALL = {"max_model_len": 64, "max_num_seqs": 2, "max_num_batched_tokens": 8}


@given(st.integers(8, 5000), st.sampled_from([1, 128]), st.integers(1, 8))
def test_shares_cover_a_dimension_evenly(total, unit, size):
    shares = TensorParallelGroup(0, size).shards(total, unit)
    assert [index for share in shares for index in range(share.start, share.stop)] == [*range(total)]
    assert all(0 < share.size < total / size + unit for share in shares)
    assert total < unit * size or all(share.start % unit == 0 for share in shares)


@pytest.mark.parametrize(
    ("size", "shape", "layout"),
    [
        (2, {"attention_bias": True, "mlp_bias": True}, None),
        (3, {"num_key_value_heads": 1, "tie_word_embeddings": True}, "channel"),
        (
            2,
            {"num_attention_heads": 4, "head_dim": 64, "hidden_size": 140, "intermediate_size": 300},
            "block",
        ),
        pytest.param(
            4,
            {"num_attention_heads": 8, "head_dim": 32, "hidden_size": 64, "intermediate_size": 256},
            "block",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_ranks_give_one_ranks_logits_and_the_same_bits_in_any_batch(tmp_path, size, shape, layout):
    folder = save(random_llama(**shape), tmp_path)
    folder = quantize(folder, layout) if layout else folder
    with ranks(ResolvedConfig.resolve(EngineSettings(folder, tensor_parallel_size=size, **SMALL))) as (
        runner,
        _,
    ):
        logits = logits_of(runner)
        assert_close(logits, logits_of(load(folder)), atol=1e-3, rtol=0)
        assert torch.equal(logits, logits_of(runner, sizes=(1, 2, 14, 7)))


def test_each_rank_loads_only_its_share(target):
    checkpoint = ResolvedConfig.resolve(EngineSettings(target, tensor_parallel_size=2)).target
    whole, held = checkpoint.cache_spec, []

    class Weighing(ReferenceKernels):
        def pack(self, weight, scales=None):
            held[-1] += weight.nbytes
            return super().pack(weight, scales)

    for rank in range(2):
        held.append(0)
        checkpoint.load(Weighing(CPU), TensorParallelGroup(rank, 2))
    norms = 5 * 54 * 4
    assert sum(held) + norms == whole.weight_bytes
    assert checkpoint.rank_cache_spec.weight_bytes == max(held) + norms
    assert checkpoint.rank_cache_spec.page_bytes == whole.page_bytes / 2


def test_the_text_is_the_same_with_speculation_on_and_off(target, drafter):
    speculative = SpeculativeSettings(model=drafter, num_speculative_tokens=3)
    settings = EngineSettings(target, tensor_parallel_size=2, speculative_config=speculative, **SMALL)
    with ranks(resolved := ResolvedConfig.resolve(settings)) as (runner, _):
        engine, replies = Engine.load(resolved, load=lambda *_: runner), {"0": [], "3": []}
        for size in replies:
            engine.add(
                Request(TOKENS[:10], 30, Sampling(1.0, 0, 1.0, 1), decision=Decision(int(size), ""), id=size)
            )
        while engine.scheduler.depth:
            for size, step in engine.step().items():
                replies[size].append(step.tokens)
    plain, speculated = ([token for step in steps for token in step] for steps in replies.values())
    assert speculated == plain
    assert len(replies["3"]) < len(replies["0"])


def test_ranks_listen_on_their_node_alone_and_a_dead_one_fails_the_pass(target):
    with ranks(ResolvedConfig.resolve(EngineSettings(target, tensor_parallel_size=2, **SMALL))) as (
        runner,
        others,
    ):
        sockets = [*psutil.Process().net_connections(), *psutil.Process(others[0].pid).net_connections()]
        assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        others[0].kill()
        began = time.monotonic()
        with pytest.raises((OSError, RuntimeError)):
            logits_of(runner)
        assert time.monotonic() - began < 5
