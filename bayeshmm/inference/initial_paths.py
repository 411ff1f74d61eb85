"""State paths to initialize from: by clustering the data, or by split-merge steps on a fit.

T is the number of steps, F of features and K of states. `bounds` delimits the sequences.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import NamedTuple

import numpy as np

from bayeshmm.emissions import assign_clusters, fit_cluster_centers
from bayeshmm.types import Booleans, Floats, Integers

# k-means runs on a random sample whose size is the larger of these.
_MIN_CLUSTERED_STEPS = 1000
_MIN_STEPS_PER_CLUSTER = 60
_N_WINDOWS = 4
# A state is split along a linear combination of at most this many features.
_MAX_SPLIT_FEATURES = 24

# Maps (T, F) features and `bounds` to the (T, any size) points to cluster.
type FeatureTransform = Callable[[Floats, Integers], Floats]


def standardize_features(features: Floats) -> Floats:
    """Return (T, F) `features` with mean 0 and variance 1, and 0 for missing values."""
    columns = np.array(features.T, dtype=np.float64, order="C")
    is_missing = np.isnan(columns)
    n_observed = np.maximum(len(features) - is_missing.sum(axis=1, keepdims=True), 1)
    columns[is_missing] = 0.0
    columns -= columns.sum(axis=1, keepdims=True) / n_observed
    columns[is_missing] = 0.0
    scale = np.sqrt((columns**2).sum(axis=1, keepdims=True) / n_observed)
    return np.ascontiguousarray((columns / np.where(scale > 0, scale, 1.0)).T)


def _compute_rolling_mean(features: Floats, bounds: Integers, window: int) -> Floats:
    steps, lengths = np.arange(len(features)), np.diff(bounds)
    starts = np.maximum(steps - window // 2, np.repeat(bounds[:-1], lengths))
    stops = np.minimum(steps + window // 2 + 1, np.repeat(bounds[1:], lengths))
    sums = np.zeros((len(features) + 1, features.shape[1]))
    np.cumsum(features, axis=0, out=sums[1:])
    return np.asarray((sums.take(stops, 0) - sums.take(starts, 0)) / (stops - starts)[:, None])


def _compute_rolling_dispersion(features: Floats, bounds: Integers, window: int) -> Floats:
    deviations = abs(features - _compute_rolling_mean(features, bounds, window))
    return np.sqrt(abs(_compute_rolling_mean(deviations, bounds, window)))


def _compute_rolling_variation(features: Floats, bounds: Integers, window: int) -> Floats:
    return _compute_rolling_mean(abs(features - np.roll(features, 1, axis=0)), bounds, window)


def _append_lagged_features(features: Floats, bounds: Integers, lag: int) -> Floats:
    """Add a neighboring step, which separates states that differ only in their transitions."""
    return np.hstack([features, 0.7 * np.roll(features, lag, axis=0)])


def iterate_feature_transforms(n_steps: int, n_states: int) -> Iterator[FeatureTransform]:
    """Yield five kinds of transform in an endless cycle, with varying window lengths."""
    max_window = max(4, n_steps // (4 * n_states))
    windows = np.geomspace(3, max_window, _N_WINDOWS + 1)[1:].round().astype(int)
    shortest, short, long, longest = windows
    while True:
        for mean_window, dispersion_window, lag, variation_window in (
            (5, long, -1, short),
            (shortest, shortest, 1, long),
            (long, longest, -1, shortest),
            (3, short, 1, longest),
        ):
            yield lambda features, _: features
            yield partial(_compute_rolling_mean, window=mean_window)
            yield partial(_compute_rolling_dispersion, window=dispersion_window)
            yield partial(_append_lagged_features, lag=lag)
            yield partial(_compute_rolling_variation, window=variation_window)


def cluster_points(points: Floats, n_clusters: int, rng: np.random.Generator) -> Integers:
    """Return the k-means label of each row of `points`, ascending in the first feature."""
    size = min(len(points), max(_MIN_CLUSTERED_STEPS, _MIN_STEPS_PER_CLUSTER * n_clusters))
    sample = points[rng.choice(len(points), size, replace=False)]
    # Jitter lets k-means separate repeated values.
    sample = sample + 1e-6 * (sample.std() or 1.0) * rng.standard_normal(sample.shape)
    centers = fit_cluster_centers(sample, n_clusters, rng)
    labels = assign_clusters(points, centers[np.argsort(centers[:, 0])])
    for empty in np.flatnonzero(np.bincount(labels, minlength=n_clusters) == 0):
        largest = np.flatnonzero(labels == np.argmax(np.bincount(labels)))
        labels[rng.choice(largest, len(largest) // 2, replace=False)] = empty
    return np.asarray(labels)


def label_final_steps(bounds: Integers, n_states: int) -> Integers:
    """Return (T,) known states that end each sequence in the last state, and are -1 elsewhere."""
    known_states = np.full(bounds[-1], -1)
    known_states[bounds[1:] - 1] = n_states - 1
    return known_states


def build_segmented_path(
    bounds: Integers, n_states: int, rng: np.random.Generator | None
) -> Integers:
    """Return a left-to-right path, with segments of random lengths, or without `rng` equal ones."""
    lengths = np.diff(bounds)
    offsets = np.arange(bounds[-1]) - np.repeat(bounds[:-1], lengths)
    if rng is None:
        boundaries = np.arange(1, n_states) / n_states
    else:
        boundaries = np.cumsum(rng.dirichlet(np.full(n_states, 2.0)))[:-1]
    path = np.searchsorted(boundaries, (offsets + 0.5) / np.repeat(lengths, lengths))
    return np.asarray(np.minimum(path, offsets))


class _Split(NamedTuple):
    """A division of the steps of one state in two."""

    gain: float  # a heuristic for the gain in log-likelihood
    mask: Booleans  # the steps that go to the new state


def _split_by_autocorrelation(features: Floats) -> _Split:
    """Split along the most autocorrelated direction, which two persistent states would produce."""
    features = np.hstack([features, standardize_features(abs(features))])
    n_steps, n_features = features.shape
    autocovariance = features[1:].T @ features[:-1]
    projection = features @ np.linalg.eigh(autocovariance + autocovariance.T)[1][:, -1]
    correlation = projection[1:] @ projection[:-1] / (projection @ projection + 1e-12)
    correlation -= np.sqrt(2 * n_features / n_steps)  # what the best direction reaches by chance
    window = 1 if correlation > 0.6 else 5
    smoothed = _compute_rolling_mean(projection[:, None], np.array([0, n_steps]), window)[:, 0]
    return _Split(-n_steps * np.log1p(-(np.clip(correlation, 0, 0.99) ** 2)), smoothed > 0)


def _split_by_variance(features: Floats) -> _Split:
    """Split at the mean of the first principal component."""
    projection = features @ np.linalg.eigh(features.T @ features)[1][:, -1]
    mask = projection > 0
    if mask.all() or not mask.any():
        return _Split(0.0, mask)
    within = mask.mean() * projection[mask].var() + (1 - mask.mean()) * projection[~mask].var()
    return _Split(len(features) * max(-np.log(within / projection.var() + 0.01) - 0.9, 0.01), mask)


def _propose_split(features: Floats, split_function: Callable[[Floats], _Split]) -> _Split:
    """Apply `split_function` to the standardized features of one state that vary most."""
    if len(features) < 4:
        return _Split(0.0, np.zeros(len(features), dtype=np.bool_))
    columns = np.argsort(-features.var(axis=0), kind="stable")[:_MAX_SPLIT_FEATURES]
    return split_function(standardize_features(features[:, columns]))


def iterate_split_merge_paths(
    features: Floats, probabilities: Floats, log_emission: Floats, rng: np.random.Generator
) -> Iterator[Integers]:
    """Yield endless paths that merge a redundant state into another, and use it to split a third.

    `probabilities` and `log_emission` are the (T, K) arrays of the fit to improve. Later paths
    choose the states with more noise.
    """
    n_states, path = probabilities.shape[1], probabilities.argmax(axis=1)
    relative_density = np.maximum(log_emission - log_emission.max(axis=1, keepdims=True), -1e3)
    cross_fit = probabilities.T @ relative_density
    # The log-likelihood lost if the steps of state i had the emission of state j.
    merge_losses = np.maximum(np.diag(cross_fit)[:, None] - cross_fit, 0.0)
    np.fill_diagonal(merge_losses, np.inf)
    state_steps = [np.flatnonzero(path == state) for state in range(n_states)]
    autocorrelation_splits, variance_splits = (
        [_propose_split(features[steps], split_function) for steps in state_steps]
        for split_function in (_split_by_autocorrelation, _split_by_variance)
    )
    for index in count():
        splits = variance_splits if index % 3 == 2 else autocorrelation_splits
        noise = np.exp(min(index // 3, 2) * 0.5 * rng.standard_normal((2, n_states)))
        merge_order = np.argsort((merge_losses.min(axis=1) + 1) * noise[0])
        split_order = np.argsort(-(np.array([split.gain for split in splits]) + 1) * noise[1])
        new_path, used = path.copy(), set()
        for _ in range(max(1, n_states // (8, 24, 12)[index % 3])):
            source = next(state for state in merge_order if state not in used)
            target = int(np.argmin(merge_losses[source]))
            used |= {source, target}
            divided = next(state for state in split_order if state not in used or state == target)
            used.add(divided)
            new_path[state_steps[source]] = target
            new_path[state_steps[divided][splits[divided].mask]] = source
        yield new_path
