"""Which states are exchangeable."""

import pymc as pm
import pytest
from numpy.testing import assert_array_equal

import bayeshmm as bh
from bayeshmm.model_wrapper import get_declared_model
from bayeshmm.parameters import find_exchangeable_groups
from tests.oracles import Y


@pytest.mark.parametrize(
    ("emission", "options", "expected"),
    [
        ({}, {}, [0, 0, 0]),
        ({}, {"transition": bh.DirichletRows(sticky=5), "initial": "stationary"}, [0, 0, 0]),
        ({}, {"transition": bh.DirichletRows(sticky=[5, 0, 5])}, [0, 1, 0]),
        ({}, {"transition": bh.DirichletRows(allowed="left-to-right")}, [0, 1, 2]),
        ({}, {"initial": [0.2, 0.2, 0.6]}, [0, 0, 2]),
        ({"sigma": [1, 2, 2]}, {}, [0, 1, 1]),
        ({"mu": pm.Normal.dist([0, 5, 0])}, {}, [0, 1, 0]),
        ({"sigma": pm.HalfNormal.dist([1, 1, 3])}, {}, [0, 0, 2]),
        ({"sigma": pm.HalfNormal.dist(1, shape=3)}, {}, [0, 0, 0]),
    ],
)
def test_states_are_exchangeable_unless_a_setting_distinguishes_them(emission, options, expected):
    model = get_declared_model(bh.HMM(3, bh.Normal(**emission), **options)).resolve(Y)
    assert_array_equal(find_exchangeable_groups(model.parameters, 3), expected)
