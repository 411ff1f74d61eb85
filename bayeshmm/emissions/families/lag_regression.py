"""The Normal regression on lags behind `AR` and `VAR`: densities, statistics and updates.

The Q = p C lags of a step form one row x, the latest first. With a switching mean, each of the K
states has one regression for each of H histories of earlier states; otherwise H is 1. The trellis
state is history * K + state. The *location* is the parameter `intercept` or `mu`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple, Self

import numpy as np

from bayeshmm import parallel
from bayeshmm.emissions.parameter_block import (
    DensityStatistics,
    MergeableStatistics,
    ParameterBlock,
    ParameterValues,
)
from bayeshmm.parameters import (
    CustomConjugacyCheck,
    CustomGibbsStep,
    CustomMaximization,
    Draws,
    InverseWishart,
    LikelihoodStatistics,
    Numbers,
    Parameter,
    Parameters,
    compute_cholesky_factors,
    get_diagonals,
    maximize_conjugate,
    maximize_numerically,
    multiply_matrix_vector,
    priors,
    run_default_conjugacy_check,
    run_default_gibbs_step,
    select_free_parameters,
)
from bayeshmm.types import Floats, Integers

_NORMAL_LIKELIHOOD = LikelihoodStatistics(priors.Normal, np.zeros(()), np.zeros(()))


class LinearGaussian(NamedTuple):
    """Regressions in which y has the mean `constant` + x `coefficients`."""

    coefficients: Floats  # (B, K, Q, C)
    constant: Floats  # (B, K, H, C)
    pivot: Floats  # (B, K, H, Q): the x at which the mean does not depend on `coefficients`

    def compute_residuals(self, design: Floats, whitening: Floats) -> Floats:
        """Return the (B, T, H K, C) residuals of the rows [x, y, 1], times `whitening`."""
        n_draws, n_states, n_lags, n_columns = self.coefficients.shape
        shape = (n_draws, n_lags + n_columns + 1, self.constant.shape[2], n_states, n_columns)
        matrix = np.empty(shape)
        by_state = matrix.transpose(0, 3, 2, 1, 4)
        by_state[..., :n_lags, :] = -(self.coefficients @ whitening.mT)[:, :, None]
        by_state[..., n_lags:-1, :] = whitening.mT[:, :, None]
        by_state[..., -1, :] = -self.constant @ whitening.mT
        residuals = design @ matrix.reshape(*shape[:2], -1)
        return np.asarray(residuals.reshape(n_draws, len(design), -1, n_columns))

    def compute_log_density(self, design: Floats, whitening: Floats) -> Floats:
        """Return the (B, T, H K) log density, which is 0 for a row of zeros."""
        z = self.compute_residuals(design, whitening * math.sqrt(0.5))
        result = np.square(z, out=z)[..., 0] if z.shape[3] == 1 else np.vecdot(z, z)
        log_peak = np.log(get_diagonals(whitening) / math.sqrt(2 * math.pi)).sum(axis=-1)
        np.subtract(np.tile(log_peak, self.constant.shape[2])[:, None], result, out=result)
        result[:, design[:, -1] == 0] = 0.0
        return np.asarray(result)

    def select_constant_histories(self) -> LinearGaussian:
        """Return for each state only the history that consists of that state."""
        n_states, n_histories = self.constant.shape[1:3]
        states = np.arange(n_states)
        histories = states * ((n_histories - 1) // max(n_states - 1, 1))
        return LinearGaussian(self.coefficients, *(x[:, states, histories, None] for x in self[1:]))


@cache
def build_histories(n_states: int, order: int) -> Integers:
    """Return the (H, p) earlier states of each history, the latest first. Do not modify them."""
    return np.arange(n_states**order)[:, None] // n_states ** np.arange(order) % n_states


class Parameterization(NamedTuple):
    """The map from a family's parameters (location, `rho`, noise) to its regressions."""

    order: int
    switches_mean: bool
    multivariate: bool  # whether the noise parameter is `cov` rather than `sigma`
    # Sums are taken about this (C,) mean of the fitted data, for accuracy. No result depends on it.
    data_mean: Numbers = 0.0

    @property
    def location_name(self) -> str:
        return "mu" if self.switches_mean else "intercept"

    @property
    def noise_name(self) -> str:
        return "cov" if self.multivariate else "sigma"

    def factor_noise(self, noise: Floats) -> tuple[Floats, Floats]:
        """Return the (B, K, C, C) Cholesky factors of the noise covariance, and their inverses."""
        if self.multivariate:
            return compute_cholesky_factors(noise)
        return noise[..., None, None], 1 / noise[..., None, None]

    def build_regression(self, values: ParameterValues) -> LinearGaussian:
        """Return the regressions for (B, K, ...) `values`."""
        n_draws, n_states = leading = values["rho"].shape[:2]
        location = values[self.location_name].reshape(*leading, 1, -1)
        n_columns = location.shape[-1]
        matrices = values["rho"].reshape(*leading, -1, n_columns, n_columns)
        coefficients = matrices.mT.reshape(*leading, -1, n_columns)
        if not self.switches_mean:
            pivot = np.zeros((*leading, 1, self.order, n_columns)) + self.data_mean
            return LinearGaussian(coefficients, location, pivot.reshape(*leading, 1, -1))
        earlier_means = location[:, build_histories(n_states, self.order)]
        pivot = earlier_means.reshape(n_draws, 1, -1, self.order * n_columns)
        constant = location - pivot @ coefficients
        return LinearGaussian(coefficients, constant, pivot.repeat(n_states, axis=1))


@dataclass(eq=False)
class LagMoments(MergeableStatistics):
    """Weighted sums of v = [x - pivot, residual] under the regressions `center`.

    Because `center` is nearly right, the sums lose no precision to the level of the data.
    """

    parameterization: Parameterization
    center: LinearGaussian
    weight: Floats  # (B, K, H)
    first: Floats  # (B, K, H, Q + C)
    second: Floats  # (B, K, Q + C, Q + C), summed over the histories

    @classmethod
    def from_data(
        cls,
        parameterization: Parameterization,
        values: ParameterValues,
        design: Floats,
        weights: Floats,
    ) -> Self:
        """Return the moments of the rows [x, y, 1] of `design`, with (B, T, H K) `weights`."""
        regression = parameterization.build_regression(values)
        center = regression.select_constant_histories()
        n_draws, n_states, n_lags, _ = regression.coefficients.shape
        size, n_histories = design.shape[1], regression.constant.shape[2]
        transform = np.tile(np.eye(size), (n_draws, n_states, 1, 1))
        transform[..., n_lags:-1, :n_lags] = -center.coefficients.mT
        transform[..., :-1, -1] = -np.concatenate([center.pivot, center.constant], axis=-1)[:, :, 0]
        first = np.zeros((n_draws, n_states, size, n_histories))
        second = np.zeros((n_draws, n_states, size - 1, size - 1))
        by_state = weights.reshape(n_draws, -1, n_histories, n_states).transpose(0, 3, 1, 2)
        for batch in parallel.split_batches(len(design), n_draws * n_states * size):
            batch_weights = np.ascontiguousarray(by_state[:, :, batch])
            v = transform @ design[batch].T
            first += v @ batch_weights
            state_weights = (batch_weights @ np.ones(n_histories))[:, :, None]
            second += (v[:, :, :-1] * state_weights) @ v[:, :, :-1].mT
        return cls(parameterization, center, first[:, :, -1], first[:, :, :-1].mT, second)

    def merge_statistics(self, other: Self) -> Self:
        sums = self.weight + other.weight, self.first + other.first, self.second + other.second
        return type(self)(self.parameterization, self.center, *sums)

    def transform_moments(self, regression: LinearGaussian) -> tuple[Floats, Floats]:
        """Return `first` and `second` under `regression`."""
        center, n_lags = self.center, regression.coefficients.shape[2]
        change = regression.coefficients - center.coefficients
        transform = np.tile(np.eye(self.second.shape[-1]), (*change.shape[:2], 1, 1))
        transform[..., :n_lags, n_lags:] = -change
        residual_offset = center.constant - regression.constant - center.pivot @ change
        offset = np.concatenate([center.pivot - regression.pivot, residual_offset], axis=-1)
        transformed = self.first @ transform
        first = transformed + self.weight[..., None] * offset
        second = transform.mT @ self.second @ transform + transformed.mT @ offset
        return first, second + offset.mT @ first

    def _compute_scatter(self, values: ParameterValues) -> tuple[Floats, Floats]:
        """Return the (B, K) weights and (B, K, C, C) sums of outer products of residuals."""
        regression = self.parameterization.build_regression(values)
        n_columns = regression.coefficients.shape[3]
        scatter = self.transform_moments(regression)[1][..., -n_columns:, -n_columns:]
        return self.weight.sum(axis=2), scatter

    def compute_expected_log_density(self, values: ParameterValues) -> Floats:
        weight, scatter = self._compute_scatter(values)
        whitening = self.parameterization.factor_noise(values[self.parameterization.noise_name])[1]
        squares = ((whitening @ scatter) * whitening).sum(axis=(2, 3))
        return np.asarray(weight * np.log(get_diagonals(whitening)).sum(axis=2) - squares / 2)

    def get_conjugate_update(
        self, name: str, values: ParameterValues
    ) -> LikelihoodStatistics | None:
        """Return the likelihood of the noise. `AutoregressionBlock` updates the others."""
        if name != self.parameterization.noise_name:
            return None
        weight, scatter = self._compute_scatter(values)
        if self.parameterization.multivariate:
            symmetric = (scatter + scatter.mT) / 2
            return LikelihoodStatistics(InverseWishart, weight[..., None, None], symmetric)
        squares = np.maximum(scatter[..., 0, 0], 0.0)
        return LikelihoodStatistics(priors.RootInverseGamma, weight, squares)


def _compute_kronecker(left: Floats, right: Floats) -> Floats:
    """Return the Kronecker products of two stacks of matrices."""
    product = left[..., :, None, :, None] * right[..., None, :, None, :]
    return product.reshape(*product.shape[:-4], left.shape[-2] * right.shape[-2], -1)


def _expand_prior(
    parameter: Parameter, draws: Draws, shape: tuple[int, ...]
) -> tuple[Floats, Floats]:
    """Return the diagonal precision matrices of a Normal prior, and its gradient in `shape`."""
    precision, gradient = np.zeros(shape), np.zeros(shape)
    if not parameter.ignores_prior:
        value, prior = draws[parameter.name], parameter.prior
        assert isinstance(prior, priors.Normal)
        precision = np.broadcast_to(prior.sigma**-2.0, value.shape)
        precision, gradient = (
            precision.reshape(shape),
            (precision * (prior.mu - value)).reshape(shape),
        )
    return precision[..., None] * np.eye(shape[-1]), gradient


class AutoregressionBlock(
    ParameterBlock,
    CustomMaximization[LagMoments],
    CustomGibbsStep[LagMoments],
    CustomConjugacyCheck[DensityStatistics],
):
    """Updates `rho`, the location and the noise in turn, each given the others."""

    parameterization: Parameterization

    def maximize_parameters(
        self, parameters: Parameters, draws: Draws, statistics: LagMoments
    ) -> Draws:
        draws = self._update_linear(parameters, draws, statistics, priors.Normal.compute_mode)
        free = select_free_parameters(self, parameters, self._get_other_names(parameters))
        draws, remaining = maximize_conjugate(self, free, draws, statistics)
        if not remaining:
            return draws
        # A state's mean enters the densities of other states, so the problem is not separable.
        objective = partial(self.compute_expected_log_density, statistics=statistics)
        return maximize_numerically(remaining, draws, objective)

    def resample_parameters(
        self, parameters: Parameters, draws: Draws, statistics: LagMoments, rng: np.random.Generator
    ) -> Draws:
        sample_normal = partial(priors.Normal.sample_natural, rng)
        draws = self._update_linear(parameters, draws, statistics, sample_normal)
        names = self._get_other_names(parameters)
        return run_default_gibbs_step(self, parameters, draws, statistics, rng, names)

    def find_nonconjugate_parameters(
        self, parameters: Parameters, draws: Draws, statistics: DensityStatistics
    ) -> list[Parameter]:
        names = self._get_other_names(parameters)
        return run_default_conjugacy_check(self, parameters, draws, statistics, names)

    def _select_linear(self, parameters: Parameters) -> dict[str, Parameter]:
        """Return those of `rho` and the location that are free and conjugate, by short name."""
        names = ("rho", self.parameterization.location_name)
        pairs = ((name, parameters[self.prefix + name]) for name in names)
        return {name: p for name, p in pairs if p.is_free and p.is_conjugate_to(_NORMAL_LIKELIHOOD)}

    def _get_other_names(self, parameters: Parameters) -> set[str]:
        return self.parameters.keys() - {p.name for p in self._select_linear(parameters).values()}

    def _sum_if_shared(self, name: str, terms: Floats) -> Floats:
        return terms.sum(axis=1, keepdims=True) if name in self.shared else terms

    def _update_linear(
        self,
        parameters: Parameters,
        draws: Draws,
        statistics: LagMoments,
        solve: Callable[[Floats, Floats], Floats],
    ) -> Draws:
        """Update `rho` and then the location. `solve` maps natural parameters to a change."""
        linear, draws, form = self._select_linear(parameters), dict(draws), self.parameterization
        with np.errstate(all="ignore"):
            whitening = form.factor_noise(self.get_density_values(draws)[form.noise_name])[1]
            precision = whitening.mT @ whitening
            for name, parameter in linear.items():
                if name == "rho":
                    intercept = linear.get("intercept")
                    a, b = self._expand_rho(intercept, draws, statistics, precision)
                else:
                    a, b = self._expand_location(draws, statistics, precision)
                prior_precision, prior_gradient = _expand_prior(parameter, draws, b.shape)
                change = solve(a + prior_precision, b + prior_gradient)
                value = draws[parameter.name]
                change = np.where(np.isfinite(change), change, 0.0).reshape(value.shape)
                draws[parameter.name] = value + change
        return draws

    def _expand_rho(
        self, intercept: Parameter | None, draws: Draws, statistics: LagMoments, precision: Floats
    ) -> tuple[Floats, Floats]:
        """Return the precision and gradient of the likelihood of a change in `rho`, by state.

        A free `intercept` is integrated out where possible. For data far from 0 the two are nearly
        collinear, so alternating updates would converge very slowly.
        """
        regression = self.parameterization.build_regression(self.get_density_values(draws))
        n_draws, n_states, n_lags, n_columns = regression.coefficients.shape
        if "intercept" in self.shared and "rho" not in self.shared:
            intercept = None
        if intercept is None and not self.parameterization.switches_mean:
            regression = regression._replace(pivot=0 * regression.pivot)
        first, second = statistics.transform_moments(regression)
        a = _compute_kronecker(precision, second[..., :n_lags, :n_lags])
        b = (precision @ second[..., n_lags:, :n_lags]).reshape(n_draws, n_states, -1)
        if intercept is not None:
            # With the intercept measured at the pivot, its prior also involves `rho`.
            pivot = _compute_kronecker(np.eye(n_columns), regression.pivot[0, 0].T)
            terms = (
                a,
                b,
                _compute_kronecker(precision, first[..., :n_lags].mT),
                statistics.weight[..., None] * precision,
                multiply_matrix_vector(precision, first[:, :, 0, n_lags:]),
            )
            a, b, cross, intercept_a, intercept_b = (
                self._sum_if_shared("intercept", term) for term in terms
            )
            prior_a, prior_b = _expand_prior(intercept, draws, intercept_b.shape)
            cross = cross - pivot @ prior_a
            whitening = compute_cholesky_factors(intercept_a + prior_a)[1]
            # A state without weight gives NaN, which must not reach a shared `rho`.
            gain = np.nan_to_num(cross @ whitening.mT @ whitening)
            a = a + pivot @ prior_a @ pivot.T - gain @ cross.mT
            b = b - prior_b @ pivot.T - multiply_matrix_vector(gain, intercept_b + prior_b)
        # From the order (column, lag, source) of the Kronecker products to (lag, column, source).
        indices = np.arange(n_columns * n_lags).reshape(n_columns, -1, n_columns)
        order = indices.swapaxes(0, 1).ravel()
        a, b = self._sum_if_shared("rho", a), self._sum_if_shared("rho", b)
        return a[..., order[:, None], order], b[..., order]

    def _expand_location(
        self, draws: Draws, statistics: LagMoments, precision: Floats
    ) -> tuple[Floats, Floats]:
        """Return the same for the location. Switching means are updated for all states jointly."""
        regression = self.parameterization.build_regression(self.get_density_values(draws))
        n_states, n_lags, n_columns = regression.coefficients.shape[1:]
        gradient = statistics.transform_moments(regression)[0][..., n_lags:] @ precision
        if not self.parameterization.switches_mean:
            a, b = statistics.weight[..., None] * precision, gradient[:, :, 0]
            return self._sum_if_shared("intercept", a), self._sum_if_shared("intercept", b)
        selection = np.ones((n_states, 1)) if "mu" in self.shared else np.eye(n_states)
        histories = build_histories(n_states, self.parameterization.order)
        current = _compute_kronecker(selection[..., None], np.eye(n_columns))
        earlier = _compute_kronecker(selection[histories].mT, np.eye(n_columns))
        # (B, K, H, entries of mu, C): the derivative of each regression's constant.
        jacobian = current[:, None] - earlier @ regression.coefficients[:, :, None]
        weighted = jacobian @ (statistics.weight[..., None, None] * precision[:, :, None])
        a, b = weighted @ jacobian.mT, multiply_matrix_vector(jacobian, gradient)
        return a.sum(axis=(1, 2))[:, None], b.sum(axis=(1, 2))[:, None]
