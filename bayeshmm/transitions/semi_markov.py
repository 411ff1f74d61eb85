"""Explicit-duration chains, whose dwell times need not be geometric.

A trellis state is a (block, state, age) triple, with D ages. Block 0 holds complete dwells. With a
stationary start, block 1 holds the residual dwell in which a sequence starts. Each trellis state
has at most K transitions, so a step costs O(K^2 D). A path of states determines the ages, so the
Viterbi path is exact for the states.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bayeshmm.data import Sequences
from bayeshmm.parameters import (
    MIN_INTERIOR_CONCENTRATION,
    STATE_NODE,
    ArrayModule,
    Axes,
    AxisLabels,
    ConjugateUpdates,
    CustomFixedValues,
    CustomGibbsStep,
    CustomMaximization,
    DependencyEdge,
    DependencyNode,
    Draws,
    LikelihoodStatistics,
    Parameter,
    Parameters,
    SettingLike,
    Tensor,
    align_to_axes,
    compute_logsumexp,
    compute_weighted_log,
    convert_setting,
    format_call,
    maximize_conjugate,
    maximize_numerically,
    merge_draws,
    priors,
    run_default_gibbs_step,
    select_free_parameters,
    sum_per_draw,
    to_labeled_array,
)
from bayeshmm.state_mapping import StateMapping
from bayeshmm.stationary import check_irreducible
from bayeshmm.transitions.base import (
    EstimateWarnings,
    ExpectedCounts,
    ParameterValues,
    StartConditions,
    StationaryStart,
    TransitionStructure,
    TransitionSymmetries,
    TransitionValues,
)
from bayeshmm.transitions.dirichlet import RowPrior, build_row_parameter
from bayeshmm.transitions.matrices import (
    align_to_states,
    build_allowed_mask,
    check_trellis_size,
    read_transition_array,
)
from bayeshmm.transitions.stationary import run_metropolis_by_row, solve_stationary_or_nan
from bayeshmm.trellis.operators import Sparse
from bayeshmm.types import Booleans, Floats, Integers
from bayeshmm.validation import validate_choice, validate_count

_DWELL_PARAMETERS = {
    "poisson": ("dwell_mu",),
    "negative_binomial": ("dwell_mu", "dwell_alpha"),
    "free": ("hazard",),
}
_DEFAULT_ALPHA_MEAN = 10.0
# With more mass in the geometric tail, the dwell distribution is not the declared one.
_MAX_TAIL_MASS = 0.1
# A tail of lower mass is summed term by term, since 1 - CDF would lose its precision.
_MIN_COMPLEMENT_MASS = 1e-4


class Hazards(NamedTuple):
    """The (..., K, D) probabilities of leaving and of staying, at the ages 1 to D.

    Age D also stands for all later ages. Both are stored, so that either is accurate near 0.
    """

    leave: Tensor
    stay: Tensor


def _compute_log_tail_sums(log_values: Tensor, size: int, xp: ArrayModule) -> Tensor:
    """Return the logarithm of the reversed cumulative sum along a last axis of length `size`."""
    if xp is np:
        return np.logaddexp.accumulate(log_values[..., ::-1], axis=-1)[..., ::-1]
    return compute_logsumexp(log_values[..., None, :] + np.where(np.tri(size).T, 0.0, -np.inf), xp)


def _compute_log_pmf(mu: Tensor, alpha: Tensor | None, size: int, xp: ArrayModule) -> Tensor:
    """Return the log masses of 0 to `size` - 1: negative binomial, or Poisson without `alpha`."""
    counts = np.arange(float(size))
    log_factorials = np.cumsum(np.log(np.maximum(counts, 1)))
    if alpha is None:
        return counts * xp.log(mu) - mu - log_factorials
    log_rising = xp.cumsum(xp.log1p(np.maximum(counts - 1, 0) / alpha), axis=-1)
    log_kernel = counts * xp.log(mu) - (alpha + counts) * xp.log1p(mu / alpha)
    return log_kernel + log_rising - log_factorials


def compute_count_hazards(
    mu: Tensor, alpha: Tensor | None, n_ages: int, xp: ArrayModule = np
) -> Hazards:
    """Return the hazards of a dwell time of 1 plus a count with the (..., K) mean `mu`.

    Dwell times below `n_ages` have their exact mass. The tail is geometric, with the exact mean.
    """
    n_head, n_terms = n_ages - 1, 5 * n_ages + 20
    alpha = None if alpha is None else alpha[..., None]
    log_pmf = _compute_log_pmf(mu[..., None], alpha, n_terms, xp)
    log_head = log_pmf[..., :n_head]
    head = xp.exp(log_head)
    # The mass of the tail, and its expected number of steps after the last age.
    tail_mass = 1 - head.sum(axis=-1)
    tail_excess = mu - (head * np.arange(n_head)).sum(axis=-1) - n_head * tail_mass
    is_accurate = (tail_mass > _MIN_COMPLEMENT_MASS) & (tail_excess > 0)

    def select_log_value(complement: Tensor, log_series: Tensor) -> Tensor:
        log_complement = xp.log(xp.where(is_accurate, complement, 1.0))
        return xp.where(is_accurate, log_complement, compute_logsumexp(log_series, xp))[..., None]

    log_mass = select_log_value(tail_mass, log_pmf[..., n_head:])
    log_excess = select_log_value(
        tail_excess, log_pmf[..., n_ages:] + np.log(np.arange(1, n_terms - n_head))
    )
    log_survival = _compute_log_tail_sums(xp.concatenate([log_head, log_mass], axis=-1), n_ages, xp)
    log_tail_time = xp.logaddexp(log_mass, log_excess)
    log_leave = [log_head - log_survival[..., :-1], log_mass - log_tail_time]
    log_stay = [log_survival[..., 1:] - log_survival[..., :-1], log_excess - log_tail_time]
    return Hazards(*(xp.exp(xp.concatenate(parts, axis=-1)) for parts in (log_leave, log_stay)))


def compute_residual_hazards(hazards: Hazards, n_ages: int, xp: ArrayModule = np) -> Hazards:
    """Return the hazards of the residual dwell time at a random step, with ages from that step.

    The first probability of leaving is the reciprocal of the mean dwell time.
    """
    is_later = np.tri(n_ages, dtype=np.bool_).T
    log_stay = xp.where(is_later, xp.log(hazards.stay)[..., None, :], 0.0)
    survival = xp.exp(xp.cumsum(log_stay, axis=-1)) * is_later
    mean_residual = survival[..., :-1].sum(axis=-1) + survival[..., -1] / hazards.leave[..., -1:]
    return Hazards(1 / (1 + mean_residual), mean_residual / (1 + mean_residual))


class _DwellCounts(NamedTuple):
    """The expected counts of a semi-Markov chain."""

    leave: Floats  # (B, blocks, K, D)
    stay: Floats  # (B, blocks, K, D)
    jump: Floats  # (B, K, K)
    initial: Floats  # (B, K)


def _build_edges(n_ages: int, n_blocks: int, allowed: Booleans) -> NDArray[np.uint32]:
    """Return the edges for weights (block, state, age, next state), whose diagonal is staying."""
    n_states = len(allowed)
    shape = (n_blocks, n_states, n_ages, n_states)
    block, state, age, next_state = np.indices(shape).reshape(4, -1)
    source = (block * n_states + state) * n_ages + age
    target = np.where(state == next_state, source + (age < n_ages - 1), next_state * n_ages)
    edges = np.column_stack([source, target, np.arange(len(source))])
    # In this order, consecutive edges add to different targets, so they have no data dependency.
    order = np.lexsort((state, next_state, age))
    return np.ascontiguousarray(edges[order][allowed[state, next_state][order]], dtype=np.uint32)


class SemiMarkov(
    StationaryStart,
    EstimateWarnings,
    CustomFixedValues,
    ConjugateUpdates[ExpectedCounts],
    CustomMaximization[ExpectedCounts],
    CustomGibbsStep[ExpectedCounts],
):
    """A chain with an explicit dwell time distribution in each state, and jumps between states.

    A sequence starts with a new dwell. With `initial="stationary"`, it starts at a random step of
    the stationary process, so that its first dwell is left-censored. Its last dwell is always
    right-censored.

    Parameters
    ----------
    dwell : {"poisson", "negative_binomial", "free"}
        A dwell time is 1 plus a count with mean `dwell_mu` (and shape `dwell_alpha`). If "free",
        a dwell ends at each age with that age's `hazard`.
    max_dwell : int
        From this age on, the hazard is constant, so longer dwell times have a geometric tail. The
        tail of a count keeps its exact mass and mean. The cost is linear in `max_dwell`.
    dwell_mu, dwell_alpha : float, (K,) array_like or PyMC distribution, optional
        Fixed values, or a prior made with `.dist()`. The default priors are weak.
    hazard : float, (K, max_dwell) array_like or PyMC distribution, optional
        Likewise.
    concentration : float or (K, K) array_like
        The Dirichlet prior on each row of `jump`, the distribution of the next state.
    allowed : (K, K) array_like of bool, optional
        The jumps that can have positive probability. The diagonal is ignored.
    jump : (K, K) array_like, optional
        A fixed jump matrix, with a diagonal of 0.
    """

    # Set by `resolve_priors`.
    _is_stationary = False
    _operator: Sparse

    def __init__(
        self,
        dwell: str = "negative_binomial",
        max_dwell: int = 30,
        *,
        dwell_mu: SettingLike = None,
        dwell_alpha: SettingLike = None,
        hazard: SettingLike = None,
        concentration: ArrayLike = MIN_INTERIOR_CONCENTRATION,
        allowed: ArrayLike | None = None,
        jump: ArrayLike | None = None,
    ) -> None:
        validate_choice("dwell", dwell, tuple(_DWELL_PARAMETERS))
        self.dwell, self.max_dwell = dwell, validate_count("max_dwell", max_dwell)
        self.rows = RowPrior.from_arguments(concentration, 0.0, allowed)
        names = _DWELL_PARAMETERS[dwell]
        arguments = {"dwell_mu": dwell_mu, "dwell_alpha": dwell_alpha, "hazard": hazard}
        for name, value in arguments.items():
            if value is not None and name not in names:
                raise TypeError(f"dwell={dwell!r} takes {' and '.join(names)}, not {name}")
        self.settings = {
            "jump": None if jump is None else read_transition_array("jump", jump),
            **{name: convert_setting(name, arguments[name]) for name in names},
        }

    # Declaration

    def __repr__(self) -> str:
        return format_call(
            type(self).__name__,
            {"dwell": self.dwell, "max_dwell": self.max_dwell},
            {"concentration": self.rows.concentration, "allowed": self.rows.allowed},
            self.settings,
        )

    def format_lines(self) -> list[str]:
        names = ", ".join(_DWELL_PARAMETERS[self.dwell])
        if self.dwell == "free":
            distribution = f"by its {names} at each age"
        else:
            distribution = f"1 + {self.dwell.title().replace('_', '')}({names})"
        header = f"dwell ~ {distribution}, geometric from {self.max_dwell} steps on"
        return [header, *super().format_lines()]

    def get_dependencies(self) -> list[DependencyEdge]:
        age = DependencyNode("age", "hidden")
        nodes = (age, STATE_NODE)
        lagged = (DependencyEdge(source, target, 1) for target in nodes for source in nodes)
        return [*lagged, DependencyEdge(STATE_NODE, age)]

    def get_symmetries(self) -> TransitionSymmetries:
        return TransitionSymmetries(states=True)

    def convert_fixed_value(self, name: str, value: ArrayLike) -> Floats:
        return (read_transition_array if name == "jump" else to_labeled_array)(name, value)

    def _build_dwell_parameter(self, name: str, states: AxisLabels) -> Parameter:
        axes: Axes = {"state": states}
        setting, shape = self.settings[name], np.array(MIN_INTERIOR_CONCENTRATION)
        if name == "hazard":
            axes["age"] = tuple(range(1, self.max_dwell + 1))
            # Worth about one dwell, so that a rarely reached age does not get a hazard of 1.
            default = priors.Beta(shape, np.array(2.0))
            return Parameter.from_setting(name, "unit", axes, setting, default)
        mean = self.max_dwell / 2 if name == "dwell_mu" else _DEFAULT_ALPHA_MEAN
        weak_prior = priors.Gamma(shape, np.array(shape / mean))
        return Parameter.from_setting(name, "positive", axes, setting, weak_prior)

    def _build_jump_mask(self, states: AxisLabels) -> Booleans:
        allowed = build_allowed_mask(self.rows.allowed, states) & ~np.eye(len(states), dtype=bool)
        for index in np.flatnonzero(~allowed.any(axis=1)):
            raise ValueError(
                f"every dwell of a semi-Markov chain ends, but state {states[index]!r} has no "
                "other state to jump to"
            )
        return allowed

    def resolve_priors(
        self, data: Sequences | None, states: AxisLabels, start: StartConditions
    ) -> Self:
        n_states, n_blocks, rows = len(states), 1 + start.is_stationary, self.rows
        doubled = ', doubled for initial="stationary",' if start.is_stationary else ""
        cause = f"{n_states} states with max_dwell={self.max_dwell}{doubled}"
        check_trellis_size(n_blocks * n_states * self.max_dwell, cause, "use a smaller max_dwell")
        allowed, identity = self._build_jump_mask(states), np.eye(n_states, dtype=np.bool_)
        axes = {"from_state": states, "to_state": states}
        jump = build_row_parameter("jump", axes, self.settings["jump"], rows.concentration, allowed)
        dwell_names = _DWELL_PARAMETERS[self.dwell]
        parameters = Parameters.from_parameters(
            jump, *(self._build_dwell_parameter(name, states) for name in dwell_names)
        )
        # A stationary start couples all K * D hazards in one numerical M step.
        has_free_hazards = "hazard" in parameters and parameters["hazard"].is_free
        prefers_em = not (start.is_stationary and has_free_hazards)
        resolved = self._replace(
            rows=replace(
                rows,
                concentration=align_to_axes("concentration", rows.concentration, axes),
                allowed=align_to_states("allowed", rows.allowed, states),
            ),
            settings={name: parameters.align_setting(name, x) for name, x in self.settings.items()},
            parameters=parameters,
            structure=TransitionStructure((jump.value > 0) | identity, prefers_em),
            _is_stationary=start.is_stationary,
            _operator=Sparse(_build_edges(self.max_dwell, n_blocks, allowed | identity)),
        )
        if start.is_stationary:
            resolved._check_stationary_distribution()
        return resolved

    def _check_stationary_distribution(self) -> None:
        check_irreducible(self.structure.support)
        values = self.parameters.get_initial_values()
        if not np.isfinite(self.compute_stationary_distribution(values, np)).all():
            raise ValueError(
                'initial="stationary" needs finite dwell times, but a last hazard is 0'
            )

    def _get_start_indices(self, n_states: int) -> Integers:
        """Return the trellis state of age 1 in the last block, for each state."""
        return (n_states * self._is_stationary + np.arange(n_states)) * self.max_dwell

    def get_state_mapping(self, states: AxisLabels) -> StateMapping:
        block = np.repeat(np.arange(len(states)), self.max_dwell)
        state_indices = np.tile(block, 1 + self._is_stationary)
        return StateMapping(states, state_indices, self._get_start_indices(len(states)))

    # Evaluation

    @np.errstate(all="ignore")
    def _compute_hazards(self, parameters: ParameterValues, xp: ArrayModule = np) -> Hazards:
        """Return (..., blocks, K, D) hazards."""
        if self.dwell == "free":
            blocks = [Hazards(parameters["hazard"], 1 - parameters["hazard"])]
        else:
            alpha = parameters["dwell_alpha"] if "dwell_alpha" in self.settings else None
            blocks = [compute_count_hazards(parameters["dwell_mu"], alpha, self.max_dwell, xp)]
        if self._is_stationary:
            blocks.append(compute_residual_hazards(blocks[0], self.max_dwell, xp))
        return Hazards(*(xp.stack(arrays, axis=-3) for arrays in zip(*blocks, strict=True)))

    def compute_transition_values(
        self, parameters: ParameterValues, data: Sequences, xp: ArrayModule
    ) -> TransitionValues:
        leave, stay = self._compute_hazards(parameters, xp)
        jumps = leave[..., None] * parameters["jump"][..., None, :, None, :]
        identity = np.eye(len(self.structure.support))
        return TransitionValues(jumps + stay[..., None] * identity[:, None, :], self._operator)

    def compute_stationary_distribution(
        self, parameters: ParameterValues, xp: ArrayModule
    ) -> Tensor:
        hazards = self._compute_hazards(parameters, xp)
        return _compute_occupancy(parameters["jump"], hazards, xp)

    def get_warnings(self, point: Draws, states: AxisLabels) -> list[str]:
        if self.dwell == "free" or self.max_dwell == 1:
            return []
        tail_mass = self._compute_hazards(point).stay[0, 0].prod(axis=-1)
        if truncated := [states[index] for index in np.flatnonzero(tail_mass > _MAX_TAIL_MASS)]:
            return [
                f"Up to {tail_mass.max():.0%} of the dwell times in states {truncated} exceed "
                f"max_dwell={self.max_dwell}, beyond which their distribution is geometric and not "
                f"{self.dwell}; raise max_dwell."
            ]
        return []

    # Updates

    def _split_counts(self, statistics: ExpectedCounts) -> _DwellCounts:
        n_states, n_draws = len(self.structure.support), len(statistics.transitions)
        counts = statistics.transitions.reshape(n_draws, -1, n_states, self.max_dwell, n_states)
        jumps = counts * (1 - np.eye(n_states))[:, None, :]
        return _DwellCounts(
            leave=jumps.sum(axis=4),
            stay=np.einsum("bckdk->bckd", counts),
            jump=jumps.sum(axis=(1, 3)),
            initial=statistics.initial.sum(axis=1)[:, self._get_start_indices(n_states)],
        )

    def get_conjugate_update(
        self, name: str, draws: Draws, statistics: ExpectedCounts
    ) -> LikelihoodStatistics | None:
        """Return the counts for `jump` or `hazard`, which omit the terms of a stationary start."""
        if name not in ("jump", "hazard"):
            return None
        counts = self._split_counts(statistics)
        if name == "jump":
            return LikelihoodStatistics(priors.Dirichlet, counts.jump)
        return LikelihoodStatistics(priors.Beta, counts.leave[:, 0], counts.stay[:, 0])

    def _compute_objective(self, draws: Draws, counts: _DwellCounts) -> Floats:
        hazards = self._compute_hazards(draws)
        total = sum_per_draw(_compute_dwell_terms(hazards, counts))
        total = total + sum_per_draw(compute_weighted_log(counts.jump, draws["jump"]))
        if not self._is_stationary:
            return total
        stationary = _compute_occupancy(draws["jump"], hazards, np)
        return total + sum_per_draw(compute_weighted_log(counts.initial, stationary))

    def compute_expected_log_density(self, draws: Draws, statistics: ExpectedCounts) -> Floats:
        return self._compute_objective(draws, self._split_counts(statistics))

    def maximize_parameters(
        self, parameters: Parameters, draws: Draws, statistics: ExpectedCounts
    ) -> Draws:
        free = Parameters.from_parameters(*select_free_parameters(self, parameters))
        updated, remaining = maximize_conjugate(self, list(free.values()), draws, statistics)
        if not (free if self._is_stationary else remaining):
            return updated
        counts = self._split_counts(statistics)
        compute_objective = partial(self._compute_objective, counts=counts)
        if self._is_stationary:
            # The first dwells couple all parameters. The closed forms give a starting point.
            new, old = (compute_objective(x) + free.compute_log_prior(x) for x in (updated, draws))
            start = merge_draws(new > old, updated, draws)
            return maximize_numerically(free, start, compute_objective)
        if not remaining.keys() <= {"dwell_mu", "dwell_alpha"}:
            return maximize_numerically(remaining, updated, compute_objective)

        def compute_state_terms(trial: Draws) -> Floats:
            return _compute_dwell_terms(self._compute_hazards(trial), counts)[:, 0]

        n_states = len(self.structure.support)
        return maximize_numerically(remaining, updated, compute_state_terms, n_states)

    def resample_parameters(
        self,
        parameters: Parameters,
        draws: Draws,
        statistics: ExpectedCounts,
        rng: np.random.Generator,
    ) -> Draws:
        proposal = run_default_gibbs_step(self, parameters, draws, statistics, rng)
        if not self._is_stationary:
            return proposal
        counts, n_states = self._split_counts(statistics), len(self.structure.support)

        def compute_start_terms(trial: Draws) -> Floats:
            hazards = self._compute_hazards(trial)
            stationary = _compute_occupancy(trial["jump"], hazards, np)
            residual_terms = _compute_dwell_terms(hazards, counts)[:, 1]
            return sum_per_draw(residual_terms + compute_weighted_log(counts.initial, stationary))

        rows = [(p.name, state) for p in self.parameters.free for state in range(n_states)]
        return run_metropolis_by_row(draws, proposal, rows, compute_start_terms, rng)


@np.errstate(all="ignore")
def _compute_occupancy(jump: Tensor, hazards: Hazards, xp: ArrayModule) -> Tensor:
    """Return the (..., K) stationary distribution: visit frequencies times mean dwell times."""
    time = solve_stationary_or_nan(jump, xp) / hazards.leave[..., 1, :, 0]
    return time / time.sum(axis=-1, keepdims=True)


def _compute_dwell_terms(hazards: Hazards, counts: _DwellCounts) -> Floats:
    """Return the (B, blocks, K) expected log density of the dwell times."""
    leave_terms = compute_weighted_log(counts.leave, hazards.leave)
    return np.asarray((leave_terms + compute_weighted_log(counts.stay, hazards.stay)).sum(axis=-1))
