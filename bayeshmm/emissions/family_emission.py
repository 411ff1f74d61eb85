"""The emission of one family.

`FamilyEmission` evaluates any family through its PyMC distribution. A built-in family registers a
subclass with `create_family_emission`, which replaces parts of that by closed forms.
"""

import dataclasses
import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from copy import replace
from functools import partial, singledispatch
from typing import Self, cast
from weakref import WeakKeyDictionary

import numpy as np

from bayeshmm import parallel
from bayeshmm.data import Sequences
from bayeshmm.emissions.default_priors import estimate_noise_scale
from bayeshmm.emissions.family import (
    SUPPORTS,
    Family,
    Support,
    cast_to_support,
    evaluate_pymc_log_density,
    read_trials,
    select_response,
)
from bayeshmm.emissions.interface import (
    CdfPair,
    ChildStatistics,
    CompositeEmission,
    Description,
    Distribution,
    Emission,
    EncodedData,
    ObservedVariable,
)
from bayeshmm.emissions.parameter_block import DensityStatistics, ParameterBlock, ParameterValues
from bayeshmm.parameters import (
    Axes,
    Draws,
    Prior,
    Tensor,
    convert_setting,
    count_draws,
    format_setting,
)
from bayeshmm.types import Booleans, Floats, Integers

# `_compute_max_log_density` of each data set that is still in use.
_MAX_LOG_DENSITIES: WeakKeyDictionary[EncodedData, Floats] = WeakKeyDictionary()
# Above this fraction of nonzero weights, selecting them saves no time.
_MAX_SPARSE_FRACTION = 0.9
# A density is degenerate if its width is below this fraction of the noise scale,
_MIN_WIDTH_TO_NOISE = 1e-6
# or below this fraction of its value's magnitude while it excludes all other values. Numerical
# optimizers lose precision before they reach the first limit.
_MIN_WIDTH_TO_MAGNITUDE = 1e-3


def get_variable_name(prefix: str) -> str:
    """Return the name of the observed variable whose parameters have `prefix`."""
    return prefix[:-1] or "y"


def describe_family(family: Family, prefix: str) -> Description:
    """Return the printed form of `family`, with one line for each parameter."""
    options = [f"{name}={value!r:.60}" for name, value in family.get_options().items()]
    lines = [
        format_setting(
            prefix + name,
            setting,
            family.default_descriptions.get(name, "a default scaled to the data"),
        )
        for name, setting in family.settings.items()
    ]
    arguments = [prefix + name for name in family.settings] + options
    return Description(get_variable_name(prefix), type(family).__name__, arguments, lines)


class ParametricEmission[D: EncodedData](Emission[D]):
    """An emission that is one family, with constant parameters or with formulas."""

    family: Family  # its own `settings` may be outdated: see `_declaration`

    @property
    @abstractmethod
    def _declaration(self) -> Family:
        """`family`, with the current settings."""

    @abstractmethod
    def build_arguments(
        self, tensors: Mapping[str, Tensor], data: Sequences, n_states: int | None = None
    ) -> dict[str, Tensor]:
        """Return the arguments of `family.dist`, from the tensors of the whole model."""

    def build_distribution(
        self, tensors: Mapping[str, Tensor], data: Sequences, n_states: int | None = None
    ) -> list[Distribution]:
        return [self.family.dist(**self.build_arguments(tensors, data, n_states))]

    def __repr__(self) -> str:
        return repr(self._declaration)


def get_declaration(emission: Emission) -> Family | Emission:
    """Return the family of a one-family emission with its current settings, or else `emission`."""
    return emission._declaration if isinstance(emission, ParametricEmission) else emission


@dataclasses.dataclass(eq=False)
class WeightedObservations(DensityStatistics):
    """The statistics of a family that has no sufficient ones: the data itself."""

    family: Family
    y: np.ndarray  # broadcasts against `weights`, with a last axis for a vector family
    weights: Floats  # (B, n, U)

    def compute_expected_log_density(self, values: ParameterValues) -> Floats:
        step_values = {name: value[:, None] for name, value in values.items()}
        log_density = evaluate_pymc_log_density(self.family, self.y, step_values)
        log_density = np.where(self.weights > 0, log_density, 0.0)
        return np.asarray(np.einsum("btu,btu->bu", self.weights, log_density))


class FamilyEmission[D: EncodedData](ParametricEmission[D], CompositeEmission[D]):
    """A family whose parameters are constant over time. Its only child, `block`, holds them."""

    children: tuple[ParameterBlock]

    def __init__(self, family: Family) -> None:
        self.family = family
        self.children = (ParameterBlock(family.settings, family.shared),)

    @property
    def block(self) -> ParameterBlock:
        """The parameters, and their layout over the densities."""
        return self.children[0]

    @property
    def _declaration(self) -> Family:
        return replace(self.family, settings=self.block.settings)

    @property
    def variables(self) -> list[ObservedVariable]:
        family, prefix = self.family, self.block.prefix
        labels = family.response.columns or (0,)
        variable = ObservedVariable(
            name=get_variable_name(prefix),
            columns=slice(0, len(labels) if family.multivariate else 1),
            kind="count" if SUPPORTS[family.support].is_discrete else "continuous",
            axis=(f"{prefix}feature", labels) if family.multivariate else None,
            circular=family.support == "angle",
        )
        return [variable]

    def describe_variables(self, prefix: str = "") -> list[Description]:
        return [describe_family(self._declaration, prefix)]

    # Priors

    def resolve_priors(self, data: Sequences | None, axes: Axes, prefix: str = "") -> Self:
        family = self._declaration.adapt_to_data(data, prefix)
        block = self._resolve_block(family, data, axes, prefix)
        return self._replace_children(block, family=family)

    def _resolve_block(
        self, family: Family, data: Sequences | None, axes: Axes, prefix: str
    ) -> ParameterBlock:
        """Return the resolved parameters of `family`, which is already adapted to `data`."""
        default_priors = self._compute_default_priors(family, data)
        core_axes = {name: family.get_core_axes(name) for name in family.settings}
        block = replace(self.block, settings=family.settings)
        return block.resolve_priors(axes, prefix, family.domains, core_axes, default_priors)

    def _compute_default_priors(self, family: Family, data: Sequences | None) -> dict[str, Prior]:
        if data is None:
            return {}
        values = family.read_values(data)
        if math.isnan(values.sum()):
            if len(empty_columns := np.flatnonzero(np.isnan(values).all(axis=0))):
                if all(setting is not None for setting in family.settings.values()):
                    return {}
                column = select_response(family, data).columns[empty_columns[0]]
                problem = "0 or missing" if family.response.zeros_are_missing else "missing"
                raise ValueError(f"every value in column {column!r} is {problem}")
            values = values[EncodedData(values).observed_mask]
        declared = family.default_priors(values if family.multivariate else values[:, 0])
        return {name: _convert_default_prior(name, prior) for name, prior in declared.items()}

    # Evaluation

    def encode_data(self, data: Sequences) -> D:
        values, trials = self.family.read_values(data), read_trials(self.family, data)
        return cast(D, EncodedData(values, trials=trials))

    def _prepare_response(self, y: Floats) -> np.ndarray:
        """Return (T, C) values in the shape and dtype that broadcast against (B, T, U)."""
        y = y[None, :, None] if self.family.multivariate else y[None]
        return cast_to_support(self.family, y)

    def compute_log_density(self, draws: Draws, encoded: D) -> Floats:
        values, n_densities = self.block.get_step_values(draws), self.block.n_densities
        result = np.zeros((count_draws(draws), len(encoded.values), n_densities))
        steps = np.flatnonzero(encoded.observed_mask)
        for batch in parallel.split_batches(len(steps), len(result) * n_densities):
            y = self._prepare_response(encoded.values[steps[batch]])
            result[:, steps[batch]] = evaluate_pymc_log_density(self.family, y, values)
        return result

    def compute_stepwise_log_density(self, values: ParameterValues, encoded: D) -> Floats:
        """Return a new (B, T, U) array for (B, T, U, ...) `values`. Missing steps are undefined."""
        y = self._prepare_response(np.nan_to_num(encoded.values, nan=1.0))
        return np.array(evaluate_pymc_log_density(self.family, y, values))

    def compute_cdf(self, draws: Draws, encoded: D) -> CdfPair:
        return compute_family_cdf(self.family, self.block.get_step_values(draws), encoded)

    def sample_observations(
        self, draws: Draws, states: Integers, data: Sequences, rng: np.random.Generator
    ) -> Floats:
        values = self.block.get_path_values(draws, states)
        return sample_family(self.family, values, states.shape, data, rng)

    def build_arguments(
        self, tensors: Mapping[str, Tensor], data: Sequences, n_states: int | None = None
    ) -> dict[str, Tensor]:
        import pymc as pm
        import pytensor.tensor as pt

        arguments = self.block.get_tensors(tensors, n_states)
        if (trials := read_trials(self.family, data)) is not None:
            batch_axes = tuple(range(1, 1 + len(self.block.get_batch_shape())))
            n = pm.Data(f"{self.block.prefix}n_data", trials)
            arguments["n"] = pt.expand_dims(n, batch_axes)
        return arguments

    # Inference

    def compute_statistics(self, draws: Draws, encoded: D, weights: Floats) -> ChildStatistics:
        y, weights = encoded.values[encoded.observed_mask], weights[:, encoded.observed_mask]
        if self.family.multivariate:
            compressed = self._prepare_response(y), weights
        elif SUPPORTS[self.family.support].is_discrete:
            compressed = _sum_weights_by_value(y, weights)
        else:
            compressed = _drop_zero_weights(y, weights)
        return [WeightedObservations(self.family, *compressed)]

    def compute_features(self, encoded: D) -> Floats:
        return SUPPORTS[self.family.support].stabilize_variance(encoded.values)

    def find_degenerate_draws(self, draws: Draws, encoded: D) -> Booleans:
        compute_log_density = partial(self.compute_log_density, encoded=encoded)
        return find_density_spikes(self.family, draws, encoded, compute_log_density)


class ClosedFormEmission[D: EncodedData](FamilyEmission[D]):
    """A family emission with `MergeableStatistics`, for which the M step is therefore cheap."""


@singledispatch
def create_family_emission(family: Family) -> FamilyEmission:
    """Return an instance of the emission class that is registered for the type of `family`."""
    return FamilyEmission(family)


def _convert_default_prior(name: str, declared: Prior | Distribution) -> Prior:
    """Return a default as a `Prior`. One that a family built with PyMC may depend on the data."""
    prior = convert_setting(name, declared)
    if not isinstance(prior, Prior):
        raise TypeError(f"default_priors must give a .dist() for {name}, got {declared!r}")
    return prior if prior is declared else dataclasses.replace(prior, from_data=True)


def _sum_weights_by_value(y: Floats, weights: Floats) -> tuple[np.ndarray, Floats]:
    """Return the distinct values of (T, 1) integers `y`, and the sums of their weights."""
    order = np.argsort(y[:, 0], kind="stable")
    distinct, starts = np.unique(y[order, 0].astype(np.int64), return_index=True)
    return distinct[None, :, None], np.add.reduceat(weights[:, order], starts, axis=1)


def _drop_zero_weights(y: Floats, weights: Floats) -> tuple[np.ndarray, Floats]:
    """Return for each density only its steps of nonzero weight, as after a hard assignment."""
    max_count = max(np.count_nonzero(weights, axis=1).max(), 2)
    if max_count > _MAX_SPARSE_FRACTION * len(y):
        return y[None], weights
    order = np.argsort(weights == 0, axis=1, kind="stable")[:, :max_count]
    return y[order, 0], np.take_along_axis(weights, order, axis=1)


# These take parameter values, so that they also serve parameters that vary by step.


def compute_family_cdf(family: Family, values: ParameterValues, encoded: EncodedData) -> CdfPair:
    """Return `Emission.compute_cdf` for `values` that broadcast to (B, T, U, ...)."""
    is_missing = np.isnan(encoded.values)[None, :, None]
    y = np.where(is_missing, 1.0, encoded.values[None, :, None])
    if encoded.trials is not None:
        shape = (1, -1, 1, 1) if family.multivariate else (1, -1, 1)
        values = values | {"n": encoded.trials.reshape(shape)}

    def evaluate_cdf(y: Floats) -> Floats:
        with np.errstate(all="ignore"):
            result = family.cumulative(y if family.multivariate else y[..., 0], **values)
        return np.where(is_missing, np.nan, result if family.multivariate else result[..., None])

    upper = evaluate_cdf(y)
    if not SUPPORTS[family.support].is_discrete:
        return upper, upper
    if family.support == "integer":
        return evaluate_cdf(y - 1), upper
    return evaluate_cdf(np.maximum(y - 1, 0)) * (y > 0), upper


def sample_family(
    family: Family,
    values: ParameterValues,
    shape: tuple[int, ...],
    data: Sequences,
    rng: np.random.Generator,
) -> Floats:
    """Return (B, T, C) observations for (B, T, ...) `values`, where `shape` is (B, T)."""
    if (trials := read_trials(family, data)) is not None:
        values = values | {"n": trials}
    return np.asarray(family.sample_values(rng, **values), dtype=np.float64).reshape(*shape, -1)


def _compute_max_log_density(values: Floats, support: Support) -> Floats:
    """Return the (T,) log density above which a density has collapsed onto each step's value."""
    limits = np.zeros(len(values))
    for y in values.T:
        distinct = np.unique(y[~np.isnan(y)])
        if len(distinct) == 0:
            return limits + np.inf
        spacings = np.diff(distinct, prepend=-np.inf, append=np.inf)
        neighbor_distance = np.interp(y, distinct, np.minimum(spacings[1:], spacings[:-1]))
        # Near the boundary of the support, a density can be high without being degenerate.
        noise, get_distance = estimate_noise_scale(y), support.boundary_distance
        magnitude = noise + 0 * y if get_distance is None else get_distance(y)
        min_width = np.maximum(
            _MIN_WIDTH_TO_NOISE * np.minimum(noise, magnitude),
            np.minimum(_MIN_WIDTH_TO_MAGNITUDE * magnitude, neighbor_distance / 4),
        )
        with np.errstate(divide="ignore"):
            limits -= np.log(min_width)
    return np.where(np.isnan(limits + values.sum(axis=1)), np.inf, limits)


def find_density_spikes(
    family: Family,
    draws: Draws,
    encoded: EncodedData,
    compute_log_density: Callable[[Draws], Floats],
) -> Booleans:
    """Return (B,): whether some density is higher than is possible without collapsing."""
    support = SUPPORTS[family.support]
    if support.is_discrete:
        return np.zeros(count_draws(draws), dtype=np.bool_)
    if encoded not in _MAX_LOG_DENSITIES:
        _MAX_LOG_DENSITIES[encoded] = _compute_max_log_density(encoded.values, support)
    is_too_high = compute_log_density(draws) > _MAX_LOG_DENSITIES[encoded][:, None]
    return np.asarray(is_too_high.any(axis=(1, 2)))
