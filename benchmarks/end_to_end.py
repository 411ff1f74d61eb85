"""Time a new process from import to posterior, against `pm.sample` with `scan`, on one core."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.problems import simulate_normal_series
from benchmarks.timing import Row, print_table, time_call, use_one_core

SIZES = ((2, 500), (4, 200), (4, 2000))

BAYESHMM_SCRIPT = """
import bayeshmm as bh
hmm = bh.HMM(n_states, bh.Normal())
hmm.sample(y, draws=draws, tune=draws, seed=1, cores=1, progressbar=False)
"""
SCAN_SCRIPT = """
import pymc as pm
from benchmarks.pymc_models import build_constant_model
model = build_constant_model(y, n_states, use_scan=True)
pm.sample(draws, tune=draws, chains=4, cores=1, random_seed=1, progressbar=False, model=model)
"""


def time_script(script: str, data_path: Path, n_states: int, draws: int) -> float:
    variables = f"y, n_states, draws = np.load({str(data_path)!r}), {n_states}, {draws}"
    command = [sys.executable, "-W", "ignore", "-c", f"import numpy as np\n{variables}\n{script}"]
    return time_call(lambda: subprocess.run(command, check=True, capture_output=True))[0]


def measure_size(n_states: int, n_steps: int) -> Row:
    scripts = (BAYESHMM_SCRIPT, SCAN_SCRIPT)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "y.npy"
        np.save(path, simulate_normal_series(n_states, n_steps))
        for script in scripts:
            time_script(script, path, n_states, draws=5)  # fills the compilation cache
        seconds, scan_seconds = (time_script(s, path, n_states, draws=1000) for s in scripts)
    return {
        "K": n_states,
        "T": n_steps,
        "bayeshmm, s": seconds,
        "scan, s": scan_seconds,
        "speedup": scan_seconds / seconds,
    }


def main() -> None:
    with use_one_core():
        print_table(measure_size(*size) for size in SIZES)


if __name__ == "__main__":
    main()
