"""Plots of the transition probabilities: as a matrix, and as functions of a covariate."""

from collections.abc import Hashable, Mapping

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, PowerNorm
from numpy.typing import ArrayLike, NDArray

from bayeshmm.fit import Fit
from bayeshmm.plots import style
from bayeshmm.plots.plot_data import unwrap_fit, unwrap_single_chain_fit
from bayeshmm.plots.style import AxesArray, AxesLike, format_probability
from bayeshmm.results import (
    DEFAULT_INTERVAL,
    FittedModel,
    build_row_index,
    build_summary,
    compute_predictive_transition,
    compute_transition_curves,
    compute_transition_intervals,
    get_reference_covariates,
    get_tail_probabilities,
    get_varying_chain,
)
from bayeshmm.types import Booleans, Floats

type CovariateValues = Mapping[Hashable, object]

_COLORMAP = LinearSegmentedColormap.from_list("probability", ["#ffffff", style.SLATE])
_COLORBAR_TICKS = [0, 0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 1]
_MAX_STATES_WITH_INTERVAL_TEXT = 6
_MAX_STATES_WITH_TEXT = 12
_MAX_STATES_WITH_INTERVAL_BARS = 30
_MAX_STATES_WITH_CURVES = 6
_MAX_CATEGORY_TICKS = 12


def plot_transition(
    fit: Fit,
    *,
    ax: Axes | None = None,
    interval: float = DEFAULT_INTERVAL,
    covariates: CovariateValues | None = None,
) -> Axes:
    """Plot the transition matrix as a heat map, with each entry's interval from `Fit.summary`.

    The bar in a cell shows the interval, on a scale from 0 at the left to 1 at the right.

    Parameters
    ----------
    fit : Fit
        A fit of a single chain, or one process of a fit.
    ax : matplotlib.axes.Axes, optional
    interval : float, default 0.89
        The probability of a posterior's intervals, or the confidence level of a point estimate's.
    covariates : dict, optional
        The value of each covariate of the transitions, with the defaults of
        `Fit.transition_curves`.

    Returns
    -------
    matplotlib.axes.Axes
    """
    fitted = unwrap_single_chain_fit(fit)
    get_tail_probabilities(interval)  # validates `interval`, even if no interval is shown
    n_states = len(fitted.states)
    lower, upper = _compute_interval_bounds(fitted, interval, covariates)
    size = float(np.clip(2.2 + 0.85 * n_states, 4, 8))
    ax = style.create_panel(ax, (size + 1, size))
    matrix = compute_mean_matrix(fitted, covariates)
    add_covariate_title(ax, fitted, covariates)

    # Without text in the cells, a linear color scale would hide the small off-diagonal entries.
    has_text = n_states <= _MAX_STATES_WITH_TEXT
    exponent = 1 if has_text else 0.5
    image = ax.imshow(matrix, cmap=_COLORMAP, norm=PowerNorm(exponent, 0, 1))
    foreground = np.where(matrix**exponent > 0.6, "white", style.DARK_GRAY)
    if (upper > lower).any():
        _plot_interval_bars(ax, lower, upper, foreground)
        style.add_caption(ax, f"with {100 * interval:g}% intervals")
    if has_text:
        _annotate_cells(ax, matrix, lower, upper, foreground)
    else:
        ax.figure.colorbar(image, ax=ax, shrink=0.6, label="probability", ticks=_COLORBAR_TICKS)
    _format_matrix_axes(ax, fitted.states)
    style.rotate_long_ticks(ax, fitted.states, int(9 * size))
    return ax


def compute_mean_matrix(fitted: FittedModel, covariates: CovariateValues | None) -> Floats:
    """Return the mean (K, K) matrix, with omitted covariates at their reference values."""
    values = get_reference_covariates(fitted, covariates)
    return np.asarray(compute_predictive_transition(fitted, covariates=values).to_numpy())


def add_covariate_title(ax: Axes, fitted: FittedModel, covariates: CovariateValues | None) -> None:
    """Add a title with the covariate values of `compute_mean_matrix`, if it depends on any."""
    values = get_reference_covariates(fitted, covariates)
    if values and get_varying_chain(fitted.model) is not None:
        text = ", ".join(
            f"{name} = {value:.4g}" if isinstance(value, float) else f"{name} = {value}"
            for name, value in values.items()
        )
        ax.set_title(style.format_label(f"at {text}", 40), loc="left", fontsize="small")


def _compute_interval_bounds(
    fitted: FittedModel, interval: float, covariates: CovariateValues | None
) -> Floats:
    """Return the (2, K, K) lower and upper bounds, with NaN for entries that have no interval."""
    n_states = len(fitted.states)
    bounds = np.full((2, n_states, n_states), np.nan)
    if n_states > _MAX_STATES_WITH_INTERVAL_BARS:
        return bounds
    if get_varying_chain(fitted.model) is not None:
        values = get_reference_covariates(fitted, covariates)
        return compute_transition_intervals(fitted, values, interval)[0][1:, 0]
    matrix = fitted.model.parameters.get("transition")
    if fitted.estimate == "known" or matrix is None or matrix.value.shape != bounds.shape[1:]:
        return bounds
    summary = build_summary(fitted, interval).reindex(columns=["lower", "upper"])
    rows = summary[summary.index.isin(build_row_index([matrix]))]
    if len(rows):  # the summary omits a fixed matrix, and structural zeros
        bounds[:, matrix.constraint.nonzero_mask] = rows.to_numpy(dtype=np.float64).T
    return bounds


def _plot_interval_bars(
    ax: Axes, lower: Floats, upper: Floats, foreground: NDArray[np.str_]
) -> None:
    rows, columns = np.nonzero(upper > lower)
    y, left, width = rows + 0.33, columns - 0.4, 0.8
    colors = foreground[rows, columns].tolist()
    ax.hlines(y, left, left + width, colors=colors, linewidth=0.6, alpha=0.35)
    start, stop = left + width * lower[rows, columns], left + width * upper[rows, columns]
    linewidth = 3 if len(lower) <= _MAX_STATES_WITH_TEXT else 2
    ax.hlines(y, start, stop, colors=colors, linewidth=linewidth, label="interval")


def _annotate_cells(
    ax: Axes, matrix: Floats, lower: Floats, upper: Floats, foreground: NDArray[np.str_]
) -> None:
    has_interval_text = len(matrix) <= _MAX_STATES_WITH_INTERVAL_TEXT
    for (row, column), probability in np.ndenumerate(matrix):
        lines = [(-0.08, format_probability(probability), 12 if has_interval_text else 8)]
        low, high = float(lower[row, column]), float(upper[row, column])
        if has_interval_text and high > low:
            text = f"{format_probability(low)} to {format_probability(high)}"
            lines.append((0.17, text, 8 if len(matrix) <= 4 else 7))
        for offset, text, size in lines:
            color = foreground[row, column]
            ax.text(column, row + offset, text, size=size, ha="center", va="center", color=color)


def _format_matrix_axes(ax: Axes, states: tuple[Hashable, ...]) -> None:
    """Add the cell borders, and the name and color of each state along both axes."""
    n_states = len(states)
    edges = np.arange(n_states + 1) - 0.5
    if n_states <= _MAX_STATES_WITH_INTERVAL_BARS:
        for plot_lines in (ax.hlines, ax.vlines):
            plot_lines(edges, edges[0], edges[-1], colors=style.LIGHT_GRAY, linewidth=0.6)
    colors = list(style.get_state_colors(n_states))
    for plot_lines, border in ((ax.hlines, edges[-1]), (ax.vlines, edges[0])):
        positions = np.full(n_states, border)
        plot_lines(positions, edges[:-1], edges[1:], colors=colors, linewidth=5, clip_on=False)
    ax.set(xlim=(edges[0], edges[-1]), ylim=(edges[-1], edges[0]), xlabel="to", ylabel="from")
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0, pad=7)
    for axis in (ax.xaxis, ax.yaxis):
        style.set_tick_labels(axis, states)


def plot_transition_curves(
    fit: Fit,
    covariate: Hashable,
    values: ArrayLike | None = None,
    *,
    covariates: CovariateValues | None = None,
    interval: float = DEFAULT_INTERVAL,
    ax: AxesLike | None = None,
) -> AxesArray:
    """Plot the transition and stationary probabilities against one covariate.

    Each curve has the color of its target state. A categorical covariate has dots instead.

    Parameters
    ----------
    fit : Fit
        A fit with at most 6 states, whose transitions depend on `covariate`.
    covariate, values, covariates, interval
        As for `Fit.transition_curves`.
    ax : matplotlib.axes.Axes or array of them, optional
        One per panel. If there are fewer, the first is subdivided.

    Returns
    -------
    ndarray of matplotlib.axes.Axes
        One for the transitions out of each state that can be left, followed by one for the
        stationary distribution if that is unique.
    """
    fitted = unwrap_fit(fit)
    if (n_states := len(fitted.states)) > _MAX_STATES_WITH_CURVES:
        raise ValueError(
            f"this plot shows at most {_MAX_STATES_WITH_CURVES} states, but the fit has "
            f"{n_states}; use transition_curves"
        )
    curves = compute_transition_curves(
        fitted, covariate, values, covariates=covariates, interval=interval
    )
    grid = curves[curves["transition"].dims[0]]
    is_numeric = grid.dtype.kind == "f" or (values is not None and grid.dtype.kind in "iu")
    curves = curves.sortby(grid) if is_numeric else curves
    can_switch = curves["transition"].to_numpy().any(axis=0) & ~np.eye(n_states, dtype=np.bool_)
    sources, has_stationary = np.flatnonzero(can_switch.any(axis=1)), "stationary" in curves

    n_panels = len(sources) + has_stationary
    panels = style.create_panels(ax, [1] * n_panels, (1.2 + 3 * n_panels, 3.4), horizontal=True)
    for panel, source in zip(panels, sources, strict=False):
        row = curves.isel(from_state=source)
        _plot_state_curves(panel, row, "transition", can_switch[source], is_numeric)
        panel.set_ylabel(f"P(transition) from {style.format_label(fitted.states[source])}")
    if has_stationary:
        all_states = np.ones(n_states, dtype=np.bool_)
        _plot_state_curves(panels[-1], curves, "stationary", all_states, is_numeric)
        panels[-1].set_ylabel("stationary probability")
    for panel in panels:
        panel.set_xlabel(style.format_label(covariate))
    if curves["transition_lower"].notnull().any():
        style.add_caption(panels[-1], f"with {100 * interval:g}% intervals")
    style.add_legend(panels[-1], style.build_state_entries(fitted.states), "to")
    return np.array(panels, dtype=object)


def _plot_state_curves(
    ax: Axes, curves: xr.Dataset, variable: str, state_mask: Booleans, is_numeric: bool
) -> None:
    """Plot `variable` for each state in `state_mask`: as a curve, or as one dot per category."""
    estimate, lower, upper = (
        curves[variable + suffix].to_numpy() for suffix in ("", "_lower", "_upper")
    )
    grid = curves[curves[variable].dims[0]].to_numpy()
    colors, states = style.get_state_colors(len(state_mask)), np.flatnonzero(state_mask)
    for index, state in enumerate(states):
        color, bounds = colors[state], (lower[:, state], upper[:, state])
        if is_numeric:
            ax.plot(grid, estimate[:, state], color=color)
            ax.fill_between(grid, *bounds, color=color, alpha=0.25, linewidth=0)
        else:
            x = np.arange(len(grid)) + 0.5 * (index + 0.5) / len(states) - 0.25
            ax.plot(x, estimate[:, state], "o", color=color, markersize=4)
            ax.vlines(x, *bounds, color=color)
    if not is_numeric:
        style.set_tick_labels(ax.xaxis, list(grid), _MAX_CATEGORY_TICKS)
        style.rotate_long_ticks(ax, grid[:_MAX_CATEGORY_TICKS], max_characters=24)
    ax.set_ylim(0, min(ax.get_ylim()[1], 1.02))
