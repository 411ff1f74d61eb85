"""Objectives whose E step runs on partitions of the data, and merges their sufficient statistics.

`DistributedObjective` has partitions of whole sequences, which may be on other machines.
`ThreadedObjective` splits data in memory, and also splits long sequences into time segments.

A boundary between time segments is used only where it is exact. The forward recursion is run over
the steps on each side of it, once from every state. If all runs end in the same distribution, to
rounding, then more distant steps affect the boundary only through that distribution, so the
messages that cross it are known. Where the filter converges more slowly, the segments stay joined.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import NamedTuple, Protocol, cast

import numpy as np

from bayeshmm import parallel
from bayeshmm.emissions import has_sufficient_statistics, merge_statistics
from bayeshmm.inference.objective import Objective, OccupancyFunction, OccupancyReducer, Statistics
from bayeshmm.model import DeclaredModel, Observations, supports_time_segments
from bayeshmm.parameters import Draws
from bayeshmm.transitions import ExpectedCounts, merge_counts
from bayeshmm.trellis.batch import Trellis
from bayeshmm.types import Floats, Integers

# A sequence is split only if it has this many segments. A shorter one fits in the CPU cache.
_MIN_SEGMENTS = 4
# The numbers of steps on each side of a boundary in which the filter may converge, tried in order.
_WINDOWS = (32, 256)
# Those steps are run once for each state, so a segment has at least this many steps per state.
_MIN_STEPS_PER_STATE = 4096
# Log probabilities that are this close differ only by rounding.
_CONVERGENCE_TOLERANCE = 1e-12


class _PartialStatistics(NamedTuple):
    """The result of an E step on one partition, without references to its data."""

    log_likelihood: Floats  # (B,)
    counts: ExpectedCounts
    emission: object


def _run_partial_e_step(partition: Objective, draws: Draws) -> _PartialStatistics:
    log_likelihood, ((_, counts), (_, statistics)) = partition.run_e_step(draws)
    return _PartialStatistics(
        log_likelihood,
        merge_counts([cast(ExpectedCounts, counts)]),
        merge_statistics(partition.model.emission, [statistics]),
    )


def _merge_e_steps(
    model: DeclaredModel, results: Iterable[_PartialStatistics]
) -> tuple[Floats, Statistics]:
    log_likelihoods, counts, statistics = zip(*results, strict=True)
    return np.sum(log_likelihoods, axis=0), [
        (model.chain, merge_counts(counts)),
        (model.emission, merge_statistics(model.emission, statistics)),
    ]


def _has_additive_statistics(objective: Objective) -> bool:
    """Return whether the emission has sufficient statistics and all steps share one matrix."""
    model = objective.model
    if not (objective.prefers_em and has_sufficient_statistics(model.emission)):
        return False
    length = min(objective.observations.data.bounds[1], 100)
    head = objective.select_steps(np.arange(length), np.array([0, length]))
    chain_arrays = model.build_chain_arrays(objective.parameters.get_initial_values(), head.data)
    return not len(chain_arrays.index)


# Distributed data


class DataPartitions(Protocol):
    """Encoded data in partitions of whole sequences, which may be on other machines."""

    @property
    def n_steps(self) -> int:
        """The total number of steps."""

    def map_observations[R](self, function: Callable[[Observations], R]) -> Iterable[R]:
        """Call the picklable `function` where each partition is, and return the results."""


def _run_remote_e_step(
    model: DeclaredModel, draws: Draws, observations: Observations
) -> _PartialStatistics:
    return _run_partial_e_step(Objective(model, observations, model.parameters), draws)


@dataclass(frozen=True, eq=False)
class DistributedObjective(Objective):
    """An objective whose E step runs on `partitions`. `observations` is a subsample of them."""

    partitions: DataPartitions

    @property
    def n_steps(self) -> int:
        return self.partitions.n_steps

    def run_e_step(self, draws: Draws) -> tuple[Floats, Statistics]:
        results = self.partitions.map_observations(partial(_run_remote_e_step, self.model, draws))
        return _merge_e_steps(self.model, results)


def build_distributed_objective(
    subsample: Objective, partitions: DataPartitions
) -> DistributedObjective:
    """Return the objective on all the `partitions` that `subsample` was taken from."""
    if not _has_additive_statistics(subsample):
        raise ValueError(
            "EM over partitions needs one transition matrix for all steps, and families with "
            "sufficient statistics; for this model, fit the data in memory"
        )
    model, observations, parameters = subsample.model, subsample.observations, subsample.parameters
    return DistributedObjective(model, observations, parameters, partitions)


# Data in memory


class _BoundaryMessages(NamedTuple):
    """The (B, N) log messages about the state at a boundary step. Their product sums to 1."""

    forward: Floats  # its probability given the earlier steps
    backward: Floats  # the likelihood of its own and the later steps


@dataclass(frozen=True, eq=False)
class _SegmentObjective(Objective):
    """Consecutive steps, with one batch of draws' messages at either end that is a boundary.

    A segment that ends at a boundary includes that step, in order to count the transition into it.
    The step has no occupancy here, because it is the first step of the next segment.
    """

    start_messages: _BoundaryMessages | None
    end_messages: _BoundaryMessages | None

    def build_trellis(self, draws: Draws) -> Trellis:
        trellis = super().build_trellis(draws)
        chain_arrays, log_emission = trellis.chain, trellis.log_emission
        if self.end_messages:
            log_emission[:, -1] = self.end_messages.backward
        if not self.start_messages:
            return trellis
        # The first state's distribution is added to the log emission, where it cannot underflow.
        n_draws, _, n_states = log_emission.shape
        log_emission[:, 0] += self.start_messages.forward + math.log(n_states)
        initial = np.empty((n_draws, len(chain_arrays.bounds) - 1, n_states))
        initial[:], initial[:, 0] = chain_arrays.initial, 1 / n_states
        return Trellis(replace(chain_arrays, initial=initial), log_emission)

    def compute_occupancy(self, draws: Draws) -> Floats:
        return self._clear_shared_step(super().compute_occupancy(draws))

    def compute_statistics(
        self,
        draws: Draws,
        occupancy: Floats,
        transition_counts: Floats,
        rng: np.random.Generator | None = None,
    ) -> Statistics:
        occupancy = self._clear_shared_step(occupancy)
        statistics = super().compute_statistics(draws, occupancy, transition_counts, rng)
        if self.start_messages:  # the first step does not start a sequence
            (_, counts), _ = statistics
            cast(ExpectedCounts, counts).initial[:, 0] = 0.0
        return statistics

    def _clear_shared_step(self, occupancy: Floats) -> Floats:
        if self.end_messages:
            occupancy[:, -1] = 0.0
        return occupancy


def _compute_boundary_messages(
    trellis: Trellis, boundaries: Integers, window: int
) -> dict[int, _BoundaryMessages]:
    """Return the messages that converge within `window` steps, by their index in `boundaries`."""
    n_draws, _, n_states = trellis.log_emission.shape
    # One run for each boundary, side and initial state.
    run_starts = boundaries[:, None, None, None] + np.reshape([-window, 0], (2, 1, 1))
    steps = np.repeat(run_starts, n_states, axis=2) + np.arange(window + 1)
    log_emission = trellis.log_emission.take(steps, axis=1)
    log_emission[..., -1, :] = 0.0  # each run ends in a prediction
    runs = replace(
        trellis.chain,
        initial=np.tile(np.eye(n_states), (n_draws, 2 * len(boundaries), 1)),
        bounds=np.arange(0, steps.size + 1, window + 1),
    )
    forward = Trellis(runs, log_emission.reshape(n_draws, -1, n_states)).forward()
    log_likelihood = forward.log_likelihood.reshape(n_draws, len(boundaries), 2, n_states)
    with np.errstate(all="ignore"):  # an impossible run has no final distribution
        final = forward.compute_final_filter().reshape(*log_likelihood.shape, n_states)
        best = np.take_along_axis(final, log_likelihood.argmax(axis=3)[..., None, None], axis=3)
        agrees = np.isclose(final, best, rtol=0, atol=_CONVERGENCE_TOLERANCE)
        agrees |= (log_likelihood == -np.inf)[..., None]
        log_forward, log_backward = best[:, :, 0, 0], log_likelihood[:, :, 1]
        log_total = np.logaddexp.reduce(log_forward + log_backward, axis=2, keepdims=True)
    converged = agrees.all(axis=(0, 2, 3, 4)) & np.isfinite(log_total).all(axis=(0, 2))
    converged &= (log_likelihood.max(axis=3) > -np.inf).all(axis=(0, 2))
    return {
        index: _BoundaryMessages(
            log_forward[:, index], log_backward[:, index] - log_total[:, index]
        )
        for index in np.flatnonzero(converged).tolist()
    }


@dataclass(frozen=True, eq=False)
class ThreadedObjective(Objective):
    """An objective whose passes over the data run on threads."""

    sequence_boundaries: Integers  # the steps that start a partition and a sequence, and the end
    segment_boundaries: Integers  # the steps inside sequences that may start a partition
    cores: parallel.Workers
    # The encoded data of the latest partitions, by their start and stop.
    _cached_partitions: dict[tuple[int, int], Observations] = field(default_factory=dict)

    def map_partitions[R](
        self, draws: Draws, function: Callable[[Objective, int], R]
    ) -> Iterator[R]:
        messages = self._compute_messages(draws)
        edges = sorted([*self.sequence_boundaries.tolist(), *messages])
        # A partition that ends at a segment boundary includes that step.
        ends = {(start, end + (end in messages)): end for start, end in pairwise(edges)}
        for unused in self._cached_partitions.keys() - ends:
            del self._cached_partitions[unused]

        def process_partition(span: tuple[int, int]) -> R:
            start, observations = span[0], self._get_partition(*span)
            end_messages = messages.get(start), messages.get(ends[span])
            segment = _SegmentObjective(self.model, observations, self.parameters, *end_messages)
            return function(segment, start)

        return parallel.map_parallel(process_partition, list(ends), self.cores)

    def run_e_step(self, draws: Draws) -> tuple[Floats, Statistics]:
        results = self.map_partitions(draws, lambda part, _: _run_partial_e_step(part, draws))
        return _merge_e_steps(self.model, results)

    def build_occupancy_reducer(self, point: Draws) -> OccupancyReducer:
        # Smoothing again for each call is faster than storing the occupancy of all steps.
        def sum_over_partitions(function: OccupancyFunction) -> Floats:
            terms = self.map_partitions(
                point, lambda part, _: function(part.observations, part.compute_occupancy(point)[0])
            )
            return np.asarray(np.sum(list(terms), axis=0))

        return sum_over_partitions

    def check_possible(self, draws: Draws) -> None:
        minima = self.map_partitions(
            draws, lambda part, _: part.build_trellis(draws).log_likelihood().min()
        )
        if min(minima) == -np.inf:
            super().check_possible(draws)

    @cached_property
    def _boundary_windows(self) -> Observations:
        """The steps within the largest window of each segment boundary, as one sequence each."""
        steps = self.segment_boundaries[:, None] + np.arange(-_WINDOWS[-1], _WINDOWS[-1] + 1)
        return self.select_steps(steps.ravel(), np.arange(0, steps.size + 1, steps.shape[1]))

    def _compute_messages(self, draws: Draws) -> dict[int, _BoundaryMessages]:
        """Return the messages of each segment boundary that is exact under `draws`, by its step."""
        if not len(self.segment_boundaries):
            return {}
        trellis = self.model.build_trellis(draws, self._boundary_windows)
        steps, centers = self.segment_boundaries, trellis.chain.bounds[:-1] + _WINDOWS[-1]
        messages: dict[int, _BoundaryMessages] = {}
        for window in _WINDOWS:
            converged = _compute_boundary_messages(trellis, centers, window)
            messages |= {int(steps[index]): pair for index, pair in converged.items()}
            if len(converged) == len(steps):
                break
            steps, centers = np.delete(steps, list(converged)), np.delete(centers, list(converged))
        return messages

    def _get_partition(self, start: int, stop: int) -> Observations:
        if (start, stop) not in self._cached_partitions:
            bounds = self.observations.data.bounds
            inner_bounds = bounds[slice(*np.searchsorted(bounds, [start + 1, stop]))]
            bounds = np.concatenate([[start], inner_bounds, [stop]]) - start
            self._cached_partitions[start, stop] = self.select_steps(np.arange(start, stop), bounds)
        return self._cached_partitions[start, stop]


def _list_segment_boundaries(objective: Objective) -> Integers:
    """Return evenly spaced steps in each long sequence, if the model can be split in time."""
    bounds, n_states = (
        objective.observations.data.bounds,
        objective.model.state_mapping.n_trellis_states,
    )
    size = max(parallel.BATCH_CELLS // n_states, _MIN_STEPS_PER_STATE * n_states)
    boundaries = [np.empty(0, dtype=np.int64)]
    if supports_time_segments(objective.model):
        for sequence in np.flatnonzero(np.diff(bounds) >= _MIN_SEGMENTS * size):
            start, stop = bounds[sequence], bounds[sequence + 1]
            n_segments = (stop - start) // (2 * size) * 2
            boundaries.append(np.linspace(start, stop, n_segments + 1, dtype=np.int64)[1:-1])
    return np.concatenate(boundaries)


def split_across_threads(objective: Objective, cores: parallel.Workers) -> Objective:
    """Return a `ThreadedObjective` if the data is large and can be split, and else `objective`."""
    model, observations, bounds = (
        objective.model,
        objective.observations,
        objective.observations.data.bounds,
    )
    if observations.trellis_size < parallel.BATCH_CELLS:
        return objective
    first_sequences = parallel.split_sequence_batches(bounds, model.state_mapping.n_trellis_states)
    boundaries = bounds[first_sequences], _list_segment_boundaries(objective)
    if sum(map(len, boundaries)) < 3 or not _has_additive_statistics(objective):
        return objective
    return ThreadedObjective(model, observations, objective.parameters, *boundaries, cores)
