"""Raw pointers for Numba, which cost less in an inner loop than array slices do."""

from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from leadout.kernels.cpu.codegen import I64, emit_prefetch

Pointer: TypeAlias = Any  # a Numba CPointer, which is indexed like a flat array
# Two stretches of memory that are read side by side: (pointer to the first, bytes of each, stride by stream).
Streams: TypeAlias = tuple[Pointer, int, int]


@intrinsic
def at(_: Any, base: Any, index: Any) -> Any:
    """Return a pointer to `base[index]`, where `base` is an array or a pointer. Missing indices are 0.

    Unlike a slice, it costs no reference count and no bounds check. Nor does it keep an array alive:
    Numba frees an array after the last line that names it.
    """

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        base_value, index_value = args
        indices = [index_value]
        if isinstance(index, types.BaseTuple):
            indices = cgutils.unpack_tuple(builder, index_value)
        if isinstance(base, types.CPointer):
            return builder.gep(base_value, indices)
        array = context.make_array(base)(context, builder, base_value)
        indices += [I64(0)] * (base.ndim - len(indices))
        return cgutils.get_item_pointer(context, builder, base, array, indices)

    return types.CPointer(base.dtype)(base, index), generate


@intrinsic
def cast(_: Any, pointer: Any, dtype: Any) -> Any:
    """Return the same address as a pointer to numbers of another type."""
    result_type = types.CPointer(dtype.instance_type)

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return builder.bitcast(args[0], context.get_value_type(result_type))

    return result_type(pointer, dtype), generate


@intrinsic
def from_address(_: Any, address: Any, dtype: Any) -> Any:
    """Return an integer as a pointer to numbers of a type."""
    result_type = types.CPointer(dtype.instance_type)

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return builder.inttoptr(args[0], context.get_value_type(result_type))

    return result_type(address, dtype), generate


@intrinsic
def prefetch(_: Any, pointer: Any) -> Any:
    """Start to fetch the cache line at `pointer`, which need not be a valid address."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        emit_prefetch(builder, args[0])

    return types.void(pointer), generate
