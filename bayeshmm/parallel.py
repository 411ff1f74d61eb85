"""Splitting work into batches and running it on threads. No result depends on their number."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from contextvars import copy_context
from functools import cache
from itertools import islice
from queue import Empty, SimpleQueue

import numpy as np
from numpy.typing import NDArray

from bayeshmm.cancellation import raise_if_cancelled, watch_token
from bayeshmm.global_state import is_lock_held
from bayeshmm.resources import get_cpu_count
from bayeshmm.validation import validate_count

# Arrays of this many elements fit in the CPU cache, and take long enough that threads seldom wait
# for the GIL.
BATCH_CELLS = 2**18
_LARGEST_REUSED_BYTES = 31 * 2**20

# The most threads to use (None for all), or an executor for the work that can be sent to one.
type Workers = int | Executor | None


def resolve_workers(cores: int | None, executor: Executor | None) -> Workers:
    """Return `executor` if it is given, and otherwise the validated thread count `cores`."""
    if executor is not None and not isinstance(executor, Executor):
        raise TypeError(f"executor must be a concurrent.futures.Executor, got {executor!r:.80}")
    return executor or (None if cores is None else validate_count("cores", cores))


def count_workers(cores: Workers) -> int:
    """Return the number of local threads that `cores` allows."""
    if cores is not None and not isinstance(cores, Executor):
        return validate_count("cores", cores)
    return get_cpu_count()


def split_batches(n_items: int, item_size: int) -> list[slice]:
    """Return slices of batches that fit in the CPU cache: one, or an even number of equal size."""
    n_batches = min(n_items, 1)
    if n_items * item_size > BATCH_CELLS // 4:  # with less, a second thread would only wait
        size = max(1, BATCH_CELLS // item_size)
        n_batches = min(n_items, 2 * math.ceil(n_items / (2 * size)))
    return [
        slice(i * n_items // n_batches, (i + 1) * n_items // n_batches) for i in range(n_batches)
    ]


def split_sequence_batches(bounds: NDArray[np.int64], step_size: int) -> NDArray[np.intp]:
    """Return the indexes into `bounds` that split whole sequences as `split_batches` would."""
    ends = [part.stop for part in split_batches(int(bounds[-1]), step_size)]
    return np.unique(np.searchsorted(bounds, [0, *ends]))


@cache
def raise_mmap_threshold() -> None:
    """Free one large untouched block, so that glibc reuses the memory of later arrays.

    glibc returns freed memory to the system above twice the largest block that has been freed,
    up to 32 MB. Mapping three arrays again for every batch takes longer than filling them.
    """
    np.empty(_LARGEST_REUSED_BYTES, dtype=np.uint8)


def map_parallel[T, R](
    work: Callable[[T], R],
    items: Sequence[T],
    cores: Workers = None,
    stop: threading.Event | None = None,
) -> Iterator[R]:
    """Yield `work(item)` in order, on threads, holding only a few results at a time.

    `stop` is set on an error or an interrupt, for long work to watch.
    """
    raise_mmap_threshold()
    n_threads = min(count_workers(cores), len(items)) if len(items) > 1 else 1
    # Another thread would deadlock if it needed a lock that this one holds.
    if n_threads <= 1 or is_lock_held():
        for item in items:
            raise_if_cancelled()
            yield work(item)
    else:
        yield from _map_on_threads(work, items, n_threads, stop or threading.Event())


def _map_on_threads[T, R](
    work: Callable[[T], R], items: Sequence[T], n_threads: int, stop: threading.Event
) -> Iterator[R]:
    """Yield `work(item)` in order. The caller works too: a waiting one contends for the GIL."""
    waiting: SimpleQueue[int | None] = SimpleQueue()
    progressed: SimpleQueue[None] = SimpleQueue()
    results: dict[int, R] = {}
    errors: dict[int, BaseException] = {}
    cancelled = threading.Event()

    def run_item(position: int, caught_type: type[BaseException]) -> None:
        try:
            raise_if_cancelled()
            results[position] = work(items[position])
        except caught_type as error:  # raised in its turn, so the first is the same on any cores
            errors[position] = error
            stop.set()

    def run_worker() -> None:
        with watch_token(cancelled):
            for position in iter(waiting.get, None):
                run_item(position, BaseException)
                progressed.put(None)

    threads, upcoming = [], iter(range(len(items)))
    try:
        for position in islice(upcoming, 2 * n_threads + 1):
            waiting.put(position)
        for _ in range(n_threads - 1):
            thread = threading.Thread(target=copy_context().run, args=(run_worker,), daemon=True)
            thread.start()
            threads.append(thread)
        for position in range(len(items)):
            while position not in results:
                if position in errors:
                    raise errors.pop(position)
                try:
                    unclaimed = waiting.get_nowait()
                except Empty:
                    unclaimed = progressed.get()
                if unclaimed is not None:
                    run_item(unclaimed, Exception)
            for next_position in islice(upcoming, 1):
                waiting.put(next_position)
            yield results.pop(position)
    except BaseException:
        stop.set()
        raise
    finally:
        cancelled.set()
        with suppress(Empty):
            while True:
                waiting.get_nowait()
        for _ in range(n_threads - 1):
            waiting.put(None)
        for thread in threads:
            thread.join()


@contextmanager
def show_progress(description: str, total: int, show: bool) -> Iterator[Callable[[int], None]]:
    """Show a transient progress bar, and yield the function that advances it."""
    if not show:
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(description, total=total)
        yield lambda steps: bar.advance(task, steps)
