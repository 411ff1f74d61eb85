"""Every use of PyTensor's private API: its Numba linker and that linker's disk cache.

PyTensor has an upper version bound for the sake of this module. Before raising it, run
`tests/pymc_backend/test_private_apis.py` and `tests/test_cache.py`.

Importing this module makes the cache tolerate damaged files and an unwritable directory, for which
PyTensor has no setting or hook. The format of the files does not change.
"""

from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType

import numba
import pytensor
from pytensor import config
from pytensor.compile.mode import Mode
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.rewriting.db import RewriteDatabaseQuery
from pytensor.link.numba.linker import NumbaLinker

from bayeshmm.global_state import GLOBAL_STATE_LOCK
from bayeshmm.numba_internals import Dispatcher, RecoveringCache

_CACHE_MODULE_NAME = "pytensor.link.numba.cache"


def _import_cache_module() -> ModuleType:
    """Import PyTensor's cache module, even if it cannot create its directory."""
    cache_directory = config.base_compiledir / "numba"
    try:
        cache_directory.mkdir(parents=True, exist_ok=True)
    except OSError:
        parameter = config._config_var_dict["base_compiledir"]  # `change_flags` rejects this flag
        with GLOBAL_STATE_LOCK, TemporaryDirectory() as temporary_directory:
            parameter.val = Path(temporary_directory)
            try:
                module = import_module(_CACHE_MODULE_NAME)
            finally:
                parameter.val = cache_directory.parent
        vars(module)["NUMBA_CACHE_PATH"] = cache_directory
    return import_module(_CACHE_MODULE_NAME)


def _build_njit_decorator(
    *signatures: object, cache: bool = False, **options: object
) -> Callable[[Callable[..., object]], Dispatcher]:
    """Return `numba.njit`'s decorator, with a `RecoveringCache` if `cache` is set."""
    if signatures or not cache:
        return numba.njit(*signatures, cache=cache, **options)

    def decorate_function(function: Callable[..., object]) -> Dispatcher:
        dispatcher = numba.njit(**options)(function)
        RecoveringCache.attach_to(dispatcher)
        return dispatcher

    return decorate_function


# The dispatch module imports the cache module, so the order matters.
_numba_cache = _import_cache_module()
_numba_dispatch = import_module("pytensor.link.numba.dispatch.basic")
vars(_numba_dispatch)["_njit"] = _build_njit_decorator


def register_numba_function(
    op_class: type[Op], build: Callable[[Op], tuple[Callable[..., object], str]]
) -> None:
    """Implement `op_class` in Numba. `build` returns an Op's Python function and its cache key."""

    @_numba_dispatch.register_funcify_and_cache_key(op_class)
    def convert_op(op: Op, node: object = None, **_: object) -> tuple[Dispatcher, str]:
        function, cache_key = build(op)
        return _numba_dispatch.numba_njit(function, fastmath=False), cache_key


class _NoGILLinker(NumbaLinker):
    """Compiles a graph to a function that releases the GIL, so that chains can share a process."""

    def fgraph_convert(
        self, fgraph: FunctionGraph, **options: object
    ) -> tuple[Dispatcher, str | None]:
        """Omit PyTensor's wrapper function, in which the whole graph would be optimized again."""
        return _numba_dispatch.numba_funcify_and_cache_key(fgraph, **options)

    def jit_compile(self, function_and_key: tuple[Dispatcher, str | None]) -> Dispatcher:
        source_function, key = function_and_key[0].py_func, function_and_key[1]
        # The cache ignores compiler options, so they must be part of the key.
        key = key and f"{key}_nogil_fastmath{int(config.numba__fastmath)}"
        namespace = source_function.__globals__ | {"__name__": __name__}
        function = _numba_cache.compile_numba_function_src(
            vars(source_function)["__source__"], source_function.__name__, namespace, cache_key=key
        )
        return _numba_dispatch.numba_njit(
            function, final_function=True, cache=key is not None, nogil=True, error_model="numpy"
        )


def build_nogil_function(
    inputs: Sequence[Variable], outputs: Sequence[Variable], rewrites: RewriteDatabaseQuery
) -> Dispatcher:
    """Return a thread-safe Numba function. Its arguments must have the exact types of `inputs`."""
    mode = Mode(_NoGILLinker(), rewrites)
    function = pytensor.function(list(inputs), list(outputs), mode, on_unused_input="ignore")
    return function.vm.jit_fn
