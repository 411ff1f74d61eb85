"""The base class of Ops whose one implementation runs both in Python and in Numba."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from hashlib import sha256
from importlib import import_module

import numba
import numpy as np
from pytensor.compile.mode import optdb
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.graph.rewriting.basic import in2out, node_rewriter
from pytensor.tensor import TensorVariable

from bayeshmm import parallel
from bayeshmm.numba_internals import build_external_call, get_target_digest
from bayeshmm.pymc_backend.pytensor_internals import register_numba_function
from bayeshmm.trellis import dispatch
from bayeshmm.trellis.compiling import Kernel, KernelFactory, hash_sources
from bayeshmm.trellis.dispatch import PYTHON_LINKER, Linker
from bayeshmm.trellis.operators import DENSE, TransitionOperator

# Takes an Op's input arrays, and returns its output, or a tuple of several.
type OpFunction = Callable[..., np.ndarray | tuple[np.ndarray, ...]]
type Shapes = Sequence[tuple[TensorVariable | int, ...]]
type Tensors = Sequence[TensorVariable]


class KernelOp(Op):
    """An Op that allocates its outputs and calls kernels, specialized for one kind of chain.

    `n_states`, `operator` and `n_weights`, the number of weights of one step, are compile-time
    constants. A subclass implements `make_node`, `infer_shape` and `build_function`.
    """

    __props__ = ("n_states", "n_weights", "operator_key")

    def __init__(
        self, n_states: int, operator: TransitionOperator = DENSE, n_weights: int | None = None
    ) -> None:
        self.n_states, self.operator, self.n_weights = n_states, operator, n_weights or n_states**2
        digests = (sha256(array.tobytes()).hexdigest()[:16] for array in operator)
        self.operator_key = (type(operator).__name__, *digests)

    @abstractmethod
    def build_function(self, linker: Linker) -> OpFunction:
        """Return the implementation, in the subset of Python that Numba compiles."""

    def perform(
        self, node: Apply, inputs: Sequence[np.ndarray], output_storage: Sequence[list[object]]
    ) -> None:
        results = build_python_function(self)(*inputs)
        outputs = results if isinstance(results, tuple) else [results]
        for cell, output in zip(output_storage, outputs, strict=True):
            cell[0] = output


@cache
def build_python_function(op: KernelOp) -> OpFunction:
    """Return the implementation of `op` for the interpreter."""
    return op.build_function(PYTHON_LINKER)


class _NumbaLinker:
    """Links for compiled code: kernels are called by symbol name, and helpers are inlined.

    PyTensor builds every Op's function before it loads a cached graph, so the symbols are defined
    in time.
    """

    @staticmethod
    @cache
    def load_kernel[R](factory: KernelFactory[R], *constants: Hashable) -> Kernel[R]:
        return build_external_call(factory(*constants))

    def wrap_function[R](self, function: Callable[..., R]) -> Callable[..., R]:
        return numba.njit(function, inline="always")


_NUMBA_LINKER: Linker = _NumbaLinker()


def _build_numba_function(op: KernelOp) -> tuple[OpFunction, str]:
    """Return the implementation of `op` for Numba, and a cache key that covers all its source."""
    parallel.raise_mmap_threshold()
    modules = (__name__, type(op).__module__, dispatch.__name__)
    properties = [getattr(op, name) for name in op.__props__]
    key = (type(op).__name__, properties, [hash_sources(m) for m in modules], get_target_digest())
    return op.build_function(_NUMBA_LINKER), sha256(repr(key).encode()).hexdigest()


@node_rewriter([KernelOp])
def _load_jax_dispatch(*_: object) -> None:
    """Register the JAX implementations. Only JAX mode runs this rewrite, so only it imports JAX."""
    import_module("bayeshmm.pymc_backend.jax_dispatch")


register_numba_function(KernelOp, _build_numba_function)
optdb.register("bayeshmm_load_jax_dispatch", in2out(_load_jax_dispatch), "jax", position=0.1)
