"""Emissions with lags, combined with each kind of transition."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logsumexp

import bayeshmm as bh
from tests.emissions.lag_cases import CASES, INITIAL
from tests.emissions.objectives import (
    assert_pymc_matches_numpy,
    attach_data,
    build_objective,
    compute_max_gradient,
)

pytestmark = pytest.mark.filterwarnings("ignore::bayeshmm.FitWarning")

COEFFICIENTS = np.array([[[0, 0], [-2, 1.5]], [[-1, -1], [0, 0]]], dtype=float)
CHAINS = {
    "covariate": bh.LogitRows("x"),
    "hierarchy": bh.HierarchicalRows(),
    "dwell": bh.SemiMarkov("poisson", 2),
}


def simulate_with_covariate(case, lengths, seed=0):
    true_fit = bh.HMM(
        2, case.emission, transition=bh.LogitRows("x"), initial=INITIAL
    ).with_parameters(transition_coef=COEFFICIENTS, **case.values)
    frame = pd.DataFrame({"x": np.random.default_rng(seed).normal(size=np.sum(lengths))})
    return true_fit, frame.assign(
        y=true_fit.simulate(lengths, covariates=frame, seed=seed)["y"].values
    )


@pytest.mark.parametrize("name", ["intercept", "mean", "pairs"])
def test_covariate_transitions_agree_with_enumeration(name):
    case = CASES[name]
    true_fit, frame = simulate_with_covariate(case, 6)
    y, joint = frame["y"].values, []
    for path in product(range(2), repeat=6 + case.is_silent):
        x = frame["x"].values[1 - case.is_silent :]
        switch_probabilities = [
            expit(COEFFICIENTS[s, 1 - s] @ [1, value]) for s, value in zip(path, x, strict=False)
        ]
        transitions = np.where(
            np.diff(path) != 0, switch_probabilities, 1 - np.array(switch_probabilities)
        )
        terms = [
            case.compute_log_density(y[: t + 1], path[: t + 1 + case.is_silent])
            for t in range(case.order, 6)
        ]
        joint.append(np.log(INITIAL[path[0]] * transitions.prod()) + sum(terms))
    assert true_fit.log_likelihood(frame) == pytest.approx(logsumexp(joint))
    fit = attach_data(true_fit, frame[:3])
    remainder = fit.log_likelihood(frame[3:], continues=True)
    assert fit.log_likelihood() + remainder == pytest.approx(logsumexp(joint))
    stream = fit.stream()
    for row in frame.to_dict("records"):
        stream.update(row)
    assert stream.log_score == pytest.approx(logsumexp(joint))
    assert np.isfinite(fit.forecast(steps=3, covariates=frame[["x"]][3:]).mean["y"]).all()


def test_hamiltons_form_recovers_the_effect_of_a_covariate():
    case = CASES["hamilton"]
    frame = simulate_with_covariate(case, 1500)[1]
    fit = bh.HMM(2, case.emission, transition=bh.LogitRows("x"), initial="stationary").fit_ml(frame)
    summary = fit.summary().filter(like="transition_coef", axis=0).query("se > 0")
    assert (abs(summary["estimate"] - COEFFICIENTS[COEFFICIENTS != 0]) < 4 * summary["se"]).all()
    assert (abs(summary["estimate"]) > 4 * summary["se"]).all()


@pytest.mark.parametrize("chain", ["covariate", "dwell"])
@pytest.mark.parametrize("name", ["hamilton", "pairs", "silent"])
def test_gradient_is_zero_at_the_em_optimum(chain, name):
    case = CASES[name]
    frames = [simulate_with_covariate(case, 25, seed)[1] for seed in range(6)]
    data = frames if chain == "covariate" else [frame["y"] for frame in frames]
    hmm = bh.HMM(2, case.emission, transition=CHAINS[chain], **case.options)
    fit = hmm.fit_map(data, method="em", n_starts=2, tol=1e-13)
    assert compute_max_gradient(fit) < 2e-3


def test_coupled_series_can_have_different_orders():
    y = CASES["intercept"].simulate_data(40).reshape(2, -1).T
    frame = pd.DataFrame(y, columns=["a", "b"])
    hmm = bh.HMM(2, {"a": bh.AR(2), "b": bh.AR(1)}, transition=bh.Coupled())
    fit = hmm.fit_map(frame[:15], n_starts=2)
    assert compute_max_gradient(fit) < 2e-3
    remainder = fit.log_likelihood(frame[15:], continues=True)
    assert fit.log_likelihood() + remainder == pytest.approx(fit.log_likelihood(frame))


def test_autoregression_rejects_formulas():
    with pytest.raises(TypeError, match="cannot take a formula"):
        bh.HMM(2, bh.AR(1, intercept="x"))


def test_coupled_rejects_state_lags():
    with pytest.raises(TypeError, match="earlier states"):
        bh.HMM(2, {"a": bh.AR(1, switching="mean"), "b": bh.Normal()}, transition=bh.Coupled())


def test_mixture_rejects_switching_means():
    with pytest.raises(ValueError, match="one mean per state"):
        bh.HMM(2, bh.Mixture(bh.AR(1, switching="mean"), 2)).resolve(np.arange(9.0))


@pytest.mark.slow
@pytest.mark.parametrize(("chain", "name"), [("covariate", "pairs"), ("hierarchy", "hamilton")])
def test_pymc_model_matches_numpy(chain, name):
    frames = [simulate_with_covariate(CASES[name], 12, seed)[1] for seed in range(3)]
    data = frames if chain == "covariate" else [frame["y"] for frame in frames]
    hmm = bh.HMM(2, CASES[name].emission, transition=CHAINS[chain], initial="stationary")
    assert_pymc_matches_numpy(build_objective(hmm, data), scale=0.1)
