"""Standard errors of an ML or MAP estimate, from the observed information and the delta method.

Derivatives are taken in each constraint's standardized coordinates, in which the boundary of the
parameter space is a finite point. The score comes from Fisher's identity, and the Hessian from
central differences of the score.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from bayeshmm import parallel
from bayeshmm.inference import InferenceResult, Objective
from bayeshmm.model import DeclaredModel, Model, Observations
from bayeshmm.parameters import (
    CentralDifference,
    Constraint,
    Draws,
    Parameter,
    Parameters,
    compute_expected_log_density,
    select_draws,
)
from bayeshmm.results.labeling import flatten_draws, get_reported_parameters
from bayeshmm.types import Booleans, Floats, Integers

MAX_PARAMETERS = 600
# The limit on free parameters times trellis size. Each parameter costs two smoothing passes.
MAX_COST = 4e9
# The cost counts at least this many parameters, which also bounds the memory.
_MIN_COST_PARAMETERS = 100
_BATCH_SIZE = 2**21  # trellis entries
# The standardized coordinates at which a constraint can reach its boundary, and one between them.
_BOUNDARY_COORDINATES = (0.0, np.pi / 2)
_INTERIOR_COORDINATE = 0.5
# A coordinate is tested if it is this close to a finite boundary, or this large in magnitude.
_BOUNDARY_DISTANCE, _LARGE_COORDINATE = 0.03, 10.0
_OBJECTIVE_TOLERANCE = 1e-4  # nats
# A direction with a smaller fraction of the complete-data information is not identified.
_MIN_INFORMATION_FRACTION = 1e-4
# The point is not an optimum if a Newton step is predicted to gain more than this many nats.
_MAX_NEWTON_GAIN = 0.5


class StandardErrors(NamedTuple):
    """Standard errors, with one entry for each scalar."""

    values: Floats  # NaN on the boundary and where not identified
    on_boundary: Booleans
    unavailable_reason: str | None = None  # set if none could be computed


class _UnavailableError(Exception):
    """No standard errors can be computed, for the reason in the message."""


@dataclass(frozen=True, eq=False)
class _Reparameterization:
    """The standardized coordinates of the free parameters, concatenated in one vector."""

    objective: Objective
    point: Draws

    def iterate_blocks(self) -> Iterator[tuple[Parameter, slice]]:
        start = 0
        for parameter in self.objective.parameters.free:
            yield parameter, slice(start, start + parameter.value.size)
            start += parameter.value.size

    def find_block(self, coordinate: int) -> tuple[Parameter, slice]:
        return next((p, block) for p, block in self.iterate_blocks() if block.stop > coordinate)

    def standardize_point(self) -> Floats:
        free = self.objective.parameters.free
        blocks = [p.constraint.standardize_value(self.point[p.name]).ravel() for p in free]
        return np.concatenate(blocks)

    def build_draws(self, x: Floats) -> Draws:
        """Return the draws at the (B, n) coordinates `x`."""
        fixed = select_draws(self.point, np.zeros(len(x), dtype=np.int64))
        free = {p.name: _unstandardize_block(p, x[:, block]) for p, block in self.iterate_blocks()}
        return self.objective.compute_derived(fixed | free)

    def evaluate_objective(self, x: Floats) -> Floats:
        """Return the objective at the (B, n) coordinates `x`, with -inf in place of NaN."""
        batches = parallel.split_batches(len(x), self.objective.observations.trellis_size)
        values = [self.objective.compute_value(self.build_draws(x[batch])) for batch in batches]
        return np.nan_to_num(np.concatenate([np.empty(0), *values]), nan=-np.inf, neginf=-np.inf)


def _unstandardize_block(parameter: Parameter, x: Floats) -> Floats:
    return parameter.constraint.unstandardize_value(x.reshape(len(x), *parameter.value.shape))


def _replace_coordinates(x: Floats, coordinates: Integers, values: Floats | float) -> Floats:
    """Return one copy of `x` per entry of `coordinates`, with only that coordinate replaced."""
    rows = np.tile(x, (len(coordinates), 1))
    rows[np.arange(len(coordinates)), coordinates] = values
    return rows


def _is_interior(constraint: Constraint, value: Floats) -> bool:
    try:
        return bool(np.isfinite(constraint.unconstrain_value(value)).all())
    except np.linalg.LinAlgError:
        return False


def _find_nearest_boundaries(space: _Reparameterization, x: Floats) -> Floats:
    """Return the nearest boundary along each coordinate of `x`, or inf if there is none."""
    boundaries = np.full(len(x), np.inf)
    for parameter, block in space.iterate_blocks():
        # The other coordinates stay in the interior, so that each one is tested separately.
        interior = np.full(parameter.value.size, _INTERIOR_COORDINATE)
        for candidate in _BOUNDARY_COORDINATES:
            points = _replace_coordinates(interior, np.arange(len(interior)), candidate)
            values = _unstandardize_block(parameter, points)
            is_boundary = ~np.array([_is_interior(parameter.constraint, v) for v in values])
            is_nearer = abs(x[block] - candidate) < abs(x[block] - boundaries[block])
            boundaries[block] = np.where(is_boundary & is_nearer, candidate, boundaries[block])
    return boundaries


def _find_active_constraints(
    space: _Reparameterization, x: Floats, boundaries: Floats
) -> tuple[Floats, Booleans, Booleans]:
    """Return `x` projected onto its binding boundaries, and the masks `is_active`, `is_binding`.

    A coordinate is active if the objective does not decrease at its boundary (or, without one,
    much farther out). An active one is binding if the objective decreases toward the interior.
    """
    is_near = abs(x - boundaries) < _BOUNDARY_DISTANCE
    outward = np.where(is_near, boundaries, _LARGE_COORDINATE * x)
    inward_sign = np.sign(_INTERIOR_COORDINATE - boundaries)
    inward = np.where(is_near, boundaries + 0.3 * inward_sign, x / (3 * _LARGE_COORDINATE))
    threshold = space.evaluate_objective(x[None])[0] - _OBJECTIVE_TOLERANCE
    is_active, is_binding = np.zeros((2, len(x)), dtype=np.bool_)
    tested = np.flatnonzero(is_near | (abs(x) > _LARGE_COORDINATE))
    points = _replace_coordinates(x, tested, outward[tested])
    is_active[tested] = space.evaluate_objective(points) >= threshold
    active = np.flatnonzero(is_active)
    points = _replace_coordinates(x, active, inward[active])
    is_binding[active] = space.evaluate_objective(points) < threshold
    return np.where(is_binding & is_near, boundaries, x), is_active, is_binding


def _select_independent_coordinates(
    space: _Reparameterization, x: Floats, is_usable: Booleans, steps: Floats
) -> Integers:
    """Return the usable coordinates without redundant ones, such as one in each simplex."""
    from scipy.linalg import qr

    selected = [np.empty(0, dtype=np.int64)]
    for parameter, block in space.iterate_blocks():
        constraint, indices = parameter.constraint, np.flatnonzero(is_usable[block])
        if constraint.size == constraint.nonzero_mask.sum():
            indices = indices[constraint.nonzero_mask.ravel()[indices]]
        elif len(indices) and constraint.size < parameter.value.size:
            center, step = x[block], 1e-3 * steps[block][indices]
            upper, lower = (
                _unstandardize_block(
                    parameter, _replace_coordinates(center, indices, center[indices] + shift)
                ).reshape(len(indices), -1)
                for shift in (step, -step)
            )
            jacobian = CentralDifference(upper, lower, step[:, None]).derivative
            jacobian /= np.maximum(abs(jacobian).max(axis=0), 5e-5 * abs(upper[0]) + 1e-300)
            triangular, pivots = qr(jacobian.T, mode="r", pivoting=True)
            rank = np.sum(abs(np.diag(triangular)) > 1e-4)
            indices = np.sort(indices[pivots[:rank]])
        selected.append(indices + block.start)
    return np.concatenate(selected)


class _ExpectedLogDensity:
    """EM's Q function at a batch of points. By Fisher's identity, its gradient is the score."""

    def __init__(self, space: _Reparameterization, x: Floats) -> None:
        self._space, self._x, self._draws = space, x, space.build_draws(x)
        expectations = space.objective.build_trellis(self._draws).forward().smooth_with_counts()
        self._statistics = space.objective.compute_statistics(self._draws, *expectations)

    def evaluate_center(self, coordinate: int) -> Floats:
        """Return the (B,) sum of the terms that depend on `coordinate`."""
        return self._sum_terms(self._space.find_block(coordinate)[0], self._draws)

    def differentiate_along(self, coordinate: int, step: float) -> CentralDifference:
        """Return the central difference of those terms along `coordinate`."""
        parameter, block = self._space.find_block(coordinate)

        def evaluate_shifted(shift: float) -> Floats:
            shifted = self._x[:, block].copy()
            shifted[:, coordinate - block.start] += shift
            value = _unstandardize_block(parameter, shifted)
            return self._sum_terms(parameter, self._draws | {parameter.name: value})

        return CentralDifference(evaluate_shifted(step), evaluate_shifted(-step), step)

    def _sum_terms(self, parameter: Parameter, draws: Draws) -> Floats:
        total = Parameters.from_parameters(parameter).compute_log_prior(draws)
        for component, statistics in self._statistics:
            if parameter.name in component.parameters:
                if any(p.is_derived for p in component.parameters.values()):
                    draws = self._space.objective.compute_derived(draws)
                total = total + compute_expected_log_density(component, draws, statistics)
        return total


def _choose_steps(
    space: _Reparameterization, x: Floats, coordinates: Integers, max_steps: Floats
) -> tuple[Floats, Floats, Floats]:
    """Return each coordinate's step size, score and complete-data information.

    A step must be a small fraction of a standard error, so it shrinks with the curvature found.
    """
    q_function, steps = _ExpectedLogDensity(space, x[None]), max_steps.copy()
    score, information = np.zeros((2, len(coordinates)))
    for i, coordinate in enumerate(coordinates):
        center = q_function.evaluate_center(coordinate)
        for _ in range(4):
            difference = q_function.differentiate_along(coordinate, steps[i])
            score[i] = difference.derivative[0]
            information[i] = abs(difference.compute_curvature(center)[0])
            if not steps[i] ** 2 * information[i] > 1e-3:
                break
            steps[i] = max(0.01 / np.sqrt(information[i]), 1e-3 * steps[i])
    return steps, score, information


def _compute_observed_information(
    space: _Reparameterization, x: Floats, coordinates: Integers, steps: Floats
) -> Floats:
    """Return the negative Hessian of the objective with respect to `coordinates`."""
    n = len(coordinates)
    rows_per_batch = max(1, _BATCH_SIZE // space.objective.observations.trellis_size)

    def compute_rows(start: int) -> Floats:
        batch = slice(start, start + rows_per_batch)
        rows, row_steps = coordinates[batch], steps[batch]
        points = [_replace_coordinates(x, rows, x[rows] + s) for s in (row_steps, -row_steps)]
        block = np.zeros((len(rows), n))
        with np.errstate(all="ignore"):
            q_function = _ExpectedLogDensity(space, np.concatenate(points))
            for column in range(start, n):  # the earlier columns follow from symmetry
                scores = q_function.differentiate_along(coordinates[column], steps[column])
                upper, lower = scores.derivative.reshape(2, -1)
                block[:, column] = -CentralDifference(upper, lower, row_steps).derivative
        return block

    blocks = parallel.map_parallel(compute_rows, range(0, n, rows_per_batch))
    triangle = np.triu(np.concatenate([np.empty((0, n)), *blocks]))
    return triangle + np.triu(triangle, 1).T


@np.errstate(all="ignore")
def _apply_delta_method(
    space: _Reparameterization, transform: Callable[[Draws], Floats]
) -> StandardErrors:
    """Return the standard error of each column of `transform(draws)`."""
    x = space.standardize_point()
    boundaries = _find_nearest_boundaries(space, x)
    x, is_active, is_binding = _find_active_constraints(space, x, boundaries)
    magnitude = np.maximum(abs(x), 1.0)
    max_steps = np.minimum(2e-3 * magnitude, 0.01 * abs(x - boundaries))
    free = _select_independent_coordinates(space, x, ~is_active & (max_steps > 0), max_steps)
    steps, score, complete_information = _choose_steps(space, x, free, max_steps[free])
    information = _compute_observed_information(space, x, free, steps)
    if not np.isfinite(information).all():
        raise _UnavailableError("the density is not smooth at the estimate")

    # After this scaling, the eigenvalues are fractions of the complete-data information.
    scale = np.sqrt(np.maximum(complete_information, magnitude[free] ** -2))
    fractions, directions = np.linalg.eigh(information / np.outer(scale, scale))
    is_identified = fractions > _MIN_INFORMATION_FRACTION
    covariance_factor = directions[:, is_identified] / np.sqrt(fractions[is_identified])
    if np.sum((score / scale @ covariance_factor) ** 2) / 2 > _MAX_NEWTON_GAIN:
        raise _UnavailableError("the estimate is not at an optimum; try method='em'")

    def compute_changes(coordinates: Integers, shifts: Floats) -> Floats:
        """Return the (outputs, coordinates) change in `transform` from each shift."""
        points = _replace_coordinates(x, coordinates, x[coordinates] + shifts)
        values = transform(space.build_draws(np.concatenate([x[None], points])))
        return (values[1:] - values[0]).T

    upper, lower = compute_changes(free, steps), compute_changes(free, -steps)
    jacobian = CentralDifference(upper, lower, steps * scale).derivative
    errors = np.linalg.norm(jacobian @ covariance_factor, axis=1)
    gradient_norm = np.linalg.norm(jacobian, axis=1)
    unidentified_norm = np.linalg.norm(jacobian @ directions[:, ~is_identified], axis=1)
    errors[unidentified_norm > 1e-2 * gradient_norm] = np.nan

    # An output without a gradient is exact, unless it depends on an active coordinate.
    is_constant = gradient_norm <= 1e-11 * abs(transform(space.build_draws(x[None]))[0])
    errors[is_constant] = 0.0
    is_near = abs(x - boundaries) < _BOUNDARY_DISTANCE
    inward = 0.1 * np.where(is_near, np.sign(_INTERIOR_COORDINATE - boundaries), -x)
    is_unidentified, on_boundary = (
        compute_changes(np.flatnonzero(mask), inward[mask]).any(axis=1) & is_constant
        for mask in (is_active & ~is_binding, is_binding)
    )
    errors[is_unidentified | on_boundary] = np.nan
    return StandardErrors(errors, on_boundary)


def _build_objective(
    model: Model, result: InferenceResult, observations: Observations | None
) -> Objective:
    """Return the objective that `result` maximizes, or raise `_UnavailableError`."""
    if result.estimate == "known":
        raise _UnavailableError("the parameters are known, not estimated")
    if observations is None:
        raise _UnavailableError("the data is partitioned, and the fit does not hold it")
    if result.estimate not in ("ml", "map"):
        raise _UnavailableError("the estimate maximizes neither the likelihood nor the posterior")
    if not isinstance(model, DeclaredModel):
        raise _UnavailableError("they need a declared model; use pm.sample for the uncertainty")
    if result.search is not None and 0 < result.search.n_starts == result.search.n_collapsed:
        raise _UnavailableError("the optimum is degenerate")
    parameters = model.parameters.drop_priors() if result.estimate == "ml" else model.parameters
    if not parameters.free:
        raise _UnavailableError("no parameter is free")
    cost = max(parameters.n_free, _MIN_COST_PARAMETERS) * observations.trellis_size
    if parameters.n_free > MAX_PARAMETERS or cost > MAX_COST:
        raise _UnavailableError(
            f"{parameters.n_free} free parameters on {observations.data.n_steps} steps is over "
            f"the limit ({MAX_PARAMETERS} parameters, {MAX_COST / _MIN_COST_PARAMETERS:.0e} steps "
            f"times states, and {MAX_COST:.0e} for their product); use sample() for the uncertainty"
        )
    # The first coordinates are differentiated least often, so the costly emission goes first.
    emission_parameters = {name: parameters[name] for name in model.emission.parameters}
    return Objective(model, observations, Parameters(emission_parameters | parameters))


def compute_standard_errors(
    model: Model,
    result: InferenceResult,
    observations: Observations | None,
    transform: Callable[[Draws], Floats] | None = None,
) -> StandardErrors:
    """Return the standard errors of a (B, n) `transform` of a point estimate.

    The default transform gives the scalar entries of the reported parameters.
    """
    transform = transform or partial(flatten_draws, get_reported_parameters(model.parameters))
    try:
        objective = _build_objective(model, result, observations)
        return _apply_delta_method(_Reparameterization(objective, result.draws), transform)
    except _UnavailableError as error:
        n_outputs = transform(result.draws).shape[1]
        on_boundary = np.zeros(n_outputs, dtype=np.bool_)
        return StandardErrors(np.full(n_outputs, np.nan), on_boundary, str(error))
