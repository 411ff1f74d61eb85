"""`cyclic_periods`: the periods of the cyclic chains that could have generated some sequences.

In a chain of period r, the cyclic class of the state at time t is t plus a constant, modulo r. Two
observed steps of one sequence therefore fix the offset between the classes of their states. States
that are linked in this way form a group, which can only be rotated around the cycle as a whole.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import numpy as np
from numba import types

from bayeshmm.data import DataLike, read
from bayeshmm.data.times import Spacing
from bayeshmm.transitions.matrices import StatesLike, parse_states
from bayeshmm.trellis.compiling import input_array, kernel, output_array
from bayeshmm.types import Integers

# The limit on the group placements that the exact searches of one call may try.
MAX_PLACEMENTS = 1_000_000

_INPUT, _OUTPUT = input_array(1, types.int64), output_array(1, types.int64)


@kernel(_INPUT, _INPUT, _OUTPUT, _OUTPUT)
def _get_grouping_kernel() -> Callable[[Integers, Integers, Integers, Integers], int]:
    """Write each state's group root and its offset from it, and return a multiple of all periods.

    That is the greatest common divisor of the offset conflicts, or 0 if there are none. A union
    relabels its states eagerly: there are fewer unions than states, and a step stays O(1).
    """

    def group_states(codes: Integers, bounds: Integers, roots: Integers, offsets: Integers) -> int:
        divisor = 0
        for sequence in range(len(bounds) - 1):
            previous_state, previous_step = -1, 0
            for step in range(bounds[sequence], bounds[sequence + 1]):
                state = codes[step]
                if state < 0:
                    continue
                if previous_state >= 0:
                    mismatch = offsets[previous_state] + (step - previous_step) - offsets[state]
                    root = roots[state]
                    if root == roots[previous_state]:
                        mismatch = abs(mismatch)
                        while mismatch:
                            divisor, mismatch = mismatch, divisor % mismatch
                    else:
                        for member in range(len(roots)):
                            if roots[member] == root:
                                roots[member] = roots[previous_state]
                                offsets[member] += mismatch
                previous_state, previous_step = state, step
        return divisor

    return group_states


def _build_bitset(classes: set[int]) -> int:
    return sum(1 << index for index in classes)


def _find_first_zero(bitset: int) -> int:
    return (~bitset & (bitset + 1)).bit_length() - 1


def _rotate_bitset(bitset: int, shift: int, period: int) -> int:
    bitset <<= shift % period
    return (bitset | bitset >> period) & ((1 << period) - 1)


def _find_rotation(group: set[int], rotated: int, period: int) -> int:
    """Return a shift that rotates `group` onto the bitset `rotated`."""
    bitset, highest = _build_bitset(group), rotated.bit_length() - 1
    shifts = (highest - index for index in group)
    return next(shift for shift in shifts if _rotate_bitset(bitset, shift, period) == rotated)


class _SearchNode(NamedTuple):
    """A partial cover of the cycle. A shape is a group's bitset of classes, up to rotation."""

    covered: int  # the bitset of the covered classes
    remaining: tuple[int, ...]  # the unplaced groups of each shape, and last the unlinked states
    slack: int  # the number of further overlaps that still permit a complete cover
    shape_index: int = -1  # the shape that was placed last
    placement: int = 0  # the bitset that it covers


class _CoverSearch:
    """A search for rotations of the groups that cover every class, with the unlinked states."""

    def __init__(self, n_unlinked: int) -> None:
        self.n_unlinked = n_unlinked
        self.n_placements = 0

    def find_shifts(self, groups: list[set[int]], period: int) -> list[int] | None:
        """Return the rotation of each group, or None if there is no cover."""
        slack = sum(map(len, groups)) + self.n_unlinked - period
        if slack < 0:
            return None
        # Placing the groups end to end suffices for one group, or for data without missing steps.
        covered, shifts = 0, []
        for group in groups:
            start = min((index for index in group if (index - 1) % period not in group), default=0)
            shifts.append(_find_first_zero(covered) - start)
            covered |= _rotate_bitset(_build_bitset(group), shifts[-1], period)
        if covered.bit_count() + self.n_unlinked >= period:
            return shifts
        return self._search_shifts(groups, period, slack)

    def _search_shifts(self, groups: list[set[int]], period: int, slack: int) -> list[int] | None:
        """Search exhaustively, treating groups of the same shape as interchangeable."""
        groups_by_shape = defaultdict(list)
        for group_index, group in enumerate(groups):
            bitset = _build_bitset(group)
            shape = min(_rotate_bitset(bitset, -index, period) for index in group)
            groups_by_shape[shape].append(group_index)
        shapes = sorted(groups_by_shape, key=int.bit_count, reverse=True)
        remaining = (*(len(groups_by_shape[shape]) for shape in shapes), self.n_unlinked)
        # An unlinked state has the shape of a single class.
        path = self._search_depth_first(_SearchNode(0, remaining, slack), [*shapes, 1], period)
        if path is None:
            return None
        shifts = [0] * len(groups)
        for node in path:
            if 0 <= node.shape_index < len(shapes):
                group_index = groups_by_shape[shapes[node.shape_index]].pop()
                shifts[group_index] = _find_rotation(groups[group_index], node.placement, period)
        return shifts

    def _search_depth_first(
        self, root: _SearchNode, shapes: list[int], period: int
    ) -> list[_SearchNode] | None:
        """Return the path from `root` to a node that the unlinked states can complete."""
        members = [[i for i in range(shape.bit_length()) if shape >> i & 1] for shape in shapes]

        def iterate_children(node: _SearchNode) -> Iterator[_SearchNode]:
            """Yield every placement that covers the first uncovered class."""
            covered, remaining, slack, *_ = node
            target = _find_first_zero(covered)
            # The whole cycle can be rotated, so the first placement is arbitrary.
            for shape_index in (
                [i for i, count in enumerate(remaining) if count] if covered else [0]
            ):
                for member in members[shape_index] if covered else [0]:
                    self._count_placement(period)
                    placement = _rotate_bitset(shapes[shape_index], target - member, period)
                    if (new_slack := slack - (placement & covered).bit_count()) >= 0:
                        counts = list(remaining)
                        counts[shape_index] -= 1
                        yield _SearchNode(
                            covered | placement, tuple(counts), new_slack, shape_index, placement
                        )

        stack, visited = [(root, iterate_children(root))], set()
        while stack:
            if (node := next(stack[-1][1], None)) is None:
                stack.pop()
            elif node.covered.bit_count() + node.remaining[-1] >= period:
                return [*(ancestor for ancestor, _ in stack), node]
            elif (node.covered, node.remaining) not in visited:
                visited.add((node.covered, node.remaining))
                stack.append((node, iterate_children(node)))
        return None

    def _count_placement(self, period: int) -> None:
        self.n_placements += 1
        if self.n_placements > MAX_PLACEMENTS:
            raise ValueError(
                f"period {period} is undecided after the limit of {MAX_PLACEMENTS:,} placements: "
                "the sequences have missing steps and form groups that share no state, which makes "
                "covering every class a hard packing problem. Add sequences that link the groups, "
                "or analyze each group separately"
            )


def cyclic_periods(
    data: DataLike,
    states: StatesLike,
    *,
    by: Hashable = None,
    time: Hashable = None,
    spacing: Spacing = None,
) -> dict[int, list[list[Hashable]]]:
    """Return the periods above 1 of the cyclic chains that could have generated the data.

    This takes one pass over the data. Only sequences that have missing steps and form groups with
    no common state can need a search, which is exact, and raises after 1,000,000 placements.

    Parameters
    ----------
    data : array_like, Series, DataFrame or str, or a list of them for several sequences
        The observed states. NaN, None and `pd.NA` are missing steps.
    states : int or list of hashable
        All states of the chain, including those that do not occur in `data`.
    by, time, spacing
        As for `HMM`.

    Returns
    -------
    dict
        For each such period r, one partition of the states that is consistent with the data: r
        non-empty classes, in the order in which they are visited.
    """
    names, sequences = parse_states(states), read(data, by=by, time=time, spacing=spacing)
    codes, n_states = sequences.encode_symbols(names, declared_by="states=")[0], len(names)
    roots, offsets = np.arange(n_states), np.zeros(n_states, dtype=np.int64)
    divisor = _get_grouping_kernel()(codes, sequences.bounds, roots, offsets)
    # A state that is linked to no other can be assigned to any class.
    group_sizes = np.bincount(roots, minlength=n_states)
    unlinked = np.flatnonzero(group_sizes[roots] == 1)
    group_offsets = [offsets[roots == root].tolist() for root in np.flatnonzero(group_sizes > 1)]
    partitions, search = {}, _CoverSearch(len(unlinked))
    for period in (period for period in range(2, n_states + 1) if divisor % period == 0):
        groups = [{offset % period for offset in group} for group in group_offsets]
        if (shifts := search.find_shifts(groups, period)) is None:
            continue
        root_shifts = np.zeros(n_states, dtype=np.int64)
        root_shifts[group_sizes > 1] = shifts
        class_indices = (offsets + root_shifts[roots]) % period
        uncovered = np.setdiff1d(np.arange(period), np.delete(class_indices, unlinked))
        class_indices[unlinked[: len(uncovered)]] = uncovered
        class_indices = (class_indices - class_indices[0]) % period
        classes: list[list[Hashable]] = [[] for _ in range(period)]
        for name, class_index in zip(names, class_indices.tolist(), strict=True):
            classes[class_index].append(name)
        partitions[period] = classes
    return partitions
