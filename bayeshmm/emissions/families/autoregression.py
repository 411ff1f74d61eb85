"""Autoregressive Normal families, for one column or a vector. Shapes are as in `lag_regression`."""

import math
from collections.abc import Mapping
from copy import replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
from numba import types

from bayeshmm.data import Sequences
from bayeshmm.emissions.default_priors import (
    MAX_SCALE_SAMPLE,
    NORMAL_DEFAULT,
    SCALE_DEFAULT,
    build_covariance_prior,
    build_location_prior,
    build_scale_prior,
    estimate_noise_scale,
)
from bayeshmm.emissions.families.lag_regression import (
    AutoregressionBlock,
    LagMoments,
    LinearGaussian,
    Parameterization,
    build_histories,
)
from bayeshmm.emissions.families.normal import COLLINEARITY_TOLERANCE
from bayeshmm.emissions.family import DefaultPriors, SharedNames, get_setting_shape
from bayeshmm.emissions.family_emission import create_family_emission
from bayeshmm.emissions.interface import CdfPair, Distribution, Lags
from bayeshmm.emissions.lags import LaggedData, LaggedEmission, LaggedFamily
from bayeshmm.parameters import Axes, Draws, SettingLike, Tensor, get_diagonals, priors
from bayeshmm.trellis.compiling import Kernel, input_array, kernel, output_array
from bayeshmm.types import Booleans, Floats, Integers
from bayeshmm.validation import validate_choice

# Noise below this fraction of its initial value indicates an exact fit.
_MIN_NOISE_FRACTION = 1e-6


class Autoregression(LaggedFamily):
    """A Normal regression on the last `order` values. The last of `domains` is its noise."""

    def __init__(
        self,
        order: int,
        switching: str,
        shared: SharedNames,
        gaps: str,
        settings: dict[str, SettingLike],
    ) -> None:
        validate_choice("switching", switching, ("intercept", "mean"))
        self.switching = switching
        location, unused = ("mu", "intercept") if switching == "mean" else ("intercept", "mu")
        if settings.pop(unused) is not None:
            raise ValueError(
                f"{unused} is not a parameter with switching={switching!r}; "
                'switching="mean" has mu, and "intercept" has intercept'
            )
        noise, noise_domain = list(self.domains.items())[-1]
        # The class attribute names the location of the default form.
        vars(self)["domains"] = {location: "real", "rho": "real", noise: noise_domain}
        self._set_lag_options(order, gaps)
        super().__init__(shared=shared, zero_mass=False, **settings)

    def get_options(self) -> dict[str, object]:
        return super().get_options() | ({"switching": "mean"} if self.switching == "mean" else {})

    def get_core_axes(self, name: str) -> Axes:
        return {"lag": tuple(range(1, self.order + 1))} if name == "rho" else {}

    @property
    def _location_name(self) -> str:
        return next(iter(self.domains))

    def _build_regression_priors(self, y: Floats) -> tuple[priors.Normal, priors.Normal]:
        """Return the priors of the (C,) location and of each lag's (C, C) `rho`, for (n, C) `y`."""
        location = build_location_prior(y)
        scale_ratios = location.sigma[:, None] / location.sigma
        if self.switching == "intercept":
            # The intercept is the mean minus the lags' contribution, and has the variance of both.
            scale = np.sqrt(location.sigma**2 + self.order * scale_ratios**2 @ location.mu**2)
            location = priors.Normal(location.mu, scale, from_data=True)
        return location, priors.Normal(np.array(0.0), scale_ratios, from_data=True)

    def _estimate_innovations(self, y: Floats) -> Floats:
        """Return the residuals of one regression of (n, C) `y` on its lags, or a short `y`."""
        y, order = y[:MAX_SCALE_SAMPLE], self.order
        y = y[~np.isnan(y).any(axis=1)]
        if len(y) < 3 * (order * y.shape[1] + 1) + order:
            return y
        scale = np.where(y.std(axis=0) > 0, y.std(axis=0), 1.0)
        y = (y - y.mean(axis=0)) / scale
        x = np.hstack([y[order - lag : -lag] for lag in range(1, order + 1)])
        residuals = y[order:] - x @ np.linalg.lstsq(x, y[order:])[0]
        return np.asarray(np.where(residuals.std(axis=0) > 1e-10, residuals, y[order:]) * scale)


class AR(Autoregression):
    """A Normal autoregression in each state, conditional on each sequence's first `order` values.

    With s the state at step t, and Normal noise e of standard deviation `sigma[s]`::

        y[t] = intercept[s] + sum over lags l of rho[s, l] y[t - l] + e
        y[t] = mu[s] + sum over lags l of rho[s, l] (y[t - l] - mu[state at t - l]) + e

    Each parameter takes nothing (a conjugate default prior), a PyMC `.dist()` or a fixed value.

    Parameters
    ----------
    order : int, default 1
        The number of lags.
    intercept : PyMC distribution or array_like, optional
        The intercept of the first form, of shape (state,).
    rho : PyMC distribution or array_like, optional
        The coefficients of lags 1 to `order`, of shape (state, lag). They are not restricted to
        the stationary region.
    sigma : PyMC distribution or array_like, optional
        The standard deviation of the noise, of shape (state,).
    mu : PyMC distribution or array_like, optional
        The mean of the second form, of shape (state,).
    switching : {"intercept", "mean"}, default "intercept"
        The form. After a change of state, the mean approaches its new value gradually in the
        first, and jumps to it in the second. The second is Hamilton's (1989) form, whose trellis
        has K^(order + 1) states.
    shared : str or list of str, optional
        The parameters that are tied across states.
    gaps : {"raise", "restart"}, default "raise"
        Whether a missing value that later ones depend on raises an error, or the likelihood
        conditions on the `order` values after it while the hidden chain continues.
    """

    domains: ClassVar = {"intercept": "real", "rho": "real", "sigma": "positive"}
    default_descriptions: ClassVar = {
        "intercept": NORMAL_DEFAULT,
        "mu": NORMAL_DEFAULT,
        "rho": "Normal(mu=0, sigma=1)",
        "sigma": SCALE_DEFAULT,
    }

    def __init__(
        self,
        order: int = 1,
        intercept: SettingLike = None,
        rho: SettingLike = None,
        sigma: SettingLike = None,
        *,
        mu: SettingLike = None,
        switching: str = "intercept",
        shared: SharedNames = (),
        gaps: str = "raise",
    ) -> None:
        settings = {"intercept": intercept, "mu": mu, "rho": rho, "sigma": sigma}
        super().__init__(order, switching, shared, gaps, settings)

    def dist(self, mean: Tensor, sigma: Tensor) -> Distribution:
        import pymc as pm

        return pm.Normal.dist(mean[..., 0], sigma)

    def default_priors(self, y: Floats) -> DefaultPriors:
        location = self._build_regression_priors(y[:, None])[0]
        innovations = self._estimate_innovations(y[:, None])[:, 0]
        return {
            self._location_name: priors.Normal(location.mu[0], location.sigma[0], from_data=True),
            "rho": priors.Normal(np.array(0.0), np.array(1.0)),
            "sigma": build_scale_prior(estimate_noise_scale(innovations)),
        }


class VAR(Autoregression):
    """A vector autoregression in each state: `AR`, with matrices for `rho` and for the noise.

    Parameters
    ----------
    order : int, default 1
        The number of lags.
    intercept : PyMC distribution or array_like, optional
        The intercept with `switching="intercept"`, of shape (state, feature).
    rho : PyMC distribution or array_like, optional
        The effect of the lagged `feature2` on `feature`, of shape (state, lag, feature, feature2).
    cov : InverseWishart or array_like, optional
        The covariance of the noise, of shape (state, feature, feature2).
    mu : PyMC distribution or array_like, optional
        The mean with `switching="mean"`, of shape (state, feature).
    switching : {"intercept", "mean"}, default "intercept"
        The form, as for `AR`.
    shared : str or list of str, optional
        The parameters that are tied across states.
    gaps : {"raise", "restart"}, default "raise"
        As for `AR`. A partly missing row counts as missing.
    """

    domains: ClassVar = {"intercept": "real", "rho": "real", "cov": "covariance"}
    multivariate = True
    default_descriptions: ClassVar = {
        **dict.fromkeys(("intercept", "mu", "rho"), NORMAL_DEFAULT),
        "cov": "InverseWishart, scaled to the data",
    }

    def __init__(
        self,
        order: int = 1,
        intercept: SettingLike = None,
        rho: SettingLike = None,
        cov: SettingLike = None,
        *,
        mu: SettingLike = None,
        switching: str = "intercept",
        shared: SharedNames = (),
        gaps: str = "raise",
    ) -> None:
        settings = {"intercept": intercept, "mu": mu, "rho": rho, "cov": cov}
        super().__init__(order, switching, shared, gaps, settings)

    def dist(self, mean: Tensor, cov: Tensor) -> Distribution:
        import pymc as pm

        return pm.MvNormal.dist(mean, cov)

    def default_priors(self, y: Floats) -> DefaultPriors:
        innovations = self._estimate_innovations(y)
        noise = np.array(
            [estimate_noise_scale(x) for x in (innovations if len(innovations) else y).T]
        )
        location, rho = self._build_regression_priors(y)
        return {self._location_name: location, "rho": rho, "cov": build_covariance_prior(noise)}

    def get_core_axes(self, name: str) -> Axes:
        dims = ("feature",) if name == self._location_name else ("feature", "feature2")
        return super().get_core_axes(name) | dict.fromkeys(dims, self.response.columns or ())

    def adapt_to_data(self, data: Sequences | None, prefix: str = "") -> Self:
        family = super().adapt_to_data(data, prefix)
        cov, n_columns = self.settings["cov"], len(family.response.columns or ())
        if cov is not None and (shape := get_setting_shape(cov))[-2:] != (n_columns, n_columns):
            raise ValueError(
                f"{prefix}cov must hold {n_columns} by {n_columns} matrices, but has shape {shape}"
            )
        return family


class _AutoregressionData(LaggedData):
    @cached_property
    def design(self) -> Floats:
        """(T, Q + C + 1): the rows [x, y, 1], which are 0 at a step that is not modeled."""
        y = np.where(self.modeled_mask[:, None], self.values, 0.0)
        return np.column_stack([self.lags.reshape(len(y), -1), y, self.modeled_mask])


@kernel(
    input_array(4),
    input_array(3),
    input_array(2, types.int64),
    input_array(1, types.int64),
    output_array(3),
)
def _build_recursion_kernel() -> Kernel[None]:
    """Fill the `rows` of `series` that are NaN with `shocks` plus the regression on their lags."""

    def run_kernel(
        coefficients: Floats, shocks: Floats, states: Integers, rows: Integers, series: Floats
    ) -> None:
        n_columns = series.shape[2]
        for b in range(len(series)):
            for t in range(len(rows)):
                row, state = rows[t], states[b, t]
                if not math.isnan(series[b, row, 0]):
                    continue
                for c in range(n_columns):
                    value = shocks[b, t, c]
                    for lag in range(coefficients.shape[2] // n_columns):
                        for source in range(n_columns):
                            lagged = series[b, row - 1 - lag, source]
                            value += coefficients[b, state, lag * n_columns + source, c] * lagged
                    series[b, row, c] = value

    return run_kernel


@create_family_emission.register(Autoregression)
class _AutoregressionEmission(LaggedEmission[_AutoregressionData]):
    children: tuple[AutoregressionBlock]

    def __init__(self, family: Autoregression) -> None:
        form = Parameterization(family.order, family.switching == "mean", family.multivariate)
        block = AutoregressionBlock(family.settings, family.shared)
        self.family, self.children = family, (replace(block, parameterization=form),)

    @property
    def _form(self) -> Parameterization:
        return self.children[0].parameterization

    @property
    def lags(self) -> Lags:
        order = self.family.order
        return Lags(value_lags=order, state_lags=order if self._form.switches_mean else 0)

    def resolve_priors(self, data: Sequences | None, axes: Axes, prefix: str = "") -> Self:
        if self._form.switches_mean and len(axes) > 1:
            raise ValueError(
                f'switching="mean" needs one mean per state, not one for each of {tuple(axes)}; '
                'use switching="intercept"'
            )
        resolved = super().resolve_priors(data, axes, prefix)
        if data is None or not resolved.parameters.free:
            return resolved
        form = self._form._replace(data_mean=np.nanmean(resolved.family.read_values(data), axis=0))
        return resolved._replace_children(replace(resolved.block, parameterization=form))

    def encode_data(self, data: Sequences) -> _AutoregressionData:
        return self._encode_lags(data, _AutoregressionData)

    # Evaluation

    def _build_regression(self, draws: Draws) -> tuple[LinearGaussian, Floats]:
        """Return the regressions, and the (B, K, ...) noise parameter."""
        values = self.block.get_density_values(draws)
        return self._form.build_regression(values), values[self._form.noise_name]

    def compute_log_density(self, draws: Draws, encoded: _AutoregressionData) -> Floats:
        regression, noise = self._build_regression(draws)
        with np.errstate(divide="ignore", invalid="ignore"):
            return regression.compute_log_density(encoded.design, self._form.factor_noise(noise)[1])

    def compute_cdf(self, draws: Draws, encoded: _AutoregressionData) -> CdfPair:
        from scipy.special import ndtr

        regression, noise = self._build_regression(draws)
        scale = np.linalg.norm(self._form.factor_noise(noise)[0], axis=-1, keepdims=True)
        result = ndtr(regression.compute_residuals(encoded.design, np.eye(scale.shape[2]) / scale))
        result[:, ~encoded.modeled_mask] = np.nan
        return result, result

    def build_distribution(
        self, tensors: Mapping[str, Tensor], data: Sequences, n_states: int | None = None
    ) -> list[Distribution]:
        import pymc as pm

        block, order, switches_mean = self.block, self.family.order, self._form.switches_mean
        n_repeated = None if switches_mean else n_states
        location, rho, noise = block.get_tensors(tensors, n_repeated).values()
        batch_shape, lags = block.get_batch_shape(n_repeated), self._get_graph_lags(data)
        n_densities, n_lags, n_columns = math.prod(batch_shape), lags[0].size, lags.shape[2]
        x = pm.Data(f"{block.prefix}lags_data", lags.reshape(len(lags), -1), shape=(None, n_lags))
        location = location.reshape((n_densities, n_columns))
        matrices = rho.reshape((n_densities, order, n_columns, n_columns))
        coefficients = matrices.transpose(1, 3, 0, 2).reshape((n_lags, n_densities * n_columns))
        lag_terms = (x @ coefficients).reshape((x.shape[0], n_densities, n_columns))
        if not switches_mean:
            mean = (lag_terms + location).reshape((x.shape[0], *batch_shape, n_columns))
            return [self.family.dist(mean, noise)]
        pivot = location[build_histories(n_densities, order)].reshape((-1, n_lags))
        pivot_terms = (pivot @ coefficients).reshape((-1, n_densities, n_columns))
        constant = (location - pivot_terms).reshape((-1, n_columns))
        n_paths = n_densities ** (order + 1)
        paths = np.arange(n_states or n_paths) % n_paths
        states = paths % n_densities
        return [self.family.dist(lag_terms[:, states] + constant[paths], noise[states])]

    # Simulation

    def _fill_series(
        self,
        draws: Draws,
        states: Integers,
        rows: Integers,
        series: Floats,
        rng: np.random.Generator,
    ) -> None:
        regression, noise = self._build_regression(draws)
        draw_indices, factor = np.arange(len(states))[:, None], self._form.factor_noise(noise)[0]
        histories, states = divmod(states, self.block.n_densities)
        shocks = regression.constant[draw_indices, states, histories]
        for c in range(shocks.shape[2]):
            shocks += factor[draw_indices, states, :, c] * rng.standard_normal((*states.shape, 1))
        coefficients = np.ascontiguousarray(regression.coefficients)
        _build_recursion_kernel()(coefficients, shocks, states, rows, series)

    def _sample_presample(self, draws: Draws, states: Integers, rng: np.random.Generator) -> Floats:
        """Return stationary values. A nonstationary state starts at its `mu`, or else at 0."""
        regression = self._build_regression(draws)[0].select_constant_histories()
        n_draws, n_states, n_lags, n_columns = regression.coefficients.shape
        companion = np.tile(np.eye(n_lags, k=-n_columns), (n_draws, n_states, 1, 1))
        companion[..., :n_columns, :] = regression.coefficients.mT
        is_stationary = (abs(np.linalg.eigvals(companion)).max(axis=-1) < 1 - 1e-9)[..., None, None]
        by_lag = regression.coefficients.reshape(n_draws, n_states, -1, n_columns, n_columns)
        lag_polynomial = np.eye(n_columns) - by_lag.sum(axis=2).mT * is_stationary
        stationary_mean = np.linalg.solve(lag_polynomial, regression.constant.mT).mT
        origin = regression.pivot[..., :n_columns] * self._form.switches_mean
        indices = np.arange(len(states))[:, None], states % n_states
        start = np.where(is_stationary, stationary_mean, origin)[indices]
        with np.errstate(all="ignore"):
            return np.where(
                is_stationary[indices], self._run_burn_in(draws, states, start, rng), start
            )

    # Inference

    def compute_statistics(
        self, draws: Draws, encoded: _AutoregressionData, weights: Floats
    ) -> list[object]:
        values = self.block.get_density_values(draws)
        return [LagMoments.from_data(self._form, values, encoded.design, weights)]

    def compute_features(self, encoded: _AutoregressionData) -> Floats:
        """Return y, the residuals of one regression, and their products with the first lag."""
        n_columns, mask = encoded.values.shape[1], encoded.modeled_mask
        rows = encoded.design[mask, :-1] - encoded.design[mask, :-1].mean(axis=0)
        rows /= np.where(rows.std(axis=0) > 0, rows.std(axis=0), 1.0)
        x, y = rows[:, :-n_columns], rows[:, -n_columns:]
        residuals = y - x @ np.linalg.lstsq(x.T @ x, x.T @ y)[0]
        products = residuals * x[:, :n_columns]
        features = np.full((len(mask), 3 * n_columns), np.nan)
        features[mask] = np.hstack([y, residuals, np.sign(products) * np.sqrt(abs(products))])
        return features

    def find_degenerate_draws(self, draws: Draws, encoded: _AutoregressionData) -> Booleans:
        form = self._form
        parameter = self.parameters[self.block.prefix + form.noise_name]
        with np.errstate(all="ignore"):
            factor = form.factor_noise(self.block.get_density_values(draws)[form.noise_name])[0]
            initial = get_diagonals(form.factor_noise(parameter.default_initial_value[None])[0])
            initial_scale = initial.reshape(-1, factor.shape[-1]).min(axis=0)
            minimum = np.maximum(
                _MIN_NOISE_FRACTION * initial_scale, 1e-13 * np.abs(form.data_mean)
            )
            minimum = np.maximum(minimum, COLLINEARITY_TOLERANCE * np.linalg.norm(factor, axis=-1))
        return np.asarray(~(get_diagonals(factor) > minimum).all(axis=(1, 2)) & parameter.is_free)
