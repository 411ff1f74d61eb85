"""Running independent jobs on an executor whose workers may die.

One dead worker breaks a `ProcessPoolExecutor` and fails every unfinished task, without saying which
task was at fault. Tasks start in order, so it is among the first unfinished ones. Those are retried
after all the others, in smaller rounds, until a job that kills its worker does so running alone.
"""

from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import BrokenExecutor, CancelledError, Executor, ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import batched
from pickle import PicklingError
from typing import NamedTuple, Self

from bayeshmm.cancellation import raise_if_cancelled
from bayeshmm.executors import TaskGroup
from bayeshmm.resources import get_cpu_count

# Jobs go to a worker in groups, so that sending them costs less than running them.
_MAX_JOBS_PER_TASK = 16
_MIN_TASK_COUNT = 64

# The keys of the jobs that a worker receives together.
type Task = tuple[Hashable, ...]


class Round(NamedTuple):
    """Tasks that are submitted together."""

    tasks: list[Task]
    # Whether this is one job, which was probably running when a worker died.
    isolated: bool = False


def _run_job[T, R](function: Callable[[T], R], job: T) -> R | Exception:
    raise_if_cancelled()
    try:
        return function(job)
    except Exception as error:
        return error


def _run_jobs[T, R](function: Callable[[T], R], jobs: list[T]) -> list[R | Exception]:
    return [_run_job(function, job) for job in jobs]


def _copy_process_pool(pool: ProcessPoolExecutor) -> ProcessPoolExecutor:
    """Return a new pool with the arguments of `pool`, which only private attributes hold."""
    attributes = vars(pool)
    names = ("max_workers", "mp_context", "initializer", "initargs", "max_tasks_per_child")
    return ProcessPoolExecutor(**{name: attributes[f"_{name}"] for name in names})


def _split_tasks(tasks: list[Task]) -> list[Task]:
    return [(key,) for task in tasks for key in task]


@dataclass
class Schedule:
    """The keys of the jobs that have no result yet, in the order in which to run them."""

    rounds: list[Round] = field(default_factory=list)

    @classmethod
    def from_keys(cls, keys: list[Hashable]) -> Self:
        size = max(1, min(_MAX_JOBS_PER_TASK, len(keys) // _MIN_TASK_COUNT))
        return cls([Round(list(batched(keys, size, strict=False)))])

    @property
    def pending_keys(self) -> list[Hashable]:
        return [key for round_ in self.rounds for task in round_.tasks for key in task]

    def run_jobs[T, R](
        self,
        function: Callable[[T], R],
        jobs: Mapping[Hashable, T],
        executor: Executor | None,
        record_result: Callable[[Hashable, R | Exception], None],
    ) -> Exception | None:
        """Pass each pending job's result or exception to `record_result`.

        A broken `ProcessPoolExecutor` is replaced for the rest of the call. If another executor
        breaks, or no worker can start, return its exception and leave the other jobs pending.
        """
        if executor is None:
            for key in self.pending_keys:
                record_result(key, _run_job(function, jobs[key]))
            self.rounds.clear()
            return None
        with ExitStack() as replacement_pools:
            while self.rounds:
                error = self._run_round(function, jobs, executor, record_result)
                if error is None or not self.rounds:
                    continue
                if (
                    not isinstance(error, BrokenExecutor)
                    or type(executor) is not ProcessPoolExecutor
                ):
                    return error
                executor = replacement_pools.enter_context(_copy_process_pool(executor))
                # If even a trivial task fails, as with a failing initializer, no job is at fault.
                if isinstance(startup_error := executor.submit(int).exception(), Exception):
                    return startup_error
        return None

    def _run_round[T, R](
        self,
        function: Callable[[T], R],
        jobs: Mapping[Hashable, T],
        executor: Executor,
        record_result: Callable[[Hashable, R | Exception], None],
    ) -> Exception | None:
        """Run the first round, reschedule what it leaves, and return the executor's failure."""
        tasks, isolated = self.rounds.pop(0)
        executor_error: Exception | None = None
        lost_tasks: list[Task] = []
        unstarted_tasks: list[Task] = []

        def record_failure(task: Task, error: Exception) -> None:
            if len(task) == 1:
                record_result(task[0], error)
            else:
                self.rounds.append(Round(_split_tasks([task])))

        with TaskGroup(executor, partial(_run_jobs, function)) as group:
            futures = {}
            for task in tasks:
                try:
                    futures[task] = group.submit_task([jobs[key] for key in task])
                except RuntimeError as error:  # the executor is broken, or has been shut down
                    executor_error = error
                    unstarted_tasks.append(task)
                except PicklingError as error:
                    record_failure(task, error)
            for task, future in futures.items():
                try:
                    results = group.get_result(future)
                except BrokenExecutor as error:
                    executor_error = error
                    if isolated:
                        record_failure(task, error)
                    else:
                        lost_tasks.append(task)
                except CancelledError as error:
                    executor_error = error
                    unstarted_tasks.append(task)
                except Exception as error:  # the executor lost this task only, as Dask's does
                    record_failure(task, error)
                else:
                    for key, result in zip(task, results, strict=True):
                        record_result(key, result)
        worker_count = getattr(executor, "_max_workers", None) or get_cpu_count()
        if other_tasks := lost_tasks[worker_count:] + unstarted_tasks:
            self.rounds.insert(0, Round(other_tasks, isolated))
        self._schedule_retries(lost_tasks[:worker_count])
        return executor_error

    def _schedule_retries(self, tasks: list[Task]) -> None:
        """Append the tasks that were running when a worker died: split, or else isolated."""
        single_jobs = _split_tasks(tasks)
        if len(single_jobs) > len(tasks):
            self.rounds.append(Round(single_jobs))
        else:
            self.rounds += [Round([task], isolated=True) for task in tasks]
