"""PyMC's own tools work on `to_pymc`, and its initial point separates the states."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

import bayeshmm as bh

T = np.arange(80)
Y = 5 * (T // 20 % 2) + np.sin(1.7 * T)
HMM = bh.HMM(2, bh.Normal())


@pytest.fixture(autouse=True)
def use_interpreter():
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        yield


def get_initial_value(model, name):
    unconstrained = model.initial_point()[model.rvs_to_values[model[name]].name]
    return model.rvs_to_transforms[model[name]].backward(pt.constant(unconstrained)).eval()


def test_find_map_reaches_the_mode():
    model = HMM.to_pymc(Y)
    estimate = pm.find_MAP(model=model, jitter=False, return_inferencedata=True, progressbar=False)
    for name in ("mu", "sigma", "transition"):
        assert_allclose(estimate["posterior"][name][0, 0], HMM.fit_map(Y).params[name], atol=1e-3)


def test_the_initial_point_follows_order_by():
    y = np.where(Y > 2.5, Y, 3 * Y - 5)
    hmm = bh.HMM(["calm", "wild"], bh.Normal(), order_by="sigma")
    calm, wild = get_initial_value(hmm.to_pymc(y), "mu")
    assert calm > 4 > -4 > wild


def test_with_too_little_data_the_initial_point_is_the_prior_center():
    model = HMM.resolve(Y).to_pymc([np.nan, np.nan, 1.0])
    assert_allclose(get_initial_value(model, "mu"), Y.mean())


def test_a_copy_of_the_model_keeps_the_initial_point():
    model = HMM.to_pymc(Y)
    assert_allclose(get_initial_value(model.copy(), "mu"), get_initial_value(model, "mu"))


def test_pm_do_fixes_a_parameter():
    fixed = pm.do(HMM.to_pymc(Y), {"mu": np.array([0.0, 5.0])})
    assert {rv.name for rv in fixed.free_RVs} == {"transition", "sigma"}


def test_compute_log_likelihood_matches_the_fit():
    model, mode = HMM.to_pymc(Y), HMM.fit_map(Y)
    idata = xr.DataTree.from_dict({"posterior": mode.idata["posterior"].to_dataset()})
    result = pm.compute_log_likelihood(idata, model=model, progressbar=False)
    assert_allclose(result["log_likelihood"]["y"].sum(), mode.log_likelihood())


def test_the_initial_point_does_not_change_the_prior():
    model = bh.HMM(2, bh.Normal(mu=pm.Normal.dist(40, 3))).to_pymc(Y)
    assert "mu ~ Normal(40, 3)" in model.str_repr()
    draws = pm.draw(model["mu"], 200, random_seed=0, mode="FAST_COMPILE")
    assert stats.kstest(draws.ravel(), stats.norm(40, 3).cdf).pvalue > 0.01
    assert_allclose(pm.logp(model["mu"], [38.0, 45.0]).eval(), stats.norm(40, 3).logpdf([38, 45]))
