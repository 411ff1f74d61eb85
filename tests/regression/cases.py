"""Small models with covariates, and reference computations of their trellis inputs."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.replace import graph_replace
from scipy.special import softmax

import bayeshmm as bh
from bayeshmm.fit import get_fitted_model
from bayeshmm.pymc_backend import evaluate_graph

# (from, to, term), for the formula "x".
TRANSITION_COEF = np.array([[[0, 0], [-2.0, 1.0]], [[-1.5, -0.8], [0, 0]]])
MU_COEF = np.array([[0.0, 1.0], [3.0, -1.0]])
SWITCHING_REGRESSION = bh.HMM(2, bh.Normal(mu="x"), transition=bh.LogitRows("x"))
TRUE_FIT = SWITCHING_REGRESSION.with_parameters(
    transition_coef=TRANSITION_COEF, mu_coef=MU_COEF, sigma=0.7
)


def compute_matrices(coef, x):
    return softmax(coef[..., 0] + coef[..., 1] * np.asarray(x)[:, None, None], axis=-1)


def compute_stationary(matrix):
    return np.linalg.matrix_power(matrix, 4096)[0]


def simulate_data(n_steps, seed=0):
    frame = pd.DataFrame({"x": np.random.default_rng(seed).normal(size=n_steps)})
    return frame.assign(y=TRUE_FIT.simulate(covariates=frame, seed=seed + 1)["y"].values)


def compute_pymc_log_densities(hmm, data, fit):
    """Return the PyMC model's log-likelihood and log prior at the estimate of `fit`."""
    model, point = hmm.to_pymc(data), get_fitted_model(fit).point
    values = {v: pt.constant(point[v.name][0]) for v in model.free_RVs}
    terms = [pm.logp(model["y"], model.rvs_to_values[model["y"]]).sum()]
    terms.append(sum(pm.logp(v, value).sum() for v, value in values.items()))
    return [float(x) for x in evaluate_graph(graph_replace(terms, values, strict=False))]
