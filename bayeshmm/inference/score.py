"""The gradient of the log-likelihood from expected statistics, without building a PyMC model.

By Fisher's identity (Cappé, Moulines and Rydén 2005, section 10.1), it equals the gradient of the
expected complete-data log density. Finite differences of that need no further pass over the data.
It has one term for each density, so the same coordinate of every density is perturbed at once.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from bayeshmm import parallel
from bayeshmm.inference.objective import Objective, Statistics
from bayeshmm.parameters import (
    CentralDifference,
    Draws,
    ObjectiveBlock,
    Parameter,
    Parameters,
    Simplex,
    get_objective_blocks,
)
from bayeshmm.types import Floats

_DIFFERENCE_STEP = 1e-4


@np.errstate(all="ignore")
def compute_score(objective: Objective, coordinates: Floats, statistics: Statistics) -> Floats:
    """Return (2, n_free): the score, and the diagonal of the complete-data Hessian.

    `statistics` are those of the one draw at the unconstrained `coordinates`.
    """
    point = objective.constrain_coordinates(coordinates[None])
    derivatives = np.zeros((2, len(coordinates)))
    slices = {p.name: (p, indices) for p, indices in objective.parameters.iterate_slices()}
    for component, component_statistics in statistics:
        for block in get_objective_blocks(component, component_statistics):
            for name in slices.keys() & block.names:
                parameter, indices = slices[name]
                compute_terms = partial(_evaluate_block, block, point, name)
                derivatives[:, indices] += _differentiate_terms(
                    parameter, coordinates[indices], block.n_densities, compute_terms
                )
    return derivatives


@np.errstate(all="ignore")
def compute_prior_gradient(parameters: Parameters, coordinates: Floats) -> Floats:
    """Return the (n_free,) gradient of the log prior at the unconstrained `coordinates`."""
    gradient = np.zeros(len(coordinates))
    for parameter, indices in parameters.iterate_slices():
        if parameter.prior is None or parameter.ignores_prior:
            continue
        compute_terms, constraint = parameter.prior.compute_log_terms, parameter.constraint
        n_terms = compute_terms(parameter.value[None]).size
        # With structural zeros, rows have different numbers of coordinates.
        is_ragged = isinstance(constraint, Simplex) and not np.all(constraint.allowed)
        if is_ragged or constraint.size % n_terms:
            n_terms = 1
        derivatives = _differentiate_terms(parameter, coordinates[indices], n_terms, compute_terms)
        gradient[indices] = derivatives[0]
    return gradient


def _evaluate_block(block: ObjectiveBlock, point: Draws, name: str, values: Floats) -> Floats:
    """Return the terms of `block` at `point`, for each of several `values` of one parameter."""
    draws = {key: np.broadcast_to(x, (len(values), *x.shape[1:])) for key, x in point.items()}
    return block.log_density(draws | {name: values})


def _differentiate_terms(
    parameter: Parameter,
    coordinates: Floats,
    n_terms: int,
    compute_terms: Callable[[Floats], Floats],
) -> Floats:
    """Return the (2, size) first and second derivatives of the sum of (B, `n_terms`) terms.

    Each term depends only on its own equal slice of `coordinates`.
    """
    by_term = coordinates.reshape(n_terms, -1)
    width = by_term.shape[1]

    def evaluate_batch(batch: slice) -> Floats:
        """Row i increases coordinate i, row width + i decreases it, and the last changes none."""
        rows, columns = np.arange(batch.start, batch.stop)[:, None, None], np.arange(width)
        shifts = _DIFFERENCE_STEP * ((rows == columns) * 1.0 - (rows == columns + width))
        shifted = (by_term + shifts).reshape(len(rows), -1)
        terms = compute_terms(parameter.constraint.constrain_coordinates(shifted))
        return terms.reshape(len(rows), n_terms, -1).sum(axis=2)

    batches = parallel.split_batches(2 * width + 1, parameter.value.size // 8)
    values = np.concatenate([evaluate_batch(batch) for batch in batches])
    upper, lower, center = np.split(values, [width, 2 * width])
    difference = CentralDifference(upper, lower, _DIFFERENCE_STEP)
    first, second = difference.derivative, difference.compute_second_derivative(center)
    return np.array([first.T.ravel(), second.T.ravel()])
