"""The emission of an observed Markov chain, in which each state emits its own symbol."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from bayeshmm.data import Sequences
from bayeshmm.emissions.interface import (
    CdfPair,
    Description,
    Distribution,
    Emission,
    EncodedData,
    ObservedVariable,
)
from bayeshmm.parameters import Axes, Draws, Tensor, count_draws
from bayeshmm.trellis.batch import log
from bayeshmm.types import Booleans, Floats, Integers

# State indices, with -1 where missing.
type StateCodes = NDArray[np.int16]

# A long sequence nearly always visits all its states within this many steps.
_PREFIX_LENGTH = 2**16


class ObservedStates(EncodedData):
    """The (T,) `codes` of a chain. They are converted to floats only on demand."""

    def __init__(self, codes: StateCodes) -> None:
        self.codes = codes

    @cached_property
    def values(self) -> Floats:  # type: ignore[override]
        return np.where(self.observed_mask, self.codes, np.nan)[:, None]

    @cached_property
    def observed_mask(self) -> Booleans:
        return self.codes >= 0


def copy_compactly(data: Sequences) -> Sequences:
    """Return a copy in which small integers are int16, since copying dominates a fit's time."""
    column = data.get_column(0)
    if len(data.columns) > 1 or not isinstance(column, np.ndarray) or column.dtype.kind not in "iu":
        return data.copy()
    # No bit above the fifteenth is set only if every value is from 0 to 32,767.
    if int(np.bitwise_or.reduce(column)) >> 15:
        return data.copy()
    return replace(replace(data, cells=()).copy(), cells=(column.astype(np.int16),))


def encode_states(
    data: Sequences, states: tuple[Hashable, ...] | None
) -> tuple[StateCodes, tuple[Hashable, ...]]:
    """Return `Sequences.encode_symbols` as int16, without copying integers that are codes."""
    column = data.get_column(0)
    if isinstance(column, np.ndarray) and column.dtype == np.int16 and data.rows is None:
        indices = tuple(range(int(column.max()) + 1))
        if len(data.columns) == 1 and column.min() >= 0:
            prefix = column[:_PREFIX_LENGTH]
            if states is None and np.bincount(prefix, minlength=len(indices)).all():
                states = indices
            if states is not None and states[: len(indices)] == indices:
                return np.ascontiguousarray(column), states
    codes, states = data.encode_symbols(states, declared_by="states=")
    return codes.astype(np.int16), states


class IdentityEmission(Emission[ObservedStates]):
    """The observation is the state. There are no parameters."""

    # Those of the data, which renaming the states leaves unchanged.
    symbols: tuple[Hashable, ...] = ()
    name = "y"

    def __repr__(self) -> str:
        return "Identity()"

    @property
    def variables(self) -> list[ObservedVariable]:
        return [ObservedVariable(self.name, slice(0, 1), "symbol", self.symbols)]

    def describe_variables(self, prefix: str = "") -> list[Description]:
        return []

    def resolve_priors(self, data: Sequences | None, axes: Axes, prefix: str = "") -> Self:
        return self._replace(symbols=axes["state"])

    def encode_data(self, data: Sequences) -> ObservedStates:
        return ObservedStates(encode_states(data, self.symbols)[0])

    def compute_log_density(self, draws: Draws, encoded: ObservedStates) -> Floats:
        n_states = len(self.symbols)
        by_code = log(np.vstack([np.eye(n_states), np.ones(n_states)]))
        return by_code.take(np.tile(encoded.codes, (count_draws(draws), 1)), axis=0)

    def compute_cdf(self, draws: Draws, encoded: ObservedStates) -> CdfPair:
        offsets = (encoded.values - np.arange(len(self.symbols)))[None, ..., None]
        lower, upper = (np.heaviside(offsets, x).repeat(count_draws(draws), 0) for x in (0, 1))
        return lower, upper

    def sample_observations(
        self, draws: Draws, states: Integers, data: Sequences, rng: np.random.Generator
    ) -> Floats:
        return states[..., None].astype(np.float64)

    def build_distribution(
        self, tensors: Mapping[str, Tensor], data: Sequences, n_states: int | None = None
    ) -> list[Distribution]:
        import pymc as pm

        return [pm.Categorical.dist(np.eye(len(self.symbols)))]

    def compute_statistics(self, draws: Draws, encoded: ObservedStates, weights: Floats) -> None:
        return None

    def compute_features(self, encoded: ObservedStates) -> Floats:
        return encoded.values

    def find_degenerate_draws(self, draws: Draws, encoded: ObservedStates) -> Booleans:
        return np.zeros(count_draws(draws), dtype=np.bool_)
