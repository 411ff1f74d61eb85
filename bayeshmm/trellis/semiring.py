"""Conversions between the weights of a row's semiring and probabilities."""

import math

from bayeshmm.trellis.compiling import inline
from bayeshmm.trellis.elementary import exp
from bayeshmm.trellis.rows import (
    SCALED,
    Pointer,
    Row,
    copy_entries,
    get_semiring,
    get_size,
    load_row,
    max_entry,
    sum_entries,
)

# A term this far below the largest changes no bit of their sum.
NEGLIGIBLE_LOG_RATIO = -42.0


@inline
def get_zero(like: Row) -> float:
    """Return the semiring's zero, which is the weight of an impossible event."""
    return 0.0 if get_semiring(like) == SCALED else -math.inf


@inline
def invert_weight(like: Row, weight: float) -> float:
    """Return the multiplicative inverse of `weight` in the semiring."""
    return 1 / weight if get_semiring(like) == SCALED else -weight


@inline
def to_log(like: Row, weight: float) -> float:
    """Return the log probability that `weight` represents."""
    return math.log(weight) if get_semiring(like) == SCALED else weight


@inline
def sum_weights(row: Row) -> float:
    """Return the sum of a row's weights, in its semiring."""
    if get_semiring(row) == SCALED:
        return sum_entries(row)
    maximum, values, total = max_entry(row), copy_entries(row), 0.0
    for k in range(get_size(row)):
        total += exp(values[k] - maximum)
    return maximum + math.log(total)


@inline
def to_proportions(row: Row, scaled_like: Row) -> Row:
    """Return a `SCALED` row like `scaled_like`, proportional to the row's weights."""
    values = copy_entries(row)
    if get_semiring(row) != SCALED:
        maximum = max_entry(row)
        for k in range(get_size(row)):
            values[k] = exp(values[k] - maximum)
    return load_row(scaled_like, values, 0)


@inline
def sample_index(weights: Pointer, n_weights: int, uniform: float) -> int:
    """Invert the cumulative sum of `weights` at `uniform` in [0, 1). Never select a zero weight."""
    total = weights[0]
    for k in range(1, n_weights):
        total += weights[k]
    threshold, cumulative, index = uniform * total, 0.0, 0
    for k in range(n_weights - 1):
        cumulative += weights[k]
        index += cumulative <= threshold
    return index
