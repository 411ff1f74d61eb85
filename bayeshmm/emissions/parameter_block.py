"""The parameters of U densities of one family, and the statistics from which they are updated.

A `ParameterBlock` maps between the model's named arrays and one value for each density. The
mathematics of an update is in the statistics, which see only those values.
"""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from bayeshmm.parameters import (
    Axes,
    ConjugateUpdates,
    Draws,
    LikelihoodStatistics,
    Parameter,
    Parameters,
    Prior,
    SeparableStatistics,
    Setting,
    Tensor,
    align_to_axes,
    compute_weighted_log,
    priors,
)
from bayeshmm.types import Floats, Integers, Interface

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable

# Parameter arrays by their names without prefix, in the order of `Family.domains`.
type ParameterValues = dict[str, Floats]


class DensityStatistics(Interface):
    """A summary of weighted observations, for each of B draws and U densities."""

    @abstractmethod
    def compute_expected_log_density(self, values: ParameterValues) -> Floats:
        """Return the (B, U) weighted log density at (B, U, ...) `values`, up to a constant."""


class MergeableStatistics(DensityStatistics):
    """Sufficient statistics, whose size does not depend on the number of steps."""

    @abstractmethod
    def merge_statistics(self, other: Self) -> Self:
        """Return the statistics of both data sets. They were computed at the same parameters."""

    @abstractmethod
    def get_conjugate_update(
        self, name: str, values: ParameterValues
    ) -> LikelihoodStatistics | None:
        """Return the (B, U, ...) likelihood of `name` given the other `values`, if conjugate."""


@dataclass(eq=False)
class CategoryCounts(MergeableStatistics):
    """The statistics of a single parameter whose last axis is a probability vector."""

    counts: Floats  # (B, U, ..., category)

    def compute_expected_log_density(self, values: ParameterValues) -> Floats:
        (probabilities,) = values.values()
        terms = compute_weighted_log(self.counts, probabilities)
        return np.asarray(terms.reshape(*terms.shape[:2], -1).sum(axis=-1))

    def merge_statistics(self, other: Self) -> Self:
        return type(self)(self.counts + other.counts)

    def get_conjugate_update(self, name: str, values: ParameterValues) -> LikelihoodStatistics:
        return LikelihoodStatistics(priors.Dirichlet, self.counts)


class ParameterBlock(SeparableStatistics[DensityStatistics], ConjugateUpdates[DensityStatistics]):
    """Parameters that have one value for each density, unless they are in `shared`."""

    # Set by `resolve_priors`.
    prefix = ""
    axes: Axes  # those that index the densities

    def __init__(self, settings: Mapping[str, Setting], shared: Sequence[str]) -> None:
        self.settings, self.shared = dict(settings), tuple(shared)

    def resolve_priors(
        self,
        axes: Axes,
        prefix: str,
        domains: Mapping[str, str],
        core_axes: Mapping[str, Axes],
        default_priors: Mapping[str, Prior],
    ) -> Self:
        """Return a copy with `parameters`. The mappings are by name, and have no prefixes."""
        parameters, settings = [], {}
        for name, setting in self.settings.items():
            parameter_axes = {} if name in self.shared else dict(axes)
            parameter_axes |= {prefix + dim: labels for dim, labels in core_axes[name].items()}
            parameter = Parameter.from_setting(
                prefix + name, domains[name], parameter_axes, setting, default_priors.get(name)
            )
            parameters.append(parameter)
            settings[name] = parameter.prior or align_to_axes(
                parameter.name, setting, parameter.axes
            )
        resolved = Parameters.from_parameters(*parameters)
        return self._replace(axes=axes, prefix=prefix, parameters=resolved, settings=settings)

    @property
    def density_dims(self) -> tuple[str, ...]:
        return tuple(self.axes)

    @property
    def n_densities(self) -> int:
        return math.prod(map(len, self.axes.values()))

    # NumPy

    def get_density_values(self, draws: Draws) -> ParameterValues:
        """Return each parameter as (B, U, ...), with a shared one repeated."""
        values = {}
        for name in self.settings:
            value = draws[self.prefix + name]
            if name in self.shared:
                value = np.repeat(value[:, None], self.n_densities, axis=1)
            elif len(self.axes) > 1:
                value = value.reshape(len(value), -1, *value.shape[1 + len(self.axes) :])
            values[name] = value
        return values

    def get_step_values(self, draws: Draws) -> ParameterValues:
        """Return each parameter as (B, 1, U, ...), to broadcast over the steps."""
        return {name: value[:, None] for name, value in self.get_density_values(draws).items()}

    def get_path_values(self, draws: Draws, densities: Integers) -> ParameterValues:
        """Return each parameter as (B, T, ...), for the (B, T) indices `densities`."""
        draw_indices, values = np.arange(len(densities))[:, None], self.get_density_values(draws)
        return {name: value[draw_indices, densities] for name, value in values.items()}

    # PyTensor

    def get_batch_shape(self, n_states: int | None = None) -> tuple[int, ...]:
        """Return the batch shape of the PyMC distribution, where pairs of states are one axis."""
        n_own_states, *others = map(len, self.axes.values())
        if "to_state" in self.axes:
            n_own_states *= others.pop(0)
        return (n_states or n_own_states, *others)

    def get_tensors(
        self, tensors: Mapping[str, Tensor], n_states: int | None = None
    ) -> dict[str, "TensorVariable"]:
        """Return each parameter with the batch shape `get_batch_shape(n_states)`."""
        import pytensor.tensor as pt

        density_shape = tuple(map(len, self.axes.values()))
        batch_shape, values = self.get_batch_shape(n_states), {}
        for name in self.settings:
            value = tensors[self.prefix + name]
            core_shape = self.parameters[self.prefix + name].value.shape
            if name in self.shared:
                value = pt.broadcast_to(value, density_shape + core_shape)
            else:
                core_shape = core_shape[len(density_shape) :]
            if density_shape != batch_shape:
                by_state = value.reshape((-1, *batch_shape[1:], *core_shape))
                value = by_state[np.arange(batch_shape[0]) % self.get_batch_shape()[0]]
            values[name] = value
        return values

    # Updates

    def compute_density_terms(self, draws: Draws, statistics: DensityStatistics) -> Floats:
        return statistics.compute_expected_log_density(self.get_density_values(draws))

    def get_conjugate_update(
        self, name: str, draws: Draws, statistics: DensityStatistics
    ) -> LikelihoodStatistics | None:
        if not isinstance(statistics, MergeableStatistics):
            return None
        name = name.removeprefix(self.prefix)
        update = statistics.get_conjugate_update(name, self.get_density_values(draws))
        if update is None or (name not in self.shared and len(self.axes) == 1):
            return update

        def match_parameter_shape(natural: Floats) -> Floats:
            if natural.ndim == 0:  # the prior has only one natural parameter
                return natural
            if name in self.shared:
                return natural.sum(axis=1)
            return natural.reshape(len(natural), *map(len, self.axes.values()), *natural.shape[2:])

        a, b = match_parameter_shape(update.a), match_parameter_shape(update.b)
        return LikelihoodStatistics(update.conjugate, a, b)
