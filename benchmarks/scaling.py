"""Measure how time and memory scale with the length of the data and the number of cores."""

import resource
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np

import bayeshmm as bh
from benchmarks.problems import get_parameters, simulate_normal_series
from benchmarks.timing import Row, Task, measure_min_time, print_table, use_one_core


def simulate_long_series(n_steps: int) -> np.ndarray:
    """Tile a shorter series and add noise, so that simulation does not set the peak memory."""
    y = np.resize(simulate_normal_series(4, 500_000), n_steps)
    y += np.random.default_rng(0).normal(0, 0.1, n_steps)
    return y


def measure_length(n_steps: int) -> Row:
    """Time fitting and decoding. Call it in a new process, whose peak memory it reports."""
    hmm, y = bh.HMM(4, bh.Normal()), simulate_long_series(n_steps)
    fit_seconds, fit = measure_min_time(lambda: hmm.fit_ml(y)), hmm.fit_ml(y)
    return {
        "steps": f"{n_steps:,}",
        "fit_ml, s": fit_seconds,
        "viterbi, s": measure_min_time(lambda: fit.viterbi().states),
        "peak MB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6,
    }


def build_parallel_tasks() -> dict[str, Task]:
    """Return a task for each axis that the library parallelizes. Each returns an array."""
    hmm, y = bh.HMM(4, bh.Normal()), simulate_normal_series(4, 20_000)
    options = {"draws": 250, "tune": 250, "seed": 0, "progressbar": False}
    posterior, mode = hmm.sample(y, method="gibbs", **options), hmm.fit_map(y)
    sequences = np.split(simulate_normal_series(4, 2_000_000), 20_000)
    log_emission = np.random.default_rng(0).normal(size=(2_000_000, 4))
    chain = get_parameters(mode, "initial", "transition")

    def sample_means(method: str) -> np.ndarray:
        return hmm.sample(y, method=method, start_from=mode, **options).draws["mu"]

    return {
        "chains: NUTS": lambda: sample_means("nuts"),
        "chains: Gibbs": lambda: sample_means("gibbs"),
        "starts: fit_ml": lambda: hmm.fit_ml(np.tile(y, 4), n_starts=20).draws["mu"],
        "draws: state_probabilities": posterior.state_probabilities,
        "sequences: fit_ml": lambda: hmm.fit_ml(sequences, start_from=mode, tol=0).draws["mu"],
        "sequences: trellis.smooth": lambda: bh.trellis.smooth(
            *chain, log_emission, [100] * 20_000
        ),
    }


def measure_speedup(name: str, task: Task) -> Row:
    with use_one_core():
        expected, serial_seconds = task(), measure_min_time(task)
    np.testing.assert_array_equal(task(), expected)
    parallel_seconds = measure_min_time(task)
    return {
        "parallel over": name,
        "one core, s": serial_seconds,
        "all cores, s": parallel_seconds,
        "speedup": serial_seconds / parallel_seconds,
    }


def main() -> None:
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as executor:
        print_table(executor.map(measure_length, (10**6, 10**7)))
    warnings.simplefilter("ignore", bh.FitWarning)
    print_table(measure_speedup(name, task) for name, task in build_parallel_tasks().items())


if __name__ == "__main__":
    main()
