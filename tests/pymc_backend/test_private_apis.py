"""The private APIs of Numba, PyTensor and PyMC: where they are used, and that they still work.

Run this file and `tests/test_cache.py` before raising the upper version bound of one of them.
"""

import ast
import inspect
import re
import threading
from pathlib import Path

import numba
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numba.core.caching import FunctionCache
from numpy.testing import assert_allclose, assert_array_equal
from pytensor.compile.mode import NUMBA
from pytensor.link.numba import cache as pytensor_cache
from pytensor.link.numba.dispatch.basic import numba_njit
from pytensor.link.numba.linker import NumbaLinker

import bayeshmm
from bayeshmm import numba_internals
from bayeshmm.pymc_backend import evaluate_graph, pymc_internals, pytensor_internals
from bayeshmm.pymc_backend.array_ops import ToTimeMajor
from bayeshmm.trellis.compiling import input_array, kernel

PACKAGE_DIRECTORY = Path(bayeshmm.__file__).parent
# For each library's module, the private dotted paths, and the private attributes of its objects.
PRIVATE_APIS = {
    "numba_internals.py": (
        r"numba\.(core|np|cpython|misc|_\w+)\b|numba(\.\w+)*\._",
        {"call_conv", "fndesc", "make_array", "overloads", "_getvalue"},
    ),
    "pymc_backend/pytensor_internals.py": (
        r"pytensor\.link\.numba\b|pytensor(\.\w+)*\._[a-z]",
        {"_config_var_dict", "_props", "__source__", "jit_fn", "vm"},
    ),
    "pymc_backend/pymc_internals.py": (
        r"pymc\.(?!math\.)[a-z_]+\.|pymc(\.\w+)*\._[a-z]",
        {"_print_name", "base_rv_op"},
    ),
}
IMPORT_ALIASES = {"pm": "pymc", "pt": "pytensor.tensor"}


def find_private_uses(source, path_pattern, attributes):
    """Return the imports and attribute accesses in `source` that are private."""
    paths, uses = [], []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            paths += [f"{alias.name}." for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            paths += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Attribute):
            root, _, remainder = ast.unparse(node).partition(".")
            paths.append(f"{IMPORT_ALIASES.get(root, root)}.{remainder}")
            if node.attr in attributes:
                uses.append(node.attr)
    return uses + [path for path in paths if re.match(path_pattern, path)]


@pytest.mark.parametrize("module", PRIVATE_APIS)
def test_only_one_module_uses_each_private_api(module):
    uses = {
        path.relative_to(PACKAGE_DIRECTORY).as_posix(): find_private_uses(
            path.read_text(encoding="utf-8"), *PRIVATE_APIS[module]
        )
        for path in PACKAGE_DIRECTORY.rglob("*.py")
    }
    assert uses.pop(module)
    assert {path: names for path, names in uses.items() if names} == {}


@pytest.mark.parametrize(
    ("source", "is_private"),
    [
        ("from numba.core import cgutils", True),
        ("import pytensor.link.numba.cache", True),
        ("from pymc.logprob.abstract import _logprob", True),
        ("pm.distributions.shape_utils.rv_size_is_none(size)", True),
        ("variable.owner.op._print_name", True),
        ("from numba.extending import intrinsic", False),
        ("from pytensor.graph.basic import Apply", False),
        ("pm.Normal.dist(pm.math.exp(x))", False),
    ],
)
def test_the_scan_distinguishes_private_from_public_uses(source, is_private):
    assert any(find_private_uses(source, *api) for api in PRIVATE_APIS.values()) == is_private


# Numba


def test_numba_compiles_under_the_compiler_lock_and_reports_each_pass():
    is_held = []
    assert isinstance(numba_internals.COMPILER_LOCK, type(threading.RLock()))
    with numba_internals.install_pass_callback(
        lambda: is_held.append(numba_internals.is_compiler_lock_held())
    ):
        numba.njit(lambda x: x + 1)(1)
    assert len(is_held) > 1
    assert all(is_held)
    assert not numba_internals.is_compiler_lock_held()


@pytest.mark.parametrize(
    "cache_class", [numba_internals.RecoveringCache, numba_internals.KernelCache]
)
def test_numba_cache_overrides_match_the_base_class(cache_class):
    overrides = {n: f for n, f in vars(cache_class).items() if getattr(f, "__override__", False)}
    assert overrides
    for name, method in overrides.items():
        expected = inspect.signature(getattr(FunctionCache, name)).parameters
        assert list(inspect.signature(method).parameters) == list(expected)


@kernel(input_array(1))
def build_sum():
    def sum_values(values):
        matrix = numba_internals.view_as_array(values, (2, 2))
        return matrix[0, 1] + 10 * matrix[1, 0]

    return sum_values


def test_numba_dispatchers_use_the_attached_cache():
    assert build_sum().stats.cache_path == build_sum()._cache.cache_path
    assert isinstance(build_sum()._cache, numba_internals.KernelCache)


def test_numba_array_views_are_row_major():
    assert build_sum()(np.arange(4.0)) == 21


def test_numba_code_calls_a_kernel_by_symbol_name():
    call_kernel = numba_internals.build_external_call(build_sum())
    caller = numba.njit(lambda values: call_kernel(values))
    assert caller(np.arange(4.0)) == 21
    assert "bayeshmm_build_sum" in caller.inspect_llvm(caller.signatures[0])


def test_numba_cannot_allocate_without_its_runtime():
    with pytest.raises(numba.NumbaError, match="NRT"):
        numba.njit(**numba_internals.NO_RUNTIME_OPTIONS)(lambda: np.empty(1))()


# PyTensor


def add_one(x):
    return x + 1


def test_pytensor_functions_get_a_recovering_cache():
    assert isinstance(numba_njit(add_one, cache=True)._cache, numba_internals.RecoveringCache)


def test_pytensor_cache_directory_is_where_it_is_expected():
    parameter = pytensor.config._config_var_dict["base_compiledir"]
    assert parameter.val / "numba" == pytensor_cache.NUMBA_CACHE_PATH


def test_pytensor_linker_has_the_overridden_methods():
    assert {"fgraph_convert", "jit_compile"} <= set(vars(NumbaLinker))


@pytest.mark.filterwarnings("error:Numba will use object mode")
def test_pytensor_compiles_a_kernel_op_into_a_nogil_function():
    matrix, values = pt.dmatrix(), np.arange(6.0).reshape(2, 3)
    function = pytensor_internals.build_nogil_function(
        [matrix], [ToTimeMajor(2)(matrix)], NUMBA.provided_optimizer
    )
    assert function.targetoptions["nogil"]
    assert_array_equal(function(values)[0], values.T)


# PyMC


def test_pymc_uses_the_registered_density_support_point_and_resize():
    dist = bayeshmm.HiddenMarkov.dist([[1.0]], pm.Normal.dist([3.0]), shape=2)
    assert_allclose(evaluate_graph(pm.logp(dist, [3.0, 3.0])), -np.log(2 * np.pi))
    assert_array_equal(evaluate_graph(pymc_internals.support_point(dist)), [3, 3])
    assert pymc_internals.change_dist_size(dist, 4).type.shape == (4, 2)


def test_pymc_distributions_have_a_printed_name():
    assert pymc_internals.get_distribution_name(pm.HalfNormal.dist()) == "HalfNormal"


def test_pymc_distributions_have_their_default_transforms():
    assert pymc_internals.get_default_transform(pm.Normal.dist()) is None
    assert pymc_internals.get_default_transform(pm.HalfNormal.dist()).name == "log"
    circular = pymc_internals.get_default_transform(pm.VonMises.dist(0, 1))
    assert isinstance(circular, pymc_internals.CircularTransform)


def test_pymc_truncation_splits_into_its_base_and_bounds():
    truncated = pm.Truncated.dist(pm.Laplace.dist(0, 2), lower=-1, upper=3)
    base, lower, upper = pymc_internals.split_truncated(truncated)
    assert isinstance(base.owner.op, pm.Laplace)
    assert evaluate_graph([lower, upper]) == [-1, 3]
