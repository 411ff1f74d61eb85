import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pymc.backends.arviz import find_observations
from scipy import stats
from scipy.special import logsumexp, softmax

from bayeshmm.pymc_backend import HiddenMarkov, build_log_emission
from tests.pymc_backend.helpers import (
    INTERPRETED,
    TRANSITION,
    assert_log_density_matches,
    build_model,
    compile_log_density,
    compute_exact_log_likelihood,
    with_both_modes,
)

nan = np.nan
REALS = np.array([nan, 0.4, 2.0, nan, 1.1, nan])
COUNTS = np.array([nan, 0, 2, nan, 1, nan])
TREND = np.linspace(0, 1, 6)[:, None]
SYMBOLS = np.array([[1.0, 0, 2], [0, 3, 1]])


def build_symbol_probabilities(x):
    weights = SYMBOLS * x[:, None] ** np.arange(3)
    return weights / weights.sum(axis=1, keepdims=True)


# The data, the emission, and SciPy's log density of a column of values.
UNIVARIATE = {
    "normal": (REALS, lambda x: pm.Normal.dist(x, x), lambda y, x: stats.norm.logpdf(y, x, x)),
    "gamma": (REALS, lambda x: pm.Gamma.dist(x, 1), lambda y, x: stats.gamma.logpdf(y, x)),
    "poisson": (COUNTS, pm.Poisson.dist, stats.poisson.logpmf),
    "categorical with zeros": (
        COUNTS,
        lambda x: pm.Categorical.dist(build_symbol_probabilities(x)),
        lambda y, x: np.where(
            np.isnan(y),
            0,
            stats.bernoulli.logpmf(
                1, build_symbol_probabilities(x).T[np.nan_to_num(y[:, 0]).astype(int)]
            ),
        ),
    ),
    "the same in every state": (
        REALS,
        lambda x: pm.Normal.dist(x[0], x[1]),
        lambda y, x: stats.norm.logpdf(y, x[[0, 0]], x[1]),
    ),
    "varying over time": (
        REALS,
        lambda x: pm.Normal.dist(x * TREND),
        lambda y, x: stats.norm.logpdf(y, x * TREND),
    ),
    "mixture": (
        REALS,
        lambda x: pm.NormalMixture.dist([0.3, 0.7], mu=x[:, None] * np.array([1, -1]), sigma=1),
        lambda y, x: np.log(0.3 * stats.norm.pdf(y, x) + 0.7 * stats.norm.pdf(y, -x)),
    ),
    "censored": (
        REALS,
        lambda x: pm.Censored.dist(pm.Normal.dist(x), lower=None, upper=2.0),
        lambda y, x: np.where(y == 2, stats.norm.logsf(2, x), stats.norm.logpdf(y, x)),
    ),
    "truncated": (
        REALS,
        lambda x: pm.Truncated.dist(pm.Logistic.dist(x, 1), lower=0.2),
        lambda y, x: stats.logistic.logpdf(y, x) - stats.logistic.logsf(0.2, x),
    ),
    "zero-inflated": (
        COUNTS,
        lambda x: pm.ZeroInflatedPoisson.dist(0.6, x),
        lambda y, x: np.log(0.4 * (y == 0) + 0.6 * stats.poisson.pmf(y, x)),
    ),
    "custom density": (
        REALS,
        lambda x: pm.CustomDist.dist(
            x,
            logp=lambda y, rate: pt.log(rate) - rate * y,
            random=lambda rate, rng, size: rng.exponential(1 / rate, size),
        ),
        lambda y, x: stats.expon.logpdf(y, scale=1 / x),
    ),
    "custom graph": (
        REALS,
        lambda x: pm.CustomDist.dist(
            x, dist=lambda mu, size: pt.exp(pm.Normal.dist(mu, size=size))
        ),
        lambda y, x: stats.lognorm.logpdf(y, 1, scale=np.exp(x)),
    ),
}


@pytest.mark.parametrize("name", UNIVARIATE)
def test_univariate_log_density_marginalizes_missing_values(name):
    data, emission, density = UNIVARIATE[name]
    assert_log_density_matches(
        lambda x: {"emission": emission(x), "observed": data},
        lambda x: compute_exact_log_likelihood(density(data[:, None], x)),
        [0.8, 1.7],
    )


@pytest.mark.parametrize("name", UNIVARIATE)
def test_univariate_samples_have_the_dtype_and_support_of_the_emission(name):
    data, emission, density = UNIVARIATE[name]
    series = HiddenMarkov.dist(TRANSITION, emission(pt.as_tensor([0.8, 1.7])), shape=6)
    sample = pm.draw(series, random_seed=0, **INTERPRETED)
    assert sample.dtype.kind == ("i" if data is COUNTS else "f")
    assert np.isfinite(compute_exact_log_likelihood(density(sample[:, None], np.array([0.8, 1.7]))))


@pytest.mark.parametrize(
    "observed",
    [
        [None, 0, 2, None, 1, pd.NA],
        np.ma.masked_equal([-9, 0, 2, -9, 1, -9], -9),
        pd.Series(COUNTS).astype("Int64"),
        pd.Series(COUNTS).astype("float32[pyarrow]"),
    ],
    ids=["list", "masked", "nullable", "arrow"],
)
def test_every_missing_value_marker_becomes_nan_without_imputation(observed):
    model = build_model(lambda x: {"emission": pm.Poisson.dist(x), "observed": observed})
    assert [rv.name for rv in model.basic_RVs] == ["x", "y"]
    assert_array_equal(find_observations(model)["y"], COUNTS)


def test_an_entirely_missing_series_has_zero_log_density():
    model = build_model(
        lambda x: {
            "emission": pm.Gamma.dist(x, 1),
            "observed": pm.Data("d", [0.0, 0.0]),
            "missing": pm.Data("m", np.array([True, True])),
        }
    )
    value, gradient = compile_log_density(model)([1, 2])
    assert_allclose([value, *gradient], 0, atol=1e-12)


@with_both_modes
def test_a_mask_hides_its_values_and_resizes_with_the_data(mode):
    model = build_model(
        lambda x: {
            "emission": pm.Poisson.dist(x),
            "observed": pm.Data("counts", [1.0, -7, 3]),
            "missing": pm.Data("missing", np.array([False, True, False])),
        }
    )
    score = compile_log_density(model, mode)
    assert_allclose(
        score([1, 2])[0],
        compute_exact_log_likelihood(stats.poisson.logpmf([[1], [nan], [3]], [1, 2])),
    )
    pm.set_data({"counts": [-1, 0, 2, -1, 1, -1], "missing": np.isnan(COUNTS)}, model=model)
    value, gradient = score([1, 2])
    assert_allclose(
        value, compute_exact_log_likelihood(stats.poisson.logpmf(COUNTS[:, None], [1, 2]))
    )
    assert np.isfinite(gradient).all()
    assert_array_equal(find_observations(model)["y"], COUNTS)
    assert pm.draw(pm.do(model, {"x": [1.0, 2.0]})["y"], **INTERPRETED).shape == (6,)


def test_a_fractional_count_from_set_data_is_not_rounded():
    model = build_model(
        lambda x: {"emission": pm.Poisson.dist(x), "observed": pm.Data("d", [1.0, 2.0])}
    )
    assert model["y"].dtype == "int64"
    pm.set_data({"d": [1.0, 2.5]}, model=model)
    assert compile_log_density(model)([1, 2])[0] == -np.inf


def test_a_symbol_that_no_state_emits_is_impossible():
    series = HiddenMarkov.dist(TRANSITION, pm.Categorical.dist([[0.5, 0.5, 0], [1, 0, 0]]))
    scores = pm.logp(series, [[0, 1], [0, 2], [0, 3], [0, -1]]).eval(**INTERPRETED)
    assert_array_equal(scores == -np.inf, [False, True, True, True])


ROWS = np.array(
    [[0.1, nan, 0.3], [1, 2, 0], [nan, nan, nan], [nan, 0.5, nan], [2, 1, 1], [nan, 0, 1]]
)
COV = np.array([[1.0, 0.6, 0.2], [0.6, 2, -0.5], [0.2, -0.5, 1.5]])
DIRECTION = np.array([1.0, -1, 0.5])


def compute_marginal_log_density(rows, means, scales):
    """Return (T, K) log densities of the observed entries. `means` broadcasts to (T, K, 3)."""
    means, table = np.broadcast_to(means, (len(rows), 2, 3)), np.zeros((len(rows), 2))
    for t, k in np.ndindex(table.shape):
        if (is_observed := ~np.isnan(rows[t])).any():
            cov = scales[k] * COV[np.ix_(is_observed, is_observed)]
            table[t, k] = stats.multivariate_normal.logpdf(
                rows[t, is_observed], means[t, k, is_observed], cov
            )
    return table


@pytest.mark.parametrize(
    ("form", "mode"),
    [
        *((form, "FAST_COMPILE") for form in ("array", "mask", "varying", "precision")),
        pytest.param("mask", "NUMBA", marks=pytest.mark.slow),
    ],
)
def test_partly_missing_rows_of_a_normal_are_marginalized(form, mode):
    direction = DIRECTION * TREND[:, None] if form == "varying" else DIRECTION

    def build_arguments(x):
        covariance_arguments = {"cov": x[:, None, None] * COV}
        if form == "precision":
            covariance_arguments = {"tau": np.linalg.inv(COV) / x[:, None, None]}
        emission = pm.MvNormal.dist(x[:, None] * direction, **covariance_arguments)
        if form != "mask":
            return {"emission": emission, "observed": ROWS}
        observed, missing = pm.Data("d", np.nan_to_num(ROWS)), pm.Data("m", np.isnan(ROWS))
        return {"emission": emission, "observed": observed, "missing": missing}

    def compute_expected(x):
        return compute_exact_log_likelihood(
            compute_marginal_log_density(ROWS, x[:, None] * direction, x)
        )

    assert_log_density_matches(build_arguments, compute_expected, [0.8, 1.7], mode)


@pytest.mark.parametrize("stacked", [True, False])
def test_partly_missing_rows_of_a_mixture_of_normals_are_marginalized(stacked):
    weights, signs = np.array([[0.3, 0.7], [0.9, 0.1]]), np.array([1, -1])

    def build_arguments(x):
        means = x[:, None, None] * signs[:, None] * DIRECTION
        components = (
            pm.MvNormal.dist(means, x[0] * COV)
            if stacked
            else [pm.MvNormal.dist(means[:, i], tau=np.linalg.inv(COV) / x[0]) for i in range(2)]
        )
        return {"emission": pm.Mixture.dist(weights, components), "observed": ROWS}

    def compute_expected(x):
        tables = [
            compute_marginal_log_density(ROWS, sign * x[:, None] * DIRECTION, x[[0, 0]])
            for sign in signs
        ]
        return compute_exact_log_likelihood(
            logsumexp(np.stack(tables, axis=-1), b=weights, axis=-1)
        )

    assert_log_density_matches(build_arguments, compute_expected, [0.8, 1.7])


def test_a_covariance_may_vary_over_time():
    scales = 1 + TREND * np.array([1, 2])
    series = HiddenMarkov.dist(
        TRANSITION, pm.MvNormal.dist(DIRECTION, scales[..., None, None] * COV)
    )
    table = np.vstack(
        [compute_marginal_log_density(ROWS[[t]], DIRECTION, scales[t]) for t in range(6)]
    )
    assert_allclose(pm.logp(series, ROWS).eval(**INTERPRETED), compute_exact_log_likelihood(table))


def test_a_state_that_always_emits_zero_has_a_finite_gradient():
    assert_log_density_matches(
        lambda x: {"emission": pm.Poisson.dist(pt.stack([0, x[0]])), "observed": COUNTS},
        lambda x: compute_exact_log_likelihood(stats.poisson.logpmf(COUNTS[:, None], [0, x[0]])),
        [1.5],
    )


def test_the_unnamed_distribution_takes_a_mask():
    series = HiddenMarkov.dist(TRANSITION, pm.Poisson.dist([1, 2]), missing=np.isnan(COUNTS))
    expected = compute_exact_log_likelihood(stats.poisson.logpmf(COUNTS[:, None], [1, 2]))
    assert_allclose(pm.logp(series, [-1, 0, 2, 9, 1, 9]).eval(**INTERPRETED), expected)


MULTINOMIAL_ROWS = np.array([[1, 2, 0], [nan, nan, nan], [0, 0, 3]])
LOGITS = np.array([0.0, 1, 2])


def build_multinomial_arguments(x, observed=MULTINOMIAL_ROWS, **arguments):
    p = pt.special.softmax(x[:, None] * LOGITS, axis=-1)
    return {"emission": pm.Multinomial.dist(3, p), "observed": observed} | arguments


def test_whole_rows_may_be_missing_for_any_multivariate_emission():
    def compute_expected(x):
        p = softmax(x[:, None] * LOGITS, axis=-1)
        first, last = stats.multinomial.logpmf(MULTINOMIAL_ROWS[[0, 2], None], 3, p)
        return compute_exact_log_likelihood(np.array([first, [0, 0], last]))

    assert_log_density_matches(build_multinomial_arguments, compute_expected, [0.8, -0.3])


def test_a_partly_missing_row_without_a_marginal_is_rejected():
    with pytest.raises(ValueError, match=r"observed\[1\] is partly missing.*Multinomial"):
        build_model(lambda x: build_multinomial_arguments(x, [[1, 2, 0], [1, nan, 1]]))


def test_a_row_that_becomes_partly_missing_after_compilation_is_rejected():
    model = build_model(
        lambda x: build_multinomial_arguments(x, [[1, 2, 0]], missing=pm.Data("m", [[0, 0, 0]]))
    )
    score = compile_log_density(model)
    pm.set_data({"m": [[0, 1, 0]]}, model=model)
    with pytest.raises(ValueError, match="partly missing"):
        score([0, 0])


def test_emissions_in_a_list_are_missing_independently():
    counts = COUNTS[::-1]
    data = np.column_stack([counts, ROWS, REALS])

    def build_emissions(x):
        return [
            pm.Poisson.dist(x),
            pm.MvNormal.dist(x[:, None] * DIRECTION, COV),
            pm.Gamma.dist(x, 1),
        ]

    def compute_log_emission(x):
        return (
            np.nan_to_num(stats.poisson.logpmf(counts[:, None], x))
            + compute_marginal_log_density(ROWS, x[:, None] * DIRECTION, [1, 1])
            + np.nan_to_num(stats.gamma.logpdf(REALS[:, None], x))
        )

    x = np.array([0.8, 1.7])
    assert_log_density_matches(
        lambda x: {"emission": build_emissions(x), "observed": data},
        lambda x: compute_exact_log_likelihood(compute_log_emission(x)),
        x,
    )
    value = pt.dmatrix()
    assert_allclose(
        build_log_emission(build_emissions(x), value).eval({value: data}, **INTERPRETED),
        compute_log_emission(x),
    )
    series = HiddenMarkov.dist(TRANSITION, build_emissions(x), shape=(6, 5))
    assert_allclose(
        pm.logp(series, np.stack([data, data])).eval(**INTERPRETED),
        [compute_exact_log_likelihood(compute_log_emission(x))] * 2,
    )
    sample = pm.draw(series, random_seed=0, **INTERPRETED)
    assert_array_equal((sample == sample.round()).all(axis=0), [True, False, False, False, False])
