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
from leadout.engine.selftest.kernels import FLOAT8, REFERENCE, Cached
from leadout.errors import StartupError
from leadout.kernels.backends import kernels_for
from leadout.kernels.gpu import GpuKernels, matmul
from leadout.kernels.gpu.device import Gpu
from leadout.kernels.gpu.sampling import _gumbel_noise
from leadout.kernels.interface import Batch, Draws, Sight
from leadout.kernels.reference import gumbel_noise

GPU = Gpu.of(torch.device("cuda")) if torch.cuda.is_available() else INTERPRETER
seeds = st.integers(0, 2**31)


@pytest.fixture(autouse=True, scope="module")
def as_in_the_self_test():
    with interpreting():
        yield


def draws(rows, temperature, top_k, top_p, seed=0):
    columns = [torch.full([rows], value) for value in (float(temperature), top_k, float(top_p), seed)]
    return Draws(*columns, torch.arange(rows))


def sample(logits, settings):
    on_card = Draws(*(field.to(GPU.device) for field in settings))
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
        queries = kernels.rotate_and_cache(x.view(tokens, 32, 128), x[:, :128], batch, pages)
        kernels.attend(queries, batch, pages, Sight(0.1)), kernels.gated(x, "silu")
        kernels.sample(x, Draws(floats, ids, floats, ids, ids))

    launches = []
    layer(1), layer(16)
    one, sixteen = (launch for launch in launches if launch[0] == "_multiply")
    assert one == sixteen and one[1] == (1, 64, 4)


def test_a_card_older_than_ampere_is_refused(monkeypatch):
    card = SimpleNamespace(name="Tesla T4", major=7, minor=5)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    with pytest.raises(StartupError, match="Tesla T4 is sm_75, and leadout needs sm_80"):
        kernels_for(torch.device("cuda"), torch.float16)
