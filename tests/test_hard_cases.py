"""Inputs that break HMM libraries, through the public calls."""

import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import bayeshmm as bh
from tests import oracles
from tests.oracles import STEPS, M, Y, Z

NORMAL = bh.HMM(2, bh.Normal())
KNOWN = NORMAL.with_parameters(**M)
FIT_FUNCTIONS = {
    "ml": lambda hmm, data: hmm.fit_ml(data),
    "map": lambda hmm, data: hmm.fit_map(data),
    "viterbi": lambda hmm, data: hmm.fit_map(data, method="viterbi"),
    "gradient": lambda hmm, data: hmm.fit_ml(data, method="gradient"),
    "gibbs": lambda hmm, data: hmm.sample(data, method="gibbs", seed=1, progressbar=False),
    "nuts": lambda hmm, data: hmm.sample(data, draws=400, tune=400, seed=1, progressbar=False),
}
for_every_method = pytest.mark.parametrize(
    "fit_function", FIT_FUNCTIONS.values(), ids=FIT_FUNCTIONS
)


def assert_usable(fit):
    assert all(np.isfinite(values).all() for values in fit.params.values())
    assert_allclose(fit.params["transition"].sum("to_state"), 1)
    assert (fit.params["sigma"] > 0).all()
    assert np.isfinite(fit.log_likelihood())
    assert_allclose(fit.state_probabilities().sum("state"), 1)
    assert np.isfinite(fit.simulate(10, seed=0)["y"]).all()


@for_every_method
@pytest.mark.parametrize(
    "data", [np.append(Y[:20], 50), list(Y[:, None])], ids=["last step", "single steps"]
)
def test_transition_row_without_counts_is_kept_with_a_warning(fit_function, data):
    with pytest.warns(bh.FitWarning) as caught:
        fit = fit_function(NORMAL, data)
    assert any("No transition out of" in str(warning.message) for warning in caught)
    assert_usable(fit)


@pytest.mark.parametrize("method", ["em", "viterbi"])
def test_an_empty_state_is_kept_and_reported(method):
    hmm = bh.HMM(3, bh.Normal())
    start = hmm.with_parameters(transition=np.full((3, 3), 1 / 3), mu=[0, 5, 1000], sigma=1)
    with pytest.warns(bh.FitWarning) as caught:
        fit = hmm.fit_ml(Y, start_from=start, method=method)
    assert "states [2] empty" in str(caught[0].message)
    assert_usable(fit)
    assert_array_equal(fit.viterbi().states, Z)


@pytest.mark.filterwarnings("ignore::bayeshmm.FitWarning")
def test_a_concentration_below_one_has_a_posterior_and_no_mode():
    hmm = bh.HMM(2, bh.Normal(), transition=bh.DirichletRows(0.1))
    with pytest.raises(ValueError, match=r"no mode.*0\.1.*sample"):
        hmm.fit_map(Y)
    assert hmm.fit_ml(Y).converged
    for method in ("gibbs", "nuts"):
        row = FIT_FUNCTIONS[method](hmm, Y).summary().loc["transition[1, 0]"]
        assert abs(row["mean"] - 1.1 / 39.2) < 4 * row["mcse_mean"]


@pytest.mark.parametrize("name", FIT_FUNCTIONS)
def test_no_variance_collapses(name):
    with warnings.catch_warnings(record=True):
        fit = FIT_FUNCTIONS[name](NORMAL, np.append(np.zeros(30), Y[20:40]))
    assert_usable(fit)
    degenerate = name in ("ml", "gradient")
    assert any("degenerate" in message for message in fit.warnings) == degenerate
    if degenerate:
        assert not fit.converged
    else:
        assert fit.params["sigma"].min() > 0.01
    assert_array_equal(fit.viterbi().states, np.arange(50) >= 30)


@for_every_method
@pytest.mark.parametrize(("scale", "shift"), [(1e-4, 0), (1e6, 0), (1e-20, 0), (1, 1e9)])
def test_decoding_is_invariant_to_units(fit_function, scale, shift):
    fit = fit_function(NORMAL, Y * scale + shift)
    assert fit.converged
    assert_array_equal(fit.viterbi().states, Z)
    assert_allclose((fit.params["mu"] - shift) / scale, [0, 5], atol=0.05)


@pytest.mark.filterwarnings("ignore::bayeshmm.FitWarning")
@pytest.mark.parametrize("function_name", ["fit_ml", "fit_map"])
def test_constant_data_gives_a_usable_fit(function_name):
    fit = getattr(NORMAL, function_name)(np.full(30, 7.0))
    assert_usable(fit)
    assert fit.converged == (function_name == "fit_map")


def test_reaching_max_iter_is_not_convergence():
    start = NORMAL.with_parameters(**M | {"mu": [2, 2.5], "sigma": 3})
    with pytest.warns(bh.FitWarning, match="raise max_iter"):
        fit = NORMAL.fit_map(Y, start_from=start, max_iter=2)
    assert not fit.converged
    assert len(fit.search.history) == 3


def compute_exact_log_likelihood(y):
    log_emission = np.nan_to_num(stats.norm(M["mu"], M["sigma"]).logpdf(np.array(y)[:, None]))
    return oracles.log_likelihood(M["initial"], M["transition"], log_emission)


@pytest.mark.parametrize("y", [[0, 60, 5], [4.0], [np.nan, 0, np.nan, np.nan, 5, 4, np.nan]])
def test_likelihood_is_exact_for_outliers_single_steps_and_missing_values(y):
    assert_allclose(KNOWN.log_likelihood(y), compute_exact_log_likelihood(y), rtol=1e-13)


def test_left_to_right_likelihood_of_data_that_returns_to_the_first_level():
    y = np.repeat([0.0, 5.0, 0.0], [10, 5, 10])
    known = NORMAL.with_parameters(**M | {"initial": [1, 0], "transition": [[0.9, 0.1], [0, 1]]})
    assert_allclose(known.log_likelihood(y), -88.0021, atol=1e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::bayeshmm.FitWarning")
def test_nuts_starts_on_a_left_to_right_chain():
    rows = bh.DirichletRows(allowed="left-to-right")
    hmm = bh.HMM(2, bh.Normal(mu=[0, 5], sigma=1), transition=rows)
    fit = FIT_FUNCTIONS["nuts"](hmm, np.repeat([0.0, 5.0, 0.0], [10, 5, 10]))
    row = fit.summary().loc["transition[0, 1]"]
    assert abs(row["mean"] - 1.1 / 26.2) < 4 * row["mcse_mean"]
    assert (fit.draws["transition"][:, 1, 0] == 0).all()


@pytest.mark.filterwarnings("ignore::bayeshmm.FitWarning")
def test_unobserved_symbols_need_a_declared_alphabet():
    data = [0, 1, 3, 3, 0, 1]
    for symbol in (2, 4):
        with pytest.raises(ValueError, match=rf"is {symbol} .*symbols="):
            bh.HMM(2, bh.Categorical()).fit_map(data).log_likelihood([0, symbol])
    hmm = bh.HMM(1, bh.Categorical(symbols=range(5)))
    assert_allclose(hmm.fit_map(data).params["p"].sel(symbol=2), 0.1 / 6.5)
    row = FIT_FUNCTIONS["gibbs"](hmm, data).summary().loc["p[0, 2]"]
    assert abs(row["mean"] - 1.1 / 11.5) < 4 * row["mcse_mean"]


@pytest.mark.parametrize(("data", "cause"), [("abc", "no state can emit"), ("aba", "reached")])
def test_impossible_data_scores_minus_infinity_and_is_never_decoded(data, cause):
    fit = bh.HMM(2, bh.Categorical(symbols="abc")).with_parameters(
        transition=[[0.5, 0.5], [0, 1]], p=[[1, 0, 0], [0, 1, 0]]
    )
    sequences = [list("ab"), list(data)]
    assert fit.log_likelihood(sequences) == fit.log_score(sequences) == -np.inf
    for query in (fit.viterbi, fit.state_probabilities, fit.sample_paths):
        with pytest.raises(ValueError, match=rf"step 2 of sequence 1.*{cause}"):
            query(sequences)


def test_new_data_may_begin_in_the_other_state():
    assert_array_equal(NORMAL.fit_ml(Y).viterbi(Y[20:]).states, Z[20:])


@pytest.mark.parametrize(
    ("emission", "data", "message"),
    [
        (bh.Poisson(), [3, 1, -1, 4], "-1.* at step 2"),
        (bh.Poisson(), [3, 2.5, 1], "2.5 at step 1"),
        (bh.Normal(), [1, 2, np.inf], "inf at step 2"),
        (bh.Normal(), [], "empty"),
        (bh.Normal(), [1.0], "1 observed steps, fewer than the 2 states"),
        (bh.Normal(), [np.nan] * 5, "missing"),
        (bh.Normal(), np.ones((9, 2)), "models 1 column, but the data has 2"),
        (bh.Normal(), pd.DataFrame({"rt": ["1,5", "2,0", "3,1"]}), "'rt'.*'1,5'"),
        (bh.Categorical(), pd.DataFrame({"sky": ["sun", "rain", "Sun "]}), "'sky'.*case"),
        (
            bh.Normal(),
            pd.Series(Y[:3], pd.to_datetime(["2020", "2022", "2021"])),
            r"backwards at step 2 \(2021",
        ),
    ],
)
def test_invalid_data_raises_an_error_that_names_the_cause(emission, data, message):
    with pytest.raises((ValueError, TypeError), match=message):
        bh.HMM(2, emission).fit_ml(data)


@pytest.mark.parametrize("dtype", ["float32", "Int64", "category", "int64[pyarrow]", "object"])
def test_interleaved_groups_and_other_dtypes_match_the_tidy_frame(dtype):
    tidy = pd.DataFrame({"id": np.repeat(["b", "a"], 40), "y": np.round(Y + 2)})
    interleaved = (
        tidy.iloc[np.argsort(STEPS % 40, kind="stable")].astype({"y": "int64"}).astype({"y": dtype})
    )
    hmm = bh.HMM(2, bh.Poisson(), by="id")
    expected, fit = hmm.fit_map(tidy), hmm.fit_map(interleaved)
    assert fit.params.identical(expected.params)
    assert_array_equal(fit.viterbi().states, expected.viterbi().states[interleaved.index])
    assert_array_equal(fit.state_probabilities()["sequence"], interleaved["id"])
