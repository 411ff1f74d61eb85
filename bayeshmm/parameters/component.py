"""The base class of emissions and transitions, and the functions that traverse a tree of them.

A component declares its own parameters in `settings` and its nested components in `children`.
The functions here need nothing else, so a new component implements none of them. Where a default
does not apply, a component inherits from one of the single-method classes below.
"""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bayeshmm.parameters.labeled_arrays import to_labeled_array
from bayeshmm.parameters.parameter import (
    Axes,
    FormulaSetting,
    Immutable,
    Parameter,
    Parameters,
    Setting,
)
from bayeshmm.parameters.priors import Prior, format_numbers
from bayeshmm.types import Interface


class Component(Immutable, Interface):
    """An immutable part of a model.

    Attributes
    ----------
    settings : mapping of str to Setting
        The component's own parameters: None for the default prior, a prior, a fixed value, or a
        formula.
    children : tuple of Component
        The nested components.
    parameters : Parameters
        The resolved parameters, including those of `children`. Empty until priors are resolved.
    """

    settings: Mapping[str, Setting] = MappingProxyType({})
    children: tuple[Component, ...] = ()
    parameters: Parameters = Parameters()

    def __repr__(self) -> str:
        return format_call(type(self).__name__, self.settings)


class NutsSettings(NamedTuple):
    """Sampler settings. Of two, the one that compares greater is the more conservative."""

    target_accept: float = 0.8
    thinning: int = 1  # iterations for each retained draw


class DependencyNode(NamedTuple):
    """A variable at each time step. A covariate is conditioned on, and not modeled."""

    name: str
    kind: Literal["hidden", "observed", "covariate"]


class DependencyEdge(NamedTuple):
    """`target` at step t depends on `source` at step t - `lag`."""

    source: DependencyNode
    target: DependencyNode
    lag: int = 0


STATE_NODE = DependencyNode("state", "hidden")


# Optional interfaces


class PrefixedChildren(Component):
    """A component whose children could otherwise have parameters of the same name."""

    @property
    @abstractmethod
    def child_prefixes(self) -> Sequence[str]:
        """The prefix of the parameter names of each child."""


class CustomFixedValues(Component):
    """A component that validates or converts the values that `fix_parameters` assigns."""

    @abstractmethod
    def convert_fixed_value(self, name: str, value: ArrayLike) -> Setting:
        """Return the setting that fixes the parameter `name` (without prefix) at `value`."""


class CustomStateAxes(Component):
    """A component with an axis whose labels are derived from the state names."""

    @abstractmethod
    def get_renamed_axes(self, parameter: Parameter, states: tuple[Hashable, ...]) -> Axes | None:
        """Return the axes of `parameter` for the new `states`, or None to use the default."""


class CovariateReader(Component):
    """A component that reads data columns outside any formula, such as a number of trials."""

    @property
    @abstractmethod
    def covariate_columns(self) -> tuple[Hashable, ...]:
        """The names of those columns."""


class NutsTuning(Component):
    """A component whose posterior may need more conservative NUTS settings than the default."""

    @abstractmethod
    def get_nuts_settings(self, n_steps: int) -> NutsSettings:
        """Return the settings for data of `n_steps` time steps."""


# Traversal


def _iterate_children(component: Component, prefix: str) -> Iterator[tuple[Component, str]]:
    if isinstance(component, PrefixedChildren):
        prefixes = (prefix + child_prefix for child_prefix in component.child_prefixes)
        return zip(component.children, prefixes, strict=True)
    return ((child, prefix) for child in component.children)


def iterate_components(component: Component, prefix: str = "") -> Iterator[tuple[Component, str]]:
    """Yield `component` and its descendants in pre-order, each with its parameter name prefix."""
    yield component, prefix
    for child, child_prefix in _iterate_children(component, prefix):
        yield from iterate_components(child, child_prefix)


def map_children[C: Component](component: C, function: Callable[[Component], Component]) -> C:
    """Return a copy of `component` in which each child is replaced by `function(child)`."""
    return component._replace(children=tuple(map(function, component.children)))


def get_parameter_names(component: Component, prefix: str = "") -> list[str]:
    """Return the names of all parameters, those of the children first. Needs no resolved priors."""
    names = []
    for child, child_prefix in _iterate_children(component, prefix):
        names += get_parameter_names(child, child_prefix)
    for name, setting in component.settings.items():
        if isinstance(setting, FormulaSetting):
            names += setting.get_parameter_names(prefix + name)
        else:
            names.append(prefix + name)
    return names


def fix_parameters[C: Component](
    component: C, values: Mapping[str, ArrayLike], prefix: str = ""
) -> C:
    """Return a copy with the parameters named in `values` fixed. Resolve its priors before use."""
    children = tuple(
        fix_parameters(child, values, child_prefix)
        for child, child_prefix in _iterate_children(component, prefix)
    )
    settings = dict(component.settings)
    for name, setting in component.settings.items():
        full_name = prefix + name
        if isinstance(setting, FormulaSetting):
            settings[name] = setting.fix_parameters(values, full_name)
        elif full_name in values and isinstance(component, CustomFixedValues):
            settings[name] = component.convert_fixed_value(name, values[full_name])
        elif full_name in values:
            settings[name] = to_labeled_array(full_name, values[full_name])
    return component._replace(children=children, settings=settings)


def _reset_default_prior(setting: Setting) -> Setting:
    if isinstance(setting, FormulaSetting):
        return setting.reset_default_priors()
    return None if isinstance(setting, Prior) and setting.from_data else setting


def reset_default_priors[C: Component](component: C) -> C:
    """Return a copy in which each prior that was scaled to data is unresolved again."""
    settings = {name: _reset_default_prior(value) for name, value in component.settings.items()}
    children = tuple(map(reset_default_priors, component.children))
    return component._replace(children=children, settings=settings)


def rename_states[C: Component](component: C, states: tuple[Hashable, ...]) -> C:
    """Return a copy of a resolved component whose parameters' state axes have new labels."""
    result = map_children(component, lambda child: rename_states(child, states))
    inherited = {name: p for child in result.children for name, p in child.parameters.items()}

    def rename_parameter(parameter: Parameter) -> Parameter:
        if isinstance(component, CustomStateAxes) and (
            axes := component.get_renamed_axes(parameter, states)
        ):
            return parameter.replace_axes(axes)
        if parameter.name in inherited:
            return parameter.replace_axes(inherited[parameter.name].axes)
        return parameter.rename_states(states)

    parameters = {name: rename_parameter(p) for name, p in component.parameters.items()}
    return result._replace(parameters=Parameters(parameters))


def _get_own_formulas(component: Component) -> list[FormulaSetting]:
    return [value for value in component.settings.values() if isinstance(value, FormulaSetting)]


def get_formulas(component: Component) -> list[FormulaSetting]:
    """Return the formula settings of `component` and its descendants, the children's first."""
    nested = [formula for child in component.children for formula in get_formulas(child)]
    return nested + _get_own_formulas(component)


def get_covariate_columns(component: Component) -> tuple[Hashable, ...]:
    """Return the distinct data columns that are read but not modeled."""
    columns = [column for child in component.children for column in get_covariate_columns(child)]
    if isinstance(component, CovariateReader):
        columns += component.covariate_columns
    for formula in _get_own_formulas(component):
        columns += formula.covariate_columns
    return tuple(dict.fromkeys(columns))


def get_optional_covariate_columns(component: Component) -> tuple[Hashable, ...]:
    """Return the distinct names, such as `pi`, that are covariates only if the data has them."""
    names = (name for f in get_formulas(component) for name in f.optional_covariate_columns)
    return tuple(dict.fromkeys(names))


def get_nuts_settings(component: Component, n_steps: int) -> NutsSettings:
    """Return the most conservative settings that `component` or any descendant needs."""
    settings = [get_nuts_settings(child, n_steps) for child in component.children]
    if isinstance(component, NutsTuning):
        settings.append(component.get_nuts_settings(n_steps))
    return max(settings, default=NutsSettings())


# Printing


def _format_argument(value: object) -> str:
    if isinstance(value, np.ndarray):
        return format_numbers(value)
    return str(value) if isinstance(value, Prior) else repr(value)


def format_call(name: str, *argument_groups: Mapping[str, object]) -> str:
    """Return the text of a call to `name` with keyword arguments, omitting those that are None."""
    arguments = (
        f"{keyword}={_format_argument(value)}"
        for group in argument_groups
        for keyword, value in group.items()
        if value is not None
    )
    return f"{name}({', '.join(arguments)})"


def format_setting(
    name: str, setting: Setting, default: str = "a default scaled to the data"
) -> str:
    """Return "name = value" or "name ~ prior". `default` describes an unresolved prior."""
    if isinstance(setting, np.ndarray):
        return f"{name} = {format_numbers(setting)}"
    return f"{name} ~ {setting or default}"
