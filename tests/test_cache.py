"""The cache of compiled code: empty, damaged, unwritable, or shared between kinds of CPU."""

import errno
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numba
import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numba.core.caching import IndexDataCacheFile

import bayeshmm
from bayeshmm.numba_internals import get_target_digest
from bayeshmm.pymc_backend.array_ops import LogSoftmax
from bayeshmm.trellis.compiling import kernel

FIT = """
import numpy as np, bayeshmm as bh
y = np.repeat([0.0, 5.0], 40) + np.sin(np.arange(80))
print(bh.HMM(2, bh.Normal()).fit_ml(y, method="{}").viterbi().segments["length"].tolist())
"""


def start_fit(method, directory, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", FIT.format(method)]
    return subprocess.Popen(command, cwd=directory, env=inherited | environment, **pipes)


def has_compilation_notice(process):
    output, errors = process.communicate()
    assert output == "[40, 40]\n", errors
    return "bayeshmm: compiling" in errors


@pytest.mark.slow
def test_two_processes_fill_an_empty_cache_and_a_third_compiles_nothing(tmp_path):
    caches = {"NUMBA_CACHE_DIR": str(tmp_path), "PYTENSOR_FLAGS": f"base_compiledir={tmp_path}"}
    processes = [start_fit("gradient", tmp_path, **caches) for _ in range(2)]
    notices = [has_compilation_notice(process) for process in processes]
    assert any(notices)
    assert not has_compilation_notice(start_fit("gradient", tmp_path, **caches))


@pytest.mark.slow
def test_a_read_only_install_caches_in_the_user_directory(tmp_path):
    copy = tmp_path / "bayeshmm"
    shutil.copytree(Path(bayeshmm.__file__).parent, copy, ignore=shutil.ignore_patterns("__py*"))
    # A file at the path of each cache directory blocks even root, whom permissions do not.
    for package in copy.rglob("__init__.py"):
        (package.parent / "__pycache__").touch()
    home = {"XDG_CACHE_HOME": str(tmp_path / "cache"), "HOME": str(tmp_path / "cache")}
    assert has_compilation_notice(start_fit("em", tmp_path, **home))
    assert list((tmp_path / "cache").rglob("*.nbi"))
    assert not has_compilation_notice(start_fit("em", tmp_path, **home))


@pytest.mark.slow
def test_a_warm_cache_is_loaded_without_setting_up_the_compiler(tmp_path):
    code = FIT.format("em") + "import sys; print('numba.np.linalg' in sys.modules)"
    run = partial(subprocess.run, [sys.executable, "-c", code], capture_output=True, text=True)
    cache = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    assert run(env=cache).stdout == "[40, 40]\nTrue\n"
    assert run(env=cache).stdout == "[40, 40]\nFalse\n"
    # Numba's runtime is not there for machine code that is loaded in this way.
    files = list(tmp_path.rglob("*.nbc"))
    assert files
    assert not [file.name for file in files if b"NRT_" in file.read_bytes()]


@kernel(numba.float64)
def build_increment():
    def add_one(x):
        return x + 1

    return add_one


def load_kernel():
    build_increment.cache_clear()
    dispatcher = build_increment()
    assert dispatcher(1.0) == 2.0
    return dispatcher


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("pytensor.link.numba.cache.NUMBA_CACHE_PATH", tmp_path)
    return tmp_path


DAMAGES = {
    "empty": lambda contents: b"",
    "truncated": lambda contents: contents[: len(contents) // 2],
    "zeroed": lambda contents: bytes(len(contents)),
}


def damage_files(directory, pattern, damage):
    paths = list(directory.rglob(pattern))
    assert paths
    for path in paths:
        path.write_bytes(DAMAGES[damage](path.read_bytes()))


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_a_damaged_kernel_file_is_recompiled_and_replaced(cache_directory, pattern, damage):
    load_kernel()
    damage_files(cache_directory, pattern, damage)
    assert load_kernel().stats.cache_misses
    assert load_kernel().stats.cache_hits


def test_damaged_files_of_a_pytensor_function_are_recompiled_and_replaced(cache_directory):
    def load_function():
        logits = pt.tensor3()
        function = pytensor.function([logits], LogSoftmax(2)(logits)[1], mode="NUMBA")
        assert function(np.zeros((1, 2, 2))) == pytest.approx(0.5)
        return function.vm.jit_fn

    load_function()
    for pattern, damage in (("string*.nbi", "empty"), ("string*.nbc", "truncated")):
        damage_files(cache_directory, pattern, damage)
        assert load_function().stats.cache_misses
        assert load_function().stats.cache_hits


def test_a_full_disk_does_not_fail_the_compilation(cache_directory, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(IndexDataCacheFile, "_open_for_write", raise_disk_full)
    assert load_kernel().stats.cache_misses


@pytest.mark.slow
def test_a_gradient_fit_needs_no_writable_cache_directory(tmp_path):
    copy = tmp_path / "bayeshmm"
    shutil.copytree(Path(bayeshmm.__file__).parent, copy, ignore=shutil.ignore_patterns("__py*"))
    # A file at the path of each directory blocks even root, whom permissions do not.
    for path in [tmp_path / "home", *(p.parent / "__pycache__" for p in copy.rglob("__init__.py"))]:
        path.touch()
    home = str(tmp_path / "home")
    process = start_fit("gradient", tmp_path, HOME=home, XDG_CACHE_HOME=home, PYTENSOR_FLAGS="")
    assert has_compilation_notice(process)
    assert not list(tmp_path.rglob("*.nbi"))


# The host's features are simulated: a generic target never emits their instructions.
SIMULATE_CPU = """
from numba.core import codegen
codegen.get_host_cpu_features = lambda: "{features}"
"""
SCORE_SEVEN_STATES = """
import numpy as np, pytensor, pytensor.tensor as pt
from bayeshmm.pymc_backend.trellis_ops import Forward, flatten_transition
table = pt.matrix()
weights, index = flatten_transition(pt.constant(np.full((7, 7), -np.log(7))), 7)
score = Forward(7)(np.full((1, 7), -np.log(7)), weights, index, table, [0, 400])[0]
print(pytensor.function([table], score, mode="NUMBA")(np.full((400, 7), -1.0)).round(6))
"""


def run_script(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.check_output(command, env=os.environ | environment, text=True)


@pytest.mark.slow
def test_a_generic_cache_is_shared_by_cpus_with_and_without_avx512(tmp_path):
    environment = {
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_CACHE_DIR": str(tmp_path),
        "PYTENSOR_FLAGS": f"base_compiledir={tmp_path}",
    }
    for features in ("+avx2,+avx512f", "+avx2,-avx512f"):
        code = SIMULATE_CPU.format(features=features) + SCORE_SEVEN_STATES
        assert run_script(code, **environment) == "[-400.]\n"


def test_each_target_cpu_has_its_own_kernel_files(cache_directory, monkeypatch):
    """Numba's numbering of data files under one name races between processes."""
    for features in ("+avx512f", "-avx512f"):
        with monkeypatch.context() as patch:
            patch.setattr("bayeshmm.numba_internals.get_target_features", lambda f=features: f)
            get_target_digest.cache_clear()
            load_kernel()
        get_target_digest.cache_clear()
    assert len(list(cache_directory.rglob("*.nbi"))) == 2
