"""Priors that are given as a PyMC `.dist()`. Importing this module imports PyMC."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.scalar import Sqrt
from pytensor.tensor import TensorVariable

from bayeshmm.parameters import priors
from bayeshmm.parameters.priors import Bounds, Prior, format_numbers
from bayeshmm.pymc_backend import ArrayFunction, evaluate_graph, upcast_distribution, use_float64
from bayeshmm.pymc_backend.pymc_internals import (
    CircularTransform,
    TruncatedRV,
    change_dist_size,
    check_dist_not_registered,
    get_default_transform,
    get_distribution_name,
    is_random_variable,
    rvs_in_graph,
    split_truncated,
    support_point,
)
from bayeshmm.types import Floats
from bayeshmm.validation import check_elements, to_float_array

# Constructors of conjugate priors from the inputs of an Op, by the Op's name.
_CONJUGATE_PRIORS: dict[str, Callable[..., Prior]] = {
    "normal": priors.Normal,
    "gamma": lambda alpha, scale: priors.Gamma(alpha, 1 / scale),
    "exponential": lambda scale: priors.Gamma(np.array(1.0), 1 / scale),
    "beta": priors.Beta,
    "dirichlet": priors.Dirichlet,
}
_N_QUARTILE_SAMPLES = 400
# At this unconstrained value, a transform rounds to its finite bound or exceeds `_INFINITE_BOUND`.
_EXTREME_COORDINATE, _INFINITE_BOUND, _ZERO_BOUND = 700.0, 1e300, 1e-280


@dataclass(frozen=True, eq=False)
class PyMCPrior(Prior):
    """A continuous PyMC distribution that has no conjugate equivalent."""

    variable: TensorVariable

    @property
    def arguments(self) -> dict[str, Floats]:
        return {}

    @cached_property
    def _log_density_function(self) -> ArrayFunction:
        return ArrayFunction(self._build_log_density)

    def _build_log_density(self, value: TensorVariable) -> TensorVariable:
        return pm.logp(upcast_distribution(self.variable), value)

    @cached_property
    def _sample_function(self) -> ArrayFunction:
        return ArrayFunction(self._build_samples)

    def _build_samples(self, like: TensorVariable) -> TensorVariable:
        return self.build_distribution(tuple(like.shape))

    @cached_property
    @use_float64()
    def _quartiles(self) -> Floats:
        """The (3, *shape) quartiles. Vector and improper priors get a unit interval instead."""
        op = self.variable.owner.op
        center = np.asarray(evaluate_graph(support_point(self.variable)), dtype=np.float64)
        if op.ndim_supp or str(op.name).endswith("flat"):
            return np.stack([center - 0.5, center, center + 0.5])
        samples = self.sample_values(np.random.default_rng(0), (_N_QUARTILE_SAMPLES, *center.shape))
        return np.asarray(np.quantile(samples, [0.25, 0.5, 0.75], axis=0))

    def compute_log_terms(self, value: Floats) -> Floats:
        return np.asarray(self._log_density_function(value=value))

    def sample_values(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Floats:
        return np.asarray(self._sample_function(like=np.empty(shape), rng=rng))

    def get_center(self) -> Floats:
        return self._quartiles[1]

    def get_scale(self) -> Floats:
        return self._quartiles[2] - self._quartiles[0]

    def build_distribution(
        self, shape: tuple[int, ...], **arguments: TensorVariable
    ) -> TensorVariable:
        size = shape[: len(shape) - self.variable.owner.op.ndim_supp]
        return upcast_distribution(change_dist_size(self.variable, size))

    @use_float64()
    def get_bounds(self) -> Bounds | None:
        node, transform = self.variable.owner, get_default_transform(self.variable)
        if isinstance(transform, CircularTransform) or node.op.ndim_supp:
            return None
        if transform is None:
            return -np.inf, np.inf

        def compute_bound(coordinate: float) -> Floats:
            graph = transform.backward(pt.constant(coordinate), *node.inputs)
            bound = np.asarray(evaluate_graph(graph), dtype=np.float64)
            bound = np.where(abs(bound) > _INFINITE_BOUND, np.sign(bound) * np.inf, bound)
            return np.where(abs(bound) < _ZERO_BOUND, 0.0, bound)

        bounds = compute_bound(-_EXTREME_COORDINATE), compute_bound(_EXTREME_COORDINATE)
        return np.minimum(*bounds), np.maximum(*bounds)

    def get_symmetry_keys(self) -> list[Floats]:
        center = self.get_center()
        if self.variable.owner.op.ndim_supp:
            return [center]
        # Entries that share a prior have equal densities at common points.
        points = np.quantile(self._quartiles, [0, 0.3, 0.6, 1])
        return [self.compute_log_terms(np.full(center.shape, point)) for point in points]

    @use_float64()
    def __str__(self) -> str:
        node = self.variable.owner
        if isinstance(node.op, TruncatedRV):
            base, *bounds = split_truncated(self.variable)
            lower, upper = map(format_numbers, evaluate_graph(bounds))
            return f"Truncated({PyMCPrior(base)}, {lower}, {upper})"
        arguments = [
            str(PyMCPrior(value))
            if is_random_variable(value)
            else format_numbers(evaluate_graph(value))
            for value in node.op.dist_params(node)
            if isinstance(value, TensorVariable)
        ]
        return f"{get_distribution_name(self.variable)}({', '.join(arguments)})"


def _evaluate_arguments(name: str, dist: TensorVariable) -> list[Floats]:
    """Return the constant inputs of `dist`, which is the prior of the parameter `name`."""
    inputs = dist.owner.op.dist_params(dist.owner)
    if rvs_in_graph(inputs):
        raise ValueError(
            f"the prior of {name} has a random parameter; write a hierarchical model as your own "
            "PyMC model, with bh.HiddenMarkov"
        )
    values = [to_float_array(name, evaluate_graph(value)) for value in inputs]
    # Remove the leading axes of length 1 that PyMC adds to match the rank of the distribution.
    return [v.reshape(v.shape[np.argmax([*(n != 1 for n in v.shape), True]) :]) for v in values]


def _build_conjugate_prior(
    name: str, constructor: Callable[..., Prior], dist: TensorVariable
) -> Prior:
    """Apply `constructor` to the inputs of `dist`, and validate the result's arguments."""
    prior = constructor(*_evaluate_arguments(name, dist))
    for argument, value in prior.arguments.items():
        is_valid = np.isfinite(value) & ((value > 0) | (argument == "mu"))
        expected = "finite" if argument == "mu" else "positive and finite"
        check_elements(f"in the prior of {name}, {argument}", value, is_valid, expected)
    return prior


def _is_inverse_gamma(variable: TensorVariable) -> bool:
    return is_random_variable(variable) and variable.owner.op.name == "invgamma"


def convert_distribution(name: str, dist: TensorVariable) -> Prior:
    """Return the prior of the parameter `name` for a `.dist()`: a conjugate one if possible."""
    node = dist.owner
    is_square_root = node and isinstance(getattr(node.op, "scalar_op", None), Sqrt)
    if is_square_root and _is_inverse_gamma(node.inputs[0]):
        return _build_conjugate_prior(name, priors.RootInverseGamma, node.inputs[0])
    if not is_random_variable(dist):
        raise TypeError(f"{name} must be numbers or a PyMC distribution made with .dist()")
    check_dist_not_registered(dist)
    if not dist.dtype.startswith("float"):
        raise TypeError(f"the prior of {name} must be continuous, but {node.op.name} is discrete")
    if node.op.name in _CONJUGATE_PRIORS:
        return _build_conjugate_prior(name, _CONJUGATE_PRIORS[node.op.name], dist)
    return PyMCPrior(dist)


def get_inverse_gamma_arguments(name: str, prior: Prior) -> list[Floats] | None:
    """Return `alpha` and `beta` if the prior of the parameter `name` is inverse gamma."""
    if not isinstance(prior, PyMCPrior) or not _is_inverse_gamma(prior.variable):
        return None
    root_prior = _build_conjugate_prior(name, priors.RootInverseGamma, prior.variable)
    return list(root_prior.arguments.values())


@use_float64()
def truncate_prior(prior: Prior, lower: float, upper: float) -> PyMCPrior:
    """Return `prior` truncated to the interval from `lower` to `upper`."""
    if not isinstance(prior, PyMCPrior):
        shape = np.broadcast_shapes(*map(np.shape, prior.arguments.values()))
        prior = PyMCPrior(prior.build_distribution(shape, **prior.arguments))
    variable = prior.variable
    bounds = [None if np.isinf(bound) else bound for bound in (lower, upper)]
    if isinstance(variable.owner.op, TruncatedRV):  # PyMC cannot truncate twice
        variable, old_lower, old_upper = split_truncated(variable)
        bounds = evaluate_graph([pt.maximum(old_lower, lower), pt.minimum(old_upper, upper)])
    return PyMCPrior(pm.Truncated.dist(variable, *bounds), from_data=prior.from_data)
