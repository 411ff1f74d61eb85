"""The operator of M independent chains of K states, at O(M K^(M+1)) for each step.

A trellis state is a number in base K whose digits are the chains' states, in the chains' order.
The weights are the M matrices, concatenated. A *stage* applies one matrix to the leading digit and
rotates that digit to the end, so M equal stages over contiguous memory make one step.
"""

import math
from collections import namedtuple
from functools import cache

import numpy as np
from numba import types

from bayeshmm.trellis.compiling import inline
from bayeshmm.trellis.elementary import exp
from bayeshmm.trellis.operators import TransitionOperator
from bayeshmm.trellis.rows import (
    LOG,
    SCALED,
    Pointer,
    Row,
    allocate_entries,
    copy_entries,
    get_pointer,
    get_semiring,
    load_row,
    max_entry,
    multiply_rows,
    resize_row,
    store_row,
    sum_entries,
)
from bayeshmm.trellis.semiring import sum_weights
from bayeshmm.types import Floats


@inline
def _multiply_weights(like: Row, a: float, b: float) -> float:
    return a * b if get_semiring(like) == SCALED else a + b


@inline
def _add_weights(like: Row, a: float, b: float) -> float:
    if get_semiring(like) == SCALED:
        return a + b
    maximum = a if a > b else b
    if get_semiring(like) == LOG and maximum > -math.inf:
        return maximum + math.log1p(exp(-abs(a - b)))
    return maximum


@inline
def _to_probability(row: Row, weight: float) -> float:
    """Return the sum of a row's weights times `weight`, as a probability."""
    if get_semiring(row) == SCALED:
        return weight * sum_entries(row)
    return exp(weight + sum_weights(row)) if max_entry(row) > -math.inf else 0.0


def _compute_kronecker(matrices: Floats, n_chains: int) -> Floats:
    """Return the joint matrices (..., K^M, K^M) of arrays or tensors (..., M, K, K)."""
    joint, leading = matrices[..., 0, :, :], tuple(matrices.shape)[:-3]
    for m in range(1, n_chains):
        size = joint.shape[-1] * matrices.shape[-1]
        joint = joint[..., :, None, :, None] * matrices[..., m, None, :, None, :]
        joint = joint.reshape((*leading, size, size))
    return joint


@cache
def build_product_operator(n_states: int, n_chains: int) -> TransitionOperator:
    """Return the operator for these sizes, which are compile-time constants of its class."""
    n_joint_states = n_states**n_chains
    n_other_states = n_states ** (n_chains - 1)
    name = f"Product_{n_states}_{n_chains}"
    n_transitions, stage_entry_count = n_states * n_states, n_joint_states * n_chains

    @inline
    def apply_stage(like: Row, weights: Pointer, m: int, values: Pointer, result: Pointer) -> None:
        matrix = get_pointer(weights, m * n_transitions)
        for r in range(n_other_states):
            for j in range(n_states):
                total = _multiply_weights(like, values[r], matrix[j])
                for i in range(1, n_states):
                    total = _add_weights(
                        like,
                        total,
                        _multiply_weights(
                            like, values[i * n_other_states + r], matrix[i * n_states + j]
                        ),
                    )
                result[r * n_states + j] = total

    @inline
    def apply_stage_backward(
        like: Row, weights: Pointer, m: int, values: Pointer, result: Pointer
    ) -> None:
        matrix = get_pointer(weights, m * n_transitions)
        for r in range(n_other_states):
            for i in range(n_states):
                total = _multiply_weights(like, values[r * n_states], matrix[i * n_states])
                for j in range(1, n_states):
                    total = _add_weights(
                        like,
                        total,
                        _multiply_weights(like, values[r * n_states + j], matrix[i * n_states + j]),
                    )
                result[i * n_other_states + r] = total

    class Product(namedtuple(name, ())):  # type: ignore[misc]
        @staticmethod
        def get_numba_type() -> types.Type:
            return types.NamedTuple((), Product)

        def __reduce__(self) -> tuple[object, ...]:
            return build_product_operator, (n_states, n_chains)

        def get_min_transition(self, weights: Floats) -> float:
            return float(weights.min() ** n_chains)

        def to_dense(self, weights: Floats, _: int) -> Floats:
            leading = tuple(weights.shape)[:-1]
            joint = _compute_kronecker(
                weights.reshape((*leading, n_chains, n_states, n_states)), n_chains
            )
            return joint.reshape((*leading, n_joint_states * n_joint_states))

        def fold_counts(self, counts: Floats, n_weights: int) -> Floats:
            digits = np.indices((n_states,) * n_chains).reshape(n_chains, n_joint_states)
            indicators = np.eye(n_states)[digits.T].reshape(n_joint_states, -1)
            pairs = (
                indicators.T @ counts.reshape(-1, n_joint_states, n_joint_states) @ indicators
            ).reshape(-1, *(n_chains, n_states) * 2)
            return np.einsum("bmimj->bmij", pairs).reshape(*counts.shape[:-1], n_weights).copy()

        # Stages alternate between two buffers: a long row would spill from the registers.
        def propagate_forward(self, weights: Pointer, row: Row) -> Row:
            buffer, other_buffer = copy_entries(row), allocate_entries(row, n_joint_states)
            for m in range(0, n_chains - 1, 2):
                apply_stage(row, weights, m, buffer, other_buffer)
                apply_stage(row, weights, m + 1, other_buffer, buffer)
            if n_chains % 2:
                apply_stage(row, weights, n_chains - 1, buffer, other_buffer)
            return load_row(row, other_buffer if n_chains % 2 else buffer, 0)

        def propagate_backward(self, weights: Pointer, row: Row) -> Row:
            buffer, other_buffer = copy_entries(row), allocate_entries(row, n_joint_states)
            for m in range(n_chains - 1, 0, -2):
                apply_stage_backward(row, weights, m, buffer, other_buffer)
                apply_stage_backward(row, weights, m - 1, other_buffer, buffer)
            if n_chains % 2:
                apply_stage_backward(row, weights, 0, buffer, other_buffer)
            return load_row(row, other_buffer if n_chains % 2 else buffer, 0)

        def get_column(self, weights: Pointer, like: Row, state: int) -> Row:
            result, size = allocate_entries(like, n_joint_states), 1
            result[0] = 1.0 if get_semiring(like) == SCALED else 0.0
            for m in range(n_chains - 1, -1, -1):
                state, j = divmod(state, n_states)
                for i in range(n_states - 1, -1, -1):
                    weight = weights[(m * n_states + i) * n_states + j]
                    for r in range(size):
                        result[i * size + r] = _multiply_weights(like, result[r], weight)
                size *= n_states
            return load_row(like, result, 0)

        def accumulate_counts(
            self, weights: Pointer, before: Row, after: Row, factor: float, counts: Pointer
        ) -> None:
            # Chain m's transition lies between the earlier chains' stages and the later ones'.
            stages = allocate_entries(before, stage_entry_count)
            slice_like = resize_row(before, n_other_states)
            by_target = allocate_entries(before, n_joint_states)
            store_row(before, stages, 0)
            for m in range(n_chains - 1):
                apply_stage(
                    before,
                    weights,
                    m,
                    get_pointer(stages, m * n_joint_states),
                    get_pointer(stages, (m + 1) * n_joint_states),
                )
            backward_row = allocate_entries(before, n_joint_states)
            store_row(after, backward_row, 0)
            for m in range(n_chains - 1, -1, -1):
                for r in range(n_other_states):
                    for j in range(n_states):
                        by_target[j * n_other_states + r] = backward_row[r * n_states + j]
                for i in range(n_states):
                    source = load_row(slice_like, stages, m * n_joint_states + i * n_other_states)
                    for j in range(n_states):
                        row = multiply_rows(
                            source, load_row(slice_like, by_target, j * n_other_states)
                        )
                        weight_index = (m * n_states + i) * n_states + j
                        counts[weight_index] += factor * _to_probability(row, weights[weight_index])
                if m:
                    apply_stage_backward(after, weights, m, backward_row, by_target)
                    for r in range(n_joint_states):
                        backward_row[r] = by_target[r]

    Product.__name__ = Product.__qualname__ = name
    return Product()


def __getattr__(name: str) -> type:
    """Return the class `Product_<K>_<M>`, which Numba's disk cache unpickles by name."""
    prefix, *sizes = name.split("_")
    if prefix != "Product":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return type(build_product_operator(*map(int, sizes)))
