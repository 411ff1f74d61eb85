"""The `covariates` argument of the methods that have no data to read covariates from."""

from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TypeGuard

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from bayeshmm.data import DataLike, Sequences, read
from bayeshmm.data.continuation import match_future_times
from bayeshmm.data.tables import convert_to_pandas
from bayeshmm.data.time_axis import find_date_columns
from bayeshmm.data.times import Spacing, is_numeric
from bayeshmm.data.values import format_values, to_scalar
from bayeshmm.model import DeclaredModel, Model, get_sequence_key
from bayeshmm.parameters import get_covariate_columns
from bayeshmm.regression import TYPICAL_GROUP
from bayeshmm.transitions import LatentChain
from bayeshmm.types import Integers


def get_varying_chain(model: Model) -> LatentChain | None:
    """Return the model's chain if its transition depends on covariates or on the sequence."""
    if isinstance(model, DeclaredModel) and model.chain.is_time_varying:
        return model.chain
    return None


def is_single_row(covariates: DataLike) -> TypeGuard[Mapping[Hashable, object] | pd.Series]:
    """Return whether `covariates` maps each column name to a scalar."""
    if not isinstance(covariates, Mapping | pd.Series) or isinstance(covariates, xr.Dataset):
        return False
    return not any(pd.api.types.is_list_like(value) for _, value in covariates.items())


def convert_to_frame(covariates: DataLike, n_rows: int = 1, time: Hashable = None) -> pd.DataFrame:
    """Return `covariates` as a frame. None has no columns, and scalars fill `n_rows` rows."""
    covariates = convert_to_pandas({} if covariates is None else covariates, time)
    if isinstance(covariates, xr.Dataset):
        return covariates.to_dataframe()
    if isinstance(covariates, pd.Series) and covariates.index.inferred_type != "string":
        return covariates.to_frame()
    if is_single_row(covariates):
        return pd.DataFrame(dict(covariates.items()), pd.RangeIndex(n_rows))
    if isinstance(covariates, Mapping):
        columns = {
            name: column.to_series()
            if isinstance(column, xr.DataArray) and column.indexes
            else column
            for name, column in covariates.items()
        }
        return pd.DataFrame(columns)
    if not isinstance(covariates, pd.DataFrame):
        raise TypeError(
            f"covariates must be a DataFrame, or a dict by column, got {covariates!r:.80}"
        )
    return covariates


def build_simulation_steps(
    model: Model, length: ArrayLike | None, covariates: DataLike
) -> Sequences:
    """Return the steps for `Fit.simulate`. Sequences are new unless `covariates` names them."""
    if length is None and (covariates is None or is_single_row(covariates)):
        raise TypeError("simulate needs a length, or covariates with one row per step")
    steps = None if length is None else Sequences.from_lengths(length)
    frame = _build_frame(model, covariates, steps.n_steps if steps else 1, "one row per step")
    values = _read_frame(model, frame, steps, model.time)
    has_times = values is not None and values.time_values is not None
    if has_times and model.spacing not in (None, "rows"):
        values = _read_frame(model, frame, steps, model.time, model.spacing)
    if steps is None or values is None:
        steps = steps or values
        assert steps is not None
        return replace(steps, has_new_sequences=steps.keys is None)
    if values.keys is None:
        if values.rows is None:
            return _fill_steps(steps, values, slice(None))
        return replace(values, has_new_sequences=True)  # results keep the order of the rows
    if steps.n_sequences > 1 and not np.array_equal(steps.bounds, values.bounds):
        raise ValueError(
            f"length is {format_values(steps.lengths)}, but the sequences in covariates have "
            f"{format_values(values.lengths)} rows"
        )
    return values


def attach_future_covariates(
    model: Model, past: Sequences, future: Sequences, covariates: DataLike
) -> Sequences:
    """Return `future`, the steps after `past`, with the columns of `covariates`.

    Rows are matched to sequences by name or else by order. Their times must be those of the steps.
    """
    frame = _build_frame(model, covariates, future.n_steps, "one row for each future step")
    past_times = past.time_values
    time = model.time if model.time is not None or past_times is None else past_times.name
    if (values := _read_frame(model, frame, future, time)) is None:
        return future
    candidates = []  # `values`, read with each unused date column as the time
    if past_times is not None and not is_numeric(past_times) and values.grid is None:
        unused = [name for name in values.columns if name not in model.covariate_columns]
        for name in find_date_columns(values, unused):
            with suppress(ValueError):  # repeated dates cannot be the times of the rows
                candidates.append(_read_frame(model, frame, future, name) or values)
    for candidate in candidates[1:]:
        with suppress(ValueError):  # only one of several date columns has to match
            return _align_future_rows(past, future, candidate, model.spacing)
    return _align_future_rows(past, future, candidates[0] if candidates else values, model.spacing)


def build_constant_steps(model: Model, covariates: DataLike) -> Sequences | None:
    """Return one step per row of `covariates`, or None if the transition does not vary.

    An omitted grouping column selects the typical group, whose effects are zero.
    """
    if (chain := get_varying_chain(model)) is None:
        return None
    frame = convert_to_frame(covariates).reset_index(drop=True)
    groupings = chain.groupings
    required = [name for name in get_covariate_columns(chain) if name not in groupings]
    _check_columns(frame, required, "their values, since the matrix changes over time with them")
    for name in {get_sequence_key(model), *groupings} - set(frame.columns):
        frame[name] = TYPICAL_GROUP
    return read(frame)


def _check_columns(frame: pd.DataFrame, required: list[Hashable], expected_rows: str) -> None:
    if missing := [name for name in required if name not in frame.columns]:
        found = f", but covariates has {format_values(frame.columns)}" if len(frame.columns) else ""
        raise ValueError(
            f"the model needs the covariates {format_values(missing)}{found}; pass covariates= "
            f"with {expected_rows}"
        )


def _build_frame(
    model: Model, covariates: DataLike, n_rows: int, expected_rows: str
) -> pd.DataFrame:
    """Return `covariates` as a frame, after checking that it has the model's columns."""
    frame, key = convert_to_frame(covariates, n_rows, model.time), get_sequence_key(model)
    _check_columns(frame, [name for name in model.covariate_columns if name != key], expected_rows)
    return frame


def _read_frame(
    model: Model,
    frame: pd.DataFrame,
    steps: Sequences | None,
    time: Hashable,
    spacing: Spacing = "rows",
) -> Sequences | None:
    """Split `frame` by its column of sequence names, or else like `steps`. None if it is empty."""
    names, key = (*frame.columns, *frame.index.names), get_sequence_key(model)
    if key not in names and not len(frame.columns):
        return None
    if steps is not None and len(frame) != steps.n_steps:
        raise ValueError(
            f"covariates has {len(frame)} rows, but needs one for each of {steps.n_steps} steps"
        )
    by = key if key in names else None
    placeholder = TYPICAL_GROUP  # `read` needs a column besides `by` and `time`
    return read(
        frame.assign(**{placeholder: 0.0}),
        by=by,
        time=time if time in names else None,
        spacing=spacing,
        lengths=steps.lengths if steps is not None and by is None else None,
        covariates=model.covariate_columns,
    ).drop_columns([placeholder])


def _fill_steps(steps: Sequences, values: Sequences, order: Integers | slice) -> Sequences:
    """Return `steps` with the columns of `values`, taken at its steps `order`."""
    rows = values.step_rows[order]
    cells = tuple(values.get_column(index)[rows] for index in range(len(values.columns)))
    return replace(steps, cells=cells, columns=values.columns, named=values.named)


def _align_future_rows(
    past: Sequences, future: Sequences, values: Sequences, spacing: Spacing
) -> Sequences:
    """Return `future` with the columns of `values`, matched by sequence name and by time."""
    order = np.arange(future.n_steps)
    if values.keys is not None:
        indices, horizon = values.names.get_indexer(future.names), future.lengths[0]
        for name, index in zip(future.names, indices, strict=True):
            if (n_rows := values.lengths[index] if index >= 0 else 0) != horizon:
                raise ValueError(
                    f"covariates has {n_rows} rows for sequence {to_scalar(name)!r}, but needs "
                    f"{horizon}"
                )
        order = (values.bounds[indices, None] + np.arange(horizon)).ravel()
    if (times := values.time_values) is not None:
        future = replace(future, index=match_future_times(past, future, times[order], spacing))
    return _fill_steps(future, values, order)
