"""Likelihoods of data, state probabilities and state paths."""

import heapq
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd
import xarray as xr

from bayeshmm.data import DataLike, Sequences
from bayeshmm.model import CountScoredModel, Observations
from bayeshmm.parameters import Draws
from bayeshmm.results.fitted_model import FittedModel
from bayeshmm.results.labeling import get_sequence_names
from bayeshmm.results.query import Query, build_query
from bayeshmm.state_mapping import StateMapping, decode_labels
from bayeshmm.trellis import chunks
from bayeshmm.trellis.batch import ChainArrays, ForwardTables, ViterbiTables, log
from bayeshmm.types import Floats, Integers, Seed
from bayeshmm.validation import check_memory, validate_choice, validate_count

_PROBABILITY_KINDS: dict[str, Callable[[ForwardTables], Floats]] = {
    "smoothed": ForwardTables.smooth,
    "filtered": ForwardTables.filter,
    "predicted": lambda forward: forward.predict()[0],
}


@dataclass(frozen=True, eq=False)
class Path:
    """A sequence of hidden states, as returned by `Fit.viterbi` and `Fit.best_paths`.

    Attributes
    ----------
    log_prob : float
        The joint log probability of the path and the data.
    states : xarray.DataArray, shape (time,) or (time, process)
        The name of the state at each step.
    segments : pandas.DataFrame
        One row for each run of one state, with the columns `sequence`, `state`, `start`, `end`
        (inclusive) and `length`. A factorial or coupled model adds the column `process`.
    """

    log_prob: float
    _trellis_states: Integers = field(repr=False)
    _state_mapping: StateMapping = field(repr=False)
    _data: Sequences = field(repr=False)

    @cached_property
    def states(self) -> xr.DataArray:
        """The name of the state at each step."""
        return self._state_mapping.label_paths(self._data, self._trellis_states, ("time",))

    @cached_property
    def segments(self) -> pd.DataFrame:
        """One row for each run of one state."""
        codes = self._state_mapping.map_paths(self._trellis_states)
        if not (extra_axes := self._state_mapping.extra_axes):
            return self._find_segments(codes)
        ((dim, labels),) = extra_axes.items()
        tables = dict(zip(labels, map(self._find_segments, codes.T), strict=True))
        return pd.concat(tables, names=[dim]).reset_index(0).reset_index(drop=True)

    def _find_segments(self, codes: Integers) -> pd.DataFrame:
        data = self._data
        is_start = np.diff(codes, prepend=-1) != 0
        is_start[data.bounds[:-1]] = True
        starts = np.flatnonzero(is_start)
        lengths = np.diff(starts, append=data.n_steps)
        columns = {
            "sequence": get_sequence_names(data, starts),
            "state": decode_labels(codes[starts], self._state_mapping.states),
            "start": data.step_times[starts],
            "end": data.step_times[starts + lengths - 1],
            "length": lengths,
        }
        return pd.DataFrame(columns)


def _compute_count_score(
    model: CountScoredModel, query: Query, draws: Draws, conjugate_data: Observations | None = None
) -> float | None:
    """Return the log mean likelihood from transition counts, or None if it needs a trellis."""
    previous = None
    if query.history is not None:
        previous = query.history.query.observations, query.history.sequence_indices
    return model.compute_count_score(draws, query.observations, previous, conjugate_data)


def compute_log_likelihood(
    fitted: FittedModel,
    data: DataLike = None,
    known_states: DataLike = None,
    continues: bool = False,
) -> float:
    """Return the log-likelihood at the point estimate. See `Fit.log_likelihood`."""
    if isinstance(fitted.model, CountScoredModel):
        query = build_query(fitted, data, known_states, continues, needs_trellis=False)
        if (score := _compute_count_score(fitted.model, query, fitted.point)) is not None:
            return float(score)
    query = build_query(fitted, data, known_states, continues)
    return chunks.compute_log_likelihood(query.build_trellis(fitted.point))


def compute_log_score(
    fitted: FittedModel,
    data: DataLike = None,
    known_states: DataLike = None,
    continues: bool = False,
) -> float:
    """Return the log of the mean likelihood over draws. See `Fit.log_score`."""
    if isinstance(fitted.model, CountScoredModel):
        query = build_query(fitted, data, known_states, continues, needs_trellis=False)
        conjugate_data = fitted.observations if fitted.is_exact_posterior else None
        score = _compute_count_score(fitted.model, query, fitted.draws, conjugate_data)
        if score is not None:
            return float(score)
    query = build_query(fitted, data, known_states, continues)
    log_likelihoods = query.map_batches(
        lambda draws: query.build_trellis(draws).log_likelihood().sum(axis=1), fitted.draws
    )
    log_total = np.logaddexp.reduce(np.concatenate(list(log_likelihoods)))
    return float(log_total - math.log(fitted.n_draws))


def compute_state_probabilities(
    fitted: FittedModel,
    data: DataLike = None,
    known_states: DataLike = None,
    continues: bool = False,
    *,
    kind: str = "smoothed",
) -> xr.DataArray:
    """Return the mean state probabilities over draws. See `Fit.state_probabilities`."""
    validate_choice("kind", kind, tuple(_PROBABILITY_KINDS))
    query = build_query(fitted, data, known_states, continues)
    sequences = query.observations.data

    def sum_probabilities(draws: Draws) -> Floats:
        probabilities = chunks.compute_probabilities(
            query.build_trellis(draws), _PROBABILITY_KINDS[kind], sequences.describe_step
        )
        return np.asarray(probabilities[0] if len(probabilities) == 1 else probabilities.sum(0))

    mean = query.average_batches(sum_probabilities, fitted.draws)
    return fitted.model.state_mapping.label_probabilities(sequences, mean, kind)


def sample_state_paths(
    fitted: FittedModel,
    data: DataLike = None,
    known_states: DataLike = None,
    continues: bool = False,
    *,
    n_paths: int,
    seed: Seed = None,
) -> xr.DataArray:
    """Sample paths by forward filtering and backward sampling. See `Fit.sample_paths`."""
    query = build_query(fitted, data, known_states, continues)
    rng, sequences = np.random.default_rng(seed), query.observations.data
    n_paths = validate_count("draws", n_paths)
    check_memory(f"sampling {n_paths} paths", 2 * n_paths * sequences.n_steps, "use fewer draws")

    def sample_batch(draws: Draws, rng: np.random.Generator, paths_per_draw: int = 1) -> Integers:
        trellis = query.build_trellis(draws)
        paths = chunks.sample_paths(trellis, paths_per_draw, rng, sequences.describe_step)
        return paths.reshape(-1, sequences.n_steps)

    if fitted.n_draws == 1:  # all paths share one forward pass
        paths = sample_batch(fitted.draws, rng, n_paths)
    else:
        draws = fitted.sample_draws(n_paths, rng)
        paths = np.concatenate(list(query.map_random_batches(sample_batch, draws, rng)))
    return fitted.model.state_mapping.label_paths(sequences, paths, ("draw", "time"))


def decode_best_path(
    fitted: FittedModel,
    data: DataLike = None,
    known_states: DataLike = None,
    continues: bool = False,
) -> Path:
    """Return the most probable path at the point estimate. See `Fit.viterbi`."""
    query = build_query(fitted, data, known_states, continues)
    sequences = query.observations.data
    path, log_prob = chunks.decode_path(query.build_trellis(fitted.point), sequences.describe_step)
    return Path(log_prob, path, fitted.model.state_mapping, sequences)


def decode_best_paths(
    fitted: FittedModel,
    data: DataLike = None,
    known_states: DataLike = None,
    continues: bool = False,
    *,
    n_paths: int,
) -> list[Path]:
    """Return the `n_paths` most probable paths at the point estimate. See `Fit.best_paths`."""
    query = build_query(fitted, data, known_states, continues)
    n_paths = validate_count("n", n_paths)
    trellis, sequences = query.build_trellis(fitted.point), query.observations.data
    size = n_paths * sequences.n_steps + 5 * query.observations.trellis_size
    check_memory(f"listing {n_paths} paths", size, "request fewer paths")
    viterbi = trellis.viterbi(backpointers=True)
    trellis.check_possible(viterbi.log_prob, sequences.describe_step)
    return [
        Path(log_prob, path, fitted.model.state_mapping, sequences)
        for log_prob, path in rank_paths(trellis.chain, viterbi, n_paths)
    ]


def rank_paths(
    chain: ChainArrays, viterbi: ViterbiTables, n_paths: int
) -> list[tuple[float, Integers]]:
    """Return up to `n_paths` pairs (log probability, path) of one draw, most probable first.

    Traced backward, any path follows the backpointers except at a few deviations, and its log
    probability is that of the best path minus their costs. Every path is therefore a more
    probable one with one additional, earlier deviation, and a priority queue enumerates them.
    """
    scores, backpointers, n_states = viterbi.log_scores[0], viterbi.backpointers[0], chain.n_states
    log_matrices = log(chain.operator.to_dense(chain.weights[0], n_states))
    log_matrices = log_matrices.reshape(-1, n_states, n_states)
    nonfinal_steps = np.setdiff1d(np.arange(len(scores)), chain.bounds[1:] - 1, assume_unique=True)

    def compute_deviation_costs(path: Integers, stop: int) -> Floats:
        """Return the (stop, K) loss from another state at a step, with later steps unchanged."""
        alternatives = scores[:stop].copy()
        steps = nonfinal_steps[: np.searchsorted(nonfinal_steps, stop)]
        matrix_indices = chain.index[steps + 1] if len(chain.index) else 0
        alternatives[steps] += log_matrices[matrix_indices, :, path[steps + 1]]
        on_path = np.arange(stop), path[:stop]
        costs = alternatives[on_path][:, None] - alternatives
        costs[on_path] = np.inf
        return np.asarray(np.maximum(costs, 0.0))

    def apply_deviation(parent: Integers, step: int, state: int) -> Integers:
        path = parent.copy()
        while state >= 0 and state != parent[step]:
            path[step], state, step = state, backpointers[step, state], step - 1
        return path

    ranked, stop = [(float(viterbi.log_prob.sum()), viterbi.paths[0])], len(scores)
    # Entries are (negative log probability, index of the parent in `ranked`, step, state).
    candidates: list[tuple[float, int, int, int]] = []
    while (n_remaining := n_paths - len(ranked)) > 0:
        log_prob, path = ranked[-1]
        costs = compute_deviation_costs(path, stop).ravel()
        if n_remaining < len(costs):
            cheapest = np.argpartition(costs, n_remaining)[:n_remaining].tolist()
        else:
            cheapest = list(range(len(costs)))
        for index in cheapest:
            if costs[index] < np.inf:
                step, state = divmod(index, n_states)
                heapq.heappush(candidates, (costs[index] - log_prob, len(ranked) - 1, step, state))
        if not candidates:
            break
        loss, parent_index, stop, state = heapq.heappop(candidates)
        ranked.append((-float(loss), apply_deviation(ranked[parent_index][1], stop, state)))
    return ranked
