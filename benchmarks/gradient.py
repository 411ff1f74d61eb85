"""Time a PyMC model's log density and gradient against a `scan` forward pass, on one core."""

from functools import partial

import numpy as np

from benchmarks.problems import simulate_normal_series
from benchmarks.pymc_models import build_constant_model, build_time_varying_model
from benchmarks.timing import Row, Task, measure_min_time, print_table, use_one_core

MODEL_BUILDERS = {"constant": build_constant_model, "time-varying": build_time_varying_model}
# The kind of transitions, the number of states and the number of steps.
CASES = [
    ("constant", 2, 200),
    ("constant", 4, 2000),
    ("constant", 8, 10_000),
    ("constant", 16, 1000),
    ("time-varying", 2, 2000),
    ("time-varying", 4, 2000),
]


def build_gradient_task(kind: str, n_states: int, n_steps: int, use_scan: bool = False) -> Task:
    """Return a call of the log density and gradient, compiled as for PyMC's samplers."""
    model = MODEL_BUILDERS[kind](simulate_normal_series(n_states, n_steps), n_states, use_scan)
    function = model.logp_dlogp_function(ravel_inputs=True)
    function.set_extra_values({})
    point = np.concatenate([np.ravel(value) for value in model.initial_point().values()])
    return partial(function, point + np.random.default_rng(0).normal(0, 0.1, len(point)))


def measure_case(kind: str, n_states: int, n_steps: int) -> Row:
    task = build_gradient_task(kind, n_states, n_steps)
    scan_task = build_gradient_task(kind, n_states, n_steps, use_scan=True)
    for actual, expected in zip(task(), scan_task(), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-6)
    seconds, scan_seconds = measure_min_time(task, 0.5), measure_min_time(scan_task, 0.5)
    return {
        "transitions": kind,
        "K": n_states,
        "T": n_steps,
        "bayeshmm, ns per step": 1e9 * seconds / n_steps,
        "scan, ns per step": 1e9 * scan_seconds / n_steps,
        "speedup": scan_seconds / seconds,
    }


def main() -> None:
    with use_one_core():
        print_table(measure_case(*case) for case in CASES)


if __name__ == "__main__":
    main()
