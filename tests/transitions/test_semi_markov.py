from itertools import groupby, product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import bayeshmm as bh
from bayeshmm.fit import get_fitted_model
from bayeshmm.inference import Objective
from bayeshmm.transitions.semi_markov import compute_count_hazards, compute_residual_hazards

pytestmark = pytest.mark.filterwarnings("ignore::bayeshmm.FitWarning")

Y = np.array([0.3, 1.9, 2.4, np.nan, 1.1, -0.2, 4.0])
MU = np.array([0.0, 2.0, 4.0])
JUMP = np.array([[0, 0.7, 0.3], [0.5, 0, 0.5], [0.2, 0.8, 0]])
DWELL_MU = np.array([0.6, 2.0, 4.5])
HAZARD = np.array([[0.1, 0.5, 0.3], [0.4, 0.1, 0.2], [0.6, 0.3, 0.7]])
DWELL_VALUES = {
    "poisson": {"dwell_mu": DWELL_MU},
    "negative_binomial": {"dwell_mu": DWELL_MU, "dwell_alpha": 2.5},
    "free": {"hazard": HAZARD},
}


def declare_hmm(dwell, initial=None):
    return bh.HMM(3, bh.Normal(), transition=bh.SemiMarkov(dwell, 3), initial=initial)


def build_known_fit(dwell, initial=None, **values):
    defaults = {"mu": MU, "sigma": 1, "jump": JUMP} | DWELL_VALUES[dwell]
    return declare_hmm(dwell, initial).with_parameters(**defaults | values)


def compute_dwell_pmf(dwell, state):
    """Return the masses of the dwell times 1 to 2,000, with a geometric tail from 3 on."""
    if dwell == "free":
        hazard = HAZARD[state]
        head, rate = np.array([hazard[0], (1 - hazard[0]) * hazard[1]]), hazard[2]
    else:
        mean = DWELL_MU[state]
        count = stats.poisson(mean) if dwell == "poisson" else stats.nbinom(2.5, 2.5 / (2.5 + mean))
        head = count.pmf([0, 1])
        rate = 1 / (count.expect(lambda x: x + 1, lb=2, conditional=True) - 2)
    return np.append(head, (1 - head.sum()) * stats.geom(rate).pmf(np.arange(1, 1999)))


def enumerate_paths(dwell, is_stationary):
    """Return every path and its joint probability with `Y`, as a product over dwells."""
    pmf = np.array([compute_dwell_pmf(dwell, state) for state in range(3)])
    survival = pmf[:, ::-1].cumsum(axis=1)[:, ::-1]
    means = survival.sum(axis=1)
    occupancy = np.linalg.matrix_power(JUMP, 500)[0] * means
    initial, first_pmf = [1 / 3] * 3, pmf
    if is_stationary:
        initial, first_pmf = occupancy / occupancy.sum(), survival / means[:, None]
    density = np.nan_to_num(stats.norm.pdf(Y[:, None], MU), nan=1.0)
    paths, weights = np.array(list(product(range(3), repeat=len(Y)))), []
    for path in paths:
        dwells = [(state, len(list(run))) for state, run in groupby(path)]
        weight = initial[path[0]] * density[np.arange(len(Y)), path].prod()
        for i, (state, length) in enumerate(dwells):
            tail = (pmf if i else first_pmf)[state, length - 1 :]
            is_censored = i == len(dwells) - 1
            weight *= tail.sum() if is_censored else tail[0] * JUMP[state, dwells[i + 1][0]]
        weights.append(weight)
    return paths, np.array(weights)


@pytest.mark.parametrize("initial", [None, "stationary"])
@pytest.mark.parametrize("dwell", DWELL_VALUES)
def test_recursions_match_enumeration(dwell, initial):
    fit = build_known_fit(dwell, initial)
    paths, weights = enumerate_paths(dwell, initial is not None)
    assert fit.log_likelihood(Y) == pytest.approx(np.log(weights.sum()), abs=1e-8)
    smoothed = np.einsum("p,ptk->tk", weights / weights.sum(), np.eye(3)[paths])
    np.testing.assert_allclose(fit.state_probabilities(Y), smoothed, atol=1e-8)
    for path, index in zip(fit.best_paths(Y, n=4), np.argsort(-weights)[:4], strict=True):
        np.testing.assert_array_equal(path.states, paths[index])
        assert path.log_prob == pytest.approx(np.log(weights[index]), abs=1e-8)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.floats(0.01, 200), st.none() | st.floats(0.1, 1e4), st.integers(1, 120))
def test_count_hazards_preserve_the_masses_and_the_mean(mu, alpha, n_ages):
    hazards = compute_count_hazards(np.array(mu), alpha and np.array(alpha), n_ages)
    leave, stay = hazards
    count = stats.poisson(mu) if alpha is None else stats.nbinom(alpha, alpha / (alpha + mu))
    np.testing.assert_allclose(leave + stay, 1, atol=1e-9)
    log_pmf = np.cumsum(np.log(np.append(1, stay[:-1]))) + np.log(leave)
    np.testing.assert_allclose(log_pmf[:-1], count.logpmf(np.arange(n_ages - 1)), atol=1e-7)
    mean = 1 / compute_residual_hazards(hazards, n_ages).leave[0]
    assert mean == pytest.approx(1 + mu, rel=1e-7)
    assert stay[-1] > 0


@pytest.mark.parametrize("initial", [None, "stationary"])
def test_geometric_dwell_times_give_a_markov_chain(initial):
    hazard = 1 / (1 + DWELL_MU)
    matrix = np.diag(1 - hazard) + hazard[:, None] * JUMP
    hmm = bh.HMM(3, bh.Normal(), initial=initial)
    markov = hmm.with_parameters(mu=MU, sigma=1, transition=matrix)
    for fit in (
        build_known_fit("negative_binomial", initial, dwell_alpha=1),
        build_known_fit("free", initial, hazard=np.tile(hazard[:, None], 3)),
    ):
        assert fit.log_likelihood(Y) == pytest.approx(markov.log_likelihood(Y), abs=1e-10)
        forecasts = [x.forecast(Y, steps=4, draws=2).state_probabilities for x in (fit, markov)]
        np.testing.assert_allclose(*forecasts, atol=1e-10)
        np.testing.assert_allclose(fit.stationary(), markov.stationary(), atol=1e-10)


def test_mean_dwell_time_is_one_plus_dwell_mu():
    np.testing.assert_allclose(build_known_fit("poisson").dwell_times(), 1 + DWELL_MU)


def test_simulated_dwell_times_follow_the_dwell_distribution():
    states = build_known_fit("poisson").simulate(40_000, seed=0)["states"].to_numpy()
    lengths = np.array([len(list(run)) for state, run in groupby(states) if state == 1])
    counts = np.bincount(np.minimum(lengths, 6))[1:]
    declared, geometric = compute_dwell_pmf("poisson", 1)[:5], stats.geom(1 / 3).pmf(range(1, 6))
    for head, is_correct in ((declared, True), (geometric, False)):
        test = stats.chisquare(counts, len(lengths) * np.append(head, 1 - head.sum()))
        assert (test.pvalue > 0.001) == is_correct


@pytest.fixture(scope="module", params=DWELL_VALUES)
def recovery(request):
    """The true model, data simulated from it, and the ML fit to that data."""
    truth = build_known_fit(request.param, sigma=0.5)
    y = truth.simulate(1500, seed=1)["y"].to_numpy()
    return truth, y, declare_hmm(request.param).fit_ml(y)


def test_maximum_likelihood_recovers_the_parameters(recovery):
    truth, y, fit = recovery
    assert fit.log_likelihood() > truth.log_likelihood(y)
    np.testing.assert_allclose(fit.params["mu"], MU, atol=0.1)
    np.testing.assert_allclose(fit.dwell_times(), truth.dwell_times(), rtol=0.2)
    assert fit.summary().loc["jump[0, 1]", "se"] == pytest.approx(0.04, abs=0.02)


def test_saved_fit_has_the_same_likelihood(recovery, tmp_path):
    *_, fit = recovery
    fit.save(tmp_path / "fit.nc")
    assert bh.load(tmp_path / "fit.nc").log_likelihood() == fit.log_likelihood()


def test_count_distribution_warns_of_a_heavy_geometric_tail(recovery):
    *_, fit = recovery
    has_warning = any("exceed max_dwell=3" in message for message in fit.warnings)
    assert has_warning == ("dwell_mu" in fit.params)


def test_known_states_determine_the_state_order():
    simulated = build_known_fit("poisson", sigma=0.5).simulate(300, seed=2)
    labels = np.where(np.arange(300) < 60, 2 - simulated["states"].to_numpy(), np.nan)
    fit = declare_hmm("poisson").fit_map(simulated["y"].to_numpy(), known_states=labels)
    np.testing.assert_allclose(fit.params["mu"], MU[::-1], atol=0.3)


@pytest.mark.parametrize("initial", [None, "stationary"])
def test_gibbs_matches_quadrature(initial):
    """The emissions determine the states, and only one row of `jump` is free."""
    allowed = np.array([[0, 1, 1], [1, 0, 0], [1, 0, 0]])
    transition = bh.SemiMarkov("free", 3, hazard=HAZARD, allowed=allowed, concentration=1)
    hmm = bh.HMM(3, bh.Normal(MU, 0.01), transition=transition, initial=initial)
    truth = hmm.with_parameters(jump=[[0, 0.85, 0.15], [1, 0, 0], [1, 0, 0]])
    y = list(truth.simulate([4] * 12, seed=3)["y"].to_numpy().reshape(12, 4))
    grid = np.linspace(0.005, 0.995, 100)
    log_likelihoods = [
        hmm.with_parameters(jump=[[0, p, 1 - p], [1, 0, 0], [1, 0, 0]]).log_likelihood(y)
        for p in grid
    ]
    expected = np.average(grid, weights=np.exp(log_likelihoods - np.max(log_likelihoods)))
    fit = hmm.sample(y, method="gibbs", draws=250, tune=10, seed=0, progressbar=False)
    row = fit.summary().loc["jump[0, 1]"]
    standard_error = row["sd"] / np.sqrt(row["ess_bulk"])
    assert abs(row["mean"] - expected) < 4 * standard_error
    assert abs(row["mean"] - 0.5) > 4 * standard_error


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dwell", "initial"), [("negative_binomial", "stationary"), ("free", None)]
)
def test_pymc_gradient_vanishes_at_the_em_mode(dwell, initial):
    y = build_known_fit(dwell, initial, sigma=0.5).simulate(600, seed=4)["y"].to_numpy()
    fitted = get_fitted_model(declare_hmm(dwell, initial).fit_map(y, method="em"))
    objective = Objective(fitted.model, fitted.observations, fitted.model.parameters)
    evaluate = objective.compiled_density.get_value_and_gradient(prior=True, jacobian=False)
    value, gradient = evaluate(objective.parameters.unconstrain_draws(fitted.point)[0])
    assert value == pytest.approx(objective.compute_value(fitted.point)[0], abs=1e-7)
    assert abs(gradient).max() < 0.02


@pytest.mark.parametrize(
    ("states", "arguments", "error", "message"),
    [
        (3, {"max_dwell": 10**9}, ValueError, "3,000,000,000 trellis states, over the limit"),
        (3, {"max_dwell": 0}, ValueError, "max_dwell"),
        (3, {"dwell": "weibull"}, ValueError, "dwell"),
        (3, {"dwell": "poisson", "hazard": 0.1}, TypeError, "takes dwell_mu, not hazard"),
        (3, {"dwell_mu": [1, -2, 3]}, ValueError, r"dwell_mu\[1\]"),
        (3, {"jump": np.full((3, 3), 1 / 3)}, ValueError, r"jump\[0, 0\]"),
        (1, {}, ValueError, "no other state to jump to"),
    ],
)
def test_invalid_declaration_raises(states, arguments, error, message):
    with pytest.raises(error, match=message):
        bh.HMM(states, bh.Normal(), transition=bh.SemiMarkov(**arguments))
