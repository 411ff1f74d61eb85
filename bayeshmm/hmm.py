"""`HMM`: the public interface for declaring a hidden Markov model and fitting it."""

from collections.abc import Hashable
from concurrent.futures import Executor
from functools import partial
from typing import TYPE_CHECKING, TypedDict, Unpack

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from bayeshmm import inference, results
from bayeshmm.batch_fitting import Fits, fit_each_series
from bayeshmm.data import DataLike
from bayeshmm.data.times import Spacing
from bayeshmm.emissions import EmissionLike
from bayeshmm.fit import Fit, fit_declared_model, get_fitted_model, unwrap_start_from
from bayeshmm.model import DeclaredModel
from bayeshmm.model_wrapper import ModelWrapper
from bayeshmm.transitions import DirichletRows, StatesLike, Transition
from bayeshmm.types import Seed
from bayeshmm.validation import validate_choice

if TYPE_CHECKING:
    import pymc as pm
    from pytensor.tensor import TensorVariable


class OptimizerOptions(TypedDict, total=False):
    """The keyword options of `HMM.fit_map` and `HMM.fit_ml`."""

    method: str
    n_starts: int | None
    start_from: Fit | None
    max_iter: int
    tol: float
    seed: Seed
    cores: int | None
    executor: Executor | None


class HMM(ModelWrapper, model_class=DeclaredModel):
    """A hidden Markov model. It is immutable, and printing it shows every prior.

    Parameters
    ----------
    states : int or list of hashable
        The number K of states, or their names.
    emission : Family, or dict from column to Family
        The distribution of an observation given the state, such as `Normal()`. The columns of a
        dict are conditionally independent given the state.
    transition : transition component or array of shape (K, K), default DirichletRows()
        The prior of the transition matrix, or a fixed matrix. Rows are "from", columns are "to".
    initial : {"uniform", "stationary", "estimated"}, array of shape (K,) or distribution, optional
        The distribution of each sequence's first state, or its prior as a Dirichlet `.dist()`. By
        default it is uniform, or all on the first state for a left-to-right chain.
    order_by : str, optional
        An emission parameter that increases with the state index. Required for named states that
        are otherwise exchangeable.
    by : str, optional
        The column or index level of a table that identifies its sequences.
    time : str, optional
        The column or index level, of dates or numbers, that orders the rows of each sequence.
        Results keep the original order of the rows.
    spacing : "rows", frequency or number, optional
        How to treat absent times: with "rows" each row is one step, and with a frequency or a
        number each absent time is a missing step.
    silent_start : bool, default False
        Whether each sequence begins one step early, in a state that emits nothing. `initial` is
        then the distribution of that state.
    """

    def __init__(
        self,
        states: StatesLike,
        emission: EmissionLike,
        *,
        transition: Transition | ArrayLike = DirichletRows(),  # noqa: B008 (immutable)
        initial: "str | ArrayLike | TensorVariable | None" = None,
        order_by: str | None = None,
        by: Hashable = None,
        time: Hashable = None,
        spacing: Spacing = None,
        silent_start: bool = False,
    ) -> None:
        declared_model = DeclaredModel(
            states,
            emission,
            transition=transition,
            initial=initial,
            order_by=order_by,
            by=by,
            time=time,
            spacing=spacing,
            silent_start=silent_start,
        )
        super().__init__(declared_model)

    def __repr__(self) -> str:
        title = f"{type(self).__name__} with states {list(self.states)}"
        return "\n  ".join([title, *self._declared_model.format_lines()])

    def _fit_and_warn(self, estimate: str, data: DataLike, **options: object) -> Fit:
        fit = fit_declared_model(self._declared_model, estimate, data, **options)
        results.emit_fit_warnings(get_fitted_model(fit))
        return fit

    def sample(
        self,
        data: DataLike,
        *,
        method: str = "nuts",
        draws: int = 1000,
        tune: int = 1000,
        chains: int = 4,
        seed: Seed = None,
        known_states: DataLike = None,
        n_starts: int | None = None,
        start_from: Fit | None = None,
        cores: int | None = None,
        executor: Executor | None = None,
        progressbar: bool = True,
        **options: object,
    ) -> Fit:
        """Sample from the posterior.

        The chains start at the best mode found, and label switching is undone afterward.

        Parameters
        ----------
        data : array, Series, DataFrame, or a list of them for several sequences
            The first axis is time. NaN, None, `pd.NA` and masked entries are missing.
        method : {"nuts", "gibbs"}, default "nuts"
            NUTS on the PyMC model, or blocked Gibbs sampling, which needs conjugate priors.
        draws : int, default 1000
            The number of draws kept from each chain.
        tune : int, default 1000
            The number of initial draws discarded from each chain.
        chains : int, default 4
        seed : int or numpy.random.Generator, optional
            The same seed gives the same draws for any value of `cores`.
        known_states : array-like or str, optional
            One state per row, with None or NaN where it is unknown; or the name of such a column.
        n_starts, start_from
            As for `fit_map`. They apply to the search for the mode.
        cores : int, optional
            The maximum number of threads. By default, one per core.
        executor : concurrent.futures.Executor, optional
            Runs the starts and the chains. Each chain is a task with an independent seed.
        progressbar : bool, default True
        **options
            For `nutpie.sample`, such as `target_accept` and `maxdepth`.

        Returns
        -------
        Fit
            With `chains * draws` draws.

        Warns
        -----
        FitWarning
            For each message in `Fit.warnings`, such as a failed convergence check.
        """
        return self._fit_and_warn(
            "posterior",
            data,
            method=method,
            draws=draws,
            tune=tune,
            chains=chains,
            seed=seed,
            known_states=known_states,
            n_starts=n_starts,
            start_from=start_from,
            cores=cores,
            executor=executor,
            progressbar=progressbar,
            keep_partial_draws=True,
            **options,
        )

    def fit_map(
        self, data: DataLike, *, known_states: DataLike = None, **options: Unpack[OptimizerOptions]
    ) -> Fit:
        """Find the posterior mode, for the parameters as `Fit.params` names them.

        Parameters
        ----------
        data, known_states
            As for `sample`. The data may also be a Dask DataFrame or a Dask Bag of sequences.
        **options
            See Other Parameters.

        Returns
        -------
        Fit
            With a single draw.

        Other Parameters
        ----------------
        method : {"auto", "em", "gradient", "viterbi"}, default "auto"
            "auto" is EM (Baum-Welch) if the model has sufficient statistics, and otherwise
            gradient ascent on the PyMC model. "viterbi" fits only the most probable path, which
            is fast but biased.
        n_starts : int, optional
            The number of data-driven initializations.
        start_from : Fit, optional
            A single initialization to use instead. Named states and symbols are matched by name.
        max_iter : int, default 2000
            The maximum number of iterations from one initialization.
        tol : float, default 1e-10
            The convergence tolerance: a gain in the objective, in nats per step of the data.
        seed : int or numpy.random.Generator, default 0
            For the initializations. The default makes fits reproducible.
        cores : int, optional
            The maximum number of threads. By default, one per core.
        executor : concurrent.futures.Executor, optional
            Runs the starts.

        Warns
        -----
        FitWarning
            For each message in `Fit.warnings`, such as a competing mode.
        """
        return self._fit_and_warn("map", data, known_states=known_states, **options)

    def fit_ml(
        self, data: DataLike, *, known_states: DataLike = None, **options: Unpack[OptimizerOptions]
    ) -> Fit:
        """Find the maximum likelihood estimate, which ignores the priors.

        Parameters
        ----------
        data, known_states, **options
            As for `fit_map`.

        Returns
        -------
        Fit
            With a single draw.
        """
        return self._fit_and_warn("ml", data, known_states=known_states, **options)

    def fit_each(
        self,
        data: DataLike,
        estimate: str = "ml",
        *,
        executor: Executor | None = None,
        seed: Seed = 0,
        progressbar: bool = True,
        **options: object,
    ) -> Fits:
        """Fit each series separately. A failure is recorded in `.errors`, and the rest continue.

        Parameters
        ----------
        data : list or dict of series, or a table that the model's `by` splits
        estimate : {"ml", "map", "posterior"}, default "ml"
        executor : concurrent.futures.Executor, optional
            Runs the fits. If a worker of a `ProcessPoolExecutor` dies, a new pool with the same
            arguments runs the rest. If another executor breaks, the rest are in `.not_run`.
        seed : int or numpy.random.Generator, default 0
            Each series gets an independent seed derived from it.
        progressbar : bool, default True
        **options
            For `fit_ml`, `fit_map` or `sample`.

        Returns
        -------
        Fits
            A dict from the name or index of each series to its `Fit`, with `.errors`, `.params`,
            `.not_run` and `.resume(data)`.
        """
        validate_choice("estimate", estimate, ("ml", "map", "posterior"))
        model, rng = self._declared_model, np.random.default_rng(seed)
        fit_series = partial(fit_declared_model, model, estimate)
        return fit_each_series(fit_series, options, data, model, rng, executor, progressbar)

    def fit_mdi(
        self,
        means: DataLike,
        variances: DataLike,
        *,
        start_from: Fit | None = None,
        max_iter: int = inference.DEFAULT_MAX_ITER,
        tol: float = inference.DEFAULT_TOLERANCE,
    ) -> Fit:
        """Fit to values known only by mean and variance, by minimum discrimination information.

        This minimizes KL(source || model) over the parameters, and over all sources that have
        these moments at each step. It needs `Normal` emissions, and ignores the priors. Each step
        must be one uncertain value: for summaries of windows of several samples, it is biased.

        Parameters
        ----------
        means : array, Series, DataFrame or list of them
            In any form that `sample` takes. A missing mean leaves its step unconstrained.
        variances : float, array-like, list of array-like or str
            Positive values: one for all rows, one per row, one such list per sequence, or the name
            of a column.
        start_from : Fit, optional
            The initialization. By default, the MAP estimate from the means alone.
        max_iter, tol
            As for `fit_map`.

        Returns
        -------
        Fit
            Its data is the means, and `search.history` holds the negative divergence.
        """
        data, step_variances = inference.read_moments(self._declared_model, means, variances)
        model, observations = self._declared_model.prepare_fit(data)
        start = results.get_initial_values(unwrap_start_from(start_from))
        result = inference.fit_mdi(model, observations, step_variances, start, max_iter, tol)
        fitted = results.FittedModel(model, result, observations)
        results.emit_fit_warnings(fitted)
        return Fit(fitted)

    def with_parameters(self, **values: ArrayLike) -> Fit:
        """Return a fit that holds known parameter values and no data.

        Parameters
        ----------
        **values : array-like
            The value of each parameter, by its name in `Fit.params`. Labeled values are matched
            by label. Parameters that the model fixes, such as a uniform `initial`, may be omitted.

        Returns
        -------
        Fit
            With a single draw, and `estimate` equal to "known".
        """
        return Fit(results.fix_model(self._declared_model, values))

    def sample_prior_predictive(
        self, data: DataLike, *, draws: int = 500, seed: Seed = None
    ) -> xr.DataTree:
        """Sample parameters from the priors, and data from those, for ArviZ's `plot_ppc_*`.

        Parameters
        ----------
        data : array, Series, DataFrame or list of them
            Determines the steps to simulate, and the scale of the default priors.
        draws : int, default 500
        seed : int or numpy.random.Generator, optional

        Returns
        -------
        xarray.DataTree
            The groups `prior`, `prior_predictive` and `observed_data`, with the dimensions that
            `Fit.sample_predictive` describes.
        """
        model, observations = self._declared_model.prepare_fit(data)
        return results.sample_prior_predictive(model, observations, draws, seed)

    def to_pymc(self, data: DataLike, *, known_states: DataLike = None) -> "pm.Model":
        """Build the PyMC model that defines this HMM.

        Its initial point is a rough fit to the data, because at the center of the priors the
        states are identical and an optimizer cannot separate them. Unlike `fit_map`, this is a
        single initialization.

        Parameters
        ----------
        data, known_states
            As for `sample`.

        Returns
        -------
        pymc.Model
            Its observed variable is `y`, which holds the sequences one after another in time
            order, regardless of the order of the rows in `data`.
        """
        model, observations = self._declared_model.prepare_fit(data, known_states)
        parameters = inference.initialize_support_points(model, observations)
        return model.build_pymc_model(observations, parameters)
