"""A vector of TILE floats for Numba. It is an LLVM vector type, so LLVM picks the instructions."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numba import config, njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model


def _has_wide_registers() -> bool:
    """Whether the target adds 16 floats in as few instructions as it adds 4."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = getattr(config, "CPU_FEATURES", None)
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=getattr(config, "CPU_NAME", None) or llvm.get_host_cpu_name(),
        features=llvm.get_host_cpu_features().flatten() if features is None else features,
    )

    def additions(lanes: int) -> int:
        kind = f"<{lanes} x float>"
        source = f"define {kind} @f({kind} %a, {kind} %b) {{ %c = fadd {kind} %a, %b ret {kind} %c }}"
        return machine.emit_assembly(llvm.parse_assembly(source)).count("add")

    return additions(16) == additions(4)


# TILE rows times BLOCK outputs are summed at once, and must fit in the registers.
TILE, BLOCK = (32, 8) if _has_wide_registers() else (16, 4)
ZERO, ONE = np.float32(0), np.float32(1)

_FLOATS, _INTS = ir.VectorType(ir.FloatType(), TILE), ir.VectorType(ir.IntType(32), TILE)


class _Vector(types.Type):
    def __init__(self) -> None:
        super().__init__(name=f"rlloop_vector{TILE}")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _FLOATS)


_vector = _Vector()


def _address(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> Any:
    return builder.gep(context.make_array(kind)(context, builder, array).data, [index])


def _splat(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(_FLOATS(ir.Undefined), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, _INTS(None))


def _call(name: str, builder: Any, *args: Any) -> Any:
    kind = ir.FunctionType(_FLOATS, [_FLOATS] * len(args))
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{TILE}f32"), args)


_fma = partial(_call, "fmuladd")


@intrinsic
def load(typing: Any, array: Any, index: Any) -> Any:
    """TILE floats from flat position `index` of a contiguous array."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.bitcast(_address(context, builder, array, *args), _FLOATS.as_pointer()), align=4)

    return _vector(array, types.intp), emit


@intrinsic
def store(typing: Any, array: Any, index: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.bitcast(_address(context, builder, array, *args[:2]), _FLOATS.as_pointer())
        builder.store(args[2], address, align=4)

    return types.void(array, types.intp, _vector), emit


@intrinsic
def splat(typing: Any, scalar: Any) -> Any:
    return _vector(types.float32), lambda context, builder, signature, args: _splat(builder, args[0])


def _lanewise(arity: int, emit: Callable[..., Any]) -> Any:
    def typed(*kinds: Any) -> Any:
        return _vector(*kinds), lambda context, builder, signature, args: emit(builder, *args)

    signatures = {
        1: lambda typing, a: typed(a),
        2: lambda typing, a, b: typed(a, b),
        3: lambda typing, a, b, c: typed(a, b, c),
        4: lambda typing, a, b, c, d: typed(a, b, c, d),
    }
    return intrinsic(signatures[arity])


fma, sqrt = _lanewise(3, _fma), _lanewise(1, partial(_call, "sqrt"))
# if_greater(a, b, x, y) is x where a > b, and y elsewhere.
if_greater = _lanewise(4, lambda builder, a, b, x, y: builder.select(builder.fcmp_ordered(">", a, b), x, y))
# The float whose exponent field is the low byte of `n`.
_from_exponent = _lanewise(
    1, lambda builder, n: builder.bitcast(builder.shl(builder.bitcast(n, _INTS), _INTS([23] * TILE)), _FLOATS)
)
# The lanes of a and b in turn: those of their first halves, and those of their second.
_ZIPPED = [lane + TILE * which for lane in range(TILE) for which in (0, 1)]
zip_low = _lanewise(2, lambda builder, a, b: builder.shuffle_vector(a, b, _INTS(_ZIPPED[:TILE])))
zip_high = _lanewise(2, lambda builder, a, b: builder.shuffle_vector(a, b, _INTS(_ZIPPED[TILE:])))


def _define(symbol: Any, instruction: str) -> None:
    apply = _lanewise(2, lambda builder, a, b: getattr(builder, instruction)(a, b))
    overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if a == b == _vector else None)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")


def _sums(builder: Any, rows: list, step: Any, tile: Any, length: Any, starts: list) -> list:
    """For each row of scalars, `step` apart: its start, plus its products with the vectors of tile[length,TILE]."""
    sums = [cgutils.alloca_once_value(builder, start) for start in starts]
    vectors = builder.bitcast(tile, _FLOATS.as_pointer())
    with cgutils.for_range(builder, length) as loop:
        value = builder.load(builder.gep(vectors, [loop.index]), align=4)
        for row, total in zip(rows, sums, strict=True):
            factor = _splat(builder, builder.load(builder.gep(row, [builder.mul(loop.index, step)])))
            builder.store(_fma(builder, factor, value, builder.load(total)), total)
    return [builder.load(total) for total in sums]


def _up_to(builder: Any, count: int, last: Any) -> list:
    """0, 1, ..., with those past `last` repeating it, so that a width need not be a multiple of `count`."""
    return [builder.select(builder.icmp_signed("<", j, last), j, last) for j in map(last.type, range(count))]


def _dots(count: int) -> Any:
    block = types.UniTuple(_vector, count)

    @intrinsic
    def dot(typing: Any, params: Any, weight: Any, bias: Any, last: Any, x: Any, inputs: Any) -> Any:
        """`count` neurons' sums over x[inputs,TILE], up to number `last`. Their weights start at params[weight]."""

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            flat, weight, bias, last, tile, inputs = args
            first, neurons = _address(context, builder, params, flat, weight), _up_to(builder, count, last)
            biases = _address(context, builder, params, flat, bias)
            rows = [builder.gep(first, [builder.mul(j, inputs)]) for j in neurons]
            starts = [_splat(builder, builder.load(builder.gep(biases, [j]))) for j in neurons]
            tile = _address(context, builder, x, tile, last.type(0))
            return context.make_tuple(builder, block, _sums(builder, rows, last.type(1), tile, inputs, starts))

        return block(params, types.intp, types.intp, types.intp, x, types.intp), emit

    return dot


@intrinsic
def product_block(typing: Any, a: Any, at: Any, steps: Any, last: Any, x: Any, x_at: Any, length: Any) -> Any:
    """BLOCK rows, up to number `last`, of a matrix times the tile [length,TILE] at x[x_at].

    The matrix's entry (j, k) is a[at + j * steps[0] + k * steps[1]].
    """
    block = types.UniTuple(_vector, BLOCK)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        flat, at, steps, last, tile, x_at, length = args
        down, across = cgutils.unpack_tuple(builder, steps)
        first, tile = _address(context, builder, a, flat, at), _address(context, builder, x, tile, x_at)
        rows = [builder.gep(first, [builder.mul(j, down)]) for j in _up_to(builder, BLOCK, last)]
        return context.make_tuple(builder, block, _sums(builder, rows, across, tile, length, [_FLOATS(None)] * BLOCK))

    return block(a, types.intp, types.UniTuple(types.intp, 2), types.intp, x, types.intp, types.intp), emit


dot_block, dot_pair = _dots(BLOCK), _dots(2)


@njit(forceinline=True)
def clamp(x: Any, limit: float) -> Any:
    """To [-limit, limit]; NaN stays NaN."""
    low, high = splat(-limit), splat(limit)
    x = if_greater(low, x, low, x)
    return if_greater(x, high, high, x)


@njit(forceinline=True)
def exp(x: Any, sign: float, plus: float) -> Any:
    """e**(sign * x) + plus, to a relative error of 5e-6: a whole power of two times a polynomial for the rest."""
    x, log2_e = clamp(x, 40.0), splat(sign * 1.4426950408889634)
    rounder = splat(1.5 * 2**23 + 127)  # a sum with it keeps no fraction, and has the exponent's bias
    whole = fma(x, log2_e, rounder)
    f = fma(x, log2_e, rounder - whole)
    p = fma(fma(splat(0.0095828), f, splat(0.0559064)), f, splat(0.240241))
    return fma(fma(fma(p, f, splat(0.6931242)), f, splat(1.0)), _from_exponent(whole), splat(plus))


@njit(forceinline=True)
def gated(numerator: Any, x: Any) -> Any:
    """numerator * sigmoid(x)"""
    return numerator / exp(x, -1.0, 1.0)


@njit(forceinline=True)
def scratch(rows: int) -> np.ndarray:
    """[rows,TILE], flat, starting on a cache line."""
    raw = np.empty(rows * TILE + 16, np.float32)
    skip = (-np.int64(raw.ctypes.data) // 4) % 16
    return raw[skip : skip + rows * TILE]
