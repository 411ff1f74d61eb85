"""One message recursion, with time split into chunks that are processed in parallel.

T is the number of steps of all sequences, K of states, C of chunks and L of steps in a chunk.
The recursion is, in any semiring,

    message[t + 1] = 1 if is_last[t] else normalize(message[t] * weights[t]) @ transition[t].

A sweep runs it through all chunks at once, in L sequential steps. Its result is exact if each chunk
starts from the message that the previous chunk ends with. `iterate_sweeps` finds those boundary
messages by fixed-point iteration, and `compute_exact_messages` by transfer matrices.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from .semirings import Semiring

# Underflow changes a product by at most 1e-307. If all scaled messages are at least
# MIN_SCALED_MESSAGE, so are the normalizers, and a message's relative error is below K * 1e-107.
MIN_SCALED_MESSAGE = 1e-100
# The relative difference up to which two scaled messages are equal to rounding error.
BOUNDARY_TOLERANCE = 2.0**-46


class Chain(NamedTuple):
    """The inputs of the recursion. In chunks, axes (L, C) replace the axis T."""

    weights: Array  # (T, K)
    transition: Array  # (K, K), or (T, K, K) with entry t leading out of step t
    is_last: Array  # (T,), True at the last step of each sequence


class Schedule(NamedTuple):
    """How time is split. It affects run time and rounding error only."""

    chunk_length: int
    max_sweeps: int
    exact_chunk_length: int
    use_transfer_matrices: bool


def choose_schedule(n_steps: int, n_states: int, n_sequences: int, max_length: int) -> Schedule:
    """Return the schedule for these sizes, from estimated costs on a data-center GPU."""
    # One step of a sweep should be about 2**19 elements, which amortizes a kernel launch.
    chunk_length = min(n_steps, max(32, min(256, n_steps * n_states >> 19)))
    # One sequential step takes about as long as 2**22 terms of log-space matrix products.
    use_transfer_matrices = n_steps * n_states**3 < max_length * 2**22
    exact_chunk_length = chunk_length if use_transfer_matrices else math.ceil(n_steps / n_sequences)
    # The iteration stops when it has cost about as much as the exact method, which is O(K) sweeps.
    return Schedule(chunk_length, 8 + n_states, exact_chunk_length, use_transfer_matrices)


@custom_vmap
def reduce_over_batch(flag: Array) -> Array:
    """Return the scalar `flag`; under `vmap`, return whether it is True for the whole batch.

    With a batched predicate, `lax.cond` would evaluate both of its branches.
    """
    return flag


@reduce_over_batch.def_vmap
def _reduce_batch_axis(size: int, is_batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return reduce_over_batch(flags.all()), False


def split_steps(values: Array, chunk_length: int, padding: float = 0) -> Array:
    """Reshape (T, ...) `values` to (L, C, ...), with `padding` after step T."""
    widths = [(0, -len(values) % chunk_length)] + [(0, 0)] * (values.ndim - 1)
    padded = jnp.pad(values, widths, constant_values=padding)
    return padded.reshape(-1, chunk_length, *values.shape[1:]).swapaxes(0, 1)


def _merge_steps(chunks: Array, n_steps: int) -> Array:
    return chunks.swapaxes(0, 1).reshape(-1, *chunks.shape[2:])[:n_steps]


def _split_chain(chain: Chain, chunk_length: int) -> Chain:
    weights, transition, is_last = chain
    if transition.ndim > 2:
        transition = split_steps(transition, chunk_length)
    # Each padding step is a separate sequence, so it has no effect on any other step.
    is_last = split_steps(is_last, chunk_length, padding=True)
    return Chain(split_steps(weights, chunk_length), transition, is_last)


def _advance_message(
    semiring: Semiring, message: Array, weights: Array, matrix: Array
) -> tuple[Array, Array]:
    """Return `normalize(message * weights) @ matrix`, and the normalizer."""
    filtered, normalizer = semiring.normalize(semiring.multiply(message, weights))
    return semiring.apply_matrix(filtered, matrix), normalizer


def _sweep_chunks(semiring: Semiring, chunks: Chain, starts: Array) -> tuple[Array, Array, Array]:
    """Run the recursion from the (..., C, K) messages `starts`.

    Return the messages after the last step, the (..., C) products of the normalizers since the last
    sequence boundary, and the (L, ..., C, K) messages at all steps.
    """

    def run_step(
        carry: tuple[Array, Array], inputs: tuple[Array, Array | None, Array]
    ) -> tuple[tuple[Array, Array], Array]:
        (message, scale), (weights, matrix, is_last) = carry, inputs
        matrix = chunks.transition if matrix is None else matrix
        advanced, normalizer = _advance_message(semiring, message, weights, matrix)
        advanced = jnp.where(is_last[:, None], semiring.one, advanced)
        scale = jnp.where(is_last, semiring.one, semiring.multiply(scale, normalizer))
        return (advanced, scale), message

    carry = starts, jnp.full(starts.shape[:-1], semiring.one)
    matrices = chunks.transition if chunks.transition.ndim > 2 else None
    (ends, scales), messages = lax.scan(run_step, carry, (chunks.weights, matrices, chunks.is_last))
    return ends, scales, messages


def iterate_sweeps(
    semiring: Semiring, chain: Chain, chunk_length: int, max_sweeps: int
) -> tuple[Array, Array]:
    """Return the (T, K) messages, and whether they are verified to be exact.

    The first sweep starts each chunk from a uniform message, and each later one from the end of the
    previous chunk. A chain that forgets its initial state within n chunks converges in n + 1
    sweeps, and every chain converges in C.
    """
    chunks = _split_chain(chain, chunk_length)

    def is_in_range(messages: Array) -> Array:
        return jnp.array(True) if semiring.is_log else messages.min() >= MIN_SCALED_MESSAGE

    def should_continue(state: tuple[Array, Array, Array, Array]) -> Array:
        sweep_count, starts, _, has_converged = state
        can_converge = reduce_over_batch(is_in_range(starts)) & (sweep_count < max_sweeps)
        return can_converge & ~reduce_over_batch(has_converged)

    def run_sweep(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        sweep_count, starts, _, _ = state
        ends, _, messages = _sweep_chunks(semiring, chunks, starts)
        ends = jnp.roll(ends, 1, axis=0)
        if semiring.is_log:
            differs = (ends < starts) | (ends > starts)  # Unlike !=, terminates on NaN.
        else:
            differs = abs(ends - starts) > BOUNDARY_TOLERANCE * ends
        return sweep_count + 1, ends, messages, ~differs.any()

    starts = jnp.full_like(chunks.weights[0], semiring.one)
    state = jnp.array(0), starts, jnp.empty_like(chunks.weights), jnp.array(False)
    _, _, messages, has_converged = lax.while_loop(should_continue, run_sweep, state)
    messages = _merge_steps(messages, len(chain.weights))
    return messages, has_converged & is_in_range(messages)


def _scan_prefixes[T](combine: Callable[[T, T], T], elements: T) -> T:
    """Return the inclusive prefix products along axis 0 (Hillis and Steele, 1986).

    Unlike `lax.associative_scan`, all levels have the same shapes and share one compiled loop body.
    """
    count = len(jax.tree.leaves(elements)[0])

    def run_level(level: Array, prefixes: T) -> T:
        source = jnp.arange(count) - (1 << level)
        earlier = jax.tree.map(lambda leaf: leaf[jnp.maximum(source, 0)], prefixes)
        combined = jax.vmap(combine)(earlier, prefixes)
        return jax.tree.map(
            lambda *pair: jax.vmap(jnp.where)(source >= 0, *pair), combined, prefixes
        )

    return lax.fori_loop(0, (count - 1).bit_length(), run_level, elements)


def compute_exact_messages(semiring: Semiring, chain: Chain, schedule: Schedule) -> Array:
    """Return the (T, K) messages of any chain, in a log-space `semiring`.

    Row i of a chunk's transfer matrix is the message at its end given state i at its start. The
    prefix products of these matrices give all boundary messages (Hassan, Särkkä and
    García-Fernández, 2021). Each row has its own scale, so that a large scale does not round it.
    """
    n_steps, n_states = chain.weights.shape
    if not schedule.use_transfer_matrices:
        return iterate_sweeps(semiring, chain, schedule.exact_chunk_length, n_steps)[0]

    def multiply_transfers(
        earlier: tuple[Array, Array], later: tuple[Array, Array]
    ) -> tuple[Array, Array]:
        (earlier_rows, earlier_scales), (later_rows, later_scales) = earlier, later
        rows, normalizers = _advance_message(semiring, earlier_rows, later_scales, later_rows)
        return rows, semiring.normalize(earlier_scales + normalizers)[0]

    chunks = _split_chain(chain, schedule.exact_chunk_length)
    n_chunks = chunks.weights.shape[1]
    identity = jnp.log(jnp.eye(n_states))[:, None].repeat(n_chunks, axis=1)
    rows, scales, _ = _sweep_chunks(semiring, chunks, identity)
    # The first element has equal rows, the message at step 0, and therefore so has every prefix.
    rows = jnp.roll(rows.swapaxes(0, 1), 1, axis=0)
    scales = jnp.roll(scales.T, 1, axis=0)
    rows, _ = _scan_prefixes(multiply_transfers, (rows, scales))
    _, _, messages = _sweep_chunks(semiring, chunks, rows[:, 0])
    return _merge_steps(messages, n_steps)


def follow_pointers(pointers: Array) -> Array:
    """Return the (T,) path with `path[t] = pointers[t, path[t + 1]]`, by pointer jumping.

    Row t of the (T, K) `pointers` maps the state at step t + `distance` to the state at step t, and
    each iteration doubles `distance`. A constant row is final. The last row must be constant, so
    there are at most log2(T) iterations, and fewer if the K paths merge.
    """

    def should_continue(state: tuple[Array, Array]) -> Array:
        pointers, _ = state
        return ~reduce_over_batch((pointers == pointers[:, :1]).all())

    def double_distance(state: tuple[Array, Array]) -> tuple[Array, Array]:
        pointers, distance = state
        later = pointers[jnp.minimum(jnp.arange(len(pointers)) + distance, len(pointers) - 1)]
        return jnp.take_along_axis(pointers, later, axis=1, mode="promise_in_bounds"), 2 * distance

    return lax.while_loop(should_continue, double_distance, (pointers, jnp.array(1)))[0][:, 0]
