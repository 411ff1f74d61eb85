"""The recursions for one set of parameters, on NumPy arrays that are validated first."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from bayeshmm.trellis import chunks, recursions, single_call
from bayeshmm.trellis.batch import (
    MAX_STATES,
    ONE_MATRIX,
    ChainArrays,
    ForwardTables,
    Trellis,
)
from bayeshmm.types import Floats, Integers, Seed
from bayeshmm.validation import (
    check_elements,
    check_memory,
    compute_bounds,
    to_float_array,
    validate_count,
    validate_probabilities,
)

_EMPTY_TABLE = np.empty((0, 0))


@dataclass(frozen=True)
class ViterbiResult:
    """The result of `viterbi`.

    Attributes
    ----------
    states : ndarray of int, shape (T,)
        The state index at each step of the most probable path.
    log_prob : float
        The log probability of the path jointly with the data.
    log_scores : ndarray, shape (T, K), or None
        The log probability of the best path that ends in state k at step t, with the data so far.
        None unless ``tables=True``.
    backpointers : ndarray of int, shape (T, K), or None
        That path's state at step t - 1, or -1 at the first step of a sequence. None unless
        ``tables=True``.
    """

    states: Integers
    log_prob: float
    log_scores: Floats | None = None
    backpointers: Integers | None = None


def _convert_arrays(
    initial: ArrayLike, transition: ArrayLike, log_emission: ArrayLike
) -> tuple[Floats, Floats, Floats]:
    """Return the arguments as contiguous float64 arrays, after checking their shapes."""
    scores = to_float_array("log_emission", log_emission)
    if scores.ndim != 2 or scores.size == 0:
        raise ValueError(f"log_emission must have shape (steps, states), got {scores.shape}")
    n_steps, n_states = scores.shape
    if n_states > MAX_STATES:
        raise ValueError(f"log_emission has {n_states} states (columns); the limit is {MAX_STATES}")
    initial_array = to_float_array("initial", initial)
    if initial_array.shape != (n_states,):
        raise ValueError(
            f"initial has shape {initial_array.shape}, but log_emission has {n_states} states"
        )
    transition_array = to_float_array("transition", transition)
    if transition_array.shape not in ((n_states, n_states), (n_steps, n_states, n_states)):
        raise ValueError(
            f"transition has shape {transition_array.shape}, but must be {(n_states, n_states)}, "
            f"or {(n_steps, n_states, n_states)} with entry t leading into step t"
        )
    return initial_array, transition_array, scores


def _build_trellis(
    initial: Floats, transition: Floats, log_emission: Floats, lengths: ArrayLike | None
) -> Trellis:
    n_steps, n_states = log_emission.shape
    index = ONE_MATRIX if transition.ndim == 2 else np.arange(n_steps)
    bounds = compute_bounds(lengths, n_steps)
    chain = ChainArrays(
        initial.reshape(1, 1, n_states),
        transition.reshape(1, -1, n_states * n_states),
        bounds,
        index,
    )
    trellis = Trellis(chain, log_emission[None])
    if not single_call.check_inputs()(chain.initial, chain.weights, trellis.log_emission):
        check_elements(
            "log_emission", log_emission, log_emission < np.inf, "finite or -inf (0 if missing)"
        )
        validate_probabilities("initial", initial)
        validate_probabilities("transition", transition)
    return trellis


def _format_step(bounds: Integers, step: int) -> str:
    sequence = np.searchsorted(bounds, step, side="right") - 1
    return f"step {step - bounds[sequence]} of sequence {sequence}"


def _build_step_formatter(trellis: Trellis) -> chunks.StepFormatter:
    return partial(_format_step, trellis.chain.bounds)


def _compute_probabilities(
    arrays: tuple[Floats, Floats, Floats], lengths: ArrayLike | None, query: int
) -> Floats:
    if lengths is None and single_call.can_marginalize(*arrays):
        table = np.empty(arrays[2].shape)
        if single_call.marginalize_sequence(len(arrays[0]))(*arrays, query, table) > -math.inf:
            return table
    trellis = _build_trellis(*arrays, lengths)
    compute_table = ForwardTables.smooth if query == single_call.SMOOTH else ForwardTables.filter
    return chunks.compute_probabilities(trellis, compute_table, _build_step_formatter(trellis))[0]


@np.errstate(all="ignore")
def _compute_logs(initial: Floats, transition: Floats) -> tuple[Floats, Floats]:
    """Return NumPy's logs, as `Trellis` uses them; compiled code could round differently."""
    return np.log(initial), np.log(transition)


def log_likelihood(
    initial: ArrayLike,
    transition: ArrayLike,
    log_emission: ArrayLike,
    lengths: ArrayLike | None = None,
) -> float:
    """Compute the log probability of the data with the forward algorithm.

    Parameters
    ----------
    initial : array_like, shape (K,)
        The distribution of the state at the first step of each sequence.
    transition : array_like, shape (K, K) or (T, K, K)
        Transition probabilities; rows are "from" and columns are "to". Entry t of a stack is the
        transition into step t.
    log_emission : array_like, shape (T, K)
        log p(y_t | state k). A missing observation is a row of zeros.
    lengths : array_like of int, shape (S,), optional
        The lengths of S independent sequences, which sum to T. The default is one sequence.

    Returns
    -------
    float
        The log-likelihood, summed over sequences. It is -inf if the data is impossible.

    Raises
    ------
    ValueError
        If the shapes disagree, a distribution does not sum to 1, or `log_emission` has NaN or +inf.

    Examples
    --------
    >>> log_emission = np.log([[0.5, 0.1], [0.5, 0.1]])
    >>> round(log_likelihood([1, 0], [[0.5, 0.5], [0, 1]], log_emission), 4)
    -1.8971
    """
    arrays = _convert_arrays(initial, transition, log_emission)
    if lengths is None and single_call.can_marginalize(*arrays):
        score: float = single_call.marginalize_sequence(len(arrays[0]))(
            *arrays, single_call.SCORE, _EMPTY_TABLE
        )
        if score > -math.inf:
            return score
    return chunks.compute_log_likelihood(_build_trellis(*arrays, lengths))


def filter(
    initial: ArrayLike,
    transition: ArrayLike,
    log_emission: ArrayLike,
    lengths: ArrayLike | None = None,
) -> Floats:
    """Compute the filtered state probabilities with the forward algorithm.

    Parameters
    ----------
    initial : array_like, shape (K,)
        The distribution of the state at the first step of each sequence.
    transition : array_like, shape (K, K) or (T, K, K)
        Transition probabilities; rows are "from" and columns are "to". Entry t of a stack is the
        transition into step t.
    log_emission : array_like, shape (T, K)
        log p(y_t | state k). A missing observation is a row of zeros.
    lengths : array_like of int, shape (S,), optional
        The lengths of S independent sequences, which sum to T. The default is one sequence.

    Returns
    -------
    ndarray, shape (T, K)
        p(state at step t | the observations of its sequence up to and including t).

    Raises
    ------
    ValueError
        If an argument is invalid, or if the data has probability zero under the model.
    """
    return _compute_probabilities(
        _convert_arrays(initial, transition, log_emission), lengths, single_call.FILTER
    )


def smooth(
    initial: ArrayLike,
    transition: ArrayLike,
    log_emission: ArrayLike,
    lengths: ArrayLike | None = None,
) -> Floats:
    """Compute the smoothed state probabilities with the forward-backward algorithm.

    Parameters
    ----------
    initial : array_like, shape (K,)
        The distribution of the state at the first step of each sequence.
    transition : array_like, shape (K, K) or (T, K, K)
        Transition probabilities; rows are "from" and columns are "to". Entry t of a stack is the
        transition into step t.
    log_emission : array_like, shape (T, K)
        log p(y_t | state k). A missing observation is a row of zeros.
    lengths : array_like of int, shape (S,), optional
        The lengths of S independent sequences, which sum to T. The default is one sequence.

    Returns
    -------
    ndarray, shape (T, K)
        p(state at step t | all observations of its sequence).

    Raises
    ------
    ValueError
        If an argument is invalid, or if the data has probability zero under the model.
    """
    return _compute_probabilities(
        _convert_arrays(initial, transition, log_emission), lengths, single_call.SMOOTH
    )


def smooth_with_counts(
    initial: ArrayLike,
    transition: ArrayLike,
    log_emission: ArrayLike,
    lengths: ArrayLike | None = None,
) -> tuple[Floats, Floats]:
    """Compute the smoothed state probabilities and the expected transition counts.

    Parameters
    ----------
    initial : array_like, shape (K,)
        The distribution of the state at the first step of each sequence.
    transition : array_like, shape (K, K) or (T, K, K)
        Transition probabilities; rows are "from" and columns are "to". Entry t of a stack is the
        transition into step t.
    log_emission : array_like, shape (T, K)
        log p(y_t | state k). A missing observation is a row of zeros.
    lengths : array_like of int, shape (S,), optional
        The lengths of S independent sequences, which sum to T. The default is one sequence.

    Returns
    -------
    smoothed : ndarray, shape (T, K)
        The result of `smooth`. It is the gradient of the log-likelihood with respect to
        `log_emission`.
    counts : ndarray, shape (K, K) or (T, K, K)
        The expected number of transitions from state i to state j, in the shape of `transition`.
        It is the gradient of the log-likelihood with respect to the logarithm of `transition`.

    Raises
    ------
    ValueError
        If an argument is invalid, or if the data has probability zero under the model.
    """
    trellis = _build_trellis(*_convert_arrays(initial, transition, log_emission), lengths)
    smoothed, counts = chunks.run_checked_forward(
        trellis, _build_step_formatter(trellis)
    ).smooth_with_counts()
    return smoothed[0], counts.reshape(np.shape(transition))


def sample_paths(
    initial: ArrayLike,
    transition: ArrayLike,
    log_emission: ArrayLike,
    lengths: ArrayLike | None = None,
    *,
    draws: int | None = None,
    seed: Seed = None,
) -> Integers:
    """Sample state paths given the data, by forward filtering and backward sampling.

    Parameters
    ----------
    initial : array_like, shape (K,)
        The distribution of the state at the first step of each sequence.
    transition : array_like, shape (K, K) or (T, K, K)
        Transition probabilities; rows are "from" and columns are "to". Entry t of a stack is the
        transition into step t.
    log_emission : array_like, shape (T, K)
        log p(y_t | state k). A missing observation is a row of zeros.
    lengths : array_like of int, shape (S,), optional
        The lengths of S independent sequences, which sum to T. The default is one sequence.
    draws : int, optional
        The number of paths. The default is one path, without a leading axis.
    seed : int, SeedSequence or Generator, optional
        The seed, as for `numpy.random.default_rng`.

    Returns
    -------
    ndarray of int, shape (T,) or (draws, T)
        The state index at each step.

    Raises
    ------
    ValueError
        If an argument is invalid, or if the data has probability zero under the model.
    MemoryError
        If the paths would not fit in the available memory.
    """
    n_paths = 1 if draws is None else validate_count("draws", draws)
    trellis = _build_trellis(*_convert_arrays(initial, transition, log_emission), lengths)
    n_numbers = 2 * n_paths * trellis.log_emission.shape[1]
    check_memory("sampling the paths", n_numbers, "use fewer draws")
    paths = chunks.sample_paths(
        trellis, n_paths, np.random.default_rng(seed), _build_step_formatter(trellis)
    )
    return paths[0, 0] if draws is None else paths[0]


def viterbi(
    initial: ArrayLike,
    transition: ArrayLike,
    log_emission: ArrayLike,
    lengths: ArrayLike | None = None,
    *,
    tables: bool = False,
) -> ViterbiResult:
    """Find the most probable state path with the Viterbi algorithm.

    Ties are broken by the lowest state index.

    Parameters
    ----------
    initial : array_like, shape (K,)
        The distribution of the state at the first step of each sequence.
    transition : array_like, shape (K, K) or (T, K, K)
        Transition probabilities; rows are "from" and columns are "to". Entry t of a stack is the
        transition into step t.
    log_emission : array_like, shape (T, K)
        log p(y_t | state k). A missing observation is a row of zeros.
    lengths : array_like of int, shape (S,), optional
        The lengths of S independent sequences, which sum to T. The default is one sequence.
    tables : bool, default False
        Whether to also return the (T, K) tables of scores and backpointers.

    Returns
    -------
    ViterbiResult
        The path, its log probability, and the tables if requested.

    Raises
    ------
    ValueError
        If an argument is invalid, or if the data has probability zero under the model.
    """
    arrays = _convert_arrays(initial, transition, log_emission)
    if lengths is None and not tables and single_call.can_decode(*arrays):
        scores, path = np.empty(arrays[2].shape), np.empty(len(arrays[2]), dtype=np.int64)
        log_prob = single_call.decode_sequence(len(arrays[0]))(
            *arrays, *_compute_logs(*arrays[:2]), scores, path
        )
        if log_prob > -math.inf:
            return ViterbiResult(path, log_prob)
    trellis = _build_trellis(*arrays, lengths)
    if not tables:
        return ViterbiResult(*chunks.decode_path(trellis, _build_step_formatter(trellis)))
    decoded = trellis.viterbi(backpointers=True)
    trellis.check_possible(decoded.log_prob, _build_step_formatter(trellis))
    log_prob = float(decoded.log_prob.sum())
    return ViterbiResult(decoded.paths[0], log_prob, decoded.log_scores[0], decoded.backpointers[0])


def backtrack(
    log_scores: ArrayLike, backpointers: ArrayLike, lengths: ArrayLike | None = None
) -> Integers:
    """Recover the most probable path from the tables of ``viterbi(..., tables=True)``.

    Parameters
    ----------
    log_scores : array_like, shape (T, K)
        The log probability of the best path that ends in state k at step t.
    backpointers : array_like of int, shape (T, K)
        That path's state at step t - 1, or -1 at the first step of a sequence.
    lengths : array_like of int, shape (S,), optional
        The lengths of the sequences. By default a sequence starts wherever `backpointers` is -1.

    Returns
    -------
    ndarray of int, shape (T,)
        The state index at each step.

    Raises
    ------
    ValueError
        If the shapes disagree, or a backpointer is not a state index.
    TypeError
        If `backpointers` is not an integer array.
    """
    scores, pointers = to_float_array("log_scores", log_scores), np.asarray(backpointers)
    if scores.ndim != 2 or scores.size == 0 or pointers.shape != scores.shape:
        raise ValueError(
            "log_scores and backpointers must both have shape (steps, states), "
            f"got {scores.shape} and {pointers.shape}"
        )
    if pointers.dtype.kind not in "iu":
        raise TypeError(f"backpointers must be integers, got {pointers.dtype}")
    n_steps, n_states = scores.shape
    if lengths is None:
        lengths = np.diff([0, *np.flatnonzero(pointers[1:, 0] == -1) + 1, n_steps])
    bounds = compute_bounds(lengths, n_steps)
    valid = (pointers >= 0) & (pointers < n_states)
    valid[bounds[:-1]] = True
    check_elements("backpointers", pointers, valid, f"a state from 0 to {n_states - 1}")
    path = np.empty(n_steps, dtype=np.int64)
    recursions.follow_pointers()(scores, np.ascontiguousarray(pointers, np.int64), bounds, path)
    return path
