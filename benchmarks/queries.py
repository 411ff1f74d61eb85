"""Time the methods of a posterior with 4,000 draws, T = 2,000 and K = 4, on one core."""

import tracemalloc
import warnings
from functools import partial

import numpy as np

import bayeshmm as bh
from benchmarks.timing import Row, Task, measure_min_time, print_table, time_call, use_one_core

N_STATES, N_STEPS = 4, 2000
METHODS = (
    "state_probabilities",
    "viterbi",
    "best_paths",
    "sample_paths",
    "log_score",
    "forecast",
    "stationary",
    "dwell_times",
    "check_dynamics",
    "residuals",
    "loo",
)


def simulate_data() -> tuple[bh.Fit, np.ndarray]:
    """Return the true model and a series simulated from it."""
    truth = bh.HMM(N_STATES, bh.Normal()).with_parameters(
        transition=0.88 * np.eye(N_STATES) + 0.03, mu=3 * np.arange(N_STATES), sigma=1
    )
    return truth, truth.simulate(N_STEPS, seed=1)["y"].to_numpy()


def sample_posterior(y: np.ndarray, **options: object) -> bh.Fit:
    hmm = bh.HMM(N_STATES, bh.Normal())
    return hmm.sample(y, method="gibbs", seed=1, progressbar=False, **options)


def build_query_tasks(fit: bh.Fit) -> dict[str, Task]:
    tasks = {name: getattr(fit, name) for name in METHODS}
    for given in ("parameters", "states", "others"):
        tasks[f"sample_predictive, given {given}"] = partial(fit.sample_predictive, given=given)
    return tasks | {"log_evidence": partial(fit.log_evidence, progressbar=False)}


def run_stream(fit: bh.Fit, y: np.ndarray) -> list[object]:
    """Return the filtered probabilities of `y`, computed one step at a time."""
    return list(map(fit.stream().update, y))


def measure_query(name: str, task: Task) -> Row:
    seconds = measure_min_time(task)
    tracemalloc.start()
    task()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return {"method": name, "seconds": seconds, "peak MB": peak_bytes / 1e6}


def measure_stream(name: str, fit: bh.Fit, y: np.ndarray) -> Row:
    seconds, filtered = time_call(partial(run_stream, fit, y))
    np.testing.assert_allclose(filtered, fit.state_probabilities(y, kind="filtered"), atol=1e-10)
    return {"stream": name, "microseconds per step": 1e6 * seconds / len(y)}


def main() -> None:
    warnings.simplefilter("ignore", bh.FitWarning)  # log_evidence warns about the default priors
    truth, y = simulate_data()
    with use_one_core():
        fit = sample_posterior(y)
        rows = [measure_query(name, task) for name, task in build_query_tasks(fit).items()]
        seconds, lfo = time_call(partial(fit.lfo, seed=1, progressbar=False))
        name = f"lfo, {lfo.n_data_points} origins and {lfo.n_refits + 1} fits"
        rows.append({"method": name, "seconds": seconds})
        seconds = time_call(partial(sample_posterior, y))[0]
        print_table([*rows, {"method": "sample, by Gibbs", "seconds": seconds}])
        print(f"A draws x T x K array takes {8 * fit.n_draws * N_STEPS * N_STATES / 1e6:.0f} MB.\n")
        streams = {"point estimate": truth, "4,000 draws": fit}
        print_table(measure_stream(name, source, y[:500]) for name, source in streams.items())


if __name__ == "__main__":
    main()
