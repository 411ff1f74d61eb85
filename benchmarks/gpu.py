"""Smoothing, the gradient and Viterbi in JAX, against dynamax, on JAX's default device.

Run it as `python benchmarks/gpu.py`. It requires only JAX, NumPy and dynamax's source files (with
jaxtyping), so it works on a GPU host that cannot import `bayeshmm`.

All inputs are float64 and on the device. Each time is a median, and dynamax's is that of its
fastest method, whatever its error. Errors are measured against a sequential log-space recursion.
"""

import argparse
import importlib
import importlib.util
import statistics
import sys
import time
import types
from bisect import bisect
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

TOLERANCE = 1e-9
# Above this many elements in a (steps, K, K) array, its associative scan needs too much memory.
MAX_ASSOCIATIVE_SCAN_SIZE = 2**30
# Above this length, its sequential scan takes seconds on a GPU, so it is run only for Viterbi,
# which has no associative scan.
MAX_SEQUENTIAL_SCAN_LENGTH = 200_000

type Inputs = tuple[NDArray, NDArray, NDArray]
type Method = Callable[..., tuple[jax.Array, ...]]


class Case(NamedTuple):
    kind: str
    n_sequences: int
    length: int
    n_states: int


CASES = {
    "target": [
        Case("informative", 1, 1_000_000, 4),
        Case("informative", 1, 1_000_000, 16),
        Case("informative", 10_000, 200, 8),
        Case("informative", 200, 5_000, 32),
        Case("informative", 200, 5_000, 64),
    ],
    "other": [
        Case("informative", 1, 1_000, 3),
        Case("informative", 1, 100_003, 7),
        Case("informative", 37, 9_001, 12),
        Case("informative", 50_000, 30, 5),
        Case("informative", 20, 10_000, 150),
    ],
    "unfavorable": [
        Case("weak", 1, 1_000_000, 4),
        Case("weak", 1, 1_000_000, 16),
        Case("weak", 200, 5_000, 32),
        Case("left-to-right", 1, 1_000_000, 4),
        Case("left-to-right", 10_000, 200, 8),
        Case("left-to-right", 200, 5_000, 64),
    ],
}


def load_recursions() -> types.ModuleType:
    """Import the JAX recursions by path, without `bayeshmm`."""
    path = Path(__file__).parents[1] / "bayeshmm" / "trellis" / "jax_recursions" / "__init__.py"
    spec = importlib.util.spec_from_file_location("jax_recursions", path)
    module = sys.modules["jax_recursions"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def load_dynamax() -> tuple[types.ModuleType, ...]:
    """Import dynamax's two inference modules, without the models and their dependencies."""
    root = Path(importlib.util.find_spec("dynamax").origin).parent
    package = "dynamax.hidden_markov_model"
    for name, directory in (("dynamax", root), (package, root / "hidden_markov_model")):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(directory)]
    names = "inference", "parallel_inference"
    return tuple(importlib.import_module(f"{package}.{name}") for name in names)


def simulate_inputs(case: Case) -> Inputs:
    """Return `initial`, `transition` and (S, T, K) log densities of simulated Normal data."""
    kind, n_sequences, length, n_states = case
    rng = np.random.default_rng(0)
    initial, identity = np.full(n_states, 1 / n_states), np.eye(n_states)
    rate, spacing = (0.001, 0.1) if kind == "weak" else (0.1, 3.0)
    destinations = rng.dirichlet(np.ones(n_states), n_states)
    if kind == "left-to-right":
        initial, rate = identity[0], n_states / length
        destinations = identity[np.minimum(np.arange(n_states) + 1, n_states - 1)]
    transition = (1 - rate) * identity + rate * destinations
    cumulative = transition.cumsum(axis=1)[:, :-1].tolist()
    first_states = rng.choice(n_states, n_sequences, p=initial).tolist()
    paths = [
        list(accumulate(row, lambda state, u: bisect(cumulative[state], u), initial=first))
        for first, row in zip(
            first_states, rng.random((n_sequences, length - 1)).tolist(), strict=True
        )
    ]
    values = spacing * np.array(paths) + rng.normal(size=(n_sequences, length))
    residuals = values[..., None] - spacing * np.arange(n_states)
    return initial, transition, -0.5 * (residuals**2 + np.log(2 * np.pi))


def _run_reference_scans(initial: jax.Array, transition: jax.Array, log_emission: jax.Array):
    """Return the results for one sequence by the textbook recursions, one step at a time."""
    log_transition = jnp.log(transition)

    def run_forward(add_states: Callable) -> tuple[jax.Array, jax.Array]:
        def run_step(predicted, densities):
            normalizer = add_states(predicted + densities)
            filtered = predicted + densities - normalizer
            return add_states(filtered[:, None] + log_transition, axis=0), (filtered, normalizer)

        return jax.lax.scan(run_step, jnp.log(initial), log_emission)[1]

    def smooth_step(carry, filtered):
        smoothed, counts = carry
        conditional = jax.nn.softmax(filtered[:, None] + log_transition, axis=0)
        pairs = jnp.nan_to_num(conditional) * smoothed  # NaN in columns of unreachable states
        smoothed = pairs.sum(axis=1) / pairs.sum()
        return (smoothed, counts + pairs), smoothed

    def backtrack_step(state, scores):
        return (jnp.argmax(scores + log_transition[:, state]),) * 2

    filtered, normalizers = run_forward(jax.nn.logsumexp)
    carry = jnp.exp(filtered[-1]), jnp.zeros_like(transition)
    (first, counts), smoothed = jax.lax.scan(smooth_step, carry, filtered[:-1], reverse=True)
    scores, _ = run_forward(jnp.max)
    _, path = jax.lax.scan(backtrack_step, scores[-1].argmax(), scores[:-1], reverse=True)
    path = jnp.append(path, scores[-1].argmax())
    return jnp.vstack([smoothed, carry[0]]), first, counts, normalizers.sum(), path


def compute_reference(inputs: Inputs) -> dict[str, tuple[jax.Array, ...]]:
    """Return the expected results of each operation."""
    is_long = inputs[2].shape[1] > MAX_SEQUENTIAL_SCAN_LENGTH
    run_scans = jax.jit(jax.vmap(_run_reference_scans, in_axes=(None, None, 0)))
    results = run_scans(*jax.device_put(inputs, jax.devices("cpu" if is_long else None)[0]))
    smoothed, *sums, path = jax.device_put(results, jax.devices()[0])
    gradient = smoothed, *(term.sum(axis=0) for term in sums)
    return {"smooth": (smoothed,), "gradient": gradient, "Viterbi": (path,)}


def build_methods(
    case: Case, recursions: types.ModuleType, dynamax: tuple[types.ModuleType, ...]
) -> dict[tuple[str, str], Method]:
    """Return the functions to time, by operation and implementation."""
    sequential, associative = dynamax
    lengths = np.full(case.n_sequences, case.length)

    def concatenate_sequences(function: Callable) -> Callable:
        return lambda initial, transition, log_emission: function(
            initial, transition, log_emission.reshape(-1, case.n_states), lengths
        )

    def map_sequences(function: Callable) -> Callable:
        if case.n_sequences == 1:
            return lambda initial, transition, batch: function(initial, transition, batch[0])
        return jax.vmap(function, in_axes=(None, None, 0))

    def compute_gradient(function: Callable) -> Method:
        def compute_gradient(*inputs: jax.Array) -> tuple[jax.Array, ...]:
            total, gradients = jax.value_and_grad(lambda *x: function(*x).sum(), (0, 1, 2))(*inputs)
            return gradients[2], gradients[0] * inputs[0], gradients[1] * inputs[1], total

        return compute_gradient

    def smooth_with(module: types.ModuleType) -> Method:
        return lambda *x: (map_sequences(module.hmm_smoother)(*x).smoothed_probs,)

    def differentiate_filter(module: types.ModuleType) -> Method:
        return compute_gradient(lambda *x: map_sequences(module.hmm_filter)(*x).marginal_loglik)

    def compute_smoother_gradient(*inputs: jax.Array) -> tuple[jax.Array, ...]:
        posterior = map_sequences(sequential.hmm_smoother)(*inputs)
        first = posterior.initial_probs.reshape(-1, case.n_states).sum(axis=0)
        counts = posterior.trans_probs.reshape(-1, case.n_states, case.n_states).sum(axis=0)
        return posterior.smoothed_probs, first, counts, posterior.marginal_loglik.sum()

    methods = {
        ("smooth", "ours"): lambda *x: (concatenate_sequences(recursions.smooth)(*x),),
        ("gradient", "ours"): compute_gradient(concatenate_sequences(recursions.log_likelihood)),
        ("Viterbi", "ours"): lambda *x: (concatenate_sequences(recursions.viterbi)(*x).states,),
        ("Viterbi", "sequential"): lambda *x: (map_sequences(sequential.hmm_posterior_mode)(*x),),
    }
    if case.n_sequences * case.length * case.n_states**2 <= MAX_ASSOCIATIVE_SCAN_SIZE:
        methods["smooth", "associative"] = smooth_with(associative)
        methods["gradient", "associative"] = differentiate_filter(associative)
    if case.length <= MAX_SEQUENTIAL_SCAN_LENGTH:
        methods["smooth", "sequential"] = smooth_with(sequential)
        methods["gradient", "sequential"] = differentiate_filter(sequential)
        methods["gradient", "sequential smoother"] = compute_smoother_gradient
    return methods


def submit_compilation(pool: ThreadPoolExecutor, method: Method, case: Case) -> Future:
    """Return a future of the executable, and of the seconds to trace and compile it."""
    n_states = case.n_states
    shapes = (n_states,), (n_states, n_states), (case.n_sequences, case.length, n_states)
    start = time.perf_counter()
    lowered = jax.jit(method).lower(*(jax.ShapeDtypeStruct(shape, float) for shape in shapes))
    tracing_seconds = time.perf_counter() - start

    def compile_method() -> tuple[Method, float]:
        start = time.perf_counter()
        return lowered.compile(), tracing_seconds + time.perf_counter() - start

    return pool.submit(compile_method)


def time_method(method: Method, inputs: Inputs) -> tuple[float, tuple[jax.Array, ...]]:
    """Return the median milliseconds of the calls in 0.3 s after a warm-up, and the result.

    A warm-up call of more than 2 s is itself the measurement.
    """
    seconds: list[float] = []
    while not seconds or (seconds[0] < 2 and (len(seconds) < 4 or sum(seconds[1:]) < 0.3)):
        start = time.perf_counter()
        result = jax.block_until_ready(method(*inputs))
        seconds.append(time.perf_counter() - start)
    return 1000 * statistics.median(seconds[1:] or seconds), result


@jax.jit
def compute_error(result: tuple[jax.Array, ...], expected: tuple[jax.Array, ...]) -> jax.Array:
    """Return the largest error, relative to values above 1. NaN counts as infinite."""
    errors = [
        (abs(found.ravel() - value.ravel()) / jnp.maximum(abs(value.ravel()), 1)).max()
        for found, value in zip(result, expected, strict=True)
    ]
    return jnp.nan_to_num(jnp.stack(errors), nan=jnp.inf, posinf=jnp.inf).max()


class Measurement(NamedTuple):
    implementation: str
    milliseconds: float
    compile_seconds: float
    error: float


def format_row(case: Case, operation: str, measurements: list[Measurement]) -> str:
    """Return a Markdown row that compares the first of `measurements` with the fastest other."""
    ours, *peers = measurements
    peer = min(peers, key=lambda peer: peer.milliseconds)
    cells = (
        case.kind,
        f"{case.n_sequences:,} x {case.length:,}, {case.n_states}",
        operation,
        f"{ours.milliseconds:,.2f}",
        f"{peer.milliseconds:,.2f} ({peer.implementation})",
        f"{peer.milliseconds / ours.milliseconds:,.2f}",
        f"{ours.compile_seconds:.1f}; {peer.compile_seconds:.1f}",
        f"{ours.error:.0e}; {peer.error:.0e}",
    )
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--threads", type=int, default=8, help="concurrent compilations")
    arguments = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    recursions, dynamax = load_recursions(), load_dynamax()
    cases = [case for group in arguments.groups for case in CASES[group]]
    # All compilation finishes before the first measurement, so that it cannot disturb any.
    with ThreadPoolExecutor(arguments.threads) as pool:
        executables = {
            (case, *name): submit_compilation(pool, method, case)
            for case in cases
            for name, method in build_methods(case, recursions, dynamax).items()
        }
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}\n")
    print(
        "| data | sequences x steps, states | operation | ours, ms | dynamax, ms | ratio ", end=""
    )
    print("| compilation, s: ours; dynamax | error: ours; dynamax |\n" + "|---" * 8 + "|")
    largest_error = 0.0
    for case in cases:
        inputs = jax.device_put(simulate_inputs(case))
        for operation, expected in compute_reference(inputs).items():
            measurements = []
            for key in (key for key in executables if key[:2] == (case, operation)):
                try:
                    method, compile_seconds = executables[key].result()
                    milliseconds, result = time_method(method, inputs)
                except jax.errors.JaxRuntimeError as error:
                    if key[2] == "ours" or "RESOURCE_EXHAUSTED" not in str(error):
                        raise
                    print(f"out of memory: {key}", file=sys.stderr)
                    continue
                result_error = float(compute_error(result, expected))
                measurements.append(
                    Measurement(key[2], milliseconds, compile_seconds, result_error)
                )
            largest_error = max(largest_error, measurements[0].error)
            print(format_row(case, operation, measurements), flush=True)
    if largest_error > TOLERANCE:
        sys.exit(f"the largest error is {largest_error:.1e}, above the tolerance {TOLERANCE}")


if __name__ == "__main__":
    main()
