"""Emissions that combine others: independent columns, and densities on transitions."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from copy import replace
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self, cast

import numpy as np

from bayeshmm.data import Sequences
from bayeshmm.data.presample import PresampleValues
from bayeshmm.emissions.family import Family, assign_columns
from bayeshmm.emissions.family_emission import ParametricEmission
from bayeshmm.emissions.interface import (
    CdfPair,
    CompositeEmission,
    Description,
    Distribution,
    Emission,
    EncodedData,
    HistoryDependent,
    Lags,
    ObservedVariable,
    PresamplePosition,
)
from bayeshmm.emissions.regression import RegressionEmission, exclude_responses
from bayeshmm.emissions.zero_mass import convert_family
from bayeshmm.parameters import (
    Axes,
    Component,
    Draws,
    PrefixedChildren,
    Tensor,
    get_covariate_columns,
    get_optional_covariate_columns,
    iterate_components,
    map_children,
)
from bayeshmm.types import Booleans, Floats, Integers
from bayeshmm.validation import validate_labels

# The argument `emission` of `HMM`. A key is a column, or a tuple of them for a vector family.
type EmissionLike = Family | Emission | Mapping[Hashable, Family | Emission]

# Results use these names for their own dimensions and variables.
_RESERVED_NAMES = ("time", "sequence", "state", "states", "chain", "draw")


def build_emission(declaration: EmissionLike) -> Emission:
    """Return the emission that the argument `emission` of `HMM` declares."""
    if isinstance(declaration, Mapping):
        return IndependentColumns(declaration)
    if not isinstance(declaration, Family | Emission):
        raise TypeError(
            "emission must be a family like bh.Normal(), or {column: family}, got "
            f"{declaration!r}"
        )
    return convert_family(declaration)


def get_lags(emission: Emission) -> Lags:
    """Return the largest lags of `emission` and its descendants."""
    lags = [x.lags for x, _ in iterate_components(emission) if isinstance(x, HistoryDependent)]
    return Lags(
        max((x.value_lags for x in lags), default=0),
        max((x.state_lags for x in lags), default=0),
        any(x.needs_silent_start for x in lags),
    )


def _is_single_variable(declaration: object) -> bool:
    is_declaration = isinstance(declaration, Family | Emission)
    return is_declaration and not isinstance(declaration, IndependentColumns)


def _get_key_columns(key: Hashable) -> tuple[Hashable, ...]:
    return key if isinstance(key, tuple) else (key,)


def format_key(key: Hashable) -> str:
    """Return a dict key as it appears in names, where neither PyMC nor netCDF allows a slash."""
    words = (name if isinstance(name, str) else f"y{name}" for name in _get_key_columns(key))
    return "_".join(words).replace("/", "_")


def _bind_response[C: Component](component: C, columns: tuple[Hashable, ...]) -> C:
    """Return a copy of `component` in which every family models `columns`."""
    if not isinstance(component, ParametricEmission):
        return map_children(component, partial(_bind_response, columns=columns))
    family = component.family
    if isinstance(component, RegressionEmission):
        if circular := [name for name in columns if name in get_covariate_columns(component)]:
            raise ValueError(f"column {circular[0]!r} is in a formula for its own distribution")
        component = exclude_responses(component, columns)
    if len(columns) > 1 and not family.multivariate:
        raise ValueError(
            f"{type(family).__name__} models one column, but its key is {columns!r}; give each "
            "column a separate family, or use MvNormal"
        )
    return cast(C, replace(component, family=assign_columns(family, columns, by_name=True)))


@dataclass(eq=False)
class ColumnsData(EncodedData):
    """The encoded data of each variable."""

    parts: list[EncodedData]

    @property
    def modeled_values(self) -> Floats:
        return np.hstack([part.modeled_values for part in self.parts])

    @cached_property
    def observed_mask(self) -> Booleans:
        return np.asarray(~np.isnan(self.modeled_values).all(axis=1))

    def get_presample(self, position: PresamplePosition) -> dict[str, PresampleValues]:
        items = (item for part in self.parts for item in part.get_presample(position).items())
        return dict(items)


class IndependentColumns(CompositeEmission[ColumnsData], PrefixedChildren):
    """`{column: family}`: variables that are independent given the state."""

    children: tuple[Emission, ...]
    # Set by `resolve_priors`. A child with fewer state lags than another has fewer states.
    _child_state_counts: tuple[int, ...]
    _n_states: int

    def __init__(self, families: Mapping[Hashable, Family | Emission]) -> None:
        if not families:
            raise ValueError("emission is an empty dict; give {column: family}")
        columns = [name for key in families for name in _get_key_columns(key)]
        validate_labels("the columns of emission", columns)
        validate_labels("the names made from the columns of emission", map(format_key, families))
        for key, family in families.items():
            if not _is_single_variable(family):
                raise TypeError(
                    f"emission[{key!r}] must be a family like bh.Normal(), got {family!r}"
                )
        self.keys = tuple(families)
        self.children = tuple(
            _bind_response(convert_family(family), _get_key_columns(key))
            for key, family in families.items()
        )

    def __repr__(self) -> str:
        return repr(dict(zip(self.keys, self.children, strict=True)))

    @property
    def child_prefixes(self) -> Sequence[str]:
        return [f"{format_key(key)}_" for key in self.keys]

    @property
    def variables(self) -> list[ObservedVariable]:
        variables = [child.variables[0] for child in self.children]
        dims = (variable.axis[0] for variable in variables if variable.axis)
        used_names = {*_RESERVED_NAMES, *self.parameters.coords, *dims}
        result, start = [], 0
        for variable in variables:
            name, stop = variable.name, start + variable.columns.stop
            while name in used_names:
                name += "_observed"
            used_names.add(name)
            result.append(replace(variable, name=name, columns=slice(start, stop)))
            start = stop
        return result

    def describe_variables(self, prefix: str = "") -> list[Description]:
        pairs = zip(self.children, self.child_prefixes, strict=True)
        return [x for child, name in pairs for x in child.describe_variables(prefix + name)]

    # Data

    def _split_data(self, data: Sequences) -> list[Sequences]:
        """Return the response and covariate columns of each child."""

        def select_columns(key: Hashable, child: Emission) -> Sequences:
            optional = (x for x in get_optional_covariate_columns(child) if x in data.columns)
            names = (*_get_key_columns(key), *get_covariate_columns(child), *optional)
            return data.select_columns(dict.fromkeys(names))

        return list(map(select_columns, self.keys, self.children, strict=True))

    def resolve_priors(self, data: Sequences | None, axes: Axes, prefix: str = "") -> Self:
        child_data = [None] * len(self.children) if data is None else self._split_data(data)
        children = [
            child.resolve_priors(columns, axes, prefix + name)
            for child, columns, name in zip(
                self.children, child_data, self.child_prefixes, strict=True
            )
        ]
        counts = tuple(len(axes["state"]) ** (get_lags(x).state_lags + 1) for x in children)
        return self._replace_children(*children, _child_state_counts=counts, _n_states=max(counts))

    def encode_data(self, data: Sequences) -> ColumnsData:
        pairs = zip(self.children, self._split_data(data), strict=True)
        parts = [child.encode_data(columns) for child, columns in pairs]
        return ColumnsData(np.hstack([part.values for part in parts]), parts)

    def _iterate_parts(self, encoded: ColumnsData) -> Iterator[tuple[int, Emission, EncodedData]]:
        return zip(range(len(self.children)), self.children, encoded.parts, strict=True)

    # Mapping between the states of the whole and those of the child at `index`

    def _expand_states(self, index: int, array: Floats) -> Floats:
        """Return a child's (B, T, states, ...) array over the states of the whole."""
        n_repeats = self._n_states // self._child_state_counts[index]
        return array if n_repeats == 1 else np.concatenate([array] * n_repeats, axis=2)

    def _sum_weights(self, index: int, weights: Floats) -> Floats:
        """Return (B, T, states) weights of the whole, summed by the state of a child."""
        n_repeats = self._n_states // self._child_state_counts[index]
        if n_repeats == 1:
            return weights
        return weights.reshape(*weights.shape[:2], n_repeats, -1).sum(axis=2)

    def _map_states(self, index: int, states: Integers) -> Integers:
        """Return a child's state for each of the `states` of the whole."""
        n_child_states = self._child_state_counts[index]
        return states if n_child_states == self._n_states else states % n_child_states

    # Evaluation

    def compute_log_density(self, draws: Draws, encoded: ColumnsData) -> Floats:
        terms = (
            self._expand_states(index, child.compute_log_density(draws, part))
            for index, child, part in self._iterate_parts(encoded)
        )
        result = next(terms)
        for term in terms:
            result += term
        return result

    def compute_cdf(self, draws: Draws, encoded: ColumnsData) -> CdfPair:
        pairs = [child.compute_cdf(draws, part) for _, child, part in self._iterate_parts(encoded)]

        def concatenate_side(side: int) -> Floats:
            arrays = [self._expand_states(index, pair[side]) for index, pair in enumerate(pairs)]
            return np.concatenate(arrays, axis=-1)

        upper, is_continuous = concatenate_side(1), all(pair[0] is pair[1] for pair in pairs)
        return upper if is_continuous else concatenate_side(0), upper

    def sample_observations(
        self, draws: Draws, states: Integers, data: Sequences, rng: np.random.Generator
    ) -> Floats:
        values = [
            child.sample_observations(draws, self._map_states(index, states), data, rng)
            for index, child in enumerate(self.children)
        ]
        return np.concatenate(values, axis=-1)

    def build_distribution(
        self, tensors: Mapping[str, Tensor], data: Sequences, n_states: int | None = None
    ) -> list[Distribution]:
        n_states = n_states or self._n_states
        return [x for c in self.children for x in c.build_distribution(tensors, data, n_states)]

    # Inference

    def compute_statistics(
        self, draws: Draws, encoded: ColumnsData, weights: Floats
    ) -> list[object]:
        return [
            child.compute_statistics(draws, part, self._sum_weights(index, weights))
            for index, child, part in self._iterate_parts(encoded)
        ]

    def compute_features(self, encoded: ColumnsData) -> Floats:
        parts = self._iterate_parts(encoded)
        return np.hstack([child.compute_features(part) for _, child, part in parts])

    def find_degenerate_draws(self, draws: Draws, encoded: ColumnsData) -> Booleans:
        parts = self._iterate_parts(encoded)
        by_child = [child.find_degenerate_draws(draws, part) for _, child, part in parts]
        return np.asarray(np.any(by_child, axis=0))


class WrapperEmission(CompositeEmission[EncodedData]):
    """An emission that indexes the densities of its first child by more than the state."""

    children: tuple[Emission, *tuple[Component, ...]]

    @property
    def inner(self) -> Emission:
        """The wrapped emission, which encodes the data."""
        return self.children[0]

    @property
    def variables(self) -> list[ObservedVariable]:
        return self.inner.variables

    def encode_data(self, data: Sequences) -> EncodedData:
        return self.inner.encode_data(data)

    def compute_features(self, encoded: EncodedData) -> Floats:
        return self.inner.compute_features(encoded)

    def find_degenerate_draws(self, draws: Draws, encoded: EncodedData) -> Booleans:
        return self.inner.find_degenerate_draws(draws, encoded)


class OnTransitions(WrapperEmission, HistoryDependent):
    """A family whose parameters are indexed by (from_state, to_state) instead of (state).

    The observation at a step depends on the previous state as well as on the current one. The
    chain therefore starts in a silent state, and `initial` is the distribution of that state.

    Parameters
    ----------
    family : Family or Mixture
        Any family that does not depend on earlier states, such as `bh.Categorical()`. Its shared
        parameters are tied across all pairs of states.
    """

    def __init__(self, family: Family | Emission) -> None:
        if not _is_single_variable(family):
            raise TypeError(
                f"family must be one family, like bh.Normal(), got {family!r}; for several "
                "columns, give {column: bh.OnTransitions(family)}"
            )
        inner = convert_family(family)
        if get_lags(inner).state_lags:
            raise ValueError(f"{family!r} depends on earlier states already")
        self.children = (inner,)

    def __repr__(self) -> str:
        return f"OnTransitions({self.inner!r})"

    @property
    def lags(self) -> Lags:
        return Lags(state_lags=1, needs_silent_start=True)

    def describe_variables(self, prefix: str = "") -> list[Description]:
        (inner,) = self.inner.describe_variables(prefix)
        return [inner.wrap_distribution(type(self).__name__, [], [])]

    def resolve_priors(self, data: Sequences | None, axes: Axes, prefix: str = "") -> Self:
        pair_axes = dict.fromkeys(("from_state", "to_state"), axes["state"])
        return self._replace_children(self.inner.resolve_priors(data, pair_axes, prefix))

    def compute_log_density(self, draws: Draws, encoded: EncodedData) -> Floats:
        return self.inner.compute_log_density(draws, encoded)

    def compute_cdf(self, draws: Draws, encoded: EncodedData) -> CdfPair:
        return self.inner.compute_cdf(draws, encoded)

    def sample_observations(
        self, draws: Draws, states: Integers, data: Sequences, rng: np.random.Generator
    ) -> Floats:
        return self.inner.sample_observations(draws, states, data, rng)

    def build_distribution(
        self, tensors: Mapping[str, Tensor], data: Sequences, n_states: int | None = None
    ) -> list[Distribution]:
        return self.inner.build_distribution(tensors, data, n_states)

    def compute_statistics(
        self, draws: Draws, encoded: EncodedData, weights: Floats
    ) -> list[object]:
        return [self.inner.compute_statistics(draws, encoded, weights)]
