"""The methods of `Fit` for observed chains."""

import numpy as np
import pytest

import bayeshmm as bh
from tests.markov_chain import reference

NAMES = np.array(["dry", "wet"])


@pytest.fixture(scope="module", params=[0, 1, 2])
def case(request):
    transition = 0.2 + 0.6 * reference.sample_transition_array(2, request.param, seed=5)
    data = NAMES[reference.simulate_path(transition, 400)]
    return bh.MarkovChain(order=request.param), transition, data


def test_fit_to_simulated_data_recovers_the_transitions(case):
    chain, transition, _ = case
    simulated = chain.with_parameters(transition=transition).simulate(50_000, seed=0)
    np.testing.assert_array_equal(simulated["states"], simulated["y"])
    # Each row has over 4,000 transitions, so this is four standard errors.
    np.testing.assert_allclose(
        chain.fit_ml(simulated["y"]).params["transition"], transition, atol=0.03
    )


def test_forecast_starts_from_the_last_history(case):
    chain, _, data = case
    fit = chain.fit_ml(data)
    history = np.searchsorted(NAMES, data[len(data) - chain.order :])
    row = fit.params["transition"].values[tuple(history)]
    np.testing.assert_allclose(fit.forecast(steps=2).state_probabilities[0], row)


def test_long_run_behavior_matches_simulation(case):
    chain, transition, _ = case
    fit = chain.with_parameters(transition=transition)
    path = fit.simulate(200_000, seed=1)["states"].values
    assert fit.stationary().values[1] == pytest.approx(path.mean(), abs=0.01)
    n_visits = np.count_nonzero(np.diff(path) == 1)
    assert fit.dwell_times().values[1] == pytest.approx(path.sum() / n_visits, rel=0.03)
    assert fit.predictive_transition().values[0, 1] == pytest.approx(
        n_visits / (1 - path).sum(), abs=0.01
    )


def test_estimate_tables_agree(case):
    chain, transition, data = case
    ml, posterior = chain.fit_ml(data), chain.sample(data, draws=200, seed=0)
    estimates = bh.compare_estimates(ml, posterior)
    np.testing.assert_allclose(estimates["ML"], estimates["posterior mean"], atol=0.03)
    np.testing.assert_allclose(posterior.summary()["mean"], estimates["posterior mean"])
    np.testing.assert_allclose(
        estimates["posterior mean"][: transition.size],
        posterior.params["transition"].values.ravel(),
    )


def test_model_checks_accept_an_exact_posterior(case):
    chain, transition, data = case
    posterior = chain.sample(data, draws=200, seed=0)
    assert abs(posterior.residuals(seed=0).mean()) < 4 / np.sqrt(len(data))
    assert 0 < posterior.loo().p < 3 * transition.size
    assert posterior.sample_predictive(draws=3, seed=0)["posterior_predictive"]["y"].shape == (
        1,
        3,
        400,
    )
    assert posterior.idata["observed_data"]["y"].size == 400
    np.testing.assert_array_equal(posterior.sample_paths(draws=2), [data, data])


def test_lfo_matches_explicit_refits(case):
    chain, _, data = case
    result = chain.fit_map(data[:60]).lfo(min_observations=57, progressbar=False)
    terms = [
        chain.fit_map(data[:t]).log_score(data[t : t + 1], continues=True) for t in (57, 58, 59)
    ]
    assert result.elpd == pytest.approx(sum(terms))


def test_renaming_states_keeps_the_symbols_of_the_data(case):
    chain, _, data = case
    fit = chain.fit_ml(data)
    renamed = fit.rename_states(["D", "W"])
    assert all(
        list(labels) == ["D", "W"] for labels in renamed.params["transition"].indexes.values()
    )
    assert renamed.log_likelihood(data) == fit.log_likelihood()


def test_markov_chain_adds_only_documented_members_to_hmm():
    added = set(dir(bh.MarkovChain())) - set(dir(bh.HMM(2, bh.Normal())))
    assert {name for name in added if not name.startswith("_")} == {"log_evidence", "order"}


def test_printing_shows_the_prior():
    assert "concentration=1.1" in repr(bh.MarkovChain())
    assert "order 2 with states ['a', 'b']" in repr(bh.MarkovChain(["a", "b"], order=2))


@pytest.mark.parametrize("method_name", ["fit_ml", "sample"])
def test_saved_fit_round_trips(case, method_name, tmp_path):
    chain, _, data = case
    fit = getattr(chain, method_name)(data).rename_states(["D", "W"])
    fit.save(tmp_path / "fit.nc")
    loaded = bh.load(tmp_path / "fit.nc")
    assert loaded.params.identical(fit.params)
    assert (loaded.method, loaded.log_score(data[:9])) == ("exact", fit.log_score(data[:9]))


@pytest.mark.filterwarnings("ignore::bayeshmm.FitWarning")
@pytest.mark.parametrize("order", [0, 1, 2])
def test_integer_data_informative_prior_and_known_values_round_trip(order, tmp_path):
    transition, data = (
        reference.sample_transition_array(2, order),
        np.array([0, 1, 1, 0, 0, 0, 1, 0]),
    )
    chain = bh.MarkovChain(transition=bh.DirichletRows.around(transition, 40), order=order)
    for fit in (chain.sample(data, draws=3), chain.with_parameters(transition=transition)):
        fit.save(tmp_path / "fit.nc")
        assert bh.load(tmp_path / "fit.nc").log_score(data) == fit.log_score(data)


@pytest.mark.filterwarnings("ignore::bayeshmm.FitWarning")
def test_chain_with_one_state_has_a_summary():
    assert (bh.MarkovChain().sample("aaaa", draws=10).summary()["mean"] == 1).all()


@pytest.mark.filterwarnings("ignore::bayeshmm.FitWarning")
def test_predictive_transition_of_an_absorbing_history():
    fit = bh.MarkovChain(order=2).fit_ml([0, 0, 1, 0, 1, 1, 1])
    np.testing.assert_allclose(fit.predictive_transition(), [[0, 1], [0, 1]])


def test_plots_show_one_observed_variable(case):
    import matplotlib.pyplot as plt

    chain, _, data = case
    fit = chain.fit_map(data)
    assert len(bh.plot_influence(fit).get_yticks()) == 1
    np.testing.assert_allclose(
        bh.plot_transition(fit).images[0].get_array(), fit.predictive_transition()
    )
    plt.close("all")
