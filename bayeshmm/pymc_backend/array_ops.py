"""Ops that replace slow PyTensor graphs over the short state axis: log softmax and transposition.

PyTensor's innermost loop runs over the last axis. Over a few states it stays scalar, whereas over
time it is vectorized, and terms that depend only on the state are hoisted out of it.
"""

import math

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType
from pytensor.graph.basic import Apply
from pytensor.tensor import TensorVariable
from pytensor.tensor.elemwise import Elemwise

from bayeshmm.pymc_backend.kernel_op import KernelOp, OpFunction, Shapes, Tensors
from bayeshmm.pymc_backend.pymc_internals import CheckParameterValue
from bayeshmm.trellis.compiling import Kernel, input_array, kernel, output_array
from bayeshmm.trellis.dispatch import Linker
from bayeshmm.trellis.elementary import exp
from bayeshmm.trellis.rows import get_pointer
from bayeshmm.types import Floats

# The number of logits processed at a time, chosen to stay in the CPU cache between passes.
_BLOCK_SIZE = 1024


@kernel(input_array(1), output_array(1), output_array(1))
def _compute_log_softmax(n_states: int) -> Kernel[None]:
    """Fill `log_softmax` and `softmax`, for concatenated rows of `n_states` logits."""
    block_size, width = np.uint64(max(_BLOCK_SIZE // n_states, 1) * n_states), np.uint64(n_states)

    def run_kernel(logits: Floats, log_softmax: Floats, softmax: Floats) -> None:
        size = np.uint64(len(logits))
        for start in range(np.uint64(0), size, block_size):
            stop = min(start + block_size, size)
            for row in range(start, stop, width):
                maximum = logits[row]
                for k in range(width):
                    maximum = max(maximum, logits[row + k])
                for k in range(width):
                    log_softmax[row + k] = logits[row + k] - maximum
            for i in range(start, stop):
                softmax[i] = exp(log_softmax[i])
            for row in range(start, stop, width):
                total = 0.0
                for k in range(width):
                    total += softmax[row + k]
                shift, scale = math.log(total), 1 / total
                for k in range(width):
                    log_softmax[row + k] -= shift
                    softmax[row + k] *= scale

    return run_kernel


@kernel(input_array(1), input_array(1), output_array(1))
def _compute_log_softmax_gradient(n_states: int) -> Kernel[None]:
    """Fill `out` with the gradient with respect to the logits."""
    width = np.uint64(n_states)

    def run_kernel(cotangent: Floats, softmax: Floats, out: Floats) -> None:
        for row in range(np.uint64(0), np.uint64(len(out)), width):
            total = 0.0
            for k in range(width):
                total += cotangent[row + k]
            for k in range(width):
                out[row + k] = cotangent[row + k] - total * softmax[row + k]

    return run_kernel


class LogSoftmax(KernelOp):
    """(M, K, K) logits -> their log softmax and their softmax, along the last axis.

    This is most of the cost of time-varying transitions. PyTensor's version uses reductions along
    the short axis, and an `exp` that is not vectorized.
    """

    def make_node(self, logits: TensorVariable) -> Apply:
        logits = pt.specify_shape(pt.cast(logits, "float64"), (None, None, self.n_states))
        return Apply(self, [logits], [logits.type(), logits.type()])

    def infer_shape(self, node: Apply, shapes: Shapes) -> Shapes:
        return [shapes[0], shapes[0]]

    def pullback(self, inputs: Tensors, outputs: Tensors, cotangents: Tensors) -> Tensors:
        softmax = outputs[1]
        # A cotangent of the softmax acts on the log softmax after multiplication by the softmax.
        terms = [
            cotangent if factor is None else cotangent * factor
            for cotangent, factor in zip(cotangents, (None, softmax), strict=True)
            if not isinstance(cotangent.type, DisconnectedType)
        ]
        return [LogSoftmaxGradient(self.n_states)(sum(terms[1:], terms[0]), softmax)]

    def build_function(self, linker: Linker) -> OpFunction:
        run_kernel = linker.load_kernel(_compute_log_softmax, self.n_states)

        def compute_log_softmax(logits: Floats) -> tuple[Floats, Floats]:
            log_softmax, softmax = np.empty(logits.shape), np.empty(logits.shape)
            run_kernel(np.ascontiguousarray(logits).ravel(), log_softmax.ravel(), softmax.ravel())
            return log_softmax, softmax

        return compute_log_softmax


class LogSoftmaxGradient(KernelOp):
    """(cotangent of the log softmax, softmax) -> the gradient with respect to the logits."""

    def make_node(self, cotangent: TensorVariable, softmax: TensorVariable) -> Apply:
        return Apply(self, [cotangent, softmax], [softmax.type()])

    def infer_shape(self, node: Apply, shapes: Shapes) -> Shapes:
        return [shapes[1]]

    def build_function(self, linker: Linker) -> OpFunction:
        run_kernel = linker.load_kernel(_compute_log_softmax_gradient, self.n_states)

        def compute_gradient(cotangent: Floats, softmax: Floats) -> Floats:
            if cotangent.shape != softmax.shape:
                raise ValueError("the cotangent does not have the shape of the softmax")
            out = np.empty(softmax.shape)
            flat_cotangent = np.ascontiguousarray(cotangent).ravel()
            run_kernel(flat_cotangent, np.ascontiguousarray(softmax).ravel(), out.ravel())
            return out

        return compute_gradient


@kernel(input_array(2), output_array(2))
def _transpose_matrix(n_states: int, to_time_major: bool) -> Kernel[None]:
    """Copy a (K, T) `matrix` to a (T, K) `out`, or the reverse."""

    def run_kernel(matrix: Floats, out: Floats) -> None:
        source, target = get_pointer(matrix, 0), get_pointer(out, 0)
        n_steps = matrix.size // n_states
        for t in range(n_steps):
            for k in range(n_states):
                if to_time_major:
                    target[t * n_states + k] = source[k * n_steps + t]
                else:
                    target[k * n_steps + t] = source[t * n_states + k]

    return run_kernel


class Transposition(KernelOp):
    """A contiguous, transposed copy. Unlike a view, no rewrite lifts it through the graph."""

    to_time_major: bool

    def make_node(self, matrix: TensorVariable) -> Apply:
        shape = (self.n_states, None) if self.to_time_major else (None, self.n_states)
        matrix = pt.specify_shape(matrix, shape)
        return Apply(self, [matrix], [pt.tensor(dtype="float64", shape=matrix.type.shape[::-1])])

    def infer_shape(self, node: Apply, shapes: Shapes) -> Shapes:
        return [tuple(shapes[0])[::-1]]

    def pullback(self, inputs: Tensors, outputs: Tensors, cotangents: Tensors) -> Tensors:
        inverse = ToStateMajor if self.to_time_major else ToTimeMajor
        return [inverse(self.n_states)(cotangents[0])]

    def build_function(self, linker: Linker) -> OpFunction:
        run_kernel = linker.load_kernel(_transpose_matrix, self.n_states, self.to_time_major)

        def transpose_matrix(matrix: Floats) -> Floats:
            out = np.empty((matrix.shape[1], matrix.shape[0]))
            run_kernel(np.ascontiguousarray(matrix), out)
            return out

        return transpose_matrix


class ToTimeMajor(Transposition):
    """(K, T) -> (T, K)."""

    to_time_major = True


class ToStateMajor(Transposition):
    """(T, K) -> (K, T)."""

    to_time_major = False


def rewrite_as_state_major(log_emission: TensorVariable, n_states: int) -> TensorVariable:
    """Return an equal (T, K) tensor that is computed as (K, T) and then transposed.

    This applies to an elementwise graph whose inputs each vary along at most one axis. Any other
    is returned unchanged.
    """
    transposed: dict[TensorVariable, TensorVariable | None] = {}

    def transpose_graph(variable: TensorVariable) -> TensorVariable | None:
        if variable not in transposed:
            transposed[variable] = None
            if any(variable.type.broadcastable):
                transposed[variable] = variable.T
            elif isinstance(op := variable.owner_op, Elemwise | CheckParameterValue):
                inputs = [
                    transpose_graph(x) if getattr(x, "ndim", 0) else x
                    for x in variable.owner.inputs
                ]
                if all(x is not None for x in inputs):
                    transposed[variable] = op.make_node(*inputs).outputs[variable.index]
        return transposed[variable]

    state_major = None if any(log_emission.type.broadcastable) else transpose_graph(log_emission)
    return log_emission if state_major is None else ToTimeMajor(n_states)(state_major)
