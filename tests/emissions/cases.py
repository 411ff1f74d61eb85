"""Each family with true parameters for two states, and a reference distribution from SciPy."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import ClassVar

import numpy as np
import pandas as pd
import pymc as pm
from scipy import special, stats
from scipy.integrate import cumulative_trapezoid

import bayeshmm as bh

TRANSITION = np.array([[0.95, 0.05], [0.08, 0.92]])


class Laplace(bh.Family):
    domains: ClassVar = {"mu": "real", "b": "positive"}

    def dist(self, mu, b):
        return pm.Laplace.dist(mu, b)

    def default_priors(self, y):
        return {"mu": pm.Normal.dist(y.mean(), 2 * y.std()), "b": pm.HalfNormal.dist(y.std())}


class Geometric(bh.Family):
    domains: ClassVar = {"p": "unit"}
    support = "count"

    def dist(self, p):
        return pm.Geometric.dist(p)

    def default_priors(self, y):
        return {"p": pm.Beta.dist(1.1, 1.1)}


@dataclass
class Reference:
    """For one state: the log density of a row, and P(Y < y) and P(Y <= y) of each entry."""

    log_density: Callable
    lower_cdf: Callable
    upper_cdf: Callable


def wrap_scipy(reference):
    if hasattr(reference.dist, "pmf"):
        return Reference(
            lambda y: reference.logpmf(y[:, 0]), lambda y: reference.cdf(y - 1), reference.cdf
        )
    return Reference(lambda y: reference.logpdf(y[:, 0]), reference.cdf, reference.cdf)


def build_von_mises(mu, kappa):
    reference, grid = stats.vonmises(kappa, mu), np.linspace(-np.pi, np.pi, 400_001)

    def compute_cdf(y):
        return np.interp(y, grid, cumulative_trapezoid(reference.pdf(grid), grid, initial=0))

    return Reference(wrap_scipy(reference).log_density, compute_cdf, compute_cdf)


def build_vector_normal(mu, cov):
    def compute_log_density(y):
        result, is_missing = np.zeros(len(y)), np.isnan(y)
        for mask in np.unique(is_missing[~is_missing.all(axis=1)], axis=0):
            rows, reference = (is_missing == mask).all(axis=1), (mu[~mask], cov[~mask][:, ~mask])
            result[rows] = stats.multivariate_normal(*reference).logpdf(y[rows][:, ~mask])
        return result

    compute_cdf = stats.norm(mu, np.sqrt(np.diag(cov))).cdf
    return Reference(compute_log_density, compute_cdf, compute_cdf)


def build_multinomial(p):
    def compute_cdf(y, step):
        return stats.binom(y.sum(axis=1, keepdims=True), p).cdf(y - step)

    def compute_log_density(y):
        return np.array([stats.multinomial.logpmf(r, r.sum(), p) for r in np.nan_to_num(y)])

    return Reference(compute_log_density, lambda y: compute_cdf(y, 1), lambda y: compute_cdf(y, 0))


def build_mixture(weights, references):
    def compute_log_density(y):
        return special.logsumexp(
            [reference.log_density(y) for reference in references], axis=0, b=weights[:, None]
        )

    return Reference(
        compute_log_density,
        lambda y: sum(
            w * reference.lower_cdf(y) for w, reference in zip(weights, references, strict=True)
        ),
        lambda y: sum(
            w * reference.upper_cdf(y) for w, reference in zip(weights, references, strict=True)
        ),
    )


def add_zero_mass(zero, reference, is_hurdle):
    def compute_log_density(y):
        terms = np.where(is_hurdle & (y[:, 0] == 0), 0.0, np.exp(reference.log_density(y)))
        return np.log(zero * (y[:, 0] == 0) + (1 - zero) * terms)

    return Reference(
        compute_log_density,
        lambda y: zero * (y > 0) + (1 - zero) * reference.lower_cdf(y),
        lambda y: zero + (1 - zero) * reference.upper_cdf(y),
    )


def join_columns(*parts):
    def compute_log_density(y):
        terms = [
            (np.isnan(y[:, c]).all(axis=1), reference.log_density(y[:, c]))
            for c, reference in parts
        ]
        return sum(np.where(mask, 0.0, term) for mask, term in terms)

    return Reference(
        compute_log_density,
        lambda y: np.hstack([reference.lower_cdf(y[:, c]) for c, reference in parts]),
        lambda y: np.hstack([reference.upper_cdf(y[:, c]) for c, reference in parts]),
    )


def build_normal(mu, sigma):
    return wrap_scipy(stats.norm(mu, sigma))


def build_gamma(mu, sigma):
    return wrap_scipy(stats.gamma((mu / sigma) ** 2, scale=sigma**2 / mu))


def build_poisson(mu):
    return wrap_scipy(stats.poisson(mu))


def build_negative_binomial(mu, alpha):
    return wrap_scipy(stats.nbinom(alpha, alpha / (alpha + mu)))


def build_categorical(p):
    return wrap_scipy(stats.rv_discrete(values=(range(len(p)), p))())


@dataclass
class Case:
    emission: object
    build_reference: Callable
    truth: dict
    is_conjugate: bool = False
    has_units: bool = False
    invalid_values: tuple = ()
    # The parameters that have no state axis.
    shared: tuple = ()
    columns: list = field(default_factory=list)
    has_partial_rows: bool = False

    def __post_init__(self):
        self.truth = {name: np.array(value, dtype=float) for name, value in self.truth.items()}

    @property
    def hmm(self):
        return bh.HMM(2, self.emission)

    @property
    def true_fit(self):
        return self.hmm.with_parameters(transition=TRANSITION, **self.truth)

    @property
    def references(self):
        truth = self.truth.items()
        return [
            self.build_reference(**{n: v if n in self.shared else v[k] for n, v in truth})
            for k in (0, 1)
        ]

    def to_data(self, values):
        return pd.DataFrame(values, columns=self.columns) if self.columns else values


MEANS = [[0, 1, -1], [3, -1, 0]]
FULL = [[[1, 0.6, 0.2], [0.6, 2, -0.5], [0.2, -0.5, 1]], [[2, -1, 0], [-1, 1, 0.1], [0, 0.1, 0.5]]]
DIAGONAL = [np.diag([1, 2, 0.5]), np.diag([0.5, 1, 3])]
WEIGHTS = [[0.3, 0.7], [0.6, 0.4]]
VECTOR_OPTIONS = {"is_conjugate": True, "has_units": True, "has_partial_rows": True}


def build_vector_case(covariance, cov, **options):
    truth = {"mu": MEANS, "cov": cov}
    return Case(
        bh.MvNormal(covariance=covariance), build_vector_normal, truth, **VECTOR_OPTIONS, **options
    )


def build_mixture_case(family, reference, truth, **options):
    def build_state_mixture(weights, **values):
        return build_mixture(
            weights, [reference(**{n: v[m] for n, v in values.items()}) for m in (0, 1)]
        )

    return Case(bh.Mixture(family, 2), build_state_mixture, truth | {"weights": WEIGHTS}, **options)


def build_zero_mass_case(family, reference, truth, is_hurdle, **options):
    def build_state_reference(zero, **values):
        return add_zero_mass(zero, reference(**values), is_hurdle)

    return Case(
        family, build_state_reference, truth | {"zero": [0.3, 0.1]}, invalid_values=(-1,), **options
    )


VECTOR_MEANS = [[[0, 1, -1], [5, 4, 0]], [[9, -2, 3], [14, 0, -3]]]
CASES = {
    "normal": Case(
        bh.Normal(),
        build_normal,
        {"mu": [0, 3], "sigma": [1, 1.5]},
        is_conjugate=True,
        has_units=True,
    ),
    "student": Case(
        bh.StudentT(),
        lambda nu, mu, sigma: wrap_scipy(stats.t(nu, mu, sigma)),
        {"nu": [3, 4], "mu": [0, 5], "sigma": [1, 1.5]},
        has_units=True,
    ),
    "lognormal": Case(
        bh.LogNormal(),
        lambda mu, sigma: wrap_scipy(stats.lognorm(sigma, scale=np.exp(mu))),
        {"mu": [0, 2], "sigma": [0.5, 0.8]},
        is_conjugate=True,
        has_units=True,
        invalid_values=(0, -1),
    ),
    "gamma": Case(
        bh.Gamma(),
        build_gamma,
        {"mu": [1, 8], "sigma": [0.8, 3]},
        has_units=True,
        invalid_values=(0, -1),
    ),
    "exponential": Case(
        bh.Exponential(),
        lambda lam: wrap_scipy(stats.expon(scale=1 / lam)),
        {"lam": [0.2, 4]},
        is_conjugate=True,
        has_units=True,
        invalid_values=(-1,),
    ),
    "weibull": Case(
        bh.Weibull(),
        lambda alpha, beta: wrap_scipy(stats.weibull_min(alpha, scale=beta)),
        {"alpha": [1.2, 4], "beta": [1, 6]},
        has_units=True,
        invalid_values=(0, -1),
    ),
    "beta": Case(
        bh.Beta(),
        lambda alpha, beta: wrap_scipy(stats.beta(alpha, beta)),
        {"alpha": [2, 9], "beta": [6, 3]},
        invalid_values=(0, 1, 1.5),
    ),
    "von_mises": Case(
        bh.VonMises(), build_von_mises, {"mu": [0, 2.5], "kappa": [6, 2]}, invalid_values=(90,)
    ),
    "bernoulli": Case(
        bh.Bernoulli(),
        lambda p: wrap_scipy(stats.bernoulli(p)),
        {"p": [0.1, 0.85]},
        is_conjugate=True,
        invalid_values=(2, 0.5),
    ),
    "binomial": Case(
        bh.Binomial(12),
        lambda p: wrap_scipy(stats.binom(12, p)),
        {"p": [0.2, 0.6]},
        True,
        invalid_values=(13, -1, 2.5),
    ),
    "poisson": Case(bh.Poisson(), build_poisson, {"mu": [2, 9]}, True, invalid_values=(-1, 2.5)),
    "negative_binomial": Case(
        bh.NegativeBinomial(),
        build_negative_binomial,
        {"mu": [2, 20], "alpha": [2, 5]},
        invalid_values=(-1, 2.5),
    ),
    "categorical": Case(
        bh.Categorical(), build_categorical, {"p": [[0.1, 0.2, 0.7], [0.7, 0.2, 0.1]]}, True
    ),
    "multinomial": Case(
        bh.Multinomial(n=8),
        build_multinomial,
        {"p": [[0.1, 0.3, 0.6], [0.5, 0.3, 0.2]]},
        True,
        invalid_values=(-1, 2.5),
    ),
    "full": build_vector_case("full", FULL),
    "diagonal": build_vector_case("diag", DIAGONAL),
    "spherical": build_vector_case("spherical", [np.eye(3), 2 * np.eye(3)]),
    "shared": build_vector_case("tied", FULL[0], shared=("cov",)),
    "gamma_hurdle": build_zero_mass_case(
        bh.Gamma(zero_mass=True),
        build_gamma,
        {"mu": [1, 8], "sigma": [0.8, 3]},
        True,
        has_units=True,
    ),
    "exponential_hurdle": build_zero_mass_case(
        bh.Exponential(zero_mass=True),
        lambda lam: wrap_scipy(stats.expon(scale=1 / lam)),
        {"lam": [0.2, 4]},
        True,
        is_conjugate=True,
        has_units=True,
    ),
    "poisson_inflated": build_zero_mass_case(
        bh.Poisson(zero_mass=True), build_poisson, {"mu": [2, 9]}, False, is_conjugate=True
    ),
    "negative_binomial_inflated": build_zero_mass_case(
        bh.NegativeBinomial(zero_mass=True),
        build_negative_binomial,
        {"mu": [5, 40], "alpha": [4, 5]},
        False,
    ),
    "weibull_hurdle": build_zero_mass_case(
        bh.Weibull(zero_mass=True),
        lambda alpha, beta: wrap_scipy(stats.weibull_min(alpha, scale=beta)),
        {"alpha": [1.2, 4], "beta": [1, 6]},
        True,
    ),
    "binomial_inflated": build_zero_mass_case(
        bh.Binomial(12, zero_mass=True),
        lambda p: wrap_scipy(stats.binom(12, p)),
        {"p": [0.2, 0.6]},
        False,
        is_conjugate=True,
    ),
    "normal_mixture": build_mixture_case(
        bh.Normal(),
        build_normal,
        {"mu": [[0, 5], [10, 16]], "sigma": [[1, 0.7], [1, 1.5]]},
        is_conjugate=True,
        has_units=True,
    ),
    "poisson_mixture": build_mixture_case(
        bh.Poisson(),
        build_poisson,
        {"mu": [[1, 12], [40, 90]]},
        is_conjugate=True,
        invalid_values=(-1,),
    ),
    "gamma_mixture": build_mixture_case(
        bh.Gamma(),
        build_gamma,
        {"mu": [[1, 5], [15, 40]], "sigma": [[0.3, 1], [2, 5]]},
        has_units=True,
    ),
    "diagonal_mixture": build_mixture_case(
        bh.MvNormal(covariance="diagonal"),
        build_vector_normal,
        {"mu": VECTOR_MEANS, "cov": [DIAGONAL, DIAGONAL]},
        **VECTOR_OPTIONS,
    ),
    "full_mixture": build_mixture_case(
        bh.MvNormal(),
        build_vector_normal,
        {"mu": VECTOR_MEANS, "cov": [FULL, FULL]},
        **VECTOR_OPTIONS,
    ),
    "columns": Case(
        {("a", "b", "c"): bh.MvNormal(), "n": bh.Poisson(), "kind": bh.Categorical()},
        lambda a_b_c_mu, a_b_c_cov, n_mu, kind_p: join_columns(
            (slice(3), build_vector_normal(a_b_c_mu, a_b_c_cov)),
            (slice(3, 4), build_poisson(n_mu)),
            (slice(4, 5), build_categorical(kind_p)),
        ),
        {"a_b_c_mu": MEANS, "a_b_c_cov": FULL, "n_mu": [2, 5], "kind_p": WEIGHTS},
        True,
        columns=["a", "b", "c", "n", "kind"],
        has_partial_rows=True,
    ),
    "own": Case(
        Laplace(),
        lambda mu, b: wrap_scipy(stats.laplace(mu, b)),
        {"mu": [0, 5], "b": [1, 1.5]},
        has_units=True,
    ),
    "own_counts": Case(
        Geometric(), lambda p: wrap_scipy(stats.geom(p)), {"p": [0.05, 0.6]}, invalid_values=(2.5,)
    ),
}


@cache
def _simulate_complete(name, length):
    simulation = CASES[name].true_fit.simulate(length, seed=1)
    values = np.column_stack([simulation[key].values for key in simulation if key != "states"])
    return simulation["states"].values, values.astype(float)


def simulate_case(name, length=300, with_missing=True):
    """Return states and (T, C) values, some missing at both ends, inside, and in parts of rows."""
    states, values = _simulate_complete(name, length)
    values = values.copy()
    if with_missing:
        values[[0, 7, 8, -1]] = np.nan
        if CASES[name].has_partial_rows:
            values[10::7, 0] = values[12::9, 2] = values[11::13, -1] = np.nan
    return states, values
