"""Time a factorial HMM of eight binary chains against its dense 256-state equivalent."""

from functools import partial

import numpy as np

import bayeshmm as bh
from benchmarks.timing import Row, measure_min_time, print_table, use_one_core

N_PROCESSES, N_STEPS = 8, 2000
OPERATIONS = {
    "log-likelihood": lambda fit, y: fit.log_likelihood(y),
    "smoothing": lambda fit, y: fit.state_probabilities(y),
    "Viterbi": lambda fit, y: fit.viterbi(y).log_prob,
}


def build_problem() -> tuple[bh.Fit, bh.Fit, np.ndarray]:
    """Return the factorial model, the equivalent dense model, and simulated data."""
    rng = np.random.default_rng(0)
    effects = rng.uniform(1, 20, N_PROCESSES)
    matrices = rng.dirichlet([2, 2], (N_PROCESSES, 2)) * 0.2 + 0.8 * np.eye(2)
    joint_matrix, means = np.ones((1, 1)), np.zeros(1)
    for matrix, effect in zip(matrices, effects, strict=True):
        joint_matrix = np.kron(joint_matrix, matrix)
        means = np.add.outer(means, [0, effect]).ravel()
    factorial = bh.HMM(2, bh.Normal(), transition=bh.Factorial(N_PROCESSES)).with_parameters(
        mu=0, sigma=4, effect=effects, transition=matrices
    )
    dense = bh.HMM(len(means), bh.Normal()).with_parameters(
        mu=means, sigma=4, transition=joint_matrix
    )
    return factorial, dense, factorial.simulate(N_STEPS, seed=0)["y"].to_numpy()


def check_results(factorial: bh.Fit, dense: bh.Fit, y: np.ndarray) -> None:
    """Assert that the scores, and the first process's smoothed probabilities, agree."""
    np.testing.assert_allclose(factorial.log_likelihood(y), dense.log_likelihood(y), rtol=1e-10)
    np.testing.assert_allclose(factorial.viterbi(y).log_prob, dense.viterbi(y).log_prob, rtol=1e-10)
    marginal = dense.state_probabilities(y).to_numpy().reshape(N_STEPS, 2, -1).sum(axis=2)
    np.testing.assert_allclose(factorial.state_probabilities(y)[:, 0], marginal, atol=1e-10)


def measure_operation(name: str, factorial: bh.Fit, dense: bh.Fit, y: np.ndarray) -> Row:
    factorial_seconds, dense_seconds = (
        measure_min_time(partial(OPERATIONS[name], fit, y), 1.0) for fit in (factorial, dense)
    )
    return {
        "operation": name,
        "factorial, ns per step": 1e9 * factorial_seconds / N_STEPS,
        "dense, ns per step": 1e9 * dense_seconds / N_STEPS,
        "speedup": dense_seconds / factorial_seconds,
    }


def main() -> None:
    problem = build_problem()
    with use_one_core():
        check_results(*problem)
        print_table(measure_operation(name, *problem) for name in OPERATIONS)


if __name__ == "__main__":
    main()
