"""Parameter updates for a chain that starts in its stationary distribution.

The first states then depend on the transition matrix, so the Dirichlet updates are not exact.
"""

from collections.abc import Callable

import numpy as np

from bayeshmm.parameters import (
    ArrayModule,
    Draws,
    Tensor,
    compute_weighted_log,
    merge_draws,
    normalize_rows,
    sum_per_draw,
)
from bayeshmm.stationary import solve_stationary
from bayeshmm.types import Floats

_N_ITERATIONS = 3
_MAX_HALVINGS = 8


def solve_stationary_or_nan(matrices: Tensor, xp: ArrayModule = np) -> Tensor:
    """Return (..., K) stationary distributions. With NumPy, one that is not unique is NaN."""
    try:
        return solve_stationary(matrices, xp)
    except np.linalg.LinAlgError:
        if matrices.ndim == 2:
            return np.full(matrices.shape[:-1], np.nan)
        return np.stack([solve_stationary_or_nan(matrix) for matrix in matrices])


def compute_pseudocounts(matrices: Floats, stationary: Floats, initial_counts: Floats) -> Floats:
    """Return (..., K, K) transition counts with the gradient of initial_counts . log(stationary).

    That gradient with respect to matrices[i, j] is stationary[i] * sensitivity[j].
    """
    inverse_fundamental = np.eye(matrices.shape[-1]) - matrices + stationary[..., None, :]
    ratios = np.where(initial_counts > 0, initial_counts / stationary, 0.0)
    sensitivity = (np.linalg.pinv(np.nan_to_num(inverse_fundamental)) @ ratios[..., None])[..., 0]
    sensitivity -= sensitivity.min(axis=-1, keepdims=True)
    return np.asarray(matrices * stationary[..., None] * sensitivity[..., None, :])


def maximize_stationary_likelihood(
    matrices: Floats, counts: Floats, initial_counts: Floats
) -> Floats:
    """Increase counts . log(matrix) + initial_counts . log(stationary) for (B, K, K) matrices.

    Each iteration reweights the rows by the gradient, which is exact if `initial_counts` is 0, and
    halves that step until the objective does not decrease.
    """

    def evaluate_objective(trial: Floats) -> tuple[Floats, Floats]:
        stationary = solve_stationary_or_nan(trial)
        initial_term = compute_weighted_log(initial_counts, stationary).sum(axis=1)
        return sum_per_draw(compute_weighted_log(counts, trial)) + initial_term, stationary

    objective, stationary = evaluate_objective(matrices)
    for _ in range(_N_ITERATIONS):
        with np.errstate(divide="ignore", invalid="ignore"):
            pseudocounts = compute_pseudocounts(matrices, stationary, initial_counts)
            trial = normalize_rows(counts + pseudocounts)
        trial = np.where(np.isfinite(trial), trial, matrices)
        is_pending = np.ones(len(matrices), dtype=np.bool_)
        for _ in range(_MAX_HALVINGS):
            trial_objective, trial_stationary = evaluate_objective(trial)
            is_accepted = is_pending & (trial_objective >= objective)
            matrices = np.where(is_accepted[:, None, None], trial, matrices)
            objective = np.where(is_accepted, trial_objective, objective)
            stationary = np.where(is_accepted[:, None], trial_stationary, stationary)
            is_pending &= ~is_accepted
            if not is_pending.any():
                break
            trial = (trial + matrices) / 2
    return matrices


def run_metropolis_by_row(
    draws: Draws,
    proposal: Draws,
    rows: list[tuple[str, int]],
    compute_correction: Callable[[Draws], Floats],
    rng: np.random.Generator,
) -> Draws:
    """Accept or reject each (parameter name, row index) of an independence proposal.

    `compute_correction` returns the (B,) log density terms that the proposal omits.
    """
    correction = compute_correction(draws)
    for name, row in rows:
        values = draws[name].copy()
        values[:, row] = proposal[name][:, row]
        trial = draws | {name: values}
        trial_correction = compute_correction(trial)
        is_accepted = trial_correction > correction - rng.standard_exponential(len(correction))
        draws = merge_draws(is_accepted, trial, draws)
        correction = np.where(is_accepted, trial_correction, correction)
    return draws
