"""PyMC's samplers and optimizer on `HiddenMarkov`, against posteriors computed on a grid."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
from arviz_stats.base import array_stats
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.optimize import minimize
from scipy.special import softmax

import bayeshmm as bh
from tests.oracles import STEPS, M, Y
from tests.pymc_backend.helpers import compute_exact_log_likelihood

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:Numba will use object mode")]

COUNTS = np.array([0, 1, np.nan, 4, 7, 5, 1, np.nan])
STAY, RATE = np.meshgrid(np.linspace(0.01, 0.99, 50), np.linspace(0.2, 14, 70))


def compute_log_posterior(stay, rate, transposed=False):
    transition = np.array([[stay, 1 - stay], [0.2, 0.8]])
    table = stats.poisson.logpmf(COUNTS[:, None], [1, rate])
    prior = stats.beta.logpdf(stay, 2, 2) + stats.gamma.logpdf(rate, 5)
    return prior + compute_exact_log_likelihood(
        table, transition=transition[::-1, ::-1] if transposed else transition
    )


def compute_grid_means(**options):
    weights = softmax(np.vectorize(compute_log_posterior)(STAY, RATE, **options))
    return np.array([(weights * STAY).sum(), (weights * RATE).sum()])


@pytest.fixture(scope="module")
def model():
    with pm.Model(coords={"time": range(8)}) as model:
        stay, rate = pm.Beta("stay", 2, 2), pm.Gamma("rate", 5, 1)
        bh.HiddenMarkov(
            "y",
            transition=[[stay, 1 - stay], [0.2, 0.8]],
            emission=pm.Poisson.dist(pm.math.stack([1, rate])),
            observed=pm.Data("counts", np.nan_to_num(COUNTS)),
            missing=pm.Data("missing", np.isnan(COUNTS)),
            dims="time",
        )
    return model


@pytest.mark.parametrize("sampler", ["nutpie", "pymc"])
def test_nuts_matches_the_grid(model, sampler):
    with model:
        options = {"random_seed": 1, "progressbar": False}
        idata = pm.sample(2000, tune=500, chains=2, cores=1, nuts_sampler=sampler, **options)
        pm.sample_posterior_predictive(idata, extend_inferencedata=True, **options)
        pm.compute_log_likelihood(idata, progressbar=False)
    means, errors = (
        np.array([float(table[name]) for name in ("stay", "rate")])
        for table in (idata.posterior.mean(), az.mcse(idata))
    )
    assert (abs(means - compute_grid_means()) / errors).max() < 4
    assert (abs(means - compute_grid_means(transposed=True)) / errors).max() > 4
    assert_array_equal(idata.observed_data["y"], COUNTS)
    assert idata.log_likelihood["y"].shape == (2, 2000)
    first = idata.posterior_predictive["y"].values[..., 0]
    assert abs(first.mean() - (1 + means[1]) / 2) < 4 * first.std() / np.sqrt(first.size)


def test_find_map_reaches_the_mode(model):
    estimate = pm.find_MAP(model=model, progressbar=False)
    mode = minimize(
        lambda x: -compute_log_posterior(*x), [0.5, 5], bounds=[(0.01, 0.99), (1, 14)]
    ).x
    assert_allclose([estimate["stay"], estimate["rate"]], mode, atol=1e-3)


DATA = np.where(STEPS % 9, Y / 3, np.nan)


def compute_grid_moments():
    grid = np.linspace(0.5, 3, 300)
    densities = (np.nan_to_num(stats.norm([0, mu]).logpdf(DATA[:, None])) for mu in grid)
    scores = [
        bh.trellis.log_likelihood(M["initial"], M["transition"], d, [50, 30]) for d in densities
    ]
    weights = np.exp(scores - np.max(scores)) * stats.norm(2, 1).pdf(grid)
    mean = np.average(grid, weights=weights)
    return mean, np.sqrt(np.average((grid - mean) ** 2, weights=weights))


@pytest.fixture
def normal_model():
    with pm.Model() as model:
        emission = pm.Normal.dist(pm.Normal("mu", 2, 1) * np.array([0, 1]), 1)
        bh.HiddenMarkov(
            "y", transition=M["transition"], emission=emission, lengths=[50, 30], observed=DATA
        )
    return model


@pytest.mark.parametrize("sampler", ["numpyro", "pymc"])
def test_nuts_matches_the_grid_mean_and_sd(normal_model, sampler):
    settings = {"chains": 2, "cores": 1, "random_seed": 0, "progressbar": False}
    draws = pm.sample(
        600, tune=300, nuts_sampler=sampler, model=normal_model, **settings
    ).posterior["mu"]
    mean, sd = compute_grid_moments()
    assert abs(draws.mean() - mean) < 4 * array_stats.mcse(draws.to_numpy(), method="mean")
    assert abs(draws.std() - sd) < 4 * array_stats.mcse(draws.to_numpy(), method="sd")


def test_smc_matches_the_grid_mean(normal_model):
    draws = pm.sample_smc(
        1000, chains=2, cores=1, random_seed=0, progressbar=False, model=normal_model
    )
    mean, sd = compute_grid_moments()
    assert abs(draws.posterior["mu"].mean() - mean) < 4 * sd / np.sqrt(1000)


def test_advi_approximates_the_grid_mean_and_sd(normal_model):
    approximation = pm.fit(15_000, model=normal_model, random_seed=0, progressbar=False)
    mean, sd = compute_grid_moments()
    assert abs(approximation.mean_data["mu"] - mean) < sd / 3
    assert 0.7 < approximation.std_data["mu"] / sd < 1.3


def test_jax_gradient_matches_pytensor_for_every_input():
    import jax
    from pymc.sampling.jax import get_jaxified_logp

    model = bh.HMM(2, bh.Normal(), initial="estimated").to_pymc([DATA[:30], DATA[30:]])
    rng = np.random.default_rng(0)
    point = {name: rng.normal(size=x.shape) for name, x in model.initial_point().items()}
    gradient = jax.grad(get_jaxified_logp(model))(list(point.values()))
    expected = model.compile_dlogp(mode="FAST_COMPILE")(point)
    np.testing.assert_allclose(np.concatenate(gradient), expected, rtol=1e-9)
