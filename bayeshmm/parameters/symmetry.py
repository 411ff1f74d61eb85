"""Permutations of labels that leave the priors and fixed values of some parameters unchanged.

A label is an index along some dimensions: a state, or a component of a mixture. `groups` is an (n,)
array that gives, for each label, the lowest label that it is exchangeable with. In a permutation
`order`, new label k is old label `order[k]`.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from bayeshmm.parameters.parameter import ALL_STATE_DIMS, Parameters
from bayeshmm.types import Floats, Integers


class _LabelDependentArray(NamedTuple):
    """A fixed value or a hyperparameter that is not constant, with the axes that hold labels."""

    values: np.ndarray
    axes: list[int]

    def is_swap_invariant(self, first: int, second: int) -> bool:
        """Return whether swapping two labels leaves the values unchanged."""
        swap = np.arange(self.values.shape[self.axes[0]])
        swap[[first, second]] = second, first
        for axis in self.axes:
            swapped = self.values.take([second], axis)
            for other_axis in self.axes:
                if other_axis != axis:
                    swapped = swapped.take(swap, other_axis)
            if not np.array_equal(self.values.take([first], axis), swapped):
                return False
        return True

    def select_labels(self, labels: list[int]) -> np.ndarray:
        """Return the entries whose labels are all in `labels`, in that order."""
        values = self.values
        for axis in self.axes:
            values = values.take(labels, axis)
        return values


def _find_label_dependent_arrays(
    parameters: Parameters, dims: tuple[str, ...]
) -> list[_LabelDependentArray]:
    """Return the fixed values and hyperparameters that may distinguish the labels along `dims`."""
    arrays = []
    for parameter in parameters.values():
        axes = [axis for axis, dim in enumerate(parameter.dims) if dim in dims]
        if not axes or parameter.is_derived:
            continue
        keys = [parameter.value] if parameter.prior is None else parameter.prior.get_symmetry_keys()
        for key in map(np.asarray, keys):
            if (key != key.flat[0]).any():
                values = np.broadcast_to(key, parameter.value.shape)
                arrays.append(_LabelDependentArray(values, axes))
    return arrays


def find_exchangeable_groups(
    parameters: Parameters,
    n_labels: int,
    pinned: Iterable[int] = (),
    dims: tuple[str, ...] = ALL_STATE_DIMS,
    state: int | None = None,
) -> Integers:
    """Return the groups of the labels along `dims`. A `pinned` label is exchangeable with none.

    With `state`, only that index of every parameter's first axis is compared.
    """
    groups = np.arange(n_labels)
    if parameters.states_are_observed:
        return groups
    arrays = _find_label_dependent_arrays(parameters, dims)
    if state is not None:
        arrays = [array._replace(values=array.values[[state]]) for array in arrays]
    representatives: list[int] = []
    for label in sorted(set(range(n_labels)).difference(pinned)):
        for representative in representatives:
            if all(array.is_swap_invariant(representative, label) for array in arrays):
                groups[label] = representative
                break
        else:
            representatives.append(label)
    return groups


def find_rotations(
    parameters: Parameters,
    groups: Integers,
    pinned: Iterable[int] = (),
    max_candidates: float = np.inf,
) -> Integers:
    """Return the (R, K) invariant permutations that map whole groups of states to each other.

    An example is a rotation of a cyclic chain, in which no two states can be swapped. The identity
    is first, and is the only one returned if the search exceeds `max_candidates`.
    """
    identity = np.arange(len(groups))[None]
    if parameters.states_are_observed:
        return identity
    arrays, pinned = _find_label_dependent_arrays(parameters, ALL_STATE_DIMS), set(pinned)
    members = [np.flatnonzero(groups == group) for group in np.unique(groups)]

    def is_invariant(sources: list[int], image: list[int]) -> bool:
        return all(np.array_equal(a.select_labels(sources), a.select_labels(image)) for a in arrays)

    # Each candidate image of `sources` is extended by one group at a time.
    sources: list[int] = []
    images: list[list[int]] = [[]]
    for group in members:
        sources += group.tolist()
        targets = [
            other for other in members if len(other) == len(group) and other[0] not in pinned
        ]
        images = [
            [*image, *target]
            for image in images
            for target in ([group] if group[0] in pinned else targets)
            if target[0] not in image and is_invariant(sources, [*image, *target])
        ]
        if len(images) > max_candidates:
            return identity
    return np.array(images)[:, np.argsort(sources)]


def match_permutations(agreement: Floats, groups: Integers) -> Integers:
    """Return the (B, n) orders within `groups` that maximize `sum(agreement[b, k, order[k]])`."""
    agreement = np.where(groups[:, None] == groups, agreement, -np.inf)
    orders = agreement.argmax(axis=2)
    has_conflict = (np.sort(orders, axis=1) != np.arange(len(groups))).any(axis=1)
    if has_conflict.any():
        from scipy.optimize import linear_sum_assignment

        for draw in np.flatnonzero(has_conflict):
            orders[draw] = linear_sum_assignment(agreement[draw], maximize=True)[1]
    return np.asarray(orders)


def sort_within_groups(groups: Integers, *keys: Floats | Integers) -> Integers:
    """Return the order within `groups` that ascends by the last key, then by the earlier ones."""
    order = np.empty(len(groups), dtype=np.int64)
    order[np.argsort(groups, kind="stable")] = np.lexsort((*keys, groups))
    return order


def permute_processes(values: Floats, processes: Integers, states: Integers) -> Floats:
    """Reorder (B, M, K, ...) `values` by (B, M) `processes` and each one's (B, M, K) `states`."""
    draw_indices = np.arange(len(values))[:, None, None]
    return np.asarray(values[draw_indices, processes[..., None], states])
