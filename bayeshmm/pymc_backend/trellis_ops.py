"""The forward recursion as a PyTensor Op, with forward-backward as its gradient, and simulation.

For S sequences, T steps and K states, every Op here takes `initial` (1 or S, K), `weights` (M, E),
`index` and `bounds`, as in `bayeshmm.trellis.recursions`. E is K * K for the dense operator. The
kernels also have a leading axis of parameter draws, which here has length 1.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from numba import types
from pytensor.gradient import DisconnectedType, disconnected_type, grad_not_implemented
from pytensor.graph.basic import Apply
from pytensor.tensor import TensorLike, TensorVariable

from bayeshmm.pymc_backend.kernel_op import KernelOp, OpFunction, Shapes, Tensors
from bayeshmm.pymc_backend.tensors import require_length
from bayeshmm.trellis import recursions
from bayeshmm.trellis.batch import MAX_STATES, ONE_MATRIX
from bayeshmm.trellis.compiling import Kernel, input_array, kernel, output_array
from bayeshmm.trellis.dispatch import Linker, build_backward_pass, build_forward_pass
from bayeshmm.trellis.elementary import exp
from bayeshmm.trellis.operators import Sparse, TransitionOperator
from bayeshmm.types import Booleans, Floats, Integers

_SHAPE_ERROR = (
    "the shapes of initial, transition, emission and lengths do not fit each other or the data: "
    "lengths must be positive and sum to the number of steps"
)
# The exponential of a larger number overflows float64.
_MAX_EXPONENT = 709
_INTEGERS = input_array(1, types.int64)


class _ChainProbabilities(NamedTuple):
    """`dispatch.ChainProbabilities` in a form that Numba compiles."""

    initial: Floats
    weights: Floats
    log_initial: Floats
    log_weights: Floats


@kernel(input_array(3), input_array(3), _INTEGERS, _INTEGERS, types.int64, types.int64, types.int64)
def _check_chain_shapes() -> Kernel[bool]:
    """Return whether the arrays describe a chain of these sizes. The recursions check no index."""

    def run_kernel(
        initial: Floats,
        weights: Floats,
        index: Integers,
        bounds: Integers,
        n_steps: int,
        n_states: int,
        n_weights: int,
    ) -> bool:
        n_sequences, n_matrices = len(bounds) - 1, weights.shape[1]
        if n_sequences < 1 or bounds[0] != 0 or bounds[n_sequences] != n_steps:
            return False
        is_valid = initial.shape[2] == n_states and weights.shape[2] == n_weights
        is_valid &= initial.shape[1] == 1 or initial.shape[1] == n_sequences
        is_valid &= len(index) == n_steps if len(index) else n_matrices == 1
        for s in range(n_sequences):
            is_valid &= bounds[s] < bounds[s + 1]
        for t in range(len(index)):
            is_valid &= (index[t] >= 0) & (index[t] < n_matrices)
        return bool(is_valid)

    return run_kernel


@kernel(input_array(3), output_array(3))
def _exponentiate_logs() -> Kernel[bool]:
    """Fill `out` with exp(`logs`), and return False if an entry is NaN or overflows."""

    def run_kernel(logs: Floats, out: Floats) -> bool:
        is_finite = True
        for i in range(logs.size):
            is_finite &= bool(logs.flat[i] < _MAX_EXPONENT)
            out.flat[i] = exp(logs.flat[i])
        return is_finite

    return run_kernel


@kernel(input_array(3), _INTEGERS, output_array(3))
def _accumulate_first_steps() -> Kernel[None]:
    """Add each sequence's first row of `smoothed` to its row of `out`, or to the only row."""

    def run_kernel(smoothed: Floats, bounds: Integers, out: Floats) -> None:
        for s in range(len(bounds) - 1):
            for k in range(out.shape[2]):
                out[0, min(s, out.shape[1] - 1), k] += smoothed[0, bounds[s], k]

    return run_kernel


def _convert_input(
    name: str, value: TensorLike, ndim: int, dtype: str = "float64"
) -> TensorVariable:
    tensor = pt.as_tensor_variable(value)
    if tensor.ndim != ndim:
        raise ValueError(f"{name} must have {ndim} axes, got {tensor.ndim}")
    if dtype == "int64" and np.dtype(tensor.dtype).kind not in "iu":
        raise TypeError(f"{name} must be integers, got {tensor.dtype}")
    return tensor.astype(dtype)


def _convert_chain(
    initial: TensorLike, weights: TensorLike, index: TensorLike, bounds: TensorLike
) -> Tensors:
    return [
        _convert_input("initial", initial, 2),
        _convert_input("weights", weights, 2),
        _convert_input("index", index, 1, "int64"),
        _convert_input("bounds", bounds, 1, "int64"),
    ]


def _build_operator_getter(
    linker: Linker, operator: TransitionOperator
) -> Callable[[], TransitionOperator]:
    """Return a function that returns `operator`, with the type that the kernels expect."""
    if isinstance(operator, Sparse):
        edges = operator.edges  # Numba makes a captured array read-only, which is another type
        return linker.wrap_function(lambda: Sparse(edges.copy()))
    return linker.wrap_function(lambda: operator)


class Forward(KernelOp):
    """(log_initial, log_weights, index, log_emission, bounds) -> (S,) log-likelihoods.

    The other outputs are for `Backward`: the (T, K) tables `predicted` and `emission`, the
    exponentiated `weights`, and (S,) `is_log_space`. NaN or +inf in an input gives a
    log-likelihood of -inf, never an error.
    """

    def make_node(
        self,
        log_initial: TensorLike,
        log_weights: TensorLike,
        index: TensorLike,
        log_emission: TensorLike,
        bounds: TensorLike,
    ) -> Apply:
        log_initial, log_weights, index, bounds = _convert_chain(
            log_initial, log_weights, index, bounds
        )
        log_emission = _convert_input("log_emission", log_emission, 2)
        (n_bounds,) = bounds.type.shape
        sequence_shape = (n_bounds - 1 if n_bounds else None,)
        table_shape = (log_emission.type.shape[0], self.n_states)
        outputs = [
            pt.tensor(dtype="float64", shape=sequence_shape),
            pt.tensor(dtype="float64", shape=table_shape),
            pt.tensor(dtype="float64", shape=table_shape),
            log_weights.type(),
            pt.tensor(dtype="bool", shape=sequence_shape),
        ]
        return Apply(self, [log_initial, log_weights, index, log_emission, bounds], outputs)

    def infer_shape(self, node: Apply, shapes: Shapes) -> Shapes:
        _, weight_shape, _, table_shape, (n_bounds,) = shapes
        return [(n_bounds - 1,), table_shape, table_shape, weight_shape, (n_bounds - 1,)]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[is_float] * 4 + [False] for is_float in (True, True, False, True, False)]

    def pullback(self, inputs: Tensors, outputs: Tensors, cotangents: Tensors) -> Tensors:
        if not all(isinstance(table.type, DisconnectedType) for table in cotangents[1:4]):
            return [grad_not_implemented(self, i, x) for i, x in enumerate(inputs)]
        log_initial, log_weights, index, _, bounds = inputs
        backward = Backward(self.n_states, self.operator, self.n_weights)
        initial_counts, counts, smoothed = backward(
            log_initial, log_weights, index, bounds, *outputs, cotangents[0]
        )
        return [initial_counts, counts, disconnected_type(), smoothed, disconnected_type()]

    def build_function(self, linker: Linker) -> OpFunction:
        n_states, n_weights = self.n_states, self.n_weights
        check_shapes = linker.load_kernel(_check_chain_shapes)
        exponentiate = linker.load_kernel(_exponentiate_logs)
        get_operator = _build_operator_getter(linker, self.operator)
        run_forward_pass = build_forward_pass(linker, type(self.operator), n_states)

        def compute_forward(
            log_initial_in: Floats,
            log_weights_in: Floats,
            index_in: Integers,
            log_emission_in: Floats,
            bounds_in: Integers,
        ) -> tuple[Floats, Floats, Floats, Floats, Booleans]:
            log_initial = np.ascontiguousarray(log_initial_in)[None]
            log_weights = np.ascontiguousarray(log_weights_in)[None]
            log_emission = np.ascontiguousarray(log_emission_in)[None]
            index, bounds = np.ascontiguousarray(index_in), np.ascontiguousarray(bounds_in)
            n_steps, n_columns = log_emission_in.shape
            if n_columns != n_states or not check_shapes(
                log_initial, log_weights, index, bounds, n_steps, n_states, n_weights
            ):
                raise ValueError(_SHAPE_ERROR)
            initial, weights = np.empty(log_initial.shape), np.empty(log_weights.shape)
            predicted, emission = np.empty(log_emission.shape), np.empty(log_emission.shape)
            log_likelihood = np.empty((1, len(bounds) - 1))
            is_log_space = np.empty(log_likelihood.shape, np.bool_)
            for s in range(len(bounds) - 1):
                log_likelihood[0, s], is_log_space[0, s] = -math.inf, False
            if exponentiate(log_weights, weights) and exponentiate(log_initial, initial):
                chain = _ChainProbabilities(initial, weights, log_initial, log_weights)
                run_forward_pass(
                    get_operator(),
                    chain,
                    index,
                    log_emission,
                    bounds,
                    is_log_space,
                    predicted,
                    emission,
                    log_likelihood,
                    False,
                )
            return log_likelihood[0], predicted[0], emission[0], weights[0], is_log_space[0]

        return compute_forward


class Backward(KernelOp):
    """The gradients with respect to log_initial, log_weights and log_emission: expected counts.

    The inputs are the chain, the outputs of `Forward`, and the (S,) cotangent of the
    log-likelihoods. An impossible sequence contributes zeros.
    """

    def make_node(
        self,
        log_initial: TensorLike,
        log_weights: TensorLike,
        index: TensorLike,
        bounds: TensorLike,
        log_likelihood: TensorLike,
        predicted: TensorLike,
        emission: TensorLike,
        weights: TensorLike,
        is_log_space: TensorLike,
        cotangent: TensorLike,
    ) -> Apply:
        chain = _convert_chain(log_initial, log_weights, index, bounds)
        predicted = _convert_input("predicted", predicted, 2)
        inputs = [
            *chain,
            _convert_input("log_likelihood", log_likelihood, 1),
            predicted,
            _convert_input("emission", emission, 2),
            _convert_input("weights", weights, 2),
            _convert_input("is_log_space", is_log_space, 1, "bool"),
            _convert_input("cotangent", cotangent, 1),
        ]
        return Apply(self, inputs, [chain[0].type(), chain[1].type(), predicted.type()])

    def infer_shape(self, node: Apply, shapes: Shapes) -> Shapes:
        return [shapes[0], shapes[1], shapes[5]]

    def build_function(self, linker: Linker) -> OpFunction:
        n_states, n_weights = self.n_states, self.n_weights
        check_shapes = linker.load_kernel(_check_chain_shapes)
        accumulate_first_steps = linker.load_kernel(_accumulate_first_steps)
        get_operator = _build_operator_getter(linker, self.operator)
        run_backward_pass = build_backward_pass(linker, type(self.operator), n_states)

        def compute_backward(
            log_initial: Floats,
            log_weights_in: Floats,
            index_in: Integers,
            bounds_in: Integers,
            log_likelihood: Floats,
            predicted: Floats,
            emission: Floats,
            weights: Floats,
            is_log_space: Booleans,
            cotangent: Floats,
        ) -> tuple[Floats, Floats, Floats]:
            initial_counts = np.zeros((1, log_initial.shape[0], log_initial.shape[1]))
            log_weights = np.ascontiguousarray(log_weights_in)[None]
            index, bounds = np.ascontiguousarray(index_in), np.ascontiguousarray(bounds_in)
            n_steps, n_sequences = len(predicted), len(bounds) - 1
            if not (
                check_shapes(
                    initial_counts, log_weights, index, bounds, n_steps, n_states, n_weights
                )
                and len(emission) == n_steps
                and weights.shape == log_weights_in.shape
                and predicted.shape[1] == emission.shape[1] == n_states
                and len(log_likelihood) == len(is_log_space) == len(cotangent) == n_sequences
            ):
                raise ValueError(_SHAPE_ERROR)
            factors, log_space_count = np.empty((1, n_sequences)), 0
            for s in range(n_sequences):
                factors[0, s] = cotangent[s] if log_likelihood[s] > -math.inf else 0.0
                log_space_count += is_log_space[s]
            smoothed, counts = np.empty((1, n_steps, n_states)), np.zeros(log_weights.shape)
            unused = initial_counts  # the backward pass does not read the initial distribution
            chain = _ChainProbabilities(
                unused, np.ascontiguousarray(weights)[None], unused, log_weights
            )
            run_backward_pass(
                get_operator(),
                chain,
                index,
                bounds,
                np.ascontiguousarray(is_log_space)[None],
                np.ascontiguousarray(predicted)[None],
                np.ascontiguousarray(emission)[None],
                factors,
                False,
                smoothed,
                counts,
                log_space_count,
            )
            accumulate_first_steps(smoothed, bounds, initial_counts)
            return initial_counts[0], counts[0], smoothed[0]

        return compute_backward


class Simulate(KernelOp):
    """(initial, weights, index, bounds, uniforms) -> a (T,) path, from dense probabilities."""

    def make_node(
        self,
        initial: TensorLike,
        weights: TensorLike,
        index: TensorLike,
        bounds: TensorLike,
        uniforms: TensorLike,
    ) -> Apply:
        uniforms = _convert_input("uniforms", uniforms, 1)
        path = pt.tensor(dtype="int64", shape=uniforms.type.shape)
        return Apply(self, [*_convert_chain(initial, weights, index, bounds), uniforms], [path])

    def infer_shape(self, node: Apply, shapes: Shapes) -> Shapes:
        return [shapes[4]]

    def build_function(self, linker: Linker) -> OpFunction:
        n_states, n_weights = self.n_states, self.n_weights
        check_shapes = linker.load_kernel(_check_chain_shapes)
        simulate_paths = linker.load_kernel(recursions.simulate_paths)

        def simulate_path(
            initial_in: Floats,
            weights_in: Floats,
            index_in: Integers,
            bounds_in: Integers,
            uniforms: Floats,
        ) -> Integers:
            initial = np.ascontiguousarray(initial_in)[None]
            weights = np.ascontiguousarray(weights_in)[None]
            index, bounds = np.ascontiguousarray(index_in), np.ascontiguousarray(bounds_in)
            if not check_shapes(
                initial, weights, index, bounds, len(uniforms), n_states, n_weights
            ):
                raise ValueError(_SHAPE_ERROR)
            paths = np.empty((1, len(uniforms)), np.int64)
            simulate_paths(
                initial, weights, index, bounds, np.ascontiguousarray(uniforms)[None], paths
            )
            return paths[0]

        return simulate_path


def count_states(transition: TensorVariable) -> int:
    """Return K, after checking that `transition` has shape (K, K) or (T, K, K)."""
    if transition.ndim not in (2, 3):
        raise ValueError(
            f"transition must have shape (K, K) or (T, K, K), but has {transition.ndim} axes"
        )
    n_rows, n_columns = (require_length("transition", transition, axis) for axis in (-2, -1))
    if n_rows != n_columns:
        raise ValueError(
            f"transition must be square, but has {n_rows} rows and {n_columns} columns"
        )
    if not 1 <= n_rows <= MAX_STATES:
        raise ValueError(f"transition has {n_rows} states, but must have from 1 to {MAX_STATES}")
    return n_rows


def flatten_transition(
    transition: TensorVariable, n_states: int
) -> tuple[TensorVariable, TensorVariable]:
    """Return the `weights` and `index` of a (K, K) or (T, K, K) `transition`."""
    if transition.ndim == 2:
        return transition.reshape((1, n_states**2)), pt.constant(ONE_MATRIX)
    n_steps = transition.shape[0]
    return transition.reshape((n_steps, n_states**2)), pt.arange(n_steps, dtype="int64")
