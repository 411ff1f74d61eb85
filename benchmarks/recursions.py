"""Time the likelihood, smoothing, Viterbi and path sampling against hmmlearn and dynamax.

Each cell has bayeshmm's time on one core and its speedup over the fastest library whose result
agrees. dynamax is precompiled, in float64, with its inputs on the device and sequences batched.
"""

import argparse
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from hmmlearn.base import BaseHMM
from hmmlearn.hmm import GaussianHMM
from numpy.typing import ArrayLike
from scipy.stats import norm

import bayeshmm as bh
from benchmarks.problems import get_parameters, sample_sticky_matrix
from benchmarks.timing import Row, Task, measure_min_time, print_table, use_one_core

OPERATIONS = ("log-likelihood", "smoothing", "Viterbi", "path sampling")
# hmmlearn takes seconds beyond these sizes, where dynamax is much faster.
MAX_HMMLEARN_SEQUENCES, MAX_HMMLEARN_OPERATIONS = 10_000, 10**8


class Case(NamedTuple):
    interface: str  # "trellis", or the input of a `Fit` method: "array" or "DataFrame"
    n_states: int
    n_sequences: int
    n_steps: int
    topology: str = "dense"


class Inputs(NamedTuple):
    truth: bh.Fit
    y: np.ndarray  # (sequences, steps)
    log_emission: np.ndarray  # (sequences * steps, states)


CASES = [
    *(Case("trellis", k, 1, steps) for steps in (100, 10_000) for k in (2, 4, 16, 64, 256)),
    *(Case("trellis", k, 1, 10_000, "left-to-right") for k in (5, 64)),
    *(Case("trellis", k, 1, 3_000) for k in (11, 100)),
    Case("trellis", 7, 37, 613),
    Case("trellis", 4, 100_000, 10),
    Case("trellis", 4, 1, 10_000_000),
    *(Case("array", k, 1, steps) for steps in (100, 10_000) for k in (2, 16)),
    Case("array", 3, 1, 1_000_000),
    Case("array", 5, 300, 40, "left-to-right"),
    Case("DataFrame", 4, 1, 10_000),
    Case("DataFrame", 4, 100_000, 10),
]


class PrecomputedEmissionHMM(BaseHMM):
    """An hmmlearn model whose observations are the log emission densities."""

    def _compute_log_likelihood(self, X: np.ndarray) -> np.ndarray:
        return X


def simulate_inputs(case: Case) -> Inputs:
    n_states = case.n_states
    if case.topology == "left-to-right":
        initial, advance = np.eye(n_states)[0], n_states / case.n_steps
        transition = (1 - advance) * np.eye(n_states) + advance * np.eye(n_states, k=1)
        transition[-1, -1] = 1
    else:
        initial = np.full(n_states, 1 / n_states)
        transition = sample_sticky_matrix(n_states, np.random.default_rng(n_states))
    mu = 2.0 * np.arange(n_states)
    hmm = bh.HMM(n_states, bh.Normal(), by="id" if case.interface == "DataFrame" else None)
    truth = hmm.with_parameters(initial=initial, transition=transition, mu=mu, sigma=1)
    y = truth.simulate([case.n_steps] * case.n_sequences, seed=0)["y"].to_numpy()
    return Inputs(truth, y.reshape(case.n_sequences, -1), norm.logpdf(y[:, None], mu))


def build_bayeshmm_tasks(case: Case, inputs: Inputs) -> dict[str, Task]:
    truth, y, log_emission = inputs
    rng = np.random.default_rng(0)
    if case.interface == "trellis":
        lengths = None if case.n_sequences == 1 else np.full(case.n_sequences, case.n_steps)
        arguments = (*get_parameters(truth, "initial", "transition"), log_emission, lengths)
        return {
            "log-likelihood": lambda: bh.trellis.log_likelihood(*arguments),
            "smoothing": lambda: bh.trellis.smooth(*arguments),
            "Viterbi": lambda: bh.trellis.viterbi(*arguments).states,
            "path sampling": lambda: bh.trellis.sample_paths(*arguments, seed=rng),
        }
    if case.interface == "DataFrame":
        sequence_ids = np.repeat(np.arange(case.n_sequences), case.n_steps)
        data = pd.DataFrame({"id": sequence_ids, "y": y.ravel()})
    else:
        data = y[0] if case.n_sequences == 1 else list(y)
    return {
        "log-likelihood": lambda: truth.log_likelihood(data),
        "smoothing": lambda: truth.state_probabilities(data),
        "Viterbi": lambda: truth.viterbi(data).states,
        "path sampling": lambda: truth.sample_paths(data, draws=1, seed=rng),
    }


def build_hmmlearn_tasks(case: Case, inputs: Inputs, implementation: str) -> dict[str, Task]:
    if case.interface == "trellis":
        model = PrecomputedEmissionHMM(case.n_states, implementation=implementation)
        x = inputs.log_emission
    else:
        model = GaussianHMM(case.n_states, implementation=implementation)
        mu, sigma = get_parameters(inputs.truth, "mu", "sigma")
        model.means_, model.covars_ = mu[:, None], sigma[:, None] ** 2
        x = inputs.y.reshape(-1, 1)
    model.startprob_, model.transmat_ = get_parameters(inputs.truth, "initial", "transition")
    lengths = [case.n_steps] * case.n_sequences
    return {
        "log-likelihood": lambda: model.score(x, lengths),
        "smoothing": lambda: model.predict_proba(x, lengths),
        "Viterbi": lambda: model.predict(x, lengths),
    }


def build_dynamax_tasks(case: Case, inputs: Inputs) -> dict[str, Task]:
    import jax

    jax.config.update("jax_enable_x64", True)
    from dynamax import hidden_markov_model as dynamax

    has_densities, is_batched = case.interface == "trellis", case.n_sequences > 1
    x = inputs.log_emission.reshape(*inputs.y.shape, -1) if has_densities else inputs.y
    keys = jax.random.split(jax.random.key(0), case.n_sequences)
    if not is_batched:
        keys, x = keys[0], x[0]
    parameters = get_parameters(inputs.truth, "initial", "transition", "mu", "sigma")
    arguments = jax.device_put((keys, x, *parameters))

    def compile_task(function: Callable[..., jax.Array]) -> Task:
        def run_sequence(key, x, initial, transition, mu, sigma):
            densities = x if has_densities else jax.scipy.stats.norm.logpdf(x[:, None], mu, sigma)
            return function(key, initial, transition, densities)

        in_axes = (0, 0, None, None, None, None)
        jitted = jax.jit(jax.vmap(run_sequence, in_axes) if is_batched else run_sequence)
        return lambda: jitted(*arguments).block_until_ready()

    return {
        "log-likelihood": compile_task(lambda _, *args: dynamax.hmm_filter(*args).marginal_loglik),
        # XLA eliminates the transition counts, which are not returned.
        "smoothing": compile_task(lambda _, *args: dynamax.hmm_smoother(*args).smoothed_probs),
        "Viterbi": compile_task(lambda _, *args: dynamax.hmm_posterior_mode(*args)),
        "path sampling": compile_task(lambda *args: dynamax.hmm_posterior_sample(*args)[1]),
    }


def is_equivalent(
    operation: str, actual: ArrayLike, expected: ArrayLike, smoothed: np.ndarray
) -> bool:
    """Return whether two results of `operation` agree; sampled paths only in distribution."""
    actual, expected = np.ravel(actual), np.ravel(expected)
    if operation == "log-likelihood":
        return bool(np.isclose(actual.sum(), expected.sum(), rtol=1e-8))
    if operation != "path sampling":
        return bool(np.allclose(actual, expected, atol=1e-6))
    # The expected smoothed probability of a sampled state is the sum of the squared probabilities.
    means = (smoothed[np.arange(len(smoothed)), path].mean() for path in (actual, expected))
    expected_mean = (smoothed**2).sum(axis=1).mean()
    return all(abs(mean - expected_mean) < 0.005 + 2 / np.sqrt(len(smoothed)) for mean in means)


def measure_case(case: Case) -> Row:
    inputs = simulate_inputs(case)
    tasks = build_bayeshmm_tasks(case, inputs)
    peers = [("dynamax", build_dynamax_tasks(case, inputs))]
    n_operations = inputs.y.size * case.n_states**2
    if case.n_sequences <= MAX_HMMLEARN_SEQUENCES and n_operations <= MAX_HMMLEARN_OPERATIONS:
        implementations = ("scaling", "log") if case.topology == "left-to-right" else ("scaling",)
        peers += [("hmmlearn", build_hmmlearn_tasks(case, inputs, i)) for i in implementations]
    row: Row = {
        "interface": case.interface,
        "K": case.n_states,
        "sequences x steps": f"{case.n_sequences:,} x {case.n_steps:,}",
        "topology": case.topology,
    }
    smoothed = np.asarray(tasks["smoothing"]())
    for operation in OPERATIONS:
        result, seconds = tasks[operation](), measure_min_time(tasks[operation], 0.05)
        peer_times = [
            (measure_min_time(peer[operation], 0.05), name)
            for name, peer in peers
            if operation in peer and is_equivalent(operation, result, peer[operation](), smoothed)
        ]
        if peer_times:
            peer_seconds, name = min(peer_times)
            comparison = f"{peer_seconds / seconds:.1f}x {name}"
        else:
            comparison = "no other library agrees"
        row[operation] = f"{1e3 * seconds:.3g} ms, {comparison}"
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max-steps", type=int, default=10**7, help="skip larger cases")
    max_steps = parser.parse_args().max_steps
    cases = [case for case in CASES if case.n_sequences * case.n_steps <= max_steps]
    with use_one_core():
        print_table(map(measure_case, cases))


if __name__ == "__main__":
    main()
