"""Matching values that the caller gives row by row, such as known states, to the data's rows."""

from collections.abc import Hashable, Iterable, Sequence
from functools import partial

import numpy as np
import pandas as pd
import xarray as xr

from bayeshmm.data.sequences import Sequences
from bayeshmm.data.times import get_time_level, is_row_numbers, parse_dates
from bayeshmm.data.values import (
    Codes,
    Column,
    concatenate_columns,
    encode_symbols,
    format_values,
    to_array,
)


def encode_per_step(
    data: Sequences, name: str, values: object, alphabet: Iterable[Hashable]
) -> Codes:
    """Return the argument `name` as (n_steps,) indexes into `alphabet`, with -1 where unknown.

    `values` has one entry a row, or one such list (or None) a sequence, or names a column.
    """
    if values is None:
        return np.full(data.n_steps, -1)
    if pd.api.types.is_scalar(values):
        if values not in data.columns:
            raise ValueError(
                f"{name} is {values!r}, but must be one entry a row or the name of a column: "
                f"{format_values(data.columns)}"
            )
        column = data.get_column(data.columns.index(values))
    elif isinstance(values, list | tuple) and (
        any(map(pd.api.types.is_list_like, values[: data.n_sequences + 1]))
        or (len(values) == data.n_sequences and all(value is None for value in values))
    ):
        column = join_per_sequence(data, name, values)
    else:
        column = align_to_rows(data, name, values)
    describe = partial(data.describe_row, name, column)
    return data.to_steps(encode_symbols(column, alphabet, describe, "")[0], -1)


def join_per_sequence(data: Sequences, name: str, entries: Sequence[object]) -> Column:
    """Return one value for each row, from one list (or None) for each sequence."""
    if len(entries) != data.n_sequences:
        raise ValueError(
            f"{name} has {len(entries)} entries, but there are {data.n_sequences} sequences"
        )
    parts, all_rows = [], []
    for sequence, entry in enumerate(entries):
        rows = data.step_rows[data.bounds[sequence] : data.bounds[sequence + 1]]
        all_rows.append(rows := np.sort(rows[rows >= 0]))
        entry = np.full(len(rows), np.nan) if entry is None else entry
        labels = _select_labels(data, entry)
        labels = None if labels is None else labels[rows]
        parts.append(_align_to_labels(f"{name}[{sequence}]", entry, len(rows), labels))
    return concatenate_columns(parts)[np.argsort(np.concatenate(all_rows))]


def align_to_rows(data: Sequences, name: str, values: object) -> Column:
    """Return one value a row. One of our results is matched by sequence as well as by time."""
    if isinstance(values, xr.DataArray) and values.dims == ("time",) and data.n_sequences > 1:
        ours = data.label_array(np.empty(data.n_steps, dtype=bool), ("time",))
        if "sequence" in values.coords and values["sequence"].isin(data.names).all():
            given, own = (
                pd.MultiIndex.from_arrays([array["sequence"].values, array.get_index("time")])
                for array in (values, ours)
            )
            if given.isin(own).all():
                return _align_to_labels(name, pd.Series(values.values, given), data.n_rows, own)
    return _align_to_labels(name, values, data.n_rows, _select_labels(data, values))


def _select_labels(data: Sequences, values: object) -> pd.Index | None:
    """Return the labels of the rows that the index of `values` refers to, if it has one."""
    if data.index is None or not isinstance(values, pd.Series | xr.DataArray) or values.ndim != 1:
        return None
    if data.row_labels is None:
        return data.index
    given = values.index if isinstance(values, pd.Series) else values.get_index(values.dims[0])
    if given.nlevels > 1:
        return data.row_labels
    if given.name in ("time", data.index.name) or parse_dates(given) is not None:
        return data.index
    # A fit does not keep an index such as patient numbers, which must not match row numbers.
    is_comparable = given.name in data.row_labels.names
    return data.row_labels if is_comparable else pd.Index(np.full(data.n_rows, np.nan))


def _align_to_labels(name: str, values: object, n_rows: int, index: pd.Index | None) -> Column:
    """Return one value a row, in the order of `index` if both sides carry labels."""
    if isinstance(values, xr.DataArray) and values.ndim == 1:
        values = values.to_series()
    column = to_array(values)
    if column.shape != (n_rows,):
        got = len(column) if column.ndim == 1 else f"shape {column.shape}"
        raise ValueError(f"{name} must have one entry for each of the {n_rows} rows, got {got}")
    if index is None or not isinstance(values, pd.Series):
        return column
    names, given = index.names, values.index
    if given.nlevels == 1:
        index = get_time_level(index)
    elif set(names) <= set(given.names) and len(set(names)) == len(names):
        levels = [given.get_level_values(given.names.index(name)) for name in names]
        given = pd.MultiIndex.from_arrays(levels) if len(levels) > 1 else levels[0]
    if given.equals(index):
        return column
    if given.is_unique and index.is_unique:
        order = given.get_indexer(index)
        if (order >= 0).all():
            return column[order]
    if is_row_numbers(given):
        return column
    raise ValueError(
        f"the index of {name} does not match that of the data, label for label. "
        "Reindex it, or pass an array to match by position"
    )
