"""exp and frexp, of a float or of a row's stored numbers, in arithmetic that vectorizes."""

import math

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from bayeshmm.numba_internals import Intrinsic
from bayeshmm.trellis.compiling import inline
from bayeshmm.trellis.rows import INT64, Row, build_elementwise, select_if_greater

_ROUNDING_OFFSET = 1.5 * 2.0**52  # adding it leaves the nearest integer in the low bits
_LOG2_HIGH, _LOG2_LOW = 0.6931471803691238, 1.9082149292705877e-10
_SMALLEST_EXPONENT = -708.0
_TAYLOR_COEFFICIENTS = tuple(1 / math.factorial(n) for n in range(12, -1, -1))


def _to_bits(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    is_vector = isinstance(value.type, ir.VectorType)
    return builder.bitcast(value, ir.VectorType(INT64, value.type.count) if is_vector else INT64)


@intrinsic
def _compute_exp2(_: object, rounded: types.Type) -> Intrinsic:
    """Return 2 to the power of an integer to which `_ROUNDING_OFFSET` has been added."""

    def emit_code(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        bits = _to_bits(builder, value)
        biased = builder.add(bits, bits.type(1023))
        return builder.bitcast(builder.shl(biased, bits.type(52)), value.type)

    return build_elementwise((rounded,), emit_code)


@intrinsic
def _extract_exponent(_: object, positive: types.Type) -> Intrinsic:
    """Return the floor of the logarithm to base 2."""

    def emit_code(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        bits = _to_bits(builder, value)
        biased = builder.lshr(bits, bits.type(52))
        return builder.sitofp(builder.sub(biased, bits.type(1023)), value.type)

    return build_elementwise((positive,), emit_code)


@inline
def exp[Value: (float, Row)](x: Value) -> Value:
    """Return exp(x) for x < 709, to 2 ulp, and 0 in the subnormal range."""
    rounded = x * (1 / math.log(2)) + _ROUNDING_OFFSET
    power = rounded - _ROUNDING_OFFSET
    remainder = (x - power * _LOG2_HIGH) - power * _LOG2_LOW
    series = remainder * _TAYLOR_COEFFICIENTS[0] + _TAYLOR_COEFFICIENTS[1]
    for i in range(2, len(_TAYLOR_COEFFICIENTS)):
        series = series * remainder + _TAYLOR_COEFFICIENTS[i]
    return select_if_greater(_SMALLEST_EXPONENT, x, 0.0, series * _compute_exp2(rounded))


@inline
def frexp[Value: (float, Row)](x: Value) -> tuple[Value, Value]:
    """Return m in [1, 2) and an integer e with x = m 2^e, for x from 1e-300 to 1e300."""
    power = _extract_exponent(x)
    return x * _compute_exp2(_ROUNDING_OFFSET - power), power
