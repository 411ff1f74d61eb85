"""Reaction times as in depmixS4's vignette, and the elk of Morales et al. (2004)."""

import numpy as np
import pandas as pd
import pytest

import bayeshmm as bh


def load_case(name, shared_data):
    if name == "elk":
        emission = {"step_km": bh.Gamma(zero_mass=True), "angle": bh.VonMises()}
        transition = bh.LogitRows("dist_water_m")
        hmm = bh.HMM(2, emission, transition=transition, initial="estimated", by="id")
        return hmm, pd.read_csv(shared_data("elk.csv"))
    data = pd.read_csv(shared_data("speed.csv"))
    data["pacc"] = data["pacc"].shift(fill_value=0)  # depmixS4 reads the row that is left
    emission = {"rt": bh.Normal()} | ({"correct": bh.Bernoulli()} if name == "both" else {})
    return bh.HMM(2, emission, transition=bh.LogitRows("pacc"), initial="estimated"), data


@pytest.mark.parametrize(
    ("name", "expected", "digits"),
    [("rt", -44.20, 2), ("both", -255.53, 2), ("elk", -1884.7466, 4)],
)
def test_maximum_likelihood_matches_published_values(name, expected, digits, shared_data):
    hmm, data = load_case(name, shared_data)
    fit = hmm.fit_ml(data)
    assert fit.converged
    assert round(fit.log_likelihood(), digits) == expected
    if name == "elk":
        np.testing.assert_allclose(fit.params["step_km_mu"], [0.352, 3.338], atol=5e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rt", "both", "elk"])
def test_nuts_converges_with_default_settings(name, shared_data):
    hmm, data = load_case(name, shared_data)
    posterior = hmm.sample(data, seed=1, progressbar=False)
    assert posterior.converged
    mode = hmm.fit_map(data).params["transition_coef"].values
    draws = posterior.draws["transition_coef"]
    assert (abs(draws.mean(axis=0) - mode) <= draws.std(axis=0)).all()
