"""`Fit`: the public interface of a fitted model. The computations are in `bayeshmm.results`."""

import os
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Self

import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from bayeshmm import results
from bayeshmm.data import DataLike
from bayeshmm.inference import MultiStartResult
from bayeshmm.model import DeclaredModel, Model, select_process
from bayeshmm.model_wrapper import ModelWrapper, wrap_model
from bayeshmm.parameters import Draws
from bayeshmm.results import (
    DEFAULT_INTERVAL,
    DEFAULT_N_REPLICATES,
    DEFAULT_RESIDUAL_DRAWS,
    MAX_PARETO_SHAPE,
    FittedModel,
    Forecast,
    Path,
    Stream,
)
from bayeshmm.serialization import save_fit
from bayeshmm.types import Seed
from bayeshmm.validation import validate_labels

if TYPE_CHECKING:
    import pymc as pm
    from arviz_stats.utils import ELPDDataLFO, ELPDDataLOO

    from bayeshmm.results.log_evidence import LogEvidence


class Fit:
    """A posterior, a point estimate or a set of known parameters, with its model and data.

    A fit is immutable. It comes from `HMM.sample`, `HMM.fit_map`, `HMM.fit_ml`,
    `HMM.with_parameters`, `Fit.from_pymc` or `load`, and is not constructed directly. A point
    estimate is a fit with a single draw, so every method applies to every kind of fit.

    A method that evaluates data takes optional new data as its first argument, and uses the
    fitted data by default. For a factorial or coupled model, results about states have an
    additional dimension `process`.
    """

    __slots__ = ("__weakref__", "_fitted", "_model")

    def __init__(self, fitted_model: FittedModel) -> None:
        self._fitted, self._model = fitted_model, wrap_model(fitted_model.model)

    def __reduce__(self) -> tuple[type[Self], tuple[FittedModel]]:
        return type(self), (self._fitted,)

    def __repr__(self) -> str:
        return results.format_fit(self._fitted) or object.__repr__(self)

    def _repr_html_(self) -> str | None:
        return results.render_fit(self._fitted)

    @classmethod
    def from_pymc(
        cls,
        idata: xr.DataTree | Mapping[str, ArrayLike],
        model: "pm.Model",
        *,
        var_name: str | None = None,
        align: bool = True,
    ) -> Self:
        """Build the fit of a `HiddenMarkov` variable in a user-defined PyMC model.

        Parameters
        ----------
        idata : xarray.DataTree or dict
            The result of `pm.sample` or `pm.find_MAP`. It is copied, and not modified.
        model : pymc.Model
            Its `pm.Data` is read now, so a later `pm.set_data` does not change the fit.
        var_name : str, optional
            The name of the `HiddenMarkov` variable. Required if the model has several.
        align : bool, default True
            Whether to undo label switching, by permuting each draw to the most common labeling.

        Returns
        -------
        Fit
        """
        from bayeshmm.pymc_adapter import adapt_pymc_model

        return cls(FittedModel(*adapt_pymc_model(idata, model, var_name, align)))

    # Estimates

    @property
    def model(self) -> ModelWrapper | Model:
        """The `HMM` or `MarkovChain`, with its default priors frozen to the fitted data.

        A fit from `from_pymc` has an internal adapter of the PyMC model instead.
        """
        return self._model

    @property
    def states(self) -> tuple[Hashable, ...]:
        """The names of the states."""
        return self._fitted.states

    @property
    def estimate(self) -> str:
        """The kind of estimate: "posterior", "map", "ml", "known", "mmi" or "mdi"."""
        return self._fitted.estimate

    @property
    def method(self) -> str:
        """The inference method that was used, such as "nuts" or "em"."""
        return self._fitted.method

    @property
    def search(self) -> MultiStartResult | None:
        """The record of the multi-start optimization, or None if there was none.

        `history` is the objective at each iteration of the best run, `n_collapsed` the number of
        degenerate runs, and `rivals` the gap in nats to each competing mode.
        """
        return self._fitted.search

    @property
    def draws(self) -> Draws:
        """A dict of NumPy arrays by parameter name, each with a first axis of length `n_draws`.

        The draws of the chains are concatenated.
        """
        return self._fitted.draws

    @property
    def n_draws(self) -> int:
        """The number of draws over all chains; 1 for a point estimate."""
        return self._fitted.n_draws

    @property
    def params(self) -> xr.Dataset:
        """The point estimate or the posterior mean (the circular mean for angles)."""
        return self._fitted.params

    @property
    def idata(self) -> xr.DataTree:
        """The draws and the data, for ArviZ. Fixed parameters are in `constant_data`."""
        return self._fitted.idata

    @property
    def diagnostics(self) -> pd.DataFrame:
        """The columns `mcse_mean`, `ess_bulk`, `ess_tail` and `r_hat` of `summary`."""
        return self._fitted.diagnostics

    @property
    def converged(self) -> bool:
        """Whether the inference method met its convergence criteria.

        A posterior needs R-hat at most 1.01, ESS at least 400, no divergence and no interruption.
        A point estimate needs the best run to reach a nondegenerate optimum within `max_iter`.
        """
        return self._fitted.converged

    @property
    def warnings(self) -> list[str]:
        """The messages that fitting emitted as `FitWarning`."""
        return self._fitted.warnings

    @property
    def n_parameters(self) -> int:
        """The number of free parameters. A row of K probabilities counts K - 1, a fixed one 0."""
        return self._fitted.model.parameters.n_free

    @property
    def aic(self) -> float:
        """Akaike's criterion, -2 log-likelihood + 2 `n_parameters`; lower is better.

        The likelihood is evaluated at `params`, jointly with any fitted `known_states`. This is the
        textbook value only for ML: at a MAP estimate or a posterior mean it is somewhat higher.
        """
        return results.compute_information_criteria(self._fitted)["aic"]

    @property
    def bic(self) -> float:
        """Schwarz's criterion, -2 log-likelihood + `n_parameters` log(observed steps).

        Lower is better. The likelihood is that of `aic`.
        """
        return results.compute_information_criteria(self._fitted)["bic"]

    def summary(self, *, interval: float = DEFAULT_INTERVAL) -> pd.DataFrame:
        """Tabulate the estimates and their uncertainty.

        Parameters
        ----------
        interval : float, default 0.89
            The probability of a posterior's equal-tailed intervals, or the confidence level of a
            point estimate's.

        Returns
        -------
        pandas.DataFrame
            One row per estimated scalar, except structural zeros (forbidden transitions and the
            off-diagonal entries of a diagonal `cov`). A posterior has the columns `mean`, `sd`,
            `lower`, `upper`, `mcse_mean`, `ess_bulk`, `ess_tail` and `r_hat`. A point estimate has
            `estimate`, `se`, `lower`, `upper` and `boundary`. `attrs` holds `n_parameters`, and
            `aic` and `bic` if the fit has data.

        Notes
        -----
        Standard errors come from the observed information, which for MAP includes the Hessian of
        the log prior. Their intervals are symmetric on the log or logit scale, and so stay in
        range. They are NaN on the `boundary`, such as at a probability of 0, and for parameters
        that the data does not identify, such as those of an empty state. If none can be computed,
        as with more than 600 free parameters, `attrs["no_errors"]` gives the reason.
        """
        return results.build_summary(self._fitted, interval)

    def rename_states(self, names: Iterable[Hashable] | Mapping[Hashable, Hashable]) -> Self:
        """Return the same fit with new state names.

        Parameters
        ----------
        names : list or dict
            One name for each state, or a dict from some of the current names to new ones.

        Returns
        -------
        Fit
        """
        if isinstance(names, Mapping):
            for name in names:
                if name not in self.states:
                    raise ValueError(f"there is no state {name!r}; the states are {self.states}")
            names = [names.get(name, name) for name in self.states]
        states = validate_labels("names", names)
        if isinstance(names, str) or len(states) != len(self.states):
            raise ValueError(f"there are {len(self.states)} states to name, got {names!r}")
        return type(self)(replace(self._fitted, model=self._fitted.model.rename_states(states)))

    def process(self, name: Hashable) -> Self:
        """Return the same fit of a factorial or coupled model, showing only one process.

        The other processes remain in the model, and are summed or maximized over. Decoding,
        forecasts and plots of the result look like those of an HMM with a single chain.

        Parameters
        ----------
        name : hashable
            The name of the process.

        Returns
        -------
        Fit
        """
        return type(self)(replace(self._fitted, model=select_process(self._fitted.model, name)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model, the data and the draws to one netCDF file, for `load` or ArviZ.

        An existing file is replaced only once the new one is complete. A model with user-defined
        parts, such as a family, is omitted with a `FitWarning`; `load` then needs it as `model=`.

        Parameters
        ----------
        path : str or path-like

        Raises
        ------
        OSError
            If the file cannot be written. An existing file is unchanged.
        TypeError
            If a label has a type that the format does not support. Nothing is written.
        ValueError
            If `path` is not a regular file, or `load` would reject the fit. Nothing is written.
        """
        save_fit(self._fitted, path)

    # Decoding and scoring

    def log_likelihood(
        self, data: DataLike = None, *, known_states: DataLike = None, continues: bool = False
    ) -> float:
        """Return log p(data | `params`), including all constants.

        Parameters
        ----------
        data : array, Series, DataFrame or list of them, optional
            New data, in any form that `HMM.sample` takes. By default, the fitted data.
        known_states : array-like or str, optional
            One state per row, with None or NaN where it is unknown; or the name of such a column.
            The result is then the joint probability of the data and these states.
        continues : bool, default False
            Whether `data` directly follows the fitted data. Otherwise its sequences start from
            the initial distribution.

        Returns
        -------
        float
            -inf if the data is impossible under the model.
        """
        return results.compute_log_likelihood(self._fitted, data, known_states, continues)

    def log_score(
        self, data: DataLike = None, *, known_states: DataLike = None, continues: bool = False
    ) -> float:
        """Return the log predictive density: the log of the mean of p(data | draw) over draws.

        Parameters
        ----------
        data, known_states, continues
            As for `log_likelihood`. `data` is usually held-out data.

        Returns
        -------
        float
            Equal to `log_likelihood` for a point estimate.
        """
        return results.compute_log_score(self._fitted, data, known_states, continues)

    def viterbi(
        self, data: DataLike = None, *, known_states: DataLike = None, continues: bool = False
    ) -> Path:
        """Return the most probable state path at `params`. Ties go to the lowest state index.

        Parameters
        ----------
        data, known_states, continues
            As for `log_likelihood`.

        Returns
        -------
        Path
            With `states` of shape (time,), `segments` and `log_prob`.

        Raises
        ------
        ValueError
            If the data is impossible under the model. The message names the sequence and step.
        """
        return results.decode_best_path(self._fitted, data, known_states, continues)

    def best_paths(
        self,
        data: DataLike = None,
        *,
        n: int = 5,
        known_states: DataLike = None,
        continues: bool = False,
    ) -> list[Path]:
        """Return the `n` most probable state paths at `params`.

        Parameters
        ----------
        data, known_states, continues
            As for `log_likelihood`.
        n : int, default 5
            The number of paths. Each path covers all the sequences.

        Returns
        -------
        list of Path
            In order of decreasing probability; shorter than `n` if fewer paths are possible.
        """
        return results.decode_best_paths(self._fitted, data, known_states, continues, n_paths=n)

    def state_probabilities(
        self,
        data: DataLike = None,
        *,
        kind: str = "smoothed",
        known_states: DataLike = None,
        continues: bool = False,
    ) -> xr.DataArray:
        """Return the probability of each state at each step, averaged over draws.

        Parameters
        ----------
        data, known_states, continues
            As for `log_likelihood`.
        kind : {"smoothed", "filtered", "predicted"}, default "smoothed"
            Whether to condition on all steps, on the steps up to and including the current one,
            or on the steps before it.

        Returns
        -------
        xarray.DataArray, shape (time, state)
        """
        return results.compute_state_probabilities(
            self._fitted, data, known_states, continues, kind=kind
        )

    def sample_paths(
        self,
        data: DataLike = None,
        *,
        draws: int = 100,
        seed: Seed = None,
        known_states: DataLike = None,
        continues: bool = False,
    ) -> xr.DataArray:
        """Sample state paths given the data, each under a different parameter draw.

        Parameters
        ----------
        data, known_states, continues
            As for `log_likelihood`.
        draws : int, default 100
            The number of paths.
        seed : int or numpy.random.Generator, optional

        Returns
        -------
        xarray.DataArray, shape (draw, time)
            State names.
        """
        return results.sample_state_paths(
            self._fitted, data, known_states, continues, n_paths=draws, seed=seed
        )

    def stream(
        self, continues: bool = False, *, sequence: Hashable = None, covariates: DataLike = None
    ) -> Stream:
        """Return an online filter, whose `update(observation)` gives the state probabilities.

        Parameters
        ----------
        continues : bool, default False
            Whether to start at the end of the fitted data, instead of the initial distribution.
        sequence : hashable, optional
            The fitted sequence to continue. Required with `continues` if there are several.
        covariates : dict, optional
            Default values for steps that do not supply them, such as the stream's group.

        Returns
        -------
        Stream
        """
        return results.start_stream(self._fitted, continues, sequence, covariates)

    # Dynamics

    def forecast(
        self,
        data: DataLike = None,
        *,
        steps: int = 10,
        draws: int | None = None,
        interval: float = DEFAULT_INTERVAL,
        seed: Seed = None,
        known_states: DataLike = None,
        continues: bool = False,
        covariates: DataLike = None,
    ) -> Forecast:
        """Forecast the states and observations after the end of each sequence.

        Each parameter draw starts from its own filtered distribution of the last state.

        Parameters
        ----------
        data, known_states, continues
            As for `log_likelihood`.
        steps : int, default 10
            The forecast horizon. Regularly spaced times are continued; otherwise the time labels
            count the steps ahead.
        draws : int, optional
            The number of simulated trajectories. By default, one per posterior draw, or 1000 for
            a point estimate.
        interval : float, default 0.89
            The probability of the equal-tailed intervals.
        seed : int or numpy.random.Generator, optional
        covariates : DataFrame or dict, optional
            The model's covariates: scalars, or one row per future step. Rows are ordered by
            sequence, unless a `by` column names the sequence of each. If the rows have times,
            those must be the times of the future steps.

        Returns
        -------
        Forecast
        """
        return results.compute_forecast(
            self._fitted,
            data,
            known_states,
            continues,
            horizon=steps,
            n_replicates=draws,
            interval=interval,
            seed=seed,
            covariates=covariates,
        )

    def simulate(
        self,
        length: ArrayLike | None = None,
        *,
        draws: int | None = None,
        seed: Seed = None,
        covariates: DataLike = None,
    ) -> xr.Dataset:
        """Simulate new states and observations.

        An autoregression starts from the first values of the fitted data, or with known
        parameters from the long-run distribution of its first state.

        Parameters
        ----------
        length : int or list of int, optional
            The number of steps, or the number in each of several sequences. By default, the
            number of rows of `covariates`.
        draws : int, optional
            The number of simulations, each under a different parameter draw. By default there is
            one, and no `draw` dimension.
        seed : int or numpy.random.Generator, optional
        covariates : DataFrame or dict, optional
            The model's covariates: scalars, or one row per step. A `by` column names the
            sequences. The effects of a sequence or group that was not fitted are drawn from the
            population distribution.

        Returns
        -------
        xarray.Dataset, shape (time,) or (draw, time)
            `states`, and `y` or one variable for each named column.
        """
        return results.simulate_sequences(
            self._fitted, length, n_replicates=draws, seed=seed, covariates=covariates
        )

    def predictive_transition(self, steps: int = 1, *, covariates: DataLike = None) -> xr.DataArray:
        """Return p(state `steps` ahead | current state), averaged over draws.

        This is the mean of the matrix powers, and not the power of the mean matrix.

        Parameters
        ----------
        steps : int, default 1
        covariates : dict or DataFrame, optional
            Values that are held constant over the steps. A table adds the dimension `row`. An
            omitted group is the typical one, and the effects of a new group are drawn from the
            population distribution.

        Returns
        -------
        xarray.DataArray, shape (from_state, to_state)
        """
        return results.compute_predictive_transition(self._fitted, steps, covariates)

    def stationary(self, *, covariates: DataLike = None) -> xr.DataArray:
        """Return the stationary distribution: the long-run fraction of time in each state.

        Parameters
        ----------
        covariates : dict or DataFrame, optional
            As for `predictive_transition`.

        Returns
        -------
        xarray.DataArray, shape (chain, draw, state), or (state,) for a point estimate
            Transient states have probability 0.

        Raises
        ------
        ValueError
            If the chain has several closed classes, so that the distribution is not unique.
        """
        return results.compute_stationary(self._fitted, covariates)

    def dwell_times(self, *, covariates: DataLike = None) -> xr.DataArray:
        """Return the mean number of consecutive steps in each state.

        Parameters
        ----------
        covariates : dict or DataFrame, optional
            As for `predictive_transition`.

        Returns
        -------
        xarray.DataArray, shape (chain, draw, state), or (state,) for a point estimate
            inf for an absorbing state.
        """
        return results.compute_dwell_times(self._fitted, covariates)

    def transition_curves(
        self,
        covariate: Hashable,
        values: ArrayLike | None = None,
        *,
        covariates: DataLike = None,
        interval: float = DEFAULT_INTERVAL,
    ) -> xr.Dataset:
        """Return the transition and stationary probabilities as functions of one covariate.

        Parameters
        ----------
        covariate : str
            A column in the transition's formula. A grouping column, or `by`, gives the chain of
            each group.
        values : list, optional
            By default, 50 points over the fitted range, or every category or group.
        covariates : dict, optional
            Values for the other covariates. By default, their means or most frequent categories,
            and the typical group.
        interval : float, default 0.89
            The probability of a posterior's equal-tailed intervals. For a point estimate, the
            confidence level of delta-method intervals. Known parameters have NaN bounds.

        Returns
        -------
        xarray.Dataset
            `transition` of shape (covariate, from_state, to_state), and `stationary` of shape
            (covariate, state): the stationary distribution for constant covariates, omitted if it
            is not unique. Each has bounds with the suffixes `_lower` and `_upper`.
        """
        return results.compute_transition_curves(
            self._fitted, covariate, values, covariates=covariates, interval=interval
        )

    # Checks and comparison

    def sample_predictive(
        self,
        data: DataLike = None,
        *,
        draws: int | None = None,
        seed: Seed = None,
        given: str = "parameters",
        known_states: DataLike = None,
    ) -> xr.DataTree:
        """Sample posterior predictive replicates of the data, for ArviZ's `plot_ppc_*`.

        Parameters
        ----------
        data : array, Series, DataFrame or list of them, optional
            The data to replicate. By default, the fitted data.
        draws : int, optional
            The number of replicates. By default, one per posterior draw, or 1000 for a point
            estimate.
        seed : int or numpy.random.Generator, optional
        given : {"parameters", "states", "others"}, default "parameters"
            "parameters" simulates new paths, which tests the whole model. "states" samples paths
            given the data, which tests the emission. "others" samples each step given all other
            steps: for `az.plot_loo_pit`, or with a point estimate or new data `az.plot_ppc_pit`.
        known_states : array-like or str, optional
            States that the paths must follow. Only with `given="states"`.

        Returns
        -------
        xarray.DataTree
            The groups `posterior_predictive` of shape (chain, draw, time), `observed_data`, and
            `posterior` with the draws that were used. With `given="others"`, a posterior and its
            fitted data, also `log_likelihood`. Each column is a variable, and symbols are indices
            into the alphabet. Missing values are dropped, so columns with different missing steps
            have separate dimensions, such as `angle_time`.
        """
        return results.sample_posterior_predictive(
            self._fitted, data, known_states, n_replicates=draws, seed=seed, given=given
        )

    def check_dynamics(
        self,
        data: DataLike = None,
        *,
        lags: int | Iterable[int] = (1, 2, 5, 10),
        draws: int = DEFAULT_N_REPLICATES,
        interval: float = DEFAULT_INTERVAL,
        seed: Seed = None,
    ) -> pd.DataFrame:
        """Compare the autocorrelations and run lengths of the data with those of replicates.

        Parameters
        ----------
        data : array, Series, DataFrame or list of them, optional
            By default, the fitted data.
        lags : int or list of int, default (1, 2, 5, 10)
            A lag that exceeds every sequence is omitted.
        draws : int, default 1000
            The number of replicates, each with a new state path.
        interval : float, default 0.89
            The probability of the equal-tailed intervals.
        seed : int or numpy.random.Generator, optional

        Returns
        -------
        pandas.DataFrame
            One row per variable and statistic, with the `observed` value, the replicates' `mean`,
            `lower` and `upper`, and `p_value`: the fraction of replicates above the observed
            value, counting ties as one half. A value near 0 or 1 indicates misfit.
        """
        return results.check_dynamics(
            self._fitted, data, lags=lags, n_replicates=draws, interval=interval, seed=seed
        )

    def residuals(
        self,
        data: DataLike = None,
        *,
        draws: int = DEFAULT_RESIDUAL_DRAWS,
        seed: Seed = None,
        known_states: DataLike = None,
        continues: bool = False,
    ) -> xr.DataArray | xr.Dataset:
        """Return pseudo-residuals: the normal quantiles of P(Y_t <= y_t | earlier steps).

        Under the model they are independent N(0, 1). The probability of a discrete value is
        randomized uniformly within its mass, and symbols are ordered as in their alphabet. Each
        column uses its marginal distribution.

        Parameters
        ----------
        data, known_states, continues
            As for `log_likelihood`.
        draws : int, default 400
            The maximum number of evenly spaced posterior draws to average the probability over.
        seed : int or numpy.random.Generator, optional
            For the randomization of discrete values.

        Returns
        -------
        xarray.DataArray of shape (time,), or xarray.Dataset for named columns
            Clipped to [-8.2, 8.2], and NaN where the data is missing.
        """
        return results.compute_residuals(
            self._fitted, data, known_states, continues, max_draws=draws, seed=seed
        )

    def loo(self, data: DataLike = None, *, by: str = "step") -> "ELPDDataLOO":
        """Run leave-one-out cross-validation.

        A posterior is reweighted by Pareto-smoothed importance sampling. A point estimate gives
        the exact terms at its parameters, with no penalty for having been fitted to the same data.
        Missing steps have no term. Fitted `known_states` are scored together with their steps.

        Parameters
        ----------
        data : array, Series, DataFrame or list of them, optional
            Other data than the fitted data. Only for a point estimate.
        by : {"step", "sequence"}, default "step"
            Whether to score p(y_t | all other steps) or p(sequence | all other sequences).

        Returns
        -------
        arviz.ELPDData
            For `az.compare`, with `elpd`, `se`, and the pointwise `elpd_i` and `pareto_k`.

        Warns
        -----
        FitWarning
            If a Pareto shape is too high for importance sampling to be reliable.
        """
        loo = results.compute_loo(self._fitted, data, by)
        results.warn_about_loo(loo, by)
        return loo

    def lfo(
        self,
        *,
        min_observations: int | None = None,
        horizon: int = 1,
        exact: bool = False,
        k_threshold: float = MAX_PARETO_SHAPE,
        seed: Seed = None,
        progressbar: bool = True,
        **options: object,
    ) -> "ELPDDataLFO":
        """Run leave-future-out cross-validation, by the algorithm of `az.lfo_cv`.

        Each observation is scored by a fit to the earlier ones only. Several sequences advance
        together: by date if they have dates, and otherwise by position. Default priors are
        recomputed from the first `min_observations`. Fitted `known_states` are scored together
        with their steps.

        Parameters
        ----------
        min_observations : int, optional
            The number of observed steps that are used only for training. By default, half.
        horizon : int, default 1
            The number of observations that are predicted jointly from each origin.
        exact : bool, default False
            Whether to refit at every origin. A point estimate always is.
        k_threshold : float, default 0.7
            Unless `exact`, a posterior is reweighted until the Pareto shape exceeds this value,
            and then refitted.
        seed : int or numpy.random.Generator, optional
        progressbar : bool, default True
        **options
            For the `sample`, `fit_map` or `fit_ml` of each refit. By default, this fit's method
            and numbers of draws and chains. Without options, Gibbs sampling replaces NUTS for as
            long as it converges.

        Returns
        -------
        arviz.ELPDData
            For `az.compare`, with `elpd`, `se`, the pointwise `elpd_i`, and the origins `refits`.
        """
        return results.compute_lfo(
            self._fitted,
            min_observations=min_observations,
            horizon=horizon,
            exact=exact,
            k_threshold=k_threshold,
            seed=seed,
            progressbar=progressbar,
            refit_options=_unwrap_options(options),
        )

    def log_evidence(self, *, seed: Seed = None, progressbar: bool = True) -> "LogEvidence":
        """Return log p(data | model), with the parameters integrated over their priors.

        The value is exact if the model has a closed form, and otherwise comes from bridge
        sampling. It counts all permutations of the states. Fitted `known_states` are part of the
        data.

        Parameters
        ----------
        seed : int or numpy.random.Generator, optional
        progressbar : bool, default True

        Returns
        -------
        LogEvidence
            With `value`, its Monte Carlo error `se`, and `priors_from_data`.

        Warns
        -----
        FitWarning
            If a default prior was scaled to the data, or the chains have not converged.
        """
        evidence = results.estimate_log_evidence(self._fitted, seed, progressbar)
        results.warn_about_evidence(self._fitted, evidence)
        return evidence


def get_fitted_model(fit: Fit) -> FittedModel:
    """Return the `FittedModel` that `fit` holds."""
    return fit._fitted


def unwrap_start_from(start_from: object) -> FittedModel | None:
    """Return the `FittedModel` behind a user's `start_from` argument, which may be None."""
    if start_from is None:
        return None
    if not isinstance(start_from, Fit):
        raise TypeError(
            f"start_from must be a Fit, as from with_parameters, got {start_from!r:.80}"
        )
    return get_fitted_model(start_from)


def _unwrap_options(options: dict[str, object]) -> dict[str, object]:
    if "start_from" not in options:
        return options
    return options | {"start_from": unwrap_start_from(options["start_from"])}


def fit_declared_model(
    model: DeclaredModel, estimate: str, data: DataLike, **options: object
) -> Fit:
    """Call `results.fit_model` with a user's `options`. No warning is emitted."""
    fit_model: Callable[..., FittedModel] = results.fit_model
    return Fit(fit_model(model, estimate, data, **_unwrap_options(options)))
