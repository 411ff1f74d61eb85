"""Time the working tree against a commit, and exit with status 1 if any case is over 10% slower.

Each round starts one process per version, and the two take turns on each case, so that load on the
machine affects both alike. A case's ratio compares its minimum times over all rounds. Cases above
the threshold get additional rounds, because noise can only increase a minimum.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.timing import print_table
from tests.recording.__main__ import ROOT, export_commit

MAX_RATIO = 1.10
N_EXTRA_ROUNDS = 2
# The minimum time for which one version runs a case: without interruption, and in one round.
TURN_SECONDS, ROUND_SECONDS = 0.05, 0.3

# For each case, the measured durations of the base version and of the working tree.
type Durations = dict[str, tuple[list[float], list[float]]]


class Worker:
    """A process that times cases on one version of the package."""

    def __init__(self, process: subprocess.Popen[str], package_parent: Path) -> None:
        self.process, self.package_parent = process, package_parent
        header = self.read_reply("imports")
        if Path(header["package_file"]).parents[1] != package_parent:
            raise RuntimeError(
                f"expected the package in {package_parent}, but imported {header['package_file']}"
            )
        self.case_names: list[str] = header["cases"]

    def read_reply(self, activity: str):
        if not (line := self.process.stdout.readline()):
            raise RuntimeError(f"the worker for {self.package_parent} exited during {activity!r}")
        return json.loads(line)

    def time_case(self, name: str, is_first_round: bool) -> list[float]:
        request = {"name": name, "is_first_round": is_first_round, "min_seconds": TURN_SECONDS}
        print(json.dumps(request), file=self.process.stdin, flush=True)
        return self.read_reply(name)


@contextmanager
def start_worker(package_parent: Path) -> Iterator[Worker]:
    # PyTensor's cache keys do not identify the version of this package, so each has its own cache.
    cache_flag = f"base_compiledir={package_parent / 'output' / 'pytensor'}"
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, (package_parent, ROOT))),
        "PYTENSOR_FLAGS": ",".join(filter(None, (os.environ.get("PYTENSOR_FLAGS"), cache_flag))),
    }
    command = [sys.executable, "-m", "benchmarks.regression.worker"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryDirectory() as directory,
        subprocess.Popen(command, cwd=directory, env=environment, **pipes) as process,
    ):
        yield Worker(process, package_parent)


def run_round(base_directory: Path, pattern: str, round_index: int, durations: Durations) -> None:
    """Time the cases that match `pattern` in new processes, and add the results to `durations`."""
    with start_worker(base_directory) as base, start_worker(ROOT) as current:
        names = [name for name in current.case_names if re.search(pattern, name)]
        if not names:
            raise SystemExit(f"no case matches {pattern!r}. The cases are: {current.case_names}")
        print(f"Round {round_index + 1}: {len(names)} cases", file=sys.stderr, flush=True)
        for name in names:
            turns = list(zip((base, current), durations[name], strict=True))
            if round_index % 2:
                turns.reverse()
            elapsed = 0.0
            while elapsed < ROUND_SECONDS * len(turns):
                for worker, times in turns:
                    new_times = worker.time_case(name, is_first_round=round_index == 0)
                    times += new_times
                    elapsed += sum(new_times)


def compute_ratios(durations: Durations) -> dict[str, float]:
    return {name: min(current) / min(base) for name, (base, current) in durations.items()}


def find_regressions(durations: Durations) -> list[str]:
    return [name for name, ratio in compute_ratios(durations).items() if ratio > MAX_RATIO]


def compare_times(base_directory: Path, pattern: str, n_rounds: int) -> int:
    """Print the time ratio of each case that matches `pattern`. Return the exit status."""
    durations: Durations = defaultdict(lambda: ([], []))
    for round_index in range(n_rounds + N_EXTRA_ROUNDS):
        if round_index >= n_rounds:
            if not (slower := find_regressions(durations)):
                break
            pattern = "|".join(f"^{re.escape(name)}$" for name in slower)
        run_round(base_directory, pattern, round_index, durations)

    ratios, slower = compute_ratios(durations), find_regressions(durations)
    print_table(
        {
            "case": name,
            "base, ms": 1e3 * min(base),
            "working tree, ms": 1e3 * min(current),
            "ratio": f"{ratios[name]:.3f}" + (" (slower)" if name in slower else ""),
        }
        for name, (base, current) in durations.items()
    )
    print(f"{len(slower)} of {len(durations)} cases have a ratio above {MAX_RATIO:.2f}.")
    return int(bool(slower))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.regression", description=__doc__)
    parser.add_argument("base", help="the commit to compare with")
    parser.add_argument("--cases", default="", help="run the cases that match this regex, e.g. ^em")
    parser.add_argument("--rounds", type=int, default=3, help="the number of rounds for all cases")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {arguments.rounds}")
    return compare_times(export_commit(arguments.base), arguments.cases, arguments.rounds)


if __name__ == "__main__":
    sys.exit(main())
