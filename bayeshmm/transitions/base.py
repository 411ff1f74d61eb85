"""The `Transition` interface, its optional extensions, and the records that they exchange.

B is the number of parameter draws, T of steps, S of sequences, K of declared states, N of trellis
states, M of distinct transition matrices, and E of weights in one of them (N * N if it is dense).
"""

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Self

import numpy as np

from bayeshmm.data import Sequences
from bayeshmm.parameters import (
    STATE_NODE,
    ArrayModule,
    AxisLabels,
    DependencyEdge,
    Draws,
    Prior,
    SufficientStatistics,
    Tensor,
    compute_weighted_log,
    sum_per_draw,
)
from bayeshmm.state_mapping import StateMapping
from bayeshmm.trellis.operators import TransitionOperator
from bayeshmm.types import Booleans, Floats, Integers

# The validated argument `initial`: None for the default, a keyword, a prior or a fixed vector.
type InitialSetting = str | Prior | Floats | None
# Parameter values by name: NumPy draws with a leading axis B, or PyTensor tensors without it.
type ParameterValues = Mapping[str, Tensor]


class StartConditions(NamedTuple):
    """How each sequence starts, which some transitions need to resolve their priors."""

    initial: InitialSetting = None
    is_silent: bool = False  # whether there is a transition into each first step

    @property
    def is_stationary(self) -> bool:
        """Whether the first state has the stationary distribution of the transition."""
        return isinstance(self.initial, str) and self.initial == "stationary"


class TransitionStructure(NamedTuple):
    """The properties of a resolved transition that do not depend on its free parameters."""

    support: Booleans  # (K, K): the transitions that can have positive probability
    prefers_em: bool = False  # whether the M step is cheaper than gradient-based optimization
    default_initial: str | Floats = "uniform"  # what `initial=None` stands for


class TransitionValues(NamedTuple):
    """The transition probabilities. With NumPy, `weights` has a leading axis B."""

    # (N, N); (M, N, N) with `matrix_index`; with `operator`, any shape that flattens to (E,).
    weights: Tensor
    operator: TransitionOperator | None = None  # how the weights define the matrix; None is dense
    matrix_index: Integers | None = None  # (T,): the matrix of the transition into each step
    entry_error: str | None = None  # as in `ChainArrays`


class TransitionSymmetries(NamedTuple):
    """The relabelings that can be applied to a transition by permuting its parameters' axes."""

    states: bool = False
    processes: bool = False


class ExpectedCounts(NamedTuple):
    """The sufficient statistics of a chain."""

    transitions: Floats  # (B, M, E): the expected number of uses of each weight
    initial: Floats  # (B, S, N): the state probabilities at the first step of each sequence
    data: Sequences  # the steps that were counted, with their covariates


def merge_counts(parts: Iterable[ExpectedCounts]) -> ExpectedCounts:
    """Sum the counts of a time-homogeneous chain over data partitions. The data is dropped."""
    pairs = [(part.transitions, part.initial.sum(axis=1, keepdims=True)) for part in parts]
    transitions, initial = (np.sum(arrays, axis=0) for arrays in zip(*pairs, strict=True))
    return ExpectedCounts(transitions, initial, Sequences.from_lengths(1))


class Transition(SufficientStatistics[ExpectedCounts]):
    """The distribution of the next state, given the earlier states.

    A subclass declares its parameters in `settings`, and implements `resolve_priors` and
    `compute_transition_values`. That suffices for simulation, decoding, NUTS, and maximum
    likelihood or MAP estimation. `ConjugateUpdates` adds Gibbs sampling.
    `tests/transitions/example_transition.py` is a complete example.

    Attributes
    ----------
    structure : TransitionStructure
        Set by `resolve_priors`.
    """

    structure: TransitionStructure

    @abstractmethod
    def resolve_priors(
        self, data: Sequences | None, states: AxisLabels, start: StartConditions
    ) -> Self:
        """Return a copy with `parameters` and `structure`, or raise for an invalid declaration."""

    @abstractmethod
    def compute_transition_values(
        self, parameters: ParameterValues, data: Sequences, xp: ArrayModule
    ) -> TransitionValues:
        """Return the transition probabilities. `xp` is `numpy` or `pytensor.tensor`.

        Only a `TimeVaryingTransition` may read `data`.
        """

    def get_state_mapping(self, states: AxisLabels) -> StateMapping:
        """Return the mapping from the trellis states of this transition to `states`."""
        return StateMapping(states)

    def get_symmetries(self) -> TransitionSymmetries:
        """Return the supported relabelings. By default, no state is ever relabeled."""
        return TransitionSymmetries()

    def compute_expected_log_density(self, draws: Draws, statistics: ExpectedCounts) -> Floats:
        weights = self.compute_transition_values(draws, statistics.data, np).weights
        weights = weights.reshape(len(weights), *statistics.transitions.shape[1:])
        return sum_per_draw(compute_weighted_log(statistics.transitions, weights))

    def get_dependencies(self) -> list[DependencyEdge]:
        """Return the edges into the hidden variables, for the influence diagram."""
        return [DependencyEdge(STATE_NODE, STATE_NODE, lag=1)]

    def format_lines(self) -> list[str]:
        """Return a line with the prior or the value of each resolved parameter."""
        return list(map(str, self.parameters.values()))


# Optional interfaces


class StationaryStart(Transition):
    """A time-homogeneous transition that supports `initial="stationary"`.

    The first states are then informative about its parameters, so its expected log density and
    its updates must include `ExpectedCounts.initial`.
    """

    @abstractmethod
    def compute_stationary_distribution(
        self, parameters: ParameterValues, xp: ArrayModule
    ) -> Tensor:
        """Return the (..., K) stationary distribution of the declared states."""


class CovariatePriors(Transition):
    """A transition whose priors cannot be resolved without covariate data."""

    @abstractmethod
    def resolve_structure(self, states: AxisLabels, start: StartConditions) -> Self:
        """Return a copy with `structure` only, which suffices to validate and print it."""


class EstimateWarnings(Transition):
    """A transition that checks its own parameter estimates."""

    @abstractmethod
    def get_warnings(self, point: Draws, states: AxisLabels) -> list[str]:
        """Return the warning messages for the single draw `point`."""
