"""The Triton back end on shapes and inputs beyond the self-test's, on a card or else in the interpreter."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

pytest.importorskip("triton")

import triton
import triton.language as tl

from leadout.engine.selftest.interpreter import INTERPRETER, interpreting
from leadout.engine.selftest.kernels import FLOAT8, REFERENCE, Cached, Recurrent
from leadout.errors import StartupError
from leadout.kernels.backends import kernels_for
from leadout.kernels.gpu import GpuKernels, experts, matmul
from leadout.kernels.gpu.attention import LANES, SPLIT
from leadout.kernels.gpu.device import Gpu
from leadout.kernels.gpu.sampling import _gumbel_noise
from leadout.kernels.interface import AttentionParams, Batch, DeltaShape, SamplingMetadata, StateSlot
from leadout.kernels.reference import gumbel_noise

GPU = Gpu.of(torch.device("cuda")) if torch.cuda.is_available() else INTERPRETER
seeds = st.integers(0, 2**31)


@pytest.fixture(autouse=True, scope="module")
def as_in_the_self_test():
    with interpreting():
        yield


def draws(rows, temperature, top_k, top_p, seed=0):
    columns = [torch.full([rows], value) for value in (float(temperature), top_k, float(top_p), seed)]
    return SamplingMetadata(*columns, torch.arange(rows))


def sample(logits, settings):
    on_card = SamplingMetadata(*(field.to(GPU.device) for field in settings))
    return [each.cpu() for each in GpuKernels(GPU, torch.float32).sample(logits.to(GPU.device), on_card)]


@pytest.mark.slow
@given(
    rows=st.integers(1, 140),
    inputs=st.integers(1, 70) | st.integers(1020, 4200),
    outputs=st.integers(1, 200),
    dtype=st.sampled_from([torch.float16, torch.float32]),
    seed=seeds,
)
def test_products_of_any_shape(rows, inputs, outputs, dtype, seed):
    torch.manual_seed(seed)
    kernels, weight = GpuKernels(GPU, dtype), torch.randn(outputs, inputs).to(dtype)
    x, matrix = torch.randn(rows, inputs).to(GPU.device, dtype), kernels.pack(weight)
    together = kernels.linear(x, matrix)
    assert_close(together.cpu(), (x.cpu().double() @ weight.double().T).float(), atol=2e-3, rtol=1e-5)
    assert torch.equal(kernels.linear(x[-1:].clone(), matrix), together[-1:])


def test_one_program_adds_a_product_up_exactly_as_several_do(monkeypatch):
    monkeypatch.setattr(matmul, "PROGRAMS", 4)  # which three tiles of tokens are too many to share
    kernels, x = GpuKernels(GPU, torch.float32), torch.randn(260, 530, device=GPU.device)
    matrix = kernels.pack(torch.randn(8, 530))
    assert torch.equal(kernels.linear(x, matrix)[:5], kernels.linear(x[:5], matrix))


@pytest.mark.parametrize(("architecture", "loss"), [(80, 1e-3), (GPU.architecture, 4e-2)])
def test_a_float8_product_loses_no_more_than_rounding_its_tokens_does(architecture, loss):
    torch.manual_seed(0)
    kernels = GpuKernels(replace(GPU, architecture=architecture), torch.float16)
    weight, scales = torch.randn(20, 300).to(FLOAT8), torch.rand(20, 3)
    x = torch.randn(4, 300) * torch.tensor([[1e-2], [1], [1e3], [0]])
    matrix, expected = kernels.pack(weight, scales), REFERENCE.linear(x, REFERENCE.pack(weight, scales))
    errors = kernels.linear(x.to(GPU.device), matrix).cpu() - expected
    assert matrix.data.itemsize == 1 and (errors.norm(dim=1) <= loss * expected.norm(dim=1)).all()


@pytest.mark.slow
@settings(max_examples=25)
@given(
    sequences=st.lists(st.tuples(st.integers(0, 600), st.integers(1, 40)), min_size=1, max_size=4),
    kv_heads=st.integers(1, 3),
    group=st.sampled_from([1, 3, 8]),
    head_size=st.sampled_from([2, 10, 64, 72, 128, 256]),
    dtype=st.sampled_from([torch.float16, torch.float32, FLOAT8]),
    padding=st.integers(0, 3),
    seed=seeds,
)
def test_attention_over_any_ragged_batch(sequences, kv_heads, group, head_size, dtype, padding, seed):
    torch.manual_seed(seed)
    qkv = [torch.randn(cached + new, (group + 2) * kv_heads, head_size) for cached, new in sequences]
    ours, theirs = (
        Cached(each, qkv, kv_heads, dtype) for each in (GpuKernels(GPU, torch.float32), REFERENCE)
    )
    runs = {index: new for index, (_, new) in enumerate(sequences)}
    together, tolerance = ours.attend(runs, padding=padding), 2e-5 if dtype == torch.float32 else 5e-3
    assert_close(together.cpu(), theirs.attend(runs, padding=padding), atol=tolerance, rtol=0)
    assert torch.equal(ours.attend({0: 1}, back=runs[0] - 1), together[:1])


@pytest.mark.slow
@settings(max_examples=15)
@given(
    sequences=st.lists(st.tuples(st.integers(0, 600), st.integers(1, 70)), min_size=1, max_size=2),
    group=st.sampled_from([1, 3]),
    window=st.sampled_from([0, 1, 17, SPLIT, SPLIT + 1]),
    causal=st.booleans(),
    softcap=st.sampled_from([0, 2.0]),
    sinks=st.sampled_from([None, 0, 200, -200]),
    rotated=st.sampled_from([0, 4, 10]),
    seed=seeds,
)
def test_attention_with_any_sight(sequences, group, window, causal, softcap, sinks, rotated, seed):
    torch.manual_seed(seed)
    qkv = [torch.randn(cached + new, group + 2, 10) for cached, new in sequences]
    sight = AttentionParams(
        0.4, window, causal, softcap, None if sinks is None else sinks + torch.randn(group)
    )
    ours, theirs = (
        Cached(each, qkv, 1, torch.float16, sight, rotated)
        for each in (GpuKernels(GPU, torch.float32), REFERENCE)
    )
    runs = {index: new for index, (_, new) in enumerate(sequences)}
    together = ours.attend(runs, padding=1)
    assert_close(together.cpu(), theirs.attend(runs, padding=1), atol=5e-3, rtol=0)
    row = runs[0] // 2 if causal else runs[0] - 1
    assert torch.equal(ours.attend({0: 1}, back=runs[0] - 1 - row)[0], together[row])


@pytest.mark.slow
@pytest.mark.parametrize("window", [20, LANES * SPLIT + 30])
def test_a_window_that_wraps_round_the_lanes(window):
    qkv, sight = (
        [torch.randn(LANES * SPLIT + (9 if window == 20 else SPLIT + 31), 3, 4)],
        AttentionParams(1, window),
    )
    ours, theirs = (
        Cached(k, qkv, 1, torch.float16, sight) for k in (GpuKernels(GPU, torch.float32), REFERENCE)
    )
    together = ours.attend({0: 12})
    assert_close(together.cpu(), theirs.attend({0: 12}), atol=5e-3, rtol=0)
    assert torch.equal(ours.attend({0: 1}), together[-1:])


def test_queries_alone_and_keys_alone_attend_as_they_do_together():
    kernels, ids = GpuKernels(GPU, torch.float16), torch.arange(5, device=GPU.device)
    qkv, rotation = torch.randn(5, 4, 6).to(GPU.device), torch.randn(5, 4).to(GPU.device)
    qkv[2, 0, 5] = 1e6  # which must saturate either way
    batch = Batch(ids, ids, ids, ids.new_tensor([0, 5]), ids[None, :1])
    pages, apart = (kernels.allocate_pages(1, 1, 6, torch.float16) for _ in range(2))
    together = kernels.attend(
        kernels.rope_and_cache(qkv, rotation, batch, pages), batch, pages, AttentionParams(1)
    )
    assert kernels.rope_and_cache(qkv[:, 2:], rotation, batch, apart).shape == (5, 0, 6)
    queries = kernels.rope_and_cache(qkv[:, :2], rotation, batch, None)
    assert torch.equal(kernels.attend(queries, batch, apart, AttentionParams(1)), together)


@pytest.mark.parametrize(
    "call",
    [
        lambda kernels, x, ones: kernels.add_norm(x, 3 * ones, ones[0], 1e-6),
        lambda kernels, x, ones: kernels.norm(x[:, None], ones[:1], 1e-6),
        lambda kernels, x, ones: kernels.activate(x, "gelu_tanh"),
        lambda kernels, x, ones: kernels.gated(x, "clamped"),
        lambda kernels, x, ones: kernels.route(x, 2, False).weights,
    ],
)
def test_a_narrowed_input_is_widened_before_any_arithmetic(call):
    kernels, x = GpuKernels(GPU, torch.float32), (torch.randn(2, 8) * torch.tensor([[1], [300]])).half()
    x, ones = x.to(GPU.device), torch.ones(2, 8, device=GPU.device)
    assert torch.equal(call(kernels, x, ones), call(kernels, x.float(), ones))


@pytest.mark.slow
@settings(max_examples=15)
@given(
    tokens=st.integers(1, 70),
    count=st.sampled_from([2, 5, 33]),
    chosen=st.integers(1, 2),
    renormalise=st.booleans(),
    a_row_a_route=st.booleans(),
    stored=st.sampled_from(["plain", "channel", "block", "mxfp4"]),
    dtype=st.sampled_from([torch.float16, torch.float32]),
    seed=seeds,
)
def test_experts_of_any_shape(tokens, count, chosen, renormalise, a_row_a_route, stored, dtype, seed):
    torch.manual_seed(seed)
    kernels, weights = GpuKernels(replace(GPU, architecture=80), dtype), torch.randn(count, 66, 160)
    packed = {
        "plain": [weights.to(dtype)],
        "channel": [weights.to(FLOAT8), torch.rand(count, 66, 1)],
        "block": [weights.to(FLOAT8), torch.rand(count, 66, 2)],
        "mxfp4": [torch.randint(256, [count, 66, 80]).byte(), torch.randint(118, 128, [count, 66, 5]).byte()],
    }[stored]
    logits, x = torch.randn(tokens, count).round(), torch.randn(tokens * chosen**a_row_a_route, 160).to(dtype)
    routes, expected = (k.route(logits.to(k.device), chosen, renormalise) for k in (kernels, REFERENCE))
    assert torch.equal(routes.experts.cpu(), expected.experts)
    assert_close(routes.weights.cpu(), expected.weights)
    products = kernels.linear_experts(x.to(GPU.device), kernels.pack_experts(*packed), routes)
    wanted = REFERENCE.linear_experts(x.float(), REFERENCE.pack_experts(*packed), expected)
    assert_close(products.cpu(), wanted, atol=1e-3, rtol=0)


def test_routes_beyond_one_block_are_all_sorted_even_from_a_broken_model(monkeypatch):
    monkeypatch.setattr(experts, "_BLOCK", 8)
    logits = torch.randn(7, 5)
    logits[:3] = torch.tensor([[torch.nan], [torch.inf], [-torch.inf]])
    chosen, weights, (order, starts) = GpuKernels(GPU, torch.float32).route(logits.to(GPU.device), 3, True)
    assert chosen[:3].tolist() == [[0, 1, 2]] * 3 and weights.isfinite().all()
    assert order.tolist() == chosen.flatten().argsort(stable=True).tolist()
    assert starts.diff().tolist() == chosen.flatten().bincount(minlength=5).tolist()


@pytest.mark.slow
@settings(max_examples=12)
@given(
    shape=st.sampled_from([DeltaShape(2, 4, 3, 5, 4), DeltaShape(1, 1, 128, 20, 2)]),
    guesses=st.sampled_from([0, 5]),
    data=st.data(),
)
def test_the_delta_rule_leaves_the_states_of_the_reference_after_any_passes(shape, guesses, data):
    torch.manual_seed(0)
    ours, theirs = (Recurrent(each, shape, guesses) for each in (GpuKernels(GPU, torch.float32), REFERENCE))
    sources, logged = [-1], 0
    for _ in range(3):
        source, new = data.draw(st.sampled_from(sources)), data.draw(st.integers(1, 6))
        replayed = data.draw(st.integers(0, logged if source == 1 else 0))
        certain = data.draw(st.integers(max(replayed + new - guesses, 0), replayed + new))
        after = data.draw(st.integers(0, certain))
        seat = StateSlot(source, 1, replayed, certain, 2 if after else -1, after)
        runs = [(seat, torch.randn(new, shape.channels + 2 * shape.value_heads))]
        assert_close(ours.run(runs, padding=1).cpu(), theirs.run(runs, padding=1))
        assert_close([part.cpu() for part in ours.states], [*theirs.states], equal_nan=True)
        sources, logged = [1, *([2] if after else [])], replayed + new - certain


@pytest.mark.slow
@given(
    vocabulary=st.integers(1, 40) | st.just(9001),
    temperature=st.sampled_from([0, 1e-5, 0.3, 1, 1e5]),
    top_k=st.sampled_from([0, 1, 5, 40, 2**62]),
    top_p=st.sampled_from([1, 0.93, 0.41, 1e-30]),
    seed=st.integers(-(2**63), 2**63 - 1),
    kind=st.sampled_from(["plain", "tied", "masked"]),
)
def test_it_draws_what_the_reference_draws(vocabulary, temperature, top_k, top_p, seed, kind):
    logits = 4 * torch.randn(3, vocabulary + 5, generator=torch.manual_seed(seed % 2**31))
    if kind == "masked":
        logits[:, 1:][logits[:, 1:] < 2] = -torch.inf
    logits = (logits.round() if kind == "tied" else logits)[:, :vocabulary]
    settings = draws(3, temperature, top_k, top_p, seed)
    (tokens, shares), expected = sample(logits, settings), REFERENCE.sample(logits, settings)
    assert tokens.tolist() == expected[0].tolist()
    assert_close(shares, expected[1], atol=2e-3, rtol=0)


@triton.jit
def write_noise(key, out, COUNT: tl.constexpr):
    token = tl.arange(0, COUNT)
    tl.store(out + token, _gumbel_noise(tl.load(key), tl.load(key + 1), token))


@pytest.mark.parametrize("key", [(0, 0), (-(2**63), 131071), (2**63 - 1, 5)])
def test_its_noise_is_the_reference_noise_even_in_the_tail(key):
    write_noise[1,](torch.tensor(key, device=GPU.device), out := GPU.empty(1 << 14), len(out))
    assert_close(out.cpu().double(), gumbel_noise(*key, len(out)), atol=5e-6, rtol=0)


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_broken_model_still_yields_tokens_in_range(temperature):
    logits = torch.randn(6, 50)
    for row, fault in enumerate([torch.nan, torch.inf, -torch.inf]):
        logits[row], logits[row + 3, 7] = fault, fault
    tokens, shares = sample(logits, draws(6, temperature, 5, 0.9))
    assert all(0 <= token < 50 for token in tokens) and shares.isfinite().all()


def test_launches_depend_only_on_shapes_and_a_block_of_16_makes_the_products_of_one_token():
    class Recorder(Gpu):
        def launch(self, kernel, *grid):
            return lambda *args, **options: launches.append((kernel.fn.__name__, grid, options))

    def layer(tokens):
        # A tensor on this device has no values, so reading one on the host raises.
        gpu = Recorder(torch.device("meta"), 90, 227 << 10, 132)
        kernels, ids, floats = (
            GpuKernels(gpu, torch.bfloat16),
            gpu.empty(tokens, dtype=torch.int64),
            gpu.empty(tokens),
        )
        batch = Batch(ids, ids, ids, ids.new_empty(tokens + 1), ids.new_empty(tokens, 64))
        matrix, pages = (
            kernels.pack(gpu.empty(4096, 4096).bfloat16()),
            kernels.allocate_pages(9, 8, 128, FLOAT8),
        )
        x = kernels.embed(ids, matrix)
        x = kernels.linear(kernels.add_norm(x, x, x[0], 1e-6), matrix)
        queries = kernels.rope_and_cache(x.view(tokens, 32, 128), x[:, :128], batch, pages)
        kernels.attend(queries, batch, pages, AttentionParams(0.1)), kernels.gated(x, "silu")
        kernels.sample(x, SamplingMetadata(floats, ids, floats, ids, ids))

    launches = []
    layer(1), layer(16)
    one, sixteen = (launch for launch in launches if launch[0] == "_multiply")
    assert one == sixteen and one[1] == (1, 64, 4)


def test_a_card_older_than_ampere_is_refused(monkeypatch):
    card = SimpleNamespace(name="Tesla T4", major=7, minor=5)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    with pytest.raises(StartupError, match="Tesla T4 is sm_75, and leadout needs sm_80"):
        kernels_for(torch.device("cuda"), torch.float16)
