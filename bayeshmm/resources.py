"""The CPUs and memory that this process may use, within the limits of its container.

The libraries are imported on first use, since small problems never need them.
"""

import math
import os
from functools import cache


@cache
def _get_cpu_quota() -> float | None:
    import proclimits

    return proclimits.get_cpu_limit()


def get_cpu_count() -> int:
    """Return the number of CPUs in the affinity mask, or the CPU quota rounded up if it is less."""
    cpu_count = os.process_cpu_count() or 1
    return min(cpu_count, math.ceil(_get_cpu_quota() or cpu_count))


def get_available_memory() -> int:
    """Return the bytes that both the machine and the container's memory limit still allow."""
    import proclimits
    import psutil

    available = int(psutil.virtual_memory().available)
    budget = proclimits.get_memory_budget()
    return available if budget is None else min(available, budget.available)
