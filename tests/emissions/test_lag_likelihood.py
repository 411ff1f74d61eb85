"""Models with lags against path enumeration, and the queries that continue from earlier lags."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.special import logsumexp, softmax

import bayeshmm as bh
from tests.emissions.lag_cases import (
    AR_VALUES,
    CASES,
    INITIAL,
    LOCATION,
    NORMAL_VALUES,
    RHO,
    SIGMA,
    TRANSITION,
)
from tests.emissions.objectives import (
    attach_data,
)

each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@each_case
@settings(max_examples=3)
@given(seed=st.integers(0, 1000), length=st.integers(1, 6))
def test_likelihood_and_decoding_agree_with_enumeration(case, seed, length):
    # Reversed, so that no single path dominates.
    y, fit = case.simulate_data(length, seed)[::-1], case.true_fit
    y = y.reset_index(drop=True) if isinstance(y, pd.DataFrame) else y
    paths, joint = case.enumerate_paths(y)
    assert fit.log_likelihood(y) == pytest.approx(logsumexp(joint), abs=1e-9)
    np.testing.assert_allclose(fit.state_probabilities(y)[:, 1], softmax(joint) @ paths, atol=1e-9)
    if not case.is_silent:
        assert fit.viterbi(y).log_prob == pytest.approx(joint.max(), abs=1e-9)


@each_case
def test_lags_do_not_cross_sequence_boundaries(case):
    parts = [case.simulate_data(length, length) for length in (5, 1, 4)]
    expected = sum(logsumexp(case.enumerate_paths(y)[1]) for y in parts)
    assert case.true_fit.log_likelihood(parts) == pytest.approx(expected)


@each_case
@pytest.mark.parametrize("boundary", [1, 4])
def test_continuation_and_streaming_use_earlier_lags(case, boundary):
    y = case.simulate_data(9)
    total, fit = case.true_fit.log_likelihood(y), attach_data(case.true_fit, y[:boundary])
    remainder = total - fit.log_likelihood()
    assert fit.log_likelihood(y[boundary:], continues=True) == pytest.approx(remainder)
    assert fit.log_likelihood(y[boundary:]) != pytest.approx(remainder)
    rows = y.to_dict("records") if isinstance(y, pd.DataFrame) else y
    filtered = fit.state_probabilities(y, kind="filtered")
    for stream, start, expected in (
        (fit.stream(), 0, total),
        (fit.stream(True), boundary, remainder),
    ):
        actual = [stream.update(row) for row in rows[start:]]
        np.testing.assert_allclose(actual, filtered[start:], atol=1e-12)
        assert stream.log_score == pytest.approx(expected)


def test_named_sequences_continue_from_their_respective_lags():
    case = CASES["mean"]
    frame = pd.DataFrame({"id": list("abababababab"), "y": case.simulate_data(12)})
    true_fit = bh.HMM(2, case.emission, by="id").with_parameters(
        transition=TRANSITION, **case.values
    )
    fit = attach_data(true_fit, frame[:8])
    actual = fit.log_likelihood(frame.iloc[[9, 8, 11, 10]].reset_index(drop=True), continues=True)
    assert actual == pytest.approx(true_fit.log_likelihood(frame) - fit.log_likelihood())


@pytest.mark.parametrize("name", ["intercept", "mean", "mean on second order", "pairs", "symbols"])
def test_forecast_mean_agrees_with_enumeration(name):
    case, n = CASES[name], 20_000
    y = case.simulate_data(4, 3)
    weights, means = [], []
    transition = case.values.get("transition", TRANSITION)
    for path, joint in zip(*case.enumerate_paths(y), strict=True):
        for state in range(2):
            extended = (*path, state)
            weights.append(joint + np.log(transition[extended[-transition.ndim :]]))
            means.append(case.build_reference(y, extended).mean())
    simulation = case.true_fit.forecast(y, steps=2, draws=n, seed=1).draws["y"].values[:, 0]
    error = simulation.std() / np.sqrt(n)
    assert abs(simulation.mean() - softmax(weights) @ means) < 4 * error
    unconditional = case.true_fit.simulate(1, draws=n, seed=1)["y"].values
    assert abs(unconditional.mean() - softmax(weights) @ means) > 4 * error


def test_multistep_forecast_follows_the_recursion():
    fit = bh.HMM(1, bh.AR(2)).with_parameters(
        transition=[[1]], intercept=1, rho=[0.5, -0.3], sigma=1e-12
    )
    actual = fit.forecast([np.array([9.0, 1, 2]), np.array([4.0, 0])], steps=3).mean["y"]
    np.testing.assert_allclose(actual, [1.7, 1.25, 1.115, -0.2, 0.9, 1.51], atol=1e-9)


@each_case
def test_residuals_of_simulated_data_are_independent_standard_normals(case):
    n = 3000
    actual = case.true_fit.residuals(case.simulate_data(n), seed=0)
    for name, array in (actual if isinstance(actual, xr.Dataset) else {"y": actual}).items():
        z = array.values.reshape(n, -1)[:, 0]
        n_given = 2 if name == "a" else case.order
        assert np.isnan(z[:n_given]).all()
        z = z[n_given:]
        assert stats.kstest(z, "norm").pvalue > 1e-3
        assert abs(np.corrcoef(z[1:], z[:-1])[0, 1]) < 4 / np.sqrt(n)


def test_residuals_reject_the_wrong_switching_form():
    wrong = CASES["intercept"].true_fit.residuals(CASES["mean"].simulate_data(3000))
    assert stats.kstest(wrong[2:], "norm").pvalue < 1e-6


@pytest.mark.parametrize("name", ["intercept", "hamilton", "symbols"])
def test_replicates_keep_the_conditioning_values(name):
    case = CASES[name]
    y = case.simulate_data(400)
    replicates = case.true_fit.sample_predictive(y, draws=20, seed=0)["posterior_predictive"][
        "y"
    ].values[0]
    assert (replicates[:, : case.order] == y[: case.order]).all()
    assert replicates[:, case.order].std() > 0
    # Each replicate is a draw from the model, given its own lags.
    z = case.true_fit.residuals(list(replicates), seed=0).values
    assert stats.kstest(z[~np.isnan(z)], "norm").pvalue > 1e-3


def test_simulation_starts_from_the_stationary_distribution():
    hmm = bh.HMM(1, bh.AR(1))
    known = hmm.with_parameters(transition=[[1]], intercept=100, rho=0.9, sigma=1)
    first = known.simulate(1, draws=4000, seed=0)["y"].values.ravel()
    assert stats.kstest(first, stats.norm(1000, 0.19**-0.5).cdf).pvalue > 1e-3


def build_random_walk():
    return bh.HMM(1, bh.AR(1)).with_parameters(transition=[[1]], intercept=0, rho=1, sigma=1)


def test_nonstationary_simulation_starts_at_zero():
    assert abs(build_random_walk().simulate(1, seed=0)["y"]) < 5


def test_simulation_of_a_fit_starts_from_its_data():
    walk = build_random_walk()
    fitted = attach_data(walk, [np.nan, 500.0, 501, 503])
    assert (abs(fitted.simulate([1, 1], seed=0)["y"] - 500) < 5).all()


def test_special_cases_equal_the_simpler_model():
    y = CASES["silent"].simulate_data(30)

    def compute_score(emission, data=y, initial=INITIAL, options=None, **values):
        hmm = bh.HMM(2, emission, initial=initial, **options or {})
        return hmm.with_parameters(
            **{"transition": TRANSITION, "sigma": SIGMA} | values
        ).log_likelihood(data)

    conditional = compute_score(bh.Normal(), np.append([np.nan] * 2, y[2:]), mu=LOCATION)
    assert compute_score(bh.AR(2), intercept=LOCATION, rho=0) == pytest.approx(conditional)
    assert compute_score(bh.AR(2, switching="mean"), mu=LOCATION, rho=0) == pytest.approx(
        conditional
    )
    second = {"transition": bh.DirichletRows(order=2)}
    assert compute_score(bh.Normal(), options=second, mu=LOCATION) == pytest.approx(
        compute_score(bh.Normal(), **NORMAL_VALUES)
    )
    delayed = compute_score(bh.Normal(), initial=INITIAL @ TRANSITION, mu=LOCATION)
    assert compute_score(bh.Normal(), options={"silent_start": True}, mu=LOCATION) == pytest.approx(
        delayed
    )
    assert compute_score(bh.OnTransitions(bh.Normal()), mu=LOCATION) == pytest.approx(delayed)
    vector = bh.HMM(2, bh.VAR(2), initial=INITIAL).with_parameters(
        transition=TRANSITION,
        intercept=LOCATION[:, None],
        rho=RHO[..., None, None],
        cov=SIGMA[:, None, None] ** 2,
    )
    assert vector.log_likelihood(y[:, None]) == pytest.approx(compute_score(bh.AR(2), **AR_VALUES))


def test_missing_values_at_either_end_are_marginalized():
    case = CASES["mean"]
    y, fit = case.simulate_data(8), case.true_fit
    assert fit.log_likelihood(np.append(y, np.nan)) == pytest.approx(fit.log_likelihood(y))
    delayed = bh.HMM(2, case.emission, initial=INITIAL @ TRANSITION).with_parameters(
        transition=TRANSITION, **case.values
    )
    assert fit.log_likelihood(np.append(np.nan, y)) == pytest.approx(delayed.log_likelihood(y))


def test_missing_value_that_is_needed_as_a_lag_is_rejected():
    case = CASES["mean"]
    y, fit = case.simulate_data(8), case.true_fit
    with pytest.raises(ValueError, match=r"step 5 of sequence 1 follows a missing value.*restart"):
        fit.log_likelihood([y, np.insert(y, 4, np.nan)])
    with pytest.raises(ValueError, match="needs the last 2 values"):
        fit.forecast(np.append(y, np.nan))
    with pytest.raises(ValueError, match="step 0 of sequence 0 follows a missing value"):
        attach_data(case.true_fit, np.append(y, [np.nan] * 3)).log_likelihood(y, continues=True)
    stream = fit.stream()
    for value in (None, 1.0, None, None, None):
        stream.update(value)
    with pytest.raises(ValueError, match="step 5 of the stream follows a missing value"):
        stream.update(1.0)


def test_partly_missing_vector_is_rejected():
    rows = CASES["vector"].simulate_data(5)
    rows[4, 1] = np.nan
    with pytest.raises(ValueError, match="step 4 of sequence 0 is partly missing"):
        CASES["vector"].true_fit.log_likelihood(rows)


def test_restart_conditions_on_the_values_after_a_missing_one():
    case = CASES["intercept"]
    y = np.insert(case.simulate_data(9), 4, np.nan)
    fit = bh.HMM(2, bh.AR(2, gaps="restart"), initial=INITIAL).with_parameters(
        transition=TRANSITION, **AR_VALUES
    )
    terms = np.zeros((10, 2))
    for t in (2, 3, 7, 8, 9):
        terms[t] = [case.compute_log_density(y[: t + 1], [state]) for state in range(2)]
    expected = bh.trellis.log_likelihood(INITIAL, TRANSITION, terms)
    assert fit.log_likelihood(y) == pytest.approx(expected)
    stream = fit.stream()
    for value in y:
        stream.update(value)
    assert stream.log_score == pytest.approx(expected)


def test_loo_is_by_sequence_only():
    case = CASES["intercept"]
    parts = [case.simulate_data(6, seed) for seed in range(3)]
    fit = attach_data(case.true_fit, parts)
    with pytest.raises(ValueError, match=r"also a lag.*lfo"):
        fit.loo()
    with pytest.raises(ValueError, match="also a lag"):
        fit.sample_predictive(given="others")
    assert fit.loo(by="sequence").elpd == pytest.approx(fit.log_likelihood())


def test_on_transitions_supports_loo_by_step():
    case = CASES["pairs"]
    y = case.simulate_data(5).astype(float)
    held_out = [
        case.true_fit.log_likelihood(np.where(np.arange(5) == t, np.nan, y)) for t in range(5)
    ]
    expected = case.true_fit.log_likelihood(y) - np.array(held_out)
    np.testing.assert_allclose(case.true_fit.loo(y).elpd_i, expected)


@pytest.mark.parametrize("name", ["hamilton", "silent", "pairs"])
def test_chain_summaries_ignore_state_augmentation(name):
    fit = CASES[name].true_fit
    np.testing.assert_allclose(fit.stationary(), [2 / 3, 1 / 3])
    np.testing.assert_allclose(fit.predictive_transition(3), np.linalg.matrix_power(TRANSITION, 3))
    np.testing.assert_allclose(fit.dwell_times(), [10, 5])


def test_absorbing_chain_summaries_ignore_state_augmentation():
    matrix = np.array([[0.75, 0.25], [0.0, 1.0]])
    case = CASES["hamilton"]
    fit = case.hmm.with_parameters(transition=matrix, **case.values)
    np.testing.assert_allclose(fit.predictive_transition(2), matrix @ matrix)
    np.testing.assert_allclose(fit.dwell_times(), [4, np.inf])


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: bh.AR(0), "order"),
        (lambda: bh.AR(1.5), "order"),
        (lambda: bh.AR(10**9), "at most 200"),
        (lambda: bh.AR(1, switching="level"), "switching"),
        (lambda: bh.AR(1, gaps="drop"), "gaps"),
        (lambda: bh.AR(1, mu=0), 'switching="mean" has mu'),
        (lambda: bh.AR(1, shared="mu"), "shared"),
        (
            lambda: bh.HMM(2, bh.AR(2, rho=[1, 2, 3])).fit_ml(np.arange(9.0)),
            r"rho has shape \(3,\)",
        ),
        (lambda: bh.HMM(2, bh.AR(4)).fit_ml(np.arange(4.0)), "needs 5 observed values in a row"),
        (lambda: bh.HMM(3, bh.AR(6, switching="mean")), r"3\^6 x 3 trellis states, over the limit"),
        (lambda: bh.HMM(33, bh.OnTransitions(bh.Normal())), "over the limit of 1,024"),
        (lambda: bh.HMM(4, bh.Normal(), transition=bh.DirichletRows(order=6)), "4,096 histories"),
        (lambda: bh.HMM(2, bh.CategoricalAR(12)).fit_ml("ACGT" * 9), "over the limit"),
        (lambda: bh.DirichletRows(order=-1), "order"),
        (lambda: bh.MarkovChain(transition=bh.DirichletRows(order=2), order=3), "has order 2"),
        (lambda: bh.OnTransitions(bh.AR(1, switching="mean")), "earlier states already"),
        (lambda: bh.OnTransitions({"a": bh.Normal()}), "one family"),
        (lambda: bh.HMM(2, bh.Normal(), silent_start="yes"), "silent_start"),
    ],
)
def test_invalid_lag_options_are_rejected(declare, message):
    with pytest.raises((ValueError, TypeError), match=message):
        declare()
