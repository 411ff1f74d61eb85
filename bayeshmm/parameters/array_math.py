"""Array functions on the last one or two axes. Those with `xp` serve NumPy and PyTensor alike.

SciPy and PyMC are imported inside functions, because they are slow to import.
"""

import math
from functools import reduce
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from bayeshmm.trellis.compiling import Kernel, kernel, output_array
from bayeshmm.types import Floats, Integers

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable

# `numpy` or `pytensor.tensor`, and an array of that module.
type ArrayModule = ModuleType
type Tensor = Floats | TensorVariable

# Up to this length, elementwise maxima of the slices of an axis are faster than its reduction.
_MAX_SHORT_AXIS = 8
# `np.vectorize` has a much higher cost per call.
_LOG_GAMMA = np.frompyfunc(math.lgamma, 1, 1)


def as_model_data(name: str, array: np.ndarray, xp: ArrayModule) -> Tensor:
    """Return `array` for NumPy, and for PyTensor `pm.Data` whose first axis has a free length."""
    if xp is np:
        return array
    import pymc as pm

    return pm.Data(name, array, shape=(None, *array.shape[1:]))


def compute_log_gamma(values: Tensor | float, xp: ArrayModule = np) -> Tensor:
    """Return the logarithm of the gamma function."""
    return np.asarray(_LOG_GAMMA(values), dtype=np.float64) if xp is np else xp.gammaln(values)


def compute_sigmoid(logits: Tensor, xp: ArrayModule = np) -> Tensor:
    """Return the logistic function of `logits`."""
    if xp is not np:
        return xp.sigmoid(logits)
    from scipy.special import expit

    return expit(logits)


def compute_logsumexp(log_values: Tensor, xp: ArrayModule = np) -> Tensor:
    """Return log(sum(exp(log_values))) along the last axis. Some entry must be finite."""
    if xp is not np:
        return xp.logsumexp(log_values, axis=-1)
    maximum = log_values.max(axis=-1)
    return maximum + np.log(np.exp(log_values - maximum[..., None]).sum(axis=-1))


def compute_softmax(logits: Tensor, xp: ArrayModule = np) -> Tensor:
    """Return the softmax along the last axis."""
    if xp is not np:
        return xp.special.softmax(logits, axis=-1)
    size = logits.shape[-1]
    if size <= _MAX_SHORT_AXIS:
        maximum = reduce(np.maximum, np.moveaxis(logits, -1, 0))
    else:
        maximum = logits.max(axis=-1)
    weights = logits - maximum[..., None]
    np.exp(weights, out=weights)
    weights /= (weights.reshape(-1, size) @ np.ones(size)).reshape(*maximum.shape, 1)
    return weights


def compute_weighted_log(weights: Floats | float, values: Floats | float) -> Floats:
    """Return weights * log(values), which is 0 where the weight is 0."""
    with np.errstate(divide="ignore"):
        return np.asarray(weights * np.log(np.where(weights == 0, 1.0, values)))


def normalize_rows(weights: Floats) -> Floats:
    """Scale `weights` to sum to 1 along the last axis."""
    return weights / weights.sum(axis=-1, keepdims=True)


def sample_categorical(probabilities: Floats, rng: np.random.Generator) -> Integers:
    """Sample an index along the last axis. An index of probability 0 is never returned."""
    cumulative = probabilities.cumsum(axis=-1)
    threshold = rng.random(cumulative.shape[:-1]) * cumulative[..., -1]
    return np.asarray((cumulative[..., :-1] <= threshold[..., None]).sum(axis=-1))


def get_diagonals(matrices: Tensor) -> Tensor:
    """Return the (..., D) diagonals of (..., D, D) matrices."""
    return matrices.diagonal(axis1=-2, axis2=-1)


def build_diagonal_matrices(diagonals: Tensor, size: int) -> Tensor:
    """Return diagonal matrices from (..., size), or multiples of the identity from (..., 1)."""
    return diagonals[..., None] * np.eye(size)


def multiply_matrix_vector(matrices: Floats, vectors: Floats) -> Floats:
    """Return the (..., M) products of (..., M, N) matrices and (..., N) vectors."""
    return np.asarray((matrices @ vectors[..., None])[..., 0])


@kernel(output_array(3), output_array(3))
def _get_cholesky_kernel() -> Kernel[None]:
    """Reduce each matrix in place to its upper factor, and a zero matrix to the lower's inverse."""

    def run_kernel(upper: Floats, inverse: Floats) -> None:
        size = np.uint64(upper.shape[1])
        one = np.uint64(1)
        for m in range(len(upper)):
            for i in range(size):
                pivot = upper[m, i, i]
                scale = 1 / math.sqrt(pivot) if 0 < pivot < math.inf else math.nan
                inverse[m, i, i] = 1.0
                for j in range(size):
                    upper[m, i, j] = upper[m, i, j] * scale if j >= i else 0.0
                    inverse[m, i, j] *= scale
                for row in range(i + one, size):
                    multiplier = upper[m, i, row]
                    for j in range(row, size):
                        upper[m, row, j] -= multiplier * upper[m, i, j]
                    for j in range(i + one):
                        inverse[m, row, j] -= multiplier * inverse[m, i, j]

    return run_kernel


def compute_cholesky_factors(matrices: Floats) -> tuple[Floats, Floats]:
    """Return the lower Cholesky factors of (..., D, D) matrices, and their inverses.

    Unlike in `np.linalg`, a matrix that is not positive definite gives NaN for itself only.
    """
    upper = np.array(matrices, dtype=np.float64, order="C")
    inverse, stack_shape = np.zeros(upper.shape), (-1, *upper.shape[-2:])
    _get_cholesky_kernel()(upper.reshape(stack_shape), inverse.reshape(stack_shape))
    return upper.mT, inverse
