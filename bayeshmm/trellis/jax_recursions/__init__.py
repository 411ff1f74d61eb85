"""Exact HMM recursions in JAX, for `jit`, `vmap`, `grad` and accelerators.

The package imports only JAX and NumPy, so it can also be loaded by path without `bayeshmm`.
"""

from importlib.util import find_spec

if find_spec("jax") is None:
    raise ModuleNotFoundError(
        "the JAX recursions require JAX; install it with `pip install 'bayeshmm[jax]'`", name="jax"
    )

from .api import (
    ViterbiResult,
    filter,
    log_likelihood,
    sample_paths,
    smooth,
    smooth_with_counts,
    viterbi,
)

__all__ = [
    "ViterbiResult",
    "filter",
    "log_likelihood",
    "sample_paths",
    "smooth",
    "smooth_with_counts",
    "viterbi",
]
