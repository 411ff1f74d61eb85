"""Timers, core limits and table output for the benchmarks."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

from threadpoolctl import threadpool_limits

type Task = Callable[[], object]
type Row = dict[str, object]


def time_call[T](function: Callable[[], T]) -> tuple[float, T]:
    """Return the duration of one call in seconds, and its result."""
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def time_repeated_calls(task: Task, min_seconds: float, min_calls: int = 1) -> list[float]:
    """Return the duration of each call, repeating until both minimums are reached."""
    durations, total = [], 0.0
    while len(durations) < min_calls or total < min_seconds:
        durations.append(time_call(task)[0])
        total += durations[-1]
    return durations


def measure_min_time(task: Task, min_seconds: float = 0.15) -> float:
    """Return the minimum duration of at least two calls, after one warm-up call."""
    task()
    return min(time_repeated_calls(task, min_seconds, min_calls=2))


@contextmanager
def use_one_core() -> Iterator[None]:
    """Restrict this thread, and the threads and processes that it starts, to one core (Linux)."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        with threadpool_limits(1):
            yield
    finally:
        os.sched_setaffinity(0, cores)


def format_cell(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def print_table(rows: Iterable[Mapping[str, object]]) -> None:
    """Print `rows` as a Markdown table as they arrive, with the first row's keys as columns."""
    columns: list[str] = []
    for row in rows:
        if not columns:
            columns = list(row)
            print("| " + " | ".join(columns) + " |\n|" + "---|" * len(columns))
        cells = (format_cell(row.get(column, "")) for column in columns)
        print("| " + " | ".join(cells) + " |", flush=True)
    print(flush=True)
