"""Every check, by stage and by name."""

from collections.abc import Callable
from functools import partial

import torch
import triton

from leadout.engine.selftest import compiling, generation, kernels, timing
from leadout.engine.selftest.interpreter import INTERPRETER, interpreting
from leadout.engine.selftest.stages import Check
from leadout.kernels.gpu.device import Gpu

_EVERYWHERE: dict[str, Callable[[Gpu], str]] = {
    "product": kernels.product,
    "fp8": kernels.fp8,
    "norm": kernels.norm,
    "activation": kernels.activation,
    "rope and cache": kernels.rope_and_cache,
    "attention": kernels.attention,
    "windows": kernels.windows,
    "experts": kernels.experts,
    "delta": kernels.delta,
    "sampling": kernels.sampling,
    "generation": generation.against_the_reference,
}
_ONLY_ON_A_CARD: dict[str, Callable[[Gpu], str]] = {
    "cublas": kernels.cublas,
    "graphs": generation.graphs_against_eager,
    "speculation": generation.speculation_against_plain,
    **{f"speed of {name}": partial(timing.race, shape) for name, shape in timing.SHAPES.items()},
}


def describe_machine() -> str:
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU found"
    return f"torch {torch.__version__}, triton {triton.__version__}, {card}"


def in_the_interpreter() -> dict[str, Check]:
    return {f"interpreter {name}": partial(_interpret, check) for name, check in _EVERYWHERE.items()}


def in_the_compiler() -> dict[str, Check]:
    return {
        f"compile sm_{architecture} {name}": partial(compiling.build, architecture, launches)
        for architecture in (80, 90, 100)
        for name, launches in compiling.LAUNCHES.items()
    }


def on_the_card() -> dict[str, Check]:
    return {
        f"gpu {name}": partial(_on_the_card, check) for name, check in (_EVERYWHERE | _ONLY_ON_A_CARD).items()
    }


def _interpret(check: Callable[[Gpu], str]) -> str:
    torch.manual_seed(0)
    with interpreting():
        return check(INTERPRETER)


def _on_the_card(check: Callable[[Gpu], str]) -> str:
    torch.manual_seed(0)
    return check(Gpu.of(torch.device("cuda")))
