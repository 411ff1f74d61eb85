"""Diagnostic plots of the one-step-ahead pseudo-residuals."""

import numpy as np
from matplotlib.axes import Axes
from scipy.special import betaincinv, ndtr, ndtri

from bayeshmm.data import DataLike
from bayeshmm.fit import Fit
from bayeshmm.plots import style
from bayeshmm.plots.plot_data import ColumnSelection, select_series, thin_to_budget, unwrap_fit
from bayeshmm.plots.style import AxesArray, AxesLike
from bayeshmm.plots.time_axis import TimeAxis
from bayeshmm.results import DEFAULT_RESIDUAL_DRAWS, build_query
from bayeshmm.types import Floats, Integers, Seed
from bayeshmm.validation import validate_count

_BAND_QUANTILES = np.array([0.025, 0.975])
_MAX_QUANTILES = 1000
# Evaluating the CDF takes about as long as this many forward passes.
_PASSES_PER_CDF = 5


def plot_residuals(
    fit: Fit,
    data: DataLike = None,
    *,
    ax: AxesLike | None = None,
    lags: int = 20,
    columns: ColumnSelection = None,
    seed: Seed = 0,
    draws: int = DEFAULT_RESIDUAL_DRAWS,
    known_states: DataLike = None,
    continues: bool = False,
) -> AxesArray:
    """Plot the pseudo-residuals over time, their normal Q-Q plot and their autocorrelation.

    Under the model they are independent and standard normal, and each point is inside the gray
    band with probability 95%.

    Parameters
    ----------
    fit : Fit
    data : array, Series, DataFrame or list of them, optional
        New data. By default, the fitted data.
    ax : matplotlib.axes.Axes or array of them, optional
        Three per column, or fewer to be subdivided.
    lags : int, default 20
        The maximum lag of the autocorrelation.
    columns : hashable or list, optional
        The names of the columns to show. By default all, if there are at most 8.
    seed : int or numpy.random.Generator, default 0
        For the randomization of discrete values.
    draws, known_states, continues
        As for `Fit.residuals`.

    Returns
    -------
    ndarray of matplotlib.axes.Axes
        Of shape (3,), or (columns, 3) if there are several columns.
    """
    fitted, lags = unwrap_fit(fit), validate_count("lags", lags)
    query = build_query(fitted, data, known_states, continues)
    sequences, all_series = query.observations.data, select_series(query, columns)
    result = Fit(thin_to_budget(fitted, query, _PASSES_PER_CDF)).residuals(
        data, draws=draws, seed=seed, known_states=known_states, continues=continues
    )
    time_axis = TimeAxis.from_sequences(sequences, slice(0, sequences.n_steps))
    row_steps = slice(None) if sequences.rows is None else sequences.rows

    grid = _create_panel_grid(ax, len(all_series))
    for series, (time_ax, quantile_ax, correlation_ax) in zip(all_series, grid, strict=True):
        residuals = np.full(sequences.n_steps, np.nan)
        residuals[row_steps] = series.select_values(result)
        time_axis.plot_line(time_ax, residuals, linewidth=0.6)
        time_ax.axhspan(*ndtri(_BAND_QUANTILES), color=style.LIGHT_GRAY, linewidth=0, zorder=0)
        time_ax.set_ylabel(f"residual of {series.label}")
        time_axis.configure_panels([time_ax])
        if not np.isnan(residuals).all():
            _plot_quantiles(quantile_ax, residuals)
            _plot_autocorrelation(correlation_ax, residuals, sequences.bounds, lags)
    return np.array(grid if len(grid) > 1 else grid[0], dtype=object)


def _create_panel_grid(ax: AxesLike | None, n_rows: int) -> list[list[Axes]]:
    """Return `n_rows` rows of three panels."""
    figsize = (12, 0.6 + 2.7 * n_rows)
    supplied = [] if ax is None else style.flatten_axes(ax)
    if len(supplied) == 3 * n_rows:
        rows = [supplied[start : start + 3] for start in range(0, len(supplied), 3)]
    else:
        rows = [[panel] for panel in style.create_panels(ax, [1] * n_rows, figsize)]
    return [style.create_panels(row, [2, 1, 1], figsize, horizontal=True) for row in rows]


def _plot_band(ax: Axes, x: Floats, lower: Floats, upper: Floats) -> None:
    ax.fill_between(x, lower, upper, color=style.LIGHT_GRAY, linewidth=0, zorder=0)


def _plot_quantiles(ax: Axes, residuals: Floats) -> None:
    """Plot the sorted residuals against standard normal quantiles."""
    ordered = np.sort(residuals[~np.isnan(residuals)])
    n_values, ranks = len(ordered), np.arange(len(ordered))
    if n_values > _MAX_QUANTILES:
        # Even spacing along the normal quantile axis keeps every point in the tails.
        levels = ndtr(np.linspace(-1, 1, _MAX_QUANTILES) * ndtri(1 - 0.5 / n_values))
        ranks = np.unique(np.round(levels * n_values - 0.5).astype(np.int64))
    expected = ndtri((ranks + 0.5) / n_values)
    ax.plot(expected, ordered[ranks], ".", color=style.DARK_GRAY, markersize=3)
    # The order statistics of uniform variates have beta distributions.
    lower, upper = ndtri(betaincinv(ranks + 1, n_values - ranks, _BAND_QUANTILES[:, None]))
    _plot_band(ax, expected, lower, upper)
    ax.axline((0, 0), slope=1, color=style.MEDIUM_GRAY, linewidth=0.8, zorder=1)
    ax.set(xlabel="normal quantile", ylabel="sorted residual")


def _plot_autocorrelation(ax: Axes, residuals: Floats, bounds: Integers, max_lag: int) -> None:
    """Plot the autocorrelation over the pairs of observed steps within each sequence."""
    is_observed, lengths = ~np.isnan(residuals), np.diff(bounds)
    sequence_index = np.repeat(np.arange(len(lengths)), lengths)
    centered = np.where(is_observed, residuals - residuals[is_observed].mean(), 0.0)
    lags = np.arange(1, min(max_lag, lengths.max() - 1) + 1)
    sums, n_pairs = np.zeros((2, len(lags)))
    for lag in lags:
        is_pair = is_observed[lag:] & is_observed[:-lag]
        is_pair &= sequence_index[lag:] == sequence_index[:-lag]
        sums[lag - 1] = (centered[lag:] * is_pair) @ centered[:-lag]
        n_pairs[lag - 1] = is_pair.sum()
    n_pairs[n_pairs == 0] = np.nan
    correlations = sums / n_pairs / (centered[is_observed].var() or np.nan)
    ax.plot(lags, correlations, "o", color=style.DARK_GRAY, markersize=3)
    ax.vlines(lags, 0, correlations, color=style.DARK_GRAY, linewidth=1)
    limit = np.repeat(ndtri(_BAND_QUANTILES[1]) / np.sqrt(n_pairs), 2)
    _plot_band(ax, np.add.outer(lags, [-0.5, 0.5]).ravel(), -limit, limit)
    ax.axhline(0, color=style.MEDIUM_GRAY, linewidth=0.8)
    style.set_integer_ticks(ax.xaxis, max_intervals=5)
    ax.set(xlabel="lag", ylabel="autocorrelation")
