"""Constraints and priors for arrays whose last axis has one entry for each of P terms.

Some rows are structural zeros, such as the logits of self-transitions.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from bayeshmm.parameters import (
    ArrayModule,
    Constraint,
    Prior,
    Tensor,
    format_numbers,
    scatter_with_constants,
)
from bayeshmm.types import Booleans, Floats
from bayeshmm.validation import check_elements

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable

_LOG_SQRT_TWO_PI = math.log(2 * math.pi) / 2


def _multiply_rows(matrix: Tensor, rows: Tensor) -> Tensor:
    """Multiply a small (P, P) matrix by each vector along the last axis of `rows`."""
    return (matrix * rows[..., None, :]).sum(axis=-1)


@dataclass(frozen=True, eq=False)
class _RowConstraint(Constraint):
    allowed: Booleans  # False for a row of structural zeros; its shape is `shape[:-1]`
    core_ndim = 1

    @cached_property
    def nonzero_mask(self) -> Booleans:
        return np.broadcast_to(self.allowed[..., None], self.shape)

    @cached_property
    def size(self) -> int:
        return int(self.nonzero_mask.sum())

    def _split_rows(self, entries: Tensor) -> Tensor:
        """Reshape (..., size) to (..., allowed rows, P)."""
        batch_shape = tuple(entries.shape)[:-1]
        return entries.reshape((*batch_shape, int(self.allowed.sum()), self.shape[-1]))

    def _insert_zero_rows(self, rows: Tensor, xp: ArrayModule) -> Tensor:
        """Expand (..., allowed rows, P) to (..., *shape)."""
        flat = rows.reshape((*tuple(rows.shape)[:-2], self.size))
        if not self.allowed.all():
            mask = self.nonzero_mask.ravel()
            sources = np.where(mask, np.cumsum(mask) - 1, self.size)
            flat = scatter_with_constants(flat, sources, [0.0], xp)
        return self._unflatten_value(flat)

    def _select_nonzero(self, value: Tensor) -> Tensor:
        """Reduce (..., *shape) to (..., size)."""
        return self._flatten_value(value)[..., np.flatnonzero(self.nonzero_mask)]

    def check_value(self, name: str, value: Floats) -> None:
        super().check_value(name, value)
        expected = "0, since it is the baseline or is not allowed"
        check_elements(name, value, self.nonzero_mask | (value == 0), expected)


@dataclass(frozen=True, eq=False)
class CoefficientConstraint(_RowConstraint):
    """Coefficients in their covariates' units, with coordinates (root value - origin) / scale."""

    root: Floats  # (P, P), the triangular factor of the design matrix
    inverse: Floats  # of `root`
    origin: Floats
    scale: Floats
    means: Floats  # (P,), of the design's columns
    numeric_fields = ("root", "inverse", "origin", "scale")

    def constrain_coordinates(self, coordinates: Tensor, xp: ArrayModule = np) -> Tensor:
        origin, scale = self._select_nonzero(self.origin), self._select_nonzero(self.scale)
        rows = self._split_rows(origin + scale * coordinates)
        return self._insert_zero_rows(_multiply_rows(self.inverse, rows), xp)

    def unconstrain_value(self, value: Tensor, xp: ArrayModule = np) -> Tensor:
        return self._select_nonzero(self.standardize_value(value))

    def compute_log_jacobian(self, coordinates: Tensor, xp: ArrayModule = np) -> Tensor:
        log_scales = xp.log(self._select_nonzero(self.scale / xp.diag(self.root)))
        return xp.zeros_like(coordinates[..., 0]) + log_scales.sum()

    def standardize_value(self, value: Tensor) -> Tensor:
        return (_multiply_rows(self.root, value) - self.origin) / self.scale

    def unstandardize_value(self, coordinates: Floats) -> Floats:
        value = _multiply_rows(self.inverse, self.origin + self.scale * coordinates)
        return value * self.nonzero_mask

    def compute_sort_key(self, value: Floats) -> Floats:
        """Return the predictor at the mean covariates."""
        return np.broadcast_to((value @ self.means)[..., None], value.shape)


@dataclass(frozen=True, eq=False)
class GroupScaleConstraint(_RowConstraint):
    """The standard deviations of random effects, in units of `scale`."""

    scale: Floats
    numeric_fields = ("scale",)

    def constrain_coordinates(self, coordinates: Tensor, xp: ArrayModule = np) -> Tensor:
        entries = self._select_nonzero(self.scale) * xp.exp(coordinates)
        return self._insert_zero_rows(self._split_rows(entries), xp)

    def unconstrain_value(self, value: Tensor, xp: ArrayModule = np) -> Tensor:
        return xp.log(self._select_nonzero(value / self.scale))

    def compute_log_jacobian(self, coordinates: Tensor, xp: ArrayModule = np) -> Tensor:
        return coordinates.sum(axis=-1) + xp.log(self._select_nonzero(self.scale)).sum()

    def standardize_value(self, value: Floats) -> Floats:
        return np.sqrt(value / self.scale)

    def unstandardize_value(self, coordinates: Floats) -> Floats:
        return self.scale * coordinates**2 * self.nonzero_mask

    def check_value(self, name: str, value: Floats) -> None:
        super().check_value(name, value)
        check_elements(name, value, value >= 0, "0 or more")


class _RowPrior(Prior):
    """Its arguments have the parameter's shape, or (P, P). A `sigma` of 0 is a structural zero."""

    # The gufunc signature of the PyMC distribution.
    _signature: ClassVar[str]

    @abstractmethod
    def compute_log_terms(self, value: Tensor, xp: ArrayModule = np) -> Tensor:
        """Return the log density of each row."""

    def build_distribution(self, shape: tuple[int, ...], **arguments: Tensor) -> "TensorVariable":
        import pymc as pm
        import pytensor.tensor as pt

        cls = type(self)

        def sample_rows(
            *inputs: Floats, rng: np.random.Generator, size: tuple[int, ...] | None
        ) -> Floats:
            return cls(*inputs).sample_values(rng, (*(size or ()), shape[-1]))

        return pm.CustomDist.dist(
            *arguments.values(),
            random=sample_rows,
            logp=lambda value, *inputs: cls(*inputs).compute_log_terms(value, pt),
            support_point=lambda variable, *_: pt.zeros_like(variable) + self.get_center(),
            signature=self._signature,
            class_name=cls.__name__,
            shape=shape,
        )


def _sum_normal_log_terms(
    deviation: Tensor, sigma: Tensor, constant: Tensor | float, xp: ArrayModule
) -> Tensor:
    """Sum normal log densities plus `constant` along the last axis, where `sigma` is positive."""
    positive_sigma = sigma + (sigma <= 0)
    normalizer = constant - _LOG_SQRT_TWO_PI - xp.log(positive_sigma)
    return ((normalizer - 0.5 * (deviation / positive_sigma) ** 2) * (sigma > 0)).sum(axis=-1)


@dataclass(frozen=True, eq=False)
class StandardizedNormal(_RowPrior):
    """The prior under which the entries of `root` times each row are independent and normal."""

    mu: Floats
    sigma: Floats
    root: Floats
    _signature = "(p),(p),(p,p)->(p)"

    def compute_log_terms(self, value: Tensor, xp: ArrayModule = np) -> Tensor:
        log_jacobian = xp.log(xp.diagonal(self.root, axis1=-2, axis2=-1))
        deviation = _multiply_rows(self.root, value) - self.mu
        return _sum_normal_log_terms(deviation, self.sigma, log_jacobian, xp)

    def _unstandardize_rows(self, rows: Floats) -> Floats:
        return _multiply_rows(np.linalg.inv(self.root), rows) * (self.sigma > 0)

    def sample_values(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Floats:
        return self._unstandardize_rows(self.mu + self.sigma * rng.standard_normal(shape))

    def get_center(self) -> Floats:
        return self._unstandardize_rows(self.mu)

    def get_symmetry_keys(self) -> list[Floats]:
        return [self.mu, self.sigma]

    def __str__(self) -> str:
        is_nonzero = self.sigma.reshape(-1, len(self.root))[:, 0] > 0
        mu, sigma = (x.reshape(len(is_nonzero), -1)[is_nonzero] for x in (self.mu, self.sigma))
        mu = np.where(abs(mu) < 1e-9 * sigma, 0.0, mu)
        mu_text, sigma_text = (
            format_numbers(x[0] if (x == x[0]).all() else x) for x in (mu, sigma)
        )
        is_identity = np.array_equal(self.root, np.eye(len(self.root)))
        suffix = "" if is_identity else " for standardized terms"
        return f"Normal(mu={mu_text}, sigma={sigma_text}){suffix}"


@dataclass(frozen=True, eq=False)
class HalfNormal(_RowPrior):
    """The prior of the standard deviations of random effects."""

    sigma: Floats
    _signature = "(p)->(p)"

    def compute_log_terms(self, value: Tensor, xp: ArrayModule = np) -> Tensor:
        return _sum_normal_log_terms(value, self.sigma, math.log(2), xp)

    def sample_values(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Floats:
        return self.sigma * abs(rng.standard_normal(shape))

    def get_center(self) -> Floats:
        return self.sigma / 2

    def __str__(self) -> str:
        sigma = self.sigma.reshape(-1, self.sigma.shape[-1]).max(axis=0)
        return f"HalfNormal(sigma={format_numbers(sigma)})"
