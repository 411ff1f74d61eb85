"""The public classes `HMM` and `Fit`: their members, immutability and argument checks."""

import copy
import inspect
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import bayeshmm as bh
from tests.oracles import M, Y, Z

NORMAL_HMM = bh.HMM(2, bh.Normal())
HMM_METHODS = [
    *("sample", "fit_map", "fit_ml", "fit_mdi", "fit_each", "with_parameters", "resolve"),
    *("sample_prior_predictive", "to_pymc"),
]
# Constructor arguments that can be read back.
HMM_ATTRIBUTES = [
    *("states", "emission", "transition", "initial", "order_by", "by", "time", "spacing"),
]
FIT_MEMBERS = [
    *("params", "summary", "idata", "draws", "n_draws", "states", "model", "converged"),
    *("warnings", "diagnostics", "estimate", "method", "search", "n_parameters", "aic", "bic"),
    *("rename_states", "from_pymc", "save", "process"),
    *("viterbi", "state_probabilities", "sample_paths", "log_likelihood", "log_score"),
    *("best_paths", "stream"),
    *("forecast", "stationary", "dwell_times", "predictive_transition", "simulate"),
    *("transition_curves", "sample_predictive", "check_dynamics", "residuals", "loo", "lfo"),
    "log_evidence",
]


@pytest.fixture(scope="module")
def fit():
    return NORMAL_HMM.fit_ml(Y)


def list_public_names(instance):
    return [name for name in dir(instance) if not name.startswith("_")]


def test_hmm_has_only_the_documented_members(fit):
    for hmm in (NORMAL_HMM, fit.model):
        assert list_public_names(hmm) == sorted([*HMM_METHODS, *HMM_ATTRIBUTES])


def test_fit_has_only_the_documented_members(fit):
    assert list_public_names(fit) == sorted(FIT_MEMBERS)


@pytest.mark.parametrize("cls", [bh.HMM, bh.Fit])
def test_docstrings_name_every_parameter(cls):
    methods = dict(inspect.getmembers(cls, callable))
    undocumented = [
        f"{name}({parameter})"
        for name in set(list_public_names(cls)).intersection(methods)
        for parameter in inspect.signature(methods[name]).parameters
        if parameter != "self" and parameter not in methods[name].__doc__.partition("-----")[2]
    ]
    assert undocumented == []


def test_hmm_attributes_return_the_constructor_arguments():
    options = {"initial": "stationary", "order_by": "mu", "by": "id", "time": "t", "spacing": 2}
    hmm = bh.HMM(["low", "high"], bh.Poisson(), transition=bh.DirichletRows(3), **options)
    assert hmm.states == ("low", "high")
    assert isinstance(hmm.emission, bh.Poisson)
    assert repr(hmm.transition) == repr(bh.DirichletRows(3))
    assert {name: getattr(hmm, name) for name in options} == options


def test_repr_shows_every_prior():
    hmm = bh.HMM(2, bh.Normal(sigma=[1, 2]), transition=bh.DirichletRows(2, sticky=5))
    for line in ("Dirichlet(a=[[7, 2], [2, 7]])", "initial = 0.5", "mu ~ Normal", "sigma = [1, 2]"):
        assert line in repr(hmm)
    assert f"Normal(mu={Y.mean():.4g}, sigma={2 * Y.std():.4g})" in repr(hmm.resolve(Y))


def test_fitting_does_not_modify_the_model():
    hmm = bh.HMM(2, bh.Normal())
    before = repr(hmm)
    hmm.fit_ml(Y)
    assert repr(hmm) == before


def test_hmm_is_immutable():
    with pytest.raises(AttributeError, match="cannot be changed"):
        NORMAL_HMM.states = 3


@pytest.mark.parametrize("name", ["model", "draws", "idata", "new_attribute"])
def test_fit_is_immutable(fit, name):
    with pytest.raises(AttributeError):
        setattr(fit, name, None)


def test_resolved_model_keeps_its_priors_for_other_data():
    resolved = NORMAL_HMM.resolve(Y)
    assert repr(resolved.fit_map(Y + 3).model) == repr(resolved)
    assert repr(NORMAL_HMM.fit_map(Y + 3).model) != repr(resolved)


@pytest.mark.parametrize("model", [NORMAL_HMM, bh.MarkovChain()])
def test_model_of_a_fit_has_the_class_that_was_fitted(model):
    fit = model.fit_map(Z if isinstance(model, bh.MarkovChain) else Y)
    for derived in (fit, fit.rename_states(["a", "b"]), pickle.loads(pickle.dumps(fit))):
        assert type(derived.model) is type(model)


def test_fit_does_not_share_arrays_with_the_caller():
    y = Y.copy()
    fit = NORMAL_HMM.fit_ml(y)
    expected = fit.log_likelihood()
    y[:] = 0
    fit.params["mu"].to_numpy()[:] = 0
    assert fit.log_likelihood() == expected


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]
)
def test_models_and_fits_can_be_copied_and_pickled(clone):
    hmm = bh.HMM(2, bh.Normal(sigma=pm.HalfNormal.dist(2)))
    fit = hmm.fit_map(Y)
    assert repr(clone(hmm)) == repr(hmm)
    assert clone(fit).log_likelihood() == fit.log_likelihood()


def test_exchangeable_named_states_are_rejected():
    with pytest.raises(ValueError, match=r"'high'.*'low'.*order_by='mu'"):
        bh.HMM(["high", "low"], bh.Normal()).fit_ml(Y)


def test_order_by_identifies_named_states():
    fit = bh.HMM(["low", "high"], bh.Normal(), order_by="mu").fit_ml(-Y)
    assert_array_equal(fit.viterbi().states, np.where(Z, "low", "high"))


def test_distinct_priors_identify_named_states():
    fit = bh.HMM(["high", "low"], bh.Normal(pm.Normal.dist([5, 0], 2))).fit_map(Y)
    assert_array_equal(fit.viterbi().states, np.where(Z, "high", "low"))


def test_rename_states_relabels_every_result(fit):
    renamed = fit.rename_states({1: "high", 0: "low"})
    assert_allclose(renamed.params["mu"].sel(state="high"), 5, atol=0.1)
    assert renamed.viterbi().segments["state"].tolist() == ["low", "high"] * 2
    assert "transition[low, high]" in renamed.summary().index


def test_rename_states_rejects_a_wrong_number_of_names(fit):
    with pytest.raises(ValueError, match="2 states to name"):
        fit.rename_states(["only"])


def test_viterbi_reproduces_the_worked_example_with_symbols():
    emission = bh.Categorical(symbols=["bolle", "fisk", "floete"])
    fit = bh.HMM([1, 2, 3], emission).with_parameters(
        initial=[0.5, 0.1, 0.4],
        transition=[[0.1, 0.35, 0.55], [0.85, 0.05, 0.1], [0.05, 0.15, 0.8]],
        p=np.transpose([[0.5, 0.05, 0.6], [0.35, 0.05, 0.15], [0.15, 0.9, 0.25]]),
    )
    path = fit.viterbi(["fisk", "bolle", "fisk", "floete", "floete", "bolle"])
    assert_array_equal(path.states, [1, 3, 3, 3, 3, 3])
    assert_allclose(np.exp(path.log_prob), 1.33056e-4)


def test_known_parameters_give_the_published_earthquake_likelihood(shared_data):
    counts = pd.read_csv(shared_data("earthquakes.csv"))["count"]
    fit = bh.HMM(3, bh.Poisson()).with_parameters(transition=0.1 + 0.7 * np.eye(3), mu=[10, 20, 30])
    assert_allclose(fit.log_likelihood(counts), -342.90781, atol=1e-5)


def test_fixed_transition_matrix_is_not_estimated():
    hmm = bh.HMM(2, bh.Normal(), transition=M["transition"], initial="stationary")
    # Both regimes of Y have the same run lengths, so the two labelings fit equally well.
    with pytest.warns(bh.FitWarning, match="0.00 nats"):
        fit = hmm.fit_ml(Y)
    assert_array_equal(fit.params["transition"], M["transition"])
    assert_allclose(fit.params["initial"], [2 / 3, 1 / 3])


def test_pymc_model_keeps_missing_values_and_samples_its_prior():
    y = np.where(np.arange(80) == 7, np.nan, Y)
    hmm = bh.HMM(2, bh.Normal(), transition=bh.DirichletRows(allowed="left-to-right"))
    with hmm.to_pymc(y):
        prior = pm.sample_prior_predictive(
            5, random_seed=0, compile_kwargs={"mode": "FAST_COMPILE"}
        )
    assert_array_equal(prior["observed_data"]["y"], y)
    assert np.isfinite(prior["prior_predictive"]["y"]).all()
    assert (prior["prior"]["transition"].sel(from_state=1, to_state=0) == 0).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bh.HMM(0, bh.Normal()), "states must be at least 1"),
        (lambda: bh.HMM(2.5, bh.Normal()), "states must be an integer"),
        (lambda: bh.HMM(["a", "a"], bh.Normal()), "repeats 'a'"),
        (lambda: bh.HMM(10**9, bh.Normal()), "limit of 1024"),
        (lambda: bh.HMM(2, bh.Normal), "emission must be a family"),
        (lambda: bh.HMM(2, bh.Normal(), initial="free"), "'stationary'.*got 'free'"),
        (lambda: bh.HMM(2, bh.Normal(), initial=[0.5, 0.6]), "sum of initial is 1.1"),
        (lambda: bh.HMM(2, bh.Normal(), initial=[1, 0, 0]), r"initial has shape \(3,\)"),
        (lambda: bh.HMM(2, bh.Normal(), order_by="rate"), "order_by.*'rate'"),
        (lambda: bh.DirichletRows(0), "concentration is 0"),
        (lambda: bh.DirichletRows(sticky=-1), "sticky is -1"),
        (lambda: bh.DirichletRows(allowed="ltr"), "'left-to-right'"),
        (lambda: bh.HMM(2, bh.Normal(), transition=bh.DirichletRows(np.ones((3, 3)))), "shape"),
        (
            lambda: bh.HMM(2, bh.Normal(), transition=bh.DirichletRows(allowed=[[1, 1], [0, 0]])),
            "state 1 is all False",
        ),
        (
            lambda: bh.HMM(
                2,
                bh.Normal(),
                transition=bh.DirichletRows(allowed="left-to-right"),
                initial="stationary",
            ),
            "irreducible",
        ),
        (lambda: NORMAL_HMM.with_parameters(mu=[0, 5], sigma=1), "value for transition"),
        (
            lambda: NORMAL_HMM.with_parameters(transition=np.eye(2), mu=[0, 5]),
            "sigma needs a value",
        ),
        (lambda: NORMAL_HMM.with_parameters(**M, rate=1), "'rate'"),
        (
            lambda: NORMAL_HMM.with_parameters(**M | {"transition": [[1, 1], [0, 1]]}),
            r"transition\[0\] is 2",
        ),
        (lambda: NORMAL_HMM.with_parameters(**M).viterbi(), "no data"),
        (lambda: NORMAL_HMM.fit_ml(Y, method="newton"), "'newton'"),
        (lambda: NORMAL_HMM.fit_ml(Y, start_from=M), "start_from must be a Fit"),
        (lambda: NORMAL_HMM.fit_ml(Y, known_states=Z[:5]), "known_states"),
        (lambda: NORMAL_HMM.fit_ml(Y, known_states=Z + 1), "known_states is 2"),
        (lambda: NORMAL_HMM.sample(Y, draws=0), "draws must be at least 1"),
    ],
)
def test_error_names_the_invalid_argument(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_request_too_large_for_memory_is_rejected_with_its_size():
    with pytest.raises(MemoryError, match=r"needs [\d,.]+ GB"):
        NORMAL_HMM.sample(Y, draws=10**11)


def test_import_loads_no_heavy_library_and_changes_no_global_setting():
    code = """
import os, sys, warnings, numba, numpy as np, xarray
before = list(warnings.filters), np.geterr(), dict(os.environ)
import bayeshmm
assert before == (warnings.filters, np.geterr(), dict(os.environ))
heavy = {"pymc", "pytensor", "arviz", "matplotlib", "sklearn", "scipy.stats", "scipy.optimize"}
assert not heavy & set(sys.modules), heavy & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
