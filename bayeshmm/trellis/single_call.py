"""Kernels that validate and process one sequence of a small chain in a single call.

On a hundred steps, the Python overhead of `Trellis` is ten times the cost of the recursions. Each
kernel takes the arrays of `bayeshmm.trellis` and returns a log probability. If that is not finite,
the input is invalid or needs log space, and the caller must use `Trellis`.
"""

import math

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from bayeshmm.numba_internals import BaseContext, Intrinsic, view_as_array
from bayeshmm.trellis import recursions
from bayeshmm.trellis.compiling import (
    Kernel,
    build_inline_kernel,
    inline,
    input_array,
    kernel,
    output_array,
)
from bayeshmm.trellis.lane_passes import MIN_STEPS
from bayeshmm.trellis.operators import DENSE, Dense
from bayeshmm.trellis.rows import SCALED, allocate_stack, get_pointer
from bayeshmm.types import Floats, Integers
from bayeshmm.validation import SUM_TOLERANCE

SCORE, FILTER, SMOOTH = range(3)

_MAX_STATES = 24


def can_decode(initial: Floats, transition: Floats, log_emission: Floats) -> bool:
    """Return whether `decode_sequence` supports these arrays."""
    return bool(len(initial) <= _MAX_STATES and transition.ndim == 2)


def can_marginalize(initial: Floats, transition: Floats, log_emission: Floats) -> bool:
    """Return whether `marginalize_sequence`, whose table is on the stack, supports these arrays."""
    return len(log_emission) < MIN_STEPS and can_decode(initial, transition, log_emission)


@intrinsic(prefer_literal=True)
def _allocate_values(_: object, dtype: types.NumberClass, size: types.IntegerLiteral) -> Intrinsic:
    """Return a pointer to `size` uninitialized values on the stack."""

    def generate_code(context: BaseContext, builder: ir.IRBuilder, *_: object) -> ir.Value:
        return allocate_stack(builder, context.get_data_type(dtype.dtype), size.literal_value)

    return types.CPointer(dtype.dtype)(dtype, size), generate_code


@inline
def _is_stochastic(array: Floats, n_states: int) -> bool:
    values, invalid_count = get_pointer(array, 0), 0
    for row in range(array.size // n_states):
        total = 0.0
        for k in range(n_states):
            total += values[row * n_states + k]
            invalid_count += values[row * n_states + k] < 0
        invalid_count += not abs(total - 1) <= SUM_TOLERANCE
    return invalid_count == 0


@kernel(input_array(3), input_array(3), input_array(3))
def check_inputs() -> Kernel[bool]:
    """Return whether `initial` and `weights` are stochastic, and `log_emission` is below +inf.

    On short data, the same check in NumPy would dominate the call.
    """

    def run_kernel(initial: Floats, weights: Floats, log_emission: Floats) -> bool:
        n_states, scores, invalid_count = log_emission.shape[2], get_pointer(log_emission, 0), 0
        for i in range(log_emission.size):
            invalid_count += not scores[i] < math.inf
        return (
            invalid_count == 0
            and _is_stochastic(initial, n_states)
            and _is_stochastic(weights, n_states)
        )

    return run_kernel


@kernel(input_array(1), input_array(2), input_array(2), types.int64, output_array(2))
def marginalize_sequence(n_states: int) -> Kernel[float]:
    """Return the log-likelihood. For `FILTER` and `SMOOTH`, write those (T, K) values to `out`."""
    are_inputs_valid = build_inline_kernel(check_inputs)
    run_forward = build_inline_kernel(recursions.run_forward, Dense, n_states, SCALED)
    run_backward = build_inline_kernel(recursions.run_backward, Dense, n_states, SCALED)
    normalize_table = build_inline_kernel(recursions.normalize_table, n_states, SCALED)
    table_size = MIN_STEPS * n_states

    def run_kernel(
        initial: Floats, transition: Floats, log_emission: Floats, query: int, out: Floats
    ) -> float:
        initial_rows = view_as_array(initial, (1, 1, n_states))
        weights = view_as_array(transition, (1, 1, n_states * n_states))
        densities = log_emission[np.newaxis]
        bounds = view_as_array(_allocate_values(np.int64, 2), (2,))
        table = out[np.newaxis]
        likelihoods = view_as_array(
            _allocate_values(np.float64, table_size), (1, len(out), n_states)
        )
        is_log_space = view_as_array(_allocate_values(np.bool_, 1), (1, 1))
        score = view_as_array(_allocate_values(np.float64, 1), (1, 1))
        index, empty = view_as_array(bounds, (0,)), view_as_array(out, (0, 0))
        bounds[0], bounds[1], is_log_space[0, 0] = 0, len(log_emission), False
        if not are_inputs_valid(initial_rows, weights, densities):
            return math.nan
        if run_forward(
            DENSE,
            initial_rows,
            weights,
            index,
            densities,
            bounds,
            is_log_space,
            table,
            likelihoods,
            score,
        ):
            return math.nan
        if query == FILTER:
            normalize_table(bounds, is_log_space, table, likelihoods, densities, True, table, empty)
        if query == SMOOTH:
            tables = (table, likelihoods, empty, False, table, empty[np.newaxis])
            run_backward(DENSE, weights, index, bounds, is_log_space, *tables)
        return float(score[0, 0])

    return run_kernel


@kernel(
    input_array(1),
    input_array(2),
    input_array(2),
    input_array(1),
    input_array(2),
    output_array(2),
    output_array(1, types.int64),
)
def decode_sequence(n_states: int) -> Kernel[float]:
    """Fill the Viterbi `path` (T,) and `scores` (T, K), and return the path's log probability."""
    are_inputs_valid = build_inline_kernel(check_inputs)
    run_viterbi = build_inline_kernel(recursions.run_viterbi, Dense, n_states)

    def run_kernel(
        initial: Floats,
        transition: Floats,
        log_emission: Floats,
        log_initial: Floats,
        log_transition: Floats,
        scores: Floats,
        path: Integers,
    ) -> float:
        densities = log_emission[np.newaxis]
        bounds = view_as_array(_allocate_values(np.int64, 2), (2,))
        if not are_inputs_valid(
            view_as_array(initial, (1, 1, n_states)),
            view_as_array(transition, (1, 1, n_states * n_states)),
            densities,
        ):
            return math.nan
        chain = (
            view_as_array(log_initial, (1, 1, n_states)),
            view_as_array(log_transition, (1, 1, n_states * n_states)),
        )
        log_prob = view_as_array(_allocate_values(np.float64, 1), (1, 1))
        bounds[0] = 0
        bounds[1] = len(path)
        outputs = (scores[np.newaxis], view_as_array(path, (0, 0, 0)), path[np.newaxis], log_prob)
        run_viterbi(DENSE, *chain, view_as_array(path, (0,)), densities, bounds, *outputs)
        return float(log_prob[0, 0])

    return run_kernel
