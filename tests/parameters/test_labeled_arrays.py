"""Labeled values give the same model in any order, through copying, renaming and saving."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import bayeshmm as bh
from bayeshmm.model_wrapper import get_declared_model

STATES, SHUFFLED = ["a", "b", "c"], ["c", "a", "b"]
VECTOR = pd.Series([0.5, 0.3, 0.2], STATES)
MATRIX = pd.DataFrame([[0.5, 0.4, 0.1], [0.2, 0.1, 0.7], [0.6, 0.3, 0.1]], STATES, STATES)
JUMP = pd.DataFrame([[0, 0.9, 0.1], [0.2, 0, 0.8], [0.7, 0.3, 0]], STATES, STATES)
ALLOWED = MATRIX.where(MATRIX != 0.4, 0) > 0
STACK = xr.DataArray(
    [MATRIX, JUMP, MATRIX[::-1]],
    {"process": STATES, "from_state": STATES, "to_state": STATES},
)
NORMAL, ADDITIVE_NORMAL = bh.Normal([0, 1, 2], 1.0), bh.Normal(0.0, 1.0)
DATA = pd.DataFrame(np.arange(36).reshape(12, 3) % 7 / 7, columns=STATES)


def declare_transition(transition_class, name, **options):
    return lambda x: bh.HMM(
        STATES, {"a": NORMAL}, transition=transition_class(**{name: x}, **options)
    )


def declare_factorial(name):
    options = {"processes": STATES, "effect": 1.0}
    return lambda x: bh.HMM(STATES, ADDITIVE_NORMAL, transition=bh.Factorial(**options | {name: x}))


def declare_emission(family):
    return lambda x: bh.HMM(STATES, family(x))


CASES = {
    "initial": (lambda x: bh.HMM(STATES, {"a": NORMAL}, initial=x), VECTOR),
    "sticky": (declare_transition(bh.DirichletRows, "sticky"), VECTOR),
    "logit": (declare_transition(bh.LogitRows, "allowed", formula="1"), ALLOWED),
    "strength": (declare_transition(bh.HierarchicalRows, "strength"), VECTOR),
    "jump": (declare_transition(bh.SemiMarkov, "jump", max_dwell=2), JUMP),
    "jumps allowed": (declare_transition(bh.SemiMarkov, "allowed", max_dwell=2), ALLOWED),
    "jump prior": (declare_transition(bh.SemiMarkov, "concentration", max_dwell=2), 1 + MATRIX),
    "dwell": (declare_transition(bh.SemiMarkov, "dwell_mu", max_dwell=2), VECTOR),
    "coupled": (declare_transition(bh.Coupled, "transition"), MATRIX),
    "factorial": (declare_factorial("transition"), STACK),
    "factorial sticky": (declare_factorial("sticky"), VECTOR),
    "effect": (
        declare_factorial("effect"),
        STACK[:, 0, 1:].rename(to_state="level"),
    ),
    "mu": (declare_emission(lambda x: {"a": bh.Normal(x, 1.0)}), VECTOR),
    "vector mu": (declare_emission(lambda x: {tuple(STATES): bh.MvNormal(x, np.eye(3))}), MATRIX),
}


def shuffle_labels(value):
    if isinstance(value, xr.DataArray):
        return value.isel(dict.fromkeys(value.dims, slice(None, None, -1))).T
    return value[SHUFFLED] if value.ndim == 1 else value.loc[SHUFFLED, STATES[::-1]]


def resolve_model(hmm, data=None):
    return get_declared_model(hmm).resolve(data)


def resolve_value(name, states, family):
    return resolve_model(bh.HMM(states, family)).parameters[name].value


def assert_same_values(model, expected):
    for name, parameter in expected.parameters.items():
        np.testing.assert_array_equal(model.parameters[name].value, parameter.value, name)


@pytest.mark.parametrize("case", CASES)
def test_labels_determine_the_order(case):
    declare, value = CASES[case]
    data = DATA[["a"]] if "factorial" in case or case == "effect" else DATA
    expected, hmm = resolve_model(declare(value.to_numpy()), data), declare(shuffle_labels(value))
    for variant in (hmm, copy.deepcopy(hmm), pickle.loads(pickle.dumps(hmm))):
        assert_same_values(resolve_model(variant, data), expected)
    assert_same_values(
        resolve_model(hmm, data).rename_states(("b", "c", "z")).resolve(data), expected
    )


@pytest.mark.parametrize(
    "options",
    [
        {"transition": bh.LogitRows("b"), "initial": "estimated"},
        {"transition": bh.HierarchicalRows(), "by": "unit"},
        {"transition": bh.SemiMarkov("free", 2)},
    ],
    ids=["logit", "hierarchical", "semi-Markov"],
)
def test_parameters_transfer_to_a_model_with_reordered_states(options, tmp_path):
    data = DATA.assign(unit=np.repeat([2, 1], 6))
    emission = {"a": bh.Normal(mu="c")}
    model = bh.HMM(STATES, emission, **options).resolve(data)
    draws = get_declared_model(model).parameters.sample_prior(np.random.default_rng(0), 1)
    fit = model.with_parameters(**{name: value[0] for name, value in draws.items()})
    other = bh.HMM(SHUFFLED, emission, **options).with_parameters(**fit.params)
    other.save(tmp_path / "fit.nc")
    for variant in (other, bh.load(tmp_path / "fit.nc")):
        assert variant.log_likelihood(data) == pytest.approx(fit.log_likelihood(data), abs=1e-10)


def test_unknown_state_label_is_rejected():
    other = VECTOR.set_axis(["a", "b", "z"])
    with pytest.raises(ValueError, match=r"mu is labeled with the states .*'z'.*, but must .*'c'"):
        bh.HMM(STATES, bh.Normal(other, 1.0)).resolve()


def test_values_match_by_position_if_one_side_is_numbered():
    other = VECTOR.set_axis(["a", "b", "z"])
    for states, mu in ((3, other[::-1]), (STATES, pd.Series([0.2, 0.3, 0.5]))):
        value = resolve_value("mu", states, bh.Normal(mu, 1.0))
        np.testing.assert_array_equal(value, [0.2, 0.3, 0.5])


def test_lags_match_by_position():
    ar = bh.AR(2, 0.0, pd.Series([0.5, 0.2], ["first", "second"]), 1.0)
    np.testing.assert_array_equal(resolve_value("rho", 1, ar), [[0.5, 0.2]])


def test_numbered_symbols_match_by_label():
    coin = bh.Categorical(pd.Series({0: 0.9, 1: 0.1}), symbols=[1, 0])
    np.testing.assert_array_equal(resolve_value("p", 1, coin), [[0.1, 0.9]])


def test_column_labels_of_a_fixed_value_declare_the_symbols():
    fit = bh.HMM(2, bh.Categorical()).with_parameters(
        transition=np.eye(2), p=pd.DataFrame([[0.7, 0.2, 0.1]] * 2, columns=[3, 1, 2])
    )
    assert fit.log_likelihood([3, 1]) == pytest.approx(np.log(0.7 * 0.2))


def test_fitted_parameters_carry_their_symbols_and_columns():
    rolls = np.random.default_rng(0).choice([1, 2, 3], 100)
    for hmm, data, new_data in (
        (bh.HMM(1, bh.Categorical()), rolls, [1, 2, 2]),
        (bh.HMM(1, bh.CategoricalAR(1)), rolls, [1, 2, 2]),
        (bh.HMM(1, bh.MvNormal()), DATA, DATA[SHUFFLED]),
        (bh.HMM(1, bh.VAR(1)), DATA[["a", "b"]], DATA[["b", "a"]]),
        (bh.HMM(1, bh.Categorical("a")), DATA[["a"]].assign(y=rolls[:12]), DATA[["a"]].assign(y=1)),
    ):
        fit = hmm.fit_map(data)
        fixed = hmm.with_parameters(**fit.params)
        assert fixed.log_likelihood(new_data) == pytest.approx(fit.log_likelihood(new_data))


def test_partially_overlapping_labels_are_rejected():
    for states, family in (
        (1, bh.Categorical(pd.Series([0.7, 0.2, 0.1], [4, 3, 2]), symbols=[1, 2, 3])),
        (1, bh.Categorical(pd.Series([0.7, 0.2, 0.1], [1, 2, 3]), symbols=[2, 3, 4])),
        (3, bh.Normal(pd.Series({2: 20, 1: 10, 3: 30}), 1.0)),
        (STATES, bh.Normal(pd.Series({"b": 4.0}), 1.0)),
    ):
        with pytest.raises(ValueError, match="is labeled with the"):
            bh.HMM(states, family).resolve()


def test_text_labels_match_numeric_symbols():
    coin = bh.Categorical(pd.Series({"1": 0.9, "0": 0.1}), symbols=[0, 1])
    np.testing.assert_array_equal(resolve_value("p", 1, coin), [[0.1, 0.9]])


def test_integer_state_names_match_by_label():
    values = {"transition": [[0.9, 0.1], [0.4, 0.6]], "mu": [0, 5], "sigma": [1, 2]}
    params = bh.HMM(2, bh.Normal()).with_parameters(**values).params
    reordered = bh.HMM([1, 0], bh.Normal()).with_parameters(**params).params
    np.testing.assert_array_equal(reordered["mu"], [5, 0])
    np.testing.assert_array_equal(reordered["transition"], [[0.6, 0.4], [0.1, 0.9]])


def test_labeled_values_share_one_order_on_numbered_states():
    fixed = bh.HMM(3, bh.Normal()).with_parameters(
        transition=MATRIX, mu=VECTOR[SHUFFLED], sigma=VECTOR[::-1]
    )
    for name, expected in (("transition", MATRIX), ("mu", VECTOR), ("sigma", VECTOR)):
        np.testing.assert_array_equal(fixed.params[name], expected)


def test_dimension_without_a_coordinate_matches_by_position():
    coin = bh.Categorical(xr.DataArray([[0.9, 0.1]], dims=("state", "symbol")), symbols=[1, 0])
    np.testing.assert_array_equal(resolve_value("p", 1, coin), [[0.9, 0.1]])
    rows = xr.DataArray([[0.9, 0.1], [0.4, 0.6]], dims=("from_state", "to_state"))
    model = resolve_model(bh.HMM([1, 0], bh.Normal(0.0, 1.0), transition=rows))
    np.testing.assert_array_equal(model.parameters["transition"].value, rows)


def test_named_dimension_broadcasts_by_name():
    sigma = xr.DataArray([1.0, 5.0], {"state": ["b", "a"]})
    mixture = bh.Mixture(bh.Normal(0.0, sigma), 2)
    np.testing.assert_array_equal(resolve_value("sigma", ["a", "b"], mixture), [[5, 5], [1, 1]])


def test_inverse_wishart_scale_matches_by_label():
    psi = pd.DataFrame(np.diag([3.0, 1.0, 2.0]), SHUFFLED, SHUFFLED)
    model = resolve_model(bh.HMM(2, bh.MvNormal(cov=bh.InverseWishart(4, psi))), DATA)
    np.testing.assert_array_equal(model.parameters["cov"].prior.psi, np.diag([1, 2, 3]))


def test_repr_shows_the_labels_of_an_unaligned_value():
    hmm = bh.HMM(STATES, bh.Normal(VECTOR[SHUFFLED]))
    assert "mu = [0.2, 0.5, 0.3] along ('c', 'a', 'b')" in repr(hmm)
