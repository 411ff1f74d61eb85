"""Families that depend on their last p values: encoding the lags, and simulating recursively.

S is the number of sequences.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from bayeshmm.data import Sequences
from bayeshmm.data.presample import PresampleValues
from bayeshmm.emissions.family import Family
from bayeshmm.emissions.family_emission import ClosedFormEmission
from bayeshmm.emissions.interface import EncodedData, HistoryDependent, Lags, PresamplePosition
from bayeshmm.parameters import Axes, Draws, NutsSettings, NutsTuning
from bayeshmm.types import Booleans, Floats, Integers
from bayeshmm.validation import check_memory, validate_choice, validate_count

_MAX_ORDER = 200
# Without presample values, a simulation first runs this many steps in its initial state.
_BURN_IN_STEPS = 200
# Lags can explain persistence without the states. On short data the posterior therefore includes
# nearly empty states, whose parameters have far wider scales. Long NUTS steps diverge there, and
# mixing is slow.
_MAX_SHORT_STEPS = 500
_SHORT_DATA_SETTINGS = NutsSettings(target_accept=0.98, thinning=3)


class LaggedFamily(Family):
    """A family whose density at a step depends on the previous `order` values."""

    order: int
    gaps: str  # the treatment of missing values: "raise" or "restart"

    def _set_lag_options(self, order: int, gaps: str) -> None:
        self.order, self.gaps = validate_count("order", order), gaps
        if self.order > _MAX_ORDER:
            raise ValueError(f"order must be at most {_MAX_ORDER}, got {order}")
        validate_choice("gaps", gaps, ("raise", "restart"))

    def get_options(self) -> dict[str, object]:
        gaps = {} if self.gaps == "raise" else {"gaps": self.gaps}
        return {"order": self.order, **super().get_options(), **gaps}


@dataclass(eq=False)
class LaggedData(EncodedData):
    """Values with their lags. A value without complete lags is conditioned on, and not modeled."""

    lags: Floats  # (T, p, C), the latest first; 0 at a step that is not modeled
    modeled_mask: Booleans
    prefix: str
    presample: dict[PresamplePosition, PresampleValues]

    @cached_property
    def observed_mask(self) -> Booleans:
        return self.modeled_mask

    @property
    def modeled_values(self) -> Floats:
        return np.where(self.modeled_mask[:, None], self.values, np.nan)

    def get_presample(self, position: PresamplePosition) -> dict[str, PresampleValues]:
        return {self.prefix: self.presample[position]}


def _prepend_presample(
    values: Floats, presample: Floats, bounds: Integers
) -> tuple[Floats, Integers]:
    """Return (..., T + S p, C): each sequence after its `presample`, and each step's row."""
    n_sequences, order, n_columns = presample.shape[-3:]
    rows = np.arange(bounds[-1]) + order * np.repeat(np.arange(n_sequences) + 1, np.diff(bounds))
    series = np.empty((*presample.shape[:-3], bounds[-1] + n_sequences * order, n_columns))
    series[..., rows, :] = values
    series[..., rows[bounds[:-1], None] + np.arange(-order, 0), :] = presample
    return series, rows


class LaggedEmission[D: LaggedData](ClosedFormEmission[D], HistoryDependent, NutsTuning):
    """The emission of a `LaggedFamily`."""

    family: LaggedFamily

    @abstractmethod
    def _fill_series(
        self,
        draws: Draws,
        states: Integers,
        rows: Integers,
        series: Floats,
        rng: np.random.Generator,
    ) -> None:
        """Sample in order each of the `rows` of (B, N, C) `series` that is NaN, in its state."""

    @abstractmethod
    def _sample_presample(self, draws: Draws, states: Integers, rng: np.random.Generator) -> Floats:
        """Return (B, S, p, C) values from the stationary distributions of the (B, S) `states`."""

    @property
    def lags(self) -> Lags:
        return Lags(value_lags=self.family.order)

    def get_nuts_settings(self, n_steps: int) -> NutsSettings:
        return _SHORT_DATA_SETTINGS if n_steps <= _MAX_SHORT_STEPS else NutsSettings()

    @property
    def _data_name(self) -> str:
        return self.block.prefix[:-1] or "the data"

    def resolve_priors(self, data: Sequences | None, axes: Axes, prefix: str = "") -> Self:
        resolved, order = super().resolve_priors(data, axes, prefix), self.family.order
        if data is None or not resolved.parameters.free:
            return resolved
        if not resolved.encode_data(data).modeled_mask.any():
            raise ValueError(
                f"{type(self.family).__name__} of order {order} needs {order + 1} observed values "
                f"in a row, and no sequence of {resolved._data_name} has as many"
            )
        return resolved

    # Data

    def _encode_lags(self, data: Sequences, data_class: Callable[..., D]) -> D:
        """Return the values and lags of `data` as `data_class`, which takes `LaggedData` fields."""
        values, order, bounds = self.family.read_values(data), self.family.order, data.bounds
        check_memory("the lagged values", 3 * order * values.size, "use a lower order")
        unknown = np.full((data.n_sequences, order, values.shape[1]), np.nan)
        presample = data.presample.get(self.block.prefix) or PresampleValues(
            unknown, np.zeros(len(unknown), dtype=np.bool_)
        )
        series, rows = _prepend_presample(values, presample.values, bounds)
        is_complete = ~np.isnan(series).any(axis=1)
        n_complete = np.concatenate([[0], np.cumsum(is_complete)])  # before each row
        first_rows, end_rows = rows[bounds[:-1]], rows[bounds[1:] - 1] + 1
        if self.family.gaps == "raise":
            n_before = np.repeat(n_complete[first_rows] - presample.has_started, data.lengths)
            follows_missing = (n_complete[rows] > n_before) & ~is_complete[rows - 1]
            self._check_missing_values(data, values, is_complete[rows], follows_missing)
        is_modeled = n_complete[rows + 1] - n_complete[rows - order] > order
        lags = series[rows[:, None] - np.arange(1, order + 1)]
        lags[~is_modeled] = 0.0
        conditioning = np.where((is_complete[rows] & ~is_modeled)[:, None], values, np.nan)
        first_lags = lags[[is_modeled.argmax()], ::-1] if is_modeled.any() else unknown[:1]
        has_started = presample.has_started | (n_complete[end_rows] > n_complete[first_rows])
        by_position = {
            "start": PresampleValues(presample.values, presample.has_started, conditioning, lags),
            "first": PresampleValues(first_lags, np.ones(1, dtype=np.bool_)),
            "last": PresampleValues(series[end_rows[:, None] + np.arange(-order, 0)], has_started),
        }
        return data_class(values, lags, is_modeled, self.block.prefix, by_position)

    def _check_missing_values(
        self, data: Sequences, values: Floats, is_complete: Booleans, follows_missing: Booleans
    ) -> None:
        is_partial = ~is_complete & ~np.isnan(values).all(axis=1)
        if len(invalid := np.flatnonzero(is_partial | (is_complete & follows_missing))):
            problem = "is partly missing" if is_partial[invalid[0]] else "follows a missing value"
            raise ValueError(
                f"{self._data_name} at {data.describe_step(invalid[0])} {problem}, and "
                f"{type(self.family).__name__} cannot marginalize a value that later steps depend "
                f'on. gaps="restart" conditions on the {self.family.order} values after it instead'
            )

    def _get_graph_lags(self, data: Sequences) -> Floats:
        """Return the (T, p, C) lags that encoding has attached to `data`."""
        lags = data.presample[self.block.prefix].lags
        assert lags is not None
        return lags

    # Simulation

    def sample_observations(
        self, draws: Draws, states: Integers, data: Sequences, rng: np.random.Generator
    ) -> Floats:
        presample, conditioning = data.presample.get(self.block.prefix), np.array(np.nan)
        if presample is None:
            before = self._sample_presample(draws, states[:, data.bounds[:-1]], rng)
        else:
            shape = (len(states), data.n_sequences, *presample.values.shape[1:])
            before = np.broadcast_to(presample.values, shape)
            if presample.conditioning_values is None:
                self._check_presample(data, before[0])
            else:
                conditioning = presample.conditioning_values
        series, rows = _prepend_presample(conditioning, before, data.bounds)
        self._fill_series(draws, states, rows, series, rng)
        return series[:, rows]

    def _check_presample(self, data: Sequences, presample: Floats) -> None:
        if len(incomplete := np.flatnonzero(np.isnan(presample).any(axis=(1, 2)))):
            raise ValueError(
                f"{type(self.family).__name__} needs the last {self.family.order} values of "
                f"{self._data_name} to continue from, and some are missing in sequence "
                f"{data.names.tolist()[incomplete[0]]!r}; remove its missing end, and forecast "
                "that many steps more"
            )

    def _run_burn_in(
        self, draws: Draws, states: Integers, start: np.ndarray, rng: np.random.Generator
    ) -> Floats:
        """Return the last (B, S, p, C) values of a run in each of the `states`, from `start`."""
        n_columns, order = start.shape[-1], self.family.order
        before = np.broadcast_to(start, (*states.shape, order, n_columns))
        bounds = _BURN_IN_STEPS * np.arange(states.shape[1] + 1)
        series, rows = _prepend_presample(np.array(np.nan), before, bounds)
        self._fill_series(draws, np.repeat(states, _BURN_IN_STEPS, axis=1), rows, series, rng)
        return series.reshape(*states.shape, -1, n_columns)[:, :, -order:]
