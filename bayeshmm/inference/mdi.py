"""Minimum discrimination information (Ephraim, Dembo and Rabiner 1989) for normal emissions.

MDI alternates two steps. It finds the *source* that is closest to the model among those with the
given mean and variance at each step, and then fits the model to that source.

With u a value in the standard units of its step, the closest source is the HMM tilted by
exp(a u - b u^2 / 2), which is again an HMM. The (T, 2) *tilt* (a, b) maximizes the concave dual
-sum(b) / 2 - log Z(a, b), whose maximum is the divergence. Other arrays are (T, K) unless stated.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from bayeshmm.data import DataLike, Sequences, alignment
from bayeshmm.data.values import format_values
from bayeshmm.emissions import build_normal_statistics, get_normal_moments
from bayeshmm.inference.em import run_em
from bayeshmm.inference.initialization import InitialValues
from bayeshmm.inference.method import Optimizer, OptimizerOptions
from bayeshmm.inference.objective import Objective, Statistics
from bayeshmm.inference.registry import fit_point_estimate
from bayeshmm.inference.result import InferenceResult, OptimizationRun
from bayeshmm.model import DeclaredModel, Observations
from bayeshmm.parameters import CentralDifference, Draws
from bayeshmm.state_mapping import StateMapping
from bayeshmm.trellis.batch import ChainArrays, Trellis, log
from bayeshmm.types import Booleans, Floats
from bayeshmm.validation import check_memory, validate_positive

# Newton's method first runs without a barrier, and if that fails with each of these weights.
_BARRIER_WEIGHTS = (1.0, 0.1, 1e-2, 1e-4, 1e-6, 1e-9, 1e-13)
_MAX_DIRECT_ITERATIONS = 25
_MAX_BARRIER_ITERATIONS = 500
_MAX_STEP_HALVINGS = 60
_MAX_CG_ITERATIONS = 50
# Both are in nats for each step.
_NEWTON_TOLERANCE = 1e-17
_ROUNDING_ERROR = 1e-13
# The largest change in a log density when the state probabilities are differentiated.
_DIFFERENCE_STEP = 1e-6


def read_moments(
    model: DeclaredModel, means: DataLike, variances: DataLike
) -> tuple[Sequences, Floats]:
    """Return `means` as data, and the (T,) variances of its steps."""
    data = model.read_data(means)
    if isinstance(variances, str):
        if variances not in data.columns:
            raise ValueError(
                f"variances is {variances!r}, but the columns are {format_values(data.columns)}"
            )
        column = data.get_column(data.columns.index(variances))
        data = data.select_columns(name for name in data.columns if name != variances)
    elif not pd.api.types.is_list_like(variances):
        column = np.full(data.n_rows, validate_positive("variances", variances))
    elif isinstance(variances, list | tuple) and any(map(pd.api.types.is_list_like, variances[:1])):
        column = alignment.join_per_sequence(data, "variances", variances)
    else:
        column = alignment.align_to_rows(data, "variances", variances)
    variance_data = replace(data, cells=(column,), columns=("variances",), named=True)
    values = variance_data.to_numbers()[:, 0]
    variance_data.check_values(values, (values > 0) | np.isnan(data.to_numbers()[:, 0]), "positive")
    return data, values


def fit_mdi(
    model: DeclaredModel,
    observations: Observations,
    variances: Floats,
    start_from: InitialValues | None,
    max_iter: int,
    tol: float,
) -> InferenceResult:
    """Return the MDI estimate, starting by default from the MAP estimate for the means alone."""
    get_normal_moments(model.emission, model.parameters.get_initial_values())  # checks the family
    check_memory("fitting", 30 * observations.trellis_size, "use fewer steps or states")
    if start_from is None:
        mode = fit_point_estimate(model, observations, with_priors=True, tol=1e-7)
        start_from = InitialValues(mode.draws, model.parameters)
    objective = Objective(model, observations, model.parameters.drop_priors())
    options = OptimizerOptions(
        method="em", cores=1, start_from=start_from, with_priors=False, max_iter=max_iter, tol=tol
    )
    optimizer = MDIOptimizer(variances)
    optimizer.check_model(objective)
    return replace(optimizer.fit_model(objective, options), estimate="mdi")


class MDIOptimizer(Optimizer):
    """Alternating minimization of the divergence from one start. It maximizes its negative."""

    def __init__(self, variances: Floats) -> None:
        self._variances = variances
        self._previous_tilt: Floats | None = None

    def maximize_objective(
        self, objective: Objective, starts: Draws, max_iter: int, tolerance: float
    ) -> list[OptimizationRun]:
        return run_em(objective, self.run_step, starts, max_iter, tolerance)

    def run_step(self, objective: Objective, point: Draws) -> tuple[Floats, Draws]:
        """Return the negated divergence at `point`, and the fit to its closest source."""
        model, data = objective.model, objective.observations.data
        hmm = self._standardize_model(objective, point)
        source, converged = _find_closest_source(hmm, self._previous_tilt)
        if not converged:
            # The dual is then only a lower bound, so the point must not count as an improvement.
            return np.array([-np.inf]), point
        self._previous_tilt = source.tilt
        occupancy, counts = source.build_trellis().forward().smooth_with_counts()
        weights = model.emission_mapping.sum_by_state(occupancy[0]) * hmm.observed_mask[:, None]
        scale = np.sqrt(np.where(hmm.observed_mask, self._variances, 0.0))[:, None]
        offset = (source.mean - hmm.mean) * scale
        moments = (1.0, offset, offset**2 + source.variance * scale**2)
        sums = ((weights * moment).sum(axis=0)[None] for moment in moments)
        center = get_normal_moments(model.emission, point)[0]
        statistics: Statistics = [
            (model.chain, model.chain.compute_statistics(point, data, occupancy, counts)),
            (model.emission, build_normal_statistics(center, *sums)),
        ]
        return np.array([-source.dual]), objective.run_m_step(point, statistics)

    def _standardize_model(self, objective: Objective, point: Draws) -> _StandardizedHMM:
        model, observations = objective.model, objective.observations
        mean, variance = get_normal_moments(model.emission, point)
        observed_mask = observations.encoded.observed_mask
        step_variances = np.where(observed_mask, self._variances, 1.0)[:, None]
        return _StandardizedHMM(
            model.build_chain_arrays(point, observations.data),
            model.emission_mapping,
            np.nan_to_num((mean - observations.encoded.values) / np.sqrt(step_variances)),
            np.where(observed_mask[:, None], step_variances / variance, 1.0),
            observed_mask,
        )


@dataclass(frozen=True, eq=False)
class _StandardizedHMM:
    """The model in the standard units of each step, where the source has mean 0 and variance 1."""

    chain_arrays: ChainArrays
    mapping: StateMapping
    mean: Floats
    precision: Floats
    observed_mask: Booleans  # (T,): the steps that have moments

    @cached_property
    def tilted_mask(self) -> Booleans:
        """The states that are reachable at each observed step. The others do not bound b."""
        log_emission = np.zeros((1, len(self.observed_mask), self.mapping.n_trellis_states))
        reachable = 1.0 * (
            Trellis(self.chain_arrays, log_emission).viterbi().log_scores[0] > -np.inf
        )
        return np.asarray((self.mapping.sum_by_state(reachable) > 0) & self.observed_mask[:, None])

    @cached_property
    def min_precision(self) -> Floats:
        """(T,): the smallest precision of those states. Its negative is the lower bound on b."""
        return np.asarray(np.where(self.tilted_mask, self.precision, np.inf).min(axis=1))

    def build_trellis(self, log_weights: Floats) -> Trellis:
        return Trellis(self.chain_arrays, self.mapping.expand_to_trellis(log_weights[None]))

    def get_initial_tilt(self, previous: Floats | None) -> Floats:
        """Return `previous` where it is well inside the bound, and elsewhere a feasible default."""
        b = np.maximum(1 - self.min_precision, 0.0)
        tilt = np.column_stack([np.zeros(len(b)), b])
        if previous is None:
            return tilt
        return np.where((self.min_precision + previous[:, 1] > 0.01)[:, None], previous, tilt)


class _TiltedSource:
    """The model under one tilt. `mean` and `variance` are those of each tilted state."""

    def __init__(self, hmm: _StandardizedHMM, tilt: Floats) -> None:
        self.hmm, self.tilt = hmm, tilt
        self.slack = hmm.min_precision + tilt[:, 1]  # (T,): the distance of b from its bound
        a, b = (hmm.tilted_mask * column[:, None] for column in tilt.T)
        mean, precision = hmm.mean, hmm.precision
        self.variance = 1 / (precision + b)
        self.mean = (precision * mean + a) * self.variance
        # Arranged to avoid cancellation. It is NaN beyond the bound on b.
        exponent = (a * a + precision * mean * (2 * a - b * mean)) * self.variance
        self.log_weights = (exponent - np.log1p(b / precision)) / 2

    def build_trellis(self) -> Trellis:
        return self.hmm.build_trellis(self.log_weights)

    @cached_property
    def dual(self) -> float:
        value = -self.tilt[:, 1].sum() / 2 - self.build_trellis().log_likelihood().sum()
        return float(value) if np.isfinite(value) else -np.inf

    @cached_property
    def log_probabilities(self) -> Floats:
        """The smoothed states, in logs because a tilt can restore one that has underflowed."""
        cavity = self.hmm.mapping.sum_by_state(self.build_trellis().forward().leave_one_out()[0][0])
        log_joint = log(cavity) + self.log_weights
        return np.asarray(log_joint - np.logaddexp.reduce(log_joint, axis=1, keepdims=True))


class _NewtonSystem:
    """The dual's gradient and negated Hessian, from the mean and covariance of (u, -u^2 / 2)."""

    def __init__(self, source: _TiltedSource, barrier_weight: float) -> None:
        self._source, observed = source, source.hmm.observed_mask[:, None]
        self._probabilities = weights = np.exp(source.log_probabilities)
        mean, variance = source.mean, source.variance
        state_moments = np.stack([mean, -(variance + mean**2) / 2], axis=2)
        self._moments = np.einsum("tk,tki->ti", weights, state_moments) * observed
        self._deviations = (state_moments - self._moments[:, None]) * source.hmm.tilted_mask[
            ..., None
        ]
        covariance = -mean * variance
        entries = (variance, covariance, covariance, variance * (variance / 2 + mean**2))
        self._within_state = np.stack([(weights * x).sum(axis=1) for x in entries], 1).reshape(
            -1, 2, 2
        )
        self._within_state[:, 1, 1] += barrier_weight / source.slack**2
        self.gradient = (np.array([0.0, -0.5]) - self._moments) * observed
        self.gradient[:, 1] += barrier_weight / source.slack
        # The (T, 2, 2) diagonal blocks of the negated Hessian.
        between_states = (weights[..., None] * self._deviations).mT @ self._deviations
        self._blocks = self._within_state + between_states
        (p, q), (_, r) = self._blocks.transpose(1, 2, 0)
        # Inverted explicitly, since rounding can make a block singular near the bound.
        determinant = np.maximum(p * r - q * q, 1e-15 * p * r)
        self._inverse_blocks = (np.array([[r, -q], [-q, p]]) * (observed[:, 0] / determinant)).T

    def predict_gain(self, step: Floats) -> float:
        """Return the first-order change of the objective along `step`."""
        return float((step * self.gradient).sum())

    def solve_block_diagonal(self, vector: Floats) -> Floats:
        """Solve the system as if the time steps were independent."""
        return _multiply_blocks(self._inverse_blocks, vector.reshape(-1, 2)).reshape(vector.shape)

    def solve_newton_step(self) -> Floats:
        """Return the (T, 2) Newton step, by preconditioned conjugate gradients."""
        from scipy.sparse.linalg import LinearOperator, cg

        shape = (self.gradient.size,) * 2
        hessian = LinearOperator(shape, self._multiply_hessian, dtype=np.float64)
        preconditioner = LinearOperator(shape, self.solve_block_diagonal, dtype=np.float64)
        step, _ = cg(
            hessian, self.gradient.ravel(), rtol=1e-2, maxiter=_MAX_CG_ITERATIONS, M=preconditioner
        )
        return np.asarray(step.reshape(-1, 2))

    def shrink_step(self, step: Floats) -> Floats:
        """Halve each row of `step` until the quadratic model of its log normalizer is adequate."""
        source = self._source
        for _ in range(_MAX_STEP_HALVINGS):
            change = _TiltedSource(source.hmm, source.tilt + step).log_weights - source.log_weights
            increase = np.logaddexp.reduce(source.log_probabilities + change, axis=1)
            remainder = increase - (step * self._moments).sum(axis=1)
            limit = 0.75 * (step * _multiply_blocks(self._blocks, step)).sum(axis=1) + 1e-6
            is_adequate = (remainder <= limit) & np.isfinite(change).all(axis=1)
            if is_adequate.all():
                break
            step = np.where(is_adequate[:, None], step, step / 2)
        return step

    def _multiply_hessian(self, vector: Floats) -> Floats:
        """Multiply by the negated Hessian, with a finite difference for the terms across steps."""
        source, vector = self._source, vector.reshape(-1, 2)
        direction = np.einsum("tki,ti->tk", self._deviations, vector)
        length = _DIFFERENCE_STEP / max(abs(direction[self._probabilities > 1e-12]).max(), 1e-100)
        trellis = source.hmm.build_trellis(source.log_weights + np.clip(length * direction, -1, 1))
        shifted = source.hmm.mapping.sum_by_state(trellis.forward().smooth()[0])
        # A forward difference is the central one about the midpoint.
        derivative = CentralDifference(shifted, self._probabilities, length / 2).derivative
        between_states = np.einsum("tk,tki->ti", derivative, self._deviations)
        return (between_states + _multiply_blocks(self._within_state, vector)).ravel()


def _multiply_blocks(matrices: Floats, vectors: Floats) -> Floats:
    return np.asarray(np.einsum("tij,tj->ti", matrices, vectors))


def _maximize_dual(
    source: _TiltedSource, barrier_weight: float, max_iter: int
) -> tuple[_TiltedSource, bool]:
    """Maximize the dual plus a log barrier on b by Newton's method. Also return convergence."""
    hmm, n_steps = source.hmm, len(source.tilt)

    def compute_objective(candidate: _TiltedSource) -> float:
        return candidate.dual + barrier_weight * np.log(candidate.slack[hmm.observed_mask]).sum()

    for _ in range(max_iter):
        system = _NewtonSystem(source, barrier_weight)
        rounding_error = _ROUNDING_ERROR * (n_steps + abs(source.dual))
        diagonal_step = system.solve_block_diagonal(system.gradient)
        decrement = system.predict_gain(diagonal_step)
        if decrement <= max(_NEWTON_TOLERANCE * n_steps, barrier_weight / 10):
            return source, True
        step = system.shrink_step(system.solve_newton_step())
        # After uneven shrinking, only the block-diagonal step is certain to be an ascent direction.
        if not system.predict_gain(step) > 0.1 * decrement:
            step = max(system.shrink_step(diagonal_step), step, key=system.predict_gain)
        for _ in range(_MAX_STEP_HALVINGS):  # Armijo backtracking
            candidate = _TiltedSource(hmm, source.tilt + step)
            required = compute_objective(source) + 0.1 * system.predict_gain(step) - rounding_error
            if compute_objective(candidate) >= required:
                break
            step = step / 2
        else:
            break
        if decrement <= rounding_error:
            return candidate, True
        source = candidate
    return source, False


@np.errstate(all="ignore")
def _find_closest_source(
    hmm: _StandardizedHMM, previous_tilt: Floats | None
) -> tuple[_TiltedSource, bool]:
    """Return the closest source, warm-started from `previous_tilt`, and whether it converged."""
    source = cold_start = _TiltedSource(hmm, hmm.get_initial_tilt(None))
    if previous_tilt is not None:
        warm_start = _TiltedSource(hmm, hmm.get_initial_tilt(previous_tilt))
        source = max(cold_start, warm_start, key=lambda start: start.dual)
    source, converged = _maximize_dual(source, 0.0, _MAX_DIRECT_ITERATIONS)
    if not converged:
        # The iterates can stall at the bound, if the widest state is too improbable to repel them.
        source = cold_start
        for barrier_weight in _BARRIER_WEIGHTS:
            source, converged = _maximize_dual(source, barrier_weight, _MAX_BARRIER_ITERATIONS)
    return source, converged
