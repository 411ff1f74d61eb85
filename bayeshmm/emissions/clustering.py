"""k-means for initialization. Importing that of SciPy takes longer than a whole small fit."""

import numpy as np

from bayeshmm import parallel
from bayeshmm.types import Floats, Integers

_LLOYD_ITERATIONS = 6


def assign_clusters(points: Floats, centers: Floats) -> Integers:
    """Return the (T,) index of the nearest center to each of the (T, F) `points`."""
    if points.shape[1] == 1:
        order = np.argsort(centers[:, 0])
        sorted_centers = centers[order, 0]
        return np.asarray(
            order[np.searchsorted((sorted_centers[1:] + sorted_centers[:-1]) / 2, points[:, 0])]
        )
    # A larger product would start BLAS threads, which compete with the optimization workers.
    batches = parallel.split_batches(len(points), centers.size)
    half_norms = (centers**2).sum(axis=1) / 2
    return np.concatenate(
        [(points[batch] @ centers.T - half_norms).argmax(axis=1) for batch in batches]
    )


def fit_cluster_centers(sample: Floats, n_clusters: int, rng: np.random.Generator) -> Floats:
    """Return the (n_clusters, F) centers after a few iterations of Lloyd's algorithm."""
    centers = _select_initial_centers(sample, n_clusters, rng)
    for _ in range(_LLOYD_ITERATIONS):
        membership = np.eye(n_clusters)[assign_clusters(sample, centers)]
        sizes = membership.sum(axis=0)[:, None]
        centers = np.where(sizes > 0, membership.T @ sample / np.maximum(sizes, 1), centers)
    return centers


def _select_initial_centers(sample: Floats, n_clusters: int, rng: np.random.Generator) -> Floats:
    """Select centers by greedy k-means++. With one candidate each, small clusters are missed."""
    norms = (sample**2).sum(axis=1)
    selected, min_distances = [], np.full(len(sample), np.inf)
    candidates = rng.integers(len(sample), size=1)
    for _ in range(n_clusters):
        distances = norms + norms[candidates, None] - 2 * sample[candidates] @ sample.T
        trial_distances = np.minimum(min_distances, np.maximum(distances, 0.0))
        best = np.argmin(trial_distances.sum(axis=1))
        selected.append(candidates[best])
        min_distances = trial_distances[best]
        cumulative = np.cumsum(min_distances)
        candidates = np.searchsorted(
            cumulative, cumulative[-1] * rng.random(2 + n_clusters.bit_length())
        )
    return sample[selected]
