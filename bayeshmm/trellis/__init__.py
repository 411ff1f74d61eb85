"""Exact HMM recursions on NumPy arrays of log emission densities, from any emission model.

The package needs only NumPy and Numba. T is the number of steps, K of states and S of sequences.
"""

# The modules, from the top layer down:
#   arrays, single_call      the validated public functions, and their fast path for short input
#   chunks, batch            `Trellis`, the recursions for a batch of parameter draws
#   dispatch                 the choice of kernels for a pass
#   recursions, lane_passes  the kernels; `recursions` has the underflow proof
#   operators, product       dense, sparse and Kronecker-product transition matrices
#   semiring, elementary, rows, lanes   SIMD arithmetic on a row of K weights
#   compiling                the `kernel` decorator

from bayeshmm.trellis.arrays import (
    ViterbiResult,
    backtrack,
    filter,
    log_likelihood,
    sample_paths,
    smooth,
    smooth_with_counts,
    viterbi,
)

__all__ = [
    "ViterbiResult",
    "backtrack",
    "filter",
    "log_likelihood",
    "sample_paths",
    "smooth",
    "smooth_with_counts",
    "viterbi",
]
