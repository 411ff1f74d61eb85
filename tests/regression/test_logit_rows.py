"""Transition probabilities that depend on covariates."""

import pickle

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import norm

import bayeshmm as bh
from bayeshmm.fit import get_fitted_model
from tests import oracles
from tests.regression import cases
from tests.regression.cases import MU_COEF, SWITCHING_REGRESSION, TRANSITION_COEF, TRUE_FIT

DATA = cases.simulate_data(800)


@pytest.fixture(scope="module")
def fit():
    return SWITCHING_REGRESSION.fit_ml(DATA)


@settings(max_examples=12)
@given(st.integers(0, 1000), st.sampled_from(["uniform", "stationary"]), st.booleans())
def test_likelihood_and_smoothing_agree_with_enumeration(seed, initial, sparse):
    rng = np.random.default_rng(seed)
    allowed = np.array([[1, 1, 0], [1, 0, 1], [1, 1, 1]] if sparse else np.ones((3, 3)), bool)
    free = allowed & ~np.eye(3, dtype=bool)
    free[1, 0] &= not sparse  # the baseline of a state without a self-transition
    coef, mu = rng.normal(size=(3, 3, 2)) * free[..., None], np.arange(3.0)
    data = pd.DataFrame({"x": rng.integers(3, size=9), "y": rng.normal(1, 1, 9)})
    data["id"] = list("ababababa")
    hmm = bh.HMM(3, bh.Normal(), transition=bh.LogitRows("x", allowed), initial=initial, by="id")
    fixed = hmm.with_parameters(transition_coef=coef, mu=mu, sigma=1)
    total, smoothed = 0.0, np.empty((9, 3))
    for _, part in data.groupby("id"):
        stack = cases.compute_matrices(coef, part["x"]) * allowed
        stack /= stack.sum(axis=2, keepdims=True)
        first = cases.compute_stationary(stack[0]) if initial == "stationary" else np.full(3, 1 / 3)
        inputs = first, stack, norm.logpdf(part[["y"]], mu)
        total += oracles.log_likelihood(*inputs)
        smoothed[part.index] = oracles.compute_smoothed(*inputs)
    assert fixed.log_likelihood(data) == pytest.approx(total, abs=1e-9)
    np.testing.assert_allclose(fixed.state_probabilities(data), smoothed, atol=1e-9)


def test_row_t_drives_the_transition_into_step_t():
    """x = 1 forces a change of state, and x = 0 prevents one. Only the last step is observed."""
    coef = np.array([[[0, 0], [-30, 60]], [[-30, 60], [0, 0]]])
    hmm = bh.HMM(2, bh.Normal(mu="z"), transition=bh.LogitRows("x"), initial=[1, 0])
    fixed = hmm.with_parameters(transition_coef=coef, mu_coef=[[0, 100], [5, 100]], sigma=0.01)
    steps = pd.DataFrame({"x": [1, 0, 1, 0, 0, 1, 1], "z": np.arange(7)})
    path = np.array([0, 0, 1, 1, 1, 0, 1])
    means = 5 * path + 100 * steps["z"]
    masked = steps.assign(y=[np.nan] * 6 + [means[6]])

    assert fixed.log_likelihood(steps.assign(y=means)) == pytest.approx(7 * norm.logpdf(0, 0, 0.01))
    np.testing.assert_array_equal(fixed.viterbi(masked).states, path)
    np.testing.assert_allclose(fixed.state_probabilities(masked)[:, 1], path, atol=1e-9)
    simulated = fixed.simulate(covariates=steps, seed=0)
    np.testing.assert_array_equal(simulated["states"], path)
    np.testing.assert_allclose(simulated["y"], means, atol=0.1)
    forecast = fixed.forecast(steps.assign(y=means)[:2], steps=5, covariates=steps[2:], seed=0)
    np.testing.assert_allclose(forecast.state_probabilities[:, 1], path[2:], atol=1e-9)
    np.testing.assert_allclose(forecast.mean["y"], means[2:], atol=0.1)
    stream = fixed.stream()
    filtered = [stream.update(np.nan, covariates=row)[1] for _, row in steps.iterrows()]
    np.testing.assert_allclose(filtered, path, atol=1e-9)
    pymc_hmm = bh.HMM(
        2, bh.Normal(mu="z", sigma=0.01), transition=bh.LogitRows("x"), initial=[1, 0]
    )
    pymc_log_likelihood = cases.compute_pymc_log_densities(pymc_hmm, steps.assign(y=means), fixed)[
        0
    ]
    assert pymc_log_likelihood == pytest.approx(7 * norm.logpdf(0, 0, 0.01))


@pytest.mark.parametrize("initial", ["estimated", "stationary"])
def test_intercept_only_model_equals_the_homogeneous_hmm(initial):
    y = np.split(DATA["y"].to_numpy()[:300], 10)
    dirichlet = bh.HMM(2, bh.Normal(), initial=initial).fit_ml(y)
    logit = bh.HMM(2, bh.Normal(mu="1"), transition=bh.LogitRows("1"), initial=initial).fit_ml(y)
    assert logit.log_likelihood() == pytest.approx(dirichlet.log_likelihood(), abs=1e-5)
    assert logit.n_parameters == dirichlet.n_parameters
    np.testing.assert_allclose(logit.dwell_times(), dirichlet.dwell_times(), rtol=2e-3)
    errors = logit.summary()["se"].filter(like="mu"), dirichlet.summary()["se"].filter(like="mu")
    np.testing.assert_allclose(*errors, rtol=1e-2)


def test_fit_recovers_simulated_parameters(fit):
    table = fit.summary()
    for name, truth in (("transition_coef", TRANSITION_COEF[[0, 1], [1, 0]]), ("mu_coef", MU_COEF)):
        rows = table.filter(like=name, axis=0)
        assert (abs(rows["estimate"] - truth.ravel()) < 3 * rows["se"]).all()
        assert (rows["se"] < 0.3).all()


@pytest.mark.parametrize("method_name", ["fit_ml", "fit_map"])
def test_results_are_invariant_to_covariate_units_and_origin(method_name):
    hmm = bh.HMM(2, bh.Normal(mu="x"), transition=bh.LogitRows("x + I(x**2)"), order_by="mu")
    first, second = (
        getattr(hmm, method_name)(DATA.assign(x=a * DATA["x"] + b))
        for a, b in [(1, 0), (-1e4, 3e6)]
    )
    np.testing.assert_allclose(first.state_probabilities(), second.state_probabilities(), atol=1e-4)
    for column, sign in (("estimate", -1), ("se", 1)):
        coefficients = [f.summary().loc["mu_coef[0, x]", column] for f in (first, second)]
        assert coefficients[0] == pytest.approx(sign * 1e4 * coefficients[1], rel=1e-2)


def test_em_converges_to_a_stationary_point_of_the_pymc_density():
    hmm = bh.HMM(3, bh.Normal(mu="x"), transition=bh.LogitRows("x"), initial="stationary", by="id")
    data = DATA[:240].assign(id=np.arange(240) // 8)
    mode = hmm.fit_map(data, n_starts=2)
    fitted = get_fitted_model(mode)
    parameters = fitted.model.parameters

    def compute_objective(coordinates):
        point = parameters.constrain_coordinates(coordinates[None])
        return (
            fitted.model.build_trellis(point, fitted.observations).log_likelihood().sum()
            + parameters.compute_log_prior(point)[0]
        )

    assert mode.method == "em"
    assert (np.diff(mode.search.history) >= 0).all()
    assert (
        abs(
            oracles.compute_numerical_gradient(
                compute_objective, parameters.unconstrain_draws(fitted.point)[0]
            )
        ).max()
        < 1e-2
    )
    expected = mode.log_likelihood(), parameters.compute_log_prior(fitted.point)[0]
    np.testing.assert_allclose(
        cases.compute_pymc_log_densities(hmm, data, mode), expected, rtol=1e-10
    )


def test_dynamics_use_the_given_covariates():
    x = [-1.0, 0.5]
    stack, frame = (
        cases.compute_matrices(TRANSITION_COEF, x),
        pd.DataFrame({"x": x}, ["low", "high"]),
    )
    np.testing.assert_allclose(TRUE_FIT.predictive_transition(2, covariates=frame), stack @ stack)
    stationary = TRUE_FIT.stationary(covariates=frame).sel(row="high")
    np.testing.assert_allclose(stationary, cases.compute_stationary(stack[1]))
    np.testing.assert_allclose(
        TRUE_FIT.dwell_times(covariates={"x": -1}), 1 / (1 - np.diag(stack[0]))
    )


def test_curves_have_the_intervals_of_their_coefficients(fit):
    curves = fit.transition_curves("x", [0.0, 1.0], interval=0.95)
    row = fit.summary(interval=0.95).loc["transition_coef[0, 1, Intercept]"]
    at_zero = curves.sel(x=0, from_state=0, to_state=1)
    actual = [float(at_zero[f"transition{end}"]) for end in ("", "_lower", "_upper")]
    logits = row[["estimate", "lower", "upper"]].to_numpy(float)
    np.testing.assert_allclose(actual, 1 / (1 + np.exp(-logits)), rtol=1e-3)
    np.testing.assert_allclose(curves["stationary"][1], fit.stationary(covariates={"x": 1}))
    assert (curves["stationary_lower"] < curves["stationary"]).all()
    assert fit.transition_curves("x")["x"][-1] == DATA["x"].max()


def test_curve_plot_shows_the_predictive_transition(fit):
    axes = bh.plot_transition_curves(fit, "x", [0.0, 1.0])
    expected = fit.predictive_transition(covariates={"x": [0, 1]})[:, 0, 1]
    np.testing.assert_allclose(axes[0].lines[0].get_ydata(), expected)
    plt.close("all")


def test_transition_plots_name_the_covariate_values(fit):
    for plot in (bh.plot_transition, bh.plot_state_diagram):
        assert plot(fit, covariates={"x": 2.0}).get_title("left") == "at x = 2"
    plt.close("all")


def test_influence_diagram_shows_the_covariate():
    assert "x" in [
        label.get_text() for label in bh.plot_influence(SWITCHING_REGRESSION).get_yticklabels()
    ]
    plt.close("all")


def test_future_covariates_are_matched_by_name():
    hmm = bh.HMM(2, bh.Normal(mu="x"), transition=bh.LogitRows("x"), by="id")
    fixed = hmm.with_parameters(transition_coef=TRANSITION_COEF, mu_coef=MU_COEF, sigma=0.7)
    past = DATA[:20].assign(id=["b"] * 10 + ["a"] * 10)
    interleaved = pd.DataFrame({"id": list("abab"), "x": [1.0, -1.0, 2.0, -2.0]})
    ordered = pd.DataFrame({"x": [-1.0, -2.0, 1.0, 2.0]})
    first, second = (
        fixed.forecast(past, steps=2, covariates=c, seed=0) for c in (interleaved, ordered)
    )
    pd.testing.assert_frame_equal(first.summary(), second.summary())
    with pytest.raises(ValueError, match="3 rows for sequence 'b'"):
        fixed.forecast(past, steps=2, covariates=interleaved.assign(id=list("abbb")))


def test_transforms_keep_their_state_for_new_data_and_in_a_file(tmp_path):
    data = DATA.assign(g=np.resize(["u", "v", "w"], len(DATA)))
    hmm = bh.HMM(2, bh.Normal(mu="scale(x) + g"), transition=bh.LogitRows("bs(x, df=4)"))
    # The file's data differs from the data that determined the knots.
    fit = hmm.resolve(data[:100]).fit_map(data[100:400], n_starts=2)
    fit.save(tmp_path / "fit.nc")
    expected = fit.state_probabilities(data, kind="filtered")
    for other in (fit, bh.load(tmp_path / "fit.nc"), pickle.loads(pickle.dumps(fit))):
        head = other.state_probabilities(data[:2], kind="filtered")
        np.testing.assert_allclose(head, expected[:2], rtol=1e-10)
        assert repr(other.model) == repr(fit.model)


@pytest.mark.parametrize("dtype", ["category", "string", "object"])
def test_estimates_are_invariant_to_column_dtypes(dtype):
    data = DATA[:200].assign(g=np.resize(["v", "u"], 200), on=np.arange(200) % 3 == 0)
    hmm = bh.HMM(2, bh.Normal(), transition=bh.LogitRows("x + g + on"))
    other = data.astype({"g": dtype, "x": "Float64", "on": "boolean"})
    first, second = (hmm.fit_map(d, n_starts=1).params for d in (data, other))
    assert first.equals(second)


@pytest.mark.parametrize("switching", ["intercept", "mean"])
def test_autoregression_with_logit_rows_agrees_with_enumeration(switching):
    data = DATA[:12].assign(id=np.arange(12) // 6)
    hmm = bh.HMM(2, bh.AR(1, switching=switching), transition=bh.LogitRows("x + (1 | id)"), by="id")
    z = np.random.default_rng(0).normal(size=(2, 2, 2, 1)) * (1 - np.eye(2))[..., None, None]
    values = {"transition_coef": TRANSITION_COEF, "transition_id_sd": 0.5, "transition_id_z": z}
    level = {"intercept" if switching == "intercept" else "mu": [0, 2]}
    fixed = hmm.resolve(data).with_parameters(**values, **level, rho=0.4, sigma=1)
    total = 0.0
    for group, part in data.groupby("id"):
        coef, y = TRANSITION_COEF + 0.5 * z[:, :, group] * [1, 0], part["y"].to_numpy()
        paths, joint = oracles.enumerate_paths(
            [0.5, 0.5], cases.compute_matrices(coef, part["x"]), np.zeros((6, 2))
        )
        mean = 2 * paths[:, 1:] + 0.4 * (y[:-1] - 2 * paths[:, :-1] * (switching == "mean"))
        total += np.logaddexp.reduce(joint + norm.logpdf(y[1:], mean).sum(axis=1))
    assert fixed.log_likelihood(data) == pytest.approx(total)
    assert cases.compute_pymc_log_densities(hmm, data, fixed)[0] == pytest.approx(total)
    forecast = fixed.forecast(data, steps=3, covariates={"x": 0.0}, draws=5)
    assert np.isfinite(forecast.mean["y"]).all()
