"""Synthetic isolated-word problems, and reference scores by path enumeration."""

import numpy as np
from scipy import stats

import bayeshmm as bh
from tests import oracles

LEFT_TO_RIGHT = bh.DirichletRows(allowed="left-to-right")
WORD_HMM = bh.HMM(3, bh.Normal(), transition=LEFT_TO_RIGHT)
STATE_MEANS = {"dip": [1, -1, 1], "fall": [2, 0, -2], "rise": [-2, 0, 2]}


def generate_words(n_per_class, seed=0, noise=1.0, max_dwell=4, state_means=STATE_MEANS):
    """Return sequences and labels, interleaved by class. Each visits three states in order."""
    rng, labels = np.random.default_rng(seed), list(state_means) * n_per_class
    means = [np.repeat(state_means[label], rng.integers(1, max_dwell + 1, 3)) for label in labels]
    return [mean + noise * rng.standard_normal(len(mean)) for mean in means], labels


def enumerate_joint_scores(point, sequence, end_in_last_state=False):
    """Return every path of a Normal model, and its log probability jointly with `sequence`."""
    density = np.nan_to_num(stats.norm.logpdf(sequence[:, None], point["mu"], point["sigma"]))
    paths, scores = oracles.enumerate_paths(point["initial"], point["transition"], density)
    return paths, np.where(end_in_last_state & (paths[:, -1] != 2), -np.inf, scores)


def select_draw(fit, index=0):
    return {name: values[index] for name, values in fit.draws.items()}
