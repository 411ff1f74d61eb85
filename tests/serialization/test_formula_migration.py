import json
import shutil

import h5netcdf
import numpy as np
import pandas as pd
import pytest

import bayeshmm as bh
from bayeshmm.fit import get_fitted_model
from bayeshmm.parameters import get_optional_covariate_columns
from bayeshmm.regression import LinearPredictor
from bayeshmm.serialization.formula_migration import migrate_formula
from tests.serialization.version_1_formulas.generate import (
    CUSTOM_MODEL,
    DIRECTORY,
    Laplace,
    compute_results,
    simulate_data,
)

EXPECTED = json.loads((DIRECTORY / "expected.json").read_text())


def build_custom_model(name):
    """Return the `model=` that the file `name` needs, or None."""
    if name != "custom_resolved":
        return CUSTOM_MODEL if name == "custom" else None
    # Version 1 scaled a transition formula on the first row too, so an unobserved row precedes it.
    data = simulate_data(3)
    padding = data[:1].assign(y=np.nan, power=np.nan)
    return CUSTOM_MODEL.resolve(pd.concat([padding, data], ignore_index=True))


@pytest.mark.filterwarnings("ignore:The draws and the data are saved")
@pytest.mark.parametrize("name", EXPECTED)
def test_version_1_file_keeps_its_scores_and_predictions(name, tmp_path):
    model = build_custom_model(name)
    loaded = bh.load(DIRECTORY / f"{name}.nc", model)
    loaded.save(tmp_path / "fit.nc")
    for fit in (loaded, bh.load(tmp_path / "fit.nc", model)):
        for key, values in compute_results(fit).items():
            np.testing.assert_allclose(values, EXPECTED[name][key], rtol=1e-9, err_msg=key)


def test_migrated_term_names_state_what_was_fitted():
    fit = bh.load(DIRECTORY / "fitted.nc")
    expected = {
        "negation": ["exp((-x) ** 2)"],
        "associativity": ["I((w ** 2) ** 3)"],
        "parentheses": ["I((x + z) * w)", "I(x + z * w)"],
        "chain": ["I((0 < x) < 1)"],
        "constant": ["I(pi * x)", "cos(pi * z)"],
    }
    for name, terms in expected.items():
        assert list(fit.params[f"{name}_mu_term"].values) == ["Intercept", *terms]
    assert "pi" not in (
        *get_fitted_model(fit).model.covariate_columns,
        *get_optional_covariate_columns(get_fitted_model(fit).model.emission),
    )


def test_load_rejects_a_model_with_another_formula():
    emission = {"y": Laplace(b=1.0), "power": bh.Normal("exp(-x**4)")}
    model = bh.HMM(2, emission, transition=bh.LogitRows("scale(z)"))
    with pytest.raises(ValueError, match="model is not the one that was saved"):
        bh.load(DIRECTORY / "custom.nc", model)


def test_formula_with_unchanged_meaning_keeps_its_text():
    text = "x*z + cos(2*pi*x/24) + (I(x**2) | id)"
    assert migrate_formula(text, None)["formula"] == text


def test_version_1_design_over_the_column_limit_still_loads():
    rng = np.random.default_rng(0)
    reference = {name: pd.Categorical(rng.permutation(2520) % 252, ordered=True) for name in "gh"}
    with pytest.raises(ValueError, match="at least 503 columns"):
        LinearPredictor("g + h", reference=reference)
    predictor = LinearPredictor(**migrate_formula("g + h", reference), reference=reference)
    assert len(predictor.design.common.names) == 503


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("print(x)", "calls print"),
        ("I(x + print(x))", "calls print"),
        ("bs(x, df=print(x))", "df in bs must be a literal"),
        ("*".join("abcdefghijklmnopqrstuvwxyz"), "over 500 terms"),
        ("x + $", "Unexpected character"),
    ],
)
def test_migration_evaluates_no_formula_outside_the_grammar(formula, message, tmp_path, capsys):
    path = shutil.copy(DIRECTORY / "known.nc", tmp_path)
    with h5netcdf.File(path, "a") as file:
        attributes = file["bayeshmm"].attrs
        attributes["description"] = attributes["description"].replace("I(-x**2)", formula)
    with pytest.raises(ValueError, match=message):
        bh.load(path)
    assert not capsys.readouterr().out
