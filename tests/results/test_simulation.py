"""Simulation, and prior and posterior predictive replicates."""

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import bayeshmm as bh
from bayeshmm.model_wrapper import get_declared_model
from tests import oracles
from tests.results.helpers import (
    KNOWN_FIT,
    SHORT_SERIES,
    TWO_COLUMN_HMM,
    build_ragged_frames,
    build_two_draw_fit,
    enumerate_smoothed,
    get_posterior,
    get_series,
    run_gibbs,
)


def test_simulated_sequences_follow_the_model_and_are_independent():
    n = 20_000
    simulated = KNOWN_FIT.simulate([3, 2], draws=n, seed=1)
    log_joint = oracles.enumerate_paths([0.5, 0.5], oracles.M["transition"], np.zeros((3, 2)))[1]
    states = simulated["states"].values
    counts = np.bincount(states[:, :3] @ [4, 2, 1])
    assert stats.chisquare(counts, n * np.exp(log_joint)).pvalue > 0.001
    assert abs(np.corrcoef(states[:, 2], states[:, 3])[0, 1]) < 4 / n**0.5
    assert stats.kstest((simulated["y"].values - 5 * states).ravel(), "norm").pvalue > 0.001


@pytest.mark.parametrize("condition", ["parameters", "states", "others"])
def test_replicates_have_the_enumerated_means(condition):
    fit, n, expected = build_two_draw_fit(), 20_000, []
    for t in np.flatnonzero(~np.isnan(SHORT_SERIES)):
        y = SHORT_SERIES.copy()
        y[{"parameters": slice(None), "states": [], "others": t}[condition]] = np.nan
        expected.append(np.vecdot(enumerate_smoothed(fit, y)[:, t], fit.draws["mu"]).mean())
    tree = fit.sample_predictive(given=condition, draws=n, seed=1)
    replicates = tree.posterior_predictive["y"][0]
    assert (abs(replicates.mean("draw") - expected) < 4 * replicates.std("draw") / n**0.5).all()


def test_predictive_groups_hold_exactly_the_observed_steps_of_each_column():
    data = build_ragged_frames()
    tree = run_gibbs(TWO_COLUMN_HMM, data, draws=50).sample_predictive(given="others")
    for name in ("x", "n"):
        column = pd.concat(data)[name].dropna()
        assert_array_equal(tree.observed_data[name], column)
        assert_array_equal(tree.observed_data[f"{name}_time"], column.index)
        for group in ("posterior_predictive", "log_likelihood"):
            assert tree[group][name].shape == (4, 50, len(column))
            assert np.isfinite(tree[group][name]).all()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_arviz_plots_accept_the_predictive_groups():
    fit = run_gibbs(TWO_COLUMN_HMM, build_ragged_frames(), draws=50)
    tree = fit.sample_predictive(given="others", seed=1)
    prior = TWO_COLUMN_HMM.sample_prior_predictive(build_ragged_frames(), draws=60, seed=1)
    binary_fit = run_gibbs(bh.HMM(2, bh.Categorical()), get_series()[:80] > 2, draws=50)
    binary = binary_fit.sample_predictive()
    names = ("ppc_dist", "ppc_dist_pit", "ppc_interval", "ppc_pit", "ppc_tstat", "loo_pit")
    plots = [getattr(az, f"plot_{name}")(tree) for name in (*names, "loo_interval")]
    plots += [
        az.plot_ppc_rootogram(tree, var_names=["n"]),
        az.plot_ppc_tstat(tree, var_names=["x"], t_stat=bh.run_length(tree, var_name="x")),
        az.plot_ppc_dist(prior, group="prior_predictive"),
        az.plot_ppc_pava(binary),
        az.plot_ppc_pava_residuals(binary, x_var=binary.observed_data["step"].values),
    ]
    assert all(any(ax.has_data() for ax in plot.viz["figure"].item().axes) for plot in plots)
    plt.close("all")


def test_prior_predictive_follows_the_priors():
    hmm = bh.HMM(2, bh.Normal(sigma=1), initial="stationary")
    tree = hmm.sample_prior_predictive(SHORT_SERIES, draws=4000, seed=1)
    prior = get_declared_model(hmm.resolve(SHORT_SERIES)).parameters["mu"].prior
    marginal = stats.norm(prior.mu, np.hypot(prior.sigma, 1))
    assert stats.kstest(tree.prior_predictive["y"].values[0, :, 0], marginal.cdf).pvalue > 0.001
    matrices, initial = (tree.prior[name].values[0] for name in ("transition", "initial"))
    assert stats.kstest(matrices[:, 0, 0], stats.beta(1.1, 1.1).cdf).pvalue > 0.001
    assert_allclose(np.einsum("bi,bij->bj", initial, matrices), initial)


def test_loo_pit_is_uniform_only_for_the_true_model():
    def compute_p_value(fit):
        pit = az.loo_pit(fit.sample_predictive(given="others", seed=1))["y"]
        return stats.kstest(pit, "uniform").pvalue

    assert compute_p_value(get_posterior()) > 0.01
    overdispersed = run_gibbs(bh.HMM(2, bh.Normal(sigma=3)), get_series(), draws=200)
    assert compute_p_value(overdispersed) < 0.001
