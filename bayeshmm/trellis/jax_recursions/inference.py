"""Forward-backward, Viterbi and path sampling on log weights, without input validation.

Forward-backward first runs on scaled probabilities (Rabiner, 1989). If that result is not verified
to be exact, it runs again in log space.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .chunks import (
    Chain,
    Schedule,
    compute_exact_messages,
    follow_pointers,
    iterate_sweeps,
    reduce_over_batch,
    split_steps,
)
from .semirings import LOG, MAX_PLUS, SCALED, UNNORMALIZED_LOG, Semiring, subtract_logs

# Above this K, transition counts are a batch of matrix products, one for each chunk of steps. A
# single (K, T) x (T, K) product would have little parallelism.
MAX_FUSED_COUNT_STATES = 8
COUNT_CHUNK_LENGTH = 512
# The number of Gumbel variates that are in memory at once, unless one path needs more.
MAX_NOISE_SIZE = 2**24


class Messages(NamedTuple):
    """The results of the forward pass and, if requested, the backward pass, in one semiring."""

    predicted: Array  # (T, K); 1 at the first step of a sequence
    filtered: Array  # (T, K)
    backward: Array | None  # (T, K)


@jax.custom_jvp
def _reject_derivatives(chain: Chain) -> Chain:
    return chain


@_reject_derivatives.defjvp
def _raise_derivative_error(primals: tuple[Chain], tangents: tuple[Chain]) -> NoReturn:
    raise NotImplementedError(
        "filter, smooth, smooth_with_counts and the gradient of log_likelihood are not "
        "differentiable; apply jax.lax.stop_gradient to their inputs to treat them as constants"
    )


def _shift_weights(chain: Chain) -> tuple[Chain, Array]:
    """Return `chain` with a maximum log weight of 0 at each step, and the (T,) shifts."""
    shifts = chain.weights.max(axis=1)
    return chain._replace(weights=subtract_logs(chain.weights, shifts[:, None])), shifts


def _reverse_chain(chain: Chain) -> Chain:
    """Return the chain whose messages are the backward messages of `chain`, in reverse order."""
    weights, transition, is_last = chain
    if transition.ndim > 2:
        transition = jnp.roll(transition, 1, axis=0)[::-1]
    return Chain(weights[::-1], transition.mT, jnp.roll(is_last, 1)[::-1])


def _run_forward_backward[T](
    chain: Chain,
    schedule: Schedule,
    summarize: Callable[[Semiring, Chain, Messages], T],
    *,
    needs_backward: bool = False,
) -> tuple[Array, T]:
    """Return the log-likelihood, and the arrays that `summarize` computes from exact messages.

    These arrays are 0 if the log-likelihood is -inf, and NaN if it is NaN.
    """
    chain = _reject_derivatives(chain)
    shifted, shifts = _shift_weights(chain)

    def run_log_space() -> tuple[Array, T]:
        predicted = compute_exact_messages(LOG, shifted, schedule)
        filtered, normalizers = LOG.normalize(predicted + shifted.weights)
        backward = None
        if needs_backward:
            # The forward normalizers keep the messages of probable states near 0. The messages' own
            # normalizers can be dominated by unreachable states, which would round all others.
            weights = subtract_logs(shifted.weights, normalizers[:, None])
            reverse = _reverse_chain(chain._replace(weights=weights))
            backward = compute_exact_messages(UNNORMALIZED_LOG, reverse, schedule)[::-1]
        total = (normalizers + shifts).sum()
        fill = jnp.where(total == -jnp.inf, 0.0, jnp.nan)
        summary = summarize(LOG, shifted, Messages(predicted, filtered, backward))
        return total, jax.tree.map(lambda leaf: jnp.where(jnp.isfinite(total), leaf, fill), summary)

    scaled = Chain(jnp.exp(shifted.weights), jnp.exp(chain.transition), chain.is_last)
    directions = [scaled, _reverse_chain(scaled)] if needs_backward else [scaled]
    # Batching the two directions halves the number of sequential steps.
    messages, is_exact = jax.vmap(
        lambda direction: iterate_sweeps(
            SCALED, direction, schedule.chunk_length, schedule.max_sweeps
        )
    )(jax.tree.map(lambda *leaves: jnp.stack(leaves), *directions))
    total = (jnp.log(SCALED.normalize(messages[0] * scaled.weights)[1]) + shifts).sum()

    def summarize_scaled() -> tuple[Array, T]:
        filtered, _ = SCALED.normalize(messages[0] * scaled.weights)
        backward = messages[1, ::-1] if needs_backward else None
        return total, summarize(SCALED, scaled, Messages(messages[0], filtered, backward))

    is_exact = reduce_over_batch(is_exact.all() & jnp.isfinite(total))
    return lax.cond(is_exact, summarize_scaled, run_log_space)


def find_impossible_step(chain: Chain, schedule: Schedule) -> Array:
    """Return the index of the first step at which every path has probability 0."""
    scores = compute_exact_messages(MAX_PLUS, chain, schedule) + chain.weights
    return jnp.argmax(scores.max(axis=1) == -jnp.inf)


def _combine_messages(semiring: Semiring, messages: Messages) -> Array:
    return semiring.normalize(semiring.multiply(messages.filtered, messages.backward))[0]


def _summarize_expectations(
    semiring: Semiring, chain: Chain, messages: Messages
) -> tuple[Array, Array]:
    """Return the smoothed probabilities and the expected transition counts."""
    smoothed = _combine_messages(semiring, messages)
    ratios = jnp.roll(semiring.divide(smoothed, messages.predicted), -1, axis=0)
    ratios = jnp.where(chain.is_last[:, None], semiring.from_log(-jnp.inf), ratios)
    n_states = smoothed.shape[1]
    if chain.transition.ndim == 2 and not semiring.is_log and n_states > MAX_FUSED_COUNT_STATES:
        left, right = (
            split_steps(factor, COUNT_CHUNK_LENGTH) for factor in (messages.filtered, ratios)
        )
        counts = chain.transition * jnp.einsum("lci,lcj->cij", left, right).sum(axis=0)
    else:
        pairs = semiring.multiply(messages.filtered[:, :, None], ratios[:, None, :])
        counts = semiring.to_probability(semiring.multiply(pairs, chain.transition))
        counts = counts.sum(axis=0) if chain.transition.ndim == 2 else counts
    return semiring.to_probability(smoothed), counts


def compute_filtered(chain: Chain, schedule: Schedule) -> tuple[Array, Array]:
    """Return the log-likelihood and the (T, K) filtered probabilities."""

    def summarize(semiring: Semiring, _: Chain, messages: Messages) -> Array:
        # A log normalizer of large magnitude is rounded, so the first normalization is inexact.
        return semiring.to_probability(semiring.normalize(messages.filtered)[0])

    return _run_forward_backward(chain, schedule, summarize)


def compute_smoothed(chain: Chain, schedule: Schedule) -> tuple[Array, Array]:
    """Return the log-likelihood and the (T, K) smoothed probabilities."""

    def summarize(semiring: Semiring, _: Chain, messages: Messages) -> Array:
        return semiring.to_probability(_combine_messages(semiring, messages))

    return _run_forward_backward(chain, schedule, summarize, needs_backward=True)


def compute_expectations(chain: Chain, schedule: Schedule) -> tuple[Array, tuple[Array, Array]]:
    """Return the log-likelihood, and its gradients by `chain.weights` and `chain.transition`."""
    return _run_forward_backward(chain, schedule, _summarize_expectations, needs_backward=True)


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def compute_log_likelihood(chain: Chain, schedule: Schedule) -> Array:
    """Return the log-likelihood. Its gradient is computed by forward-backward."""
    return _run_forward_backward(chain, schedule, lambda *_: None)[0]


def _scale_expectations(
    _: Schedule, expectations: tuple[Array, Array], cotangent: Array
) -> tuple[Chain]:
    smoothed, counts = expectations
    return (Chain(cotangent * smoothed, cotangent * counts, None),)


compute_log_likelihood.defvjp(compute_expectations, _scale_expectations)


def _backtrack_scores(chain: Chain, scores: Array) -> Array:
    """Return the path that maximizes `scores[t, i] + transition[i, path[t + 1]]` at each step."""
    n_states = scores.shape[1]

    # A loop, because XLA stores all (T, K, K) candidates of an `argmax` over many states.
    def compare_state(state: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        best_scores, pointers = best
        log_transition = jnp.where(chain.is_last[:, None], 0.0, chain.transition[..., state, :])
        candidates = scores[:, state, None] + log_transition
        is_better = candidates > best_scores  # Strict, so ties resolve to the lowest state index.
        pointers = jnp.where(is_better, jnp.asarray(state, pointers.dtype), pointers)
        return jnp.where(is_better, candidates, best_scores), pointers

    best = jnp.full_like(scores, -jnp.inf), jnp.zeros_like(scores, np.min_scalar_type(n_states - 1))
    _, pointers = lax.fori_loop(0, n_states, compare_state, best, unroll=16)
    return follow_pointers(pointers).astype(int)


def compute_viterbi_path(chain: Chain, schedule: Schedule) -> tuple[Array, Array]:
    """Return the log probability of the most probable path, and the (T,) path (Viterbi, 1967)."""
    constant = lax.stop_gradient(chain)
    shifted, _ = _shift_weights(constant)
    messages, is_exact = iterate_sweeps(
        MAX_PLUS, shifted, schedule.chunk_length, schedule.max_sweeps
    )
    run_exact = partial(compute_exact_messages, MAX_PLUS, shifted, schedule)
    predicted = lax.cond(reduce_over_batch(is_exact), lambda: messages, run_exact)
    scores = predicted + shifted.weights
    path = _backtrack_scores(constant, scores)
    steps = jnp.arange(len(path))
    index = (steps, path, jnp.roll(path, -1))[-chain.transition.ndim :]
    terms = chain.weights[steps, path] + jnp.where(chain.is_last, 0.0, chain.transition[index])
    log_prob = jnp.where(jnp.isnan(scores).any(), jnp.nan, terms.sum())
    return log_prob, jnp.where(jnp.isfinite(log_prob), path, -1)


def sample_posterior_paths(chain: Chain, schedule: Schedule, keys: Array) -> tuple[Array, Array]:
    """Return the log-likelihood, and one (T,) posterior path for each of the PRNG `keys`.

    This is forward filtering, backward sampling. By the Gumbel-max trick, the backward pass is
    Viterbi's backtracking on log filtered probabilities plus Gumbel noise.
    """
    chain = lax.stop_gradient(chain)
    total, log_filtered = _run_forward_backward(
        chain, schedule, lambda semiring, _, messages: semiring.to_log(messages.filtered)
    )

    def sample_path(key: Array) -> Array:
        noise = jax.random.gumbel(key, log_filtered.shape)
        return _backtrack_scores(chain, log_filtered + noise)

    batch_size = max(1, min(len(keys), MAX_NOISE_SIZE // log_filtered.size))
    paths = lax.map(sample_path, keys, batch_size=batch_size)
    return total, jnp.where(jnp.isfinite(total), paths, -1)
