"""Errors for invalid formulas, covariates and models."""

import json

import h5netcdf
import numpy as np
import pandas as pd
import pytest

import bayeshmm as bh
from bayeshmm.serialization.container import compute_trailer
from tests.regression import cases
from tests.regression.cases import SWITCHING_REGRESSION, TRUE_FIT

DATA = cases.simulate_data(60)
LABELS = np.resize(np.array(["a", "b"], dtype=object), 60)


def declare_logit_model(formula, **options):
    return bh.HMM(2, bh.Normal(), transition=bh.LogitRows(formula), **options)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("print(x)", "calls print"),
        ("np.load(x)", "calls np.load"),
        ("log.__class__(x)", "calls log.__class__"),
        ("I(x)(x)", "calls an expression"),
        ("bs(x, df=len(x))", "df in bs must be a literal"),
        ("C(x, T)", "cannot take 2 arguments"),
        ("I('a' * 9)", "only columns, numbers"),
        ("I(9**9)", "contains no column"),
        ("bs(x, df=100000)", "up to 500"),
        ("a*b*c*d*e*f*g*h*i*j", "over 500 terms"),
        ("y ~ x", "nothing before ~"),
        ("x z", "'z' is unexpected"),
        ("x +", "cannot be used"),
        ("", "cannot be used"),
        ("x + 1 | id", "in parentheses"),
        ("(1 | a:b)", "one column as group"),
        ("0 + (1 | id)", "needs an intercept"),
    ],
)
def test_invalid_formula_is_rejected_at_declaration(formula, message):
    with pytest.raises(ValueError, match=message):
        bh.LogitRows(formula)
    with pytest.raises(ValueError, match=message):
        bh.HMM(2, bh.Normal(mu=formula))


def test_invalid_formula_in_a_file_is_rejected_without_evaluation(tmp_path, capsys):
    path = tmp_path / "fit.nc"
    declare_logit_model("exp(x)").fit_map(DATA, n_starts=1).save(path)
    with h5netcdf.File(path, "a") as file:
        text = json.dumps(json.loads(file["bayeshmm"].attrs["description"]))
        file["bayeshmm"].attrs["description"] = text.replace('"exp(x)"', '"print(x)"')
    content = path.read_bytes()
    path.write_bytes(content + compute_trailer(content))
    with pytest.raises(ValueError, match="calls print"):
        bh.load(path)
    assert not capsys.readouterr().out


def test_names_are_looked_up_only_in_the_data():
    for name in ("DATA", "log", "w"):
        with pytest.raises(ValueError, match=f"names '{name}', which is not a column"):
            declare_logit_model(f"I({name} + x)").fit_ml(DATA)


@pytest.mark.parametrize("hmm", [declare_logit_model("x"), bh.HMM(2, bh.Normal(mu="x"))])
@pytest.mark.parametrize(
    ("value", "message"),
    [
        (np.nan, r"covariate 'x' is missing at step 7 "),
        (np.inf, r"column 'x' is inf at step 7 "),
        ("1,5", r"column 'x' is '1,5' at step 7 "),
    ],
)
def test_invalid_covariate_names_its_row(hmm, value, message):
    data = DATA.astype({"x": object})
    data.loc[7, "x"] = value
    with pytest.raises(ValueError, match=message):
        hmm.fit_ml(data)
    with pytest.raises(ValueError, match=message):
        TRUE_FIT.viterbi(data)


@pytest.mark.parametrize("formula", ["x + g", "x + (1 | g)"])
@pytest.mark.parametrize(
    ("value", "message"), [(None, "'g' is missing at step 3 "), ("A", "only by case")]
)
def test_missing_or_misspelled_category_is_rejected(formula, value, message):
    data = DATA.assign(g=np.where(np.arange(60) == 3, value, LABELS))
    with pytest.raises(ValueError, match=message):
        declare_logit_model(formula).resolve(data)


def test_category_that_was_not_fitted_is_rejected():
    fit = declare_logit_model("x + g").fit_map(DATA.assign(g=LABELS), n_starts=1)
    with pytest.raises(ValueError, match=r"'c' at step 1 .* one of 'a', 'b'"):
        fit.viterbi(DATA.assign(g="c"))


def test_constant_term_is_rejected():
    with pytest.raises(ValueError, match="term 'g' is constant"):
        declare_logit_model("x + g").fit_ml(DATA.assign(g=3.0))


def test_undefined_term_names_its_row():
    with pytest.raises(ValueError, match=r"'log\(x\)' .* is nan at step 1 "):
        declare_logit_model("log(x)").fit_ml(DATA)


def test_covariate_at_a_missing_timestamp_is_an_error():
    dated = DATA.set_index(pd.date_range("2024-01-01", periods=60)).drop("2024-01-05")
    with pytest.raises(ValueError, match=r"spacing has added step 4 \(2024-01-05"):
        declare_logit_model("x", spacing="D").fit_ml(dated)


@pytest.mark.parametrize(
    "query",
    [
        lambda: TRUE_FIT.forecast(DATA),
        lambda: TRUE_FIT.forecast(DATA, covariates={"z": 1}),
        lambda: TRUE_FIT.simulate(5),
        TRUE_FIT.stationary,
        TRUE_FIT.dwell_times,
        TRUE_FIT.predictive_transition,
    ],
)
def test_queries_without_data_require_covariates(query):
    with pytest.raises(ValueError, match=r"needs the covariates 'x'.*pass covariates="):
        query()


def test_response_cannot_be_a_transition_covariate():
    with pytest.raises(ValueError, match="'y' is an observation"):
        bh.HMM(2, {"y": bh.Normal()}, transition=bh.LogitRows("y"))


def test_covariance_cannot_take_a_formula():
    with pytest.raises(TypeError, match="cov of MvNormal cannot take a formula"):
        bh.HMM(2, bh.MvNormal(cov="x"))


def test_stateful_transform_requires_data():
    with pytest.raises(ValueError, match=r"call resolve\(data\)"):
        declare_logit_model("scale(x)").with_parameters(
            transition_coef=cases.TRANSITION_COEF, mu=[0, 1], sigma=1
        )


def test_baseline_coefficient_must_be_zero():
    with pytest.raises(ValueError, match=r"transition_coef\[0, 0, 0\] is 1.0, but must be 0"):
        declare_logit_model("x").with_parameters(
            transition_coef=np.ones((2, 2, 2)), mu=[0, 1], sigma=1
        )


def test_gibbs_sampling_rejects_formulas():
    with pytest.raises(ValueError, match='use method="nuts"'):
        SWITCHING_REGRESSION.sample(DATA, method="gibbs")


@pytest.mark.parametrize("method_name", ["fit_ml", "fit_map"])
@pytest.mark.parametrize(
    "hmm",
    [
        declare_logit_model("1 + (1 | id)", by="id"),
        bh.HMM(2, bh.Normal(mu="1 + (1 | id)"), by="id"),
        bh.HMM(2, bh.Normal(), transition=bh.HierarchicalRows(), by="id"),
    ],
)
def test_point_estimation_rejects_hierarchical_models(hmm, method_name):
    with pytest.raises(ValueError, match=r"no useful mode.*sample\(\)"):
        getattr(hmm, method_name)(DATA[["y"]].assign(id=np.arange(60) // 20))
