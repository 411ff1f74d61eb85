"""Tables and plots omit entries that are zero by construction."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose

import bayeshmm as bh

Y = np.random.default_rng(0).normal(np.repeat([0, 5], 30)[:, None], size=(60, 2))
FAMILY = bh.MvNormal(covariance="diagonal")
LEFT_TO_RIGHT_HMM = bh.HMM(2, FAMILY, transition=bh.DirichletRows(allowed="left-to-right"))
EXPECTED_ROWS = [
    *("transition[0, 0]", "transition[0, 1]", "transition[1, 1]"),
    *(f"mu[{k}, {d}]" for k in (0, 1) for d in (0, 1)),
    *(f"cov[{k}, {d}, {d}]" for k in (0, 1) for d in (0, 1)),
]


@pytest.fixture(scope="module", params=["ml", "posterior"])
def fit(request):
    if request.param == "ml":
        return LEFT_TO_RIGHT_HMM.fit_ml(Y)
    options = {"method": "gibbs", "draws": 500, "tune": 20, "seed": 0, "progressbar": False}
    return LEFT_TO_RIGHT_HMM.sample(Y, **options)


def test_summary_omits_structural_zeros(fit):
    table = fit.summary()
    assert list(table.index) == EXPECTED_ROWS
    assert_allclose(table.loc["cov[1, 1, 1]"].iloc[0], fit.params["cov"][1, 1, 1])


def test_compare_estimates_omits_structural_zeros(fit):
    assert list(bh.compare_estimates(fit).index) == EXPECTED_ROWS


def test_repr_omits_structural_zeros(fit):
    rows = [line.split("]")[0] + "]" for line in repr(fit).splitlines() if "[" in line]
    assert rows == EXPECTED_ROWS
    assert "more in" not in repr(fit)


def test_plot_estimates_omits_structural_zeros(fit):
    assert [len(ax.get_yticks()) for ax in bh.plot_estimates(fit)] == [3, 4, 4]
    plt.close("all")


def test_compare_estimates_lists_a_zero_that_another_fit_estimates():
    table = bh.compare_estimates(
        restricted=LEFT_TO_RIGHT_HMM.fit_map(Y), free=bh.HMM(2, FAMILY).fit_map(Y)
    )
    row = table.loc["transition[1, 0]"]
    assert row["restricted"] == 0 < row["free"]
