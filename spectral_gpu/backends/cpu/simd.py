"""Short vectors for Numba kernels, as LLVM's portable vector types.

Numba's own vectorizer cannot keep a tile of sums in registers across a loop. LLVM splits these vectors into
whatever registers the processor has. Offsets count elements from the start of a C-contiguous array and are not checked.
"""

import functools
from collections.abc import Callable, Sequence
from typing import cast

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.registry import cpu_target
from numba.core.typing import Context as TypingContext
from numba.core.typing import Signature
from numba.extending import intrinsic, models, register_model

from spectral_gpu.backends.cpu.jit import Kernel

type Lowering = tuple[Signature, Callable[..., ir.Value | None]] | None
"""The signature of an intrinsic and the function that emits its IR; None rejects the argument types."""

BYTE = ir.IntType(8)
INT32 = ir.IntType(32)
_PART = 16


class Vector(types.Type):
    def __init__(self, dtype: types.Type, lanes: int) -> None:
        self.dtype = dtype
        self.lanes = lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    """A row of LLVM vectors. Their lengths are powers of two, since LLVM takes any other apart lane by lane."""

    def __init__(self, manager: DataModelManager, vector: Vector) -> None:
        lane = manager.lookup(vector.dtype).get_value_type()
        parts = [ir.VectorType(lane, min(_PART, vector.lanes - at)) for at in range(0, vector.lanes, _PART)]
        super().__init__(manager, vector, ir.LiteralStructType(parts))


def split_vector(builder: ir.IRBuilder, vector: ir.Value) -> list[ir.Value]:
    return [builder.extract_value(vector, index) for index in range(len(vector.type.elements))]


def map_parts(builder: ir.IRBuilder, operation: Callable[..., ir.Value], *vectors: ir.Value) -> ir.Value:
    results = map(operation, *(split_vector(builder, vector) for vector in vectors))
    return cgutils.make_anonymous_struct(builder, list(results))


def get_pointer(
    context: BaseContext,
    builder: ir.IRBuilder,
    signature: Signature,
    args: Sequence[ir.Value],
    pointee: ir.Type,
    part: int = 0,
) -> ir.Value:
    """Return a pointer to ``args[0]`` at the offset ``args[1]``, or to a later part of a vector there."""
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.bitcast(builder.gep(builder.gep(data, [args[1]]), [INT32(part * _PART)]), pointee.as_pointer())


def shuffle_lanes(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, lanes: list[int]) -> ir.Value:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(INT32, len(lanes)), lanes))


def fill_lanes(builder: ir.IRBuilder, like: ir.Value, value: ir.Value) -> ir.Value:
    first = builder.insert_element(like, value, INT32(0))
    return shuffle_lanes(builder, first, first, [0] * like.type.count)


def call_llvm(builder: ir.IRBuilder, name: str, result: ir.Type, *operands: ir.Value, fast: bool = False) -> ir.Value:
    """Call one of LLVM's own intrinsics; if ``fast``, it may reorder its arithmetic and meets no NaN."""
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(result, [x.type for x in operands]), name)
    return builder.call(function, operands, fastmath=("reassoc", "nnan", "nsz") if fast else ())


@intrinsic(prefer_literal=True)
def load_vector(typer: TypingContext, array: types.Type, offset: types.Type, lanes: types.Type) -> Lowering:
    """Return ``lanes`` (a constant) elements."""
    if not isinstance(lanes, types.IntegerLiteral):
        return None

    def emit_ir(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        kinds = enumerate(context.get_value_type(signature.return_type).elements)
        parts = [builder.load(get_pointer(context, builder, signature, args, kind, at), align=1) for at, kind in kinds]
        return cgutils.make_anonymous_struct(builder, parts)

    return Vector(array.dtype, lanes.literal_value)(array, types.intp, lanes), emit_ir


@intrinsic
def store_vector(typer: TypingContext, array: types.Type, offset: types.Type, vector: types.Type) -> Lowering:
    def emit_ir(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> None:
        for at, part in enumerate(split_vector(builder, args[2])):
            builder.store(part, get_pointer(context, builder, signature, args, part.type, at), align=1)

    return types.none(array, types.intp, vector), emit_ir


@intrinsic
def load_scalar(typer: TypingContext, array: types.Type, offset: types.Type) -> Lowering:
    """Return one element, without the test for a negative index that ``array[offset]`` pays for."""

    def emit_ir(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        return builder.load(get_pointer(context, builder, signature, args, context.get_value_type(array.dtype)))

    return array.dtype(array, types.intp), emit_ir


@intrinsic
def prefetch_element(typer: TypingContext, array: types.Type, offset: types.Type) -> Lowering:
    """Start fetching the cache line of one element."""

    def emit_ir(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> None:
        line = get_pointer(context, builder, signature, args, BYTE)
        call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), line, INT32(0), INT32(3), INT32(1))

    return types.none(array, types.intp), emit_ir


@intrinsic
def broadcast_scalar(typer: TypingContext, value: types.Type, like: types.Type) -> Lowering:
    """Return a vector of the type of ``like`` with ``value`` in every lane."""

    def emit_ir(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        return map_parts(builder, lambda part: fill_lanes(builder, part, args[0]), args[1])

    return like(like.dtype, like), emit_ir


@intrinsic
def subtract_vectors(typer: TypingContext, a: types.Type, b: types.Type) -> Lowering:
    return a(a, a), lambda context, builder, signature, args: map_parts(builder, builder.fsub, *args)


@intrinsic
def multiply_vectors(typer: TypingContext, a: types.Type, b: types.Type) -> Lowering:
    return a(a, a), lambda context, builder, signature, args: map_parts(builder, builder.fmul, *args)


def _build_selection(comparison: str) -> Kernel:
    @intrinsic
    def select_lanes(typer: TypingContext, a: types.Type, b: types.Type) -> Lowering:
        def emit_ir(
            context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
        ) -> ir.Value:
            return map_parts(builder, lambda x, y: builder.select(builder.fcmp_ordered(comparison, x, y), x, y), *args)

        return a(a, a), emit_ir

    return cast(Kernel, select_lanes)


# Each takes its second vector's lane where one is NaN.
select_minimum = _build_selection("<")
select_maximum = _build_selection(">")


def _build_reduction(operation: str) -> Kernel:
    @intrinsic
    def reduce_lanes(typer: TypingContext, vector: types.Type) -> Lowering:
        def emit_ir(
            context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
        ) -> ir.Value:
            (part,) = split_vector(builder, args[0])
            name = f"llvm.vector.reduce.{operation}.v{vector.lanes}f{vector.dtype.bitwidth}"
            lane = part.type.element
            return call_llvm(builder, name, lane, *[lane(0)] * (operation == "fadd"), part, fast=True)

        return vector.dtype(vector), emit_ir

    return cast(Kernel, reduce_lanes)


lane_sum = _build_reduction("fadd")
lane_minimum = _build_reduction("fmin")
lane_maximum = _build_reduction("fmax")


@intrinsic
def multiply_add(typer: TypingContext, a: types.Type, b: types.Type, c: types.Type) -> Lowering:
    """Return a b + c."""

    def emit_ir(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        def fuse_parts(*parts: ir.Value) -> ir.Value:
            kind = parts[0].type
            return call_llvm(builder, f"llvm.fmuladd.v{kind.count}f{a.dtype.bitwidth}", kind, *parts)

        return map_parts(builder, fuse_parts, *args)

    return a(a, a, a), emit_ir


@intrinsic
def compare_less_equal(typer: TypingContext, a: types.Type, b: types.Type) -> Lowering:
    """Return the bits of the lanes in which a ≤ b."""

    def emit_ir(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        (left,), (right,) = (split_vector(builder, vector) for vector in args)
        bits = builder.bitcast(builder.fcmp_ordered("<=", left, right), ir.IntType(a.lanes))
        return builder.zext(bits, ir.IntType(64))

    return types.int64(a, a), emit_ir


@intrinsic
def contains_row(typer: TypingContext, keys: types.Type, key: types.Type) -> Lowering:
    """Return whether any of the ``keys`` has the same low 32 bits as ``key``."""

    def emit_ir(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        (part,) = split_vector(builder, args[0])
        differences = builder.shl(builder.xor(part, fill_lanes(builder, part, args[1])), part.type([32] * keys.lanes))
        bits = builder.bitcast(builder.icmp_signed("==", differences, part.type(None)), ir.IntType(keys.lanes))
        return builder.icmp_signed("!=", bits, bits.type(0))

    return types.boolean(keys, types.int64), emit_ir


@intrinsic
def insert_sorted(typer: TypingContext, value: types.Type, before: types.Type, current: types.Type) -> Lowering:
    """Return a chunk ``current`` of a sorted list of keys once ``value`` is in the list; ``before`` precedes it."""

    def emit_ir(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        def insert_part(*parts: ir.Value) -> ir.Value:
            # Keys order as the float64 of the same bits do, for which every processor has a minimum and a maximum.
            new, previous, old = (builder.bitcast(part, ir.VectorType(ir.DoubleType(), value.lanes)) for part in parts)
            shifted = shuffle_lanes(builder, previous, old, list(range(value.lanes - 1, 2 * value.lanes - 1)))
            pushed = builder.select(builder.fcmp_ordered(">", shifted, new), shifted, new)
            return builder.bitcast(builder.select(builder.fcmp_ordered("<", pushed, old), pushed, old), parts[0].type)

        return map_parts(builder, insert_part, *args)

    return value(value, value, value), emit_ir


@intrinsic
def find_lowest_bit(typer: TypingContext, bits: types.Type) -> Lowering:
    """Return the position of the lowest bit that is set."""
    return bits(bits), lambda context, builder, signature, args: builder.cttz(args[0], cgutils.true_bit)


@intrinsic
def try_lock(typer: TypingContext, locks: types.Type, offset: types.Type) -> Lowering:
    """Set one of the uint8 ``locks``, and return whether it was free."""

    def emit_ir(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        held = builder.atomic_rmw("xchg", get_pointer(context, builder, signature, args, BYTE), BYTE(1), "acquire")
        return builder.icmp_unsigned("==", held, BYTE(0))

    return types.boolean(locks, types.intp), emit_ir


@intrinsic
def release_lock(typer: TypingContext, locks: types.Type, offset: types.Type) -> Lowering:
    def emit_ir(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> None:
        builder.store_atomic(BYTE(0), get_pointer(context, builder, signature, args, BYTE), "release", 1)

    return types.none(locks, types.intp), emit_ir


@intrinsic
def disable_unrolling(typer: TypingContext) -> Lowering:
    """Stop LLVM from unrolling the enclosing loop, which would spill a full set of registers."""

    def emit_ir(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> None:
        nothing = ir.InlineAsm(ir.FunctionType(ir.VoidType(), []), "", "", side_effect=True)
        builder.call(nothing, [], attrs=("convergent", "nounwind"))

    return types.none(), emit_ir


@functools.cache
def has_feature(name: str) -> bool:
    """Return whether the code that Numba makes may use this extension of the instruction set."""
    return f"+{name}" in cpu_target.target_context.codegen().magic_tuple()[2].split(",")
