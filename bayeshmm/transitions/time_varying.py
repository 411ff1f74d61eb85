"""The base class of transitions whose matrix differs between steps or sequences.

B is the number of parameter draws, M of distinct matrices, S of sequences and K of states.
"""

from abc import abstractmethod
from typing import Self

import numpy as np

from bayeshmm.data import Sequences
from bayeshmm.parameters import (
    ArrayModule,
    AxisLabels,
    Draws,
    Tensor,
    compute_weighted_log,
    sum_per_draw,
)
from bayeshmm.stationary import check_irreducible
from bayeshmm.transitions.base import (
    ExpectedCounts,
    ParameterValues,
    StartConditions,
    Transition,
    TransitionStructure,
    TransitionSymmetries,
    TransitionValues,
)
from bayeshmm.transitions.matrices import (
    Allowed,
    build_allowed_mask,
    get_default_initial,
)
from bayeshmm.transitions.stationary import compute_pseudocounts, solve_stationary_or_nan
from bayeshmm.types import Floats, Integers


class TimeVaryingTransition(Transition):
    """A stack of dense matrices, and an index that selects one for each step.

    With `initial="stationary"`, each sequence starts in the stationary distribution of its first
    matrix, and the model has no parameter `initial`.
    """

    _is_stationary = False

    @abstractmethod
    def _compute_matrices(
        self, parameters: ParameterValues, data: Sequences, xp: ArrayModule
    ) -> Tensor:
        """Return the (..., M, K, K) distinct matrices."""

    @abstractmethod
    def _get_matrix_index(self, data: Sequences) -> Integers:
        """Return the (T,) index of the matrix of the transition into each step."""

    def _set_structure(self, allowed: Allowed, states: AxisLabels, start: StartConditions) -> Self:
        """Return a copy with the `structure` that `allowed` defines."""
        support = build_allowed_mask(allowed, states)
        if start.is_stationary:
            check_irreducible(support)
        structure = TransitionStructure(support, True, get_default_initial(allowed, states))
        return self._replace(structure=structure, _is_stationary=start.is_stationary)

    def compute_transition_values(
        self, parameters: ParameterValues, data: Sequences, xp: ArrayModule
    ) -> TransitionValues:
        matrices = self._compute_matrices(parameters, data, xp)
        return TransitionValues(matrices, matrix_index=self._get_matrix_index(data))

    def get_symmetries(self) -> TransitionSymmetries:
        return TransitionSymmetries(states=True)

    def compute_expected_log_density(self, draws: Draws, statistics: ExpectedCounts) -> Floats:
        matrices = self._compute_matrices(draws, statistics.data, np)
        return self._compute_objective(matrices, statistics)

    def _get_first_matrix_index(self, data: Sequences) -> Integers:
        return self._get_matrix_index(data)[data.bounds[:-1]]

    def _compute_objective(self, matrices: Floats, statistics: ExpectedCounts) -> Floats:
        """Return the (B,) expected log density for (B, M, K, K) `matrices`."""
        weights = matrices.reshape(*matrices.shape[:2], -1)
        objective = sum_per_draw(compute_weighted_log(statistics.transitions, weights))
        if not self._is_stationary:
            return objective
        first_index = self._get_first_matrix_index(statistics.data)
        stationary = solve_stationary_or_nan(matrices[:, first_index])
        return objective + sum_per_draw(compute_weighted_log(statistics.initial, stationary))

    def _compute_effective_counts(self, matrices: Floats, statistics: ExpectedCounts) -> Floats:
        """Return (B, M, K, K) transition counts that have the gradient of `_compute_objective`."""
        counts = statistics.transitions.reshape(matrices.shape)
        if not self._is_stationary:
            return counts
        first_index, counts = self._get_first_matrix_index(statistics.data), counts.copy()
        first_matrices = matrices[:, first_index]
        stationary = solve_stationary_or_nan(first_matrices)
        pseudocounts = compute_pseudocounts(first_matrices, stationary, statistics.initial)
        np.add.at(counts.swapaxes(0, 1), first_index, pseudocounts.swapaxes(0, 1))
        return counts
