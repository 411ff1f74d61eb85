"""A user's setting for a parameter, the resolved `Parameter`, and a model's `Parameters`."""

import sys
from abc import abstractmethod
from annotationlib import Format, get_annotations
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike

from bayeshmm.parameters.constraints import Circle, Constraint, HalfLine, Interval, Real, Simplex
from bayeshmm.parameters.covariance import Covariance, DiagonalCovariance, SphericalCovariance
from bayeshmm.parameters.draws import GROUP_SEEDS_KEY, Draws, count_draws
from bayeshmm.parameters.labeled_arrays import LabeledArray, align_to_axes, to_labeled_array
from bayeshmm.parameters.priors import (
    Bounds,
    ConjugatePrior,
    LikelihoodStatistics,
    Numbers,
    Prior,
    format_numbers,
)
from bayeshmm.types import Floats, Integers, Interface

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable

# The labels along each dimension of a parameter.
type Axes = dict[str, tuple[Hashable, ...]]
# None for the default prior, a prior, a fixed value, or a formula as text or parsed.
type Setting = Prior | Floats | str | FormulaSetting | None
# What `convert_setting` accepts, which includes a PyMC `.dist()`.
type SettingLike = Setting | ArrayLike | TensorVariable

STATE_DIMS = ("state", "from_state", "to_state")
# The states 2, 3, ... steps before `to_state`, in a higher-order chain.
LAG_DIMS = tuple(f"lag_{lag}" for lag in range(2, 24))
ALL_STATE_DIMS = STATE_DIMS + LAG_DIMS

_SCALAR_BOUNDS = {
    "real": (-np.inf, np.inf),
    "positive": (0.0, np.inf),
    "nonnegative": (0.0, np.inf),
    "unit": (0.0, 1.0),
}
_COVARIANCE_CONSTRAINTS = {
    "covariance": Covariance,
    "diagonal": DiagonalCovariance,
    "spherical": SphericalCovariance,
}
# The values of `Family.domains`.
CONSTRAINT_KINDS = (*_SCALAR_BOUNDS, "circle", "simplex", *_COVARIANCE_CONSTRAINTS)


@cache
def _get_attribute_names(cls: type) -> frozenset[str]:
    """Return the names that `cls` or a base class defines, annotates or assigns on `self`."""
    names: set[str] = set()
    for base in cls.__mro__:
        names.update(vars(base), vars(base).get("__static_attributes__", ()))
        names.update(get_annotations(base, format=Format.FORWARDREF))
    return frozenset(names)


def check_attribute_names(instance: object, names: Iterable[str]) -> None:
    """Raise unless each of `names` is an attribute, since any other would have no effect.

    A constructor argument such as `sigma` is stored in `settings`, and not under its own name.
    """
    cls: type = type(instance)
    for name in names:
        if name not in _get_attribute_names(cls):
            raise AttributeError(
                f"{cls.__name__} has no attribute {name!r} to set; construct a new {cls.__name__}"
            )


class Immutable:
    """An object whose attributes can each be assigned once. It supports `copy.replace`.

    Unlike with a frozen dataclass, a copy is made without calling `__init__`, so constructors are
    free to validate and convert their arguments.
    """

    def __setattr__(self, name: str, value: object) -> None:
        if name in self.__dict__:
            raise AttributeError(
                f"{type(self).__name__} is immutable, and {name} is already set; "
                "construct a new one"
            )
        check_attribute_names(self, (name,))
        super().__setattr__(name, value)

    def _replace(self, **attributes: object) -> Self:
        """Return a shallow copy with `attributes` replaced."""
        result = object.__new__(type(self))  # `copy.copy` takes several times longer
        result.__dict__.update(self.__dict__, **attributes)
        return result

    def __replace__(self, **attributes: object) -> Self:
        check_attribute_names(self, attributes)
        return self._replace(**attributes)


class FormulaSetting(Immutable, Interface):
    """A setting that replaces the parameter `name` by the coefficients of a formula."""

    @property
    @abstractmethod
    def covariate_columns(self) -> tuple[Hashable, ...]:
        """The data columns that the formula reads."""

    @property
    @abstractmethod
    def optional_covariate_columns(self) -> tuple[Hashable, ...]:
        """The names, such as `pi`, that are columns if the data has them, and else constants."""

    @abstractmethod
    def get_parameter_names(self, name: str) -> list[str]:
        """Return the names of the parameters that replace `name`."""

    @abstractmethod
    def fix_parameters(self, values: Mapping[str, ArrayLike], name: str) -> Self:
        """Return a copy with those of its parameters fixed that `values` names."""

    @abstractmethod
    def reset_default_priors(self) -> Self:
        """Return a copy without the priors that were scaled to observations."""


def is_formula(setting: object) -> bool:
    """Return whether `setting` is a formula, as text or parsed."""
    return isinstance(setting, str | FormulaSetting)


def _is_graph_variable(value: object) -> bool:
    # No variable can exist before PyTensor is imported, and importing it here would be slow.
    if "pytensor" not in sys.modules:
        return False
    from pytensor.graph import Variable

    return isinstance(value, Variable)


def convert_setting(name: str, value: SettingLike) -> Setting:
    """Return the setting for a user's argument `name`."""
    if value is None or isinstance(value, Prior | str | FormulaSetting):
        return value
    if _is_graph_variable(value):
        from bayeshmm.parameters.pymc_priors import convert_distribution

        return convert_distribution(name, value)
    return to_labeled_array(name, value)


def broadcast_to_axes(name: str, value: ArrayLike, axes: Axes) -> Floats:
    """Return a new array in the shape and label order of `axes`, or raise a ValueError."""
    shape, value = tuple(map(len, axes.values())), align_to_axes(name, value, axes)
    if np.shape(value) in ((), shape):  # the common cases, for which `broadcast_to` is slow
        return np.full(shape, value, dtype=np.float64)
    try:
        return np.array(np.broadcast_to(value, shape), dtype=np.float64)
    except ValueError:
        raise ValueError(
            f"{name} has shape {np.shape(value)}, but must fit {shape} ({', '.join(axes)})"
        ) from None


def build_constraint(
    kind: str, center: Floats, scale: Numbers = 1.0, bounds: Bounds | None = None
) -> Constraint:
    """Return the constraint `kind` for values near `center`, narrowed to a prior's `bounds`."""
    shape = center.shape

    def fill_shape(value: Numbers) -> Floats:
        return np.full(shape, value, dtype=np.float64)

    if kind == "simplex":
        return Simplex(shape, np.ones(shape, dtype=np.bool_))
    if kind in _COVARIANCE_CONSTRAINTS:
        return _COVARIANCE_CONSTRAINTS[kind].from_center(center)
    if kind == "circle" and bounds is None:
        return Circle(shape, fill_shape(0), fill_shape(1))
    lower, upper = map(fill_shape, bounds or _SCALAR_BOUNDS[kind])
    has_lower, has_upper = np.isfinite(lower).all(), np.isfinite(upper).all()
    if has_lower and has_upper:
        return Interval(shape, lower, upper - lower)
    if has_lower or has_upper:
        origin = lower if has_lower else upper
        return HalfLine(shape, origin, fill_shape(center - origin), kind == "nonnegative")
    return Real(shape, fill_shape(center), fill_shape(scale))


def _align_prior(name: str, prior: Prior, axes: Axes) -> Prior:
    """Return `prior` with its labeled arguments in the order of `axes`."""
    for key, argument in prior.arguments.items():
        if isinstance(argument, LabeledArray):
            aligned = align_to_axes(f"{key} of {name}", argument, axes)
            prior = prior.replace_arguments({key: aligned})
    return prior


def _truncate_to_constraint(prior: Prior, kind: str) -> tuple[Prior, Bounds | None]:
    """Return `prior`, truncated if it is wider than the constraint `kind`, and its bounds."""
    if kind not in _SCALAR_BOUNDS or (bounds := prior.get_bounds()) is None:
        return prior, None
    lower, upper = _SCALAR_BOUNDS[kind]
    if np.any(bounds[0] < lower) or np.any(bounds[1] > upper):
        from bayeshmm.parameters.pymc_priors import truncate_prior

        prior = truncate_prior(prior, lower, upper)
        return prior, prior.get_bounds()
    return prior, bounds


@dataclass(frozen=True, eq=False)
class Parameter:
    """A named array that is fixed at `value`, or has a `prior` and the initial value `value`."""

    name: str
    axes: Axes
    constraint: Constraint
    value: Floats
    prior: Prior | None = None
    # True for maximum likelihood.
    ignores_prior: bool = False
    # The same parameter under its default prior, without any bounds that the user's prior imposes.
    default_parameter: Parameter | None = None
    # Whether it is a function of other parameters.
    is_derived: bool = False
    # Whether it measures the variation among groups or sequences.
    is_group_scale: bool = False
    # For non-centered effects (..., group, term): the name of their scale (..., term).
    scale_name: str = ""
    # The start of PyMC's samplers and optimizers, if it is not the center of the prior.
    support_point: Floats | None = None

    @classmethod
    def from_setting(
        cls, name: str, kind: str, axes: Axes, setting: Setting, default: Prior | None
    ) -> Self:
        """Return the parameter for a user's `setting`. `kind` is one of `CONSTRAINT_KINDS`."""
        if isinstance(setting, str | FormulaSetting):
            raise TypeError(f"{name} must be numbers or a PyMC .dist(), got {setting!r}")
        if isinstance(setting, np.ndarray):
            value = broadcast_to_axes(name, setting, axes)
            constraint = build_constraint(kind, value)
            constraint.check_value(name, value)
            return cls(name, axes, constraint, value)
        if (prior := setting or default) is None:
            raise ValueError(f"{name} needs a value or a prior: its default prior comes from data")
        prior, bounds = _truncate_to_constraint(_align_prior(name, prior, axes), kind)
        center = prior.get_center()
        value = broadcast_to_axes(f"the prior of {name}", center, axes)
        if kind == "simplex" and np.shape(center)[-1:] != value.shape[-1:]:
            raise ValueError(f"the prior of {name} must be over vectors that sum to 1, got {prior}")
        constraint = build_constraint(kind, value, (default or prior).get_scale(), bounds)
        default_parameter = None
        if default is not None and default is not prior:
            default_parameter = cls.from_setting(name, kind, axes, None, default)
        return cls(name, axes, constraint, value, prior, default_parameter=default_parameter)

    @property
    def dims(self) -> tuple[str, ...]:
        return tuple(self.axes)

    @cached_property
    def is_free(self) -> bool:
        return self.prior is not None and self.constraint.size > 0

    @cached_property
    def min_default_initial_value(self) -> float:
        """The smallest entry of `default_initial_value`."""
        return float(self.default_initial_value.min())

    @property
    def default_initial_value(self) -> Floats:
        """The initial value under the default prior, which is on the scale of the data."""
        return (self.default_parameter or self).value

    def replace_axes(self, axes: Axes) -> Self:
        """Return the same parameter with other labels."""
        default_parameter = self.default_parameter and self.default_parameter.replace_axes(axes)
        return replace(self, axes=axes, default_parameter=default_parameter)

    def rename_states(self, states: tuple[Hashable, ...]) -> Self:
        """Return the same parameter with the labels `states` along each state dimension."""
        return self.replace_axes(self.axes | {d: states for d in self.axes if d in ALL_STATE_DIMS})

    def is_conjugate_to(self, likelihood: LikelihoodStatistics | None) -> bool:
        """Return whether `likelihood` gives a posterior in closed form."""
        return likelihood is not None and (
            self.ignores_prior or isinstance(self.prior, likelihood.conjugate)
        )

    def compute_posterior(self, likelihood: LikelihoodStatistics) -> tuple[Floats, Floats]:
        """Return the natural parameters of the posterior for a conjugate `likelihood`."""
        if self.ignores_prior:
            return likelihood.a, likelihood.b
        assert isinstance(self.prior, ConjugatePrior)
        return self.prior.compute_posterior(likelihood)

    def compute_posterior_mode(self, likelihood: LikelihoodStatistics, previous: Floats) -> Floats:
        """Return the posterior mode, with the `previous` value wherever it is undefined."""
        with np.errstate(divide="ignore", invalid="ignore"):
            mode = likelihood.conjugate.compute_mode(*self.compute_posterior(likelihood))
        is_finite = np.isfinite(mode)
        if np.count_nonzero(is_finite) == previous.size and is_finite.shape == previous.shape:
            return np.asarray(mode)
        return np.where(is_finite, mode, previous)

    def register_variable(self, sampler_dtype: str) -> "TensorVariable":
        """Add it to the current PyMC model in `sampler_dtype`, and return its float64 tensor."""
        from bayeshmm.parameters.pymc_variables import register_data, register_free_variable

        if self.prior is None or not self.is_free:
            return register_data(self.name, self.value)
        return register_free_variable(
            self.name, self.prior, self.constraint, self.dims, self.support_point, sampler_dtype
        )

    def __str__(self) -> str:
        if self.prior is None:
            return f"{self.name} = {format_numbers(self.value)}"
        return f"{self.name} ~ {self.prior}"


class Parameters(dict[str, Parameter]):
    """Parameters by name, in the order of their unconstrained coordinates.

    Do not modify it after reading a property. No method recomputes derived parameters.
    """

    # Whether the observations are the states themselves, so that no states are exchangeable.
    states_are_observed = False

    @classmethod
    def from_parameters(cls, *parameters: Parameter) -> Self:
        """Return the mapping of `parameters`, or raise a ValueError if two have the same name."""
        names = [parameter.name for parameter in parameters]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"two parameters would be named {name!r}; rename a column")
        return cls(zip(names, parameters, strict=True))

    @cached_property
    def free(self) -> tuple[Parameter, ...]:
        """The parameters that are estimated."""
        return tuple(p for p in self.values() if p.is_free)

    @cached_property
    def active_priors(self) -> dict[str, Prior]:
        """The priors that are part of the objective, by parameter name."""
        return {p.name: p.prior for p in self.free if p.prior and not p.ignores_prior}

    @property
    def n_free(self) -> int:
        """The number of unconstrained coordinates."""
        return sum(p.constraint.size for p in self.free)

    @property
    def coords(self) -> Axes:
        """The labels along every dimension."""
        return {dim: labels for p in self.values() for dim, labels in p.axes.items()}

    @cached_property
    def is_hierarchical(self) -> bool:
        """Whether groups or sequences have parameters from a common population."""
        return any(parameter.is_group_scale for parameter in self.values())

    # Variants

    def rename_states(self, states: tuple[Hashable, ...]) -> Parameters:
        """Return the parameters with the labels `states` along each state dimension."""
        return Parameters({name: p.rename_states(states) for name, p in self.items()})

    def drop_priors(self) -> Parameters:
        """Return the parameters for maximum likelihood, without priors or their bounds."""
        return self._without_priors

    @cached_property
    def _without_priors(self) -> Parameters:
        defaults = {name: p.default_parameter or p for name, p in self.items()}
        return Parameters({name: replace(p, ignores_prior=True) for name, p in defaults.items()})

    def smooth_priors(self) -> Parameters:
        """Return the parameters under priors that keep the mode away from the boundary."""
        priors = {name: p.prior and p.prior.smooth_concentrations() for name, p in self.items()}
        return Parameters(
            {name: replace(p, prior=priors[name], ignores_prior=False) for name, p in self.items()}
        )

    def align_setting[T](self, name: str, setting: T) -> T:
        """Return a labeled `setting` as an ndarray, since labels survive no renaming or saving."""
        if isinstance(setting, LabeledArray):
            return align_to_axes(name, setting, self[name].axes)
        return setting

    # Draws

    def get_initial_values(self, n_draws: int = 1) -> Draws:
        """Return `n_draws` copies of the fixed values and the free parameters' initial values."""
        return {name: np.repeat(p.value[None], n_draws, axis=0) for name, p in self.items()}

    def sample_prior(self, rng: np.random.Generator, n_draws: int) -> Draws:
        """Return `n_draws` draws from the prior."""
        draws = self.get_initial_values(n_draws)
        for parameter in self.free:
            assert parameter.prior is not None
            shape = (n_draws, *parameter.value.shape)
            draws[parameter.name] = parameter.prior.condition_on(draws).sample_values(rng, shape)
        return draws

    def add_group_seeds(self, draws: Draws, rng: np.random.Generator | None = None) -> Draws:
        """Give each draw its own effects for new groups. Without `rng`, one draw gets none."""
        n_draws = count_draws(draws)
        if not self.is_hierarchical or GROUP_SEEDS_KEY in draws or (rng is None and n_draws == 1):
            return draws
        seeds = np.arange(n_draws) if rng is None else rng.integers(2**62, size=n_draws)
        return draws | {GROUP_SEEDS_KEY: seeds}

    def compute_log_prior(self, draws: Draws) -> Floats:
        """Return the (B,) log prior density of the constrained values, with no Jacobian."""
        terms = (
            prior.condition_on(draws).compute_log_density(draws[name])
            for name, prior in self.active_priors.items()
        )
        return sum(terms, np.zeros(count_draws(draws)))

    def compute_mean(self, draws: Draws) -> Draws:
        """Return the mean as a batch of one draw. Fixed values are copied without rounding."""
        return {
            name: p.constraint.compute_mean(draws[name])[None]
            if p.is_free or p.is_derived
            else draws[name][:1]
            for name, p in self.items()
        }

    def permute_states(self, draws: Mapping[str, np.ndarray], order: Integers) -> Draws:
        """Relabel states: in draw b, new state k is old state `order[b, k]`."""
        result = dict(draws)
        for name, parameter in self.items():
            for axis, dim in enumerate(parameter.dims, start=1):
                if dim in ALL_STATE_DIMS:
                    other_axes = tuple(a for a in range(1, result[name].ndim) if a != axis)
                    index = np.expand_dims(order, other_axes)
                    result[name] = np.take_along_axis(result[name], index, axis)
        return result

    # Unconstrained coordinates

    def iterate_slices(self) -> Iterator[tuple[Parameter, slice]]:
        """Yield each free parameter with its slice of the unconstrained coordinates."""
        start = 0
        for parameter in self.free:
            stop = start + parameter.constraint.size
            yield parameter, slice(start, stop)
            start = stop

    def unconstrain_draws(self, draws: Draws) -> Floats:
        """Return the (B, n_free) unconstrained coordinates of `draws`."""
        with np.errstate(divide="ignore", invalid="ignore"):
            parts = [p.constraint.unconstrain_value(draws[p.name]) for p in self.free]
        return np.concatenate([np.empty((count_draws(draws), 0)), *parts], axis=1)

    def constrain_coordinates(self, coordinates: Floats) -> Draws:
        """Return the draws at (B, n_free) unconstrained coordinates."""
        with np.errstate(over="ignore"):
            values = {
                p.name: p.constraint.constrain_coordinates(coordinates[:, part])
                for p, part in self.iterate_slices()
            }
        return self.get_initial_values(len(coordinates)) | values

    def compute_log_jacobian(self, coordinates: Floats) -> Floats:
        """Return the (B,) log determinant of the Jacobian of `constrain_coordinates`."""
        terms = (
            p.constraint.compute_log_jacobian(coordinates[:, part])
            for p, part in self.iterate_slices()
        )
        return sum(terms, np.zeros(len(coordinates)))
