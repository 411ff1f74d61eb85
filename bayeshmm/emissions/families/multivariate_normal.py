"""The multivariate Normal family, whose rows may be partly missing."""

import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import ClassVar, Self

import numpy as np

from bayeshmm.data import Sequences
from bayeshmm.emissions import kernels
from bayeshmm.emissions.default_priors import (
    NORMAL_DEFAULT,
    build_covariance_prior,
    build_location_prior,
    estimate_noise_scale,
)
from bayeshmm.emissions.families.normal import (
    COLLINEARITY_TOLERANCE,
    CoordinateMoments,
    build_density_coefficients,
    compute_independent_log_density,
    is_scale_degenerate,
)
from bayeshmm.emissions.family import DefaultPriors, Family, SharedNames, get_setting_shape
from bayeshmm.emissions.family_emission import ClosedFormEmission, create_family_emission
from bayeshmm.emissions.interface import (
    ChildStatistics,
    Distribution,
    EncodedData,
    LatentStatistics,
)
from bayeshmm.emissions.parameter_block import MergeableStatistics, ParameterValues
from bayeshmm.parameters import (
    Axes,
    DiagonalInverseGamma,
    Draws,
    InverseWishart,
    LikelihoodStatistics,
    Prior,
    Setting,
    SettingLike,
    SphericalInverseGamma,
    Tensor,
    compute_cholesky_factors,
    get_diagonals,
    multiply_matrix_vector,
    priors,
)
from bayeshmm.types import Booleans, Floats, Integers
from bayeshmm.validation import validate_choice

_COVARIANCE_FORMS = ("full", "diagonal", "spherical", "shared")
_FORM_ALIASES = {"diag": "diagonal", "tied": "shared"}
# The conjugate prior of each form whose matrices are diagonal.
_DIAGONAL_PRIORS = {"diagonal": DiagonalInverseGamma, "spherical": SphericalInverseGamma}


class MvNormal(Family):
    """Normal vectors, with mean `mu` and covariance `cov` in each state.

    A row may be partly missing. Its density is then the marginal density of the observed entries.

    Parameters
    ----------
    mu : PyMC distribution, array_like or str, optional
        The prior, fixed value or formula of the mean, of shape (state, feature). The default prior
        is conjugate, and scaled to the data.
    cov : prior or array_like, optional
        The prior or the fixed value of the covariance, of shape (state, feature, feature2). A prior
        is `bh.InverseWishart(nu, psi)` for full matrices, or `pm.InverseGamma.dist(...)` for the
        variances of the diagonal and spherical forms. The default is conjugate.
    covariance : {"full", "diagonal", "spherical", "shared"}, default "full"
        "spherical" has one variance in each state, and "shared" has one full matrix without a state
        dimension. "diag" and "tied" are synonyms. `cov` holds matrices in every form.
    shared : str or list of str, optional
        The parameters that are tied across states.
    """

    domains: ClassVar = {"mu": "real", "cov": "covariance"}
    multivariate = True

    def __init__(
        self,
        mu: SettingLike = None,
        cov: SettingLike = None,
        covariance: str = "full",
        *,
        shared: SharedNames = (),
    ) -> None:
        validate_choice("covariance", covariance, (*_COVARIANCE_FORMS, *_FORM_ALIASES))
        super().__init__(mu=mu, cov=cov, shared=shared)
        self.covariance = _FORM_ALIASES.get(covariance, covariance)
        if self.covariance == "shared":
            self.covariance, self.shared = "full", tuple(dict.fromkeys((*self.shared, "cov")))
        prior_name = _DIAGONAL_PRIORS.get(self.covariance, InverseWishart).__name__
        # These class attributes depend on the form.
        vars(self).update(
            domains=self.domains | ({} if self.covariance == "full" else {"cov": self.covariance}),
            default_descriptions={"mu": NORMAL_DEFAULT, "cov": f"{prior_name}, scaled to the data"},
        )

    def dist(self, mu: Tensor, cov: Tensor) -> Distribution:
        import pymc as pm

        return pm.MvNormal.dist(mu, cov)

    def default_priors(self, y: Floats) -> DefaultPriors:
        noise = np.array([estimate_noise_scale(column) for column in y.T])
        if self.covariance == "full":
            return {"mu": build_location_prior(y), "cov": build_covariance_prior(noise)}
        beta = noise**2 / 4  # as in `build_scale_prior`
        if self.covariance == "spherical":
            beta = np.full_like(beta, beta.mean())
        cov = _DIAGONAL_PRIORS[self.covariance](np.ones_like(beta), beta, from_data=True)
        return {"mu": build_location_prior(y), "cov": cov}

    def sample_values(self, rng: np.random.Generator, mu: Floats, cov: Floats) -> Floats:
        return mu + (np.linalg.cholesky(cov) @ rng.standard_normal((*mu.shape, 1)))[..., 0]

    def cumulative(self, y: Floats, mu: Floats, cov: Floats) -> Floats:
        from scipy.special import ndtr

        return ndtr((y - mu) / np.sqrt(get_diagonals(cov)))

    def get_options(self) -> dict[str, object]:
        covariance = {} if self.covariance == "full" else {"covariance": self.covariance}
        return {**super().get_options(), **covariance}

    def get_core_axes(self, name: str) -> Axes:
        dims = ("feature",) if name == "mu" else ("feature", "feature2")
        return dict.fromkeys(dims, self.response.columns or ())

    def adapt_to_data(self, data: Sequences | None, prefix: str = "") -> Self:
        family = super().adapt_to_data(data, prefix)
        cov = family._convert_covariance(f"{prefix}cov", len(family.response.columns or ()))
        return family._replace(settings=self.settings | {"cov": cov})

    def _convert_covariance(self, name: str, n_columns: int) -> Setting:
        """Return the validated setting of `cov`. A prior on variances becomes one on matrices."""
        cov, prior_class = self.settings["cov"], _DIAGONAL_PRIORS.get(self.covariance)
        if isinstance(cov, Prior) and prior_class and type(cov) is not prior_class:
            alpha, beta = self._read_variance_prior(name, cov, n_columns)
            return prior_class(alpha * np.ones(n_columns), beta * np.ones(n_columns))
        shape = get_setting_shape(cov)
        if isinstance(cov, Prior | np.ndarray) and shape[-2:] != (n_columns, n_columns):
            raise ValueError(
                f"{name} must hold {n_columns} by {n_columns} matrices, whatever the covariance "
                f"form, but has shape {shape}"
            )
        return cov

    def _read_variance_prior(
        self, name: str, prior: Prior, n_columns: int
    ) -> tuple[Floats, Floats]:
        from bayeshmm.parameters.pymc_priors import get_inverse_gamma_arguments

        arguments = get_inverse_gamma_arguments(name, prior)
        if arguments is None:
            raise ValueError(
                f"the prior of a {self.covariance} {name} must be pm.InverseGamma.dist(...), on "
                f"each variance, got {prior}; {{column: bh.Normal(sigma=...)}} takes any prior"
            )
        lengths = (1, n_columns) if self.covariance == "diagonal" else (1,)
        alpha, beta = np.broadcast_arrays(*map(np.atleast_1d, arguments))
        if alpha.shape[-1] not in lengths:
            raise ValueError(
                f"the prior of {name} has shape {alpha.shape}, but its last axis is for the "
                f"variances of one state, and must have length {lengths[-1]}"
            )
        return alpha, beta


# Data, grouped by the pattern of missing coordinates


def _concatenate_padded(*arrays: Floats) -> Floats:
    """Concatenate along the last axis, and pad it with zeros to the kernel's lane count."""
    n_padding = -sum(array.shape[-1] for array in arrays) % kernels.COORDINATE_LANES
    return np.concatenate([*arrays, np.zeros((*arrays[0].shape[:-1], n_padding))], axis=-1)


def _sum_outer_products(rows: Floats, center: Floats, weights: Floats, size: int) -> Floats:
    """Return (B, U, size, size) weighted sums over padded `rows` (1, y, ...), with y centered."""
    padded_size = rows.shape[1]
    shift = np.zeros((*center.shape[:2], padded_size))
    sums = np.zeros((*shift.shape, padded_size))
    shift[..., 1 : center.shape[-1] + 1] = center
    work_arrays = np.empty((2, kernels.CHUNK_STEPS, padded_size))
    # The size is rounded up, so that few kernels are compiled.
    run_kernel = kernels.build_correlated_moments_kernel(-(-size // 4) * 4)
    run_kernel(rows, shift, weights, *work_arrays, sums)
    sums = sums[..., :size, :size]
    return np.where(np.tri(size, dtype=np.bool_), sums, sums.mT)


@dataclass(eq=False)
class _MissingPattern:
    """The steps at which the same coordinates are observed."""

    steps: Integers | slice
    observed: Integers
    missing: Integers
    y: Floats  # (steps, observed)

    @cached_property
    def _step_blocks(self) -> Floats:
        n_lanes, n_observed = kernels.STEP_LANES, len(self.observed)
        y = np.concatenate([self.y, np.zeros((-len(self.y) % n_lanes, n_observed))])
        return np.ascontiguousarray(y.reshape(-1, n_lanes, n_observed).mT)

    @cached_property
    def _padded_rows(self) -> Floats:
        return _concatenate_padded(np.ones((len(self.y), 1)), self.y)

    def compute_log_density(self, mu: Floats, cov: Floats) -> Floats:
        """Return the (B, steps, U) marginal log density of the observed coordinates."""
        observed = self.observed
        if len(self.missing):
            mu, cov = mu.take(observed, axis=2), cov[..., observed[:, None], observed]
        whitening = compute_cholesky_factors(cov)[1]
        log_peak = np.log(get_diagonals(whitening)).sum(axis=-1)
        log_peak -= len(observed) * math.log(2 * math.pi) / 2
        result = np.empty((len(mu), len(self.y), mu.shape[1]))
        mu, work_array = np.ascontiguousarray(mu), np.empty((len(observed), kernels.STEP_LANES))
        run_kernel = kernels.build_correlated_density_kernel()
        run_kernel(self._step_blocks, mu, whitening, log_peak, work_array, result)
        return result

    def sum_completed_products(
        self, mu: Floats, cov: Floats, weights: Floats, rng: np.random.Generator | None
    ) -> Floats:
        """Return (B, U, C + 1, C + 1) weighted sums of outer products of (1, y - mu).

        A complete row is linear in its observed coordinates and in standard normal noise. The
        noise is sampled with `rng`, or else averaged out.
        """
        n_observed, size = len(self.observed), mu.shape[-1] + 1
        weights, center = np.ascontiguousarray(weights[:, self.steps]), mu[..., self.observed]
        if not len(self.missing):
            return _sum_outer_products(self._padded_rows, center, weights, size)
        sums, known = np.zeros((*mu.shape[:2], size, size)), slice(n_observed + 1)
        if rng is None:
            noise_indices = np.arange(n_observed + 1, size)
            sums[..., known, known] = _sum_outer_products(
                self._padded_rows, center, weights, n_observed + 1
            )
            sums[..., noise_indices, noise_indices] = sums[..., 0, :1]
        else:
            noise = rng.standard_normal((len(mu), len(self.y), len(self.missing)))
            for b in range(len(mu)):
                rows = _concatenate_padded(self._padded_rows[:, known], noise[b])
                sums[b] = _sum_outer_products(rows, center[b : b + 1], weights[b : b + 1], size)[0]
        order = np.concatenate([self.observed, self.missing])
        factor, whitening = compute_cholesky_factors(cov[..., order[:, None], order])
        regression = factor[..., :n_observed] @ whitening[..., :n_observed, :n_observed]
        transform = np.zeros_like(sums)
        transform[..., 0, 0] = 1.0
        transform[..., order + 1, 1 : n_observed + 1] = regression
        transform[..., order + 1, n_observed + 1 :] = factor[..., n_observed:]
        return np.asarray(transform @ sums @ transform.mT)


class _VectorData(EncodedData):
    @cached_property
    def patterns(self) -> list[_MissingPattern]:
        """The patterns that have an observed coordinate."""
        is_missing = np.isnan(self.values)
        columns = np.arange(is_missing.shape[1])
        if not is_missing.any():
            return [_MissingPattern(slice(None), columns, columns[:0], self.values)]
        order = np.lexsort(np.packbits(is_missing, axis=1).T)
        starts = np.flatnonzero((is_missing[order[1:]] != is_missing[order[:-1]]).any(axis=1)) + 1
        groups = ((steps, is_missing[steps[0]]) for steps in np.split(order, starts))
        return [
            _MissingPattern(steps, columns[~mask], columns[mask], self.values[steps][:, ~mask])
            for steps, mask in groups
            if not mask.all()
        ]

    def compute_log_density(self, mu: Floats, cov: Floats) -> Floats:
        """Return the (B, T, U) log density, for `mu` (B, U, C) and `cov` (B, U, C, C)."""
        if len(self.patterns) == 1 and len(self.patterns[0].y) == len(self.values):
            return self.patterns[0].compute_log_density(mu, cov)
        result = np.zeros((len(mu), len(self.values), mu.shape[1]))
        for pattern in self.patterns:
            result[:, pattern.steps] = pattern.compute_log_density(mu, cov)
        return result


# Statistics


class _DiagonalMoments(CoordinateMoments):
    def compute_expected_log_density(self, values: ParameterValues) -> Floats:
        return self.sum_log_density(values["mu"], np.sqrt(get_diagonals(values["cov"])))

    def get_conjugate_update(self, name: str, values: ParameterValues) -> LikelihoodStatistics:
        if name == "mu":
            sigma = np.sqrt(get_diagonals(values["cov"]))
            return LikelihoodStatistics(priors.Normal, *self.compute_mean_likelihood(sigma))
        return self._build_variance_update(self.weight, self.sum_squared_residuals(values["mu"]))

    def _build_variance_update(self, weight: Floats, squares: Floats) -> LikelihoodStatistics:
        return LikelihoodStatistics(DiagonalInverseGamma, weight, squares)


class _SphericalMoments(_DiagonalMoments):
    def _build_variance_update(self, weight: Floats, squares: Floats) -> LikelihoodStatistics:
        totals = (np.broadcast_to(x.sum(-1, keepdims=True), x.shape) for x in (weight, squares))
        return LikelihoodStatistics(SphericalInverseGamma, *totals)


@dataclass(eq=False)
class _ScatterMoments(MergeableStatistics):
    center: Floats  # (B, U, C)
    sums: Floats  # (B, U, C + 1, C + 1): weighted sums of outer products of (1, y - center)

    def merge_statistics(self, other: Self) -> Self:
        return type(self)(self.center, self.sums + other.sums)

    def _compute_scatter(self, mu: Floats) -> Floats:
        """Return the weighted sum of the outer products of y - mu, exactly symmetric."""
        shift = mu - self.center
        cross = self.sums[..., :1, 0] * shift / 2 - self.sums[..., 1:, 0]
        half = self.sums[..., 1:, 1:] / 2 + shift[..., None] * cross[..., None, :]
        return half + half.mT

    def compute_expected_log_density(self, values: ParameterValues) -> Floats:
        whitening = compute_cholesky_factors(values["cov"])[1]
        squares = (whitening @ self._compute_scatter(values["mu"]) * whitening).sum(axis=(-2, -1))
        log_determinant = np.log(get_diagonals(whitening)).sum(axis=-1)
        return np.asarray(self.sums[..., 0, 0] * log_determinant - squares / 2)

    def get_conjugate_update(self, name: str, values: ParameterValues) -> LikelihoodStatistics:
        weight = self.sums[..., :1, :1]
        if name == "cov":
            return LikelihoodStatistics(InverseWishart, weight, self._compute_scatter(values["mu"]))
        whitening = compute_cholesky_factors(values["cov"])[1]
        precision = whitening.mT @ whitening
        total = self.sums[..., 1:, 0] + weight[..., 0] * self.center
        b = multiply_matrix_vector(precision, total)
        return LikelihoodStatistics(priors.Normal, weight * precision, b)


@create_family_emission.register(MvNormal)
class _MvNormalEmission(ClosedFormEmission[_VectorData]):
    family: MvNormal

    def encode_data(self, data: Sequences) -> _VectorData:
        return _VectorData(self.family.read_values(data))

    def compute_log_density(self, draws: Draws, encoded: _VectorData) -> Floats:
        mu, cov = self.block.get_density_values(draws).values()
        if self.family.covariance == "full":
            return encoded.compute_log_density(mu, cov)
        coefficients = build_density_coefficients(mu, np.sqrt(get_diagonals(cov)))
        return compute_independent_log_density(encoded.values, coefficients)

    def compute_stepwise_log_density(self, values: ParameterValues, encoded: _VectorData) -> Floats:
        # Only the mean can vary, so the residuals of each draw and density have a fixed density.
        cov, residuals = values["cov"][:, 0], encoded.values[:, None] - values["mu"]
        residuals = np.moveaxis(residuals, 1, 2)
        residuals = np.broadcast_to(residuals, (*cov.shape[:2], *residuals.shape[2:]))
        result, zero_mean = np.empty(residuals.shape[:3]), np.zeros((1, 1, residuals.shape[3]))
        for index in np.ndindex(cov.shape[:2]):
            rows = _VectorData(np.array(residuals[index], order="C"))
            result[index] = rows.compute_log_density(zero_mean, cov[index][None, None])[0, :, 0]
        return result.mT

    def sample_observations(
        self, draws: Draws, states: Integers, data: Sequences, rng: np.random.Generator
    ) -> Floats:
        mu, cov = self.block.get_density_values(draws).values()
        draw_indices, n_columns = np.arange(len(mu))[:, None], mu.shape[2]
        result, noise = mu[draw_indices, states], rng.standard_normal((*states.shape, n_columns))
        if self.family.covariance != "full":
            return np.asarray(result + np.sqrt(get_diagonals(cov))[draw_indices, states] * noise)
        # One column of the factor at a time, to avoid a matrix for each step.
        factor = compute_cholesky_factors(cov)[0]
        for c in range(n_columns):
            result[..., c:] += factor[draw_indices, states, c:, c] * noise[..., c, None]
        return result

    def compute_statistics(
        self, draws: Draws, encoded: _VectorData, weights: Floats
    ) -> ChildStatistics:
        mu, cov = self.block.get_density_values(draws).values()
        if self.family.covariance == "full":
            return LatentStatistics(partial(self._impute_scatter, encoded, mu, cov, weights))
        is_spherical = self.family.covariance == "spherical"
        moments_class = _SphericalMoments if is_spherical else _DiagonalMoments
        return [moments_class.from_data(encoded.values, mu, weights)]

    def _impute_scatter(
        self,
        encoded: _VectorData,
        mu: Floats,
        cov: Floats,
        weights: Floats,
        rng: np.random.Generator | None,
    ) -> list[object]:
        """Return the statistics, with the missing coordinates sampled or averaged out."""
        sums = np.zeros((*mu.shape[:2], mu.shape[2] + 1, mu.shape[2] + 1))
        if self.parameters.free or rng is not None:  # otherwise the objective is a constant
            for pattern in encoded.patterns:
                sums += pattern.sum_completed_products(mu, cov, weights, rng)
        return [_ScatterMoments(mu, sums)]

    def find_degenerate_draws(self, draws: Draws, encoded: _VectorData) -> Booleans:
        mu, cov = self.block.get_density_values(draws).values()
        parameter = self.parameters[f"{self.block.prefix}cov"]
        initial_variances = get_diagonals(parameter.default_initial_value).reshape(-1, mu.shape[2])
        with np.errstate(invalid="ignore"):
            scale = residual_scale = np.sqrt(get_diagonals(cov))
        if self.family.covariance == "full":
            residual_scale = get_diagonals(compute_cholesky_factors(cov)[0])
        initial_scale = np.sqrt(initial_variances.min(axis=0))
        is_degenerate = is_scale_degenerate(residual_scale, mu, initial_scale)
        is_degenerate |= ~(residual_scale > COLLINEARITY_TOLERANCE * scale)
        return np.asarray(is_degenerate.any(axis=(1, 2)) & parameter.is_free)
