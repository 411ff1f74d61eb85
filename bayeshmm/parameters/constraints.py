"""The constraints of scalar and probability parameters, and their unconstraining bijections.

Each bijection is written once for `xp`, so the PyMC model and the inference methods that never
import PyMC share their coordinates. Leading axes are batch axes.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np

from bayeshmm.parameters.array_math import ArrayModule, Tensor, compute_softmax, normalize_rows
from bayeshmm.types import Booleans, Floats, Integers, Interface
from bayeshmm.validation import check_elements, validate_probabilities


@dataclass(frozen=True, eq=False)
class Constraint(Interface):
    """The set of valid values of a parameter of the given `shape`.

    It has two unit-free parameterizations. *Unconstrained* coordinates are a bijection with the
    interior of the set, for gradient methods and NUTS. *Standardized* coordinates have the value's
    shape and reach the boundary at finite points, for standard errors and scoring steps.
    """

    shape: tuple[int, ...]

    # The fields that may depend on data. They enter a graph as shared variables, not constants.
    numeric_fields: ClassVar[tuple[str, ...]] = ()
    # The number of trailing axes of one value.
    core_ndim: ClassVar[int] = 0

    @property
    def size(self) -> int:
        """The number of unconstrained coordinates."""
        return math.prod(self.shape)

    @property
    def nonzero_mask(self) -> Booleans:
        """False for the entries that are structural zeros."""
        return np.ones(self.shape, dtype=np.bool_)

    @abstractmethod
    def constrain_coordinates(self, coordinates: Tensor, xp: ArrayModule = np) -> Tensor:
        """Map (..., size) unconstrained coordinates to a (..., *shape) value."""

    @abstractmethod
    def unconstrain_value(self, value: Tensor, xp: ArrayModule = np) -> Tensor:
        """Map a (..., *shape) value to (..., size) unconstrained coordinates."""

    @abstractmethod
    def compute_log_jacobian(self, coordinates: Tensor, xp: ArrayModule = np) -> Tensor:
        """Return the (...) log determinant of the Jacobian of `constrain_coordinates`."""

    @abstractmethod
    def standardize_value(self, value: Floats) -> Floats:
        """Return the standardized coordinates of `value`."""

    @abstractmethod
    def unstandardize_value(self, coordinates: Floats) -> Floats:
        """Invert `standardize_value`. Any real coordinates give a valid value."""

    def check_value(self, name: str, value: Floats) -> None:
        """Raise a ValueError unless a user's `value` for the parameter `name` is valid."""
        check_elements(name, value, np.isfinite(value), "finite")

    def compute_mean(self, values: Floats) -> Floats:
        """Return the mean over the first axis."""
        return values.mean(axis=0)

    def compute_sort_key(self, value: Floats) -> Floats:
        """Return the numbers by which `order_by` sorts states, in the shape of `value`."""
        return value

    def unwrap_draws(self, values: Floats) -> Floats:
        """Return draws (first axis) on a scale that suits ordinary variances and quantiles."""
        return values

    def _flatten_value(self, value: Tensor) -> Tensor:
        batch_shape = tuple(value.shape)[: value.ndim - len(self.shape)]
        return value.reshape((*batch_shape, math.prod(self.shape)))

    def _unflatten_value(self, flat: Tensor) -> Tensor:
        return flat.reshape((*tuple(flat.shape)[:-1], *self.shape))


def scatter_with_constants(
    coordinates: Tensor, indices: Integers, constants: list[float], xp: ArrayModule
) -> Tensor:
    """Append `constants` to the last axis of `coordinates`, and select `indices` along it."""
    padding = xp.zeros((*tuple(coordinates.shape)[:-1], len(constants))) + np.array(constants)
    return xp.concatenate([coordinates, padding], axis=-1)[..., indices]


@dataclass(frozen=True, eq=False)
class Real(Constraint):
    """The real line, standardized so that no step size depends on the units of the data."""

    origin: Floats | float
    scale: Floats | float
    numeric_fields = ("origin", "scale")

    def constrain_coordinates(self, coordinates: Tensor, xp: ArrayModule = np) -> Tensor:
        return self.unstandardize_value(self._unflatten_value(coordinates))

    def unconstrain_value(self, value: Tensor, xp: ArrayModule = np) -> Tensor:
        return self._flatten_value(self.standardize_value(value))

    def compute_log_jacobian(self, coordinates: Tensor, xp: ArrayModule = np) -> Tensor:
        return xp.zeros_like(coordinates[..., 0]) + xp.log(self.scale).sum()

    def standardize_value(self, value: Tensor) -> Tensor:
        return (value - self.origin) / self.scale

    def unstandardize_value(self, coordinates: Tensor) -> Tensor:
        return self.origin + self.scale * coordinates


@dataclass(frozen=True, eq=False)
class Circle(Real):
    """Angles in (-pi, pi]."""

    def unstandardize_value(self, coordinates: Tensor) -> Tensor:
        return np.pi - (np.pi - super().unstandardize_value(coordinates)) % (2 * np.pi)

    def compute_mean(self, values: Floats) -> Floats:
        return np.asarray(np.angle(np.exp(1j * values).mean(axis=0)))

    def unwrap_draws(self, values: Floats) -> Floats:
        mean = self.compute_mean(values)
        return mean + np.angle(np.exp(1j * (values - mean)))


@dataclass(frozen=True, eq=False)
class HalfLine(Constraint):
    """The values beyond `origin` in the direction of `scale`, and if `is_closed`, the origin."""

    origin: Floats
    scale: Floats
    is_closed: bool = False
    numeric_fields = ("origin", "scale")

    def constrain_coordinates(self, coordinates: Tensor, xp: ArrayModule = np) -> Tensor:
        return self.origin + self.scale * xp.exp(self._unflatten_value(coordinates))

    def unconstrain_value(self, value: Tensor, xp: ArrayModule = np) -> Tensor:
        return self._flatten_value(xp.log((value - self.origin) / self.scale))

    def compute_log_jacobian(self, coordinates: Tensor, xp: ArrayModule = np) -> Tensor:
        return coordinates.sum(axis=-1) + xp.log(abs(self.scale)).sum()

    def standardize_value(self, value: Floats) -> Floats:
        return np.sqrt((value - self.origin) / self.scale)

    def unstandardize_value(self, coordinates: Floats) -> Floats:
        return self.origin + self.scale * coordinates**2

    def check_value(self, name: str, value: Floats) -> None:
        super().check_value(name, value)
        is_valid = value >= 0 if self.is_closed else value > 0
        check_elements(name, value, is_valid, "0 or more" if self.is_closed else "positive")


@dataclass(frozen=True, eq=False)
class Interval(Constraint):
    """The values from `origin` to `origin + scale`."""

    origin: Floats | float
    scale: Floats | float
    numeric_fields = ("origin", "scale")

    def constrain_coordinates(self, coordinates: Tensor, xp: ArrayModule = np) -> Tensor:
        return self.origin + self.scale / (1 + xp.exp(-self._unflatten_value(coordinates)))

    def unconstrain_value(self, value: Tensor, xp: ArrayModule = np) -> Tensor:
        fraction = (value - self.origin) / self.scale
        return self._flatten_value(xp.log(fraction) - xp.log1p(-fraction))

    def compute_log_jacobian(self, coordinates: Tensor, xp: ArrayModule = np) -> Tensor:
        log_derivatives = -abs(coordinates) - 2 * xp.log1p(xp.exp(-abs(coordinates)))
        return log_derivatives.sum(axis=-1) + xp.log(self.scale).sum()

    def standardize_value(self, value: Floats) -> Floats:
        return np.arcsin(np.sqrt((value - self.origin) / self.scale))

    def unstandardize_value(self, coordinates: Floats) -> Floats:
        return self.origin + self.scale * np.sin(coordinates) ** 2

    def check_value(self, name: str, value: Floats) -> None:
        check_elements(name, value, (value >= 0) & (value <= 1), "between 0 and 1")


class _SimplexIndices(NamedTuple):
    free: Integers  # the flat index of the entry of each coordinate
    reference: Integers  # the flat index of the reference entry in the same row
    sources: Integers  # for each entry, its index in [*coordinates, reference logit, -inf]


@dataclass(frozen=True, eq=False)
class Simplex(Constraint):
    """Probabilities along the last axis, as a softmax, with zeros where `allowed` is False.

    One reference entry in each row has a logit of 0. With `pin_diagonal` that is the diagonal,
    the best determined transition probability, which makes the other logits nearly independent.
    """

    allowed: Booleans
    pin_diagonal: bool = False
    core_ndim = 1

    @cached_property
    def _indices(self) -> _SimplexIndices:
        rows = self.allowed.reshape(-1, self.shape[-1])
        n_rows, n_columns = rows.shape
        is_diagonal = np.arange(n_columns) == (np.arange(n_rows) % n_columns)[:, None]
        reference = np.argmax(rows * (1 + self.pin_diagonal * is_diagonal), axis=1)
        reference += n_columns * np.arange(n_rows)
        free = np.setdiff1d(np.flatnonzero(rows), reference)
        sources = np.full(rows.size, len(free) + 1)
        sources[reference], sources[free] = len(free), np.arange(len(free))
        return _SimplexIndices(free, reference[free // n_columns], sources)

    @cached_property
    def size(self) -> int:
        return int(self.allowed.sum()) - math.prod(self.shape[:-1])

    @property
    def nonzero_mask(self) -> Booleans:
        return self.allowed

    def constrain_coordinates(self, coordinates: Tensor, xp: ArrayModule = np) -> Tensor:
        logits = scatter_with_constants(coordinates, self._indices.sources, [0.0, -np.inf], xp)
        return compute_softmax(self._unflatten_value(logits), xp)

    def unconstrain_value(self, value: Tensor, xp: ArrayModule = np) -> Tensor:
        flat, indices = self._flatten_value(value), self._indices
        return xp.log(flat[..., indices.free]) - xp.log(flat[..., indices.reference])

    def compute_log_jacobian(self, coordinates: Tensor, xp: ArrayModule = np) -> Tensor:
        value = self.constrain_coordinates(coordinates, xp)
        if self.allowed.all():
            return xp.log(value).sum(axis=tuple(range(-len(self.shape), 0)))
        return xp.log(self._flatten_value(value)[..., np.flatnonzero(self.allowed)]).sum(axis=-1)

    def standardize_value(self, value: Floats) -> Floats:
        return np.sqrt(value)

    def unstandardize_value(self, coordinates: Floats) -> Floats:
        return normalize_rows(coordinates**2 * self.allowed)

    def check_value(self, name: str, value: Floats) -> None:
        validate_probabilities(name, value)
        check_elements(name, value, self.allowed | (value == 0), "0, since it is not allowed")
