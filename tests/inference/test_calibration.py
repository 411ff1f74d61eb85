"""Simulation-based calibration: for a correct sampler, the true value's rank is uniform."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import bayeshmm as bh
from bayeshmm.fit import get_fitted_model
from bayeshmm.inference import gibbs
from bayeshmm.parameters import resample_parameters

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::bayeshmm.FitWarning")]

HMM = bh.HMM(
    2,
    bh.Normal(pm.Normal.dist(0, 3), pm.math.sqrt(pm.InverseGamma.dist(4, 3))),
    transition=bh.DirichletRows(2, sticky=4),
)
N_RANKED_DRAWS = 19


def compute_invariant_statistics(draws, fit):
    """Return functions of `draws` that no relabeling of the states changes."""
    mu, sigma, fitted = draws["mu"], draws["sigma"], get_fitted_model(fit)
    return np.column_stack(
        [
            mu.min(axis=1),
            mu.max(axis=1),
            sigma.prod(axis=1),
            np.trace(draws["transition"], axis1=1, axis2=2),
            fitted.model.build_trellis(draws, fitted.observations).log_likelihood()[:, 0],
        ]
    )


def compute_min_p_value(method, n_trials, thin):
    rng, ranks = np.random.default_rng(0), []
    for _ in range(n_trials):
        truth = HMM.with_parameters(
            transition=np.array([rng.dirichlet([6, 2]), rng.dirichlet([2, 6])]),
            mu=rng.normal(0, 3, 2),
            sigma=np.sqrt(3 / rng.gamma(4, size=2)),
        )
        y = truth.simulate(30, seed=rng)["y"]
        options = {"draws": N_RANKED_DRAWS * thin, "tune": 200, "chains": 1, "n_starts": 2}
        fit = HMM.sample(y, method=method, seed=rng, progressbar=False, **options)
        statistics = compute_invariant_statistics(fit.draws, fit)[::thin]
        ranks.append((statistics < compute_invariant_statistics(truth.draws, fit)).sum(axis=0))
    histograms = [np.bincount(column // 4, minlength=5) for column in np.transpose(ranks)]
    return min(stats.chisquare(histogram).pvalue for histogram in histograms)


@pytest.mark.parametrize(("method", "n_trials", "thin"), [("gibbs", 400, 20), ("nuts", 250, 8)])
def test_sampler_is_calibrated(method, n_trials, thin):
    assert compute_min_p_value(method, n_trials, thin) > 0.002


def test_sampler_that_uses_the_viterbi_path_is_not_calibrated(monkeypatch):
    def run_sweep(objective, draws, rng):
        trellis = objective.build_trellis(draws)
        occupancy, counts = trellis.chain.count_transitions(trellis.viterbi().paths)
        for component, statistics in objective.compute_statistics(draws, occupancy, counts):
            draws = resample_parameters(component, objective.parameters, draws, statistics, rng)
        return draws

    monkeypatch.setattr(gibbs, "run_sweep", run_sweep)
    assert compute_min_p_value("gibbs", 250, 5) < 1e-4
