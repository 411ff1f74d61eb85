"""Families for symbols from a finite alphabet, which may depend on the previous symbols.

A *code* indexes one density's flattened probabilities: the symbol, after any previous symbols as
more significant digits. It is -1 at a step that is not modeled.
"""

import math
from collections.abc import Hashable, Iterable, Mapping
from copy import replace
from dataclasses import dataclass
from functools import cached_property, partial
from typing import ClassVar, Self

import numpy as np
from numba import types

from bayeshmm.data import Sequences
from bayeshmm.emissions import kernels
from bayeshmm.emissions.default_priors import DIRICHLET_DEFAULT, build_simplex_prior
from bayeshmm.emissions.family import (
    DefaultPriors,
    Family,
    SharedNames,
    get_setting_shape,
    select_response,
)
from bayeshmm.emissions.family_emission import ClosedFormEmission, create_family_emission
from bayeshmm.emissions.interface import CdfPair, Distribution, EncodedData, ObservedVariable
from bayeshmm.emissions.lags import LaggedData, LaggedEmission, LaggedFamily
from bayeshmm.emissions.parameter_block import CategoryCounts, ParameterBlock, ParameterValues
from bayeshmm.parameters import (
    Axes,
    Draws,
    SettingLike,
    Tensor,
    cache_per_draws,
    get_dimension_labels,
)
from bayeshmm.trellis.batch import log
from bayeshmm.trellis.compiling import Kernel, input_array, kernel, output_array
from bayeshmm.types import Floats, Integers
from bayeshmm.validation import validate_labels

# Only this many of the most frequent codes are features for initialization.
_MAX_FEATURE_CODES = 64
# The limits of `CategoricalAR`: the size of `p`, and its number of lag dimensions.
_MAX_ENTRIES, _MAX_ORDER = 2**22, 20


class Categorical(Family):
    """Symbols from a finite alphabet, with probabilities `p` in each state.

    Parameters
    ----------
    p : PyMC distribution, array_like or str, optional
        The prior, fixed value or formula of the probabilities, of shape (state, symbol). The
        default prior is Dirichlet with concentration 1.1.
    symbols : sequence, optional
        The alphabet, in the order of the columns of `p`. By default it is the symbols of the data,
        sorted or in the order of an ordered categorical. If `p` has more columns than that, it is
        the labels of `p`, or else 0, 1, 2, ...
    shared : "p", optional
        Ties the probabilities across states.
    """

    domains: ClassVar = {"p": "simplex"}
    support = "count"
    default_descriptions: ClassVar = {"p": DIRICHLET_DEFAULT}
    _allows_zero_mass = False

    def __init__(
        self,
        p: SettingLike = None,
        symbols: Iterable[Hashable] | None = None,
        *,
        shared: SharedNames = (),
    ) -> None:
        super().__init__(p=p, shared=shared)
        self.symbols = None if symbols is None else validate_labels("symbols", symbols)

    def dist(self, p: Tensor) -> Distribution:
        import pymc as pm

        return pm.Categorical.dist(p)

    def default_priors(self, y: Floats) -> DefaultPriors:
        return {"p": build_simplex_prior(len(_get_alphabet(self)))}

    def sample_values(self, rng: np.random.Generator, p: Floats) -> Integers:
        return rng.multinomial(1, p).argmax(axis=-1)

    def cumulative(self, y: Floats, p: Floats) -> Floats:
        return np.minimum((p * (np.arange(p.shape[-1]) <= y[..., None])).sum(axis=-1), 1.0)

    def get_options(self) -> dict[str, object]:
        return super().get_options() | ({"symbols": self.symbols} if self.symbols else {})

    def get_core_axes(self, name: str) -> Axes:
        return {"symbol": _get_alphabet(self)}

    def adapt_to_data(self, data: Sequences | None, prefix: str = "") -> Self:
        family = super().adapt_to_data(data, prefix)
        if self.symbols is not None:
            return family
        return family._replace(symbols=family._infer_alphabet(data, prefix))

    def _infer_alphabet(self, data: Sequences | None, prefix: str) -> tuple[Hashable, ...]:
        setting = self.settings["p"]
        if setting is None and data is None:
            raise ValueError("p needs a value or a prior, or data to read the alphabet from")
        observed = () if data is None else select_response(self, data).infer_alphabet("symbols=")
        if setting is None:
            return observed
        labels = get_dimension_labels(setting, f"{prefix}symbol")
        if labels and set(observed) < set(labels):
            return labels
        shape = get_setting_shape(setting)
        indices = tuple(range(shape[-1] if shape else 0))
        if len(observed) == len(indices):
            return observed
        if not set(observed) <= set(indices):
            raise ValueError(
                f"p is for {len(indices)} symbols, but the data has {len(observed)}: "
                f"{list(observed)!r:.100}; name them in order with symbols="
            )
        return indices

    def read_values(self, data: Sequences) -> Floats:
        return _encode_symbols(self, data).values


class CategoricalAR(LaggedFamily, Categorical):
    """In each state, a Markov chain of symbols, conditional on each sequence's first `order`.

    Parameters
    ----------
    order : int, default 1
        The number of previous symbols on which a symbol depends.
    p : PyMC distribution or array_like, optional
        The prior or the fixed value of the probabilities, of shape (state, ..., symbol_2,
        symbol_1, symbol), where `symbol_1` is the symbol one step earlier. The default prior is
        Dirichlet with concentration 1.1.
    symbols : sequence, optional
        The alphabet, as for `Categorical`.
    shared : "p", optional
        Ties the probabilities across states.
    gaps : {"raise", "restart"}, default "raise"
        The treatment of missing values, as for `AR`.
    """

    def __init__(
        self,
        order: int = 1,
        p: SettingLike = None,
        symbols: Iterable[Hashable] | None = None,
        *,
        shared: SharedNames = (),
        gaps: str = "raise",
    ) -> None:
        self._set_lag_options(order, gaps)
        Categorical.__init__(self, p, symbols, shared=shared)

    def get_core_axes(self, name: str) -> Axes:
        dims = (f"symbol_{lag}" for lag in range(self.order, 0, -1))
        return dict.fromkeys((*dims, "symbol"), _get_alphabet(self))


def _get_alphabet(family: Family) -> tuple[Hashable, ...]:
    assert isinstance(family, Categorical)
    assert family.symbols is not None  # set by `adapt_to_data`
    return family.symbols


@dataclass(eq=False)
class _SymbolData(EncodedData):
    codes: Integers  # (T,)


@dataclass(eq=False)
class _LaggedSymbolData(LaggedData):
    n_symbols: int

    @cached_property
    def codes(self) -> Integers:
        codes = _encode_contexts(self.lags, self.n_symbols) * self.n_symbols + self.values[:, 0]
        return np.where(self.modeled_mask, codes, -1).astype(np.int64)


def _encode_symbols(family: Family, data: Sequences) -> _SymbolData:
    codes = select_response(family, data).encode_symbols(_get_alphabet(family))[0]
    values = codes.astype(np.float64)
    values[codes < 0] = np.nan
    return _SymbolData(values[:, None], np.ascontiguousarray(codes))


def _encode_contexts(lags: Floats, n_symbols: int) -> Integers:
    """Return the (T,) index of each step's previous symbols, from (T, p, 1) `lags`."""
    return np.asarray(lags[..., 0].astype(np.int64) @ n_symbols ** np.arange(lags.shape[1]))


def _build_indicator_features(codes: Integers) -> Floats:
    """Return a (T, F) indicator for each of the most frequent codes."""
    counts = np.bincount(codes + 1, minlength=2)[1:]
    frequent = np.sort(np.argsort(-counts, kind="stable")[:_MAX_FEATURE_CODES])
    return np.where(codes[:, None] >= 0, codes[:, None] == frequent, np.nan)


class _SymbolEmission[D: (_SymbolData, _LaggedSymbolData)](ClosedFormEmission[D]):
    """Evaluates a symbol family by looking up each step's code in `p`."""

    @property
    def variables(self) -> list[ObservedVariable]:
        return [replace(super().variables[0], kind="symbol", symbols=_get_alphabet(self.family))]

    def _get_probabilities(self, draws: Draws) -> Floats:
        """Return `p` as (B, U, context, symbol). Without lags there is one context."""
        p = self.block.get_density_values(draws)["p"]
        return p.reshape(*p.shape[:2], -1, p.shape[-1])

    @cache_per_draws
    def _compute_log_probabilities(self, draws: Draws) -> Floats:
        """Return (B, 1 + codes, U), whose first row is 0."""
        p = self.block.get_density_values(draws)["p"]
        p = p.reshape(*p.shape[:2], -1)
        result = np.zeros((len(p), p.shape[2] + 1, p.shape[1]))
        result[:, 1:] = log(p).transpose(0, 2, 1)
        return result

    def compute_log_density(self, draws: Draws, encoded: D) -> Floats:
        log_probabilities = self._compute_log_probabilities(draws)
        n_draws, _, n_densities = log_probabilities.shape
        result = np.empty((n_draws, len(encoded.codes), n_densities))
        kernels.build_lookup_kernel(n_densities)(encoded.codes, log_probabilities, result)
        return result

    def compute_cdf(self, draws: Draws, encoded: D) -> CdfPair:
        ends = np.minimum(self._get_probabilities(draws).cumsum(axis=3), 1.0)
        starts = np.concatenate([np.zeros_like(ends[..., :1]), ends[..., :-1]], axis=3)
        nan_if_missing = np.where(encoded.observed_mask, 0.0, np.nan)[:, None, None]
        by_code = (x.reshape(*x.shape[:2], -1).mT for x in (starts, ends))
        lower, upper = (x[:, encoded.codes, :, None] + nan_if_missing for x in by_code)
        return lower, upper

    def compute_statistics(self, draws: Draws, encoded: D, weights: Floats) -> list[object]:
        n_densities = self.block.n_densities
        core_shape = tuple(map(len, self.family.get_core_axes("p").values()))
        counts = np.zeros((len(weights), math.prod(core_shape) + 1, n_densities))
        kernels.build_symbol_count_kernel(n_densities)(encoded.codes, weights, counts)
        counts = np.ascontiguousarray(counts[:, 1:].transpose(0, 2, 1))
        return [CategoryCounts(counts.reshape(len(weights), n_densities, *core_shape))]


@create_family_emission.register(Categorical)
class _CategoricalEmission(_SymbolEmission[_SymbolData]):
    def encode_data(self, data: Sequences) -> _SymbolData:
        return _encode_symbols(self.family, data)

    def compute_stepwise_log_density(self, values: ParameterValues, encoded: _SymbolData) -> Floats:
        indices = encoded.codes[None, :, None, None]
        return log(np.take_along_axis(values["p"], indices, axis=3)[..., 0])

    def sample_observations(
        self, draws: Draws, states: Integers, data: Sequences, rng: np.random.Generator
    ) -> Floats:
        # The cumulative probabilities of row r are shifted to (r, r + 1], for a single search.
        p = self.block.get_density_values(draws)["p"]
        n_draws, n_densities, n_symbols = p.shape
        ends = p.reshape(-1, n_symbols).cumsum(axis=1)
        ends = ends / ends[:, -1:] + np.arange(len(ends))[:, None]
        rows = states + n_densities * np.arange(n_draws)[:, None]
        targets = np.minimum(rows + rng.random(rows.shape), np.nextafter(rows + 1.0, 0))
        codes = np.searchsorted(ends.ravel(), targets, side="right") % n_symbols
        return codes[..., None].astype(np.float64)

    def compute_features(self, encoded: _SymbolData) -> Floats:
        return _build_indicator_features(encoded.codes)


@kernel(
    input_array(4),
    input_array(2),
    input_array(2, types.int64),
    input_array(1, types.int64),
    types.int64,
    output_array(3),
)
def _build_sampling_kernel() -> Kernel[None]:
    """Fill the `rows` of `series` that are NaN, by inverting the (B, U, context, symbol) `cdf`."""

    def run_kernel(
        cdf: Floats, uniforms: Floats, states: Integers, rows: Integers, order: int, series: Floats
    ) -> None:
        n_symbols = cdf.shape[3]
        for b in range(len(series)):
            for t in range(len(rows)):
                row, state, context = rows[t], states[b, t], 0.0
                for lag in range(order, 0, -1):
                    context = context * n_symbols + series[b, row - lag, 0]
                if math.isnan(context) or not math.isnan(series[b, row, 0]):
                    continue
                symbol, index = 0, int(context)
                target = uniforms[b, t] * cdf[b, state, index, n_symbols - 1]
                while symbol < n_symbols - 1 and cdf[b, state, index, symbol] <= target:
                    symbol += 1
                series[b, row, 0] = symbol

    return run_kernel


@create_family_emission.register(CategoricalAR)
class _CategoricalAREmission(LaggedEmission[_LaggedSymbolData], _SymbolEmission[_LaggedSymbolData]):
    @property
    def _n_symbols(self) -> int:
        return len(_get_alphabet(self.family))

    def _resolve_block(
        self, family: Family, data: Sequences | None, axes: Axes, prefix: str
    ) -> ParameterBlock:
        order, n_symbols = self.family.order, len(_get_alphabet(family))
        n_densities = math.prod(map(len, axes.values()))
        if order > _MAX_ORDER or n_densities * n_symbols ** (order + 1) > _MAX_ENTRIES:
            raise ValueError(
                f"order {order} on {n_symbols} symbols needs {n_densities} arrays of "
                f"{n_symbols}^{order + 1} entries, over the limit of {_MAX_ENTRIES:,} entries or "
                f"order {_MAX_ORDER}; use a lower order"
            )
        return super()._resolve_block(family, data, axes, prefix)

    def encode_data(self, data: Sequences) -> _LaggedSymbolData:
        return self._encode_lags(data, partial(_LaggedSymbolData, n_symbols=self._n_symbols))

    def compute_features(self, encoded: _LaggedSymbolData) -> Floats:
        """Return indicators of each symbol, and of each pair of consecutive symbols."""
        sizes, mask = (self._n_symbols, self._n_symbols**2), encoded.modeled_mask
        codes = (np.where(mask, encoded.codes % size, -1) for size in sizes)
        return np.hstack(list(map(_build_indicator_features, codes)))

    def _fill_series(
        self,
        draws: Draws,
        states: Integers,
        rows: Integers,
        series: Floats,
        rng: np.random.Generator,
    ) -> None:
        cdf, uniforms = self._get_probabilities(draws).cumsum(axis=3), rng.random(states.shape)
        states = np.ascontiguousarray(states)
        _build_sampling_kernel()(cdf, uniforms, states, rows, self.family.order, series)

    def _sample_presample(self, draws: Draws, states: Integers, rng: np.random.Generator) -> Floats:
        start = rng.integers(self._n_symbols, size=(*states.shape, self.family.order, 1))
        return self._run_burn_in(draws, states, start, rng)

    def build_distribution(
        self, tensors: Mapping[str, Tensor], data: Sequences, n_states: int | None = None
    ) -> list[Distribution]:
        import pymc as pm
        import pytensor.tensor as pt

        block, n_symbols = self.block, self._n_symbols
        contexts = _encode_contexts(self._get_graph_lags(data), n_symbols)
        indices = pm.Data(f"{block.prefix}lags_data", contexts)
        shape = (*block.get_batch_shape(n_states), n_symbols**self.family.order, n_symbols)
        p = block.get_tensors(tensors, n_states)["p"].reshape(shape)
        return [self.family.dist(pt.moveaxis(p, -2, 0)[indices])]
