"""Compare the minimum bulk ESS per second with Stan and NumPyro, on one core. Needs `make peers`.

All sample the same posterior, with 1,000 warm-up and 1,000 retained draws per chain. Stan and
NumPyro start at the mode, and their compilation is excluded. bayeshmm's time is a whole second
call: the mode search, warm-up, sampling, relabeling and diagnostics.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pymc as pm
from arviz_stats.base import array_stats

import bayeshmm as bh
from benchmarks.problems import simulate_normal_series
from benchmarks.timing import Row, print_table, time_call, use_one_core

STAN_ENVIRONMENT = Path(__file__).parents[1] / ".peers"
PEER_SCRIPT = Path(__file__).parent / "peers" / "samplers.py"
PEERS = ("stan", "numpyro")
PARAMETER_NAMES = ("transition", "mu", "sigma")
N_CHAINS, N_DRAWS = 4, 1000


class Prior(NamedTuple):
    """mu ~ Normal(mu_mean, mu_sd) and sigma**2 ~ InverseGamma(alpha, beta), as by default."""

    mu_mean: float
    mu_sd: float
    alpha: float = 1.0
    beta: float = 0.25


class SamplerRun(NamedTuple):
    seconds: float
    draws: dict[str, np.ndarray]  # (chain, draw, ...)


def build_model(n_states: int, prior: Prior) -> bh.HMM:
    mu = pm.Normal.dist(prior.mu_mean, prior.mu_sd)
    sigma = pm.math.sqrt(pm.InverseGamma.dist(prior.alpha, prior.beta))
    return bh.HMM(n_states, bh.Normal(mu, sigma))


def run_peer(peer: str, mode: bh.Fit, prior: Prior, y: np.ndarray) -> SamplerRun:
    initial_values = {name: mode.params[name].to_numpy() for name in PARAMETER_NAMES}
    python = [sys.executable]
    if peer == "stan":
        python = ["micromamba", "run", "-p", STAN_ENVIRONMENT, "python"]
    with tempfile.TemporaryDirectory() as directory:
        input_path, output_path = Path(directory) / "input.npz", Path(directory) / "output.npz"
        np.savez(input_path, y=y, chains=N_CHAINS, **prior._asdict(), **initial_values)
        command = [*python, PEER_SCRIPT, peer, input_path, output_path]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        output = dict(np.load(output_path))
    return SamplerRun(float(output.pop("seconds")), output)


def run_bayeshmm(method: str, hmm: bh.HMM, y: np.ndarray) -> SamplerRun:
    options = {"method": method, "chains": N_CHAINS, "cores": 1, "progressbar": False}
    hmm.sample(y, seed=0, **options)
    seconds, fit = time_call(lambda: hmm.sample(y, seed=1, **options))
    draws = {name: fit.idata.posterior[name].to_numpy() for name in PARAMETER_NAMES}
    return SamplerRun(seconds, draws)


def compare_samplers(n_states: int, n_steps: int, peers: list[str]) -> list[Row]:
    y = simulate_normal_series(n_states, n_steps)
    prior = Prior(y.mean(), 2 * y.std())
    hmm = build_model(n_states, prior)
    mode = hmm.fit_map(y)
    runs = {peer: run_peer(peer, mode, prior, y) for peer in peers}
    runs |= {method: run_bayeshmm(method, hmm, y) for method in ("nuts", "gibbs")}
    rows, reference = [], None
    for name, (seconds, draws) in runs.items():
        flattened = [draws[key].reshape(N_CHAINS, N_DRAWS, -1) for key in PARAMETER_NAMES]
        chains = np.moveaxis(np.concatenate(flattened, axis=2), 2, 0)
        mean, mcse = chains.mean(axis=(1, 2)), array_stats.mcse(chains, method="mean")
        reference_mean, reference_mcse = reference = reference or (mean, mcse)
        assert (abs(mean - reference_mean) < 5 * np.hypot(mcse, reference_mcse)).all(), name
        ess = float(array_stats.ess(chains, method="bulk").min())
        row = {"K": n_states, "T": n_steps, "sampler": name, "seconds": seconds, "ESS": ess}
        rows.append(row | {"ESS per second": ess / seconds})
    best_peer_rate = max(row["ESS per second"] for row in rows[: len(peers)])
    return [row | {"speedup": row["ESS per second"] / best_peer_rate} for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=["2x500", "4x2000", "6x600"], help="KxT")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    arguments = parser.parse_args()
    with use_one_core():
        for size in arguments.sizes:
            n_states, n_steps = map(int, size.split("x"))
            print_table(compare_samplers(n_states, n_steps, arguments.peers))


if __name__ == "__main__":
    main()
