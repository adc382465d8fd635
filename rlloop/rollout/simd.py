"""A vector of TILE floats for Numba. It is an LLVM vector type, so LLVM picks the instructions.

Numba's cache watches only the file of the function that it compiles: after editing this one, touch kernel.py.
"""

import operator
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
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


def _fma(builder: Any, *args: Any) -> Any:
    kind = ir.FunctionType(_FLOATS, [_FLOATS] * 3)
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{TILE}f32"), args)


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


fma = _lanewise(3, _fma)
# if_greater(a, b, x, y) is x where a > b, and y elsewhere.
if_greater = _lanewise(4, lambda builder, a, b, x, y: builder.select(builder.fcmp_ordered(">", a, b), x, y))
# The float whose exponent field is the low byte of `n`.
_from_exponent = _lanewise(
    1, lambda builder, n: builder.bitcast(builder.shl(builder.bitcast(n, _INTS), _INTS([23] * TILE)), _FLOATS)
)


def _define(symbol: Any, instruction: str) -> None:
    apply = _lanewise(2, lambda builder, a, b: getattr(builder, instruction)(a, b))
    overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if a == b == _vector else None)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")


def _dots(count: int) -> Any:
    block = types.UniTuple(_vector, count)

    @intrinsic
    def dot(typing: Any, params: Any, weight: Any, bias: Any, last: Any, x: Any, inputs: Any) -> Any:
        """`count` neurons' sums over x[inputs,TILE]. Their rows of weights start at params[weight].

        Neurons past number `last` repeat it, so a layer's width need not be a multiple of `count`.
        """

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            flat, weight, bias, last, tile, inputs = args
            rows, sums = [], []
            for j in map(last.type, range(count)):
                j = builder.select(builder.icmp_signed("<", j, last), j, last)
                rows.append(_address(context, builder, params, flat, builder.add(weight, builder.mul(j, inputs))))
                start = builder.load(_address(context, builder, params, flat, builder.add(bias, j)))
                sums.append(cgutils.alloca_once_value(builder, _splat(builder, start)))
            vectors = builder.bitcast(_address(context, builder, x, tile, last.type(0)), _FLOATS.as_pointer())
            with cgutils.for_range(builder, inputs) as loop:
                value = builder.load(builder.gep(vectors, [loop.index]), align=4)
                for row, total in zip(rows, sums, strict=True):
                    factor = _splat(builder, builder.load(builder.gep(row, [loop.index])))
                    builder.store(_fma(builder, factor, value, builder.load(total)), total)
            return context.make_tuple(builder, block, [builder.load(total) for total in sums])

        return block(params, types.intp, types.intp, types.intp, x, types.intp), emit

    return dot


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
