import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pytensor.tensor.basic import Split
from pytensor.tensor.elemwise import CAReduce

from bayeshmm.pymc_backend.log_density import _REWRITES, CompiledLogDensity
from bayeshmm.pymc_backend.pytensor_internals import build_nogil_function


def test_ops_that_are_slow_to_compile_are_rewritten_to_the_same_values(monkeypatch):
    functions, create_function = [], pytensor.function

    def record_function(*args, **kwargs):
        functions.append(create_function(*args, **kwargs))
        return functions[-1]

    monkeypatch.setattr(pytensor, "function", record_function)
    matrix, values = pt.matrix(shape=(2, 3)), np.array([[1.0, 5.0, 2.0], [4.0, 0.0, -np.inf]])
    outputs = [matrix.max(axis=1), *pt.split(matrix, [1, 2], n_splits=2, axis=1)]
    results = build_nogil_function([matrix], outputs, _REWRITES)(values)
    expected_results = [values.max(axis=1), values[:, :1], values[:, 1:]]
    for actual, expected in zip(results, expected_results, strict=True):
        assert_allclose(actual, expected)
    ops = [node.op for node in functions[0].maker.fgraph.apply_nodes]
    assert not any(isinstance(op, Split | CAReduce) for op in ops)


@pytest.mark.parametrize("prior", [False, True])
@pytest.mark.parametrize("jacobian", [False, True])
def test_the_prior_and_the_jacobian_are_included_only_on_request(prior, jacobian):
    y = np.array([0.5, 2.0])
    with pm.Model() as model:
        pm.Exponential("y", pm.Exponential("rate", 3.0), observed=pm.Data("data", y))
    density = CompiledLogDensity(model, 1, lambda x: ({"rate": pt.exp(x[0])}, x[0]))
    rate = 1.5
    function = density.get_value_and_gradient(prior=prior, jacobian=jacobian)
    value, gradient = function(np.log([rate]))
    log_likelihood, log_prior = 2 * np.log(rate) - rate * y.sum(), np.log(3) - 3 * rate
    assert_allclose(value, log_likelihood + prior * log_prior + jacobian * np.log(rate))
    assert_allclose(gradient, [2 - rate * y.sum() - prior * 3 * rate + jacobian])
