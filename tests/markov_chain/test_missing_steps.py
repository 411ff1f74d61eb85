import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize
from scipy.special import softmax

import bayeshmm as bh
from bayeshmm import markov_chain
from bayeshmm.fit import get_fitted_model
from tests.markov_chain import reference

pytestmark = pytest.mark.filterwarnings("ignore::bayeshmm.FitWarning")

_ = None
INCOMPLETE = [
    [_, 0, 0, 1, _, 1, 1, 0, 0, 0, _, _, 1, 0, 1, 1, 1, _],
    [1, _, 0, 0, 1, 0, 0, 0, 1, 1, 0],
]
INITIAL = np.array([0.8, 0.2])


def build_chain(order, **options):
    return bh.MarkovChain(2, order=order, initial=INITIAL if order else None, **options)


@given(
    st.lists(st.lists(st.sampled_from([0, 1, _]), min_size=1, max_size=6), min_size=1, max_size=2),
    st.integers(0, 2),
)
def test_likelihood_sums_over_all_completions(sequences, order):
    transition = reference.sample_transition_array(2, order)
    fit = build_chain(order).with_parameters(transition=transition)
    expected = np.log(reference.compute_likelihood(sequences, transition, initial=INITIAL))
    assert fit.log_likelihood(sequences) == pytest.approx(expected)
    fitted = get_fitted_model(fit)
    trellis = fitted.model.build_trellis(fitted.point, fitted.model.encode_data(sequences))
    assert trellis.log_likelihood().sum() == pytest.approx(expected)


@pytest.mark.parametrize("order", [0, 1, 2])
def test_decoding_matches_enumeration_of_missing_steps(order):
    transition, data = reference.sample_transition_array(2, order, seed=3), INCOMPLETE[0]
    fit = build_chain(order).with_parameters(transition=transition)
    paths, weights = zip(*reference.enumerate_completions([data], 2, order, INITIAL), strict=True)
    joint = np.array(weights) * [reference.compute_likelihood(path, transition) for path in paths]
    paths = np.array(paths)[:, 0]
    best = fit.viterbi(data)
    assert best.log_prob == pytest.approx(np.log(joint.max()))
    assert joint[(paths == best.states.values).all(axis=1)] == pytest.approx(joint.max())
    np.testing.assert_allclose(fit.state_probabilities(data)[:, 1], joint @ paths / joint.sum())
    stream = fit.stream()
    for step in data:
        stream.update(step)
    assert stream.log_score == pytest.approx(np.log(joint.sum()))


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("boundary", [9, 11, 13])
def test_continued_data_is_conditioned_on_the_fitted_data(order, boundary):
    data = INCOMPLETE[0]
    fit = build_chain(order).fit_map(data[:boundary])
    expected = fit.log_likelihood(data) - fit.log_likelihood()
    assert fit.log_likelihood(data[boundary:], continues=True) == pytest.approx(expected)


@pytest.mark.parametrize("order", [1, 2])
def test_em_reaches_the_maximum(order):
    def compute_loss(logits):
        transition = softmax(np.stack([logits, 0 * logits], -1), -1).reshape((2,) * (order + 1))
        return -np.log(reference.compute_likelihood(INCOMPLETE, transition, initial=INITIAL))

    fit = build_chain(order).fit_ml(INCOMPLETE)
    assert (fit.method, fit.converged) == ("em", True)
    assert fit.log_likelihood() == pytest.approx(
        -minimize(compute_loss, np.zeros(2**order)).fun, abs=1e-5
    )


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("method", ["auto", pytest.param("nuts", marks=pytest.mark.slow)])
def test_posterior_mean_and_evidence_match_enumeration(order, method):
    fit = build_chain(order).sample(INCOMPLETE, method=method, tune=200, seed=1, progressbar=False)
    summary, shape = fit.summary(), (2,) * (order + 1)

    def compute_max_z_score(concentration):
        mean = reference.compute_posterior(
            INCOMPLETE, np.full(shape, concentration), initial=INITIAL
        )[1]
        return abs((summary["mean"] - mean.ravel()) / summary["mcse_mean"]).max()

    assert compute_max_z_score(1.1) < 4 < compute_max_z_score(4.0)
    expected = np.log(
        reference.compute_posterior(INCOMPLETE, np.full(shape, 1.1), initial=INITIAL)[0]
    )
    bridged = fit.log_evidence(seed=0, progressbar=False)
    assert abs(bridged.value - expected) < 4 * bridged.se < 0.2


@pytest.mark.slow
@pytest.mark.parametrize("order", [0, 1, 2])
def test_pymc_model_has_the_same_optimum(order):
    chain = build_chain(order)
    by_gradient = chain.fit_map(INCOMPLETE, method="gradient").params["transition"]
    np.testing.assert_allclose(
        by_gradient, chain.fit_map(INCOMPLETE).params["transition"], atol=1e-4
    )


@pytest.mark.parametrize(
    ("data", "concentration", "given"),
    [
        (INCOMPLETE, np.full((2, 2), 1.1), None),
        (INCOMPLETE, np.full((2, 2), 0.02), None),
        (INCOMPLETE, np.array([[8.0, 1], [2, 3]]), 2),
        (INCOMPLETE, np.full((2, 2, 2), 0.7), None),
        # Staying and alternating explain every second step equally well.
        ([[0, _] * 6 + [0], [1, _] * 4 + [1]], np.ones((2, 2)), None),
        ([[0, _, _, 2, 2, _, 0, 1, _, _, _, 1]], np.array([[1, 1, 0], [0, 1, 1], [1, 0, 2]]), None),
    ],
)
def test_evidence_sums_over_all_completions(data, concentration, given):
    n_states = concentration.shape[-1]
    rows = bh.DirichletRows(concentration, allowed=concentration > 0)
    chain = bh.MarkovChain(n_states, transition=rows, order=concentration.ndim - 1)
    estimate = chain.log_evidence(data, given=given)
    assert (
        abs(estimate.value - np.log(reference.compute_posterior(data, concentration, given)[0]))
        < 4 * estimate.se
        < 0.3
    )
    assert (
        abs(
            estimate.value - np.log(reference.compute_posterior(data, 10 * concentration, given)[0])
        )
        > 4 * estimate.se
    )


def test_standard_error_matches_the_variation_over_seeds():
    data = reference.simulate_path(reference.sample_transition_array(3, 1), 300, missing_rate=0.4)
    estimate = [bh.MarkovChain().log_evidence(data, draws=500, seed=seed) for seed in range(25)]
    ratio = np.std([item.value for item in estimate], ddof=1) / np.mean(
        [item.se for item in estimate]
    )
    assert (
        0.55 < ratio < 1.45
    )  # three standard compute_max_z_score of a standard deviation of 25 values


def test_low_effective_sample_size_falls_back_to_bridge_sampling(monkeypatch):
    monkeypatch.setattr(markov_chain, "MIN_EFFECTIVE_SAMPLE_SIZE", np.inf)
    estimate = build_chain(1).log_evidence(INCOMPLETE, given=2, draws=10)
    expected = np.log(reference.compute_posterior(INCOMPLETE, np.full((2, 2), 1.1), 2, INITIAL)[0])
    assert abs(estimate.value - expected) < 4 * estimate.se < 0.05


def test_stationary_start_matches_quadrature():
    data = [[0, 0, 1], [0, 1, 1], [0, 0], [_, 1]]
    p, q = np.meshgrid(*[(np.arange(1000) + 0.5) / 1000] * 2)
    likelihood = (q / (p + q)) ** 3 * (1 - p) ** 2 * p**2 * (1 - q) * p / (p + q)
    chain = bh.MarkovChain(transition=bh.DirichletRows(1.0), initial="stationary")
    estimate = chain.log_evidence(data)
    assert abs(estimate.value - np.log(likelihood.mean())) < 4 * estimate.se < 0.1
    assert chain.fit_ml(data).log_likelihood() == pytest.approx(np.log(likelihood.max()), abs=5e-3)


def test_long_run_of_missing_steps_does_not_underflow():
    fit = bh.MarkovChain(2).with_parameters(transition=[[0.5, 0.5], [0, 1]])
    assert fit.log_likelihood([0, *[_] * 4999, 0]) == pytest.approx(5000 * np.log(0.5))
    assert fit.log_likelihood([1, _, 0]) == -np.inf


def test_unobserved_states_keep_their_names():
    fit = bh.MarkovChain(["x", "y", "z", "w"]).fit_map(["y", _, "y"])
    assert fit.states == ("x", "y", "z", "w")
    assert fit.viterbi().states.values[[0, 2]].tolist() == ["y", "y"]


@pytest.mark.parametrize("order", [1, 2])
def test_missing_leading_step_leaves_data_possible(order):
    chain = bh.MarkovChain(3, transition=bh.DirichletRows(allowed="left-to-right"), order=order)
    assert np.isfinite(chain.fit_map([[_, 2, 2], [1, _, 2]]).log_likelihood())


def test_known_states_replace_missing_steps():
    fit = bh.MarkovChain().fit_ml([0, _, 1, 0], known_states=[_, 1, 1, _])
    assert fit.method == "exact"
    np.testing.assert_allclose(fit.params["transition"], [[0, 1], [0.5, 0.5]])


@pytest.mark.parametrize("seed", range(4))
def test_competing_modes_are_reported(seed):
    fit = bh.MarkovChain().fit_ml([[0, _] * 20 + [0], [1, _] * 20 + [1]], seed=seed)
    assert fit.search.n_starts > 1
    assert fit.search.rivals[0] == pytest.approx(0, abs=0.01)
    assert any("competing mode" in message for message in fit.warnings)


def test_gibbs_draws_of_initial_equal_those_of_transition_at_order_zero():
    fit = build_chain(0).sample(INCOMPLETE, method="gibbs", draws=5, seed=0, progressbar=False)
    np.testing.assert_array_equal(fit.draws["initial"], fit.draws["transition"])
