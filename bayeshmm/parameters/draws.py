"""Batches of B parameter draws: dictionaries of arrays whose first axis is the draw."""

from collections.abc import Callable, Hashable, Sequence
from functools import wraps
from typing import Self, cast

import numpy as np

from bayeshmm.types import Booleans, Floats

type Draws = dict[str, np.ndarray]
type DrawIndex = int | slice | Sequence[int] | Sequence[np.intp] | np.ndarray

# The key of optional (B,) integers, which seed the random effects of groups that were not fitted.
GROUP_SEEDS_KEY = "<seeds>"


def count_draws(draws: Draws) -> int:
    """Return B."""
    return len(next(iter(draws.values())))


def select_draws(draws: Draws, index: DrawIndex) -> Draws:
    """Index the first axis of every array. An integer `index` removes that axis."""
    return {name: values[index] for name, values in draws.items()}


def concatenate_draws(batches: Sequence[Draws]) -> Draws:
    """Return one batch with the draws of all `batches`."""
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def merge_draws(condition: Booleans, chosen: Draws, otherwise: Draws) -> Draws:
    """Return each draw from `chosen` where the (B,) `condition` holds, else from `otherwise`."""
    if np.count_nonzero(condition) == condition.size:  # three times as fast as `all`
        return chosen
    return {
        name: np.where(condition.reshape(-1, *[1] * (values.ndim - 1)), values, otherwise[name])
        for name, values in chosen.items()
    }


def sum_per_draw(terms: Floats) -> Floats:
    """Sum (B, ...) terms to (B,)."""
    return terms.reshape(len(terms), -1).sum(axis=1)


# Caching, for draws that are queried repeatedly


class CachedDraws(dict[str, np.ndarray]):
    """A private copy of draws, which stores the results of `cache_per_draws` methods."""

    def __init__(self, draws: Draws) -> None:
        super().__init__({name: values.copy() for name, values in draws.items()})
        self.results: dict[Hashable, object] = {}

    def __reduce__(self) -> tuple[type[Self], tuple[Draws]]:
        return type(self), (dict(self),)


def cache_per_draws[O, R](method: Callable[[O, Draws], R]) -> Callable[[O, Draws], R]:
    """Cache a method of an immutable object in its `CachedDraws`. Do not modify the result."""

    @wraps(method)
    def wrapper(owner: O, draws: Draws) -> R:
        if type(draws) is not CachedDraws:
            return method(owner, draws)
        result = draws.results.get((method, owner))
        if result is None:
            result = draws.results[method, owner] = method(owner, draws)
        return cast(R, result)

    return wrapper


class DrawsCache:
    """The most recently used `CachedDraws`, keyed by content, since callers may modify arrays."""

    def __init__(self) -> None:
        self._entry: tuple[list[bytes], CachedDraws] = [], CachedDraws({})

    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        return type(self), ()

    def get_cached_draws(self, draws: Draws) -> CachedDraws:
        """Return a cached copy of `draws`: the previous one, if their values are unchanged."""
        contents, entry = list(map(np.ndarray.tobytes, draws.values())), self._entry
        if contents != entry[0]:
            entry = self._entry = contents, CachedDraws(draws)
        return entry[1]
