"""Transition tables with a Dirichlet prior on each row, of any order.

At order m, a trellis state is a history: the last m states, encoded as a base-K number with the
oldest state first. Each history has K transitions, whose weights are one row of the (K^m, K) table.
"""

from abc import abstractmethod
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bayeshmm.data import Sequences
from bayeshmm.parameters import (
    LAG_DIMS,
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
    Draws,
    LikelihoodStatistics,
    Parameter,
    Parameters,
    Setting,
    Simplex,
    Tensor,
    attach_labels,
    broadcast_to_axes,
    compute_weighted_log,
    format_call,
    format_numbers,
    priors,
    run_default_gibbs_step,
    run_default_m_step,
    sum_per_draw,
    to_labeled_array,
)
from bayeshmm.state_mapping import StateMapping
from bayeshmm.stationary import check_irreducible
from bayeshmm.transitions.base import (
    ExpectedCounts,
    ParameterValues,
    StartConditions,
    StationaryStart,
    TransitionStructure,
    TransitionSymmetries,
    TransitionValues,
)
from bayeshmm.transitions.matrices import (
    MAX_ENTRIES,
    Allowed,
    align_state_vector,
    align_to_states,
    build_allowed_mask,
    get_default_initial,
    get_state_labels,
    parse_allowed,
    read_transition_array,
)
from bayeshmm.transitions.stationary import (
    maximize_stationary_likelihood,
    run_metropolis_by_row,
    solve_stationary_or_nan,
)
from bayeshmm.trellis.batch import MAX_STATES
from bayeshmm.trellis.operators import Sparse
from bayeshmm.types import Booleans, Floats
from bayeshmm.validation import (
    check_elements,
    to_float_array,
    validate_count,
    validate_probabilities,
)

MAX_ORDER = len(LAG_DIMS) + 1


@dataclass(frozen=True, eq=False)
class RowPrior:
    """The arguments that define the Dirichlet priors of a table's rows. See `DirichletRows`."""

    concentration: Floats
    sticky: Floats
    allowed: Allowed

    @classmethod
    def from_arguments(
        cls, concentration: ArrayLike, sticky: ArrayLike, allowed: ArrayLike | None
    ) -> Self:
        """Validate the user's arguments, keeping their labels."""
        concentration = read_transition_array("concentration", concentration)
        sticky = to_labeled_array("sticky", sticky)
        check_elements("sticky", sticky, np.isfinite(sticky) & (sticky >= 0), "0 or more")
        return cls(concentration, sticky, parse_allowed(allowed))


def _check_concentration(concentration: Floats, allowed: Booleans | np.bool_ = np.True_) -> None:
    is_valid = np.isfinite(concentration) & ((concentration > 0) | ~allowed)
    expected = "positive (use allowed= to forbid a transition)"
    check_elements("concentration", concentration, is_valid, expected)


def _build_fixed_rows(name: str, axes: Axes, allowed: Booleans, value: Floats) -> Parameter:
    constraint = Simplex(allowed.shape, allowed, pin_diagonal=True)
    constraint.check_value(name, value)
    return Parameter(name, axes, constraint, value)


def _build_free_rows(name: str, axes: Axes, allowed: Booleans, concentration: Floats) -> Parameter:
    constraint = Simplex(allowed.shape, allowed, pin_diagonal=True)
    prior = priors.Dirichlet(concentration * allowed)
    default_prior = priors.Dirichlet(MIN_INTERIOR_CONCENTRATION * allowed)
    default = Parameter(name, axes, constraint, default_prior.get_center(), default_prior)
    return Parameter(name, axes, constraint, prior.get_center(), prior, default_parameter=default)


def build_row_parameter(
    name: str, axes: Axes, setting: Setting, concentration: Floats, allowed: Booleans
) -> Parameter:
    """Return rows of probabilities: fixed if `setting` is an array, else with Dirichlet priors."""
    allowed = broadcast_to_axes("allowed", allowed, axes) > 0
    if isinstance(setting, np.ndarray):
        return _build_fixed_rows(name, axes, allowed, broadcast_to_axes(name, setting, axes))
    concentration = broadcast_to_axes("concentration", concentration, axes)
    _check_concentration(concentration, allowed)
    return _build_free_rows(name, axes, allowed, concentration)


class DirichletTransition(
    StationaryStart,
    CustomFixedValues,
    ConjugateUpdates[ExpectedCounts],
    CustomMaximization[ExpectedCounts],
    CustomGibbsStep[ExpectedCounts],
):
    """A transition whose only parameter is the table `transition`, with Dirichlet rows."""

    rows: RowPrior
    # If true, `transition` is a stack of (K, K) matrices, and the first states depend on it.
    _is_stationary = False

    @abstractmethod
    def _count_transitions(self, statistics: ExpectedCounts) -> Floats:
        """Return the transition counts of each draw, in the element order of `transition`."""

    def _count_first_states(self, statistics: ExpectedCounts) -> Floats:
        """Return the (B, ..., K) counts of the first states."""
        return np.asarray(statistics.initial.sum(axis=1))

    def get_symmetries(self) -> TransitionSymmetries:
        return TransitionSymmetries(states=True)

    def compute_stationary_distribution(
        self, parameters: ParameterValues, xp: ArrayModule
    ) -> Tensor:
        return solve_stationary_or_nan(parameters["transition"], xp)

    def get_conjugate_update(
        self, name: str, draws: Draws, statistics: ExpectedCounts
    ) -> LikelihoodStatistics:
        """Return the transition counts, which omit the first states of a stationary start."""
        counts = self._count_transitions(statistics).reshape(-1, *draws[name].shape[1:])
        return LikelihoodStatistics(priors.Dirichlet, counts)

    def _compute_start_term(self, draws: Draws, first_counts: Floats) -> Floats:
        stationary = self.compute_stationary_distribution(draws, np)
        return sum_per_draw(compute_weighted_log(first_counts, stationary))

    def compute_expected_log_density(self, draws: Draws, statistics: ExpectedCounts) -> Floats:
        counts = self.get_conjugate_update("transition", draws, statistics).a
        total = sum_per_draw(compute_weighted_log(counts, draws["transition"]))
        if not self._is_stationary:
            return total
        return total + self._compute_start_term(draws, self._count_first_states(statistics))

    def maximize_parameters(
        self, parameters: Parameters, draws: Draws, statistics: ExpectedCounts
    ) -> Draws:
        if not (self._is_stationary and self.parameters.free):
            return run_default_m_step(self, parameters, draws, statistics)
        current = draws["transition"]
        n_states = current.shape[-1]
        likelihood = self.get_conjugate_update("transition", draws, statistics)
        counts = parameters["transition"].compute_posterior(likelihood)[0]
        updated = maximize_stationary_likelihood(
            current.reshape(-1, n_states, n_states),
            np.maximum(counts, 0.0).reshape(-1, n_states, n_states),
            self._count_first_states(statistics).reshape(-1, n_states),
        )
        return draws | {"transition": updated.reshape(current.shape)}

    def resample_parameters(
        self,
        parameters: Parameters,
        draws: Draws,
        statistics: ExpectedCounts,
        rng: np.random.Generator,
    ) -> Draws:
        proposal = run_default_gibbs_step(self, parameters, draws, statistics, rng)
        if not (self._is_stationary and self.parameters.free):
            return proposal
        first_counts = self._count_first_states(statistics)
        rows = [("transition", row) for row in range(first_counts.shape[1])]
        return run_metropolis_by_row(
            draws, proposal, rows, lambda trial: self._compute_start_term(trial, first_counts), rng
        )


@lru_cache(maxsize=8)
def build_history_edges(n_states: int, order: int) -> NDArray[np.uint32]:
    """Return the edges of the `Sparse` operator. At order 0, all K states share the one row."""
    n_histories = n_states ** max(order, 1)
    edges = np.arange(n_histories * n_states, dtype=np.uint32)
    weight_index = edges % n_states ** (order + 1)
    return np.column_stack([edges // n_states, edges % n_histories, weight_index])


def check_history_count(n_states: int, order: int) -> None:
    """Raise a ValueError if the chain has too many histories for the trellis."""
    if (n_histories := n_states ** max(order, 1)) > MAX_STATES:
        raise ValueError(
            f"{n_states} states at order {order} make {n_histories:,} histories, over the limit of "
            f"{MAX_STATES:,} for hidden steps, decoding and simulation; use a lower order or fewer "
            "states. Fitting and scoring fully observed data have no such limit"
        )


class _MatrixLayout:
    """The layout of the table at order 1: a (K, K) matrix on the declared states."""

    def check_declaration(self, rows: RowPrior, states: AxisLabels, start: StartConditions) -> None:
        """Raise a ValueError if the order does not support `rows`, `states` or `start`."""

    def get_axes(self, states: AxisLabels) -> Axes:
        """Return the axes of `transition`."""
        return {"from_state": states, "to_state": states}

    def broadcast_table(self, name: str, table: np.ndarray, states: AxisLabels) -> np.ndarray:
        """Return a copy of the argument `name` in the shape of `transition`."""
        if name == "transition" and table.shape != (len(states),) * 2:
            raise ValueError(f"{name} has shape {table.shape}, but there are {len(states)} states")
        return broadcast_to_axes(name, table, self.get_axes(states))

    def build_mask(self, allowed: Allowed, states: AxisLabels) -> Booleans:
        """Return `allowed` in the shape of `transition`."""
        return build_allowed_mask(allowed, states)

    def build_structure(
        self, support: Booleans, default_initial: str | Floats
    ) -> TransitionStructure:
        """Return the structure for a `support` in the shape of `transition`."""
        return TransitionStructure(support, True, default_initial)

    def get_state_mapping(self, states: AxisLabels) -> StateMapping:
        """Return the mapping from the trellis states to `states`."""
        return StateMapping(states)

    def build_transition_values(self, table: Tensor, n_states: int) -> TransitionValues:
        """Return the trellis weights and operator for the values `table` of `transition`."""
        return TransitionValues(table)


@dataclass(frozen=True)
class _HistoryLayout(_MatrixLayout):
    """The layout of the table at an order other than 1, with one row for each history.

    At order 0, the states are independent, and `transition` has only the dimension to_state.
    """

    order: int
    # Observed states are counted without a trellis, so its size limit does not apply to them.
    is_hidden: bool

    def check_row_prior(self, rows: RowPrior) -> None:
        """Raise a ValueError if `rows` depends on a previous state at order 0."""
        if self.order == 0 and (rows.sticky.any() or isinstance(rows.allowed, str)):
            raise ValueError('sticky and "left-to-right" need a previous state, but order is 0')

    def check_declaration(self, rows: RowPrior, states: AxisLabels, start: StartConditions) -> None:
        self.check_row_prior(rows)
        if self.is_hidden:
            self.get_axes(states)  # bounds the order before it is used as an exponent
            check_history_count(len(states), self.order)
        if self.order == 0 and start.initial is not None:
            raise ValueError("at order 0 the first step is like every other; leave initial out")
        if start.is_stationary:
            raise ValueError(f'initial="stationary" needs order 1, but order is {self.order}')

    def get_axes(self, states: AxisLabels) -> Axes:
        n_states, order = len(states), self.order
        if order > MAX_ORDER or n_states ** (order + 1) > MAX_ENTRIES:
            raise ValueError(
                f"order {order} on {n_states} states needs a table of {n_states}^{order + 1} "
                f"entries, over the limit of {MAX_ENTRIES:,} entries or order {MAX_ORDER}; use a "
                "lower order"
            )
        dims = (*reversed(LAG_DIMS), "from_state", "to_state")
        return dict.fromkeys(dims[-order - 1 :], states)

    def broadcast_table(self, name: str, table: np.ndarray, states: AxisLabels) -> np.ndarray:
        n_states = len(states)
        shape, flat_shape = (n_states,) * (self.order + 1), (n_states**self.order, n_states)
        if table.shape == flat_shape:
            return table.reshape(shape).copy()
        if table.shape not in ((), shape, shape[-2:]):
            raise ValueError(
                f"{name} has shape {table.shape}, but {n_states} states at order {self.order} "
                f"need {flat_shape} or {shape}"
            )
        return np.array(np.broadcast_to(table, shape))

    def build_mask(self, allowed: Allowed, states: AxisLabels) -> Booleans:
        if not isinstance(allowed, np.ndarray):
            mask = build_allowed_mask(allowed, states) if self.order else np.array(True)
            return self.broadcast_table("allowed", mask, states)
        mask = self.broadcast_table("allowed", allowed, states)
        description = "the number of transitions in allowed"
        check_elements(description, mask.sum(-1), mask.any(-1), "1 or more")
        return mask

    def build_structure(
        self, support: Booleans, default_initial: str | Floats
    ) -> TransitionStructure:
        n_states = support.shape[-1]
        if self.order:
            support = support.reshape(-1, n_states, n_states).any(axis=0)
        else:
            support, default_initial = np.broadcast_to(support, (n_states, n_states)), "stationary"
        return super().build_structure(support, default_initial)

    def get_state_mapping(self, states: AxisLabels) -> StateMapping:
        if not self.order:
            return StateMapping(states)
        n_states = len(states)
        repunit = sum(n_states**lag for lag in range(self.order))
        last_states = np.arange(n_states**self.order) % n_states
        return StateMapping(states, last_states, np.arange(n_states) * repunit)

    def build_transition_values(self, table: Tensor, n_states: int) -> TransitionValues:
        check_history_count(n_states, self.order)
        return TransitionValues(table, Sparse(build_history_edges(n_states, self.order)))


class DirichletRows(DirichletTransition):
    """A transition matrix with a Dirichlet prior on each row.

    Arguments from pandas or xarray are matched to named states by their labels.

    Parameters
    ----------
    concentration : float or (K, K) array_like
        The prior counts. At exactly 1, the MAP estimate equals the ML estimate and can have zeros.
        Below 1, the posterior can have no mode.
    sticky : float or (K,) array_like
        Added to the diagonal of `concentration`, to favor long dwell times.
    allowed : (K, K) array_like of bool or "left-to-right", optional
        The transitions that can have positive probability. "left-to-right" allows staying in a
        state or advancing to the next.
    order : int
        The number of previous states that the next state depends on. Above 1, `transition` has the
        dimensions (..., lag_2, from_state, to_state), and the history at a sequence's first step
        repeats its first state. Array arguments may have that shape, (K, K) or (K^order, K).
    """

    _is_hidden = True  # false in an observed chain

    def __init__(
        self,
        concentration: ArrayLike = 1.1,
        sticky: ArrayLike = 0.0,
        allowed: ArrayLike | None = None,
        *,
        order: int = 1,
    ) -> None:
        self.order = validate_count("order", order, 0)
        self.rows = RowPrior.from_arguments(concentration, sticky, allowed)
        self.settings = {"transition": None}
        shape = self.rows.concentration.shape
        if len(shape) == 1:
            raise ValueError(f"concentration must be a number or a matrix, got shape {shape}")
        if allowed is None or not shape:
            _check_concentration(self.rows.concentration)

    @classmethod
    def around(cls, guess: ArrayLike, strength: ArrayLike) -> Self:
        """Return the prior with a given mean and number of prior counts in each row.

        Parameters
        ----------
        guess : (K, K) array_like
            The prior mean of the transition matrix. A 0 forbids that transition.
        strength : float or (K,) array_like
            The sum of the concentrations in each row.

        Returns
        -------
        DirichletRows
        """
        labeled = read_transition_array("guess", guess)
        mean, states = validate_probabilities("guess", labeled), get_state_labels(labeled)
        totals = to_float_array("strength", align_state_vector("strength", strength, states))
        check_elements("strength", totals, np.isfinite(totals) & (totals > 0), "positive")
        if totals.shape not in ((), mean.shape[:-1]):
            raise ValueError(f"strength has shape {totals.shape}, but guess has {mean.shape}")
        mean = np.atleast_2d(mean)
        sizes = enumerate(mean.shape if states else ())
        axes = {axis: states if size > 1 else (0,) for axis, size in sizes}
        allowed = None if mean.all() else attach_labels(mean > 0, axes)
        return cls(attach_labels(totals[..., None] * mean, axes), allowed=allowed)

    def __repr__(self) -> str:
        if isinstance(matrix := self.settings["transition"], np.ndarray):
            return format_numbers(matrix)
        order = None if self.order == 1 else self.order
        return format_call("DirichletRows", vars(self.rows), {"order": order})

    def convert_fixed_value(self, name: str, value: object) -> Floats:
        matrix = read_transition_array(name, value)
        validate_probabilities(name, matrix)
        return matrix

    @property
    def _layout(self) -> _MatrixLayout:
        return _MatrixLayout() if self.order == 1 else _HistoryLayout(self.order, self._is_hidden)

    def resolve_priors(
        self, data: Sequences | None, states: AxisLabels, start: StartConditions
    ) -> Self:
        layout = self._layout
        layout.check_declaration(self.rows, states, start)
        rows = RowPrior(**{k: align_to_states(k, x, states) for k, x in vars(self.rows).items()})
        setting = align_to_states("transition", self.settings["transition"], states)
        axes, support = layout.get_axes(states), layout.build_mask(rows.allowed, states)
        if isinstance(setting, np.ndarray):
            value = layout.broadcast_table("transition", setting, states)
            parameter, support = _build_fixed_rows("transition", axes, support, value), value > 0
        else:
            concentration = layout.broadcast_table("concentration", rows.concentration, states)
            _check_concentration(concentration, support)
            if self.order:
                concentration += np.diag(
                    broadcast_to_axes("sticky", rows.sticky, {"state": states})
                )
            parameter = _build_free_rows("transition", axes, support, concentration)
        if start.is_stationary:
            check_irreducible(support)
        return self._replace(
            rows=rows,
            settings={"transition": setting},
            parameters=Parameters.from_parameters(parameter),
            structure=layout.build_structure(support, get_default_initial(rows.allowed, states)),
            _is_stationary=start.is_stationary,
        )

    def compute_transition_values(
        self, parameters: ParameterValues, data: Sequences, xp: ArrayModule
    ) -> TransitionValues:
        n_states = len(self.structure.support)
        return self._layout.build_transition_values(parameters["transition"], n_states)

    def get_state_mapping(self, states: AxisLabels) -> StateMapping:
        return self._layout.get_state_mapping(states)

    def get_dependencies(self) -> list[DependencyEdge]:
        return [DependencyEdge(STATE_NODE, STATE_NODE, lag) for lag in range(1, self.order + 1)]

    def compute_stationary_distribution(
        self, parameters: ParameterValues, xp: ArrayModule
    ) -> Tensor:
        """Return the stationary distribution at order 1, or the only row at order 0."""
        if self.order == 1:
            return super().compute_stationary_distribution(parameters, xp)
        return parameters["transition"]

    def _count_transitions(self, statistics: ExpectedCounts) -> Floats:
        if self.order == 1:
            return statistics.transitions
        # An observed chain appends matrices for the leading steps, which the likelihood omits.
        counts = statistics.transitions[:, 0]
        return counts if self.order else counts + self._count_first_states(statistics)


def build_dirichlet_rows(matrix: object) -> DirichletRows:
    """Return the transition that is fixed at `matrix`."""
    rows = DirichletRows()
    return rows._replace(settings={"transition": rows.convert_fixed_value("transition", matrix)})


def build_observed_rows(rows: DirichletRows, order: int) -> DirichletRows:
    """Return `rows` at an `order` other than 1, without the size limit of the trellis."""
    _HistoryLayout(order, is_hidden=False).check_row_prior(rows.rows)
    return rows._replace(order=order, _is_hidden=False)


def _list_state_arrays(transition: DirichletRows) -> list[np.ndarray]:
    rows = transition.rows
    arguments = (rows.concentration, rows.allowed, transition.settings["transition"], rows.sticky)
    return [value for value in arguments if isinstance(value, np.ndarray) and value.ndim]


def count_declared_states(transition: DirichletRows) -> int | None:
    """Return the number of states that the array arguments imply, or None if all are scalars."""
    return next((array.shape[-1] for array in _list_state_arrays(transition)), None)


def get_declared_states(transition: DirichletRows) -> AxisLabels:
    """Return the state labels of the array arguments, or () if they have none."""
    return next(filter(None, map(get_state_labels, _list_state_arrays(transition))), ())


def is_declared_left_to_right(transition: DirichletRows) -> bool:
    """Return whether the transition was declared with `allowed="left-to-right"`."""
    return isinstance(transition.rows.allowed, str)
