"""Newton's method for N small independent problems at once, with numerical derivatives."""

from collections.abc import Callable
from itertools import combinations
from typing import NamedTuple

import numpy as np

from bayeshmm.parameters.array_math import multiply_matrix_vector
from bayeshmm.parameters.derivatives import CentralDifference
from bayeshmm.types import Booleans, Floats

# Maps N points of P coordinates, (N, P), to their (N,) values.
type BatchObjective = Callable[[Floats], Floats]

# Differences are taken along the eigenvectors of the Hessian, with widths that give a second
# difference of about this many nats: far above rounding error, and inside the quadratic region.
_TARGET_SECOND_DIFFERENCE = 1e-5
_INITIAL_WIDTH, _MIN_WIDTH, _MAX_WIDTH = 1e-4, 1e-9, 0.03
# Differences are repeated if their widths were wrong by this many powers of 10.
_MAX_LOG_WIDTH_ERROR, _MAX_WIDTH_ADAPTATIONS = 1.5, 3
_MAX_ITERATIONS, _MAX_BACKTRACKS = 30, 10
# With more coordinates, mixed derivatives cost more than the iterations that they save.
_MAX_HESSIAN_SIZE = 6
# In unconstrained coordinates. After a longer step, rounding error may dominate the objective.
_MAX_STEP = 2.0
_MIN_GAIN = 1e-10
_CONVERGENCE_TOLERANCE = 1e3 * _MIN_GAIN
_MIN_EIGENVALUE = 1e-15


class _QuadraticModel(NamedTuple):
    gradient: Floats  # (N, P)
    inverse_curvature: Floats  # (N, P, P), positive definite
    basis: Floats  # (N, P, P), whose columns are the displacements for the next differences


def _fit_quadratic_model(
    objective: BatchObjective, points: Floats, values: Floats, basis: Floats
) -> _QuadraticModel:
    """Differentiate `objective` along the columns of `basis`."""
    shifts, size = np.moveaxis(basis, 2, 0), points.shape[1]
    upper, lower = (np.column_stack([objective(points + h) for h in s]) for s in (shifts, -shifts))
    axial = CentralDifference(upper, lower, 1.0)
    diagonal = axial.compute_second_derivative(values[:, None])
    hessian = diagonal[:, :, None] * np.eye(size)
    if size <= _MAX_HESSIAN_SIZE:
        for i, j in combinations(range(size), 2):
            joint = CentralDifference(
                objective(points + shifts[i] + shifts[j]),
                objective(points - shifts[i] - shifts[j]),
                1.0,
            )
            mixed = joint.compute_second_derivative(values) - diagonal[:, i] - diagonal[:, j]
            hessian[:, i, j] = hessian[:, j, i] = mixed / 2
    inverse_basis = np.linalg.inv(basis)
    gradient = np.where(np.isfinite(diagonal), axial.derivative, 0.0)
    gradient = multiply_matrix_vector(inverse_basis.mT, gradient)
    hessian = inverse_basis.mT @ hessian @ inverse_basis
    eigenvalues, eigenvectors = np.linalg.eigh(np.where(np.isfinite(hessian), hessian, 0.0))
    eigenvalues = np.maximum(abs(eigenvalues), _MIN_EIGENVALUE)
    widths = np.clip(np.sqrt(_TARGET_SECOND_DIFFERENCE / eigenvalues), _MIN_WIDTH, _MAX_WIDTH)
    # Limit the step along a flat direction without shortening it along the others.
    projected_gradient = multiply_matrix_vector(eigenvectors.mT, gradient)
    eigenvalues = np.maximum(eigenvalues, abs(projected_gradient) / _MAX_STEP)
    inverse_curvature = (eigenvectors / eigenvalues[:, None]) @ eigenvectors.mT
    return _QuadraticModel(gradient, inverse_curvature, eigenvectors * widths[:, None])


def _compute_log_widths(basis: Floats) -> Floats:
    return np.sort(np.log10(np.linalg.norm(basis, axis=1)), axis=1)


def _adapt_quadratic_model(
    objective: BatchObjective, points: Floats, values: Floats, basis: Floats, is_active: Booleans
) -> _QuadraticModel:
    """Fit the quadratic model repeatedly, until its difference widths match its curvature."""
    for _ in range(_MAX_WIDTH_ADAPTATIONS):
        model = _fit_quadratic_model(objective, points, values, basis)
        errors = abs(_compute_log_widths(model.basis) - _compute_log_widths(basis))
        if (errors[is_active] < _MAX_LOG_WIDTH_ERROR).all():
            break
        basis = model.basis
    return model


def _update_bfgs(inverse: Floats, step: Floats, gradient_change: Floats) -> Floats:
    """Return the BFGS update of an inverse curvature, unchanged where it would be indefinite."""
    product = (step * gradient_change).sum(axis=1)[:, None, None]
    weighted_step = step[:, :, None] * np.where(product > 0, 1 / product, 0.0)
    projection = np.eye(step.shape[1]) - weighted_step * gradient_change[:, None]
    return np.asarray(projection @ inverse @ projection.mT + weighted_step * step[:, None])


def _search_line(
    objective: BatchObjective,
    points: Floats,
    values: Floats,
    step: Floats,
    gradient: Floats,
    is_active: Booleans,
) -> tuple[Floats, Floats]:
    """Shorten each active point's `step` until it increases the objective. Return the results."""
    is_pending = is_active.copy()
    for _ in range(_MAX_BACKTRACKS):
        is_pending &= (step * gradient).sum(axis=1) > _MIN_GAIN
        if not is_pending.any():
            break
        trial_values = objective(points + step * is_pending[:, None])
        is_accepted = is_pending & (trial_values > values) & (trial_values < np.inf)
        points = np.where(is_accepted[:, None], points + step, points)
        values = np.where(is_accepted, trial_values, values)
        is_pending, step = is_pending & ~is_accepted, step / 4
    return points, values


@np.errstate(all="ignore")
def maximize_newton(objective: BatchObjective, points: Floats) -> Floats:
    """Return (N, P) points whose objective is no lower, by Newton's method or for large P, BFGS."""
    n_points, size = points.shape
    values, basis = objective(points), np.tile(_INITIAL_WIDTH * np.eye(size), (n_points, 1, 1))
    is_active, uses_hessian = np.isfinite(values), size <= _MAX_HESSIAN_SIZE
    previous = None
    for _ in range(_MAX_ITERATIONS):
        gradient, measured, basis = _adapt_quadratic_model(
            objective, points, values, basis, is_active
        )
        if previous is None or uses_hessian:
            inverse = measured
        else:
            inverse = _update_bfgs(inverse, points - previous[0], previous[1] - gradient)
        previous, previous_values = (points, gradient), values
        step = multiply_matrix_vector(inverse, gradient)
        step /= np.maximum(abs(step).max(axis=1, keepdims=True) / _MAX_STEP, 1.0)
        predicted_gain = (step * gradient).sum(axis=1) / 2
        points, values = _search_line(objective, points, values, step, gradient, is_active)
        # A Newton step that gains what the quadratic model predicted has reached the optimum.
        gain = values - previous_values
        residual = abs(gain - predicted_gain) if uses_hessian else gain
        is_active &= (gain > 0) & (residual > _CONVERGENCE_TOLERANCE)
        if not is_active.any():
            break
    return points
