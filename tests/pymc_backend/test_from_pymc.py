"""`Fit.from_pymc`, on synthetic draws whose correct labeling is known."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy import stats

import bayeshmm as bh

T, CHAINS, DRAWS = 60, 4, 250
Z = (np.arange(T) // 10) % 2
X = np.cos(np.arange(T))
Y = 5.0 * Z + np.sin(1.7 * np.arange(T))
P = np.array([[0.9, 0.1], [0.2, 0.8]])
# The second chain has the opposite labeling, and the third switches halfway.
SWAPPED = np.zeros((CHAINS, DRAWS), dtype=bool)
SWAPPED[1], SWAPPED[2, DRAWS // 2 :] = True, True


def sample_near(value, sd=0.05, seed=0):
    return value + sd * np.random.default_rng(seed).normal(size=(CHAINS, DRAWS, *np.shape(value)))


def sample_transitions(matrix=P):
    rng = np.random.default_rng(1)
    return np.stack([rng.dirichlet(200 * row, (CHAINS, DRAWS)) for row in matrix], axis=2)


def switch_labels(values, *axes):
    result = values.copy()
    result[SWAPPED] = np.flip(values[SWAPPED], axes)
    return result


def build_idata(stats=None, **draws):
    def build_dataset(arrays):
        return xr.Dataset(
            {
                name: (("chain", "draw", *(f"{name}{i}" for i in range(x.ndim - 2))), x)
                for name, x in arrays.items()
            }
        )

    return xr.DataTree.from_dict(
        {"posterior": build_dataset(draws), "sample_stats": build_dataset(stats or {})}
    )


def average_draws(values):
    return values.mean(axis=(0, 1))


def add_transition_prior(**options):
    return pm.Dirichlet("P", np.ones((2, 2)), **options)


def compute_pymc_log_likelihood(model, point):
    values = {v.name: point[v.name] for v in model.free_RVs}
    score = pm.logp(model["y"], model.rvs_to_values[model["y"]]).sum()
    return float(score.eval(values, mode="FAST_COMPILE", on_unused_input="ignore"))


@pytest.fixture(scope="module")
def normal_case():
    coords = {"regime": ["low", "high"], "next": ["low", "high"]}
    with pm.Model(coords=coords | {"day": pd.date_range("2020-01-01", periods=T)}) as model:
        center = pm.Normal("center", 0, 5, dims="regime")
        unrelated = pm.Normal("unrelated", shape=2)
        mu = pm.Normal("mu", center + 0 * unrelated.sum(), 1, dims="regime")
        pm.Deterministic("twice", 2 * mu)
        pm.Deterministic("each_step", mu * X[:, None])
        emission = pm.Normal.dist(mu, pm.HalfNormal("sigma"))
        matrix = add_transition_prior(dims=("regime", "next"))
        bh.HiddenMarkov("y", matrix, emission, "stationary", observed=Y, dims="day")
    truth = {
        "P": sample_transitions(),
        "mu": sample_near([0.0, 5.0]),
        "center": sample_near([0.5, 4.0], seed=2),
    }
    truth |= {"sigma": sample_near(1.0, seed=3), "unrelated": sample_near([-1.0, 1.0], seed=4)}
    mixed = {name: switch_labels(truth[name], 1) for name in ("mu", "center")}
    idata = build_idata(**truth | mixed | {"P": switch_labels(truth["P"], 1, 2)})
    return model, idata, truth, bh.Fit.from_pymc(idata, model)


def test_switched_labels_are_undone_in_every_variable(normal_case):
    _, _, truth, fit = normal_case
    for name, values in (truth | {"transition": truth["P"], "twice": 2 * truth["mu"]}).items():
        np.testing.assert_allclose(fit.idata.posterior[name], values, err_msg=name)
        np.testing.assert_allclose(fit.params[name], average_draws(values), err_msg=name)
    assert fit.converged


def test_deterministics_are_reported_unless_they_have_a_time_axis(fit):
    assert fit.params["twice"].dims == ("state",)
    assert "each_step" not in fit.params


def test_n_parameters_counts_unconstrained_coordinates(fit):
    assert fit.n_parameters == 9


def test_a_stationary_initial_distribution_is_reported(fit):
    np.testing.assert_allclose(fit.params["initial"], [2 / 3, 1 / 3], atol=0.02)


def test_without_alignment_the_chains_disagree_and_idata_is_untouched(normal_case):
    model, idata, truth, _ = normal_case
    assert not bh.Fit.from_pymc(idata, model, align=False).converged
    np.testing.assert_array_equal(idata.posterior["mu"], switch_labels(truth["mu"], 1))


def test_names_and_dates_come_from_the_coords(fit):
    path = fit.viterbi()
    assert path.states.values.tolist() == np.array(["low", "high"])[Z].tolist()
    assert path.segments["start"][1] == pd.Timestamp("2020-01-11")
    assert fit.rename_states(["a", "b"]).params["mu"].sel(state="b") > 4


@pytest.fixture(scope="module")
def fit(normal_case):
    return normal_case[3]


@pytest.fixture(scope="module")
def declared(fit):
    """A declared model with the posterior means of `fit` as its parameters."""
    values = {name: fit.params[name].values for name in ("transition", "initial", "mu", "sigma")}
    return bh.HMM(["low", "high"], bh.Normal()).with_parameters(**values)


def test_log_likelihood_matches_a_declared_model(fit, declared):
    assert fit.log_likelihood() == pytest.approx(declared.log_likelihood(Y))


def test_log_likelihood_of_new_data_matches_a_declared_model(fit, declared):
    new = [np.array([0.1, np.nan, 4.0]), np.array([5.0])]
    assert fit.log_likelihood(new) == pytest.approx(declared.log_likelihood(new))


def test_log_likelihood_with_known_states_matches_a_declared_model(fit, declared):
    labels = ["high"] + [None] * (T - 1)
    expected = declared.log_likelihood(Y, known_states=labels)
    assert fit.log_likelihood(known_states=labels) == pytest.approx(expected)


def test_state_probabilities_match_a_declared_model(fit, declared):
    expected = declared.state_probabilities(Y)
    np.testing.assert_allclose(fit.state_probabilities(), expected, atol=0.01)


def test_residuals_match_a_declared_model(fit, declared):
    np.testing.assert_allclose(fit.residuals(), declared.residuals(Y), atol=0.05)


def test_forecast_matches_a_declared_model_and_continues_the_dates(fit, declared):
    actual = fit.forecast(steps=3).state_probabilities
    expected = declared.forecast(Y, steps=3).state_probabilities
    np.testing.assert_allclose(actual, expected, atol=0.01)
    assert actual["time"][0] == pd.Timestamp("2020-03-01")


def test_a_stream_filters_new_observations(fit):
    assert fit.stream().update(5.0)["high"] > 0.99


def test_loo_is_available(fit):
    assert fit.loo().elpd < 0


def test_the_stationary_distribution_has_one_row_for_each_draw(fit):
    assert fit.stationary().shape == (CHAINS, DRAWS, 2)


def test_simulated_values_have_the_mean_of_their_state(fit):
    simulated = fit.simulate(2000, seed=0)
    high = simulated["y"].values[simulated["states"].values == "high"]
    assert abs(high.mean() - 5) < 0.3


def test_predictive_samples_have_the_fitted_length(fit):
    assert fit.sample_predictive(draws=5).posterior_predictive["y"].shape == (1, 5, T)


def test_new_data_with_another_column_count_is_rejected(fit):
    with pytest.raises(ValueError, match="2 columns"):
        fit.viterbi(np.ones((5, 2)))


@pytest.mark.parametrize("cyclic", [False, True])
def test_three_states_are_aligned_from_any_permutation(cyclic):
    y = 5.0 * (np.arange(T) // 5 % 3) + X
    with pm.Model() as model:
        stay = pm.Beta("stay", 1, 1, shape=3)[:, None]
        off_diagonal = np.roll(np.eye(3), 1, axis=1) if cyclic else (1 - np.eye(3)) / 2
        emission = pm.Normal.dist(pm.Normal("mu", shape=3))
        bh.HiddenMarkov("y", stay * np.eye(3) + (1 - stay) * off_diagonal, emission, observed=y)
    truth = {
        "stay": sample_near([0.7, 0.8, 0.9], 0.01),
        "mu": sample_near([0.0, 5.0, 10.0], seed=1),
    }
    orders = np.array([[0, 1, 2], [1, 2, 0], [0, 1, 2], [2, 0, 1] if cyclic else [0, 2, 1]])
    mixed = {name: np.take_along_axis(x, orders[:, None], 2) for name, x in truth.items()}
    fit = bh.Fit.from_pymc(build_idata(**mixed), model)
    for name, values in truth.items():
        np.testing.assert_array_equal(fit.idata.posterior[name], values)
    np.testing.assert_allclose(np.diag(fit.params["transition"]), average_draws(truth["stay"]))


def test_separate_variables_for_each_state_are_swapped():
    with pm.Model() as model:
        p, q = pm.Beta("p", 1, 1), pm.Beta("q", 1, 1)
        emission = pm.Normal.dist(pt.stack([pm.Normal("a"), pm.Normal("b")]))
        bh.HiddenMarkov("y", [[p, 1 - p], [1 - q, q]], emission, observed=Y)
    stay, mu = sample_near([0.9, 0.8], 0.01), sample_near([0.0, 5.0], seed=1)
    (p, q), (a, b) = (np.moveaxis(switch_labels(x, 1), 2, 0) for x in (stay, mu))
    fit = bh.Fit.from_pymc(build_idata(p=p, q=q, a=a, b=b), model)
    np.testing.assert_allclose(
        [fit.params[n] for n in "pqab"], [*average_draws(stay), *average_draws(mu)]
    )


def test_variables_without_a_state_axis_are_replaced_by_emission_parameters():
    with pm.Model() as model:
        mu = pm.Normal("base") + pm.Normal("shift") * np.arange(2)
        bh.HiddenMarkov("y", add_transition_prior(), pm.Normal.dist(mu), observed=Y)
    mu = sample_near([0.0, 5.0])
    mixed = switch_labels(mu, 1)
    draws = {
        "base": mixed[..., 0],
        "shift": np.diff(mixed)[..., 0],
        "P": switch_labels(sample_transitions(), 1, 2),
    }
    fit = bh.Fit.from_pymc(build_idata(**draws), model)
    assert fit.converged
    assert "base, shift" in fit.warnings[0]
    np.testing.assert_allclose(fit.params["y_loc"], average_draws(mu))
    np.testing.assert_allclose(fit.params["P"], average_draws(sample_transitions()))
    np.testing.assert_array_equal(fit.viterbi().states, Z)
    np.testing.assert_allclose(fit.state_probabilities()[:, 1], Z, atol=0.05)
    simulated = fit.simulate(20, draws=50, seed=0)
    assert abs((simulated["y"] - 5 * simulated["states"]).std() - 1) < 0.1


def test_states_that_structural_zeros_distinguish_are_not_permuted():
    with pm.Model() as model:
        stay = pm.Beta("stay", 1, 1)
        emission = pm.Normal.dist(pm.Normal("mu", shape=2))
        bh.HiddenMarkov("y", [[stay, 1 - stay], [0, 1]], emission, observed=Y[:20])
    mu = switch_labels(sample_near([0.0, 5.0]), 1)
    fit = bh.Fit.from_pymc(build_idata(stay=sample_near(0.9, 0.01), mu=mu), model)
    np.testing.assert_array_equal(fit.idata.posterior["mu"], mu)
    assert not fit.converged


def test_overlapping_states_with_fixed_means_are_not_permuted():
    with pm.Model() as model:
        bh.HiddenMarkov("y", add_transition_prior(), pm.Normal.dist([0.0, 0.3]), observed=X)
    matrices = np.random.default_rng(0).dirichlet([1, 1], (CHAINS, DRAWS, 2))
    fit = bh.Fit.from_pymc(build_idata(P=matrices), model)
    np.testing.assert_array_equal(fit.idata.posterior["transition"], matrices)


def test_a_time_varying_fit_is_independent_of_later_set_data():
    y = np.where(np.arange(T) == 7, np.nan, Y)
    with pm.Model() as model:
        x, coefficient = pm.Data("x", X), pm.Normal("coefficient", shape=(2, 2))
        matrices = pm.math.softmax(2 * np.eye(2) + coefficient * x[:, None, None], axis=-1)
        mu = pm.Normal("mu", shape=2) + pm.Normal("beta", shape=2) * x[:, None]
        bh.HiddenMarkov("y", matrices, pm.Normal.dist(mu), "stationary", [25, 35], observed=y)
    truth = {
        "coefficient": sample_near([[0.1, 0.5], [-0.4, 0.0]]),
        "mu": sample_near([0, 5]),
        "beta": sample_near([0.2, 0]),
    }
    mixed = {name: switch_labels(x, *range(1, x.ndim - 1)) for name, x in truth.items()}
    fit = bh.Fit.from_pymc(build_idata(**mixed), model)
    expected = compute_pymc_log_likelihood(
        model, {name: average_draws(values) for name, values in truth.items()}
    )
    pm.set_data({"x": np.zeros(5)}, model)
    assert fit.log_likelihood() == pytest.approx(expected)
    assert "transition" not in fit.params
    assert fit.sample_predictive(draws=3).posterior_predictive["y"].shape == (1, 3, T - 1)
    for query in (
        lambda: fit.viterbi(Y),
        lambda: fit.forecast(steps=T),
        fit.predictive_transition,
    ):
        with pytest.raises(ValueError, match=r"set_data|over time|varies|step to step"):
            query()
    with pytest.raises(ValueError, match="transition has shape"):
        bh.Fit.from_pymc(build_idata(**mixed), model)


def build_mixture(mu):
    components = pm.Normal.dist(mu[:, None] + np.array([-0.5, 0.0, 0.5]))
    return pm.Mixture.dist([0.2, 0.5, 0.3], components), Y, {}


def build_list(mu):
    both = np.column_stack([Y, np.where(X > 0.9, np.nan, 3 * Z)])
    return [pm.StudentT.dist(4, mu=mu), pm.Poisson.dist(abs(mu) + 0.2)], both, {}


def build_mvnormal(mu):
    both = np.column_stack([Y, np.where(X > 0.9, np.nan, Y + X)])
    return pm.MvNormal.dist(mu[:, None] * np.ones(2), np.eye(2) + 0.3), both, {}


def build_categorical(mu):
    return pm.Categorical.dist(logit_p=(mu[:, None] - 2) * np.arange(3)), 2 * Z, {}


def build_batched(mu):
    return pm.Normal.dist(mu + 0.1 * X[:20, None]), Y.reshape(3, 20), {"shape": (3, 20)}


@pytest.mark.parametrize(
    "build_emission", [build_mixture, build_list, build_mvnormal, build_categorical, build_batched]
)
def test_emissions_score_as_in_pymc(build_emission):
    with pm.Model() as model:
        emission, y, options = build_emission(pm.Normal("mu", shape=2))
        bh.HiddenMarkov("y", add_transition_prior(), emission, observed=y, **options)
    mu = sample_near([0.0, 5.0])
    fit = bh.Fit.from_pymc(
        build_idata(mu=switch_labels(mu, 1), P=switch_labels(sample_transitions(), 1, 2)), model
    )
    expected = compute_pymc_log_likelihood(
        model, {"mu": average_draws(mu), "P": average_draws(sample_transitions())}
    )
    assert fit.log_likelihood() == pytest.approx(expected)
    if not options:
        assert fit.log_likelihood(y.copy()) == pytest.approx(expected)
        assert fit.log_score(y.copy()) == pytest.approx(fit.log_score())
    residuals = fit.residuals(seed=0)
    assert abs(residuals.to_dataarray() if build_emission is build_list else residuals).max() < 5
    simulated = fit.simulate([20, 20, 20], draws=20, seed=0)
    first = simulated["y" if "y" in simulated else "y_0"].values.reshape(20 * T, -1)[:, 0]
    assert stats.pearsonr(first, simulated["states"].values.ravel())[0] > 0.7
    xr.testing.assert_equal(simulated, fit.simulate([20, 20, 20], draws=20, seed=0))


def test_the_mode_of_a_declared_model_round_trips_through_to_pymc():
    hmm, y = bh.HMM(["a", "b"], bh.Normal(), order_by="mu"), [Y[:25], np.append(Y[25:], np.nan)]
    mode = hmm.fit_map(y)
    point = {name: mode.params[name].values for name in ("transition", "mu", "sigma")}
    fit = bh.Fit.from_pymc(point, hmm.to_pymc(y))
    assert (fit.estimate, fit.states, fit.n_parameters) == ("map", ("a", "b"), 6)
    assert fit.log_likelihood() == pytest.approx(mode.log_likelihood())
    xr.testing.assert_allclose(fit.params, mode.params)
    with pytest.warns(bh.FitWarning, match="no standard errors"):
        assert fit.summary().loc["mu[b]", "estimate"] == mode.params["mu"][1]


def test_a_variable_with_a_reserved_name_is_reported_with_an_underscore():
    with pm.Model() as model:
        emission = pm.Normal.dist(pm.Normal("initial", shape=2))
        bh.HiddenMarkov("y", pm.Dirichlet("transition", np.ones((2, 2))), emission, observed=Y)
    mu, matrices = sample_near([0.0, 5.0]), sample_transitions()
    idata = build_idata(initial=switch_labels(mu, 1), transition=switch_labels(matrices, 1, 2))
    fit = bh.Fit.from_pymc(idata, model)
    assert set(fit.params) == {"transition", "initial", "initial_"}
    np.testing.assert_allclose(fit.params["initial_"], average_draws(mu))
    np.testing.assert_array_equal(fit.params["initial"], [0.5, 0.5])
    np.testing.assert_array_equal(fit.viterbi().states, Z)


def test_integers_and_angles_are_summarized_by_their_mode_and_circular_mean():
    with pm.Model() as model:
        offset = 0.01 * (pm.Poisson("count", 2) + pt.cos(pm.VonMises("angle", 0, 1)))
        bh.HiddenMarkov("y", P, pm.Normal.dist(offset + np.array([0, 5])), observed=Y)
    count = np.resize([1, 1, 1, 9], (CHAINS, DRAWS))
    angle = np.resize([3.0, -3.0], (CHAINS, DRAWS))
    fit = bh.Fit.from_pymc(build_idata(count=count, angle=angle), model)
    assert fit.params["count"] == 1
    assert abs(fit.params["angle"]) == pytest.approx(np.pi)


def test_divergences_in_idata_produce_a_warning(normal_case):
    model, _, truth, _ = normal_case
    fit = bh.Fit.from_pymc(build_idata({"diverging": SWAPPED}, **truth), model)
    assert f"{SWAPPED.sum()} of 1000 draws ended in a divergence" in fit.warnings[0]


def test_invalid_argument_error_names_the_argument(normal_case):
    model, idata, truth, _ = normal_case
    for arguments, options, error, message in [
        ((model, idata), {}, TypeError, "must be a pm.Model"),
        ((idata, pm.Model()), {}, ValueError, "no bh.HiddenMarkov"),
        ((idata, model), {"var_name": "z"}, ValueError, "var_name must be one of 'y'"),
        ((build_idata(mu=truth["mu"]), model), {}, ValueError, "free variable 'center'"),
        (
            (build_idata(**truth | {"mu": sample_near([0, 1, 2])}), model),
            {},
            ValueError,
            r"mu has shape \(3,\)",
        ),
    ]:
        with pytest.raises(error, match=message):
            bh.Fit.from_pymc(*arguments, **options)


@pytest.mark.slow
def test_results_of_pm_sample_and_find_map_are_accepted():
    with pm.Model() as model:
        emission = pm.Normal.dist(pm.Normal("mu", 2, 5, shape=2))
        bh.HiddenMarkov("y", add_transition_prior(), emission, observed=Y)
        idata = pm.sample(chains=6, cores=1, random_seed=1, progressbar=False)
        start = {"initvals": {"mu": np.array([0.0, 4.0])}, "jitter": False, "progressbar": False}
        modes = [pm.find_MAP(**start, return_inferencedata=as_tree) for as_tree in (True, False)]
    fit = bh.Fit.from_pymc(idata, model)
    assert fit.converged
    assert not bh.Fit.from_pymc(idata, model, align=False).converged
    np.testing.assert_allclose(np.sort(fit.params["mu"]), [0, 5], atol=0.1)
    for mode in (bh.Fit.from_pymc(result, model) for result in modes):
        assert mode.estimate == "map"
        np.testing.assert_array_equal(mode.viterbi().states, Z)
