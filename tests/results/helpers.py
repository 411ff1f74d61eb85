"""Small fits and reference computations that the tests of results share."""

import warnings
from functools import cache
from itertools import product

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import gammaln, logsumexp

import bayeshmm as bh
from bayeshmm.fit import get_fitted_model
from bayeshmm.inference import InferenceResult
from bayeshmm.parameters import concatenate_draws, priors
from bayeshmm.results import FittedModel
from tests import oracles

NORMAL_HMM = bh.HMM(2, bh.Normal())
TWO_COLUMN_HMM = bh.HMM(2, {"x": bh.Normal(), "n": bh.Poisson()})
KNOWN_FIT = NORMAL_HMM.with_parameters(**oracles.M)
LEFT_TO_RIGHT_FIT = NORMAL_HMM.with_parameters(
    initial=[1, 0], transition=[[0.9, 0.1], [0, 1]], mu=[0, 50], sigma=1
)
SHORT_SERIES = np.array([0.3, 2.9, np.nan, 4.1, 2.2, 1.4])
SHORT_COUNTS = np.array([0, 1, 9, 12, np.nan, 7, 1, 0])
_PRIOR_RATE = 0.4


def call_without_warnings(function, *args, **options):
    """Return `function(*args, **options)`, ignoring any `FitWarning`."""
    with warnings.catch_warnings(action="ignore", category=bh.FitWarning):
        return function(*args, **options)


def run_gibbs(hmm, data, **options):
    defaults = {"draws": 500, "tune": 100, "chains": 4, "seed": 1, "progressbar": False}
    return call_without_warnings(hmm.sample, data, method="gibbs", **defaults | options)


def build_two_draw_fit(data=SHORT_SERIES):
    """Return a posterior of two very different draws, which exposes averaging in a wrong order."""
    other = NORMAL_HMM.with_parameters(
        initial=[0.2, 0.8], transition=[[0.4, 0.6], [0.7, 0.3]], mu=[1, 3], sigma=[2, 0.7]
    )
    model, draws = get_fitted_model(KNOWN_FIT).model, [KNOWN_FIT.draws, other.draws]
    result = InferenceResult(concatenate_draws(draws), "posterior", "gibbs")
    return bh.Fit(FittedModel(model, result, model.encode_data(data)))


def iterate_oracle_inputs(fit, y):
    """Yield (initial, transition, log emission) for each draw of a Normal fit, using SciPy."""
    draws = (fit.draws[name] for name in ("initial", "transition", "mu", "sigma"))
    for initial, matrix, mu, sigma in zip(*draws, strict=True):
        yield initial, matrix, np.nan_to_num(stats.norm.logpdf(np.c_[y], mu, sigma), nan=0.0)


def enumerate_smoothed(fit, y):
    """Return the (draw, time, state) smoothed probabilities of a Normal fit, by enumeration."""
    return np.array([oracles.compute_smoothed(*inputs) for inputs in iterate_oracle_inputs(fit, y)])


def enumerate_log_likelihoods(fit, y):
    """Return the log-likelihood of each draw of a Normal fit, by enumeration."""
    return np.array([oracles.log_likelihood(*inputs) for inputs in iterate_oracle_inputs(fit, y)])


@cache
def get_series():
    return KNOWN_FIT.simulate(300, seed=3)["y"].values


@cache
def get_posterior():
    return run_gibbs(NORMAL_HMM, get_series())


def build_ragged_frames():
    """Return two sequences over the same dates, whose columns have different missing steps."""
    y = get_series()[:90]
    counts = np.random.default_rng(1).poisson(1 + 6 * (y > 2.5)).astype(float)
    frame = pd.DataFrame({"x": y, "n": counts}, pd.date_range("2020", periods=90))
    frame.iloc[5:9, 0] = frame.iloc[[7, 30], 1] = np.nan
    return [frame[:50], frame[50:].set_axis(frame.index[:40])]


def build_poisson_family(shape=2.0):
    return bh.Poisson(priors.Gamma(np.array(shape), np.array(_PRIOR_RATE)))


def build_poisson_hmm(n_states, shape=2.0, **options):
    return bh.HMM(n_states, build_poisson_family(shape), **options)


def enumerate_log_evidence(y, concentration, shape=2.0, known_states=None):
    """Return the evidence of `build_poisson_hmm`, as a sum of closed forms over all paths."""
    n_states, observed = len(concentration), ~np.isnan(y)
    paths = np.array(list(product(range(n_states), repeat=len(y))))
    for step, state in (known_states or {}).items():
        paths = paths[paths[:, step] == state]
    one_hot = np.eye(n_states)[paths]
    counts = np.einsum("pti,ptj->pij", one_hot[:, :-1], one_hot[:, 1:])
    # Dirichlet-multinomial terms.
    allowed, totals = concentration > 0, concentration.sum(axis=1)
    terms = (gammaln(concentration + counts)[:, allowed] - gammaln(concentration[allowed])).sum(1)
    terms += (gammaln(totals) - gammaln(totals + counts.sum(axis=2))).sum(axis=1) - np.log(n_states)
    # Gamma-Poisson terms.
    a, b = shape + y[observed] @ one_hot[:, observed], _PRIOR_RATE + one_hot[:, observed].sum(1)
    terms += (shape * np.log(_PRIOR_RATE) - gammaln(shape) + gammaln(a) - a * np.log(b)).sum(1)
    return logsumexp(terms[~counts[:, ~allowed].any(axis=1)]) - gammaln(y[observed] + 1).sum()
