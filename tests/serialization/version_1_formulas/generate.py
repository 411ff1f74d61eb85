"""Write the files in this directory. Run it with release 884e891 on the import path."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm

import bayeshmm as bh

DIRECTORY = Path(__file__).parent
MATRIX = [[0.9, 0.1], [0.2, 0.8]]
# Each of these has another meaning, or other term names, than it had in version 1.
FORMULAS = {
    "negation": "1 + exp(-x**2)",
    "associativity": "I(w**2**3)",
    "parentheses": "I((x + z) * w) + I(x + z * w)",
    "chain": "I(0 < x < 1)",
    "booleans": "I((x > 0) + (z > 0)) + I(-(w > 1)) + exp(x > 1)",
    "constant": "I(pi * x) + cos(`pi` * z)",
    "shared_factor": "0 + (g + h)**2",
    "removal": "x*z - z:x + unused - unused",
    "power": "x**2",
}

# Version 1 evaluated a function of booleans, and arithmetic on the result, in half precision.
HALF_PRECISION_FORMULAS = (
    "I(exp(x > 0) / 3)",
    "sqrt(-cos(z > 0) * (1 / 7) + pi)",
    "I(sin(w > 1) / exp(2))",
    "I(exp(x > 1) * cos(x > 1) ** 3)",
    "I(exp(z > 1) / 3 * x)",
)


class Laplace(bh.Family):
    domains = {"mu": "real", "b": "positive"}  # noqa: RUF012

    def dist(self, mu, b):
        return pm.Laplace.dist(mu, b)

    def default_priors(self, y):
        return {"mu": pm.Normal.dist(y.mean(), 2 * y.std()), "b": pm.HalfNormal.dist(y.std())}


CUSTOM_MODEL = bh.HMM(
    2, {"y": Laplace(b=1.0), "power": bh.Normal("exp(-x**2)")}, transition=bh.LogitRows("scale(z)")
)


def simulate_data(seed, row_count=48):
    rng = np.random.default_rng(seed)
    states = np.arange(row_count) // 8 % 2
    columns = {name: rng.normal(size=row_count) for name in ("x", "z", "pi", "unused")}
    columns |= {name: rng.normal(3 * states) for name in ("y", *FORMULAS)}
    columns["w"] = rng.uniform(0.8, 1.2, row_count)
    columns["g"] = np.resize(["a", "b", "c"], row_count)
    columns["h"] = np.resize(["u", "v"], row_count)
    columns["id"] = np.arange(row_count) * 3 // row_count
    return pd.DataFrame(columns)


def compute_results(fit):
    """Return the scores and the predictions of `fit` for data that it was not fitted to."""
    data = simulate_data(1)
    steps = len(data) // (3 if fit.model.by else 1)
    forecast = fit.forecast(data, steps=steps, covariates=data, draws=2, seed=0)
    return {
        "log_likelihood": float(fit.log_likelihood(data)),
        "smoothed": fit.state_probabilities(data).values[:6, 0].tolist(),
        "forecast": forecast.state_probabilities.values[:6, 0].tolist(),
        "simulated": [float(array[0]) for array in forecast.mean.values()],
    }


def build_fits():
    data, rng = simulate_data(0), np.random.default_rng(2)
    emission = {name: bh.Normal(formula) for name, formula in FORMULAS.items()}
    fitted = bh.HMM(2, emission, transition=bh.LogitRows("exp(-x**2) + C(h)"))
    yield "fitted", fitted.fit_map(data, n_starts=1, max_iter=5)

    known = bh.HMM(
        2, {"y": bh.Normal("I(pi * x) + x:z + z:x")}, transition=bh.LogitRows("I(-x**2)")
    )
    coefficients = rng.normal(size=(2, 2, 2)) * (1 - np.eye(2))[..., None]
    values = {"transition_coef": coefficients, "y_mu_coef": rng.normal(size=(2, 4)), "y_sigma": 2}
    yield "known", known.with_parameters(**values)

    formula = "bs(x, df=4) + T(g, 'b') + (I(-z**2) | id)"
    grouped = bh.HMM(2, {"y": bh.Normal(formula)}, by="id").resolve(data)
    values = {"y_mu_coef": rng.normal(size=(2, 7)), "y_mu_id_z": rng.normal(size=(2, 3, 2))}
    yield "grouped", grouped.with_parameters(**values, y_mu_id_sd=1, y_sigma=2, transition=MATRIX)

    yield "custom", CUSTOM_MODEL.fit_map(data, n_starts=1, max_iter=5)

    resolved = CUSTOM_MODEL.resolve(simulate_data(3))
    yield "custom_resolved", resolved.fit_map(data, n_starts=1, max_iter=5)

    emission = dict(zip(FORMULAS, map(bh.Normal, HALF_PRECISION_FORMULAS), strict=False))
    yield "half_precision", bh.HMM(2, emission).fit_map(data, n_starts=1, max_iter=5)


if __name__ == "__main__":
    expected = {}
    for name, fit in build_fits():
        fit.save(DIRECTORY / f"{name}.nc")
        expected[name] = compute_results(fit)
    (DIRECTORY / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
