"""The recursions, each written once for every transition operator and semiring.

B is the number of parameter draws, S of sequences, T of steps and K of states. Common arguments:

- `initial` (B, 1 or S, K) and `weights` (B, M, E), in the kernel's semiring;
- `index` (T,): which of the M weight vectors leads into each step; empty when M is 1;
- `bounds` (S + 1,): sequence s covers steps `bounds[s]:bounds[s + 1]`;
- `is_log_space` (B, S): the sequences in log space; a kernel skips the other kind;
- `predicted` and `emission` (B, T, K): the forward tables. Their product is proportional to the
  filtered probabilities; every rescaling is folded into `emission`.

The scaled pass certifies itself. Underflow costs a weight at most 1e-307 and one rescaling
magnifies that by at most 1 / MIN_SAFE_WEIGHT, so while every predicted weight stays above
MIN_SAFE_WEIGHT, the loss is under 1e-27 of any weight that later observations could amplify. Once a
predicted weight falls lower, the pass also carries `error_bound`: the most that underflow can have
cost each state, in units of 1e-304, propagated by the same recursion. If that approaches the total
weight, the sequence is marked in `is_log_space`.
"""

import math

from numba import types

from bayeshmm.trellis.compiling import Kernel, inline, input_array, kernel, output_array
from bayeshmm.trellis.elementary import exp
from bayeshmm.trellis.operators import (
    TransitionOperator,
    accumulate_counts,
    get_column,
    propagate_backward,
    propagate_forward,
)
from bayeshmm.trellis.rows import (
    LOG,
    MAX,
    SCALED,
    Row,
    add_rows,
    allocate_entries,
    copy_entries,
    fill_row,
    find_argmax,
    get_pointer,
    get_size,
    load_row,
    make_row,
    max_entry,
    min_entry,
    multiply_rows,
    store_row,
    sum_entries,
)
from bayeshmm.trellis.semiring import (
    invert_weight,
    sample_index,
    sum_weights,
    to_log,
    to_proportions,
)
from bayeshmm.types import Booleans, Floats, Integers

MIN_SAFE_WEIGHT = 1e-140
RESCALE_BELOW = 1e-30
# The loss is then at most 1e-24 of the total, and no backward message can overflow.
MAX_ERROR_BOUND = 1e280

# The number of densities exponentiated at a time, chosen to fit in the L1 cache.
_BLOCK_CELLS = 1024

_INTEGERS = input_array(1, types.int64)
_FLAGS = input_array(2, types.boolean)


@inline
def _get_weight_offset(weights: Floats, index: Integers, b: int, t: int) -> int:
    """Return the offset of the weights of the transition into step `t`, for draw `b`."""
    return (b * weights.shape[1] + (index[t] if len(index) else 0)) * weights.shape[2]


@inline
def _load_initial(like: Row, initial: Floats, b: int, s: int) -> Row:
    n_rows = initial.shape[1]
    return load_row(like, initial, (b * n_rows + min(s, n_rows - 1)) * get_size(like))


@inline
def _store_normalized(row: Row, scaled_like: Row, factor: float, out: Floats, offset: int) -> None:
    proportions = to_proportions(row, scaled_like)
    store_row(multiply_rows(proportions, factor / sum_entries(proportions)), out, offset)


@kernel(
    *(input_array(3), input_array(3), _INTEGERS, input_array(3), _INTEGERS),
    *(output_array(2, types.boolean), output_array(3), output_array(3), output_array(2)),
)
def run_forward(_: type, n_states: int, semiring: int) -> Kernel[int]:
    """Fill the forward tables and `log_likelihood` (B, S); return how many sequences were marked.

    Empty tables are skipped. NaN or +inf in an input gives a log-likelihood of -inf.
    """
    scaled = semiring == SCALED
    block_length = max(1, _BLOCK_CELLS // n_states)
    block_cells = block_length * n_states

    def run_kernel(
        operator: TransitionOperator,
        initial: Floats,
        weights: Floats,
        index: Integers,
        log_emission: Floats,
        bounds: Integers,
        is_log_space: Booleans,
        predicted: Floats,
        emission: Floats,
        log_likelihood: Floats,
    ) -> int:
        like, log_like = make_row(n_states, semiring), make_row(n_states, LOG)
        ones = fill_row(like, 1.0)
        n_draws, n_steps, _ = log_emission.shape
        store_tables, shifts = predicted.size > 0, allocate_entries(like, block_length)
        scratch, block = allocate_entries(like, block_cells), get_pointer(emission, 0)
        failure_count = 0
        for b in range(n_draws):
            block_start = block_stop = 0
            for s in range(len(bounds) - 1):
                if is_log_space[b, s] == scaled:
                    continue
                start, stop = bounds[s], bounds[s + 1]
                prediction = row = _load_initial(like, initial, b, s)
                score, failed = 0.0, False
                error_bound, has_error_bound, rescaling = like, False, 1.0
                for t in range(start, stop):
                    if t >= block_stop:
                        block_start, block_stop = t, min(t + block_length, n_steps)
                        if not scaled:
                            # The steps beyond may hold the scaled tables of other sequences.
                            block_stop = min(block_stop, stop)
                        block = (
                            get_pointer(emission, (b * n_steps + t) * n_states)
                            if store_tables
                            else scratch
                        )
                        for u in range(block_stop - t):
                            density = load_row(
                                log_like, log_emission, (b * n_steps + t + u) * n_states
                            )
                            shift = shifts[u] = max_entry(density)
                            store_row(multiply_rows(density, -shift), block, u * n_states)
                        if scaled:
                            for i in range((block_stop - t) * n_states):
                                block[i] = exp(block[i])
                    if t > start:
                        step_weights = get_pointer(
                            weights, _get_weight_offset(weights, index, b, t)
                        )
                        prediction = propagate_forward(operator, step_weights, row)
                        if scaled and not (
                            has_error_bound or min_entry(prediction) >= MIN_SAFE_WEIGHT
                        ):
                            error_bound, has_error_bound = fill_row(like, 1.0), True
                        if scaled and has_error_bound:
                            error_bound = propagate_forward(
                                operator, step_weights, multiply_rows(error_bound, rescaling)
                            )
                    if store_tables:
                        store_row(prediction, predicted, (b * n_steps + t) * n_states)
                    likelihood = load_row(like, block, (t - block_start) * n_states)
                    row = multiply_rows(prediction, likelihood)
                    score += shifts[t - block_start]
                    mass = sum_entries(row) if scaled else max_entry(row)
                    rescaling = 1.0
                    if scaled and has_error_bound:
                        error_bound = add_rows(
                            multiply_rows(add_rows(error_bound, ones), likelihood), ones
                        )
                        if not sum_entries(error_bound) <= MAX_ERROR_BOUND * mass:
                            failed = True
                            break
                    if not (scaled and RESCALE_BELOW <= mass <= 2):
                        floor = MIN_SAFE_WEIGHT if scaled else -math.inf
                        if not floor < mass < math.inf or math.isnan(sum_entries(row)):
                            failed = True
                            break
                        rescaling = invert_weight(like, mass)
                        row = multiply_rows(row, rescaling)
                        store_row(
                            multiply_rows(likelihood, rescaling),
                            block,
                            (t - block_start) * n_states,
                        )
                        score += to_log(like, mass)
                if failed:
                    failure_count += 1
                    is_log_space[b, s], log_likelihood[b, s] = True, -math.inf
                else:
                    log_likelihood[b, s] = score + to_log(like, sum_weights(row))
        return failure_count

    return run_kernel


@kernel(
    *(input_array(3), _INTEGERS, _INTEGERS, _FLAGS, input_array(3), input_array(3)),
    *(input_array(2), types.boolean, output_array(3), output_array(3)),
)
def run_backward(_: type, n_states: int, semiring: int) -> Kernel[None]:
    """Write smoothed probabilities to `out`, which may be `predicted`, and add to `counts`.

    Both are multiplied by their sequence's entry of `factors` (B, S); a sequence whose factor is 0
    gets zeros. Empty `factors` or `counts` are skipped. With `leave_out`, `out` instead receives a
    table like `predicted` for p(state at t | all other steps).
    """
    scaled = semiring == SCALED

    def run_kernel(
        operator: TransitionOperator,
        weights: Floats,
        index: Integers,
        bounds: Integers,
        is_log_space: Booleans,
        predicted: Floats,
        emission: Floats,
        factors: Floats,
        leave_out: bool,
        out: Floats,
        counts: Floats,
    ) -> None:
        like, scaled_like = make_row(n_states, semiring), make_row(n_states, SCALED)
        n_draws, n_steps, _ = predicted.shape
        for b in range(n_draws):
            for s in range(len(bounds) - 1):
                if is_log_space[b, s] == scaled:
                    continue
                factor = factors[b, s] if factors.size else 1.0
                last, weighted_beta = bounds[s + 1] - 1, like
                for t in range(last, bounds[s] - 1, -1):
                    offset = (b * n_steps + t) * n_states
                    if factor == 0:
                        store_row(scaled_like, out, offset)
                        continue
                    prediction = load_row(like, predicted, offset)
                    likelihood = load_row(like, emission, offset)
                    row = multiply_rows(prediction, likelihood)
                    if t == last:
                        beta = fill_row(like, invert_weight(like, sum_weights(row)))
                    else:
                        weight_offset = _get_weight_offset(weights, index, b, t + 1)
                        beta = propagate_backward(
                            operator, get_pointer(weights, weight_offset), weighted_beta
                        )
                        if counts.size:
                            accumulate_counts(
                                operator,
                                get_pointer(weights, weight_offset),
                                row,
                                weighted_beta,
                                factor,
                                get_pointer(counts, weight_offset),
                            )
                    weighted_beta = multiply_rows(likelihood, beta)
                    if leave_out:
                        store_row(multiply_rows(prediction, beta), out, offset)
                    else:
                        _store_normalized(
                            multiply_rows(row, beta), scaled_like, factor, out, offset
                        )

    return run_kernel


@kernel(
    _INTEGERS,
    _FLAGS,
    input_array(3),
    input_array(3),
    input_array(3),
    types.boolean,
    output_array(3),
    output_array(2),
)
def normalize_table(n_states: int, semiring: int) -> Kernel[None]:
    """Normalize state weights that exclude each step's own observation.

    With `update`, they are first multiplied by its likelihood. Unless empty, `scores` (B, T)
    receives its log density under the table's weights.
    """
    scaled = semiring == SCALED

    def run_kernel(
        bounds: Integers,
        is_log_space: Booleans,
        table: Floats,
        emission: Floats,
        log_emission: Floats,
        update: bool,
        out: Floats,
        scores: Floats,
    ) -> None:
        like, scaled_like = make_row(n_states, semiring), make_row(n_states, SCALED)
        n_draws, n_steps, _ = table.shape
        for b in range(n_draws):
            for s in range(len(bounds) - 1):
                if is_log_space[b, s] == scaled:
                    continue
                for t in range(bounds[s], bounds[s + 1]):
                    offset = (b * n_steps + t) * n_states
                    prior = load_row(like, table, offset)
                    likelihood = load_row(like, emission, offset)
                    prior = multiply_rows(prior, invert_weight(like, sum_weights(prior)))
                    row = multiply_rows(
                        prior, multiply_rows(likelihood, invert_weight(like, max_entry(likelihood)))
                    )
                    if scores.size:
                        shift = max_entry(load_row(like, log_emission, offset))
                        scores[b, t] = shift + to_log(like, sum_weights(row))
                    _store_normalized(row if update else prior, scaled_like, 1.0, out, offset)

    return run_kernel


@kernel(
    input_array(3),
    _INTEGERS,
    _INTEGERS,
    _FLAGS,
    input_array(3),
    input_array(3),
    input_array(3),
    output_array(3, types.int64),
)
def sample_backward(_: type, n_states: int, semiring: int) -> Kernel[None]:
    """Turn `uniforms` (B, N, T) into N `paths` for each draw, from the posterior over paths."""
    scaled = semiring == SCALED

    def run_kernel(
        operator: TransitionOperator,
        weights: Floats,
        index: Integers,
        bounds: Integers,
        is_log_space: Booleans,
        predicted: Floats,
        emission: Floats,
        uniforms: Floats,
        paths: Integers,
    ) -> None:
        like, scaled_like = make_row(n_states, semiring), make_row(n_states, SCALED)
        n_draws, n_paths, n_steps = paths.shape
        for b in range(n_draws):
            for s in range(len(bounds) - 1):
                if is_log_space[b, s] == scaled:
                    continue
                last = bounds[s + 1] - 1
                for p in range(n_paths):
                    t, state = last + 1, 0
                    while t > bounds[s]:
                        # As in `run_viterbi`, the inner loop has no loop-carried dependency.
                        previous_state = state
                        while t > bounds[s] and previous_state == state:
                            t -= 1
                            offset = (b * n_steps + t) * n_states
                            row = multiply_rows(
                                load_row(like, predicted, offset), load_row(like, emission, offset)
                            )
                            if t < last:
                                step_weights = get_pointer(
                                    weights, _get_weight_offset(weights, index, b, t + 1)
                                )
                                row = multiply_rows(
                                    row, get_column(operator, step_weights, like, state)
                                )
                            proportions = copy_entries(to_proportions(row, scaled_like))
                            previous_state = paths[b, p, t] = sample_index(
                                proportions, n_states, uniforms[b, p, t]
                            )
                        state = previous_state

    return run_kernel


@kernel(
    *(input_array(3), input_array(3), _INTEGERS, input_array(3), _INTEGERS),
    *(output_array(3), output_array(3, types.int64), output_array(2, types.int64), output_array(2)),
)
def run_viterbi(_: type, n_states: int) -> Kernel[None]:
    """Fill `scores` (B, T, K), the best `paths` (B, T) and their `log_prob` (B, S).

    The forward sweep stores no backpointers, so that it vectorizes; backtracking recomputes the one
    predecessor that it needs at each step. `pointers` (B, T, K) is filled unless empty.
    """

    def run_kernel(
        operator: TransitionOperator,
        initial: Floats,
        weights: Floats,
        index: Integers,
        log_emission: Floats,
        bounds: Integers,
        scores: Floats,
        pointers: Integers,
        paths: Integers,
        log_prob: Floats,
    ) -> None:
        like = make_row(n_states, MAX)
        n_draws, n_steps, _ = log_emission.shape
        for b in range(n_draws):
            path = paths[b]
            for s in range(len(bounds) - 1):
                start, stop = bounds[s], bounds[s + 1]
                row = _load_initial(like, initial, b, s)
                for t in range(start, stop):
                    if t > start:
                        row = propagate_forward(
                            operator,
                            get_pointer(weights, _get_weight_offset(weights, index, b, t)),
                            row,
                        )
                    row = multiply_rows(
                        row, load_row(like, log_emission, (b * n_steps + t) * n_states)
                    )
                    store_row(row, scores, (b * n_steps + t) * n_states)
                log_prob[b, s] = max_entry(row)
                state = paths[b, stop - 1] = find_argmax(row)
                t = stop - 1
                while t > start:
                    # The state is constant in the inner loop, so its iterations are independent.
                    previous_state, column = state, like
                    for u in range(t, start, -1):
                        if u == t or len(index):
                            step_weights = get_pointer(
                                weights, _get_weight_offset(weights, index, b, u)
                            )
                            column = get_column(operator, step_weights, like, state)
                        row = load_row(like, scores, (b * n_steps + u - 1) * n_states)
                        previous_state = path[u - 1] = find_argmax(multiply_rows(row, column))
                        if previous_state != state:
                            break
                    t = u - 1
                    state = previous_state
                for t in range(start + 1, stop if pointers.size else 0):
                    step_weights = get_pointer(weights, _get_weight_offset(weights, index, b, t))
                    row = load_row(like, scores, (b * n_steps + t - 1) * n_states)
                    for j in range(n_states):
                        entering = multiply_rows(row, get_column(operator, step_weights, like, j))
                        pointers[b, t, j] = find_argmax(entering)

    return run_kernel


@kernel(input_array(2, types.int64), _INTEGERS, _INTEGERS, output_array(3), output_array(3))
def count_paths() -> Kernel[None]:
    """Mark `paths` (B, T) in `occupancy` (B, T, K), and add their transitions to dense `counts`."""

    def run_kernel(
        paths: Integers, index: Integers, bounds: Integers, occupancy: Floats, counts: Floats
    ) -> None:
        n_states = occupancy.shape[2]
        for b in range(len(paths)):
            occupancy_data = get_pointer(occupancy, b * paths.shape[1] * n_states)
            for s in range(len(bounds) - 1):
                previous = 0
                for t in range(bounds[s], bounds[s + 1]):
                    state = paths[b, t]
                    occupancy_data[t * n_states + state] = 1.0
                    if t > bounds[s]:
                        get_pointer(counts, _get_weight_offset(counts, index, b, t))[
                            previous * n_states + state
                        ] += 1.0
                    previous = state

    return run_kernel


@kernel(input_array(2), input_array(2, types.int64), _INTEGERS, output_array(1, types.int64))
def follow_pointers() -> Kernel[None]:
    """Recover the best `path` (T,) from Viterbi's two tables."""

    def run_kernel(scores: Floats, pointers: Integers, bounds: Integers, path: Integers) -> None:
        for s in range(len(bounds) - 1):
            last, state = bounds[s + 1] - 1, 0
            for k in range(scores.shape[1]):
                state = k if scores[last, k] > scores[last, state] else state
            for t in range(last, bounds[s] - 1, -1):
                path[t] = state
                state = pointers[t, state]

    return run_kernel


@kernel(
    input_array(3),
    input_array(3),
    _INTEGERS,
    _INTEGERS,
    input_array(2),
    output_array(2, types.int64),
)
def simulate_paths() -> Kernel[None]:
    """Turn `uniforms` (B, T) into `paths` of chains with dense matrices of probabilities."""

    def run_kernel(
        initial: Floats,
        weights: Floats,
        index: Integers,
        bounds: Integers,
        uniforms: Floats,
        paths: Integers,
    ) -> None:
        n_draws, n_rows, n_states = initial.shape
        for b in range(n_draws):
            for s in range(len(bounds) - 1):
                state = 0
                for t in range(bounds[s], bounds[s + 1]):
                    if t == bounds[s]:
                        distribution = get_pointer(
                            initial, (b * n_rows + min(s, n_rows - 1)) * n_states
                        )
                    else:
                        distribution = get_pointer(
                            weights, _get_weight_offset(weights, index, b, t) + state * n_states
                        )
                    state = paths[b, t] = sample_index(distribution, n_states, uniforms[b, t])

    return run_kernel
