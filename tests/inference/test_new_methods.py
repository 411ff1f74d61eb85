"""A method that is defined outside the package needs only an entry in the registry."""

from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import bayeshmm as bh
from bayeshmm.inference import METHODS, Optimizer, run_baum_welch_step
from bayeshmm.inference.em import run_em
from tests.inference.example_method import RandomWalkMetropolis
from tests.oracles import Y

MEANS, CONCENTRATION = [0.0, 2.0], 1.5
MODEL = bh.HMM(2, bh.Normal(mu=MEANS, sigma=1), transition=bh.DirichletRows(CONCENTRATION))
DATA = np.array([0.1, -0.6, 0.4, 0.2, -0.3, 0.9, 2.3, 1.4, 0.0, -0.2])


@pytest.fixture(autouse=True)
def _register_metropolis(monkeypatch):
    monkeypatch.setitem(METHODS.samplers, "metropolis", RandomWalkMetropolis())


def run_metropolis(model, data, **options):
    return model.sample(data, method="metropolis", seed=0, progressbar=False, **options)


def compute_exact_posterior_mean():
    """Average the Dirichlet posterior means of the transition matrix over all state paths."""
    log_weights, means = [], []
    for path in product(range(2), repeat=len(DATA)):
        concentration = np.full((2, 2), CONCENTRATION)
        np.add.at(concentration, (path[:-1], path[1:]), 1)
        log_emission = stats.norm.logpdf(DATA, np.take(MEANS, path)).sum()
        log_weights.append(log_emission + special.betaln(*concentration.T).sum())
        means.append(concentration / concentration.sum(axis=1, keepdims=True))
    return np.average(means, axis=0, weights=special.softmax(log_weights))


def compute_max_z_score(fit):
    """Return the largest error of a posterior mean, in Monte Carlo standard errors."""
    rows = fit.summary().loc[["transition[0, 0]", "transition[1, 1]"]]
    return (abs(rows["mean"] - np.diag(compute_exact_posterior_mean())) / rows["mcse_mean"]).max()


def test_new_sampler_matches_the_exact_posterior():
    fit = run_metropolis(MODEL, DATA, draws=4000)
    assert (fit.method, fit.converged) == ("metropolis", True)
    assert compute_max_z_score(fit) < 4
    assert 0.1 < fit.idata.sample_stats["accepted"].mean() < 0.6


@pytest.mark.filterwarnings("ignore::bayeshmm.FitWarning")
def test_sampler_without_the_jacobian_fails_the_same_check(monkeypatch):
    class MissingJacobian(RandomWalkMetropolis):
        def compute_log_density(self, objective, points):
            return objective.compute_value(objective.constrain_coordinates(points))

    monkeypatch.setitem(METHODS.samplers, "metropolis", MissingJacobian())
    assert compute_max_z_score(run_metropolis(MODEL, DATA, draws=4000)) > 4


@pytest.mark.filterwarnings("ignore::bayeshmm.FitWarning")
@pytest.mark.parametrize("start_means", [[0, 5], [5, 0]])
def test_new_sampler_gets_initialization_and_relabeling(start_means):
    model = bh.HMM(2, bh.Normal())
    start = model.with_parameters(transition=np.full((2, 2), 0.5), mu=start_means, sigma=3)
    fit = run_metropolis(model, Y, draws=5, tune=0, start_from=start)
    assert fit.search.converged
    assert_allclose(fit.params["mu"], [0, 5], atol=0.5)


def test_new_sampler_gets_the_shared_warnings():
    with pytest.warns(bh.FitWarning) as caught:
        run_metropolis(MODEL, [[0.0], [2.0], [0.5]], draws=20, tune=20)
    assert any("No transition out of" in str(warning.message) for warning in caught)


@pytest.mark.filterwarnings("ignore::bayeshmm.FitWarning")
def test_new_sampler_runs_on_an_executor():
    with ThreadPoolExecutor(2) as executor:
        fit = run_metropolis(MODEL, DATA, draws=20, tune=20, chains=3, executor=executor)
    assert fit.idata.sample_stats["accepted"].shape == (3, 20)


def test_new_sampler_rejects_options_that_it_does_not_read():
    with pytest.raises(TypeError, match="target_accept"):
        run_metropolis(MODEL, DATA, target_accept=0.9)


def test_error_for_an_unknown_method_lists_the_registered_ones():
    with pytest.raises(ValueError, match=r"nuts.*gibbs.*metropolis") as caught:
        MODEL.sample(DATA, method="slice")
    assert "exact" not in str(caught.value)


def test_new_optimizer_gets_the_multistart_search(monkeypatch):
    class UnacceleratedEM(Optimizer):
        def maximize_objective(self, objective, starts, max_iter, tolerance):
            return run_em(objective, run_baum_welch_step, starts, max_iter, tolerance)

    monkeypatch.setitem(METHODS.optimizers, "unaccelerated", UnacceleratedEM())
    model = bh.HMM(2, bh.Normal())
    fit = model.fit_map(Y, method="unaccelerated")
    assert (fit.method, fit.converged) == ("unaccelerated", True)
    assert fit.search.n_starts >= 5
    assert_allclose(fit.params["mu"], model.fit_map(Y).params["mu"], atol=1e-4)
