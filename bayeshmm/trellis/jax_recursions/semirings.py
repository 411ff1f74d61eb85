"""The semirings of the recursions: scaled probabilities, log probabilities and max-plus."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax.numpy as jnp
from jax import Array

# Up to this K, a fused multiplication and sum replaces a matrix product.
MAX_FUSED_STATES = 16


def subtract_logs(numerator: Array, denominator: Array) -> Array:
    """Return the log of a ratio, with 0 / 0 defined as 0."""
    return numerator - jnp.where(denominator == -jnp.inf, 0.0, denominator)


def compute_logsumexp(values: Array, axis: int) -> Array:
    """Return the log of the sum of `exp(values)` over the state axis `axis`."""
    shift = values.max(axis)
    terms = jnp.exp(subtract_logs(values, jnp.expand_dims(shift, axis)))
    return shift + jnp.log(terms.sum(axis))


@dataclass(frozen=True)
class Semiring:
    """A representation of nonnegative weights. The last axis of a vector is the state."""

    add_states: Callable[[Array, int], Array]
    is_log: bool
    is_normalized: bool = True

    @property
    def one(self) -> float:
        """The multiplicative identity."""
        return 0.0 if self.is_log else 1.0

    def from_log(self, log_values: Array) -> Array:
        """Convert log weights to this representation."""
        return log_values if self.is_log else jnp.exp(log_values)

    def to_log(self, values: Array) -> Array:
        """Convert `values` to log weights."""
        return values if self.is_log else jnp.log(values)

    def to_probability(self, values: Array) -> Array:
        """Convert `values` to linear weights."""
        return jnp.exp(values) if self.is_log else values

    def multiply(self, left: Array, right: Array) -> Array:
        """Return the elementwise product."""
        return left + right if self.is_log else left * right

    def divide(self, numerator: Array, denominator: Array) -> Array:
        """Return the elementwise ratio."""
        return subtract_logs(numerator, denominator) if self.is_log else numerator / denominator

    def normalize(self, vectors: Array) -> tuple[Array, Array]:
        """Return the (..., K) `vectors` divided by their sums, and the (...) sums."""
        if not self.is_normalized:
            return vectors, jnp.full(vectors.shape[:-1], self.one)
        total = self.add_states(vectors, -1)
        if self.is_log:
            return subtract_logs(vectors, total[..., None]), total
        return vectors * (1 / total)[..., None], total

    def apply_matrix(self, vectors: Array, matrix: Array) -> Array:
        """Return the products of the (..., K) row `vectors` with a (K, K) or (..., K, K) matrix."""
        if not self.is_log and matrix.ndim == 2 and len(matrix) > MAX_FUSED_STATES:
            return vectors @ matrix
        return self.add_states(self.multiply(vectors[..., None], matrix), -2)


SCALED = Semiring(jnp.sum, is_log=False)
LOG = Semiring(compute_logsumexp, is_log=True)
UNNORMALIZED_LOG = replace(LOG, is_normalized=False)
MAX_PLUS = Semiring(jnp.max, is_log=True)
