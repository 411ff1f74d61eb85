"""Simulated data sets, with equivalent bayeshmm and hmmlearn models."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

import bayeshmm as bh

if TYPE_CHECKING:
    from hmmlearn.base import BaseHMM

FAMILIES = ("Normal", "MvNormal", "Categorical", "Poisson", "Gaussian mixture")
N_FEATURES, N_COMPONENTS = 5, 2


def get_parameters(fit: bh.Fit, *names: str) -> list[np.ndarray]:
    """Return the named parameters of a point estimate, including fixed ones, as NumPy arrays."""
    return [fit.draws[name][0] for name in names]


def sample_sticky_matrix(n_states: int, rng: np.random.Generator) -> np.ndarray:
    return 0.9 * np.eye(n_states) + 0.1 * rng.dirichlet(np.ones(n_states), n_states)


def simulate_normal_series(n_states: int, n_steps: int, seed: int = 0) -> np.ndarray:
    """Simulate a sticky chain whose states have unit variance and means 3 apart."""
    transition = sample_sticky_matrix(n_states, np.random.default_rng(seed))
    truth = bh.HMM(n_states, bh.Normal()).with_parameters(
        transition=transition, mu=3.0 * np.arange(n_states), sigma=1
    )
    return truth.simulate(n_steps, seed=seed)["y"].to_numpy()


class HmmlearnSpec(NamedTuple):
    """An hmmlearn model: its class, constructor options and true parameters."""

    class_name: str
    options: dict[str, object]
    parameters: dict[str, np.ndarray]


@dataclass
class Problem:
    hmm: bh.HMM
    truth: bh.Fit
    data: np.ndarray | list[np.ndarray]
    stacked_data: np.ndarray  # (steps, features), as hmmlearn requires
    lengths: list[int]
    hmmlearn_spec: HmmlearnSpec

    def build_hmmlearn_model(self, **options: object) -> "BaseHMM":
        from hmmlearn import hmm

        model_class = getattr(hmm, self.hmmlearn_spec.class_name)
        options = {"implementation": "scaling"} | self.hmmlearn_spec.options | options
        return model_class(len(self.truth.states), **options)

    def build_hmmlearn_truth(self, **options: object) -> "BaseHMM":
        """Return the hmmlearn model, initialized at the true parameters."""
        model = self.build_hmmlearn_model(init_params="", **options)
        for name, value in self.hmmlearn_spec.parameters.items():
            setattr(model, name, value.copy())
        return model


def sample_emission(
    family: str, n_states: int, rng: np.random.Generator
) -> tuple[bh.Family | bh.Mixture, dict[str, np.ndarray], HmmlearnSpec]:
    """Return a family, random parameters for it, and the equivalent hmmlearn model."""
    if family == "Normal":
        mu, sigma = 3.0 * np.arange(n_states), rng.uniform(0.7, 1.3, n_states)
        spec = HmmlearnSpec(
            "GaussianHMM", {}, {"means_": mu[:, None], "covars_": sigma[:, None] ** 2}
        )
        return bh.Normal(), {"mu": mu, "sigma": sigma}, spec
    if family == "Poisson":
        mu = (1.5 * np.arange(1, n_states + 1)) ** 2
        return bh.Poisson(), {"mu": mu}, HmmlearnSpec("PoissonHMM", {}, {"lambdas_": mu[:, None]})
    if family == "Categorical":
        n_symbols = 2 * n_states + 6
        p = 0.98 * rng.dirichlet(np.full(n_symbols, 2 / n_symbols), n_states) + 0.02 / n_symbols
        spec = HmmlearnSpec("CategoricalHMM", {"n_features": n_symbols}, {"emissionprob_": p})
        return bh.Categorical(symbols=range(n_symbols)), {"p": p}, spec
    if family == "MvNormal":
        mu = rng.normal(0, 2, (n_states, N_FEATURES))
        factors = rng.normal(0, 0.3, (n_states, N_FEATURES, N_FEATURES))
        cov = factors @ factors.mT + 0.5 * np.eye(N_FEATURES)
        spec = HmmlearnSpec(
            "GaussianHMM", {"covariance_type": "full"}, {"means_": mu, "covars_": cov}
        )
        return bh.MvNormal(), {"mu": mu, "cov": cov}, spec
    state_means = rng.normal(0, 2, (n_states, 1, N_FEATURES))
    mu = state_means + rng.normal(0, 1.5, (n_states, N_COMPONENTS, N_FEATURES))
    variances = rng.uniform(0.5, 1.5, mu.shape)
    weights = rng.dirichlet(np.full(N_COMPONENTS, 10), n_states)
    return (
        bh.Mixture(bh.MvNormal(covariance="diagonal"), N_COMPONENTS),
        {"weights": weights, "mu": mu, "cov": variances[..., None] * np.eye(N_FEATURES)},
        HmmlearnSpec(
            "GMMHMM",
            {"n_mix": N_COMPONENTS, "covariance_type": "diag"},
            {"weights_": weights, "means_": mu, "covars_": variances},
        ),
    )


def simulate_problem(family: str, n_states: int, lengths: list[int], seed: int = 0) -> Problem:
    rng = np.random.default_rng([seed, n_states])
    emission, parameters, spec = sample_emission(family, n_states, rng)
    initial, transition = np.full(n_states, 1 / n_states), sample_sticky_matrix(n_states, rng)
    spec.parameters.update(startprob_=initial, transmat_=transition)
    hmm = bh.HMM(n_states, emission, initial="estimated")
    truth = hmm.with_parameters(initial=initial, transition=transition, **parameters)
    y = truth.simulate(lengths, seed=rng)["y"].to_numpy()
    data = y if len(lengths) == 1 else np.split(y, np.cumsum(lengths)[:-1])
    return Problem(hmm, truth, data, y.reshape(len(y), -1), lengths, spec)
