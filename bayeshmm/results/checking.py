"""Model checks: pseudo-residuals, and predictive test statistics for the dynamics."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from bayeshmm import parallel
from bayeshmm.data import DataLike
from bayeshmm.parameters import Draws, select_draws
from bayeshmm.results.fitted_model import FittedModel
from bayeshmm.results.labeling import build_statistic_dataset, get_tail_probabilities
from bayeshmm.results.query import build_query
from bayeshmm.results.simulation import sample_posterior_predictive
from bayeshmm.types import Floats, Integers, Seed
from bayeshmm.validation import check_memory, validate_choice, validate_count

# From values (..., n) to one number per series.
type Statistic = Callable[[ArrayLike], Floats]

DEFAULT_RESIDUAL_DRAWS = 400
# The smallest p for which 1 - p is not 1. Both tails are clipped there, for symmetry.
_MIN_TAIL_PROBABILITY = 2.0**-53
_RUN_SUMMARIES = ("mean", "sd", "longest")


def compute_residuals(
    fitted: FittedModel,
    data: DataLike = None,
    known_states: DataLike = None,
    continues: bool = False,
    *,
    max_draws: int = DEFAULT_RESIDUAL_DRAWS,
    seed: Seed = None,
) -> xr.DataArray | xr.Dataset:
    """Return randomized one-step-ahead quantile residuals. See `Fit.residuals`."""
    from scipy.special import ndtri

    query, model = build_query(fitted, data, known_states, continues), fitted.model
    observations, values = query.observations, query.observations.encoded.values
    n_draws = min(validate_count("draws", max_draws), fitted.n_draws)
    size = 4 * observations.trellis_size * values.shape[1]
    check_memory("the residuals", size, "use fewer steps")
    uniforms = np.random.default_rng(seed).random(values.shape)

    def sum_cdf(draws: Draws) -> Floats:
        predicted = query.run_forward(draws).predict()[0]
        lower, upper = model.compute_cdf(draws, observations)
        cdf = upper if lower is upper else lower + uniforms[:, None] * (upper - lower)
        return np.asarray(np.einsum("btk,btkc->tc", predicted, cdf))

    thinned = select_draws(fitted.draws, np.arange(n_draws) * fitted.n_draws // n_draws)
    cdf = query.average_batches(sum_cdf, thinned)
    residuals = ndtri(np.clip(cdf, _MIN_TAIL_PROBABILITY, 1 - _MIN_TAIL_PROBABILITY))
    residuals[np.isnan(values)] = np.nan
    result = build_statistic_dataset(model.variables, residuals, observations.data)
    return result["y"] if list(result) == ["y"] else result


@dataclass(frozen=True)
class _SeriesIndex:
    """The step and the sequence of each of the n observed values of one variable.

    ArviZ passes a test statistic only the values, so each statistic is a closure over this index.
    Angles and symbols are treated as unit vectors.
    """

    kind: str
    order: Integers | slice  # sorts the values by step
    steps: Integers  # ascending
    sequences: Integers

    @classmethod
    def from_replicates(cls, replicates: xr.DataTree, var_name: str | None) -> Self:
        if not isinstance(replicates, xr.DataTree) or "observed_data" not in replicates:
            raise TypeError(
                f"replicates must be the result of sample_predictive, got {replicates!r:.80}"
            )
        observed = replicates["observed_data"].to_dataset()
        names = tuple(map(str, observed))
        name = names[0] if var_name is None and len(names) == 1 else var_name
        validate_choice("var_name", name, names)
        array = observed[name]
        prefix = "" if "time" in array.dims else f"{name}_"
        steps = array[f"{prefix}step"].values
        order = slice(None) if (np.diff(steps) > 0).all() else np.argsort(steps)
        sequences = pd.factorize(array[f"{prefix}sequence"].values)[0]
        return cls(array.attrs["kind"], order, steps[order], sequences[order])

    def find_lagged_pairs(self, lag: int) -> tuple[Integers, Integers]:
        """Return the indices of the pairs of values that are `lag` steps apart in one sequence."""
        later = np.minimum(np.searchsorted(self.steps, self.steps + lag), len(self.steps) - 1)
        is_pair = self.steps[later] == self.steps + lag
        is_pair &= self.sequences[later] == self.sequences
        return np.flatnonzero(is_pair), later[is_pair]

    def build_autocorrelation(self, lag: int, absolute: bool) -> Statistic:
        earlier, later = self.find_lagged_pairs(validate_count("lag", lag))
        if not len(earlier):
            raise ValueError(f"lag is {lag}, but no two values of a sequence are that far apart")
        if absolute and self.kind == "symbol":
            raise ValueError("absolute=True needs numbers, but this variable holds symbols")

        def compute_autocorrelation(rows: np.ndarray) -> Floats:
            if self.kind == "symbol":
                frequencies = (np.bincount(row) / len(row) for row in rows)
                chance_agreement = np.array([frequency @ frequency for frequency in frequencies])
                agreement = (rows.take(earlier, 1) == rows.take(later, 1)).mean(axis=1)
                covariance, variance = agreement - chance_agreement, 1 - chance_agreement
            else:
                x = np.exp(1j * rows) if self.kind == "angle" else rows
                x = x - x.mean(axis=1, keepdims=True)
                if absolute:
                    x = abs(x)
                    x -= x.mean(axis=1, keepdims=True)
                covariance = np.vecdot(x.take(earlier, 1), x.take(later, 1)).real / len(earlier)
                variance = np.vecdot(x, x).real / x.shape[1]
            return np.asarray(covariance / np.where(variance > 0, variance, np.inf))

        subject = " of absolute deviations" if absolute else ""
        name = f"autocorrelation{subject} at lag {lag}"
        return self._wrap_statistic(name, compute_autocorrelation)

    def build_run_length(self, summary: str) -> Statistic:
        validate_choice("summary", summary, _RUN_SUMMARIES)
        is_consecutive = (np.diff(self.steps) == 1) & (np.diff(self.sequences) == 0)

        def summarize_runs(rows: np.ndarray) -> Floats:
            if self.kind == "angle":
                mean_direction = np.angle(np.exp(1j * rows).sum(axis=1, keepdims=True))
                rows = np.cos(rows - mean_direction)
            if self.kind != "symbol":
                rows = rows > rows.mean(axis=1, keepdims=True)
            is_start = np.ones(rows.shape, dtype=np.bool_)
            is_start[:, 1:] = (rows[:, 1:] != rows[:, :-1]) | ~is_consecutive
            lengths = np.diff(np.flatnonzero(is_start), append=is_start.size)
            n_runs = np.count_nonzero(is_start, axis=1)
            offsets, mean = np.cumsum(n_runs) - n_runs, rows.shape[1] / n_runs
            if summary == "longest":
                return np.asarray(np.maximum.reduceat(lengths, offsets), dtype=np.float64)
            variance = np.add.reduceat(lengths**2, offsets) / n_runs - mean**2
            return np.asarray(mean if summary == "mean" else np.sqrt(np.maximum(variance, 0.0)))

        return self._wrap_statistic(f"run length, {summary}", summarize_runs)

    def _wrap_statistic(self, name: str, reduce_rows: Callable[[np.ndarray], Floats]) -> Statistic:
        """Extend `reduce_rows`, of a (B, n) matrix in step order, to any (..., n) array."""

        def compute_statistic(values: ArrayLike) -> Floats:
            array, n_values = np.asarray(values), len(self.steps)
            if array.shape[-1:] != (n_values,):
                raise ValueError(
                    f"{name} was built for a variable of {n_values} values, got shape "
                    f"{array.shape}; select that variable with var_names="
                )
            rows = array.reshape(-1, n_values)[:, self.order]
            return reduce_rows(rows).reshape(array.shape[:-1])[()]

        compute_statistic.__name__ = name  # ArviZ labels plots with it
        return compute_statistic


def autocorrelation(
    replicates: xr.DataTree, lag: int = 1, *, absolute: bool = False, var_name: str | None = None
) -> Statistic:
    """Build the autocorrelation at one lag, as a `t_stat` for `az.plot_ppc_tstat(replicates)`.

    Only pairs of observed values that are `lag` steps apart in one sequence count. For symbols,
    the statistic is the agreement of the pairs in excess of chance. A constant series has 0.

    Parameters
    ----------
    replicates : xarray.DataTree
        The result of `Fit.sample_predictive` or `HMM.sample_prior_predictive`.
    lag : int, default 1
        The number of steps between the values of a pair.
    absolute : bool, default False
        Whether to use the absolute deviations from the mean, which reveal states that differ only
        in variance.
    var_name : str, optional
        The observed variable. Required if there are several.

    Returns
    -------
    callable
        A function from the variable's values, of shape (..., n), to an array of shape (...).
    """
    return _SeriesIndex.from_replicates(replicates, var_name).build_autocorrelation(lag, absolute)


def run_length(
    replicates: xr.DataTree, summary: str = "mean", *, var_name: str | None = None
) -> Statistic:
    """Build a summary of run lengths, as a `t_stat` for `az.plot_ppc_tstat(replicates)`.

    A run repeats one symbol, or stays on one side of the mean of the series. For angles, the
    series is the cosine of the deviation from the mean direction. A missing value or the end of a
    sequence ends a run.

    Parameters
    ----------
    replicates : xarray.DataTree
        The result of `Fit.sample_predictive` or `HMM.sample_prior_predictive`.
    summary : {"mean", "sd", "longest"}, default "mean"
        The mean, the standard deviation or the maximum of the run lengths.
    var_name : str, optional
        The observed variable. Required if there are several.

    Returns
    -------
    callable
        A function from the variable's values, of shape (..., n), to an array of shape (...).
    """
    return _SeriesIndex.from_replicates(replicates, var_name).build_run_length(summary)


def _evaluate_statistics(statistics: list[Statistic], rows: np.ndarray) -> Floats:
    """Return the (statistics, B) values for the (B, n) series in `rows`."""

    def evaluate_batch(batch: slice) -> Floats:
        return np.array([statistic(rows[batch]) for statistic in statistics])

    batches = parallel.split_batches(*rows.shape)
    return np.hstack(list(parallel.map_parallel(evaluate_batch, batches)))


def check_dynamics(
    fitted: FittedModel,
    data: DataLike,
    *,
    lags: int | Iterable[int],
    n_replicates: int,
    interval: float,
    seed: Seed,
) -> pd.DataFrame:
    """Compare the statistics of the data with those of replicates. See `Fit.check_dynamics`."""
    lags = [validate_count("lags", lag) for lag in (lags if np.iterable(lags) else [lags])]
    tail_probabilities, tables = get_tail_probabilities(interval), {}
    replicates = sample_posterior_predictive(fitted, data, n_replicates=n_replicates, seed=seed)
    for name, array in replicates["observed_data"].to_dataset().items():
        index = _SeriesIndex.from_replicates(replicates, str(name))
        statistics = [
            index.build_autocorrelation(lag, absolute)
            for absolute in ((False,) if index.kind == "symbol" else (False, True))
            for lag in lags
            if len(index.find_lagged_pairs(lag)[0])
        ]
        statistics += [index.build_run_length(summary) for summary in _RUN_SUMMARIES]
        rows = np.asarray(replicates["posterior_predictive"][str(name)]).reshape(-1, array.size)
        observed = _evaluate_statistics(statistics, array.values[None])
        replicated = _evaluate_statistics(statistics, rows)
        lower, upper = np.quantile(replicated, tail_probabilities, axis=1)
        columns = {
            "observed": observed[:, 0],
            "mean": replicated.mean(axis=1),
            "lower": lower,
            "upper": upper,
            "p_value": (1 + np.sign(replicated - observed)).mean(axis=1) / 2,
        }
        tables[name] = pd.DataFrame(columns, [statistic.__name__ for statistic in statistics])
    return pd.concat(tables, names=["variable", "statistic"])
