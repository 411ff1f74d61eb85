"""A forest plot of the parameter estimates of several fits."""

from collections.abc import Iterable, Mapping
from itertools import cycle, product
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.lines import Line2D

from bayeshmm.comparison import compare_estimates, label_fits
from bayeshmm.fit import Fit, get_fitted_model
from bayeshmm.parameters import STATE_DIMS, Parameter
from bayeshmm.plots import style
from bayeshmm.plots.plot_data import MAX_PANELS
from bayeshmm.plots.style import AxesArray, AxesLike
from bayeshmm.results import DEFAULT_INTERVAL, build_row_index
from bayeshmm.validation import validate_choice, validate_labels

_MARKERS = "xD^sv*P"
_MAX_ROWS = 25


class _FitColumns(NamedTuple):
    """How one fit appears in the table of `compare_estimates`, and its marker."""

    label: str
    has_interval: bool
    marker: str

    @property
    def estimate_column(self) -> str:
        return f"{self.label} mean" if self.has_interval else self.label


def plot_estimates(
    *fits: Fit,
    ax: AxesLike | None = None,
    parameters: str | Iterable[str] | None = None,
    interval: float = DEFAULT_INTERVAL,
    **named: Fit,
) -> Axes | AxesArray:
    """Plot the table of `compare_estimates`, with one panel per parameter and one marker per fit.

    Parameters
    ----------
    *fits : Fit
        For example the ML estimate, the MAP estimate and the posterior. Each is labeled by its
        kind of estimate.
    ax : matplotlib.axes.Axes or array of them, optional
        One per parameter. If there are fewer, the first is subdivided.
    parameters : str or list of str, optional
        The parameters to show. By default all estimated ones, if there are at most 8. A panel
        shows up to 25 entries, which for a larger transition matrix are on the diagonal.
    interval : float, default 0.89
        The probability of a posterior's intervals.
    **named : Fit
        More fits, each labeled by its keyword.

    Returns
    -------
    matplotlib.axes.Axes or ndarray of them
        An array if there are several parameters.
    """
    table = compare_estimates(*fits, interval=interval, **named)
    models = [get_fitted_model(fit).model for fit in (*fits, *named.values())]
    by_name = {name: p for model in models for name, p in model.parameters.items()}
    n_rows = {name: build_row_index([p]).isin(table.index).sum() for name, p in by_name.items()}
    names = _select_parameters(parameters, tuple(name for name in by_name if n_rows[name]))

    heights = [min(n_rows[name], _MAX_ROWS) + 0.5 for name in names]
    figure_height = min(16, 0.6 * len(names) + 0.36 * sum(heights) + 0.3)
    panels = style.create_panels(ax, heights, (8, figure_height))
    fit_columns = _assign_markers(label_fits(fits, named))
    for panel, name in zip(panels, names, strict=True):
        _plot_parameter(panel, table, fit_columns, by_name[name], len(models[0].states))
    style.add_legend(panels[0], [_build_legend_entry(fit, interval) for fit in fit_columns])
    return np.array(panels, dtype=object) if len(panels) > 1 else panels[0]


def _select_parameters(
    parameters: str | Iterable[str] | None, available: tuple[str, ...]
) -> tuple[str, ...]:
    """Return the names that the argument `parameters` selects."""
    if parameters is None:
        if len(available) > MAX_PANELS:
            raise ValueError(
                f"{len(available)} parameters are too many for one figure; choose some with "
                f"parameters=, from {list(available)}"
            )
        return available
    names = validate_labels(
        "parameters", [parameters] if isinstance(parameters, str) else parameters
    )
    for name in names:
        validate_choice("parameters", name, available)
    return tuple(map(str, names))


def _assign_markers(fits: Mapping[str, Fit]) -> list[_FitColumns]:
    """Return the columns and marker of each labeled fit. The first posterior gets a dot."""
    posteriors = [label for label, fit in fits.items() if fit.estimate == "posterior"]
    return [
        _FitColumns(label, label in posteriors, "o" if label in posteriors[:1] else marker)
        for label, marker in zip(fits, cycle(_MARKERS))
    ]


def _build_legend_entry(fit: _FitColumns, interval: float) -> style.LegendEntry:
    handle = Line2D([], [], color=style.DARK_GRAY, marker=fit.marker, markersize=5)
    handle.set_linestyle("-" if fit.has_interval else "")
    return handle, f"{fit.label}, {100 * interval:g}%" if fit.has_interval else fit.label


def _plot_parameter(
    ax: Axes, table: pd.DataFrame, fits: list[_FitColumns], parameter: Parameter, n_states: int
) -> None:
    """Plot one row per entry of `parameter`, in the color of the entry's first state."""
    row_names, shape = build_row_index([parameter]), parameter.value.shape
    entries = np.flatnonzero(row_names.isin(table.index))
    state_axes = [axis for axis, dim in enumerate(parameter.dims) if dim in STATE_DIMS]
    if (n_entries := len(entries)) > _MAX_ROWS:
        diagonal = entries[entries % (n_states + 1) == 0]
        use_diagonal = len(state_axes) == len(shape) == 2 and len(diagonal)
        entries = (diagonal if use_diagonal else entries)[:_MAX_ROWS]
        style.add_caption(ax, f"{len(entries)} of {n_entries:,} entries")
    if state_axes:
        colors = style.get_state_colors(n_states)[np.unravel_index(entries, shape)[state_axes[0]]]
    else:
        colors = to_rgba_array([style.DARK_GRAY] * len(entries))

    rows, spacing = table.loc[row_names[entries]], min(0.2, 0.7 / len(fits))
    for index, fit in enumerate(fits):
        y = np.arange(len(rows)) + (index - (len(fits) - 1) / 2) * spacing
        if fit.has_interval:
            lower, upper = rows[f"{fit.label} lower"], rows[f"{fit.label} upper"]
            ax.hlines(y, lower, upper, colors=list(colors), linewidth=2)
        column = fit.estimate_column
        ax.scatter(rows[column], y, 26, colors, marker=fit.marker, zorder=3, label=column)

    separator = " → " if parameter.dims == ("from_state", "to_state") else ", "
    labels = [separator.join(map(str, entry)) for entry in product(*parameter.axes.values())]
    style.set_tick_labels(ax.yaxis, [labels[entry] for entry in entries])
    ax.set(ylim=(len(rows) - 0.5, -0.5), xlabel=style.format_label(parameter.name))
    ax.set_yticks(np.arange(1, len(rows)) - 0.5, minor=True)
    ax.tick_params(axis="y", which="both", length=0)
    ax.grid(axis="y", which="minor", color="0.92")
