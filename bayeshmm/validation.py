"""Argument validation for every layer. Each error names the argument and the value."""

from collections.abc import Hashable, Iterable
from numbers import Integral, Real

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bayeshmm.resources import get_available_memory

# Wide enough for probabilities that passed through float32.
SUM_TOLERANCE = 1e-6

_FLOAT = np.dtype(np.float64)


def to_float_array(name: str, value: object) -> NDArray[np.float64]:
    """Return `value` as a contiguous float64 array."""
    if type(value) is np.ndarray and value.dtype is _FLOAT and value.flags.c_contiguous:
        return value
    try:
        array = np.asarray(value)
        if array.dtype.kind not in "biufO":
            raise TypeError
        return np.asarray(array, dtype=np.float64, order="C")
    except TypeError, ValueError:
        raise TypeError(f"{name} must be an array of real numbers, got {value!r:.80}") from None


def check_elements(name: str, values: np.ndarray, valid: NDArray[np.bool_], expected: str) -> None:
    """Raise a ValueError that names the first element of `values` that is not `valid`."""
    if np.count_nonzero(valid) < valid.size:  # on short arrays, far quicker than `all`
        position = np.unravel_index(np.argmin(valid), valid.shape)
        entry = f"{name}[{', '.join(map(str, position))}]" if position else name
        raise ValueError(f"{entry} is {values[position]}, but must be {expected}")


def validate_probabilities(name: str, value: ArrayLike) -> NDArray[np.float64]:
    """Return `value` as an array whose last axis holds a probability distribution."""
    array = to_float_array(name, value)
    if array.ndim == 0 or array.size == 0:
        raise ValueError(f"{name} must be an array of probabilities, got {value!r:.80}")
    check_elements(name, array, array >= 0, "a probability")
    sums = array @ np.ones(array.shape[-1])
    check_elements(f"the sum of {name}", sums, abs(sums - 1) <= SUM_TOLERANCE, "1")
    return array


def validate_count(name: str, value: object, minimum: int = 1) -> int:
    """Return `value` as an integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, (int, Integral)):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    return int(value)


def validate_positive(name: str, value: object, or_zero: bool = False) -> float:
    """Return `value` as a finite float above 0, or with `or_zero` at least 0."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {value!r:.80}")
    if not (0 < float(value) < np.inf or (or_zero and value == 0)):
        raise ValueError(f"{name} is {value}, but must be {'0 or more' if or_zero else 'positive'}")
    return float(value)


def validate_choice(name: str, value: object, options: tuple[str, ...]) -> None:
    """Raise unless `value` is one of `options`."""
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}")


def validate_labels(name: str, values: object) -> tuple[Hashable, ...]:
    """Return `values` as a tuple of distinct scalar labels."""
    if isinstance(values, set | frozenset) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list of labels, in order, got {values!r:.80}")
    result = tuple(v.item() if isinstance(v, np.generic) else v for v in values)
    if not result:
        raise ValueError(f"{name} is empty")
    earlier_labels = set()
    for position, label in enumerate(result):
        if label is None or label != label:
            raise ValueError(f"{name}[{position}] is {label!r}, which marks a missing value")
        if label in earlier_labels:
            raise ValueError(f"{name}[{position}] repeats {label!r}")
        earlier_labels.add(label)
    return result


def compute_bounds(lengths: ArrayLike | None, n_steps: int) -> NDArray[np.int64]:
    """Return the boundaries of the sequences: sequence s covers `bounds[s]:bounds[s + 1]`."""
    if lengths is None:
        return np.array([0, n_steps], dtype=np.int64)
    sizes = to_float_array("lengths", lengths)
    if sizes.ndim != 1:
        raise ValueError(f"lengths must be a flat list of integers, got shape {sizes.shape}")
    valid = np.maximum(np.floor(sizes), 1) == sizes
    check_elements("lengths", np.asarray(lengths), valid, "1, 2, ...")
    ends = np.zeros(len(sizes) + 1)
    np.add.accumulate(sizes, out=ends[1:])
    if ends[-1] != n_steps:
        raise ValueError(f"lengths sum to {ends[-1]:.0f}, but the data has {n_steps} steps")
    return ends.astype(np.int64)


def check_memory(what: str, n_numbers: float, remedy: str) -> None:
    """Raise a MemoryError if `n_numbers` 8-byte values exceed the available memory."""
    needed = 8.0 * n_numbers
    if needed < 2**28:
        return
    free = get_available_memory()
    if needed > free:
        raise MemoryError(
            f"{what} needs {needed / 1e9:,.1f} GB, but {free / 1e9:,.1f} GB is free; {remedy}"
        )
