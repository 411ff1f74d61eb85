"""Time short scripts in new processes, with a warm and with an empty compilation cache."""

import compileall
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import bayeshmm
from benchmarks.timing import print_table, time_call

DATA_SCRIPT = """
import numpy as np
y = np.repeat([0.0, 3.0] * 10, 50) + np.random.default_rng(0).normal(size=1000)
"""
FIT_SCRIPT = f"""{DATA_SCRIPT}
import bayeshmm as bh
bh.HMM(2, bh.Normal()).fit_ml(y).viterbi().states
"""
HMMLEARN_SCRIPT = f"""{DATA_SCRIPT}
from hmmlearn.hmm import GaussianHMM
GaussianHMM(2, implementation="scaling", random_state=0).fit(y[:, None]).predict(y[:, None])
"""
NUTS_SCRIPT = f"""{DATA_SCRIPT}
import bayeshmm as bh
bh.HMM(2, bh.Normal()).sample(y, seed=0, progressbar=False)
"""
SCRIPTS = {
    "`import bayeshmm`": "import bayeshmm",
    "`import numba, xarray`": "import numba, xarray",
    "`fit_ml` and `viterbi` on 1,000 steps": FIT_SCRIPT,
    "the same with hmmlearn": HMMLEARN_SCRIPT,
    "NUTS on 1,000 steps": NUTS_SCRIPT,
}
N_ROUNDS, N_NUTS_ROUNDS = 7, 3


def compile_bytecode() -> None:
    """Byte-compile the package, which pip does for regular installs but not for editable ones."""
    compileall.compile_dir(Path(bayeshmm.__file__).parent, quiet=1)


def run_script(script: str, **environment: str) -> None:
    command = [sys.executable, "-c", script]
    subprocess.run(command, check=True, capture_output=True, env=os.environ | environment)


def run_with_empty_cache(script: str) -> None:
    with tempfile.TemporaryDirectory() as directory:
        run_script(script, NUMBA_CACHE_DIR=directory, PYTENSOR_FLAGS=f"base_compiledir={directory}")


def main() -> None:
    compile_bytecode()
    warm_times: dict[str, list[float]] = {script: [] for script in SCRIPTS.values()}
    for round_index in range(N_ROUNDS):
        for script, times in warm_times.items():
            if script != NUTS_SCRIPT or round_index < N_NUTS_ROUNDS:
                times.append(time_call(partial(run_script, script))[0])
    cold_times = {
        script: time_call(partial(run_with_empty_cache, script))[0]
        for script in (FIT_SCRIPT, NUTS_SCRIPT)
    }
    print_table(
        {
            "script": name,
            "warm cache, s": min(warm_times[script]),
            "empty cache, s": cold_times.get(script, ""),
        }
        for name, script in SCRIPTS.items()
    )


if __name__ == "__main__":
    main()
