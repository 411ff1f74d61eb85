"""Plots of the observations over time, above the state probabilities: decoded and forecast."""

from collections.abc import Hashable
from itertools import product

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from bayeshmm.data import DataLike
from bayeshmm.data.times import STEPS_AHEAD
from bayeshmm.fit import Fit
from bayeshmm.plots import style
from bayeshmm.plots.plot_data import (
    ColumnSelection,
    ObservedSeries,
    compute_step_probabilities,
    run_viterbi,
    select_series,
    thin_to_budget,
    unwrap_fit,
)
from bayeshmm.plots.style import AxesArray, AxesLike
from bayeshmm.plots.time_axis import TimeAxis, select_steps
from bayeshmm.results import DEFAULT_INTERVAL, Forecast, build_query, get_tail_probabilities
from bayeshmm.state_mapping import StateMapping, build_label_index
from bayeshmm.types import Floats, Seed
from bayeshmm.validation import validate_choice, validate_count

_OUTER_BAND_ALPHA = 0.18
_INNER_BAND_ALPHA = 0.3


def plot_states(
    fit: Fit,
    data: DataLike = None,
    *,
    ax: AxesLike | None = None,
    kind: str = "smoothed",
    sequence: Hashable = None,
    steps: slice | None = None,
    columns: ColumnSelection = None,
    known_states: DataLike = None,
    continues: bool = False,
) -> AxesArray:
    """Plot the observations, shaded by their Viterbi path, above the state probabilities.

    A model with several processes has one probability panel per process, and no shading.

    Parameters
    ----------
    fit : Fit
    data : array, Series, DataFrame or list of them, optional
        New data. By default, the fitted data.
    ax : matplotlib.axes.Axes or array of them, optional
        One per column, and one for the probabilities. If there are fewer, the first is subdivided.
    kind : {"smoothed", "filtered"}, default "smoothed"
        Condition the probabilities on all steps, or on the steps up to each time.
    sequence : hashable, optional
        The name of the only sequence to show. By default, all are shown one after another.
    steps : slice, optional
        The indices of the steps to show. Decoding still uses all the data.
    columns : hashable or list, optional
        The names of the columns to show. By default all, if there are at most 8.
    known_states, continues
        As for `Fit.viterbi`.

    Returns
    -------
    ndarray of matplotlib.axes.Axes
        One per column, followed by those of the probabilities.
    """
    fitted = unwrap_fit(fit)
    validate_choice("kind", kind, ("smoothed", "filtered"))
    query, mapping = build_query(fitted, data, known_states, continues), fitted.model.state_mapping
    all_series = select_series(query, columns)
    window = select_steps(query.observations.data, sequence, steps)
    time_axis = TimeAxis.from_sequences(query.observations.data, window)
    path = mapping.map_paths(run_viterbi(fitted, query).paths[0, window])
    probabilities = mapping.sum_by_state(compute_step_probabilities(fitted, query, kind)[window])

    panels = _create_stacked_panels(ax, len(all_series), mapping)
    for series, panel in zip(all_series, panels, strict=False):
        if path.ndim == 1:
            fractions = time_axis.compute_bin_fractions(path, len(fitted.states))
            time_axis.plot_stack(panel, fractions, alpha=0.35)
        _plot_series(panel, time_axis, series, query.observations.encoded.values[window])
    _plot_probabilities(panels[len(all_series) :], time_axis, probabilities, mapping, kind)
    time_axis.configure_panels(panels)
    if (bin_size := len(path) / (len(time_axis.bin_bounds) - 1)) > 1:
        style.add_caption(panels[-1], f"averaged over about {bin_size:,.0f} steps at a time")
    style.add_legend(panels[0], style.build_state_entries(fitted.states), "state")
    return np.array(panels, dtype=object)


def plot_forecast(
    fit: Fit,
    data: DataLike = None,
    *,
    ax: AxesLike | None = None,
    steps: int = 10,
    history: int | None = None,
    interval: float = DEFAULT_INTERVAL,
    sequence: Hashable = None,
    columns: ColumnSelection = None,
    seed: Seed = 0,
    draws: int | None = 2000,
    known_states: DataLike = None,
    continues: bool = False,
    covariates: DataLike = None,
) -> AxesArray:
    """Plot the end of a sequence and a fan chart of its forecast, above the state probabilities.

    A column of symbols has a dot for each possible value, whose area is its probability.

    Parameters
    ----------
    fit : Fit
    data : array, Series, DataFrame or list of them, optional
        The data to forecast from. By default, the fitted data.
    ax : matplotlib.axes.Axes or array of them, optional
        One per column, and one for the probabilities. If there are fewer, the first is subdivided.
    steps : int, default 10
        The forecast horizon.
    history : int, optional
        The number of past steps to show. By default 4 times `steps`, and at least 40.
    interval : float, default 0.89
        The probability of the outer band. That of the inner band is 50%.
    sequence : hashable, optional
        The name of the sequence to show. By default, the first.
    columns : hashable or list, optional
        The names of the columns to show. By default all, if there are at most 8.
    seed : int or numpy.random.Generator, default 0
    draws : int, default 2000
        The number of simulated futures.
    known_states, continues, covariates
        As for `Fit.forecast`.

    Returns
    -------
    ndarray of matplotlib.axes.Axes
        One per column, followed by those of the probabilities.
    """
    fitted = unwrap_fit(fit)
    get_tail_probabilities(interval)  # validates `interval` before the expensive work
    steps = validate_count("steps", steps)
    history = max(40, 4 * steps) if history is None else validate_count("history", history)
    query, mapping = build_query(fitted, data, known_states, continues), fitted.model.state_mapping
    past, all_series = query.observations.data, select_series(query, columns)
    sequence = past.names[0] if sequence is None else sequence
    window = select_steps(past, sequence, slice(-history, None))
    forecast = Fit(thin_to_budget(fitted, query)).forecast(
        data,
        steps=steps,
        draws=draws,
        interval=interval,
        seed=seed,
        known_states=known_states,
        continues=continues,
        covariates=covariates,
    )
    sequence_index = list(past.names).index(sequence)
    future = slice(sequence_index * steps, (sequence_index + 1) * steps)
    future_probabilities = forecast.state_probabilities[future]
    past_probabilities = mapping.sum_by_state(compute_step_probabilities(fitted, query)[window])
    probabilities = np.vstack([past_probabilities, future_probabilities.to_numpy()])
    time_axis = TimeAxis(_join_times(past.step_times[window], future_probabilities["time"]))
    past_values = query.observations.encoded.values[window]
    values = np.pad(past_values, ((0, steps), (0, 0)), constant_values=np.nan)

    panels = _create_stacked_panels(ax, len(all_series), mapping)
    for series, panel in zip(all_series, panels, strict=False):
        _plot_series(panel, time_axis, series, values)
        plot_future = _plot_symbol_forecast if series.variable.kind == "symbol" else _plot_fan_chart
        plot_future(panel, time_axis.x[-steps:], series, forecast, future)
    _plot_probabilities(panels[len(all_series) :], time_axis, probabilities, mapping, "state")
    boundary = (time_axis.x[-steps - 1] + time_axis.x[-steps]) / 2
    for panel in panels:
        panel.axvline(boundary, color=style.DARK_GRAY, linestyle=":", linewidth=1)
    time_axis.configure_panels(panels)
    if past.n_sequences > 1:
        style.add_caption(panels[0], f"sequence {style.format_label(sequence)}")
    entries = style.build_state_entries(fitted.states)
    if any(series.variable.kind != "symbol" for series in all_series):
        entries += _build_fan_chart_entries(interval)
    style.add_legend(panels[0], entries)
    return np.array(panels, dtype=object)


def _list_probability_panels(mapping: StateMapping) -> list[tuple[Hashable, ...]]:
    """Return the labels along the extra axes of each probability panel; `[()]` without any."""
    return list(product(*mapping.extra_axes.values()))


def _create_stacked_panels(ax: AxesLike | None, n_series: int, mapping: StateMapping) -> list[Axes]:
    """Return one panel per series, followed by the probability panels."""
    n_stacks = len(_list_probability_panels(mapping))
    sizes = [2.0] * n_series + [1.0 if n_stacks == 1 else 0.5] * n_stacks
    return style.create_panels(ax, sizes, (10, 2.8 + 1.6 * n_series + 0.35 * (n_stacks - 1)))


def _plot_series(ax: Axes, time_axis: TimeAxis, series: ObservedSeries, values: Floats) -> None:
    """Plot the column of the (T, C) `values` that belongs to `series`."""
    ax.set_ylabel(series.label)
    if series.variable.kind == "symbol":
        time_axis.plot_symbols(ax, values[:, series.encoded_index], series.variable.symbols)
    else:
        time_axis.plot_line(ax, values[:, series.encoded_index])


def _plot_probabilities(
    panels: list[Axes], time_axis: TimeAxis, probabilities: Floats, mapping: StateMapping, kind: str
) -> None:
    """Plot (T, *extra axes, K) `probabilities` as one stacked area chart per panel."""
    by_panel = np.moveaxis(probabilities.reshape(len(probabilities), len(panels), -1), 1, 0)
    for ax, values, labels in zip(panels, by_panel, _list_probability_panels(mapping), strict=True):
        time_axis.plot_stack(ax, time_axis.average_bins(values))
        ax.set(ylim=(0, 1), yticks=[] if labels else [0, 0.5, 1])
        if labels:
            label = style.format_label(", ".join(map(str, labels)), 14)
            ax.set_ylabel(label, rotation=0, ha="right", va="center")
        else:
            ax.set_ylabel(f"{kind}\nprobability")
    if mapping.extra_axes:  # the y labels name the panels, so the quantity goes in a caption
        style.add_caption(panels[0], f"{kind} probability")


def _join_times(past: pd.Index, future_times: xr.DataArray) -> pd.Index:
    """Return the past and future times, or steps from the end if the two are not comparable."""
    future = future_times.to_index()
    is_relative = future_times.attrs.get("long_name") == STEPS_AHEAD
    if not is_relative and past.dtype.kind == future.dtype.kind and future[0] > past[-1]:
        return past.append(future).rename(past.name)
    return pd.RangeIndex(1 - len(past), len(future) + 1, name=STEPS_AHEAD)


def _plot_symbol_forecast(
    ax: Axes, x: Floats, series: ObservedSeries, forecast: Forecast, future: slice
) -> None:
    draws = series.select_values(forecast.draws)[:, future]
    # Each symbol is kept in an array of length 1, because NumPy would unpack a bare tuple.
    symbols = build_label_index(series.variable.symbols).to_numpy()[:, None]
    frequencies = np.array([(draws == symbol).mean(axis=0) for symbol in symbols])
    codes, steps = np.nonzero(frequencies)
    ax.scatter(x[steps], codes, 60 * frequencies[codes, steps], style.SLATE, linewidths=0)


def _plot_fan_chart(
    ax: Axes, x: Floats, series: ObservedSeries, forecast: Forecast, future: slice
) -> None:
    draws = series.select_values(forecast.draws)[:, future]
    mean, lower, upper = (
        series.select_values(statistic)[future]
        for statistic in (forecast.mean, forecast.lower, forecast.upper)
    )
    if series.variable.circular:
        draws = mean + (draws - mean + np.pi) % (2 * np.pi) - np.pi
    bands = [(lower, upper, _OUTER_BAND_ALPHA)]
    if forecast.interval > 0.5:
        quartiles = np.quantile(draws, [0.25, 0.75], axis=0, method="inverted_cdf")
        bands.append((quartiles[0], quartiles[1], _INNER_BAND_ALPHA))
    for bottom, top, alpha in bands:
        if len(x) > 1:
            ax.fill_between(x, bottom, top, color=style.SLATE, alpha=alpha, linewidth=0)
        else:
            ax.vlines(x, bottom, top, color=style.SLATE, alpha=alpha, linewidth=8)
    marker = "o" if len(x) == 1 else ""
    ax.plot(x, mean, color=style.SLATE, linewidth=2, marker=marker, label="mean")


def _build_fan_chart_entries(interval: float) -> list[style.LegendEntry]:
    entries: list[style.LegendEntry] = [(Line2D([], [], color=style.SLATE, linewidth=2), "mean")]
    if interval > 0.5:
        overlap_alpha = _INNER_BAND_ALPHA + _OUTER_BAND_ALPHA
        entries.append((Patch(color=style.SLATE, alpha=overlap_alpha, linewidth=0), "50%"))
    outer_band = Patch(color=style.SLATE, alpha=_OUTER_BAND_ALPHA, linewidth=0)
    return [*entries, (outer_band, f"{100 * interval:g}%")]
