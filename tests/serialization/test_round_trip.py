"""`Fit.save` and `bh.load`."""

import datetime as dt
import json
import shutil
import warnings
from enum import Enum
from pathlib import Path

import arviz as az
import h5netcdf
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr

import bayeshmm as bh
from bayeshmm.fit import get_fitted_model
from bayeshmm.inference import InferenceResult
from bayeshmm.model import reset_model_priors
from bayeshmm.model_wrapper import get_declared_model
from bayeshmm.parameters.pymc_priors import PyMCPrior
from bayeshmm.results import FittedModel
from bayeshmm.serialization import pymc_prior_schema, schema
from bayeshmm.serialization.schema import DECLARATIONS
from tests.emissions.cases import CASES, Laplace, simulate_case

pytestmark = pytest.mark.filterwarnings("ignore::bayeshmm.FitWarning")

T = 40
Z = (np.arange(T) // 10) % 2
Y = 5 * Z + np.sin(1.7 * np.arange(T))
QUICK = {"n_starts": 1, "max_iter": 3}
VERSION_1 = Path(__file__).with_name("version_1.nc")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.nc"


def check_round_trip(fit, path, data=None, **options):
    with warnings.catch_warnings(record=True, action="always", category=bh.FitWarning) as caught:
        fit.save(path)
    assert any("model=" in str(w.message) for w in caught) == (options.get("model") is not None)
    loaded = bh.load(path, **options)
    assert repr(loaded.model) == repr(fit.model)
    assert (loaded.search, loaded.warnings) == (fit.search, fit.warnings)
    assert (loaded.estimate, loaded.method) == (fit.estimate, fit.method)
    assert [type(state) for state in loaded.states] == [type(state) for state in fit.states]
    xr.testing.assert_identical(loaded.idata, fit.idata)
    xr.testing.assert_identical(loaded.state_probabilities(data), fit.state_probabilities(data))
    pd.testing.assert_frame_equal(loaded.viterbi(data).segments, fit.viterbi(data).segments)
    actual, expected = (f.forecast(data, steps=2, draws=3, seed=0).draws for f in (loaded, fit))
    xr.testing.assert_identical(actual, expected)
    assert "posterior" in az.from_netcdf(path).children
    return loaded


@pytest.mark.parametrize("name", CASES)
def test_each_family_round_trips(name, path):
    case = CASES[name]
    data, own = case.to_data(simulate_case(name)[1]), name.startswith("own")
    model, observations = get_declared_model(case.hmm).prepare_fit(data)
    # The true values stand in for an estimate, since the priors are what has to be stored.
    result = InferenceResult(case.true_fit.draws, "map", "em")
    fit = bh.Fit(FittedModel(model, result, observations))
    loaded = check_round_trip(fit, path, model=case.hmm if own else None)
    assert get_fitted_model(loaded).model.parameters.compute_log_prior(
        fit.draws
    ) == model.parameters.compute_log_prior(fit.draws)
    assert (
        reset_model_priors(get_fitted_model(loaded).model).format_lines()
        == reset_model_priors(model).format_lines()
    )
    check_round_trip(case.true_fit, path, data, model=case.hmm if own else None)


@pytest.mark.parametrize("order", [0, 1, 2])
def test_markov_chain_round_trips(order, path):
    text, chain = [list("abbacabcca" * 3), ["b", "a", None, "c"]], bh.MarkovChain(order=order)
    check_round_trip(chain.fit_map(text).rename_states(["x", "y", "z"]), path)
    posterior = chain.sample(text[0], draws=20, seed=0)
    assert check_round_trip(posterior, path).log_evidence().elpd == posterior.log_evidence().elpd


def test_labeled_and_fixed_matrices_round_trip(path):
    matrix = pd.DataFrame([[0.6, 0.4], [0.1, 0.9]], ["b", "a"], ["b", "a"])
    check_round_trip(bh.MarkovChain(["a", "b"]).with_parameters(transition=matrix), path, "abba")
    hmm = bh.HMM(["a", "b"], bh.Normal(), transition=bh.DirichletRows.around(matrix, 30))
    check_round_trip(hmm.fit_map(Y, **QUICK).rename_states(["b", "a"]), path)
    hmm = bh.HMM(2, bh.Normal(), transition=bh.DirichletRows(allowed="left-to-right"))
    check_round_trip(hmm.fit_map(Y, **QUICK), path)


@pytest.mark.parametrize("position", [0, 1])
def test_process_view_round_trips(position, path):
    hmm = bh.HMM(2, bh.Normal(), transition=bh.Factorial(2))
    fit = hmm.fit_map(Y, known_states={0: [0] + [None] * (T - 1)}, **QUICK)
    loaded = check_round_trip(fit.process(position).rename_states(["off", "on"]), path)
    assert loaded.state_probabilities().dims == ("time", "state")
    assert loaded.process(1 - position).log_likelihood() == fit.log_likelihood()


def test_posterior_round_trips_with_model_options(path):
    frame = pd.DataFrame({"id": ["b", "å"] * 20, "a/b ": Y, "歩\0": Z == 1, 3: Z * 2})
    emission = {"a/b ": bh.Normal(shared="sigma"), "歩\0": bh.Categorical(), 3: bh.Poisson()}
    rows = bh.DirichletRows([[2, 1], [1, 3]], sticky=4)
    hmm = bh.HMM(["lo", "hi"], emission, transition=rows, initial="stationary", by="id")
    known = ["lo", *[None] * (T - 1)]
    fit = hmm.sample(frame, method="gibbs", draws=20, tune=5, known_states=known, seed=0)
    loaded = check_round_trip(fit.rename_states([("a", 1), True]), path)
    np.testing.assert_array_equal(
        get_fitted_model(loaded).observations.known_states,
        get_fitted_model(fit).observations.known_states,
    )
    assert loaded.summary().attrs == fit.summary().attrs


DAYS = pd.date_range("2021-03-01", periods=T, name="día")
INDEXES = {
    "days": DAYS,
    "zoned": DAYS.tz_localize("Europe/Oslo"),
    "offset": DAYS.tz_localize(dt.timezone(dt.timedelta(hours=5.5))),
    "holidays": pd.bdate_range("2021-03-01", periods=T, freq="C", holidays=["2021-03-03"]),
    "missing timestamp": pd.date_range("2021-03-01", periods=T + 1, unit="s").delete(5),
    "quarters": pd.period_range("2000Q1", periods=T, freq="Q"),
    "durations": pd.timedelta_range(0, periods=T, freq="90s"),
    "dates": pd.Index(DAYS.date),
    "range": pd.RangeIndex(5, 5 + 2 * T, 2),
    "floats": pd.Index(np.arange(T) / 3),
    "text": pd.Index([f"é{t}" for t in range(T)]),
    "mixed": pd.Index([1, "1", 2.5, (1, 2), *range(4, T)], tupleize_cols=False),
    "nullable": pd.Index(range(T), dtype="Int64"),
    "categorical": pd.CategoricalIndex([f"c{t}" for t in range(T)], ordered=True),
    "intervals": pd.interval_range(0, T),
    "levels": pd.MultiIndex.from_arrays([["x"] * T, DAYS], names=["k", None]),
}


@pytest.mark.parametrize("name", INDEXES)
def test_each_index_type_round_trips(name, path):
    hmm = bh.HMM(2, bh.Normal(), spacing="D" if name == "missing timestamp" else None)
    series = pd.Series(np.where(np.arange(T) == 3, np.nan, Y), INDEXES[name], dtype="Float64")
    loaded = check_round_trip(hmm.fit_ml(series, **QUICK), path)
    expected = INDEXES[name].get_level_values(-1)  # a fit keeps only the level that results show
    pd.testing.assert_index_equal(
        get_fitted_model(loaded).observations.data.index, expected, exact=True
    )


@pytest.mark.parametrize(
    "data",
    [
        "abbaé" * 8,
        [[True, False, None], [True] * 5],
        pd.Series([(1, "a"), (2, "b")] * 9),
        pd.Series(["ü", None, "ß"] * 30, dtype="category"),
        pd.Series(["ü", None, "ß"] * 30, dtype="string"),
        np.array([2**60 + 1, 7] * 40),
    ],
)
def test_each_symbol_type_round_trips(data, path):
    fit = bh.HMM(2, bh.Categorical()).fit_map(data, **QUICK)
    assert repr(check_round_trip(fit, path).model.emission.symbols) == repr(
        fit.model.emission.symbols
    )


@pytest.mark.parametrize("name", pymc_prior_schema._ARGUMENTS)
def test_decoded_pymc_prior_has_the_same_density(name):
    values = {"lower": 0.1, "c": 0.4, "upper": 0.9, "m": 0.2, "a": [2.0, 3.0], "alpha": 0.25}
    words = [word for word in pymc_prior_schema._ARGUMENTS[name].split() if word != "_"]
    arguments = {word: values.get(word, 1.5 + i) for i, word in enumerate(words)}
    prior, codec = PyMCPrior(getattr(pm, name).dist(**arguments)), schema.ModelCodec()
    again, at = codec.decode(codec.encode(prior)), np.array([[0.3, 0.7]])
    assert np.isfinite(prior.compute_log_density(at))
    assert again.compute_log_density(at) == pytest.approx(prior.compute_log_density(at), rel=1e-12)


def test_truncated_priors_round_trip(path):
    sigma = pm.StudentT.dist(3, mu=1, sigma=2)
    mu = pm.Truncated.dist(pm.Laplace.dist([0, 5], 2), lower=-3, upper=9)
    loaded = check_round_trip(bh.HMM(2, bh.Normal(mu, sigma)).fit_ml(Y, **QUICK), path)
    assert "mu ~ Truncated(Laplace([0, 5], 2), -3, 9)" in repr(loaded.model)
    check_round_trip(bh.HMM(2, bh.Normal(sigma=pm.Normal.dist(1, 2))).fit_ml(Y, **QUICK), path)


def test_user_defined_family_requires_the_model_argument(path):
    hmm = bh.HMM(2, Laplace())
    hmm.fit_ml(Y, method="em", **QUICK).save(path)
    for model, error, message in [
        (None, ValueError, r"bh.load\(path, model=...\)"),
        ("hmm", TypeError, "model must be the bh.HMM"),
        (bh.HMM(3, Laplace()), ValueError, "2 states, not 3"),
        (bh.HMM(2, bh.Normal()), ValueError, "not the one that was saved"),
        (bh.HMM(2, Laplace(), transition=bh.DirichletRows(5)), ValueError, "log prior"),
    ]:
        with pytest.raises(error, match=message):
            bh.load(path, model)


def test_save_warns_if_the_decoded_model_differs(path, monkeypatch):
    hmm = bh.HMM(2, bh.Normal(), transition=bh.DirichletRows(5))
    fit, accessors = (
        hmm.fit_map(Y, **QUICK),
        DECLARATIONS["DirichletRows"].arguments.accessors,
    )
    monkeypatch.setitem(accessors, "concentration", lambda _: 1.1)
    with pytest.warns(bh.FitWarning, match="differs: it gives a log prior.*model="):
        fit.save(path)
    xr.testing.assert_identical(bh.load(path, model=hmm).params, fit.params)


def test_pymc_fit_loads_only_with_the_same_model_and_data(path):
    with pm.Model() as model:
        emission = pm.Normal.dist(pm.Normal("mu", shape=2))
        bh.HiddenMarkov("y", np.full((2, 2), 0.5), emission, observed=pm.Data("y_data", Y))
    mu = [[[0.0, 5.0], [5.1, 0.2], [0.1, 4.9]]]
    fit = bh.Fit.from_pymc(xr.Dataset({"mu": (("chain", "draw", "k"), mu)}), model)
    with pytest.warns(bh.FitWarning, match="user-defined PyMC model"):
        fit.rename_states(["a", "b"]).save(path)
    loaded = bh.load(path, model)
    np.testing.assert_allclose(loaded.params["mu"].sel(state=["a", "b"]), [0.1, 5])
    pm.set_data({"y_data": Y + 1}, model)
    with pytest.raises(ValueError, match="log-likelihood"):
        bh.load(path, model)


def test_files_in_other_formats_are_rejected(path):
    whole = VERSION_1.read_bytes()
    for content in (b"", b"a,b\n1,2\n", whole[: len(whole) // 2], whole[:-10]):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="truncated or damaged"):
            bh.load(path)
    xr.Dataset({"a": ("x", [1])}).to_netcdf(path, engine="h5netcdf")
    with pytest.raises(ValueError, match=r"not written by Fit\.save"):
        bh.load(path)
    path.write_bytes(whole)
    with h5netcdf.File(path, "r+") as file:
        file.attrs["bayeshmm_format"] = 3
    with pytest.raises(ValueError, match="format version 3"):
        bh.load(path)
    with pytest.raises(FileNotFoundError):
        bh.load(path.with_name("absent.nc"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"name": "Normal"', '"name": "builtins:print"', "unknown to this release"),
        ('["calm", "wild"]', '["calm", "wild", "third"]', "shape"),
        ('["sigma", "sigma"]', '["sigma", "transition"]', "sigma has shape"),
        ('["sigma", "sigma"]', '["sigma", "mu"]', "must be in its range"),
        ('"values": [0, 31]', '"values": [0, 20]', "rows"),
        ('"n_chains": 2', '"n_chains": 3', "chains"),
        ('"estimate"', '"guess"', "estimate"),
    ],
)
def test_inconsistent_description_is_rejected(old, new, message, path):
    shutil.copy(VERSION_1, path)
    with h5netcdf.File(path, "r+") as file:
        text = file["bayeshmm"].attrs["description"]
        assert old in text
        file["bayeshmm"].attrs["description"] = json.dumps(json.loads(text.replace(old, new)))
    with pytest.raises(ValueError, match=f"damaged.*{message}"):
        bh.load(path)


def test_version_1_file_reproduces_its_results():
    fit = bh.load(VERSION_1)
    assert (fit.states, fit.n_draws, fit.method) == (("calm", "wild"), 20, "gibbs")
    assert fit.log_likelihood() == pytest.approx(-32.630687301, abs=1e-8)
    assert fit.log_score([0.0, 3.0]) == pytest.approx(-6.501870496, abs=1e-8)
    assert get_fitted_model(fit).model.parameters.compute_log_prior(
        get_fitted_model(fit).point
    ) == pytest.approx(-2.757492884, abs=1e-8)
    assert fit.viterbi().segments["length"].tolist() == [4, 18, 9]
    first = fit.forecast(steps=1).state_probabilities.get_index("time")[0]
    assert first == pd.Timestamp("2021-04-01", tz="Europe/Oslo")


def test_directory_path_is_refused(tmp_path):
    fit = bh.HMM(2, bh.Normal()).fit_ml(Y, **QUICK)
    for directory in (tmp_path, f"{tmp_path}/new/"):
        with pytest.raises(ValueError, match=r"path is the directory .* must name a file"):
            fit.save(directory)
    assert not list(tmp_path.iterdir())
    with pytest.raises(ValueError, match="is a directory"):
        bh.load(tmp_path)


@pytest.mark.parametrize("kind", [None, int, float, str])
def test_enum_labels_are_rejected_and_the_existing_file_is_unchanged(kind, path):
    members = list(Enum("Sky", {"CLEAR": 1, "GREY": 2}, type=kind))
    fit = bh.HMM(2, bh.Normal()).fit_ml(Y, **QUICK)
    fit.save(path)
    before = path.read_bytes()
    with pytest.raises(TypeError, match=r"nothing was saved.*states.*Sky\.CLEAR.*rename_states"):
        fit.rename_states(members).save(path)
    if kind in (None, str):  # numbers in data are read as built-in numbers
        with pytest.raises(TypeError, match=r"nothing was saved.*data.*Sky\.CLEAR"):
            bh.HMM(2, bh.Categorical()).fit_ml([members[z] for z in Z], **QUICK).save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_version_1_file_recovers_the_weekmask_of_its_calendar():
    """The file was fitted with `CustomBusinessDay(calendar=...)`, of Sunday to Thursday."""
    fit = bh.load(VERSION_1.with_name("version_1_calendar.nc"))
    dates = fit.forecast(steps=5).state_probabilities.get_index("time")
    assert dates.day_name().tolist() == ["Tuesday", "Wednesday", "Thursday", "Sunday", "Monday"]
    assert fit.model.spacing == get_fitted_model(fit).observations.data.frequency
