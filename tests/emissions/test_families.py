"""Checks that every built-in family, wrapper and user-defined family must pass."""

import pickle
from functools import cache

import arviz as az
import numpy as np
import pymc as pm
import pytest
from scipy import stats

import bayeshmm as bh
from bayeshmm.fit import get_fitted_model
from bayeshmm.model_wrapper import wrap_model
from bayeshmm.pymc_backend import evaluate_graph
from tests.emissions.cases import CASES, TRANSITION, Laplace, simulate_case
from tests.emissions.objectives import build_objective, compute_max_gradient

each_case = pytest.mark.parametrize("name", CASES)


def parametrize_cases(condition):
    return pytest.mark.parametrize("name", [name for name in CASES if condition(CASES[name])])


def prepare_case(name):
    """Return the objective on simulated data, the true parameters, and the data."""
    case, values = CASES[name], simulate_case(name)[1]
    return build_objective(case.hmm, case.to_data(values)), case.true_fit.draws, values


@cache
def fit_by_em(name, method_name, length=300):
    case = CASES[name]
    data = case.to_data(simulate_case(name, length)[1])
    return getattr(case.hmm, method_name)(data, method="em", n_starts=3)


def duplicate_draws(draws):
    return {name: np.concatenate([value, value]) for name, value in draws.items()}


@each_case
def test_log_density_matches_scipy(name):
    objective, draws, values = prepare_case(name)
    emission, encoded = objective.model.emission, objective.observations.encoded
    actual = emission.compute_log_density(duplicate_draws(draws), encoded)
    assert actual.flags.c_contiguous
    for state, reference in enumerate(CASES[name].references):
        with np.errstate(all="ignore"):
            expected = np.where(np.isnan(values).all(axis=1), 0.0, reference.log_density(values))
        np.testing.assert_allclose(actual[1, :, state], expected, rtol=1e-10, atol=1e-11)


@each_case
def test_cdf_matches_scipy(name):
    objective, draws, values = prepare_case(name)
    emission, encoded = objective.model.emission, objective.observations.encoded
    lower, upper = emission.compute_cdf(duplicate_draws(draws), encoded)
    assert lower.shape == upper.shape == (2, len(values), 2, values.shape[1])
    for state, reference in enumerate(CASES[name].references):
        for actual, compute_cdf in ((lower, reference.lower_cdf), (upper, reference.upper_cdf)):
            expected = np.where(np.isnan(values), np.nan, compute_cdf(values))
            np.testing.assert_allclose(actual[1, :, state], expected, atol=1e-9)


@each_case
def test_closed_forms_equal_the_pymc_model(name):
    objective, draws, _ = prepare_case(name)
    pymc_model = objective.model.build_pymc_model(objective.observations)
    terms = pm.logprob.conditional_logp(
        {rv: pm.math.constant(draws[rv.name][0]) for rv in pymc_model.free_RVs}
        | {pymc_model["y"]: pymc_model.rvs_to_values[pymc_model["y"]]}
    )
    expected = sum(np.sum(term) for term in evaluate_graph(list(terms.values())))
    np.testing.assert_allclose(objective.compute_value(draws), expected, rtol=1e-9)


@each_case
def test_simulated_values_follow_the_distribution_of_their_state(name):
    states, values = simulate_case(name, 2000, with_missing=False)
    uniform = np.random.default_rng(0).random(values.shape)

    def compute_p_value(reference, k):
        lower_cdf, upper_cdf = (
            reference.lower_cdf(values[states == k]),
            reference.upper_cdf(values[states == k]),
        )
        ranks = lower_cdf + uniform[states == k] * (upper_cdf - lower_cdf)
        return stats.kstest(ranks, "uniform").pvalue.min()

    references = CASES[name].references
    assert min(compute_p_value(references[0], 0), compute_p_value(references[1], 1)) > 1e-3
    assert compute_p_value(references[1], 0) < 1e-6


@each_case
def test_ml_recovers_the_true_parameters(name):
    case, fit = CASES[name], fit_by_em(name, "fit_ml", 2000)
    assert fit.converged
    data = case.to_data(simulate_case(name, 2000)[1])
    # The likelihood ratio statistic is chi-squared.
    gain = fit.log_likelihood() - case.true_fit.log_likelihood(data)
    assert 0 < 2 * gain < stats.chi2(get_fitted_model(fit).model.parameters.n_free).ppf(0.9999)
    for key, truth in (case.truth | {"transition": TRANSITION}).items():
        np.testing.assert_allclose(fit.params[key], truth, rtol=0.35, atol=0.25)


@each_case
@pytest.mark.parametrize("method_name", ["fit_ml", "fit_map"])
def test_gradient_is_zero_at_the_em_optimum(name, method_name):
    fit = fit_by_em(name, method_name)
    assert fit.converged
    # A Laplace density is not differentiable at the data points.
    tolerance = 10 if name == "own" else 0.02
    assert compute_max_gradient(fit, 1e-4, with_priors=method_name == "fit_map") < tolerance


@parametrize_cases(lambda case: case.has_units)
@pytest.mark.parametrize("factor", [1e-4, 1e6])
def test_decoding_is_invariant_to_units(name, factor):
    values, fit = simulate_case(name)[1], fit_by_em(name, "fit_map")
    scaled = CASES[name].hmm.fit_map(values * factor, method="em", n_starts=3)
    tolerance = 0.02 if name == "own" else 1e-3
    np.testing.assert_allclose(
        scaled.state_probabilities(), fit.state_probabilities(), atol=tolerance
    )
    np.testing.assert_array_equal(scaled.viterbi().states, fit.viterbi().states)


@parametrize_cases(lambda case: case.invalid_values)
def test_error_names_the_value_outside_the_support(name):
    values = simulate_case(name)[1]
    for value in (*CASES[name].invalid_values, np.inf):
        values[41, 0] = value
        with pytest.raises(ValueError, match=f"is {float(value)} at step 41 "):
            CASES[name].hmm.fit_map(values)


@each_case
def test_resolved_emission_keeps_its_priors_on_other_data(name):
    objective, draws, _ = prepare_case(name)
    model, observations = objective.model, objective.observations
    rebuilt = bh.HMM(2, wrap_model(model).emission)
    other = build_objective(rebuilt, CASES[name].to_data(simulate_case(name, 2000)[1])).model
    assert repr(wrap_model(other)) == repr(wrap_model(model))
    assert other.parameters.compute_log_prior(draws) == model.parameters.compute_log_prior(draws)
    encoded = other.encode_sequences(observations.data).encoded
    assert encoded.values.shape == observations.encoded.values.shape


@parametrize_cases(
    lambda case: isinstance(case.emission, bh.Family) and case.emission.zero_mass is False
)
def test_settings_and_options_rebuild_a_resolved_family(name):
    case = CASES[name]
    resolved = case.hmm.resolve(simulate_case(name)[1])
    family = resolved.emission
    rebuilt = bh.HMM(2, type(family)(**family.settings, **family.get_options()))
    assert repr(rebuilt.resolve(simulate_case(name, 2000)[1])) == repr(resolved)


@parametrize_cases(lambda case: not case.is_conjugate)
def test_gibbs_names_the_nonconjugate_parameter(name):
    case = CASES[name]
    with pytest.raises(ValueError, match=r"needs conjugate priors, and \w+ ~"):
        case.hmm.sample(case.to_data(simulate_case(name)[1]), method="gibbs")


@parametrize_cases(lambda case: case.is_conjugate)
def test_gibbs_mean_is_near_the_mode_under_default_priors(name):
    case, mode = CASES[name], fit_by_em(name, "fit_map")
    data = case.to_data(simulate_case(name)[1])
    with pytest.warns(bh.FitWarning):  # too few draws to converge
        fit = case.hmm.sample(
            data, method="gibbs", draws=30, tune=10, seed=1, start_from=mode, progressbar=False
        )
    for key in case.truth:
        error = abs(fit.params[key] - mode.params[key]).values
        assert (error <= 2 * fit.draws[key].std(axis=0)).all()


def test_fit_with_a_pymc_density_can_be_pickled():
    fit = fit_by_em("student", "fit_map")
    assert pickle.loads(pickle.dumps(fit)).log_likelihood() == fit.log_likelihood()


@pytest.mark.slow
@parametrize_cases(lambda case: not isinstance(case.emission, Laplace))
def test_pymc_gradient_is_zero_at_the_em_optimum(name):
    fit = get_fitted_model(fit_by_em(name, "fit_map"))
    model, parameters = fit.model.build_pymc_model(fit.observations), fit.model.parameters
    compute_gradient = model.compile_dlogp(jacobian=False, mode="FAST_COMPILE")
    point = {
        f"{p.name}_free__": p.constraint.unconstrain_value(fit.draws[p.name][0])
        for p in parameters.free
    }
    with np.errstate(all="ignore"):
        assert abs(compute_gradient(point)).max() < 0.02
        assert abs(compute_gradient({key: value + 0.1 for key, value in point.items()})).max() > 0.5


COMPILED_CASES = [
    "student",
    "von_mises",
    "gamma_hurdle",
    "poisson_inflated",
    "full",
    "normal_mixture",
]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [*COMPILED_CASES, "weibull", "negative_binomial", "diagonal", "own"]
)
def test_em_agrees_with_gradient_optimization(name):
    case = CASES[name]
    for method_name in ("fit_ml", "fit_map"):
        fit = getattr(case.hmm, method_name)(
            case.to_data(simulate_case(name)[1]), method="gradient"
        )
        expected = fit_by_em(name, method_name)
        assert fit.converged
        tolerance = 0.05 if name == "own" else 2e-3
        assert fit.log_likelihood() == pytest.approx(expected.log_likelihood(), abs=tolerance)
        np.testing.assert_allclose(
            fit.state_probabilities(), expected.state_probabilities(), atol=5 * tolerance
        )


def compute_max_z_score(first, second, keys):
    """Return the largest difference of posterior means or sds, in Monte Carlo standard errors."""
    max_z = 0.0
    for key in keys:
        draws = [fit.idata.posterior[key] for fit in (first, second)]
        for method, statistic in (("mean", "mean"), ("sd", "std")):
            a, b = (getattr(d, statistic)(("chain", "draw")).values for d in draws)
            with np.errstate(all="ignore"):
                errors = [az.mcse(d.to_dataset(), method=method)[key].values for d in draws]
                max_z = max(max_z, np.nanmax(abs(a - b) / np.hypot(*errors)))
    return max_z


@pytest.mark.slow
@pytest.mark.parametrize("name", ["poisson_inflated", "full", "diagonal", "normal_mixture"])
def test_gibbs_agrees_with_nuts(name):
    case, values = CASES[name], simulate_case(name)[1]
    options = {"seed": 2, "progressbar": False, "tune": 500}
    nuts = case.hmm.sample(values, **options)
    model = case.hmm.resolve(values)
    assert (
        compute_max_z_score(model.sample(values, method="gibbs", **options), nuts, case.truth) < 4.5
    )
    assert (
        compute_max_z_score(model.sample(values[:200], method="gibbs", **options), nuts, case.truth)
        > 4.5
    )
