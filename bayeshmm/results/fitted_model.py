"""`FittedModel`: a model with its inference result and the data that it was fitted to."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import xarray as xr

from bayeshmm.inference import InferenceResult, MultiStartResult
from bayeshmm.model import ConjugateModel, DeclaredModel, Model, Observations
from bayeshmm.parameters import Draws, DrawsCache, Parameters, count_draws, select_draws
from bayeshmm.results.convergence import compute_diagnostics, find_convergence_warnings
from bayeshmm.results.labeling import (
    build_observation_dataset,
    build_parameter_dataset,
    build_posterior_dataset,
)
from bayeshmm.results.standard_errors import StandardErrors, compute_standard_errors


@dataclass(frozen=True, eq=False, repr=False)
class FittedModel:
    """The state behind a `Fit`, and the first argument of every query function.

    Derived values are cached on the instance, so `dataclasses.replace` discards them. Members
    that `Fit` exposes under the same name are documented there.
    """

    model: Model
    result: InferenceResult
    # None for known parameters, and for a fit to Dask data.
    observations: Observations | None = None

    @property
    def states(self) -> tuple[Hashable, ...]:
        return self.model.states

    @property
    def estimate(self) -> str:
        return self.result.estimate

    @property
    def method(self) -> str:
        return self.result.method

    @property
    def search(self) -> MultiStartResult | None:
        return self.result.search

    @property
    def draws(self) -> Draws:
        return self.result.draws

    @property
    def n_draws(self) -> int:
        return count_draws(self.result.draws)

    @property
    def is_exact_posterior(self) -> bool:
        """Whether the draws are independent samples from a closed-form posterior."""
        return self.estimate == "posterior" and self.method == "exact"

    @cached_property
    def point(self) -> Draws:
        """The point estimate or the posterior mean, as a batch of one draw."""
        if self.is_exact_posterior and isinstance(self.model, ConjugateModel):
            return self.model.compute_posterior_mean(self.require_observations("params"))
        return self.draws if self.n_draws == 1 else self.model.parameters.compute_mean(self.draws)

    @property
    def params(self) -> xr.Dataset:
        return build_parameter_dataset(self.model.parameters, self.point)

    @cached_property
    def draws_cache(self) -> DrawsCache:
        """Values that depend only on a single draw, shared by successive queries."""
        return DrawsCache()

    @cached_property
    def standard_errors(self) -> StandardErrors:
        """The standard errors of a point estimate, for each row of `build_row_index`."""
        return compute_standard_errors(self.model, self.result, self.observations)

    @cached_property
    def idata(self) -> xr.DataTree:
        parameters = self.model.parameters
        posterior = build_posterior_dataset(parameters, self.draws, self.result.n_chains)
        groups = {"posterior": posterior}
        if sample_stats := self.result.sample_stats:
            variables = {name: (("chain", "draw"), values) for name, values in sample_stats.items()}
            groups["sample_stats"] = xr.Dataset(variables, posterior[["chain", "draw"]].coords)
        if fixed := {name: p for name, p in parameters.items() if name not in posterior.data_vars}:
            groups["constant_data"] = build_parameter_dataset(Parameters(fixed), self.point)
        if (observations := self.observations) is not None:
            groups["observed_data"] = build_observation_dataset(
                self.model.variables, observations.encoded.values.copy(), observations.data
            )
        return xr.DataTree.from_dict(groups)

    @cached_property
    def diagnostics(self) -> pd.DataFrame:
        return compute_diagnostics(self.model.parameters, self.result)

    @property
    def has_cached_diagnostics(self) -> bool:
        return "diagnostics" in vars(self)

    @property
    def relative_efficiency(self) -> float:
        """The bulk effective sample size per draw, averaged over the parameters."""
        if self.is_exact_posterior:
            return 1.0
        return float(np.nan_to_num(self.diagnostics["ess_bulk"].mean() / self.n_draws, nan=1.0))

    @cached_property
    def _convergence_warnings(self) -> list[str]:
        if self.estimate != "posterior" or self.is_exact_posterior:
            return []
        return find_convergence_warnings(self.diagnostics, self.result)

    @property
    def converged(self) -> bool:
        if self.estimate == "posterior":
            return not self._convergence_warnings
        return self.search is None or self.search.converged

    @property
    def warnings(self) -> list[str]:
        return [*self.result.warnings, *self._convergence_warnings]

    def sample_draw_indices(self, n_samples: int, rng: np.random.Generator) -> np.ndarray:
        """Return `n_samples` random draw indices, none repeated until all have been used."""
        return np.resize(rng.permutation(self.n_draws), n_samples)

    def sample_draws(self, n_samples: int, rng: np.random.Generator) -> Draws:
        """Return the draws at `sample_draw_indices(n_samples, rng)`."""
        return select_draws(self.draws, self.sample_draw_indices(n_samples, rng))

    def replace_draws(self, draws: Draws) -> Self:
        """Return a copy that has `draws` in place of the fitted ones."""
        return replace(self, result=replace(self.result, draws=draws))

    def require_observations(self, operation: str) -> Observations:
        """Return the fitted data, or raise a `ValueError` that names `operation`."""
        if self.observations is None:
            raise ValueError(
                f"{operation} needs fitted data, but a fit of known parameters or of Dask data "
                "holds none"
            )
        return self.observations

    def require_declared_model(self, operation: str) -> DeclaredModel:
        """Return the model if it is a declared one, or raise a `TypeError` naming `operation`."""
        if not isinstance(self.model, DeclaredModel):
            raise TypeError(
                f"{operation} needs a declared model such as bh.HMM, whose priors it can use; "
                "compare user-defined PyMC models with loo"
            )
        return self.model
