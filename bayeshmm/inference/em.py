"""Expectation maximization: Baum-Welch and Viterbi training.

Baum-Welch (Rabiner 1989) is accelerated by SQUAREM (Varadhan and Roland 2008). Viterbi training is
the segmental k-means algorithm (Juang and Rabiner 1990). All runs advance in one batch, so that
they share the interpreter's overhead.
"""

from collections.abc import Callable

import numpy as np

from bayeshmm.cancellation import raise_if_cancelled
from bayeshmm.inference.method import Optimizer
from bayeshmm.inference.objective import Objective
from bayeshmm.inference.result import OptimizationRun
from bayeshmm.parameters import Draws, merge_draws, select_draws
from bayeshmm.types import Booleans, Floats

# Maps B points to the (B,) objective at those points, and to the next iterates.
type EMStep = Callable[[Objective, Draws], tuple[Floats, Draws]]

# SQUAREM's maximum step length grows by this factor after a success, and shrinks after a failure.
_STEP_LENGTH_FACTOR = 4.0
_RELATIVE_ROUNDING_ERROR = 1e-11
# Relative perturbations that change only the last digits of a parameter.
_ROUNDING_PERTURBATIONS = (1e-15, 2e-15, 4e-15, 8e-15)
_ROUNDING_SAFETY_FACTOR = 10.0


class BaumWelch(Optimizer):
    """EM with expected statistics from the forward-backward algorithm."""

    supports_partitions = True

    def maximize_objective(
        self, objective: Objective, starts: Draws, max_iter: int, tolerance: float
    ) -> list[OptimizationRun]:
        return run_em(objective, run_baum_welch_step, starts, max_iter, tolerance, accelerate=True)


class ViterbiTraining(Optimizer):
    """Hard EM, which maximizes the joint density of the data and the best path."""

    def maximize_objective(
        self, objective: Objective, starts: Draws, max_iter: int, tolerance: float
    ) -> list[OptimizationRun]:
        return run_em(objective, _run_viterbi_step, starts, max_iter, tolerance)


def run_baum_welch_step(objective: Objective, draws: Draws) -> tuple[Floats, Draws]:
    """Return the (B,) objective at `draws`, and the draws after one E step and one M step."""
    log_likelihood, statistics = objective.run_e_step(draws)
    values = log_likelihood + objective.parameters.compute_log_prior(draws)
    return values, objective.run_m_step(draws, statistics)


def _run_viterbi_step(objective: Objective, draws: Draws) -> tuple[Floats, Draws]:
    trellis = objective.build_trellis(draws)
    best = trellis.viterbi()
    values = best.log_prob.sum(axis=1) + objective.parameters.compute_log_prior(draws)
    statistics = objective.compute_statistics(draws, *trellis.chain.count_transitions(best.paths))
    return values, objective.run_m_step(draws, statistics)


def run_em(
    objective: Objective,
    step: EMStep,
    starts: Draws,
    max_iter: int,
    tolerance: float,
    *,
    accelerate: bool = False,
) -> list[OptimizationRun]:
    """Iterate `step` from each start until a cycle gains at most `tolerance` nats.

    With `accelerate`, a cycle is an EM step, an extrapolation and another EM step. The last two are
    accepted only if they do not decrease the objective.
    """
    with np.errstate(all="ignore"):
        batch = _RunBatch(objective, step, starts, max_iter)
        while batch.histories:
            raise_if_cancelled()
            previous_point, previous_values = batch.point, batch.values
            gain, is_degenerate = batch.try_candidate(batch.next_point)
            improved = gain > 0
            n_improved = np.count_nonzero(improved)
            if n_improved < len(gain):
                converged = batch.find_fixed_points(gain, is_degenerate)
            else:
                converged = ~improved
            if accelerate and batch.remaining_steps >= 2 and n_improved:
                is_full_cycle = batch.try_extrapolation(previous_point)
                converged |= (
                    improved & is_full_cycle & (batch.values - previous_values <= tolerance)
                )
            else:
                converged |= improved & (gain <= tolerance)
            finished = converged | ~improved | (batch.remaining_steps <= 0)
            if np.count_nonzero(finished):
                batch.remove_runs(finished, converged, is_degenerate)
    return [run for _, run in sorted(batch.finished_runs.items())]


def _extrapolate_iterates(
    objective: Objective, iterates: list[Draws], max_step_length: Floats
) -> tuple[Draws, Floats]:
    """Return SQUAREM's extrapolation of three successive iterates, and its (B,) step length.

    A step length of 1 gives the third iterate.
    """
    free, n_runs = objective.parameters.free, len(max_step_length)
    blocks = (
        p.constraint.standardize_value(np.concatenate([iterate[p.name] for iterate in iterates]))
        for p in free
    )
    x0, x1, x2 = np.concatenate([block.reshape(3, n_runs, -1) for block in blocks], axis=2)
    velocity = x1 - x0
    acceleration = x2 - x1 - velocity
    ratio = np.vecdot(velocity, velocity) / np.vecdot(acceleration, acceleration)
    length = np.fmax(np.fmin(np.sqrt(ratio), max_step_length), 1.0)
    coordinates = x0 + length[:, None] * (2 * velocity + length[:, None] * acceleration)
    extrapolated, end = dict(iterates[2]), 0
    for parameter in free:
        start, end = end, end + parameter.value.size
        block = coordinates[:, start:end].reshape(n_runs, *parameter.value.shape)
        extrapolated[parameter.name] = parameter.constraint.unstandardize_value(block)
    return objective.compute_derived(extrapolated), length


class _RunBatch:
    """The state of the B active runs, and the results of the finished ones."""

    def __init__(self, objective: Objective, step: EMStep, starts: Draws, max_iter: int) -> None:
        self.objective, self.step, self.remaining_steps = objective, step, max_iter
        self.point = starts
        self.values, self.next_point = step(objective, starts)
        self.values[np.isnan(self.values)] = -np.inf
        self.max_step_length = np.full(len(self.values), 2.0)
        # Both are keyed by the index of the start.
        self.histories = {index: [value] for index, value in enumerate(self.values.tolist())}
        self.finished_runs: dict[int, OptimizationRun] = {}

    def try_candidate(self, candidate: Draws, n_steps: int = 1) -> tuple[Floats, Booleans]:
        """Accept `candidate` where it is no worse. Return its gain, and where it is degenerate."""
        self.remaining_steps -= n_steps
        is_valid = ~self.objective.find_degenerate_draws(candidate)
        values, next_point = self.step(self.objective, merge_draws(is_valid, candidate, self.point))
        is_valid &= values < np.inf
        gain = np.where(is_valid, values - self.values, -np.inf)
        accepted = gain >= 0
        self.point = merge_draws(accepted, candidate, self.point)
        self.next_point = merge_draws(accepted, next_point, self.next_point)
        self.values = np.where(accepted, values, self.values)
        for history, value in zip(self.histories.values(), self.values.tolist(), strict=True):
            history += history[-1:] * (n_steps - 1) + [value]
        return gain, ~is_valid

    def try_extrapolation(self, previous_point: Draws) -> Booleans:
        """Extrapolate and take an EM step. Return where that was accepted, or had length 1."""
        objective, limit = self.objective, self.max_step_length
        is_valid = ~objective.find_degenerate_draws(self.next_point)
        third = merge_draws(is_valid, self.next_point, self.point)
        point, length = _extrapolate_iterates(objective, [previous_point, self.point, third], limit)
        point = merge_draws(~objective.find_degenerate_draws(point), point, third)
        accepted = self.try_candidate(self.step(objective, point)[1], n_steps=2)[0] >= 0
        increased = np.where(length == limit, limit * _STEP_LENGTH_FACTOR, limit)
        decreased = np.maximum(length / _STEP_LENGTH_FACTOR, 1.0)
        self.max_step_length = np.where(accepted, increased, decreased)
        return np.asarray(accepted | (length == 1))

    def find_fixed_points(self, gain: Floats, is_degenerate: Booleans) -> Booleans:
        """Return where an EM step gained nothing, and lost no more than rounding explains."""
        stalled = ~(gain > 0)
        scale = abs(self.values) + self.objective.n_steps
        is_flat = gain >= -_RELATIVE_ROUNDING_ERROR * scale
        if (decreased := stalled & ~is_flat & ~is_degenerate).any():
            is_flat |= decreased & (gain >= -_ROUNDING_SAFETY_FACTOR * self._measure_rounding())
        return np.asarray(stalled & is_flat)

    def _measure_rounding(self) -> Floats:
        """Return the (B,) rounding error of the objective, which cancellation can make large."""
        names, changes = [parameter.name for parameter in self.objective.parameters.free], []
        for perturbation in _ROUNDING_PERTURBATIONS:
            point = self.point | {name: self.point[name] * (1 - perturbation) for name in names}
            changes.append(self.step(self.objective, point)[0] - self.values)
        return np.asarray(np.nan_to_num(np.abs(changes), posinf=0.0).max(axis=0))

    def remove_runs(self, finished: Booleans, converged: Booleans, is_degenerate: Booleans) -> None:
        """Record the `finished` runs, and keep only the others active."""
        start_indices, active = list(self.histories), ~finished
        for row in np.flatnonzero(finished):
            self.finished_runs[start_indices[row]] = OptimizationRun(
                select_draws(self.point, [row]),
                tuple(self.histories.pop(start_indices[row])),
                converged=bool(converged[row] and not is_degenerate[row]),
                is_degenerate=bool(is_degenerate[row]),
            )
        self.point = select_draws(self.point, active)
        self.next_point = select_draws(self.next_point, active)
        self.values, self.max_step_length = self.values[active], self.max_step_length[active]
