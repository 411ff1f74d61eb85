"""Relate the times of new rows to the end of the sequences that they continue."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from bayeshmm.data import times
from bayeshmm.data.reading import read
from bayeshmm.data.sequences import Sequences
from bayeshmm.data.time_axis import TimeGrid, build_time_grid, replace_time_grid
from bayeshmm.data.times import Frequency, Spacing, Steps
from bayeshmm.data.values import to_scalar

# Enough consecutive times to tell calendar days from business days.
RECENT_TIME_COUNT = 8


def _convert_times(values: pd.Index, reference: pd.Index, subject: str) -> pd.Index:
    """Return `values` in a type that can be compared with the times in `reference`."""
    if times.is_numeric(values) and times.is_numeric(reference):
        return values
    if isinstance(values, pd.DatetimeIndex):
        if isinstance(reference, pd.PeriodIndex):
            return values.tz_localize(None).to_period(reference.freq)
        if isinstance(reference, pd.DatetimeIndex) and bool(values.tz) == bool(reference.tz):
            return values.tz_convert(reference.tz) if reference.tz else values
    elif values.dtype == reference.dtype or values.dtype.kind == reference.dtype.kind == "m":
        return values
    raise ValueError(
        f"the times of {subject} have dtype {values.dtype}, and cannot be compared with the "
        f"earlier times, of dtype {reference.dtype}. Convert them, or to take the rows as the next "
        "steps, pass an array or a table without times"
    )


def _validate_no_overlap(values: pd.Index, ends: pd.Index, new: Sequences, subject: str) -> None:
    starts = values[new.bounds[:-1]]
    if (overlaps := starts <= ends).any():
        sequence = overlaps.argmax()
        raise ValueError(
            f"{subject} must start after the earlier data, but sequence "
            f"{to_scalar(new.names[sequence])!r} starts at {times.format_label(starts[sequence])}, "
            f"and the earlier data ends at {times.format_label(ends[sequence])}. Drop the rows "
            "that overlap"
        )


def continue_sequences(
    past: Sequences, predecessors: Steps, new: Sequences, spacing: Spacing
) -> Sequences:
    """Return `new` with the steps that are absent between it and the sequences that it continues.

    Sequence s of `new` continues sequence `predecessors[s]` of `past`. The joined times must
    satisfy `spacing` as if they had been read together. Data without times is returned unchanged.
    """
    past_times, new_times = past.time_values, new.time_values
    if past_times is None or new_times is None:
        return new
    new_times = _convert_times(new_times, past_times, "the new data")
    ends = past_times[past.bounds[predecessors + 1] - 1]
    _validate_no_overlap(new_times, ends, new, "the new data")
    if spacing is None and past.frequency is not None and new.frequency in (None, past.frequency):
        # A declared frequency, such as a holiday calendar, cannot be inferred from joined times.
        expected, starts = past.build_future_labels(1), new_times[new.bounds[:-1]]
        if all(expected[p][0] == start for p, start in zip(predecessors, starts, strict=True)):
            return replace(new, grid=new_times, frequency=past.frequency)
    return _join_time_grids(past, predecessors, replace(new, grid=new_times), spacing)


def _join_time_grids(
    past: Sequences, predecessors: Steps, new: Sequences, spacing: Spacing
) -> Sequences:
    past_times, new_times = past.step_times, new.step_times
    past_lengths = past.lengths[predecessors]
    joined_bounds = new.bounds + np.concatenate([[0], np.cumsum(past_lengths)])
    is_new = np.tile([False, True], new.n_sequences).repeat(
        np.column_stack([past_lengths, new.lengths]).ravel()
    )
    source = times.compute_positions(joined_bounds)
    source += past.bounds[predecessors].repeat(np.diff(joined_bounds))
    source[is_new] = len(past_times) + np.arange(new.n_steps)
    joined = past_times.append(new_times).take(source)

    def locate(step: int) -> str:
        if is_new[step]:
            return f"{new.describe_step(source[step] - len(past_times))} in the new data"
        return past.describe_step(source[step])

    grid = build_time_grid(joined, joined_bounds, spacing, locate)
    steps = np.arange(len(joined)) if grid.steps is None else grid.steps
    # The new part of a sequence starts one step after its last earlier step.
    starts = steps[joined_bounds[:-1] + past_lengths - 1] + 1
    lengths = grid.bounds[1:] - starts
    bounds = np.concatenate([[0], np.cumsum(lengths)])
    if bounds[-1] == new.n_steps:
        return replace(new, frequency=grid.frequency)
    offsets = starts - bounds[:-1]
    values = grid.values[np.arange(bounds[-1]) + offsets.repeat(lengths)]
    new_steps = steps[is_new] - offsets.repeat(new.lengths)
    return replace_time_grid(new, TimeGrid(values, bounds, new_steps, grid.frequency))


@dataclass(frozen=True)
class StreamClock:
    """The latest times of a stream, and the number of steps since then that had no time."""

    spacing: Spacing
    recent: Sequences | None = None
    untimed_count: int = 0

    def record_times(self, values: pd.Index, frequency: Frequency | None) -> StreamClock:
        """Return the clock of a stream whose steps so far had these times."""
        values = values[-RECENT_TIME_COUNT:].copy(deep=True)
        bounds = np.array([0, len(values)])
        recent = Sequences((), (), bounds, index=values, grid=values, frequency=frequency)
        return replace(self, recent=recent, untimed_count=0)

    def add_step(self, value: pd.Index | None) -> tuple[StreamClock, int]:
        """Return the clock after a step at the time `value`, and how many steps it skipped."""
        if value is None and self.recent is None:
            return self, 0
        if value is None:
            return replace(self, untimed_count=self.untimed_count + 1), 0
        row = pd.Series(0.0, value.rename("time"))
        new, recent = read(row, time="time", spacing=self.spacing), self.recent
        if recent is not None and self.untimed_count and self.spacing != "rows":
            if recent.frequency is None:
                recent = None
            else:
                elapsed = recent.step_times.append(
                    recent.build_future_labels(self.untimed_count)[0]
                )
                recent = self.record_times(elapsed, recent.frequency).recent
        if recent is None:
            return self.record_times(new.step_times, new.frequency), 0
        new = continue_sequences(recent, np.zeros(1, dtype=np.int64), new, self.spacing)
        clock = self.record_times(recent.step_times.append(new.step_times), new.frequency)
        return clock, new.n_steps - 1


def match_future_times(
    past: Sequences, future: Sequences, values: pd.Index, spacing: Spacing
) -> pd.Index:
    """Return the labels of the `future` steps, after checking the times of their covariates."""
    if (past_times := past.time_values) is None:
        return future.step_times
    values = _convert_times(values, past_times, "covariates")
    if spacing == "rows" or past.frequency is None:
        _validate_no_overlap(values, past_times[past.bounds[1:] - 1], future, "covariates")
        return values
    expected = future.step_times
    if values.dtype.kind == "f" or expected.dtype.kind == "f":
        is_equal = abs(values - expected) <= times.ROUNDING_TOLERANCE * past.frequency
    else:
        is_equal = values == expected
    if not is_equal.all():
        step = is_equal.argmin()
        raise ValueError(
            f"covariates has the time {times.format_label(values[step])} for the forecast's "
            f"{future.describe_step(step)}. Pass one row for each step that follows the data"
        )
    return expected
