"""The generic traversal of components, on a tree that implements none of it."""

import copy

import numpy as np
import pandas as pd
import pytest

import bayeshmm as bh
from bayeshmm.model_wrapper import get_declared_model
from bayeshmm.parameters import (
    Component,
    CovariateReader,
    CustomFixedValues,
    CustomStateAxes,
    Parameter,
    Parameters,
    PrefixedChildren,
    fix_parameters,
    format_setting,
    get_covariate_columns,
    get_nuts_settings,
    get_optional_covariate_columns,
    get_parameter_names,
    iterate_components,
    priors,
    rename_states,
    reset_default_priors,
)
from bayeshmm.regression import LinearPredictor

USER_PRIOR = priors.Normal(np.array(0.0), np.array(1.0))
DATA_PRIOR = priors.Normal(np.array(5.0), np.array(2.0), from_data=True)


class Node(Component):
    def __init__(self, *children, **settings):
        self.children, self.settings = children, settings


class PrefixedNode(Node, PrefixedChildren):
    child_prefixes = ("left_", "right_")


class TrialsNode(Node, CovariateReader):
    covariate_columns = ("trials", "x")


class AbsoluteNode(Node, CustomFixedValues):
    def convert_fixed_value(self, name, value):
        return np.abs(value)


class LevelNode(Node, CustomStateAxes):
    def get_renamed_axes(self, parameter, states):
        return {"level": states[1:]} if "level" in parameter.axes else None


TREE = PrefixedNode(
    TrialsNode(mu=DATA_PRIOR, sigma=USER_PRIOR),
    Node(mu=LinearPredictor("x + I(pi * z) + (1 | id)")),
    weight=None,
)


def build_parameter(name, **axes):
    return Parameter.from_setting(name, "real", axes, None, USER_PRIOR)


def attach_parameters(component, *parameters):
    return copy.replace(component, parameters=Parameters.from_parameters(*parameters))


def test_attribute_cannot_be_reassigned():
    with pytest.raises(AttributeError, match="immutable, and settings is already set"):
        TREE.settings = {}


def test_replace_leaves_the_original_unchanged():
    assert copy.replace(TREE, children=()).children == ()
    assert len(TREE.children) == 2


def test_iteration_is_in_pre_order_with_prefixes():
    left, right = TREE.children
    expected = [(TREE, "y_"), (left, "y_left_"), (right, "y_right_")]
    assert list(iterate_components(TREE, "y_")) == expected


def test_parameter_names_are_prefixed_and_formulas_are_expanded():
    formula_names = ["right_mu_coef", "right_mu_id_sd", "right_mu_id_z"]
    assert get_parameter_names(TREE) == ["left_mu", "left_sigma", *formula_names, "weight"]


def test_fixing_replaces_only_the_named_settings():
    fixed = fix_parameters(TREE, {"left_mu": [1, 2], "right_mu_id_sd": 3, "mu": 4})
    left, right = fixed.children
    np.testing.assert_array_equal(left.settings["mu"], [1.0, 2.0])
    assert left.settings["sigma"] is USER_PRIOR
    assert right.settings["mu"].fixed == {"right_mu_id_sd": 3.0}
    assert fixed.settings == {"weight": None}
    assert TREE.children[0].settings["mu"] is DATA_PRIOR


def test_fixing_uses_a_custom_conversion():
    assert fix_parameters(AbsoluteNode(mu=None), {"y_mu": -2.0}, "y_").settings == {"mu": 2.0}


def test_reset_removes_only_priors_from_data():
    assert reset_default_priors(TREE).children[0].settings == {"mu": None, "sigma": USER_PRIOR}


def test_covariate_columns_are_distinct_and_in_order():
    assert get_covariate_columns(TREE) == ("trials", "x", "z", "id")
    assert get_optional_covariate_columns(TREE) == ("pi",)


def test_renaming_states_applies_a_childs_custom_axes_to_its_parent():
    effect = build_parameter("effect", level=(1, 2))
    mu = build_parameter("mu", state=(0, 1, 2), feature=(0, 1))
    parent = attach_parameters(Node(attach_parameters(LevelNode(), effect)), effect, mu)
    renamed = rename_states(parent, ("a", "b", "c"))
    expected = {"level": ("b", "c"), "state": ("a", "b", "c"), "feature": (0, 1)}
    assert renamed.parameters.coords == expected
    assert renamed.children[0].parameters.coords == {"level": ("b", "c")}


def test_default_repr_is_a_call_without_default_settings():
    component = Node(mu=USER_PRIOR, sigma=np.array([1.0, 2.0]), nu=None, p=LinearPredictor("x"))
    assert repr(component) == "Node(mu=Normal(mu=0, sigma=1), sigma=[1, 2], p='x')"


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        (np.array(2.0), "mu = 2"),
        (USER_PRIOR, "mu ~ Normal(mu=0, sigma=1)"),
        (None, "mu ~ a default scaled to the data"),
    ],
)
def test_setting_is_formatted_by_its_kind(setting, expected):
    assert format_setting("mu", setting) == expected


@pytest.mark.parametrize(
    ("emission", "formula", "n_steps", "expected"),
    [
        (bh.Normal(), None, 100, (0.8, 1)),
        (bh.AR(), None, 500, (0.98, 3)),
        (bh.AR(), None, 501, (0.8, 1)),
        (bh.Normal(), "x", 1000, (0.9, 2)),
        (bh.Normal(), "x", 1001, (0.8, 1)),
        (bh.Normal(), "1", 100, (0.8, 1)),
        (bh.AR(), "x", 100, (0.98, 3)),
    ],
)
def test_nuts_is_conservative_for_short_data_with_lags_or_covariates(
    emission, formula, n_steps, expected
):
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(n_steps, 3)), columns=list("xyz"))
    transition = bh.LogitRows(formula) if formula else bh.DirichletRows()
    hmm = bh.HMM(2, {"y": emission, "z": bh.Normal()}, transition=transition)
    model = get_declared_model(hmm).resolve(data)
    assert get_nuts_settings(Node(model.emission, model.chain), n_steps) == expected


@pytest.mark.parametrize(
    ("component", "name"), [(bh.Normal(), "sigma"), (bh.DirichletRows(), "sticky")]
)
def test_replacing_a_constructor_argument_raises(component, name):
    with pytest.raises(AttributeError, match=f"no attribute '{name}'.*construct a new"):
        copy.replace(component, **{name: 1})


def test_assigning_a_constructor_argument_raises():
    with pytest.raises(AttributeError, match=r"no attribute 'sticky'.*construct a new"):
        bh.DirichletRows().sticky = 50
