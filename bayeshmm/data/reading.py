"""Read arrays, lists, tables and xarray objects as `Sequences`."""

from collections.abc import Collection, Hashable
from dataclasses import replace
from difflib import get_close_matches
from itertools import chain
from typing import NamedTuple, TypeGuard

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from bayeshmm.data import tables, times
from bayeshmm.data.grouping import group_rows
from bayeshmm.data.sequences import Sequences
from bayeshmm.data.time_axis import apply_time_axis
from bayeshmm.data.times import Spacing
from bayeshmm.data.values import Column, concatenate_columns, format_values, to_array
from bayeshmm.validation import compute_bounds

FLAT = (list, tuple, range)
LABELED_TYPES = (pd.Series, pd.DataFrame, xr.DataArray, xr.Dataset)


class _ColumnRoles(NamedTuple):
    """The arguments of `read` that name columns."""

    by: Hashable
    time: Hashable
    covariates: Collection[Hashable]


# An array, a table or column of any library that narwhals supports, an xarray object, a string, or
# a list of these. They share no interface, so `read` checks the type at run time.
type DataLike = object


def read(
    data: DataLike,
    *,
    by: Hashable = None,
    time: Hashable = None,
    spacing: Spacing = None,
    lengths: ArrayLike | None = None,
    covariates: Collection[Hashable] = (),
) -> Sequences:
    """Split `data` into sequences, and check its shape and its times.

    Parameters
    ----------
    data : array, table, column, DataArray, Dataset, list or str
        Time first. A list of these (strings aside) is several sequences.
    by : hashable, optional
        The column or index level whose values name the sequences.
    time : hashable, optional
        The column or index level by which the rows of each sequence are sorted.
    spacing : "rows", frequency or number, optional
        For times with missing timestamps: each row is a step, or absent times are missing steps.
    lengths : (S,) array of int, optional
        Splits the rows into consecutive sequences.
    covariates : collection of column names
        If it includes `time`, that remains a column.

    Returns
    -------
    Sequences
        It may share memory with `data` until it is copied.
    """
    if isinstance(data, Sequences):
        return data
    if spacing is not None:
        times.parse_spacing(spacing)
    roles = _ColumnRoles(by, time, covariates)
    if is_nested(data):
        sequences = _read_list(data, roles, spacing)
    else:
        sequences = _read_container(data, roles, "data")
    if lengths is not None:
        bounds = compute_bounds(lengths, sequences.n_rows)
        if sequences.n_sequences == 1 and sequences.keys is None:
            sequences = replace(sequences, bounds=bounds)
        elif sequences.rows is not None or not np.array_equal(bounds, sequences.bounds):
            raise ValueError(
                "lengths disagrees with the sequences that the data already has, "
                f"of lengths {format_values(sequences.lengths)}"
            )
    return apply_time_axis(sequences, by, time, spacing)


def validate_column_roles(by: object, time: object) -> None:
    """Raise unless `by` and `time` are absent or name one column each."""
    for name, value in (("by", by), ("time", time)):
        if not isinstance(value, Hashable):
            raise TypeError(f"{name} must be the name of one column, got {value!r:.80}")
    if by is not None and by == time:
        raise ValueError(f"by and time must name different columns, but both are {by!r}")


def is_nested(data: object) -> TypeGuard[list | tuple]:
    """Return whether `data` is a list of sequences."""
    return isinstance(data, (list, tuple)) and bool(data) and _is_sequence(data[0])


def _is_sequence(item: object) -> bool:
    return bool(pd.api.types.is_list_like(item)) or tables.is_table(item)


def _read_container(
    data: object, roles: _ColumnRoles, name: str, *, requires_by: bool = True
) -> Sequences:
    """Read one array or table, without checking its times."""
    if type(data) is not np.ndarray:
        data = tables.convert_to_pandas(data, roles.time)
        if isinstance(data, LABELED_TYPES):
            return _read_table(data, roles, name, requires_by)
        if not isinstance(data, (*FLAT, str)) and not hasattr(data, "__array__"):
            raise TypeError(
                f"{name} must be an array, Series, DataFrame or list, got {type(data).__name__}"
            )
        try:
            data = to_array(data)
        except ValueError:
            raise ValueError(
                f"{name} mixes single values and lists, or rows of two widths"
            ) from None
    _check_table(name, data.shape, [data.dtype])
    bounds = np.array([0, len(data)], dtype=np.int64)
    if data.ndim == 1:
        return Sequences(data[:, None] if type(data) is np.ndarray else (data,), (0,), bounds)
    return Sequences(data, tuple(range(data.shape[1])), bounds)


def _check_table(name: str, shape: tuple[int, ...], dtypes: list[np.dtype]) -> None:
    if len(shape) not in (1, 2):
        raise ValueError(
            f"{name} must be 1-D (time) or 2-D (time x feature), got shape {shape}. "
            "Several sequences go in a list"
        )
    if 0 in shape:
        raise ValueError(f"{name} is empty: its shape is {shape}")
    for dtype in dtypes:
        if dtype.kind == "c" or (dtype.kind == "V" and isinstance(dtype, np.dtype)):
            raise TypeError(f"{name} must hold real numbers or symbols, got dtype {dtype}")


def _read_table(
    data: pd.DataFrame | pd.Series | xr.DataArray | xr.Dataset,
    roles: _ColumnRoles,
    name: str,
    requires_by: bool,
) -> Sequences:
    by, time, groups = roles.by, roles.time, None
    is_frame = isinstance(data, pd.DataFrame)
    named = is_frame or isinstance(data, xr.Dataset)
    if isinstance(data, (xr.DataArray, xr.Dataset)):
        if isinstance(data, xr.DataArray):
            _check_table(name, data.shape, [])
        data, groups = tables.convert_xarray(data, by, time, name)
        named = named or (data.ndim == 2 and list(data.columns) != list(range(data.shape[1])))
    index, row_labels, columns = data.index, None, _extract_columns(data, name)
    if by is not None:
        if named and by in columns:
            groups = columns.pop(by)
        elif by in index.names:
            groups = to_array(index.get_level_values(by))
            index = _remove_level_from_time(index, index.names.index(by))
        elif groups is None and (requires_by or _has_similar_name(by, list_names(data))):
            advice = (
                "" if named or not requires_by else ". If it is a single sequence, put it in a list"
            )
            raise ValueError(describe_absent_column("by", by, name, list_names(data)) + advice)
    if time is None and isinstance(index, pd.MultiIndex):
        index = _move_numeric_level_last(index, by)
    if time is not None:
        if named and time in columns:
            index = pd.Index(columns.pop(time), name=time, tupleize_cols=False)
        elif time in data.index.names:
            index = data.index.get_level_values(time)
        elif is_frame or index is None or not _is_unambiguous_time(index):
            raise ValueError(describe_absent_column("time", time, name, list_names(data)))
        row_labels = data.index
        if named and time in roles.covariates:
            columns[time] = to_array(index)
    row_count = len(data)
    if row_count and not columns:
        raise ValueError(f"{name} has no column of observations")
    _check_table(name, (row_count, len(columns)), [column.dtype for column in columns.values()])
    if groups is None:
        bounds, rows, keys = compute_bounds(None, row_count), None, None
    else:
        bounds, rows, keys = group_rows(groups, by)
    cells = tuple(columns.values())
    return Sequences(cells, tuple(columns), bounds, named, rows, index, keys, row_labels=row_labels)


def _extract_columns(data: pd.DataFrame | pd.Series, name: str) -> dict[Hashable, Column]:
    if isinstance(data, pd.Series):
        return {0 if data.name is None else data.name: to_array(data)}
    if data.columns.has_duplicates:
        repeated = data.columns[data.columns.duplicated()].unique()
        raise ValueError(f"{name} has duplicate column names: {format_values(repeated)}")
    return {key: to_array(column) for key, column in data.items()}


def list_names(table: pd.DataFrame | pd.Series) -> list[Hashable]:
    """Return the names of the columns and of the named index levels."""
    return [*getattr(table, "columns", ()), *(n for n in table.index.names if n is not None)]


def describe_absent_column(argument: str, value: Hashable, name: str, names: list[Hashable]) -> str:
    """Return the error message for an `argument` whose `value` is not among the table's `names`."""
    found = f": {format_values(names)}" if names else ", which has none with a name"
    return f"{argument}={value!r} is no column or index level of {name}{found}"


def _has_similar_name(name: Hashable, names: list[Hashable]) -> bool:
    """Return whether `name` looks like a misspelling of one of `names`."""
    spellings = [str(other).strip().casefold() for other in names]
    return bool(get_close_matches(str(name).strip().casefold(), spellings, cutoff=0.75))


def _is_unambiguous_time(index: pd.Index) -> bool:
    """Return whether `index` holds unnamed dates, or is the time dimension of a result."""
    if index.nlevels > 1:
        return False
    return index.name == "time" or (index.name is None and times.parse_dates(index) is not None)


def _move_numeric_level_last(index: pd.MultiIndex, by: Hashable) -> pd.MultiIndex:
    """Make the last named numeric level other than `by` the time, unless a level holds dates."""
    levels = enumerate(index.levels)
    numeric = [i for i, level in levels if level.name not in (None, by) and times.is_numeric(level)]
    others = [i for i in range(index.nlevels) if i not in numeric[-1:]]
    return index.reorder_levels(others + numeric[-1:])


def _remove_level_from_time(index: pd.Index, level: int) -> pd.Index | None:
    """Return `index` rearranged so that `level`, which names the sequences, is not its time."""
    dated = times.parse_dates(index.unique(level)) is not None
    if index.nlevels == 1:
        return None if dated else index
    if dated:
        return index.droplevel(level)
    return index.reorder_levels([level, *(i for i in range(index.nlevels) if i != level)])


def _read_list(data: list | tuple, roles: _ColumnRoles, spacing: Spacing) -> Sequences:
    """Read a list of sequences. Arrays and lists are joined at once, and tables one by one."""
    kinds = set(map(type, data))
    if kinds == {np.ndarray} or kinds <= set(FLAT):
        try:
            lengths = np.fromiter(map(len, data), np.int64, len(data))
            whole = (
                concatenate_columns(list(data))
                if np.ndarray in kinds
                else list(chain.from_iterable(data))
            )
            sequences = _read_container(whole, roles, "data")
            sequences.bounds = compute_bounds(lengths, len(whole))
            return sequences
        except TypeError, ValueError:
            pass  # reading them one by one names the sequence at fault
    parts = []
    for number, item in enumerate(data):
        if not _is_sequence(item):
            raise ValueError(
                f"the data mixes sequences and single values: item {number} is {item!r}"
            )
        name = f"sequence {number} of the data"
        parts.append(_read_container(item, roles, name, requires_by=False))
    has_keys = any(part.keys is not None for part in parts)
    for number, part in enumerate(parts):
        part.keys = pd.Index([number]) if part.keys is None else part.keys
    levels = (None if part.index is None else times.get_time_level(part.index) for part in parts)
    if len({None if level is None else (level.dtype, level.name) for level in levels}) > 1:
        # Joined, these indexes would no longer be recognized as times.
        parts = [apply_time_axis(part, roles.by, roles.time, spacing) for part in parts]
    whole = concatenate_sequences(parts)
    return whole if has_keys else replace(whole, keys=None)


def concatenate_sequences(parts: list[Sequences]) -> Sequences:
    """Return the sequences of all `parts`, whose columns are matched by name."""
    first = next((part for part in parts if part.named), parts[0])
    for number, part in enumerate(parts):
        width = len(part.columns)
        by_name = (part.named and first.named) or width > 1
        if width != len(first.columns) or (by_name and set(part.columns) != set(first.columns)):
            raise ValueError(
                f"sequence {number} has columns {format_values(part.columns)}, "
                f"but another has {format_values(first.columns)}"
            )
        if by_name:
            parts[number] = part.select_columns(first.columns)
    cells = tuple(
        concatenate_columns([part.get_column(c) for part in parts])
        for c in range(len(first.columns))
    )
    lengths = np.concatenate([part.lengths for part in parts])
    agreed = first.named or len({part.columns for part in parts}) == 1
    bounds = compute_bounds(lengths, lengths.sum())
    whole = Sequences(cells, first.columns if agreed else (0,), bounds, first.named)
    keys = _concatenate_indexes([part.names for part in parts])
    whole.keys = keys if keys.is_unique else None
    if any(part.rows is not None for part in parts):
        starts = np.cumsum([0, *(part.n_steps for part in parts)])
        rows = [np.arange(part.n_steps) if part.rows is None else part.rows for part in parts]
        whole.rows = np.concatenate([own + start for own, start in zip(rows, starts, strict=False)])
    if any(part.index is not None for part in parts):
        whole.index = _concatenate_indexes(
            [p.step_times if p.index is None else p.index for p in parts]
        )
    if any(part.grid is not None for part in parts):
        whole.grid = _concatenate_indexes([part.step_times for part in parts])
    if any(part.row_labels is not None for part in parts):
        labels = [pd.RangeIndex(p.n_rows) if p.row_labels is None else p.row_labels for p in parts]
        whole.row_labels = _concatenate_indexes(labels)
    frequencies = {part.frequency or getattr(part.index, "freq", None) for part in parts}
    if len(frequencies) == 1 and whole.step_times.dtype != object:
        whole.frequency = frequencies.pop()
    return whole


def _concatenate_indexes(indexes: list[pd.Index]) -> pd.Index:
    return indexes[0].append(indexes[1:])
