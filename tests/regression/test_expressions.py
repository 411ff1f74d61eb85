"""Expressions inside calls, against Python's own evaluation."""

import ast
import math
import random

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

import bayeshmm as bh
from bayeshmm.model_wrapper import get_declared_model
from bayeshmm.regression.factors import Factor
from bayeshmm.regression.formula import parse_factor
from bayeshmm.regression.syntax import FUNCTIONS, TRANSFORM_OPTIONS, format_expression

RNG = np.random.default_rng(0)
DATA = pd.DataFrame({name: RNG.uniform(0.2, 1.8, 30) for name in ("x", "z", "w", "y")})
PYTHON_NAMES = {"exp": math.exp, "cos": math.cos, "abs": abs, "pi": math.pi, "I": lambda x: x}
OPERATORS = ["+", "-", "*", "/", "**"] * 3 + ["<", "<=", ">", ">=", "==", "!="]


def generate_expression(rng, depth):
    """Return operands and operators in sequence, so that precedence decides their structure."""
    parts = []
    for index in range(rng.randint(2, 4)):
        operand = rng.choice(["x", "z", "w", "x", "2", "0.5", "1e-1", "pi"])
        if depth and rng.random() < 0.35:
            operand = f"{rng.choice(['', '', 'exp', 'cos', 'abs'])}({generate_expression(rng, 0)})"
        parts += [
            rng.choice(OPERATORS) * bool(index),
            rng.choice(["", "", "-", "+", "--"]),
            operand,
        ]
    return "".join(parts)


def evaluate_in_python(text):
    return np.array([float(eval(text, PYTHON_NAMES | row)) for row in DATA.to_dict("records")])


def evaluate_factor(text):
    values = {name: column.to_numpy() for name, column in DATA.items()}
    with np.errstate(all="ignore"):
        return Factor(parse_factor(text), values).build_columns(values, None)[:, 0]


def compute_log_likelihood(mean):
    return norm.logpdf(DATA["y"], mean).sum()


def test_random_expressions_have_the_values_and_the_structure_of_python():
    rng, compared_count = random.Random(0), 0
    for _ in range(600):
        text = f"I({generate_expression(rng, 1)} + x)"
        name = format_expression(parse_factor(text))
        # So expressions that differ in structure differ in name.
        assert ast.dump(ast.parse(name)) == ast.dump(ast.parse(text))
        try:
            expected = evaluate_in_python(text)
        except ArithmeticError, TypeError:  # an overflow, or a complex number
            continue
        if "cos" not in text or "**" not in text:  # cos of a large power amplifies rounding
            np.testing.assert_allclose(evaluate_factor(text), expected, 1e-9, 1e-12, err_msg=text)
            compared_count += 1
    assert compared_count > 300


@pytest.mark.parametrize(
    "term",
    [
        "exp(-x**2)",
        "I(x**2**3)",
        "I(2**-x)",
        "I(x**(1/2))",
        "I(0.5 < x < 1)",
        "I((x > 1) + (z > 1))",
        "I((x > 1) - (z > 1))",
        "I(-(x > 1))",
        "exp(x > 1)",
    ],
)
def test_likelihood_uses_python_semantics(term):
    hmm = bh.HMM(1, bh.Normal(f"1 + {term}"))
    fit = hmm.with_parameters(transition=[[1]], mu_coef=[[0.5, 0.25]], sigma=1)
    expected = compute_log_likelihood(0.5 + 0.25 * evaluate_in_python(term))
    data = DATA[[*get_declared_model(hmm).covariate_columns, "y"]]
    assert fit.log_likelihood(data) == pytest.approx(expected, rel=1e-12)


def test_power_tower_overflows_to_an_error():
    with pytest.raises(ValueError, match="is inf at step 0"):
        bh.HMM(1, bh.Normal("I(x + 9**9**9**9)")).resolve(DATA[["x", "y"]])


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("I((x + z)*w) + I(x + z*w)", ["I((x + z) * w)", "I(x + z * w)"]),
        ("exp(-x**2) + exp((-x)**2)", ["exp(-x ** 2)", "exp((-x) ** 2)"]),
        ("I(x/(z*w)) + I((x/z)*w)", ["I(x / (z * w))", "I(x / z * w)"]),
        ("log(`x + z`)", ["log(x + z)"]),
        ("log(`x + z`) + log(x + z)", ["log(`x + z`)", "log(x + z)"]),
        ("`x:z` + x:z", ["`x:z`", "x:z"]),
        ("x + Intercept", ["x", "`Intercept`"]),
        ("g + `g[mean]`", ["g[mean]", "g[sum]", "`g[mean]`"]),
        ("x:S(g)", ["x:S(g)[mean]", "x:S(g)[max]", "x:S(g)[mean] (2)"]),
    ],
)
def test_distinct_terms_have_distinct_names(formula, expected):
    rng = np.random.default_rng(1)
    data = DATA.assign(g=np.resize(["max", "mean", "sum"], len(DATA)))
    for name in ("x + z", "x:z", "Intercept", "g[mean]"):
        data[name] = rng.uniform(1, 2, len(DATA))
    model = get_declared_model(bh.HMM(1, {"y": bh.Normal(formula)})).resolve(data)
    assert list(model.parameters["y_mu_coef"].axes["y_mu_term"]) == ["Intercept", *expected]


@pytest.mark.parametrize("name", ["pi", "np", "I", "lambda", "Sum", *FUNCTIONS, *TRANSFORM_OPTIONS])
def test_column_takes_precedence_over_a_builtin_name(name):
    data = DATA[["x", "y"]].assign(**{name: DATA["z"]})
    hmm = bh.HMM(1, bh.Normal(f"0 + I({name} * np.exp(x))"))
    expected = compute_log_likelihood(DATA["z"] * np.exp(DATA["x"]))
    for model in (hmm, hmm.resolve(data)):
        fit = model.with_parameters(transition=[[1]], mu_coef=[[1]], sigma=1)
        assert fit.log_likelihood(data) == pytest.approx(expected)
    assert set(get_declared_model(hmm).resolve(data).covariate_columns) == {"x", name}


@pytest.mark.parametrize("term", ["pi", "log(pi)", "I(`pi` * x)", "I(`np.pi` * x)", "`True`"])
def test_quoted_or_lone_constant_name_requires_a_column(term):
    with pytest.raises(ValueError, match="which is not a column"):
        bh.HMM(1, bh.Normal(term)).resolve(DATA[["x", "y"]])


def test_pi_keeps_the_meaning_that_it_was_fitted_with(tmp_path):
    without_pi = DATA[["x", "y"]]
    with_pi = without_pi.assign(pi=DATA["z"])
    hmm = bh.HMM(1, bh.Normal("0 + I(pi * x)", sigma=1))
    for data, term in ((without_pi, np.pi * DATA["x"]), (with_pi, DATA["z"] * DATA["x"])):
        hmm.fit_ml(data).save(tmp_path / "fit.nc")
        fit = bh.load(tmp_path / "fit.nc")
        slope = term @ DATA["y"] / (term @ term)
        assert fit.log_likelihood(with_pi) == pytest.approx(compute_log_likelihood(slope * term))
    with pytest.raises(ValueError, match="names 'pi', which is not a column"):
        fit.log_likelihood(without_pi)


def test_np_pi_and_a_response_named_pi_are_constants():
    data = DATA[["x"]].assign(pi=DATA["y"])
    for name in ("pi", "np.pi"):
        model = bh.HMM(1, {"pi": bh.Normal(f"0 + I({name} * x)")}).resolve(data)
        fit = model.with_parameters(transition=[[1]], pi_mu_coef=[[1]], pi_sigma=1)
        assert fit.log_likelihood(data) == pytest.approx(compute_log_likelihood(np.pi * DATA["x"]))


def test_response_named_pi_does_not_drive_its_own_transition():
    scores = []
    for name in ("pi", "np.pi"):
        hmm = bh.HMM(2, {"pi": bh.Normal()}, transition=bh.LogitRows(f"0 + I({name} * x)"))
        coefficients = (np.eye(2) - 1)[..., None]
        fit = hmm.with_parameters(transition_coef=coefficients, pi_mu=[0, 1], pi_sigma=1)
        scores.append(fit.log_likelihood(DATA[["x"]].assign(pi=DATA["y"])))
    assert scores[0] == scores[1]


def test_only_remaining_column_is_the_response_even_if_named_pi():
    model = bh.HMM(1, bh.Normal("0 + I(pi * x)")).resolve(DATA[["x"]].assign(pi=DATA["y"]))
    fit = model.with_parameters(transition=[[1]], mu_coef=[[1]], sigma=1)
    actual = fit.log_likelihood(DATA[["x"]].assign(pi=DATA["y"]))
    assert actual == pytest.approx(compute_log_likelihood(np.pi * DATA["x"]))


@pytest.mark.parametrize("term", ["scale(log(x))", "bs(log(x), df=4)", "poly(log(x), 2)"])
def test_error_names_the_invalid_row_inside_a_transform(term):
    data = DATA[["y"]].assign(x=DATA["x"].mask(DATA.index == 11, -1.0))
    with pytest.raises(ValueError, match="is nan at step 11 "):
        bh.HMM(1, bh.Normal(term)).resolve(data)


@pytest.mark.parametrize(
    "build_model",
    [
        lambda f: bh.HMM(2, {"y": bh.Normal()}, transition=bh.LogitRows(f)),
        lambda f: bh.HMM(2, bh.Normal(f), transition=bh.LogitRows(f)),
        lambda f: bh.HMM(2, bh.LogNormal(zero_mass=f)),
        lambda f: bh.HMM(2, bh.Mixture(bh.Normal(f), 2)),
        lambda f: bh.HMM(2, bh.Normal(), transition=bh.LogitRows(f)),
        lambda f: bh.HMM(2, {"y": bh.Normal(f)}),
    ],
)
def test_column_named_pi_is_read_by_every_component(build_model):
    scores = []
    for name in ("pi", "z"):
        data = DATA[["x", "y"]].assign(**{name: DATA["z"]})
        model = get_declared_model(build_model(f"I({name} * x)")).resolve(data)
        assert set(model.covariate_columns) == {"x", name}
        draws = model.parameters.sample_prior(np.random.default_rng(0), 1)
        scores.append(model.build_trellis(draws, model.encode_data(data)).log_likelihood())
    np.testing.assert_allclose(*scores)
