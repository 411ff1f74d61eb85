"""`TimeAxis`: the x positions of steps, and the downsampling of long series for display."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from matplotlib import dates
from matplotlib.axes import Axes

from bayeshmm.data import Sequences
from bayeshmm.data.values import format_values
from bayeshmm.plots import style
from bayeshmm.types import Floats, Integers

# A long series is reduced to this many bins, which exceeds the pixel width of a typical figure.
N_BINS = 2000
_MAX_SEQUENCE_DIVIDERS = 100
_MAX_SEQUENCE_LABELS = 12


def select_steps(data: Sequences, sequence: Hashable = None, steps: slice | None = None) -> slice:
    """Return the range of steps that the arguments `sequence` and `steps` of a plot select."""
    selected = range(data.n_steps)
    if sequence is not None:
        names = list(data.names)
        if sequence not in names:
            raise ValueError(f"there is no sequence {sequence!r}; there are {format_values(names)}")
        index = names.index(sequence)
        selected = range(data.bounds[index], data.bounds[index + 1])
    if steps is not None:
        if not _is_index_slice(steps):
            raise TypeError(f"steps must be a slice of indices, like slice(0, 50), got {steps!r}")
        if not selected[steps]:
            raise ValueError(f"steps is {steps}, which selects none of the {len(selected)} steps")
        selected = selected[steps]
    return slice(selected.start, selected.stop)


def _is_index_slice(steps: object) -> bool:
    if not isinstance(steps, slice) or steps.step:
        return False
    return all(isinstance(end, int | np.integer | None) for end in (steps.start, steps.stop))


@dataclass(frozen=True, eq=False)
class TimeAxis:
    """The times of T consecutive steps. Several sequences are concatenated and numbered."""

    times: pd.Index
    sequence_starts: tuple[int, ...] = (0,)
    sequence_names: tuple[Hashable, ...] = ()

    @classmethod
    def from_sequences(cls, data: Sequences, steps: slice) -> Self:
        """Return the axis for the `steps` of `data`."""
        first, last = np.searchsorted(data.bounds, [steps.start, steps.stop - 1], side="right") - 1
        if first == last:
            return cls(data.step_times[steps])
        starts = np.maximum(data.bounds[first : last + 1] - steps.start, 0)
        names = tuple(data.names[first : last + 1])
        return cls(pd.RangeIndex(steps.stop - steps.start), tuple(starts.tolist()), names)

    @property
    def _has_dates(self) -> bool:
        return isinstance(self.times, pd.DatetimeIndex | pd.PeriodIndex)

    @cached_property
    def _has_increasing_numbers(self) -> bool:
        times = self.times
        return times.dtype.kind in "iuf" and times.is_monotonic_increasing and times.is_unique

    @cached_property
    def x(self) -> Floats:
        """The (T,) position of each step."""
        times = self.times
        if not self._has_dates:
            numbers = times if self._has_increasing_numbers else np.arange(len(times))
            return np.asarray(numbers, dtype=np.float64)
        timestamps = times.to_timestamp() if isinstance(times, pd.PeriodIndex) else times
        utc_times = timestamps if timestamps.tz is None else timestamps.tz_convert(None)
        return np.asarray(dates.date2num(utc_times.to_numpy()))

    @cached_property
    def bin_bounds(self) -> Integers:
        """Bin i covers the steps `bin_bounds[i]:bin_bounds[i + 1]`: one step, unless T is large."""
        n_steps = len(self.times)
        if n_steps <= 2 * N_BINS:
            return np.arange(n_steps + 1)
        return np.arange(N_BINS + 1) * n_steps // N_BINS

    @cached_property
    def bin_edges(self) -> Floats:
        """The positions of the bin boundaries, which are halfway between steps."""
        x = self.x
        before, after = (2 * x[0] - x[1], 2 * x[-1] - x[-2]) if len(x) > 1 else (x - 1, x + 1)
        padded = np.hstack([before, x, after])
        return np.asarray((padded[self.bin_bounds] + padded[self.bin_bounds + 1]) / 2)

    def average_bins(self, values: Floats) -> Floats:
        """Return the (bins, K) means of the (T, K) `values`."""
        sums = np.add.reduceat(values, self.bin_bounds[:-1], axis=0)
        return np.asarray(sums / np.diff(self.bin_bounds)[:, None])

    def compute_bin_fractions(self, codes: Integers, n_codes: int) -> Floats:
        """Return the (bins, n_codes) frequency of each of the (T,) `codes`; -1 is missing."""
        sizes = np.diff(self.bin_bounds)
        cells = np.repeat(np.arange(len(sizes)) * (n_codes + 1), sizes) + codes + 1
        counts = np.bincount(cells, minlength=len(sizes) * (n_codes + 1)).reshape(-1, n_codes + 1)
        return np.asarray(counts[:, 1:] / sizes[:, None])

    def plot_line(self, ax: Axes, values: Floats, linewidth: float | None = None) -> None:
        """Plot (T,) `values`, with breaks at NaN and between sequences, keeping every extreme."""
        starts, alpha = self.bin_bounds[:-1], None
        if len(starts) < len(values):
            minima, maxima = np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)
            x, y = np.repeat(self.x[starts], 2), np.column_stack([minima, maxima]).ravel()
            alpha = 0.7  # the line forms a solid band, through which the shading must show
        else:
            breaks = np.asarray(self.sequence_starts[1:], dtype=np.int64)
            x, y = np.insert(self.x, breaks, np.nan), np.insert(values, breaks, np.nan)
        # A value between two missing values has no line segment, so it needs a marker.
        is_observed = np.pad(~np.isnan(y), 1)
        is_isolated = is_observed[1:-1] & ~is_observed[:-2] & ~is_observed[2:]
        ax.plot(
            x,
            y,
            color=style.DARK_GRAY,
            linewidth=linewidth or (1.0 if len(values) <= 1000 else 0.5),
            alpha=alpha,
            marker="." if is_isolated.any() else "",
            markersize=3,
            markevery=is_isolated,
        )

    def plot_symbols(self, ax: Axes, values: Floats, symbols: Sequence[Hashable]) -> None:
        """Plot (T,) symbol codes as markers, without a line, since symbols have no order."""
        codes = np.nan_to_num(values, nan=-1).astype(np.int64)
        bins, y = np.nonzero(self.compute_bin_fractions(codes, len(symbols)))
        (markers,) = ax.plot(self.x[self.bin_bounds[bins]], y, linestyle="", color=style.DARK_GRAY)
        if len(values) <= 200:
            markers.set(marker="o", markersize=3)
        else:
            markers.set(marker="|", markeredgewidth=0.5)
        ax.set_ylim(-0.5, len(symbols) - 0.5)
        style.set_tick_labels(ax.yaxis, symbols, max_ticks=15)

    def plot_stack(self, ax: Axes, fractions: Floats, alpha: float | None = None) -> None:
        """Fill the height of `ax` with the (bins, K) `fractions`, as one artist per state."""
        levels = np.pad(np.cumsum(fractions, axis=1), ((0, 0), (1, 0)))
        levels = np.vstack([levels, levels[-1]])
        for state, color in enumerate(style.get_state_colors(fractions.shape[1])):
            ax.fill_between(
                self.bin_edges,
                levels[:, state],
                levels[:, state + 1],
                step="post",
                color=color,
                alpha=alpha,
                linewidth=0,
                transform=ax.get_xaxis_transform(),
            )

    def configure_panels(self, panels: Sequence[Axes]) -> None:
        """Make vertically stacked `panels` share this axis, with labels below the last."""
        for ax in panels[:-1]:
            if len(ax.get_shared_x_axes().get_siblings(ax)) == 1:
                ax.sharex(panels[-1])
            ax.tick_params(labelbottom=False)
        for ax in panels:
            ax.set_xlim(self.bin_edges[0], self.bin_edges[-1])
            if 1 < len(self.sequence_starts) <= _MAX_SEQUENCE_DIVIDERS:
                dividers = np.asarray(self.sequence_starts[1:]) - 0.5
                transform = ax.get_xaxis_transform()
                ax.vlines(dividers, 0, 1, style.DARK_GRAY, ":", linewidth=1, transform=transform)
        self._label_axis(panels[-1])

    def _label_axis(self, ax: Axes) -> None:
        label, starts = self.times.name, np.asarray(self.sequence_starts)
        if len(starts) > _MAX_SEQUENCE_LABELS:
            label = f"step, with {len(starts):,} sequences end to end"
        elif len(starts) > 1:
            centers = (starts + np.append(starts[1:], len(self.times)) - 1) / 2
            ax.set_xticks(centers, [style.format_label(name) for name in self.sequence_names])
            style.rotate_long_ticks(ax, self.sequence_names, max_characters=80)
            label = "sequence"
        elif self._has_dates:
            timezone = getattr(self.times, "tz", None)
            locator = dates.AutoDateLocator(timezone)
            ax.xaxis_date(timezone)
            ax.xaxis.set_major_locator(locator)
            ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator, timezone))
        elif not self._has_increasing_numbers:
            style.set_tick_labels(ax.xaxis, self.times, max_ticks=8)
        elif self.times.dtype.kind != "f":
            style.set_integer_ticks(ax.xaxis)
        if label is not None or not self._has_dates:
            ax.set_xlabel("step" if label is None else style.format_label(label, 60))
