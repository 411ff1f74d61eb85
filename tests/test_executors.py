"""Executors, threads and Dask give the same results as one thread."""

import multiprocessing
import os
import signal
import threading
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor

import dask
import dask.bag
import dask.dataframe
import numpy as np
import pandas as pd
import pytest
from dask.distributed import Client, LocalCluster
from numpy.testing import assert_allclose

import bayeshmm as bh
from bayeshmm.fit import get_fitted_model
from bayeshmm.inference import Objective, partitions
from tests.oracles import M, Y

NORMAL = bh.HMM(2, bh.Normal(), initial="estimated", by="id")
TIMED = bh.HMM(2, bh.Normal(), initial="estimated", by="id", time="t")
pytestmark = pytest.mark.filterwarnings("ignore:A competing mode")


def simulate_frame(n_sequences, length=50):
    simulated = NORMAL.with_parameters(**M | {"mu": [0, 2]}).simulate(
        [length] * n_sequences, seed=0
    )
    return pd.DataFrame({"id": simulated["sequence"], "y": simulated["y"]})


def assert_same_fit(fit, expected, atol=1e-4):
    for name, values in expected.params.items():
        assert_allclose(fit.params[name], values, atol=atol, err_msg=name)


class CountingExecutor(ThreadPoolExecutor):
    n_tasks = 0

    def submit(self, *arguments):
        self.n_tasks += 1
        return super().submit(*arguments)


def test_starts_and_chains_go_to_the_executor():
    with CountingExecutor(1) as one, CountingExecutor(2) as two:
        assert NORMAL.fit_ml(Y, executor=one).params.identical(NORMAL.fit_ml(Y).params)
        assert one.n_tasks
        first, second = (NORMAL.sample(Y, method="gibbs", seed=0, executor=e) for e in (one, two))
    assert first.idata.posterior.identical(second.idata.posterior)
    assert first.idata.posterior.sizes["chain"] == 4
    assert_allclose(first.params["mu"], [0, 5], atol=0.1)
    with pytest.raises(TypeError, match="executor must be"):
        NORMAL.fit_ml(Y, executor=2)


@pytest.mark.parametrize("family", [bh.Normal(), bh.StudentT(), bh.Mixture(bh.Normal(), 2)])
@pytest.mark.filterwarnings("ignore::bayeshmm.FitWarning")
def test_starts_do_not_depend_on_the_thread_count(family, monkeypatch):
    monkeypatch.setattr(bh.parallel, "BATCH_CELLS", 200)
    options = {"method": "em", "n_starts": 6, "max_iter": 2}
    three, one = (bh.HMM(2, family).fit_map(Y, cores=cores, **options) for cores in (3, 1))
    assert three.params.identical(one.params)


def test_failure_of_one_series_keeps_the_other_fits():
    series = {"a": Y, "text": ["1,5", "2,5"], "b": -Y}
    with pytest.warns(bh.FitWarning, match="1 of 3 series failed.*'text'"):
        fits = NORMAL.fit_each(series, progressbar=False)
    assert list(fits) == ["a", "b"]
    assert "1,5" in str(fits.errors["text"])
    assert_allclose(fits.params["mu"], [[0, 5], [-5, 0]], atol=0.1)


def test_a_lost_task_loses_only_its_own_series():
    class FlakyExecutor(Executor):
        n_tasks = 0

        def submit(self, function, *arguments):
            self.n_tasks += 1
            future = Future()
            if self.n_tasks == 2:
                future.set_exception(ConnectionError("the worker died"))
            else:
                future.set_result(function(*arguments))
            return future

    with pytest.warns(bh.FitWarning, match="the worker died"):
        fits = NORMAL.fit_each([Y, Y, Y], "map", executor=FlakyExecutor(), progressbar=False)
    assert (list(fits), list(fits.errors)) == ([0, 2], [1])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::bayeshmm.FitWarning")
def test_process_pool_gives_the_same_results_as_this_process():
    data = simulate_frame(40)
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        fits = NORMAL.fit_each(data, "map", executor=pool, progressbar=False)
        table = bh.select_states(NORMAL, Y, [1, 2], seed=0, draws=200, executor=pool)
        posterior = NORMAL.sample(Y, draws=200, tune=200, seed=0, executor=pool)
    assert fits.params.identical(NORMAL.fit_each(data, "map", progressbar=False).params)
    assert table.equals(bh.select_states(NORMAL, Y, [1, 2], seed=0, draws=200))
    assert_allclose(posterior.params["mu"], [0, 5], atol=0.1)


EMISSIONS = {
    "normal": bh.Normal(),
    "mixture": bh.Mixture(bh.Normal(), 2),
    "columns": {"y": bh.Normal(), "count": bh.Poisson(zero_mass=True), "sign": bh.Categorical()},
    "vector": {("y", "count"): bh.MvNormal()},
}


@pytest.mark.parametrize("name", EMISSIONS)
def test_merged_statistics_give_the_same_em_step(name, monkeypatch):
    monkeypatch.setattr(bh.parallel, "BATCH_CELLS", 500)
    data = simulate_frame(30)
    if isinstance(EMISSIONS[name], dict):
        data = data.assign(count=np.round(data["y"] ** 2), sign=data["y"] > 0)
        data.loc[::7, "y"] = np.nan
    hmm = bh.HMM(2, EMISSIONS[name], initial="estimated", by="id")
    with pytest.warns(bh.FitWarning):
        fit = hmm.fit_map(data, n_starts=1, max_iter=1)
    fitted = get_fitted_model(fit)
    whole = Objective(fitted.model, fitted.observations, fitted.model.parameters)
    split = partitions.split_across_threads(whole, cores=2)
    assert split is not whole
    expected_log_likelihood, expected_statistics = whole.run_e_step(fitted.point)
    log_likelihood, statistics = split.run_e_step(fitted.point)
    assert_allclose(log_likelihood, expected_log_likelihood)
    updated = split.run_m_step(fitted.point, statistics)
    for parameter, values in whole.run_m_step(fitted.point, expected_statistics).items():
        assert_allclose(updated[parameter], values, rtol=1e-8, err_msg=parameter)


def to_dask_frame(data, n_partitions=4):
    numbered = data.assign(t=data.groupby("id").cumcount())
    return dask.dataframe.from_pandas(numbered.set_index("id"), npartitions=n_partitions)


def test_dask_collections_give_the_in_memory_estimate(monkeypatch):
    monkeypatch.setattr("bayeshmm.inference.dask_data.SUBSAMPLE_STEPS", 800)
    data = simulate_frame(100)
    expected = NORMAL.fit_ml(data)
    bag = dask.bag.from_sequence([group.to_numpy() for _, group in data.groupby("id")["y"]], 30)
    with dask.config.set(scheduler="synchronous"):
        for collection in (to_dask_frame(data), bag):
            fit = TIMED.fit_ml(collection)
            assert fit.converged
            assert_same_fit(fit, expected)
            assert_allclose(fit.search.history[-1], expected.log_likelihood())
            assert_allclose(fit.summary()["estimate"], expected.summary()["estimate"], atol=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda d: TIMED.fit_ml(dask.dataframe.from_pandas(d.assign(t=d.index), npartitions=3)),
            "several partitions",
        ),
        (lambda d: bh.HMM(2, bh.Normal()).fit_ml(to_dask_frame(d)), "needs by="),
        (lambda d: NORMAL.sample(to_dask_frame(d)), "only fit_ml and fit_map"),
        (lambda d: TIMED.fit_ml(to_dask_frame(d), method="viterbi"), "'em'"),
        (
            lambda d: bh.HMM(2, bh.StudentT(), by="id", time="t").fit_ml(to_dask_frame(d)),
            "sufficient",
        ),
    ],
)
def test_unsupported_calls_on_dask_data_are_rejected(call, message):
    with (
        dask.config.set(scheduler="synchronous"),
        pytest.raises((ValueError, TypeError), match=message),
    ):
        call(simulate_frame(8))


@pytest.mark.slow
def test_em_on_a_cluster_survives_the_death_of_a_worker(monkeypatch):
    data, steps = simulate_frame(4000), []
    original = partitions.DistributedObjective.run_e_step
    settings = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with LocalCluster(n_workers=2, **settings) as cluster, Client(cluster) as client:
        worker_pid = min(client.run(os.getpid).values())

        def run_e_step(objective, draws):
            steps.append(draws)
            if len(steps) == 3:
                threading.Timer(0.005, os.kill, (worker_pid, signal.SIGKILL)).start()
            return original(objective, draws)

        monkeypatch.setattr(partitions.DistributedObjective, "run_e_step", run_e_step)
        fit = TIMED.fit_ml(to_dask_frame(data, 8))
        assert len(steps) > 4
        assert worker_pid not in client.run(os.getpid).values()
        fits = NORMAL.fit_each([Y, -Y], executor=client.get_executor(), progressbar=False)
    monkeypatch.undo()
    assert_same_fit(fit, NORMAL.fit_ml(data))
    assert_allclose(fits.params["mu"], [[0, 5], [-5, 0]], atol=0.1)
