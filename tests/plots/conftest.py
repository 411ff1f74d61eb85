import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import bayeshmm as bh


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="package")
def known_fit():
    hmm = bh.HMM(2, bh.Normal())
    return hmm.with_parameters(transition=[[0.9, 0.1], [0.2, 0.8]], mu=[0, 3], sigma=[1, 0.7])


@pytest.fixture(scope="package")
def y(known_fit):
    return known_fit.simulate(150, seed=1)["y"].to_numpy()


@pytest.fixture(scope="package")
def ml_fit(y):
    return bh.HMM(2, bh.Normal()).fit_ml(y)


@pytest.fixture(scope="package")
def posterior_fit(y):
    hmm = bh.HMM(2, bh.Normal())
    return hmm.sample(y, method="gibbs", draws=400, tune=100, seed=1, progressbar=False)


@pytest.fixture(scope="package")
def frame(y):
    """Two interleaved sequences with three columns: real with missing values, count and symbol."""
    rng = np.random.default_rng(0)
    columns = {
        "id": np.tile(["$a$", "_b"], 75),
        r"$\nonsense$": np.where(rng.random(150) < 0.1, np.nan, y),
        "_n": rng.poisson(np.where(y > 1.5, 9, 2)),
        "time": np.where(y + rng.normal(size=150) > 1.5, r"$\up$", "<b>"),
    }
    return pd.DataFrame(columns)


@pytest.fixture(scope="package")
def mixed_fit(frame):
    emission = {"time": bh.Categorical(), r"$\nonsense$": bh.Normal(), "_n": bh.Poisson()}
    return bh.HMM(2, emission, by="id").fit_map(frame).rename_states([r"_$\low$", "<b>"])
