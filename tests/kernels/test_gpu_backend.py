"""What the Triton back end as a whole accepts, refuses and launches."""

from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

from leadout.errors import StartupError
from leadout.kernels.backends import kernels_for
from leadout.kernels.gpu import GpuKernels
from leadout.kernels.gpu.device import Gpu
from leadout.kernels.interface import AttentionParams, Batch, SamplingMetadata
from tests.kernels.common import FLOAT8
from tests.kernels.gpu_common import FLOAT32_KERNELS, GPU

pytestmark = pytest.mark.usefixtures("patched_interpreter")


@dataclass(frozen=True)
class RecordingH100(Gpu):
    """Records launches rather than run them.

    Its tensors are on the meta device, whose operators check their arguments as CUDA's do. They have no
    values, so reading one on the host raises.
    """

    device: torch.device = field(default=torch.device("meta"))
    architecture: int = 90
    shared_bytes: int = 227 << 10
    multiprocessors: int = 132
    launches: list = field(default_factory=list)

    def launch(self, kernel, *grid):
        def record(*args, **constants):
            self.launches.append(SimpleNamespace(name=kernel.fn.__name__, grid=grid, constants=constants))

        return record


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
    gpu = RecordingH100()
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
    assert for_one == for_sixteen
    assert for_one.grid == (1, 64, 4)


def test_without_batch_invariance_only_unquantized_matmuls_go_to_cublas():
    gpu = RecordingH100()
    kernels = GpuKernels(gpu, torch.bfloat16, batch_invariant=False)
    x = gpu.empty(3, 256)
    weight = gpu.empty(8, 256)
    for dtype in torch.bfloat16, torch.float16, torch.float32:
        result = kernels.linear(x, kernels.pack(weight.to(dtype)))
        assert result.shape == (3, 8)
        assert result.dtype == torch.float32
        assert not gpu.launches
    kernels.linear(x, kernels.pack(weight.to(FLOAT8), gpu.empty(8, 1)))
    assert gpu.launches


def test_a_gpu_older_than_ampere_is_refused(monkeypatch):
    properties = SimpleNamespace(name="Tesla T4", major=7, minor=5)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    with pytest.raises(StartupError, match="Tesla T4 is sm_75, and leadout needs sm_80"):
        kernels_for(torch.device("cuda"), torch.float16)
