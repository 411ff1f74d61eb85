from itertools import product

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special, stats

import bayeshmm as bh
from bayeshmm.fit import get_fitted_model
from bayeshmm.inference import Objective
from bayeshmm.inference.mdi import MDIOptimizer
from bayeshmm.model_wrapper import get_declared_model
from tests.oracles import STEPS, M, Y

HMM = bh.HMM(2, bh.Normal())
VARIANCES = 0.2 + np.cos(STEPS) ** 2


def compute_divergences(hmm, start, means, variances, n_steps):
    """Return the divergence before each of `n_steps` steps, without rejecting any increase."""
    model, observations = get_declared_model(hmm).prepare_fit(means)
    objective = Objective(model, observations, model.parameters.drop_priors())
    optimizer = MDIOptimizer(np.broadcast_to(variances, len(means)))
    point, divergences = get_fitted_model(hmm.with_parameters(**start)).point, []
    for _ in range(n_steps):
        values, point = optimizer.run_step(objective, point)
        divergences.append(-values[0])
    return np.array(divergences)


def compute_grid_divergence(values, means, variances):
    """Return the minimum KL(q || model) over distributions q of two steps on a grid, by duality."""
    x = np.linspace(-14, 14, 281)
    masses = stats.norm.pdf(x[:, None], values["mu"], values["sigma"]) * (x[1] - x[0])
    log_p = np.log((masses * values["initial"]) @ np.array(values["transition"]) @ masses.T).ravel()
    u = (np.array(list(product(x, x))) - means) / np.sqrt(variances)
    constraints = np.hstack([u, u**2 - 1])

    def compute_dual(multipliers):
        tilted = log_p + constraints @ multipliers
        return special.logsumexp(tilted), special.softmax(tilted) @ constraints

    best = optimize.minimize(
        compute_dual, np.zeros(4), jac=True, method="BFGS", options={"gtol": 1e-9}
    )
    q = special.softmax(log_p + constraints @ best.x)
    np.testing.assert_allclose(q @ constraints, 0, atol=1e-6)
    return special.xlogy(q, q).sum() - q @ log_p


SMALL_MODEL = M | {"mu": [-1, 1.5], "sigma": [0.7, 1.2]}


@pytest.mark.parametrize("variances", [[0.3, 0.5], [4.0, 0.2]])
def test_divergence_matches_the_closest_distribution_on_a_grid(variances):
    means = np.array([-0.5, 1.0])
    divergence = compute_divergences(HMM, SMALL_MODEL, means, variances, 1)[0]
    assert divergence == pytest.approx(
        compute_grid_divergence(SMALL_MODEL, means, variances), abs=1e-6
    )


def test_estimate_matches_direct_minimization():
    means, variances = np.array([-1.0, 2.0]), [0.4, 0.9]
    hmm = bh.HMM(
        2, bh.Normal(sigma=SMALL_MODEL["sigma"]), transition=M["transition"], initial=[0.7, 0.3]
    )
    fit = hmm.fit_mdi(
        means, variances, start_from=hmm.with_parameters(mu=SMALL_MODEL["mu"]), tol=1e-13
    )
    direct = optimize.minimize(
        lambda mu: compute_grid_divergence(
            SMALL_MODEL | {"mu": mu, "initial": [0.7, 0.3]}, means, variances
        ),
        SMALL_MODEL["mu"],
        method="SLSQP",
        options={"eps": 1e-4, "ftol": 1e-9},
    )
    np.testing.assert_allclose(fit.params["mu"], direct.x, atol=3e-3)
    assert -fit.search.history[-1] == pytest.approx(direct.fun, abs=1e-5)


def test_one_state_has_a_closed_form():
    fit = bh.HMM(1, bh.Normal()).fit_mdi(Y, VARIANCES)
    variance = Y.var() + VARIANCES.mean()
    assert fit.params["mu"].item() == pytest.approx(Y.mean())
    assert fit.params["sigma"].item() ** 2 == pytest.approx(variance)
    assert -fit.search.history[-1] == pytest.approx(np.log(variance / VARIANCES).sum() / 2)


@given(st.integers(0, 10**6), st.floats(-6, 1.5), st.booleans())
def test_divergence_never_increases(seed, log_size, is_left_to_right):
    rng = np.random.default_rng(seed)
    means, variances = Y[10:35] + rng.normal(size=25), 10**log_size * rng.lognormal(size=25)
    start = M | {"mu": rng.normal(2, 3, 2), "sigma": rng.lognormal(size=2)}
    if is_left_to_right:
        start |= {"initial": [1, 0], "transition": [[0.8, 0.2], [0, 1]]}
    divergences = compute_divergences(HMM, start, means, variances, 5)
    assert np.isfinite(divergences).all()
    assert (np.diff(divergences) <= 1e-8).all()
    assert 0 <= divergences[-1] < divergences[0]


def test_only_reachable_states_bound_the_tilt():
    """The first step is certainly in state 0, so its divergence is that of two normals."""
    start = {"initial": [1, 0], "transition": [[0.5, 0.5], [0, 1]], "mu": [0, 0], "sigma": [1, 9]}
    divergence = compute_divergences(HMM, start, np.array([1.0, np.nan]), [25.0, np.nan], 1)[0]
    assert divergence == pytest.approx((25 + 1 - 1 - np.log(25)) / 2)


def test_estimate_tends_to_maximum_likelihood_as_the_variances_vanish():
    means = 0.5 * Y + np.cos(2.3 * STEPS)
    start = HMM.with_parameters(**M)
    ml, differences = HMM.fit_ml(means, start_from=start, tol=1e-14), []
    for size in (1e-2, 1e-4, 1e-6):
        fit = HMM.fit_mdi(means, size * VARIANCES, start_from=start, tol=1e-14)
        assert fit.converged
        differences.append(max(abs(fit.draws[name] - ml.draws[name]).max() for name in ml.draws))
    assert differences[0] > 1e-3
    assert differences[1] < differences[0] / 50
    assert differences[2] < 1e-5


def test_estimate_is_invariant_to_units_and_data_format():
    expected = HMM.fit_mdi([Y[:40], Y[40:]], [VARIANCES[:40], VARIANCES[40:]])
    assert (expected.estimate, expected.converged) == ("mdi", True)
    frame = pd.DataFrame({"id": STEPS // 40, "m": 1e4 * Y, "v": 1e8 * VARIANCES})
    frame = frame.iloc[np.argsort(STEPS % 40, kind="stable")]
    hmm = bh.HMM(2, bh.Normal(), by="id")
    for fit in (hmm.fit_mdi(frame, "v"), hmm.fit_mdi(frame[["id", "m"]], frame["v"][::-1])):
        np.testing.assert_allclose(fit.params["sigma"] / 1e4, expected.params["sigma"], rtol=1e-5)
        assert fit.search.history[-1] == pytest.approx(expected.search.history[-1])


def test_missing_steps_at_the_end_change_nothing():
    padded = HMM.fit_mdi(np.append(Y, [np.nan] * 3), 0.5)
    np.testing.assert_allclose(padded.params["mu"], HMM.fit_mdi(Y, 0.5).params["mu"], atol=1e-4)


@pytest.mark.parametrize(
    ("variances", "message"),
    [
        (np.where(STEPS == 7, 0, VARIANCES), "'variances' is 0.0 at step 7"),
        (np.where(STEPS == 7, np.nan, VARIANCES), "'variances' is nan at step 7"),
        (np.where(STEPS == 7, np.inf, VARIANCES), "'variances' is inf at step 7"),
        (VARIANCES[:-1], "80 rows, got 79"),
        (-1, "variances is -1"),
        ("v", "variances is 'v'"),
    ],
)
def test_invalid_variances_are_rejected(variances, message):
    with pytest.raises(ValueError, match=message):
        HMM.fit_mdi(Y, variances)


def test_non_normal_families_are_rejected():
    with pytest.raises(TypeError, match=r"needs bh.Normal\(\) emissions"):
        bh.HMM(2, bh.Mixture(bh.Normal(), 2)).fit_mdi(Y, VARIANCES)


def test_log_normal_emission_is_rejected():
    with pytest.raises(TypeError, match=r"bh\.Normal"):
        bh.HMM(2, bh.LogNormal()).fit_mdi(np.exp(Y), 0.5)
