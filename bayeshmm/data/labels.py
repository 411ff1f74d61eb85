"""Labels on results. xarray's own inference would cost more than a short result does."""

from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache

import numpy as np
import pandas as pd
import xarray as xr

from bayeshmm.data.times import Steps

# Slices of this take no memory.
_ZEROS = np.broadcast_to(np.int64(0), 2**48)


type Axis = xr.indexes.PandasIndex
type Labels = Sequence[Hashable] | np.ndarray | pd.Index


def build_index(dim: str, labels: Labels) -> Axis:
    """Return the xarray index of the dimension `dim`."""
    if not isinstance(labels, pd.Index):
        return xr.indexes.PandasIndex(labels, dim)
    labels = labels.view()
    labels.name = dim  # xarray names the coordinate after it
    dtype = labels.dtype
    if isinstance(dtype, np.dtype) and dtype.kind != "O":
        return xr.indexes.PandasIndex(labels, dim, dtype, fastpath=True)
    return xr.indexes.PandasIndex(labels, dim)


def _copy_index(axis: Axis) -> Axis:
    """Return a view of `axis` for one result, since a pandas index can be renamed in place."""
    return xr.indexes.PandasIndex(axis.index.view(), axis.dim, axis.coord_dtype, fastpath=True)


@lru_cache(maxsize=256, typed=True)
def _get_cached_index(dim: str, *labels: Hashable) -> Axis:
    """Return the index of labels that recur in every result, such as state names."""
    if all(isinstance(label, str) for label in labels):
        return build_index(dim, np.array(labels))
    return build_index(dim, pd.Index(labels, tupleize_cols=False))


def build_sequence_labels(keys: pd.Index | None, bounds: Steps, rows: Steps | None) -> np.ndarray:
    """Return the label of each row's sequence. It is read-only, since results share it."""
    if len(bounds) == 2 and keys is None:
        return _ZEROS[: bounds[1] if rows is None else len(rows)]
    names = np.arange(len(bounds) - 1) if keys is None else keys.to_numpy()
    if names.dtype.kind in "OMm":
        names = xr.Variable(("time",), names).values
    if len(bounds) == 2:
        return np.broadcast_to(names, bounds[1] if rows is None else len(rows))
    names = names.repeat(bounds[1:] - bounds[:-1])
    names = names if rows is None else names[rows]
    names.setflags(write=False)
    return names


def build_data_array(
    values: np.ndarray,
    dims: tuple[str, ...],
    time: Axis,
    sequence: np.ndarray,
    coords: Mapping[str, Labels],
    name: Hashable,
) -> xr.DataArray:
    """Return a DataArray along "time" that shares no coordinate variable with another."""
    variable, shape = xr.Variable(dims, values, fastpath=True), values.shape
    _check_size("time", len(sequence), shape[dims.index("time")])
    indexes: dict[Hashable, xr.Index] = {"time": _copy_index(time)}
    own, others = indexes["time"].create_variables(), {}
    own["sequence"] = xr.Variable(("time",), sequence, fastpath=True)
    for dim, labels in coords.items():
        if dim not in dims:
            others[dim] = labels
            continue
        _check_size(dim, len(labels), shape[dims.index(dim)])
        if isinstance(labels, (list, tuple, range)) and len(labels) <= 1000:
            indexes[dim] = _copy_index(_get_cached_index(dim, *labels))
        else:
            indexes[dim] = build_index(dim, labels)
        own |= indexes[dim].create_variables()
    array = xr.DataArray(variable, own, name=name, indexes=indexes, fastpath=True)
    return array.assign_coords(others) if others else array


def _check_size(dim: str, n_labels: int, n_values: int) -> None:
    if n_labels != n_values:
        raise ValueError(f"{dim} has {n_labels} labels for {n_values} values")
