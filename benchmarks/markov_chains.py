"""Time `MarkovChain.fit_ml`, `identify` and `cyclic_periods`, on one core."""

import numpy as np

import bayeshmm as bh
from benchmarks.timing import Row, measure_min_time, print_table, use_one_core


def sample_symbols(n_states: int, n_steps: int) -> np.ndarray:
    return np.random.default_rng(0).integers(n_states, size=n_steps)


def sample_candidates(n_states: int, n_candidates: int) -> dict[int, np.ndarray]:
    matrices = np.random.default_rng(0).dirichlet(np.ones(n_states), (n_candidates, n_states))
    return dict(enumerate(matrices))


def simulate_periodic_chain(n_states: int, n_steps: int, period: int = 20) -> np.ndarray:
    """Simulate a cyclic chain with 20% of its steps missing."""
    rng = np.random.default_rng(0)
    states = np.arange(n_steps) % period + period * rng.integers(n_states // period, size=n_steps)
    return np.where(rng.random(n_steps) < 0.2, np.nan, states)


def measure_fit(n_states: int, n_steps: int = 10_000_000) -> Row:
    data, chain = sample_symbols(n_states, n_steps), bh.MarkovChain()

    def encode_pairs() -> np.ndarray:
        return data[:-1] * n_states + data[1:]

    pairs = encode_pairs()
    counts = np.bincount(pairs).reshape(n_states, n_states)
    expected = counts / counts.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(chain.fit_ml(data).params["transition"], expected, rtol=1e-12)
    tasks = {
        "fit_ml, ms": lambda: chain.fit_ml(data),
        "bincount of encoded pairs, ms": lambda: np.bincount(pairs),
        "pair encoding and bincount, ms": lambda: np.bincount(encode_pairs()),
    }
    times = {name: 1e3 * measure_min_time(task, 1) for name, task in tasks.items()}
    return {"states": n_states, "steps": f"{n_steps:,}"} | times


def measure_identify(n_steps: int, n_candidates: int, n_states: int = 32) -> Row:
    data, candidates = sample_symbols(n_states, n_steps), sample_candidates(n_states, n_candidates)
    # The time to build these inputs is excluded from the forward pass.
    initial = np.eye(n_states)[data[0]]
    log_emission = np.where(np.eye(n_states), 0.0, -np.inf)[data]

    def run_forward_passes() -> list[float]:
        return [bh.trellis.log_likelihood(initial, m, log_emission) for m in candidates.values()]

    scores = bh.identify(data, candidates)["log_evidence"].sort_index()
    np.testing.assert_allclose(scores, run_forward_passes())
    seconds = measure_min_time(lambda: bh.identify(data, candidates), 1)
    forward_seconds = measure_min_time(run_forward_passes, 1)
    return {
        "states": n_states,
        "candidates": n_candidates,
        "steps": f"{n_steps:,}",
        "identify, ms": 1e3 * seconds,
        "forward passes, ms": 1e3 * forward_seconds,
        "speedup": forward_seconds / seconds,
    }


def measure_periods(n_steps: int, n_states: int = 1000) -> Row:
    data = simulate_periodic_chain(n_states, n_steps)
    assert list(bh.cyclic_periods(data, n_states)) == [2, 4, 5, 10, 20]
    seconds = measure_min_time(lambda: bh.cyclic_periods(data, n_states), 0.5)
    return {
        "states": n_states,
        "steps, 20% missing": f"{n_steps:,}",
        "cyclic_periods, ms": 1e3 * seconds,
        "ns per step": 1e9 * seconds / n_steps,
    }


def main() -> None:
    with use_one_core():
        print_table(measure_fit(n_states) for n_states in (4, 32))
        print_table(measure_identify(*size) for size in ((10**6, 1), (10**6, 3), (10**5, 3)))
        print_table(measure_periods(n_steps) for n_steps in (10**5, 10**6, 10**7))


if __name__ == "__main__":
    main()
