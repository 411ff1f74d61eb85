"""Normal and log-normal families, and the closed forms for independent Normal coordinates."""

import math
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from bayeshmm.data import Sequences
from bayeshmm.emissions import kernels
from bayeshmm.emissions.default_priors import (
    NORMAL_DEFAULT,
    SCALE_DEFAULT,
    build_location_prior,
    build_scale_prior,
    estimate_noise_scale,
)
from bayeshmm.emissions.family import DefaultPriors, Family, SharedNames, ZeroMassLike
from bayeshmm.emissions.family_emission import ClosedFormEmission, create_family_emission
from bayeshmm.emissions.interface import Distribution, Emission, EncodedData
from bayeshmm.emissions.parameter_block import MergeableStatistics, ParameterValues
from bayeshmm.parameters import (
    Draws,
    LikelihoodStatistics,
    Numbers,
    SettingLike,
    Tensor,
    cache_per_draws,
    priors,
)
from bayeshmm.types import Booleans, Floats

# A standard deviation below this fraction of its initial value is degenerate.
_MIN_SCALE_FRACTION = 1e-9
# A coordinate whose residual scale given the others is below this fraction of its own scale is
# collinear with them, up to rounding.
COLLINEARITY_TOLERANCE = 5e-7


class Normal(Family):
    """Normal observations, with mean `mu` and standard deviation `sigma` in each state.

    Parameters
    ----------
    mu : PyMC distribution, array_like or str, optional
        The prior, fixed value or formula of the mean, of shape (state,). The default prior is
        scaled to the data. `pm.Normal.dist(...)` is conjugate.
    sigma : PyMC distribution, array_like or str, optional
        The same for the standard deviation. `pm.math.sqrt(pm.InverseGamma.dist(...))` is conjugate.
    shared : str or list of str, optional
        The parameters that are tied across states.
    """

    domains: ClassVar = {"mu": "real", "sigma": "positive"}
    default_descriptions: ClassVar = {"mu": NORMAL_DEFAULT, "sigma": SCALE_DEFAULT}

    def __init__(
        self, mu: SettingLike = None, sigma: SettingLike = None, *, shared: SharedNames = ()
    ) -> None:
        super().__init__(mu=mu, sigma=sigma, shared=shared)

    def dist(self, mu: Tensor, sigma: Tensor) -> Distribution:
        import pymc as pm

        return pm.Normal.dist(mu, sigma)

    def default_priors(self, y: Floats) -> DefaultPriors:
        return {"mu": build_location_prior(y), "sigma": build_scale_prior(estimate_noise_scale(y))}

    def sample_values(self, rng: np.random.Generator, mu: Floats, sigma: Floats) -> Floats:
        return mu + sigma * rng.standard_normal(mu.shape)

    def cumulative(self, y: Floats, mu: Floats, sigma: Floats) -> Floats:
        from scipy.special import ndtr

        return ndtr((y - mu) / sigma)


class LogNormal(Normal):
    """Positive values whose logarithm has mean `mu` and standard deviation `sigma` in each state.

    Parameters
    ----------
    mu, sigma : PyMC distribution, array_like or str, optional
        The prior, fixed value or formula of each, of shape (state,), as for `Normal`.
    shared : str or list of str, optional
        The parameters that are tied across states.
    zero_mass : bool, PyMC distribution or array_like, default False
        Whether to allow exact zeros, or the prior or fixed value of their probability `zero`.
    """

    support = "positive"

    def __init__(
        self,
        mu: SettingLike = None,
        sigma: SettingLike = None,
        *,
        shared: SharedNames = (),
        zero_mass: ZeroMassLike = False,
    ) -> None:
        Family.__init__(self, mu=mu, sigma=sigma, shared=shared, zero_mass=zero_mass)

    def dist(self, mu: Tensor, sigma: Tensor) -> Distribution:
        import pymc as pm

        return pm.LogNormal.dist(mu, sigma)

    def default_priors(self, y: Floats) -> DefaultPriors:
        # For constant data, the Normal's scales would depend on log(y), and so on the units.
        if y.min() == y.max():
            mu = priors.Normal(np.log(y[0]), np.array(1.0), from_data=True)
            return {"mu": mu, "sigma": build_scale_prior(1.0)}
        return super().default_priors(np.log(y))

    def sample_values(self, rng: np.random.Generator, mu: Floats, sigma: Floats) -> Floats:
        return np.exp(super().sample_values(rng, mu, sigma))

    def cumulative(self, y: Floats, mu: Floats, sigma: Floats) -> Floats:
        return super().cumulative(np.log(y), mu, sigma)


# Independent Normal coordinates


def build_density_coefficients(mu: Floats, sigma: Floats) -> Floats:
    """Return the input of `compute_independent_log_density`, for (B, U, C) `mu` and `sigma`."""
    n_draws, n_densities, n_columns = mu.shape
    coefficients = np.empty((n_draws, n_columns, 3, n_densities))
    rows = coefficients.transpose(2, 0, 3, 1)
    with np.errstate(divide="ignore", invalid="ignore"):
        rows[0], rows[1] = -mu, math.sqrt(0.5) / sigma
        rows[2] = np.log(rows[1] / math.sqrt(math.pi))
    return coefficients


def compute_independent_log_density(y: Floats, coefficients: Floats) -> Floats:
    """Return the (B, T, U) log density of (T, C) values `y`, whose NaN entries are skipped."""
    n_draws, _, _, n_densities = coefficients.shape
    result = np.empty((n_draws, len(y), n_densities))
    kernels.build_normal_density_kernel(n_densities)(y, coefficients, result)
    return result


def is_scale_degenerate(sigma: Floats, mu: Floats, initial_scale: Numbers) -> Booleans:
    """Return where `sigma` has collapsed, or has reached the rounding error of `mu`."""
    return np.asarray(sigma < _MIN_SCALE_FRACTION * initial_scale + 1e-14 * abs(mu))


@dataclass(eq=False)
class CoordinateMoments(MergeableStatistics):
    """Weighted sums of powers 0, 1 and 2 of y - `center`, each (B, U, C)."""

    center: Floats
    weight: Floats
    first: Floats
    second: Floats

    @classmethod
    def from_data(cls, y: Floats, center: Floats, weights: Floats) -> Self:
        """Return the moments of (T, C) values `y`, whose NaN entries are skipped."""
        n_draws, n_densities, n_columns = center.shape
        n_lanes = kernels.get_lane_count(n_densities)
        n_repeated, n_aligned = -n_densities % n_lanes, n_densities - n_densities % n_lanes
        sums = np.zeros((n_draws, n_columns, 3, n_densities + n_repeated))
        by_column = np.ascontiguousarray(center.transpose(0, 2, 1))
        kernels.build_normal_moments_kernel(n_densities)(y, by_column, weights, sums)
        if n_repeated:
            sums[..., n_aligned:n_densities] = sums[..., n_aligned + n_repeated :]
        by_power = sums[..., :n_densities].transpose(2, 0, 3, 1)
        return cls(center, by_power[0], by_power[1], by_power[2])

    def merge_statistics(self, other: Self) -> Self:
        sums = self.weight + other.weight, self.first + other.first, self.second + other.second
        return type(self)(self.center, *sums)

    def sum_squared_residuals(self, mu: Floats) -> Floats:
        """Return the weighted sum of (y - mu)^2."""
        shift = mu - self.center
        return np.maximum(self.second + shift * (self.weight * shift - 2 * self.first), 0.0)

    def compute_mean_likelihood(self, sigma: Floats) -> tuple[Floats, Floats]:
        """Return the natural parameters of the Normal likelihood of the mean."""
        variance = sigma**2
        return self.weight / variance, (self.first + self.weight * self.center) / variance

    def sum_log_density(self, mu: Floats, sigma: Floats) -> Floats:
        """Return the (B, U) weighted log density, up to a constant."""
        terms = -self.weight * np.log(sigma) - self.sum_squared_residuals(mu) / (2 * sigma**2)
        return np.asarray(terms.sum(axis=-1))


class NormalMoments(CoordinateMoments):
    """The moments of one column, for the parameters `mu` and `sigma`."""

    def compute_expected_log_density(self, values: ParameterValues) -> Floats:
        return self.sum_log_density(values["mu"][..., None], values["sigma"][..., None])

    def get_conjugate_update(self, name: str, values: ParameterValues) -> LikelihoodStatistics:
        if name == "mu":
            a, b = self.compute_mean_likelihood(values["sigma"][..., None])
            return LikelihoodStatistics(priors.Normal, a[..., 0], b[..., 0])
        squares = self.sum_squared_residuals(values["mu"][..., None])
        return LikelihoodStatistics(priors.RootInverseGamma, self.weight[..., 0], squares[..., 0])


@create_family_emission.register(Normal)
class NormalEmission[D: EncodedData](ClosedFormEmission[D]):
    """The closed forms of `Normal`."""

    @cache_per_draws
    def _compute_coefficients(self, draws: Draws) -> Floats:
        mu, sigma = self.block.get_density_values(draws).values()
        return build_density_coefficients(mu[..., None], sigma[..., None])

    def compute_log_density(self, draws: Draws, encoded: EncodedData) -> Floats:
        return compute_independent_log_density(encoded.values, self._compute_coefficients(draws))

    def compute_stepwise_log_density(self, values: ParameterValues, encoded: EncodedData) -> Floats:
        return priors.Normal(values["mu"], values["sigma"]).compute_log_terms(encoded.values)

    def compute_statistics(
        self, draws: Draws, encoded: EncodedData, weights: Floats
    ) -> list[object]:
        center = self.block.get_density_values(draws)["mu"][..., None]
        return [NormalMoments.from_data(encoded.values, center, weights)]

    def find_degenerate_draws(self, draws: Draws, encoded: D) -> Booleans:
        mu, sigma = self.block.get_density_values(draws).values()
        parameter = self.parameters[f"{self.block.prefix}sigma"]
        is_degenerate = is_scale_degenerate(sigma, mu, parameter.min_default_initial_value)
        if not parameter.is_free or not np.count_nonzero(is_degenerate):  # faster than `any`
            return np.zeros(len(sigma), dtype=np.bool_)
        return np.asarray(is_degenerate.any(axis=1))


@dataclass(eq=False)
class _LogNormalData(EncodedData):
    logarithms: EncodedData


@create_family_emission.register(LogNormal)
class _LogNormalEmission(NormalEmission[_LogNormalData]):
    """The closed forms of `Normal` for log(y), with the Jacobian."""

    def encode_data(self, data: Sequences) -> _LogNormalData:
        values = self.family.read_values(data)
        return _LogNormalData(values, EncodedData(np.log(values)))

    def compute_log_density(self, draws: Draws, encoded: EncodedData) -> Floats:
        logarithms = _get_logarithms(encoded)
        result = super().compute_log_density(draws, logarithms)
        result -= np.nan_to_num(logarithms.values)
        return result

    def compute_stepwise_log_density(self, values: ParameterValues, encoded: EncodedData) -> Floats:
        logarithms = _get_logarithms(encoded)
        return super().compute_stepwise_log_density(values, logarithms) - logarithms.values

    def compute_statistics(
        self, draws: Draws, encoded: EncodedData, weights: Floats
    ) -> list[object]:
        return super().compute_statistics(draws, _get_logarithms(encoded), weights)


def _get_logarithms(encoded: EncodedData) -> EncodedData:
    assert isinstance(encoded, _LogNormalData)
    return encoded.logarithms


# Fitting to moments instead of observations


def get_normal_moments(emission: Emission, draws: Draws) -> tuple[Floats, Floats]:
    """Return each state's (B, K) mean and variance, or raise a TypeError if it is not Normal."""
    # The moments of a log-normal density are not its `mu` and `sigma**2`.
    if not isinstance(emission, NormalEmission) or isinstance(emission, _LogNormalEmission):
        raise TypeError(f"this needs bh.Normal() emissions with no formula, got {emission!r:.60}")
    mu, sigma = emission.block.get_density_values(draws).values()
    return mu, sigma**2


def build_normal_statistics(center: Floats, *sums: Floats) -> list[object]:
    """Return the statistics for (B, K) weighted `sums` of powers 0, 1 and 2 of y - `center`."""
    return [NormalMoments(*(x[..., None] for x in (center, *sums)))]
