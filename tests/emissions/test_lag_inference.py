"""Fitting models with lags: published results, recovery, and agreement of inference methods."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayeshmm as bh
from bayeshmm.emissions import build_emission, get_emission_dependencies
from bayeshmm.fit import get_fitted_model
from bayeshmm.inference.multistart import subsample_objective
from bayeshmm.parameters import STATE_NODE, DependencyEdge, DependencyNode, priors
from tests.emissions.lag_cases import CASES, INITIAL, LOCATION, PAIR_RATES, RHO, TRANSITION
from tests.emissions.objectives import (
    assert_pymc_matches_numpy,
    build_objective,
    compute_max_gradient,
)

pytestmark = pytest.mark.filterwarnings("ignore::bayeshmm.FitWarning")
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)

HAMILTON = bh.HMM(2, bh.AR(4, switching="mean", shared=("rho", "sigma")), initial="stationary")


@pytest.fixture(scope="module")
def gnp(shared_data):
    return pd.read_csv(shared_data("hamilton_gnp.csv"))["growth"]


def compute_z_scores(posterior, expected):
    """Return the distances of the posterior means from `expected`, in Monte Carlo errors."""
    summary = posterior.summary()
    return np.array(
        [
            abs(summary["mean"][k] - v) / (summary["sd"][k] / summary["ess_bulk"][k] ** 0.5)
            for k, v in expected.items()
        ]
    )


@pytest.mark.parametrize("seed", range(3))
def test_hamilton_model_reproduces_the_published_fit(gnp, seed):
    fit = HAMILTON.fit_ml(gnp, seed=seed)
    assert fit.converged
    assert fit.method == "em"
    assert fit.log_likelihood() == pytest.approx(-181.26339, abs=1e-5)
    params = fit.params
    np.testing.assert_allclose(np.diag(params["transition"]), [0.754673, 0.904085], atol=2e-5)
    np.testing.assert_allclose(params["mu"], [-0.358811, 1.163516], atol=2e-5)
    np.testing.assert_allclose(params["sigma"] ** 2, 0.5913685, atol=2e-5)
    np.testing.assert_allclose(
        params["rho"], [0.013486, -0.057521, -0.246983, -0.212923], atol=2e-5
    )
    assert fit.bic == pytest.approx(2 * 181.26339 + 9 * np.log(131), abs=1e-4)


@pytest.mark.slow
def test_nuts_converges_on_hamiltons_model(gnp):
    assert HAMILTON.sample(gnp, seed=1, progressbar=False).converged


@each_case
def test_parameters_are_recovered_within_their_standard_errors(case):
    true_model, y = get_fitted_model(case.true_fit), case.simulate_data(1500, 1)
    fit = case.exchangeable_hmm.fit_ml(y)
    assert fit.converged
    summary = fit.summary()
    model = get_fitted_model(fit).model
    free = model.parameters.free
    orders = [[0, 1], [1, 0]] if model.variables[0].kind == "symbol" else [[0, 1]]
    permutations = (
        true_model.model.parameters.permute_states(true_model.point, np.array([x])) for x in orders
    )
    true = (np.concatenate([point[p.name].ravel() for p in free]) for point in permutations)
    z = min((abs(summary["estimate"] - x) / summary["se"] for x in true), key=np.max)
    assert z.notna().all()
    assert z.max() < 4
    assert z.max() > 0.3


RESTRICTED_EMISSIONS = [
    bh.AR(2, shared="rho"),
    bh.AR(2, shared="intercept"),
    bh.AR(2, shared=("intercept", "rho")),
    bh.AR(2, intercept=LOCATION),
    bh.AR(2, rho=RHO),
    bh.AR(2, switching="mean", shared="mu"),
    bh.VAR(2, shared=("rho", "cov")),
    bh.VAR(1, shared=("intercept", "rho")),
    bh.OnTransitions(bh.AR(1, shared="rho")),
    bh.OnTransitions(bh.Mixture(bh.Normal(shared="sigma"), 2)),
    bh.Mixture(bh.AR(1), 2),
]


@pytest.mark.parametrize(
    ("hmm", "source"),
    [(case.hmm, name) for name, case in CASES.items()]
    + [
        (bh.HMM(2, e), "vector" if isinstance(e, bh.VAR) else "intercept")
        for e in RESTRICTED_EMISSIONS
    ]
    + [
        (bh.HMM(2, CASES[name].emission, initial=initial, **CASES[name].options), name)
        for name in ("silent", "pairs", "hamilton")
        for initial in ("estimated", "stationary")
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_gradient_is_zero_at_the_em_optimum(hmm, source):
    data = [CASES[source].simulate_data(20, seed) for seed in range(12)]
    fit = hmm.fit_map(data, n_starts=2, tol=1e-13)
    assert (np.diff(fit.search.history) >= 0).all()
    assert compute_max_gradient(fit) < 2e-3


def test_one_state_gives_least_squares():
    y = CASES["vector"].simulate_data(200)
    x = np.column_stack([y[1:-1], y[:-2], np.ones(198)])
    expected = np.linalg.lstsq(x, y[2:])[0]
    params = bh.HMM(1, bh.VAR(2)).fit_ml(y).params.isel(state=0)
    np.testing.assert_allclose(params["rho"], [expected[:2].T, expected[2:4].T], atol=1e-9)
    np.testing.assert_allclose(params["intercept"], expected[4], atol=1e-8)
    np.testing.assert_allclose(params["cov"], np.cov((y[2:] - x @ expected).T, ddof=0))


@pytest.mark.parametrize("name", ["intercept", "hamilton", "vector"])
@pytest.mark.parametrize(("scale", "shift"), [(1e-6, 0), (1e6, 0), (1, 1e6)])
def test_fit_is_invariant_to_scale_and_shift(name, scale, shift):
    case = CASES[name]
    y, hmm = case.simulate_data(300), case.exchangeable_hmm
    original, transformed = hmm.fit_ml(y), hmm.fit_ml(scale * y + shift)
    assert transformed.converged
    jacobian = y[case.order :].size * np.log(scale)
    assert transformed.log_likelihood() + jacobian == pytest.approx(
        original.log_likelihood(), abs=1e-4
    )
    agreement = (original.viterbi().states == transformed.viterbi().states).mean()
    assert agreement == 1 or (shift and agreement == 0)  # a shift can reorder the intercepts


def test_noiseless_recursion_is_degenerate():
    with pytest.warns(bh.FitWarning, match="degenerate"):
        fit = bh.HMM(1, bh.AR(2)).fit_ml(np.sin(0.3 * np.arange(60)))
    assert not fit.converged


@pytest.mark.parametrize("name", ["intercept", "hamilton", "second order", "pairs", "symbols"])
def test_supervised_and_viterbi_training_recover_the_states(name):
    case = CASES[name]
    simulation = case.true_fit.simulate(600, seed=2)
    y, states = simulation["y"].values, simulation["states"].values
    supervised = case.hmm.fit_ml(y, known_states=1 - states)
    assert (supervised.viterbi().states == 1 - states).mean() > 0.8
    if name == "intercept":
        steps = np.flatnonzero(states == 0)
        steps = steps[steps >= 2]
        x = np.column_stack([y[steps - 1], y[steps - 2], np.ones(len(steps))])
        np.testing.assert_allclose(supervised.params["rho"][1], np.linalg.lstsq(x, y[steps])[0][:2])
    trained = case.exchangeable_hmm.fit_map(y, method="viterbi")
    assert (np.diff(trained.search.history) >= 0).all()
    agreement = (trained.viterbi().states == states).mean()
    assert agreement > 0.8 or (name == "symbols" and agreement < 0.2)  # symbols have no order


def test_gibbs_draws_a_regression_from_its_exact_posterior_far_from_zero():
    y = 1000 + CASES["intercept"].simulate_data(40)
    family = bh.AR(1, priors.Normal(np.array(400.0), np.array(100.0)), sigma=2.0)
    posterior = bh.HMM(1, family).sample(y, method="gibbs", tune=5, seed=0, progressbar=False)
    x, prior = np.column_stack([np.ones(39), y[:-1]]), np.diag([1e-4, 1.0])
    cov = np.linalg.inv(x.T @ x / 4 + prior)
    names = ["intercept[0]", "rho[0, 1]"]
    mean = cov @ (x.T @ y[1:] / 4 + prior @ [400, 0])
    assert compute_z_scores(posterior, dict(zip(names, mean, strict=True))).max() < 4
    assert (
        compute_z_scores(
            posterior, dict(zip(names, np.linalg.lstsq(x, y[1:])[0], strict=True))
        ).min()
        > 4
    )
    np.testing.assert_allclose(
        posterior.summary()["sd"][names], np.diag(cov) ** 0.5, rtol=4 / 8000**0.5
    )
    assert posterior.summary()["ess_bulk"][names].min() > 2500
    evidence = posterior.log_evidence(seed=0)
    exact = stats.multivariate_normal(x @ [400, 0], x @ np.linalg.inv(prior) @ x.T + 4 * np.eye(39))
    assert abs(evidence.value - exact.logpdf(y[1:])) < 4 * evidence.se


@pytest.mark.parametrize(
    "emission", [bh.Poisson(PAIR_RATES[0]), bh.OnTransitions(bh.Poisson(PAIR_RATES))]
)
def test_gibbs_counts_the_transition_from_the_silent_state(emission):
    """Sequences of one step have no other transition. The posterior is integrated on a grid."""
    y = np.array([0, 1, 6, 8, 7, 9, 5, 14, 1, 7])
    hmm = bh.HMM(2, emission, transition=bh.DirichletRows(1), initial=INITIAL, silent_start=True)
    posterior = hmm.sample(
        list(y[:, None]), method="gibbs", draws=600, tune=50, seed=0, progressbar=False
    )
    a, b = np.meshgrid(*[np.linspace(0.005, 0.995, 100)] * 2, indexing="ij")
    matrices = np.stack([a, 1 - a, b, 1 - b], axis=-1).reshape(100, 100, 2, 2)
    rates = PAIR_RATES if isinstance(emission, bh.OnTransitions) else PAIR_RATES[[0, 0]]
    likelihoods = np.einsum(
        "i,abij,tij->abt", INITIAL, matrices, stats.poisson.pmf(y[:, None, None], rates)
    )
    weights = likelihoods.prod(axis=2) / likelihoods.prod(axis=2).sum()
    exact = {"transition[0, 0]": (weights * a).sum(), "transition[1, 0]": (weights * b).sum()}
    assert compute_z_scores(posterior, exact).max() < 4
    assert compute_z_scores(posterior, dict.fromkeys(exact, 0.5)).max() > 4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["intercept", "vector mean", "two symbols", "silent", "columns"])
def test_pymc_model_matches_numpy(name):
    case = CASES[name]
    data = [case.simulate_data(length, length) for length in (40, 1, 30)]
    objective = build_objective(case.hmm, data, [[None] * 39 + [1], None, None])
    assert_pymc_matches_numpy(objective, scale=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hamilton", "second order"])
def test_gibbs_and_the_gradient_agree_with_nuts_and_em(name):
    case = CASES[name]
    y, hmm = case.simulate_data(150), case.exchangeable_hmm
    by_gradient = hmm.fit_ml(y, method="gradient")
    assert by_gradient.log_likelihood() == pytest.approx(hmm.fit_ml(y).log_likelihood(), abs=1e-4)
    gibbs, nuts, wrong = (
        hmm.sample(data, method=method, seed=1, progressbar=False).summary()
        for data, method in ((y, "gibbs"), (y, "nuts"), (y[:120], "gibbs"))
    )

    def compute_max_z_score(a, b):
        error = np.sqrt(a["sd"] ** 2 / a["ess_bulk"] + b["sd"] ** 2 / b["ess_bulk"])
        return (abs(a["mean"] - b["mean"]) / error).max()

    assert compute_max_z_score(gibbs, nuts) < 4 < compute_max_z_score(wrong, nuts)


@pytest.mark.slow
def test_nonconjugate_priors_allow_em_but_not_gibbs():
    import pymc as pm

    y = CASES["mean"].simulate_data(200)
    hmm = bh.HMM(
        2, bh.AR(2, mu=pm.StudentT.dist(4, sigma=3), rho=pm.Uniform.dist(-1, 1), switching="mean")
    )
    fit = hmm.fit_map(y, n_starts=2)
    assert compute_max_gradient(fit) < 0.01
    with pytest.raises(ValueError, match="not conjugate"):
        hmm.sample(y, method="gibbs")


@pytest.mark.slow
def test_pymc_model_simulates_on_transitions_but_not_lags():
    import pymc as pm

    y = CASES["intercept"].simulate_data(20)
    with pytest.raises(NotImplementedError, match=r"cannot simulate; use Fit\.sample_predictive"):
        pm.draw(CASES["intercept"].hmm.to_pymc(y)["y"], mode="FAST_COMPILE")
    model = CASES["pairs"].true_fit.model.to_pymc([np.array([1])] * 4000)
    simulation = pm.draw(model["y"], random_seed=0, mode="FAST_COMPILE")
    is_intermediate = (simulation > 3) & (simulation <= 10)
    probabilities = stats.poisson.cdf(10, PAIR_RATES) - stats.poisson.cdf(3, PAIR_RATES)
    expected, error = (
        (INITIAL[:, None] * TRANSITION * probabilities).sum(),
        is_intermediate.std() / np.sqrt(4000),
    )
    without_transition = INITIAL @ np.diag(probabilities)
    assert (
        abs(is_intermediate.mean() - expected)
        < 4 * error
        < abs(is_intermediate.mean() - without_transition)
    )


def test_lfo_scores_each_step_with_its_lags():
    y, hmm = CASES["intercept"].simulate_data(30), bh.HMM(1, bh.AR(2))
    actual = hmm.fit_ml(y).lfo(min_observations=25, progressbar=False).elpd_i
    expected = [
        hmm.fit_ml(y[:t]).log_likelihood(y[t : t + 1], continues=True) for t in (27, 28, 29)
    ]
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_subsampling_preserves_lags():
    objective = build_objective(bh.HMM(2, bh.AR(1)), np.arange(120_000.0))
    sample = subsample_objective(objective).observations.encoded
    assert sample.observed_mask.sum() < 60_000
    assert ((sample.values - sample.lags[:, 0])[sample.observed_mask] == 1).all()


@pytest.mark.parametrize(
    "name", ["hamilton", "vector", "symbols", "second order", "silent", "columns"]
)
def test_renamed_posterior_survives_saving(name, tmp_path):
    case = CASES[name]
    y, hmm = case.simulate_data(200), case.exchangeable_hmm
    posterior = hmm.sample(
        y, method="gibbs", draws=100, tune=30, chains=2, seed=0, progressbar=False
    )
    assert posterior.summary()["r_hat"].max() < 1.2
    posterior = posterior.rename_states(["low", "high"])
    assert "high" in repr(posterior)
    assert "high" in posterior._repr_html_()
    posterior.save(tmp_path / "fit.nc")
    loaded = bh.load(tmp_path / "fit.nc")
    assert repr(loaded.model) == repr(posterior.model)
    assert loaded.forecast(seed=0).draws.equals(posterior.forecast(seed=0).draws)
    assert loaded.log_score(y[:5], continues=True) == posterior.log_score(y[:5], continues=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hamilton", "vector", "symbols", "second order", "columns"])
def test_plots_and_checks_accept_lagged_models(name):
    case = CASES[name]
    y = case.simulate_data(80)
    fit = case.hmm.sample(y, method="gibbs", draws=50, tune=30, chains=2, seed=0, progressbar=False)
    for plot in (
        "states",
        "emissions",
        "transition",
        "state_diagram",
        "forecast",
        "residuals",
        "influence",
        "estimates",
    ):
        axes = getattr(bh, f"plot_{plot}")(fit)
        assert all(ax.has_data() or ax.texts for ax in np.ravel(axes))
        plt.close("all")
    assert bh.plot_trellis(fit, y[:5]).has_data()
    plt.close("all")
    assert np.isfinite(fit.check_dynamics(draws=50, seed=0)["p_value"]).all()
    assert len(fit.best_paths(y[:6], n=3)) == 3
    assert "prior_predictive" in case.hmm.sample_prior_predictive(y[:20], draws=5, seed=0)


def test_dependencies_have_the_lags_of_each_column():
    a, b, c = (DependencyNode(name, "observed") for name in "abc")
    expected = {DependencyEdge(STATE_NODE, x) for x in (a, b, c)} | {
        DependencyEdge(STATE_NODE, b, 1)
    }
    expected |= {DependencyEdge(source, a, lag) for source in (a, STATE_NODE) for lag in (1, 2)}
    assert (
        set(get_emission_dependencies(build_emission(CASES["columns"].emission), (STATE_NODE,)))
        == expected
    )


def test_on_transitions_is_ordered_by_the_self_transition_parameter():
    y = CASES["pairs"].simulate_data(300)
    fit = bh.HMM(["few", "many"], bh.OnTransitions(bh.Poisson()), order_by="mu").fit_ml(y)
    np.testing.assert_allclose(fit.params["mu"], PAIR_RATES, rtol=0.25)
    assert fit.params["mu"].dims == ("from_state", "to_state")
