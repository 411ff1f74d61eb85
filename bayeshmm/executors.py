"""Running tasks on the user's `concurrent.futures.Executor`, and cancelling them."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Executor, Future, wait
from contextlib import suppress
from pickle import PicklingError
from typing import Self

import cloudpickle

from bayeshmm import parallel
from bayeshmm.cancellation import (
    POLL_INTERVAL_SECONDS,
    Cancelled,
    CrossProcessToken,
    raise_if_cancelled,
    watch_token,
)
from bayeshmm.global_state import lock_global_state

# How long interrupted tasks have to return their partial results.
_PARTIAL_RESULT_TIMEOUT_SECONDS = 1.5

# Unpickling imports modules and rebuilds pandas objects, which both touch the warning filters.
_unpickle = lock_global_state(cloudpickle.loads)


def _run_task(function: bytes, item: bytes, token: CrossProcessToken) -> bytes:
    try:
        with watch_token(token):
            raise_if_cancelled()  # a process pool cannot withdraw the tasks in its call queue
            return bytes(cloudpickle.dumps(_unpickle(function)(_unpickle(item))))
    except Cancelled:
        raise CancelledError from None  # not every executor survives a BaseException


class TaskGroup[T, R]:
    """Calls of `function` on an executor. Leaving the context cancels the unfinished ones.

    cloudpickle carries what plain pickle cannot, such as a family defined in a notebook.
    """

    def __init__(self, executor: Executor, function: Callable[[T], R]) -> None:
        self._executor, self._function = executor, cloudpickle.dumps(function)
        self._token = CrossProcessToken()
        self.futures: list[Future[bytes]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.stop_tasks()
        for future in self.futures:
            future.cancel()

    def submit_task(self, item: T) -> Future[bytes]:
        """Submit `function(item)`, or raise `PicklingError` if `item` cannot be sent."""
        try:
            pickled_item = cloudpickle.dumps(item)
        except TypeError as error:
            raise PicklingError(str(error)) from error
        future = self._executor.submit(_run_task, self._function, pickled_item, self._token)
        self.futures.append(future)
        return future

    def stop_tasks(self) -> None:
        """Make `raise_if_cancelled` raise in every unfinished task."""
        if not all(future.done() for future in self.futures):
            self._token.set()

    def get_result(self, future: Future[bytes]) -> R:
        """Wait for a task, and return its result or raise its exception."""
        while not future.done():
            raise_if_cancelled()
            wait([future], POLL_INTERVAL_SECONDS)
        result: R = _unpickle(future.result())
        return result


def map_tasks[T, R](
    function: Callable[[T], R], items: Sequence[T], workers: parallel.Workers
) -> Iterator[R]:
    """Yield `function(item)` in order: from the executor if `workers` is one, else from threads."""
    if not isinstance(workers, Executor):
        yield from parallel.map_parallel(function, items, workers)
        return
    with TaskGroup(workers, function) as group:
        yield from map(group.get_result, [group.submit_task(item) for item in items])


def map_until_interrupted[T, R](
    function: Callable[[T], R], items: Sequence[T], executor: Executor
) -> list[R]:
    """Return `function(item)` in order, or after Ctrl-C the results that the tasks still return."""
    with TaskGroup(executor, function) as group:
        with suppress(KeyboardInterrupt):
            return list(map(group.get_result, [group.submit_task(item) for item in items]))
        group.stop_tasks()
        wait(group.futures, _PARTIAL_RESULT_TIMEOUT_SECONDS)
        returned = [future for future in group.futures if future.done() and not future.cancelled()]
        return [group.get_result(future) for future in returned if future.exception() is None]
