"""The `kernel` decorator: Numba code without the GIL or the runtime, cached on disk by source."""

import sys
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from functools import cache, wraps
from hashlib import sha256
from inspect import unwrap
from pathlib import Path

import numba
from numba import types

from bayeshmm import numba_internals
from bayeshmm.cancellation import defer_interrupts, raise_if_cancelled
from bayeshmm.global_state import GLOBAL_STATE_LOCK
from bayeshmm.numba_internals import NO_RUNTIME_OPTIONS, Dispatcher, KernelCache, get_target_digest

# A compiled function. Its argument types are those passed to `kernel`.
type Kernel[R] = Callable[..., R]
# Takes compile-time constants, such as the number of states, and returns the kernel for them.
type KernelFactory[R] = Callable[..., Kernel[R]]

# Only fused multiply-add: the other fast-math flags assume that -inf and NaN never occur.
# Without the runtime nothing can allocate, and no hot loop counts references.
_OPTIONS = {"error_model": "numpy", "fastmath": {"contract"}, **NO_RUNTIME_OPTIONS}
INLINE_OPTIONS = _OPTIONS | {
    "forceinline": True,
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}

# No kernel contains code from these modules, so editing them does not invalidate the cache.
_MODULES_WITHOUT_KERNEL_CODE = ("__init__", "arrays", "batch", "chunks", "dispatch")

inline = numba.njit(**INLINE_OPTIONS)


@cache
def hash_sources(module: str) -> str:
    """Hash `module` and the code that kernels inline, since Numba misses edits to callees."""
    package = sorted(Path(__file__).parent.glob("*.py"))
    paths = [path for path in package if path.stem not in _MODULES_WITHOUT_KERNEL_CODE]
    paths += [Path(numba_internals.__file__), Path(str(sys.modules[module].__file__))]
    return sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:12]


@cache
def _print_compilation_notice() -> None:
    print("bayeshmm: compiling; the result is cached for later runs.", file=sys.stderr)


def compile_signature(dispatcher: Dispatcher, signature: tuple[types.Type, ...]) -> None:
    """Load `dispatcher`'s code for `signature` from the cache, or else compile it.

    Ctrl-C is deferred to the start of the next compiler pass. It would often arrive in one of
    LLVM's ctypes callbacks, which discard exceptions.
    """
    deliver_interrupts: Callable[[], None] | None = None

    def start_pass() -> None:
        nonlocal deliver_interrupts
        if deliver_interrupts is None:
            _print_compilation_notice()
            deliver_interrupts = exit_stack.enter_context(defer_interrupts())
        deliver_interrupts()
        raise_if_cancelled()

    with (
        GLOBAL_STATE_LOCK,  # callbacks are global, and this one is for the current thread only
        ExitStack() as exit_stack,
        numba_internals.install_pass_callback(start_pass),
    ):
        dispatcher.compile(signature)


def input_array(ndim: int, dtype: types.Type = types.float64) -> types.Array:
    """Return the type of a contiguous input. Writable arrays convert to it without recompiling."""
    return types.Array(dtype, ndim, "C", readonly=True)


def output_array(ndim: int, dtype: types.Type = types.float64) -> types.Array:
    """Return the type of a contiguous output."""
    return types.Array(dtype, ndim, "C")


def kernel[R](*argument_types: types.Type) -> Callable[[KernelFactory[R]], KernelFactory[R]]:
    """Decorate a factory whose arguments are the compile-time constants of the function it returns.

    The decorated factory compiles, or loads from disk, on its first call with those constants. A
    constant that is an operator class adds a leading argument of that class to `argument_types`.
    """

    def decorate_factory(factory: KernelFactory[R]) -> KernelFactory[R]:
        @cache
        @wraps(factory)
        def build_kernel(*constants: Hashable) -> Kernel[R]:
            function = factory(*constants)
            labels = [getattr(constant, "__name__", str(constant)) for constant in constants]
            # Numba names cache files after the function.
            function.__qualname__ = "_".join(
                [factory.__name__, *labels, hash_sources(factory.__module__), get_target_digest()]
            )
            operators = [c.get_numba_type() for c in constants if hasattr(c, "get_numba_type")]
            dispatcher = numba.njit(nogil=True, no_cfunc_wrapper=True, **_OPTIONS)(function)
            KernelCache.attach_to(dispatcher)
            compile_signature(dispatcher, (*operators, *argument_types))
            dispatcher.disable_compile()
            return dispatcher

        return build_kernel

    return decorate_factory


@cache
def build_inline_kernel[R](factory: KernelFactory[R], *constants: Hashable) -> Kernel[R]:
    """Return a kernel's function, for another kernel to inline."""
    return inline(unwrap(factory)(*constants))
