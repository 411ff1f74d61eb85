"""A model of every kind with a short data set, built through the public API only.

The same file runs against two versions of the package, so it must import no internal name.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pymc as pm

import bayeshmm as bh
from tests.emissions.cases import CASES as FAMILY_CASES
from tests.emissions.cases import simulate_case

STEP_COUNT = 48
MATRIX = [[0.9, 0.1], [0.2, 0.8]]


@dataclass(frozen=True)
class Case:
    model: bh.HMM | pm.Model
    data: object
    # The covariates of the steps to forecast or simulate: one row for each of 3 steps a sequence.
    covariates: pd.DataFrame | None = None
    fit_options: dict[str, object] = field(default_factory=dict)
    has_custom_code: bool = False  # whether `bh.load` needs `model=`
    has_mode: bool = True  # hierarchical models can only be sampled
    sampler: str = "gibbs"
    process: Hashable = 0  # the argument of `Fit.process`


def build_table():
    """Return observations of each type, driven by one path of two states, and covariates."""
    rng, steps = np.random.default_rng(0), np.arange(STEP_COUNT)
    states, x = steps // 6 % 2, rng.normal(size=STEP_COUNT)
    columns = {
        "y": rng.normal(4 * states + 0.5 * x),
        "z": rng.normal(3 * np.roll(states, 1), 0.7),
        "count": rng.poisson(2 + 7 * states) * (rng.random(STEP_COUNT) < 0.8),
        "symbol": np.array(list("abc"))[states + rng.integers(2, size=STEP_COUNT)],
        "trials": rng.integers(25, 30, STEP_COUNT),
        "x": x,
        "group": np.resize(["u", "v", "w"], STEP_COUNT),
        "id": steps // 16,
        "day": pd.Timestamp("2021-03-01") + pd.to_timedelta(steps, "D"),
    }
    return pd.DataFrame(columns)


def build_family_cases():
    return {
        name: Case(
            case.hmm,
            case.to_data(simulate_case(name, STEP_COUNT)[1]),
            has_custom_code=name.startswith("own"),
        )
        for name, case in FAMILY_CASES.items()
    }


def build_structure_cases():
    table = build_table()
    y, pair, symbols = table["y"].to_numpy(), table[["y", "z"]], table["symbol"]
    future = table.loc[:2, ["x", "group", "trials"]]
    future_by_id = table.loc[table.index % 16 < 3, ["x", "id"]]

    def declare(emission=None, **options):
        return bh.HMM(2, bh.Normal() if emission is None else emission, **options)

    truncated = pm.Truncated.dist(pm.Laplace.dist([0, 4], 2), lower=-3, upper=9)
    left_to_right = bh.DirichletRows(allowed="left-to-right")
    semi_markov = {"max_dwell": 8}
    return {
        "shared_sigma": Case(
            bh.HMM(["low", "high"], bh.Normal(shared="sigma"), order_by="mu"), table["y"]
        ),
        "fixed_values": Case(declare(bh.Normal(sigma=1), transition=MATRIX, initial=[1, 0]), y),
        "sticky": Case(declare(transition=bh.DirichletRows(2, 5), initial="stationary"), y),
        "left_to_right": Case(declare(transition=left_to_right), y[:12]),
        "known_states": Case(declare(), y, fit_options={"known_states": [0] + [None] * 47}),
        "dates": Case(declare(time="day", spacing="D"), table[["y", "day"]].drop(index=5)),
        "sequences": Case(declare(by="id"), table[["y", "id"]]),
        "pymc_priors": Case(declare(bh.Normal(truncated, pm.HalfNormal.dist(2))), y),
        "inverse_wishart": Case(declare(bh.MvNormal(cov=bh.InverseWishart(5, np.eye(2)))), pair),
        "trials_column": Case(declare(bh.Binomial("trials")), table[["count", "trials"]], future),
        "silent_start": Case(declare(silent_start=True), y),
        "second_order": Case(declare(transition=bh.DirichletRows(order=2)), y),
        "ar": Case(declare(bh.AR(2)), y),
        "ar_mean": Case(declare(bh.AR(switching="mean", shared="rho", gaps="restart")), y),
        "var": Case(declare(bh.VAR()), pair),
        "var_mean": Case(declare(bh.VAR(switching="mean", shared="cov", gaps="restart")), pair),
        "categorical_ar": Case(declare(bh.CategoricalAR(gaps="restart")), symbols),
        "on_transitions": Case(declare(bh.OnTransitions(bh.Normal())), y),
        "regression": Case(declare(bh.Normal("x + group")), table[["y", "x", "group"]], future),
        "random_effects": Case(
            declare(bh.Normal("x + (1 | id)"), by="id"),
            table[["y", "x", "id"]],
            future_by_id,
            has_mode=False,
            sampler="nuts",
        ),
        "zero_formula": Case(declare(bh.Poisson(zero_mass="x")), table[["count", "x"]], future),
        "logit_rows": Case(declare(transition=bh.LogitRows("x")), table[["y", "x"]], future),
        "hierarchical": Case(
            declare(transition=bh.HierarchicalRows(), by="id"), table[["y", "id"]], has_mode=False
        ),
        "semi_markov": Case(declare(transition=bh.SemiMarkov(**semi_markov)), y),
        "poisson_dwell": Case(declare(transition=bh.SemiMarkov("poisson", **semi_markov)), y),
        "free_dwell": Case(declare(transition=bh.SemiMarkov("free", max_dwell=4)), y),
        "factorial": Case(declare(transition=bh.Factorial(2)), y),
        "coupled": Case(
            declare({"y": bh.Normal(), "z": bh.Normal()}, transition=bh.Coupled()),
            pair,
            process="z",
        ),
        **{
            f"chain_order_{order}": Case(bh.MarkovChain(order=order), symbols) for order in range(3)
        },
    }


def build_cases():
    """Return every case by name."""
    return build_family_cases() | build_structure_cases()
