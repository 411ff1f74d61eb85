import signal
import threading

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numba.core import event
from numpy.testing import assert_allclose
from scipy import stats

import bayeshmm as bh
from bayeshmm.pymc_backend.log_density import _compile_graph
from tests.oracles import STEPS, Y, Z

NORMAL = bh.HMM(2, bh.Normal())
METHODS = ["gibbs", "nuts"]
METHODS_WITH_SLOW_NUTS = ["gibbs", pytest.param("nuts", marks=pytest.mark.slow)]


def sample_posterior(hmm, data, method, seed=1, **options):
    return hmm.sample(data, method=method, seed=seed, progressbar=False, **options)


def compute_z_scores(fit, means, errors=0.0):
    """Return each named posterior mean's error, in Monte Carlo standard errors."""
    rows = fit.summary().loc[list(means)]
    return abs(rows["mean"] - list(means.values())) / np.hypot(rows["mcse_mean"], errors)


@pytest.mark.parametrize("method", METHODS_WITH_SLOW_NUTS)
def test_posteriordb_reference(shared_data, method):
    y = pd.read_csv(shared_data("posteriordb_hmm_example.csv"))["y"]
    reference = {
        "mu[0]": 3.0215,
        "mu[1]": 8.8273,
        "transition[0, 0]": 0.66665,
        "transition[1, 1]": 0.92687,
    }
    sd = np.array([0.2245, 0.1106, 0.10123, 0.02844])

    def fit_posterior(concentration):
        emission = bh.Normal(mu=pm.Normal.dist([3, 10], 1), sigma=1)
        return sample_posterior(
            bh.HMM(2, emission, transition=bh.DirichletRows(concentration)), y, method
        )

    fit = fit_posterior(1)
    assert fit.converged
    assert compute_z_scores(fit, reference, sd / 100).max() < 4
    assert_allclose(fit.summary().loc[list(reference), "sd"], sd, rtol=4 * np.sqrt(1 / 4000))
    assert compute_z_scores(fit_posterior(2), reference, sd / 100).max() > 4


@pytest.mark.filterwarnings("ignore::bayeshmm.FitWarning")
@pytest.mark.parametrize("method", METHODS_WITH_SLOW_NUTS)
def test_published_earthquake_posterior(shared_data, method):
    counts = pd.read_csv(shared_data("earthquakes.csv"))["count"]
    emission, rows = bh.Poisson(pm.Gamma.dist(1, 0.01)), bh.DirichletRows(1)
    fit = sample_posterior(
        bh.HMM(3, emission, transition=rows, initial="stationary"), counts, method
    )
    reference = {f"mu[{k}]": mu for k, mu in enumerate((13.20, 19.83, 29.91))}
    reference |= {f"transition[{k}, {k}]": p for k, p in enumerate((0.862, 0.817, 0.691))}
    # The published run does not give its own error; 1,000 effective draws is assumed.
    errors = fit.summary().loc[list(reference), "sd"] / np.sqrt(1000)
    assert compute_z_scores(fit, reference, errors).max() < 4


@pytest.mark.parametrize("method", METHODS_WITH_SLOW_NUTS)
def test_with_known_states_the_rows_are_dirichlet(method):
    rows = bh.DirichletRows(2, sticky=3)
    fit = sample_posterior(bh.HMM(2, bh.Normal(), transition=rows), Y, method, known_states=Z)
    exact = {
        "transition[0, 1]": stats.beta(2 + 2, 5 + 38),
        "transition[1, 0]": stats.beta(2 + 1, 5 + 38),
    }
    assert (
        compute_z_scores(fit, {name: marginal.mean() for name, marginal in exact.items()}).max() < 4
    )
    assert compute_z_scores(fit, {"transition[0, 1]": 2 / 40}).max() > 4


@pytest.mark.parametrize("method", METHODS_WITH_SLOW_NUTS)
def test_stationary_initial_distribution_informs_the_transition_matrix(method):
    """Forty one-step sequences inform the matrix only through its stationary distribution."""
    hmm = bh.HMM(2, bh.Normal(mu=[0, 50], sigma=1), initial="stationary")
    with pytest.warns(bh.FitWarning, match="No transition"):
        fit = sample_posterior(hmm, [[0.0]] * 30 + [[50.0]] * 10, method, draws=3000)
    up, down = np.meshgrid(*[(np.arange(400) + 0.5) / 400] * 2)
    weights = (up * (1 - up) * down * (1 - down)) ** 0.1 * down**30 * up**10 / (up + down) ** 40
    exact = {"transition[0, 1]": np.average(up, weights=weights)}
    assert compute_z_scores(fit, exact).max() < 4
    assert compute_z_scores(fit, {"transition[0, 1]": 0.5}).max() > 4


def test_gibbs_agrees_with_nuts():
    y = np.where(STEPS % 11, Y + 1.2 * np.random.default_rng(0).normal(size=80), np.nan)
    gibbs, nuts = (sample_posterior(NORMAL, y, method, draws=2000) for method in METHODS)
    reference = nuts.summary()
    assert compute_z_scores(gibbs, reference["mean"].to_dict(), reference["mcse_mean"]).max() < 4
    assert_allclose(gibbs.summary()["sd"], reference["sd"], rtol=0.1)


@pytest.mark.parametrize("method", METHODS)
def test_states_with_equal_means_are_aligned_by_scale(method):
    y = (1 + 3 * Z) * np.sin(1.7 * STEPS)
    fit = sample_posterior(NORMAL, y, method)
    assert fit.summary()["r_hat"].max() < 1.01
    for estimate in (fit, NORMAL.fit_ml(y), NORMAL.fit_map(y), NORMAL.fit_ml(-y)):
        assert estimate.params["sigma"][1] > 2 * estimate.params["sigma"][0]


@pytest.mark.filterwarnings("ignore::bayeshmm.FitWarning")
@pytest.mark.parametrize("method", METHODS)
def test_seed_determines_the_draws_for_any_thread_count(method):
    y = np.tile(Y, 250)
    short = {"draws": 20, "tune": 20}
    one, two = (sample_posterior(NORMAL, y, method, cores=cores, **short) for cores in (1, 2))
    assert one.idata.posterior.identical(two.idata.posterior)
    other = sample_posterior(NORMAL, y, method, seed=2, **short)
    assert not other.idata.posterior.identical(one.idata.posterior)
    assert len(np.unique(one.idata.posterior["mu"][:, -1, 0])) == 4


@pytest.mark.filterwarnings("ignore::bayeshmm.FitWarning")
def test_second_fit_to_other_data_compiles_nothing():
    sample_posterior(NORMAL, Y, "nuts", draws=20, tune=20)
    n_compiled_graphs = _compile_graph.cache_info().misses
    other_data = [1e3 * Y[:33], np.where(STEPS % 7, 1e3 * Y, np.nan)]
    with event.install_recorder("numba:compile") as compilations:
        sample_posterior(bh.HMM(2, bh.Normal()), other_data, "nuts", draws=20, tune=20)
        NORMAL.fit_ml(Y[:50], method="gradient")
    assert not compilations.buffer
    assert _compile_graph.cache_info().misses == n_compiled_graphs


def test_poor_sampling_emits_warnings_with_advice():
    with pytest.warns(bh.FitWarning) as caught:
        fit = sample_posterior(
            NORMAL, Y, "nuts", draws=60, tune=200, target_accept=0.05, max_energy_error=5
        )
    messages = " ".join(str(warning.message) for warning in caught)
    assert not fit.converged
    assert f"{int(fit.idata.sample_stats['diverging'].sum())} of 240 draws" in messages
    assert caught[0].filename == __file__
    for advice in ("R-hat is", "effective sample size", "Raise draws", "Raise target_accept"):
        assert advice in messages


def test_gibbs_error_names_the_nonconjugate_parameter():
    with pytest.raises(ValueError, match=r"sigma ~ HalfNormal.* not conjugate"):
        sample_posterior(bh.HMM(2, bh.Normal(sigma=pm.HalfNormal.dist(1))), Y, "gibbs")


@pytest.mark.slow
@pytest.mark.parametrize(("method", "length"), [("gibbs", 80), ("gibbs", 20_000), ("nuts", 80)])
def test_interrupt_keeps_the_completed_draws(method, length):
    y = np.resize(Y, length)
    with pytest.warns(bh.FitWarning):
        sample_posterior(NORMAL, y, method, draws=5, tune=5)
    timer = threading.Timer(3, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))
    timer.start()
    with pytest.warns(bh.FitWarning, match="interrupted"):
        fit = sample_posterior(NORMAL, y, method, draws=500_000, tune=100)
    assert 50 < fit.n_draws < 2_000_000
    assert_allclose(fit.params["mu"], [0, 5], atol=0.2)
