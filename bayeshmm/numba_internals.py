"""Every use of Numba's private API: its compiler lock, disk cache and code generation context.

Numba has an upper version bound for the sake of this module. Before raising it, run
`tests/pymc_backend/test_private_apis.py` and `tests/test_cache.py`.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cache, reduce
from hashlib import sha256
from typing import cast, override

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils, event
from numba.core.base import BaseContext
from numba.core.caching import FunctionCache, NullCache
from numba.core.codegen import Codegen, get_host_cpu_features
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.dispatcher import Dispatcher
from numba.core.types.containers import StarArgTuple
from numba.core.typing import Signature
from numba.extending import intrinsic

type CodeGenerator = Callable[
    [BaseContext, ir.IRBuilder, Signature, Sequence[ir.Value]], ir.Value | None
]
# What the definition of an `intrinsic` returns.
type Intrinsic = tuple[Signature, CodeGenerator]

# Numba's wrapper releases this `RLock` in Python code, which Ctrl-C can interrupt.
COMPILER_LOCK = global_compiler_lock._lock
# The `njit` options that disable allocation and reference counting.
NO_RUNTIME_OPTIONS = {"_nrt": False}

unpack_struct = cgutils.unpack_tuple
pack_struct = cgutils.make_anonymous_struct


def is_compiler_lock_held() -> bool:
    """Return whether the current thread holds `COMPILER_LOCK`."""
    return bool(global_compiler_lock.is_locked())


class _CompilerPassListener(event.Listener):
    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback

    def on_start(self, _: event.Event) -> None:
        self._callback()

    def on_end(self, _: event.Event) -> None:
        pass


def install_pass_callback(callback: Callable[[], None]) -> AbstractContextManager[object]:
    """Return a context in which `callback` runs before each compiler pass, on any thread."""
    return event.install_listener("numba:run_pass", _CompilerPassListener(callback))


def get_target_features() -> str:
    """Return the CPU features that Numba compiles for, which are part of every cache key.

    They are not the host's under `NUMBA_CPU_NAME=generic` or `NUMBA_CPU_FEATURES`. Compiled code
    that depended on the host's would be loaded on other CPUs under the same key.
    """
    return str(get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES)


@cache
def get_target_digest() -> str:
    """Return a hash of the target CPU, for cache file names.

    Numba numbers the data files of one name without a lock, so two kinds of CPU that fill a shared
    cache at once could otherwise load each other's machine code.
    """
    target = config.CPU_NAME or binding.get_host_cpu_name(), get_target_features()
    return sha256(repr(target).encode()).hexdigest()[:6]


class RecoveringCache(FunctionCache):
    """Recompiles and overwrites an entry that cannot be read, and skips one it cannot write."""

    @classmethod
    def attach_to(cls, dispatcher: Dispatcher) -> None:
        """Give `dispatcher` a cache of this class, or no cache if no directory is writable."""
        try:
            function_cache = cls(dispatcher.py_func)
        except RuntimeError as error:
            if "no locator available" not in str(error):
                raise
            function_cache = NullCache()
        dispatcher._cache = function_cache  # type: ignore[attr-defined]

    @override
    def _load_overload(self, sig: object, target_context: BaseContext) -> CompileResult | None:
        try:
            return super()._load_overload(sig, target_context)
        except Exception:  # unpickling damaged bytes can raise any type
            try:
                self.flush()  # saving reads the index first
            except OSError:
                self.disable()
            return None

    @override
    def _save_overload(self, sig: object, data: CompileResult) -> None:
        with suppress(OSError):
            super()._save_overload(sig, data)


class KernelCache(RecoveringCache):
    """Loads machine code without first setting up the compiler, which takes Numba 0.3 s.

    That is safe for kernels, which call nothing in its runtime. On a miss it sets itself up.
    """

    @override
    def load_overload(self, sig: object, target_context: BaseContext) -> CompileResult | None:
        return self._load_overload(sig, target_context)

    @override
    def _index_key(self, sig: object, codegen: Codegen) -> tuple[object, ...]:
        # The name has the source and the constants. Numba's hash of an inlined closure is unstable.
        return sig, codegen.magic_tuple()


def get_array_data(
    context: BaseContext, builder: ir.IRBuilder, array_type: types.Array, array: ir.Value
) -> ir.Value:
    """Emit code that returns the data pointer of `array`."""
    return context.make_array(array_type)(context, builder, array).data


@intrinsic
def view_as_array(_: object, memory: types.Array | types.CPointer, shape: types.Type) -> Intrinsic:
    """Return an array of `shape` over a pointer or another array. It owns no memory."""
    from numba.np.arrayobj import populate_array  # slow to import, and only compiling needs it

    array_type = types.Array(memory.dtype, len(shape), "C")

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, _: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        data, sizes = values[0], unpack_struct(builder, values[1])
        if isinstance(memory, types.Array):
            data = get_array_data(context, builder, memory, data)
        item_size = context.get_constant(types.intp, context.get_abi_sizeof(data.type.pointee))
        strides = [reduce(builder.mul, sizes[axis + 1 :], item_size) for axis in range(len(sizes))]
        array = context.make_array(array_type)(context, builder)
        populate_array(array, data, sizes, strides, item_size, meminfo=None)
        return array._getvalue()

    return array_type(memory, types.UniTuple(types.intp, len(shape))), generate_code


def build_external_call[R](kernel: Callable[..., R]) -> Callable[..., R]:
    """Return an intrinsic that calls a kernel's machine code by symbol name, like a C function.

    Numba would otherwise copy the kernel into every caller, and optimize it again in each. A
    symbol name, unlike an address, can be cached on disk. This call defines the symbol, so it must
    precede the loading of any cached caller.
    """
    dispatcher = cast(Dispatcher, kernel)
    (compiled,) = dispatcher.overloads.values()
    return_type, argument_types = compiled.signature.return_type, compiled.signature.args
    symbol = f"bayeshmm_{dispatcher.py_func.__qualname__}"
    address = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
    binding.add_symbol(symbol, address)

    def generate_code(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        arguments = [
            context.cast(builder, value, actual_type, expected_type)
            for value, actual_type, expected_type in zip(
                unpack_struct(builder, values[0]), signature.args[0], argument_types, strict=True
            )
        ]
        function_type = context.call_conv.get_function_type(return_type, argument_types)
        function = cgutils.get_or_insert_function(builder.module, function_type, symbol)
        # Kernels cannot raise, so there is no status to check.
        _, result = context.call_conv.call_function(
            builder, function, return_type, argument_types, arguments
        )
        return result

    @intrinsic
    def call_kernel(_: object, *arguments: types.Type) -> Intrinsic:
        return return_type(StarArgTuple.from_types(arguments)), generate_code

    return call_kernel
