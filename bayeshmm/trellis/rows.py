"""A row of the trellis, with one weight for each state, that Numba keeps in SIMD registers.

A row's type carries its length and its semiring, so one recursion, written with `multiply_rows` and
`add_rows`, compiles to the scaled, the log-space and the Viterbi algorithm. The Python operators
`+`, `-`, `*` and `/` act on the stored numbers in any semiring. A parameter named `like` is a row
that is passed only for its type.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import accumulate
from typing import Protocol

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from bayeshmm.numba_internals import (
    BaseContext,
    Intrinsic,
    Signature,
    get_array_data,
    pack_struct,
    unpack_struct,
)

SCALED = 0  # probabilities: the product is *, and the sum is +
LOG = 1  # log probabilities: the product is +; operators sum by logaddexp, edge by edge
MAX = 2  # log probabilities: the product is +, and the sum is max

DOUBLE, INT32, INT64 = ir.DoubleType(), ir.IntType(32), ir.IntType(64)


class Row(Protocol):
    """A value of `RowType`, for annotating compiled code."""

    def __add__(self, other: Row | float, /) -> Row: ...
    def __sub__(self, other: Row | float, /) -> Row: ...
    def __mul__(self, other: Row | float, /) -> Row: ...
    def __truediv__(self, other: Row | float, /) -> Row: ...
    def __rtruediv__(self, other: float, /) -> Row: ...


class Pointer[Entry = float](Protocol):
    """A `numba.types.CPointer` value, for annotating compiled code. No index is checked."""

    def __getitem__(self, offset: int, /) -> Entry: ...
    def __setitem__(self, offset: int, value: Entry, /) -> None: ...


class RowType(types.Type):
    """The Numba type of one weight for each of `size` states, in vectors of power-of-two widths.

    LLVM would scalarize a loop-carried vector of any other width, which is five times slower. With
    several lanes it is that many independent rows, stored as one vector for each state.
    """

    def __init__(self, size: int, semiring: int = SCALED, lanes: int = 1) -> None:
        self.size, self.semiring, self.lanes = size, semiring, lanes
        powers_of_two = [1 << bit for bit in reversed(range(size.bit_length())) if size >> bit & 1]
        # In pairs, four states need no shuffle across a register's halves, which is slow.
        widths = [lanes] * size if lanes > 1 else [2, 2] if size == 4 else powers_of_two
        self.starts = list(accumulate(widths[:-1], initial=0))
        self.stored = ir.LiteralStructType([ir.VectorType(DOUBLE, width) for width in widths])
        self.stored_entry = DOUBLE if lanes == 1 else ir.LiteralStructType(self.stored.elements[:1])
        super().__init__(f"Row{size}x{semiring}x{lanes}")

    @property
    def entry(self) -> types.Type:
        """The type of one state's weight."""
        return types.float64 if self.lanes == 1 else RowType(1, SCALED, self.lanes)


@register_model(RowType)
class _RowModel(models.PrimitiveModel):
    def __init__(self, manager: object, row: RowType) -> None:
        super().__init__(manager, row, row.stored)


def build_intrinsic(
    return_type: types.Type,
    arguments: tuple[types.Type, ...],
    emit_code: Callable[..., ir.Value | None],
) -> Intrinsic:
    """Return an intrinsic's signature and code generator. Arrays are passed as data pointers."""

    def generate_code(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        unwrapped = [
            get_array_data(context, builder, value_type, value)
            if isinstance(value_type, types.Array)
            else value
            for value_type, value in zip(signature.args, values, strict=True)
        ]
        return emit_code(builder, *unwrapped)

    return return_type(*arguments), generate_code


def shuffle_vectors(
    builder: ir.IRBuilder, order: Iterable[int], vector: ir.Value, second: ir.Value | None = None
) -> ir.Value:
    """Return the elements at the indexes `order` of one vector, or of two concatenated."""
    positions = list(order)
    mask = ir.VectorType(INT32, len(positions))(positions)
    return builder.shuffle_vector(vector, vector if second is None else second, mask)


def unpack_row(builder: ir.IRBuilder, value: ir.Value, like: types.Type) -> list[ir.Value]:
    """Return the vectors of a row. A float or an entry is broadcast to a row like `like`."""
    if not isinstance(like, RowType):
        return [value]
    value_types = like.stored.elements
    if value.type != DOUBLE:
        return unpack_struct(builder, value) * (len(value_types) // len(value.type.elements))
    singleton = builder.insert_element(ir.VectorType(DOUBLE, 1)(ir.Undefined), value, INT32(0))
    return [
        shuffle_vectors(builder, [0] * value_type.count, singleton) for value_type in value_types
    ]


def pack_row(builder: ir.IRBuilder, vectors: list[ir.Value], like: types.Type) -> ir.Value:
    """Return the row that `unpack_row` split into `vectors`."""
    return pack_struct(builder, vectors) if isinstance(like, RowType) else vectors[0]


def build_elementwise(
    value_types: tuple[types.Type, ...], operation: Callable[..., ir.Value]
) -> Intrinsic:
    """Return an intrinsic that applies `operation(builder, *vectors)` to rows and floats."""
    value_types = tuple(
        value_type if isinstance(value_type, RowType) else types.float64
        for value_type in value_types
    )
    widest = max(value_types, key=lambda value_type: getattr(value_type, "size", 0))

    def emit_code(builder: ir.IRBuilder, *values: ir.Value) -> ir.Value:
        operands = zip(*(unpack_row(builder, value, widest) for value in values), strict=True)
        return pack_row(builder, [operation(builder, *vectors) for vectors in operands], widest)

    return build_intrinsic(widest, value_types, emit_code)


def allocate_stack(builder: ir.IRBuilder, value_type: ir.Type, count: int) -> ir.Value:
    """Return a pointer to uninitialized stack memory, which `alloca_once` would clear."""
    with builder.goto_entry_block():
        memory = builder.alloca(ir.ArrayType(value_type, count))
    return builder.bitcast(memory, value_type.as_pointer())


_POINTER = types.CPointer(types.float64)
_ADD, _MULTIPLY = ir.IRBuilder.fadd, ir.IRBuilder.fmul


def _select_extreme(comparison: str, builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(comparison, a, b), a, b)


_LARGER, _SMALLER = partial(_select_extreme, ">"), partial(_select_extreme, "<")


def _compute_addresses(builder: ir.IRBuilder, data: ir.Value, row: RowType) -> list[ir.Value]:
    """Return the address of each vector of the row that starts at the pointer `data`."""
    numbers = builder.bitcast(data, DOUBLE.as_pointer())
    return [
        builder.bitcast(builder.gep(numbers, [INT32(start)]), value_type.as_pointer())
        for start, value_type in zip(row.starts, row.stored.elements, strict=True)
    ]


def _write_row(builder: ir.IRBuilder, value: ir.Value, data: ir.Value, row: RowType) -> None:
    for pair in zip(
        unpack_row(builder, value, row), _compute_addresses(builder, data, row), strict=True
    ):
        builder.store(*pair, align=8)


@intrinsic(prefer_literal=True)
def make_row(_: object, size: types.IntegerLiteral, semiring: types.IntegerLiteral) -> Intrinsic:
    """Return a row of zeros, of a constant size and semiring."""
    row = RowType(size.literal_value, semiring.literal_value)
    return build_intrinsic(row, (size, semiring), lambda *_: row.stored(None))


@intrinsic(prefer_literal=True)
def resize_row(_: object, like: RowType, size: types.IntegerLiteral) -> Intrinsic:
    """Return a row of a constant size in the semiring of `like`, to pass as `like`."""
    row = RowType(size.literal_value, like.semiring)
    return build_intrinsic(row, (like, size), lambda *_: row.stored(None))


@intrinsic(prefer_literal=True)
def allocate_entries(_: object, like: RowType, size: types.IntegerLiteral) -> Intrinsic:
    """Return uninitialized stack memory for `size` entries. It must not leave the kernel."""
    pointer, count = types.CPointer(like.entry), size.literal_value
    return build_intrinsic(
        pointer, (like, size), lambda b, *_: allocate_stack(b, like.stored_entry, count)
    )


@intrinsic
def get_size(_: object, like: RowType) -> Intrinsic:
    """Return the number of states, as a constant."""
    return build_intrinsic(types.int64, (like,), lambda *_: INT64(like.size))


@intrinsic
def get_semiring(_: object, like: RowType) -> Intrinsic:
    """Return `SCALED`, `LOG` or `MAX`, as a constant."""
    return build_intrinsic(types.int64, (like,), lambda *_: INT64(like.semiring))


@intrinsic
def fill_row(_: object, like: RowType, value: types.Type) -> Intrinsic:
    """Return a row like `like` with `value` in every entry."""
    return build_elementwise((like, value), lambda builder, _, repeated: repeated)


@intrinsic
def get_pointer(_: object, array: types.Type, offset: types.Type) -> Intrinsic:
    """Return a pointer to the float at `offset` in a contiguous array, or after a pointer."""

    def emit_code(builder: ir.IRBuilder, data: ir.Value, index: ir.Value) -> ir.Value:
        return builder.gep(builder.bitcast(data, DOUBLE.as_pointer()), [index])

    return build_intrinsic(_POINTER, (array, types.int64), emit_code)


@intrinsic
def load_row(_: object, like: RowType, array: types.Type, offset: types.Type) -> Intrinsic:
    """Return the row at a flat `offset` in an array, or `offset` entries after a pointer."""

    def emit_code(builder: ir.IRBuilder, _: ir.Value, data: ir.Value, index: ir.Value) -> ir.Value:
        addresses = _compute_addresses(builder, builder.gep(data, [index]), like)
        return pack_row(builder, [builder.load(address, align=8) for address in addresses], like)

    return build_intrinsic(like, (like, array, types.int64), emit_code)


@intrinsic
def store_row(_: object, row: RowType, array: types.Type, offset: types.Type) -> Intrinsic:
    """Write `row` at a flat `offset` in an array, or `offset` entries after a pointer."""

    def emit_code(builder: ir.IRBuilder, value: ir.Value, data: ir.Value, index: ir.Value) -> None:
        _write_row(builder, value, builder.gep(data, [index]), row)

    return build_intrinsic(types.void, (row, array, types.int64), emit_code)


@intrinsic
def copy_entries(_: object, row: RowType) -> Intrinsic:
    """Return an indexable copy of the row on the stack. It must not leave the kernel."""

    def emit_code(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        data = allocate_stack(builder, row.stored_entry, row.size)
        _write_row(builder, value, data, row)
        return data

    return build_intrinsic(types.CPointer(row.entry), (row,), emit_code)


@intrinsic
def multiply_rows(_: object, row: RowType, other: types.Type) -> Intrinsic:
    """Return the semiring product of `row` with another row or with one entry."""
    return build_elementwise((row, other), _MULTIPLY if row.semiring == SCALED else _ADD)


@intrinsic
def add_rows(_: object, row: RowType, other: types.Type) -> Intrinsic:
    """Return the sum of two `SCALED` or two `MAX` rows. For `LOG` rows, return the larger term."""
    return build_elementwise((row, other), _ADD if row.semiring == SCALED else _LARGER)


@intrinsic
def select_if_greater(
    _: object, value: types.Type, threshold: types.Type, if_true: types.Type, if_false: types.Type
) -> Intrinsic:
    """Return `if_true` where `value > threshold`, else `if_false`. Any may be a float."""

    def select_value(
        builder: ir.IRBuilder,
        value: ir.Value,
        threshold: ir.Value,
        if_true: ir.Value,
        if_false: ir.Value,
    ) -> ir.Value:
        return builder.select(builder.fcmp_ordered(">", value, threshold), if_true, if_false)

    return build_elementwise((value, threshold, if_true, if_false), select_value)


def _register_operator(symbol: Callable[..., object], operation: Callable[..., ir.Value]) -> None:
    """Define the Python operator `symbol` between a row and a row or a float, on either side."""

    def infer_result_type(a: types.Type, b: types.Type) -> types.Type | None:
        if any(isinstance(x, RowType) for x in (a, b)):
            return build_elementwise((a, b), operation)[0].return_type
        return None

    def lower_operator(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        return build_elementwise(signature.args, operation)[1](context, builder, signature, values)

    type_callable(symbol)(lambda _: infer_result_type)
    for value_types in ((RowType, RowType), (RowType, types.float64), (types.float64, RowType)):
        lower_builtin(symbol, *value_types)(lower_operator)


_register_operator(operator.add, _ADD)
_register_operator(operator.sub, ir.IRBuilder.fsub)
_register_operator(operator.mul, _MULTIPLY)
_register_operator(operator.truediv, ir.IRBuilder.fdiv)


def _reduce_vectors(
    builder: ir.IRBuilder,
    vectors: list[ir.Value],
    combine: Callable[[ir.Value, ir.Value], ir.Value],
) -> ir.Value:
    """Combine the halves of the widest vector, and each other vector once the widths match."""
    vector, *others = vectors
    while others or vector.type.count > 1:
        if others and others[0].type == vector.type:
            vector = combine(vector, others.pop(0))
        else:
            half = vector.type.count // 2
            vector = combine(
                *(shuffle_vectors(builder, range(i, i + half), vector) for i in (0, half))
            )
    return builder.extract_element(vector, INT32(0))


def _build_reduction(operation: Callable[..., ir.Value]) -> Callable[[Row], ir.Value]:
    @intrinsic
    def reduce_states(_: object, row: RowType) -> Intrinsic:
        def emit_code(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
            combine, vectors = partial(operation, builder), unpack_row(builder, value, row)
            if row.lanes == 1:
                return _reduce_vectors(builder, vectors, combine)
            while len(vectors) > 1:
                vectors = [*vectors[2:], combine(*vectors[:2])]
            return pack_row(builder, vectors, row)

        return build_intrinsic(row.entry, (row,), emit_code)

    return reduce_states


# These reduce the stored numbers to one entry, and ignore the semiring.
sum_entries, max_entry, min_entry = map(_build_reduction, (_ADD, _LARGER, _SMALLER))


@intrinsic
def find_argmax(_: object, row: RowType) -> Intrinsic:
    """Return the lowest state with the maximum weight. NaN counts as the maximum."""

    def emit_code(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        vectors, bits = unpack_row(builder, value, row), ir.IntType(max(row.size, 64))
        maxima = unpack_row(
            builder, _reduce_vectors(builder, vectors, partial(_LARGER, builder)), row
        )
        mask = bits(0)
        for start, vector, maximum in zip(row.starts, vectors, maxima, strict=True):
            is_maximum = builder.fcmp_unordered("==", vector, maximum)
            is_maximum = builder.zext(
                builder.bitcast(is_maximum, ir.IntType(vector.type.count)), bits
            )
            mask = builder.or_(mask, builder.shl(is_maximum, bits(start)))
        return builder.trunc(builder.cttz(mask, ir.IntType(1)(1)), INT64)

    return build_intrinsic(types.int64, (row,), emit_code)
