"""Time indexes: their order, their missing timestamps, and their future labels."""

import math
from collections.abc import Callable, Hashable
from datetime import timedelta, tzinfo
from numbers import Real

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.tseries import offsets
from pandas.tseries.frequencies import to_offset

from bayeshmm.data import date_text

type Steps = NDArray[np.int64]
type Locate = Callable[[int], str]
type Frequency = offsets.BaseOffset | float
type Spacing = Frequency | timedelta | str | None

MAX_GRID_STEPS = 100_000_000
EPOCH = pd.Timestamp(0, unit="s")

# A float interval may deviate from a multiple of the spacing by this fraction of one step, since
# files round times such as 1/30 s. Integer times must be exact.
ROUNDING_TOLERANCE = 0.1
# The `long_name` of a time coordinate that only counts steps: from the start of a simulation, or
# from the end of the data in a forecast.
STEP_NUMBER, STEPS_AHEAD = "step", "steps ahead"


def compute_positions(bounds: Steps) -> Steps:
    """Return the position of every step within its sequence."""
    steps = np.arange(bounds[-1])
    steps -= bounds[:-1].repeat(bounds[1:] - bounds[:-1])
    return steps


def parse_dates(index: pd.Index) -> pd.Index | None:
    """Return `index` as dates, periods or durations, or None if it holds other labels."""
    if isinstance(index, pd.DatetimeIndex | pd.PeriodIndex | pd.TimedeltaIndex):
        return index
    if isinstance(index, pd.CategoricalIndex):
        dated = parse_dates(index.categories)
        if dated is None:
            return None
        return dated.take(index.codes, fill_value=pd.NaT).rename(index.name)
    if index.dtype.kind in "biuf":
        return None
    if isinstance(example := get_first_label(index), str):
        return date_text.parse_year_first_dates(index, example)
    if index.dtype != object and index.dtype.kind not in "mM":
        return None
    labels = index.to_numpy(dtype=object, na_value=None)
    kind = pd.api.types.infer_dtype(labels)
    if kind in ("date", "datetime", "datetime64"):
        zones = {getattr(label, "tzinfo", None) for label in labels if label is not None}
        return pd.to_datetime(labels, utc=len(set(map(str, zones))) > 1).rename(index.name)
    is_duration = kind in ("timedelta", "timedelta64")
    return pd.to_timedelta(labels).rename(index.name) if is_duration else None


def get_first_label(index: pd.Index) -> object:
    """Return the first label that is not missing, or None."""
    for labels in (index[:1], index):
        if len(present := labels.dropna()):
            return present[0]
    return None


def is_numeric(index: pd.Index) -> bool:
    """Return whether `index` holds integers or floats."""
    return index.dtype.kind in "iuf"


def get_ticks(index: pd.Index) -> NDArray[np.number]:
    """Return numeric times unchanged, and dates, periods and durations as integers."""
    return np.asarray(index if is_numeric(index) else index.asi8)


def describe_times(index: pd.Index) -> str:
    """Return the subject of an error message about `index`."""
    return "the time index" if index.name is None else f"the time index {index.name!r}"


def get_time_level(index: pd.Index) -> pd.Index:
    """Return the time level of a MultiIndex, and any other index unchanged."""
    if not isinstance(index, pd.MultiIndex):
        return index
    return index.get_level_values(find_time_level(index))


def find_time_level(index: pd.MultiIndex) -> int:
    """Return the position of the last level that holds dates, or else of the last level."""
    dated = [i for i, level in enumerate(index.levels) if parse_dates(level) is not None]
    return int(dated[-1] if dated else index.nlevels - 1)


def is_row_numbers(index: pd.Index) -> bool:
    """Return whether `index` is pandas' default index."""
    return isinstance(index, pd.RangeIndex) and index.equals(pd.RangeIndex(len(index)))


def format_label(label: Hashable) -> str:
    """Return `label` as text, without the time of day if that is midnight."""
    return str(label).removesuffix(" 00:00:00") if isinstance(label, pd.Timestamp) else str(label)


def parse_spacing(spacing: Spacing) -> Frequency | None:
    """Return the frequency or number that `spacing` names; None for None and "rows"."""
    if spacing is None or (isinstance(spacing, str) and spacing == "rows"):
        return None
    if isinstance(spacing, str) and spacing == "W":
        return offsets.Day(7)  # to pandas this means Sundays only
    is_number = isinstance(spacing, Real) and not isinstance(spacing, bool | np.timedelta64)
    if is_number and 0 < (interval := float(spacing)) < math.inf:  # type: ignore[arg-type]
        return int(interval) if interval.is_integer() else interval
    for parse in (to_offset, lambda name: pd.PeriodDtype(name).freq):
        try:
            if (frequency := parse(spacing)).n > 0:
                return frequency
        except TypeError, ValueError, AttributeError:
            continue
    raise ValueError(
        'spacing must be "rows", a frequency such as "D" or "MS", or a positive number, got '
        f"{spacing!r}"
    )


def normalize_calendar[T](spacing: T) -> T:
    """Return `spacing` with any `calendar=` as a weekmask and holidays, which pickle preserves."""
    if (calendar := getattr(spacing, "calendar", None)) is None:
        return spacing
    offset: offsets.BaseOffset = spacing
    options = offset.kwds | {
        "weekmask": "".join(str(int(day)) for day in calendar.weekmask),
        "holidays": list(calendar.holidays),
        "calendar": None,
    }
    return type(offset)(offset.n, offset.normalize, **options)


def find_transition_steps(bounds: Steps) -> Steps:
    """Return the steps that have a predecessor in their sequence."""
    later = np.ones(bounds[-1], dtype=np.bool_)
    later[bounds[:-1]] = False
    return later.nonzero()[0]


def check_increasing(times: pd.Index, bounds: Steps, locate: Locate, is_sorted: bool) -> None:
    """Raise if a time is missing, repeats or decreases. `is_sorted` says that time= was given."""
    if times.hasnans:
        value = "NaN" if is_numeric(times) else "NaT"
        raise ValueError(
            f"{describe_times(times)} is missing or unreadable ({value}) at "
            f"{locate(times.isna().argmax())}"
        )
    if isinstance(times, pd.RangeIndex) and times.step > 0:
        return
    ticks = get_ticks(times)
    is_invalid = ticks[1:] <= ticks[:-1]
    is_invalid[bounds[1:-1] - 1] = False
    if not np.count_nonzero(is_invalid):
        return
    step = int(is_invalid.argmax()) + 1
    fault = "repeats" if ticks[step] == ticks[step - 1] else "runs backwards"
    if is_sorted:
        advice = "Remove duplicate rows, or identify several sequences with by="
    elif times.name is None:
        advice = "Sort the index, or name it and pass time=; identify several sequences with by="
    else:
        advice = f"Pass time={times.name!r} to sort the rows; identify several sequences with by="
    if is_numeric(times) and not is_sorted:
        advice += ". If the index does not hold times, drop it with reset_index(drop=True)"
    raise ValueError(
        f"{describe_times(times)} {fault} at {locate(step)}, after "
        f"{format_label(times[step - 1])}. {advice}"
    )


def validate_grid_size(step_count: float, row_count: int, spacing: str | float) -> None:
    """Raise before `spacing` inserts more steps than memory should hold."""
    if step_count > max(MAX_GRID_STEPS, row_count):
        raise ValueError(
            f"spacing={spacing!r} spreads {row_count:,} rows over {step_count:,.0f} steps, "
            f'more than the limit of {MAX_GRID_STEPS:,}. Pass a coarser one, or spacing="rows"'
        )


def fill_missing_dates(
    times: pd.Index, bounds: Steps, frequency: offsets.BaseOffset, locate: Locate
) -> tuple[pd.Index, Steps, Steps]:
    """Insert absent dates. Return the new times, the new bounds and the new step of each time."""
    if isinstance(times, pd.PeriodIndex):
        at_end = type(frequency).__name__.endswith("End") or isinstance(frequency, offsets.Week)
        dates = times.asfreq("D", "end").to_timestamp() if at_end else times.to_timestamp()
        grid, bounds, steps = fill_missing_dates(dates, bounds, frequency, locate)
        grid, later = grid.to_period(times.freq), find_transition_steps(bounds)
        if (grid[later] == grid[later - 1]).any():
            raise ValueError(
                f"spacing={frequency.freqstr!r} is finer than the index, {times.dtype}"
            )
        return grid, bounds, steps
    if isinstance(times, pd.TimedeltaIndex):
        grid, bounds, steps = fill_missing_dates(times + EPOCH, bounds, frequency, locate)
        return grid - EPOCH, bounds, steps

    first = np.repeat(bounds[:-1], np.diff(bounds))
    fixed = isinstance(frequency, offsets.Tick | offsets.Day)
    on_grid = 0
    # Over a clock change, evenly spaced data keeps either local or universal time.
    for local in (is_local(frequency), fixed and not is_local(frequency)):
        clock = times.tz_localize(None) if local or times.tz is None else times.tz_convert(None)
        clock = clock.to_numpy()
        if fixed:
            stride = to_timedelta(frequency)
            position, off = np.divmod(clock - clock[first], stride)
        else:
            hourly = isinstance(frequency, offsets.BusinessHour)
            hour = (clock - clock.astype("M8[D]"))[first] * (not hourly)
            days = clock - hour
            calendar = pd.date_range(days.min(), days.max(), freq=frequency.base)
            found = calendar.get_indexer(days)
            position, off = np.divmod(found - found[first], frequency.n)
            off[found < 0] = 1
        off = off.astype(bool)
        off[1:] |= (position[1:] <= position[:-1]) & (first[1:] == first[:-1])
        on_grid = max(on_grid, int(np.argmax(off)))
        if not off.any() or not fixed:
            break
    if off.any():
        raise ValueError(
            f"the time at {locate(on_grid)} is off the grid of spacing="
            f'{frequency.freqstr!r}. Pass the frequency of the data, or spacing="rows"'
        )

    lengths = position[bounds[1:] - 1] + 1
    validate_grid_size(lengths.sum(dtype=float), len(times), frequency.freqstr)
    filled = np.concatenate([[0], np.cumsum(lengths)])
    steps = np.repeat(filled[:-1], np.diff(bounds)) + position
    origin = np.repeat(bounds[:-1], lengths)
    if fixed:
        grid = pd.DatetimeIndex(clock[origin] + compute_positions(filled) * stride)
    else:
        grid = calendar[found[origin] + compute_positions(filled) * frequency.n] + hour[origin]
    if times.tz is not None:
        grid = (
            _attach_time_zone(grid, times.tz)
            if local
            else grid.tz_localize("UTC").tz_convert(times.tz)
        )
        grid = grid.array.copy()
        grid[steps] = times  # an hour that occurs twice stays the one that the caller gave
    return pd.DatetimeIndex(grid, freq=None, name=times.name), filled, steps


def build_future_labels(
    times: pd.Index, bounds: Steps, frequency: offsets.BaseOffset | None, steps: int
) -> list[pd.Index]:
    """Return the `steps` labels after each sequence, or 1, 2, ... if its labels are irregular."""
    ahead, last = np.arange(1, steps + 1), bounds[1:] - 1
    if frequency is not None and not is_numeric(times):
        ends, inverse = np.unique(times.asi8[last], return_index=True, return_inverse=True)[1:]
        continued = [_extend_dates(times[last[end]], frequency, steps) for end in ends]
        return [continued[end] for end in inverse]
    strides = _find_strides(times, bounds) if frequency is None else np.full(len(last), frequency)
    if strides is None:
        return [pd.RangeIndex(1, steps + 1, name=STEPS_AHEAD)] * len(last)
    ends = np.asarray(times[last], dtype=np.float64 if times.dtype.kind == "f" else np.int64)
    return [pd.Index(row, copy=False) for row in ends[:, None] + strides[:, None] * ahead]


def _find_strides(labels: pd.Index, bounds: Steps) -> Steps | None:
    """Return each sequence's stride, if all have evenly spaced, increasing integer labels."""
    if labels.dtype.kind not in "iu" or labels.hasnans:
        return None
    integers, lengths = labels.to_numpy(dtype=np.int64), np.diff(bounds)
    gaps = np.diff(integers, prepend=integers[0])
    strides = np.where(lengths > 1, gaps[bounds[1:] - 1], 1)
    is_even = gaps == strides.repeat(lengths)
    is_even[bounds[:-1]] = True
    return strides if is_even.all() and (strides > 0).all() else None


def _extend_dates(
    end: pd.Timestamp | pd.Period | pd.Timedelta, frequency: offsets.BaseOffset, steps: int
) -> pd.Index:
    if isinstance(end, pd.Period):
        return pd.PeriodIndex.from_ordinals(
            end.ordinal + frequency.n * np.arange(1, steps + 1), freq=end.freq
        )
    if isinstance(end, pd.Timedelta):
        return pd.timedelta_range(end, periods=steps + 1, freq=frequency)[1:]
    if end.tz is not None and is_local(frequency):
        return _attach_time_zone(_extend_dates(end.tz_localize(None), frequency, steps), end.tz)
    return pd.date_range(end + frequency, periods=steps, freq=frequency)


def _attach_time_zone(dates: pd.DatetimeIndex, zone: tzinfo) -> pd.DatetimeIndex:
    earlier = np.ones(len(dates), dtype=bool)
    return dates.tz_localize(zone, ambiguous=earlier, nonexistent="shift_forward")


def is_local(frequency: offsets.BaseOffset) -> bool:
    """Return whether `frequency` follows local time, as days do, or elapsed time, as hours do."""
    return isinstance(frequency, offsets.Day) or not isinstance(frequency, offsets.Tick)


def to_timedelta(frequency: offsets.BaseOffset) -> np.timedelta64:
    if isinstance(frequency, offsets.Day):
        return np.timedelta64(frequency.n, "D")
    return pd.Timedelta(frequency).to_timedelta64()
