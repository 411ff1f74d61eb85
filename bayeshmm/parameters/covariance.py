"""The constraints and conjugate priors of full, diagonal and spherical covariance matrices."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from bayeshmm.parameters.array_math import (
    ArrayModule,
    Tensor,
    build_diagonal_matrices,
    compute_cholesky_factors,
    compute_log_gamma,
    get_diagonals,
)
from bayeshmm.parameters.constraints import Constraint, scatter_with_constants
from bayeshmm.parameters.labeled_arrays import to_labeled_array
from bayeshmm.parameters.priors import ConjugatePrior, Numbers
from bayeshmm.types import Booleans, Floats, Integers
from bayeshmm.validation import check_elements, to_float_array

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable

# Constraints


@dataclass(frozen=True, eq=False)
class Covariance(Constraint):
    """Positive definite matrices, by their Cholesky factors in units of `scale` (D,)."""

    scale: Floats
    numeric_fields = ("scale",)
    core_ndim = 2

    @classmethod
    def from_center(cls, center: Floats) -> Self:
        """Return the constraint whose scale is that of the (..., D, D) matrices `center`."""
        variances = get_diagonals(center).reshape(-1, center.shape[-1])
        return cls(center.shape, np.sqrt(abs(variances.mean(axis=0))))

    @property
    def size(self) -> int:
        return math.prod(self.shape[:-1]) * (self.shape[-1] + 1) // 2

    @cached_property
    def _lower_indices(self) -> Integers:
        """The flat indices of the lower triangles."""
        return np.flatnonzero(np.broadcast_to(np.tri(self.shape[-1]), self.shape))

    def _multiply_factors(self, factor: Tensor, xp: ArrayModule) -> Tensor:
        factor = factor * self.scale[:, None]
        return factor @ xp.swapaxes(factor, -1, -2)

    def _compute_factor(self, value: Tensor, xp: ArrayModule) -> Tensor:
        factor = compute_cholesky_factors(value)[0] if xp is np else xp.linalg.cholesky(value)
        return factor / self.scale[:, None]

    def constrain_coordinates(self, coordinates: Tensor, xp: ArrayModule = np) -> Tensor:
        sources, identity = np.full(math.prod(self.shape), self.size), np.eye(self.shape[-1])
        sources[self._lower_indices] = np.arange(self.size)
        lower = self._unflatten_value(scatter_with_constants(coordinates, sources, [0.0], xp))
        factor = lower * (1 - identity) + xp.exp(lower * identity) * identity
        return self._multiply_factors(factor, xp)

    def unconstrain_value(self, value: Tensor, xp: ArrayModule = np) -> Tensor:
        factor, identity = self._compute_factor(value, xp), np.eye(self.shape[-1])
        lower = factor * (1 - identity) + xp.log(factor * identity + (1 - identity))
        return self._flatten_value(lower)[..., self._lower_indices]

    def compute_log_jacobian(self, coordinates: Tensor, xp: ArrayModule = np) -> Tensor:
        size, n_matrices = self.shape[-1], math.prod(self.shape[:-2])
        exponents = np.broadcast_to(np.diag(size + 1.0 - np.arange(size)), self.shape)
        constant = n_matrices * (size * math.log(2) + (size + 1) * xp.log(self.scale).sum())
        return (coordinates * exponents.ravel()[self._lower_indices]).sum(axis=-1) + constant

    def standardize_value(self, value: Floats) -> Floats:
        return self._compute_factor(value, np)

    def unstandardize_value(self, coordinates: Floats) -> Floats:
        return self._multiply_factors(np.tril(coordinates), np)

    def check_value(self, name: str, value: Floats) -> None:
        super().check_value(name, value)
        is_symmetric = np.isclose(value, np.swapaxes(value, -1, -2), rtol=1e-6, atol=0)
        check_elements(name, value, is_symmetric, "equal to its transposed entry")
        # Use correlations, or the smallest eigenvalue is lost to rounding if scales differ widely.
        scales = np.sqrt(abs(get_diagonals(value))) + (get_diagonals(value) == 0)
        smallest = np.linalg.eigvalsh(value / scales[..., None] / scales[..., None, :])[..., 0]
        check_elements(f"the smallest eigenvalue of {name}", smallest, smallest > 0, "positive")


@dataclass(frozen=True, eq=False)
class DiagonalCovariance(Covariance):
    """Diagonal matrices, by their log variances in units of `scale` squared."""

    _description: ClassVar[str] = "a diagonal matrix"

    @property
    def _n_variances(self) -> int:
        """The number of free variances in one matrix."""
        return self.shape[-1]

    @property
    def size(self) -> int:
        return math.prod(self.shape[:-2]) * self._n_variances

    @property
    def nonzero_mask(self) -> Booleans:
        return np.broadcast_to(np.eye(self.shape[-1], dtype=np.bool_), self.shape)

    def constrain_coordinates(self, coordinates: Tensor, xp: ArrayModule = np) -> Tensor:
        batch_shape = tuple(coordinates.shape)[:-1]
        log_variances = coordinates.reshape((*batch_shape, *self.shape[:-2], self._n_variances))
        return build_diagonal_matrices(xp.exp(log_variances) * self.scale**2, self.shape[-1])

    def unconstrain_value(self, value: Tensor, xp: ArrayModule = np) -> Tensor:
        batch_shape = tuple(value.shape)[: value.ndim - len(self.shape)]
        log_variances = xp.log(get_diagonals(value) / self.scale**2)[..., : self._n_variances]
        return log_variances.reshape((*batch_shape, self.size))

    def compute_log_jacobian(self, coordinates: Tensor, xp: ArrayModule = np) -> Tensor:
        return coordinates.sum(axis=-1) + 2 * self.size * xp.log(self.scale).mean()

    def standardize_value(self, value: Floats) -> Floats:
        return build_diagonal_matrices(np.sqrt(get_diagonals(value)) / self.scale, self.shape[-1])

    def unstandardize_value(self, coordinates: Floats) -> Floats:
        deviations = get_diagonals(coordinates)[..., : self._n_variances] * self.scale
        return build_diagonal_matrices(deviations**2, self.shape[-1])

    def check_value(self, name: str, value: Floats) -> None:
        super().check_value(name, value)
        variances = get_diagonals(value)[..., : self._n_variances]
        expected = build_diagonal_matrices(variances, self.shape[-1])
        is_valid = np.isclose(value, expected, rtol=1e-9, atol=0)
        check_elements(name, value, is_valid, f"that of {self._description}")


@dataclass(frozen=True, eq=False)
class SphericalCovariance(DiagonalCovariance):
    """Multiples of the identity. The entries of `scale` are equal."""

    _description: ClassVar[str] = "a multiple of the identity"

    @property
    def _n_variances(self) -> int:
        return 1


# Priors


class _CovariancePrior(ConjugatePrior):
    # The gufunc signature of the PyMC distribution.
    _signature: ClassVar[str]

    @abstractmethod
    def _evaluate_log_density(
        self, value: Tensor, first: Tensor, second: Tensor, /, xp: ArrayModule
    ) -> Tensor:
        """Return the log density of each matrix, given the prior's two arguments."""

    def compute_log_terms(self, value: Floats) -> Floats:
        first, second = self.arguments.values()
        return np.asarray(self._evaluate_log_density(value, first, second, np))

    def build_distribution(self, shape: tuple[int, ...], **arguments: Tensor) -> "TensorVariable":
        import pymc as pm
        import pytensor.tensor as pt

        return pm.CustomDist.dist(
            *arguments.values(),
            random=lambda *_, rng, size: self.sample_values(rng, (*(size or ()), *shape[-2:])),
            logp=lambda value, first, second: self._evaluate_log_density(value, first, second, pt),
            support_point=lambda *_: pt.constant(np.broadcast_to(self.get_center(), shape).copy()),
            signature=self._signature,
            class_name=type(self).__name__,
            shape=shape,
        )


@dataclass(frozen=True, eq=False)
class InverseWishart(_CovariancePrior):
    """The inverse Wishart distribution: the conjugate prior of a full covariance matrix.

    Pass it as `cov` to `MvNormal` or `VAR`. PyMC has no such distribution.

    Parameters
    ----------
    nu : float
        The degrees of freedom, greater than D - 1.
    psi : array_like of shape (D, D) or (K, D, D)
        The positive definite scale matrix, or one for each state. The mode is
        ``psi / (nu + D + 1)``. The labels of a DataFrame are matched to the data's columns.
    from_data : bool, default False
        Marks a default prior that was scaled to data, and is recomputed when the model is refitted
        for cross-validation. Leave it False.

    Raises
    ------
    ValueError
        If `nu` is not a number above D - 1, or `psi` is not symmetric positive definite.
    """

    # Natural form for a matrix X: -(a log det X + trace(b X^-1)) / 2.
    nu: Floats
    psi: Floats
    _signature = "(),(n,n)->(n,n)"

    def __init__(self, nu: ArrayLike, psi: ArrayLike, *, from_data: bool = False) -> None:
        nu, psi = to_float_array("nu", nu), to_labeled_array("psi", psi)
        if nu.ndim or psi.ndim < 2 or psi.shape[-1] != psi.shape[-2]:
            raise ValueError(
                f"nu must be one number and psi a square matrix, got shapes {nu.shape}, {psi.shape}"
            )
        check_elements("nu", nu, nu > psi.shape[-1] - 1, f"above {psi.shape[-1] - 1}")
        Covariance.from_center(psi).check_value("psi", np.asarray(psi))
        self.__dict__.update(nu=nu, psi=psi, from_data=from_data)

    def _evaluate_log_density(
        self, value: Tensor, nu: Tensor, psi: Tensor, /, xp: ArrayModule
    ) -> Tensor:
        if xp is np:
            psi_factor = compute_cholesky_factors(psi)[0]
            factor, inverse_factor = compute_cholesky_factors(value)
            ratio = inverse_factor @ psi_factor
        else:
            psi_factor, factor = xp.linalg.cholesky(psi), xp.linalg.cholesky(value)
            ratio = xp.linalg.solve_triangular(factor, psi_factor, lower=True, b_ndim=2)
        size = self.psi.shape[-1]
        log_gammas = compute_log_gamma((nu[..., None] - np.arange(size)) / 2, xp).sum(axis=-1)
        constant = size * (nu * math.log(2) / 2 + (size - 1) * math.log(math.pi) / 4) + log_gammas
        psi_log_det, log_det = (xp.log(get_diagonals(x)).sum(axis=-1) for x in (psi_factor, factor))
        trace = (ratio**2).sum(axis=(-2, -1))
        return nu * psi_log_det - (nu + size + 1) * log_det - trace / 2 - constant

    def get_center(self) -> Floats:
        return self.psi / (self.nu - self.psi.shape[-1] + 1)

    def get_natural_parameters(self) -> tuple[Numbers, Numbers]:
        return self.nu + self.psi.shape[-1] + 1, self.psi

    @staticmethod
    def compute_mode(a: Floats, b: Floats) -> Floats:
        return np.asarray(b / a)

    @staticmethod
    def sample_natural(rng: np.random.Generator, a: Floats, b: Floats) -> Floats:
        # The Bartlett decomposition of the inverse.
        size = b.shape[-1]
        squares = rng.chisquare(a[..., 0, :1] - size - 1 - np.arange(size))
        bartlett = np.tril(rng.standard_normal(b.shape), -1)
        bartlett = bartlett + build_diagonal_matrices(np.sqrt(squares), size)
        factor = compute_cholesky_factors(b)[0] @ np.linalg.inv(bartlett).mT
        return np.asarray(factor @ factor.mT)


@dataclass(frozen=True, eq=False)
class DiagonalInverseGamma(_CovariancePrior):
    """Independent inverse gamma variances, with `alpha` and `beta` of shape (..., D).

    Natural form for each variance x: -(a log x + b / x) / 2.
    """

    alpha: Floats
    beta: Floats
    _signature = "(n),(n)->(n,n)"
    _free_variances: ClassVar[slice] = slice(None)

    def _evaluate_log_density(
        self, value: Tensor, alpha: Tensor, beta: Tensor, /, xp: ArrayModule
    ) -> Tensor:
        variances = get_diagonals(value)
        constant = alpha * xp.log(beta) - compute_log_gamma(alpha, xp)
        terms = constant - (alpha + 1) * xp.log(variances) - beta / variances
        return terms[..., self._free_variances].sum(axis=-1)

    def get_center(self) -> Floats:
        return build_diagonal_matrices(self.beta / self.alpha, self.beta.shape[-1])

    def get_symmetry_keys(self) -> list[Floats]:
        return [self.alpha[..., None], self.beta[..., None]]

    def get_natural_parameters(self) -> tuple[Numbers, Numbers]:
        return 2 * self.alpha + 2, 2 * self.beta

    def sample_values(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Floats:
        a, b = (np.broadcast_to(x, shape[:-1]) for x in self.get_natural_parameters())
        return self.sample_natural(rng, a, b)

    @staticmethod
    def compute_mode(a: Floats, b: Floats) -> Floats:
        return build_diagonal_matrices(b / a, b.shape[-1])

    @classmethod
    def sample_natural(cls, rng: np.random.Generator, a: Floats, b: Floats) -> Floats:
        chi_squares = 2 * rng.standard_gamma(a[..., cls._free_variances] / 2 - 1)
        return build_diagonal_matrices(b / chi_squares, b.shape[-1])


@dataclass(frozen=True, eq=False)
class SphericalInverseGamma(DiagonalInverseGamma):
    """One inverse gamma variance. Its arguments and statistics are repeated D times."""

    _free_variances: ClassVar[slice] = slice(1)
