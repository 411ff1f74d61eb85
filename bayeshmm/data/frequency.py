"""Finding the frequency at which a time index advances."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.tseries import offsets
from pandas.tseries.frequencies import to_offset

from bayeshmm.data.times import (
    EPOCH,
    Locate,
    Steps,
    describe_times,
    find_transition_steps,
    format_label,
    is_local,
    to_timedelta,
)

_MONTHLY = (offsets.MonthBegin, offsets.MonthEnd, offsets.BMonthBegin, offsets.BMonthEnd)
_FIXED = (offsets.Tick, offsets.Day)


def infer_frequency(
    times: pd.Index, bounds: Steps, locate: Locate | None
) -> offsets.BaseOffset | None:
    """Return the one frequency at which all sequences advance.

    If there is none, the result is None; with `locate`, a ValueError is raised instead.
    """
    declared = times.freq is not None and not isinstance(times, pd.PeriodIndex)
    if declared or len(times) == len(bounds) - 1:
        return times.freq
    later = find_transition_steps(bounds)
    gaps = _compute_intervals(times, later)
    if isinstance(times, pd.PeriodIndex):
        if (gaps == gaps[0]).all():
            return times.freq.base * int(gaps[0])
        fits = gaps == gaps.min()
    else:
        dates = times + EPOCH if isinstance(times, pd.TimedeltaIndex) else times
        shortest, candidates = later[gaps.argmin()], []
        sample = later[:200]  # most candidates fail early
        for frequency in _iter_candidate_frequencies(
            dates[shortest - 1], dates[shortest], dates, bounds[1]
        ):
            if dates is times or isinstance(frequency, _FIXED):
                if all(
                    _is_one_step_apart(dates, steps, frequency).all() for steps in (sample, later)
                ):
                    return frequency
                candidates.append(frequency)
        if locate is None:
            return None
        best = max(candidates, key=lambda c: _is_one_step_apart(dates, sample, c).sum())
        fits = _is_one_step_apart(dates, later, best)
    if locate is None:
        return None
    step = later[np.argmin(fits)]
    raise ValueError(
        f"{describe_times(times)} has a missing timestamp or an irregular interval between "
        f"{format_label(times[step - 1])} and "
        f'{locate(step)}. Pass spacing="rows" if each row is one step (as with trading days), '
        'or a frequency such as spacing="D" if absent dates are missing steps'
    )


def _compute_intervals(times: pd.Index, later: Steps) -> Steps:
    """Return the ticks between each of the `later` steps and its predecessor."""
    ticks = times.asi8
    return np.asarray((ticks[1:] - ticks[:-1])[later - 1])


def _iter_candidate_frequencies(
    start: pd.Timestamp, end: pd.Timestamp, dates: pd.Index, n_first: int
) -> Iterator[offsets.BaseOffset]:
    """Yield frequencies that could lead from `start` to `end`, calendar frequencies first.

    The last are inferred from the first sequence, which has `n_first` of the `dates`.
    """
    if (months := 12 * (end.year - start.year) + end.month - start.month) > 0:
        yield from (kind(months) for kind in _MONTHLY)
        yield pd.DateOffset(months=months)
    wall = end.tz_localize(None) - start.tz_localize(None)
    if wall.days > 0:
        yield offsets.Day(wall.days)
    yield _to_fixed_offset(end - start)
    yield from (offsets.BDay(), offsets.SemiMonthBegin(), offsets.SemiMonthEnd())
    dates = dates[:n_first]
    if start.tz is not None:
        for gap in (wall, *np.diff(dates[:3].tz_localize(None))):
            if (seconds := pd.Timedelta(gap).total_seconds()) > 3600:
                yield pd.DateOffset(seconds=int(seconds))
    if len(dates) > 2 and (inferred := pd.DatetimeIndex(dates[:200], freq="infer").freq):
        yield inferred


def _to_fixed_offset(gap: pd.Timedelta) -> offsets.BaseOffset:
    """Return `gap` as elapsed time, which unlike calendar days ignores clock changes."""
    frequency = to_offset(gap)
    return offsets.Hour(24 * frequency.n) if isinstance(frequency, offsets.Day) else frequency


def _is_one_step_apart(
    dates: pd.DatetimeIndex, later: Steps, frequency: offsets.BaseOffset
) -> NDArray[np.bool_]:
    """Return whether each of the `later` dates is one `frequency` after its predecessor."""
    if dates.tz is not None and is_local(frequency):
        dates = dates.tz_localize(None)
    if isinstance(frequency, _FIXED):
        return _compute_intervals(dates, later).view(f"m8[{dates.unit}]") == to_timedelta(frequency)
    before, after = dates[later - 1], dates[later]
    if isinstance(frequency, offsets.BusinessHour):
        # Closing and opening time are one point. pandas warns if this offset is added to an index.
        return np.array(
            [start + frequency == end for start, end in zip(before, after, strict=True)]
        )
    # Both ways, since an offset also rolls a date that is off its grid onto it.
    return (before + frequency == after) & (after - frequency == before)
