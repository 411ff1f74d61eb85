"""The scaled passes of a small, uniformly ergodic chain, on several time segments at once.

In `recursions`, each step depends on the previous one, and a few states leave most of a SIMD
register unused. Here a block of steps is split into one segment for each lane. All lanes but the
first start from a uniform row. Each lane then restarts from the final row of the previous lane,
until its rows agree with those of its previous iteration to within rounding; later rows would not
change. A chain that mixes quickly converges in a few dozen steps, and any chain within one
iteration for each lane.

The arguments and tables are those of `recursions`. A kernel returns False if it does not support
its input, and the caller then uses the kernel in `recursions`.
"""

import math

from numba import types

from bayeshmm.numba_internals import get_target_features
from bayeshmm.trellis.compiling import Kernel, inline, input_array, kernel, output_array
from bayeshmm.trellis.elementary import exp, frexp
from bayeshmm.trellis.lanes import (
    LANES,
    gather_lanes,
    is_at_least,
    make_lane_row,
    scatter_lanes,
    shift_lanes,
)
from bayeshmm.trellis.operators import DENSE, Dense, propagate_forward
from bayeshmm.trellis.recursions import MIN_SAFE_WEIGHT
from bayeshmm.trellis.rows import (
    SCALED,
    Pointer,
    Row,
    allocate_entries,
    copy_entries,
    fill_row,
    get_pointer,
    get_size,
    load_row,
    make_row,
    max_entry,
    select_if_greater,
    store_row,
    sum_entries,
)
from bayeshmm.types import Floats, Integers

# On fewer steps, the lanes would spend most of their time on restarts.
MIN_STEPS = 200
# In narrower registers, a row of more states spills, and the sequential recursion is faster.
_MAX_STATES = LANES if "+avx512f" in get_target_features() else 6
# With every transition probability above this, no predicted weight comes near underflow.
_MIN_TRANSITION = 1e-60
_CONVERGENCE_TOLERANCE = 2.0**-46
# The size of a block's table. A power-of-two distance between lanes would cause cache conflicts.
_BLOCK_ENTRIES = 1000


def supports_chain(operator_class: type, n_states: int) -> bool:
    """Return whether these kernels apply to such a chain."""
    return operator_class is Dense and 2 <= n_states <= _MAX_STATES


@inline
def _is_uniformly_ergodic(weights: Floats) -> bool:
    """Return whether each draw has one matrix, whose entries are all above `_MIN_TRANSITION`."""
    values, is_ergodic = get_pointer(weights, 0), weights.shape[1] == 1
    for i in range(weights.size if is_ergodic else 0):
        is_ergodic &= (values[i] >= _MIN_TRANSITION) & (values[i] <= 2)
    return bool(is_ergodic)


@inline
def _compute_segment_length(steps_left: int, max_segment_length: int) -> int:
    """Return the length of each lane in the next block, such that no lane is all padding."""
    length = (steps_left + LANES - 1) // LANES
    return length if length <= max_segment_length else min(max_segment_length, length // 2)


@inline
def _mark_sequence_starts(
    like: Row,
    bounds: Integers,
    s: int,
    block: tuple[int, int, bool],
    initial_rows: Pointer,
    stride: int,
    is_start: Pointer[Row],
    predicted_rows: Pointer[Row],
) -> int:
    """Flag the steps of a block that begin sequence s and later ones, and return the next s.

    Sequence s starts with `initial_rows[s * stride]`. Each step of padding is a separate
    sequence. In reverse, steps and sequences count from the end.
    """
    (start, length, reverse), n_states, lane = block, get_size(like), 0
    n_sequences, n_steps = len(bounds) - 1, bounds[len(bounds) - 1]
    stop = start + LANES * length
    for u in range(length):
        is_start[u] = sum_entries(like)
    while True:
        t = n_steps + s - n_sequences
        if s < n_sequences:
            t = n_steps - bounds[n_sequences - s] if reverse else bounds[s]
        if t >= stop:
            return s
        while t >= start + length:
            start, lane = start + length, lane + 1
        get_pointer(is_start, lane)[(t - start) * LANES] = 1.0
        for k in range(n_states):
            weight = initial_rows[s * stride + k] if s < n_sequences else 1.0
            get_pointer(predicted_rows, lane)[((t - start) * n_states + k) * LANES] = weight
        s += 1


@inline
def _predict_step(
    matrix: Pointer[Row], row: Row, is_start: Pointer[Row], predicted_rows: Pointer[Row], u: int
) -> Row:
    """Return the predicted weights of step `u`, or the initial ones if a sequence starts there."""
    prediction = propagate_forward(DENSE, matrix, row) * (1.0 / sum_entries(row))
    return select_if_greater(
        is_start[u], 0.0, load_row(row, predicted_rows, u * get_size(row)), prediction
    )


@inline
def _iterate_lanes(
    matrix: Pointer[Row],
    previous_ends: Row,
    ends: Row,
    likelihoods: Pointer[Row],
    is_start: Pointer[Row],
    length: int,
    predicted_rows: Pointer[Row],
) -> tuple[Row, Row]:
    """Correct `predicted_rows` until the lanes converge; return their first and last rows.

    `ends` holds the final rows of the first iteration; `previous_ends`, of the previous block.
    """
    n_states = get_size(ends)
    for _ in range(LANES - 1):
        row = starts = shift_lanes(ends, previous_ends)
        for u in range(length):
            prediction = _predict_step(matrix, row, is_start, predicted_rows, u)
            last = load_row(row, predicted_rows, u * n_states)
            lower, upper = last * (1 - _CONVERGENCE_TOLERANCE), last * (1 + _CONVERGENCE_TOLERANCE)
            if is_at_least(prediction, lower) & is_at_least(upper, prediction):
                return starts, ends
            store_row(prediction, predicted_rows, u * n_states)
            row = prediction * load_row(row, likelihoods, u * n_states)
        ends = row
    return starts, ends


@inline
def _add_scores(
    log_scores: Pointer[Row],
    factors: Pointer[Row],
    bounds: Integers,
    s: int,
    start: int,
    length: int,
    scores: Pointer,
) -> None:
    """Add to sequence s and later ones the running score at the end of each of their segments."""
    t, lane, stop = start, 0, min(start + LANES * length, bounds[len(bounds) - 1])
    while t < stop:
        s += t == bounds[s + 1]
        if t == start + length:
            start, lane = t, lane + 1
        t = min(bounds[s + 1], start + length)
        last = (t - 1 - start) * LANES
        scores[s] += get_pointer(log_scores, lane)[last] + math.log(
            get_pointer(factors, lane)[last]
        )


@kernel(
    input_array(3),
    input_array(3),
    input_array(3),
    input_array(1, types.int64),
    output_array(3),
    output_array(3),
    output_array(2),
)
def run_forward(n_states: int) -> Kernel[bool]:
    """Fill `log_likelihood`, and the forward tables unless they are empty."""
    max_segment_length, n_transitions = _BLOCK_ENTRIES // n_states, n_states * n_states

    def run_kernel(
        initial: Floats,
        weights: Floats,
        log_emission: Floats,
        bounds: Integers,
        predicted: Floats,
        emission: Floats,
        log_likelihood: Floats,
    ) -> bool:
        n_draws, n_steps, _ = log_emission.shape
        if n_steps < MIN_STEPS or not _is_uniformly_ergodic(weights):
            return False
        like = make_lane_row(make_row(n_states, SCALED))
        matrix = allocate_entries(like, n_transitions)
        uniform_row = fill_row(like, 1.0)
        zero = sum_entries(like)
        likelihoods = allocate_entries(like, _BLOCK_ENTRIES)
        predicted_rows = allocate_entries(like, _BLOCK_ENTRIES)
        is_start = allocate_entries(like, max_segment_length)
        log_scores = allocate_entries(like, max_segment_length)
        factors = allocate_entries(like, max_segment_length)
        for b in range(n_draws):
            for i in range(n_transitions):
                matrix[i] = fill_row(zero, weights[b, 0, i])
            initial_rows = get_pointer(initial, b * initial.shape[1] * n_states)
            stride = n_states * (initial.shape[1] > 1)
            scores = get_pointer(log_likelihood, b * (len(bounds) - 1))
            for s in range(len(bounds) - 1):
                scores[s] = 0.0
            ends, first, next_sequence = uniform_row, 0, 0
            while first < n_steps:
                length = _compute_segment_length(n_steps - first, max_segment_length)
                current_sequence = max(next_sequence - 1, 0)
                span = ((b * n_steps + first) * n_states, n_states, length, n_steps - first)
                block = (first, length, False)
                next_sequence = _mark_sequence_starts(
                    like,
                    bounds,
                    next_sequence,
                    block,
                    initial_rows,
                    stride,
                    is_start,
                    predicted_rows,
                )
                row = shift_lanes(uniform_row, ends)
                for u in range(length):
                    density = gather_lanes(like, log_emission, span, u)
                    shift = log_scores[u] = max_entry(density)
                    prediction = _predict_step(matrix, row, is_start, predicted_rows, u)
                    likelihood = exp(density - shift)
                    store_row(prediction, predicted_rows, u * n_states)
                    store_row(likelihood, likelihoods, u * n_states)
                    row = prediction * likelihood
                ends = _iterate_lanes(
                    matrix, ends, row, likelihoods, is_start, length, predicted_rows
                )[1]
                # A running score is kept as a logarithm and a factor, so that no step takes a log.
                score, factor = zero, zero + 1.0
                for u in range(length):
                    prediction = load_row(like, predicted_rows, u * n_states)
                    likelihood = load_row(like, likelihoods, u * n_states)
                    mass = sum_entries(prediction * likelihood)
                    if not (
                        is_at_least(mass, MIN_SAFE_WEIGHT)
                        & is_at_least(1.0 / mass, MIN_SAFE_WEIGHT)
                    ):
                        return False
                    factor, power = frexp(select_if_greater(is_start[u], 0.0, 1.0, factor) * mass)
                    score = select_if_greater(is_start[u], 0.0, 0.0, score) + (
                        log_scores[u] + power * math.log(2)
                    )
                    log_scores[u], factors[u] = score, factor
                    if predicted.size:
                        scatter_lanes(prediction, predicted, span, u)
                        scatter_lanes(likelihood * (1.0 / mass), emission, span, u)
                _add_scores(log_scores, factors, bounds, current_sequence, first, length, scores)
                first += LANES * length
        return True

    return run_kernel


@kernel(
    input_array(3),
    input_array(1, types.int64),
    input_array(3),
    input_array(3),
    input_array(2),
    output_array(3),
    output_array(3),
)
def run_backward(n_states: int) -> Kernel[bool]:
    """Write smoothed probabilities to `out` and add to `counts`. No table may be in log space."""
    max_segment_length, n_transitions = _BLOCK_ENTRIES // n_states, n_states * n_states

    def run_kernel(
        weights: Floats,
        bounds: Integers,
        predicted: Floats,
        emission: Floats,
        factors: Floats,
        out: Floats,
        counts: Floats,
    ) -> bool:
        n_draws, n_steps, _ = predicted.shape
        has_one_factor, factor = True, factors[0, 0] if factors.size else 1.0
        for i in range(factors.size):
            has_one_factor &= get_pointer(factors, 0)[i] == factor
        if n_steps < MIN_STEPS or not (
            has_one_factor and factor != 0 and _is_uniformly_ergodic(weights)
        ):
            return False
        like = make_lane_row(make_row(n_states, SCALED))
        matrix = allocate_entries(like, n_transitions)
        lane_counts = allocate_entries(like, n_transitions)
        uniform_row = fill_row(like, 1.0)
        likelihoods = allocate_entries(like, _BLOCK_ENTRIES)
        predicted_rows = allocate_entries(like, _BLOCK_ENTRIES)
        is_start = allocate_entries(like, max_segment_length)
        ones = get_pointer(copy_entries(uniform_row), 0)
        zero = sum_entries(like)
        for b in range(n_draws):
            for i in range(n_transitions):
                matrix[i] = fill_row(zero, weights[b, 0, i % n_states * n_states + i // n_states])
                lane_counts[i] = zero
            ends, first, next_sequence = uniform_row, 0, 0
            while first < n_steps:
                length = _compute_segment_length(n_steps - first, max_segment_length)
                span = (
                    ((b + 1) * n_steps - 1 - first) * n_states,
                    -n_states,
                    length,
                    n_steps - first,
                )
                block = (first, length, True)
                next_sequence = _mark_sequence_starts(
                    like, bounds, next_sequence, block, ones, 0, is_start, predicted_rows
                )
                weighted_beta = shift_lanes(uniform_row, ends)
                for u in range(length):
                    beta = _predict_step(matrix, weighted_beta, is_start, predicted_rows, u)
                    likelihood = gather_lanes(like, emission, span, u)
                    store_row(beta, predicted_rows, u * n_states)
                    store_row(likelihood, likelihoods, u * n_states)
                    weighted_beta = beta * likelihood
                weighted_beta, ends = _iterate_lanes(
                    matrix, ends, weighted_beta, likelihoods, is_start, length, predicted_rows
                )
                for u in range(length):
                    beta = load_row(like, predicted_rows, u * n_states)
                    likelihood = load_row(like, likelihoods, u * n_states)
                    row = gather_lanes(like, predicted, span, u) * likelihood
                    joint = row * beta
                    normalizer = factor / sum_entries(joint)
                    scatter_lanes(joint * normalizer, out, span, u)
                    if counts.size:
                        scaled_row = copy_entries(
                            row * select_if_greater(is_start[u], 0.0, 0.0, normalizer)
                        )
                        weighted_beta = weighted_beta * (1.0 / sum_entries(weighted_beta))
                        for i in range(n_states):
                            store_row(
                                load_row(like, lane_counts, i * n_states)
                                + weighted_beta * scaled_row[i],
                                lane_counts,
                                i * n_states,
                            )
                        weighted_beta = beta * likelihood
                first += LANES * length
            for i in range(n_transitions * LANES if counts.size else 0):
                counts[b, 0, i // LANES] += (
                    get_pointer(lane_counts, 0)[i] * weights[b, 0, i // LANES]
                )
        return True

    return run_kernel
