"""Run all benchmarks, or the named ones, each in a separate process."""

import argparse
import subprocess
import sys

# The module and arguments of each benchmark.
COMMANDS = {
    "recursions": "recursions",
    "gradient": "gradient",
    "sampling": "sampling",
    "em-iteration": "em iteration",
    "em-optimum": "em optimum",
    "queries": "queries",
    "markov-chains": "markov_chains",
    "hamilton": "hamilton",
    "factorial": "factorial",
    "digits": "digits",
    "startup": "startup",
    "end-to-end": "end_to_end",
    "scaling": "scaling",
}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", choices=list(COMMANDS))
for name in parser.parse_args().names or COMMANDS:
    print(f"## {name}\n", flush=True)
    module, *arguments = COMMANDS[name].split()
    subprocess.run([sys.executable, "-m", f"benchmarks.{module}", *arguments], check=True)
