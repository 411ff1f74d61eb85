"""A container's limits apply. The cgroup file system is a mock in a temporary directory."""

import os
import subprocess
import sys
import threading

import numpy as np
import proclimits
import pytest
from proclimits import _cgroup

import bayeshmm as bh
from bayeshmm import parallel, resources
from bayeshmm.validation import check_memory

MIB = 2**20
HOST_CPU_COUNT = 64


def clear_caches():
    proclimits.clear_cache()
    resources._get_cpu_quota.cache_clear()


@pytest.fixture(params=[1, 2], ids=["cgroup v1", "cgroup v2"])
def set_limits(request, tmp_path, monkeypatch):
    """Return a function that sets limits on the parent of this process's cgroup, as for a pod."""
    root = tmp_path / "cgroup"
    (root / "pod" / "container").mkdir(parents=True)
    is_v2 = request.param == 2
    file_system = "cgroup2 cgroup2 rw" if is_v2 else "cgroup cgroup rw,cpu,memory"
    for name, text in {
        "_PROC_SELF_MOUNTINFO": f"30 25 0:26 / {root} rw - {file_system}\n",
        "_PROC_SELF_CGROUP": f"{'0:' if is_v2 else '1:cpu,memory'}:/pod/container\n",
        "_PROC_MEMINFO": "MemTotal: 268435456 kB\n",
        "_SYS_CPU_ONLINE": f"0-{HOST_CPU_COUNT - 1}\n",
    }.items():
        (tmp_path / name).write_text(text)
        monkeypatch.setattr(_cgroup, name, tmp_path / name)
    monkeypatch.setattr(os, "process_cpu_count", lambda: HOST_CPU_COUNT)

    def write_files(cpus=None, memory=None, used=0, file_cache=0):
        quota = cpus and round(cpus * 100_000)
        files = {
            "cpu.cfs_quota_us": quota or -1,
            "cpu.cfs_period_us": 100_000,
            "memory.limit_in_bytes": memory or 2**63 - 4096,
            "memory.usage_in_bytes": used + file_cache,
            "memory.stat": f"total_inactive_file {file_cache}",
        }
        if is_v2:
            files = {
                "cpu.max": f"{quota or 'max'} 100000",
                "memory.max": memory or "max",
                "memory.current": used + file_cache,
                "memory.stat": f"inactive_file {file_cache}",
            }
        for name, value in files.items():
            (root / "pod" / name).write_text(f"{value}\n")
        clear_caches()

    yield write_files
    clear_caches()


@pytest.mark.parametrize(("cpus", "expected"), [(0.25, 1), (2.5, 3), (8, 8), (None, 64)])
def test_default_thread_count_is_the_cpu_quota_rounded_up(set_limits, cpus, expected):
    set_limits(cpus=cpus)
    assert parallel.count_workers(None) == expected


def test_affinity_below_the_quota_and_explicit_cores_take_precedence(set_limits, monkeypatch):
    set_limits(cpus=8)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 5)
    assert (parallel.count_workers(None), parallel.count_workers(12)) == (5, 12)


def test_a_quota_of_one_cpu_starts_no_thread(set_limits):
    set_limits(cpus=1)
    thread_count = threading.active_count()
    assert max(parallel.map_parallel(lambda _: threading.active_count(), range(8))) <= thread_count


def test_a_request_beyond_the_memory_limit_is_refused(set_limits):
    set_limits(memory=1024 * MIB, used=800 * MIB)
    with pytest.raises(MemoryError, match=r"fitting needs 0\.3 GB, but 0\.2 GB is free"):
        bh.HMM(50, bh.Normal()).fit_ml(np.sin(np.arange(200_000)), n_starts=1, max_iter=1)


def test_reclaimable_file_cache_counts_as_free_memory(set_limits):
    set_limits(memory=1024 * MIB, used=724 * MIB, file_cache=250 * MIB)
    check_memory("the array", 299 * MIB / 8, "use less")
    with pytest.raises(MemoryError):
        check_memory("the array", 301 * MIB / 8, "use less")


def test_a_small_fit_imports_no_resource_library():
    code = (
        "import sys, numpy as np, bayeshmm as bh;"
        "bh.HMM(2, bh.Normal()).fit_ml(np.repeat([0, 5], 40) + np.sin(np.arange(80))).viterbi();"
        "print({'proclimits', 'psutil'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
