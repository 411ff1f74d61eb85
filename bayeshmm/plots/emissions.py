"""The density or mass function of each state, over a histogram of the data.

B is the number of draws, P of evaluation points, T of steps and N of trellis states.
"""

from dataclasses import replace

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from bayeshmm.data import DataLike, Sequences
from bayeshmm.fit import Fit
from bayeshmm.plots import style
from bayeshmm.plots.plot_data import (
    ColumnSelection,
    ObservedSeries,
    compute_step_probabilities,
    select_series,
    thin_draws,
    unwrap_single_chain_fit,
)
from bayeshmm.plots.style import AxesArray, AxesLike
from bayeshmm.results import (
    DEFAULT_INTERVAL,
    FittedModel,
    Query,
    build_query,
    get_tail_probabilities,
)
from bayeshmm.state_mapping import decode_labels
from bayeshmm.types import Floats

_N_GRID_POINTS = 400
_MAX_BINS = 80
_MAX_DRAWS = 200
_N_SIMULATED_VALUES = 200_000
_MAX_SIMULATED_PATHS = 2000
_MAX_COUNTS_AS_BARS = 3
_MAX_COUNTS_WITH_MARKERS = 60


def plot_emissions(
    fit: Fit, data: DataLike = None, *, ax: AxesLike | None = None, columns: ColumnSelection = None
) -> Axes | AxesArray:
    """Plot each state's density or mass function, weighted by its occupancy, over a histogram.

    A posterior is shown as the mean curve with an 89% band, and a multivariate emission as its
    marginals. If a state's distribution varies from step to step, the curve is its average over
    the steps, estimated by simulation.

    Parameters
    ----------
    fit : Fit
        A fit of a single chain, or one process of a fit.
    data : array, Series, DataFrame or list of them, optional
        New data. By default, the fitted data.
    ax : matplotlib.axes.Axes or array of them, optional
        One per column. If there are fewer, the first is subdivided.
    columns : hashable or list, optional
        The names of the columns to show. By default all, if there are at most 8.

    Returns
    -------
    matplotlib.axes.Axes or ndarray of them
        An array if there are several columns.
    """
    fitted = unwrap_single_chain_fit(fit)
    query = build_query(fitted, data)
    all_series = select_series(query, columns)
    fitted = thin_draws(fitted, _MAX_DRAWS)
    probabilities, n_panels = compute_step_probabilities(fitted, query), len(all_series)

    horizontal = n_panels <= 3
    figsize = (3.5 + 3.5 * n_panels, 4) if horizontal else (8, 2 * n_panels)
    panels = style.create_panels(ax, [1] * n_panels, figsize, horizontal)
    for panel, series in zip(panels, all_series, strict=True):
        _plot_marginal(panel, fitted, query, series, probabilities)
    entries = [*style.build_state_entries(fitted.states), (Patch(color=style.LIGHT_GRAY), "data")]
    if any(panel.lines for panel in panels):
        total = Line2D([], [], color=style.DARK_GRAY, linestyle="--", linewidth=1)
        entries.append((total, "all states"))
    style.add_legend(panels[-1 if horizontal else 0], entries)
    return np.array(panels, dtype=object) if n_panels > 1 else panels[0]


def _plot_marginal(
    ax: Axes, fitted: FittedModel, query: Query, series: ObservedSeries, probabilities: Floats
) -> None:
    """Plot the histogram and the state curves of one series, for (T, N) state `probabilities`."""
    values, kind = query.observations.encoded.values[:, series.encoded_index], series.variable.kind
    ax.set_xlabel(series.label)
    ax.set_ylabel("density" if kind == "continuous" else "probability")
    is_observed = ~np.isnan(values)
    if not is_observed.any():
        return
    observed, occupancy = values[is_observed], is_observed @ probabilities / is_observed.sum()
    edges = _choose_bin_edges(series, observed)
    heights = np.histogram(observed, edges)[0] / len(observed) / np.diff(edges)
    ax.stairs(heights, edges, fill=True, color=style.LIGHT_GRAY, label="data")

    if (exact := _compute_densities(fitted, query, series, edges, observed)) is not None:
        x, curves = exact[0], exact[1] * occupancy
    else:
        x = (edges[1:] + edges[:-1]) / 2
        curves = _simulate_densities(fitted, query, series, edges)[None]
    curves = fitted.model.state_mapping.sum_by_state(curves)
    if kind == "symbol" or (kind == "count" and len(x) <= _MAX_COUNTS_AS_BARS):
        _plot_stacked_bars(ax, x, curves.mean(axis=0))
    else:
        _plot_curves(ax, x, curves, kind == "count" and len(x) <= _MAX_COUNTS_WITH_MARKERS)

    if kind == "symbol":
        style.set_tick_labels(ax.xaxis, series.variable.symbols)
        style.rotate_long_ticks(ax, series.variable.symbols)
    elif kind == "count":
        style.set_integer_ticks(ax.xaxis)
    if n_outliers := np.count_nonzero((observed < edges[0]) | (observed > edges[-1])):
        style.add_caption(ax, f"{n_outliers:,} outside the axis range")
    ax.set_ylim(bottom=0)


def _plot_stacked_bars(ax: Axes, x: Floats, masses: Floats) -> None:
    """Plot (P, K) `masses` as one bar per point, with one segment per state."""
    colors, width = style.get_state_colors(masses.shape[1]), min(18, 150 / len(x))
    for height, top, color in zip(masses.T, masses.cumsum(axis=1).T, colors, strict=True):
        ax.vlines(x, top - height, top, colors=[color], linewidth=width)


def _plot_curves(ax: Axes, x: Floats, curves: Floats, with_markers: bool) -> None:
    """Plot the mean and the band of (B, P, K) `curves` for each state, and their total."""
    colors = style.get_state_colors(curves.shape[2])
    for state_curves, color in zip(np.moveaxis(curves, 2, 0), colors, strict=True):
        (line,) = ax.plot(x, state_curves.mean(axis=0), color=color, linewidth=1.8)
        if with_markers:
            line.set(marker="o", markersize=3)
        if len(state_curves) > 1:
            band = np.quantile(state_curves, get_tail_probabilities(DEFAULT_INTERVAL), axis=0)
            ax.fill_between(x, *band, color=color, alpha=0.25, linewidth=0)
    ax.plot(x, curves.mean(axis=0).sum(axis=1), color=style.DARK_GRAY, linestyle="--", linewidth=1)


def _choose_bin_edges(series: ObservedSeries, observed: Floats) -> Floats:
    """Return histogram edges that exclude extreme outliers, which would compress the rest."""
    if series.variable.kind == "symbol":
        return np.arange(-0.5, len(series.variable.symbols), dtype=np.float64)
    low, high = np.quantile(observed, [0.005, 0.995], method="nearest")
    margin = high - low or np.inf
    low, high = max(observed.min(), low - margin), min(observed.max(), high + margin)
    n_bins = int(np.clip(1.5 * np.sqrt(len(observed)), 10, _MAX_BINS))
    if series.variable.kind == "count":
        width = np.ceil((high - low + 1) / max(n_bins, 40))
        return np.asarray(np.arange(low, high + width + 1, width) - 0.5)
    return np.histogram_bin_edges(observed, n_bins, (low, high))


def _compute_densities(
    fitted: FittedModel, query: Query, series: ObservedSeries, edges: Floats, observed: Floats
) -> tuple[Floats, Floats] | None:
    """Return (P,) points and the (B, P, N) densities or masses there, if the CDF gives them."""
    kind = series.variable.kind
    # Any value between two observed values is inside the support.
    low, high = max(edges[0], observed.min()), min(edges[-1], observed.max())
    points = np.linspace(low, high, _N_GRID_POINTS)
    if kind != "continuous":
        points = edges[1:] - 0.5 if kind == "symbol" else np.unique(points.round())
    elif low >= high:
        return None
    if (cdf := _compute_constant_cdf(fitted, query, series, points)) is None:
        return None
    below, at_or_below = cdf
    point_masses = at_or_below - below
    if kind != "continuous":
        return points, point_masses
    interval_masses = np.diff(at_or_below, axis=1)
    interval_masses += interval_masses < -0.5  # the CDF of an angle wraps around from 1 to 0
    x, densities = (points[1:] + points[:-1]) / 2, interval_masses / np.diff(points)[:, None]
    # A point mass at the minimum, such as at zero, is drawn as its contribution to the first bin.
    spike = point_masses[:, :1] / (edges[1] - edges[0])
    if spike.any():
        return np.append(low, x), np.concatenate([spike, densities], axis=1)
    return x, densities


def _compute_constant_cdf(
    fitted: FittedModel, query: Query, series: ObservedSeries, points: Floats
) -> Floats | None:
    """Return (2, B, P, N) P(Y < point) and P(Y <= point), or None if they vary between steps."""
    data, model, symbols = query.observations.data, fitted.model, series.variable.symbols
    # Evaluating each point twice, with different covariates and previous values, detects variation.
    repeated = np.concatenate([points, points[::-1]])
    rows = np.random.default_rng(0).integers(data.n_rows, size=len(repeated))
    cells = [data.get_column(index)[rows] for index in range(len(data.columns))]
    cells[series.data_index] = decode_labels(repeated.astype(int), symbols) if symbols else repeated
    grid = replace(
        Sequences.from_lengths(len(rows)),
        cells=tuple(cells),
        columns=data.columns,
        named=data.named,
    )
    try:
        cdf = model.compute_cdf(fitted.draws, model.encode_data(grid))
    except ValueError, NotImplementedError:  # there is no CDF, or the support depends on the step
        return None
    forward, backward = np.split(np.stack(cdf)[..., series.encoded_index], 2, axis=2)
    return forward if np.allclose(forward, backward[:, :, ::-1], rtol=0, atol=1e-9) else None


def _simulate_densities(
    fitted: FittedModel, query: Query, series: ObservedSeries, edges: Floats
) -> Floats:
    """Return (bins, N) densities, averaged over each state's steps and weighted by occupancy."""
    observations, model, rng = query.observations, fitted.model, np.random.default_rng(0)
    is_observed = ~np.isnan(observations.encoded.values[:, series.encoded_index])
    n_paths = min(_MAX_SIMULATED_PATHS, -(-_N_SIMULATED_VALUES // len(is_observed)))
    draws = fitted.sample_draws(n_paths, rng)
    paths = query.run_forward(draws).sample(rng.random((n_paths, 1, len(is_observed))))[:, 0]
    simulated = model.sample_observations(draws, paths, observations.data, rng)
    values = simulated[:, is_observed, series.encoded_index]
    state_edges = np.arange(model.state_mapping.n_trellis_states + 1)
    counts = np.histogram2d(values.ravel(), paths[:, is_observed].ravel(), (edges, state_edges))[0]
    return np.asarray(counts / values.size / np.diff(edges)[:, None])
