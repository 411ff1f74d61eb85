"""Sparsity patterns of transition matrices, and the maximum-entropy matrix of a pattern.

A pattern is a (K, K) boolean array that marks the positive entries. It serves as `allowed=` in
`DirichletRows`, and as a candidate for `identify`.
"""

from collections.abc import Hashable, Sequence
from numbers import Integral, Real

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bayeshmm.parameters import compute_softmax, compute_weighted_log, find_label_indices
from bayeshmm.transitions.matrices import (
    StatesLike,
    build_allowed_mask,
    build_matrix_frame,
    parse_allowed,
    parse_states,
    read_square_matrix,
)
from bayeshmm.transitions.matrix_analysis import find_communicating_classes
from bayeshmm.types import Booleans, Floats, Integers
from bayeshmm.validation import validate_choice, validate_count, validate_labels

__all__ = ["banded", "blocks", "cyclic", "hessenberg", "max_entropy", "positive", "triangular"]

# The sizes of consecutive classes, or the states of each class.
type ClassesLike = Sequence[int] | Sequence[Sequence[Hashable]] | np.ndarray

MAX_GRID_UNITS = 10_000
_MAX_POLICY_ITERATIONS = 200


def _compute_offsets(states: StatesLike) -> Integers:
    """Return the (K, K) column index minus the row index."""
    indices = np.arange(len(parse_states(states)))
    return np.asarray(indices - indices[:, None])


def positive(states: StatesLike) -> Booleans:
    """Return the pattern that allows every transition.

    Parameters
    ----------
    states : int or list of hashable
        The number of states, or their names.

    Returns
    -------
    (K, K) ndarray of bool
    """
    return np.ones_like(_compute_offsets(states), dtype=np.bool_)


def triangular(states: StatesLike, *, lower: bool = False) -> Booleans:
    """Return the pattern that allows staying, and transitions to any later state.

    Parameters
    ----------
    states : int or list of hashable
        The number of states, or their names.
    lower : bool
        Whether to allow transitions to earlier states instead.

    Returns
    -------
    (K, K) ndarray of bool
    """
    offsets = _compute_offsets(states)
    return offsets <= 0 if lower else offsets >= 0


def hessenberg(states: StatesLike, *, lower: bool = False) -> Booleans:
    """Return the `triangular` pattern plus the adjacent diagonal on the other side.

    Parameters
    ----------
    states : int or list of hashable
        The number of states, or their names.
    lower : bool
        Whether to extend the lower triangular pattern instead of the upper.

    Returns
    -------
    (K, K) ndarray of bool
    """
    offsets = _compute_offsets(states)
    return offsets <= 1 if lower else offsets >= -1


def banded(states: StatesLike, width: int = 1) -> Booleans:
    """Return the pattern that allows transitions between nearby states.

    Parameters
    ----------
    states : int or list of hashable
        The number of states, or their names.
    width : int
        The largest allowed difference between the indices of two consecutive states.

    Returns
    -------
    (K, K) ndarray of bool
    """
    return np.asarray(abs(_compute_offsets(states)) <= validate_count("width", width, 0))


def _parse_classes(classes: object, states: StatesLike | None) -> Integers:
    """Return the (K,) class index of each state."""
    if not isinstance(classes, list | tuple | np.ndarray) or not len(classes):
        raise TypeError(f"classes must be a list of sizes or of lists of states, got {classes!r}")
    are_sizes = all(isinstance(size, Integral) for size in classes)
    if are_sizes:
        sizes = [validate_count(f"classes[{i}]", size) for i, size in enumerate(classes)]
    else:
        groups = [validate_labels(f"classes[{i}]", group) for i, group in enumerate(classes)]
        sizes = list(map(len, groups))
    names = parse_states(sum(sizes) if states is None else states)
    if len(names) != sum(sizes):
        raise ValueError(f"classes holds {sum(sizes)} states, but there are {len(names)}")
    class_indices = np.repeat(np.arange(len(sizes)), sizes)
    if are_sizes:
        return class_indices
    members = validate_labels("the states in classes", [s for group in groups for s in group])
    if states is None and set(members) != set(names):
        raise ValueError("classes names its states, so give their order in the matrix as states=")
    return class_indices[find_label_indices("classes", members, names)]


def blocks(classes: ClassesLike, states: StatesLike | None = None) -> Booleans:
    """Return the pattern that allows every transition within a class, and none between classes.

    Parameters
    ----------
    classes : list of int, or list of lists of hashable
        The sizes of consecutive classes, or the states of each class: by index, or by name if
        `states` is given.
    states : int or list of hashable, optional
        The number of states, or their names in the order of the matrix.

    Returns
    -------
    (K, K) ndarray of bool
    """
    class_indices = _parse_classes(classes, states)
    return np.asarray(class_indices[:, None] == class_indices)


def cyclic(classes: ClassesLike, states: StatesLike | None = None) -> Booleans:
    """Return the pattern that allows every transition from a class to the next, cyclically.

    Parameters
    ----------
    classes, states
        As for `blocks`.

    Returns
    -------
    (K, K) ndarray of bool
    """
    class_indices = _parse_classes(classes, states)
    return np.asarray((class_indices[:, None] + 1) % (class_indices.max() + 1) == class_indices)


def _count_grid_units(step: object, allowed: Booleans) -> int:
    """Return 1 / `step`, which must be an integer and at least the number of entries in a row."""
    if not isinstance(step, Real) or not 1 / MAX_GRID_UNITS <= float(step) <= 1:
        raise ValueError(f"step must be a number from {1 / MAX_GRID_UNITS} to 1, got {step!r}")
    n_units, n_entries = round(1 / float(step)), int(allowed.sum(axis=1).max())
    if abs(n_units * float(step) - 1) > 1e-6:
        raise ValueError(f"step must divide 1, as 0.1 and 1 / 3 do, got {step!r}")
    if n_units < n_entries:
        raise ValueError(
            f"step is {step!r}, but a row has {n_entries} entries that must be positive"
        )
    return n_units


def _maximize_rows(allowed: Booleans, state_values: Floats, n_units: int | None) -> Floats:
    """Return the rows that maximize entropy plus the expected value of the next state."""
    if n_units is None:
        return compute_softmax(np.where(allowed, state_values, -np.inf))
    # Each entry starts with one unit. The objective is concave, so greedy allocation is optimal.
    counts = np.arange(1.0, n_units + 1)
    entropy_gains, rows = -np.diff(counts * np.log(counts)), allowed.astype(np.float64)
    for row in rows:
        targets = np.flatnonzero(row)
        n_free = n_units - len(targets)
        gains = state_values[targets, None] + entropy_gains[:n_free]
        best = np.argsort(-gains, axis=None, kind="stable")[:n_free]
        row[targets] += np.bincount(best // max(n_free, 1), minlength=len(targets))
    return rows / n_units


def _compute_row_entropies(matrix: Floats) -> Floats:
    return np.asarray(-compute_weighted_log(matrix, matrix).sum(axis=1))


def _maximize_entropy_rate(allowed: Booleans, n_units: int | None) -> Floats:
    """Run policy iteration on an irreducible pattern, with the row entropy as the reward.

    The state values are the logarithm of Parry's eigenvector, which itself can underflow.
    """
    n_states = len(allowed)
    matrix = _maximize_rows(allowed, np.zeros(n_states), n_units)
    for _ in range(_MAX_POLICY_ITERATIONS):
        # The value of the first state is fixed at 0, so the first unknown is the entropy rate.
        system = np.eye(n_states) - matrix
        system[:, 0] = 1.0
        state_values = np.linalg.solve(system, _compute_row_entropies(matrix))
        state_values[0] = 0.0
        improved = _maximize_rows(allowed, state_values, n_units)
        new, old = (x @ state_values + _compute_row_entropies(x) for x in (improved, matrix))
        if (new - old).max() <= 1e-13 * (1 + abs(state_values).max()):
            return improved
        matrix = improved
    raise ArithmeticError("the maximization of the entropy rate did not converge")


def max_entropy(
    allowed: ArrayLike, kind: str = "rows", *, step: float | None = None
) -> Floats | pd.DataFrame:
    """Return the maximum-entropy transition matrix that is positive exactly where `allowed` is.

    Parameters
    ----------
    allowed : (K, K) array_like of bool, or DataFrame
        The pattern.
    kind : {"rows", "rate"}
        "rows" maximizes the entropy of each row. "rate" maximizes the entropy rate, which gives the
        Parry chain: all paths of equal length between two states are equally probable. In a
        reducible pattern, it does so for each closed class, and transient rows are uniform.
    step : float, optional
        Restricts every entry to multiples of `step`. The result is the exact optimum on that grid.

    Returns
    -------
    (K, K) ndarray, or DataFrame if `allowed` is one
    """
    validate_choice("kind", kind, ("rows", "rate"))
    values, states = read_square_matrix("allowed", allowed)
    pattern = build_allowed_mask(parse_allowed(values), states)
    n_units = None if step is None else _count_grid_units(step, pattern)
    matrix = _maximize_rows(pattern, np.zeros(len(pattern)), n_units)
    if kind == "rate":
        for members in find_communicating_classes(pattern)[1]:
            block = np.ix_(members, members)
            matrix[block] = _maximize_entropy_rate(pattern[block], n_units)
    return build_matrix_frame(matrix, states) if isinstance(allowed, pd.DataFrame) else matrix
