"""Under PyTensor's `floatX="float32"`, results are those of float64 and the setting is kept."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import bayeshmm as bh
from bayeshmm.fit import get_fitted_model
from bayeshmm.inference import Objective
from bayeshmm.model_wrapper import get_declared_model
from tests import oracles
from tests.emissions.cases import CASES, Laplace, simulate_case
from tests.oracles import M, Y
from tests.pymc_backend.test_from_pymc import build_idata, sample_near, switch_labels

MODEL = bh.HMM(2, bh.Normal())
SHORT_RUN = {"draws": 100, "tune": 100, "chains": 1, "progressbar": False}
pytestmark = pytest.mark.filterwarnings("ignore::bayeshmm.FitWarning")


def run_with_float_x(dtype, function):
    with pytensor.config.change_flags(floatX=dtype):
        result = function()
        assert pytensor.config.floatX == dtype
    return result


def run_with_both_dtypes(function):
    return [run_with_float_x(dtype, function) for dtype in ("float32", "float64")]


def evaluate_tensor(tensor):
    return tensor.eval(mode="FAST_COMPILE")


def test_sample_and_evidence_equal_those_of_float64():
    def compute_draws_and_evidence():
        fit = MODEL.sample(1e6 + Y, seed=0, **SHORT_RUN)
        return fit.draws["mu"], fit.log_evidence(seed=0, progressbar=False).value

    (draws, evidence), (expected_draws, expected_evidence) = run_with_both_dtypes(
        compute_draws_and_evidence
    )
    assert_array_equal(draws, expected_draws)
    assert evidence == expected_evidence


def test_gradient_fit_equals_that_of_float64_even_if_float64_is_forbidden():
    expected = MODEL.fit_map(Y, method="gradient")
    with pytensor.config.change_flags(floatX="float32", warn_float64="raise"):
        fit = MODEL.fit_map(Y, method="gradient")
        assert pytensor.config.warn_float64 == "raise"
    assert fit.params.identical(expected.params)


def test_a_user_defined_family_scores_in_float64():
    class ShiftedLaplace(Laplace):
        def dist(self, mu, b):
            return pm.Laplace.dist(mu + pt.as_tensor(1000000.1), b)

    values = {"transition": M["transition"], "mu": np.array([0.0, 5.0]), "b": [0.7, 1.1]}
    y = 1e6 + Y[16:24]
    fit = run_with_float_x("float32", lambda: bh.HMM(2, ShiftedLaplace()).with_parameters(**values))
    log_emission = stats.laplace.logpdf(y[:, None], values["mu"] + 1000000.1, values["b"])
    expected = oracles.log_likelihood(M["initial"], M["transition"], log_emission)
    assert_allclose(run_with_float_x("float32", lambda: fit.log_likelihood(y)), expected, 1e-12)


# Each with parameters that float32 holds exactly, and its density on the positive numbers.
PRIORS = {
    "half-normal": (lambda: pm.HalfNormal.dist(2.5), stats.halfnorm(0, 2.5).logpdf),
    "symbolic": (lambda: pm.Weibull.dist(2.5, 1.5), stats.weibull_min(2.5, 0, 1.5).logpdf),
    "truncated": (lambda: pm.Laplace.dist(0.0, 1.5), stats.expon(0, 1.5).logpdf),
    "conjugate, truncated": (lambda: pm.Normal.dist(0.0, 2.5), stats.halfnorm(0, 2.5).logpdf),
}


@pytest.mark.parametrize("name", PRIORS)
def test_a_prior_made_under_float32_has_a_float64_density(name, tmp_path):
    create_prior, log_density = PRIORS[name]
    sigma = np.array([[0.123456789, 1.987654321]])
    with pytensor.config.change_flags(floatX="float32"):
        fit = bh.HMM(2, bh.Normal(sigma=create_prior())).fit_map(Y, n_starts=1, max_iter=3)
        prior = get_fitted_model(fit).model.parameters["sigma"].prior
        assert_allclose(prior.compute_log_terms(sigma), log_density(sigma), rtol=1e-12)
        assert prior.sample_values(np.random.default_rng(0), (3, 2)).dtype == np.float64
        fit.save(tmp_path / "fit.nc")
    for dtype in ("float32", "float64"):
        loaded = run_with_float_x(dtype, lambda: bh.load(tmp_path / "fit.nc"))
        assert loaded.params.identical(fit.params)


@pytest.mark.slow
def test_the_compiled_density_with_a_float32_prior_is_float64():
    with pytensor.config.change_flags(floatX="float32"):
        hmm = bh.HMM(2, bh.Normal(sigma=pm.HalfNormal.dist(2.5)))
        model, observations = get_declared_model(hmm).prepare_fit(Y)
        objective, point = Objective(model, observations, model.parameters), np.linspace(-1, 1, 6)
        value, _ = objective.compiled_density.get_value_and_gradient(prior=True, jacobian=False)(
            point
        )
        assert_allclose(
            value,
            objective.compute_value(model.parameters.constrain_coordinates(point[None])),
            rtol=1e-12,
        )


@pytest.mark.parametrize("name", ["normal", "columns"])
def test_to_pymc_has_float32_variables_and_unrounded_data(name):
    def compute_log_density():
        case = CASES[name]
        model = case.hmm.to_pymc(case.to_data(simulate_case(name, 40)[1]))
        assert {v.dtype for v in (*model.free_RVs, *model.value_vars)} == {pytensor.config.floatX}
        return model["y_data"].get_value(), model.compile_logp(mode="FAST_COMPILE")(
            model.initial_point()
        )

    (data, log_density), (expected_data, expected) = run_with_both_dtypes(compute_log_density)
    assert_array_equal(data, expected_data)
    assert_allclose(log_density, expected, rtol=1e-6)


@pytest.mark.slow
def test_pymc_samples_the_model_of_to_pymc():
    with pytensor.config.change_flags(floatX="float32"):
        model = MODEL.to_pymc(Y)
        idata = pm.sample(model=model, random_seed=0, **SHORT_RUN)
        assert_allclose(np.sort(bh.Fit.from_pymc(idata, model).params["mu"]), [0, 5], atol=0.2)


def test_hidden_markov_does_not_round_its_data():
    counts = 2**24 + np.array([1, 3, 9001, 9003, 5])
    rates = 2.0**24 + np.array([0, 9000])
    with pytensor.config.change_flags(floatX="float32"), pm.Model() as model:
        y = bh.HiddenMarkov("y", M["transition"], pm.Poisson.dist(rates), observed=counts)
        assert_array_equal(evaluate_tensor(model.rvs_to_values[y]), counts)


def test_hidden_markov_keeps_a_float32_softmax_from_underflowing():
    with pytensor.config.change_flags(floatX="float32"):
        logits = pytensor.shared(np.array([[0, -200], [-200, 0]], dtype=np.float32))
        emission = pm.Categorical.dist(np.eye(2))
        dist = bh.HiddenMarkov.dist(pt.special.softmax(logits, axis=-1), emission)
        assert_allclose(evaluate_tensor(pm.logp(dist, [0, 1])), np.log(0.5) - 200, rtol=1e-12)


def test_an_unobserved_hidden_markov_has_the_dtype_that_samplers_need():
    with pytensor.config.change_flags(floatX="float32"), pm.Model() as model:
        bh.HiddenMarkov("x", M["transition"], pm.Normal.dist([0, 5]), shape=4)
        assert [variable.dtype for variable in model.value_vars] == ["float32"]


def test_from_pymc_aligns_the_labels_of_a_float32_model():
    truth = {"logits": sample_near(np.log(M["transition"])), "mu": sample_near([0.0, 5.0])}
    idata = build_idata(
        logits=switch_labels(truth["logits"], 1, 2), mu=switch_labels(truth["mu"], 1)
    )
    with pytensor.config.change_flags(floatX="float32"), pm.Model() as model:
        weights = pt.exp(pm.Normal("logits", shape=(2, 2)))
        transition = 1 - (1 - weights / weights.sum(axis=1, keepdims=True))
        transition = pt.stack([transition[:, 0], 1 - transition[:, 0]], axis=1)
        emission = pm.Normal.dist(pm.Normal("mu", shape=2))
        bh.HiddenMarkov("y", transition, emission, observed=Y)
        fit = bh.Fit.from_pymc(idata, model)
    assert_array_equal(get_fitted_model(fit).observations.encoded.values[:, 0], Y)
    for name, values in truth.items():
        assert_allclose(fit.idata.posterior[name], values)
