"""Times that are plain numbers, such as years or seconds: their spacing and their missing steps."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bayeshmm.data import times
from bayeshmm.data.times import ROUNDING_TOLERANCE, Locate, Steps


def _compute_intervals(values: pd.Index, later_steps: Steps) -> NDArray[np.number]:
    numbers = values.to_numpy()
    intervals = numbers[1:] - numbers[:-1]
    return np.asarray(
        intervals if len(intervals) == len(later_steps) else intervals[later_steps - 1]
    )


def _count_steps(
    intervals: NDArray[np.number], spacing: float
) -> tuple[NDArray[np.number], NDArray[np.bool_]]:
    """Return the number of steps in each interval, and whether that is a whole positive number."""
    if intervals.dtype.kind == "i" and spacing == int(spacing):
        counts, remainders = np.divmod(intervals, int(spacing))
        return counts, remainders == 0
    ratios = intervals / spacing
    counts = np.rint(ratios)
    return counts, (abs(ratios - counts) <= ROUNDING_TOLERANCE) & (counts > 0)


def infer_spacing(values: pd.Index, bounds: Steps, locate: Locate | None) -> float | None:
    """Return the one interval by which all sequences advance.

    If the intervals differ, raise a ValueError that uses `locate`, or without it return None.
    """
    if isinstance(values, pd.RangeIndex):
        return values.step if len(values) >= len(bounds) else None
    later_steps = times.find_transition_steps(bounds)
    if not len(later_steps):
        return None
    intervals = _compute_intervals(values, later_steps)
    is_integer, shortest = intervals.dtype.kind == "i", intervals.min().item()
    is_regular = intervals <= (shortest if is_integer else shortest * (1 + 2 * ROUNDING_TOLERANCE))
    if is_regular.all():
        return shortest if is_integer else float(intervals.mean())
    if locate is None:
        return None
    step = later_steps[np.argmin(is_regular)]
    suggestion = np.gcd.reduce(intervals) if is_integer else f"{intervals[is_regular].mean():.6g}"
    raise ValueError(
        f"{times.describe_times(values)} has a missing timestamp or an irregular interval "
        f"between {values[step - 1]} "
        f'and {locate(step)}. Pass spacing="rows" if each row is one step, or a number such as '
        f"spacing={suggestion} if absent times are missing steps"
    )


def fill_missing_times(
    values: pd.Index, bounds: Steps, spacing: float, locate: Locate
) -> tuple[pd.Index, Steps, Steps]:
    """Insert absent times. Return the new times, the new bounds and the new step of each time."""
    later_steps = times.find_transition_steps(bounds)
    counts, is_on_grid = _count_steps(_compute_intervals(values, later_steps), spacing)
    if not is_on_grid.all():
        raise ValueError(
            f"the time at {locate(later_steps[np.argmin(is_on_grid)])} is off the grid of "
            f'spacing={spacing!r}. Pass the interval between the steps, or spacing="rows"'
        )
    times.validate_grid_size(counts.sum(dtype=float) + len(bounds) - 1, len(values), spacing)
    repeats = np.ones(len(values), dtype=np.int64)
    repeats[later_steps - 1] = counts
    edges = np.concatenate([[0], np.cumsum(repeats)])
    stride = int(spacing) if spacing == int(spacing) else spacing
    grid = values.to_numpy().repeat(repeats) + stride * times.compute_positions(edges)
    return pd.Index(grid, name=values.name, copy=False), edges[bounds], edges[:-1]
