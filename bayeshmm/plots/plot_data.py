"""The data that plots extract from a fit, in the order of the trellis's steps.

T is the number of steps, N of trellis states and C of encoded columns.
"""

from collections.abc import Hashable
from dataclasses import dataclass, replace

import numpy as np
import xarray as xr

from bayeshmm.data.values import format_values
from bayeshmm.emissions import ObservedVariable
from bayeshmm.fit import Fit, get_fitted_model
from bayeshmm.model import Observations
from bayeshmm.parameters import Draws, select_draws
from bayeshmm.plots.style import format_label
from bayeshmm.results import FittedModel, Query
from bayeshmm.trellis.batch import ViterbiTables
from bayeshmm.types import Floats

type ColumnSelection = Hashable | list[Hashable]

MAX_PANELS = 8
# The number of trellis cells, summed over draws, that takes about a second.
_MAX_TRELLIS_CELLS = 100_000_000
_MIN_DRAWS = 25


def unwrap_fit(fit: Fit) -> FittedModel:
    """Return the `FittedModel` of the argument `fit`, after checking its type."""
    if not isinstance(fit, Fit):
        raise TypeError(f"fit must be a Fit, as from sample or fit_ml, got {fit!r:.80}")
    return get_fitted_model(fit)


def unwrap_single_chain_fit(fit: Fit) -> FittedModel:
    """Return `unwrap_fit(fit)`, for a plot that needs exactly one state per step."""
    fitted = unwrap_fit(fit)
    if (mapping := fitted.model.state_mapping).extra_axes:
        raise ValueError(
            f"this plot shows one chain, and the fit has {mapping.n_processes} processes; pass one "
            f"of them, as fit.process({mapping.processes[0]!r})"
        )
    return fitted


def thin_draws(fitted: FittedModel, max_draws: int) -> FittedModel:
    """Return `fitted` with at most `max_draws` draws, evenly spaced over all chains."""
    if fitted.n_draws <= max_draws:
        return fitted
    draws = select_draws(fitted.draws, np.arange(max_draws) * fitted.n_draws // max_draws)
    return replace(fitted, result=replace(fitted.result, draws=draws, n_chains=1, sample_stats={}))


def thin_to_budget(fitted: FittedModel, query: Query, n_passes: int = 1) -> FittedModel:
    """Thin the draws so that `n_passes` trellis passes per draw take about a second in total."""
    max_draws = _MAX_TRELLIS_CELLS // (n_passes * query.observations.trellis_size)
    return thin_draws(fitted, max(_MIN_DRAWS, max_draws))


def compute_step_probabilities(fitted: FittedModel, query: Query, kind: str = "smoothed") -> Floats:
    """Return (T, N) probabilities. Unlike `Fit.state_probabilities`, T includes missing times."""

    def sum_over_draws(draws: Draws) -> Floats:
        forward = query.run_forward(draws)
        return np.asarray((forward.smooth() if kind == "smoothed" else forward.filter()).sum(0))

    return query.average_batches(sum_over_draws, thin_to_budget(fitted, query).draws)


def run_viterbi(fitted: FittedModel, query: Query, backpointers: bool = False) -> ViterbiTables:
    """Return the Viterbi tables at the point estimate."""
    trellis = query.build_trellis(fitted.point)
    tables = trellis.viterbi(backpointers)
    trellis.check_possible(tables.log_prob, query.observations.data.describe_step)
    return tables


@dataclass(frozen=True)
class ObservedSeries:
    """One column of the encoded observations, which a plot shows in one panel."""

    name: Hashable
    encoded_index: int  # among the C encoded columns
    data_index: int  # among the columns of the user's data
    variable: ObservedVariable

    @property
    def label(self) -> str:
        name = self.name
        return format_label(name if isinstance(name, str) else f"{self.variable.name}[{name}]")

    def select_values(self, result: xr.Dataset | xr.DataArray) -> np.ndarray:
        """Return this column of a labeled result, such as a forecast."""
        array = result[self.variable.name] if isinstance(result, xr.Dataset) else result
        if self.variable.axis is None:
            return array.to_numpy()
        return array.to_numpy()[..., self.encoded_index - self.variable.columns.start]


def select_series(query: Query, columns: ColumnSelection) -> list[ObservedSeries]:
    """Return the series that the argument `columns` names, or all of them if it is None."""
    all_series = [
        _build_series(query.observations, name, encoded_index, variable)
        for variable in query.model.variables
        for encoded_index, name in enumerate(
            variable.axis[1] if variable.axis else [variable.name], variable.columns.start
        )
    ]
    by_name = {series.name: series for series in all_series}
    if columns is None:
        if len(all_series) > MAX_PANELS:
            raise ValueError(
                f"{len(all_series)} columns are too many for one figure; choose some with "
                f"columns=, from {format_values(tuple(by_name))}"
            )
        return all_series
    names = list(columns) if isinstance(columns, list | tuple) else [columns]
    for name in names or [columns]:
        if not isinstance(name, Hashable) or name not in by_name:
            raise ValueError(
                f"columns has {name!r}, but the model has {format_values(tuple(by_name))}"
            )
    return [by_name[name] for name in names]


def _build_series(
    observations: Observations, name: Hashable, encoded_index: int, variable: ObservedVariable
) -> ObservedSeries:
    """Match an encoded column to a data column: by name, or by value if the model renamed it."""
    data_names = observations.data.columns
    if len(data_names) == 1:
        data_index = 0
    elif name in data_names and (variable.axis is not None or name != "y"):
        data_index = data_names.index(name)
    else:
        matches = (
            index
            for index in range(len(data_names))
            if _has_same_values(observations, index, encoded_index, variable)
        )
        data_index = next(matches, encoded_index)
    if isinstance(data_names[data_index], str):
        name = data_names[data_index]
    return ObservedSeries(name, encoded_index, data_index, variable)


def _has_same_values(
    observations: Observations, data_index: int, encoded_index: int, variable: ObservedVariable
) -> bool:
    data, encoded = observations.data, observations.encoded.values[:, encoded_index]
    column = data.select_columns([data.columns[data_index]])
    try:
        if variable.kind == "symbol":
            codes = column.encode_symbols(variable.symbols)[0]
            return np.array_equal(codes, np.nan_to_num(encoded, nan=-1))
        return np.array_equal(column.to_numbers()[:, 0], encoded, equal_nan=True)
    except TypeError, ValueError:
        return False
