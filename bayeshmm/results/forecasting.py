"""Forecasts of the states and observations after the end of the data."""

from dataclasses import dataclass, replace
from itertools import product
from typing import Literal

import numpy as np
import pandas as pd
import xarray as xr

from bayeshmm import parallel
from bayeshmm.data import DataLike, Sequences
from bayeshmm.data.times import STEPS_AHEAD
from bayeshmm.emissions import ObservedVariable
from bayeshmm.parameters import Circle, Draws, select_draws
from bayeshmm.results.covariates import attach_future_covariates
from bayeshmm.results.fitted_model import FittedModel
from bayeshmm.results.labeling import (
    DEFAULT_INTERVAL,
    build_statistic_dataset,
    get_tail_probabilities,
)
from bayeshmm.results.query import build_query
from bayeshmm.results.simulation import choose_draw_indices, label_replicates, sample_replicates
from bayeshmm.trellis.batch import Trellis
from bayeshmm.types import Floats, Integers, Seed
from bayeshmm.validation import check_memory, validate_count

_ANGLE_CONSTRAINT = Circle((), 0.0, 1.0)


@dataclass(frozen=True, eq=False, repr=False)
class Forecast:
    """The predictive distribution of the steps after the data, as returned by `Fit.forecast`.

    The forecasts of several sequences are concatenated along `time`, and the coordinate
    `sequence` distinguishes them.

    Attributes
    ----------
    state_probabilities : xarray.DataArray, shape (time, state) or (time, process, state)
        Computed exactly for each parameter draw, and averaged over all draws.
    draws : xarray.Dataset, shape (draw, time)
        Simulated trajectories of `states` and of each observed variable.
    mean : xarray.Dataset, shape (time,)
        The mean of `draws` for each numeric variable; the circular mean for an angle.
    lower, upper : xarray.Dataset, shape (time,)
        The bounds of the equal-tailed interval of `draws`. For an angle they delimit an arc
        around the mean, and may lie outside [-pi, pi].
    interval : float
        The probability between `lower` and `upper`; for counts, a lower bound on it.
    """

    state_probabilities: xr.DataArray
    draws: xr.Dataset
    mean: xr.Dataset
    lower: xr.Dataset
    upper: xr.Dataset
    interval: float

    def summary(self) -> pd.DataFrame:
        """Return the forecast as a table.

        Returns
        -------
        pandas.DataFrame
            One row per step, indexed by time, or by sequence and time. Each numeric variable `y`
            has the columns "y mean", "y lower" and "y upper", and each state `k` has "P(k)".
        """
        probabilities, columns = self.state_probabilities, {}
        statistics = {"mean": self.mean, "lower": self.lower, "upper": self.upper}
        for name, array in self.mean.items():
            for index in np.ndindex(array.shape[1:]):
                entry = f"[{array[array.dims[1]].values[index]}]" if index else ""
                for statistic, dataset in statistics.items():
                    columns[f"{name}{entry} {statistic}"] = dataset[name].values[:, *index]
        labels = product(*map(probabilities.get_index, probabilities.dims[1:]))
        by_label = probabilities.values.reshape(len(probabilities), -1).T
        for label, values in zip(labels, by_label, strict=True):
            columns[f"P({': '.join(map(str, label))})"] = values
        time_name = probabilities["time"].attrs.get("long_name", "time")
        rows = probabilities.get_index("time").rename(time_name)
        sequences = probabilities["sequence"].values
        if len(pd.unique(sequences)) > 1:
            rows = pd.MultiIndex.from_arrays([sequences, rows], names=["sequence", time_name])
        return pd.DataFrame(columns, rows)

    def __repr__(self) -> str:
        return f"<Forecast, with {100 * self.interval:g}% intervals>\n{self.summary()}"


def _build_future_steps(past: Sequences, horizon: int) -> Sequences:
    """Return `horizon` steps without columns after each sequence of `past`."""
    first, *others = past.build_future_labels(horizon)
    times = first.append(others) if others else first
    bounds = horizon * np.arange(past.n_sequences + 1)
    future = Sequences((), (), bounds, index=times, keys=past.keys, frequency=past.frequency)
    return replace(future, has_new_sequences=past.has_new_sequences)


def _summarize_replicates(
    variables: list[ObservedVariable], values: Floats, tail_probabilities: tuple[float, float]
) -> Floats:
    """Return the (3, T, C) mean, lower quantile and upper quantile of (B, T, C) `values`."""
    result = np.empty((3, *values.shape[1:]))
    for variable in variables:
        columns = values[..., variable.columns]
        if variable.circular:
            result[0, :, variable.columns] = _ANGLE_CONSTRAINT.compute_mean(columns)
            columns = _ANGLE_CONSTRAINT.unwrap_draws(columns)
        else:
            result[0, :, variable.columns] = columns.mean(axis=0)
        method: Literal["inverted_cdf", "linear"]
        method = "inverted_cdf" if variable.kind == "count" else "linear"
        quantiles = np.quantile(columns, tail_probabilities, axis=0, method=method)
        result[1:, :, variable.columns] = quantiles
    return result


def compute_forecast(
    fitted: FittedModel,
    data: DataLike = None,
    known_states: DataLike = None,
    continues: bool = False,
    *,
    horizon: int,
    n_replicates: int | None = None,
    interval: float = DEFAULT_INTERVAL,
    seed: Seed = None,
    covariates: DataLike = None,
) -> Forecast:
    """Forecast from each draw's filtered distribution of the last state. See `Fit.forecast`."""
    query, rng = build_query(fitted, data, known_states, continues), np.random.default_rng(seed)
    model, past = fitted.model, query.observations.data
    n_states, n_sequences = model.state_mapping.n_trellis_states, past.n_sequences
    tail_probabilities, horizon = get_tail_probabilities(interval), validate_count("steps", horizon)
    draw_indices = choose_draw_indices(fitted, n_replicates, rng)[0]
    size = 4 * n_sequences * horizon * max(len(draw_indices), n_states)
    check_memory("the forecast", size, "use fewer draws or steps")
    future = attach_future_covariates(model, past, _build_future_steps(past, horizon), covariates)
    future = replace(future, presample=query.observations.encoded.get_presample("last"))
    all_draws = model.parameters.add_group_seeds(fitted.draws)
    log_filtered = query.collect_batches(
        lambda draws: query.run_forward(draws).compute_final_filter(),
        all_draws,
        n_sequences,
        n_states,
    )

    def sum_probabilities(batch: slice) -> Floats:
        chain = model.build_chain_arrays(select_draws(all_draws, batch), future)
        chain = chain.continue_from(log_filtered[batch])
        log_emission = np.zeros((len(chain.initial), future.n_steps, n_states))
        return np.asarray(Trellis(chain, log_emission).forward().filter().sum(axis=0))

    def sample_paths(draws: Draws, batch: slice, rng: np.random.Generator) -> Integers:
        chain = model.build_chain_arrays(draws, future)
        return chain.continue_from(log_filtered[draw_indices[batch]]).simulate_paths(rng)

    batches = parallel.split_batches(fitted.n_draws, n_sequences * (horizon + n_states) * n_states)
    total = sum(parallel.map_parallel(sum_probabilities, batches), np.zeros(n_states))
    probabilities = model.state_mapping.label_probabilities(
        future, total / fitted.n_draws, "forecast"
    )
    draws = select_draws(all_draws, draw_indices)
    states, values = sample_replicates(model, draws, future, rng, sample_paths)
    replicates = label_replicates(model, future, states, values)
    numeric = [variable for variable in model.variables if variable.kind != "symbol"]
    mean, lower, upper = (
        build_statistic_dataset(numeric, statistic, future)
        for statistic in _summarize_replicates(numeric, values, tail_probabilities)
    )
    if future.step_times.name == STEPS_AHEAD:
        for result in (probabilities, replicates, mean, lower, upper):
            if "time" in result.coords:
                result["time"].attrs["long_name"] = STEPS_AHEAD
    return Forecast(probabilities, replicates, mean, lower, upper, interval)
