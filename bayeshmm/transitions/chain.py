"""`LatentChain`: the hidden process of a model, made of a transition and an initial distribution.

The dimensions are named as in `base`.
"""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Self, cast

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bayeshmm.data import Sequences
from bayeshmm.parameters import (
    AxisLabels,
    CompositeStatistics,
    DependencyEdge,
    Draws,
    Parameters,
    SettingLike,
    fix_parameters,
    get_formulas,
    permute_processes,
)
from bayeshmm.regression import LinearPredictor
from bayeshmm.state_mapping import StateMapping
from bayeshmm.transitions.augmentation import ChainTensors, LagAugmentation
from bayeshmm.transitions.base import (
    CovariatePriors,
    EstimateWarnings,
    ExpectedCounts,
    ParameterValues,
    StartConditions,
    Transition,
)
from bayeshmm.transitions.initial import (
    INITIAL_NAME,
    InitialDistribution,
    StationaryInitial,
    build_initial_distribution,
    parse_initial,
)
from bayeshmm.transitions.processes import MultiProcessTransition
from bayeshmm.transitions.time_varying import TimeVaryingTransition
from bayeshmm.trellis.batch import ChainArrays
from bayeshmm.types import Booleans, Floats, Integers

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable


def set_sequence_key(data: Sequences, key: Hashable) -> Sequences:
    """Return `data` with `key` as the name under which formulas refer to its sequences."""
    if data.key_name == key:
        return data
    return data.get_cached(key, lambda: replace(data, key_name=key))


class LatentChain(CompositeStatistics[ExpectedCounts]):
    """A transition and an initial distribution over `states`, converted to trellis inputs.

    Parameters
    ----------
    states : tuple
        The names of the K declared states.
    transition : Transition
    initial : optional
        The argument `initial` of `HMM`.
    has_silent_start : bool
        Whether the initial distribution applies one step before the first observation.
    n_lags : int
        The number of previous states that the emission depends on.
    sequence_key : hashable
        The name under which formulas refer to the sequence of a step.
    """

    def __init__(
        self,
        states: AxisLabels,
        transition: Transition,
        initial: SettingLike = None,
        *,
        has_silent_start: bool = False,
        n_lags: int = 0,
        sequence_key: Hashable = "sequence",
    ) -> None:
        self.states, self.sequence_key = states, sequence_key
        self.children = (transition, build_initial_distribution(parse_initial(initial)))
        self.has_silent_start, self.n_lags = has_silent_start, n_lags
        self.is_time_varying = isinstance(transition, TimeVaryingTransition)

    def _replace(self, **attributes: object) -> Self:
        result = super()._replace(**attributes)
        result.__dict__.pop("augmentation", None)
        return result

    @property
    def transition(self) -> Transition:
        """The distribution of each later state."""
        return cast(Transition, self.children[0])

    @property
    def initial(self) -> InitialDistribution:
        """The distribution of the first state."""
        return cast(InitialDistribution, self.children[1])

    @cached_property
    def augmentation(self) -> LagAugmentation:
        """The conversion from the transition's trellis states to those of the model."""
        return self._build_augmentation(self.transition.get_state_mapping(self.states))

    def _build_augmentation(self, mapping: StateMapping) -> LagAugmentation:
        return LagAugmentation(mapping, self.n_lags, self.has_silent_start)

    # Declaration

    @property
    def _start(self) -> StartConditions:
        return StartConditions(self.initial.declaration, self.has_silent_start)

    def resolve_priors(self, data: Sequences | None) -> Self:
        """Return a copy with `parameters`: the transition's, then the initial distribution's."""
        data = data and set_sequence_key(data, self.sequence_key)
        transition = self.transition.resolve_priors(data, self.states, self._start)
        return self._resolve_initial(data, transition)

    def _resolve_initial(self, data: Sequences | None, transition: Transition) -> Self:
        """Return a copy with the resolved `transition` and an initial distribution to match."""
        mapping = transition.get_state_mapping(self.states)
        default = transition.structure.default_initial
        axes = mapping.extra_axes | {"state": self.states}
        initial = build_initial_distribution(self.initial.declaration, default)
        initial = initial.resolve_priors(data, axes, transition)
        parameters = Parameters.from_parameters(
            *transition.parameters.values(), *initial.parameters.values()
        )
        resolved = self._replace(children=(transition, initial), parameters=parameters)
        resolved.augmentation = self._build_augmentation(mapping)
        return resolved

    def _resolve_transition_without_data(self) -> Transition:
        if isinstance(self.transition, CovariatePriors):
            return self.transition.resolve_structure(self.states, self._start)
        return self.transition.resolve_priors(None, self.states, self._start)

    def validate_declaration(self) -> None:
        """Raise the errors that `resolve_priors` would raise for any data."""
        transition = self._resolve_transition_without_data()
        default = transition.structure.default_initial
        if self.initial.declaration is None and isinstance(default, str) and default == "uniform":
            # A uniform start is valid for any transition, so only the trellis size is checked.
            self._build_augmentation(transition.get_state_mapping(self.states))
        else:
            self._resolve_initial(None, transition)

    def fix_parameters(self, values: Mapping[str, ArrayLike]) -> Self:
        """Return an unresolved copy with the parameters in `values` fixed.

        A value for the initial distribution may also be a keyword or a prior.
        """
        initial = self.initial
        if INITIAL_NAME in values:
            initial = build_initial_distribution(parse_initial(values[INITIAL_NAME]))
        return self._replace(children=(fix_parameters(self.transition, values), initial))

    def format_lines(self) -> list[str]:
        """Return a line with the prior or the value of each parameter."""
        resolved = self._resolve_initial(None, self._resolve_transition_without_data())
        return [*resolved.transition.format_lines(), *resolved.initial.format_lines()]

    def get_dependencies(self) -> list[DependencyEdge]:
        """Return the edges into the hidden variables."""
        return self.transition.get_dependencies()

    # Properties of the resolved chain

    @property
    def support(self) -> Booleans:
        """The (K, K) mask of the transitions that can have positive probability."""
        return self.transition.structure.support

    @property
    def is_left_to_right(self) -> bool:
        """Whether no transition leads to a state of lower index."""
        return not np.tril(self.support, -1).any()

    @property
    def prefers_em(self) -> bool:
        """Whether the M step is cheap."""
        return self.transition.structure.prefers_em

    @property
    def can_start_anywhere(self) -> bool:
        """Whether every state has positive initial probability."""
        return all(parameter.value.all() for parameter in self.initial.parameters.values())

    @property
    def _predictors(self) -> list[LinearPredictor]:
        return [formula for formula in get_formulas(self) if isinstance(formula, LinearPredictor)]

    @property
    def groupings(self) -> tuple[Hashable, ...]:
        """The covariate columns that define groups with random effects."""
        return tuple(name for predictor in self._predictors for name in predictor.formula.groupings)

    @property
    def reference_covariates(self) -> dict[Hashable, Floats | pd.Categorical]:
        """The values of each covariate in the data that the priors were resolved on."""
        references = (p.design.reference or {} for p in self._predictors if p.design)
        return {name: values for reference in references for name, values in reference.items()}

    def get_warnings(self, point: Draws) -> list[str]:
        """Return the transition's warning messages for the single draw `point`."""
        if isinstance(self.transition, EstimateWarnings):
            return self.transition.get_warnings(point, self.states)
        return []

    # Evaluation

    def _build_base_arrays(self, draws: Draws, data: Sequences) -> ChainArrays:
        """Return the chain on the transition's own trellis states."""
        data = set_sequence_key(data, self.sequence_key)
        values = self.transition.compute_transition_values(draws, data, np)
        initial = self.initial.compute_probabilities(draws, data, values, np)
        initial = np.ascontiguousarray(self.augmentation.base_mapping.expand_initial(initial))
        weights = np.ascontiguousarray(values.weights)
        n_matrices = 1 if values.matrix_index is None else weights.shape[1]
        chain = ChainArrays(
            initial[:, None] if initial.ndim == 2 else initial,
            weights.reshape(len(weights), n_matrices, -1),
            data.bounds,
            entry_error=values.entry_error,
        )
        if values.matrix_index is not None:
            chain.index = values.matrix_index
        if values.operator is not None:
            chain.operator = values.operator
        return chain

    def build_chain_arrays(self, draws: Draws, data: Sequences) -> ChainArrays:
        """Return the trellis inputs of the chain over the steps of `data`."""
        return self.augmentation.augment_arrays(self._build_base_arrays(draws, data))

    def build_tensors(
        self, tensors: ParameterValues, data: Sequences, lengths: TensorVariable
    ) -> ChainTensors:
        """Return the graph of `build_chain_arrays`, in the current PyMC model."""
        import pymc as pm
        import pytensor.tensor as pt

        data = set_sequence_key(data, self.sequence_key)
        values = self.transition.compute_transition_values(tensors, data, pt)
        weights, index = values.weights, values.matrix_index
        if index is not None and not np.array_equal(index, np.arange(len(index))):
            weights = weights[pm.Data("transition_index", index)]
        if values.operator is not None:
            # The Op needs a static number of weights.
            example = self._build_base_arrays(self.parameters.get_initial_values(), data)
            weights = weights.reshape(example.weights.shape[-1:])
        is_solved = isinstance(self.initial, StationaryInitial) and not self.initial.is_fixed
        if is_solved and values.operator is None:
            # `HiddenMarkov` solves for it, so that it follows `pm.set_data` of the lengths.
            initial: TensorVariable | str = "stationary"
        else:
            probabilities = self.initial.compute_probabilities(tensors, data, values, pt)
            initial = self.augmentation.base_mapping.expand_initial(probabilities, pt)
        chain = ChainTensors(initial, weights, values.operator)
        return self.augmentation.augment_tensors(chain, lengths)

    # Updates

    def compute_statistics(
        self,
        draws: Draws,
        data: Sequences,
        occupancy: Floats,
        counts: Floats,
        rng: np.random.Generator | None = None,
    ) -> ExpectedCounts:
        """Return the statistics for (B, T, N) state probabilities and (B, M, E) trellis counts.

        The state before a silent start is sampled with `rng`, or averaged over if that is None.
        """
        data = set_sequence_key(data, self.sequence_key)
        statistics = ExpectedCounts(counts, occupancy.take(data.bounds[:-1], axis=1), data)
        if self.augmentation.is_identity:
            return statistics
        return self.augmentation.reduce_counts(
            self._build_base_arrays(draws, data), statistics, rng
        )

    def split_statistics(
        self, statistics: ExpectedCounts, rng: np.random.Generator | None = None
    ) -> tuple[ExpectedCounts, ExpectedCounts]:
        initial = self.augmentation.base_mapping.sum_by_state(statistics.initial)
        return statistics, ExpectedCounts(statistics.transitions, initial, statistics.data)

    def permute_states(self, draws: Draws, processes: Integers, states: Integers) -> Draws:
        """Relabel the chain's parameters, with the arguments of `Model.permute_states`."""
        if not isinstance(self.transition, MultiProcessTransition):
            return self.parameters.permute_states(draws, states[:, 0])
        initial = {
            name: permute_processes(draws[name], processes, states)
            for name in self.initial.parameters
        }
        return self.transition.permute_states(draws, processes, states) | initial
