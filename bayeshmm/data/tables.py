"""Convert the tables of other libraries, and xarray objects, to pandas."""

from collections.abc import Hashable
from types import NoneType
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import xarray as xr

from bayeshmm.data import times
from bayeshmm.data.values import Column

if TYPE_CHECKING:
    import narwhals.stable.v2 as nw

# Testing for these types first spares common inputs the dispatch of narwhals.
_NATIVE_TYPES = (
    *(np.ndarray, pd.DataFrame, pd.Series, xr.DataArray, xr.Dataset),
    *(list, tuple, dict, str, int, float, np.generic, NoneType),
)


def _is_dask_table(data: object) -> bool:
    """Return whether `data` is a Dask DataFrame or Series, whose support narwhals deprecates."""
    return type(data).__module__.startswith("dask.dataframe")


def _wrap_table(data: object) -> "nw.DataFrame | nw.LazyFrame | nw.Series | None":
    """Return `data` as a narwhals object if it is a table or a column of another library."""
    import narwhals.stable.v2 as nw  # only other libraries' tables pay for this import

    wrapped = nw.from_native(data, pass_through=True, allow_series=True)
    if isinstance(wrapped, (nw.DataFrame, nw.LazyFrame, nw.Series)):
        return wrapped
    return nw.from_arrow(data, backend="pyarrow") if hasattr(data, "__arrow_c_stream__") else None


def is_table(data: object) -> bool:
    """Return whether `data` is a pandas object, or can be converted to one."""
    if isinstance(data, _NATIVE_TYPES):
        return isinstance(data, (pd.DataFrame, pd.Series))
    return _is_dask_table(data) or _wrap_table(data) is not None


def convert_to_pandas[T](data: T, time: Hashable = None) -> T | pd.DataFrame | pd.Series:
    """Return a polars, Arrow or similar table or column as a pandas one, and other data unchanged.

    A lazy table is collected only if `time` orders its rows.
    """
    if isinstance(data, _NATIVE_TYPES):
        return data
    if _is_dask_table(data):
        lazy: pd.DataFrame = data  # Dask has the interface of pandas
        if lazy.index.dtype.kind != "M":
            _validate_lazy_order(time)
        return lazy.compute()
    if (table := _wrap_table(data)) is None:
        return data
    import narwhals.stable.v2 as nw

    if isinstance(table, nw.LazyFrame):
        _validate_lazy_order(time)
        table = table.collect()
    arrow = (table.to_frame() if isinstance(table, nw.Series) else table).to_arrow()
    # By default, one null would round a column of integers to float64.
    frame = arrow.to_pandas(integer_object_nulls=True, date_as_object=False)
    return frame.iloc[:, 0].rename(table.name or None) if isinstance(table, nw.Series) else frame


def _validate_lazy_order(time: Hashable) -> None:
    if time is None:
        raise ValueError(
            "a lazy table does not guarantee the order of its rows. Name the "
            "column that orders them with time=, or collect and sort the table"
        )


def load_lazy_data(data: object, time: Hashable) -> object:
    """Return `data`, or each item of a list, in memory if it is backed by Dask or by a file."""
    if isinstance(data, (list, tuple)) and not set(map(type, data)) <= {np.ndarray, list, tuple}:
        is_flat = not pd.api.types.is_list_like(data[0]) and not is_table(data[0])
        return data if is_flat else [load_lazy_data(item, time) for item in data]
    if isinstance(data, (xr.DataArray, xr.Dataset)):
        return data.compute()
    if type(data).__module__.startswith("dask.array"):
        return np.asarray(data)
    return convert_to_pandas(data, time)


def _find_time_dimension(data: xr.DataArray | xr.Dataset, time: Hashable) -> Hashable:
    if time in data.coords and data[time].ndim == 1:
        return data[time].dims[0]
    if "time" in data.dims:
        return "time"
    dated = (dim for dim in data.dims if times.parse_dates(data.get_index(dim)) is not None)
    return next(dated, next(iter(data.dims)))


def _is_varying(values: pd.Index) -> bool:
    """Return False if most rows repeat the previous value, as they do for a date of birth."""
    return len(values) < 2 or bool((values[1:] != values[:-1]).mean() > 0.5)


def _get_time_coordinate(
    data: xr.DataArray | xr.Dataset, dim: Hashable, by: Hashable, time: Hashable
) -> pd.Index:
    """Return the coordinate along `dim` that holds times, or else the labels of `dim`."""
    coordinates = {
        name: coordinate.to_index().rename(name)
        for name, coordinate in data.coords.variables.items()
        if coordinate.dims == (dim,) and name not in (dim, by, "sequence")
    }
    if time in coordinates:
        return coordinates[time]
    index = data.indexes.get(dim, pd.RangeIndex(data.sizes[dim]))
    if time is not None or index.nlevels > 1 or times.parse_dates(index) is not None:
        return index
    for name, values in coordinates.items():
        if name == "time" or (times.parse_dates(values) is not None and _is_varying(values)):
            return values
    attributes = data.coords.variables[dim].attrs if dim in data.coords else {}
    counts_steps = attributes.get("long_name") in (times.STEP_NUMBER, times.STEPS_AHEAD)
    return index.rename(None) if counts_steps else index


def convert_xarray(
    data: xr.DataArray | xr.Dataset, by: Hashable, time: Hashable, name: str
) -> tuple[pd.DataFrame | pd.Series, Column | None]:
    """Return `data` in pandas, and the coordinate that identifies its sequences, if it has one."""
    if not data.dims or "sequence" in data.dims or (by is not None and by in data.dims):
        raise ValueError(
            f"{name} must run along time, with several sequences in a list or named by a "
            f"coordinate along time; got dimensions {tuple(data.dims)}"
        )
    dim = _find_time_dimension(data, time)
    along = [key for key in (by, "sequence") if key in data.coords and data[key].dims == (dim,)]
    groups = data[along[0]].values if along else None
    index = _get_time_coordinate(data, dim, by, time)
    if isinstance(data, xr.DataArray):
        table = data.transpose(dim, ...).to_pandas()
        table.index = index
        return table, groups
    for key, variable in data.items():
        if variable.dims != (dim,):
            raise ValueError(f"{name}[{key!r}] must run along {dim!r} only, got {variable.dims}")
    columns = {key: variable.data for key, variable in data.items()}
    return pd.DataFrame(columns, index=index, copy=False), groups
