import subprocess
import sys
import warnings

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from hmmlearn.hmm import GaussianHMM
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import bayeshmm as bh
from bayeshmm.fit import get_fitted_model
from tests.oracles import STEPS, M, Y, Z

NORMAL = bh.HMM(2, bh.Normal())
NOISY = Y + 1.5 * np.random.default_rng(0).normal(size=80)
pytestmark = pytest.mark.filterwarnings("error::bayeshmm.FitWarning")


def simulate_data(hmm, length, seed=0, **values):
    simulation = hmm.with_parameters(**values).simulate(length, seed=seed)
    return simulation["y"].to_numpy(), simulation["states"].to_numpy()


@pytest.mark.parametrize("method", ["em", pytest.param("gradient", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("initial", "deviance", "rates"),
    [
        ("stationary", 342.31827, (15.472, 26.125)),
        ("estimated", 341.87870, (15.421, 26.018)),
        ("stationary", 329.46028, (13.146, 19.721, 29.714)),
        ("estimated", 328.52748, (13.134, 19.713, 29.710)),
    ],
)
def test_published_earthquake_fits(shared_data, method, initial, deviance, rates):
    counts = pd.read_csv(shared_data("earthquakes.csv"), index_col="year")
    fit = bh.HMM(len(rates), bh.Poisson(), initial=initial).fit_ml(counts, method=method)
    assert fit.converged
    assert_allclose(-fit.log_likelihood(), deviance, atol=1e-4)
    assert_allclose(fit.params["mu"], rates, atol=1e-3)


@pytest.mark.filterwarnings("ignore:A competing mode")
def test_lambda_phage_optimum_and_segments(shared_data):
    bases = pd.read_csv(shared_data("lambda_phage.csv"))["base"]
    fit = bh.HMM(2, bh.Categorical(), initial="estimated").fit_ml(bases)
    assert_allclose(fit.log_likelihood(), -66678.0713, atol=1e-3)
    starts = [1, 177, 22500, 31225, 33187, 38366, 46494]
    assert_array_equal(fit.viterbi().segments["start"] + 1, starts)


def test_one_em_iteration_matches_hmmlearn():
    hmm = bh.HMM(2, bh.Normal(), initial="estimated")
    with pytest.warns(bh.FitWarning, match="not converged after 1 iterations"):
        fit = hmm.fit_ml([NOISY[:50], NOISY[50:]], start_from=hmm.with_parameters(**M), max_iter=1)
    reference = GaussianHMM(2, init_params="", n_iter=1, covars_prior=0)
    reference.startprob_, reference.transmat_ = np.array(M["initial"]), np.array(M["transition"])
    reference.means_, reference.covars_ = np.array([[0.0], [5.0]]), np.ones((2, 1))
    reference.fit(NOISY[:, None], [50, 30])
    assert not fit.converged
    assert_allclose(fit.params["initial"], reference.startprob_)
    assert_allclose(fit.params["transition"], reference.transmat_)
    assert_allclose(fit.params["mu"], reference.means_.ravel())
    assert_allclose(fit.params["sigma"] ** 2, reference.covars_.ravel())


MODELS = {
    "default": NORMAL,
    "stationary": bh.HMM(2, bh.Normal(shared="sigma"), initial="stationary"),
    "estimated": bh.HMM(2, bh.Normal(), transition=bh.DirichletRows(3, 5), initial="estimated"),
    "not conjugate": bh.HMM(2, bh.Normal(pm.Laplace.dist(1, 2), pm.HalfNormal.dist(0.5))),
    "structural zeros": bh.HMM(
        3, bh.Normal(), transition=bh.DirichletRows(allowed="left-to-right")
    ),
}


@pytest.mark.filterwarnings("ignore:A competing mode")
@pytest.mark.parametrize("name", MODELS)
def test_pymc_gradient_vanishes_at_the_em_mode(name):
    data = [NOISY[:45], np.where(STEPS[45:] % 9, NOISY[45:], np.nan), NOISY[15:50]]
    fit, model = MODELS[name].fit_map(data, tol=1e-13), MODELS[name].to_pymc(data)
    fitted = get_fitted_model(fit)
    point = {
        f"{p.name}_free__": p.constraint.unconstrain_value(fitted.point[p.name])[0]
        for p in fitted.model.parameters.free
    }
    outputs = [model.logp(jacobian=False), model.dlogp(jacobian=False)]
    density = model.compile_fn(outputs, inputs=model.value_vars, mode="FAST_COMPILE")
    value, gradient = density(point)
    assert_allclose(value, fit.search.history[-1], rtol=1e-10)
    assert abs(gradient).max() < 2e-3
    assert abs(density({name: x + 0.05 for name, x in point.items()})[1]).max() > 0.1


@pytest.mark.parametrize("function_name", ["fit_ml", "fit_map"])
def test_gradient_method_agrees_with_em(function_name):
    by_em, by_gradient = (
        getattr(NORMAL, function_name)(NOISY, method=m) for m in ("em", "gradient")
    )
    assert by_gradient.converged
    for name, values in by_em.params.items():
        assert_allclose(by_gradient.params[name], values, atol=1e-3)


@settings(max_examples=15, derandomize=True)
@example(seed=699, concentration=1, initial="stationary", method="viterbi")  # empties a state
@given(
    seed=st.integers(0, 10_000),
    concentration=st.sampled_from([1, 1.1, 50]),
    initial=st.sampled_from(["uniform", "stationary", "estimated"]),
    method=st.sampled_from(["em", "viterbi"]),
)
def test_objective_never_decreases(seed, concentration, initial, method):
    rng = np.random.default_rng(seed)
    hmm = bh.HMM(3, bh.Normal(), transition=bh.DirichletRows(concentration), initial=initial)
    start = bh.HMM(3, bh.Normal()).with_parameters(
        transition=rng.dirichlet(np.ones(3), 3), mu=rng.normal(2, 2, 3), sigma=2
    )
    with warnings.catch_warnings():
        for expected_warning in ("The data leaves states .* empty", "No transition out of"):
            warnings.filterwarnings("ignore", expected_warning, bh.FitWarning)
        fit = hmm.fit_map([NOISY[:30], NOISY[30:]], start_from=start, method=method)
    assert fit.converged
    assert (np.diff(fit.search.history) >= 0).all()
    assert fit.search.history[-1] > fit.search.history[0]
    data_term = fit.log_likelihood() if method == "em" else fit.viterbi().log_prob
    prior_term = get_fitted_model(fit).model.parameters.compute_log_prior(fit.draws)[0]
    assert_allclose(fit.search.history[-1], data_term + prior_term)


def test_viterbi_training_ends_at_the_counts_of_its_own_path():
    fit = NORMAL.fit_ml(NOISY, method="viterbi")
    counted = NORMAL.fit_ml(NOISY, known_states=fit.viterbi().states)
    for name, values in fit.params.items():
        assert_allclose(counted.params[name], values)


@pytest.mark.parametrize("method", ["em", "viterbi"])
def test_with_every_state_known_the_estimates_are_the_counts(method):
    names = np.array(["high", "low"])[1 - Z]
    frame = pd.DataFrame({"y": NOISY, "label": names})
    fit = bh.HMM(["high", "low"], bh.Normal()).fit_ml(frame, known_states="label", method=method)
    assert_allclose(fit.params["transition"], [[38 / 39, 1 / 39], [2 / 40, 38 / 40]])
    assert_allclose(fit.params["mu"], frame.groupby("label")["y"].mean())
    assert_allclose(fit.params["sigma"], frame.groupby("label")["y"].std(ddof=0))


def test_known_states_identify_the_states_and_apply_only_to_queries_given_them():
    labels = [None] * 80
    labels[5], labels[25], labels[65] = 1, 0, 1  # the last is incorrect
    fit = NORMAL.fit_map(Y, known_states=labels)
    assert_array_equal(fit.viterbi().states, 1 - Z)
    assert fit.viterbi(known_states=labels).states[65] == 1
    assert fit.log_likelihood(known_states=labels) < fit.log_likelihood() - 1


def test_known_states_with_a_forbidden_transition_report_its_step():
    hmm = bh.HMM(2, bh.Normal(), transition=bh.DirichletRows(allowed="left-to-right"))
    with pytest.raises(ValueError, match="step 40 of sequence 0"):
        hmm.fit_ml(Y, known_states=Z)


@pytest.mark.filterwarnings("ignore:A competing mode")
@pytest.mark.parametrize("seed", range(4))
def test_search_separates_states_that_differ_only_in_scale(seed):
    values = {"transition": [[0.9995, 0.0005], [0.0005, 0.9995]], "mu": 0, "sigma": [1, 1.15]}
    y, _ = simulate_data(NORMAL, 20_000, seed, **values)
    from_truth = NORMAL.fit_ml(y, start_from=NORMAL.with_parameters(**values))
    fit = NORMAL.fit_ml(y)
    assert fit.log_likelihood() > from_truth.log_likelihood() - 1e-3
    assert_allclose(fit.params["sigma"], [1, 1.15], atol=0.05)


@pytest.mark.filterwarnings("ignore:A competing mode")
@pytest.mark.parametrize("seed", range(4))
def test_search_separates_states_that_differ_only_in_transitions(seed):
    hmm = bh.HMM(3, bh.Normal())
    transition = [[0.97, 0.015, 0.015], [0.02, 0.08, 0.9], [0.02, 0.9, 0.08]]
    values = {"transition": transition, "mu": [0, 0, 2], "sigma": 1}
    y, _ = simulate_data(hmm, 3000, seed, **values)
    from_truth = hmm.fit_ml(y, start_from=hmm.with_parameters(**values))
    assert hmm.fit_ml(y).log_likelihood() > from_truth.log_likelihood() - 1e-3


@pytest.mark.filterwarnings("ignore:A competing mode")
def test_search_finds_all_of_sixteen_states():
    hmm, n = bh.HMM(16, bh.Normal()), 16
    values = {"transition": 0.9 * np.eye(n) + 0.1 / n, "mu": 3.0 * np.arange(n), "sigma": 1}
    y, _ = simulate_data(hmm, 6000, **values)
    assert_allclose(hmm.fit_ml(y).params["mu"], values["mu"], atol=0.4)


def test_subsampled_search_finds_a_rare_state():
    hmm = bh.HMM(3, bh.Normal())
    y, _ = simulate_data(NORMAL, 400_000, **M)
    y[123_000:123_060] += 40
    assert hmm.fit_ml(y).viterbi().segments.query("state == 2")["length"].tolist() == [60]


def test_competing_mode_is_reported():
    """With three clusters and two states, the middle cluster can join either of the others."""
    y = np.tile(np.repeat([-5.0, 0.0, 5.0, 0.0], 10), 3) + 0.5 * np.sin(1.7 * np.arange(120))
    with pytest.warns(bh.FitWarning, match="competing mode"):
        fit = bh.HMM(2, bh.Normal(shared="sigma")).fit_map(y)
    assert 0 <= fit.search.rivals[0] < 3


def test_results_do_not_depend_on_the_number_of_threads():
    y, _ = simulate_data(NORMAL, 30_000, **M)
    hmm = bh.HMM(2, bh.Normal())
    one, two = (hmm.fit_ml(y, cores=cores, n_starts=6).params for cores in (1, 2))
    assert one.identical(two)


def test_em_gibbs_and_decoding_import_no_heavy_library():
    code = """
import sys, numpy as np, bayeshmm as bh
y = np.repeat([0.0, 5.0], 40) + np.sin(np.arange(80))
hmm = bh.HMM(2, bh.Normal())
hmm.fit_map(y).viterbi().segments
hmm.sample(y, method="gibbs", draws=200, tune=10, progressbar=False).state_probabilities()
assert not {"pymc", "pytensor", "matplotlib", "arviz"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-W", "ignore", "-c", code], check=True)


@pytest.mark.parametrize("size", [1e6, 1e9])
def test_em_converges_despite_rounding_error_in_large_counts(size):
    rates = size + 6 * size**0.5 * np.arange(2)
    for seed in range(5):
        counts = np.random.default_rng(seed).poisson(rates[Z])
        fit = bh.HMM(2, bh.Poisson()).fit_ml(counts)
        assert fit.converged
        means = [counts[state == Z].mean() for state in range(2)]
        assert_allclose(fit.params["mu"], means, rtol=0, atol=0.1 * size**0.5)


@pytest.mark.parametrize("method", ["em", "viterbi"])
def test_zero_probability_in_start_from_does_not_persist(method):
    start = NORMAL.with_parameters(**M | {"transition": [[1, 0], [0.5, 0.5]]})
    y = np.tile(Y, 2)
    fit = NORMAL.fit_ml(y, start_from=start, method=method)
    assert_allclose(fit.log_likelihood(), NORMAL.fit_ml(y, method=method).log_likelihood())
    assert (np.diff(fit.search.history) >= 0).all()
