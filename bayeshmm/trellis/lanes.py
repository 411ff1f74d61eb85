"""Rows with several SIMD lanes, and their conversion to and from (steps, states) arrays."""

from functools import reduce

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from bayeshmm.numba_internals import Intrinsic
from bayeshmm.trellis.rows import (
    DOUBLE,
    INT64,
    RowType,
    allocate_stack,
    build_intrinsic,
    pack_row,
    shuffle_vectors,
    unpack_row,
)

LANES = 8

# The layout of the lanes in a table: (origin, stride, length, size). Step u of lane g has position
# p = u + g * length, and its row begins at the flat offset origin + p * stride. Positions from
# `size` on are padding, which only the last lane may have.
_SPAN = types.UniTuple(types.int64, 4)
_EVEN, _ODD = range(0, 2 * LANES, 2), range(1, 2 * LANES, 2)
_ZIPPED = [i // 2 + i % 2 * LANES for i in range(2 * LANES)]


@intrinsic
def make_lane_row(_: object, like: RowType) -> Intrinsic:
    """Return `LANES` rows of zeros like `like`."""
    row = RowType(like.size, like.semiring, LANES)
    return build_intrinsic(row, (like,), lambda *_: row.stored(None))


def _compute_addresses(
    builder: ir.IRBuilder,
    like: RowType,
    data: ir.Value,
    span: ir.Value,
    step: ir.Value,
    scratch: ir.Value | None,
) -> list[ir.Value]:
    """Return each lane's row address. Padding gets `scratch`, or else the first lane's row."""
    origin, stride, length, size = (builder.extract_value(span, i) for i in range(4))
    first = builder.gep(data, [builder.add(origin, builder.mul(step, stride))])
    starts = [builder.mul(length, INT64(lane)) for lane in range(LANES)]
    rows = [builder.gep(first, [builder.mul(start, stride)]) for start in starts]
    is_in_range = builder.icmp_signed("<", builder.add(step, starts[-1]), size)
    rows[-1] = builder.select(is_in_range, rows[-1], scratch or first)
    return [builder.bitcast(row, ir.VectorType(DOUBLE, like.size).as_pointer()) for row in rows]


def _get_padded_width(like: RowType) -> int:
    """Return the next power of two, for which a transposition is a few perfect shuffles."""
    return 1 << (like.size - 1).bit_length()


@intrinsic
def gather_lanes(
    _: object, like: RowType, table: types.Type, span: types.UniTuple, step: types.Integer
) -> Intrinsic:
    """Return row `step` of each lane from a (T, K) array. A row has at most `LANES` states."""

    def emit_code(
        builder: ir.IRBuilder, _: ir.Value, data: ir.Value, span: ir.Value, step: ir.Value
    ) -> ir.Value:
        width = _get_padded_width(like)
        rows = (
            builder.load(a, align=8)
            for a in _compute_addresses(builder, like, data, span, step, None)
        )
        order = [min(i, like.size) for i in range(width)]
        vectors = [shuffle_vectors(builder, order, row, row.type(ir.Undefined)) for row in rows]
        while (count := vectors[0].type.count) < LANES:
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            vectors = [shuffle_vectors(builder, range(2 * count), *pair) for pair in pairs]
        for _ in range(width.bit_length() - 1):
            halves = list(zip(vectors[::2], vectors[1::2], strict=True))
            vectors = [
                shuffle_vectors(builder, side, *pair) for side in (_EVEN, _ODD) for pair in halves
            ]
        return pack_row(builder, vectors[: like.size], like)

    return build_intrinsic(like, (like, table, _SPAN, types.int64), emit_code)


@intrinsic
def scatter_lanes(
    _: object, row: RowType, table: types.Type, span: types.UniTuple, step: types.Integer
) -> Intrinsic:
    """Write row `step` of each lane to a (T, K) array."""

    def emit_code(
        builder: ir.IRBuilder, value: ir.Value, data: ir.Value, span: ir.Value, step: ir.Value
    ) -> None:
        width, scratch = _get_padded_width(row), allocate_stack(builder, DOUBLE, row.size)
        vectors = unpack_row(builder, value, row)
        vectors += [vectors[0].type(ir.Undefined)] * (width - row.size)
        for _ in range(width.bit_length() - 1):
            pairs = zip(vectors[: width // 2], vectors[width // 2 :], strict=True)
            sides = _ZIPPED[:LANES], _ZIPPED[LANES:]
            vectors = [shuffle_vectors(builder, side, *pair) for pair in pairs for side in sides]
        for lane, address in enumerate(_compute_addresses(builder, row, data, span, step, scratch)):
            vector_index, start = divmod(lane * width, LANES)
            lane_row = shuffle_vectors(
                builder, range(start, start + row.size), vectors[vector_index]
            )
            builder.store(lane_row, address, align=8)

    return build_intrinsic(types.void, (row, table, _SPAN, types.int64), emit_code)


@intrinsic
def shift_lanes(_: object, row: RowType, previous: RowType) -> Intrinsic:
    """Return `row` shifted by one lane, with the last lane of `previous` as its first."""

    def emit_code(builder: ir.IRBuilder, *values: ir.Value) -> ir.Value:
        pairs = zip(*(unpack_row(builder, value, row) for value in values), strict=True)
        order = [2 * LANES - 1, *range(LANES - 1)]
        return pack_row(builder, [shuffle_vectors(builder, order, *pair) for pair in pairs], row)

    return build_intrinsic(row, (row, row), emit_code)


@intrinsic
def is_at_least(_: object, row: RowType, lower_bound: types.Type) -> Intrinsic:
    """Return whether no element of `row` is NaN or less than its element of `lower_bound`."""

    def emit_code(builder: ir.IRBuilder, *values: ir.Value) -> ir.Value:
        pairs = zip(*(unpack_row(builder, value, row) for value in values), strict=True)
        is_below = reduce(builder.or_, (builder.fcmp_unordered("<", *pair) for pair in pairs))
        bits = ir.IntType(LANES)
        return builder.icmp_unsigned("==", builder.bitcast(is_below, bits), bits(0))

    return build_intrinsic(types.boolean, (row, lower_bound), emit_code)
