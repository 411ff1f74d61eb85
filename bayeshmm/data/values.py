"""Turn one column, of any dtype, into numbers or symbol codes."""

import re
import unicodedata
from collections.abc import Callable, Hashable, Iterable
from decimal import Decimal
from numbers import Real

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.extensions import ExtensionArray

type Column = np.ndarray | ExtensionArray  # one-dimensional
type Codes = NDArray[np.int64]
type Describe = Callable[[int], str]  # from a row to "column 'x' is 3 at step ..."

_ARROW_DICTIONARY = pd.CategoricalDtype.type

DECIMAL_TEXT = re.compile(r"[+-]?\d*([.,]\d+)+(e[+-]?\d+)?")
_STRING_SEQUENCES_ADVICE = "If each string is a sequence, pass [list(text) for text in data]"


def to_array(data: object) -> Column:
    """Return the values of a container unchanged; masked entries become NaN or None."""
    if isinstance(data, (pd.Series, pd.Index)):
        if isinstance(data.dtype, pd.ArrowDtype) and data.dtype.type is _ARROW_DICTIONARY:
            return data.array.__arrow_array__().to_pandas().array
        return data.to_numpy() if isinstance(data.dtype, np.dtype) else data.array
    if isinstance(data, pd.arrays.NumpyExtensionArray):
        return np.asarray(data)
    if isinstance(data, pd.api.extensions.ExtensionArray):
        return data
    if isinstance(data, np.ma.MaskedArray) and np.ma.is_masked(data):
        kind = data.dtype.kind
        exact = kind == "f" or (kind in "iu" and np.abs(data.filled(0)).max() < 2**53)
        values = np.asarray(
            _convert_dates_to_objects(np.asarray(data)).astype(np.float64 if exact else object)
        ).copy()
        values[np.ma.getmaskarray(data)] = np.nan
        return values
    if isinstance(data, str):
        return np.frombuffer(data.encode("utf-32-le"), dtype="<U1")
    array = np.asarray(data)
    if array.dtype.kind in "US" and isinstance(data, list | tuple):
        return np.array(data, dtype=object)  # NumPy would turn 1 into "1" and NaN into "nan"
    return array


def concatenate_columns(arrays: list[Column]) -> Column:
    """Concatenate `arrays` without converting any number to text."""
    dtypes = {array.dtype for array in arrays}
    if len(dtypes) == 1 and isinstance(arrays[0], pd.Categorical):
        return pd.api.types.union_categoricals(arrays)
    kinds = {dtype.kind if isinstance(dtype, np.dtype) else "?" for dtype in dtypes}
    if "?" not in kinds and (len(kinds) == 1 or kinds <= set("biuf")):
        return np.concatenate(arrays)
    return np.concatenate(
        [np.asarray(_convert_dates_to_objects(array).astype(object)) for array in arrays]
    )


def to_scalar(value: object) -> Hashable:
    """Return a NumPy scalar as the equal Python or pandas scalar."""
    if isinstance(value, (np.datetime64, np.timedelta64)):
        return pd.Index([value])[0]
    return value.item() if isinstance(value, np.generic) else value


def format_values(values: Iterable[object]) -> str:
    """Return the first 12 `values` as text, for an error message."""
    values = list(values)
    shown = ", ".join(repr(to_scalar(value)) for value in values[:12])
    return shown + (", ..." if len(values) > 12 else "")


def to_numbers(column: Column, describe: Describe) -> NDArray[np.float64]:
    """Return `column` as float64, with NaN where missing."""
    if column.dtype.kind in "biuf":
        if isinstance(column, np.ndarray):
            return column.astype(np.float64, copy=False)
        return column.to_numpy(dtype=np.float64, na_value=np.nan)
    cells = np.asarray(_convert_dates_to_objects(column).astype(object))
    observed = np.flatnonzero(~pd.isna(cells))
    if wrong := {kind for kind in set(map(type, cells[observed])) if not _is_number(kind)}:
        rows = [row for row in observed if type(cells[row]) in wrong]
        # One stray word makes a CSV reader keep a whole column as text: point to that word.
        parsed = pd.to_numeric(pd.Series(cells[rows]).astype(str), errors="coerce")
        row = rows[int(np.argmax(parsed.isna()))]
        cause = f"it is of type {type(to_scalar(cells[row])).__name__}"
        if isinstance(cells[row], str | bytes):
            cause = (
                "it is text. Convert the column, minding decimal commas and missing-value marks; "
                "name a column of times with time=, and a column of sequence names with by="
            )
        elif pd.api.types.infer_dtype(cells[[row]]).startswith(("date", "time", "period")):
            cause = "it is a date or time. Dates belong in the index, or in a column named by time="
        raise ValueError(f"{describe(int(row))}, but must be a number: {cause}")
    numbers = np.full(len(cells), np.nan)
    numbers[observed] = cells[observed]
    return numbers


def get_ordered_symbols(column: pd.Categorical) -> list[object] | None:
    """Return the categories that occur in `column`, in their order; None if none does."""
    return list(map(_to_symbol, column.remove_unused_categories().categories)) or None


def validate_symbols_are_atomic(symbols: tuple[object, ...], count: int, declared_by: str) -> None:
    """Raise if `symbols`, inferred from `count` values, look like sequences of characters."""
    strings = [symbol for symbol in symbols if isinstance(symbol, str)]
    if len(strings) < len(symbols):
        return
    total_length, character_count = sum(map(len, strings)), len(set().union(*strings))
    # Names repeat, and use many characters for their length. Sequences do neither.
    are_distinct = len(strings) > 0.8 * count and total_length >= 3 * character_count
    are_long = total_length >= 2 * character_count * len(strings)
    if character_count > 1 and (are_distinct or are_long):
        raise ValueError(
            f"the data holds {count} strings such as {strings[0]!r:.40}, which could be sequences "
            f"of characters or the symbols of one sequence. {_STRING_SEQUENCES_ADVICE}. For one "
            f"sequence, pass {declared_by}sorted(set(data))"
        )


def encode_symbols(
    column: Column, alphabet: Iterable[Hashable] | None, describe: Describe, declared_by: str
) -> tuple[Codes, tuple[Hashable, ...]]:
    """Return indexes into `alphabet`, by default the sorted values, with -1 where missing."""
    codes, observed = _factorize_column(column)

    def describe_first(code: int) -> str:
        return describe(int(np.argmax(codes == code)))

    if alphabet is None:
        alphabet = _infer_alphabet(observed, describe_first, declared_by)
    alphabet = tuple(map(to_scalar, alphabet))
    position = {symbol: code for code, symbol in enumerate(alphabet)}
    indexes = [position.get(symbol, -2) for symbol in observed]
    if indexes == list(range(len(observed))):
        return codes, alphabet
    table = np.array([*indexes, -1], dtype=np.int64)
    if -2 in indexes:
        code = codes[np.argmax(table[codes] == -2)]
        near = [
            symbol
            for symbol in alphabet
            if _normalize_spelling(symbol) == _normalize_spelling(observed[code])
        ]
        hint = f" It differs from {near[0]!r} only by case, space or type." if near else ""
        if isinstance(text := observed[code], str) and len(text) > 1 and set(text) <= set(position):
            hint = f" {_STRING_SEQUENCES_ADVICE}."
        advice = f" Declare every possible value with {declared_by}" if declared_by else ""
        raise ValueError(
            f"{describe_first(code)}, but must be one of {format_values(alphabet)}.{hint}{advice}"
        )
    return table[codes], alphabet


# After a word only: on its own, a period is a symbol like any other.
_FINAL_PERIOD = re.compile(r"(?<=[^\W\d])\.$")


def find_near_duplicate(values: Iterable[Hashable]) -> tuple[int, Hashable] | None:
    """Return (index, earlier value) for a value that is another spelling of an earlier one."""
    earlier: dict[str, Hashable] = {}
    for position, value in enumerate(values):
        other = earlier.setdefault(_normalize_spelling(value), value)
        if other != value:
            return position, other
    return None


def _normalize_spelling(value: Hashable) -> str:
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    text = unicodedata.normalize("NFKC", text).strip().casefold()
    return _FINAL_PERIOD.sub("", text) if text.endswith(".") else text


def _convert_dates_to_objects(column: Column) -> Column:
    # As objects, NumPy's nanosecond dates would become integers.
    return pd.Index(column) if column.dtype.kind in "mM" and column.ndim == 1 else column


def _is_number(kind: type) -> bool:
    return issubclass(kind, Real | Decimal | np.bool_) and kind is not np.timedelta64


def _to_symbol(value: Hashable) -> Hashable:
    value = to_scalar(value)
    if isinstance(value, float | Decimal) and abs(value) != np.inf and value == int(value):
        return int(value)
    return value


def _factorize_column(column: Column) -> tuple[Codes, list]:
    """Return codes (-1 where missing) into the list of distinct values, and that list."""
    if isinstance(column, np.ndarray) and column.size:
        if column.dtype == np.dtype("U1"):
            codes, points = _factorize_column(column.view(np.uint32))
            return codes, [chr(point) if point else "" for point in points]
        if column.dtype.kind in "biu":
            low, high = int(column.min()), int(column.max())
            if high - low <= max(column.size, 1024) and high < 2**63:
                codes = column.astype(np.int64, copy=False)
                codes = codes - low if low else codes
                occurs = np.bincount(codes) > 0
                observed = (occurs.nonzero()[0] + low).astype(column.dtype).tolist()
                if len(observed) < len(occurs):
                    codes = (np.cumsum(occurs) - 1)[codes]
                return codes, observed
        if not column.dtype.isnative or column.dtype.kind == "T":
            column = column.astype(object)
    try:
        codes, uniques = pd.factorize(_convert_dates_to_objects(column))
    except TypeError as error:
        raise TypeError(f"symbols must be single values such as text, got {error}") from None
    observed = list(uniques)
    missing = np.asarray(pd.isna(np.asarray(uniques, dtype=object)))
    if missing.any():  # Arrow and nullable floats can hold NaN beside their own null
        codes = np.append(np.where(missing, -1, np.cumsum(~missing) - 1), -1)[codes]
        observed = [value for value, absent in zip(observed, missing, strict=True) if not absent]
    return codes.astype(np.int64, copy=False), [_to_symbol(value) for value in observed]


def _infer_alphabet(
    observed: list[Hashable], describe_first: Describe, declared_by: str
) -> list[Hashable]:
    """Return the sorted distinct values, or raise for one that looks like a data error."""
    advice = f"Clean the data, or declare the values meant with {declared_by}"
    if not observed:
        raise ValueError(f"{describe_first(-1)}, and every other value is missing too. {advice}")
    for code, value in enumerate(observed):
        if isinstance(value, str | bytes) and not _normalize_spelling(value):
            cause = "blank text (a missing value is None or NaN)"
        elif isinstance(value, str | bytes) and DECIMAL_TEXT.fullmatch(_normalize_spelling(value)):
            cause = "a decimal number read as text"
        elif isinstance(value, float | Decimal | complex):
            cause = "not a finite whole number"
        else:
            continue
        raise ValueError(
            f"{describe_first(code)}, which is {cause}, so it is unlikely to be a symbol. {advice}"
        )
    if clash := find_near_duplicate(observed):
        raise ValueError(
            f"{describe_first(clash[0])}, which differs from {clash[1]!r} only by case, "
            f"space, a final period or type. {advice}"
        )
    symbols = set(observed)
    if any(type(value) is int for value in observed):
        symbols = {int(value) if isinstance(value, bool) else value for value in symbols}
    try:
        return sorted(symbols, key=lambda value: (isinstance(value, str), value))
    except TypeError:
        return sorted(symbols, key=repr)
