"""The stationary distribution of a transition matrix, for NumPy arrays and PyTensor graphs."""

from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable


def solve_stationary(
    matrix: "TensorVariable | np.ndarray", xp: ModuleType = np
) -> "TensorVariable":
    """Return the (..., K) stationary distributions of (..., K, K) matrices. They must be unique.

    `xp` is `numpy` or `pytensor.tensor`, and the result is an array or a tensor to match.
    """
    static_size = None if isinstance(matrix, np.ndarray) else matrix.type.shape[-1]
    identity = xp.eye(static_size or matrix.shape[-1])
    # Built from the off-diagonal entries, because 1 - p[i, i] cancels for a sticky state.
    off_diagonal = matrix * (1 - identity)
    generator = off_diagonal - identity * off_diagonal.sum(axis=-1)[..., None]
    # The last balance equation is redundant, so the normalization constraint replaces it.
    is_last = identity[-1]
    system = xp.swapaxes(generator * (1 - is_last) + is_last, -1, -2)
    return xp.maximum(xp.linalg.solve(system, identity)[..., -1], 0.0)


def is_irreducible(matrix: np.ndarray) -> bool:
    """Return whether every state can reach every other through positive entries of `matrix`."""
    if matrix.all():
        return True
    from scipy.sparse.csgraph import connected_components

    return bool(connected_components(matrix > 0, connection="strong")[0] == 1)


def check_irreducible(matrix: np.ndarray) -> None:
    """Raise a ValueError unless `matrix` is irreducible, as `initial="stationary"` requires."""
    if not is_irreducible(matrix):
        raise ValueError(
            'initial="stationary" needs an irreducible chain, but in this reducible one some '
            'state cannot reach another; give initial as a vector, or "estimated"'
        )
