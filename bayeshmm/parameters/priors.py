"""The prior interface, and the conjugate priors of scalars and probabilities.

These classes import PyMC only to build a PyMC distribution.
"""

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from bayeshmm.data.values import format_values
from bayeshmm.parameters.array_math import (
    ArrayModule,
    Tensor,
    compute_cholesky_factors,
    compute_log_gamma,
    compute_weighted_log,
    multiply_matrix_vector,
    normalize_rows,
)
from bayeshmm.parameters.draws import Draws, sum_per_draw
from bayeshmm.parameters.labeled_arrays import get_axis_labels, is_default_index
from bayeshmm.types import Floats, Interface

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable

type Numbers = Floats | float
type Bounds = tuple[Numbers, Numbers]

# At a concentration of exactly 1 the mode can have zeros, and MAP would equal maximum likelihood.
MIN_INTERIOR_CONCENTRATION = 1.1


def format_numbers(value: ArrayLike) -> str:
    """Return numbers on one short line, followed by any labels that will determine their order."""
    array = np.asarray(value, dtype=np.float64)
    if array.size and (array == array.flat[0]).all():
        return f"{array.flat[0]:.4g}"
    text = np.array2string(array, threshold=36, separator=", ", formatter={"all": "{:.4g}".format})
    axes = (labels for labels in get_axis_labels(value).values() if not is_default_index(labels))
    suffixes = dict.fromkeys(f" along ({format_values(labels)})" for labels in axes)
    return " ".join(text.split()) + "".join(suffixes)


@dataclass(frozen=True, eq=False)
class Prior(Interface):
    """The distribution of one parameter. Its positional fields broadcast against the parameter.

    `from_data` marks a default prior that was scaled to data.
    """

    from_data: bool = field(default=False, kw_only=True)

    @property
    def arguments(self) -> dict[str, Floats]:
        """The positional fields, by name."""
        return {f.name: getattr(self, f.name) for f in fields(self) if not f.kw_only}

    @abstractmethod
    def compute_log_terms(self, value: Floats) -> Floats:
        """Return the normalized log density of each independent entry, row or matrix."""

    @abstractmethod
    def sample_values(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Floats:
        """Return an array of `shape` that is filled with independent samples."""

    @abstractmethod
    def get_center(self) -> Floats:
        """Return a central value in the interior of the support."""

    @abstractmethod
    def build_distribution(self, shape: tuple[int, ...], **arguments: Tensor) -> "TensorVariable":
        """Return the PyMC `.dist()`. The keywords are `self.arguments`, usually as tensors."""

    def replace_arguments(self, arguments: Mapping[str, Floats]) -> Self:
        """Return a copy with some or all of its `arguments` replaced."""
        return replace(self, **arguments)  # type: ignore[arg-type]

    def compute_log_density(self, value: Floats) -> Floats:
        """Return the (B,) log density of (B, *shape) values."""
        return sum_per_draw(self.compute_log_terms(value))

    def condition_on(self, draws: Draws) -> Prior:
        """Return the prior given the other parameters, with a batch axis if it depends on them."""
        return self

    def get_scale(self) -> Numbers:
        """Return a measure of spread. Only priors on the whole real line need one."""
        return 1.0

    def get_bounds(self) -> Bounds | None:
        """Return the ends of the support, or None for priors of angles, vectors and matrices."""
        return None

    def get_symmetry_keys(self) -> list[Floats]:
        """Return arrays that broadcast against the parameter, equal where entries share a prior."""
        return list(self.arguments.values())

    def explain_unbounded_density(self) -> str | None:
        """Return the reason why the prior has no mode, or None if it has one."""
        return None

    def smooth_concentrations(self) -> Self:
        """Return a similar prior whose mode is in the interior of the support."""
        return self

    def __str__(self) -> str:
        arguments = (f"{name}={format_numbers(value)}" for name, value in self.arguments.items())
        return f"{type(self).__name__}({', '.join(arguments)})"


class LikelihoodStatistics(NamedTuple):
    """The likelihood of one parameter, as the natural parameters of the family `conjugate`."""

    conjugate: type[ConjugatePrior]
    a: np.ndarray
    b: np.ndarray = np.zeros(())  # the Dirichlet family has no `b`


class ConjugatePrior(Prior):
    """A prior whose log density is linear in two natural parameters, `a` and `b`.

    The natural parameters of the posterior are the sums of the prior's and the likelihood's.
    """

    @abstractmethod
    def get_natural_parameters(self) -> tuple[Numbers, Numbers]:
        """Return `a` and `b`."""

    @staticmethod
    @abstractmethod
    def compute_mode(a: Floats, b: Floats) -> Floats:
        """Return the mode for these natural parameters, with NaN where there is none."""

    @staticmethod
    @abstractmethod
    def sample_natural(rng: np.random.Generator, a: Floats, b: Floats) -> Floats:
        """Sample from the distribution with these natural parameters."""

    def compute_posterior(self, likelihood: LikelihoodStatistics) -> tuple[Floats, Floats]:
        """Return the natural parameters of the posterior."""
        a, b = self.get_natural_parameters()
        return a + likelihood.a, b + likelihood.b

    def sample_values(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Floats:
        flat_likelihood = LikelihoodStatistics(type(self), *np.zeros((2, *shape)))
        return self.sample_natural(rng, *self.compute_posterior(flat_likelihood))

    def build_distribution(self, shape: tuple[int, ...], **arguments: Tensor) -> "TensorVariable":
        """Return the PyMC distribution that has the same name and arguments as this class."""
        import pymc as pm

        return getattr(pm, type(self).__name__).dist(**arguments, shape=shape)


def _describe_low_concentration(prior: Prior, concentrations: Numbers) -> str | None:
    lowest = np.min(concentrations)
    return f"{prior} has a concentration of {lowest:g}, below 1" if lowest < 1 else None


@dataclass(frozen=True, eq=False)
class Normal(ConjugatePrior):
    """Natural form: -a x^2 / 2 + b x. For a vector x, a likelihood's `a` may be a matrix."""

    mu: Floats
    sigma: Floats

    def compute_log_terms(self, value: Floats) -> Floats:
        z = (value - self.mu) / self.sigma
        return np.asarray(-0.5 * z**2 - np.log(self.sigma * math.sqrt(2 * math.pi)))

    def get_center(self) -> Floats:
        return self.mu

    def get_scale(self) -> Numbers:
        return self.sigma

    def get_bounds(self) -> Bounds:
        return -np.inf, np.inf

    def get_natural_parameters(self) -> tuple[Numbers, Numbers]:
        return self.sigma**-2.0, self.mu * self.sigma**-2.0

    def compute_posterior(self, likelihood: LikelihoodStatistics) -> tuple[Floats, Floats]:
        a, b = self.get_natural_parameters()
        if likelihood.a.ndim > likelihood.b.ndim:
            a = np.asarray(a)[..., None] * np.eye(likelihood.b.shape[-1])
        return a + likelihood.a, b + likelihood.b

    @staticmethod
    def compute_mode(a: Floats, b: Floats) -> Floats:
        if a.ndim == b.ndim:
            return np.asarray(b / a)
        inverse_factor = compute_cholesky_factors(a)[1]
        return multiply_matrix_vector(inverse_factor.mT, multiply_matrix_vector(inverse_factor, b))

    @staticmethod
    def sample_natural(rng: np.random.Generator, a: Floats, b: Floats) -> Floats:
        noise = rng.standard_normal(b.shape)
        if a.ndim == b.ndim:
            return np.asarray((b + np.sqrt(a) * noise) / a)
        inverse_factor = compute_cholesky_factors(a)[1]
        whitened = multiply_matrix_vector(inverse_factor, b) + noise
        return multiply_matrix_vector(inverse_factor.mT, whitened)


@dataclass(frozen=True, eq=False)
class Gamma(ConjugatePrior):
    """Shape `alpha` and rate `beta`. Natural form: a log x - b x."""

    alpha: Floats
    beta: Floats

    def compute_log_terms(self, value: Floats) -> Floats:
        constant = self.alpha * np.log(self.beta) - compute_log_gamma(self.alpha)
        kernel = compute_weighted_log(self.alpha - 1, value) - self.beta * value
        return np.asarray(kernel + constant)

    def get_center(self) -> Floats:
        return self.alpha / self.beta

    def get_bounds(self) -> Bounds:
        return 0.0, np.inf

    def explain_unbounded_density(self) -> str | None:
        return _describe_low_concentration(self, self.alpha)

    def smooth_concentrations(self) -> Self:
        return replace(self, alpha=np.maximum(self.alpha, MIN_INTERIOR_CONCENTRATION))

    def get_natural_parameters(self) -> tuple[Numbers, Numbers]:
        return self.alpha - 1, self.beta

    @staticmethod
    def compute_mode(a: Floats, b: Floats) -> Floats:
        return np.asarray(a / b)

    @staticmethod
    def sample_natural(rng: np.random.Generator, a: Floats, b: Floats) -> Floats:
        return np.asarray(rng.standard_gamma(a + 1) / b)


@dataclass(frozen=True, eq=False)
class RootInverseGamma(ConjugatePrior):
    """A scale x whose square is inverse gamma. Natural form: -a log x - b / (2 x^2)."""

    alpha: Floats
    beta: Floats

    def compute_log_terms(self, value: Tensor, xp: ArrayModule = np) -> Tensor:
        a, b = self.get_natural_parameters()
        constant = math.log(2) + self.alpha * xp.log(self.beta) - compute_log_gamma(self.alpha, xp)
        return constant - a * xp.log(value) - b / (2 * value**2)

    def get_center(self) -> Floats:
        return np.sqrt(self.beta / self.alpha)

    def get_bounds(self) -> Bounds:
        return 0.0, np.inf

    def build_distribution(self, shape: tuple[int, ...], **arguments: Tensor) -> "TensorVariable":
        import pymc as pm
        import pytensor.tensor as pt

        return pm.CustomDist.dist(
            *arguments.values(),
            dist=lambda alpha, beta, size: pt.sqrt(pm.InverseGamma.dist(alpha, beta, size=size)),
            logp=lambda x, alpha, beta: RootInverseGamma(alpha, beta).compute_log_terms(x, pt),
            support_point=lambda _, size, alpha, beta: pt.full(size, pt.sqrt(beta / alpha)),
            class_name="RootInverseGamma",
            shape=shape,
        )

    def get_natural_parameters(self) -> tuple[Numbers, Numbers]:
        return 2 * self.alpha + 1, 2 * self.beta

    @staticmethod
    def compute_mode(a: Floats, b: Floats) -> Floats:
        return np.asarray(np.sqrt(b / a))

    @staticmethod
    def sample_natural(rng: np.random.Generator, a: Floats, b: Floats) -> Floats:
        return np.asarray(np.sqrt(b / (2 * rng.standard_gamma((a - 1) / 2))))


@dataclass(frozen=True, eq=False)
class Beta(ConjugatePrior):
    """Natural form: a log x + b log(1 - x)."""

    alpha: Floats
    beta: Floats

    def compute_log_terms(self, value: Floats) -> Floats:
        a, b = self.get_natural_parameters()
        constant = compute_log_gamma(a + b + 2) - compute_log_gamma(self.alpha)
        constant = constant - compute_log_gamma(self.beta)
        kernel = compute_weighted_log(a, value) + compute_weighted_log(b, 1 - value)
        return np.asarray(kernel + constant)

    def get_center(self) -> Floats:
        return self.alpha / (self.alpha + self.beta)

    def get_bounds(self) -> Bounds:
        return 0.0, 1.0

    def explain_unbounded_density(self) -> str | None:
        return _describe_low_concentration(self, np.minimum(self.alpha, self.beta))

    def smooth_concentrations(self) -> Self:
        alpha, beta = (np.maximum(x, MIN_INTERIOR_CONCENTRATION) for x in (self.alpha, self.beta))
        return replace(self, alpha=alpha, beta=beta)

    def get_natural_parameters(self) -> tuple[Numbers, Numbers]:
        return self.alpha - 1, self.beta - 1

    @staticmethod
    def compute_mode(a: Floats, b: Floats) -> Floats:
        return np.asarray(a / (a + b))

    @staticmethod
    def sample_natural(rng: np.random.Generator, a: Floats, b: Floats) -> Floats:
        return np.asarray(rng.beta(a + 1, b + 1))


@dataclass(frozen=True, eq=False)
class VonMises(ConjugatePrior):
    """A prior of angles. Natural form: a cos x + b sin x."""

    mu: Floats
    kappa: Floats

    def compute_log_terms(self, value: Floats) -> Floats:
        from scipy.special import i0e

        log_density_at_mode = -np.log(2 * np.pi * i0e(self.kappa))
        return np.asarray(log_density_at_mode + self.kappa * (np.cos(value - self.mu) - 1))

    def get_center(self) -> Floats:
        return self.mu

    def get_natural_parameters(self) -> tuple[Numbers, Numbers]:
        return self.kappa * np.cos(self.mu), self.kappa * np.sin(self.mu)

    @staticmethod
    def compute_mode(a: Floats, b: Floats) -> Floats:
        return np.where(np.hypot(a, b) > 0, np.arctan2(b, a), np.nan)

    @staticmethod
    def sample_natural(rng: np.random.Generator, a: Floats, b: Floats) -> Floats:
        return np.asarray(rng.vonmises(np.arctan2(b, a), np.hypot(a, b)))


def _compute_dirichlet_constant(a: Tensor, xp: ArrayModule) -> Tensor:
    """Return the log normalizing constant of each row, ignoring concentrations of 0."""
    return compute_log_gamma(a.sum(axis=-1), xp) - compute_log_gamma(a + (a <= 0), xp).sum(axis=-1)


@dataclass(frozen=True, eq=False)
class Dirichlet(ConjugatePrior):
    """Along the last axis. A concentration of 0 is a structural zero. Natural form: a . log x."""

    a: np.ndarray

    @cached_property
    def _exponents(self) -> Floats:
        return np.where(self.a > 0, self.a - 1, 0.0)

    @cached_property
    def _log_constant(self) -> Floats:
        return _compute_dirichlet_constant(self.a, np)

    def compute_log_terms(self, value: Floats) -> Floats:
        kernel = compute_weighted_log(self._exponents, value).sum(axis=-1)
        return np.asarray(kernel + self._log_constant)

    def get_center(self) -> Floats:
        return normalize_rows(self.a)

    def build_distribution(self, shape: tuple[int, ...], **arguments: Tensor) -> "TensorVariable":
        import pymc as pm
        import pytensor.tensor as pt

        if self.a.all():
            return pm.Dirichlet.dist(**arguments, shape=shape)

        def logp(value: Tensor, a: Tensor) -> Tensor:
            # Structural zeros bypass the logarithm, whose gradient would be NaN.
            terms = (a - 1) * pt.log(pt.switch(a > 0, value, 1.0))
            return terms.sum(axis=-1) + _compute_dirichlet_constant(a, pt)

        def sample_rows(
            a: Floats, rng: np.random.Generator, size: tuple[int, ...] | None
        ) -> Floats:
            return Dirichlet(a).sample_values(rng, (*(size or ()), a.shape[-1]))

        return pm.CustomDist.dist(
            arguments["a"],
            random=sample_rows,
            logp=logp,
            support_point=lambda _, size, a: pt.broadcast_to(normalize_rows(a), shape),
            signature="(n)->(n)",
            class_name="SparseDirichlet",
            shape=shape,
        )

    def explain_unbounded_density(self) -> str | None:
        return _describe_low_concentration(self, self.a[self.a > 0])

    def smooth_concentrations(self) -> Self:
        return replace(self, a=np.maximum(self.a, MIN_INTERIOR_CONCENTRATION * (self.a > 0)))

    def get_natural_parameters(self) -> tuple[Numbers, Numbers]:
        return self.a - 1, 0.0

    @staticmethod
    def compute_mode(a: Floats, b: Numbers = 0.0) -> Floats:
        return normalize_rows(np.maximum(a, 0.0))

    @staticmethod
    def sample_natural(rng: np.random.Generator, a: Floats, b: Numbers = 0.0) -> Floats:
        if a.max(axis=-1).min() >= 0:
            return normalize_rows(rng.standard_gamma(a + 1))
        # Gamma samples with small shapes can all underflow, so sample their logarithms.
        with np.errstate(divide="ignore"):
            logs = np.log(rng.standard_gamma(a + 2)) - rng.standard_exponential(a.shape) / (a + 1)
        return normalize_rows(np.exp(logs - logs.max(axis=-1, keepdims=True)))
