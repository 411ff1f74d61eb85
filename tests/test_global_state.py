"""Work on threads leaves the process's settings as it found them."""

import logging
import os
import random
import signal
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import dask.array as da
import matplotlib as mpl
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest
import xarray as xr
from pytensor.configparser import _ChangeFlagsDecorator
from threadpoolctl import threadpool_info

import bayeshmm as bh
from bayeshmm import parallel
from bayeshmm.global_state import GLOBAL_STATE_LOCK
from tests.classifier.words import generate_words
from tests.oracles import Y

MODEL = bh.HMM(2, bh.Normal())
SHORT_RUN = {"draws": 20, "tune": 20, "chains": 2}
QUICK_SEARCH = {"n_starts": 2, "max_iter": 3}
TABLE = pd.DataFrame(
    {"y": Y, "x": np.cos(np.arange(80)), "g": ["a", "b"] * 40}, pd.date_range("2020", periods=80)
)
pytestmark = pytest.mark.filterwarnings("ignore::bayeshmm.FitWarning")


def get_global_state():
    flags = ("floatX", "warn_float64", "mode", "cxx", "optdb__max_use_ratio", "traceback__limit")
    return {
        "warnings": (list(warnings.filters), warnings.showwarning, warnings._showwarnmsg_impl),
        "pytensor": {name: getattr(pytensor.config, name) for name in flags},
        "blas": [library["num_threads"] for library in threadpool_info()],
        "logging": [logging.getLogger(name).level for name in ("", "pymc", "pytensor", "numba")],
        "random": (random.getstate(), np.random.get_state()[1].tolist()),  # noqa: NPY002
        "rcParams": dict.copy(mpl.rcParams),
        "numpy": np.geterr(),
        "process": (dict(os.environ), sys.stdout, sys.stderr, signal.getsignal(signal.SIGINT)),
    }


def record_overlaps(monkeypatch):
    """Return a list that gains an entry when two threads are inside save-and-restore blocks."""
    overlaps, inside = [], []

    def wrap_function(context_class):
        enter, exit_ = context_class.__enter__, context_class.__exit__

        def record_enter(self):
            if set(inside) - {threading.get_ident()}:
                overlaps.append(sys._getframe(1).f_code.co_qualname)
            inside.append(threading.get_ident())
            result = enter(self)
            time.sleep(0.0005)  # lets another thread run
            return result

        def record_exit(self, *arguments):
            exit_(self, *arguments)
            inside.remove(threading.get_ident())

        monkeypatch.setattr(context_class, "__enter__", record_enter)
        monkeypatch.setattr(context_class, "__exit__", record_exit)

    wrap_function(warnings.catch_warnings)
    wrap_function(_ChangeFlagsDecorator)
    return overlaps


def run_lfo(executor):
    fit = MODEL.fit_ml(Y)
    options = {"min_observations": 76, "progressbar": False, "n_starts": 1}
    list(executor.map(lambda _: fit.lfo(**options), range(2)))


CONCURRENT_CALLS = {
    "mixture classifier": lambda _: bh.Classifier(
        bh.HMM(2, bh.Mixture(bh.Normal(), 2)), cores=3, options={"n_starts": 8, "max_iter": 3}
    ).fit(*generate_words(10)),
    "diagnostics": lambda executor: MODEL.fit_each(
        [TABLE["y"]] * 4, "posterior", executor=executor, method="gibbs", **SHORT_RUN
    ),
    "nuts": lambda executor: MODEL.fit_each([Y] * 2, "posterior", executor=executor, **SHORT_RUN),
    "pymc prior": lambda executor: bh.HMM(2, bh.Normal(sigma=pm.HalfNormal.dist(2))).fit_each(
        [Y] * 4, "map", executor=executor, **QUICK_SEARCH
    ),
    "formula": lambda executor: bh.HMM(2, bh.Normal(mu="x + g")).fit_each(
        [TABLE] * 4, executor=executor, **QUICK_SEARCH
    ),
    "formula classifier": lambda _: (
        bh.Classifier(
            bh.HMM(2, bh.Normal(mu="x + g"), transition=bh.LogitRows("g")),
            cores=2,
            options=QUICK_SEARCH,
        )
        .fit([TABLE.assign(y=Y + label) for label in (0, 1, 0, 1)], [0, 1, 0, 1])
        .predict([TABLE] * 120)
    ),
    "select_states": lambda executor: bh.select_states(
        MODEL, TABLE["y"], [1, 2], executor=executor, seed=0, **SHORT_RUN
    ),
    "lfo": run_lfo,
}


@pytest.mark.parametrize("name", CONCURRENT_CALLS)
def test_concurrent_fits_change_no_global_state(name, monkeypatch):
    # Libraries add warning filters when they are first imported.
    with ThreadPoolExecutor(1) as executor, warnings.catch_warnings():
        CONCURRENT_CALLS[name](executor)
    expected, overlaps = get_global_state(), record_overlaps(monkeypatch)
    with ThreadPoolExecutor(2) as executor:
        CONCURRENT_CALLS[name](executor)
    assert overlaps == []
    assert get_global_state() == expected


def test_a_mixture_does_not_warn_about_a_column_that_one_state_never_observes():
    values = np.column_stack([Y, np.where(Y > 2.5, np.nan, np.cos(np.arange(80)))])
    model = bh.HMM(2, bh.Mixture(bh.MvNormal(covariance="diagonal"), 2))
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        fit = model.fit_map(values, known_states=(Y > 2.5).astype(int), **QUICK_SEARCH)
    assert np.isfinite(fit.log_likelihood())


def test_an_interrupt_while_pytensor_sets_its_flags_does_not_leave_them_set(monkeypatch):
    enter = _ChangeFlagsDecorator.__enter__

    def raise_inside_lock(self):
        enter(self)
        if sys._getframe(1).f_globals["__name__"] == "pytensor.compile.maker":
            raise KeyboardInterrupt

    model, expected = bh.HMM(2, bh.Normal(sigma=pm.HalfNormal.dist(2))), get_global_state()
    monkeypatch.setattr(_ChangeFlagsDecorator, "__enter__", raise_inside_lock)
    with pytest.raises(KeyboardInterrupt):
        model.fit_map(Y)
    assert get_global_state()["pytensor"] == expected["pytensor"]


def test_work_under_the_lock_stays_on_the_thread_that_holds_it():
    def get_thread(_):
        time.sleep(0.01)
        return threading.current_thread()

    with GLOBAL_STATE_LOCK:
        assert set(parallel.map_parallel(get_thread, range(4), 2)) == {threading.current_thread()}


@pytest.mark.parametrize("model", [MODEL, bh.MarkovChain()])
@pytest.mark.parametrize("in_list", [False, True])
def test_lazy_data_is_computed_outside_the_lock(model, in_list):
    def check_lock(block):
        assert GLOBAL_STATE_LOCK.acquire(timeout=5)
        GLOBAL_STATE_LOCK.release()
        return block

    values = (Y > 2.5).astype(int)
    lazy = xr.DataArray(da.from_array(values, chunks=40).map_blocks(check_lock, meta=values[:0]))
    fit = model.fit_map([lazy] if in_list else lazy)
    assert fit.log_likelihood() == fit.log_likelihood(values)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_child_does_not_inherit_a_lock_that_another_thread_holds():
    with ThreadPoolExecutor(1) as executor:
        executor.submit(GLOBAL_STATE_LOCK.acquire).result()
        try:
            if not (pid := os.fork()):
                os._exit(int(not GLOBAL_STATE_LOCK.acquire(timeout=5)))
        finally:
            executor.submit(GLOBAL_STATE_LOCK.release).result()
    assert os.waitpid(pid, 0)[1] == 0
