"""The lock for library calls that change process-wide state and then restore it.

Numba, PyTensor, ArviZ, pandas and xarray use `warnings.catch_warnings`, and PyTensor uses
`config.change_flags` whenever it builds a graph. If two threads overlap in such blocks, the last to
exit restores the other's temporary state permanently. Numba compiles under a reentrant lock of its
own, so every other such call that can run on a worker thread takes that same lock.

Never wait for another thread while holding it, as computing lazy data would: that thread may need
to compile.
"""

import os
from collections.abc import Callable
from functools import wraps

from bayeshmm.numba_internals import COMPILER_LOCK, is_compiler_lock_held

GLOBAL_STATE_LOCK = COMPILER_LOCK

if hasattr(os, "register_at_fork"):  # the thread that holds the lock does not exist in a child
    os.register_at_fork(after_in_child=GLOBAL_STATE_LOCK._at_fork_reinit)


def is_lock_held() -> bool:
    """Return whether the current thread holds `GLOBAL_STATE_LOCK`."""
    return is_compiler_lock_held()


def lock_global_state[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate `function` to run under `GLOBAL_STATE_LOCK`."""

    @wraps(function)
    def call_locked(*args: P.args, **kwargs: P.kwargs) -> R:
        with GLOBAL_STATE_LOCK:
            return function(*args, **kwargs)

    return call_locked
