"""Operators on terms, the coding of categories, and the limit on a design's size."""

import random
import tracemalloc

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import bayeshmm as bh
from bayeshmm.model_wrapper import get_declared_model
from bayeshmm.parameters import get_formulas
from bayeshmm.regression.formula import parse_formula
from bayeshmm.regression.predictor import LinearPredictor
from bayeshmm.regression.syntax import format_expression

RNG = np.random.default_rng(0)
LEVELS = {"g": list("abc"), "h": list("uv"), "k": list("pq")}
DATA = pd.DataFrame(
    {name: RNG.choice(levels, 240) for name, levels in LEVELS.items()}
    | {name: RNG.normal(size=240) for name in ("x", "z", "y")}
)


def format_terms(formula):
    return ", ".join(
        (":".join(map(format_expression, term.factors)) or "1")
        + (f"|{term.grouping}" if term.grouping else "")
        for term in parse_formula(formula).terms
    )


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("~ x", "1, x"),
        ("~ 0 + x + (1 | id)", "x, 1|id"),
        ("g/x", "1, g, g:x"),
        ("a/b/c", "1, a, a:b, a:b:c"),
        ("(a + b)/(c:d + e)", "1, a, b, a:b:c:d, a:b:e"),
        ("a + b*c:d", "1, a, b, c:d, b:c:d"),
        ("(a + b)*(a + b)", "1, a, b, a:b"),
        ("(I(a**2) + b)*(c + d)", "1, I(a ** 2), b, c, d, I(a ** 2):c, I(a ** 2):d, b:c, b:d"),
        ("(a + b + c)**3", "1, a, b, c, a:b, a:c, b:c, a:b:c"),
        ("a*b - b:a", "1, a, b"),
        ("a:b + b:a", "1, a:b"),
        ("-1 + x", "x"),
        ("1 - x", "1"),
        ("(x - 1 | id)", "1, x|id"),
        ("(x + 0 | id) + (1 | id)", "1, x|id, 1|id"),
        ("(a*b | id)", "1, 1|id, a|id, b|id, a:b|id"),
        ("{x + 1}", "1, I(x + 1)"),
    ],
)
def test_operators_expand_to_the_expected_terms(formula, expected):
    assert format_terms(formula) == expected


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("x**2", r"written I\(x\*\*2\)"),
        ("x^2", r"written I\(x\*\*2\)"),
        ("(x + (1 | id))*z", "random effect cannot be part of an interaction"),
        ("1*x", "cannot be part of an interaction"),
        ("x > 0", r"goes inside I\(...\)"),
        ("bs(x, dof=4)", "bs has no argument dof"),
        ("bs(x, 4, df=5)", "gives an argument twice"),
        ("poly(poly(x, 400), 400, raw=True)", "over 500 terms"),
        ("I(" + "(" * 3000 + "x" + ")" * 3001, "cannot be used"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_formula_is_rejected_at_declaration(formula, message):
    with pytest.raises(ValueError, match=message):
        bh.LogitRows(formula)


def generate_formula(rng, depth):
    if not depth:
        return rng.choice("ghkxz")
    left, right = generate_formula(rng, depth - 1), generate_formula(rng, rng.randrange(depth))
    return f"({left} {rng.choice('++*:/')} {right})"


def build_indicator_matrix(formula):
    """Return the terms' columns with an indicator for every level, redundant or not."""
    blocks = []
    for term in parse_formula(formula).terms:
        block = np.ones((len(DATA), 1))
        for factor in term.factors:
            columns = pd.get_dummies(DATA[[factor.name]]).to_numpy(float)
            block = np.einsum("ti,tj->tij", block, columns).reshape(len(DATA), -1)
        blocks.append(block)
    return np.hstack(blocks)


def test_design_is_a_basis_of_the_span_of_its_terms():
    rng = random.Random(0)
    formulas = ["g/x", "g/h", "g:h + g", "0 + (g + h)**2", "z + g:(x + z)", "0 + x*h*z", "g:h:k"]
    formulas += [rng.choice(["0 + ", ""]) + generate_formula(rng, 3) for _ in range(30)]
    reference = {n: pd.Categorical(c) if n in LEVELS else c.to_numpy() for n, c in DATA.items()}
    for formula in formulas:
        terms = LinearPredictor(formula, reference=reference).design.common
        matrix = terms.build_matrix(reference, len(DATA), str)
        expected = build_indicator_matrix(formula)
        ranks = [
            np.linalg.matrix_rank(x) for x in (matrix, expected, np.hstack([matrix, expected]))
        ]
        assert ranks == [len(terms.names)] * 3, formula


def test_nested_formula_fits_one_line_for_each_level():
    fit = bh.HMM(1, {"y": bh.Normal("~ g/x")}).fit_ml(DATA)
    for level, rows in DATA.groupby("g"):
        slope = fit.params["y_mu_coef"].sel(y_mu_term=f"g[{level}]:x").item()
        assert slope == pytest.approx(np.polyfit(rows["x"], rows["y"], 1)[0], abs=1e-6)


# The columns of each formula at the rows where g is "b", h is "v" and x is 2.
@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("C(g)", [1, 1, 0]),
        ("T(g, 'c')", [1, 0, 1]),
        ("T(g, ref='b')", [1, 0, 0]),
        ("S(g)", [1, 0, 1]),
        ("S(g, 'b')", [1, -1, -1]),
        ("0 + C(g)", [0, 1, 0]),
        ("C(g)*S(h)", [1, 1, 0, -1, -1, 0]),
        ("C(g):x", [1, 0, 2, 0]),
        ("C(x > 0)", [1, 1]),
        ("C(n)", [1, 0, 1]),
    ],
)
def test_subset_that_lacks_levels_keeps_the_fitted_coding(formula, expected):
    data = DATA.assign(n=np.resize([10, 20, 30], len(DATA)), id=0)
    subset = data[:3].assign(g="b", h="v", x=2.0, n=30)
    for text in (formula, f"1 + ({formula} | id)"):
        model = get_declared_model(bh.HMM(1, {"y": bh.Normal(text)})).resolve(data)
        (predictor,) = get_formulas(model.emission)
        whole, part = (
            predictor.build_rows(model.read_data(x), np.ones(len(x), bool))
            for x in (pd.concat([subset, data], ignore_index=True), subset)
        )
        if text == formula:
            np.testing.assert_array_equal(part.common, [expected] * 3)
        else:
            np.testing.assert_allclose(part.grouped["id"].matrix, whole.grouped["id"].matrix[:3])


@pytest.mark.parametrize("formula", ["C(g)", "T(g, 'b')", "S(g)"])
def test_queries_on_one_level_equal_those_of_the_bare_column(formula):
    data, level = DATA[["g", "y"]], {"g": "b"}
    logits = np.array([-2.0, -0.5, 1.0])
    contrasts = {"g": [[0, 0], [1, 0], [0, 1]], "T(g, 'b')": [[1, 0], [0, 0], [0, 1]]}
    contrasts |= {"C(g)": contrasts["g"], "S(g)": [[1, 0], [0, 1], [-1, -1]]}
    results = []
    for text in ("g", formula):
        row = np.linalg.solve(np.column_stack([np.ones(3), contrasts[text]]), logits)
        model = bh.HMM(2, bh.Normal(), transition=bh.LogitRows(text)).resolve(data)
        coefficients = (1 - np.eye(2))[..., None] * row
        fit = model.with_parameters(transition_coef=coefficients, mu=[0, 1], sigma=1)
        np.testing.assert_allclose(fit.dwell_times(covariates=level), 1 + np.exp(0.5))
        assert bh.plot_transition(fit, covariates=level).get_title("left") == "at g = b"
        results.append(
            [
                fit.log_likelihood(data[data["g"] != "a"].reset_index(drop=True)),
                fit.forecast(data, steps=2, covariates=level, draws=2).state_probabilities,
                fit.simulate(20, covariates=level, seed=0)["y"],
                fit.stream().update(0.5, covariates=level),
                fit.transition_curves("g", ["c"])["transition"],
            ]
        )
    plt.close("all")
    for expected, actual in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected)


def test_unknown_reference_level_is_named():
    with pytest.raises(ValueError, match="names the level 'd', but the levels are 'a', 'b', 'c'"):
        bh.HMM(1, {"y": bh.Normal("T(g, 'd')")}).resolve(DATA)


def test_numeric_level_that_was_not_fitted_names_its_row():
    model = bh.HMM(1, {"y": bh.Normal("C(abs(x))")}).resolve(DATA.assign(x=DATA["x"].round()))
    with pytest.raises(ValueError, match=r"at step 0 .* one of the fitted levels"):
        get_declared_model(model).encode_data(DATA)


@pytest.mark.parametrize(
    "formula",
    [
        "g:h",
        "g*h",
        "g/h",
        "g + h + k",
        "(g + h)**2",
        "g:poly(x, 3)",
        "g:bs(x, df=4)",
        "poly(x, 30):poly(z, 30)",
        "bs(x, df=300) + cr(z, df=300)",
        "C(abs(x))",
        "(g:h | id)",
        "g + (h | id) + (k | id2)",
        ":".join(f"C(x > {threshold / 100})" for threshold in range(40)),
    ],
    ids=lambda value: value[:30],
)
def test_oversized_design_is_rejected_before_allocation(formula):
    rng, row_count = np.random.default_rng(0), 4000
    data = pd.DataFrame(
        {name: pd.Categorical(rng.permutation(row_count) % 200) for name in "ghk"}
        | {name: rng.normal(size=row_count) for name in "xzy"}
    ).assign(id=0, id2=0)
    hmm = bh.HMM(1, {"y": bh.Normal(formula)})
    bh.HMM(1, {"y": bh.Normal("C(x > 0)")}).resolve(data)  # imports stay out of the measurement
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="over 500 terms"):
            hmm.resolve(data)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 8 * row_count * 100  # a fifth of a matrix at the limit


def test_limit_counts_columns_exactly():
    assert len(parse_formula("(a + b + c + d + e + f)**6").terms) == 2**6
    rows = np.arange(1000)
    reference = {
        "g": pd.Categorical(rows % 20),
        "h": pd.Categorical(rows // 20 % 25),
        "x": 1.0 * rows,
    }
    assert len(LinearPredictor("g*h", reference=reference).design.common.names) == 500
    with pytest.raises(ValueError, match="at least 501 columns"):
        LinearPredictor("g*h + x", reference=reference)
