"""Compare the outputs of the public API in the working tree with those of a commit.

Both versions run side by side on this machine, in the same environment and on the same cases.
The exit status is 1 if any output differs beyond rounding.
"""

import argparse
import io
import os
import pickle
import re
import subprocess
import sys
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from tests.recording.comparison import find_differences
from tests.recording.flattening import Output

ROOT = Path(__file__).resolve().parents[2]
# Exported commits are kept, so that later runs reuse their compiled kernels.
EXPORT_DIRECTORY = ROOT / "output" / "compare"


def export_commit(revision: str) -> Path:
    """Return a directory that holds the package as of `revision`."""
    run_git = partial(subprocess.check_output, cwd=ROOT)
    commit = run_git(["git", "rev-parse", "--verify", f"{revision}^{{commit}}"], text=True).strip()
    directory = EXPORT_DIRECTORY / commit
    if not directory.exists():
        content = run_git(["git", "archive", commit, "bayeshmm"])
        with tarfile.open(fileobj=io.BytesIO(content)) as archive:
            archive.extractall(
                partial_directory := directory.with_suffix(".partial"), filter="data"
            )
        partial_directory.rename(directory)
    return directory


def record_outputs(package_parent: Path, case_pattern: str) -> dict[str, Output]:
    """Run the working tree's cases in a new process, on the package in `package_parent`."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (package_parent, ROOT)))}
    with tempfile.TemporaryDirectory() as directory:
        output_path = Path(directory) / "recording.pickle"
        command = [sys.executable, "-m", "tests.recording.record", output_path, case_pattern]
        subprocess.run(command, cwd=directory, env=environment, check=True)
        package_file, outputs = pickle.loads(output_path.read_bytes())
    if Path(package_file).parents[1] != package_parent:
        raise RuntimeError(f"expected the package in {package_parent}, but imported {package_file}")
    return outputs


def compare_packages(base: Path, current: Path, case_pattern: str, ignored: str | None) -> int:
    """Print the outputs that differ between two copies of the package. Return the exit status."""
    with ThreadPoolExecutor() as executor:
        before, after = executor.map(record_outputs, (base, current), [case_pattern] * 2)
    if not before:
        raise ValueError(f"no case matches {case_pattern!r}")
    differences = find_differences(before, after)
    reported = [key for key in differences if not (ignored and re.search(ignored, key))]
    for key in reported:
        print(f"{key}: {differences[key]}")
    error_count = sum(key.endswith("/error") for key in after)
    print(
        f"{len(reported)} of {len(before | after)} outputs differ, and "
        f"{len(differences) - len(reported)} differences were ignored. {error_count} calls do not "
        "apply to their model, so their errors were compared."
    )
    return int(bool(reported))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.recording", description=__doc__)
    parser.add_argument("base", help="the commit to compare with")
    parser.add_argument("--cases", default="", help="run the cases that match this regex")
    parser.add_argument("--ignore", help="skip the outputs that match this regex, e.g. /message$")
    arguments = parser.parse_args()
    base_directory = export_commit(arguments.base)
    sys.exit(compare_packages(base_directory, ROOT, arguments.cases, arguments.ignore))
