"""Shares a kernel's work among threads. A task is one numbered piece of that work.

Threads claim tasks from a shared counter, so a thread that is slowed simply takes fewer of them.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from leadout.kernels.cpu.codegen import I64
from leadout.kernels.cpu.compiler import helper


@intrinsic
def claim_task(_: Any, counter: Any) -> Any:
    """Return the next task's number, by atomically incrementing `counter`, an int64 array of one element."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        data = context.make_array(counter)(context, builder, args[0]).data
        return builder.atomic_rmw("add", data, I64(1), "monotonic")

    return types.int64(counter), generate


@helper
def cdiv(total: int, size: int) -> int:
    """Divide and round up: how many pieces of `size` cover `total`."""
    return -(-total // size)
