"""The public functions, with the arguments and conventions of `bayeshmm.trellis`."""

from collections.abc import Callable
from functools import partial
from numbers import Integral
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from . import inference
from .chunks import Chain, Schedule
from .validation import Arguments, check_entries, is_traced, validate_arguments


class ViterbiResult(NamedTuple):
    """The most probable path.

    Attributes
    ----------
    states : (T,) int array
    log_prob : () float array
        The log probability of the path jointly with the data.
    """

    states: Array
    log_prob: Array


def _compute_log(probabilities: Array) -> Array:
    """Return float64 logarithms. The derivative at 0 or a subnormal number is 0, not infinite."""
    probabilities = probabilities.astype(jnp.float64)
    is_subnormal = abs(probabilities) < np.finfo(np.float64).smallest_normal
    # XLA's CPU back end flushes subnormal operands to 0. Their bits are multiples of 2**-1074.
    multiples = abs(lax.stop_gradient(probabilities)).view(jnp.int64)
    logs = jnp.log(jnp.where(is_subnormal, multiples, probabilities))
    return jnp.where(is_subnormal, logs - 1074 * np.log(2), logs)


def _build_chain(arguments: Arguments) -> Chain:
    """Return the log-space chain, with `initial` included in the weights of each first step."""
    initial, transition, log_emission, lengths = arguments
    n_steps = len(log_emission)
    # Without the barrier, XLA would evaluate arrays of T elements at compile time.
    lengths = lax.optimization_barrier(lengths)
    is_last = jnp.zeros(n_steps, bool).at[lengths.astype(int).cumsum() - 1].set(True)
    # Traced `lengths` cannot raise an error, so invalid ones make the results NaN.
    is_valid = (jnp.maximum(jnp.floor(lengths), 1) == lengths).all() & (lengths.sum() == n_steps)
    is_first = jnp.roll(is_last, 1)[:, None]
    log_initial = jnp.where(is_first, _compute_log(initial), 0.0)
    weights = jnp.where(is_valid, log_emission.astype(jnp.float64) + log_initial, jnp.nan)
    if transition.ndim == 3:
        transition = jnp.roll(transition, -1, axis=0)
    return Chain(weights, _compute_log(transition), is_last)


@partial(jax.jit, static_argnums=(0, 2))
def _run_compiled[T](
    function: Callable[..., T], arguments: Arguments, schedule: Schedule, *extra: Array
) -> T:
    return function(_build_chain(arguments), schedule, *extra)


def _check_log_emission(log_emission: Array) -> None:
    values = np.asarray(log_emission)
    check_entries("log_emission", values, values < np.inf, "finite or -inf (0 if missing)")


def _run_decoder[T](
    function: Callable[..., tuple[Array, T]],
    arguments: Arguments,
    schedule: Schedule,
    *extra: Array,
) -> tuple[Array, T]:
    """Return the log probability and result of `function`. If not traced, check that they exist."""
    log_prob, result = _run_compiled(function, arguments, schedule, *extra)
    if is_traced(log_prob) or np.isfinite(log_prob):
        return log_prob, result
    _check_log_emission(arguments[2])
    step = int(_run_compiled(inference.find_impossible_step, arguments, schedule))
    bounds = np.cumsum([0, *np.asarray(arguments[3], dtype=int)])
    sequence = np.searchsorted(bounds, step, side="right") - 1
    raise ValueError(
        f"the data is impossible under the model at step {step - bounds[sequence]} of sequence "
        f"{sequence}: log_emission is -inf in every state that can be reached"
    )


def log_likelihood(
    initial: ArrayLike,
    transition: ArrayLike,
    log_emission: ArrayLike,
    lengths: ArrayLike | None = None,
) -> Array:
    """Return the log probability of the data, summed over sequences.

    Its reverse-mode gradient is computed by forward-backward. The derivative with respect to a
    probability that is 0 or subnormal is defined as 0, and so is the gradient for impossible data.

    Parameters
    ----------
    initial : (K,) probabilities
        The distribution of the state at each sequence's first step.
    transition : (K, K) or (T, K, K) probabilities
        Rows are "from". Entry t of a stack is the transition into step t.
    log_emission : (T, K) array
        log p(y_t | state k). A missing step is a row of zeros.
    lengths : (S,) integers, optional
        The lengths of the independent sequences that make up the T steps. They may be traced.

    Returns
    -------
    () float64 array
        -inf if the data is impossible.
    """
    arguments, schedule = validate_arguments(initial, transition, log_emission, lengths)
    total = _run_compiled(inference.compute_log_likelihood, arguments, schedule)
    if not is_traced(total) and not float(total) < np.inf:
        _check_log_emission(arguments[2])
    return total


def filter(
    initial: ArrayLike,
    transition: ArrayLike,
    log_emission: ArrayLike,
    lengths: ArrayLike | None = None,
) -> Array:
    """Return p(state at t | steps up to t).

    Parameters
    ----------
    initial, transition, log_emission, lengths
        See `log_likelihood`.

    Returns
    -------
    (T, K) float64 array
        Impossible data raises `ValueError`; under `jit` or `vmap`, all entries are 0.
    """
    arguments, schedule = validate_arguments(initial, transition, log_emission, lengths)
    return _run_decoder(inference.compute_filtered, arguments, schedule)[1]


def smooth(
    initial: ArrayLike,
    transition: ArrayLike,
    log_emission: ArrayLike,
    lengths: ArrayLike | None = None,
) -> Array:
    """Return p(state at t | all steps).

    Parameters
    ----------
    initial, transition, log_emission, lengths
        See `log_likelihood`.

    Returns
    -------
    (T, K) float64 array
        Impossible data raises `ValueError`; under `jit` or `vmap`, all entries are 0.
    """
    arguments, schedule = validate_arguments(initial, transition, log_emission, lengths)
    return _run_decoder(inference.compute_smoothed, arguments, schedule)[1]


def smooth_with_counts(
    initial: ArrayLike,
    transition: ArrayLike,
    log_emission: ArrayLike,
    lengths: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """Return the smoothed probabilities and the expected transition counts.

    These are the gradients of the log-likelihood by `log_emission` and by log `transition`.

    Parameters
    ----------
    initial, transition, log_emission, lengths
        See `log_likelihood`.

    Returns
    -------
    smoothed : (T, K) float64 array
        See `smooth`, also for impossible data.
    counts : float64 array with the shape of `transition`
    """
    arguments, schedule = validate_arguments(initial, transition, log_emission, lengths)
    _, (smoothed, counts) = _run_decoder(inference.compute_expectations, arguments, schedule)
    return smoothed, jnp.roll(counts, 1, axis=0) if counts.ndim == 3 else counts


def viterbi(
    initial: ArrayLike,
    transition: ArrayLike,
    log_emission: ArrayLike,
    lengths: ArrayLike | None = None,
) -> ViterbiResult:
    """Return the most probable path. Ties resolve to the lowest state index.

    Parameters
    ----------
    initial, transition, log_emission, lengths
        See `log_likelihood`.

    Returns
    -------
    ViterbiResult
        Impossible data raises `ValueError`; under `jit` or `vmap`, all (T,) `states` are -1 and
        `log_prob` is -inf.
    """
    arguments, schedule = validate_arguments(initial, transition, log_emission, lengths)
    log_prob, states = _run_decoder(inference.compute_viterbi_path, arguments, schedule)
    return ViterbiResult(states, log_prob)


def sample_paths(
    initial: ArrayLike,
    transition: ArrayLike,
    log_emission: ArrayLike,
    lengths: ArrayLike | None = None,
    *,
    key: Array,
    draws: int | None = None,
) -> Array:
    """Draw state paths from their posterior distribution.

    Parameters
    ----------
    initial, transition, log_emission, lengths
        See `log_likelihood`.
    key : JAX PRNG key
    draws : int, optional
        The number of paths. It must be static under `jit`.

    Returns
    -------
    (T,) or (draws, T) int array
        Impossible data raises `ValueError`; under `jit` or `vmap`, all entries are -1.
    """
    if isinstance(draws, bool) or not isinstance(draws, Integral | None):
        raise TypeError(f"draws must be an integer, got {draws!r}")
    if draws is not None and draws < 1:
        raise ValueError(f"draws must be at least 1, got {draws}")
    arguments, schedule = validate_arguments(initial, transition, log_emission, lengths)
    keys = jax.random.split(key, draws or 1)
    _, paths = _run_decoder(inference.sample_posterior_paths, arguments, schedule, keys)
    return paths[0] if draws is None else paths
