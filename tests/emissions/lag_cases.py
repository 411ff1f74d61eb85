"""Models with lags, each with true parameters and an explicit reference density."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from itertools import product

import numpy as np
import pandas as pd
from scipy import stats

import bayeshmm as bh

TRANSITION = np.array([[0.9, 0.1], [0.2, 0.8]])
SECOND_ORDER_TRANSITION = np.array([[[0.9, 0.1], [0.1, 0.9]], [[0.4, 0.6], [0.3, 0.7]]])
INITIAL = np.array([0.7, 0.3])
RHO, SIGMA = np.array([[0.6, -0.3], [-0.2, 0.4]]), np.array([0.5, 1.0])
LOCATION = np.array([-1.0, 2.5])
VECTORS = np.array([[-1.0, 10.0], [2.0, 14.0]])
MATRICES = np.array([[[[0.5, 0.2], [-0.3, 0.1]]], [[[-0.2, 0.0], [0.4, 0.3]]]])
TWO_MATRICES = np.concatenate([MATRICES, 0.5 * MATRICES[::-1].mT], axis=1)
COV = np.array([[[1.0, 0.4], [0.4, 0.5]], [[0.6, -0.2], [-0.2, 1.5]]])
SYMBOLS = np.array([0.05 + 0.85 * np.roll(np.eye(3), shift, axis=1) for shift in (1, 0)])
TWO_SYMBOLS = np.array([[[0.03, 0.9], [0.95, 0.1]], [[0.97, 0.05], [0.1, 0.96]]])
TWO_SYMBOLS = np.stack([TWO_SYMBOLS, 1 - TWO_SYMBOLS], axis=-1)
PAIR_RATES = np.array([[1.0, 7.0], [15.0, 30.0]])


@dataclass(frozen=True, eq=False)
class Case:
    """`build_reference(y, s)` is the distribution of the value after `y`, on state path `s`."""

    emission: object
    values: dict
    build_reference: Callable
    order: int = 0
    options: dict = field(default_factory=dict)
    is_silent: bool = False

    @property
    def hmm(self):
        return bh.HMM(2, self.emission, initial=INITIAL, **self.options)

    @property
    def exchangeable_hmm(self):
        """The model with exchangeable states, which a fit returns in ascending order."""
        return bh.HMM(2, self.emission, **self.options)

    @property
    def true_fit(self):
        return self.hmm.with_parameters(**{"transition": TRANSITION} | self.values)

    def simulate_data(self, length, seed=0):
        simulation = self.true_fit.simulate(length, seed=seed).drop_vars("states")
        if "y" in simulation:
            return simulation["y"].values
        return pd.DataFrame({name: array.values for name, array in simulation.items()})

    def compute_log_density(self, y, path):
        """Return the log density of the last value of `y`."""
        references = self.build_reference(y[:-1], path)
        pairs = (
            zip(references, y[-1], strict=True)
            if isinstance(references, list)
            else [(references, y[-1])]
        )
        return sum(
            (reference.logpmf if hasattr(reference, "pmf") else reference.logpdf)(value)
            for reference, value in pairs
            if reference is not None
        )

    def enumerate_paths(self, y):
        """Return every state path, and its joint log probability with `y`."""
        y, transition = np.asarray(y), self.values.get("transition", TRANSITION)
        paths, joint = list(product(range(2), repeat=len(y) + self.is_silent)), []

        @cache
        def compute_term(t, recent):
            return self.compute_log_density(y[: t + 1], recent) if t >= self.order else 0.0

        for path in paths:
            padded = path[:1] * 2 + path
            transitions = [
                transition[padded[t + 4 - transition.ndim : t + 4]] for t in range(len(path) - 1)
            ]
            terms = [compute_term(t, padded[t + self.is_silent :][:3]) for t in range(len(y))]
            joint.append(np.log(INITIAL[path[0]] * np.prod(transitions)) + sum(terms))
        return np.array(paths)[:, self.is_silent :], np.array(joint)


def build_intercept_reference(y, s):
    return stats.norm(LOCATION[s[-1]] + RHO[s[-1]] @ y[:-3:-1], SIGMA[s[-1]])


def build_mean_reference(y, s, rho=RHO, sigma=SIGMA):
    deviations = y[:-3:-1] - LOCATION[[s[-2], s[-3]]]
    return stats.norm(LOCATION[s[-1]] + rho[s[-1]] @ deviations, sigma[s[-1]])


def build_vector_intercept_reference(y, s):
    a = TWO_MATRICES[s[-1]]
    return stats.multivariate_normal(VECTORS[s[-1]] + a[0] @ y[-1] + a[1] @ y[-2], COV[s[-1]])


def build_vector_mean_reference(y, s):
    mean = VECTORS[s[-1]] + MATRICES[s[-1], 0] @ (y[-1] - VECTORS[s[-2]])
    return stats.multivariate_normal(mean, COV[s[-1]])


def build_categorical(p):
    return stats.rv_discrete(values=(np.arange(len(p)), p))


def build_normal_reference(y, s):
    return stats.norm(LOCATION[s[-1]], SIGMA[s[-1]])


def build_column_references(y, s):
    lagged = build_mean_reference(y[:, 0], s) if len(y) >= 2 else None
    return [lagged, stats.poisson(PAIR_RATES[s[-2], s[-1]]), stats.poisson(PAIR_RATES[0, s[-1]])]


NORMAL_VALUES = {"mu": LOCATION, "sigma": SIGMA}
AR_VALUES = {"intercept": LOCATION, "rho": RHO, "sigma": SIGMA}
MEAN_VALUES = NORMAL_VALUES | {"rho": RHO}
SECOND_ORDER_OPTIONS = {"transition": bh.DirichletRows(order=2)}

CASES = {
    "intercept": Case(bh.AR(2), AR_VALUES, build_intercept_reference, 2),
    "mean": Case(bh.AR(2, switching="mean"), MEAN_VALUES, build_mean_reference, 2),
    "hamilton": Case(
        bh.AR(2, switching="mean", shared=("rho", "sigma")),
        {"mu": LOCATION, "rho": RHO[0], "sigma": SIGMA[0]},
        lambda y, s: build_mean_reference(y, s, RHO[[0, 0]], SIGMA[[0, 0]]),
        2,
    ),
    "vector": Case(
        bh.VAR(2),
        {"intercept": VECTORS, "rho": TWO_MATRICES, "cov": COV},
        build_vector_intercept_reference,
        2,
    ),
    "vector mean": Case(
        bh.VAR(1, switching="mean"),
        {"mu": VECTORS, "rho": MATRICES, "cov": COV},
        build_vector_mean_reference,
        1,
    ),
    "symbols": Case(
        bh.CategoricalAR(1),
        {"p": SYMBOLS},
        lambda y, s: build_categorical(SYMBOLS[s[-1], y[-1]]),
        1,
    ),
    "two symbols": Case(
        bh.CategoricalAR(2),
        {"p": TWO_SYMBOLS},
        lambda y, s: build_categorical(TWO_SYMBOLS[s[-1], y[-2], y[-1]]),
        2,
    ),
    "second order": Case(
        bh.Normal(),
        NORMAL_VALUES | {"transition": SECOND_ORDER_TRANSITION},
        build_normal_reference,
        0,
        SECOND_ORDER_OPTIONS,
    ),
    "mean on second order": Case(
        bh.AR(2, switching="mean"),
        MEAN_VALUES | {"transition": SECOND_ORDER_TRANSITION},
        build_mean_reference,
        2,
        SECOND_ORDER_OPTIONS,
    ),
    "silent": Case(
        bh.Normal(),
        NORMAL_VALUES,
        build_normal_reference,
        0,
        {"silent_start": True},
        is_silent=True,
    ),
    "pairs": Case(
        bh.OnTransitions(bh.Poisson()),
        {"mu": PAIR_RATES},
        lambda y, s: stats.poisson(PAIR_RATES[s[-2], s[-1]]),
        is_silent=True,
    ),
    "columns": Case(
        {
            "a": bh.AR(2, switching="mean"),
            "b": bh.OnTransitions(bh.Poisson()),
            "c": bh.Poisson(),
        },
        {f"a_{name}": value for name, value in MEAN_VALUES.items()}
        | {"b_mu": PAIR_RATES, "c_mu": PAIR_RATES[0]},
        build_column_references,
        is_silent=True,
    ),
}
