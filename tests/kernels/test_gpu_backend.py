"""What the Triton back end as a whole accepts, refuses and launches."""

from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

from leadout.errors import StartupError
from leadout.kernels.backends import kernels_for
from leadout.kernels.gpu import GpuKernels
from leadout.kernels.interface import AttentionParams, Batch, SamplingMetadata
from tests.kernels.common import FLOAT8
from tests.kernels.gpu_common import FLOAT32_KERNELS, GPU
from tests.kernels.recording import RecordingGpu, WrongDeviceError

pytestmark = pytest.mark.usefixtures("patched_interpreter")


@pytest.mark.parametrize(
    "call",
    [
        lambda x, ones: FLOAT32_KERNELS.add_norm(x, 3 * ones, ones[0], 1e-6),
        lambda x, ones: FLOAT32_KERNELS.norm(x[:, None], ones[:1], 1e-6),
        lambda x, ones: FLOAT32_KERNELS.activate(x, "gelu_tanh"),
        lambda x, ones: FLOAT32_KERNELS.gated(x, "clamped"),
        lambda x, ones: FLOAT32_KERNELS.route(x, 2, False).weights,
    ],
    ids=["add_norm", "norm", "activate", "gated", "route"],
)
def test_a_float16_input_is_widened_before_any_arithmetic(call):
    x = (torch.randn(2, 8) * torch.tensor([[1], [300]])).to(GPU.device, torch.float16)
    ones = torch.ones(2, 8, device=GPU.device)
    assert torch.equal(call(x, ones), call(x.float(), ones))


def launches_of_a_layer(num_tokens):
    gpu = RecordingGpu()
    kernels = GpuKernels(gpu, torch.bfloat16)
    integers = gpu.empty(num_tokens, dtype=torch.int64)
    floats = gpu.empty(num_tokens)
    starts = integers.new_empty(num_tokens + 1)
    batch = Batch(integers, integers, integers, starts, integers.new_empty(num_tokens, 64))
    matrix = kernels.pack(gpu.empty(4096, 4096, dtype=torch.bfloat16))
    pages = kernels.allocate_pages(9, 8, 128, FLOAT8)

    x = kernels.embed(integers, matrix)
    x = kernels.linear(kernels.add_norm(x, x, x[0], 1e-6), matrix)
    queries = kernels.rope_and_cache(x.view(num_tokens, 32, 128), x[:, :128], batch, pages)
    kernels.attend(queries, batch, pages, AttentionParams(0.1))
    kernels.gated(x, "silu")
    kernels.sample(x, SamplingMetadata(floats, integers, floats, integers, integers))
    return gpu.launches


def test_launches_depend_only_on_shapes_and_16_tokens_launch_the_matmul_of_one():
    launches = launches_of_a_layer(1) + launches_of_a_layer(16)
    for_one, for_sixteen = (launch for launch in launches if launch.name == "_matmul_kernel")
    assert for_one.kwargs == for_sixteen.kwargs
    assert for_one.grid == for_sixteen.grid == (1, 64, 4)


def test_without_batch_invariance_unquantized_matmuls_go_to_cublas():
    gpu = RecordingGpu()
    kernels = GpuKernels(gpu, torch.bfloat16, batch_invariant=False)
    x = gpu.empty(3, 256)
    weight = gpu.empty(8, 256)
    for dtype in torch.bfloat16, torch.float16, torch.float32:
        result = kernels.linear(x, kernels.pack(weight.to(dtype)))
        assert result.shape == (3, 8)
        assert result.dtype == torch.float32
        assert not gpu.launches


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "aten._scaled_mm"),
        ({"batch_invariant": True}, "_matmul_kernel"),
        ({"num_tokens": 128}, "_matmul_kernel"),
        ({"num_tokens": 257}, "_matmul_kernel"),
        ({"inputs": 384, "scales_per_output": 3}, "_matmul_kernel"),
        ({"scales_per_output": 1}, "_matmul_kernel"),
        ({"architecture": 89}, "_matmul_kernel"),
        ({"cuda": "12.8"}, "_matmul_kernel"),
    ],
)
def test_which_fp8_matmuls_go_to_cublas(monkeypatch, changes, expected):
    usual = {"batch_invariant": False, "architecture": 90, "cuda": "13.0"}
    case = SimpleNamespace(**usual | {"num_tokens": 256, "inputs": 512, "scales_per_output": 4} | changes)
    monkeypatch.setattr(torch.version, "cuda", case.cuda)
    gpu = RecordingGpu(architecture=case.architecture)
    kernels = GpuKernels(gpu, torch.bfloat16, case.batch_invariant)
    matrix = kernels.pack(gpu.empty(256, case.inputs, dtype=FLOAT8), gpu.empty(256, case.scales_per_output))
    with gpu.recording() as launches:
        result = kernels.linear(gpu.empty(case.num_tokens, case.inputs), matrix)
    assert [launch.name for launch in launches] == ["_quantize_fp8_kernel", expected]
    assert result.shape == (case.num_tokens, 256)
    assert result.dtype == torch.float32


def test_the_recorder_counts_torch_operations_but_not_views_or_work_on_the_host():
    gpu = RecordingGpu()
    with gpu.recording() as launches:
        x = gpu.empty(4, 6).copy_(torch.ones(4, 6) + 1)
        torch.cat([x[1:].reshape(9, 2), x.T.reshape(12, 2)]).zero_()
    assert [launch.name for launch in launches] == ["upload", "aten.clone", "aten.cat", "aten.zero_"]


def test_the_recorder_refuses_a_tensor_from_another_device():
    gpu = RecordingGpu()
    with pytest.raises(
        WrongDeviceError, match="_activation_kernel runs on meta, and was given a tensor on cpu"
    ):
        GpuKernels(gpu, torch.bfloat16).gated(torch.ones(1, 8), "silu")
    with gpu.recording(), pytest.raises(WrongDeviceError, match=r"aten\.cat"):
        torch.cat([gpu.empty(2), torch.ones(2)])


def test_a_gpu_older_than_ampere_is_refused(monkeypatch):
    properties = SimpleNamespace(name="Tesla T4", major=7, minor=5)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    with pytest.raises(StartupError, match="Tesla T4 is sm_75, and leadout needs sm_80"):
        kernels_for(torch.device("cuda"), torch.float16)
