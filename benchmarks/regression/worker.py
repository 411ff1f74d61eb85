"""Time cases on request, using whichever `bayeshmm` is first on the import path.

The first line of output is JSON with the package's path and the case names. Then each input line
is a JSON request, and its reply is the list of measured durations in seconds.
"""

import json
import os
import sys
import warnings
from contextlib import ExitStack

import bayeshmm
from benchmarks.regression.cases import build_cases
from benchmarks.timing import time_repeated_calls, use_one_core


def main() -> None:
    # Replies use a duplicate of stdout, so that nothing printed by a library can corrupt them.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    warnings.simplefilter("ignore", bayeshmm.FitWarning)
    cases = build_cases()
    print(json.dumps({"package_file": bayeshmm.__file__, "cases": list(cases)}), file=replies)

    current_name = None
    with ExitStack() as core_limit:
        for request in map(json.loads, sys.stdin):
            if request["name"] != current_name:
                current_name, case = request["name"], cases[request["name"]]
                core_limit.close()
                if not case.uses_all_cores:
                    core_limit.enter_context(use_one_core())
                task = case.build_task()
                if request["is_first_round"] or not case.starts_process:
                    task()
            print(json.dumps(time_repeated_calls(task, request["min_seconds"])), file=replies)


if __name__ == "__main__":
    main()
