"""The `Emission` interface, its optional extensions, and the values that they exchange.

Shapes in this package use B for the number of parameter draws, T for time steps, K for states and
C for data columns. U is the number of densities of a family: K, or more inside a wrapper such as a
mixture, which has one density for each state and component.
"""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple, Self

import numpy as np

from bayeshmm.data import Sequences
from bayeshmm.data.presample import PresampleValues
from bayeshmm.parameters import Axes, Component, CompositeStatistics, Draws, Parameters, Tensor
from bayeshmm.types import Booleans, Floats, Integers

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable

# The result of a PyMC `.dist()` call.
type Distribution = TensorVariable
# P(Y < y) and P(Y <= y). For a continuous distribution, both are the same array.
type CdfPair = tuple[Floats, Floats]
# The start of each sequence, the first modeled step of the data, or the end of each sequence.
type PresamplePosition = Literal["start", "first", "last"]


@dataclass(eq=False)
class EncodedData:
    """Validated observations. Subclasses add arrays that do not depend on the parameters."""

    values: Floats  # (T, C), NaN where missing; a symbol is its index in the alphabet
    trials: Floats | None = field(default=None, kw_only=True)  # (T,), for a `TrialFamily`

    @cached_property
    def observed_mask(self) -> Booleans:
        """(T,): whether each step contributes to the likelihood."""
        missing = np.isnan(self.values)
        return ~(missing[:, 0] if missing.shape[1] == 1 else np.asarray(missing.all(axis=1)))

    @property
    def modeled_values(self) -> Floats:
        """`values`, with NaN for those on which the likelihood only conditions."""
        return self.values

    def get_presample(self, position: PresamplePosition) -> dict[str, PresampleValues]:
        """Return the values before `position` for each autoregressive variable, by prefix."""
        return {}


@dataclass(frozen=True)
class ObservedVariable:
    """The name, columns and labels of one observed quantity in results."""

    name: str
    columns: slice  # of `EncodedData.values`
    kind: Literal["continuous", "count", "symbol"]
    symbols: tuple[Hashable, ...] = ()
    # For a vector: the name of its dimension, and the labels along it.
    axis: tuple[str, tuple[Hashable, ...]] | None = None
    circular: bool = False  # whether it is an angle in radians


class Description(NamedTuple):
    """The printed form of one observed variable: `variable | state ~ distribution(arguments)`."""

    variable: str
    distribution: str
    arguments: list[str]
    parameter_lines: list[str]  # the prior or fixed value of each parameter

    def format_distribution(self) -> str:
        """Return the text `distribution(arguments)`."""
        return f"{self.distribution}({', '.join(self.arguments)})"

    def wrap_distribution(self, name: str, arguments: list[str], lines: list[str]) -> Description:
        """Return the description of a wrapper `name`, which adds `arguments` and `lines`."""
        arguments = [self.format_distribution(), *arguments]
        return Description(self.variable, name, arguments, self.parameter_lines + lines)


class Emission[D: EncodedData](Component):
    """The distribution of one step's observation in each state. D is its type of encoded data.

    Naming, fixing and updating its parameters is the work of the generic functions in
    `bayeshmm.parameters`. Only `describe_variables` and `resolve_priors` may be called before the
    priors are resolved.
    """

    @property
    @abstractmethod
    def variables(self) -> list[ObservedVariable]:
        """The observed variables, in the order of their columns."""

    @abstractmethod
    def describe_variables(self, prefix: str = "") -> list[Description]:
        """Return the printed form of each observed variable."""

    @abstractmethod
    def resolve_priors(self, data: Sequences | None, axes: Axes, prefix: str = "") -> Self:
        """Return a copy with `parameters`, whose default priors and alphabet come from `data`.

        `axes` index the densities, and `prefix` precedes every parameter and dimension name.
        Without data, every parameter with a data-dependent default needs a value or a prior.
        """

    @abstractmethod
    def encode_data(self, data: Sequences) -> D:
        """Validate `data` against the support, and convert it to arrays."""

    @abstractmethod
    def compute_log_density(self, draws: Draws, encoded: D) -> Floats:
        """Return a new contiguous (B, T, K) array, in which a missing value contributes 0."""

    @abstractmethod
    def compute_cdf(self, draws: Draws, encoded: D) -> CdfPair:
        """Return P(Y < y | state) and P(Y <= y | state), each (B, T, K, C) and NaN where missing.

        These are marginal for a vector, and follow the order of the alphabet for symbols.
        """

    @abstractmethod
    def sample_observations(
        self, draws: Draws, states: Integers, data: Sequences, rng: np.random.Generator
    ) -> Floats:
        """Return (B, T, C) encoded values for (B, T) `states`, with the covariates of `data`."""

    @abstractmethod
    def build_distribution(
        self, tensors: Mapping[str, Tensor], data: Sequences, n_states: int | None = None
    ) -> list[Distribution]:
        """Return a PyMC distribution for each variable, whose last batch axis is the state.

        With `n_states`, the states are repeated cyclically until there are that many.
        """

    @abstractmethod
    def compute_statistics(self, draws: Draws, encoded: D, weights: Floats) -> object:
        """Return the statistics for a parameter update, given (B, T, K) state probabilities."""

    @abstractmethod
    def compute_features(self, encoded: D) -> Floats:
        """Return (T, F) features, NaN where missing, whose clusters initialize the states."""

    @abstractmethod
    def find_degenerate_draws(self, draws: Draws, encoded: D) -> Booleans:
        """Return (B,): whether a density has collapsed, so that the likelihood is unbounded."""


@dataclass(eq=False)
class LatentStatistics:
    """Statistics that depend on latent variables besides the state, such as a mixture component."""

    # Returns each child's statistics, with those variables sampled or, given None, averaged out.
    compute_split: Callable[[np.random.Generator | None], Sequence[object]]

    @cached_property
    def expected(self) -> Sequence[object]:
        """The expected statistics of each child."""
        return self.compute_split(None)


type ChildStatistics = Sequence[object] | LatentStatistics


class CompositeEmission[D: EncodedData](Emission[D], CompositeStatistics[ChildStatistics]):
    """An emission whose children hold the parameters, and are each updated separately."""

    @abstractmethod
    def compute_statistics(self, draws: Draws, encoded: D, weights: Floats) -> ChildStatistics:
        """Return the statistics of each child, given (B, T, K) state probabilities."""

    def split_statistics(
        self, statistics: ChildStatistics, rng: np.random.Generator | None = None
    ) -> Sequence[object]:
        if not isinstance(statistics, LatentStatistics):
            return statistics
        return statistics.expected if rng is None else statistics.compute_split(rng)

    def _replace_children(self, *children: Component, **attributes: object) -> Self:
        """Return a copy with resolved `children`, whose parameters become its own."""
        inherited = (parameter for child in children for parameter in child.parameters.values())
        parameters = Parameters.from_parameters(*inherited)
        return self._replace(children=children, parameters=parameters, **attributes)


class Lags(NamedTuple):
    """How far back the density of one step depends on the past."""

    value_lags: int = 0  # the number of earlier observations
    # The number p of earlier states. The emission then has K^(p + 1) states: the histories of
    # p + 1 states, numbered as base-K digits with the oldest first.
    state_lags: int = 0
    needs_silent_start: bool = False  # whether the first step has a previous state too


class HistoryDependent(Component):
    """An emission that depends on earlier observations or states."""

    @property
    @abstractmethod
    def lags(self) -> Lags:
        """Its own lags. `get_lags` combines them with those of its children."""
