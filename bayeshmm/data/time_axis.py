"""Find the time of each row, order the rows by it, and insert the steps that are absent."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from numbers import Number
from typing import NamedTuple

import numpy as np
import pandas as pd

from bayeshmm.data import date_text, numeric_times, times
from bayeshmm.data.frequency import infer_frequency
from bayeshmm.data.sequences import Sequences
from bayeshmm.data.times import Frequency, Locate, Spacing, Steps
from bayeshmm.data.values import to_scalar


class TimeGrid(NamedTuple):
    """The times of all steps, absent ones included."""

    values: pd.Index
    bounds: Steps
    steps: Steps | None  # the step of each given time; None if no step was inserted
    frequency: Frequency | None


def build_time_grid(values: pd.Index, bounds: Steps, spacing: Spacing, locate: Locate) -> TimeGrid:
    """Check increasing times against `spacing`, and insert the absent ones."""
    frequency, steps = times.parse_spacing(spacing), None
    if times.is_numeric(values):
        if isinstance(frequency, int | float):
            values, bounds, steps = numeric_times.fill_missing_times(
                values, bounds, frequency, locate
            )
        else:
            locate_error = None if spacing == "rows" else locate
            frequency = numeric_times.infer_spacing(values, bounds, locate_error)
    elif isinstance(frequency, int | float):
        raise ValueError(
            f"spacing={spacing!r} is a number, but {times.describe_times(values)} holds dates or "
            'durations. Pass a frequency such as spacing="D"'
        )
    else:
        if frequency is not None:
            values, bounds, steps = times.fill_missing_dates(values, bounds, frequency, locate)
        if frequency is None or isinstance(values, pd.PeriodIndex):
            frequency = infer_frequency(values, bounds, locate if spacing is None else None)
    is_filled = steps is not None and len(steps) < len(values)
    return TimeGrid(values, bounds, steps if is_filled else None, frequency)


def apply_time_axis(data: Sequences, by: Hashable, time: Hashable, spacing: Spacing) -> Sequences:
    """Return `data` with the times in its index checked, sorted if `time` is given, and filled."""
    if data.index is None or data.grid is not None:
        return data
    labels, frequency = times.get_time_level(data.index), times.parse_spacing(spacing)
    is_numeric_spacing = isinstance(frequency, int | float)
    values = times.parse_dates(labels)
    if values is None and (time is not None or _has_time_labels(data, labels, by, frequency)):
        values = _parse_numeric_times(labels, allow_dates=not is_numeric_spacing)
    if values is None:
        _validate_untimed_rows(data, labels, time, spacing)
        return data
    if time is not None:
        data = replace(_sort_by_time(data, values), frequency=None)
    if isinstance(frequency, pd.offsets.BaseOffset) and times.is_numeric(values):
        _validate_unused_spacing(data, spacing)
    values = values if data.rows is None else values[data.step_rows]
    times.check_increasing(values, data.bounds, data.describe_step, is_sorted=time is not None)
    if frequency is None and data.frequency is not None and not isinstance(values, pd.PeriodIndex):
        return replace(data, grid=values)  # every index of a list declared this frequency
    return replace_time_grid(
        data, build_time_grid(values, data.bounds, spacing, data.describe_step)
    )


def replace_time_grid(data: Sequences, grid: TimeGrid) -> Sequences:
    """Return `data` on a grid that was built from the times of its steps."""
    rows = data.rows
    if grid.steps is not None:
        rows = grid.steps if rows is None else grid.steps[rows]
    return replace(data, bounds=grid.bounds, rows=rows, grid=grid.values, frequency=grid.frequency)


def _has_time_labels(
    data: Sequences, labels: pd.Index, by: Hashable, frequency: Frequency | None
) -> bool:
    """Return whether an index without dates holds times, as opposed to row labels."""
    if labels.name is None:
        return bool(labels.dtype.kind == "f")
    if data.rows is not None and frequency is None and labels.dtype.kind in "iu":
        # One counter over interleaved sequences numbers the rows.
        return labels.name != by and not (np.diff(labels) == 1).all()
    return bool(labels.name != by)


def _parse_numeric_times(labels: pd.Index, allow_dates: bool) -> pd.Index | None:
    """Return `labels` as int64 or float64, or as dates such as 20240105; None for other labels."""
    if isinstance(labels, pd.RangeIndex):
        return labels
    if labels.dtype.kind not in "iuf":
        example = times.get_first_label(labels)
        is_candidate = isinstance(example, str | Number) and not isinstance(example, bool)
        if not is_candidate or pd.isna(pd.to_numeric(example, errors="coerce")):
            return None
        labels = pd.to_numeric(labels.astype(object), errors="coerce")
    if labels.dtype.kind == "f" or labels.hasnans:
        numbers = labels.to_numpy(dtype=np.float64, na_value=np.nan)
        if np.isinf(numbers).any():
            numbers = np.where(np.isinf(numbers), np.nan, numbers)
        if not ((numbers == np.rint(numbers)) & (abs(numbers) < 2**53)).all():
            return pd.Index(numbers, name=labels.name, copy=False)
    integers = labels.astype(np.int64, copy=False)
    dates = date_text.parse_compact_dates(integers) if allow_dates else None
    return integers if dates is None else dates


def _sort_by_time(data: Sequences, values: pd.Index) -> Sequences:
    """Order the steps of each sequence by `values`, which are in row order."""
    rows = data.step_rows
    ticks = times.get_ticks(values)[rows]
    later_steps = times.find_transition_steps(data.bounds)
    if (ticks[1:] > ticks[:-1])[later_steps - 1].all():
        return data
    order = np.lexsort((ticks, np.arange(data.n_sequences).repeat(data.lengths)))
    steps = np.empty_like(rows)
    steps[rows[order]] = np.arange(len(rows))
    return replace(data, rows=steps)


def _validate_untimed_rows(
    data: Sequences, labels: pd.Index, time: Hashable, spacing: Spacing
) -> None:
    """Raise if `labels`, which are neither dates nor numbers, were meant to be times."""
    if time is None and spacing is not None:
        if spacing != "rows":
            _validate_unused_spacing(data, spacing)
        return
    if time is None and times.is_numeric(labels):
        return
    example = times.get_first_label(labels)
    if date_text.is_year_last_date(example):
        advice = "" if time is not None else ', or pass spacing="rows" to keep the order of rows'
        raise ValueError(
            f"{times.describe_times(labels)} holds dates as text, such as {example!r}, which do "
            f"not start with the year. Convert them with pd.to_datetime before using time={advice}"
        )
    if time is not None:
        raise ValueError(
            f"time={time!r} must hold dates or numbers, got {to_scalar(example)!r:.80}"
        )


def _validate_unused_spacing(data: Sequences, spacing: Spacing) -> None:
    """Ignore `spacing` only for rows that are plainly consecutive, such as simulated ones."""
    labels, later_steps = data.step_times, times.find_transition_steps(data.bounds)
    is_consecutive = times.is_row_numbers(data.index) or (
        labels.dtype.kind in "iu" and (np.diff(labels)[later_steps - 1] == 1).all()
    )
    if isinstance(times.parse_spacing(spacing), int | float):
        if data.named or not is_consecutive:
            raise ValueError(
                f"spacing={spacing!r} needs the time of each row, but the index holds row labels. "
                "Name the column or index level that holds the times with time="
            )
    elif not is_consecutive or find_date_columns(data, data.columns):
        raise ValueError(
            f"spacing={spacing!r} needs dates in the index, but that has dtype {labels.dtype}. "
            "Name a column of dates with time=, or for numeric times pass a number as spacing"
        )


def _iter_date_readings(data: Sequences, name: Hashable) -> Iterator[pd.Index]:
    """Yield each possible reading of the column `name` as dates; none if it holds other values."""
    column = data.get_column(data.columns.index(name))
    if column.dtype.kind in "bf":
        return
    if isinstance(first := column[0], str | np.integer) and not date_text.is_date_candidate(
        str(first)
    ):
        return
    labels = pd.Index(column, dtype=column.dtype, tupleize_cols=False, copy=False)
    example = times.get_first_label(labels)
    if isinstance(example, str) and not date_text.is_date_candidate(example):
        return
    readings: Iterable[pd.Index | None]
    if labels.dtype.kind in "iu":
        readings = [None if labels.hasnans else date_text.parse_compact_dates(labels)]
    elif date_text.is_year_last_date(example):
        readings = date_text.iter_year_last_readings(labels.astype(object))
    else:
        readings = [times.parse_dates(labels)]
    head = slice(date_text.MAX_FREE_FORMAT_DATES)
    for dates in readings:
        # A duration is usually a measurement, and text with a few dates is usually a code.
        if dates is None or isinstance(dates, pd.TimedeltaIndex):
            continue
        if not dates.hasnans or dates[head].notna().sum() >= 0.8 * labels[head].notna().sum():
            yield dates


def find_date_columns(data: Sequences, names: Iterable[Hashable]) -> list[Hashable]:
    """Return those of the columns `names` that hold dates."""
    return [name for name in names if next(_iter_date_readings(data, name), None) is not None]


def validate_row_order(data: Sequences, names: Iterable[Hashable], spacing: Spacing) -> None:
    """Raise if dates in the columns `names` contradict the order or the spacing of the rows.

    One column that increases by `spacing` confirms the rows, whatever the others hold.
    """
    if (values := data.time_values) is not None:
        if data.row_labels is not None or not times.is_numeric(values):
            return
        spacing = "rows"  # a numeric index defines the steps, but may only number the rows
    if data.n_rows < data.n_steps:
        return
    errors = []
    for name in names:
        readings = [
            _compare_dates(dates if data.rows is None else dates[data.step_rows], data.bounds)
            for dates in _iter_date_readings(data, name)
        ]
        if not readings:
            continue
        # Of day-first and month-first text, the right reading is the one closest to sorted.
        dates, decreases, is_increasing = min(readings, key=lambda reading: len(reading[1]))
        if len(decreases):
            step = decreases[0]
            errors.append(
                f"the date in column {name!r} runs backwards at {data.describe_step(step)}, from "
                f"{times.format_label(dates[step - 1])} to {times.format_label(dates[step])}. Pass "
                f"time={name!r}, or drop the column if it does not order the rows"
            )
        elif is_increasing:
            if spacing is None and dates.hasnans:
                errors += _describe_missing_date(data, dates.rename(name))
            elif spacing is None and infer_frequency(dates, data.bounds, None) is None:
                errors.append(
                    f"the dates in column {name!r} have missing timestamps or irregular intervals. "
                    'Pass spacing="rows" '
                    f"if each row is one step, or time={name!r} with a frequency such as "
                    'spacing="D" if absent dates are missing steps'
                )
            else:
                return
    if errors:
        raise ValueError(errors[0])


def _compare_dates(dates: pd.Index, bounds: Steps) -> tuple[pd.Index, Steps, bool]:
    """Return `dates`, the steps at which they decrease, and whether they order the steps.

    They do if most steps follow one with an earlier date, and none repeats its predecessor's.
    """
    is_compared = np.ones(len(dates) - 1, dtype=np.bool_)
    is_compared[bounds[1:-1] - 1] = False
    transition_count = np.count_nonzero(is_compared)
    if dates.hasnans:
        is_compared &= dates[1:].notna() & dates[:-1].notna()
    after, before = dates.asi8[1:], dates.asi8[:-1]
    increase_count = np.count_nonzero(is_compared & (after > before))
    is_increasing = 2 * increase_count > transition_count and increase_count == is_compared.sum()
    return dates, np.flatnonzero(is_compared & (after < before)) + 1, bool(is_increasing)


def _describe_missing_date(data: Sequences, dates: pd.Index) -> list[str]:
    """Return the message for a step without a date, such as a row of totals."""
    is_missing, limit = dates.isna(), date_text.MAX_FREE_FORMAT_DATES
    if len(dates) > limit + 1 and is_missing[limit:].all():
        return []  # those dates were not parsed
    return [
        f"the date in column {dates.name!r} is missing or unreadable at "
        f'{data.describe_step(is_missing.argmax())}. Remove that row, or pass spacing="rows" to '
        "keep it"
    ]
