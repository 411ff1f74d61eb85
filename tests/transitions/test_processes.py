from itertools import product

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats

import bayeshmm as bh
from bayeshmm.fit import get_fitted_model
from bayeshmm.inference import Objective, relabel_states
from bayeshmm.parameters import select_draws
from bayeshmm.trellis.batch import ChainArrays, Trellis
from bayeshmm.trellis.product import build_product_operator

pytestmark = pytest.mark.filterwarnings("ignore::bayeshmm.FitWarning")

MATRICES = np.array(
    [[[0.95, 0.05], [0.1, 0.9]], [[0.9, 0.1], [0.2, 0.8]], [[0.97, 0.03], [0.1, 0.9]]]
)
EFFECTS = np.array([1.0, 2.5, 4.2])
TO_STATE_1 = np.array([[[0.05, 0.3], [0.8, 0.95]], [[0.1, 0.9], [0.4, 0.7]]])
COUPLED_TABLE = np.stack([1 - TO_STATE_1, TO_STATE_1], axis=-1)
FAMILIES = {"a": bh.Normal(), "b": bh.Poisson()}
EMISSION_VALUES = {"a_mu": [0, 3], "a_sigma": 1, "b_mu": [1, 8]}
MODELS = {
    "factorial": (
        bh.HMM(2, bh.Normal(), transition=bh.Factorial(3)),
        {"mu": 1, "sigma": 0.3, "effect": EFFECTS, "transition": MATRICES},
    ),
    "coupled": (
        bh.HMM(2, FAMILIES, transition=bh.Coupled()),
        EMISSION_VALUES | {"transition": COUPLED_TABLE},
    ),
}


def simulate_case(kind, n_steps, seed=0):
    """Return the model, its true fit, and simulated data and states."""
    hmm, values = MODELS[kind]
    truth = hmm.with_parameters(**values)
    simulated = truth.simulate(n_steps, seed=seed)
    if kind == "factorial":
        data = simulated["y"].to_numpy()
    else:
        data = pd.DataFrame({column: simulated[column] for column in FAMILIES})
    return hmm, truth, data, simulated["states"].to_numpy()


@pytest.fixture(scope="module", params=MODELS)
def posterior(request):
    hmm, _, data, _ = simulate_case(request.param, 400)
    return hmm.sample(data, method="gibbs", draws=100, tune=20, chains=2, seed=0, progressbar=False)


def get_process_names(fit):
    return fit.params["process"].to_numpy().tolist()


def compute_joint_probability(kind, path, data):
    """Return the joint probability of a (time, process) path and the data."""
    processes, sources, targets = np.arange(path.shape[1]), path[:-1], path[1:]
    if kind == "factorial":
        transitions = MATRICES[processes, sources, targets]
        density = stats.norm.pdf(data, 1 + path @ EFFECTS, 0.3)
    else:
        transitions = COUPLED_TABLE[processes, sources[:, :1], sources[:, 1:], targets]
        density = stats.norm.pdf(data["a"], 3 * path[:, 0])
        density *= stats.poisson.pmf(data["b"], 1 + 7 * path[:, 1])
    return 0.5 ** len(processes) * transitions.prod() * density.prod()


@pytest.fixture(scope="module", params=MODELS)
def enumeration(request):
    """A known fit, a short data set, every path, and the joint probability of each."""
    kind = request.param
    _, fit, data, states = simulate_case(kind, 3 + (kind == "coupled"), seed=5)
    paths = np.reshape(list(product((0, 1), repeat=states.size)), (-1, *states.shape))
    return fit, data, paths, np.array([compute_joint_probability(kind, x, data) for x in paths])


def test_likelihood_matches_enumeration(enumeration):
    fit, data, _, weights = enumeration
    assert fit.log_likelihood(data) == pytest.approx(np.log(weights.sum()), abs=1e-10)


def test_decoding_matches_enumeration(enumeration):
    fit, data, paths, weights = enumeration
    smoothed = fit.state_probabilities(data)
    assert smoothed.dims == ("time", "process", "state")
    np.testing.assert_allclose(smoothed[..., 1], np.average(paths, 0, weights), atol=1e-10)
    np.testing.assert_array_equal(fit.viterbi(data).states, paths[weights.argmax()])


def test_selected_process_has_its_marginal_probabilities(enumeration):
    fit, data, *_ = enumeration
    selected = fit.process(get_process_names(fit)[-1])
    expected = fit.state_probabilities(data)[:, -1]
    np.testing.assert_allclose(selected.state_probabilities(data), expected)


def test_known_states_of_one_process_match_enumeration(enumeration):
    fit, data, paths, weights = enumeration
    labels = {get_process_names(fit)[-1]: [None, 1, *[None] * (len(data) - 2)]}
    expected = np.log(weights[paths[:, 1, -1] == 1].sum())
    assert fit.log_likelihood(data, known_states=labels) == pytest.approx(expected, abs=1e-10)


@pytest.mark.parametrize("scale", [1, 2000])
def test_product_operator_matches_the_kronecker_product(scale):
    """Structural zeros and extreme emission densities select the log-space recursion."""
    rng, operator = np.random.default_rng(0), build_product_operator(3, 2)
    matrices = rng.dirichlet(np.ones(3), (2, 3))
    matrices[0] = [[0.7, 0.3, 0], [0, 0.6, 0.4], [0, 0, 1]]
    initial, bounds = np.full((1, 1, 9), 1 / 9), np.array([0, 12, 30])
    factored = ChainArrays(initial, matrices.reshape(1, 1, -1), bounds, operator=operator)
    dense = ChainArrays(initial, np.kron(*matrices).reshape(1, 1, -1), bounds)
    log_emission, uniforms = scale * rng.normal(size=(1, 30, 9)), rng.random((1, 3, 30))
    actual, expected = (Trellis(chain, log_emission).forward() for chain in (factored, dense))
    assert bool(actual.log_space_count) == (scale > 1)
    np.testing.assert_allclose(actual.log_likelihood, expected.log_likelihood, rtol=1e-12)
    np.testing.assert_array_equal(actual.sample(uniforms), expected.sample(uniforms))
    final = expected.compute_final_filter()
    np.testing.assert_allclose(
        factored.continue_from(final).log_initial, dense.continue_from(final).log_initial, atol=1e-9
    )
    smoothed, counts = actual.smooth_with_counts()
    expected_smoothed, joint_counts = expected.smooth_with_counts()
    np.testing.assert_allclose(smoothed, expected_smoothed, atol=1e-9)
    joint_counts = joint_counts.reshape(3, 3, 3, 3)
    expected_counts = [joint_counts.sum((1, 3)), joint_counts.sum((0, 2))]
    np.testing.assert_allclose(counts.reshape(2, 3, 3), expected_counts, atol=1e-8)


def test_one_factorial_process_is_an_ordinary_hmm():
    y = simulate_case("factorial", 200)[2]
    actual = bh.HMM(2, bh.Normal(), transition=bh.Factorial(1), initial="stationary").fit_ml(y)
    expected = bh.HMM(2, bh.Normal(shared="sigma"), initial="stationary").fit_ml(y)
    assert actual.log_likelihood() == pytest.approx(expected.log_likelihood(), abs=1e-5)
    np.testing.assert_allclose(actual.dwell_times()[0], expected.dwell_times(), rtol=1e-3)
    expected_error = expected.summary().loc["sigma", "se"]
    assert actual.summary().loc["sigma", "se"] == pytest.approx(expected_error, 0.01)


def test_uncoupled_processes_are_independent_hmms():
    hmm, _, data, _ = simulate_case("coupled", 50)
    table = np.stack(np.broadcast_arrays(MATRICES[0][:, None], MATRICES[1][None]))
    joint = hmm.with_parameters(transition=table, **EMISSION_VALUES)
    first = bh.HMM(2, bh.Normal([0, 3], 1)).with_parameters(transition=MATRICES[0])
    second = bh.HMM(2, bh.Poisson([1, 8])).with_parameters(transition=MATRICES[1])
    expected = first.log_likelihood(data["a"]) + second.log_likelihood(data["b"])
    assert joint.log_likelihood(data) == pytest.approx(expected)
    np.testing.assert_allclose(joint.predictive_transition(), MATRICES[:2])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", MODELS)
def test_maximum_likelihood_recovers_the_parameters(kind, seed):
    hmm, truth, data, _ = simulate_case(kind, 1500, seed)
    estimates = bh.compare_estimates(fit := hmm.fit_ml(data), truth)
    assert (abs(estimates["ML"] - estimates["known"]) < 4.5 * fit.summary()["se"]).all()


def test_poisson_effects_are_additive_in_the_rate():
    hmm = bh.HMM(2, bh.Poisson(), transition=bh.Factorial(3))
    truth = hmm.with_parameters(mu=2, effect=20 * EFFECTS, transition=MATRICES)
    fit = hmm.fit_map(truth.simulate(1000, seed=0)["y"].to_numpy())
    np.testing.assert_allclose(fit.params["effect"][:, 0], 20 * EFFECTS, rtol=0.1)


@pytest.fixture
def permuted_draws(posterior):
    """The objective, 20 posterior draws, and those draws with random labels."""
    fitted, rng = get_fitted_model(posterior), np.random.default_rng(0)
    model, draws = fitted.model, select_draws(fitted.draws, slice(20))
    n_processes = model.state_mapping.n_processes
    processes = np.tile(np.arange(n_processes), (20, 1))
    if model.chain.transition.get_symmetries().processes:
        processes = rng.permuted(processes, axis=1)
    states = rng.permuted(np.tile(np.arange(2), (20, n_processes, 1)), axis=2)
    permuted = model.permute_states(draws, processes, states)
    assert not np.allclose(permuted["transition"], draws["transition"])
    return Objective(model, fitted.observations, model.parameters), draws, permuted


def test_permuting_labels_preserves_the_likelihood(permuted_draws):
    objective, draws, permuted = permuted_draws
    actual, expected = (objective.build_trellis(x).log_likelihood() for x in (permuted, draws))
    np.testing.assert_allclose(actual, expected)


def test_relabeling_restores_permuted_draws(permuted_draws):
    objective, draws, permuted = permuted_draws
    restored = relabel_states(objective, permuted, select_draws(permuted, [3]))
    for name, values in draws.items():
        np.testing.assert_allclose(restored[name], values, atol=1e-12)


def test_priors_determine_the_process_order():
    y, prior = simulate_case("factorial", 600)[2], pm.Normal.dist([4, 1, 2.5], 0.5)
    hmm = bh.HMM(["off", "on"], bh.Normal(), transition=bh.Factorial(list("pqr"), effect=prior))
    np.testing.assert_allclose(hmm.fit_map(y).params["effect"][:, 0], EFFECTS[[2, 0, 1]], atol=0.2)


def test_known_states_determine_the_process_order():
    hmm, _, y, states = simulate_case("factorial", 600)
    labels = np.where(np.arange(600)[:, None] < 300, states[:, ::-1], np.nan)
    fit = hmm.fit_ml(y, known_states=labels)
    np.testing.assert_allclose(fit.params["effect"][:, 0], EFFECTS[::-1], atol=0.2)


def test_named_exchangeable_processes_raise():
    hmm = bh.HMM(2, bh.Normal(), transition=bh.Factorial(list("pqr")))
    with pytest.raises(ValueError, match="processes 'p' and 'q' are exchangeable"):
        hmm.fit_map(simulate_case("factorial", 600)[2])


def test_named_exchangeable_states_raise():
    hmm = bh.HMM(["low", "high"], FAMILIES, transition=bh.Coupled())
    with pytest.raises(ValueError, match="order_by='mu'"):
        hmm.fit_map(simulate_case("coupled", 50)[2])


def test_results_have_a_process_dimension(posterior):
    assert posterior.stationary().dims == ("chain", "draw", "process", "state")
    lengths = posterior.viterbi().segments.groupby("process")["length"].sum()
    assert lengths.to_dict() == dict.fromkeys(get_process_names(posterior), 400)


def test_forecast_agrees_with_its_draws_and_with_a_stream(posterior):
    forecast = posterior.forecast(steps=3, draws=4000, seed=0)
    np.testing.assert_allclose(
        forecast.draws["states"].mean("draw"), forecast.state_probabilities[..., 1], atol=0.04
    )
    np.testing.assert_allclose(
        posterior.stream(continues=True).update(None), forecast.state_probabilities[0].to_series()
    )


def test_renamed_fit_survives_saving(posterior, tmp_path):
    posterior.rename_states(["x", "y"]).save(tmp_path / "fit.nc")
    loaded = bh.load(tmp_path / "fit.nc")
    assert loaded.states == ("x", "y")
    assert loaded.log_score() == posterior.log_score()


def test_forecast_summary_has_columns_for_each_process(posterior):
    forecast = posterior.forecast(steps=3, draws=20, seed=0)
    for name in get_process_names(posterior):
        for state in posterior.states:
            column = f"P({name}: {state})"
            expected = forecast.state_probabilities.sel(process=name, state=state)
            np.testing.assert_array_equal(forecast.summary()[column], expected)
    assert column in repr(forecast)


def test_joint_plots_have_a_row_for_each_process(posterior):
    names = get_process_names(posterior)
    n_columns = len(get_fitted_model(posterior).model.variables)
    for plot in (bh.plot_states, bh.plot_forecast):
        assert [ax.get_ylabel() for ax in plot(posterior)[n_columns:]] == list(map(str, names))
    assert len(bh.plot_influence(posterior).get_yticks()) == len(names) + n_columns
    bh.plot_estimates(posterior)
    plt.close("all")


def test_single_chain_plots_require_a_selected_process(posterior):
    for plot in (bh.plot_transition, bh.plot_state_diagram, bh.plot_emissions, bh.plot_trellis):
        plot(posterior.process(get_process_names(posterior)[0]))
        with pytest.raises(ValueError, match=r"fit\.process"):
            plot(posterior)
    plt.close("all")


@pytest.mark.parametrize("kind", MODELS)
def test_evidence_counts_every_permutation(kind):
    """The reference is the prior mean of the likelihood, with fixed symmetric transitions."""
    sticky, rng = np.array([[0.8, 0.2], [0.2, 0.8]]), np.random.default_rng(0)
    states = np.repeat([[0, 0], [1, 0], [1, 1], [0, 1]], 4, axis=0)
    if kind == "factorial":
        hmm = bh.HMM(2, bh.Normal(sigma=0.7), transition=bh.Factorial(2, transition=sticky))
        data = states @ [2.0, 5.0] + 0.5 * rng.normal(size=16)
    else:
        table = np.stack(np.broadcast_arrays(sticky[:, None], sticky[None]))
        emission = dict.fromkeys("ab", bh.Normal(sigma=1))
        hmm = bh.HMM(2, emission, transition=bh.Coupled(transition=table))
        data = pd.DataFrame(3 * states + 0.5 * rng.normal(size=(16, 2)), columns=list("ab"))
    fit = hmm.sample(data, method="gibbs", draws=300, tune=20, seed=0, progressbar=False)
    fitted = get_fitted_model(fit)
    draws = fitted.model.parameters.sample_prior(rng, 200_000)
    trellis = fitted.model.build_trellis(draws, fitted.observations)
    likelihoods = np.exp(trellis.log_likelihood()[:, 0])
    evidence, mean = fit.log_evidence(seed=0, progressbar=False), likelihoods.mean()
    standard_error = np.hypot(evidence.se, likelihoods.std() / mean / np.sqrt(len(likelihoods)))
    assert abs(evidence.value - np.log(mean)) < 4 * standard_error < np.log(2)


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODELS)
def test_nuts_agrees_with_gibbs(kind):
    hmm, _, data, states = simulate_case(kind, 400)
    labels = np.where(np.arange(400)[:, None] < 20, states, np.nan)
    options = {"draws": 500, "tune": 300, "chains": 2, "seed": 0, "progressbar": False}
    nuts, gibbs = (
        hmm.sample(data, method=method, known_states=labels, **options).summary()
        for method in ("nuts", "gibbs")
    )
    standard_errors = np.sqrt(sum(x["sd"] ** 2 / x["ess_bulk"] for x in (nuts, gibbs)))
    assert (abs(nuts["mean"] - gibbs["mean"]) < 4.5 * standard_errors).all()
    half_data = hmm.sample(data[:200], method="gibbs", **options).summary()
    assert (abs(nuts["mean"] - half_data["mean"]) > 4.5 * standard_errors).any()


@pytest.mark.parametrize(
    ("emission", "build_transition", "error", "message"),
    [
        (bh.Normal(), lambda: bh.Factorial(11), ValueError, "11 processes of 2 states make 2,048"),
        (bh.Normal(), lambda: bh.Factorial(10**12), ValueError, "over the limit of 1,024"),
        (bh.Normal(), lambda: bh.Factorial(0), ValueError, "processes"),
        (bh.Categorical(), lambda: bh.Factorial(2), TypeError, "added to the mean"),
        (bh.AR(1), lambda: bh.Factorial(2), TypeError, "added to the mean"),
        (bh.Normal(), bh.Coupled, TypeError, "one process for each column"),
        ({f"c{i}": bh.Normal() for i in range(11)}, bh.Coupled, ValueError, "over the limit"),
    ],
)
def test_invalid_declaration_raises(emission, build_transition, error, message):
    with pytest.raises(error, match=message):
        bh.HMM(2, emission, transition=build_transition())


def test_factorial_model_with_fixed_effects_prints_them():
    hmm = bh.HMM(2, bh.Normal(), transition=bh.Factorial(2, effect=[1.5, 4.5]))
    assert "effect = [1.5" in repr(hmm)
