"""Time EM against hmmlearn's faster implementation, on one core.

`iteration` measures the cost of one iteration. `optimum` compares the default `fit_ml` with the
best of ten hmmlearn starts.
"""

import argparse
import logging
import warnings
from contextlib import suppress
from functools import partial
from itertools import product

import numpy as np

import bayeshmm as bh
from benchmarks.problems import FAMILIES, Problem, simulate_problem
from benchmarks.timing import Row, measure_min_time, print_table, time_call, use_one_core

LONG, LONGER, SHORT = "1 x 10,000", "1 x 100,000", "1,000 x 10"
LENGTHS = {LONG: [10_000], LONGER: [100_000], SHORT: [10] * 1000}
ALL_CASES = [*product((2, 8), FAMILIES, LENGTHS), *product([64], FAMILIES, (LONG, SHORT))]
# In the other cases, ten hmmlearn starts take from several minutes to hours.
OPTIMUM_CASES = [
    *product((2, 8), FAMILIES, [LONG]),
    *product([2], ("Normal", "Categorical", "Poisson", "MvNormal"), [SHORT]),
    (8, "Categorical", SHORT),
]


def run_em(problem: Problem, n_iterations: int) -> bh.Fit:
    """Run at most `n_iterations` of EM from the true parameters."""
    return problem.hmm.fit_ml(problem.data, start_from=problem.truth, max_iter=n_iterations, tol=0)


def measure_iteration(problem: Problem) -> Row:
    """Measure the marginal cost of an iteration in each library, from the same start."""

    def run_hmmlearn(n_iterations: int):
        model = problem.build_hmmlearn_truth(n_iter=n_iterations, tol=-np.inf)
        return model.fit(problem.stacked_data, problem.lengths)

    peer_base_time, peer_model = time_call(partial(run_hmmlearn, 1))
    if peer_base_time < 1:
        peer_base_time = time_call(partial(run_hmmlearn, 1))[0]
    n_extra = 10 if peer_base_time < 0.2 else 1
    peer_seconds = (time_call(partial(run_hmmlearn, 1 + n_extra))[0] - peer_base_time) / n_extra

    # hmmlearn adds a small prior to the variances, so the first iterates agree only approximately.
    lengths = problem.lengths[:100]
    np.testing.assert_allclose(
        run_em(problem, 1).log_likelihood(problem.data[:100] if len(lengths) > 1 else problem.data),
        peer_model.score(problem.stacked_data[: sum(lengths)], lengths),
        rtol=1e-3,
    )

    n_iterations = len(run_em(problem, 13).search.history) - 1
    base_time = measure_min_time(partial(run_em, problem, 1), 0.05)
    total_time = measure_min_time(partial(run_em, problem, 13), 0.1)
    if n_iterations >= 7 and total_time > base_time:
        seconds = (total_time - base_time) / (n_iterations - 1)
    else:  # The difference would be mostly noise, so the setup time is included.
        seconds = total_time / n_iterations
    return {
        "bayeshmm, ms": 1e3 * seconds,
        "hmmlearn, ms": 1e3 * peer_seconds,
        "speedup": peer_seconds / seconds,
    }


def run_hmmlearn_starts(problem: Problem, n_starts: int = 10) -> float:
    """Return the highest log-likelihood that hmmlearn reaches from random starts."""
    scores = [-np.inf]
    for seed in range(n_starts):
        # hmmlearn raises if a start ends with a singular covariance or an empty row.
        with suppress(ValueError):
            model = problem.build_hmmlearn_model(n_iter=1000, random_state=seed)
            model.fit(problem.stacked_data, problem.lengths)
            scores.append(model.score(problem.stacked_data, problem.lengths))
    return float(np.nanmax(scores))


def measure_optimum(problem: Problem) -> Row:
    problem.hmm.fit_ml(problem.data, n_starts=1, max_iter=3)  # loads the compiled kernels
    seconds, fit = time_call(lambda: problem.hmm.fit_ml(problem.data))
    peer_seconds, peer_score = time_call(lambda: run_hmmlearn_starts(problem))
    return {
        "bayeshmm, s": seconds,
        "hmmlearn, s": peer_seconds,
        "speedup": peer_seconds / seconds,
        "log-likelihood gain": round(fit.log_likelihood() - peer_score, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["iteration", "optimum"])
    parser.add_argument("--all", action="store_true", help="run every optimum case (takes hours)")
    parser.add_argument("--states", type=int, help="run only the cases with this many states")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    measure = measure_iteration if arguments.measure == "iteration" else measure_optimum
    cases = ALL_CASES if arguments.all or measure is measure_iteration else OPTIMUM_CASES
    warnings.simplefilter("ignore")
    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    with use_one_core():
        print_table(
            {"K": n_states, "family": family, "sequences x steps": shape}
            | measure(simulate_problem(family, n_states, LENGTHS[shape], arguments.seed))
            for n_states, family, shape in cases
            if arguments.states in (None, n_states)
        )


if __name__ == "__main__":
    main()
