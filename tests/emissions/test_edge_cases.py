"""Published fits, degenerate data, and invalid declarations."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats

import bayeshmm as bh
from bayeshmm.emissions import align_mixture_components
from bayeshmm.emissions.families.normal import NormalEmission, NormalMoments
from bayeshmm.inference import run_baum_welch_step
from tests.emissions.cases import CASES, TRANSITION, simulate_case
from tests.emissions.objectives import build_objective

STEPS = np.arange(80)
STATES = (STEPS // 20) % 2
Y = 5 * STATES + np.sin(1.7 * STEPS)
SPEED_EMISSION = {"rt": bh.Normal(), "correct": bh.Bernoulli()}


def test_speed_data_reaches_the_published_maximum(shared_data):
    frame = pd.read_csv(shared_data("speed.csv"))
    fit = bh.HMM(2, {"rt": bh.Normal()}, initial="estimated").fit_ml(frame)
    assert fit.log_likelihood() == pytest.approx(-88.73, abs=0.005)


def test_speed_data_log_likelihood_at_published_parameters(shared_data):
    true_fit = bh.HMM(2, SPEED_EMISSION, by="series").with_parameters(
        initial=[0, 1],
        transition=[[0.899, 0.101], [0.084, 0.916]],
        rt_mu=[5.52, 6.39],
        rt_sigma=[0.202, 0.24],
        correct_p=[0.528, 0.902],
    )
    actual = true_fit.log_likelihood(pd.read_csv(shared_data("speed.csv")))
    assert actual == pytest.approx(-296.115107102, abs=1e-8)


def test_elk_data_reaches_the_published_maximum(shared_data):
    emission = {"step_km": bh.Gamma(zero_mass=True), "angle": bh.VonMises()}
    hmm = bh.HMM(2, emission, initial="estimated", by="id")
    fit = hmm.fit_ml(pd.read_csv(shared_data("elk.csv")))
    assert fit.converged
    assert fit.log_likelihood() == pytest.approx(-1892.9744, abs=1e-4)


def simulate_angles():
    return np.random.default_rng(0).vonmises(np.where(STATES, np.pi, 0.5), 8)


def test_von_mises_fit_is_independent_of_the_angle_convention():
    fits = [
        bh.HMM(2, bh.VonMises()).fit_map(y)
        for y in (simulate_angles(), simulate_angles() % (2 * np.pi))
    ]
    assert abs(fits[0].params.mu).max() == pytest.approx(np.pi, abs=0.1)
    np.testing.assert_allclose(fits[0].params.mu, fits[1].params.mu, atol=1e-6)


@pytest.mark.slow
def test_posterior_mean_of_angles_is_circular():
    fit = bh.HMM(2, bh.VonMises()).sample(
        simulate_angles(), seed=1, tune=500, draws=500, progressbar=False
    )
    state = int(np.argmax(abs(fit.params.mu.values)))
    assert 0.05 < (fit.draws["mu"][:, state] > 0).mean() < 0.95
    assert abs(fit.params.mu[state]) == pytest.approx(np.pi, abs=0.1)
    assert fit.converged


def test_symbol_outside_the_alphabet_is_rejected():
    data = [0, 1, 3, 3, 0, 1]
    with pytest.raises(ValueError, match=r"is 2 .*symbols="):
        bh.HMM(1, bh.Categorical()).fit_map(data).log_likelihood([0, 2])


def test_declared_symbol_absent_from_the_data_keeps_its_prior_mass():
    data = [0, 1, 3, 3, 0, 1]
    fit = bh.HMM(1, bh.Categorical(symbols=range(5))).fit_map(data)
    np.testing.assert_allclose(fit.params.p[0], np.array([2.1, 2.1, 0.1, 2.1, 0.1]) / 6.5)


@pytest.mark.filterwarnings("ignore::bayeshmm.FitWarning")
@pytest.mark.parametrize(
    ("family", "repeated", "others"),
    [
        (bh.Gamma(), 2.0, Y + 5),
        (bh.LogNormal(), 2.0, Y + 5),
        (bh.Weibull(), 2.0, Y + 5),
        (bh.StudentT(), 2.0, Y + 5),
        (bh.Exponential(), 0.0, Y + 5),
        (bh.Beta(), 0.1, (Y + 3) / 10),
        (bh.VonMises(), -2.0, Y / 3),
        (bh.Mixture(bh.Normal(), 2), 2.0, Y + 5),
    ],
    ids=lambda value: type(value).__name__,
)
def test_repeated_values_make_ml_degenerate_and_leave_map_finite(family, repeated, others):
    hmm, y = bh.HMM(2, family), np.concatenate([np.full(30, repeated), others[20:40]])
    ml, mode = (fit_method(y, method="em", n_starts=1) for fit_method in (hmm.fit_ml, hmm.fit_map))
    assert not ml.converged
    assert "degenerate" in " ".join(ml.warnings)
    assert mode.converged
    assert np.isfinite(mode.log_likelihood())


@pytest.mark.filterwarnings("ignore::bayeshmm.FitWarning")
@pytest.mark.parametrize("method", ["em", pytest.param("gradient", marks=pytest.mark.slow)])
def test_ml_converges_to_the_limiting_family(method):
    rng, states = np.random.default_rng(0), np.tile(STATES, 5)
    for family, limit, y in (
        (bh.StudentT(), bh.Normal(), 5 * states + rng.random(400)),
        (bh.NegativeBinomial(), bh.Poisson(), rng.binomial(30, 0.1 + 0.7 * states)),
    ):
        fit = bh.HMM(2, family).fit_ml(y, method=method, n_starts=2)
        assert fit.converged
        expected = bh.HMM(2, limit).fit_ml(y).log_likelihood()
        assert fit.log_likelihood() == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize(
    ("covariance", "third_column"),
    [("full", "sum"), ("full", "constant"), ("shared", "sum"), ("diagonal", "constant")],
)
@pytest.mark.parametrize("has_missing", [False, True])
def test_collinear_or_constant_columns_make_only_ml_degenerate(
    covariance, third_column, has_missing
):
    other = np.cos(2.3 * STEPS)
    y = np.column_stack([Y, other, Y + 2 * other if third_column == "sum" else np.full(80, 7.1)])
    if has_missing:
        y[5::11, 1] = np.nan
    hmm = bh.HMM(2, bh.MvNormal(covariance=covariance))
    np.testing.assert_array_equal(hmm.fit_map(y).viterbi().states, STATES)
    with pytest.warns(bh.FitWarning, match="degenerate"):
        assert not hmm.fit_ml(y).converged


@pytest.mark.parametrize("n_columns", [1, 4, 9])
def test_supervised_ml_gives_sample_covariances_of_distant_states(n_columns):
    rng = np.random.default_rng(n_columns)
    y = (
        rng.normal(size=(80, n_columns)) @ rng.normal(size=(n_columns, n_columns))
        + 1e7 * STATES[:, None]
    )
    y *= np.geomspace(1e-6, 1e6, n_columns)
    fit = bh.HMM(2, bh.MvNormal()).fit_ml(y, known_states=STATES)
    for k in (0, 1):
        np.testing.assert_allclose(fit.params.cov[k], np.cov(y[k == STATES].T, ddof=0), rtol=1e-5)


def test_inverse_wishart_matches_scipy():
    psi = CASES["full"].truth["cov"][0]
    prior, reference = bh.InverseWishart(7, psi), stats.invwishart(7, psi)
    draws = prior.sample_values(np.random.default_rng(0), (4000, 3, 3))
    np.testing.assert_allclose(prior.compute_log_density(draws[:5]), reference.logpdf(draws[:5].T))
    for nu, agrees in ((7, True), (8, False)):
        others = stats.invwishart(nu, psi).rvs(4000, random_state=1)
        assert (stats.ks_2samp(draws, others).pvalue.min() > 1e-3) == agrees


def test_spherical_variance_has_the_exact_posterior():
    y = simulate_case("spherical", with_missing=False)[1]
    family = bh.MvNormal(mu=np.zeros(3), cov=pm.InverseGamma.dist(3, 2), covariance="spherical")
    fit = bh.HMM(1, family).sample(y, method="gibbs", seed=1, draws=500, tune=0, progressbar=False)
    exact = stats.invgamma(3 + y.size / 2, scale=2 + (y**2).sum() / 2)
    assert stats.kstest(fit.draws["cov"][:, 0, 2, 2], exact.cdf).pvalue > 1e-3


def test_restricted_covariance_rejects_other_priors():
    y = simulate_case("spherical", with_missing=False)[1]
    with pytest.raises(ValueError, match="InverseGamma"):
        bh.HMM(1, bh.MvNormal(cov=pm.HalfNormal.dist(1), covariance="diag")).fit_map(y)


@pytest.mark.parametrize(
    ("cov", "message"),
    [([[1, 0.5], [0.5, 1]], r"cov\[0, 0, 1\] is 0.5.*diagonal"), ([1, 2], "2 by 2 matrices")],
)
def test_fixed_covariance_must_match_the_declared_form(cov, message):
    with pytest.raises(ValueError, match=message):
        bh.HMM(2, bh.MvNormal(covariance="diag")).with_parameters(
            transition=TRANSITION, mu=[0, 1], cov=cov
        )


def build_trials_frame():
    rng = np.random.default_rng(0)
    n = rng.integers(0, 40, 80).astype(float)
    frame = pd.DataFrame({"hits": rng.binomial(n.astype(int), 0.2 + 0.6 * STATES) * 1.0, "n": n})
    frame.loc[3] = np.nan
    return frame


each_binomial = pytest.mark.parametrize("emission", [bh.Binomial("n"), {"hits": bh.Binomial("n")}])


@each_binomial
def test_binomial_fit_reads_trials_from_a_column(emission):
    frame, hmm = build_trials_frame(), bh.HMM(2, emission)
    fit, sums = hmm.fit_ml(frame, known_states=STATES), frame.groupby(STATES).sum()
    p = fit.params["hits_p" if isinstance(emission, dict) else "p"].values
    np.testing.assert_allclose(p, sums.hits / sums.n)
    log_emission = np.nan_to_num(stats.binom.logpmf(frame[["hits"]], frame[["n"]], p))
    expected = bh.trellis.log_likelihood([0.5, 0.5], fit.params.transition.values, log_emission)
    assert fit.log_likelihood(frame) == pytest.approx(expected)


@each_binomial
def test_binomial_simulation_uses_the_trials_column(emission):
    frame = build_trials_frame()
    fit = bh.HMM(2, emission).fit_ml(frame, known_states=STATES)
    p = fit.params["hits_p" if isinstance(emission, dict) else "p"].values
    (simulation,) = fit.sample_predictive(draws=50, seed=1).posterior_predictive.data_vars.values()
    assert (simulation.values <= frame.n.dropna().values).all()
    with pytest.raises(ValueError, match="covariates 'n'; pass covariates="):
        fit.simulate(5)
    simulation = fit.simulate(4, covariates={"n": [0, 0, 1000, 1000]}, seed=0)
    hits = simulation["hits" if isinstance(emission, dict) else "y"]
    np.testing.assert_allclose(hits, [0, 0, *1000 * p[simulation["states"][2:]]], atol=70)


@each_binomial
@pytest.mark.parametrize(
    ("n", "message"), [(np.nan, "known where"), (-1, "a count"), (0, "at most the number")]
)
def test_invalid_number_of_trials_is_rejected(emission, n, message):
    frame = build_trials_frame()
    frame.loc[25, "n"] = n
    with pytest.raises(ValueError, match=f"step 25 .*{message}"):
        bh.HMM(2, emission).fit_ml(frame)


def test_partly_missing_multinomial_row_is_rejected():
    y = simulate_case("multinomial")[1]
    y[20, 1] = np.nan
    with pytest.raises(ValueError, match=r"column 1 is nan at step 20 .* whole row"):
        bh.HMM(2, bh.Multinomial()).fit_ml(y)


def test_integer_keys_select_array_columns():
    y = np.column_stack([STATES * 4 + STEPS % 3, np.zeros(80), Y])
    fit = bh.HMM(2, {2: bh.Normal(), 0: bh.Poisson()}).fit_map(y).rename_states(["low", "high"])
    assert fit.params.y2_mu.sel(state="high") == pytest.approx(5, abs=0.1)
    assert fit.params.y0_mu.sel(state="high") == pytest.approx(5, abs=0.1)
    assert set(fit.simulate(5, seed=1)) == {"states", "y2", "y0"}


def test_columns_with_reserved_names_are_renamed_in_results():
    names = ["time", "state", "states", "sequence", "km/h"]
    frame = pd.DataFrame({name: Y + 100 * i for i, name in enumerate(names)})
    simulation = bh.HMM(2, dict.fromkeys(names, bh.Normal())).fit_map(frame).simulate(9, seed=1)
    for i, name in enumerate([*(f"{name}_observed" for name in names[:4]), "km_h"]):
        assert abs(simulation[name] - 100 * i).max() < 10
    assert set(simulation["states"].values) <= {0, 1}


@pytest.mark.parametrize(
    ("declare", "error", "message"),
    [
        (lambda: {"speed": bh.Normal()}, ValueError, "no column 'speed'"),
        (lambda: {"a": bh.Normal}, TypeError, r"emission\['a'\] must be a family"),
        (lambda: {("a", "b"): bh.Normal()}, ValueError, "models one column"),
        (lambda: {("a", "b"): bh.MvNormal(), "a": bh.Normal()}, ValueError, "repeats 'a'"),
        (dict, ValueError, "empty"),
        (lambda: bh.Mixture(bh.Normal(), 0), ValueError, "components must be at least 1"),
        (lambda: bh.Mixture(bh.Normal, 2), TypeError, "family must be"),
        (lambda: bh.MvNormal(covariance="banded"), ValueError, "covariance must be one of"),
        (lambda: bh.Beta(zero_mass=True), ValueError, "positive and count families"),
        (lambda: {"a": bh.Gamma(zero_mass=1.5)}, ValueError, "a_zero.* between 0 and 1"),
    ],
)
def test_invalid_declaration_is_rejected(declare, error, message):
    with pytest.raises(error, match=message):
        bh.HMM(2, declare()).fit_map(pd.DataFrame({"a": Y + 2, "b": Y}))


def test_zero_mass_takes_a_prior_and_can_be_shared():
    y = np.where(STEPS % 5 == 0, 0, Y + 2)
    fit = bh.HMM(2, bh.LogNormal(zero_mass=pm.Beta.dist(3, 5), shared="zero")).fit_map(y)
    assert fit.params.zero == pytest.approx((16 + 2) / (80 + 6))


def test_mixture_components_are_aligned_across_draws():
    case = CASES["normal_mixture"]
    objective = build_objective(case.hmm, simulate_case("normal_mixture")[1])
    emission, encoded = objective.model.emission, objective.observations.encoded
    truth, swapped = case.true_fit.draws, case.true_fit.draws | {}
    for name in case.truth:
        swapped[name] = np.concatenate([truth[name]] * 3)
        swapped[name][1, 0], swapped[name][2] = truth[name][0, 0, ::-1], truth[name][0, :, ::-1]
    swapped |= {name: np.concatenate([truth[name]] * 3) for name in ("transition", "initial")}
    reference = {name: value[2:] for name, value in swapped.items()}
    aligned = align_mixture_components(emission, swapped, reference, encoded)
    ordered = align_mixture_components(emission, aligned, None, encoded)
    for name in case.truth:
        assert (aligned[name] == reference[name]).all()
        assert (ordered[name] == truth[name]).all()


def test_mixture_components_with_equal_means_are_ordered_by_scale():
    rng = np.random.default_rng(0)
    y = 30 * np.tile(STATES, 20) + rng.normal(size=1600) * rng.choice([0.5, 3], 1600)
    hmm = bh.HMM(2, bh.Mixture(bh.Normal(), 2))
    for fit in (hmm.fit_ml(y), hmm.fit_map(y), hmm.fit_ml(-y)):
        np.testing.assert_allclose(fit.params.sigma, [[0.5, 3]] * 2, rtol=0.2)


def test_em_step_evaluates_mixture_components_once(monkeypatch):
    case, calls, original = CASES["normal_mixture"], [], NormalEmission.compute_log_density
    objective = build_objective(case.hmm, simulate_case("normal_mixture")[1])
    monkeypatch.setattr(
        NormalEmission, "compute_log_density", lambda *args: calls.append(1) or original(*args)
    )
    run_baum_welch_step(objective, case.true_fit.draws)
    assert len(calls) == 1


def test_closed_form_families_do_not_import_pymc():
    script = """
import sys, numpy as np, bayeshmm as bh
y = np.random.default_rng(0).uniform(0.1, 0.9, 60)
for family in bh.Gamma(zero_mass=True), bh.Beta(), bh.VonMises(), bh.Mixture(bh.MvNormal(), 2):
    bh.HMM(2, family).fit_map(y, n_starts=1, max_iter=3).simulate(3)
assert "pymc" not in sys.modules
"""
    subprocess.run([sys.executable, "-W", "ignore", "-c", script], check=True)


@pytest.mark.parametrize("components", [3, 20])
def test_normal_moments_are_exact_for_unaligned_density_counts(components):
    rng = np.random.default_rng(0)
    y, center = rng.normal(size=(70, 2)), rng.normal(size=(2, components, 2))
    y[5, 1], weights = np.nan, rng.random((2, 70, components))
    deviations, moments = (
        y[None, :, None] - center[:, None],
        NormalMoments.from_data(y, center, weights),
    )
    for power, actual in enumerate((moments.weight, moments.first, moments.second)):
        terms = weights[..., None] * (deviations**power + 0 * deviations)
        np.testing.assert_allclose(actual, np.nansum(terms, axis=1))
