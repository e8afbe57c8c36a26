"""Small helpers for writing LLVM IR, from which the Numba intrinsics are built."""

from collections.abc import Iterable

from llvmlite import ir
from numba.core import cgutils

I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
F32 = ir.FloatType()


def constant(vector_type: ir.VectorType, value: float) -> ir.Value:
    """Return a constant vector with `value` in every lane."""
    return vector_type([value] * vector_type.count)


def emit_call(builder: ir.IRBuilder, name: str, result_type: ir.Type, *args: ir.Value) -> ir.Value:
    """Call the LLVM intrinsic of this name."""
    signature = ir.FunctionType(result_type, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def emit_equals(builder: ir.IRBuilder, value: ir.Value, number: int) -> ir.Value:
    """Compare an int64 with a constant."""
    return builder.icmp_signed("==", value, I64(number))


def emit_prefetch(builder: ir.IRBuilder, pointer: ir.Value) -> None:
    """Prefetch the cache line at `pointer` into the L2 cache."""
    address = builder.bitcast(pointer, cgutils.voidptr_t)
    for_reading = I32(0)
    into_l2 = I32(2)
    as_data = I32(1)
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, for_reading, into_l2, as_data)


def emit_multiply_add(builder: ir.IRBuilder, left: ir.Value, right: ir.Value, addend: ir.Value) -> ir.Value:
    """Compute left * right + addend on float32 vectors, fused if the CPU has FMA."""
    return emit_call(builder, f"llvm.fmuladd.v{left.type.count}f32", left.type, left, right, addend)


def emit_splat(builder: ir.IRBuilder, scalar: ir.Value, lanes: int) -> ir.Value:
    """Broadcast a scalar to a vector."""
    first_lane = builder.insert_element(ir.VectorType(scalar.type, lanes)(None), scalar, I32(0))
    return builder.shuffle_vector(first_lane, first_lane, ir.VectorType(I32, lanes)(None))


def emit_permute(builder: ir.IRBuilder, vector: ir.Value, lanes: Iterable[int]) -> ir.Value:
    """Build a vector from the given lanes of another."""
    indices = list(lanes)
    return builder.shuffle_vector(vector, vector, ir.VectorType(I32, len(indices))(indices))


def emit_concatenate(builder: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
    """Join two vectors of one type into a vector twice as long."""
    lanes = 2 * first.type.count
    return builder.shuffle_vector(first, second, ir.VectorType(I32, lanes)(list(range(lanes))))


def emit_load(builder: ir.IRBuilder, pointer: ir.Value, vector_type: ir.VectorType) -> ir.Value:
    """Load a vector from an address of any alignment."""
    return builder.load(builder.bitcast(pointer, vector_type.as_pointer()), align=1)


def emit_store(builder: ir.IRBuilder, pointer: ir.Value, vector: ir.Value) -> None:
    """Store a vector at an address that is aligned to 4 bytes."""
    builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=4)
