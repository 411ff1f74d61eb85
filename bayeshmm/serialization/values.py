"""Labels, arrays and pandas indexes as JSON, with long numeric arrays stored separately.

JSON's own null, booleans, numbers, text and lists stand for themselves. Anything else is an object
with a "type", and the arguments that build it again.
"""

import datetime as dt
import math
from collections.abc import Callable, Hashable
from contextlib import suppress
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd
from dateutil.relativedelta import weekday
from numpy.typing import NDArray
from pandas.api.extensions import ExtensionArray

from bayeshmm.serialization import pandas_values
from bayeshmm.serialization.records import UnstorableError, Values

# A JSON object as it is stored, and the arrays that it refers to by name.
type Description = Values
type Arrays = dict[str, np.ndarray]
# A class, the function that returns what to store of an instance, and the one that rebuilds it.
type _StoredType = tuple[type, Callable[..., Values], Callable[..., object]]

_MAX_INLINE_LENGTH = 64
_OBJECT_DTYPES = {"O": "O", "U": "U", "S": "S", "T": "T", "c": "complex128"}
_OFFSETS = {name: getattr(pd.offsets, name) for name in pd.offsets.__all__}


def _convert_to_zone[T: (pd.Timestamp, pd.DatetimeIndex)](times: T, zone: dt.tzinfo | None) -> T:
    return times if zone is None else times.tz_localize("UTC").tz_convert(zone)


def _describe_offset(offset: pd.DateOffset) -> dict[str, object]:
    if type(offset) not in _OFFSETS.values():
        raise UnstorableError(f"the frequency {offset!r} is not one of pandas' own")
    # `kwds` includes `calendar`, which overrides `weekmask` and `holidays` without updating them.
    options = offset.kwds | ({"normalize": True} if offset.normalize else {})
    return {"name": type(offset).__name__, "options": {"n": offset.n, **options}}


def _describe_objects(array: np.ndarray) -> Values:
    """Return `array` dictionary-encoded. Entries are keyed by type, since 1 == 1.0 == True."""
    entries = array.ravel().tolist()
    keys = [entry if type(entry) is str else (type(entry), repr(entry)) for entry in entries]
    distinct = dict(zip(keys, entries, strict=True))
    indices = {key: index for index, key in enumerate(distinct)}
    codes = np.array([indices[key] for key in keys], np.min_scalar_type(len(indices)))
    # A `StringDType` is stored whole, since it defines which entry is the missing value.
    kind = array.dtype if array.dtype.kind == "T" else array.dtype.kind
    return {"entries": list(distinct.values()), "codes": codes.reshape(array.shape), "kind": kind}


def _build_objects(
    entries: list[object], codes: NDArray[np.integer], kind: str | np.dtypes.StringDType
) -> NDArray[np.generic]:
    table = np.fromiter(entries, object, len(entries))
    return np.asarray(table.astype(_OBJECT_DTYPES[kind] if isinstance(kind, str) else kind)[codes])


def _build_index(
    values: NDArray[np.generic] | ExtensionArray, name: Hashable, freq: pd.DateOffset | None
) -> pd.Index:
    index = pd.Index(values, dtype=values.dtype, name=name, tupleize_cols=False)
    if freq is not None:
        # pandas can attach a `freq` that its own constructor rejects, as in `index[::2]` with
        # `DateOffset(months=1)` from 31 January. The fit's frequency is stored separately.
        with suppress(ValueError):
            return type(index)(index, freq=freq)
    return index


def _build_time(text: str, zone: dt.tzinfo | None = None) -> dt.time:
    time = dt.time.fromisoformat(text)
    return time if zone is None else time.replace(tzinfo=zone)


def _define_text_type[T](
    kind: type[T], read: Callable[[str], T], write: Callable[[T], str] = str
) -> _StoredType:
    return kind, lambda value: {"text": write(value)}, lambda text: read(text)


def _define_collection_type(kind: type[tuple | frozenset]) -> _StoredType:
    return kind, lambda value: {"items": list(value)}, lambda items: kind(items)


# The stored name of each type: its class, what to store of it, and what builds it from that. A
# value takes the first entry that it is an instance of. A builder's parameters are the stored keys.
_TYPES: dict[str, _StoredType] = {
    "NA": (type(pd.NA), lambda _: {}, lambda: pd.NA),
    "NaT": (type(pd.NaT), lambda _: {}, lambda: pd.NaT),
    "scalar": (np.generic, lambda x: {"array": np.array([x])}, lambda array: array[0]),
    "float": _define_text_type(float, float),
    "bytes": _define_text_type(bytes, bytes.fromhex, bytes.hex),
    "decimal": _define_text_type(Decimal, Decimal),
    "fraction": _define_text_type(Fraction, Fraction),
    "complex": _define_text_type(complex, complex),
    "uuid": _define_text_type(UUID, UUID),
    "tuple": _define_collection_type(tuple),
    "frozenset": _define_collection_type(frozenset),
    "dict": (dict, lambda x: {"items": [*map(list, x.items())]}, lambda items: dict(items)),
    "timestamp": (
        pd.Timestamp,
        lambda x: {"utc": x.asm8, "zone": x.tz},
        lambda utc, zone: _convert_to_zone(pd.Timestamp(utc), zone),
    ),
    "duration": (pd.Timedelta, lambda x: {"length": x.asm8}, lambda length: pd.Timedelta(length)),
    "datetime": (dt.datetime, lambda x: {"at": pd.Timestamp(x)}, lambda at: at.to_pydatetime()),
    "timedelta": (
        dt.timedelta,
        lambda x: {"microseconds": x // dt.timedelta(microseconds=1)},
        dt.timedelta,
    ),
    "date": _define_text_type(dt.date, dt.date.fromisoformat),
    "time": (
        dt.time,
        lambda x: {"text": x.isoformat(), "zone": x.tzinfo},
        _build_time,
    ),
    "period": (pd.Period, lambda x: {"ordinal": x.ordinal, "freq": x.freq}, pd.Period),
    "interval": (
        pd.Interval,
        lambda x: {"left": x.left, "right": x.right, "closed": x.closed},
        pd.Interval,
    ),
    "zone": (dt.tzinfo, pandas_values.describe_zone, pandas_values.build_zone),
    "offset": (
        pd.offsets.BaseOffset,
        _describe_offset,
        lambda name, options: _OFFSETS[name](**options),
    ),
    "business day calendar": (
        np.busdaycalendar,
        lambda x: {"weekmask": x.weekmask, "holidays": x.holidays},
        np.busdaycalendar,
    ),
    "weekday": (weekday, lambda x: {"weekday": x.weekday, "n": x.n}, weekday),
    "string dtype": (
        np.dtypes.StringDType,
        lambda x: {"na_object": x.na_object} if hasattr(x, "na_object") else {},
        np.dtypes.StringDType,
    ),
    "objects": (np.ndarray, _describe_objects, _build_objects),
    "range index": (
        pd.RangeIndex,
        lambda x: {"start": x.start, "stop": x.stop, "step": x.step, "name": x.name},
        pd.RangeIndex,
    ),
    "multi index": (
        pd.MultiIndex,
        lambda x: {"levels": list(x.levels), "codes": list(x.codes), "names": list(x.names)},
        lambda levels, codes, names: pd.MultiIndex(levels, codes, names=names),
    ),
    "index": (
        pd.Index,
        lambda x: {
            "values": x.to_numpy() if isinstance(x.dtype, np.dtype) else x.array,
            "name": x.name,
            "freq": x.freq if isinstance(x, pd.DatetimeIndex | pd.TimedeltaIndex) else None,
        },
        _build_index,
    ),
    "categorical": (
        pd.Categorical,
        lambda x: {"codes": x.codes, "categories": x.categories, "ordered": x.ordered},
        lambda codes, categories, ordered: pd.Categorical.from_codes(codes, categories, ordered),
    ),
    "timestamps": (
        pd.arrays.DatetimeArray,
        lambda x: {"utc": x.asi8.view(f"M8[{x.unit}]"), "zone": x.tz},
        lambda utc, zone: _convert_to_zone(pd.DatetimeIndex(utc), zone).array,
    ),
    "periods": (
        pd.arrays.PeriodArray,
        lambda x: {"ordinals": x.asi8, "freq": x.freq},
        lambda ordinals, freq: pd.PeriodIndex.from_ordinals(ordinals, freq=freq).array,
    ),
    "intervals": (
        pd.arrays.IntervalArray,
        lambda x: {"left": x.left, "right": x.right, "closed": x.closed},
        pd.arrays.IntervalArray.from_arrays,
    ),
    "sparse": (
        pd.arrays.SparseArray,
        lambda x: {"data": x.to_dense(), "fill_value": x.fill_value},
        pd.arrays.SparseArray,
    ),
    "strings": (
        pd.arrays.ArrowStringArray,  # a subclass of the next, with a `StringDtype`
        pandas_values.describe_nullable,
        pandas_values.build_nullable,
    ),
    "arrow": (
        pd.arrays.ArrowExtensionArray,
        pandas_values.describe_arrow,
        pandas_values.build_arrow,
    ),
    "nullable": (
        ExtensionArray,
        pandas_values.describe_nullable,
        pandas_values.build_nullable,
    ),
}


class Codec:
    """Writes values as JSON and reads them back. `arrays` holds the long ones, by name."""

    def __init__(self, arrays: Arrays | None = None) -> None:
        self.arrays = {} if arrays is None else arrays

    def describe_value(self, value: object) -> tuple[str, Values]:
        """Return the stored type name of `value`, and the arguments that rebuild it."""
        for name, (kind, parts, _) in _TYPES.items():
            # A member of an Enum may also be a float, say, but would not come back as it was.
            if isinstance(value, kind) and not isinstance(value, Enum):
                return name, parts(value)
        raise UnstorableError(f"{value!r:.80}, of type {type(value).__name__}, cannot be saved")

    def build_value(self, name: str, arguments: Values) -> object:
        """Return the value that `describe_value` described as `name` and `arguments`."""
        if name not in _TYPES:
            raise ValueError(f"the stored type {name!r:.80} is unknown to this release")
        return _TYPES[name][2](**arguments)

    def encode(self, value: object) -> Any:
        """Return `value` as JSON, and add its long arrays to `arrays`."""
        if type(value) in (type(None), bool, int, str):
            return value
        if type(value) is float and math.isfinite(value):
            return value
        if isinstance(value, list):
            return [self.encode(item) for item in value]
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufmM":
            return self._encode_array(np.asarray(value))
        name, parts = self.describe_value(value)
        return {"type": name, "of": {key: self.encode(part) for key, part in parts.items()}}

    def _encode_array(self, array: np.ndarray) -> Values:
        kind, flat = array.dtype.kind, array.ravel()
        flat = flat.astype({"b": "i1", "f": "f8", "m": "i8", "M": "i8"}.get(kind, flat.dtype))
        stored = {"type": "array", "dtype": array.dtype.name, "shape": list(array.shape)}
        if len(flat) <= _MAX_INLINE_LENGTH and np.isfinite(flat).all():
            return stored | {"values": flat.tolist()}
        name = f"array_{len(self.arrays)}"
        self.arrays[name] = flat
        return stored | {"variable": name}

    def decode(self, stored: object) -> Any:
        """Return the value that `encode` turned into `stored`. The caller validates its type."""
        if isinstance(stored, list):
            return [self.decode(item) for item in stored]
        if not isinstance(stored, dict):
            return stored
        if stored["type"] != "array":
            arguments = {key: self.decode(part) for key, part in stored["of"].items()}
            return self.build_value(stored["type"], arguments)
        dtype = np.dtype(stored["dtype"])
        if dtype.kind not in "biufmM":
            raise ValueError(f"a stored array has the unsupported dtype {dtype}")
        flat = stored["values"] if "values" in stored else self.arrays[stored["variable"]]
        return np.array(flat, dtype=dtype).reshape(stored["shape"])
