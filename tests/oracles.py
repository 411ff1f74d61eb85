"""Reference implementations by path enumeration and finite differences."""

from itertools import product

import numpy as np
from scipy.special import logsumexp

# A series with two separated regimes, and parameters that approximately generate it.
STEPS = np.arange(80)
Z = (STEPS // 20) % 2
Y = 5 * Z + np.sin(1.7 * STEPS)
M = {"initial": [0.5, 0.5], "transition": [[0.9, 0.1], [0.2, 0.8]], "mu": [0, 5], "sigma": [1, 1]}


def enumerate_paths(initial, transition, log_emission):
    """Return every path of one sequence, (K**T, T), and its joint log probability with the data."""
    n_steps, n = np.shape(log_emission)
    paths = np.array(list(product(range(n), repeat=n_steps)))
    steps = np.arange(n_steps)
    with np.errstate(divide="ignore"):
        log_transition = np.log(np.broadcast_to(transition, (n_steps, n, n)))
        joint = np.log(initial)[paths[:, 0]]
    joint = joint + log_transition[steps[1:], paths[:, :-1], paths[:, 1:]].sum(axis=1)
    return paths, joint + np.asarray(log_emission)[steps, paths].sum(axis=1)


def log_likelihood(initial, transition, log_emission):
    return logsumexp(enumerate_paths(initial, transition, log_emission)[1])


def compute_smoothed(initial, transition, log_emission):
    paths, joint = enumerate_paths(initial, transition, log_emission)
    weights = np.exp(joint - logsumexp(joint))
    return np.einsum("p,ptk->tk", weights, np.eye(len(initial))[paths])


def compute_numerical_gradient(function, x, step=1e-6):
    """Return the central-difference gradient of a scalar function."""
    x = np.asarray(x, dtype=float)
    shifts = step * np.eye(x.size).reshape(-1, *x.shape)
    return np.reshape([(function(x + h) - function(x - h)) / (2 * step) for h in shifts], x.shape)
