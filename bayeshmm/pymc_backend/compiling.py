"""Evaluation of graphs in float64 without compilation, for calls that must start quickly."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, overload

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile.mode import Mode, get_mode
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable
from pytensor.tensor import TensorVariable

from bayeshmm.global_state import GLOBAL_STATE_LOCK
from bayeshmm.pymc_backend.pymc_internals import collect_default_updates, reseed_rngs

# The name, dtype and static shape of each input.
type _InputTypes = tuple[tuple[str, str, tuple[int | None, ...]], ...]

# NumPy evaluates each node. An invalid parameter then gives NaN for its own entry only.
_INTERPRETED_MODE = get_mode("FAST_COMPILE").including("stabilize", "local_remove_check_parameter")
_UNOPTIMIZED_MODE = Mode(linker="py", optimizer="minimum_compile")
# PyTensor fails to restore these if Ctrl-C arrives while it is setting or restoring them.
_FLAGS_TO_RESTORE = ("mode", "cxx", "optdb__max_use_ratio", "traceback__limit")


@contextmanager
def use_float64() -> Iterator[str]:
    """Build or compile graphs in float64, on one thread at a time. Yield the previous `floatX`."""
    with GLOBAL_STATE_LOCK:
        previous_dtype = pytensor.config.floatX
        flags = {name: getattr(pytensor.config, name) for name in _FLAGS_TO_RESTORE}
        with pytensor.config.change_flags(floatX="float64", warn_float64="ignore", **flags):
            yield previous_dtype


@overload
def evaluate_graph(variables: list[Variable]) -> list[np.ndarray]: ...
@overload
def evaluate_graph(variables: Variable) -> np.ndarray: ...
@use_float64()
def evaluate_graph(variables: Variable | list[Variable]) -> np.ndarray | list[np.ndarray]:
    """Return the value of a graph that has no inputs, or a list of values for a list of graphs."""
    with np.errstate(all="ignore"):
        return pytensor.function([], variables, mode=_UNOPTIMIZED_MODE)()


class _SeedableFunction(NamedTuple):
    """A PyTensor function, and the random generators in its graph."""

    function: Callable[..., np.ndarray]
    generators: list[SharedVariable]

    def __call__(self, rng: np.random.Generator | None, arrays: Iterable[np.ndarray]) -> np.ndarray:
        if rng is not None:
            reseed_rngs(self.generators, int(rng.integers(2**62)))
        with np.errstate(all="ignore"):
            return self.function(*arrays)


class ArrayFunction:
    """A function of tensors, applied to arrays by the interpreter with NumPy's broadcasting.

    `build_graph` takes tensors by keyword and returns a tensor or a list of them. A call takes
    arrays by the same keywords, and `rng` seeds any random variables in the graph.
    """

    def __init__(self, build_graph: Callable[..., TensorVariable | list[TensorVariable]]) -> None:
        self._build_graph = build_graph
        self._functions: dict[_InputTypes, _SeedableFunction] = {}
        # A PyTensor function has one set of buffers.
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._build_graph,)

    def __call__(self, rng: np.random.Generator | None = None, **arrays: np.ndarray) -> np.ndarray:
        input_types = tuple(
            (name, str(array.dtype), tuple(1 if length == 1 else None for length in array.shape))
            for name, array in arrays.items()
        )
        if input_types not in self._functions:
            with use_float64():
                if input_types not in self._functions:
                    # An Op with an inner graph compiles it on the first call, so lock that too.
                    function = self._build_function(input_types)
                    result = function(rng, arrays.values())
                    self._functions[input_types] = function
                    return result
        with self._lock:
            return self._functions[input_types](rng, arrays.values())

    def _build_function(self, input_types: _InputTypes) -> _SeedableFunction:
        inputs = [pt.tensor(name, dtype=dtype, shape=shape) for name, dtype, shape in input_types]
        outputs = self._build_graph(**{tensor.name: tensor for tensor in inputs})
        updates = collect_default_updates(outputs, inputs=inputs)
        function = pytensor.function(
            inputs, outputs, _INTERPRETED_MODE, updates, on_unused_input="ignore"
        )
        return _SeedableFunction(function, list(updates))
