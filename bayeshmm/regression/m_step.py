"""The M step of a linear predictor: Newton steps, as in iteratively reweighted least squares.

B is the number of parameter draws, M of design rows, U of outputs, P of terms and G of groups.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from bayeshmm.parameters import Draws, Parameter, Parameters, merge_draws, sum_per_draw
from bayeshmm.regression.coefficients import CoefficientConstraint, StandardizedNormal
from bayeshmm.regression.design import DesignMatrices, GroupDesign
from bayeshmm.regression.predictor import LinearPredictor
from bayeshmm.types import Booleans, Floats


class PredictorDerivatives(NamedTuple):
    """The derivatives of an objective with respect to a predictor's (B, M, U) values."""

    gradient: Floats
    curvature: Floats  # the negated diagonal of the Hessian
    probabilities: Floats | None = None  # (B, M, U / J, J), if softmaxes of size J take the values


# An objective's (B,) values, and a function that computes its derivatives there.
type Evaluation = tuple[Floats, Callable[[], PredictorDerivatives]]
# Evaluates an objective at a predictor's values.
type PredictorObjective = Callable[[Floats], Evaluation]

_MAX_ITERATIONS, _MAX_HALVINGS = 4, 10
# In standardized coordinates. If a covariate separates the outcomes, the optimum is at infinity.
_MAX_STEP = 4.0
# Below this gain in nats, the next E step is a better use of time than another iteration.
_MIN_ITERATION_GAIN = 0.5
_MIN_STEP_GAIN = 1e-12
_RIDGE = 1e-10


def _mask_overflow(derivatives: PredictorDerivatives) -> PredictorDerivatives:
    """Set the derivatives to 0 in the rows where a density has overflowed."""
    gradient, curvature, probabilities = derivatives
    is_finite = np.isfinite(gradient + curvature)
    gradient, curvature = np.where(is_finite, gradient, 0.0), np.where(is_finite, curvature, 0.0)
    return PredictorDerivatives(gradient, curvature, probabilities)


def _compute_softmax_cross_terms(
    basis: Floats, curvature: Floats, probabilities: Floats, allowed: Booleans
) -> Floats:
    """Return the (B, V, J, P, J, P) Hessian entries between the J outputs of each of V softmaxes.

    Outputs j and k have the mixed derivative n p[j] p[k], and `curvature` is n p[j] (1 - p[j]).
    """
    n_draws, n_rows, n_blocks, size = probabilities.shape
    variance = (probabilities * (1 - probabilities)) @ np.ones(size)
    total_curvature = curvature.reshape(probabilities.shape) @ np.ones(size)
    trials = np.where(variance > 0, total_curvature / variance, 0.0)
    weights = (np.sqrt(trials)[..., None] * probabilities * allowed).swapaxes(1, 2)
    design = (weights[..., None] * basis[:, None]).reshape(n_draws, n_blocks, n_rows, -1)
    products = (design.mT @ design).reshape(n_draws, n_blocks, *(size, basis.shape[1]) * 2)
    return np.asarray(products * (1 - np.eye(size))[:, None, :, None])


def _compute_coefficient_step(
    rows: DesignMatrices, parameter: Parameter, draws: Draws, derivatives: PredictorDerivatives
) -> tuple[Floats, Floats]:
    """Return the gradient and the Newton step, each (B, U, P), in standardized coordinates."""
    constraint, prior = parameter.constraint, parameter.prior
    assert isinstance(constraint, CoefficientConstraint)
    assert isinstance(prior, StandardizedNormal)
    basis, n_terms = rows.common @ constraint.inverse, rows.common.shape[1]
    scale, identity = constraint.scale.reshape(-1, n_terms)[:, :1], np.eye(n_terms)
    gradient = (derivatives.gradient * (scale[:, 0] * constraint.allowed.ravel())).mT @ basis
    curvature = derivatives.curvature * scale[:, 0] ** 2
    hessian = np.stack([curvature.mT @ (basis * basis[:, [p]]) for p in range(n_terms)], axis=-1)
    precision = np.full(gradient.shape[1:], _RIDGE)
    if not parameter.ignores_prior:
        sigma = prior.sigma.reshape(-1, n_terms) / scale
        precision = 1 / np.where(sigma > 0, sigma, 1.0) ** 2
        coordinates = constraint.standardize_value(draws[parameter.name])
        gradient -= precision * coordinates.reshape(gradient.shape)
    hessian = hessian * (1 + _RIDGE * identity) + precision[..., None] * identity
    probabilities = derivatives.probabilities
    if probabilities is not None and (size := probabilities.shape[-1]) > 2:
        allowed = constraint.allowed.reshape(-1, size)
        cross_terms = _compute_softmax_cross_terms(basis, curvature, probabilities, allowed)
        blocks = hessian.reshape(*cross_terms.shape[:4], 1, n_terms)
        hessian = blocks * np.eye(size)[:, None, :, None] - cross_terms
        hessian = hessian.reshape(*cross_terms.shape[:2], size * n_terms, -1)
    step = np.linalg.solve(hessian, gradient.reshape(*hessian.shape[:3], 1))
    return gradient, step.reshape(gradient.shape)


def _compute_effect_step(
    groups: GroupDesign, parameter: Parameter, draws: Draws, derivatives: PredictorDerivatives
) -> tuple[Floats, Floats]:
    """Return the gradient and a diagonal Newton step for non-centered effects, (B, U, G, P)."""
    from scipy.sparse import csr_array

    n_draws, n_rows, n_outputs = derivatives.gradient.shape
    n_groups, n_terms = parameter.value.shape[-2:]
    row_indices = np.repeat(np.arange(n_rows), n_terms)
    column_indices = (groups.codes[:, None] * n_terms + np.arange(n_terms)).ravel()
    design = csr_array(
        (groups.matrix.ravel(), (row_indices, column_indices)), shape=(n_rows, n_groups * n_terms)
    )
    shape = n_draws, n_outputs, n_groups, n_terms
    gradient = (derivatives.gradient.mT.reshape(-1, n_rows) @ design).reshape(shape)
    curvature = (derivatives.curvature.mT.reshape(-1, n_rows) @ design.power(2)).reshape(shape)
    scale = draws[parameter.scale_name].reshape(n_draws, n_outputs, 1, n_terms)
    gradient = scale * gradient - draws[parameter.name].reshape(shape)
    return gradient, gradient / (scale**2 * curvature + 1)


def _search_line(
    evaluate_draws: Callable[[Draws], Evaluation],
    parameter: Parameter,
    draws: Draws,
    evaluation: Evaluation,
    gradient: Floats,
    step: Floats,
) -> tuple[Draws, Evaluation]:
    """Halve each draw's `step` on `parameter` until the objective does not decrease."""
    name, constraint, (values, differentiate) = parameter.name, parameter.constraint, evaluation
    gradient, step = gradient.reshape(draws[name].shape), step.reshape(draws[name].shape)
    step = step * constraint.nonzero_mask
    step /= np.maximum(abs(step).max(axis=-1, keepdims=True) / _MAX_STEP, 1.0)
    origin, is_pending = constraint.standardize_value(draws[name]), np.isfinite(values)
    for _ in range(_MAX_HALVINGS):
        is_pending &= sum_per_draw(gradient * step) > _MIN_STEP_GAIN
        if not is_pending.any():
            break
        shifted = draws | {name: constraint.unstandardize_value(origin + step)}
        trial = merge_draws(is_pending, shifted, draws)
        trial_values, differentiate = evaluate_draws(trial)
        is_accepted = is_pending & (trial_values >= values)
        draws = merge_draws(is_accepted, trial, draws)
        values = np.where(is_accepted, trial_values, values)
        is_pending, step = is_pending & ~is_accepted, step / 2
        if is_pending.any():  # the trial's derivatives are not those of `draws`
            differentiate = partial(lambda current: evaluate_draws(current)[1](), draws)
    return draws, (values, differentiate)


def update_coefficients(
    predictor: LinearPredictor,
    parameters: Parameters,
    draws: Draws,
    rows: DesignMatrices,
    objective: PredictorObjective,
) -> Draws:
    """Increase `objective` plus the log prior over the coefficients and the groups' effects.

    The scales of the effects stay fixed.
    """
    step_functions = {f"{predictor.name}_coef": partial(_compute_coefficient_step, rows)}
    for grouping, groups in rows.grouped.items():
        z_name = predictor.get_effect_names(grouping)[1]
        step_functions[z_name] = partial(_compute_effect_step, groups)
    candidates = (parameters[name] for name in step_functions if name in parameters)
    free = Parameters({parameter.name: parameter for parameter in candidates if parameter.is_free})

    def evaluate_draws(trial: Draws) -> Evaluation:
        values, differentiate = objective(predictor.compute_values(trial, rows))
        return values + free.compute_log_prior(trial), differentiate

    with np.errstate(all="ignore"):
        evaluation = evaluate_draws(draws)
        for _ in range(_MAX_ITERATIONS):
            previous_values = evaluation[0]
            for name, parameter in free.items():
                derivatives = _mask_overflow(evaluation[1]())
                gradient, step = step_functions[name](parameter, draws, derivatives)
                draws, evaluation = _search_line(
                    evaluate_draws, parameter, draws, evaluation, gradient, step
                )
            if not (evaluation[0] - previous_values > _MIN_ITERATION_GAIN).any():
                break
    return draws
