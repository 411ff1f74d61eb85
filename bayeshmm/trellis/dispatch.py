"""The choice of kernels for a forward or backward pass, for Python and for compiled callers.

A pass tries the SIMD lane kernels, then the scaled recursion, and uses log space for the sequences
that the scaled recursion could not certify. The functions built here use only the subset of Python
that Numba compiles, so `Trellis` and the PyTensor Ops run the same code through different linkers.
Their arguments are those of `recursions`.
"""

from collections.abc import Callable, Hashable
from functools import cache
from typing import Protocol

import numpy as np

from bayeshmm.trellis import lane_passes, recursions
from bayeshmm.trellis.compiling import Kernel, KernelFactory
from bayeshmm.trellis.lane_passes import MIN_STEPS
from bayeshmm.trellis.operators import Dense, Sparse, TransitionOperator, list_edges
from bayeshmm.trellis.rows import LOG, SCALED
from bayeshmm.types import Booleans, Floats, Integers


class Linker(Hashable, Protocol):
    """Makes kernels and helper functions callable from interpreted or from compiled code."""

    def load_kernel[R](self, factory: KernelFactory[R], *constants: Hashable) -> Kernel[R]:
        """Return the kernel of `factory` for `constants`."""

    def wrap_function[R](self, function: Callable[..., R]) -> Callable[..., R]:
        """Return a callable version of `function`, which may allocate and call linked kernels."""


class _PythonLinker:
    """Links for the interpreter. A kernel that is never called is never compiled."""

    def load_kernel[R](self, factory: KernelFactory[R], *constants: Hashable) -> Kernel[R]:
        return lambda *arguments: factory(*constants)(*arguments)

    def wrap_function[R](self, function: Callable[..., R]) -> Callable[..., R]:
        return function


PYTHON_LINKER: Linker = _PythonLinker()


class ChainProbabilities(Protocol):
    """A chain's parameters in both semirings. The logs are read only if a pass needs them."""

    @property
    def initial(self) -> Floats: ...

    @property
    def weights(self) -> Floats: ...

    @property
    def log_initial(self) -> Floats: ...

    @property
    def log_weights(self) -> Floats: ...


def _get_log_operator_class(operator_class: type) -> type:
    return Sparse if operator_class is Dense else operator_class


@cache
def build_log_converter(
    linker: Linker, operator_class: type, n_states: int
) -> Callable[[TransitionOperator, Floats], TransitionOperator]:
    """Return the function from an operator and its log weights to the operator for log space.

    A dense matrix becomes a list of its nonzero transitions, and other operators are unchanged.
    """
    if operator_class is not Dense:
        return linker.wrap_function(lambda operator, _: operator)
    fill_edges = linker.load_kernel(list_edges)

    def convert_to_sparse(_: TransitionOperator, log_weights: Floats) -> Sparse:
        edges = np.empty((n_states * n_states, 3), np.uint32)
        return Sparse(edges[: fill_edges(log_weights, n_states, edges)])

    return linker.wrap_function(convert_to_sparse)


@cache
def build_forward_pass(linker: Linker, operator_class: type, n_states: int) -> Callable[..., int]:
    """Return a function that runs the forward pass, and returns the number of log-space sequences.

    `is_log_space` must be all False, or all True together with `force_log_space`.
    """
    has_lanes = lane_passes.supports_chain(operator_class, n_states)
    if has_lanes:
        run_lanes = linker.load_kernel(lane_passes.run_forward, n_states)
    run_scaled = linker.load_kernel(recursions.run_forward, operator_class, n_states, SCALED)
    log_class = _get_log_operator_class(operator_class)
    run_log_space = linker.load_kernel(recursions.run_forward, log_class, n_states, LOG)
    to_log_operator = build_log_converter(linker, operator_class, n_states)

    def run_forward_pass(
        operator: TransitionOperator,
        chain: ChainProbabilities,
        index: Integers,
        log_emission: Floats,
        bounds: Integers,
        is_log_space: Booleans,
        predicted: Floats,
        emission: Floats,
        log_likelihood: Floats,
        force_log_space: bool,
    ) -> int:
        outputs = (predicted, emission, log_likelihood)
        arguments = (index, log_emission, bounds, is_log_space, predicted, emission, log_likelihood)
        if force_log_space:
            log_space_count = is_log_space.size
        elif (
            has_lanes
            and log_emission.shape[1] >= MIN_STEPS
            and run_lanes(chain.initial, chain.weights, log_emission, bounds, *outputs)
        ):
            log_space_count = 0
        else:
            log_space_count = run_scaled(operator, chain.initial, chain.weights, *arguments)
        if log_space_count:
            log_operator = to_log_operator(operator, chain.log_weights)
            run_log_space(log_operator, chain.log_initial, chain.log_weights, *arguments)
        return log_space_count

    return linker.wrap_function(run_forward_pass)


@cache
def build_backward_pass(linker: Linker, operator_class: type, n_states: int) -> Callable[..., None]:
    """Return a function that runs the backward pass on the tables of `build_forward_pass`.

    The entry of `factors` for an impossible sequence must be 0.
    """
    has_lanes = lane_passes.supports_chain(operator_class, n_states)
    if has_lanes:
        run_lanes = linker.load_kernel(lane_passes.run_backward, n_states)
    run_scaled = linker.load_kernel(recursions.run_backward, operator_class, n_states, SCALED)
    log_class = _get_log_operator_class(operator_class)
    run_log_space = linker.load_kernel(recursions.run_backward, log_class, n_states, LOG)
    to_log_operator = build_log_converter(linker, operator_class, n_states)

    def run_backward_pass(
        operator: TransitionOperator,
        chain: ChainProbabilities,
        index: Integers,
        bounds: Integers,
        is_log_space: Booleans,
        predicted: Floats,
        emission: Floats,
        factors: Floats,
        leave_out: bool,
        out: Floats,
        counts: Floats,
        log_space_count: int,
    ) -> None:
        if (
            has_lanes
            and predicted.shape[1] >= MIN_STEPS
            and not (log_space_count or leave_out)
            and run_lanes(chain.weights, bounds, predicted, emission, factors, out, counts)
        ):
            return
        arguments = (is_log_space, predicted, emission, factors, leave_out, out, counts)
        if log_space_count < is_log_space.size:
            run_scaled(operator, chain.weights, index, bounds, *arguments)
        if log_space_count:
            log_operator = to_log_operator(operator, chain.log_weights)
            run_log_space(log_operator, chain.log_weights, index, bounds, *arguments)

    return linker.wrap_function(run_backward_pass)
