"""`fit_each` loses no series to a worker that dies, and resumes with the same results."""

import os
import pickle
import signal
import threading
from concurrent.futures import (
    BrokenExecutor,
    Executor,
    Future,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
)

import numpy as np
import pandas as pd
import pytest

import bayeshmm as bh
from bayeshmm import worker_failures
from tests.oracles import Y

MODEL = bh.HMM(2, bh.Normal())
# Posterior draws depend on the seed in every digit.
OPTIONS = {"method": "gibbs", "draws": 3, "tune": 0, "chains": 1, "n_starts": 1}
SERIES = {f"s{i}": Y + i for i in range(8)}
pytestmark = pytest.mark.filterwarnings("ignore::bayeshmm.FitWarning")


def fit_series(series, **options):
    return MODEL.fit_each(series, "posterior", progressbar=False, **OPTIONS | options)


def assert_same_draws(fits, names, **options):
    expected = fit_series(SERIES, **options)
    assert list(fits) == list(names)
    for name in names:
        np.testing.assert_array_equal(fits[name].draws["mu"], expected[name].draws["mu"])


class CallOnUnpickling:
    """A series that makes the worker which receives it call `function(*arguments)`."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


class FragileExecutor(Executor):
    """Runs tasks in order, and breaks permanently at a `SystemExit` or after `task_limit` tasks."""

    _max_workers = 2

    def __init__(self, task_limit=None):
        self.task_limit, self.task_count, self.broken = task_limit, 0, False

    def submit(self, function, *arguments):
        future = Future()
        self.broken |= self.task_count == self.task_limit
        self.task_count += 1
        try:
            if self.broken:
                raise SystemExit
            future.set_result(function(*arguments))
        except SystemExit:
            self.broken = True
            future.set_exception(BrokenExecutor("a worker died"))
        return future


def raise_error(error):
    raise error


@pytest.fixture(params=[1, 4], ids=["one series a task", "four series a task"])
def task_size(request, monkeypatch):
    monkeypatch.setattr(worker_failures, "_MIN_TASK_COUNT", len(SERIES) // request.param)
    return request.param


def test_one_call_resumes_the_series_that_were_not_run(task_size):
    with pytest.warns(bh.FitWarning, match="4 of 8 series were not run.*resume"):
        partial = fit_series(SERIES, executor=FragileExecutor(task_limit=4 // task_size), seed=7)
    assert (list(partial), partial.not_run) == (list(SERIES)[:4], list(SERIES)[4:])
    assert partial.errors == {}
    assert repr(partial) == "<Fits: 4 fitted, 0 failed, 4 not run>"
    for executor in (None, FragileExecutor()):
        fits = partial.resume(SERIES, executor=executor)
        assert_same_draws(fits, SERIES, seed=7)
        assert (fits.not_run, fits.errors) == ([], {})
        assert fits["s0"] is partial["s0"]


def test_a_pickled_result_resumes_and_holds_no_pending_data():
    partial = fit_series(SERIES, executor=FragileExecutor(task_limit=2))
    pickled = pickle.dumps(partial)
    assert SERIES["s1"].tobytes() in pickled
    assert SERIES["s7"].tobytes() not in pickled
    assert_same_draws(pickle.loads(pickled).resume(SERIES), SERIES)


def test_resuming_isolates_a_series_that_always_breaks_the_executor(task_size):
    series = SERIES | {"s0": CallOnUnpickling(raise_error, SystemExit())}
    fits = fit_series(series, executor=FragileExecutor())
    for _ in range(3):
        fits = fits.resume(series, executor=FragileExecutor())
    assert_same_draws(fits, list(SERIES)[1:])
    assert (list(fits.errors), fits.not_run) == (["s0"], [])


@pytest.mark.parametrize(
    "bad_series",
    [CallOnUnpickling(raise_error, ConnectionError()), threading.Lock()],
    ids=["lost task", "unpicklable"],
)
def test_a_failed_task_loses_only_the_series_at_fault(task_size, bad_series):
    class TaskLosingExecutor(Executor):
        def submit(self, function, *arguments):
            future = Future()
            try:
                future.set_result(function(*arguments))
            except ConnectionError as error:
                future.set_exception(error)
            return future

    fits = fit_series(SERIES | {"s7": bad_series}, executor=TaskLosingExecutor())
    assert_same_draws(fits, list(SERIES)[:7])
    assert (list(fits.errors), fits.not_run) == (["s7"], [])


def test_cancelled_tasks_are_listed_as_not_run():
    class CancellingExecutor(Executor):
        def submit(self, function, *arguments):
            future = Future()
            future.cancel()
            return future

    assert fit_series(SERIES, executor=CancellingExecutor()).not_run == list(SERIES)


def test_resume_accepts_a_missing_group_key():
    table = pd.DataFrame({"id": np.repeat([1.0, np.nan], len(Y)), "y": np.tile(Y, 2)})

    def split_table():
        return dict(iter(table.groupby("id", dropna=False)["y"]))

    partial = fit_series(split_table(), executor=FragileExecutor(task_limit=1))
    assert len(partial.resume(split_table())) == 2


@pytest.mark.parametrize(
    ("series", "message"),
    [
        ({"s0": Y}, "data has 1 series, but fit_each was given 8"),
        ([Y] * 8, "0 where .* given 's0'"),
    ],
)
def test_resume_rejects_other_series(series, message):
    partial = fit_series(SERIES, executor=FragileExecutor(task_limit=0))
    with pytest.raises(ValueError, match=message):
        partial.resume(series)


@pytest.mark.slow
def test_a_series_that_always_kills_its_process_does_not_block_the_others():
    series = SERIES | {"s2": CallOnUnpickling(signal.raise_signal, signal.SIGKILL)}
    with ProcessPoolExecutor(2) as pool:
        with pytest.warns(bh.FitWarning, match="1 of 8 series failed.*'s2'"):
            fits = fit_series(series, executor=pool)
        assert_same_draws(fits, [name for name in SERIES if name != "s2"])
        assert isinstance(fits.errors["s2"], BrokenExecutor)
        assert fits.not_run == []
        # The pool is permanently broken, and is replaced again.
        assert_same_draws(fit_series(SERIES, executor=pool), SERIES)


@pytest.mark.slow
def test_a_process_that_dies_once_loses_no_series(tmp_path):
    marker_path = tmp_path / "died"

    def stop_process_once(series):
        if not marker_path.exists():
            marker_path.touch()
            os._exit(1)
        return series

    with ProcessPoolExecutor(2) as pool:
        fits = fit_series(
            SERIES | {"s2": CallOnUnpickling(stop_process_once, Y + 2)}, executor=pool
        )
    assert marker_path.exists()
    assert_same_draws(fits, SERIES)


def test_pool_whose_workers_cannot_start_records_no_series_error():
    with (
        ProcessPoolExecutor(1, initializer=os._exit, initargs=(1,)) as pool,
        pytest.warns(bh.FitWarning, match="8 of 8 series were not run"),
    ):
        fits = fit_series(SERIES, executor=pool)
    assert (fits.not_run, fits.errors) == (list(SERIES), {})


def test_finished_fits_are_kept_when_the_executor_is_shut_down():
    class ClosingExecutor(ThreadPoolExecutor):
        def submit(self, *arguments):
            future = super().submit(*arguments)
            self.shutdown(wait=False)
            return future

    series = [np.random.default_rng(seed).normal(size=30) for seed in range(3)]
    with pytest.warns(bh.FitWarning, match="2 of 3 series were not run"):
        fits = bh.HMM(1, bh.Normal()).fit_each(series, executor=ClosingExecutor(1))
    assert (list(fits), fits.not_run) == ([0], [1, 2])
    assert list(fits.resume(series)) == [0, 1, 2]
