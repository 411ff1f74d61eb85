"""Weakly informative priors that several families share. Each is scaled to data, and has a mode."""

import numpy as np

from bayeshmm.parameters import MIN_INTERIOR_CONCENTRATION, InverseWishart, Numbers, priors
from bayeshmm.types import Floats

# Scale estimates use at most this many steps.
MAX_SCALE_SAMPLE = 100_000
# The lower quartile of |x - y| for independent standard normal x and y.
_NORMAL_DIFFERENCE_QUARTILE = 0.4506

# How an unresolved default is printed.
NORMAL_DEFAULT = "Normal, scaled to the data"
SCALE_DEFAULT = "RootInverseGamma, scaled to the data"
GAMMA_DEFAULT = "Gamma, scaled to the data"
DIRICHLET_DEFAULT = f"Dirichlet(a={MIN_INTERIOR_CONCENTRATION})"
BETA_DEFAULT = f"Beta(alpha={MIN_INTERIOR_CONCENTRATION}, beta={MIN_INTERIOR_CONCENTRATION})"


def estimate_noise_scale(y: Floats) -> float:
    """Estimate the standard deviation within a state, robustly, from consecutive differences.

    The overall standard deviation would mostly measure the distance between the states.
    """
    sample = y[:MAX_SCALE_SAMPLE]
    differences = abs(np.diff(sample[~np.isnan(sample)]))
    differences = differences[differences > 0]
    if len(differences) == 0:
        return float(np.nanstd(y) or np.nanmax(abs(y)) or 1.0)
    rank = len(differences) // 4
    return float(np.partition(differences, rank)[rank] / _NORMAL_DIFFERENCE_QUARTILE)


def build_location_prior(y: Floats) -> priors.Normal:
    """Return a prior at the mean of `y`, (n,) or (n, C), that covers its most extreme value."""
    has_missing = np.isnan(y.sum())
    mean, sd = (np.nanmean(y, 0), np.nanstd(y, 0)) if has_missing else (y.mean(0), y.std(0))
    max_deviation = np.maximum(np.fmax.reduce(y) - mean, mean - np.fmin.reduce(y))
    scale = np.where(
        max_deviation > 0, np.maximum(2 * sd, max_deviation / 2), abs(mean) + (mean == 0)
    )
    return priors.Normal(mean, scale, from_data=True)


def build_scale_prior(noise_scale: Numbers) -> priors.RootInverseGamma:
    """Return a prior worth two observations at half of `noise_scale`, which prevents collapse."""
    return priors.RootInverseGamma(np.array(1.0), np.asarray(noise_scale) ** 2 / 4, from_data=True)


def build_covariance_prior(noise_scales: Floats) -> InverseWishart:
    """Return the prior whose marginals are `build_scale_prior` of the (C,) `noise_scales`."""
    return InverseWishart(len(noise_scales) + 1.0, np.diag(noise_scales**2 / 2), from_data=True)


def build_diffuse_prior(mean: float) -> priors.Gamma:
    """Return a nearly exponential prior, which allows values far below its `mean`."""
    shape = MIN_INTERIOR_CONCENTRATION
    return priors.Gamma(np.array(shape), np.array(shape / mean), from_data=True)


def build_mean_prior(y: Floats, minimum: float = 0.0) -> priors.Gamma:
    """Return a prior for a positive mean, scaled by max(y) to allow a rare high state."""
    return build_diffuse_prior(max(y.mean(), y.max() / 2, minimum))


def build_probability_prior() -> priors.Beta:
    """Return a nearly uniform prior for a probability."""
    return priors.Beta(np.array(MIN_INTERIOR_CONCENTRATION), np.array(MIN_INTERIOR_CONCENTRATION))


def build_simplex_prior(n_categories: int) -> priors.Dirichlet:
    """Return a nearly uniform prior for a probability vector."""
    return priors.Dirichlet(np.full(n_categories, MIN_INTERIOR_CONCENTRATION))
