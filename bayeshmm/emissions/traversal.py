"""Functions on a whole tree of emissions. Those that any component has are in `parameters`."""

from collections.abc import Iterator, Sequence
from functools import reduce

from bayeshmm.data import Sequences
from bayeshmm.emissions.composite import IndependentColumns, format_key, get_lags
from bayeshmm.emissions.family import ResponseColumns
from bayeshmm.emissions.family_emission import (
    ClosedFormEmission,
    ParametricEmission,
    create_family_emission,
)
from bayeshmm.emissions.interface import Emission
from bayeshmm.emissions.mixture import ExchangeableAxis
from bayeshmm.emissions.parameter_block import MergeableStatistics
from bayeshmm.emissions.processes import AdditiveEmission, SeparableProcesses
from bayeshmm.emissions.regression import RegressionEmission, build_designs
from bayeshmm.parameters import (
    Component,
    CompositeStatistics,
    DependencyEdge,
    DependencyNode,
    get_covariate_columns,
    get_parameter_names,
    iterate_components,
)


def _iterate_families(emission: Emission) -> Iterator[ParametricEmission | AdditiveEmission]:
    """Yield the emissions in the tree that have a `family`, in pre-order."""
    components = (component for component, _ in iterate_components(emission))
    return (x for x in components if isinstance(x, ParametricEmission | AdditiveEmission))


def _split_by_variable(emission: Emission) -> dict[str, Emission]:
    """Return the emission of each observed variable, by the variable's name."""
    if isinstance(emission, IndependentColumns):
        return dict(zip(map(format_key, emission.keys), emission.children, strict=True))
    return {"y": emission} if emission.describe_variables() else {}


# Declaration


def get_responses(emission: Emission) -> tuple[ResponseColumns, ...]:
    """Return the columns of each observed variable that a family models."""
    children = emission.children if isinstance(emission, IndependentColumns) else (emission,)
    readers = (next(_iterate_families(child), None) for child in children)
    return tuple(reader.family.response for reader in readers if reader is not None)


def get_ordering_names(emission: Emission) -> list[str]:
    """Return the parameter names that `order_by` accepts."""
    if isinstance(emission, AdditiveEmission):
        return ["effect"]
    if isinstance(emission, SeparableProcesses):
        first, *others = map(get_parameter_names, emission.children)
        return [name for name in first if all(name in names for names in others)]
    return get_parameter_names(emission)


def list_exchangeable_dims(emission: Component) -> list[str]:
    """Return the dimensions that are exchangeable within a state, such as mixture components."""
    components = (component for component, _ in iterate_components(emission))
    return [x.exchangeable_dim for x in components if isinstance(x, ExchangeableAxis)]


def get_emission_name(emission: Emission) -> str:
    """Return the names of the emission's distributions, for messages."""
    return ", ".join(dict.fromkeys(x.distribution for x in emission.describe_variables()))


def format_emission_lines(emission: Emission) -> list[str]:
    """Return a line for each variable, followed by one for each of its parameters."""
    return [
        line
        for x in emission.describe_variables()
        for line in (f"{x.variable} | state ~ {x.format_distribution()}", *x.parameter_lines)
    ]


def get_emission_dependencies(
    emission: Emission, hidden: tuple[DependencyNode, ...]
) -> list[DependencyEdge]:
    """Return what each observed variable depends on, given the chain's `hidden` nodes."""
    emissions = _split_by_variable(emission)
    nodes = {name: DependencyNode(name, "observed") for name in emissions}
    if isinstance(emission, SeparableProcesses):
        edges = []
        for (name, child), state in zip(emissions.items(), hidden, strict=True):
            edges.append(DependencyEdge(state, nodes[name]))
            edges += _get_variable_dependencies(child, nodes[name], (state,), {})
        return edges
    edges = [DependencyEdge(state, node) for node in nodes.values() for state in hidden]
    for name, child in emissions.items():
        edges += _get_variable_dependencies(child, nodes[name], hidden, nodes)
    return edges


def _get_variable_dependencies(
    emission: Emission,
    node: DependencyNode,
    hidden: tuple[DependencyNode, ...],
    observed: dict[str, DependencyNode],
) -> list[DependencyEdge]:
    """Return the edges into `node` from covariates, earlier values and earlier states."""
    names, lags = map(str, get_covariate_columns(emission)), get_lags(emission)
    covariates = (observed.get(name, DependencyNode(name, "covariate")) for name in names)
    return [
        *(DependencyEdge(covariate, node) for covariate in covariates),
        *(DependencyEdge(node, node, lag + 1) for lag in range(lags.value_lags)),
        *(DependencyEdge(x, node, lag + 1) for lag in range(lags.state_lags) for x in hidden),
    ]


def validate_covariates(emission: Emission, data: Sequences) -> None:
    """Raise a ValueError unless the covariates of every formula are valid at every step."""
    for component in _iterate_families(emission):
        if isinstance(component, RegressionEmission):
            build_designs(component, data)


# Updates


def has_cheap_m_step(emission: Emission) -> bool:
    """Return whether every family with free parameters has closed forms, which favors EM."""
    return all(
        isinstance(create_family_emission(x.family), ClosedFormEmission)
        for x in _iterate_families(emission)
        if x.parameters.free
    )


def has_sufficient_statistics(emission: Emission) -> bool:
    """Return whether `merge_statistics` supports `emission`."""
    regressions = (x for x in _iterate_families(emission) if isinstance(x, RegressionEmission))
    return has_cheap_m_step(emission) and not any(x.parameters.free for x in regressions)


def merge_statistics(component: Component, statistics: Sequence[object]) -> object:
    """Return the statistics of several data sets together, computed at the same parameters.

    The result holds no data, and can be merged again.
    """
    if isinstance(component, CompositeStatistics):
        by_child = zip(*map(component.split_statistics, statistics), strict=True)
        return list(map(merge_statistics, component.children, by_child, strict=True))
    if not component.parameters.free:
        return None
    mergeable = [x for x in statistics if isinstance(x, MergeableStatistics)]
    if len(mergeable) < len(statistics):
        raise ValueError(
            f"{', '.join(component.parameters)} have no sufficient statistics to merge"
        )
    return reduce(lambda total, other: total.merge_statistics(other), mergeable)
