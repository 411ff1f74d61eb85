import warnings

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

import bayeshmm as bh
from tests.plots.artists import find_by_label, get_bar_heights, get_stack_heights

SYMBOLS = list(np.random.default_rng(0).choice(["a", "b"], 120))


@pytest.mark.parametrize("order", [1, 2])
def test_plots_accept_a_markov_chain(order):
    fit, codes = bh.MarkovChain(order=order).fit_map(SYMBOLS), np.equal(SYMBOLS, "b").astype(int)
    for ax in bh.plot_states(fit):
        assert_allclose(get_stack_heights(ax), np.eye(2)[codes], atol=1e-12)
    bars = get_bar_heights(bh.plot_emissions(fit))
    assert_allclose(bars, np.diag(np.bincount(codes) / 120), atol=1e-12)
    assert_allclose(bh.plot_transition(fit).images[0].get_array(), fit.predictive_transition())
    assert_allclose(
        get_stack_heights(bh.plot_forecast(fit)[1])[-10:], fit.forecast().state_probabilities
    )
    path = find_by_label(bh.plot_trellis(fit).lines, "best path").get_ydata()[1::3]
    assert_allclose(path % 2, codes[:10])  # the last state of a history is its last binary digit
    # Three nodes, two arrows from the step before, and at order 2 one from two steps before.
    assert len(bh.plot_influence(fit).patches) == 4 + order


def test_plots_accept_a_user_defined_pymc_model(y):
    import pymc as pm

    with pm.Model() as model:
        emission = pm.Normal.dist(pm.Normal("mu", shape=2), 1.0)
        bh.HiddenMarkov(
            "y", transition=np.array([[0.9, 0.1], [0.2, 0.8]]), emission=emission, observed=y
        )
    mu = np.random.default_rng(0).normal([0, 3], 0.1, (2, 20, 2))
    posterior = xr.Dataset({"mu": (("chain", "draw", "k"), mu)})
    fit = bh.Fit.from_pymc(xr.DataTree.from_dict({"posterior": posterior}), model)
    probabilities = fit.state_probabilities().to_numpy()
    assert_allclose(get_stack_heights(bh.plot_states(fit)[1]), probabilities, atol=1e-12)
    x, height = bh.plot_emissions(fit).lines[1].get_data()
    density = stats.norm.pdf(x[:, None], mu[..., 1].ravel()).mean(axis=1)
    assert_allclose(height, probabilities[:, 1].mean() * density, atol=1e-4)
    assert len(bh.plot_influence(fit).patches) == 6 + 5


@pytest.fixture(scope="module")
def factorial_fit(y):
    hmm = bh.HMM(2, bh.Normal(), transition=bh.Factorial(2))
    with warnings.catch_warnings(action="ignore", category=bh.FitWarning):
        return hmm.fit_map(y, n_starts=1, max_iter=5)


def test_each_process_has_a_probability_panel(factorial_fit):
    series, *panels = bh.plot_states(factorial_fit)
    heights = np.stack([get_stack_heights(ax) for ax in panels], axis=1)
    assert_allclose(heights, factorial_fit.state_probabilities(), atol=1e-12)
    assert [ax.get_ylabel() for ax in panels] == ["0", "1"]
    assert not series.collections


def test_single_chain_plot_rejects_several_processes(factorial_fit):
    with pytest.raises(ValueError, match=r"2 processes; pass one of them, as fit.process\(0\)"):
        bh.plot_transition(factorial_fit)
