"""Finite differences, for the functions that have no analytic derivative."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bayeshmm.types import Floats


class CentralDifference(NamedTuple):
    """The values of a function at `step` above and below a point. All three broadcast."""

    upper: Floats
    lower: Floats
    step: Floats | float

    @property
    def derivative(self) -> Floats:
        """The first derivative."""
        return (self.upper - self.lower) / (2 * self.step)

    def compute_second_derivative(self, center: Floats | float) -> Floats:
        """Return the second derivative, given the function's value `center` at the point."""
        return (self.upper + self.lower - 2 * center) / self.step**2

    def compute_curvature(self, center: Floats | float) -> Floats:
        """Return the negated second derivative, which is positive at a maximum."""
        return (2 * center - self.upper - self.lower) / self.step**2


def compute_central_difference(
    function: Callable[[Floats], Floats], point: Floats, shift: Floats | float, step: Floats | float
) -> CentralDifference:
    """Evaluate `function` at `point` +/- `shift`, a displacement of length `step`.

    `function` must return a new array on each call.
    """
    return CentralDifference(function(point + shift), function(point - shift), step)


def compute_coordinate_derivatives(
    function: Callable[[Floats], Floats],
    point: Floats,
    steps: Floats | float,
    center: Floats | None = None,
) -> tuple[Floats, Floats]:
    """Return the first derivative and the curvature along each coordinate, both (..., P).

    `function` maps (..., P) to (...), with independent entries along the leading axes, so 2 P
    evaluations serve all of them. `steps` broadcasts to (P,). `center` is `function(point)`.
    """
    center = function(point) if center is None else center
    steps = np.broadcast_to(steps, point.shape[-1:])
    gradient, curvature = np.empty((2, *point.shape))
    for index, shift in enumerate(np.diag(steps)):
        difference = compute_central_difference(function, point, shift, steps[index])
        gradient[..., index] = difference.derivative
        curvature[..., index] = difference.compute_curvature(center)
    return gradient, curvature


def compute_negative_hessian(
    gradient_function: Callable[[Floats], Floats], point: Floats, step: float
) -> Floats:
    """Return the symmetric (P, P) negated Hessian, by forward differences of the gradient.

    Entries that are not finite become 0. `gradient_function` may reuse its output buffer.
    """
    gradient, rows = gradient_function(point).copy(), np.empty((len(point), len(point)))
    for index, shift in enumerate(step * np.eye(len(point))):
        rows[index] = (gradient - gradient_function(point + shift)) / step
    return np.nan_to_num((rows + rows.T) / 2, posinf=0.0, neginf=0.0)
