"""The stored forms of time zones, and of nullable, string and Arrow-backed pandas arrays."""

import datetime as dt
import zoneinfo
from functools import cache

import numpy as np
import pandas as pd
from dateutil import tz
from numpy.typing import NDArray
from pandas.api.extensions import ExtensionArray

from bayeshmm.serialization.records import UnstorableError

# It scans the time zone database, and is needed for every label that has a zone.
_get_zone_names = cache(zoneinfo.available_timezones)


def describe_zone(zone: dt.tzinfo) -> dict[str, object]:
    """Return the arguments of `build_zone`."""
    uses_dateutil = isinstance(zone, tz.tzfile | tz.tzutc | tz.tzoffset)
    # The attributes of zoneinfo, pytz and dateutil.
    names = (getattr(zone, attribute, None) for attribute in ("key", "zone", "_filename"))
    name = str(next(filter(None, names), "")).split("zoneinfo/")[-1]
    if name in _get_zone_names():
        return {"name": name, "seconds": None, "uses_dateutil": uses_dateutil}
    if (offset := zone.utcoffset(None)) is None:
        raise UnstorableError(f"the time zone {zone!r} has no IANA name")
    label = zone.tzname(None)
    return {
        "name": None,
        "seconds": offset.total_seconds(),
        "uses_dateutil": uses_dateutil,
        "label": None if label == dt.timezone(offset).tzname(None) else label,
    }


def build_zone(
    name: str | None, seconds: float | None, uses_dateutil: bool = False, label: str | None = None
) -> dt.tzinfo | None:
    """Return the zone with the IANA `name`, or else the one that is `seconds` ahead of UTC."""
    if name:
        zone = zoneinfo.ZoneInfo(name)  # rejects a path, which dateutil would open
        return tz.gettz(name) if uses_dateutil else zone
    offset = dt.timedelta(seconds=seconds or 0)
    if uses_dateutil:
        return tz.tzoffset(label, offset) if offset or label else tz.UTC
    return dt.timezone(offset) if label is None else dt.timezone(offset, label)


def describe_nullable(array: ExtensionArray) -> dict[str, object]:
    """Return the arguments of `build_nullable`."""
    dtype = array.dtype
    is_numeric, is_string = dtype.kind in "biuf", isinstance(dtype, pd.StringDtype)
    if not (is_numeric or is_string):
        raise UnstorableError(f"the dtype {dtype} cannot be saved")
    absent = np.asarray(array.isna())
    numpy_dtype = getattr(dtype, "numpy_dtype", object) if is_numeric else object
    return {
        "present": np.asarray(array[~absent], dtype=numpy_dtype),
        "absent": absent,
        "dtype": dtype.name,
        # Arrow storage is left to pandas' default, so that the file opens without pyarrow too.
        "python_storage": is_string and dtype.storage == "python",
    }


def build_nullable(
    present: NDArray[np.generic],
    absent: NDArray[np.bool_],
    dtype: str,
    python_storage: bool = False,
) -> ExtensionArray:
    """Return the array that is missing where `absent`, and holds `present` elsewhere."""
    array = pd.array(present, dtype=dtype)
    if python_storage:
        array = array.astype(pd.StringDtype("python", array.dtype.na_value))
    return array.take(np.where(absent, -1, np.cumsum(~absent) - 1), allow_fill=True)


def describe_arrow(array: ExtensionArray) -> dict[str, object]:
    """Return the arguments of `build_arrow`. Arrow's IPC format is exact for every Arrow type."""
    import pyarrow as pa

    table, sink = pa.table({"values": array}), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return {"stream": np.frombuffer(sink.getvalue(), np.uint8)}


def build_arrow(stream: NDArray[np.uint8]) -> ExtensionArray:
    """Return the only column of an Arrow IPC `stream`."""
    import pyarrow as pa

    column = pa.ipc.open_stream(pa.py_buffer(stream)).read_all().column(0)
    column.validate(full=True)
    return pd.arrays.ArrowExtensionArray(column)
