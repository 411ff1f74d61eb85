"""Ctrl-C stops every long call. The tests count the work after the signal, and time nothing."""

import os
import signal
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import nullcontext

import cloudpickle
import numba
import numpy as np
import pytest
from numba.core import event

import bayeshmm as bh
from bayeshmm import parallel
from bayeshmm.cancellation import Cancelled
from bayeshmm.fit import get_fitted_model
from bayeshmm.inference import METHODS, Objective, gibbs
from bayeshmm.inference.reparameterization import WhiteningTransform
from bayeshmm.model_wrapper import get_declared_model
from bayeshmm.trellis.compiling import compile_signature
from tests.classifier.words import WORD_HMM, generate_words
from tests.oracles import Y

MODEL = bh.HMM(2, bh.Normal())
SAMPLER_STEPS = {"gibbs": (gibbs, "run_sweep"), "nuts": (WhiteningTransform, "compute_log_density")}
LONG_RUN = {"draws": 3000, "tune": 20, "chains": 2}
# A step after the signal sleeps, so that this many of them leave the main thread seconds to react.
STEP_SECONDS, MAX_LATE_STEPS = 0.02, 300
pytestmark = pytest.mark.filterwarnings("ignore::bayeshmm.FitWarning")


@pytest.fixture
def interrupt_at(monkeypatch):
    """Return a function that sends SIGINT at a call of `owner.name`, and lists the later calls."""

    def install_interrupt(owner, name, call_count=300):
        original, calls, late_calls, lock = getattr(owner, name), [], [], threading.Lock()

        def count_call(*arguments):
            with lock:
                calls.append(None)
                calls_after_signal = len(calls) - call_count
            if calls_after_signal == 0:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            elif calls_after_signal > 0:
                late_calls.append(None)
                time.sleep(STEP_SECONDS * (calls_after_signal <= MAX_LATE_STEPS))
            return original(*arguments)

        monkeypatch.setattr(owner, name, count_call)
        return late_calls

    return install_interrupt


LONG_CALLS = {
    "select_states": lambda options, executor: bh.select_states(
        MODEL, Y, [2] if options["method"] == "nuts" else [2, 3], executor=executor, **options
    ),
    "fit_each": lambda options, executor: MODEL.fit_each(
        [Y] * 4, "posterior", executor=executor, **options
    ),
    "lfo": lambda options, executor: MODEL.sample(Y, method="gibbs", draws=5, tune=0).lfo(
        min_observations=78, exact=True, executor=executor, **options
    ),
    "Classifier.fit": lambda options, executor: bh.Classifier(
        MODEL, estimate="posterior", options=options, cores=2
    ).fit([Y, -Y], ["a", "b"], executor=executor),
}


@pytest.mark.parametrize("threads", [0, 2], ids=["no executor", "thread pool"])
@pytest.mark.parametrize("method", SAMPLER_STEPS)
@pytest.mark.parametrize("call", LONG_CALLS)
def test_interrupt_during_sampling_stops_the_enclosing_call(call, method, threads, interrupt_at):
    late_calls = interrupt_at(*SAMPLER_STEPS[method])
    with (
        ThreadPoolExecutor(threads) if threads else nullcontext() as executor,
        pytest.raises(KeyboardInterrupt),
    ):
        LONG_CALLS[call](LONG_RUN | {"method": method}, executor)
    assert len(late_calls) < MAX_LATE_STEPS


@pytest.mark.parametrize("call", LONG_CALLS)
def test_interrupt_inside_a_finalizer_is_not_discarded(call, monkeypatch):
    class InterruptedFinalizer:
        def __del__(self):
            raise KeyboardInterrupt

    original, sweeps, hook = gibbs.run_sweep, [], sys.unraisablehook

    def run_sweep(*arguments):
        sweeps.append(None)
        if len(sweeps) == 50:
            InterruptedFinalizer()
        return original(*arguments)

    monkeypatch.setattr(gibbs, "run_sweep", run_sweep)
    with pytest.raises(KeyboardInterrupt):
        LONG_CALLS[call](LONG_RUN | {"method": "gibbs"}, None)
    assert len(sweeps) < 50 + MAX_LATE_STEPS
    assert sys.unraisablehook is hook


def test_interrupt_stops_point_estimates_on_a_thread_pool(interrupt_at):
    late_calls = interrupt_at(Objective, "run_e_step", call_count=20)
    with ThreadPoolExecutor(2) as executor, pytest.raises(KeyboardInterrupt):
        WORD_HMM.fit_each([np.concatenate(generate_words(20)[0])] * 1024, executor=executor, tol=0)
    assert len(late_calls) < MAX_LATE_STEPS / 3


def test_interrupt_stops_the_sampler_inside_log_evidence(interrupt_at):
    rng = np.random.default_rng(0)
    symbols = np.where(rng.random(3000) < 0.6, np.nan, np.cumsum(rng.random(3000) < 0.1) % 4)
    late_calls = interrupt_at(gibbs, "run_sweep", call_count=700)
    with pytest.raises(KeyboardInterrupt):
        bh.MarkovChain(4).log_evidence(symbols, draws=10)
    assert len(late_calls) < MAX_LATE_STEPS


@pytest.mark.parametrize("threads", [0, 2], ids=["no executor", "thread pool"])
@pytest.mark.parametrize("method", SAMPLER_STEPS)
def test_interrupted_sample_keeps_its_draws_and_is_not_converged(
    method, threads, interrupt_at, tmp_path, monkeypatch
):
    monkeypatch.setattr("bayeshmm.executors._PARTIAL_RESULT_TIMEOUT_SECONDS", 60)
    monkeypatch.setattr("bayeshmm.results.convergence.MIN_ESS", 0)
    monkeypatch.setattr("bayeshmm.results.convergence.MAX_R_HAT", 2)
    late_calls = interrupt_at(*SAMPLER_STEPS[method], 300 if method == "gibbs" else 3000)
    with (
        ThreadPoolExecutor(threads) if threads else nullcontext() as executor,
        pytest.warns(bh.FitWarning, match="Sampling was interrupted"),
    ):
        fit = MODEL.sample(Y, method=method, draws=10**5, tune=100, seed=0, executor=executor)
    assert len(late_calls) < MAX_LATE_STEPS
    assert 50 < fit.n_draws < 10**5
    assert abs(fit.draws["mu"] - [0, 5]).max() < 1
    assert not fit.converged
    fit.save(tmp_path / "fit.nc")
    loaded = bh.load(tmp_path / "fit.nc")
    assert get_fitted_model(loaded).result.interrupted
    assert not loaded.converged


def build_objective(data):
    model, observations = get_declared_model(MODEL).prepare_fit(data)
    return Objective(model, observations, model.parameters)


@pytest.mark.parametrize("method", ["em", "gradient"])
def test_interrupt_cancels_an_optimization_on_another_thread(method):
    objective = build_objective(Y)
    start = objective.parameters.sample_prior(np.random.default_rng(0), 1)
    barrier, cancellations = threading.Barrier(2, timeout=10), []

    def optimize_or_interrupt(_):
        barrier.wait()
        if threading.current_thread() is threading.main_thread():
            raise KeyboardInterrupt
        try:
            for _ in range(1000):
                METHODS.optimizers[method].maximize_objective(objective, start, 50, 0.0)
        except Cancelled as error:
            cancellations.append(error)

    with pytest.raises(KeyboardInterrupt):
        list(parallel.map_parallel(optimize_or_interrupt, range(2), 2))
    assert len(cancellations) == 1


def test_interrupt_inside_a_compiled_gradient_raises_keyboard_interrupt(request):
    objective = build_objective(np.tile(Y, 500))
    log_density = objective.compiled_density.get_value_and_gradient(prior=True, jacobian=True)
    point = np.zeros(objective.parameters.n_free)
    previous_handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGALRM, previous_handler))

    def evaluate_until_interrupted():
        signal.setitimer(signal.ITIMER_REAL, 0.02)
        for _ in range(5000):
            log_density(point)

    for _ in range(5):
        with pytest.raises(KeyboardInterrupt):
            evaluate_until_interrupted()


def test_interrupt_cancels_nested_threads():
    barrier, late_items = threading.Barrier(2, timeout=60), []

    def run_inner(item):
        late_items.append(item)
        time.sleep(STEP_SECONDS)

    def run_outer(_):
        barrier.wait()
        if threading.current_thread() is threading.main_thread():
            raise KeyboardInterrupt
        list(parallel.map_parallel(run_inner, range(MAX_LATE_STEPS), 2))

    with pytest.raises(KeyboardInterrupt):
        list(parallel.map_parallel(run_outer, range(2), 2))
    assert len(late_items) < MAX_LATE_STEPS


def test_interrupt_inside_an_llvm_callback_is_not_discarded(monkeypatch):
    dispatcher = numba.njit(lambda x: x + 1)
    engine = dispatcher.targetctx.codegen()._engine._ee
    notify = engine._object_cache_notify

    def raise_signal_and_notify(*arguments):
        signal.raise_signal(signal.SIGINT)
        notify(*arguments)

    monkeypatch.setattr(engine, "_object_cache_notify", raise_signal_and_notify)
    with pytest.raises(KeyboardInterrupt):
        compile_signature(dispatcher, (numba.float64,))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_interrupt_stops_compilation_on_another_thread():
    dispatcher, compiling = numba.njit(lambda x: x + 1), threading.Event()

    class SlowPasses(event.Listener):
        def on_start(self, _):
            compiling.set()
            time.sleep(0.2)

        def on_end(self, _):
            pass

    barrier = threading.Barrier(2, timeout=60)

    def compile_or_interrupt(_):
        barrier.wait()
        if threading.current_thread() is threading.main_thread():
            compiling.wait(60)
            raise KeyboardInterrupt
        compile_signature(dispatcher, (numba.float64,))

    with event.install_listener("numba:run_pass", SlowPasses()), pytest.raises(KeyboardInterrupt):
        list(parallel.map_parallel(compile_or_interrupt, range(2), 2))
    assert not dispatcher.signatures


@pytest.mark.slow
@pytest.mark.parametrize("signal_workers", [False, True], ids=["caller only", "as a terminal does"])
def test_interrupt_stops_running_and_queued_tasks_of_a_process_pool(signal_workers, tmp_path):
    def log_sweeps():
        """Make each Gibbs sweep in this worker slow, and add a byte to the worker's log."""
        original = gibbs.run_sweep

        def run_sweep(*arguments):
            with (tmp_path / str(os.getpid())).open("a") as log:
                log.write(".")
            time.sleep(0.02)
            return original(*arguments)

        gibbs.run_sweep = run_sweep

    def count_sweeps():
        return sum(path.stat().st_size for path in tmp_path.iterdir())

    counts_at_signal, finished = [], threading.Event()

    def send_interrupt_when_sampling():
        while len(list(tmp_path.iterdir())) < 2:
            if finished.wait(0.05):
                return
        counts_at_signal.append(count_sweeps())
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        for path in tmp_path.iterdir() if signal_workers else ():
            os.kill(int(path.name), signal.SIGINT)

    threading.Thread(target=send_interrupt_when_sampling).start()
    try:
        with (
            ProcessPoolExecutor(2, initializer=PickledCall(log_sweeps)) as pool,
            pytest.raises(KeyboardInterrupt),
        ):
            MODEL.fit_each([Y] * 6, "posterior", method="gibbs", tune=0, draws=600, executor=pool)
    finally:
        finished.set()
    assert count_sweeps() - counts_at_signal[0] < MAX_LATE_STEPS


class PickledCall:
    """A local function that plain pickle can send."""

    def __init__(self, function):
        self.function = function

    def __reduce__(self):
        return cloudpickle.loads, (cloudpickle.dumps(self.function),)

    def __call__(self):
        self.function()
