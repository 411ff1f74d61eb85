"""Transition operators: how one step's weights are stored, and how they act on a row.

An operator is a named tuple that holds structure only. It receives the weights of a step as a
pointer to a flat vector in the row's semiring, and adds expected counts to a vector of the same
shape. Numba resolves the methods below at compile time, from the operator's class.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import numpy as np
from numba import types
from numba.extending import overload
from numpy.typing import NDArray

from bayeshmm.trellis.compiling import (
    INLINE_OPTIONS,
    Kernel,
    inline,
    input_array,
    kernel,
    output_array,
)
from bayeshmm.trellis.elementary import exp
from bayeshmm.trellis.rows import (
    LOG,
    SCALED,
    Pointer,
    Row,
    add_rows,
    copy_entries,
    fill_row,
    get_semiring,
    get_size,
    load_row,
    multiply_rows,
    store_row,
    sum_entries,
)
from bayeshmm.trellis.semiring import NEGLIGIBLE_LOG_RATIO, get_zero
from bayeshmm.types import Floats


class TransitionOperator(Protocol):
    """The methods of an operator that Python calls. Those for compiled code are listed below."""

    @staticmethod
    def get_numba_type() -> types.Type:
        """Return the Numba type of this class's instances."""

    def get_min_transition(self, weights: Floats) -> float:
        """Return a lower bound on every transition probability."""

    def to_dense(self, weights: Floats, n_states: int, /) -> Floats:
        """Return weights (..., E) as flat dense matrices (..., K * K)."""

    def fold_counts(self, counts: Floats, n_weights: int) -> Floats:
        """Return dense counts (..., K * K) in the shape of the weights."""

    def __iter__(self) -> Iterator[NDArray[np.uint32]]:
        """Iterate over the arrays that define the structure."""


def _dispatch_method(name: str) -> Callable[..., Row]:
    """Return a compiled function that calls the method `name` of its first argument."""

    def call_method(operator: TransitionOperator, *arguments: object) -> Row:
        raise NotImplementedError("operator operations exist only in compiled code")

    overload(call_method, strict=False, jit_options=INLINE_OPTIONS)(
        lambda operator, *_: getattr(operator.instance_class, name)
    )
    return call_method


# propagate_forward(operator, weights, row): for each state j, the sum over i of row[i] w[i, j].
propagate_forward = _dispatch_method("propagate_forward")
# propagate_backward(operator, weights, row): for each state i, the sum over j of w[i, j] row[j].
propagate_backward = _dispatch_method("propagate_backward")
# get_column(operator, weights, like, j): the row of w[i, j] over i.
get_column = _dispatch_method("get_column")
# accumulate_counts(operator, weights, before, after, factor, counts):
# adds factor before[i] w[i, j] after[j] to the count of each transition.
accumulate_counts = _dispatch_method("accumulate_counts")


class Dense(NamedTuple):
    """A full matrix in row-major order, in the `SCALED` or `MAX` semiring."""

    @staticmethod
    def get_numba_type() -> types.Type:
        return types.NamedTuple((), Dense)

    def get_min_transition(self, weights: Floats) -> float:
        return float(weights.min())

    def to_dense(self, weights: Floats, n_states: int) -> Floats:
        return weights

    def fold_counts(self, counts: Floats, n_weights: int) -> Floats:
        return counts

    def propagate_forward(self, weights: Pointer, row: Row) -> Row:
        n_states, values = get_size(row), copy_entries(row)
        even = multiply_rows(load_row(row, weights, 0), values[0])
        if n_states == 1:
            return even
        # Two running sums halve the chain of dependent instructions.
        odd = multiply_rows(load_row(row, weights, n_states), values[1])
        for i in range(2, n_states - 1, 2):
            even = add_rows(even, multiply_rows(load_row(row, weights, i * n_states), values[i]))
            odd = add_rows(
                odd, multiply_rows(load_row(row, weights, (i + 1) * n_states), values[i + 1])
            )
        if n_states % 2:
            odd = add_rows(
                odd,
                multiply_rows(
                    load_row(row, weights, (n_states - 1) * n_states), values[n_states - 1]
                ),
            )
        return add_rows(even, odd)

    def propagate_backward(self, weights: Pointer, row: Row) -> Row:
        n_states, result = get_size(row), copy_entries(row)
        for i in range(n_states):
            result[i] = sum_entries(multiply_rows(load_row(row, weights, i * n_states), row))
        return load_row(row, result, 0)

    def get_column(self, weights: Pointer, like: Row, state: int) -> Row:
        n_states, result = get_size(like), copy_entries(like)
        for i in range(n_states):
            result[i] = weights[i * n_states + state]
        return load_row(like, result, 0)

    def accumulate_counts(
        self, weights: Pointer, before: Row, after: Row, factor: float, counts: Pointer
    ) -> None:
        n_states, values = get_size(before), copy_entries(multiply_rows(before, factor))
        for i in range(n_states):
            row_counts = multiply_rows(
                multiply_rows(load_row(after, weights, i * n_states), after), values[i]
            )
            store_row(
                add_rows(load_row(after, counts, i * n_states), row_counts), counts, i * n_states
            )


DENSE = Dense()


@inline
def _propagate_edges(
    edges: NDArray[np.uint32], start: int, end: int, weights: Pointer, row: Row
) -> Row:
    """Return `row` propagated from column `start` of each edge to column `end`."""
    semiring, values = get_semiring(row), copy_entries(row)
    result = copy_entries(fill_row(row, get_zero(row)))
    for e in range(len(edges)):
        i, j, weight = edges[e, start], edges[e, end], weights[edges[e, 2]]
        if semiring == SCALED:
            result[j] += values[i] * weight
        else:
            result[j] = max(result[j], values[i] + weight)
    if semiring == LOG:
        totals = copy_entries(fill_row(row, 0.0))
        for e in range(len(edges)):
            i, j, weight = edges[e, start], edges[e, end], weights[edges[e, 2]]
            log_ratio = values[i] + weight - result[j]
            if log_ratio > NEGLIGIBLE_LOG_RATIO:
                totals[j] += exp(log_ratio) if log_ratio < 0 else 1.0
        for j in range(get_size(row)):
            if totals[j] > 1:
                result[j] += math.log(totals[j])
    return load_row(row, result, 0)


class Sparse(NamedTuple):
    """A list of transitions. A row of `edges` holds the source, target and index of the weight."""

    edges: NDArray[np.uint32]

    @staticmethod
    def get_numba_type() -> types.Type:
        return types.NamedUniTuple(output_array(2, types.uint32), 1, Sparse)

    def get_min_transition(self, weights: Floats) -> float:
        return 0.0

    def to_dense(self, weights: Floats, n_states: int) -> Floats:
        source, target, weight_index = self.edges.T
        dense = np.zeros((*weights.shape[:-1], n_states * n_states))
        dense[..., source * n_states + target] = weights[..., weight_index]
        return dense

    def fold_counts(self, counts: Floats, n_weights: int) -> Floats:
        source, target, weight_index = self.edges.T
        result = np.zeros((*counts.shape[:-1], n_weights))
        np.add.at(result.T, weight_index, counts.T[source * math.isqrt(counts.shape[-1]) + target])
        return result

    def propagate_forward(self, weights: Pointer, row: Row) -> Row:
        return _propagate_edges(self.edges, 0, 1, weights, row)

    def propagate_backward(self, weights: Pointer, row: Row) -> Row:
        return _propagate_edges(self.edges, 1, 0, weights, row)

    def get_column(self, weights: Pointer, like: Row, state: int) -> Row:
        result = copy_entries(fill_row(like, get_zero(like)))
        for e in range(len(self.edges)):
            if self.edges[e, 1] == state:
                result[self.edges[e, 0]] = weights[self.edges[e, 2]]
        return load_row(like, result, 0)

    def accumulate_counts(
        self, weights: Pointer, before: Row, after: Row, factor: float, counts: Pointer
    ) -> None:
        source, target = copy_entries(before), copy_entries(after)
        for e in range(len(self.edges)):
            i, j, weight_index = self.edges[e, 0], self.edges[e, 1], self.edges[e, 2]
            if get_semiring(before) == SCALED:
                counts[weight_index] += factor * source[i] * weights[weight_index] * target[j]
            else:
                counts[weight_index] += factor * exp(source[i] + weights[weight_index] + target[j])


@kernel(input_array(3), types.int64, output_array(2, types.uint32))
def list_edges() -> Kernel[int]:
    """List the transitions that any dense matrix of log weights allows, and return their count."""

    def run_kernel(log_weights: Floats, n_states: int, edges: NDArray[np.uint32]) -> int:
        n_edges = 0
        for weight_index in range(n_states * n_states):
            for m in range(log_weights.shape[0] * log_weights.shape[1]):
                if log_weights.flat[m * n_states * n_states + weight_index] > -math.inf:
                    edges[n_edges, 0] = weight_index // n_states
                    edges[n_edges, 1] = weight_index % n_states
                    edges[n_edges, 2] = weight_index
                    n_edges += 1
                    break
        return n_edges

    return run_kernel
