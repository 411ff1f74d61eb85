"""`TransitionCounts`: the sufficient statistics of an observed chain, and their Dirichlet updates.

A transition is counted when its target and its whole history are observed. All other steps belong
to *incomplete segments*, which start with an observed history or with their sequence, and end as
soon as a whole history has been observed again. These segments are independent given the
parameters, so only they need the trellis, and identical ones need it only once.

K is the number of states and G of distinct incomplete segments. A missing state has the code -1.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numba import types
from numpy.typing import NDArray

from bayeshmm.emissions import StateCodes
from bayeshmm.parameters import Draws, LikelihoodStatistics, Parameter, Parameters, priors
from bayeshmm.transitions import InitialDistribution
from bayeshmm.trellis.batch import log
from bayeshmm.trellis.compiling import input_array, kernel, output_array
from bayeshmm.types import Booleans, Floats, Integers

_NO_FORBIDDEN_TRANSITIONS = np.empty(0, dtype=np.bool_)


@kernel(
    input_array(1, types.int16),
    input_array(1, types.int64),
    types.int64,
    types.int64,
    types.int64,
    output_array(1, types.int64),
    output_array(2, types.int64),
    input_array(1, types.boolean),
)
def _build_counting_kernel() -> Callable[..., int]:
    """Build a kernel that fills `counts` and `segments`, and returns the number of segments.

    `segments` needs one row for each missing step. If `forbidden` is not empty, the kernel stops at
    the first transition that it marks, and returns -1 minus the index of that step.
    """

    def count_transitions(
        codes: StateCodes,
        bounds: Integers,
        n_states: int,
        order: int,
        n_leading_steps: int,
        counts: Integers,
        segments: Integers,
        forbidden: Booleans,
    ) -> int:
        n_segments, n_histories = 0, len(counts) // n_states
        for sequence in range(len(bounds) - 1):
            start, end = bounds[sequence] + n_leading_steps - order, bounds[sequence + 1]
            while end > start and codes[end - 1] < 0:  # trailing missing steps marginalize to 1
                end -= 1
            if end <= start + order:
                continue
            if order == 1 and not len(segments) and not len(forbidden):
                # No step is missing. This loop is twice as fast as the general one.
                sources, targets = codes[start : end - 1], codes[start + 1 : end]
                for t in range(len(targets)):
                    counts[np.uint64(sources[t] * n_states + targets[t])] += 1
                continue
            history, run_length = 0, 0  # `run_length` counts consecutive observed steps
            for t in range(start, start + order):
                history = history * n_states + codes[t]
                run_length = (run_length + 1) * (codes[t] >= 0)
            segment_start = start if run_length < order else -1
            for t in range(start + order, end):
                state = codes[np.uint64(t)]
                transition = history * n_states + state
                if run_length >= order:
                    if segment_start >= 0:
                        segments[n_segments, 0], segments[n_segments, 1] = segment_start, t
                        n_segments, segment_start = n_segments + 1, -1
                    if state >= 0:
                        counts[np.uint64(transition)] += 1
                        if len(forbidden) and forbidden[transition]:
                            return int(-1 - t)
                    elif order:
                        segment_start = t - order
                # The -1 of a missing step is subtracted here exactly as it was added.
                history = transition - codes[np.uint64(t - order)] * n_histories
                run_length = run_length + 1 if state >= 0 else 0
            if segment_start >= 0:
                segments[n_segments, 0], segments[n_segments, 1] = segment_start, end
                n_segments += 1
        return n_segments

    return count_transitions


@dataclass(frozen=True, eq=False)
class TransitionCounts:
    """The counts and incomplete segments of some sequences, for chains of one order."""

    codes: StateCodes  # (T,)
    bounds: Integers  # (S + 1,)
    order: int
    n_leading_steps: int  # the steps of each sequence before its first scored transition
    transitions: Integers  # (K^order, K)
    initial: Integers  # (K,): the observed first states if they are scored, otherwise zeros
    segments: Integers  # (G, 2): the start and end of each distinct incomplete segment
    multiplicities: Floats  # (G,): how often each segment occurs

    @classmethod
    def from_codes(
        cls,
        codes: StateCodes,
        bounds: Integers,
        n_states: int,
        order: int,
        n_leading_steps: int,
        *,
        count_initial: bool = False,
    ) -> Self:
        """Count the transitions after the first `n_leading_steps` of each sequence."""
        counts = np.zeros(n_states ** (order + 1), dtype=np.int64)
        segments = np.empty((np.count_nonzero(codes < 0), 2), dtype=np.int64)
        n_segments = _build_counting_kernel()(
            codes,
            bounds,
            n_states,
            order,
            n_leading_steps,
            counts,
            segments,
            _NO_FORBIDDEN_TRANSITIONS,
        )
        initial = np.bincount(codes[bounds[:-1]] + 1, minlength=n_states + 1)[1:] * count_initial
        segments, multiplicities = _find_distinct_segments(codes, segments[:n_segments])
        counts = counts.reshape(-1, n_states)
        return cls(codes, bounds, order, n_leading_steps, counts, initial, segments, multiplicities)

    @property
    def is_complete(self) -> bool:
        """Whether the counts alone determine the likelihood."""
        return not len(self.segments)

    def get_parameter_counts(self, parameter: Parameter) -> Integers:
        """Return the counts that update `parameter`, in its shape."""
        counts = {"transition": self.transitions, InitialDistribution.parameter_name: self.initial}
        return counts[parameter.name].reshape(parameter.value.shape)

    def find_forbidden_step(self, forbidden: Booleans) -> int | None:
        """Return the first step whose counted transition the flat mask `forbidden` marks."""
        if not self.transitions.ravel()[forbidden].any():
            return None
        return -1 - _build_counting_kernel()(
            self.codes,
            self.bounds,
            self.transitions.shape[1],
            self.order,
            self.n_leading_steps,
            self.transitions.flatten(),
            np.empty((len(self.codes), 2), dtype=np.int64),
            forbidden,
        )


def concatenate_segments[T: np.generic](
    values: NDArray[T], starts: Integers, ends: Integers
) -> tuple[NDArray[T], Integers]:
    """Return the slices `values[start:end]` joined into one array, and their bounds in it."""
    bounds = np.concatenate([[0], np.cumsum(ends - starts)])
    return values[np.arange(bounds[-1]) + np.repeat(starts - bounds[:-1], ends - starts)], bounds


def _find_distinct_segments(codes: StateCodes, segments: Integers) -> tuple[Integers, Floats]:
    """Return the first of each group of identical segments, and the size of each group."""
    lengths = segments[:, 1] - segments[:, 0]
    distinct, multiplicities = [segments[:0]], [np.empty(0)]
    for length in np.unique(lengths):
        group = segments[lengths == length]
        keys = codes[group[:, :1] + np.arange(length)].view(f"V{2 * length}")
        _, first_indices, group_sizes = np.unique(keys, return_index=True, return_counts=True)
        distinct.append(group[first_indices])
        multiplicities.append(group_sizes.astype(np.float64))
    return np.concatenate(distinct), np.concatenate(multiplicities)


def compute_count_log_likelihood(probabilities: Floats, counts: Integers) -> Floats:
    """Return the (B,) sums of `counts * log(probabilities)`, in which 0 * log(0) is 0."""
    nonzero = np.flatnonzero(counts)
    return log(probabilities.reshape(len(probabilities), -1)[:, nonzero]) @ counts.ravel()[nonzero]


def compute_log_beta(concentration: Floats) -> Floats:
    """Return the log normalizer of each row's Dirichlet distribution, omitting zero entries."""
    from scipy.special import gammaln

    log_gammas = gammaln(concentration + (concentration == 0))
    return np.asarray(log_gammas.sum(axis=-1) - gammaln(concentration.sum(axis=-1)))


def compute_log_mean(log_values: Floats) -> tuple[float, float]:
    """Return `log(mean(exp(log_values)))`, and its standard error for independent values."""
    maximum = float(log_values.max())
    if maximum == -np.inf or len(log_values) == 1:
        return maximum, 0.0
    ratios = np.exp(log_values - maximum)
    return maximum + math.log(ratios.mean()), ratios.std() / ratios.mean() / math.sqrt(len(ratios))


def update_dirichlet_priors(parameters: Parameters, counts: TransitionCounts) -> Parameters:
    """Return `parameters` with `counts` added to each Dirichlet prior, and its mean as value."""
    updated = dict(parameters)
    for parameter in parameters.free:
        if isinstance(parameter.prior, priors.Dirichlet):
            posterior = priors.Dirichlet(parameter.prior.a + counts.get_parameter_counts(parameter))
            updated[parameter.name] = replace(
                parameter, prior=posterior, value=posterior.get_center()
            )
    return Parameters(updated)


def compute_dirichlet_mode(parameters: Parameters, counts: TransitionCounts) -> Draws:
    """Return the mode of each Dirichlet posterior; without priors, the relative frequencies."""
    point = parameters.get_initial_values()
    for parameter in parameters.free:
        statistics = LikelihoodStatistics(priors.Dirichlet, counts.get_parameter_counts(parameter))
        exponents = np.where(parameter.value > 0, parameter.compute_posterior(statistics)[0], 0.0)
        # A row with one allowed transition is constant, so its exponent does not matter.
        if ((exponents < 0) & (parameter.value < 1)).any():
            raise ValueError(
                f"the posterior has no mode: {parameter.name} has a concentration below 1 for an "
                "entry whose count is 0, so its density is unbounded at the boundary. Use "
                "sample() for the posterior, or a prior that has a mode"
            )
        point[parameter.name] = parameter.compute_posterior_mode(statistics, parameter.value)[None]
    return point


def compute_count_log_evidence(parameters: Parameters, counts: TransitionCounts) -> float:
    """Return the log marginal likelihood of the counts, omitting those of a stationary start."""
    total = 0.0
    for parameter in parameters.values():
        parameter_counts = counts.get_parameter_counts(parameter)
        if parameter.is_derived or not parameter_counts.any():
            continue
        if not parameter.is_free:
            total += compute_count_log_likelihood(parameter.value[None], parameter_counts)[0]
        elif isinstance(parameter.prior, priors.Dirichlet):
            has_data = parameter_counts.any(axis=-1)
            prior = np.broadcast_to(parameter.prior.a, parameter_counts.shape)[has_data]
            row_counts = parameter_counts[has_data]
            if row_counts[prior == 0].any():
                return -math.inf
            total += (compute_log_beta(prior + row_counts) - compute_log_beta(prior)).sum()
    return float(total)
