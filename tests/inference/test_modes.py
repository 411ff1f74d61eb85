"""The search, the samplers and bridge sampling can be called for one mode at a time."""

import numpy as np
import pymc as pm
from numpy.testing import assert_allclose

import bayeshmm as bh
from bayeshmm.inference import (
    METHODS,
    Objective,
    SamplerOptions,
    find_posterior_modes,
    run_bridge_sampling,
)
from bayeshmm.model_wrapper import get_declared_model

OPTIONS = SamplerOptions(method="gibbs", draws=400, tune=20, chains=4, cores=1)


def build_mirror_objective():
    """Return two states for three levels, in data that is symmetric about the middle one."""
    y = np.tile(np.repeat([-5.0, 0.0, 5.0, 0.0], 10), 3) + 0.5 * np.sin(1.7 * np.arange(120))
    hmm = bh.HMM(2, bh.Normal(mu=pm.Normal.dist(0, 10), sigma=1))
    model, observations = get_declared_model(hmm).prepare_fit([y, -y])
    return Objective(model, observations, model.parameters)


def test_search_returns_its_runs_best_first():
    runs, search = find_posterior_modes(build_mirror_objective(), np.random.default_rng(0), OPTIONS)
    assert [run.value for run in runs] == sorted((run.value for run in runs), reverse=True)
    assert runs[0].history == search.history


def test_mirror_modes_are_sampled_separately_and_have_equal_mass():
    objective, rng = build_mirror_objective(), np.random.default_rng(0)
    mode = find_posterior_modes(objective, rng, OPTIONS)[0][0].draws
    estimates = []
    for start in (mode, mode | {"mu": -mode["mu"]}):
        result = METHODS.samplers["gibbs"].sample_mode(objective, start, rng, OPTIONS)
        assert_allclose(result.draws["mu"].mean(axis=0), np.sort(start["mu"][0]), atol=0.1)
        estimates.append(run_bridge_sampling(objective, result.draws, result.n_chains, rng))
    first, second = estimates
    standard_error = np.hypot(first.standard_error, second.standard_error)
    assert abs(first.log_evidence - second.log_evidence) < 4 * standard_error
