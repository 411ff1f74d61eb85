"""Communicating classes, periods, stationary distributions and hitting times of one matrix.

The last two use state reduction (Grassmann, Taksar and Heyman 1985), which eliminates one state at
a time and redistributes its transitions. It never subtracts, so a probability of 1e-200 has the
same relative accuracy as one of 0.5. The cost is O(K^3).
"""

import numpy as np
import pandas as pd

from bayeshmm.types import Booleans, Floats, Integers


def find_communicating_classes(support: Booleans) -> tuple[list[Integers], list[Integers]]:
    """Return all classes, ordered by their first states, and the closed ones among them."""
    from scipy.sparse.csgraph import connected_components

    labels = pd.factorize(connected_components(support, connection="strong")[1])[0]
    has_exit = (support & (labels[:, None] != labels)).any(axis=1)
    classes = [np.flatnonzero(labels == label) for label in range(labels.max() + 1)]
    return classes, [members for members in classes if not has_exit[members].any()]


def compute_period(support: Booleans) -> tuple[int, Integers]:
    """Return the period of one communicating class, and each state's distance from the first."""
    from scipy.sparse.csgraph import shortest_path

    distances = shortest_path(support, "D", unweighted=True, indices=0).astype(np.int64)
    source, target = np.nonzero(support)
    return int(np.gcd.reduce(distances[source] + 1 - distances[target])), distances


def _eliminate_states(matrix: Floats, durations: Floats, n_kept: int) -> tuple[Floats, Floats]:
    """Return the matrix and the step durations of the chain censored to its first `n_kept` states.

    For an eliminated state k, row k holds the distribution of the first lower state reached, the
    diagonal the probability of reaching one before returning to k, and the duration the mean time.
    """
    matrix, durations = matrix.copy(), durations.copy()
    with np.errstate(divide="ignore", over="ignore"):
        for k in range(len(matrix) - 1, n_kept - 1, -1):
            matrix[k, k] = exit_probability = matrix[k, :k].sum()
            matrix[k, :k] /= exit_probability or 1.0
            durations[k] /= exit_probability
            sources = np.flatnonzero(matrix[:k, k])
            rows = slice(k) if len(sources) == k else sources
            matrix[rows, :k] += matrix[rows, k, None] * matrix[k, :k]
            durations[rows] += matrix[rows, k] * durations[k]
    return matrix, durations


def _solve_eliminated_states(reduced: Floats, rewards: Floats, kept_totals: Floats) -> Floats:
    """Extend (n_kept, C) expected total rewards to all states, by back substitution."""
    totals = np.empty((len(reduced), kept_totals.shape[1]))
    totals[: len(kept_totals)] = kept_totals
    for k in range(len(kept_totals), len(reduced)):
        targets = np.flatnonzero(reduced[k, :k])
        totals[k] = rewards[k] + reduced[k, targets] @ totals[targets]
    return totals


def compute_stationary_by_reduction(matrix: Floats) -> Floats:
    """Return the stationary distribution of an irreducible matrix."""
    reduced = _eliminate_states(matrix, np.ones(len(matrix)), 1)[0]
    stationary = np.ones(len(matrix))
    for k in range(1, len(matrix)):
        stationary[k] = stationary[:k] @ reduced[:k, k]
        stationary[:k] *= reduced[k, k]
        stationary[: k + 1] /= stationary[: k + 1].sum()
    return stationary


def compute_absorption(matrix: Floats, outcomes: Floats) -> tuple[Floats, Floats]:
    """Return the mean time to reach the first N states, and the mean of their (N, C) `outcomes`."""
    reduced, durations = _eliminate_states(matrix, np.ones(len(matrix)), len(outcomes))
    times = _solve_eliminated_states(reduced, durations, np.zeros((len(outcomes), 1)))[:, 0]
    return times, _solve_eliminated_states(reduced, np.zeros(len(matrix)), outcomes)


def compute_hitting_times(matrix: Floats, durations: Floats) -> Floats:
    """Return the (K, K) mean hitting times: 0 on the diagonal, and inf if hitting is uncertain."""
    n_states = len(matrix)
    times, half = np.zeros((n_states, n_states)), n_states // 2
    if n_states == 1:
        return times
    # Recursing on halves of the targets shares each elimination among many of them.
    for shift, n_kept in ((0, half), (half, n_states - half)):
        order = np.roll(np.arange(n_states), -shift)
        reduced, rewards = _eliminate_states(matrix[np.ix_(order, order)], durations[order], n_kept)
        kept_times = compute_hitting_times(reduced[:n_kept, :n_kept], rewards[:n_kept])
        times[np.ix_(order, order[:n_kept])] = _solve_eliminated_states(
            reduced, rewards, kept_times
        )
    return times
