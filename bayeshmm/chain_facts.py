"""`ChainFacts`: the structure and long-run behavior of one transition matrix."""

from collections.abc import Hashable, Iterable
from functools import cached_property
from itertools import product

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bayeshmm.fit import Fit, get_fitted_model
from bayeshmm.parameters import compute_weighted_log
from bayeshmm.transitions import (
    MAX_SYMBOLS,
    StatesLike,
    build_history_edges,
    build_matrix_frame,
    compute_absorption,
    compute_hitting_times,
    compute_period,
    compute_stationary_by_reduction,
    find_communicating_classes,
    parse_states,
    read_square_matrix,
)
from bayeshmm.trellis.operators import Sparse
from bayeshmm.types import Floats, Integers
from bayeshmm.validation import validate_count, validate_probabilities


def _extract_matrix(fit: Fit) -> pd.DataFrame:
    """Return the fitted matrix. A higher-order chain is a first-order chain on its histories."""
    fitted, n_states = get_fitted_model(fit), len(fit.states)
    parameter = fitted.model.parameters.get("transition")
    if parameter is None or set(parameter.axes.values()) != {fit.states}:
        raise ValueError(
            "this fit has no single transition matrix; pass a matrix instead, such as "
            "fit.predictive_transition()"
        )
    table = fitted.point["transition"][0]
    if table.ndim <= 2:
        return build_matrix_frame(np.broadcast_to(table, (n_states, n_states)), fit.states)
    order = table.ndim - 1
    if (n_histories := n_states**order) > MAX_SYMBOLS:
        raise ValueError(
            f"the chain has {n_histories:,} histories, over the limit of {MAX_SYMBOLS:,}"
        )
    dense = Sparse(build_history_edges(n_states, order)).to_dense(table.ravel(), n_histories)
    histories = tuple(product(fit.states, repeat=order))
    return build_matrix_frame(dense.reshape(n_histories, -1), histories)


class ChainFacts:
    """The structure and long-run behavior of one transition matrix.

    Each property is computed on access. A transition is possible if its entry is above 0, however
    small it is.

    Parameters
    ----------
    transition : (K, K) array_like, DataFrame, DataArray or Fit
        Rows are "from" and columns "to". For a fit, including that of an HMM, the matrix in
        `params` is used. The states of a higher-order chain are its histories, oldest state first.
    states : list of hashable, optional
        The state names. By default, the labels of the matrix, or 0, 1, 2, ...
    """

    def __init__(self, transition: ArrayLike | Fit, states: StatesLike | None = None) -> None:
        value = _extract_matrix(transition) if isinstance(transition, Fit) else transition
        names = None if states is None else parse_states(states)
        matrix, self.states = read_square_matrix("transition", value, names)
        matrix = validate_probabilities("transition", matrix)
        self._matrix = matrix / matrix.sum(axis=1, keepdims=True)
        self._classes, self._closed_classes = find_communicating_classes(matrix > 0)
        self._state_index = pd.Index(self.states, tupleize_cols=False, name="state")
        self._class_index = pd.RangeIndex(len(self._closed_classes), name="closed_class")

    def _get_names(self, indices: Iterable[int]) -> list[Hashable]:
        return [self.states[index] for index in indices]

    def _get_submatrix(self, indices: Integers) -> Floats:
        return self._matrix[np.ix_(indices, indices)]

    @property
    def classes(self) -> list[list[Hashable]]:
        """The communicating classes: the maximal sets of states that all reach each other."""
        return list(map(self._get_names, self._classes))

    @property
    def closed_classes(self) -> list[list[Hashable]]:
        """The classes that are never left. Their states are the recurrent states."""
        return list(map(self._get_names, self._closed_classes))

    @property
    def _transient_indices(self) -> Integers:
        return np.setdiff1d(np.arange(len(self.states)), np.concatenate(self._closed_classes))

    @property
    def transient_states(self) -> list[Hashable]:
        """The states that are visited only finitely often."""
        return self._get_names(self._transient_indices)

    @property
    def absorbing_states(self) -> list[Hashable]:
        """The states that are never left."""
        return self._get_names(members[0] for members in self._closed_classes if len(members) == 1)

    @property
    def irreducible(self) -> bool:
        """Whether every state can reach every other."""
        return len(self._classes) == 1

    @property
    def ergodic(self) -> bool:
        """Whether the chain is irreducible and has period 1."""
        return self.irreducible and self.period == 1

    @property
    def periods(self) -> pd.Series:
        """For each state, the greatest common divisor of its return times, or 0 if it has none."""
        periods = np.zeros(len(self.states), dtype=np.int64)
        for members in self._classes:
            periods[members] = compute_period(self._get_submatrix(members) > 0)[0]
        return pd.Series(periods, self._state_index, name="period")

    @cached_property
    def _period_and_distances(self) -> tuple[int, Integers]:
        if not self.irreducible:
            raise ValueError(
                f"the chain is reducible, so each of its {len(self._classes)} classes has its own "
                "period; see periods"
            )
        return compute_period(self._matrix > 0)

    @property
    def period(self) -> int:
        """The common period of the states of an irreducible chain."""
        return self._period_and_distances[0]

    @property
    def cyclic_classes(self) -> list[list[Hashable]]:
        """The `period` sets of states that an irreducible chain visits in cyclic order."""
        period, distances = self._period_and_distances
        phases = distances % period
        return [self._get_names(np.flatnonzero(phases == phase)) for phase in range(period)]

    @cached_property
    def _stationary_distributions(self) -> Floats:
        distributions = np.zeros((len(self._closed_classes), len(self.states)))
        for distribution, members in zip(distributions, self._closed_classes, strict=True):
            distribution[members] = compute_stationary_by_reduction(self._get_submatrix(members))
        return distributions

    @property
    def stationary_laws(self) -> pd.DataFrame:
        """The stationary distribution in each of `closed_classes`. All others are mixtures."""
        values = self._stationary_distributions
        return pd.DataFrame(values, self._class_index, self._state_index, copy=True)

    @property
    def stationary(self) -> pd.Series:
        """The stationary distribution. Raises a ValueError if it is not unique."""
        if len(self._closed_classes) > 1:
            raise ValueError(
                "the stationary distribution is not unique: the chain has "
                f"{len(self._closed_classes)} closed classes, and stationary_laws has one for each"
            )
        values = self._stationary_distributions[0]
        return pd.Series(values, self._state_index, name="stationary", copy=True)

    @property
    def entropy_rate(self) -> float:
        """The conditional entropy of the next state in the stationary chain, in nats."""
        row_entropies = -compute_weighted_log(self._matrix, self._matrix).sum(axis=1)
        return float(self.stationary @ row_entropies) + 0.0  # converts -0.0 to 0.0

    def n_step(self, steps: int) -> pd.DataFrame:
        """Return the transition matrix over several steps.

        Parameters
        ----------
        steps : int
            The number of steps, 0 or more.

        Returns
        -------
        (K, K) DataFrame
            p(state `steps` later | current state).
        """
        power, square = np.eye(len(self.states)), self._matrix
        for bit in reversed(f"{validate_count('steps', steps, 0):b}"):
            power = power @ square if bit == "1" else power
            square = square @ square
            square /= square.sum(axis=1, keepdims=True)  # each squaring doubles the rounding error
        return build_matrix_frame(power, self.states)

    @cached_property
    def _passage_times(self) -> Floats:
        times = compute_hitting_times(self._matrix, np.ones(len(self.states)))
        return_times = 1 + (self._matrix * np.where(self._matrix > 0, times.T, 0.0)).sum(axis=1)
        return times + np.diag(return_times)

    @property
    def first_passage_times(self) -> pd.DataFrame:
        """The mean number of steps from each state to the next visit to each state.

        It is inf if that visit is not certain. The diagonal holds the mean return times.
        """
        return build_matrix_frame(self._passage_times, self.states)

    @cached_property
    def _absorption(self) -> tuple[Floats, Floats]:
        order = np.concatenate([*self._closed_classes, self._transient_indices])
        sizes = list(map(len, self._closed_classes))
        outcomes = np.repeat(np.eye(len(sizes)), sizes, axis=0)
        times, probabilities = compute_absorption(self._get_submatrix(order), outcomes)
        return times[np.argsort(order)], probabilities[np.argsort(order)]

    @property
    def absorption_times(self) -> pd.Series:
        """The mean number of steps from each state to a closed class, which is 0 inside one."""
        return pd.Series(self._absorption[0], self._state_index, name="absorption_time", copy=True)

    @property
    def absorption_probabilities(self) -> pd.DataFrame:
        """The probability, from each state, of absorption in each of `closed_classes`."""
        return pd.DataFrame(self._absorption[1], self._state_index, self._class_index, copy=True)

    def __repr__(self) -> str:
        if self.irreducible:
            kind = "ergodic" if self.ergodic else f"irreducible, with period {self.period}"
        else:
            n_closed, n_classes = len(self._closed_classes), len(self._classes)
            kind = f"reducible, with {n_closed} of {n_classes} classes closed"
        return f"<ChainFacts: {len(self.states)} states, {kind}>"
