"""The marginal likelihood, and the selection of the number of states."""

import arviz as az
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

import bayeshmm as bh
from bayeshmm.fit import get_fitted_model
from bayeshmm.model_wrapper import get_declared_model
from tests.results.helpers import (
    KNOWN_FIT,
    NORMAL_HMM,
    SHORT_COUNTS,
    build_poisson_family,
    build_poisson_hmm,
    call_without_warnings,
    enumerate_log_evidence,
    get_posterior,
    get_series,
    run_gibbs,
)

CYCLE = np.eye(3) + np.roll(np.eye(3), 1, axis=1)


def estimate_evidence(fit, seed=1):
    return call_without_warnings(fit.log_evidence, seed=seed, progressbar=False)


@pytest.mark.parametrize(
    ("concentration", "shape", "known_states"),
    [
        (np.full((1, 1), 1.1), 2.0, None),
        (np.full((2, 2), 1.1), 2.0, None),
        (np.full((3, 3), 1.1), 2.0, None),  # one state too many, so the six modes overlap
        (np.full((3, 3), 1.1), np.array([1.0, 1.0, 4.0]), None),
        (np.full((3, 3), 1.1), 2.0, {0: 1}),
        (2 * CYCLE, 2.0, None),  # invariant under rotations, but under no transposition
    ],
)
def test_evidence_equals_enumeration(concentration, shape, known_states):
    transition = bh.DirichletRows(concentration, allowed=concentration > 0)
    labels = known_states and [known_states.get(t) for t in range(len(SHORT_COUNTS))]
    hmm = build_poisson_hmm(len(concentration), shape, transition=transition)
    result = estimate_evidence(run_gibbs(hmm, SHORT_COUNTS, draws=1000, known_states=labels))
    expected = enumerate_log_evidence(SHORT_COUNTS, concentration, shape, known_states)
    assert abs(float(result) - expected) < 3.5 * result.se
    # Miscounting the permutations would cause an error of at least log 2.
    assert result.se < 0.05
    assert not result.priors_from_data


def test_evidence_counts_permutations_that_the_chains_never_visit():
    y, shape = np.array([0, 1, 0, 19, 22, 50, 55]), np.array([2.0, 2.2, 2.2])
    result = estimate_evidence(run_gibbs(build_poisson_hmm(3, shape), y, draws=1000))
    expected = enumerate_log_evidence(y, np.full((3, 3), 1.1), shape)
    assert abs(result.value - expected) < 3.5 * result.se < 0.2


@pytest.mark.slow
def test_standard_error_of_the_evidence_is_calibrated():
    expected, z_scores = enumerate_log_evidence(SHORT_COUNTS, np.full((3, 3), 1.1)), []
    for seed in range(40):
        result = estimate_evidence(run_gibbs(build_poisson_hmm(3), SHORT_COUNTS, seed=seed), seed)
        z_scores.append((result.value - expected) / result.se)
    assert abs(np.mean(z_scores)) < 3.5 / 40**0.5
    assert abs(np.std(z_scores) - 1) < 3.5 / 80**0.5


@pytest.mark.slow
def test_evidence_of_an_angle_near_pi_equals_quadrature():
    y, hmm = np.array([3.0, -2.6]), bh.HMM(1, bh.VonMises(kappa=0.6))
    prior = get_declared_model(hmm.resolve(y)).parameters["mu"].prior

    def compute_joint_density(mu):
        prior_density = np.exp(prior.compute_log_density(np.c_[mu])[0])
        return stats.vonmises.pdf(y, 0.6, mu).prod() * prior_density

    result = estimate_evidence(call_without_warnings(hmm.sample, y, seed=1, progressbar=False))
    expected = np.log(integrate.quad(compute_joint_density, -np.pi, np.pi)[0])
    assert abs(result.value - expected) < 3.5 * result.se


@pytest.mark.slow
def test_evidence_counts_the_permutations_of_mixture_components():
    hmm = bh.HMM(2, bh.Mixture(build_poisson_family(), 2))
    fit = run_gibbs(hmm, SHORT_COUNTS[[0, 2, 3, 6, 7]], draws=2000)
    fitted, result = get_fitted_model(fit), estimate_evidence(fit)
    # With so little data, the mean likelihood over prior draws is precise enough.
    draws = fitted.model.parameters.sample_prior(np.random.default_rng(1), 400_000)
    likelihood = np.exp(fitted.model.build_trellis(draws, fitted.observations).log_likelihood())
    error = np.hypot(result.se, stats.sem(likelihood.ravel()) / likelihood.mean())
    assert abs(result.value - np.log(likelihood.mean())) < 3.5 * error < 0.3


def test_evidence_warns_about_priors_that_depend_on_the_data():
    with pytest.warns(bh.FitWarning, match="scaled to this data"):
        assert get_posterior().log_evidence(progressbar=False).priors_from_data


def test_evidence_rejects_a_point_estimate():
    with pytest.raises(ValueError, match="needs a posterior"):
        NORMAL_HMM.fit_ml(get_series()).log_evidence()


def test_evidence_rejects_a_fit_without_data():
    with pytest.raises(ValueError, match="known parameters"):
        KNOWN_FIT.log_evidence()


def test_arviz_compare_converts_evidence_to_model_probabilities():
    fits = {n: run_gibbs(build_poisson_hmm(n), SHORT_COUNTS) for n in (2, 3)}
    evidence = {n: estimate_evidence(fit) for n, fit in fits.items()}
    weights = az.compare(evidence, method="pseudo-bma", round_to="none")["weight"]
    assert_allclose(np.log(weights[2] / weights[3]), evidence[2].value - evidence[3].value)


@pytest.mark.parametrize("n", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_select_states_finds_the_true_number(n):
    matrix = 0.85 * np.eye(n) + 0.15 / n
    truth = bh.HMM(n, bh.Normal()).with_parameters(transition=matrix, mu=5 * np.arange(n), sigma=1)
    y = truth.simulate([200, 200], seed=1)["y"]
    options = {"seed": 1, "draws": 500, "tune": 100, "progressbar": False}
    with pytest.warns(bh.FitWarning, match="scaled to this data") as caught:
        table = bh.select_states(NORMAL_HMM, y, range(1, n + 2), **options)
    # loo may be unreliable for a wrong number of states. No other warning is emitted.
    assert all("loo is likely too high" in str(warning.message) for warning in caught.list[:-1])
    assert table["pareto_k"][n] < 0.7
    assert table["bic"].idxmin() == table["evidence"].idxmax() == n
    assert table["loo"].max() - table["loo"][n] <= 2 * table["loo_diff_se"][n]
    assert table["loo"].max() - table["loo"][n - 1] > 4 * table["loo_diff_se"][n - 1]
    assert table["converged"][n]


@pytest.mark.filterwarnings("ignore::bayeshmm.FitWarning")
def test_select_states_keeps_a_silent_start():
    y = np.r_[5.0, np.zeros(15), np.full(15, 5.0)] + np.sin(np.arange(31))
    emission = bh.Normal(mu=[0, 5], sigma=1)
    silent, ordinary = (
        bh.HMM(2, emission, initial=[0.99, 0.01], silent_start=flag) for flag in (True, False)
    )
    table = bh.select_states(silent, y, [2], draws=100, tune=20, seed=0, progressbar=False)
    actual = table.loc[2, "log_likelihood"]
    assert actual == pytest.approx(silent.fit_ml(y).log_likelihood(), abs=1e-6)
    assert actual > ordinary.fit_ml(y).log_likelihood() + 1


def test_select_states_rejects_a_model_with_per_state_arrays():
    with pytest.raises(ValueError, match="pass a function"):
        bh.select_states(bh.HMM(2, bh.Normal(sigma=[1, 2])), get_series(), [2, 3])


def test_select_states_rejects_a_function_that_returns_another_number_of_states():
    with pytest.raises(ValueError, match=r"model\(3\) has 2 states"):
        bh.select_states(lambda n: NORMAL_HMM, get_series(), [3])


def test_select_states_accepts_a_function_of_the_number_of_states():
    def build_hmm(n_states):
        return build_poisson_hmm(n_states, np.arange(1.0, n_states + 1))

    table = bh.select_states(build_hmm, SHORT_COUNTS, [2], seed=1, tune=50, progressbar=False)
    expected = enumerate_log_evidence(SHORT_COUNTS, np.full((2, 2), 1.1), np.array([1.0, 2.0]))
    assert abs(table["evidence"][2] - expected) < 3.5 * table["evidence_se"][2]


@pytest.mark.filterwarnings("ignore:The default priors:bayeshmm.FitWarning")
def test_select_states_warns_once_about_unreliable_loo():
    y = np.r_[get_series()[:40], 30]
    with pytest.warns(bh.FitWarning, match=r"With \[1\] states.*loo") as caught:
        bh.select_states(NORMAL_HMM, y, [1], draws=250, tune=20, seed=0, progressbar=False)
    assert sum("loo" in str(warning.message) for warning in caught) == 1
