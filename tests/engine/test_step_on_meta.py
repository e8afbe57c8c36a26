"""Every method in every placement on an H100 that computes nothing: what a step launches, and waits for."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from leadout import SamplingParams
from leadout.engine.engine import Engine
from leadout.engine.request import GREEDY
from leadout.engine.selftest.configs import REFERENCE_PAIR, TINY_PAIRS, TINY_REFERENCE_PAIR
from leadout.engine.spec.loading import load_ahead_drafter, load_standalone_drafter
from leadout.engine.spec.remote import DraftRequest
from leadout.engine.worker.model_runner import ModelRunner
from leadout.policy.admission import Decision
from tests.ahead import LocalClient
from tests.kernels.recording import RecordingGpu
from tests.meta_gpu import MetaGroup, accept_one_draft_token, counting, meta_process, resolve

SMALL = {"max_model_len": 1024, "max_num_seqs": 4, "max_num_batched_tokens": 160}
SAMPLED = SamplingParams(temperature=1, top_k=20, top_p=0.95, seed=1, max_tokens=200, ignore_eos=True)
PROCESSED = replace(SAMPLED, repetition_penalty=1.2, min_p=0.1, logit_bias={1: 1}, logprobs=2)
ACTOR_PAIRS = [pair for pair in TINY_PAIRS if pair.method in ("draft_model", "dflash", "eagle3")]


def name_of(pair):
    return f"{pair.method} on {pair.name}"


def start(resolved, **options):
    engine = Engine.load(resolved, **options)
    accept_one_draft_token(engine)
    return engine


def add(engine, resolved, prompt_length, params, block_size):
    prompt = [1 + prompt_length % 50] * prompt_length
    engine.add(resolved.limits.build_request(prompt, params).with_decision(Decision(block_size, "")))


def run(engine, steps):
    """Run some steps, and return the number of draft tokens that they verified."""
    return sum(output.drafted for _ in range(steps) for output in engine.step().values())


def start_mixed_traffic(engine, resolved, stream):
    """Start a plain request, and a long one with options. Recording refuses a tensor from another device."""
    block_size = resolved.settings.largest_block
    add(engine, resolved, 14, SAMPLED, block_size)
    add(engine, resolved, 170, PROCESSED, block_size)
    with counting(stream):
        run(engine, 4)


class ActorClient:
    """A `DraftClient` whose drafter is in this process, on a stream of its own."""

    def __init__(self, drafter):
        self.costs = drafter.costs
        self.release = drafter.release
        self.propose = drafter.propose


@pytest.mark.parametrize("pair", TINY_PAIRS, ids=name_of)
def test_an_inline_step_waits_once_and_launches_only_graphs(pair, tmp_path):
    resolved = resolve(pair, tmp_path, **SMALL)
    with meta_process() as stream:
        engine = start(resolved)
    num_graphs = len(stream.graphs)
    start_mixed_traffic(engine, resolved, stream)
    with counting(stream) as counts:
        assert run(engine, 3) == 6 * pair.block_size
    assert (counts.waits, counts.from_python) == (3, {})
    assert counts.in_graphs["_penalize"] >= 3
    # Each step has one for its logprobs, and DFlash 2 another for the candidates of each draft token.
    for_candidates = 3 * pair.block_size if pair.name == "dflash2" else 0
    assert counts.in_graphs["aten.topk"] == 3 + for_candidates
    assert len(stream.graphs) == num_graphs


@pytest.mark.parametrize("placement", ["shared", "dedicated"])
@pytest.mark.parametrize("pair", ACTOR_PAIRS, ids=name_of)
def test_a_drafter_actor_and_its_target_launch_no_model_from_python(pair, placement, tmp_path):
    resolved = resolve(pair, tmp_path, placement, **SMALL)
    works_ahead = placement == "dedicated" and pair.method == "draft_model"
    with meta_process() as drafter_stream:
        if works_ahead:
            client = LocalClient(load_ahead_drafter(resolved))
        else:
            client = ActorClient(load_standalone_drafter(resolved))
    with meta_process(gpu=drafter_stream.gpu) as stream:
        engine = start(resolved, draft_client=client)
    start_mixed_traffic(engine, resolved, stream)
    drafter_stream.in_graphs = []
    with counting(stream) as counts:
        assert run(engine, 3) > 0
    assert "_matmul_kernel" in drafter_stream.in_graphs
    assert not {"_matmul_kernel", "_attention_kernel", "_prepare_inputs", "_accept"} & set(counts.from_python)
    if works_ahead:
        assert counts.waits == 3
    else:
        # The drafter writes each request's settings again, and the target waits to send any hidden states.
        assert counts.from_python == {"aten.copy_": 3 * 2 * 2}
        assert counts.waits == (3 if pair.method == "draft_model" else 6)


def test_a_drafter_actor_takes_more_hidden_states_at_once_than_one_pass_holds(tmp_path):
    """As when nine streams send their windows again after a reconnect."""
    (pair,) = [pair for pair in TINY_PAIRS if pair.method == "eagle3"]
    resolved = resolve(pair, tmp_path, "shared", max_model_len=1024, max_num_seqs=9)
    with meta_process() as stream:
        drafter = load_standalone_drafter(resolved)
    states = np.zeros((128, 64), np.float32)
    requests = [
        DraftRequest(str(number), [number] * 601, GREEDY, "", 2, start=472, end=600, hidden_states=states)
        for number in range(9)
    ]
    with counting(stream) as counts:
        drafts = drafter.propose(requests)
    assert [len(draft.tokens) for draft in drafts] == [2] * 9
    assert set(counts.from_python) == {"aten.copy_"}


def test_two_ranks_have_every_collective_in_a_graph(tmp_path):
    pair = TINY_REFERENCE_PAIR._replace(target=TINY_REFERENCE_PAIR.target | {"quantization_config": None})
    resolved = resolve(pair, tmp_path, tensor_parallel_size=2, **SMALL)
    with meta_process() as stream:
        engine = start(resolved, load=partial(ModelRunner.load, group=MetaGroup(stream.gpu)))
    start_mixed_traffic(engine, resolved, stream)
    with counting(stream) as counts:
        run(engine, 3)
    assert (counts.waits, counts.from_python) == (3, {})
    assert counts.in_graphs["collective"] > 0


@pytest.mark.parametrize("budget", [1024, 2048, 8192])
def test_a_full_prompt_chunk_beside_draft_tokens_is_replayed(budget, tmp_path):
    pair = TINY_REFERENCE_PAIR._replace(
        target=TINY_REFERENCE_PAIR.target | {"max_position_embeddings": 1 << 15}
    )
    resolved = resolve(pair, tmp_path, max_num_seqs=2, max_num_batched_tokens=budget)
    with meta_process() as stream:
        engine = start(resolved)
    add(engine, resolved, 5, SAMPLED, 3)
    run(engine, 2)
    add(engine, resolved, 3 * budget, SAMPLED, 0)
    run(engine, 1)
    with counting(stream) as counts:
        run(engine, 1)
    assert budget < len(engine.target.latest.output.inputs.token_ids) <= 1.125 * budget
    assert counts.from_python == {}


def test_bypass_neither_gathers_nor_projects_hidden_states(tmp_path):
    in_graphs = []
    for speculative in {}, {"num_speculative_tokens": 0}:
        resolved = resolve(TINY_REFERENCE_PAIR, tmp_path, speculative=speculative, **SMALL)
        with meta_process() as stream:
            engine = start(resolved)
        add(engine, resolved, 5, SAMPLED, 0)
        run(engine, 2)
        with counting(stream) as counts:
            run(engine, 1)
        in_graphs.append(counts.in_graphs)
    assert in_graphs[0] == in_graphs[1]


def test_the_reference_pair(tmp_path):
    resolved = resolve(REFERENCE_PAIR, tmp_path, speculative={"copy_first": False})
    with meta_process() as stream:
        engine = start(resolved)
    add(engine, resolved, 32, SAMPLED, 15)
    run(engine, 3)
    with counting(stream) as counts:
        assert run(engine, 1) == 15
    assert (counts.waits, counts.from_python) == (1, {})
    # The drafter's inputs with its context, its layers, its head and its draft tokens. The target's inputs,
    # layers, head, acceptance and hidden states. And up to three page tables.
    assert 9 <= counts.replays <= 12
    assert counts.uploads == counts.replays - 4

    network = engine.speculator.drafter.runner.loaded.model
    matrices = [network.context_kv_proj.matrix, network.target_embeddings.head]
    for layer in network.layers:
        linears = (
            layer.self_attn.qkv_proj,
            layer.self_attn.o_proj,
            layer.mlp.gate_up_proj,
            layer.mlp.down_proj,
        )
        matrices += [linear.matrix for linear in linears]
    assert sum(matrix.data.nbytes + matrix.scales.nbytes for matrix in matrices) < 2.93e9

    prefill = engine.speculator.drafter._prefill_runner.executor
    with counting(stream) as context:
        prefill.run_model(prefill.buffers_for(prefill.capacity))
    assert context.from_python["_matmul_kernel"] == 1
    assert context.from_python["_rope_and_cache_kernel"] == len(network.layers)
    assert "_norm_heads_kernel" not in context.from_python

    add(engine, resolved, 20, PROCESSED, 15)
    run(engine, 2)
    with counting(stream) as counts:
        run(engine, 1)
    assert (counts.waits, counts.from_python) == (1, {})


@pytest.mark.parametrize(
    ("architecture", "quantization", "dtype"),
    [(90, "auto", torch.float8_e4m3fn), (90, "none", torch.bfloat16), (80, "auto", torch.bfloat16)],
)
def test_a_drafter_and_its_head_are_fp8_where_the_gpu_has_it(architecture, quantization, dtype, tmp_path):
    speculative = {"quantization": quantization}
    resolved = resolve(TINY_REFERENCE_PAIR, tmp_path, speculative=speculative, dtype="bfloat16", **SMALL)
    with meta_process(gpu=RecordingGpu(architecture=architecture)):
        engine = start(resolved)
    network = engine.speculator.drafter.runner.loaded.model
    assert network.layers[0].mlp.down_proj.matrix.data.dtype == dtype
    assert network.target_embeddings.head.data.dtype == dtype
    assert engine.target.loaded.model.head.matrix.data.dtype == torch.bfloat16
